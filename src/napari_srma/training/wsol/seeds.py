"""PixelCAM's pixel labels, which are sampled from a teacher's CAMs and never from masks."""

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from napari_srma.core.label_sets import get_label_codes
from napari_srma.datasets.labelled_patches import Patch
from napari_srma.datasets.patch_groups import OVERSAMPLING
from napari_srma.datasets.recipe import Source
from napari_srma.models.networks.dense import fuse_batch_norms
from napari_srma.models.networks.localiser import Localiser
from napari_srma.models.serialization import Model
from napari_srma.training.precision import use_mixed_precision

BACKGROUND_SEED = 0
_MAX_SEED = 255
_BACKGROUND_QUANTILE = 0.4


def compute_seed_map(cam: np.ndarray) -> np.ndarray:
    """Return uint8: `BACKGROUND_SEED` on the lowest 40% of `cam`, else its value from 1 to 255."""
    normalised = cv2.normalize(cam, None, 1, _MAX_SEED, cv2.NORM_MINMAX)
    is_background = cam <= np.quantile(cam, _BACKGROUND_QUANTILE)
    return np.where(is_background, BACKGROUND_SEED, normalised).astype(np.uint8)


class SeedGenerator:
    """A `TargetFunction` that returns the seed map of `teacher`'s CAM for a patch's label."""

    def __init__(self, teacher: Model, device: torch.device) -> None:
        self._spec, self._device = teacher.spec, device
        network = Localiser.from_dense_network(fuse_batch_norms(teacher.network))
        self._network = network.to(device).to(memory_format=torch.channels_last)

    def __call__(self, source: Source, patch: Patch, rgb: np.ndarray) -> np.ndarray:
        if patch.label in source.background:
            return np.full(rgb.shape[:2], BACKGROUND_SEED, np.uint8)
        if patch.label in source.foreground:
            return np.full(rgb.shape[:2], _MAX_SEED, np.uint8)
        classes = self._spec.classes
        class_indices = [
            classes.codes.index(code) for code in get_label_codes(patch.label, classes)
        ]
        return compute_seed_map(self._compute_cam(rgb, class_indices))

    @torch.inference_mode()
    def _compute_cam(self, rgb: np.ndarray, class_indices: list[int]) -> np.ndarray:
        """Average over a 180° rotation, which cancels the spatial offset of a strided network."""
        stride_px, image_size = self._spec.stride_px, rgb.shape[1::-1]
        size = [max(round(side / OVERSAMPLING / stride_px), 1) * stride_px for side in image_size]
        image = torch.from_numpy(cv2.resize(rgb, size, interpolation=cv2.INTER_AREA))
        with use_mixed_precision(self._device, includes_cpu=True):
            cams = self._network(torch.stack([image, image.flip(0, 1)]).to(self._device)).cams
        cam = (cams[0, class_indices] + cams[1, class_indices].flip(1, 2)).mean(dim=0)
        return cv2.resize(cam.cpu().numpy(), image_size)


def sample_seeds(rng: np.random.Generator, seed_map: np.ndarray, count: int) -> np.ndarray:
    """Sample `count` background and `count` foreground pixels, the latter weighted by their CAM.

    Returns how often each pixel of the flat `seed_map` was sampled, of shape (2, pixel).
    """
    seed_counts = np.zeros((2, len(seed_map)), np.float32)
    for row, weights in enumerate((seed_map == BACKGROUND_SEED, seed_map.astype(float))):
        if weights.any():
            seed_counts[row] = rng.multinomial(count, weights / weights.sum())
    return seed_counts


def compute_pixel_loss(logits: Tensor, seed_counts: Tensor) -> Tensor:
    """Return the mean cross-entropy over the sampled pixels. Both inputs are (batch, 2, ...)."""
    log_probabilities = functional.log_softmax(logits, dim=1)
    return -(seed_counts * log_probabilities).sum() / seed_counts.sum().clamp(min=1)
