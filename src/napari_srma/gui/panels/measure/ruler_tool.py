"""Drawing and moving rulers on the active slide, in any tab and without a map."""

from dataclasses import replace
from itertools import count

import numpy as np
from psygnal import Signal

from napari_srma.analysis.measurement.formatting import format_length
from napari_srma.analysis.measurement.rulers import Ruler
from napari_srma.core.grid import Grid
from napari_srma.gui.layers.context import ViewerContext
from napari_srma.gui.panels.measure.canvas_labels import CanvasGetter
from napari_srma.gui.panels.measure.controller import MeasureController
from napari_srma.gui.panels.measure.line_layer import Line, LineLayer
from napari_srma.gui.state.entries import SlideEntry
from napari_srma.io.exports.zones import RULER_COLOUR

RULERS_LAYER_NAME = "Rulers"
_MIN_LENGTH_SCREEN_PX = 4
"""A shorter line is a click, for which napari creates a line of a default size."""
_POSITION_TOLERANCE_PX = 0.1
"""napari stores vertices as float32."""


def _has_points(ruler: Ruler, points: np.ndarray) -> bool:
    return np.allclose([ruler.start, ruler.end], points, rtol=0, atol=_POSITION_TOLERANCE_PX)


class RulerTool:
    """Keeps a layer and the rulers in `controller.outlines` equal."""

    changed = Signal()
    """The rulers, their lengths or `mode` changed."""

    def __init__(
        self, context: ViewerContext, controller: MeasureController, get_canvas: CanvasGetter
    ) -> None:
        self._context = context
        self._session = context.session
        self._controller = controller
        self._get_canvas = get_canvas
        self._lines: LineLayer | None = None
        self._entry: SlideEntry | None = None
        controller.connect(controller.outlines_loaded, self._schedule_refresh)
        controller.connect(context.session.resolution_changed, self._schedule_refresh)
        context.viewer.layers.selection.events.active.connect(self._on_mode_changed)

    @property
    def rulers(self) -> tuple[Ruler, ...]:
        return self._controller.outlines.rulers

    @property
    def is_available(self) -> bool:
        return self._controller.has_outlines

    @property
    def mode(self) -> str:
        """napari's mode: "add_line" while drawing, "direct" while moving, or "pan_zoom"."""
        lines, active_layer = self._lines, self._context.viewer.layers.selection.active
        return lines.layer.mode if lines and lines.layer is active_layer else "pan_zoom"

    def format_length(self, length_px: float) -> str:
        """Return the length at the slide's current resolution, or in pixels if it has none."""
        mpp = self._get_grid().mpp
        return format_length(length_px * mpp) if mpp else f"{length_px:.0f} px"

    def toggle_mode(self, mode: str) -> None:
        if self.mode == mode:
            self.end_tool()
        elif self.is_available:
            indices = range(len(self.rulers) if mode == "direct" else 0)
            self._ensure_lines().start_tool(mode, indices)
        self.changed.emit()

    def end_tool(self) -> None:
        if self._lines is not None:
            self._lines.layer.mode = "pan_zoom"
            self._lines.layer.selected_data = set()

    def rename_ruler(self, index: int, name: str) -> None:
        """An empty `name` is ignored."""
        rulers, name = list(self.rulers), " ".join(name.split())
        if name and index < len(rulers) and name != rulers[index].name:
            rulers[index] = rulers[index].model_copy(update={"name": name})
            self._save_rulers(rulers)
        self._refresh_layer()

    def delete_ruler(self, index: int) -> None:
        self._save_rulers([*self.rulers[:index], *self.rulers[index + 1 :]])
        self._refresh_layer()

    def _get_grid(self) -> Grid:
        """Return a grid whose cells are slide pixels. Its shape is not used."""
        entry, result = self._session.active_slide, self._session.active_result
        mpp = result.segmentation.labels.grid.mpp if result else entry and entry.resolution.mpp
        return Grid(0, 0, 1, (1, 1), mpp or 0)

    def _save_rulers(self, rulers: list[Ruler]) -> None:
        self._controller.set_outlines(replace(self._controller.outlines, rulers=tuple(rulers)))

    def _ensure_lines(self) -> LineLayer:
        if not (self._lines and self._lines.is_open):
            self._lines = LineLayer(
                self._context,
                self._get_canvas,
                RULERS_LAYER_NAME,
                self._get_grid(),
                tab=None,
                colour=RULER_COLOUR,
                on_edit=self._apply_edit,
            )
            self._draw_rulers(self._lines)
            self._lines.layer.events.mode.connect(self._on_mode_changed)
            self._lines.layer.events.set_data.connect(self._refresh_labels)
            self._refresh_labels()
        return self._lines

    def _draw_rulers(self, lines: LineLayer) -> None:
        points = [np.array([ruler.start, ruler.end]) for ruler in self.rulers]
        lines.set_lines([Line(pair, RULER_COLOUR) for pair in points], "line")

    def _on_mode_changed(self) -> None:
        self.changed.emit()

    def _schedule_refresh(self) -> None:
        self._context.registry.run_when_safe(self._refresh_layer)

    def _refresh_layer(self) -> None:
        entry = self._session.active_slide
        if self._lines and (entry is not self._entry or not self.rulers):
            lines, self._lines = self._lines, None
            lines.close()
        self._entry = entry
        if self.rulers:
            lines = self._ensure_lines()
            lines.align_to_grid(self._get_grid())
            vertices = lines.get_vertices()
            is_drawn = len(vertices) == len(self.rulers) and all(
                len(points) == 2 and _has_points(ruler, points)
                for ruler, points in zip(self.rulers, vertices, strict=True)
            )
            if not is_drawn:
                self._draw_rulers(lines)
            self._refresh_labels()
        self.changed.emit()

    def _refresh_labels(self) -> None:
        """Label the layer's lines, including one that is being dragged."""
        if self._lines is not None:
            names = [f"{ruler.name}: " for ruler in self.rulers]
            lengths = [
                self.format_length(np.linalg.norm(points[-1] - points[0]))
                for points in self._lines.get_vertices()
            ]
            names += [""] * len(lengths)
            self._lines.set_labels(
                [f"{name}{text}" for name, text in zip(names, lengths, strict=False)]
            )

    def _create_name(self) -> str:
        names = {ruler.name for ruler in self.rulers}
        return next(name for index in count(1) if (name := f"Ruler {index}") not in names)

    def _apply_edit(self) -> None:
        assert self._lines is not None
        vertices = [points[[0, -1]] for points in self._lines.get_vertices()]
        rulers = list(self.rulers)
        if len(vertices) < len(rulers):
            rulers = [
                ruler for ruler in rulers if any(_has_points(ruler, points) for points in vertices)
            ]
        else:
            names = [ruler.name for ruler in rulers] + [self._create_name()] * len(vertices)
            rulers = [
                Ruler(name=name, start=start, end=end)
                for name, (start, end) in zip(names, np.round(vertices, 2).tolist(), strict=False)
            ]
        is_added = len(rulers) > len(self.rulers)
        screen_scale = self._context.viewer.scene.camera.zoom * self._lines.layer.scale[0]
        if is_added and rulers[-1].length_px * screen_scale < _MIN_LENGTH_SCREEN_PX:
            rulers.pop()
        if tuple(rulers) != self.rulers:
            self._save_rulers(rulers)
        # napari is still handling the mouse event.
        if is_added:
            self._session.scheduler.post_callback(self.end_tool)
        self._session.scheduler.post_callback(self._refresh_layer)
