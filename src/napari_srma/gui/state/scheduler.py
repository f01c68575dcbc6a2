"""The event-loop services that state objects need, as a protocol."""

from collections.abc import Callable
from typing import Any, Protocol


class DelayedCall(Protocol):
    """A debounced or throttled callback."""

    def __call__(self) -> object:
        """Schedule the callback."""

    def cancel(self) -> None:
        """Drop the scheduled call, if any."""


class Scheduler(Protocol):
    """Every callback runs on the main thread; only `task` runs on a worker thread."""

    def run_in_thread(
        self,
        task: Callable[[], Any],
        on_result: Callable[[Any], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        """Run `task`, then pass its return value to `on_result` or its exception to `on_error`."""

    def post_callback(self, callback: Callable[[], object]) -> None:
        """Queue `callback` for the next event-loop iteration. Thread-safe."""

    def debounce(self, callback: Callable[[], None], delay_ms: int) -> DelayedCall:
        """Wrap `callback` so that it runs `delay_ms` after the last call."""

    def throttle(self, callback: Callable[[], None], interval_ms: int) -> DelayedCall:
        """Wrap `callback` so that it runs once, at most `interval_ms` after any call."""
