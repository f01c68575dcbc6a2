"""Correcting the active result, and teaching the model with the corrections."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np
from psygnal import Signal

from napari_srma.analysis.uncertainty import find_most_uncertain_point
from napari_srma.core.classes import ClassSet, normalise_class_name
from napari_srma.core.corrections import Corrections
from napari_srma.core.errors import InputError
from napari_srma.core.maps import Segmentation
from napari_srma.core.progress import Progress
from napari_srma.gui.state.calibration import recalibrate_segmentation
from napari_srma.gui.state.controller import Controller
from napari_srma.gui.state.entries import ResultEntry
from napari_srma.gui.state.formatting import join_sentences
from napari_srma.gui.state.jobs import CANCELLED_MESSAGE
from napari_srma.gui.state.session import Session
from napari_srma.models.review import ModelReview
from napari_srma.slides.slide import Slide
from napari_srma.study.study import Study

if TYPE_CHECKING:
    from napari_srma.workflows.guard.map_changes import MapChanges
    from napari_srma.workflows.teach import RefitResult

_TAUGHT_SUFFIX = "-taught"


def _merge_corrections(segmentation: Segmentation, corrections: Corrections) -> Segmentation:
    merged = segmentation.get_corrections().merge_corrections(corrections)
    return segmentation.apply_corrections(merged)


def _lacks_saved_corrections(segmentation: Segmentation, saved: Corrections | None) -> bool:
    if saved is None:
        return False
    restored = _merge_corrections(segmentation, saved)
    return not np.array_equal(restored.labels.values, segmentation.labels.values)


def _refer_to_original_model(segmentation: Segmentation, taught_model: bytes) -> Segmentation:
    """Name the model that `taught_model` was refitted from in the record, for `teach` to run."""
    from napari_srma.workflows.guard.taught_model import load_model_bytes

    sha256 = load_model_bytes(taught_model).spec.history[-1]["taught_from"]
    name = segmentation.record.model.removesuffix(_TAUGHT_SUFFIX)
    record = segmentation.record.model_copy(update={"model": name, "model_sha256": sha256})
    return replace(segmentation, record=record)


def _teach_model(
    segmentation: Segmentation,
    slide: Slide | None,
    taught_model: bytes | None,
    study: Study | None,
    progress: Progress,
) -> "RefitResult":
    from napari_srma.workflows.teach import teach

    if taught_model is not None and segmentation.features is None:
        segmentation = _refer_to_original_model(segmentation, taught_model)
    return teach(segmentation, slide, study=study, progress=progress)


class CorrectionController(Controller):
    """Its commands act on the active result, and require that there is one."""

    uncertain_position_selected = Signal(tuple)
    """The area's centre (x, y), in slide coordinates."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.job = self.create_job(discard_on=[session.active_result_changed])
        self.learn_job = self.create_job(
            clear_status_on=[session.active_result_changed, session.resolution_changed]
        )
        self.check_job = self.create_job(discard_on=[session.active_result_changed])
        self.can_restore = False
        """Whether the study holds corrections that the active result lacks."""
        self._visited_positions: list[tuple[float, float]] = []
        self._learning_result: ResultEntry | None = None
        self.connect(session.active_result_changed, self._on_active_result_changed)
        self.connect(session.result_removed, self._on_result_removed)
        self._on_active_result_changed()

    @property
    def result(self) -> ResultEntry:
        assert self.session.active_result is not None
        return self.session.active_result

    def restore_corrections(self) -> None:
        load_corrections = self._create_corrections_reader()
        self.job.submit_request(lambda _: load_corrections(), self._apply_restored)

    def clear_corrections(self) -> None:
        cleared = self.result.create_sanitised_snapshot().apply_corrections(None)
        self.session.replace_segmentation(self.result, cleared, "Corrections before Clear")
        self._check_saved_corrections()

    def toggle_acceptance(self) -> None:
        """Accept the result despite its quality check, or withdraw the acceptance."""
        segmentation = self.result.create_sanitised_snapshot()
        segmentation = segmentation.with_acceptance(segmentation.needs_acceptance)
        self.session.replace_segmentation(self.result, segmentation)
        self.session.recorder.record_acceptance(self.result)

    def add_class(self, name: str) -> int:
        """Add the class `name`, and return its label value. Raises `InputError` for a bad name."""
        segmentation = self.result.create_sanitised_snapshot()
        tissue_class = ClassSet.from_names([*segmentation.labels.classes.codes, name]).find_class(
            name
        )
        if tissue_class is None or "+" in name or not normalise_class_name(name):
            raise InputError(f"'{name}' cannot name a class. Use letters or digits, and no '+'.")
        segmentation = segmentation.with_classes(ClassSet((tissue_class,)))
        self.session.replace_segmentation(self.result, segmentation)
        return segmentation.labels.classes.get_label_value(tissue_class.code)

    def find_uncertain_area(self) -> None:
        segmentation = self.result.apply_calibration(self.result.create_sanitised_snapshot())
        visited = self._visited_positions.copy()
        self.job.submit_request(
            lambda _: find_most_uncertain_point(segmentation, visited), self._visit_position
        )

    def learn_corrections(self) -> None:
        """Refit the model on the corrections, and add the map that it then predicts."""
        result, link = self.result, self.session.study_link
        snapshot, resolution = result.create_sanitised_snapshot(), result.resolution
        teach_model = partial(_teach_model, snapshot, result.slide, result.taught_model)
        find_study = link.create_reader(result.reference, lambda study, _: study)
        load_outlines = link.create_reader(result.reference, Study.load_outlines)

        def run_task(progress: Progress) -> tuple["RefitResult", "MapChanges"]:
            from napari_srma.workflows.guard.map_changes import describe_map_changes

            refit = teach_model(find_study(), progress)
            before, after = (
                recalibrate_segmentation(each, resolution) for each in (snapshot, refit.result)
            )
            return refit, describe_map_changes(before, after, load_outlines(), progress)

        self.learn_job.submit_request(
            run_task, lambda reply: self._add_taught_result(result, *reply)
        )
        self._learning_result = result

    def read_review(self) -> ModelReview | None:
        """Return the review of the active result's taught model. Version 0.4.0 stored none."""
        from napari_srma.workflows.guard.taught_model import load_model_bytes

        assert self.result.taught_model is not None
        return ModelReview.from_spec(load_model_bytes(self.result.taught_model).spec)

    def register_model(self, name: str, *, keep_anyway: bool = False) -> None:
        """Register the active result's taught model: its harmless part, unless `keep_anyway`.

        Raises `InputError` for a bad `name`.
        """
        from napari_srma.workflows.guard.taught_model import extract_safe_model

        content = self.result.taught_model
        assert content is not None
        with TemporaryDirectory() as directory:
            temporary_path = Path(directory) / "model"
            temporary_path.write_bytes(content if keep_anyway else extract_safe_model(content))
            path = self.session.models.register_model(temporary_path, name)
        self.learn_job.set_status(
            f"Kept as {path.stem}. Choose it under Model for the next slides."
        )

    def _on_active_result_changed(self) -> None:
        self._visited_positions.clear()
        self._check_saved_corrections()

    def _on_result_removed(self, result: ResultEntry) -> None:
        if result is self._learning_result:
            self._learning_result = None
            if self.learn_job.is_busy:
                self.learn_job.discard_requests(CANCELLED_MESSAGE)

    def _check_saved_corrections(self) -> None:
        self._set_can_restore(False)
        result = self.session.active_result
        if result is None or result.is_heatmap_mask:
            return
        segmentation = result.create_sanitised_snapshot()
        load_corrections = self._create_corrections_reader()
        self.check_job.submit_request(
            lambda _: _lacks_saved_corrections(segmentation, load_corrections()),
            self._set_can_restore,
        )

    def _create_corrections_reader(self) -> Callable[[], Corrections | None]:
        self.session.recorder.flush_strokes()
        return self.session.study_link.create_reader(self.result.reference, Study.load_corrections)

    def _set_can_restore(self, can_restore: bool) -> None:
        self.can_restore = can_restore
        self.emit_changed()

    def _apply_restored(self, saved: Corrections | None) -> None:
        if saved is not None:
            # Merge into the current labels, which include strokes painted during the job.
            restored = _merge_corrections(self.result.create_sanitised_snapshot(), saved)
            self.session.replace_segmentation(self.result, restored)
        self._set_can_restore(False)

    def _visit_position(self, position: tuple[float, float] | None) -> None:
        if position is None:
            self.job.set_status("No uncertain area is left.")
        else:
            self._visited_positions.append(position)
            self.uncertain_position_selected.emit(position)

    def _add_taught_result(
        self, source: ResultEntry, refit: "RefitResult", changes: "MapChanges"
    ) -> None:
        self.session.recorder.flush_strokes()
        # Take the current corrections, which include strokes painted during the job.
        corrections = source.create_sanitised_snapshot().get_corrections()
        segmentation = refit.result.apply_corrections(corrections)
        taught = ResultEntry(
            segmentation, directory=source.directory, taught_model=refit.model_bytes
        )
        taught.has_imported_corrections = not source.is_study_map
        self.session.add_new_map(taught, source.slide_entry)
        if source.taught_model is not None:  # Keep only the original map and the latest one.
            self.session.remove_result(source)
        verdict = join_sentences(refit.outcome, *refit.review.notes)
        self.learn_job.set_status(
            "\n\n".join([*changes.categories, changes.classes, verdict]),
            is_warning=bool(changes.categories),
        )
