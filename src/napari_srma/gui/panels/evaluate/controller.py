"""Scoring the active slide's results against its annotations."""

from typing import Any

from psygnal import Signal

from napari_srma.analysis.evaluation.class_matching import match_class_name
from napari_srma.analysis.evaluation.scoring import Evaluation
from napari_srma.core.classes import COLORECTAL_CLASSES, ClassSet
from napari_srma.core.progress import Progress
from napari_srma.gui.state.annotations.controller import DEFAULT_TARGET, AnnotationController
from napari_srma.gui.state.controller import Controller
from napari_srma.gui.state.entries import ResultEntry
from napari_srma.workflows.evaluate import evaluate
from napari_srma.workflows.settings import EvaluateSettings


class EvaluateController(Controller):
    """Scores never outlive their inputs.

    Any change during the job discards it. Afterwards, a change of the settings or of the slide
    removes the scores, and an edit of a map or an annotation marks them outdated.
    """

    class_table_changed = Signal()
    """`truth_names`, `classes` or the target class changed."""
    evaluations_changed = Signal()

    def __init__(self, annotations: AnnotationController) -> None:
        super().__init__(annotations.session)
        session, self.annotations = self.session, annotations
        self.job = self.create_job(discard_on=[session.active_slide_changed])
        self.save_job = self.create_job(clear_status_on=[session.active_slide_changed])
        self.classes: ClassSet = COLORECTAL_CLASSES
        self.evaluations: list[Evaluation] = []
        self.is_outdated = False
        self._scored_results: list[ResultEntry] = []
        self._listed_matches: dict[str, str | None] = {}
        self.connect(annotations.regions_changed, self._on_regions_changed)
        self.connect(annotations.settings_changed, self._clear_evaluations)
        self.connect(session.active_slide_changed, self._clear_evaluations)
        self.connect(session.results_changed, self._on_results_changed)
        self.connect(session.result_edited, self._on_result_edited)
        self.connect(session.resolution_changed, self._on_resolution_changed)
        self._on_results_changed()

    @property
    def settings(self) -> EvaluateSettings:
        return self.annotations.settings

    @property
    def truth_names(self) -> list[str]:
        names = self.annotations.annotations.names
        return list(dict.fromkeys(self.settings.mask_codes.get(name, name) for name in names))

    @property
    def class_by_name(self) -> dict[str, str | None]:
        """The class label that each name in the ground truth is scored as, or None."""
        target, matches = self.settings.target or DEFAULT_TARGET, self.settings.matches
        return {
            name: match_class_name(name, self.classes, target, matches) for name in self.truth_names
        }

    @property
    def disabled_reason(self) -> str | None:
        if self.job.is_busy:
            return "Working…"
        if self.session.slide is None:
            return "Open a slide first"
        if not self.truth_names:
            return "Annotate or load ground truth first"
        if not self.session.results:
            return "Segment the slide first"
        return None

    def update_settings(self, **options: Any) -> None:
        """Change fields of `EvaluateSettings`."""
        self.annotations.update_settings(**options)
        if options.keys() & {"target", "mask_codes", "matches"}:
            self.class_table_changed.emit()

    def set_match(self, name: str, label: str | None) -> None:
        """Score `name` as `label`, or match it automatically if that is None."""
        matches = dict(self.settings.matches)
        if label:
            matches[name] = label
        else:
            matches.pop(name, None)
        self.annotations.update_settings(matches=matches)

    def start_job(self) -> None:
        results, selection = self.session.results, self.session.ground_truth
        if selection is None or not results:
            return

        def run_task(progress: Progress) -> list[Evaluation]:
            options = dict(selection.settings)
            return [
                evaluate(segmentation, selection.truth, name=name, progress=progress, **options)
                for name, segmentation in snapshots
            ]

        with self.job.catch_input_errors():
            snapshots = [(result.short_name, result.create_snapshot()) for result in results]
            self._scored_results = results
            self.job.submit_request(run_task, self._set_evaluations)

    def _set_evaluations(self, evaluations: list[Evaluation]) -> None:
        self.evaluations, self.is_outdated = evaluations, False
        notes = dict.fromkeys(note for evaluation in evaluations for note in evaluation.notes)
        self.job.set_status(" ".join(notes), is_warning=True)
        self.evaluations_changed.emit()
        self.emit_changed()

    def _clear_evaluations(self) -> None:
        self.job.discard_requests(
            "The settings changed. Evaluate again." if self.job.is_busy else ""
        )
        self.evaluations, self.is_outdated, self._scored_results = [], False, []
        self.evaluations_changed.emit()
        self.emit_changed()

    def _mark_outdated(self, cause: str) -> None:
        if self.job.is_busy or self.evaluations:
            self.is_outdated = True
            self.job.discard_requests(f"{cause} Evaluate again.")
            self.emit_changed()

    def _on_regions_changed(self) -> None:
        self._mark_outdated("The ground truth changed.")
        if (matches := self.class_by_name) != self._listed_matches:
            self._listed_matches = matches
            self.class_table_changed.emit()
        self.emit_changed()

    def _on_results_changed(self) -> None:
        results = self.session.results
        if results != self._scored_results:
            self._mark_outdated("A map was added or removed.")
        classes = results[-1].uncalibrated.labels.classes if results else COLORECTAL_CLASSES
        if classes != self.classes:
            self.classes = classes
            if self.settings.target in classes.codes:
                self.class_table_changed.emit()
            else:
                self.update_settings(target=classes.default_target.code)
        self.emit_changed()

    def _on_result_edited(self, result: ResultEntry) -> None:
        if result in self._scored_results:
            self._mark_outdated("The map changed.")

    def _on_resolution_changed(self) -> None:
        self._mark_outdated("The µm per pixel changed.")
