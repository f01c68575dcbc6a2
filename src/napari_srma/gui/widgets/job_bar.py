"""The progress, Cancel button and status of a `JobRunner`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from napari.utils.notifications import notification_manager
from qtpy.QtWidgets import QProgressBar, QWidget

from napari_srma.gui.state.jobs import JobRunner
from napari_srma.gui.widgets.controls import StatusLabel, create_button
from napari_srma.gui.widgets.dialogs import ask_confirmation
from napari_srma.gui.widgets.layout import create_row, set_column_layout
from napari_srma.gui.widgets.lifetime import subscribe


def _notify_napari(error: Exception) -> None:
    notification_manager.receive_error(type(error), error, error.__traceback__)


class JobBar(QWidget):
    """Displays `job`. It takes no space while the job is idle and has no status."""

    def __init__(self, job: JobRunner, *, shows_progress: bool = True) -> None:
        super().__init__()
        self._shows_progress = shows_progress
        self.job = job
        self.status_label = StatusLabel()
        self.cancel_button = create_button("Cancel", job.cancel_requests)
        self._progress_bar = QProgressBar()
        self._progress_bar.setTextVisible(False)
        self._progress_row = create_row(self._progress_bar, self.cancel_button)
        set_column_layout(self, self._progress_row, self.status_label)
        self._progress_row.hide()
        self.status_label.hide()
        self.hide()
        subscribe(self._refresh_widgets, job.changed)
        job.unexpected_error.connect(_notify_napari)

    def submit_save(self, write: Callable[..., object], target: Path) -> None:
        """Run `write(overwrite=...)` as the job, with a dialog before replacing `target`."""
        self.job.submit_save(write, target, partial(ask_confirmation, self))

    def _refresh_widgets(self) -> None:
        progress = self.job.progress if self._shows_progress else None
        status = self.job.status
        self._progress_row.setVisible(progress is not None)
        self.cancel_button.setEnabled(self.job.is_cancellable)
        if progress is None:
            self.status_label.set_message(status.message, is_warning=status.is_warning)
        else:
            self._progress_bar.setValue(round(100 * progress.fraction))
            self.status_label.set_message(f"{progress.stage}… {progress.time_left}")
        self.setVisible(progress is not None or bool(status.message))
