"""Detecting edits of a Labels layer."""

import zlib
from collections.abc import Callable

import numpy as np
from napari.layers import Labels

from napari_srma.gui.state.scheduler import Scheduler

_MAX_CHECKSUM_SIZE = 2**26


class LayerEditWatcher:
    """Calls `on_edited` after painting, undo and redo, but not after a mere redraw."""

    def __init__(self, layer: Labels, scheduler: Scheduler, on_edited: Callable[[], None]) -> None:
        self.layer = layer
        self.has_unreported_edit = False
        """Whether a stroke is in progress: napari reports it when the button is released."""
        self._on_edited = on_edited
        self._checksum = self._compute_checksum()
        self._schedule_checksum = scheduler.debounce(self._update_checksum, 0)
        layer.events.data.connect(self._report_edit)
        layer.events.paint.connect(self._report_edit)
        layer.events.labels_update.connect(self._on_dab_painted)
        # Undo and redo emit only the redraw event.
        layer.events.set_data.connect(self._on_redrawn)

    def close(self) -> None:
        self.layer.events.data.disconnect(self._report_edit)
        self.layer.events.paint.disconnect(self._report_edit)
        self.layer.events.labels_update.disconnect(self._on_dab_painted)
        self.layer.events.set_data.disconnect(self._on_redrawn)

    def _compute_checksum(self) -> int:
        """Return 0 for data that is lazy, or too large to read on every redraw."""
        data = self.layer.data
        if isinstance(data, np.ndarray) and data.size <= _MAX_CHECKSUM_SIZE:
            return zlib.crc32(np.ascontiguousarray(data).data)
        return 0

    def _update_checksum(self) -> None:
        self._checksum = self._compute_checksum()

    def _on_dab_painted(self) -> None:
        self.has_unreported_edit = True

    def _report_edit(self) -> None:
        self.has_unreported_edit = False
        # napari may emit `paint` before it writes the array, so the checksum must wait.
        self._checksum = -1
        self._schedule_checksum()
        self._on_edited()

    def _on_redrawn(self) -> None:
        if self._compute_checksum() != self._checksum:
            self._report_edit()
