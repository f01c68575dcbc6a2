"""Tissue folds: narrow, straight bands with the hue of their surroundings and twice the stain."""

import cv2
import numpy as np

from napari_srma.analysis.quality.masks import (
    DENSITY_SCALE,
    apply_morphology,
    get_surrounding_ring,
    iterate_components,
    scale_plane,
)

_MAX_WIDTH = 31
_MIN_LENGTH, _LONG_LENGTH = 22, 60
_MIN_CELL_COUNT = 60
_MIN_ELONGATION = 3.5
_MIN_FILL, _SOLID_FILL = 0.4, 0.8
_MIN_TISSUE_DENSITY = 0.12
_CANDIDATE_RATIO, _CANDIDATE_STEP = 1.5, 0.1
_RING_RADII = 2, 10
_MIN_RING_TISSUE = 0.35
_MIN_RING_RATIO = 1.7
_MIN_GREEN_DENSITY = 0.9
_DENSE_TISSUE_QUANTILE = 0.95
_MIN_DENSE_TISSUE_RATIO = 1.25
_RED_SHIFT_RANGE, _BLUE_SHIFT_RANGE = (-0.035, 0.06), (-0.015, 0.045)
"""How each channel's fraction of the density may differ. Vessels and glands differ by more."""


def _measure_band(component: np.ndarray) -> tuple[float, float]:
    """Return the length and the width of the rectangle with the moments of `component`."""
    moments = cv2.moments(component.view(np.uint8), binaryImage=True)
    covariance = [[moments["mu20"], moments["mu11"]], [moments["mu11"], moments["mu02"]]]
    # A uniform band's variance along a side is the square of that side over 12.
    width, length = np.sqrt(12 * np.linalg.eigvalsh(covariance).clip(min=0) / moments["m00"] + 1)
    return float(length), float(width)


def _is_doubled(band: np.ndarray, ring_densities: np.ndarray) -> bool:
    """Compare a band's median densities with those `(count, 3)` of the tissue around it."""
    ring = np.median(ring_densities, axis=0)
    red_shift, _, blue_shift = band / band.sum() - ring / ring.sum()
    return bool(
        band.sum() >= _MIN_RING_RATIO * ring.sum()
        and band.sum() >= _MIN_DENSE_TISSUE_RATIO * np.quantile(ring_densities.sum(axis=1), 0.9)
        and _RED_SHIFT_RANGE[0] <= red_shift <= _RED_SHIFT_RANGE[1]
        and _BLUE_SHIFT_RANGE[0] <= blue_shift <= _BLUE_SHIFT_RANGE[1]
    )


def _is_fold(
    component: np.ndarray, densities: np.ndarray, is_stained: np.ndarray, dense_green: float
) -> bool:
    """Judge `component` within its window. `dense_green` is that of the slide's densest tissue."""
    band = np.median(densities[component], axis=0)
    if band[1] < _MIN_GREEN_DENSITY * DENSITY_SCALE:
        return False
    length, width = _measure_band(component)
    fill = component.sum() / (length * width)
    if length < max(_MIN_LENGTH, _MIN_ELONGATION * width) or fill < _MIN_FILL:
        return False
    # A strand of tumour in pale stroma is dense too, but neither so dense nor so straight.
    is_long_and_solid = length >= _LONG_LENGTH and fill >= _SOLID_FILL
    if band[1] < _MIN_DENSE_TISSUE_RATIO * dense_green and not is_long_and_solid:
        return False
    ring = get_surrounding_ring(component, *_RING_RADII)
    has_tissue = (ring & is_stained).sum() > _MIN_RING_TISSUE * ring.sum()
    return has_tissue and _is_doubled(band, densities[ring & is_stained])


def detect_folds(densities: list[np.ndarray], tissue_mask: np.ndarray) -> np.ndarray:
    """Return a mask of the folds in `tissue_mask`. `densities` is from `compute_densities`."""
    mask, green = np.zeros_like(tissue_mask), densities[1]
    is_stained = tissue_mask & (green > _MIN_TISSUE_DENSITY * DENSITY_SCALE)
    if not is_stained.any():
        return mask
    median, dense_green = np.quantile(green[is_stained][::7], [0.5, _DENSE_TISSUE_QUANTILE])
    # Glass counts as average tissue, or every narrow strip of tissue would be a band.
    filled = np.where(is_stained, green, np.uint8(median))
    background = apply_morphology(cv2.blur(filled, (9, 9)), cv2.MORPH_OPEN, _MAX_WIDTH)
    smoothed = cv2.medianBlur(green, 3)
    is_ridge = is_stained & (smoothed > scale_plane(background, _CANDIDATE_RATIO, _CANDIDATE_STEP))
    # A fold merges with dense tissue at the lower threshold, and may break up at the higher.
    for threshold in (min(0.75 * dense_green, 1.4 * median), min(0.9 * dense_green, 1.7 * median)):
        candidates = is_ridge & (smoothed > int(threshold))
        for window, component in iterate_components(candidates, _MIN_CELL_COUNT, _RING_RADII[1]):
            pixels = np.dstack([plane[window.slices] for plane in densities])
            if _is_fold(component, pixels, is_stained[window.slices], dense_green):
                mask[window.slices] |= apply_morphology(component, cv2.MORPH_DILATE, 3)
    return mask & tissue_mask
