"""The layer that shows a map while it is being computed."""

from dataclasses import replace

import numpy as np
from napari.layers import Image

from napari_srma.analysis.label_interpolation import CONTEXT_CELLS
from napari_srma.core.grid import Grid, Window
from napari_srma.core.maps import LabelMap
from napari_srma.gui.layers.context import ViewerContext
from napari_srma.gui.layers.coordinates import align_layer, get_placement_options
from napari_srma.gui.layers.maps.outline_pyramid import (
    OUTLINE_OPTIONS,
    ViewCache,
    create_outline_pyramid,
)
from napari_srma.gui.layers.visibility import HideReason
from napari_srma.gui.panels.segment.controller import SegmentController
from napari_srma.io.exports.map_rendering import render_labels

_REDRAW_INTERVAL_MS = 700
"""Without a GPU, each frame takes 70 ms of CPU time from the job."""


class PreviewLayer:
    """Follows `controller.preview`, and is visible only with the job's slide."""

    def __init__(self, context: ViewerContext, controller: SegmentController) -> None:
        self._context = context
        self._controller = controller
        self._layer: Image | None = None
        self._labels: LabelMap | None = None
        """A copy of the preview, since the job is still writing to the original."""
        self._cache = ViewCache(self._render_view)
        self._schedule_redraw = context.session.scheduler.throttle(
            self._redraw_changes, _REDRAW_INTERVAL_MS
        )
        controller.connect(controller.preview_changed, self._schedule_refresh)
        controller.connect(context.session.active_slide_changed, self._schedule_refresh)
        controller.connect(context.session.resolution_changed, self._realign_layer)

    def _get_slide_layer(self) -> Image | None:
        return self._context.slide_layers.get_layer(self._controller.running_slide)

    def _render_view(self, view: Grid) -> np.ndarray:
        assert self._labels is not None
        return render_labels(self._labels, view, self._context.result_layers.style)

    def _schedule_refresh(self) -> None:
        self._context.registry.run_when_safe(self._refresh_layer)

    def _realign_layer(self) -> None:
        slide_layer = self._get_slide_layer()
        if self._layer is not None and slide_layer is not None:
            align_layer(self._layer, self._layer.data[0].grid, slide_layer)

    def _refresh_layer(self) -> None:
        preview, registry = self._controller.preview, self._context.registry
        if self._labels and (preview is None or preview.grid != self._labels.grid):
            registry.remove_layer(self._layer)
            self._layer = None
        if preview is None:
            return
        if self._layer is None:
            self._labels = replace(preview, values=preview.values.copy())
            self._cache.clear()
            levels = create_outline_pyramid(preview.grid, self._cache)
            options = get_placement_options(levels[0].grid, self._get_slide_layer())
            layer = Image(levels, name="Segmenting…", **OUTLINE_OPTIONS, **options)
            self._layer = registry.add_overlay(layer)
        else:
            self._schedule_redraw()
        is_inactive = self._controller.running_slide is not self._context.session.active_slide
        registry.visibility.set_hidden(self._layer, HideReason.INACTIVE, is_inactive)

    def _redraw_changes(self) -> None:
        preview, labels = self._controller.preview, self._labels
        if preview is None or labels is None or self._layer is None:
            return
        self._labels = replace(preview, values=preview.values.copy())
        if (is_changed := self._labels.values != labels.values).any():
            window = Window.from_mask(is_changed).expand_by(CONTEXT_CELLS)
            self._cache.invalidate_box(labels.grid.crop_to_window(window).box)
            self._layer.refresh(thumbnail=False, extent=False)
