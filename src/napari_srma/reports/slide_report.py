"""The content of a slide's report: the findings on one page, and their details on the next."""

from collections.abc import Sequence
from datetime import date
from functools import partial

import numpy as np
import shapely
from PIL import Image

from napari_srma.analysis.measurement.formatting import (
    ZONE_TITLES,
    format_field,
    format_key_metrics,
    format_length,
    format_percent,
    format_stroma_summary,
    get_named_fields,
    list_compositions,
)
from napari_srma.analysis.measurement.metrics import Measurement
from napari_srma.analysis.measurement.stroma_fields import StromaField
from napari_srma.core.grid import Box, Grid, Window
from napari_srma.io.exports.map_rendering import (
    DrawMode,
    MapStyle,
    draw_map,
    list_drawn_classes,
)
from napari_srma.io.exports.zones import (
    FIELD_COLOUR,
    MARGIN_COLOUR,
    RULER_COLOUR,
    ZONE_COLOURS,
    make_field_circle,
    trace_smooth_outline,
)
from napari_srma.reports import figures
from napari_srma.reports.document import (
    COLUMN_GAP_MM,
    PAGE_WIDTH_MM,
    Block,
    Columns,
    Document,
    Figure,
    Legend,
    LegendEntry,
    Picture,
    Table,
    Text,
)
from napari_srma.reports.slide_text import describe_method, describe_status
from napari_srma.reports.view_figure import ShapeDrawing
from napari_srma.slides.slide import Slide

_HALF_WIDTH_MM = (PAGE_WIDTH_MM - COLUMN_GAP_MM) / 2
_QUARTER_WIDTH_MM = (_HALF_WIDTH_MM - COLUMN_GAP_MM) / 2
_SLIDE_HEIGHT_MM, _FIELD_HEIGHT_MM = 76, 76
_LINE_MM = 0.15
_FIELD_MARGIN_FRACTION = 0.03
_MAP_STYLE = MapStyle(mode=DrawMode.FILL)
_COMPOSITIONS_PER_TABLE = 6
_MAX_HEADLINE_LENGTH = 70
_create_shape = partial(ShapeDrawing, line_mm=_LINE_MM)


def _list_zone_shapes(measurement: Measurement) -> list[ShapeDrawing]:
    grid, masks = measurement.result.labels.grid, measurement.masks
    if "tumour_bed" not in masks:
        return []
    shapes = (
        _create_shape(name, trace_smooth_outline(mask, grid), colour)
        for name, mask, colour in (
            ("Invasive margin", masks["inner_margin"] | masks["outer_margin"], MARGIN_COLOUR),
            (ZONE_TITLES["tumour_bed"], masks["tumour_bed"], ZONE_COLOURS["tumour_bed"]),
        )
    )
    return [shape for shape in shapes if not shape.geometry.is_empty]


def _list_fields_and_rulers(measurement: Measurement) -> list[ShapeDrawing]:
    grid, metrics = measurement.result.labels.grid, measurement.figures
    shapes = []
    for name, field in get_named_fields(metrics).items():
        label = name.removeprefix("Hotspot ") if field is not metrics.field else "Field"
        shapes.append(_create_shape("Field", make_field_circle(field, grid), FIELD_COLOUR, label))
    for index, ruler in enumerate(metrics.rulers, start=1):
        line = shapely.LineString([ruler.start, ruler.end])
        shapes.append(_create_shape("Ruler", line, RULER_COLOUR, f"R{index}"))
    return shapes


def _get_tissue_box(measurement: Measurement) -> Box:
    labels = measurement.result.labels
    mask = labels.tissue_mask | (measurement.result.get_excluded_artefacts() > 0)
    for zone_mask in measurement.masks.values():
        mask |= zone_mask
    return labels.grid.crop_to_window(
        Window.from_mask(mask) if mask.any() else labels.analysed_window
    ).box


def _create_picture(rgb: np.ndarray, view: Grid, shapes: Sequence[ShapeDrawing]) -> Picture:
    for shape in shapes:
        rgb, _ = shape.draw(rgb, view)
    image = Image.fromarray(rgb)
    return Picture.from_image(
        figures.add_scale_bar(image, view), image.width / figures.PIXELS_PER_MM
    )


def _create_figure_pair(
    measurement: Measurement,
    slide: Slide | None,
    view: Grid,
    shapes: Sequence[ShapeDrawing],
    caption: str,
    map_only_shapes: Sequence[ShapeDrawing] = (),
) -> list[list[Block]]:
    """Return two columns: `view` in plain H&E, and under its map. Without `slide`, one."""
    rgb = figures.read_view(slide, view)
    mapped_rgb = draw_map(rgb, measurement.result, view, _MAP_STYLE)
    map_picture = _create_picture(mapped_rgb, view, [*map_only_shapes, *shapes])
    if slide is None:
        return [[Figure(map_picture, caption)]]
    picture = _create_picture(rgb, view, shapes)
    return [[Figure(picture, caption)], [Figure(map_picture, "The same, with the tissue map")]]


def _create_field_columns(
    measurement: Measurement, slide: Slide | None, name: str, field: StromaField, width_mm: float
) -> list[list[Block]]:
    grid = measurement.result.labels.grid
    circle = make_field_circle(field, grid)
    box = shapely.buffer(
        circle, _FIELD_MARGIN_FRACTION * 1000 * field.diameter_mm / grid.mpp
    ).bounds
    view = figures.fit_view(box, grid.mpp, width_mm, min(width_mm, _FIELD_HEIGHT_MM))
    caption = (
        f"{name}, {field.diameter_mm:g} mm across, at x {field.x:.0f}, y {field.y:.0f}: "
        f"{format_field(field)}"
    )
    shapes = [_create_shape("Field", circle, FIELD_COLOUR)]
    return _create_figure_pair(measurement, slide, view, shapes, caption)


def _create_slide_blocks(measurement: Measurement, slide: Slide | None) -> list[Block]:
    zones, shapes = _list_zone_shapes(measurement), _list_fields_and_rulers(measurement)
    geometries, result = [shape.geometry for shape in zones + shapes], measurement.result
    box = shapely.total_bounds([shapely.box(*_get_tissue_box(measurement)), *geometries])
    view = figures.fit_view(box, result.labels.grid.mpp, _HALF_WIDTH_MM, _SLIDE_HEIGHT_MM)
    entries = [
        *(LegendEntry(item.name, item.colour) for item in list_drawn_classes(result, view)),
        *(LegendEntry(shape.name, shape.colour, "line") for shape in zones + shapes),
    ]
    columns = _create_figure_pair(measurement, slide, view, shapes, "The analysed tissue", zones)
    return [Columns(columns), Legend(list(dict.fromkeys(entries)))]


def _create_headline(summary: str) -> list[Block]:
    """Return `summary` as a headline, or only its first sentence if it takes more than a line."""
    if len(summary) <= _MAX_HEADLINE_LENGTH:
        return [Text(summary, "lead")]
    answer, _, explanation = summary.partition(". ")
    return [Text(f"{answer}.", "lead"), Text(explanation)]


def _create_findings(measurement: Measurement) -> Columns:
    """Return the key metrics and the ruler lines in two columns of equal length."""
    metrics = measurement.figures
    rows = [
        *(
            (f"R{index}: {ruler.name}", format_length(ruler.length_um))
            for index, ruler in enumerate(metrics.rulers, start=1)
        ),
        ("Tissue analysed", f"{metrics.composition.tissue_mm2:.2f} mm²"),
        *format_key_metrics(metrics).items(),
    ]
    middle = (len(rows) + 1) // 2
    return Columns([[Table((), part, "wr")] for part in (rows[:middle], rows[middle:])])


def _create_dissection_blocks(measurement: Measurement, slide: Slide | None) -> list[Block]:
    mask, grid = measurement.masks.get("macrodissection"), measurement.result.labels.grid
    if mask is None:
        return []
    left, top, right, bottom = box = _get_tissue_box(measurement)
    width_mm, height_mm = (right - left) * grid.mpp / 1000, (bottom - top) * grid.mpp / 1000
    view = figures.fit_view(box, grid.mpp, max(width_mm, _QUARTER_WIDTH_MM), height_mm)
    rgb = figures.read_view(slide, view)
    if slide is None:
        rgb = draw_map(rgb, measurement.result, view, _MAP_STYLE)
    outline = trace_smooth_outline(mask, grid)
    shape = ShapeDrawing("Area to dissect", outline, ZONE_COLOURS["macrodissection"])
    caption = (
        "True scale when printed at 100%: check the scale bar with a ruler, and lay the glass "
        f"slide over the outline. The tissue measures {width_mm:.1f} × {height_mm:.1f} mm."
    )
    picture = _create_picture(rgb, view, [shape])
    return [Text("Area to dissect", "heading"), Figure(picture, caption)]


def _create_composition_tables(measurement: Measurement) -> list[Block]:
    """Return tables with one row for each class, and a column for each zone and region."""
    metrics = measurement.figures
    classes = [
        tissue_class
        for tissue_class in measurement.result.labels.classes
        if tissue_class.code in metrics.composition.share
    ]
    named_compositions = list_compositions(metrics)
    tables: list[Block] = []
    for start in range(0, len(named_compositions), _COMPOSITIONS_PER_TABLE):
        names, compositions = zip(
            *named_compositions[start : start + _COMPOSITIONS_PER_TABLE], strict=True
        )
        rows = [["Tissue, mm²", *(f"{item.tissue_mm2:.2f}" for item in compositions)]]
        for tissue_class in classes:
            code = tissue_class.code
            cells = [format_percent(item.share[code]) for item in compositions]
            if start == 0:  # The first composition is the slide's.
                cells[0] = f"{metrics.composition.area_mm2[code]:.2f} mm² ({cells[0]})"
            rows.append([tissue_class.name, *cells])
        tables.append(Table(["", *names], rows, "w" + "r" * len(names)))
    return tables


def build_slide_report(measurement: Measurement, slide: Slide | None) -> Document:
    """Return the report of `measurement`, dated today. Without `slide` it has no H&E images."""
    metrics = measurement.figures
    fields = list(get_named_fields(metrics).items())
    blocks: list[Block] = [
        describe_status(measurement),
        *_create_headline(format_stroma_summary(metrics)),
        _create_findings(measurement),
    ]
    if measurement.comment.strip():
        blocks.append(Text(f"Comment: {measurement.comment.strip()}", "comment"))
    blocks += _create_slide_blocks(measurement, slide)
    if fields:
        blocks.append(
            Columns(_create_field_columns(measurement, slide, *fields[0], _HALF_WIDTH_MM))
        )

    blocks += [Text("Composition", "heading"), *_create_composition_tables(measurement)]
    if other_fields := fields[1:]:
        blocks.append(Text("Other fields", "heading"))
        for start in range(0, len(other_fields), 2):
            pairs = [
                [Columns(_create_field_columns(measurement, slide, *item, _QUARTER_WIDTH_MM))]
                for item in other_fields[start : start + 2]
            ]
            blocks.append(Columns([*pairs, []][:2]))
    blocks += _create_dissection_blocks(measurement, slide)
    blocks += [Text("Method and settings", "heading"), *map(Text, describe_method(measurement))]
    reviewer = measurement.reviewer.strip()
    return Document(
        title=metrics.slide,
        subtitle=f"Tissue report of {date.today().isoformat()}. "
        + (f"Reviewer: {reviewer}" if reviewer else "No reviewer is recorded."),
        blocks=blocks,
    )
