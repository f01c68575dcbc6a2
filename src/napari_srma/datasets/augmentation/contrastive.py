"""The SRMA paper's augmentations, on a whole batch with independent parameters for each image.

Images are float RGB (batch, 3, side, side) from 0 to 1. Parameters are sampled on the CPU, so that
selecting images never synchronises with the GPU.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from napari_srma.datasets.augmentation.colour import compute_luma, jitter_colours, shift_hue
from napari_srma.datasets.augmentation.stain import sample_log_uniform, sample_stain_matrix

_STAIN_STRENGTH_RANGE = 0.45, 1.7
_DISTORTION_STEPS, _MAX_DISTORTION, _DISTORTION_PROBABILITY = 5, 0.3, 0.3


class AugmentationSettings(Protocol):
    @property
    def least_area(self) -> float: ...
    @property
    def stain_jitter(self) -> bool: ...
    @property
    def max_blur_px(self) -> float: ...


def _sample_uniform(low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(low, high)


def _sample_per_image(low: float, high: float, images: Tensor) -> Tensor:
    return _sample_uniform(low, high, len(images), 1, 1, 1).to(images.device)


def _derive_numpy_rng() -> np.random.Generator:
    return np.random.default_rng(int(torch.randint(2**62, ())))


def _warp_images(images: Tensor, min_area: float) -> Tensor:
    """Apply a resized crop, quarter turns, a flip and grid distortion in one resampling."""
    count, side = len(images), images.shape[-1]
    aspects = _sample_uniform(-1, 1, count, 1).mul(math.log(4 / 3)).exp()
    spans = (_sample_uniform(min_area, 1, count, 1) * torch.cat([aspects, 1 / aspects], 1)).sqrt()
    spans = spans.clamp(max=1)[..., None]
    distortions = _sample_uniform(-_MAX_DISTORTION, _MAX_DISTORTION, count, 2, _DISTORTION_STEPS)
    is_distorted = torch.rand(count, 1, 1) < _DISTORTION_PROBABILITY
    widths = functional.interpolate(1 + distortions * is_distorted, side)
    positions = 2 * (widths.cumsum(2) - widths / 2) / widths.sum(2, keepdim=True) - 1
    positions *= torch.randint(2, (count, 2, 1)) * 2 - 1
    offsets = (1 - spans) * _sample_uniform(-1, 1, count, 2, 1)
    columns, rows = (positions * spans + offsets).to(images).unbind(1)
    grid = torch.stack(torch.broadcast_tensors(columns[:, None], rows[:, :, None]), dim=-1)
    is_transposed = (torch.rand(count, 1, 1, 1) < 0.5).to(images.device)
    grid = torch.where(is_transposed, grid.transpose(1, 2), grid)
    return functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def _jitter_stain(images: Tensor) -> Tensor:
    rng = _derive_numpy_rng()
    matrices = np.array(
        [
            sample_stain_matrix(rng).T * sample_log_uniform(rng, *_STAIN_STRENGTH_RANGE)
            for _ in images
        ]
    )
    log_intensities = images.new_tensor(matrices) @ images.flatten(2).clamp(min=1 / 256).log_()
    return log_intensities.exp_().clamp_(max=1).view_as(images)


def _jitter_colours(images: Tensor) -> Tensor:
    return jitter_colours(images, _derive_numpy_rng(), strength=0.4, max_hue_turns=0.1)


def _jitter_gamma(images: Tensor) -> Tensor:
    return images.clamp(min=1e-6).log_().mul_(_sample_per_image(0.8, 1.2, images)).exp_()


def _add_iso_noise(images: Tensor) -> Tensor:
    """Add sensor noise: shot noise in the luminance, and Gaussian noise in the hue."""
    luma, intensity = compute_luma(images), _sample_per_image(0.1, 0.5, images)
    mean_photons = 255 * intensity * luma.std((2, 3), keepdim=True)
    # A normal approximation, because MPS has no Poisson sampler.
    photons = (mean_photons + mean_photons.sqrt() * torch.randn_like(luma)).clamp_(min=0)
    hue_noise = torch.randn_like(luma) * intensity * _sample_per_image(0.01, 0.05, images)
    images = shift_hue(images, hue_noise)
    return images + photons / 255 * (1 - images)


def _add_gaussian_noise(images: Tensor) -> Tensor:
    deviations = _sample_per_image(10, 50, images).sqrt() / 255
    return (images + torch.randn_like(images) * deviations).clamp_(0, 1)


def _convert_to_greyscale(images: Tensor) -> Tensor:
    return compute_luma(images).expand_as(images)


def _apply_gaussian_blur(images: Tensor, max_sigma_px: float) -> Tensor:
    positions = torch.arange(images.shape[-1], device=images.device)
    sigmas = _sample_per_image(max_sigma_px / 20, max_sigma_px, images)
    log_weights = (-0.5 * ((positions - positions[:, None]) / sigmas) ** 2).clamp_(min=-30)
    weights = log_weights.softmax(dim=-1)
    return weights @ images @ weights.transpose(2, 3)


@torch.no_grad()
def augment_batch(rgb: Tensor, settings: AugmentationSettings) -> Tensor:
    """Augment RGB (batch, side, side, 3) from 0 to 255, and return floats of that shape."""
    transforms: list[tuple[float, Callable[[Tensor], Tensor]]] = [
        (0.8, _jitter_colours),
        (0.3, _jitter_gamma),
        (0.3, _add_iso_noise),
        (0.3, _add_gaussian_noise),
        (0.2, _convert_to_greyscale),
        (0.5, partial(_apply_gaussian_blur, max_sigma_px=settings.max_blur_px)),
    ]
    with torch.autocast(rgb.device.type, enabled=False):
        images = _warp_images(rgb.permute(0, 3, 1, 2).contiguous() / 255, settings.least_area)
        if settings.stain_jitter:
            images = _jitter_stain(images)
        for probability, transform in transforms:
            indices = (torch.rand(len(images)) < probability).nonzero()[:, 0].to(images.device)
            if len(indices):
                images.index_copy_(0, indices, transform(images.index_select(0, indices)))
    return images.mul_(255).permute(0, 2, 3, 1).contiguous()
