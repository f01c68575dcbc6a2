"""Adapting a model, and holding the result until the user keeps or discards it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from psygnal import Signal

from napari_srma.datasets.recipe import Source
from napari_srma.gui.state.candidate import CandidateController, CandidateModel
from napari_srma.gui.state.formatting import join_sentences
from napari_srma.gui.state.jobs import JobProgress
from napari_srma.gui.state.session import Session
from napari_srma.models.registry import load_model_spec
from napari_srma.slides.slide import Slide
from napari_srma.study.study import Study
from napari_srma.training.srma.settings import SrmaSettings, Unlabelled

if TYPE_CHECKING:
    from napari_srma.workflows.adapt import AdaptationResult
    from napari_srma.workflows.train.srma import SrmaResult

type Targets = Sequence[Slide | Path]

_STEPS_PER_REDRAW = 5


@dataclass(frozen=True)
class TrainingCurve:
    losses: list[float]
    checkpoint_scores: list[dict[str, Any]]
    selected_step: int | None = None


def _create_step_callback(progress: JobProgress) -> Callable[..., None]:
    def publish_curve(losses: list[float], checkpoint_scores: list[dict[str, Any]]) -> None:
        if len(losses) % _STEPS_PER_REDRAW == 1:
            progress.publish_partial_result(TrainingCurve(losses.copy(), checkpoint_scores.copy()))

    return publish_curve


def _train_with_labels(
    model: CandidateModel,
    targets: Targets,
    options: dict[str, Any],
    study: Study,
    progress: JobProgress,
) -> "SrmaResult":
    from napari_srma.workflows.train.srma import train_srma

    settings = SrmaSettings.of(
        sources=[model.source],
        pretrained=model.original_model,
        blocks=load_model_spec(model.original_model).blocks[:3],
        minutes=options["minutes"],
        runs=1,  # More runs only estimate a spread, which the panel does not show.
    )
    unlabelled = [Unlabelled(target, options.get("mpp")) for target in targets]
    on_step = _create_step_callback(progress)
    return train_srma(
        settings,
        unlabelled,
        model.path,
        study=study,
        keep_anyway=True,
        progress=progress,
        watch=on_step,
    )


def _adapt_without_labels(
    model: CandidateModel,
    targets: Targets,
    options: dict[str, Any],
    study: Study,
    progress: JobProgress,
) -> "AdaptationResult":
    from napari_srma.workflows.adapt import adapt

    on_step = _create_step_callback(progress)
    result = adapt(
        model.original_model,
        targets,
        model.path,
        study=study,
        progress=progress,
        watch=on_step,
        **options,
    )
    if result.review and result.review.held_back_path:
        result.review.held_back_path.replace(model.path)
        return replace(result, review=result.review.model_copy(update={"held_back_path": None}))
    return result


class AdaptController(CandidateController):
    """The candidate may be a harmful model, because `register_candidate` holds it back."""

    kind = "adapted"
    curve_changed = Signal()

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.curve: TrainingCurve | None = None
        self.connect(self.candidate_changed, self._clear_obsolete_curve)

    def start_job(
        self, model: str, targets: Targets, options: dict[str, Any], source: Source | None = None
    ) -> None:
        """Run SRMA if there is a labelled `source`, and otherwise `adapt` with `options`.

        Does nothing while there is a candidate, which a new run would destroy.
        """
        if self.candidate is not None:
            return
        self._set_curve(None)
        adapted = CandidateModel(original_model=model, source=source)
        task: Callable[..., Any] = _train_with_labels if source else _adapt_without_labels
        on_result: Callable[..., None] = self._on_trained if source else self._on_adapted
        get_study = self.session.study_link.get_study
        self.job.submit_request(
            lambda progress: task(adapted, targets, options, get_study(), progress),
            partial(on_result, adapted),
            on_partial_result=self._set_curve,
        )

    def _set_curve(self, curve: TrainingCurve | None) -> None:
        self.curve = curve
        self.curve_changed.emit()

    def _clear_obsolete_curve(self) -> None:
        if self.candidate is None:
            self._set_curve(None)

    def _on_trained(self, adapted: CandidateModel, result: "SrmaResult") -> None:
        self.job.set_status(join_sentences(*result.notes))
        adapted.review = result.review or adapted.review
        self.add_candidate(adapted)

    def _on_adapted(self, adapted: CandidateModel, adaptation: "AdaptationResult") -> None:
        step = adaptation.selected_scores["step"]
        self._set_curve(TrainingCurve(adaptation.losses, adaptation.reviews, step))
        if adaptation.review is None:
            message = join_sentences(adaptation.outcome, *adaptation.notes)
            self.job.set_status(message, is_warning=True)
            return
        self.job.set_status(join_sentences(*adaptation.notes))
        adapted.review = adaptation.review
        self.add_candidate(adapted)
