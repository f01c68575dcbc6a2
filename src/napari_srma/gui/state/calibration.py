"""Results at a resolution other than the one that they were computed at.

Grids are in slide pixels, so a new resolution changes areas and lengths but moves nothing.
"""

import math
from dataclasses import replace

from napari_srma.core.heatmap import Heatmap
from napari_srma.core.maps import RunRecord, Segmentation
from napari_srma.slides.resolution import Resolution

_MPP_TOLERANCE = 1e-6


def needs_recalibration(record: RunRecord, resolution: Resolution) -> bool:
    """Return whether `resolution` is known and differs from `record.mpp`."""
    if resolution.mpp is None:
        return False
    return not math.isclose(record.mpp, resolution.mpp, rel_tol=_MPP_TOLERANCE)


def _recalibrate_record(record: RunRecord, resolution: Resolution) -> RunRecord:
    return record.model_copy(update={"mpp": resolution.mpp, "mpp_source": resolution.source})


def recalibrate_segmentation(segmentation: Segmentation, resolution: Resolution) -> Segmentation:
    """Return `segmentation` at `resolution`, sharing its arrays."""
    if not needs_recalibration(segmentation.record, resolution):
        return segmentation
    record = _recalibrate_record(segmentation.record, resolution)
    grid = replace(segmentation.labels.grid, mpp=record.mpp)
    return replace(
        segmentation,
        labels=replace(segmentation.labels, grid=grid),
        scores=replace(segmentation.scores, grid=grid),
        record=record,
    )


def recalibrate_heatmap(heatmap: Heatmap, resolution: Resolution) -> Heatmap:
    """Return `heatmap` at `resolution`, sharing its arrays."""
    if not needs_recalibration(heatmap.record, resolution):
        return heatmap
    record = _recalibrate_record(heatmap.record, resolution)
    grid = replace(heatmap.scores.grid, mpp=record.mpp)
    return replace(heatmap, scores=replace(heatmap.scores, grid=grid), record=record)


def format_recalibration_warning(record: RunRecord, resolution: Resolution, remedy: str) -> str:
    """Return a warning if the model ran at another resolution than `resolution`, or else ""."""
    if not needs_recalibration(record, resolution):
        return ""
    return (
        f"Areas are for {resolution.mpp:g} µm per pixel, but the model read {record.slide} at "
        f"{record.mpp:g}, so it saw the tissue at another scale. {remedy}"
    )
