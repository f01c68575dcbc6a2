"""Restricting napari's brush to the cells of a map that can be corrected."""

import numpy as np
from napari.layers import Labels
from napari.utils.events import Event
from psygnal import Signal

from napari_srma.core.classes import BACKGROUND_CLASS, NOT_ANALYSED
from napari_srma.core.grid import Window
from napari_srma.gui.state.entries import ResultEntry

PUT_BACK_LABEL = 255
"""No class has this label. Cells that are painted with it get the model's own class."""


class StrokeFilter:
    """Reverts the parts of a stroke that lie on glass or outside the analysed region.

    napari has no public hook before it writes a stroke, so the filter compares the layer with a
    copy after each change. Edits that a script makes while no tool is active are not restricted.
    """

    cells_changed = Signal(Window)

    def __init__(self, layer: Labels, result: ResultEntry) -> None:
        self.protects_glass = True
        self._layer = layer
        self._result = result
        self._copy_values()
        layer.events.labels_update.connect(self._on_painted, position="first")
        layer.events.set_data.connect(self._on_redrawn, position="first")

    def close(self) -> None:
        self._layer.events.labels_update.disconnect(self._on_painted)
        self._layer.events.set_data.disconnect(self._on_redrawn)

    def _copy_values(self) -> None:
        self._values = self._layer.data
        self._previous = np.array(self._values)
        self._reverted_mask = np.zeros(self._previous.shape, bool)
        """The cells to revert again on a redo, since napari's history holds the whole stroke."""

    def _get_protected_mask(self, window: Window) -> np.ndarray:
        result = self._result.uncalibrated
        predicted = result.predicted[window.slices]
        mask = predicted == NOT_ANALYSED
        if result.artefacts is not None:
            mask &= result.artefacts[window.slices] == 0
        if self.protects_glass:
            glass_label = result.labels.classes.get_label_value(BACKGROUND_CLASS.code)
            mask |= (predicted == glass_label) & (self._previous[window.slices] == glass_label)
        return mask

    def _put_back_cells(self, window: Window) -> None:
        values, result = self._values[window.slices], self._result.uncalibrated
        mask = values == PUT_BACK_LABEL
        if mask.any():
            predicted = result.predicted[window.slices][mask]
            if result.artefacts is not None:
                best_labels = result.scores.values[:, *window.slices][:, mask].argmax(axis=0) + 1
                is_artefact = result.artefacts[window.slices][mask] > 0
                predicted = np.where(is_artefact, best_labels, predicted)
            values[mask] = predicted

    def _filter_window(self, window: Window, protected_mask: np.ndarray) -> None:
        self._put_back_cells(window)
        values, previous = self._values[window.slices], self._previous[window.slices]
        is_changed = values != previous
        np.copyto(self._reverted_mask[window.slices], protected_mask, where=is_changed)
        np.copyto(values, previous, where=protected_mask)
        previous[:] = values
        self.cells_changed.emit(window)

    def _on_painted(self, event: Event) -> None:
        window = Window(0, 0, *event.data.shape).shift_by(*event.offset)
        is_tool_active = self._layer.mode != "pan_zoom"
        self._filter_window(window, self._get_protected_mask(window) & is_tool_active)

    def _on_redrawn(self) -> None:
        if self._layer.data is not self._values:
            self._copy_values()
            self.cells_changed.emit(Window(0, 0, *self._previous.shape))
        elif (is_changed := self._values != self._previous).any():
            window = Window.from_mask(is_changed)
            self._filter_window(window, self._reverted_mask[window.slices].copy())
