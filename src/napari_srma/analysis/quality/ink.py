"""Pen ink of any colour, on glass or over tissue."""

from functools import reduce

import cv2
import numpy as np

from napari_srma.analysis.quality.masks import (
    DENSITY_SCALE,
    apply_morphology,
    get_surrounding_ring,
    iterate_components,
    scale_plane,
)

_MIN_WIDTH = 5
_MIN_CELL_COUNT = 150
_MIN_DENSITY = 0.35
_MAX_GLASS_DENSITY = 0.1
_MAX_UNIFORM_RANGE = 0.15
_MIN_GLASS_BORDER = 0.3
_MIN_STROKE_ELONGATION = 4
_MIN_EVENNESS = 0.42
_MIN_TEXTURE_RATIO = 0.55


def _select_foreign_hues(densities: list[np.ndarray], strongest: np.ndarray) -> np.ndarray:
    """Return the cells with a colour that neither haematoxylin, eosin nor blood has."""
    red, green, blue = densities
    cyan_to_yellow = strongest > scale_plane(green, 1.25)
    neutral = (cv2.min(red, blue) > scale_plane(green, 0.85)) & (green > 0.7 * DENSITY_SCALE)
    deep_blue = (red > scale_plane(green, 0.9)) & (red > scale_plane(blue, 2.6, 0.3))
    deep_red = (blue > scale_plane(green, 0.82)) & (blue > scale_plane(red, 1.5, 1.25))
    is_foreign = cyan_to_yellow | neutral | deep_blue | deep_red
    return is_foreign & (strongest > _MIN_DENSITY * DENSITY_SCALE)


def _trace_strokes_from_glass(densities: list[np.ndarray], strongest: np.ndarray) -> np.ndarray:
    """Find uniform, dense strokes on glass, and follow them over the tissue.

    This finds pink, red and purple ink, whose hue the tissue shares. Ink adds its density to the
    tissue's, so a stroke continues wherever every channel is at least as dense as on the glass.
    """
    mask = np.zeros(strongest.shape, bool)
    is_dense = strongest > _MIN_DENSITY * DENSITY_SCALE
    ranges = apply_morphology(strongest, cv2.MORPH_GRADIENT, 3)
    is_uniform = is_dense & (ranges <= scale_plane(strongest, _MAX_UNIFORM_RANGE / 2, 0.03))
    seeds = apply_morphology(is_uniform, cv2.MORPH_OPEN, _MIN_WIDTH)
    if not seeds.any():
        return mask
    is_tissue = is_dense & ~apply_morphology(seeds, cv2.MORPH_DILATE, 2 * _MIN_WIDTH + 1)
    if np.count_nonzero(is_tissue) < _MIN_CELL_COUNT:
        return mask
    limits = np.array([np.median(plane[is_tissue][::7]) for plane in densities])
    for window, seed in iterate_components(seeds, _MIN_CELL_COUNT, _MIN_WIDTH + 2):
        border = strongest[window.slices][get_surrounding_ring(seed, 3, _MIN_WIDTH + 1)]
        glass_count = np.count_nonzero(border < _MAX_GLASS_DENSITY * DENSITY_SCALE)
        ink = np.array([np.median(plane[window.slices][seed]) for plane in densities])
        if glass_count <= _MIN_GLASS_BORDER * border.size or (ink < 1.5 * limits + 8).all():
            continue
        if mask[window.slices][seed].all():
            continue
        is_covered = reduce(
            np.logical_and,
            (plane >= int(0.9 * level) for plane, level in zip(densities, ink, strict=True)),
        )
        is_covered = apply_morphology(is_covered, cv2.MORPH_OPEN, _MIN_WIDTH)
        is_covered[window.slices] |= seed
        row, column = (np.argwhere(seed)[0] + window[:2]).tolist()
        filled = is_covered.view(np.uint8)
        cv2.floodFill(filled, None, (column, row), (2,))
        mask |= filled == 2
    return mask


def _find_red_strokes(densities: list[np.ndarray]) -> np.ndarray:
    """Find red ink over tissue.

    Blood can have its colour, and in a vessel its shape. But red light passes through the ink, so
    the tissue's texture shows under it.
    """
    red, green, blue = densities
    is_red = (blue > scale_plane(green, 0.66)) & (blue > scale_plane(red, 0.6, 0.95))
    is_red &= red < scale_plane(green, 0.6)
    for operation in (cv2.MORPH_CLOSE, cv2.MORPH_OPEN):
        is_red = apply_morphology(is_red, operation, _MIN_WIDTH)
    mask = np.zeros_like(is_red)
    for window, component in iterate_components(is_red, _MIN_CELL_COUNT, margin=_MIN_WIDTH + 1):
        distances = cv2.distanceTransform(component.view(np.uint8), cv2.DIST_L2, 3)
        width, area = 2 * distances.max(), component.sum()
        # Across a stroke of constant width, the mean distance to the edge is half the largest.
        is_even = distances.sum() / area >= _MIN_EVENNESS * distances.max()
        if not is_even or area < _MIN_STROKE_ELONGATION * width**2:
            continue
        around = red[window.slices][get_surrounding_ring(component, 1, _MIN_WIDTH + 1)]
        inside = red[window.slices][distances > 1]
        if around.size and inside.std() >= _MIN_TEXTURE_RATIO * around.std():
            mask[window.slices] |= component
    return mask


def detect_ink(densities: list[np.ndarray]) -> np.ndarray:
    """Return a mask of the ink on an H&E slide. `densities` is from `compute_densities`."""
    strongest = reduce(cv2.max, densities)
    strokes = _trace_strokes_from_glass(densities, strongest) | _find_red_strokes(densities)
    foreign = cv2.medianBlur(_select_foreign_hues(densities, strongest).view(np.uint8), 3) > 0
    foreign = apply_morphology(foreign, cv2.MORPH_OPEN, _MIN_WIDTH)
    return apply_morphology(strokes | foreign, cv2.MORPH_DILATE, 5)
