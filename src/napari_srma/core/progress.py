"""Progress reporting and cancellation for long-running jobs."""

import threading
import time
from collections.abc import Callable

from napari_srma.core.errors import Cancelled


class Progress:
    """The current stage of a job. Another thread may read it and cancel it.

    Args:
        on_change: Called with this object, on the job's thread, after each update.
    """

    def __init__(self, on_change: Callable[["Progress"], None] | None = None) -> None:
        self._on_change = on_change
        self._cancel_event = threading.Event()
        self._stage_start_time = time.monotonic()
        self._elapsed_seconds = 0.0
        self.stage = "Starting"
        self.total = 1.0
        self.completed = 0.0

    def start_stage(self, stage: str, total: float = 1) -> None:
        """Start a stage of `total` units of work. Raises `Cancelled` after `cancel()`."""
        self.stage, self.total, self.completed = stage, total, 0.0
        self._stage_start_time = time.monotonic()
        self.advance(0)

    def advance(self, amount: float = 1) -> None:
        """Add `amount` units of completed work. Raises `Cancelled` after `cancel()`."""
        if self._cancel_event.is_set():
            raise Cancelled
        self.completed += amount
        if amount:
            self._elapsed_seconds = time.monotonic() - self._stage_start_time
        if self._on_change:
            self._on_change(self)

    def create_silent_child(self) -> "Progress":
        """Create a `Progress` for a nested loop, which shares only the cancellation."""
        return Progress(lambda _: self.advance(0))

    def cancel(self) -> None:
        """Make the job raise `Cancelled` at its next update. Safe to call from any thread."""
        self._cancel_event.set()

    @property
    def fraction(self) -> float:
        """The completed fraction of the current stage, from 0 to 1."""
        return min(self.completed / self.total, 1.0) if self.total else 1.0

    @property
    def time_left(self) -> str:
        """The stage's estimated remaining time, such as "40 s left", or "" if unknown."""
        fraction = self.fraction
        if not 0 < fraction < 1:
            return ""
        seconds = max(
            self._elapsed_seconds / fraction - (time.monotonic() - self._stage_start_time), 1
        )
        return f"{seconds:.0f} s left" if seconds < 100 else f"{seconds / 60:.0f} min left"
