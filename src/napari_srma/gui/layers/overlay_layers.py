"""Displaying one overlay on the slide, or several side by side on copies of it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

from napari.layers import Image
from psygnal import Signal

from napari_srma.core.grid import Grid
from napari_srma.gui.layers.camera import get_view_size
from napari_srma.gui.layers.context import ViewerContext
from napari_srma.gui.layers.coordinates import align_layer, get_placement_options
from napari_srma.gui.layers.overlays import Overlay
from napari_srma.gui.layers.registry import Tab
from napari_srma.gui.layers.visibility import HideReason

_GRID_OPTIONS = {"shape": (-1, -1), "spacing": 4, "enabled": True}


class OverlayLayers:
    """The layers of a list of overlays.

    napari's grid groups layers by list index. Side by side, these layers therefore come first in
    the list and all others are hidden, until the user changes the list.
    """

    grid_interrupted = Signal()
    """The user changed the layer list, so the side-by-side view was closed."""

    def __init__(
        self, context: ViewerContext, tab: Tab | None = None, *, hides_maps: bool = True
    ) -> None:
        """With `tab`, a single overlay leaves with that tab. Clear a grid before it does."""
        self._tab, self._hides_maps = tab, hides_maps
        self._viewer = context.viewer
        self._registry = context.registry
        self._slide_layer: Image | None = None
        self._layers: list[Image] = []
        self._slide_copies: list[Image] = []
        self._annotation_copies: list[Image] = []
        self._annotation_layer = context.annotation_layer
        self._annotations = context.annotations
        self._grids: WeakKeyDictionary[Image, Grid] = WeakKeyDictionary()
        self._saved_grid_options: dict[str, Any] | None = None
        self._is_updating = False
        self._schedule_interruption = context.session.scheduler.debounce(self._interrupt_grid, 0)
        events = self._viewer.layers.events
        for emitter in (events.inserted, events.removed, events.reordered):
            emitter.connect(self._on_layer_list_changed)

    @property
    def is_side_by_side(self) -> bool:
        return self._saved_grid_options is not None

    @property
    def _has_annotations(self) -> bool:
        return bool(self._annotations.regions) and self._annotation_layer.layer is not None

    @property
    def _layer_lists(self) -> tuple[list[Image], ...]:
        return self._layers, self._slide_copies, self._annotation_copies

    def show_overlays(self, slide_layer: Image, overlays: list[Overlay]) -> None:
        """Display `overlays`, reusing layers, since creating one is slower than filling it."""
        self._schedule_interruption.cancel()
        is_side_by_side = len(overlays) > 1
        if (
            slide_layer is not self._slide_layer
            or is_side_by_side != self.is_side_by_side
            or (is_side_by_side and self._has_annotations != bool(self._annotation_copies))
            or not all(map(self._registry.is_in_viewer, chain(*self._layer_lists)))
        ):
            self.clear_layers()
        self._slide_layer = slide_layer
        is_grid_resized = is_side_by_side and len(overlays) != len(self._layers)
        with (
            self._update_layer_list(),
            self._registry.batch_list_changes() if is_grid_resized else nullcontext(),
        ):
            self._truncate_layers(len(overlays))
            for overlay in overlays[len(self._layers) :]:
                self._add_layer(slide_layer, overlay, is_side_by_side)
            for layer, overlay in zip(self._layers, overlays, strict=True):
                self._fill_layer(layer, overlay, slide_layer)
                # A colorbar that equals the first view's would only repeat it.
                is_repeated = overlay is not overlays[0] and (
                    overlay.colormap.name == overlays[0].colormap.name
                )
                layer.colorbar.visible = overlay.has_colorbar and not is_repeated
            if is_side_by_side:
                self._enable_grid()

    def clear_layers(self) -> None:
        self._slide_layer = None
        if self._layers:
            with self._update_layer_list(), self._registry.batch_list_changes():
                self._disable_grid()
                self._truncate_layers(0)

    def fit_camera(self) -> None:
        """Fill each view with the analysed area."""
        if self._layers:
            minimum, maximum = self._layers[0].extent.world
            camera = self._viewer.scene.camera
            camera.center = tuple((minimum + maximum) / 2)
            camera.zoom = min(get_view_size(self._viewer) / (maximum - minimum + 1e-9))

    def _on_layer_list_changed(self) -> None:
        if self.is_side_by_side and not self._is_updating:
            self._schedule_interruption()

    def _interrupt_grid(self) -> None:
        if self.is_side_by_side:
            self.clear_layers()
            self.grid_interrupted.emit()

    @contextmanager
    def _update_layer_list(self) -> Iterator[None]:
        """Ignore the block's list events, and restore the camera, which napari resets."""
        camera = self._viewer.scene.camera
        centre, zoom = camera.center, camera.zoom
        self._is_updating = True
        try:
            yield
        finally:
            camera.center, camera.zoom = centre, zoom
            self._is_updating = False

    def _truncate_layers(self, count: int) -> None:
        for layers in self._layer_lists:
            while len(layers) > count:
                self._registry.remove_layer(layers.pop())

    def _add_layer(self, slide_layer: Image, overlay: Overlay, is_side_by_side: bool) -> None:
        layer = Image(overlay.values, rgb=False, **get_placement_options(overlay.grid, slide_layer))
        layer.name_overlay.update({"visible": True, "box": True, "color": "white", "font_size": 9})
        layer.colorbar.update({"box": True, "position": "bottom_left"})
        if is_side_by_side:
            data, options, _ = slide_layer.as_layer_data_tuple()
            slide_copy = Image(data, **options | {"metadata": {}, "visible": True})
            index = sum(map(len, self._layer_lists))
            self._slide_copies.append(self._registry.add_overlay(slide_copy, index))
            self._registry.add_overlay(layer, index + 1)
            if self._has_annotations:
                annotation_copy = self._annotation_layer.create_copy()
                self._annotation_copies.append(annotation_copy)
                self._registry.add_overlay(annotation_copy, index + 2)
        else:
            if self._hides_maps:
                self._registry.heatmap_layers.add(layer)
            annotation_layer = self._annotation_layer.layer
            below_index = (
                None if annotation_layer is None else self._viewer.layers.index(annotation_layer)
            )
            self._registry.add_overlay(layer, below_index, tab=self._tab)
        self._layers.append(layer)
        self._grids[layer] = overlay.grid

    def _fill_layer(self, layer: Image, overlay: Overlay, slide_layer: Image) -> None:
        if layer.data is not overlay.values:
            layer.data = overlay.values
        if self._grids[layer] != overlay.grid:
            self._grids[layer] = overlay.grid
            align_layer(layer, overlay.grid, slide_layer)
        layer.name = overlay.name
        if layer.colormap.name != overlay.colormap.name:
            layer.colormap = overlay.colormap
        layer.contrast_limits = overlay.contrast_limits

    def _enable_grid(self) -> None:
        if self.is_side_by_side:
            return
        for layer in self._viewer.layers:
            if layer not in chain(*self._layer_lists):
                self._registry.visibility.set_hidden(layer, HideReason.GRID, True)
        grid = self._viewer.canvas.grid
        options = {"stride": 3 if self._annotation_copies else 2} | _GRID_OPTIONS
        self._saved_grid_options = {name: getattr(grid, name) for name in options}
        for name, value in options.items():
            setattr(grid, name, value)

    def _disable_grid(self) -> None:
        if self._saved_grid_options is None:
            return
        for name, value in reversed(self._saved_grid_options.items()):
            setattr(self._viewer.canvas.grid, name, value)
        self._saved_grid_options = None
        for layer in self._viewer.layers:
            self._registry.visibility.set_hidden(layer, HideReason.GRID, False)
