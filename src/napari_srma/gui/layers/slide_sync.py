"""Two-way synchronisation of the session's slides with Image layers."""

from functools import partial

import numpy as np
from napari.layers import Image, Labels, Layer
from napari.utils.events import Event

from napari_srma.core.grid import Grid
from napari_srma.gui.layers.coordinates import align_layer
from napari_srma.gui.layers.registry import LayerRegistry
from napari_srma.gui.layers.result_layers import get_result_tag
from napari_srma.gui.layers.slide_layers import (
    PATH_KEY,
    create_slide_layer_data,
    is_pyramid_layer,
    is_rgb_image,
    read_slide_from_layer,
    show_scale_bar,
)
from napari_srma.gui.layers.visibility import HideReason
from napari_srma.gui.state.entries import SlideEntry
from napari_srma.gui.state.session import Session

_MAX_LABELS_SIDE_PX = 8192
_EMPTINESS_SAMPLE_STEP = 61


def _rescale_layer(layer: Layer, factor: np.ndarray) -> None:
    layer.scale = layer.scale * factor
    layer.translate = layer.translate * factor
    layer.units = "µm"


def _downsample_new_labels(layer: Labels, slide_layer: Image) -> None:
    """Shrink a layer from napari's New Labels button, which has the slide's full size."""
    size = read_slide_from_layer(slide_layer).size
    is_new = layer.name == f"{slide_layer.name} - Labels" and layer.source.path is None
    if not is_new or layer.data.shape != size[::-1] or max(size) <= _MAX_LABELS_SIDE_PX:
        return
    # Reading every pixel would commit the memory that this function saves.
    if not layer.data[::_EMPTINESS_SAMPLE_STEP, ::_EMPTINESS_SAMPLE_STEP].any():
        grid = Grid.from_max_side(size, _MAX_LABELS_SIDE_PX)
        layer.data = np.zeros(grid.shape, layer.data.dtype)
        align_layer(layer, grid, slide_layer)


class SlideLayerSync:
    """Gives each open slide one layer. Slides share an origin, so only the active one is shown."""

    def __init__(self, session: Session, registry: LayerRegistry) -> None:
        self._session = session
        self._registry = registry
        self._viewer = registry.viewer
        self._layers: dict[SlideEntry, Image] = {}
        session.slide_opened.connect(self._on_slide_opened)
        session.slide_closed.connect(self._on_slide_closed)
        session.active_slide_changed.connect(self._update_visibility)
        session.resolution_changed.connect(self._on_resolution_changed)
        registry.visibility.shown_by_user.connect(self._on_shown_by_user)

    @property
    def active_layer(self) -> Image | None:
        return self.get_layer(self._session.active_slide)

    def get_layer(self, entry: SlideEntry | None) -> Image | None:
        return self._layers.get(entry) if entry else None

    def find_entry(self, layer: Layer) -> SlideEntry | None:
        return next((entry for entry, other in self._layers.items() if other is layer), None)

    def handle_inserted(self, layer: Layer) -> None:
        if self._registry.is_overlay(layer) or self.find_entry(layer):
            return
        if isinstance(layer, Labels):
            for slide_layer in filter(is_pyramid_layer, self._layers.values()):
                _downsample_new_labels(layer, slide_layer)
        elif is_rgb_image(layer):
            slide = read_slide_from_layer(layer)
            entry = self._session.match_slide(slide)
            entry.path = layer.metadata.get(PATH_KEY)
            self._layers[entry] = layer
            self._session.open_slide(slide, entry)
            self.synchronise_names()
            if not is_pyramid_layer(layer):
                for emitter in (layer.events.scale, layer.events.units, layer.events.data):
                    emitter.connect(self._on_external_layer_changed)

    def handle_removed(self, layer: Layer) -> None:
        if entry := self.find_entry(layer):
            del self._layers[entry]
            self._session.close_slide(entry)

    def synchronise_names(self) -> None:
        for entry, layer in self._layers.items():
            if entry.name != layer.name:
                self._session.rename_slide(entry, layer.name)

    def _on_slide_opened(self, entry: SlideEntry) -> None:
        assert entry.slide is not None
        if entry not in self._layers:
            layer_data, pool = create_slide_layer_data(entry.slide, entry.path), self._registry.pool
            self._layers[entry] = pool.acquire_layer(
                (SlideEntry, layer_data[1]["multiscale"]), layer_data
            )
            pool.insert_layer(self._layers[entry])
            self.synchronise_names()
            show_scale_bar(self._viewer)
            self._viewer.reset_view()
        elif entry.resolution_override:
            self._registry.run_when_safe(partial(self._apply_resolution, entry))

    def _on_slide_closed(self, entry: SlideEntry) -> None:
        layer = self._layers.pop(entry, None)
        if layer is not None and is_pyramid_layer(layer):
            self._registry.pool.release_layer((SlideEntry, layer.multiscale), layer)
        else:
            self._registry.remove_layer(layer)

    def _on_resolution_changed(self, entry: SlideEntry) -> None:
        is_active = entry is self._session.active_slide
        self._apply_resolution(entry, includes_drawings=is_active)

    def _apply_resolution(self, entry: SlideEntry, *, includes_drawings: bool = False) -> None:
        """Rescale the slide's layer to its override, optionally with the layers drawn over it."""
        slide_layer, override = self._layers.get(entry), entry.resolution_override
        if slide_layer is None or override is None:
            return
        factor = override.mpp / slide_layer.scale
        layers = [slide_layer]
        if includes_drawings:
            layers += [
                layer for layer in self._registry.layers if self._is_drawn_over(layer, slide_layer)
            ]
        for layer in layers:
            _rescale_layer(layer, factor)
        # The view can be fitted only after the results have been rescaled too.
        self._session.scheduler.post_callback(self._viewer.reset_view)

    def _is_drawn_over(self, layer: Layer, slide_layer: Image) -> bool:
        """Return whether `layer` is an overlay or a drawing in the units of `slide_layer`."""
        if layer.units != slide_layer.units or get_result_tag(layer):
            return False
        return self._registry.is_overlay(layer) or not isinstance(layer, Image)

    def _on_external_layer_changed(self, event: Event) -> None:
        entry = self.find_entry(event.source)
        if entry and (event.type == "data" or entry.resolution_override is None):
            self._session.update_slide(entry, read_slide_from_layer(event.source))

    def _update_visibility(self) -> None:
        active_layer, visibility = self.active_layer, self._registry.visibility
        # Another plugin's RGB layer may be an overlay on a slide, so it hides nothing.
        if active_layer is not None and not is_pyramid_layer(active_layer):
            return
        for layer in filter(is_pyramid_layer, self._layers.values()):
            visibility.set_hidden(layer, HideReason.INACTIVE, layer is not active_layer)
        if active_layer is not None:
            visibility.set_visible(active_layer, True)

    def _on_shown_by_user(self, layer: Layer) -> None:
        if entry := self.find_entry(layer):
            with self._registry.defer_list_changes():
                self._session.activate_slide(entry)
