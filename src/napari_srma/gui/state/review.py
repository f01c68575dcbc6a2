"""Opening the study's slides one after another, with their saved work."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
from psygnal import Signal

from napari_srma.core.errors import InputError
from napari_srma.core.grid import Grid
from napari_srma.core.maps import Segmentation
from napari_srma.core.progress import Progress
from napari_srma.gui.state.controller import Controller
from napari_srma.gui.state.entries import ResultEntry, SlideEntry
from napari_srma.gui.state.formatting import join_sentences
from napari_srma.gui.state.session import Session
from napari_srma.gui.state.slide_list import SlideList
from napari_srma.gui.state.study_link import SlideReference
from napari_srma.slides.reader import open_slide
from napari_srma.slides.scene_paths import get_file_path
from napari_srma.slides.slide import Slide
from napari_srma.study.rows import SlideRow
from napari_srma.study.study import Study

_OVERVIEW_SIDE_PX = 1024
_READ_AHEAD_MS = 400
"""The delay of reading ahead, which would otherwise slow down drawing the current slide."""
_RELINK_HINT = "Choose Find missing slides… in the Study menu."


@dataclass(frozen=True)
class _SavedMap:
    row: SlideRow
    segmentation: Segmentation | None
    taught_model: bytes | None


@dataclass(frozen=True)
class _LoadedSlide:
    saved_map: _SavedMap
    slide: Slide | None
    warning: str


def _load_saved_map(study: Study, slide_id: str) -> _SavedMap:
    row = study.get_row(slide_id)
    assert row is not None
    return _SavedMap(row, study.load_map(slide_id), study.load_taught_model(slide_id))


def _open_row_slide(row: SlideRow) -> Slide:
    """Raises `InputError` if the row's file is missing, unreadable or another slide."""
    if row.path is None or not get_file_path(row.path).exists():
        raise InputError(f"The file of {row.name} is missing. {_RELINK_HINT}")
    slide = open_slide(row.path)
    if slide.fingerprint != row.slide_id:
        raise InputError(f"The file of {row.name} now holds another slide. {_RELINK_HINT}")
    return slide


def _load_slide(cached: _LoadedSlide | None, study: Study, slide_id: str) -> _LoadedSlide:
    """Load a slide and its map. `cached` is reused if its row has not changed since."""
    if cached and cached.slide and cached.saved_map.row == study.get_row(slide_id):
        return cached
    saved_map = _load_saved_map(study, slide_id)
    try:
        slide = _open_row_slide(saved_map.row)
    except InputError as error:
        return _LoadedSlide(saved_map, None, str(error))
    return _LoadedSlide(saved_map, slide, "")


def _read_slide_ahead(study: Study, slide_id: str) -> _LoadedSlide:
    loaded = _load_slide(None, study, slide_id)
    if slide := loaded.slide:
        with suppress(InputError):  # Fills the slide's tile cache. Viewing reports any error.
            slide.read(Grid.from_max_side(slide.size, _OVERVIEW_SIDE_PX))
    return loaded


def _get_map_signature(row: SlideRow) -> tuple[object, ...]:
    return row.status, row.columns.get("model"), row.columns.get("model_sha256")


def _follows_study(entry: SlideEntry) -> bool:
    """Return False if the entry shows a map that was opened from a result directory."""
    return all(result.is_study_map or result.is_heatmap_mask for result in entry.results)


class ReviewController(Controller):
    """Keeps one slide of the list open, so that memory stays bounded."""

    current_slide_changed = Signal()
    slide_shown = Signal(str)
    """The id of a slide that was opened from the list, once its layers exist."""
    map_read_ahead = Signal(SlideReference, Segmentation)
    """The next slide's saved map, which must not be modified."""

    def __init__(
        self,
        session: Session,
        slide_list: SlideList,
        batch_changes: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """`batch_changes` encloses each replacement of one slide by another."""
        super().__init__(session)
        self._batch_changes = batch_changes
        self.job = self.create_job()
        self.current_id: str | None = None
        """The row that is shown or being opened."""
        self.order: list[str] = []
        """The ids of the listed slides, as the user sorted and filtered them."""
        self._slide_list = slide_list
        self._link = session.study_link
        self._map_job = self.create_job(
            discard_on=[session.active_slide_changed, session.result_added]
        )
        self._read_ahead_job = self.create_job()
        self._schedule_read_ahead = session.scheduler.debounce(self._read_ahead, _READ_AHEAD_MS)
        self.call_on_close(self._schedule_read_ahead.cancel)
        self._restore_job = self.create_job()
        self._cached: _LoadedSlide | None = None
        self._opened_entry: SlideEntry | None = None
        self._map_signature: tuple[object, ...] | None = None
        self._is_switching = False
        self.connect(session.active_slide_changed, self._on_active_slide_changed)
        self.connect(slide_list.rows_reset, self._on_rows_reset)
        self.connect(slide_list.rows_changed, self._on_rows_changed)

    def open_row(self, slide_id: str) -> None:
        """Show the slide with its map, in place of the one that was opened before."""
        entry = self.session.active_slide
        is_shown = entry is not None and entry.slide and entry.reference.slide_id == slide_id
        self._set_current_id(slide_id)
        if entry and is_shown and _follows_study(entry):
            self.job.discard_requests()
            self._report_row(self._slide_list.rows[slide_id])
            if not self.session.results:
                self.load_saved_map()
            return
        self.session.recorder.flush_edits()
        cached, self._cached = self._cached, None
        load = self._link.create_reader(self._get_reference(slide_id), partial(_load_slide, cached))

        def run_task(progress: Progress) -> _LoadedSlide | None:
            progress.start_stage("Opening")
            return load()

        self.job.submit_request(run_task, self._show_slide, on_error=self._report_failure)

    def open_neighbour(self, offset: int) -> None:
        """Open the slide `offset` rows from the current one, if there is one."""
        if slide_id := self._find_neighbour(offset):
            self.open_row(slide_id)

    def mark_reviewed(self) -> None:
        """Mark the slide on screen as reviewed, and open the next."""
        row = self._slide_list.rows.get(self.current_id or "")
        if row is None or self.job.is_busy:  # A repeated key must not pass an unseen slide.
            return
        if row.review_status != "excluded" and self.session.active_slide is not None:
            self._slide_list.set_review_status([row.slide_id], "reviewed")
        self.open_neighbour(1)

    def restore_history(self, slide_id: str, entry_id: str) -> None:
        """Restore an entry of the slide's history, and show the slide as it then is."""

        def restore_entry(study: Study, slide_id: str) -> _SavedMap:
            study.restore_history(slide_id, entry_id)
            return _load_saved_map(study, slide_id)

        self.session.recorder.flush_edits()
        restore = self._link.create_reader(self._get_reference(slide_id), restore_entry)
        self._restore_job.submit_request(
            lambda _: restore(),
            self._show_restored_map,
            on_error=self.job.report_error,
            is_cancellable=False,
        )

    def load_saved_map(self) -> None:
        """Add the study's map of the active slide, unless it is already open."""
        entry = self.session.active_slide
        if entry is not None:
            self.session.recorder.flush_edits()
            load = self._link.create_reader(entry.reference, _load_saved_map)
            self._map_job.submit_request(
                lambda _: load(), partial(self._add_new_map, entry), on_error=self.job.report_error
            )

    def _get_reference(self, slide_id: str) -> SlideReference:
        return SlideReference(slide_id, self._slide_list.rows[slide_id].name)

    def _find_neighbour(self, offset: int) -> str | None:
        index = self.order.index(self.current_id) + offset if self.current_id in self.order else 0
        return self.order[index] if 0 <= index < len(self.order) else None

    def _set_current_id(self, slide_id: str | None) -> None:
        if slide_id != self.current_id:
            self.current_id = slide_id
            self.current_slide_changed.emit()

    @contextmanager
    def _switch_slides(self) -> Iterator[None]:
        self._is_switching = True
        try:
            with self._batch_changes():
                yield
        finally:
            self._is_switching = False

    def _unload_slides(self, slide_id: str | None) -> None:
        """Close the slide that the list opened last, and any open copy of `slide_id`."""
        for entry in list(self.session.slides):
            if entry is self._opened_entry or entry.reference.slide_id == slide_id:
                self.session.unload_slide(entry)
        self._opened_entry = None

    def _report_failure(self, error: Exception) -> None:
        """Close the previous slide, which would otherwise pass for the selected one."""
        with self._switch_slides():
            self._unload_slides(None)
        self.job.report_error(error)

    def _show_slide(self, loaded: _LoadedSlide | None) -> None:
        if loaded is None:
            return
        row, entry = loaded.saved_map.row, SlideEntry(loaded.saved_map.row.name)
        with self._switch_slides():
            self._unload_slides(row.slide_id)
            if loaded.slide is not None:
                entry.path = row.path
                self.session.open_slide(loaded.slide, entry)
            self._add_map(entry, loaded.saved_map)
        self._opened_entry = entry
        self._report_row(row, loaded.warning)
        self.slide_shown.emit(row.slide_id)
        self._schedule_read_ahead()

    def _read_ahead(self) -> None:
        if next_id := self._find_neighbour(1):
            load = self._link.create_reader(self._get_reference(next_id), _read_slide_ahead)
            self._read_ahead_job.submit_request(lambda _: load(), self._set_cached)

    def _set_cached(self, loaded: _LoadedSlide | None) -> None:
        self._cached = loaded
        if loaded and (segmentation := loaded.saved_map.segmentation):
            row = loaded.saved_map.row
            self.map_read_ahead.emit(SlideReference(row.slide_id, row.name), segmentation)

    def _report_row(self, row: SlideRow, warning: str = "") -> None:
        if row.status == "failed":
            warning = row.reason or warning
        self.job.set_status(
            join_sentences(warning, str(row.columns.get("not_scored") or "")), is_warning=True
        )

    def _add_map(self, entry: SlideEntry, saved_map: _SavedMap) -> None:
        self._map_signature = _get_map_signature(saved_map.row)
        if saved_map.segmentation is not None:
            result = ResultEntry(
                saved_map.segmentation,
                directory=saved_map.row.directory,
                taught_model=saved_map.taught_model,
                is_study_map=True,
            )
            self.session.add_result(result, entry)

    def _add_new_map(self, entry: SlideEntry, saved_map: _SavedMap | None) -> None:
        if saved_map is None or saved_map.segmentation is None:
            return
        self._map_signature = _get_map_signature(saved_map.row)
        predicted = saved_map.segmentation.predicted
        if not any(
            np.array_equal(other.uncalibrated.predicted, predicted) for other in entry.results
        ):
            self._add_map(entry, saved_map)

    def _show_restored_map(self, saved_map: _SavedMap | None) -> None:
        if saved_map is None:
            return
        for entry in list(self.session.slides):
            if entry.reference.slide_id == saved_map.row.slide_id:
                previous_results = list(entry.results)
                self._add_map(entry, saved_map)
                for result in previous_results:
                    self.session.remove_result(result)
                if entry is self.session.active_slide:
                    self.session.work_restored.emit()
        self._slide_list.refresh_figures()
        self.job.set_status("Restored. What it replaced is now in the history.")

    def _on_active_slide_changed(self) -> None:
        """Follow a slide that was opened or activated outside the list."""
        if self._is_switching:
            return
        entry = self.session.active_slide
        slide_id = entry.reference.slide_id if entry else None
        self._map_signature = None
        self.job.discard_requests()
        self._set_current_id(slide_id if slide_id in self._slide_list.rows else None)
        if entry is not None and not entry.results:
            self.load_saved_map()

    def _on_rows_reset(self) -> None:
        self._cached = None
        self._read_ahead_job.discard_requests()
        self.order = list(self._slide_list.rows)
        self._on_active_slide_changed()

    def _on_rows_changed(self, slide_ids: list[str]) -> None:
        """Show a map that a cohort run finished while its slide was open."""
        entry = self.session.active_slide
        if entry is None or self.job.is_busy:
            return
        row = self._slide_list.rows.get(entry.reference.slide_id)
        if row is None or row.slide_id not in slide_ids:
            return
        self._set_current_id(row.slide_id)
        if _follows_study(entry) and _get_map_signature(row) != self._map_signature:
            self.load_saved_map()
