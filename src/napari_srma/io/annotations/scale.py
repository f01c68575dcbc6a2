"""Detecting outlines whose coordinates are in µm, or in pixels of a lower pyramid level."""

from collections.abc import Callable

import numpy as np
import shapely

from napari_srma.core.grid import Grid
from napari_srma.core.ground_truth import UNANNOTATED, GroundTruth, GroundTruthMap
from napari_srma.core.slide_frame import CoordinateOrigin, SlideFrame
from napari_srma.io.annotations.outlines import Outlines

type FitFunction = Callable[[GroundTruthMap], float]
"""Rates ground truth on a coarse grid, from 0 (misplaced) to 1."""

_DOWNSAMPLES = (2, 4, 8, 16, 32, 64, 128, 256)
_COARSE_GRID_SIDE = 512
_OVERHANG_TOLERANCE = 1.02
_MIN_FIT_GAIN = 0.15
_MIN_TISSUE_FRACTION = 0.5


def diagnose_scale(
    truth: GroundTruth,
    frame: SlideFrame,
    grid: Grid,
    origin: CoordinateOrigin | None,
    compute_fit: FitFunction,
) -> str | None:
    """Return a hint for `truth` that fits badly, if it stays on the slide at a larger scale."""
    if not isinstance(truth, Outlines) or not truth.is_in_file_pixels:
        return None
    units = {float(factor): f"pixels at a downsample of {factor}" for factor in _DOWNSAMPLES}
    if grid.mpp < 1 / 1.2:
        units[1 / grid.mpp] = "µm"

    def is_on_slide(factor: float) -> bool:
        regions = truth.scale_by(factor).to_slide_coordinates(frame, origin).regions
        far_corner = shapely.total_bounds([region.geometry for region in regions])[2:]
        return bool((far_corner <= np.multiply(frame.slide_size, _OVERHANG_TOLERANCE)).all())

    def rate_scale(factor: float) -> float:
        outlines = truth.scale_by(factor).to_slide_coordinates(frame, origin)
        truth_map = outlines.rasterise(grid.resize_to_side(min(_COARSE_GRID_SIDE, max(grid.shape))))
        return compute_fit(truth_map) if truth_map.values.any() else 0

    fits = {factor: rate_scale(factor) for factor in units if is_on_slide(factor)}
    if not fits:
        return None
    best_factor = max(fits, key=fits.__getitem__)
    if fits[best_factor] >= rate_scale(1) + _MIN_FIT_GAIN:
        # At 0.5 µm per pixel, µm cannot be told from a downsample of 2.
        likely_units = [unit for factor, unit in units.items() if 0.9 < factor / best_factor < 1.1]
        cause = (
            f"fit better at {best_factor:.3g} times their size, so they are probably in "
            f"{' or '.join(likely_units)}"
        )
    else:
        cause = "lie towards the top left, so they may be in µm or in pixels of a lower level"
    return (
        f"The outlines in {truth.source} {cause}. "
        "If so, export them again in full-resolution pixels."
    )


def diagnose_outlines_on_glass(
    truth: GroundTruth,
    frame: SlideFrame,
    grid: Grid,
    origin: CoordinateOrigin | None,
    tissue_mask: np.ndarray,
) -> str | None:
    """Return `diagnose_scale`'s hint for outlines that mostly miss `tissue_mask` on `grid`."""

    def compute_tissue_fraction(truth_map: GroundTruthMap) -> float:
        is_tissue = tissue_mask[grid.get_nearest_indices(truth_map.grid)]
        is_annotated = truth_map.values != UNANNOTATED
        return float(is_tissue[is_annotated].mean()) if is_annotated.any() else 0

    if not isinstance(truth, Outlines):
        return None
    truth_map = truth.to_slide_coordinates(frame, origin).rasterise(grid)
    if compute_tissue_fraction(truth_map) >= _MIN_TISSUE_FRACTION:
        return None
    return diagnose_scale(truth, frame, grid, origin, compute_tissue_fraction)
