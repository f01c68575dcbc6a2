"""The `Scheduler` protocol on Qt's event loop and superqt's workers."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

from qtpy.compat import isalive
from qtpy.QtCore import QObject, Qt, QThreadPool, Signal
from superqt.utils import FunctionWorker, qdebounced, qthrottled

from napari_srma.gui.state.scheduler import DelayedCall

_MAX_THREAD_COUNT = 32
"""Qt's default, the core count, would queue a save behind an overnight cohort."""
_THREAD_STACK_BYTES = 16 * 2**20
"""macOS gives Qt's threads 512 kB, which is too little to import torch."""


@cache
def get_thread_pool() -> QThreadPool:
    """Return the jobs' own pool. On exit, napari joins the global one before jobs are cancelled."""
    pool = QThreadPool()
    pool.setMaxThreadCount(_MAX_THREAD_COUNT)
    pool.setStackSize(_THREAD_STACK_BYTES)
    return pool


class _Worker(FunctionWorker):
    """A function worker, since a generator worker swallows torch's out-of-memory RuntimeError."""

    def run(self) -> None:
        # superqt's own `run` enables all warnings in the process, which napari shows as pop-ups.
        try:
            self.returned.emit(self.work())
        except Exception as error:
            self.errored.emit(error)
        self.finished.emit()


class QtScheduler(QObject):
    """Must be created on the main thread."""

    _callback_posted = Signal(object)

    def __init__(self) -> None:
        super().__init__()
        self._workers: dict[int, _Worker] = {}
        self._callback_posted.connect(self._invoke_callback, Qt.ConnectionType.QueuedConnection)

    def run_in_thread(
        self,
        task: Callable[[], Any],
        on_result: Callable[[Any], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        worker = _Worker(task)
        self._workers[id(worker)] = worker
        worker.returned.connect(on_result)
        worker.errored.connect(on_error)
        worker.finished.connect(partial(self._release_worker, id(worker)))
        get_thread_pool().start(worker)

    def post_callback(self, callback: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # Qt deletes this object when the application exits.
            self._callback_posted.emit(callback)

    def debounce(self, callback: Callable[[], None], delay_ms: int) -> DelayedCall:
        return qdebounced(callback, timeout=delay_ms, leading=False)

    def throttle(self, callback: Callable[[], None], interval_ms: int) -> DelayedCall:
        return qthrottled(callback, timeout=interval_ms, leading=False)

    def _release_worker(self, worker_id: int) -> None:
        del self._workers[worker_id]

    def _invoke_callback(self, callback: Callable[[], object]) -> None:
        """Call `callback`, unless it is a method of a widget that Qt has deleted meanwhile."""
        receiver = getattr(callback, "__self__", None)
        if not isinstance(receiver, QObject) or isalive(receiver):
            callback()
