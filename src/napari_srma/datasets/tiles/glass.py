"""Bare glass inside annotations.

Outlines take in lumina and clefts. Without a correction the network learns that glass is stroma,
and self-training spreads that to the glass around the tissue.
"""

import cv2
import numpy as np
import torch
from torch import Tensor

from napari_srma.core.classes import BACKGROUND_CLASS, ClassSet
from napari_srma.datasets.tiles.cache import CACHE_CELL_PX, TILE_CELLS

NARROW_GLASS, WIDE_GLASS = 1, 2

_MIN_SIDE_CELLS = {NARROW_GLASS: 3, WIDE_GLASS: 11}
"""Narrow glass may be the inside of a fat cell. Wide glass is larger than any."""
_PALE_CODES = {"ADI", "MUC", BACKGROUND_CLASS.code}
_MIN_BRIGHTNESS = 205
_MAX_GREEN_RANGE = 20
_MAX_STAIN = 7


def detect_glass(rgb: np.ndarray) -> np.ndarray:
    """Return 0, `NARROW_GLASS` or `WIDE_GLASS` for each map cell of a uint8 RGB tile."""
    means = cv2.resize(rgb, (TILE_CELLS,) * 2, interpolation=cv2.INTER_AREA).astype(np.float32)
    red, green, blue = cv2.split(means)
    green_ranges = cv2.morphologyEx(
        rgb[..., 1].copy(), cv2.MORPH_GRADIENT, np.ones((CACHE_CELL_PX,) * 2, np.uint8)
    )[CACHE_CELL_PX // 2 :: CACHE_CELL_PX, CACHE_CELL_PX // 2 :: CACHE_CELL_PX]
    is_bare = (
        (means.min(axis=2) > _MIN_BRIGHTNESS)
        & (green_ranges < _MAX_GREEN_RANGE)
        & ((red + blue) / 2 - green < _MAX_STAIN)
    )
    levels = np.zeros(is_bare.shape, np.uint8)
    for level, side in _MIN_SIDE_CELLS.items():
        kernel = np.ones((side, side), np.uint8)
        levels[cv2.morphologyEx(is_bare.view(np.uint8), cv2.MORPH_OPEN, kernel) > 0] = level
    return levels


def relabel_glass(allowed: Tensor, glass_levels: Tensor, classes: ClassSet) -> Tensor:
    """Limit glass to background, or where it is narrow also to the pale classes that it allowed.

    `allowed` is bool (batch, class, row, column) and `glass_levels` is (batch, 1, row, column).
    A label with only pale classes stays, and so does every label if there is no background class.
    """
    if BACKGROUND_CLASS.code not in classes.codes:
        return allowed
    is_pale, is_background = (
        allowed.new_tensor([code in codes for code in classes.codes])[:, None, None]
        for codes in (_PALE_CODES, {BACKGROUND_CLASS.code})
    )
    is_relabelled = (glass_levels > 0) & (allowed & ~is_pale).any(dim=1, keepdim=True)
    glass_classes = is_background | (allowed & is_pale & (glass_levels == NARROW_GLASS))
    return torch.where(is_relabelled, glass_classes, allowed)
