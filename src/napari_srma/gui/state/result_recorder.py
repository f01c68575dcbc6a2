"""Passing maps and strokes to the study while the user works."""

from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from napari_srma.core.maps import Segmentation
from napari_srma.gui.state.entries import ResultEntry
from napari_srma.gui.state.scheduler import Scheduler
from napari_srma.gui.state.study_link import StudyLink
from napari_srma.study.study import Study

_STROKE_INTERVAL_MS = 400
_MAP_DELAY_MS = 1500


def _create_snapshot(result: ResultEntry) -> Segmentation:
    return replace(result.create_sanitised_snapshot(), features=None)


def _write_acceptance(result: Segmentation, study: Study, slide_id: str) -> None:
    """Save the acceptance only if `result` is the study's map: it does not extend to another."""
    with study.edit_slide(slide_id) as store:
        saved = store.load_map()
        if saved is not None and saved.has_same_prediction(result) and saved.record.quality:
            store.save_acceptance(not result.needs_acceptance)


class ResultRecorder:
    """Writes only the strokes since the last write, so two maps never undo each other's."""

    def __init__(self, link: StudyLink, scheduler: Scheduler) -> None:
        self._link = link
        self._saved: WeakKeyDictionary[ResultEntry, Segmentation] = WeakKeyDictionary()
        self._edited_results: dict[ResultEntry, None] = {}
        self._map_by_slide_id: dict[str, ResultEntry] = {}
        self._schedule_strokes = scheduler.throttle(self.flush_strokes, _STROKE_INTERVAL_MS)
        self._schedule_maps = scheduler.debounce(self.flush_edits, _MAP_DELAY_MS)

    def track_result(self, result: ResultEntry) -> None:
        """Take the current labels of `result` as its saved state. Masks are not saved."""
        if not result.is_heatmap_mask:
            self._saved[result] = _create_snapshot(result)

    def record_strokes(self, result: ResultEntry) -> None:
        if result in self._saved:
            self._edited_results[result] = None
            self._schedule_strokes()

    def record_map(self, result: ResultEntry) -> None:
        """Make `result` its slide's map in the study, once the user stops switching maps."""
        if result.is_study_map:
            self._map_by_slide_id[result.slide_id] = result
            self._schedule_maps()

    def record_acceptance(self, result: ResultEntry) -> None:
        self.flush_edits()
        write = partial(_write_acceptance, _create_snapshot(result))
        self._link.submit_slide_write(result.reference, (result, "acceptance"), write)

    def flush_strokes(self, history_description: str = "") -> None:
        """Queue all pending strokes for writing, in the order of their first edit."""
        results, self._edited_results = self._edited_results, {}
        for result in results:
            snapshot = _create_snapshot(result)
            write = partial(self._write_strokes, result, snapshot, history_description)
            self._link.submit_slide_write(result.reference, result, write)

    def flush_edits(self) -> None:
        """Queue all pending strokes and maps for writing."""
        self.flush_strokes()
        results, self._map_by_slide_id = self._map_by_slide_id, {}
        for result in results.values():
            write = partial(
                Study.save_map,
                result=result.apply_calibration(_create_snapshot(result)),
                slide=result.slide,
                taught_model=result.taught_model,
                merge_corrections=result.has_imported_corrections,
            )
            result.has_imported_corrections = False
            self._link.submit_slide_write(result.reference, "map", write)

    def _write_strokes(
        self,
        result: ResultEntry,
        current: Segmentation,
        history_description: str,
        study: Study,
        slide_id: str,
    ) -> None:
        saved = self._saved[result]
        has_same_labels = np.array_equal(current.labels.values, saved.labels.values)
        if current.base_corrections is not saved.base_corrections or not has_same_labels:
            study.save_corrections_change(
                slide_id,
                saved.get_corrections(),
                current.get_corrections(),
                history_description=history_description,
            )
            self._saved[result] = current
