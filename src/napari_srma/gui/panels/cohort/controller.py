"""Segmenting all slides of a study."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from napari_srma.core.errors import InputError
from napari_srma.gui.state.controller import Controller
from napari_srma.gui.state.formatting import format_score, get_natural_key, join_sentences
from napari_srma.gui.state.jobs import JobProgress
from napari_srma.gui.state.session import Session
from napari_srma.gui.state.slide_list import SlideList
from napari_srma.gui.state.study_link import wait_for_writes
from napari_srma.study.study import Study

if TYPE_CHECKING:
    from napari_srma.workflows.cohort.run import CohortResult

FORM_STATE_KEY = "cohort_form"


def _run_cohort(
    study_directory: Path,
    slide_directory: Path | None,
    form_values: dict[str, Any],
    options: dict[str, Any],
    progress: JobProgress,
) -> "CohortResult":
    from napari_srma.workflows.cohort.run import cohort

    wait_for_writes()
    study = Study(study_directory)
    study.set_state(FORM_STATE_KEY, form_values)
    if slide_directory is not None:
        study.add_slides([slide_directory], progress)
    missing_ids = {row.slide_id for row in study.list_missing_slides()}
    paths = [
        row.path
        for row in sorted(study.list_rows(), key=lambda row: get_natural_key(row.name))
        if row.path and row.slide_id not in missing_ids and row.review_status != "excluded"
    ]
    if not paths:
        raise InputError("The study has no slide to segment. Add slides, or find the missing ones.")
    return cohort(paths, study.directory, progress=progress, **options)


class CohortController(Controller):
    """The slide list shows the rows as the run writes them to the study."""

    def __init__(self, session: Session, slide_list: SlideList) -> None:
        super().__init__(session)
        self.job = self.create_job()
        self.study_directory: Path | None = None
        """The resolved directory of the last run, until another study is opened."""
        self.connect(session.study_link.study_changed, self._on_study_changed)
        self._slide_list = slide_list
        self.connect(self.job.busy_changed, slide_list.poll_changes)

    def start_job(
        self,
        slide_directory: Path | None,
        study_directory: Path,
        form_values: dict[str, Any],
        **options: Any,
    ) -> None:
        """Open the study, add `slide_directory`, and run `cohort` with `options` on all its slides.

        The study keeps `form_values`, so that the panel resumes with the same settings.
        """
        self.study_directory = study_directory.resolve()
        if not self._is_study_open():
            self._slide_list.open_study(study_directory)
        self.session.recorder.flush_edits()
        task = partial(_run_cohort, study_directory, slide_directory, form_values, options)
        self.job.submit_request(task, self._report_cohort)

    def _is_study_open(self) -> bool:
        study = self.session.study_link.named_study
        return study is not None and study.directory.resolve() == self.study_directory

    def _on_study_changed(self) -> None:
        if not self._is_study_open():
            self.study_directory = None
            self.job.clear_status()

    def _report_cohort(self, cohort: "CohortResult") -> None:
        self._slide_list.find_missing_slides()
        failed_count = len(cohort.failed)
        done_count = len(cohort.outcomes) - failed_count
        sentences = [f"{done_count} done, {failed_count} failed."]
        if failed_count:
            sentences.append("Click a failed slide in the list to see why.")
        if scores := cohort.scores:
            kappa, pxap = format_score(scores["kappa"]), format_score(scores["pxap"])
            sentences.append(f"Pooled over {scores['slides']}: kappa {kappa}, PxAP {pxap}.")
        self.job.set_status(join_sentences(*sentences), is_warning=failed_count > 0)
