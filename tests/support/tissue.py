"""Synthetic H&E sections for the quality check."""

import cv2
import numpy as np

from support.builders import make_background

HAEMATOXYLIN, EOSIN, DAB = (0.65, 0.7, 0.29), (0.2, 0.9, 0.5), (0.27, 0.57, 0.78)


def make_noise(side, grain_px, seed):
    """Return smooth noise from 0 to 1."""
    knots = np.random.default_rng(seed).random((side // grain_px + 1,) * 2, np.float32)
    return cv2.resize(knots, (side, side))


def make_section(side=400, stains=(HAEMATOXYLIN, EOSIN), seed=0):
    """Make a square of tissue over the middle half of a glass square of `side`."""
    nuclei = make_noise(side, 2, seed) * make_noise(side, 20, seed + 1) * 1.4
    cytoplasm = 0.15 + 0.5 * make_noise(side, 3, seed + 2)
    density = nuclei[..., None] * stains[0] + cytoplasm[..., None] * stains[1]
    rgb, middle = make_background(side, side), (slice(side // 4, 3 * side // 4),) * 2
    rgb[middle] = (rgb * np.exp(-density))[middle]
    return rgb


def apply_filter(rgb, mask, colour):
    """Return `rgb` with `mask` seen through a film that is `colour` on white."""
    return np.where(mask[..., None], rgb * (np.array(colour) / 255), rgb).astype(np.uint8)
