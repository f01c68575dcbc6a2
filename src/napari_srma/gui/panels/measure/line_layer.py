"""A Shapes layer whose lines have a constant width on screen."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from napari.layers import Shapes
from napari.utils.events import Event

from napari_srma.core.grid import Grid
from napari_srma.gui.layers.context import ViewerContext
from napari_srma.gui.layers.coordinates import (
    convert_slide_to_layer,
    get_placement_options,
    set_layer_options,
)
from napari_srma.gui.layers.maps.early_slicing import create_next_frame_call
from napari_srma.gui.layers.registry import Tab
from napari_srma.gui.panels.measure.canvas_labels import CanvasGetter, CanvasLabels

_WIDTH_PX = 2
_MAX_WIDTH_RATIO = 1.25
"""A zoom triangulates the lines again once their width on screen is off by this factor."""

type Colour = tuple[int, int, int]


@dataclass(frozen=True)
class Line:
    points: np.ndarray
    """(x, y) in slide coordinates: the vertices of a napari shape."""
    colour: Colour
    label: str = ""


def _convert_colour(colour: Colour) -> np.ndarray:
    return np.array([*colour, 255]) / 255


class LineLayer:
    """Owns one layer on the active slide, until `close`. Its data coordinates are `grid`'s."""

    def __init__(
        self,
        context: ViewerContext,
        get_canvas: CanvasGetter,
        name: str,
        grid: Grid,
        *,
        tab: Tab | None,
        colour: Colour = (0, 0, 0),
        on_edit: Callable[[], None] | None = None,
    ) -> None:
        """The user's new shapes have `colour`. Without `on_edit`, the layer is read-only."""
        self._context = context
        self._viewer = context.viewer
        self._grid = grid
        self._on_edit = on_edit
        self._is_updating = False
        self._labels: list[str] = []
        self.layer = Shapes(
            ndim=2,
            name=name,
            opacity=1,
            **get_placement_options(grid, context.slide_layers.active_layer),
        )
        self.layer.current_edge_color = _convert_colour(colour)
        self.layer.current_face_color = "transparent"
        self.layer.current_edge_width = self._get_width()
        self.layer.editable = on_edit is not None
        self.layer.events.data.connect(self._on_data_changed)
        self._canvas_labels = CanvasLabels(self._viewer, self.layer, get_canvas)
        self._call_next_frame = create_next_frame_call(context.session.scheduler, self._follow_view)
        selection = list(self._viewer.layers.selection)
        context.registry.add_overlay(self.layer, tab=tab)
        self._viewer.layers.selection = selection  # The user may be painting on it.
        camera_events, list_events = self._viewer.scene.camera.events, self._viewer.layers.events
        self._emitters = (
            *(camera_events.zoom, camera_events.center, self._viewer.canvas.events.size),
            *(list_events.inserted, list_events.removed, self.layer.events.visible),
        )
        for emitter in self._emitters:
            emitter.connect(self._schedule_view_update)

    @property
    def is_open(self) -> bool:
        """False after `close`, or if the user has deleted the layer."""
        return self._context.registry.is_in_viewer(self.layer)

    def close(self) -> None:
        self._on_edit = None
        for emitter in self._emitters:
            emitter.disconnect(self._schedule_view_update)
        self._context.registry.remove_layer(self.layer)
        self._canvas_labels.show_texts([])

    def align_to_grid(self, grid: Grid) -> None:
        """Follow a change of resolution. `grid` has the same cells as before."""
        self._grid = grid
        options = get_placement_options(grid, self._context.slide_layers.active_layer)
        if not np.allclose(self.layer.scale, options.get("scale", 1)):
            set_layer_options(self.layer, options)
        self._schedule_view_update()

    def move_to_slide(self, grid: Grid) -> None:
        """Place the layer on `grid` of the active slide, above that slide's layers."""
        self._grid, layers = grid, self._viewer.layers
        slide_layer = self._context.slide_layers.active_layer
        set_layer_options(self.layer, get_placement_options(grid, slide_layer))
        if self.layer in layers:
            layers.move(layers.index(self.layer), len(layers))

    def get_vertices(self) -> list[np.ndarray]:
        """Return each shape's vertices as (x, y) in slide coordinates."""
        return [
            self._grid.to_slide(Grid.from_napari(vertices.astype(float)))
            for vertices in self.layer.data
        ]

    def set_lines(self, lines: Sequence[Line], shape_type: str) -> None:
        layer, had_selection = self.layer, bool(self.layer.selected_data)
        self._is_updating = True
        try:
            if layer.nshapes:
                layer.selected_data = set()
                layer.data = []
            self.set_labels([])
            if lines:
                layer.current_edge_width = self._get_width()
                layer.add(
                    [convert_slide_to_layer(self._grid, line.points) for line in lines],
                    shape_type=shape_type,
                    edge_color=np.array([_convert_colour(line.colour) for line in lines]),
                )
                self.set_labels([line.label for line in lines])
            if had_selection:
                layer.selected_data = set(range(len(lines)))
        finally:
            self._is_updating = False

    def set_labels(self, labels: list[str]) -> None:
        """Set one label for each shape."""
        labels = labels if any(labels) else []
        if labels != self._labels:
            self._labels = labels
            # Export view prints the layer's text. Drawing it would compile shaders for a second.
            self.layer.text = {"string": labels, "visible": False}
        self._schedule_view_update()

    def start_tool(self, mode: str, selected_indices: Sequence[int] = ()) -> None:
        """Select the layer, in napari's `mode`."""
        self._context.overlay_toggle.show_overlays()
        self._viewer.layers.selection.active = self.layer
        self.layer.visible = True
        self.layer.mode = mode
        self.layer.selected_data = set(selected_indices)

    def _get_width(self) -> float:
        return float(_WIDTH_PX / (self._viewer.scene.camera.zoom * self.layer.scale[0]))

    def _schedule_view_update(self) -> None:
        self._call_next_frame()

    def _follow_view(self) -> None:
        self._canvas_labels.show_texts(self._labels)
        width = self._get_width()
        ratio = width / self.layer.current_edge_width
        if self.layer in self._viewer.layers and max(ratio, 1 / ratio) > _MAX_WIDTH_RATIO:
            self.layer.current_edge_width = width
            self.layer.edge_width = width
            self.layer.refresh(thumbnail=False, extent=False)

    def _on_data_changed(self, event: Event) -> None:
        is_user_edit = not self._is_updating and event.action in {"added", "changed", "removed"}
        if is_user_edit and self._on_edit:
            self._on_edit()
