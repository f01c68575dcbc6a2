"""Resizing and padding RGB images, and splitting them into squares."""

import math

import numpy as np
from PIL import Image

_MAX_UNCOVERED_FRACTION = 0.1
"""The fraction of a tile's side that may stay uncovered even where gaps are not allowed."""


def resize_image(
    rgb: np.ndarray,
    size: tuple[float, float],
    *,
    multiple_px: int = 1,
    resampling: Image.Resampling = Image.Resampling.BILINEAR,
) -> np.ndarray:
    """Resize uint8 `rgb` to `size` (width, height), rounded to a multiple of `multiple_px`."""
    width, height = (max(round(side / multiple_px), 1) * multiple_px for side in size)
    return np.array(Image.fromarray(rgb).resize((width, height), resampling))


def compute_tile_offsets(length: int, side: int, allow_gaps: bool = True) -> list[int]:
    """Return the offsets of evenly spaced tiles of `side` that cover `length`."""
    ratio = length / side
    tile_count = round(ratio) if allow_gaps else math.ceil(ratio - _MAX_UNCOVERED_FRACTION)
    return np.linspace(0, length - side, tile_count, dtype=int).tolist()


def pad_to_min_side(rgb: np.ndarray, side: int) -> np.ndarray:
    """Pad `rgb` by reflection, equally on both sides, to at least `side` × `side`."""
    totals = [max(side - length, 0) for length in rgb.shape[:2]]
    padding = [(total // 2, total - total // 2) for total in totals]
    return np.pad(rgb, [*padding, (0, 0)], "symmetric")


def split_into_squares(rgb: np.ndarray, side: int, allow_gaps: bool = True) -> list[np.ndarray]:
    """Return evenly spaced squares of `side`, padding `rgb` first if it is smaller."""
    rgb = pad_to_min_side(rgb, side)
    tops, lefts = (compute_tile_offsets(length, side, allow_gaps) for length in rgb.shape[:2])
    return [rgb[top : top + side, left : left + side].copy() for top in tops for left in lefts]


def crop_random_square(rng: np.random.Generator, image: np.ndarray, side: int) -> np.ndarray:
    top, left = (rng.integers(length - side + 1) for length in image.shape[:2])
    return image[top : top + side, left : left + side]
