"""The session's access to studies: an ordered queue of writes, and reads that follow it."""

import logging
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from psygnal import Signal

from napari_srma.core.errors import InputError
from napari_srma.gui.state.scheduler import Scheduler
from napari_srma.study.study import Study

_write_executor = ThreadPoolExecutor(1, "study-writer")
"""One thread orders all writes. Python joins it on exit."""
_logger = logging.getLogger(__name__)


def _submit_task(task: Callable[[], None]) -> Future[None]:
    try:
        return _write_executor.submit(task)
    except RuntimeError:  # Python has joined the thread, and is running the `atexit` handlers.
        task()
        future: Future[None] = Future()
        future.set_result(None)
        return future


def wait_for_writes() -> None:
    """Block until every queued write has been attempted."""
    _submit_task(lambda: None).result()


@dataclass(frozen=True)
class SlideReference:
    """What is needed to find a slide's study, or to add the slide to the default study."""

    slide_id: str
    name: str
    path: Path | None = None
    result_directory: Path | None = None


class StudyLink:
    """Routes each slide's work to its study.

    That is the study of the opened result, or else the open study if it lists the slide, or else
    the default study. Opening an unrelated slide therefore never adds a row to the open study.
    """

    study_changed = Signal()
    written = Signal()
    error_changed = Signal()

    def __init__(self, scheduler: Scheduler) -> None:
        self.named_study: Study | None = None
        """The study that the user opened, if any."""
        self.error_message = ""
        """Why a write failed, or "" if all succeeded."""
        self._scheduler = scheduler
        self._default_study: Study | None = None
        self._last_write_by_slide_id: dict[str, Future[None]] = {}
        self._unwritten: dict[Hashable, Callable[[], object]] = {}
        """Only the writer thread accesses this."""
        self._edited_studies: dict[Path, Study] = {}

    def get_study(self) -> Study:
        """Return the open study, or else the default one. May raise `InputError`."""
        return self.named_study or self._get_default_study()

    def set_study(self, study: Study | None) -> None:
        self.named_study = None if study is None or study.is_default else study
        self.study_changed.emit()

    def submit_write(self, key: Hashable, write: Callable[[], object]) -> Future[None]:
        """Queue `write`. If it fails, it is retried until another with the same `key` arrives."""
        return _submit_task(partial(self._run_writes, {key: write}))

    def mark_edited(self, study: Study) -> None:
        """Record that the figures and `cohort.csv` of `study` are out of date. Thread-safe."""
        self._edited_studies[study.directory] = study

    def pop_edited_study(self) -> Study | None:
        return self._edited_studies.popitem()[1] if self._edited_studies else None

    @property
    def has_edited_studies(self) -> bool:
        return bool(self._edited_studies)

    def submit_slide_write(
        self, slide: SlideReference, key: Hashable, write: Callable[[Study, str], object]
    ) -> None:
        """Queue `write(study, slide_id)`, as `submit_write` does."""
        named_study = self.named_study

        def write_to_study() -> None:
            study = self._find_study(slide, named_study)
            row = study.get_row(slide.slide_id)
            if row is None or (slide.path and row.path != slide.path and study.is_default):
                study.add_slide(slide.slide_id, slide.name, slide.path)
            write(study, slide.slide_id)
            self.mark_edited(study)

        future = self.submit_write((slide.slide_id, key), write_to_study)
        self._last_write_by_slide_id[slide.slide_id] = future

    def retry_failed_writes(self) -> None:
        if self.error_message:
            _submit_task(partial(self._run_writes, {}))

    def create_reader[T](
        self, slide: SlideReference, read: Callable[[Study, str], T]
    ) -> Callable[[], T | None]:
        """Return a function for a job, which calls `read` after the slide's queued writes.

        It returns None if no study has the slide.
        """
        named_study = self.named_study

        def read_from_study() -> T | None:
            if last_write := self._last_write_by_slide_id.get(slide.slide_id):
                last_write.result()
            study = self._find_study(slide, named_study)
            return read(study, slide.slide_id) if study.get_row(slide.slide_id) else None

        return read_from_study

    def _get_default_study(self) -> Study:
        if self._default_study is None:
            self._default_study = Study.open_default()
        return self._default_study

    def _find_study(self, slide: SlideReference, named_study: Study | None) -> Study:
        row = named_study.get_row(slide.slide_id) if named_study else None
        if slide.result_directory and not (row and row.directory == slide.result_directory):
            result_study = Study.find_for_result(slide.result_directory)
            if result_study is not None and not result_study.is_default:
                return result_study
        return named_study if named_study and row else self._get_default_study()

    def _run_writes(self, writes: dict[Hashable, Callable[[], object]]) -> None:
        self._unwritten |= writes
        message = ""
        for key, write in list(self._unwritten.items()):
            try:
                write()
            except Exception as error:  # The write stays queued, whatever the cause.
                if not isinstance(error, InputError | OSError):
                    _logger.exception("A write to the study failed.")
                cause = str(error) if isinstance(error, InputError) else repr(error)
                message = f"Your work is not being saved. {cause}"
            else:
                del self._unwritten[key]
        self._scheduler.post_callback(partial(self._report_outcome, message))

    def _report_outcome(self, message: str) -> None:
        if message != self.error_message:
            self.error_message = message
            self.error_changed.emit()
        self.written.emit()
