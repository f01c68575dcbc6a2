"""The colour jitter of both papers, on float RGB (batch, 3, height, width) from 0 to 1."""

import numpy as np
import torch
from torch import Tensor

_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_CONTRAST, _SATURATION = 1, 2
"""Indices of the adjustments. Brightness is 0."""


def compute_luma(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return _LUMA_WEIGHTS[0] * red + _LUMA_WEIGHTS[1] * green + _LUMA_WEIGHTS[2] * blue


def shift_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Rotate the HSV hue by `turns`, in fractions of the full circle."""
    red, green, blue = images.split(1, dim=1)
    value = torch.maximum(torch.maximum(red, green), blue)
    chroma = value - torch.minimum(torch.minimum(red, green), blue)
    non_red_hue = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = torch.where(value == red, green - blue, non_red_hue) / chroma.clamp(min=1e-6) + 6 * turns
    # Hue is in sixths of the circle. A channel is maximal within 1 of its own hue, minimal past 2.
    distances = torch.cat([hue + 3, hue + 1, hue + 5], dim=1)
    distances = distances.sub_((distances / 6).floor_(), alpha=6).sub_(3).abs_()
    return value - distances.sub_(1).clamp_(0, 1).mul_(chroma)


def jitter_colours(
    images: Tensor, rng: np.random.Generator, *, strength: float, max_hue_turns: float
) -> Tensor:
    """Scale brightness, contrast and saturation by 1 ± `strength`, then shift the hue.

    Each image gets its own factors, and its own order of the three adjustments.
    """
    count = len(images)

    def broadcast_per_image(values: np.ndarray) -> Tensor:
        return images.new_tensor(values)[:, None, None, None]

    for adjustments in rng.permuted(np.tile(np.arange(3), (count, 1)), axis=1).T:
        luma = compute_luma(images)
        baseline = luma * broadcast_per_image(adjustments == _SATURATION)
        baseline += luma.mean((2, 3), keepdim=True) * broadcast_per_image(adjustments == _CONTRAST)
        factors = broadcast_per_image(rng.uniform(1 - strength, 1 + strength, count))
        images = torch.lerp(baseline, images, factors).clamp_(0, 1)
    return shift_hue(images, broadcast_per_image(rng.uniform(-max_hue_turns, max_hue_turns, count)))


def apply_wsol_jitter(rgb: Tensor, rng: np.random.Generator) -> Tensor:
    """Apply the WSOL paper's jitter to uint8 RGB of shape (batch, height, width, 3)."""
    images = rgb.permute(0, 3, 1, 2).contiguous() / 255
    images = jitter_colours(images, rng, strength=0.5, max_hue_turns=0.05)
    return convert_to_uint8_rgb(images.mul_(255))


def convert_to_uint8_rgb(images: Tensor) -> Tensor:
    """Convert (batch, 3, height, width) from 0 to 255 to uint8 (batch, height, width, 3)."""
    return images.round().byte().permute(0, 2, 3, 1).contiguous()
