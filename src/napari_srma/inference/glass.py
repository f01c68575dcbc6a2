"""The one definition of tissue: the cells that a tissue model does not classify as background.

A model without a background class, such as a heatmap model, relies on `DEFAULT_MODEL` for it.
"""

import math
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from napari_srma.core.classes import BACKGROUND_CLASS, NOT_ANALYSED
from napari_srma.core.maps import MAX_SCORE, Segmentation
from napari_srma.core.progress import Progress
from napari_srma.core.settings import PrecisionSetting
from napari_srma.inference.model_cache import load_predictor
from napari_srma.inference.pipeline import PreparedSlide, predict_slide
from napari_srma.inference.predictors.base import SegmentationTask
from napari_srma.inference.quality_check import ScreenedSlide
from napari_srma.models.registry import load_model_spec
from napari_srma.models.spec import DEFAULT_MODEL

_DOWNSAMPLE = 2
"""At half its resolution the network costs a quarter, and finds the tissue area to about 1%."""
_MAX_BACKGROUND_PROBABILITY = 0.35
"""Below 0.5, because coarse cells blur narrow gaps, which would add up to 3% of tissue."""
_TILE_PX = 1280
_MIN_STAIN = 20
"""The mean of red and blue minus green, in grey levels, above which a cell is clearly not glass."""
_MIN_RETAINED_FRACTION = 0.8


def _dilate_mask(mask: np.ndarray) -> np.ndarray:
    return cv2.dilate(mask.view(np.uint8), np.ones((3, 3), np.uint8)).view(bool)


def retains_stained_cells(tissue_mask: np.ndarray, prepared: PreparedSlide) -> bool:
    """Return False if `tissue_mask` omits much stained tissue, which its model has never seen."""
    stain = cv2.transform(prepared.colours, np.array([[0.5, -1, 0.5]]))
    is_stained = (stain > _MIN_STAIN) & prepared.tissue_mask & prepared.region_mask
    retained_count = np.count_nonzero(tissue_mask & is_stained)
    return bool(retained_count >= _MIN_RETAINED_FRACTION * np.count_nonzero(is_stained))


def estimate_tissue_mask(
    screened: ScreenedSlide,
    prepared: PreparedSlide,
    device: str,
    precision: PrecisionSetting,
    progress: Progress,
    model: str | Path | None = None,
) -> np.ndarray:
    """Return the cells of `prepared.tissue_mask` that the dense `model` does not classify as glass.

    `DEFAULT_MODEL` replaces a `model` that is None or has no background class. Where the model
    cannot judge the slide's stain or tissue, glass is recognised by colour.
    """
    if model is None or BACKGROUND_CLASS.code not in load_model_spec(model).classes.codes:
        model = DEFAULT_MODEL
    spec = load_model_spec(model)
    is_too_coarse = prepared.slide.mpp > _DOWNSAMPLE * spec.required_mpp * spec.max_upsampling
    if is_too_coarse or (model == DEFAULT_MODEL and not screened.is_he):
        return prepared.get_section_mask()
    grid, coarse_grid = prepared.grid, prepared.slide.grid(_DOWNSAMPLE * spec.cell_um)
    mask = _dilate_mask(prepared.tissue_mask & prepared.region_mask)
    mask = _dilate_mask(mask[grid.get_nearest_indices(coarse_grid)])
    accumulator = predict_slide(
        replace(prepared, grid=coarse_grid, region_mask=mask, tissue_mask=mask),
        load_predictor(model, spec, SegmentationTask(), device, precision),
        tile_px=_TILE_PX,
        progress=progress,
    )
    # Unreadable cells have no score, so they remain tissue, and the main run reports them.
    background = accumulator.values[spec.classes.codes.index(BACKGROUND_CLASS.code)]
    background[~mask] = MAX_SCORE
    scale = grid.step / coarse_grid.step
    background = cv2.warpAffine(
        background,
        np.column_stack([np.eye(2) * scale, np.full(2, (scale - 1) / 2)]),
        grid.shape[::-1],
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    mask = prepared.tissue_mask & (background <= _MAX_BACKGROUND_PROBABILITY * MAX_SCORE)
    return mask if retains_stained_cells(mask, prepared) else prepared.get_section_mask()


def covers_tissue(tissue_map: Segmentation, prepared: PreparedSlide) -> bool:
    """Return whether `tissue_map` analysed all detected tissue of the region, at this scale."""
    if tissue_map.record.heatmap or not math.isclose(tissue_map.record.mpp, prepared.slide.mpp):
        return False
    indices = tissue_map.labels.grid.get_nearest_indices(prepared.grid)
    is_analysed = _dilate_mask(tissue_map.region_mask)[indices]
    return bool(is_analysed[prepared.tissue_mask & prepared.region_mask].all())


def resample_tissue_mask(tissue_map: Segmentation, prepared: PreparedSlide) -> np.ndarray:
    """Return the tissue of `tissue_map` on `prepared.grid`, with the tissue that it excludes.

    The quality check needs the excluded cells, to judge focus and to find unreadable tiles.
    """
    labels = tissue_map.labels
    indices = labels.grid.get_nearest_indices(prepared.grid)
    is_excluded = labels.values[indices] == NOT_ANALYSED
    return labels.tissue_mask[indices] | (is_excluded & prepared.tissue_mask)
