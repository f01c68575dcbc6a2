"""Measuring a result."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import shapely

from napari_srma.analysis.measurement.formatting import ZONE_TITLES
from napari_srma.analysis.measurement.metrics import Measurement, measure_segmentation
from napari_srma.analysis.measurement.rulers import Ruler, measure_ruler
from napari_srma.core.classes import normalise_class_name
from napari_srma.core.errors import InputError
from napari_srma.core.maps import Segmentation
from napari_srma.core.progress import Progress
from napari_srma.core.slide_frame import SlideFrame
from napari_srma.io.annotations.reader import read_named_regions
from napari_srma.io.results.measurement_outlines import MeasurementOutlines, read_outlines
from napari_srma.io.results.result_directory import (
    OUTLINES_FILENAME,
    find_result_directory,
    load_result,
)

type Outline = shapely.Geometry | str | Path


def _load_outline(source: Outline, zone: str, frame: SlideFrame) -> shapely.Geometry:
    """Return a geometry, or read a file's regions named after `zone` or with its only name."""
    if isinstance(source, shapely.Geometry):
        return source
    regions, title = read_named_regions(source, frame), ZONE_TITLES[zone]
    matching_regions = [
        geometry
        for name, geometry in regions.items()
        if normalise_class_name(name) == normalise_class_name(title)
    ]
    if not matching_regions and len(regions) != 1:
        raise InputError(
            f"{source} has {len(regions)} kinds of region, and none is named '{title}'. "
            "Give that name to the right one."
        )
    return shapely.union_all(matching_regions or list(regions.values()))


def override_outlines(
    outlines: MeasurementOutlines,
    frame: SlideFrame,
    *,
    bed: Outline | None,
    macrodissection: Outline | None,
    regions: Mapping[str, shapely.Geometry] | str | Path | None,
    field: tuple[float, float] | None,
    rulers: Sequence[Ruler] | None = None,
    reviewer: str | None = None,
    comment: str | None = None,
    **options: float | None,
) -> MeasurementOutlines:
    """Return `outlines` with each argument that is not None. `options` are `MeasureSettings`."""
    if field and not math.isfinite(sum(field)):
        raise InputError(f"A field cannot lie at {field}. Give its centre in slide pixels.")
    sources = {"tumour_bed": bed, "macrodissection": macrodissection}
    zones = outlines.zones | {
        zone: _load_outline(source, zone, frame)
        for zone, source in sources.items()
        if source is not None
    }
    if isinstance(regions, str | Path):
        regions = read_named_regions(regions, frame)
    if regions is not None:
        outlines = replace(outlines, regions=list(regions.values()), region_names=tuple(regions))
    settings = outlines.settings.with_options(
        **{name: value for name, value in options.items() if value is not None}
    )
    return replace(
        outlines,
        zones=zones,
        field=field or outlines.field,
        settings=settings,
        rulers=outlines.rulers if rulers is None else tuple(rulers),
        reviewer=outlines.reviewer if reviewer is None else reviewer,
        comment=outlines.comment if comment is None else comment,
    )


def apply_rulers_and_remarks(
    measurement: Measurement, outlines: MeasurementOutlines
) -> Measurement:
    """Return a copy with the rulers, reviewer and comment of `outlines`, sharing `masks`."""
    mpp = measurement.result.labels.grid.mpp
    rulers = [measure_ruler(ruler, mpp) for ruler in outlines.rulers]
    metrics = measurement.figures.model_copy(update={"rulers": rulers})
    return replace(
        measurement, figures=metrics, reviewer=outlines.reviewer, comment=outlines.comment
    )


def measure(
    result: str | Path | Segmentation,
    *,
    bed: Outline | None = None,
    macrodissection: Outline | None = None,
    regions: Mapping[str, shapely.Geometry] | str | Path | None = None,
    field: tuple[float, float] | None = None,
    progress: Progress | None = None,
    field_mm: float | None = None,
    margin_um: float | None = None,
    gap_um: float | None = None,
    stroma_high: float | None = None,
    least_counted: float | None = None,
    lymphocytes_are_stroma: bool | None = None,
    rulers: Sequence[Ruler] | None = None,
    reviewer: str | None = None,
    comment: str | None = None,
) -> Measurement:
    """Measure a result's composition, tumour zones and stroma fields.

    Geometries and points are in full-resolution slide pixels. In the returned `figures`, areas are
    mm² and each `share` is a fraction from 0 to 1.

    An argument that is None takes the value saved in the result's directory, or else the default
    of `MeasureSettings`. Nothing is saved.

    Args:
        result: A result, or a saved result's directory.
        bed: A geometry or annotation file that replaces the detected tumour bed.
        macrodissection: A geometry or annotation file that replaces the area to dissect.
        regions: Named geometries, or an annotation file, to measure separately.
        field: The centre (x, y) of a field to measure in addition to the hotspots.
        progress: Receives updates, and can cancel the job.
        field_mm: The diameter of a field.
        margin_um: The width of the margin on each side of the invasive front.
        gap_um: Tumour closer together than this belongs to one bed.
        stroma_high: The stroma fraction above which a field is stroma-high.
        least_counted: The minimum fraction of a valid field that is tumour or stroma.
        lymphocytes_are_stroma: Count lymphocyte-rich area as stroma instead of excluding it.
        rulers: Named lines to measure.
        reviewer: The name to print in the report.
        comment: The text to print in the report.

    Raises:
        InputError: A file or setting is invalid, or an outline covers no map pixel.
        Cancelled: `progress` was cancelled.
    """
    outlines = MeasurementOutlines()
    if not isinstance(result, Segmentation):
        directory = find_result_directory(Path(result)) or Path(result)
        result, outlines = load_result(directory), read_outlines(directory / OUTLINES_FILENAME)
    outlines = override_outlines(
        outlines,
        result.record,
        bed=bed,
        macrodissection=macrodissection,
        regions=regions,
        field=field,
        field_mm=field_mm,
        margin_um=margin_um,
        gap_um=gap_um,
        stroma_high=stroma_high,
        least_counted=least_counted,
        lymphocytes_are_stroma=lymphocytes_are_stroma,
        rulers=rulers,
        reviewer=reviewer,
        comment=comment,
    )
    measurement = measure_segmentation(
        result,
        outlines.settings,
        outlines.zones,
        outlines.named_regions,
        outlines.field,
        progress or Progress(),
    )
    return apply_rulers_and_remarks(measurement, outlines)
