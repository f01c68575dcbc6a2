"""Hiding layers temporarily, for several independent reasons."""

from dataclasses import dataclass, field
from enum import Enum, auto
from weakref import WeakKeyDictionary

from napari.layers import Layer
from napari.utils.events import Event
from psygnal import Signal


class HideReason(Enum):
    INACTIVE = auto()
    """The layer belongs to a slide or a result that is not active."""
    GRID = auto()
    """Other layers are displayed side by side."""
    HEATMAP = auto()
    """A heatmap lies over this map, whose colours would mix with it."""
    TOGGLE = auto()
    """The user has hidden all overlays."""
    RECYCLING = auto()
    """The layer is being refilled for the next slide."""


@dataclass
class _HiddenState:
    was_visible: bool
    reasons: set[HideReason] = field(default_factory=set)


class LayerVisibility:
    """Restores a layer's visibility when the last reason to hide it is removed."""

    shown_by_user = Signal(object)
    """The user switched on a layer that was hidden as `INACTIVE`."""
    overlay_shown = Signal()
    """A layer that was hidden as `TOGGLE` was switched on."""

    def __init__(self) -> None:
        self._hidden: WeakKeyDictionary[Layer, _HiddenState] = WeakKeyDictionary()

    def set_hidden(self, layer: Layer, reason: HideReason, is_hidden: bool) -> None:
        """Add or remove one reason to hide `layer`."""
        state = self._hidden.get(layer)
        if is_hidden:
            if state is None:
                state = self._hidden[layer] = _HiddenState(was_visible=layer.visible)
                layer.events.visible.connect(self._on_visible_changed)
            state.reasons.add(reason)
            if layer.visible:
                layer.visible = False
        elif state is not None:
            state.reasons.discard(reason)
            if not state.reasons:
                del self._hidden[layer]
                self.set_visible(layer, state.was_visible)

    def set_visible(self, layer: Layer, is_visible: bool) -> None:
        """Set the visibility that `layer` has whenever there is no reason to hide it."""
        if layer in self._hidden:
            self._hidden[layer].was_visible = is_visible
        elif layer.visible != is_visible:
            layer.visible = is_visible

    def forget_layer(self, layer: Layer) -> None:
        """Drop all reasons to hide `layer`, without showing it."""
        self._hidden.pop(layer, None)

    def is_visible_outside_grid(self, layer: Layer) -> bool:
        """Return whether `layer` is visible, or would be without `GRID` and `TOGGLE`."""
        state = self._hidden.get(layer)
        if state is None:
            return layer.visible
        return state.was_visible and state.reasons <= {HideReason.GRID, HideReason.TOGGLE}

    def _on_visible_changed(self, event: Event) -> None:
        layer = event.source
        if layer.visible and layer in self._hidden:
            state = self._hidden.pop(layer)
            if HideReason.TOGGLE in state.reasons:
                self.overlay_shown.emit()
            if HideReason.INACTIVE in state.reasons:
                self.shown_by_user.emit(layer)
