"""Running the segmentation of the active slide."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import shapely
from psygnal import Signal

from napari_srma.core.corrections import Corrections
from napari_srma.core.errors import InputError, UnsuitableSlideError
from napari_srma.core.grid import Box
from napari_srma.core.maps import LabelMap, Segmentation
from napari_srma.gui.state.controller import Controller
from napari_srma.gui.state.entries import ResultEntry, SlideEntry
from napari_srma.gui.state.formatting import format_run_summary, join_sentences
from napari_srma.gui.state.jobs import CANCELLED_MESSAGE, JobProgress
from napari_srma.gui.state.session import Session
from napari_srma.io.results.result_directory import inherit_acceptance
from napari_srma.study.study import Study
from napari_srma.workflows.segment import run_segmentation
from napari_srma.workflows.settings import SegmentSettings

_TILE_PX = 2048
"""Larger tiles are faster, but delay the preview and Cancel."""


def _get_saved_directory(study: Study, slide_id: str) -> Path:
    with study.open_store(slide_id) as store:
        return store.directory


def _apply_known_corrections(
    segmentation: Segmentation,
    previous: Segmentation | None,
    load_corrections: Callable[[], Corrections | None],
) -> tuple[Segmentation, str]:
    """Apply the corrections of `previous` and of the study; also return any read error."""
    corrections = previous.get_corrections() if previous else None
    try:
        saved = load_corrections()
    except InputError as error:
        return segmentation.apply_corrections(corrections), str(error)
    if corrections and saved:
        corrections = corrections.merge_corrections(saved)
    return segmentation.apply_corrections(corrections or saved), ""


class SegmentController(Controller):
    """A job keeps running if another slide is activated, and then reactivates its own."""

    preview_changed = Signal()
    result_added = Signal()

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.job = self.create_job(
            clear_status_on=[session.active_slide_changed, session.resolution_changed]
        )
        self.running_slide: SlideEntry | None = None
        self.preview: LabelMap | None = None
        """The part of the map that the running job has finished."""
        self.has_unused_corrections = False
        """Whether the active slide has saved corrections, but no map to show them on."""
        self.is_refused = False
        """Whether the last job refused the active slide as unsuitable for the model."""
        self._check_job = self.create_job()
        self.connect(self.job.busy_changed, self._on_busy_changed)
        self.connect(session.active_slide_changed, self.clear_refusal)
        self.connect(session.resolution_changed, self.clear_refusal)
        self.connect(session.slide_closed, self._on_slide_closed)
        self.connect(session.active_result_changed, self._check_unused_corrections)
        self.connect(session.resolution_changed, self.emit_changed)
        self._check_unused_corrections()

    @property
    def disabled_reason(self) -> str | None:
        if self.job.is_busy:
            return "Segmenting…"
        if self.session.slide is None:
            return "Open a slide first"
        if self.session.slide.resolution.mpp is None:
            return "Set the µm per pixel first"
        return None

    def start_job(
        self,
        settings: SegmentSettings,
        region: shapely.Geometry | None = None,
        view_box: Box | None = None,
    ) -> None:
        """Segment `region` of the active slide, beginning at `view_box`."""
        entry, slide = self.session.active_slide, self.session.slide
        if entry is None or slide is None:
            return
        self.session.recorder.flush_edits()
        load_corrections = self.session.study_link.create_reader(
            entry.reference, Study.load_corrections
        )
        get_saved_directory = self.session.study_link.create_reader(
            entry.reference, _get_saved_directory
        )
        previous = None
        if entry.active_result and not entry.active_result.is_heatmap_mask:
            previous = entry.active_result.create_sanitised_snapshot()

        def run_task(progress: JobProgress) -> tuple[Segmentation, str]:
            segmentation = run_segmentation(
                slide,
                settings.with_options(tile_px=_TILE_PX),
                region,
                progress,
                priority_box=view_box,
                on_tile=progress.publish_partial_result,
                keep_features=True,
            )
            # The study keeps an acceptance across a rerun, so the window must show it too.
            with suppress(InputError):  # Loading the corrections reports an unreadable study.
                if directory := get_saved_directory():
                    segmentation = inherit_acceptance(segmentation, directory)
            return _apply_known_corrections(segmentation, previous, load_corrections)

        self._set_preview(None)
        self.running_slide = entry
        self.is_refused = False
        self.job.submit_request(
            run_task,
            partial(self._add_result, entry),
            on_partial_result=self._set_preview,
            on_error=partial(self._report_error, entry),
        )

    def clear_refusal(self) -> None:
        self.is_refused = False
        self.emit_changed()

    def _report_error(self, entry: SlideEntry, error: Exception) -> None:
        self.job.report_error(error)
        is_active = entry is self.session.active_slide
        self.is_refused = is_active and isinstance(error, UnsuitableSlideError)
        self.emit_changed()

    def _check_unused_corrections(self) -> None:
        self._check_job.discard_requests()
        self._set_unused_corrections(None)
        entry = self.session.active_slide
        if entry and entry.slide and all(result.is_heatmap_mask for result in entry.results):
            read = self.session.study_link.create_reader(entry.reference, Study.load_corrections)
            self._check_job.submit_request(lambda _: read(), self._set_unused_corrections)

    def _set_unused_corrections(self, corrections: Corrections | None) -> None:
        self.has_unused_corrections = bool(corrections)
        self.emit_changed()

    def _set_preview(self, preview: LabelMap | None) -> None:
        self.preview = preview
        self.preview_changed.emit()

    def _on_busy_changed(self) -> None:
        if not self.job.is_busy:
            self.running_slide = None
            self._set_preview(None)

    def _on_slide_closed(self, entry: SlideEntry) -> None:
        if entry is self.running_slide:
            self.job.discard_requests(CANCELLED_MESSAGE)

    def _add_result(self, entry: SlideEntry, reply: tuple[Segmentation, str]) -> None:
        segmentation, corrections_warning = reply
        source = entry.active_result
        result = ResultEntry(segmentation, directory=source.directory if source else None)
        result.has_imported_corrections = source is not None and not source.is_study_map
        self.session.add_new_map(result, entry)
        labels, record = result.segmentation.labels, segmentation.record
        summary = format_run_summary(labels.compute_tissue_mm2(), record.seconds)
        warning = join_sentences(record.unreadable_tiles_warning, corrections_warning)
        self.job.set_status(join_sentences(summary, warning), is_warning=bool(warning))
        self.result_added.emit()
