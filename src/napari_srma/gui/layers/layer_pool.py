"""Reusing one slide's layers for the next: napari takes 0.1 s to add and remove a layer."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from napari.components import LayerList
from napari.layers import Labels, Layer
from napari.types import FullLayerData

from napari_srma.gui.layers.coordinates import set_layer_options
from napari_srma.gui.layers.visibility import HideReason, LayerVisibility

_DEFAULT_OPTIONS: dict[str, Any] = {
    "units": ("pixel", "pixel"),
    "rotate": np.eye(2),
    "shear": np.zeros(1),
    "affine": np.eye(3),
    "translate": np.zeros(2),
    "opacity": 1,
    "blending": "translucent",
}
_IMAGE_OPTIONS = {"gamma": 1}
_LABELS_OPTIONS = {
    "contour": 0,
    "contiguous": True,
    "preserve_labels": False,
    "show_selected_label": False,
    "selected_label": 1,
}
_CONSTRUCTOR_OPTIONS = "rgb", "multiscale", "cache"


def _refill_layer(layer: Layer, data: Any, options: dict[str, Any]) -> None:
    """Make the hidden `layer` equal to a new one with `data` and `options`."""
    type_options = _LABELS_OPTIONS if isinstance(layer, Labels) else _IMAGE_OPTIONS
    options = _DEFAULT_OPTIONS | type_options | options
    scale = options.pop("scale", (1, 1))
    layer.data = data
    # napari keeps the previous data's window, and a hidden layer's extent until `scale` is set.
    layer.corner_pixels = np.array([(0, 0), layer.level_shapes[-1][:2] - 1])
    set_layer_options(
        layer, {name: value for name, value in options.items() if name not in _CONSTRUCTOR_OPTIONS}
    )
    layer.scale = scale


class LayerPool:
    """Within `recycle_layers`, a released layer stays in the list until it is acquired again.

    It is hidden until the end, since napari reloads every visible layer when an extent changes.
    Layers with the same `key` must have the same type and `_CONSTRUCTOR_OPTIONS`.
    """

    def __init__(self, layers: LayerList, visibility: LayerVisibility) -> None:
        self._layers = layers
        self._visibility = visibility
        self._spare_layers: dict[Hashable, Layer] | None = None

    @contextmanager
    def recycle_layers(self) -> Iterator[None]:
        """On exit, remove the layers that were released and not acquired."""
        spare_layers = self._spare_layers = {}
        try:
            yield
        finally:
            self._spare_layers = None
            for layer in spare_layers.values():
                self._layers.remove(layer)
            for layer in self._layers:
                self._visibility.set_hidden(layer, HideReason.RECYCLING, False)

    def release_layer(self, key: Hashable, layer: Layer | None) -> None:
        """Keep `layer` for `acquire_layer`, or else remove it from the list."""
        if layer is None or layer not in self._layers:
            return
        has_source = layer.source.path or layer.source.sample  # It is read-only.
        if self._spare_layers is None or key in self._spare_layers or has_source:
            self._layers.remove(layer)
            return
        self._spare_layers[key] = layer
        self._visibility.forget_layer(layer)
        layer.editable = False  # Ends the tool, and clears the undo and redo history.
        layer.visible = False  # Unlike `set_hidden`, this also replaces the mode to restore.
        self._visibility.set_hidden(layer, HideReason.RECYCLING, True)
        layer.metadata = {}

    def acquire_layer(self, key: Hashable, layer_data: FullLayerData) -> Layer:
        """Return a released layer with `layer_data`, or a new one. Pass it to `insert_layer`."""
        layer = self._spare_layers.pop(key, None) if self._spare_layers else None
        if layer is None:
            return Layer.create(*layer_data)
        data, options = layer_data[0], dict(layer_data[1])
        self._visibility.set_visible(layer, options.pop("visible", True))
        _refill_layer(layer, data, options)
        return layer

    def insert_layer(self, layer: Layer, index: int | None = None) -> None:
        """Put `layer` under the layer at `index`, by default on top."""
        index = len(self._layers) if index is None else index
        if layer in self._layers:
            self._layers.move(self._layers.index(layer), index)
        else:
            self._layers.insert(index, layer)
