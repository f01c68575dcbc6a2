"""A new model that waits in the study until the user keeps or discards it."""

import shutil
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import ClassVar, Literal

from psygnal import Signal
from pydantic import BaseModel, PrivateAttr

from napari_srma.core.progress import Progress
from napari_srma.datasets.recipe import Source
from napari_srma.gui.state.controller import Controller
from napari_srma.gui.state.session import Session
from napari_srma.models.registry import find_unused_name
from napari_srma.models.review import ModelReview
from napari_srma.study.saved_work import CandidateKind
from napari_srma.study.study import Study


class CandidateModel(BaseModel):
    """Its file is in a temporary directory, which is deleted with this object."""

    format_version: Literal[1] = 1
    original_model: str
    source: Source | None = None
    """SRMA's labelled patches."""
    review: ModelReview = ModelReview()
    score_rows: list[list[str]] = []
    """The table of scores on held-out annotations."""
    _directory: TemporaryDirectory = PrivateAttr(
        default_factory=partial(TemporaryDirectory, prefix="srma-")
    )

    @property
    def path(self) -> Path:
        return Path(self._directory.name) / "adapted.safetensors"


class CandidateController(Controller):
    """The base of the controllers whose `job` makes a model. No panel selects it by itself."""

    kind: ClassVar[CandidateKind]
    candidate_changed = Signal()

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.job = self.create_job()
        self.candidate: CandidateModel | None = None
        self._candidate_study: Study | None = None
        self._load_job = self.create_job()
        self.connect(session.study_link.study_changed, self._load_saved_candidate)
        self._load_saved_candidate()

    def suggest_name(self) -> str:
        assert self.candidate is not None
        stem = Path(self.candidate.original_model).name.removesuffix(".safetensors")
        return find_unused_name(f"{stem.partition(f'-{self.kind}')[0]}-{self.kind}")

    def register_candidate(self, name: str, *, keep_anyway: bool = False) -> None:
        """Keep the candidate as `name`. A harmful one is refused unless `keep_anyway`."""
        if self.candidate is None:
            return
        if self.candidate.review.is_harmful and not keep_anyway:
            self.job.set_status("Not kept, because it does harm.", is_warning=True)
            return
        with self.job.catch_input_errors():
            path = self.session.models.register_model(self.candidate.path, name)
            self._release_candidate(replacement=str(path))
            self.job.set_status(
                f"Kept as {path.stem}, which is now in every list of models. Its file: {path}"
            )

    def discard_candidate(self) -> None:
        self._release_candidate(replacement="")
        self.job.set_status("Discarded. The original is unchanged.")

    def add_candidate(self, candidate: CandidateModel) -> None:
        """Offer `candidate`, and save it in the open study."""
        self._set_candidate(candidate)
        with self.job.catch_input_errors():
            study = self._candidate_study = self.session.study_link.get_study()

            def save_candidate() -> None:  # The closure keeps the temporary file alive.
                metadata = candidate.model_dump(mode="json")
                study.save_candidate_model(self.kind, candidate.path, metadata)

            self.session.study_link.submit_write((self.kind, study.directory), save_candidate)

    def _release_candidate(self, replacement: str) -> None:
        if self.candidate is not None:
            self.session.models.model_replaced.emit(self.candidate.path, replacement)
        if study := self._candidate_study:
            self._candidate_study = None
            discard = partial(study.discard_candidate_model, self.kind)
            self.session.study_link.submit_write((self.kind, study.directory), discard)
        self._set_candidate(None)

    def _load_saved_candidate(self) -> None:
        def load_candidate(_: Progress) -> tuple[Study, CandidateModel | None]:
            study = self.session.study_link.get_study()
            stored = study.load_candidate_model(self.kind)
            if stored is None:
                return study, None
            candidate = CandidateModel.model_validate(stored[1])
            shutil.copyfile(stored[0], candidate.path)
            return study, candidate

        self._load_job.submit_request(
            load_candidate, self._show_saved_candidate, on_error=self.job.report_error
        )

    def _show_saved_candidate(self, reply: tuple[Study, CandidateModel | None]) -> None:
        study, candidate = reply
        if candidate and not self.job.is_busy:  # Another study's candidate stays saved there.
            self._candidate_study = study
            self._set_candidate(candidate)

    def _set_candidate(self, candidate: CandidateModel | None) -> None:
        self.candidate = candidate
        self.emit_changed()
        self.candidate_changed.emit()
