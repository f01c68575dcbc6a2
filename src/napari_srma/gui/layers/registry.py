"""Adding, removing and hiding the plugin's layers safely."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from enum import StrEnum
from weakref import WeakKeyDictionary, WeakSet

from napari.components import ViewerModel
from napari.layers import Layer

from napari_srma.gui.layers.layer_pool import LayerPool
from napari_srma.gui.layers.visibility import LayerVisibility
from napari_srma.gui.state.scheduler import Scheduler


class Tab(StrEnum):
    """The tabbed panels in display order. The values are the widgets' names in napari.yaml."""

    SEGMENT = "Segment"
    MEASURE = "Measure"
    ANNOTATE = "Annotate"
    EVALUATE = "Evaluate"
    CAMS = "Compare CAMs"
    ADAPT = "Adapt"
    EXPLORE = "Explore"
    COHORT = "Cohort"


class LayerRegistry:
    """Tracks overlays: layers that a panel draws, which are no slide, region or ground truth.

    While a tab is in the background, its overlays are detached: they keep their state and can be
    updated, but are not in `viewer.layers`.
    """

    def __init__(self, viewer: ViewerModel, scheduler: Scheduler) -> None:
        self.viewer = viewer
        self.visibility = LayerVisibility()
        self.pool = LayerPool(viewer.layers, self.visibility)
        self.heatmap_layers: WeakSet[Layer] = WeakSet()
        """Maps are hidden while one of these is in `viewer.layers`."""
        self._scheduler = scheduler
        self._tab_by_overlay: WeakKeyDictionary[Layer, Tab | None] = WeakKeyDictionary()
        self._detached_layers: list[Layer] = []
        self._background_tabs: set[Tab] = set()
        self._event_depth = 0
        self._is_batching = False

    @property
    def layers(self) -> list[Layer]:
        """The viewer's layers, followed by the detached ones."""
        return [*self.viewer.layers, *self._detached_layers]

    def is_overlay(self, layer: Layer) -> bool:
        return layer in self._tab_by_overlay

    def is_in_viewer(self, layer: Layer | None) -> bool:
        """Return False for None and for a deleted layer, but True for a detached one."""
        return layer is not None and layer in self.layers

    def is_tab_visible(self, tab: Tab) -> bool:
        return tab not in self._background_tabs

    def add_overlay[LayerT: Layer](
        self, layer: LayerT, index: int | None = None, *, tab: Tab | None = None
    ) -> LayerT:
        """Insert `layer` at `index`, by default on top. With `tab`, it leaves with that tab."""
        self._tab_by_overlay[layer] = tab
        if tab in self._background_tabs:
            self._detached_layers.append(layer)
        else:
            self.pool.insert_layer(layer, index)
        return layer

    def remove_layer(self, layer: Layer | None) -> None:
        """Remove `layer` if it is in the viewer or detached."""
        if layer in self._detached_layers:
            self._detached_layers.remove(layer)
        elif self.is_in_viewer(layer):
            self.viewer.layers.remove(layer)

    def remove_tab_layers(self, tab: Tab) -> None:
        for layer in self.layers:
            if self._tab_by_overlay.get(layer) is tab:
                self.remove_layer(layer)

    def set_tab_visible(self, tab: Tab, is_visible: bool) -> None:
        """Detach the overlays of `tab`, or put them back on top."""
        if is_visible:
            self._background_tabs.discard(tab)
        else:
            self._background_tabs.add(tab)
        self.run_when_safe(self._synchronise_tab_layers)

    @contextmanager
    def batch_list_changes(self) -> Iterator[None]:
        """Make napari collect garbage and rebuild its scene once, instead of for every layer."""
        was_batching, self._is_batching = self._is_batching, True
        try:
            # napari's batches do not nest.
            with nullcontext() if was_batching else self.viewer.layers.batched_update():
                yield
        finally:
            self._is_batching = was_batching

    @contextmanager
    def defer_list_changes(self) -> Iterator[None]:
        """Mark the handling of a layer-list event, during which napari forbids list changes."""
        self._event_depth += 1
        try:
            yield
        finally:
            self._event_depth -= 1

    def run_when_safe(self, change_layers: Callable[[], None]) -> None:
        """Call `change_layers` now, or after the current layer-list event."""
        if self._event_depth:
            self._scheduler.post_callback(change_layers)
        else:
            change_layers()

    def _is_in_background(self, layer: Layer) -> bool:
        return self._tab_by_overlay.get(layer) in self._background_tabs

    def _synchronise_tab_layers(self) -> None:
        layer_list = self.viewer.layers
        outgoing = list(filter(self._is_in_background, layer_list))
        incoming = [layer for layer in self._detached_layers if not self._is_in_background(layer)]
        if not (outgoing or incoming):
            return
        selection = [layer for layer in layer_list.selection if layer not in outgoing]
        with self.batch_list_changes():
            for layer in outgoing:
                layer.mode = "pan_zoom"
                self._detached_layers.append(layer)
                layer_list.remove(layer)
            for layer in incoming:
                self._detached_layers.remove(layer)
                layer_list.append(layer)
        # napari selects a neighbour of a removed layer, which may be a map in paint mode.
        layer_list.selection = selection
