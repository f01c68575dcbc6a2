"""Adapting a model to a laboratory's own slides, without labels and without its training data."""

import copy
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

from torch import Tensor, nn

from napari_srma.core.classes import BACKGROUND_CLASS, TissueClass
from napari_srma.core.errors import InputError
from napari_srma.core.progress import Progress
from napari_srma.datasets.unlabelled_tiles import UnlabelledTiles
from napari_srma.inference.pipeline import SlideSource, ensure_list
from napari_srma.models.registry import find_model, load_model_spec
from napari_srma.models.review import Finding, ModelReview
from napari_srma.models.serialization import Model, load_model, save_model, serialise_model
from napari_srma.models.spec import ModelSpec
from napari_srma.study.study import Study
from napari_srma.training.loop import StepCallback
from napari_srma.training.run import TrainingRun
from napari_srma.training.schedule import Schedule
from napari_srma.training.selection import CheckpointScores, CheckpointSelector
from napari_srma.training.sfda.adadsa import AdaDsa
from napari_srma.training.sfda.cdcl import Cdcl
from napari_srma.training.sfda.checkpoint_evaluation import LabelFreeEvaluator
from napari_srma.training.sfda.guided import GuidedAdaptation
from napari_srma.training.sfda.method import AdaptationMethod
from napari_srma.training.sfda.model import AdaptationModel
from napari_srma.training.sfda.settings import AdaptMethod, AdaptSelection, AdaptSettings
from napari_srma.training.sfda.sfda_de import SfdaDe
from napari_srma.training.sfda.shot import Shot
from napari_srma.training.sfda.teacher import TeacherTargets
from napari_srma.workflows.guard.samples import TissueSample, open_study
from napari_srma.workflows.guard.saving import review_model, write_held_back_model
from napari_srma.workflows.train.adaptation_tiles import sample_tiles
from napari_srma.workflows.train.validation_set import list_validation_patches
from napari_srma.workflows.validate import create_patch_evaluator, score_patches

_PAPER_METHODS: dict[str, type[AdaptationMethod]] = {
    "shot": Shot,
    "cdcl": Cdcl,
    "sfda-de": SfdaDe,
    "adadsa": AdaDsa,
}
_USABLE_TIME_FRACTION = 0.93
"""The rest of the time budget is for start-up and saving."""
_MIN_TRAINING_TIME_FRACTION = 0.25
"""Training gets this fraction of the time budget however long preparation took."""
_UPDATE_SCALES = (1, 0.75, 0.5)
"""The first of these that does no harm is kept. Forgetting falls much faster than the gain."""


class AdaptOptions(TypedDict, total=False):
    """The keyword arguments of `adapt`. `AdaptSettings` has their defaults and bounds."""

    method: AdaptMethod
    minutes: float | None
    steps: int
    select: AdaptSelection
    valid: str | Path | None
    mpp: float | None
    device: str
    seed: int
    reviews: int
    learning_rate: float | None
    optimiser: Literal["adamw", "sgd"]
    entropy_weight: float
    diversity_weight: float
    label_weight: float
    anchor_weight: float
    contrast_weight: float
    smoothing: float
    temperature: float
    kept_share: float
    spread: float
    ramp: float


@dataclass(frozen=True, kw_only=True)
class AdaptationResult:
    model: Model
    losses: list[float]
    reviews: list[CheckpointScores]
    """The scores of each checkpoint, starting with the original weights."""
    notes: list[str]
    review: ModelReview | None
    """The check of the adapted weights, or None if no checkpoint was better than the original."""

    @property
    def selected_scores(self) -> CheckpointScores:
        return self.model.spec.history[-1]["kept"]

    @property
    def is_changed(self) -> bool:
        """False if the original weights were selected."""
        return self.selected_scores["step"] > 0

    @property
    def outcome(self) -> str:
        """A message that says whether to keep the adapted model, and why."""
        return self.model.spec.history[-1]["outcome"]

    @property
    def shares(self) -> dict[TissueClass, tuple[float, float]]:
        """Each class's fraction of the sampled tissue, from 0 to 1, before and after."""
        before, after = self.reviews[0]["shares"], self.selected_scores["shares"]
        return {
            tissue_class: (before[tissue_class.code], after[tissue_class.code])
            for tissue_class in self.model.spec.classes
            if tissue_class.code != BACKGROUND_CLASS.code
        }


def check_adaptable(spec: ModelSpec, settings: AdaptSettings) -> None:
    """Raise `InputError` if `settings.method` cannot adapt a model of `spec`."""
    if spec.is_patch_wise:
        raise InputError(
            "A patch classifier cannot be adapted without its training data. "
            "Choose a bundled or trained model, or give labelled source patches to SRMA."
        )
    if not spec.has_class_scores:
        raise InputError("U-Net has no classes to adapt. Choose a heatmap model or a tissue model.")
    if settings.method == "adadsa" and spec.is_transformer:
        raise InputError(
            "AdaDSA changes only batch norm, and TS-CAM has none. Choose another method.",
            setting="method",
        )


def _check_original_is_preserved(model_path: Path, output_paths: Iterable[Path]) -> None:
    for path in output_paths:
        if path.exists() and path.samefile(model_path):
            raise InputError(f"{path} is the original model, which stays as it is. Use a new name.")


def _explain_unchanged_model(rule: AdaptSelection, all_scores: list[CheckpointScores]) -> str:
    if rule != "label-free":
        return "Adapting did not score better on the labelled images."
    if faults := [scores["fault"] for scores in all_scores if scores["fault"]]:
        return f"Adapting was unsafe, because {faults[-1]}."
    return "Adapting gained nothing on these images."


def _list_target_samples(tiles: UnlabelledTiles, spec: ModelSpec) -> list[TissueSample]:
    return [
        TissueSample(
            f"target {number}" if len(tiles.groups) > 1 else "your tissue",
            tiles.images[group.span],
            spec.mpp or 1,
        )
        for number, group in enumerate(tiles.groups, start=1)
    ]


def _add_history_entry(spec: ModelSpec, entry: dict[str, Any]) -> ModelSpec:
    return spec.model_copy(update={"history": (*spec.history, entry)})


def _scale_update(network: nn.Module, start_weights: dict[str, Tensor], scale: float) -> None:
    """Multiply the difference between the weights of `network` and `start_weights` by `scale`."""
    for name, tensor in network.state_dict().items():
        if tensor.is_floating_point():
            tensor.lerp_(start_weights[name], 1 - scale)


def _get_time_limit_seconds(minutes: float | None, reserved_seconds: float) -> float | None:
    if minutes is None:
        return None
    return max(
        60 * minutes * _USABLE_TIME_FRACTION - reserved_seconds,
        60 * minutes * _MIN_TRAINING_TIME_FRACTION,
    )


def adapt(
    model: str | Path,
    targets: SlideSource | Sequence[SlideSource],
    out: str | Path,
    *,
    also: Mapping[AdaptSelection, Path] | None = None,
    study: Study | str | Path | None = None,
    keep_anyway: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
    watch: StepCallback | None = None,
    **options: Unpack[AdaptOptions],
) -> AdaptationResult:
    """Write a copy of `model` that is adapted to `targets` to `out`. A stopped run resumes.

    Args:
        model: The name or the file of a dense tissue model or a heatmap model.
        targets: Unlabelled slides, slide directories or patch directories.
        out: The model file to write. It gets the original weights if no checkpoint is better, or
            if the best does harm even when scaled down. That one is then written to
            `<stem>.held-back.safetensors`.
        also: Further model files, for the checkpoints that other selection rules choose.
        study: A study or its directory, whose slides the two models are also compared on.
        keep_anyway: Whether to write the adapted weights to `out` even if they do harm. A `select`
            other than "label-free" implies it.
        overwrite: Whether existing model files, other than `model`, may be replaced.
        progress: Receives the progress, and can cancel the run.
        watch: Called after each step with all losses and all checkpoint scores so far.
        **options: `minutes` is the time budget (None: no limit), `mpp` overrides the targets' µm
            per pixel, and `valid` is the labelled directory that `select` needs for "b-cl" and
            "b-loc". `AdaptSettings` describes the rest.

    Raises:
        ResultExistsError: A model file exists and `overwrite` is false.
        InputError: The model, the targets or the options are unusable, or training diverged.
        Cancelled: `progress` was cancelled.
    """
    start_time = time.monotonic()
    settings = AdaptSettings(**options)
    output_paths = {**(also or {}), settings.select: Path(out)}
    valid_patches = list_validation_patches(settings.valid, output_paths.keys())
    model_path, study = find_model(model), open_study(study)
    check_adaptable(load_model_spec(model_path), settings)
    _check_original_is_preserved(model_path, output_paths.values())
    run = TrainingRun(
        settings,
        out,
        overwrite=overwrite,
        progress=progress,
        extra_output_paths=output_paths.values(),
        on_step=watch,
    )
    original = load_model(model_path)
    tiles, notes = sample_tiles(ensure_list(targets), original.spec, settings, run.progress)
    run.add_data_digests(original.sha256, tiles.digest)

    run.progress.start_stage("Studying the slides")
    student = AdaptationModel(original, tiles, run.device, run.progress)

    def compute_labelled_scores() -> CheckpointScores:
        """These only select a checkpoint. No label reaches the method."""
        if not valid_patches:
            return {}
        candidate = replace(original, network=student.export_network())
        evaluator = create_patch_evaluator(candidate, run.device, settings.mpp)
        silent_progress = run.progress.create_silent_child()
        result = score_patches(valid_patches, original.spec, evaluator, silent_progress)
        return result.model_dump(include={"accuracy", "pxap"})

    original_labelled_scores = compute_labelled_scores()
    evaluation_start_time = time.monotonic()
    student.predict_all_tiles()
    evaluation_seconds = time.monotonic() - evaluation_start_time
    teacher = TeacherTargets.from_model(student)
    label_free = LabelFreeEvaluator(student, teacher)
    method: AdaptationMethod
    if settings.method == "guided":
        method = GuidedAdaptation(student, settings, teacher)
    else:
        method = _PAPER_METHODS[settings.method](student, settings)

    def compute_scores() -> CheckpointScores:
        method.before_evaluation()
        return label_free.compute_scores() | compute_labelled_scores()

    selector = CheckpointSelector(compute_scores, settings.steps / settings.reviews)
    original_scores = label_free.compute_scores(is_original=True) | original_labelled_scores
    selector.record_scores(method.network, 0, original_scores)
    reserved_seconds = time.monotonic() - start_time + 2 * evaluation_seconds
    schedule = Schedule(
        settings.steps,
        settings.learning_rate or method.learning_rate,
        settings.seed,
        optimiser=settings.optimiser,
        time_limit_seconds=_get_time_limit_seconds(settings.minutes, reserved_seconds),
    )
    start_weights = copy.deepcopy(method.network.state_dict())
    losses = run.train(method, schedule, selector)

    def review_update(
        rule: AdaptSelection, entry: dict[str, Any], scale: float
    ) -> tuple[Model, ModelReview]:
        """Return the original with `scale` of the best checkpoint's update, and its review."""
        selected = selector.restore_best_weights(method.network, rule)
        if scale < 1:
            _scale_update(method.network, start_weights, scale)
            student.invalidate_cache()
            selected = {"step": selected["step"], **label_free.compute_scores()}
        # The statistics describe the original encoder's features, and would flag every slide.
        atlas = original.atlas and replace(original.atlas, statistics=None)
        adapted = replace(original, network=copy.deepcopy(student.export_network()), atlas=atlas)
        review = review_model(
            original,
            adapted,
            targets=_list_target_samples(tiles, original.spec),
            study=study,
            device=run.device,
            progress=run.progress,
        )
        if selected["fault"]:
            review = review.with_harms(Finding(location="your tissue", text=selected["fault"]))
        outcome = review.without_slide_names().summary
        entry = entry | {"kept": selected, "update_scale": scale, "outcome": outcome}
        spec = review.add_to_spec(_add_history_entry(original.spec, entry))
        return replace(adapted, spec=spec), review

    def save_checkpoint(rule: AdaptSelection, path: Path) -> ModelReview | None:
        entry = run.create_history_entry(settings.method, select=rule) | {
            "adapted_from": original.sha256,
            "tiles": len(tiles),
        }
        reason, review = _explain_unchanged_model(rule, selector.all_scores), None
        if selector.restore_best_weights(method.network, rule)["step"]:
            harmful_updates = []
            for scale in _UPDATE_SCALES:
                adapted, review = review_update(rule, entry, scale)
                if keep_anyway or rule != "label-free" or not review.is_harmful:
                    save_model(adapted.spec, adapted.network, path, adapted.atlas)
                    return review
                harmful_updates.append((adapted, review))
            adapted, review = harmful_updates[0]
            content = serialise_model(adapted.spec, adapted.network, adapted.atlas)
            held_back_path = write_held_back_model(path, content)
            review = review.model_copy(update={"held_back_path": held_back_path})
            reason = review.without_slide_names().summary
        outcome = f"The original weights were kept. {reason}"
        entry |= {"kept": selector.all_scores[0], "outcome": outcome}
        save_model(_add_history_entry(original.spec, entry), original.network, path, original.atlas)
        return review

    review_by_rule = {rule: save_checkpoint(rule, path) for rule, path in output_paths.items()}
    return AdaptationResult(
        model=run.finish(),
        losses=losses,
        reviews=selector.all_scores,
        notes=notes,
        review=review_by_rule[settings.select],
    )
