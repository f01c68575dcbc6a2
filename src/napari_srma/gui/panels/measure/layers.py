"""A measurement's zones and fields on the slide, and the user's edits to them.

A napari layer takes about 0.1 s to add and remove. One read-only layer therefore holds all lines,
and is reused for the next slide. The outline that is being edited gets a second one.
"""

from dataclasses import replace

import numpy as np
import shapely
from psygnal import Signal

from napari_srma.analysis.measurement.formatting import ZONE_TITLES
from napari_srma.analysis.measurement.metrics import Measurement
from napari_srma.gui.layers.context import ViewerContext
from napari_srma.gui.layers.coordinates import convert_shapes_to_geometries
from napari_srma.gui.layers.registry import Tab
from napari_srma.gui.panels.measure.canvas_labels import CanvasGetter
from napari_srma.gui.panels.measure.controller import MeasureController
from napari_srma.gui.panels.measure.line_layer import Colour, Line, LineLayer
from napari_srma.gui.state.entries import ResultEntry
from napari_srma.io.exports.zones import (
    FIELD_COLOUR,
    MARGIN_COLOUR,
    ZONE_COLOURS,
    make_field_circle,
    trace_mask_outline,
    trace_smooth_outline,
)

BED, DISSECTION = ZONE_TITLES["tumour_bed"], ZONE_TITLES["macrodissection"]
FIELD, HOTSPOTS, REGIONS, MARGIN = "Your field", "Hotspots", "Measured regions", "Invasive margin"
ZONES_LAYER_NAME = "Zones and fields"
COLOUR_BY_NAME: dict[str, Colour] = {
    BED: ZONE_COLOURS["tumour_bed"],
    MARGIN: MARGIN_COLOUR,
    HOTSPOTS: (255, 255, 255),
    FIELD: FIELD_COLOUR,
    DISSECTION: ZONE_COLOURS["macrodissection"],
    REGIONS: (255, 110, 0),
}
_ZONE_BY_NAME = {BED: "tumour_bed", DISSECTION: "macrodissection"}
_MODE_BY_NAME = {BED: "direct", DISSECTION: "direct", FIELD: "select", REGIONS: "add_polygon"}
_SIMPLIFY_TOLERANCE_UM = 60
"""An editable outline needs few vertices."""


def _list_rings(geometry: shapely.Geometry) -> list[np.ndarray]:
    """Return the closed rings of a geometry of polygons, or of closed lines."""
    lines = geometry.boundary if geometry.area else geometry
    return [shapely.get_coordinates(line) for line in shapely.get_parts(lines) if line.length]


class MeasureLayers:
    """Follows `controller`. The layers use the data coordinates of the measured map."""

    editing_changed = Signal()

    def __init__(
        self, context: ViewerContext, controller: MeasureController, get_canvas: CanvasGetter
    ) -> None:
        self.edited_name: str | None = None
        """One of BED, DISSECTION, FIELD and REGIONS while it has its own layer."""
        self._context = context
        self._controller = controller
        self._get_canvas = get_canvas
        self._zones: LineLayer | None = None
        self._editor: LineLayer | None = None
        self._result: ResultEntry | None = None
        self._measurement: Measurement | None = None
        controller.connect(controller.changed, self._schedule_refresh)

    def start_editing(self, name: str) -> None:
        """Move the outline `name` to a layer of its own, and select that."""
        if self._result is None or self._measurement is None:
            self.editing_changed.emit()
            return
        if name != self.edited_name or not (self._editor and self._editor.is_open):
            self._close_editor()
            self.edited_name = name
            self._editor = LineLayer(
                self._context,
                self._get_canvas,
                name,
                self._result.segmentation.labels.grid,
                tab=Tab.MEASURE,
                colour=COLOUR_BY_NAME[name],
                on_edit=self._apply_edit,
            )
            self._draw_editor(self._editor, name)
            self._draw_zones()
        shape_count = self._editor.layer.nshapes
        if shape_count or name == FIELD:
            self._editor.start_tool(_MODE_BY_NAME[name], range(shape_count * (name != REGIONS)))
        else:
            self._editor.start_tool("add_polygon")
        self.editing_changed.emit()

    def stop_editing(self) -> None:
        if self._editor is not None:
            self._close_editor()
            self._draw_zones()
            self.editing_changed.emit()

    def add_outline(self) -> None:
        """Let the user draw a further polygon of the edited zone."""
        if self._editor is not None:
            self._editor.start_tool("add_polygon")

    def _close_editor(self) -> None:
        if editor := self._editor:
            editor.layer.mode = "pan_zoom"  # Completes an unfinished polygon.
            self._editor = self.edited_name = None
            editor.close()
            # napari selects a neighbour of a removed layer, which may be a map in paint mode.
            self._context.viewer.layers.selection.clear()

    def _schedule_refresh(self) -> None:
        self._context.registry.run_when_safe(self._refresh_layers)

    def _refresh_layers(self) -> None:
        result, measurement = self._controller.result, self._controller.measurement
        if result is not self._result:
            self._result = self._measurement = None
            self.stop_editing()
            self._result = result
            if self._zones is not None:
                self._zones.set_lines([], "path")
                self._context.session.scheduler.post_callback(self._close_unused_layer)
        # A measurement that differs only in its rulers or remarks shares its masks.
        if not measurement or (self._measurement and measurement.masks is self._measurement.masks):
            return
        if self._measurement is None and self._zones and self._zones.is_open:
            self._zones.move_to_slide(measurement.result.labels.grid)
        self._measurement = measurement
        self._draw_zones()
        if self._editor and self.edited_name:
            self._editor.align_to_grid(measurement.result.labels.grid)
            zone = _ZONE_BY_NAME.get(self.edited_name)
            if self.edited_name == FIELD or (zone and zone not in measurement.figures.drawn):
                self._draw_editor(self._editor, self.edited_name)

    def _close_unused_layer(self) -> None:
        if self._zones is not None and not self._controller.is_measuring:
            zones, self._zones = self._zones, None
            zones.close()

    def _apply_edit(self) -> None:
        if self._editor is None or self._result is None:
            return
        layer, grid = self._editor.layer, self._result.segmentation.labels.grid
        areas = [
            shapely.transform(geometry, grid.to_slide)
            for geometry in convert_shapes_to_geometries(layer, layer)
            if geometry.area
        ]
        outlines = self._controller.outlines
        if self.edited_name == FIELD:
            outlines = replace(outlines, field=areas[-1].centroid.coords[0] if areas else None)
        elif self.edited_name == REGIONS:
            outlines = replace(outlines, regions=areas)
        elif self.edited_name:
            outlines = outlines.with_zone(_ZONE_BY_NAME[self.edited_name], areas)
        self._controller.set_outlines(outlines)

    def _draw_editor(self, editor: LineLayer, name: str) -> None:
        measurement, outlines = self._measurement, self._controller.outlines
        if measurement is None:
            return
        grid, colour = measurement.result.labels.grid, COLOUR_BY_NAME[name]
        if name == FIELD:
            corners = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * 500 / grid.mpp
            centres = [outlines.field] if outlines.field else []
            lines = [Line(corners * outlines.settings.field_mm + xy, colour) for xy in centres]
            editor.set_lines(lines, "ellipse")
            return
        if name == REGIONS:
            polygons = shapely.get_parts(outlines.regions)
            rings = list(map(shapely.get_coordinates, shapely.get_exterior_ring(polygons)))
        elif (zone := _ZONE_BY_NAME[name]) in outlines.zones:
            rings = _list_rings(outlines.zones[zone])
        elif zone in measurement.masks:
            outline = trace_mask_outline(measurement.masks[zone], grid)
            rings = _list_rings(outline.simplify(_SIMPLIFY_TOLERANCE_UM / grid.mpp))
        else:
            rings = []
        editor.set_lines([Line(ring[:-1], colour) for ring in rings], "polygon")

    def _list_lines(self, measurement: Measurement) -> list[Line]:
        metrics, masks = measurement.figures, measurement.masks
        grid, outlines = measurement.result.labels.grid, self._controller.outlines
        geometries = [(REGIONS, region, "") for region in outlines.regions]
        if "tumour_bed" in masks:
            margin = masks["inner_margin"] | masks["outer_margin"]
            bed = outlines.zones.get("tumour_bed") or trace_smooth_outline(
                masks["tumour_bed"], grid
            )
            geometries += [(MARGIN, trace_smooth_outline(margin, grid), ""), (BED, bed, "")]
        if "macrodissection" in masks.keys() & outlines.zones.keys():
            geometries.append((DISSECTION, outlines.zones["macrodissection"], ""))
        for rank, field in enumerate(metrics.hotspots, start=1):
            if field != metrics.field:
                geometries.append((HOTSPOTS, make_field_circle(field, grid), str(rank)))
        if metrics.field:
            geometries.append((FIELD, make_field_circle(metrics.field, grid), ""))
        return [
            Line(ring, COLOUR_BY_NAME[name], label)
            for name, geometry, label in geometries
            if name != self.edited_name
            for ring in _list_rings(geometry)
        ]

    def _draw_zones(self) -> None:
        if self._measurement is None:
            return
        lines, grid = self._list_lines(self._measurement), self._measurement.result.labels.grid
        if not (self._zones and self._zones.is_open):
            if not lines:
                return
            self._zones = LineLayer(
                self._context, self._get_canvas, ZONES_LAYER_NAME, grid, tab=Tab.MEASURE
            )
        self._zones.align_to_grid(grid)
        self._zones.set_lines(lines, "path")
