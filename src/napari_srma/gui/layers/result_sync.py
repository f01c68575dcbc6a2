"""Two-way synchronisation of the session's results with their layers."""

from functools import partial

import numpy as np
from napari.layers import Image, Labels, Layer
from psygnal import Signal

from napari_srma.gui.layers.coordinates import align_layer
from napari_srma.gui.layers.maps.early_slicing import create_next_frame_call, slice_for_view
from napari_srma.gui.layers.maps.map_view import MapView
from napari_srma.gui.layers.registry import LayerRegistry
from napari_srma.gui.layers.result_layers import (
    TAG_KEY,
    LayerRole,
    ResultTag,
    create_label_colormap,
    create_layer_data,
    get_class_colours,
    get_result_tag,
)
from napari_srma.gui.layers.slide_layers import is_pyramid_layer
from napari_srma.gui.layers.slide_sync import SlideLayerSync
from napari_srma.gui.layers.visibility import HideReason
from napari_srma.gui.state.entries import ResultEntry, SlideEntry
from napari_srma.gui.state.session import Session
from napari_srma.io.exports.map_rendering import MapStyle


class ResultLayerSync:
    """Shows only the active result. Switching on a layer of another result activates that one."""

    style_changed = Signal()

    def __init__(
        self, session: Session, registry: LayerRegistry, slide_layers: SlideLayerSync
    ) -> None:
        self._session = session
        self._registry = registry
        self._viewer = registry.viewer
        self._slide_layers = slide_layers
        self._map_views: dict[ResultEntry, MapView] = {}
        self.style = MapStyle()
        """How every map of this viewer is drawn."""
        session.result_added.connect(self._on_result_added)
        session.result_removed.connect(self._on_result_removed)
        session.result_replaced.connect(self._on_result_replaced)
        session.active_result_changed.connect(self._update_visibility)
        session.slide_opened.connect(self._schedule_alignment)
        session.resolution_changed.connect(self._schedule_alignment)
        registry.visibility.shown_by_user.connect(self._on_shown_by_user)
        self._viewer.layers.events.inserted.connect(self._hide_maps_under_heatmaps)
        self._viewer.layers.events.removed.connect(self._hide_maps_under_heatmaps)
        schedule_slicing = create_next_frame_call(session.scheduler, self._slice_pyramids)
        self._viewer.scene.camera.events.center.connect(schedule_slicing)
        self._viewer.scene.camera.events.zoom.connect(schedule_slicing)

    @property
    def active_map_layer(self) -> Labels | None:
        return self.get_map_layer(self._session.active_result)

    def get_map_layer(self, result: ResultEntry | None) -> Labels | None:
        return self._map_views[result].layer if result in self._map_views else None

    @property
    def active_map_view(self) -> MapView | None:
        result = self._session.active_result
        return self._map_views.get(result) if result else None

    def set_style(self, style: MapStyle) -> None:
        if style != self.style:
            self.style = style
            for view in self._map_views.values():
                view.redraw_outlines()
            self.style_changed.emit()

    def get_layers(self, result: ResultEntry) -> dict[Layer, LayerRole]:
        """Return the layers of `result` that the user has not deleted."""
        return {layer: tag.role for layer, tag in self._get_tags().items() if tag.result is result}

    def show_role(self, role: LayerRole) -> Layer | None:
        """Show only the active result's layer with `role`, creating it if necessary.

        Return the layer, or None if no result is active.
        """
        result, view = self._session.active_result, self.active_map_view
        if result is None or view is None:
            return None
        layers = self.get_layers(result)
        if role is LayerRole.MAP:
            selected: Layer = view.layer
            self._registry.run_when_safe(partial(self._add_outline_layer, result))
        elif role in layers.values():
            selected = next(layer for layer in layers if layers[layer] is role)
        else:
            selected = self._viewer.add_layer(self._create_layer(result, role))
        for layer in self.get_layers(result):
            is_outline = role is LayerRole.MAP and layer is view.outline_layer
            self._registry.visibility.set_visible(layer, layer is selected or is_outline)
        return selected

    def handle_inserted(self, layer: Layer) -> None:
        tag = get_result_tag(layer)
        if tag is None or tag.role is not LayerRole.MAP or not isinstance(layer, Labels):
            return
        result = tag.result
        if self.get_map_layer(result) is layer:
            return
        if result.slide_entry is not None:  # A duplicate, or a layer that was removed earlier.
            result = ResultEntry(
                result.uncalibrated, directory=result.directory, taught_model=result.taught_model
            )
            layer.metadata = layer.metadata | {TAG_KEY: ResultTag(result, LayerRole.MAP)}
        result.name = layer.name
        self._bind_map_layer(result, layer)
        slide_entry = tag.result.slide_entry
        self._session.add_result(
            result, slide_entry if slide_entry in self._session.slides else None
        )

    def handle_removed(self, layer: Layer) -> None:
        tag = get_result_tag(layer)
        view = self._map_views.get(tag.result) if tag else None
        if tag is None or view is None:
            return
        if layer is view.layer:
            self._map_views.pop(tag.result).close()
            self._session.remove_result(tag.result)
        elif layer is view.outline_layer:
            view.release_outline_layer()

    def synchronise_names(self) -> None:
        for result, view in self._map_views.items():
            if result.name != view.layer.name:
                self._session.rename_result(result, view.layer.name)

    def _slice_pyramids(self) -> None:
        for layer in self._viewer.layers:
            is_own = self._registry.is_overlay(layer) or is_pyramid_layer(layer)
            if is_own and isinstance(layer, Image) and layer.multiscale:
                slice_for_view(self._viewer, layer)

    def _get_tags(self) -> dict[Layer, ResultTag]:
        tags = {layer: get_result_tag(layer) for layer in self._viewer.layers}
        return {layer: tag for layer, tag in tags.items() if tag}

    def _create_layer(self, result: ResultEntry, role: LayerRole) -> Layer:
        slide_layer = self._slide_layers.get_layer(result.slide_entry)
        return self._registry.pool.acquire_layer(role, create_layer_data(result, role, slide_layer))

    def _bind_map_layer(self, result: ResultEntry, layer: Labels) -> None:
        self._map_views[result] = MapView(
            result, layer, self._session, self._registry, lambda: self.style
        )

    def _add_outline_layer(self, result: ResultEntry) -> None:
        if result is self._session.active_result and result in self._map_views:
            slide_layer = self._slide_layers.get_layer(result.slide_entry)
            self._map_views[result].add_outline_layer(slide_layer)

    def _on_result_added(self, result: ResultEntry) -> None:
        assert result.slide_entry is not None
        if result in self._map_views:
            self._schedule_alignment(result.slide_entry)
            return
        layer = self._create_layer(result, LayerRole.MAP)
        self._bind_map_layer(result, layer)
        self._registry.pool.insert_layer(layer)
        self._viewer.layers.selection.active = layer
        result.name = layer.name

    def _on_result_removed(self, result: ResultEntry) -> None:
        """Remove the layers of `result`, unless the user is deleting them."""
        if result in self._map_views:
            with self._registry.batch_list_changes():
                view = self._map_views.pop(result)
                view.close()
                if view.is_reusable:
                    self._registry.pool.release_layer(LayerRole.MAP, view.layer)
                for layer in self.get_layers(result):
                    self._registry.remove_layer(layer)

    def _on_result_replaced(self, result: ResultEntry) -> None:
        layer, labels = self._map_views[result].layer, result.uncalibrated.labels
        is_changed = not np.array_equal(layer.data, labels.values)
        layer.colormap = create_label_colormap(get_class_colours(labels.classes))
        if is_changed:
            layer.data = labels.values
        result.set_label_values(layer.data)
        self._map_views[result].redraw_outlines()

    def _update_visibility(self) -> None:
        for layer, tag in self._get_tags().items():
            is_inactive = tag.result is not self._session.active_result
            self._registry.visibility.set_hidden(layer, HideReason.INACTIVE, is_inactive)
        self.show_role(LayerRole.MAP)

    def _hide_maps_under_heatmaps(self) -> None:
        has_heatmap = any(layer in self._viewer.layers for layer in self._registry.heatmap_layers)
        for layer in self._get_tags():
            self._registry.visibility.set_hidden(layer, HideReason.HEATMAP, has_heatmap)

    def _on_shown_by_user(self, layer: Layer) -> None:
        tag = get_result_tag(layer)
        if tag and self._session.has_result(tag.result):
            with self._registry.defer_list_changes():
                self._session.activate_result(tag.result)
            self._registry.visibility.set_visible(layer, True)

    def _schedule_alignment(self, entry: SlideEntry) -> None:
        self._registry.run_when_safe(partial(self._align_layers, entry))

    def _align_layers(self, entry: SlideEntry) -> None:
        """Place the entry's results on its slide and above it, whichever was opened first."""
        slide_layer, layers = self._slide_layers.get_layer(entry), self._viewer.layers
        if slide_layer is None:
            return
        for layer, tag in self._get_tags().items():
            if tag.result.slide_entry is entry:
                if tag.role is not LayerRole.OUTLINES:
                    align_layer(layer, tag.result.uncalibrated.labels.grid, slide_layer)
                elif view := self._map_views.get(tag.result):
                    view.align_outlines(slide_layer)
                if layers.index(slide_layer) > layers.index(layer):
                    layers.move(layers.index(slide_layer), layers.index(layer))
