"""Morphology of bool masks with discs of any size. Lengths and areas are in cells."""

import cv2
import numpy as np

from napari_srma.core.grid import Window

_MAX_KERNEL_RADIUS = 10
"""Up to this radius, a kernel is faster than a distance transform."""


def _compute_distances(mask: np.ndarray) -> np.ndarray:
    """Return each cell's distance to the nearest true cell, in cells between centres."""
    return cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)


def dilate_mask(mask: np.ndarray, radius: float) -> np.ndarray:
    if radius <= _MAX_KERNEL_RADIUS:
        offsets = np.arange(-int(radius), int(radius) + 1)
        disc = np.hypot(offsets[:, None], offsets) <= radius
        return cv2.dilate(mask.view(np.uint8), disc.view(np.uint8)).view(bool)
    dilated = np.zeros_like(mask)
    if mask.any():
        window = Window.from_mask(mask).expand_by(int(radius)).clip_to(Window(0, 0, *mask.shape))
        dilated[window.slices] = _compute_distances(mask[window.slices]) <= radius
    return dilated


def open_mask(mask: np.ndarray, width: float) -> np.ndarray:
    """Remove the parts of `mask` that are narrower than `width`."""
    kernel = np.ones((round(width) | 1,) * 2, np.uint8)
    opened = cv2.morphologyEx(
        mask.view(np.uint8), cv2.MORPH_OPEN, kernel, borderType=cv2.BORDER_REPLICATE
    )
    return opened.view(bool)


def close_mask(mask: np.ndarray, gap: float) -> np.ndarray:
    """Close the gaps of `mask` that are up to `gap` wide."""
    closed = np.zeros_like(mask)
    if mask.any():
        slices, padding = Window.from_mask(mask).slices, int(gap / 2) + 2
        dilated = dilate_mask(np.pad(mask[slices], padding), gap / 2)
        closed[slices] = ~dilate_mask(~dilated, gap / 2)[padding:-padding, padding:-padding]
    return closed


def fill_holes(mask: np.ndarray) -> np.ndarray:
    padded = np.pad(mask, 1).view(np.uint8)
    cv2.floodFill(padded, None, (0, 0), 2)
    return padded[1:-1, 1:-1] != 2


class Components:
    """The 4-connected components of a mask."""

    def __init__(self, mask: np.ndarray) -> None:
        self._mask = mask
        self._count, self._indices = cv2.connectedComponents(mask.view(np.uint8), connectivity=4)

    def count_cells(self, mask: np.ndarray) -> np.ndarray:
        """Return the number of cells of `mask` in each component."""
        return np.bincount(self._indices[mask & self._mask], minlength=self._count)

    def select(self, is_selected: np.ndarray) -> np.ndarray:
        """Return a mask of the components for which `is_selected` is true."""
        selected = np.zeros_like(self._mask)
        selected[self._mask] = is_selected[self._indices[self._mask]]
        return selected


def select_components(mask: np.ndarray, seed_mask: np.ndarray, min_count: float = 1) -> np.ndarray:
    """Keep the components of `mask` that have at least `min_count` cells of `seed_mask`."""
    components = Components(mask)
    return components.select(components.count_cells(seed_mask) >= min_count)
