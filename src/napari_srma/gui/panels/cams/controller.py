"""Computing, autosaving and scoring each slide's heatmaps."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import shapely
from psygnal import Signal

from napari_srma.core.classes import BACKGROUND_CLASS, TissueClass
from napari_srma.core.heatmap import Heatmap
from napari_srma.gui.state.calibration import format_recalibration_warning, recalibrate_heatmap
from napari_srma.gui.state.controller import Controller
from napari_srma.gui.state.entries import SlideEntry
from napari_srma.gui.state.formatting import format_run_summary, format_score, join_sentences
from napari_srma.gui.state.jobs import CANCELLED_MESSAGE, JobProgress
from napari_srma.gui.state.session import Session
from napari_srma.gui.state.truth_scorer import TruthScorer
from napari_srma.io.results.heatmap_autosave import read_heatmap_autosave, write_heatmap_autosave
from napari_srma.models.spec import ModelSpec
from napari_srma.study.study import Study
from napari_srma.workflows.cam import compute_heatmaps, score_heatmaps
from napari_srma.workflows.settings import CamSettings

_MIN_PREVIEW_MM2 = 10
"""On less tissue, all models finish within seconds."""


def find_shared_classes(specs: Sequence[ModelSpec]) -> list[TissueClass]:
    """Return the tissue classes that all models have. A U-Net always shows its own class."""
    class_sets = [spec.classes for spec in specs if spec.has_class_scores]
    class_sets = class_sets or [spec.classes for spec in specs]
    if not class_sets:
        return []
    return [
        tissue_class
        for tissue_class in class_sets[0]
        if tissue_class.code != BACKGROUND_CLASS.code
        and all(classes.find_class(tissue_class.code) for classes in class_sets)
    ]


def _save_heatmaps(heatmaps: list[Heatmap], study: Study, slide_id: str) -> None:
    with study.open_store(slide_id) as store:
        write_heatmap_autosave(store.directory, heatmaps)


def _load_heatmaps(study: Study, slide_id: str) -> list[Heatmap]:
    with study.open_store(slide_id) as store:
        return read_heatmap_autosave(store.directory)


class CamController(Controller):
    heatmaps_changed = Signal()
    comparison_finished = Signal()
    """A job produced heatmaps of the active slide."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.job = self.create_job(
            clear_status_on=[session.active_slide_changed, session.resolution_changed]
        )
        self.save_job = self.create_job(clear_status_on=[session.active_slide_changed])
        self.scorer = self.add_child(TruthScorer(session))
        self.heatmaps: list[Heatmap] = []
        """The active slide's heatmaps, at its current resolution."""
        self.calibration_warning = ""
        self._heatmaps_by_slide: dict[SlideEntry, list[Heatmap]] = {}
        self._running_slide: SlideEntry | None = None
        self._preview: list[Heatmap] = []
        """The heatmaps of `_running_slide` that the running job has finished."""
        # The delay lets a finished job deliver its result first.
        discard_preview = session.scheduler.debounce(self._discard_preview, 0)
        self.call_on_close(discard_preview.cancel)
        self.connect(self.job.busy_changed, lambda: discard_preview())
        self._load_job = self.create_job(discard_on=[session.active_slide_changed])
        self.connect(session.active_slide_changed, self._on_active_slide_changed)
        self.connect(session.work_restored, self._load_saved_heatmaps)
        self.connect(session.resolution_changed, self._select_heatmaps)
        self.connect(session.slide_closed, self._on_slide_closed)
        self._load_saved_heatmaps()

    @property
    def pxap_by_model(self) -> dict[str, float | None]:
        return self.scorer.scores or {}

    def get_disabled_reason(self, specs: Sequence[ModelSpec]) -> str | None:
        if self.job.is_busy:
            return "Comparing…"
        if self.session.slide is None:
            return "Open a slide first"
        if self.session.slide.resolution.mpp is None:
            return "Set the µm per pixel under Segment first"
        if not specs:
            return "Tick a model first"
        if not find_shared_classes(specs):
            return "Tick models that share a class"
        return None

    def format_rows(self, threshold: float) -> list[list[str]]:
        """Return each heatmap's model, verdict, marked fraction and PxAP."""
        rows = []
        for heatmap in self.heatmaps:
            model, pxap_text = heatmap.record.model, ""
            if model in self.pxap_by_model:
                pxap_text = format_score(self.pxap_by_model[model])
            marked_text = f"{heatmap.marked_share(threshold):.1%}"
            rows.append([model, str(heatmap.verdict or ""), marked_text, pxap_text])
        return rows

    def start_job(
        self, models: Sequence[Path], target: str, region: shapely.Geometry | None = None
    ) -> None:
        """Compute each model's heatmap of the class `target` in `region` of the active slide."""
        entry, slide = self.session.active_slide, self.session.slide
        if entry is None or slide is None:
            return
        self._discard_preview()
        self._running_slide = entry
        # A slide with a map has passed the stain check, or the user has overridden it.
        settings = CamSettings(models=models, target=target, allow_unsuitable=bool(entry.results))
        result = entry.active_result
        tissue_map = result.create_sanitised_snapshot() if result else None

        def run_task(progress: JobProgress) -> list[Heatmap]:
            on_preview = progress.publish_partial_result
            return compute_heatmaps(slide, settings, region, progress, tissue_map, on_preview)

        self.job.submit_request(
            run_task,
            partial(self._add_heatmaps, entry, time.perf_counter()),
            on_partial_result=self._show_preview,
        )

    def _show_preview(self, heatmaps: list[Heatmap]) -> None:
        if heatmaps[0].tissue_mm2 < _MIN_PREVIEW_MM2:
            return
        is_first, self._preview = not self._preview, heatmaps
        if self._running_slide is self.session.active_slide:
            self._select_heatmaps()
            if is_first:
                self.comparison_finished.emit()

    def _discard_preview(self) -> None:
        """Show the earlier heatmaps again after a job that was cancelled or failed."""
        if self._preview and not self.job.is_busy:
            self._preview = []
            self._select_heatmaps()

    def _add_heatmaps(self, entry: SlideEntry, start_time: float, heatmaps: list[Heatmap]) -> None:
        self._preview = []
        self._heatmaps_by_slide[entry] = heatmaps
        self.session.study_link.submit_slide_write(
            entry.reference, "heatmaps", partial(_save_heatmaps, heatmaps)
        )
        if entry is not self.session.active_slide:
            return
        self._load_job.discard_requests()
        self._select_heatmaps()
        self.comparison_finished.emit()
        summary = format_run_summary(self.heatmaps[0].tissue_mm2, time.perf_counter() - start_time)
        warning = heatmaps[0].record.unreadable_tiles_warning
        self.job.set_status(join_sentences(summary, warning), is_warning=bool(warning))

    def _on_active_slide_changed(self) -> None:
        self._select_heatmaps()
        if not self.heatmaps:
            self._load_saved_heatmaps()

    def _load_saved_heatmaps(self) -> None:
        entry = self.session.active_slide
        if entry is not None and entry.slide is not None:
            load = self.session.study_link.create_reader(entry.reference, _load_heatmaps)
            self._load_job.submit_request(
                lambda _: load(),
                partial(self._show_saved_heatmaps, entry),
                on_error=self.job.report_error,
            )

    def _show_saved_heatmaps(self, entry: SlideEntry, heatmaps: list[Heatmap] | None) -> None:
        if heatmaps:
            self._heatmaps_by_slide[entry] = heatmaps
            self._select_heatmaps()

    def _select_heatmaps(self) -> None:
        entry = self.session.active_slide
        self.heatmaps, self.calibration_warning = [], ""
        heatmaps = self._heatmaps_by_slide.get(entry) if entry else None
        if entry is self._running_slide and self._preview:
            heatmaps = self._preview
        if entry and entry.slide and heatmaps:
            self.heatmaps = [recalibrate_heatmap(heatmap, entry.resolution) for heatmap in heatmaps]
            self.calibration_warning = format_recalibration_warning(
                heatmaps[0].record, entry.resolution, remedy="Compare again."
            )
        self.scorer.set_score_function(
            partial(score_heatmaps, self.heatmaps) if self.heatmaps else None
        )
        self.heatmaps_changed.emit()
        self.emit_changed()

    def _on_slide_closed(self, entry: SlideEntry) -> None:
        self._heatmaps_by_slide.pop(entry, None)
        if entry is self._running_slide and self.job.is_busy:
            self.job.discard_requests(CANCELLED_MESSAGE)
