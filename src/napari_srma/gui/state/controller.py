"""The base class of the panels' Qt-free logic."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack

from psygnal import Signal, SignalInstance

from napari_srma.gui.state.jobs import JobRunner
from napari_srma.gui.state.session import Session


class Controller:
    """Owns a panel's jobs and its connections to the session, until `close`."""

    changed = Signal()
    """Something that the panel displays changed."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._cleanup = ExitStack()
        self._cleanup.callback(self.changed.disconnect)
        self.connect(session.closing, self.close)

    def connect(self, signal: SignalInstance, slot: Callable[..., object]) -> None:
        """Connect `slot` to `signal` until `close`."""
        signal.connect(slot)
        self._cleanup.callback(signal.disconnect, slot)

    def create_job(
        self,
        *,
        discard_on: Iterable[SignalInstance] = (),
        clear_status_on: Iterable[SignalInstance] = (),
    ) -> JobRunner:
        """Create a runner whose requests, or only whose status, these signals invalidate."""
        job = JobRunner(self.session.scheduler)
        self._cleanup.callback(job.close)
        job.busy_changed.connect(self.emit_changed)
        for signal in discard_on:
            self.connect(signal, lambda: job.discard_requests())
        for signal in clear_status_on:
            self.connect(signal, job.clear_status)
        return job

    def add_child[ChildT: "Controller"](self, child: ChildT) -> ChildT:
        """Close `child` together with this controller."""
        self._cleanup.callback(child.close)
        return child

    def call_on_close(self, callback: Callable[[], object]) -> None:
        self._cleanup.callback(callback)

    def emit_changed(self) -> None:
        self.changed.emit()

    def close(self) -> None:
        """Discard all jobs, and stop following the session."""
        self._cleanup.close()
