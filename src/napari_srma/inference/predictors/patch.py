"""Predictors for patch classifiers, which score one patch at a time."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from napari_srma.core.grid import Grid
from napari_srma.core.maps import MAX_SCORE, Precision
from napari_srma.core.progress import Progress
from napari_srma.datasets.labelled_patches import Patch
from napari_srma.datasets.tiling import split_into_squares
from napari_srma.inference.patch_engine import PatchEngine
from napari_srma.models.devices import get_float_precision, get_inference_thread_pool
from napari_srma.models.networks.optimisation import optimise_network
from napari_srma.models.networks.patch_classifiers import PatchNetwork, normalise_macenko
from napari_srma.models.serialization import Model
from napari_srma.models.spec import ModelSpec
from napari_srma.slides.slide import Slide

_CPU_BATCH_PIXELS, _GPU_BATCH_PIXELS = 4 * 224**2, 64 * 224**2
"""A CPU is fastest on batches that fit in its cache."""


def read_scaled_patch(spec: ModelSpec, patch: Patch, mpp: float | None) -> np.ndarray:
    """Read `patch` at the model's resolution, or resized to `spec.patch_px` if `mpp` is None."""
    model_mpp = spec.required_mpp if mpp else 1
    return patch.read_scaled(mpp, model_mpp, spec.patch_px * model_mpp)


def read_model_input(spec: ModelSpec, patch: Patch, mpp: float | None) -> np.ndarray:
    """Return `read_scaled_patch`'s image, stain-normalised if `spec.macenko` is set."""
    rgb = read_scaled_patch(spec, patch, mpp)
    return normalise_macenko(rgb) if spec.macenko else rgb


class PatchPredictor:
    """Predicts class probabilities for tiles of `spec.patch_px`."""

    stage_name = "Segmenting"

    def __init__(
        self, model: Model, device: torch.device, precision: Precision | None = None
    ) -> None:
        """`precision` defaults to the float type of `device`."""
        assert isinstance(model.network, PatchNetwork)
        self.model = model
        self.spec = model.spec
        self.device = device
        self.channel_count = len(model.spec.classes)
        self.precision = precision or get_float_precision(device)
        self.network = optimise_network(model.network, device, self.precision)

    def create_engine(self, slide: Slide, grid: Grid, tissue_mask: np.ndarray) -> PatchEngine:
        return PatchEngine(slide, grid, self, tissue_mask)

    def extract_tiles(self, patch: Patch, mpp: float | None) -> list[np.ndarray]:
        rgb = read_scaled_patch(self.spec, patch, mpp)
        return split_into_squares(rgb, self.spec.patch_px, allow_gaps=False)

    def run_batches(
        self, forward: Callable[[Tensor], Tensor], tiles: Sequence[np.ndarray], progress: Progress
    ) -> Tensor:
        """Apply `forward` to `tiles` in batches, and return the float32 outputs on the CPU."""

        @torch.inference_mode()
        def run_batch(batch: Sequence[np.ndarray]) -> Tensor:
            progress.advance(0)
            if self.spec.macenko:
                batch = [normalise_macenko(tile) for tile in batch]
            return forward(torch.from_numpy(np.stack(batch)).to(self.device))

        is_cpu = self.device.type == "cpu"
        batch_pixels = _CPU_BATCH_PIXELS if is_cpu else _GPU_BATCH_PIXELS
        batch_size = math.ceil(batch_pixels / self.spec.patch_px**2)
        batches = [tiles[start : start + batch_size] for start in range(0, len(tiles), batch_size)]
        if is_cpu and len(batches) > 1:
            return torch.cat(list(get_inference_thread_pool().map(run_batch, batches)))
        return torch.cat([run_batch(batch) for batch in batches]).float().cpu()

    def extract_features(self, tiles: Sequence[np.ndarray], progress: Progress) -> Tensor:
        return self.run_batches(self.network.extract_features, tiles, progress)

    def predict_probabilities(self, tiles: Sequence[np.ndarray], progress: Progress) -> Tensor:
        return self.run_batches(self.network, tiles, progress).softmax(dim=1)

    def predict_tile_scores(self, tiles: Sequence[np.ndarray], progress: Progress) -> np.ndarray:
        """Return uint8 scores of shape `(len(tiles), channel_count)`."""
        return self.predict_probabilities(tiles, progress).mul(MAX_SCORE).round().byte().numpy()


class PatchCamPredictor(PatchPredictor):
    """Returns one class's probability as both heatmap channels, since there is no CAM."""

    def __init__(
        self, model: Model, device: torch.device, precision: Precision, class_code: str
    ) -> None:
        super().__init__(model, device, precision)
        self.stage_name = f"Running {model.name}"
        self.channel_count = 2
        self._class_index = model.spec.classes.codes.index(class_code)

    def predict_tile_scores(self, tiles: Sequence[np.ndarray], progress: Progress) -> np.ndarray:
        scores = super().predict_tile_scores(tiles, progress)
        return scores[:, [self._class_index, self._class_index]]
