"""Turning mouse input on the annotation layer into edits."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from napari.layers import Image, Layer

from napari_srma.gui.layers.annotations.renderer import Draft
from napari_srma.gui.layers.camera import get_view_size
from napari_srma.gui.layers.context import ViewerContext
from napari_srma.gui.layers.coordinates import convert_world_to_pixels
from napari_srma.gui.panels.annotate.controller import AnnotateController, Tool

_LEFT_BUTTON = 1
_CLICK_TOLERANCE_PX = 5
_DRAFT_INTERVAL_MS = 30
_ERASER_COLOUR = 255, 255, 255
_STROKE_TOOLS = {Tool.BRUSH, Tool.ERASER}
_DRAG_TOOLS = {Tool.FREEHAND, *_STROKE_TOOLS}


class MouseTools:
    """Attaches the controller's tool to the layer. Selecting another layer ends the tool."""

    def __init__(self, context: ViewerContext, controller: AnnotateController) -> None:
        self._context = context
        self._viewer = context.viewer
        self._controller = controller
        self._layer: Image | None = None
        self._tool = Tool.MOVE
        self._points: list[np.ndarray] = []
        self._hover_points: list[np.ndarray] = []
        self._hidden_map: Layer | None = None
        self._suspended_callbacks: list[Callable[..., Any]] = []
        self._schedule_draft = context.session.scheduler.throttle(
            self._show_draft, _DRAFT_INTERVAL_MS
        )
        controller.connect(controller.changed, self._follow_tool)
        controller.connect(context.session.active_slide_changed, self.end_tool)
        controller.call_on_close(self._detach_layer)
        controller.call_on_close(partial(self._set_map_hidden, False))
        self._viewer.layers.selection.events.active.connect(self._on_selection_changed)

    def end_tool(self) -> None:
        self._controller.select_tool(Tool.MOVE)

    def finish_polygon(self) -> None:
        if self._tool is Tool.POLYGON and len(self._points) >= 3:
            self._controller.draw_outline(np.array(self._points))
            self.cancel_draft()

    def cancel_draft(self) -> None:
        self._points, self._hover_points = [], []
        self._show_draft()

    def undo_step(self) -> None:
        """Remove the unfinished polygon's last vertex, or else undo the last edit."""
        if self._points:
            self.remove_vertex()
        else:
            self._controller.annotations.undo_edit()

    def remove_vertex(self) -> None:
        del self._points[-1:]
        self._show_draft()

    def update_cursor(self) -> None:
        if self._layer is not None:
            self._layer.cursor_size = self._controller.brush_px * self._layer.scale[0]
            self._layer.cursor = "circle" if self._tool in _STROKE_TOOLS else "cross"
            self._layer.mouse_pan = self._tool not in _DRAG_TOOLS

    def _follow_tool(self) -> None:
        if self._controller.tool is self._tool:
            return
        self._detach_layer()
        self._tool = self._controller.tool
        self._set_map_hidden(self._tool is not Tool.MOVE)
        layer = None if self._tool is Tool.MOVE else self._context.annotation_layer.ensure_layer()
        if layer is None:
            return
        layer.visible = True
        layer.mouse_drag_callbacks.append(self._on_drag)
        layer.mouse_move_callbacks.append(self._on_move)
        layer.mouse_double_click_callbacks.append(self._on_double_click)
        layer.bind_key("Space", self._pan_while_held, overwrite=True)
        # napari zooms on a double click, which here ends a polygon.
        self._suspended_callbacks = list(self._viewer.mouse_double_click_callbacks)
        self._viewer.mouse_double_click_callbacks.clear()
        self._viewer.layers.selection.active = layer
        self._layer = layer
        self.update_cursor()

    def _set_map_hidden(self, is_hidden: bool) -> None:
        """Hide the prediction while the user draws: it has the same colours, and is a bias."""
        visibility = self._context.registry.visibility
        if is_hidden:
            self._context.overlay_toggle.show_overlays()
            map_layer = self._context.result_layers.active_map_layer
            if map_layer is not None and map_layer.visible:
                self._hidden_map = map_layer
                visibility.set_visible(map_layer, False)
        elif self._hidden_map is not None:
            visibility.set_visible(self._hidden_map, True)
            self._hidden_map = None

    def _detach_layer(self) -> None:
        layer, self._layer = self._layer, None
        if layer is None:
            return
        self.cancel_draft()
        layer.mouse_drag_callbacks.remove(self._on_drag)
        layer.mouse_move_callbacks.remove(self._on_move)
        layer.mouse_double_click_callbacks.remove(self._on_double_click)
        layer.bind_key("Space", None, overwrite=True)
        layer.cursor, layer.mouse_pan = "standard", True
        self._viewer.mouse_double_click_callbacks.extend(self._suspended_callbacks)

    def _on_selection_changed(self) -> None:
        if self._layer is not None and self._viewer.layers.selection.active is not self._layer:
            self.end_tool()

    def _pan_while_held(self, layer: Image) -> Iterator[None]:
        layer.mouse_pan, layer.cursor = True, "standard"
        yield
        self.update_cursor()

    def _get_position(self, layer: Image, event: Any) -> np.ndarray:
        return convert_world_to_pixels(layer, np.array([event.position[-2:]]))[0]

    def _get_screen_pixel_size(self, layer: Image) -> float:
        """Return the size of a screen pixel in slide pixels."""
        return 1 / (self._viewer.scene.camera.zoom * layer.scale[0])

    def _show_draft(self) -> None:
        draft = None
        if self._points:
            is_eraser = self._tool is Tool.ERASER
            draft = Draft(
                np.array([*self._points, *self._hover_points]),
                _ERASER_COLOUR if is_eraser else self._controller.selected_class.colour,
                self._controller.brush_px if self._tool in _STROKE_TOOLS else 0,
            )
        self._context.annotation_layer.set_draft(draft)

    def _on_move(self, layer: Image, event: Any) -> None:
        if self._tool is Tool.POLYGON and self._points:
            self._hover_points = [self._get_position(layer, event)]
            self._schedule_draft()

    def _on_double_click(self, layer: Image, event: Any) -> None:
        self.finish_polygon()

    def _on_drag(self, layer: Image, event: Any) -> Iterator[None]:
        if event.button != _LEFT_BUTTON:
            return
        self._context.overlay_toggle.show_overlays()
        if not layer.mouse_pan:
            yield from self._draw_while_dragging(layer, event)
        elif self._tool not in _DRAG_TOOLS:
            position, press_pixel = self._get_position(layer, event), np.array(event.pos)
            yield
            while event.type == "mouse_move":
                yield
            if np.hypot(*(event.pos - press_pixel)) <= _CLICK_TOLERANCE_PX:
                self._handle_click(layer, position)

    def _draw_while_dragging(self, layer: Image, event: Any) -> Iterator[None]:
        points = self._points = []
        while event.type != "mouse_release":
            points.append(self._get_position(layer, event))
            self._schedule_draft()
            yield
        if points is self._points and points:  # Escape or another tool replaces the list.
            if self._tool is Tool.FREEHAND:
                tolerance_px = self._get_screen_pixel_size(layer) / 2
                self._controller.draw_outline(np.array(points), tolerance_px)
            else:
                self._controller.draw_stroke(np.array(points))
            self.cancel_draft()

    def _handle_click(self, layer: Image, position: np.ndarray) -> None:
        pixel_size, (x, y) = self._get_screen_pixel_size(layer), position.tolist()
        if self._tool is Tool.WAND:
            self._controller.grow_region((x, y), get_view_size(self._viewer).min() / 2 * pixel_size)
        elif self._tool in {Tool.RELABEL, Tool.DELETE}:
            self._controller.relabel_region((x, y))
        elif len(self._points) >= 3 and (
            np.hypot(*(position - self._points[0])) <= _CLICK_TOLERANCE_PX * pixel_size
        ):
            self.finish_polygon()
        elif self._tool is Tool.POLYGON:
            self._points.append(position)
            self._show_draft()
