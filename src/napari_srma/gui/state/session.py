"""The state that all panels of one viewer share."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from psygnal import Signal

from napari_srma.core.maps import RunRecord, Segmentation
from napari_srma.datasets.recipe import Source
from napari_srma.gui.state.calibration import needs_recalibration
from napari_srma.gui.state.entries import ResultEntry, SlideEntry
from napari_srma.gui.state.ground_truth import GroundTruthSelection
from napari_srma.gui.state.model_catalog import ModelCatalog
from napari_srma.gui.state.result_recorder import ResultRecorder
from napari_srma.gui.state.scheduler import Scheduler
from napari_srma.gui.state.study_link import StudyLink
from napari_srma.slides.resolution import Resolution
from napari_srma.slides.slide import Slide

_USER_RESOLUTION_SOURCE = Resolution.from_override(1).source


@dataclass(frozen=True, kw_only=True)
class EmbeddingRequest:
    """Two models whose embeddings of the active slide should be compared."""

    original_model: str
    adapted_model: Path
    source: Source | None


def _rank_match(record: RunRecord, slide_id: str, name: str, size: tuple[int, int]) -> int:
    """Return 2 for a match by content, 1 for a match by name and size, and otherwise 0."""
    if record.slide_id and record.slide_id == slide_id:
        return 2
    return int((record.slide, record.slide_size) == (name, size))


def _rank_entry(entry: SlideEntry, record: RunRecord) -> int:
    if slide := entry.slide:
        return _rank_match(record, slide.fingerprint, slide.name, slide.size)
    other = entry.results[0].uncalibrated.record
    if record.slide_id and other.slide_id and record.slide_id != other.slide_id:
        return 0
    return _rank_match(record, other.slide_id, other.slide, other.slide_size)


class Session:
    """The open slides, their results, the ground truth and the model list.

    `active_result` and `ground_truth` always belong to `active_slide`. Signals are emitted on the
    main thread, once the state is consistent.
    """

    slides_changed = Signal()
    """The list of slides, or a name in it, changed."""
    slide_opened = Signal(SlideEntry)
    slide_closed = Signal(SlideEntry)
    active_slide_changed = Signal()
    resolution_changed = Signal(SlideEntry)
    results_changed = Signal()
    """The active slide's list of results changed, or the name or the classes of one."""
    result_added = Signal(ResultEntry)
    result_removed = Signal(ResultEntry)
    result_replaced = Signal(ResultEntry)
    result_edited = Signal(ResultEntry)
    active_result_changed = Signal()
    ground_truth_changed = Signal()
    work_restored = Signal()
    """The active slide's saved work was replaced by an entry of its history."""
    embedding_requested = Signal(EmbeddingRequest)
    closing = Signal()

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.slides: list[SlideEntry] = []
        self.active_slide: SlideEntry | None = None
        self.ground_truth: GroundTruthSelection | None = None
        self.models = ModelCatalog()
        self.study_link = StudyLink(scheduler)
        self.recorder = ResultRecorder(self.study_link, scheduler)

    @property
    def slide(self) -> Slide | None:
        """The active slide's pixels, at its current resolution, if they are open."""
        return self.active_slide.slide if self.active_slide else None

    @property
    def results(self) -> list[ResultEntry]:
        """The active slide's results."""
        return list(self.active_slide.results) if self.active_slide else []

    @property
    def active_result(self) -> ResultEntry | None:
        return self.active_slide.active_result if self.active_slide else None

    def has_result(self, result: ResultEntry) -> bool:
        return result.slide_entry in self.slides and result in result.slide_entry.results

    def match_slide(self, slide: Slide) -> SlideEntry:
        """Return the entry whose open results belong to `slide`, or else a new entry."""

        def rank_candidate(entry: SlideEntry) -> int:
            record = entry.results[0].uncalibrated.record
            return _rank_match(record, slide.fingerprint, slide.name, slide.size)

        candidates = [
            entry for entry in self.slides if entry.slide is None and rank_candidate(entry)
        ]
        return max(candidates, key=rank_candidate, default=SlideEntry(slide.name))

    def open_slide(self, slide: Slide, entry: SlideEntry | None = None) -> SlideEntry:
        """Open `slide` in `entry`, which defaults to `match_slide(slide)`, and activate it."""
        entry = entry or self.match_slide(slide)
        if slide.resolution.source == _USER_RESOLUTION_SOURCE:
            entry.resolution_override = slide.resolution
        elif entry.results and entry.resolution_override is None:
            entry.resolution_override = self._get_saved_resolution(entry.results[0], slide)
        entry.name = slide.name
        entry.slide = slide.with_resolution(entry.resolution_override or slide.resolution)
        if entry not in self.slides:
            self.slides.append(entry)
        self.slide_opened.emit(entry)
        self._set_active_slide(entry)
        return entry

    def update_slide(self, entry: SlideEntry, slide: Slide) -> None:
        """Replace the entry's slide after another plugin changed its pixels or its scale."""
        previous_resolution = entry.resolution
        entry.slide = slide.with_resolution(entry.resolution_override or slide.resolution)
        if entry.resolution != previous_resolution:
            self.resolution_changed.emit(entry)

    def close_slide(self, entry: SlideEntry) -> None:
        """Close the entry's slide. Its results stay open."""
        self.recorder.flush_edits()
        entry.slide = None
        if not entry.results:
            self.slides.remove(entry)
        if entry is self.active_slide:
            self._activate_last_slide()
        else:
            self.slides_changed.emit()
        self.slide_closed.emit(entry)

    def rename_slide(self, entry: SlideEntry, name: str) -> None:
        entry.name = name
        self.slides_changed.emit()

    def activate_slide(self, entry: SlideEntry) -> None:
        if entry is not self.active_slide:
            self._set_active_slide(entry)

    def set_resolution(self, entry: SlideEntry, resolution: Resolution) -> None:
        """Override the resolution of the slide, and with it that of all its results."""
        entry.resolution_override = resolution
        if entry.slide is not None:
            entry.slide = entry.slide.with_resolution(resolution)
        if entry.active_result:
            self.recorder.record_map(entry.active_result)
        self.resolution_changed.emit(entry)

    def add_result(self, result: ResultEntry, entry: SlideEntry | None = None) -> ResultEntry:
        """Add `result` to `entry`, by default the slide that it was made from, and activate it."""
        entry = entry or self._match_result(result)
        if result.directory and entry.slide and not (entry.results or entry.resolution_override):
            saved_resolution = self._get_saved_resolution(result, entry.slide)
            if saved_resolution:
                self.set_resolution(entry, saved_resolution)
        self._release_other_features(result)
        result.slide_entry = entry
        entry.results.append(result)
        if entry not in self.slides:
            self.slides.append(entry)
        self.recorder.track_result(result)
        self.result_added.emit(result)
        self._set_active_result(result)
        return result

    def add_new_map(self, result: ResultEntry, entry: SlideEntry | None) -> ResultEntry:
        """Add a map that was just computed, and save it as its slide's map in the study."""
        result.is_study_map = True
        self.add_result(result, entry)
        self.recorder.record_map(result)
        self.recorder.flush_edits()
        return result

    def unload_slide(self, entry: SlideEntry) -> None:
        """Close the entry's slide and all its results."""
        for result in list(entry.results):
            self.remove_result(result)
        if entry.slide is not None:
            self.close_slide(entry)

    def remove_result(self, result: ResultEntry) -> None:
        entry = result.slide_entry
        assert entry is not None
        self.recorder.flush_edits()
        was_active = result is self.active_result
        entry.results.remove(result)
        if entry.active_result is result:
            entry.active_result = entry.results[-1] if entry.results else None
        if entry.slide is None and not entry.results:
            self.slides.remove(entry)
        if self.active_slide not in self.slides:
            self._activate_last_slide()
        elif entry is not self.active_slide:
            self.slides_changed.emit()
        elif was_active:
            self._emit_active_result_changed()
        else:
            self.results_changed.emit()
        self.result_removed.emit(result)

    def rename_result(self, result: ResultEntry, name: str) -> None:
        result.name = name
        if result in self.results:
            self.results_changed.emit()

    def activate_result(self, result: ResultEntry) -> None:
        """Activate `result` and its slide. The study follows the user's choice among maps."""
        if result.slide_entry and result is not result.slide_entry.active_result:
            self.recorder.record_map(result)
        self._set_active_result(result)

    def _set_active_result(self, result: ResultEntry) -> None:
        entry = result.slide_entry
        assert entry is not None
        if result is self.active_result:
            return
        entry.active_result = result
        if entry is self.active_slide:
            self._emit_active_result_changed()
        else:
            self._set_active_slide(entry)

    def record_edit(self, result: ResultEntry, values: np.ndarray) -> None:
        """Record that the user painted `result`, whose label array is now `values`."""
        result.set_label_values(values)
        self.recorder.record_strokes(result)
        self.result_edited.emit(result)

    def replace_segmentation(
        self, result: ResultEntry, uncalibrated: Segmentation, history_description: str = ""
    ) -> None:
        """Give `result` the same prediction with other corrections or more classes.

        With a `history_description`, the previous corrections go to the slide's history.
        """
        self.recorder.flush_strokes()
        result.uncalibrated = uncalibrated
        self.result_replaced.emit(result)
        if result in self.results:
            self.results_changed.emit()
        self.record_edit(result, result.uncalibrated.labels.values)
        # Two replacements between saves, such as Restore and Clear, would cancel out.
        self.recorder.flush_strokes(history_description)

    def set_ground_truth(self, ground_truth: GroundTruthSelection | None) -> None:
        self.ground_truth = ground_truth
        self.ground_truth_changed.emit()

    def close(self) -> None:
        """Save pending edits, and close all controllers."""
        self.recorder.flush_edits()
        self.closing.emit()

    @staticmethod
    def _get_saved_resolution(result: ResultEntry, slide: Slide) -> Resolution | None:
        """Return the resolution of `result` if it should replace that of `slide`."""
        record = result.uncalibrated.record
        if slide.resolution.mpp is None or needs_recalibration(record, slide.resolution):
            return Resolution(record.mpp, "the saved result")
        return None

    def _match_result(self, result: ResultEntry) -> SlideEntry:
        record = result.uncalibrated.record
        candidates = [entry for entry in self.slides if _rank_entry(entry, record)]
        return max(
            candidates,
            key=lambda entry: (_rank_entry(entry, record), entry is self.active_slide),
            default=SlideEntry(record.slide),
        )

    def _release_other_features(self, result: ResultEntry) -> None:
        """Keep at most one set of features in memory."""
        features = result.uncalibrated.features
        if features is None:
            return
        for entry in self.slides:
            for other in entry.results:
                if other.uncalibrated.features is not features:
                    other.release_features()

    def _activate_last_slide(self) -> None:
        open_entries = [entry for entry in self.slides if entry.slide is not None]
        candidates = open_entries or self.slides
        self._set_active_slide(candidates[-1] if candidates else None)

    def _set_active_slide(self, entry: SlideEntry | None) -> None:
        self.active_slide = entry
        self.ground_truth = None
        self.slides_changed.emit()
        self.active_slide_changed.emit()
        self.ground_truth_changed.emit()
        self._emit_active_result_changed()

    def _emit_active_result_changed(self) -> None:
        self.results_changed.emit()
        self.active_result_changed.emit()
