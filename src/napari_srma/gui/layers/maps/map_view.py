"""The two layers that display one map: transparent labels to paint on, and their outlines."""

from collections.abc import Callable
from functools import partial

import numpy as np
from napari.layers import Image, Labels

from napari_srma.analysis.label_interpolation import CONTEXT_CELLS
from napari_srma.core.grid import Grid, Window
from napari_srma.gui.layers.coordinates import align_layer, get_placement_options
from napari_srma.gui.layers.edit_watcher import LayerEditWatcher
from napari_srma.gui.layers.maps.early_slicing import create_next_frame_call
from napari_srma.gui.layers.maps.outline_pyramid import (
    OUTLINE_OPTIONS,
    ViewCache,
    create_outline_pyramid,
)
from napari_srma.gui.layers.maps.stroke_filter import StrokeFilter
from napari_srma.gui.layers.registry import LayerRegistry
from napari_srma.gui.layers.result_layers import LABELS_OPACITY, TAG_KEY, LayerRole, ResultTag
from napari_srma.gui.state.entries import ResultEntry
from napari_srma.gui.state.session import Session
from napari_srma.io.exports.map_rendering import MapStyle, render_map


class MapView:
    """Keeps `outline_layer` in step with the edits and the visibility of `layer`."""

    def __init__(
        self,
        result: ResultEntry,
        layer: Labels,
        session: Session,
        registry: LayerRegistry,
        get_style: Callable[[], MapStyle],
    ) -> None:
        self.layer = layer
        self.outline_layer: Image | None = None
        self.stroke_filter = StrokeFilter(layer, result)
        self.is_reusable = True
        """Whether `layer` may show another map. napari cannot discard an unfinished polygon."""
        self._result = result
        self._recorder = session.recorder
        self._registry = registry
        self._get_style = get_style
        self._cache = ViewCache(self._render_view)
        self._levels = create_outline_pyramid(result.uncalibrated.labels.grid, self._cache)
        self._schedule_refresh = create_next_frame_call(session.scheduler, self._refresh_outlines)
        result.set_label_values(layer.data)
        self._watcher = LayerEditWatcher(
            layer, session.scheduler, lambda: session.record_edit(result, layer.data)
        )
        self.stroke_filter.cells_changed.connect(self._on_cells_changed)
        layer.events.visible.connect(self._follow_visibility)
        layer.events.mode.connect(self._on_mode_changed)

    def close(self) -> None:
        if self._watcher.has_unreported_edit:
            self._recorder.record_strokes(self._result)
        self._watcher.close()
        self.stroke_filter.close()
        self.layer.events.visible.disconnect(self._follow_visibility)
        self.layer.events.mode.disconnect(self._on_mode_changed)
        outline_layer, self.outline_layer = self.outline_layer, None
        self._registry.run_when_safe(
            partial(self._registry.pool.release_layer, LayerRole.OUTLINES, outline_layer)
        )

    def add_outline_layer(self, slide_layer: Image | None) -> None:
        """Insert the outline layer under the map's, unless it exists."""
        layers = self._registry.viewer.layers
        if self.outline_layer is not None or self.layer not in layers:
            return
        options = {
            **OUTLINE_OPTIONS,
            "name": f"Outlines: {self._result.short_name}",
            "visible": self.layer.visible,
            "metadata": {TAG_KEY: ResultTag(self._result, LayerRole.OUTLINES)},
            **get_placement_options(self._levels[0].grid, slide_layer),
        }
        self.outline_layer = self._registry.pool.acquire_layer(
            LayerRole.OUTLINES, (self._levels, options, "image")
        )
        selection = list(layers.selection)
        self._registry.add_overlay(self.outline_layer, layers.index(self.layer))
        layers.selection = selection
        self.layer.opacity = 0

    def release_outline_layer(self) -> None:
        """Show the map's own pixels, after the user deleted the outline layer."""
        self.outline_layer = None
        self.layer.opacity = LABELS_OPACITY

    def align_outlines(self, slide_layer: Image) -> None:
        if self.outline_layer is not None:
            align_layer(self.outline_layer, self._levels[0].grid, slide_layer)
            self.redraw_outlines()

    def redraw_outlines(self) -> None:
        self._cache.clear()
        self._schedule_refresh()

    def _render_view(self, view: Grid) -> np.ndarray:
        return render_map(self._result.segmentation, view, self._get_style())

    def _on_cells_changed(self, window: Window) -> None:
        grid = self._result.uncalibrated.labels.grid
        self._cache.invalidate_box(grid.crop_to_window(window.expand_by(CONTEXT_CELLS)).box)
        self._schedule_refresh()

    def _refresh_outlines(self) -> None:
        if self.outline_layer is not None:
            self.outline_layer.refresh(thumbnail=False, extent=False)

    def _on_mode_changed(self) -> None:
        self.is_reusable &= self.layer.mode != "polygon"

    def _follow_visibility(self) -> None:
        if self.outline_layer is not None:
            self._registry.visibility.set_visible(self.outline_layer, self.layer.visible)
