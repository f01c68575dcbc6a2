"""The rows of the open study, kept in step with it, and the commands on the study as a whole."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from psygnal import Signal

from napari_srma.core.cpu import run_at_low_priority
from napari_srma.core.errors import InputError
from napari_srma.core.progress import Progress
from napari_srma.gui.state.controller import Controller
from napari_srma.gui.state.session import Session
from napari_srma.gui.state.study_link import SlideReference, wait_for_writes
from napari_srma.study.recent import add_recent_study
from napari_srma.study.rows import ReviewStatus, SlideRow
from napari_srma.study.study import Study
from napari_srma.workflows.cohort.refresh import refresh_study

_REFRESH_DELAY_MS = 1500


class _RowChanges(NamedTuple):
    revision: int
    rows: list[SlideRow]
    slide_ids: set[str]


def _read_row_changes(study: Study, since_revision: int) -> _RowChanges | None:
    revision = study.get_revision()
    if revision == since_revision:
        return None
    return _RowChanges(revision, study.list_rows(since_revision), set(study.list_slide_ids()))


def _format_slide_count(count: int) -> str:
    return "1 slide" if count == 1 else f"{count} slides"


class SlideList(Controller):
    """Lists the default study while the user has opened none."""

    rows_reset = Signal()
    """`rows` now holds another study's slides."""
    rows_changed = Signal(list)
    """The ids of the slides that were added, changed or removed."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.rows: dict[str, SlideRow] = {}
        self.missing_ids: set[str] = set()
        """The slides whose file is not at the recorded path."""
        self.job = self.create_job(clear_status_on=[session.active_slide_changed])
        self.refresh_job = self.create_job()
        self._poll_job = self.create_job()
        self._missing_job = self.create_job()
        self._link = session.study_link
        self._revision = 0
        self._is_poll_pending = False
        self._is_closed = False
        self._schedule_refresh = session.scheduler.debounce(self._start_refresh, _REFRESH_DELAY_MS)
        self.call_on_close(self._schedule_refresh.cancel)
        self.connect(self._link.written, self._on_written)

    def open_study(
        self,
        directory: Path | None,
        slide_paths: Sequence[Path] = (),
    ) -> None:
        """Open or create the study in `directory`, or the default one, and add `slide_paths`."""

        def run_task(progress: Progress) -> tuple[Study, _RowChanges | None]:
            progress.start_stage("Opening the study")
            study = Study(directory) if directory else Study.open_default()
            if not study.is_default:
                add_recent_study(study.directory)
            return study, _read_row_changes(study, 0)

        def show_study(reply: tuple[Study, _RowChanges | None]) -> None:
            self._set_study(*reply)
            if slide_paths:
                self.add_slides(slide_paths)

        self.job.submit_request(run_task, show_study, is_cancellable=False)

    def add_slides(self, paths: Sequence[Path]) -> None:
        """Add slide files, and the slides at any depth in directories."""
        self._change_slides(partial(Study.add_slides, paths=paths), "Found {}.")

    def relink_slides(self, directory: Path) -> None:
        """Search `directory` for the study's slides, by content."""
        self._change_slides(partial(Study.relink_slides, directory=directory), "Found {} again.")

    def set_review_status(self, slide_ids: list[str], status: ReviewStatus) -> None:
        self._edit_rows(
            slide_ids, partial(Study.set_review_status, status=status), review_status=status
        )

    def set_note(self, slide_id: str, note: str) -> None:
        self._edit_rows([slide_id], partial(Study.set_note, note=note), note=note)

    def get_state(self, key: str, default: Any = None) -> Any:
        """Return a value that the window stored in the named study."""
        study = self._link.named_study
        return study.get_state(key, default) if study else default

    def set_state(self, key: str, value: Any) -> None:
        if study := self._link.named_study:
            write = partial(study.set_state, key, value)
            self._link.submit_write((study.directory, key), write)

    def poll_changes(self) -> None:
        """Read the rows that this or another process has changed."""
        self._is_poll_pending = self._poll_job.is_busy
        if not (self._is_poll_pending or self._is_closed):
            revision = self._revision
            self._poll_job.submit_request(
                lambda _: _read_row_changes(self._link.get_study(), revision),
                self._apply_changes,
                on_error=self.refresh_job.report_error,
            )

    def refresh_figures(self) -> None:
        """Bring the rows, reports and `cohort.csv` up to date after a direct change."""
        self._link.mark_edited(self._link.get_study())
        self._on_written()

    def find_missing_slides(self) -> None:
        self._missing_job.submit_request(
            lambda _: self._link.get_study().list_missing_slides(), self._set_missing_slides
        )

    def close(self) -> None:
        """Finish the queued writes, and leave the named study's reports and table up to date."""
        if self._is_closed:
            return
        self._is_closed = True
        was_refreshing, study = self.refresh_job.is_busy, self._link.named_study
        super().close()
        self._link.retry_failed_writes()
        wait_for_writes()
        if study and (was_refreshing or self._link.has_edited_studies):
            with suppress(InputError):  # The rows stay stale, and opening the study refreshes them.
                refresh_study(study)

    def _change_slides(self, change: Callable[..., list[SlideRow]], message: str) -> None:
        def run_task(progress: Progress) -> list[SlideRow]:
            progress.start_stage("Looking for slides")
            return change(self._link.get_study(), progress=progress)

        def report_rows(rows: list[SlideRow]) -> None:
            self.job.set_status(message.format(_format_slide_count(len(rows))), is_warning=not rows)
            self.find_missing_slides()
            self.refresh_figures()

        # Not cancellable, so that a second drop queues behind the first.
        self.job.submit_request(run_task, report_rows, is_cancellable=False)

    def _edit_rows(
        self, slide_ids: list[str], write: Callable[[Study, str], None], **fields: Any
    ) -> None:
        """Queue `write` for each slide, and show `fields` without waiting for it."""
        for slide_id in slide_ids:
            reference = SlideReference(slide_id, self.rows[slide_id].name)
            self._link.submit_slide_write(reference, tuple(fields), write)
            self.rows[slide_id] = replace(self.rows[slide_id], **fields)
        self.rows_changed.emit(slide_ids)

    def _set_study(self, study: Study, changes: _RowChanges | None) -> None:
        if self._link.named_study is not None:
            for entry in list(self.session.slides):
                if entry.reference.slide_id in self.rows:
                    self.session.unload_slide(entry)
        self.session.recorder.flush_edits()
        self._poll_job.discard_requests()
        self._revision = changes.revision if changes else 0
        self.rows = {row.slide_id: row for row in changes.rows} if changes else {}
        self.missing_ids = set()
        self._link.set_study(study)
        self.rows_reset.emit()
        self.find_missing_slides()
        self.refresh_job.submit_request(
            partial(refresh_study, study, verify=True), self._finish_refresh
        )

    def _apply_changes(self, changes: _RowChanges | None) -> None:
        if changes is not None:
            self._revision = changes.revision
            removed_ids = self.rows.keys() - changes.slide_ids
            for slide_id in removed_ids:
                del self.rows[slide_id]
            self.rows |= {row.slide_id: row for row in changes.rows}
            self.rows_changed.emit([*removed_ids, *(row.slide_id for row in changes.rows)])
        if self._is_poll_pending:
            self.poll_changes()

    def _set_missing_slides(self, rows: list[SlideRow]) -> None:
        previous_ids, self.missing_ids = self.missing_ids, {row.slide_id for row in rows}
        self.rows_changed.emit(list(previous_ids ^ self.missing_ids))

    def _on_written(self) -> None:
        self.poll_changes()
        if self._link.has_edited_studies:
            self._schedule_refresh()

    def _start_refresh(self) -> None:
        """Recompute the figures, reports and `cohort.csv` of a study that was edited."""
        if not self.refresh_job.is_busy and (study := self._link.pop_edited_study()):
            self.refresh_job.submit_request(
                partial(run_at_low_priority, refresh_study, study),
                self._finish_refresh,
                on_error=partial(self._postpone_refresh, study),
            )

    def _postpone_refresh(self, study: Study, error: Exception) -> None:
        """Report `error`, such as a spreadsheet's lock, and retry after the next write."""
        self._link.mark_edited(study)
        self.refresh_job.report_error(error)

    def _finish_refresh(self, _: object) -> None:
        self._on_written()
