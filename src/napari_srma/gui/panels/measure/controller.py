"""Keeping a measurement of the active result up to date."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from psygnal import Signal

from napari_srma.analysis.measurement.metrics import Measurement
from napari_srma.core.maps import Segmentation
from napari_srma.core.progress import Progress
from napari_srma.gui.state.controller import Controller
from napari_srma.gui.state.entries import ResultEntry, SlideEntry
from napari_srma.gui.state.session import Session
from napari_srma.gui.state.study_link import SlideReference
from napari_srma.io.results.measurement_outlines import MeasurementOutlines
from napari_srma.study.study import Study
from napari_srma.workflows.measure import apply_rulers_and_remarks, measure

_REMEASURE_DELAY_MS = 300


@dataclass(frozen=True)
class _CachedMeasurement:
    measurement: Measurement
    outlines: MeasurementOutlines

    def matches_inputs(self, segmentation: Segmentation, outlines: MeasurementOutlines) -> bool:
        measured = self.measurement.result
        return (
            measured.predicted is segmentation.predicted
            and measured.record == segmentation.record
            and measured.labels.classes == segmentation.labels.classes
            and self.outlines == outlines
            and np.array_equal(measured.labels.values, segmentation.labels.values)
        )


class MeasureController(Controller):
    """After `start_job`, any change of the map, resolution, outlines or options measures again.

    In a named study, each map is measured as soon as it is shown.
    """

    outlines_loaded = Signal()
    """`outlines` was replaced: by those of the active slide, or by none until they are read."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.job = self.create_job()
        self.save_job = self.create_job(clear_status_on=[session.active_result_changed])
        self.result: ResultEntry | None = None
        """The active result while it is being measured, and otherwise None."""
        self.measurement: Measurement | None = None
        """None while the last measurement is out of date."""
        self.outlines = MeasurementOutlines()
        """Those of the active slide, also if it has no result."""
        self._load_job = self.create_job()
        self._ahead_job = self.create_job(discard_on=[session.active_slide_changed])
        self._cached: _CachedMeasurement | None = None
        self._reference: SlideReference | None = None
        """The slide that `outlines` belongs to, or None while they are being read."""
        self._options: dict[str, Any] = {}
        """Options that were set while no result was being measured."""
        self._is_paused = False
        self._measured_slide_id: str | None = None
        self._schedule_job = session.scheduler.debounce(self._submit_job, _REMEASURE_DELAY_MS)
        self.connect(session.active_result_changed, self._on_active_result_changed)
        self.connect(session.active_slide_changed, self._on_active_slide_changed)
        self.connect(session.work_restored, self._on_active_result_changed)
        self.connect(session.result_edited, self._on_result_edited)
        self.connect(session.resolution_changed, self._on_resolution_changed)
        self._load_outlines()

    @property
    def is_measuring(self) -> bool:
        """Whether `result` is set, or will be once the outlines have been read."""
        return self._measured_slide_id is not None

    @property
    def has_outlines(self) -> bool:
        """Whether the active slide's outlines have been read, and so can be changed."""
        return self._reference is not None

    @property
    def disabled_reason(self) -> str | None:
        return "Segment a slide first" if self.session.active_result is None else None

    def start_job(self) -> None:
        """Load the slide's saved outlines, and measure the active result."""
        result = self.session.active_result
        if result is None:
            return
        self._measured_slide_id = result.slide_id
        self._load_outlines()

    def measure_ahead(self, reference: SlideReference, segmentation: Segmentation) -> None:
        """Measure the saved map of the slide that is expected next, unless paused."""
        if self._is_paused:
            return
        snapshot = ResultEntry(segmentation).create_sanitised_snapshot()
        read = self.session.study_link.create_reader(reference, Study.load_outlines)

        def run_task(progress: Progress) -> _CachedMeasurement:
            outlines = read() or MeasurementOutlines()
            options = outlines.to_measure_options()
            return _CachedMeasurement(measure(snapshot, progress=progress, **options), outlines)

        self._ahead_job.submit_request(run_task, self._set_cached)

    def set_options(self, options: dict[str, Any]) -> None:
        """Set fields of `MeasureSettings`. They are saved with the slide's outlines."""
        if self.result is None:
            self._options = options
        else:
            settings = self.outlines.settings.with_options(**options)
            self.set_outlines(replace(self.outlines, settings=settings))

    def set_outlines(self, outlines: MeasurementOutlines) -> None:
        """Use and save the user's outlines."""
        if self._reference is None:
            return
        previous, self.outlines = self.outlines, outlines
        write = partial(Study.save_outlines, outlines=outlines)
        self.session.study_link.submit_slide_write(self._reference, "outlines", write)
        if self._load_job.is_busy:  # Its reply would predate this change.
            self._load_outlines()
        if self.measurement and outlines.has_same_zones(previous):
            self._set_measurement(apply_rulers_and_remarks(self.measurement, outlines))
        else:
            self._invalidate_measurement()

    def set_paused(self, is_paused: bool) -> None:
        """While paused, changes invalidate the measurement but start no job."""
        self._is_paused = is_paused
        if not is_paused and self.measurement is None and not self.job.is_busy:
            if self.result is None and self._is_automatic:
                self.start_job()
            else:
                self._submit_job()

    @property
    def _is_automatic(self) -> bool:
        result, study = self.session.active_result, self.session.study_link.named_study
        return bool(study and result and result.is_study_map and not self._is_paused)

    def _get_active_reference(self) -> SlideReference | None:
        entry = self.session.active_slide
        return entry.reference if entry and (entry.active_result or entry.slide) else None

    def _load_outlines(self) -> None:
        reference = self._get_active_reference()
        if reference != self._reference:
            self._reference, self.outlines = None, MeasurementOutlines()
            self.outlines_loaded.emit()
        if reference is None:
            self._load_job.discard_requests()
            return
        read = self.session.study_link.create_reader(reference, Study.load_outlines)
        self._load_job.submit_request(
            lambda _: read(), partial(self._use_outlines, reference), on_error=self.job.report_error
        )

    def _use_outlines(
        self, reference: SlideReference, outlines: MeasurementOutlines | None
    ) -> None:
        self._reference, self.outlines = reference, outlines or MeasurementOutlines()
        if reference.slide_id == self._measured_slide_id:
            self.result = self.session.active_result
            options, self._options = self._options, {}
            if options:
                self.set_options(options)
        self.outlines_loaded.emit()
        self._submit_job()
        self.emit_changed()

    def _on_active_result_changed(self) -> None:
        previous_id, active = self._measured_slide_id, self.session.active_result
        self.result = self._measured_slide_id = None
        self._invalidate_measurement()
        if self._is_automatic or (active and active.slide_id == previous_id):
            self.start_job()
        else:
            self._load_outlines()

    def _on_active_slide_changed(self) -> None:
        if self._get_active_reference() != self._reference:
            self._load_outlines()

    def _on_result_edited(self, result: ResultEntry) -> None:
        if result is self.result:
            self._invalidate_measurement()

    def _on_resolution_changed(self, entry: SlideEntry) -> None:
        if entry is self.session.active_slide and self.result is not None:
            self._invalidate_measurement()

    def _invalidate_measurement(self) -> None:
        self.job.discard_requests()
        self._set_measurement(None)
        self._schedule_job()

    def _submit_job(self) -> None:
        self._schedule_job.cancel()
        if self.result is None or self._is_paused:
            return
        options = self.outlines.to_measure_options()
        with self.job.catch_input_errors():
            segmentation = self.result.create_snapshot()
            if self._cached and self._cached.matches_inputs(segmentation, self.outlines):
                self.job.discard_requests()
                self._set_measurement(self._cached.measurement)
                return
            self.job.submit_request(
                lambda progress: measure(segmentation, progress=progress, **options),
                self._set_measurement,
            )

    def _set_cached(self, cached: _CachedMeasurement) -> None:
        self._cached = cached

    def _set_measurement(self, measurement: Measurement | None) -> None:
        self.measurement = measurement
        self.emit_changed()
