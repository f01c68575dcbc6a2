"""Hiding and showing everything that is drawn over the slide."""

from napari.layers import Layer
from napari.utils.events import Event
from psygnal import Signal

from napari_srma.gui.layers.registry import LayerRegistry
from napari_srma.gui.layers.slide_layers import is_rgb_image
from napari_srma.gui.layers.slide_sync import SlideLayerSync
from napari_srma.gui.layers.visibility import HideReason


class OverlayToggle:
    """Hides all layers but slides. Adding or switching on a layer shows them again."""

    changed = Signal(bool)

    def __init__(self, registry: LayerRegistry, slide_layers: SlideLayerSync) -> None:
        self.is_visible = True
        self._registry = registry
        self._slide_layers = slide_layers
        registry.viewer.layers.events.inserted.connect(self._on_inserted)
        registry.visibility.overlay_shown.connect(self.show_overlays)

    def show_overlays(self) -> None:
        self.set_visible(True)

    def set_visible(self, is_visible: bool) -> None:
        if is_visible == self.is_visible:
            return
        self.is_visible = is_visible
        for layer in self._registry.layers:
            if not self._is_slide(layer):
                self._registry.visibility.set_hidden(layer, HideReason.TOGGLE, not is_visible)
        self.changed.emit(is_visible)

    def _is_slide(self, layer: Layer) -> bool:
        is_opaque_image = is_rgb_image(layer) and layer.data.shape[-1] == 3
        return is_opaque_image or layer is self._slide_layers.active_layer

    def _on_inserted(self, event: Event) -> None:
        self.show_overlays()
        # A layer that was outside the list during `show_overlays` still has the reason.
        self._registry.visibility.set_hidden(event.value, HideReason.TOGGLE, False)
