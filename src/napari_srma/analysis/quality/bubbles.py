"""Air bubbles under the coverslip, whose rim is a thin, grey, elliptical line."""

from functools import reduce
from itertools import chain

import cv2
import numpy as np

from napari_srma.analysis.quality.masks import (
    DENSITY_SCALE,
    apply_morphology,
    get_surrounding_ring,
    iterate_components,
    scale_plane,
)

_MAX_RIM_WIDTH = 7
_RIM_DENSITIES = 0.15, 0.3
"""A rim over tissue merges with its texture at the lower threshold."""
_MIN_NEUTRALITY = 0.62
"""The lowest ratio of a rim's weakest to its strongest density. H&E has about 0.5."""
_MIN_RADIUS = 4
_MAX_ASPECT_RATIO = 2
_SECTOR_COUNT = 24
_MIN_SECTOR_FRACTION = 0.7
_RING_RADII = 2, 6


def _fit_ellipse(rim: np.ndarray) -> np.ndarray | None:
    """Return the filled ellipse that `rim` traces most of, or None if it traces none."""
    points = np.argwhere(rim)[:, ::-1].astype(np.float32)
    ellipse = cv2.fitEllipseDirect(points)
    centre, diameters, degrees = ellipse
    radii = np.divide(diameters, 2)
    if not _MIN_RADIUS <= radii.min() <= radii.max() <= _MAX_ASPECT_RATIO * radii.min():
        return None
    rotated = ((points - centre) @ np.array([1, 1j])) * np.exp(-1j * np.radians(degrees))
    normalised = rotated.real / radii[0] + 1j * rotated.imag / radii[1]
    distances = np.abs(np.abs(normalised) - 1) * radii.mean()
    is_on_ellipse = distances <= 1 + 0.04 * radii.mean()
    sector_counts, _ = np.histogram(
        np.angle(normalised[is_on_ellipse]), _SECTOR_COUNT, (-np.pi, np.pi)
    )
    if is_on_ellipse.mean() < 0.8 or np.mean(sector_counts > 0) < _MIN_SECTOR_FRACTION:
        return None
    return rim | (cv2.ellipse(np.zeros(rim.shape, np.uint8), ellipse, 1, cv2.FILLED) > 0)


def detect_bubbles(densities: list[np.ndarray]) -> np.ndarray:
    """Return a mask of bubbles with their rims. `densities` is from `compute_densities`."""
    weakest, strongest = reduce(cv2.min, densities), reduce(cv2.max, densities)
    line_density = apply_morphology(weakest, cv2.MORPH_TOPHAT, _MAX_RIM_WIDTH)
    is_neutral = weakest > scale_plane(strongest, _MIN_NEUTRALITY)
    components = chain.from_iterable(
        iterate_components(
            is_neutral & (line_density > threshold * DENSITY_SCALE),
            5 * _MIN_RADIUS,
            2 * _RING_RADII[1],
        )
        for threshold in _RIM_DENSITIES
    )
    mask = np.zeros_like(is_neutral)
    for window, rim in components:
        bubble = _fit_ellipse(rim)
        if bubble is None:
            continue
        is_stained = strongest[window.slices] > _RIM_DENSITIES[0] * DENSITY_SCALE
        outside = is_stained[get_surrounding_ring(bubble, *_RING_RADII)]
        inside = is_stained[get_surrounding_ring(~bubble, *_RING_RADII) & ~rim]
        # A line with tissue on its inner side only is the inked margin of a round specimen.
        if outside.size and inside.size and inside.mean() < outside.mean() + 0.4:
            mask[window.slices] |= bubble
    return mask
