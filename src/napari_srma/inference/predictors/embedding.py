"""Predictors that return a tissue model's embeddings, quantised to uint8 channels."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from napari_srma.core.maps import Precision
from napari_srma.core.progress import Progress
from napari_srma.datasets.labelled_patches import Patch
from napari_srma.datasets.tiling import pad_to_min_side
from napari_srma.inference.predictors.dense import DensePredictor
from napari_srma.inference.predictors.patch import PatchPredictor, read_scaled_patch
from napari_srma.models.serialization import Model
from napari_srma.models.spec import EMBEDDING_CELL_PX
from napari_srma.models.statistics import normalise_rows

_ZERO_POINT, _MAX_MAGNITUDE = 128, 127
_DENSE_CROP_PX = 3 * EMBEDDING_CELL_PX
_STAGE_NAME = "Describing the tissue"


def _pack_embeddings(embeddings: Tensor, logits: Tensor) -> Tensor:
    """Scale each embedding to the uint8 range, keeping its direction, and append its class."""
    embeddings = embeddings.float()
    peaks = embeddings.abs().amax(dim=1, keepdim=True).clamp(min=1e-12)
    quantised = (_MAX_MAGNITUDE * embeddings / peaks).round() + _ZERO_POINT
    return torch.cat([quantised, logits.argmax(dim=1, keepdim=True)], dim=1).byte()


def unpack_embeddings(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split uint8 `(count, channel)` into unit-length embeddings and class indices."""
    return normalise_rows(rows[:, :-1].astype(np.float32) - _ZERO_POINT), rows[:, -1]


def _crop_centre(rgb: np.ndarray, side_px: int) -> np.ndarray:
    rgb = pad_to_min_side(rgb, side_px)
    top, left = ((length - side_px) // 2 for length in rgb.shape[:2])
    return rgb[top : top + side_px, left : left + side_px]


class DenseEmbeddingPredictor(DensePredictor):
    """Embeds each square of `EMBEDDING_CELL_PX` with a dense model."""

    stage_name = _STAGE_NAME

    def __init__(self, model: Model, device: torch.device, precision: Precision) -> None:
        super().__init__(model, device, precision)
        self.cell_px = self.stride_px = EMBEDDING_CELL_PX
        blank_tile = np.zeros((_DENSE_CROP_PX, _DENSE_CROP_PX, 3), np.uint8)
        self.channel_count = len(self.predict_scores(blank_tile))

    def _compute_channels(self, rgb: Tensor) -> Tensor:
        return _pack_embeddings(*self.network.embed_and_classify(rgb))[0]

    @torch.inference_mode()
    def embed_patches(
        self, patches: Sequence[Patch], mpp: float | None, progress: Progress
    ) -> np.ndarray:
        spec = self.model.spec
        patch_um = spec.patch_px * spec.required_mpp
        crops = [
            _crop_centre(patch.read_scaled(mpp, spec.required_mpp, patch_um), _DENSE_CROP_PX)
            for patch in patches
        ]
        progress.advance(0)
        rgb = torch.from_numpy(np.stack(crops)).to(self.device)
        return _pack_embeddings(*self.network.embed_and_classify(rgb))[..., 1, 1].cpu().numpy()


class PatchEmbeddingPredictor(PatchPredictor):
    """Embeds each patch with a patch classifier."""

    stage_name = _STAGE_NAME

    def __init__(self, model: Model, device: torch.device, precision: Precision) -> None:
        super().__init__(model, device, precision)
        blank_tile = np.zeros((self.spec.patch_px, self.spec.patch_px, 3), np.uint8)
        self.channel_count = self.predict_tile_scores([blank_tile], Progress()).shape[1]

    def predict_tile_scores(self, tiles: Sequence[np.ndarray], progress: Progress) -> np.ndarray:
        outputs = self.run_batches(
            lambda rgb: torch.cat(self.network.embed_and_classify(rgb), dim=1), tiles, progress
        )
        embeddings, logits = outputs.tensor_split([-len(self.spec.classes)], dim=1)
        return _pack_embeddings(embeddings, logits).numpy()

    def embed_patches(
        self, patches: Sequence[Patch], mpp: float | None, progress: Progress
    ) -> np.ndarray:
        crops = [
            _crop_centre(read_scaled_patch(self.spec, patch, mpp), self.spec.patch_px)
            for patch in patches
        ]
        return self.predict_tile_scores(crops, progress)
