"""Optical density and morphology on images with cells of `CELL_UM`."""

from collections.abc import Iterator

import cv2
import numpy as np

from napari_srma.core.grid import Window

CELL_UM = 12.8
"""The cell size at which artefacts are detected. Lengths in this package are in these cells."""
GLASS_LEVEL = 245
DENSITY_SCALE = 64
"""uint8 densities are the natural-log optical density × this."""
DENSITY_TABLE = np.log((GLASS_LEVEL + 1) / np.arange(1, 257, dtype=np.float32)).clip(min=0)
_UINT8_DENSITY_TABLE = (DENSITY_TABLE * DENSITY_SCALE).round().clip(max=255).astype(np.uint8)


def compute_densities(rgb: np.ndarray) -> list[np.ndarray]:
    """Return the red, green and blue planes of uint8 `rgb` as uint8 densities."""
    return list(cv2.split(cv2.LUT(rgb, _UINT8_DENSITY_TABLE)))


def scale_plane(plane: np.ndarray, factor: float, offset: float = 0) -> np.ndarray:
    """Return `plane` × `factor` + the density `offset`, saturated to uint8."""
    return cv2.addWeighted(plane, factor, plane, 0, offset * DENSITY_SCALE)


def apply_morphology(image: np.ndarray, operation: int, side: int) -> np.ndarray:
    """Apply the `cv2.MORPH_*` `operation` with a square of `side` to a uint8 or bool `image`."""
    kernel = np.ones((side, side), np.uint8)
    return cv2.morphologyEx(image.view(np.uint8), operation, kernel).view(image.dtype)


def iterate_components(
    mask: np.ndarray, min_cell_count: int, margin: int = 0
) -> Iterator[tuple[Window, np.ndarray]]:
    """Yield each large connected component's window, expanded by `margin`, and its mask there."""
    if not mask.any():
        return
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    for label in np.flatnonzero(stats[1:, cv2.CC_STAT_AREA] >= min_cell_count) + 1:
        left, top, width, height = stats[label, :4].tolist()
        window = Window(top, left, top + height, left + width).expand_by(margin)
        window = window.clip_to(Window(0, 0, *mask.shape))
        yield window, labels[window.slices] == label


def get_surrounding_ring(mask: np.ndarray, inner_radius: int, outer_radius: int) -> np.ndarray:
    """Return the cells more than `inner_radius` and at most `outer_radius` away from `mask`."""
    outer = apply_morphology(mask, cv2.MORPH_DILATE, 2 * outer_radius + 1)
    return outer & ~apply_morphology(mask, cv2.MORPH_DILATE, 2 * inner_radius + 1)


def select_scanned_pixels(rgb: np.ndarray) -> np.ndarray:
    """Return a mask without the pure white or black with which scanners fill unscanned area."""
    is_fill = cv2.inRange(rgb, (254,) * 3, (255,) * 3) | cv2.inRange(rgb, (0,) * 3, (8,) * 3)
    return apply_morphology(is_fill, cv2.MORPH_DILATE, 5) == 0
