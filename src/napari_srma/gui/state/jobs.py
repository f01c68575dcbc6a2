"""Background jobs with progress, cancellation and rejection of stale replies."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from psygnal import Signal

from napari_srma.core.errors import (
    Cancelled,
    GpuMemoryError,
    InputError,
    ResultExistsError,
    is_out_of_memory,
)
from napari_srma.core.progress import Progress
from napari_srma.gui.state.scheduler import Scheduler

CANCELLED_MESSAGE = "Cancelled."
_PROGRESS_INTERVAL_MS = 200
"""Without a GPU, each repaint of a progress bar takes 20 ms of CPU time from the job."""
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Status:
    """A message for the user."""

    message: str = ""
    is_warning: bool = False


class JobProgress(Progress):
    """A `Progress` through which a job can also publish partial results."""

    def __init__(self, on_changed: Callable[[], None]) -> None:
        super().__init__(lambda _: on_changed())
        self._on_changed = on_changed
        self._partial_results: list[Any] = []

    def publish_partial_result(self, partial_result: Any) -> None:
        """Send `partial_result` to the main thread, replacing one that is not yet delivered."""
        self._partial_results[:] = [partial_result]
        self._on_changed()

    def pop_partial_result(self) -> Any:
        """Return the undelivered partial result, or None."""
        return self._partial_results.pop() if self._partial_results else None


@dataclass(frozen=True, kw_only=True)
class _Request:
    task: Callable[[JobProgress], Any]
    progress: JobProgress
    on_result: Callable[[Any], None]
    on_partial_result: Callable[[Any], None] | None
    on_error: Callable[[Exception], None]
    is_cancellable: bool


class JobRunner:
    """Runs one request at a time on a worker thread, and calls back on the main thread.

    A reply is delivered only if its request id is still registered. `submit_request` and
    `discard_requests` unregister earlier requests, so callbacks need no staleness test.
    """

    changed = Signal()
    """`is_busy`, `progress` or `status` changed."""
    busy_changed = Signal()
    unexpected_error = Signal(Exception)

    def __init__(self, scheduler: Scheduler) -> None:
        self.status = Status()
        self._scheduler = scheduler
        self._request_ids = count(1)
        self._requests: dict[int, _Request] = {}
        self._running_id: int | None = None
        self._is_progress_pending = False
        self._schedule_progress = scheduler.throttle(self._deliver_progress, _PROGRESS_INTERVAL_MS)

    @property
    def is_busy(self) -> bool:
        return bool(self._requests)

    @property
    def is_cancellable(self) -> bool:
        return any(request.is_cancellable for request in self._requests.values())

    @property
    def progress(self) -> Progress | None:
        """The progress of the oldest registered request."""
        return next((request.progress for request in self._requests.values()), None)

    def submit_request(
        self,
        task: Callable[[JobProgress], Any],
        on_result: Callable[[Any], None],
        *,
        on_partial_result: Callable[[Any], None] | None = None,
        on_error: Callable[[Exception], None] | None = None,
        is_cancellable: bool = True,
    ) -> int:
        """Supersede all cancellable requests with `task`, and return its request id.

        `task` starts once the previous worker has returned. It must not touch widgets or layers.
        """
        was_busy = self.is_busy
        self._unregister_cancellable_requests()
        request_id = next(self._request_ids)
        self._requests[request_id] = _Request(
            task=task,
            progress=JobProgress(self._notify_progress),
            on_result=on_result,
            on_partial_result=on_partial_result,
            on_error=on_error or self.report_error,
            is_cancellable=is_cancellable,
        )
        self.status = Status()
        self._start_next_request()
        self._emit_changes(was_busy)
        return request_id

    def submit_save(
        self,
        write: Callable[..., object],
        target: Path,
        confirm: Callable[[str], bool],
        *,
        overwrite: bool = False,
    ) -> None:
        """Run `write(overwrite=...)` to completion; `confirm` decides on replacing `target`."""

        def run_task(progress: Progress) -> None:
            progress.start_stage("Saving")
            write(overwrite=overwrite)

        def on_error(error: Exception) -> None:
            if not isinstance(error, ResultExistsError):
                self.report_error(error)
            elif confirm(f"{error.target} already exists and is different. Replace it?"):
                self.submit_save(write, target, confirm, overwrite=True)
            else:
                self.set_status("Nothing was saved.")

        self.submit_request(
            run_task,
            lambda _: self.set_status(f"Saved {target}"),
            on_error=on_error,
            is_cancellable=False,
        )

    def cancel_requests(self) -> None:
        """Ask the work to stop. A request that completes regardless still delivers its result."""
        for request in self._requests.values():
            if request.is_cancellable:
                request.progress.cancel()

    def discard_requests(self, message: str = "") -> None:
        """Cancel all cancellable requests, drop their replies, and set the status to `message`."""
        was_busy = self.is_busy
        self._unregister_cancellable_requests()
        self.status = Status(message)
        self._emit_changes(was_busy)

    def close(self) -> None:
        """Disconnect all listeners, and discard all cancellable requests."""
        self.changed.disconnect()
        self.busy_changed.disconnect()
        self.discard_requests()

    def set_status(self, message: str, *, is_warning: bool = False) -> None:
        self.status = Status(message, is_warning)
        self.changed.emit()

    def clear_status(self) -> None:
        self.set_status("")

    def report_error(self, error: Exception) -> None:
        """Set the status to a message that describes `error`."""
        if isinstance(error, Cancelled):
            self.set_status(CANCELLED_MESSAGE)
        elif isinstance(error, InputError):
            self.set_status(str(error), is_warning=True)
        elif is_out_of_memory(error):
            self.set_status(str(GpuMemoryError()), is_warning=True)
        else:
            _logger.error("A background job failed.", exc_info=error)
            self.set_status(f"Unexpected error: {error!r}. Please report it.", is_warning=True)
            self.unexpected_error.emit(error)

    @contextmanager
    def catch_input_errors(self) -> Iterator[None]:
        """Report an `InputError` from the block as the status, instead of raising it."""
        try:
            yield
        except InputError as error:
            self.report_error(error)

    def _emit_changes(self, was_busy: bool) -> None:
        self.changed.emit()
        if self.is_busy != was_busy:
            self.busy_changed.emit()

    def _unregister_cancellable_requests(self) -> None:
        self.cancel_requests()
        self._requests = {
            request_id: request
            for request_id, request in self._requests.items()
            if not request.is_cancellable
        }

    def _start_next_request(self) -> None:
        if self._running_id is not None or not self._requests:
            return
        request_id, request = next(iter(self._requests.items()))
        self._running_id = request_id
        self._scheduler.run_in_thread(
            partial(request.task, request.progress),
            on_result=partial(self._deliver_result, request_id),
            on_error=partial(self._deliver_error, request_id),
        )

    def _finish_request(self, request_id: int) -> _Request | None:
        """Unregister and return the request, or return None if its reply is stale."""
        was_busy = self.is_busy
        request = self._requests.pop(request_id, None)
        self._running_id = None
        self._start_next_request()
        self._emit_changes(was_busy)
        return request

    def _deliver_result(self, request_id: int, result: Any) -> None:
        if request := self._finish_request(request_id):
            request.on_result(result)

    def _deliver_error(self, request_id: int, error: Exception) -> None:
        if request := self._finish_request(request_id):
            request.on_error(error)

    def _notify_progress(self) -> None:
        """Schedule one `_deliver_progress` for any number of calls from worker threads."""
        if not self._is_progress_pending:
            self._is_progress_pending = True
            self._scheduler.post_callback(self._schedule_progress)

    def _deliver_progress(self) -> None:
        self._is_progress_pending = False
        if self._running_id not in self._requests:
            return
        request = self._requests[self._running_id]
        partial_result = request.progress.pop_partial_result()
        if partial_result is not None and request.on_partial_result:
            request.on_partial_result(partial_result)
        self.changed.emit()
