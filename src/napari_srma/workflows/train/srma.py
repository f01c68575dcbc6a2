"""SRMA: training a tissue model on labelled sources and unlabelled target slides."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from napari_srma.core.progress import Progress
from napari_srma.datasets.image_dataset import ImageDataset, load_image_dataset
from napari_srma.datasets.labelled_patches import Patch
from napari_srma.datasets.patch_groups import SourcePatches
from napari_srma.datasets.recipe import PATCH_UM, Source
from napari_srma.datasets.tiling import pad_to_min_side
from napari_srma.inference.pipeline import SlideSource, ensure_list
from napari_srma.inference.predictors.patch import PatchPredictor, read_model_input
from napari_srma.models.networks.dense import DenseNetwork, fuse_batch_norms
from napari_srma.models.networks.patch_classifiers import SrmaNetwork
from napari_srma.models.registry import is_model_reference
from napari_srma.models.review import ModelReview
from napari_srma.models.serialization import Model, load_model
from napari_srma.models.spec import SrmaSpec
from napari_srma.study.study import Study
from napari_srma.training.atlas import build_atlas_from_tiles
from napari_srma.training.loop import StepCallback
from napari_srma.training.method import TrainingMethod
from napari_srma.training.run import TrainingRun
from napari_srma.training.schedule import CosineSgdSchedule, Schedule
from napari_srma.training.srma.contrastive import ContrastiveMethod
from napari_srma.training.srma.linear_probe import LinearProbe, fit_linear_probes
from napari_srma.training.srma.retention import OriginalTeacher
from napari_srma.training.srma.settings import SrmaSettings, Unlabelled
from napari_srma.training.srma.source_only import SourceOnlyMethod
from napari_srma.workflows.guard.samples import open_study
from napari_srma.workflows.guard.saving import save_guarded_model
from napari_srma.workflows.train.setup import load_pretrained_weights
from napari_srma.workflows.train.srma_distillation import pseudo_label_target, train_dense_model
from napari_srma.workflows.train.srma_evaluation import EvaluationDataset, RunScores
from napari_srma.workflows.train.srma_sources import SourceDomains
from napari_srma.workflows.train.srma_target import TargetDomain

_ENCODER_TIME_FRACTION, _DENSE_TIME_FRACTION = 0.27, 0.55
"""The rest of the time budget is for reading, the linear stage and saving."""


@dataclass(frozen=True, kw_only=True)
class SrmaResult:
    model: Model
    scores: list[RunScores]
    """The scores of the linear runs on each test directory."""
    notes: list[str]
    review: ModelReview | None
    """The comparison with the model that was continued, if there was one."""
    is_main_process: bool
    """False in all but one process of a distributed run."""


def _get_time_limit_seconds(settings: SrmaSettings, fraction: float) -> float | None:
    return 60 * settings.minutes * fraction if settings.minutes else None


def _create_encoder_schedule(settings: SrmaSettings) -> Schedule:
    time_fraction = _ENCODER_TIME_FRACTION
    if not settings.dense_steps:
        time_fraction += _DENSE_TIME_FRACTION
    time_limit = _get_time_limit_seconds(settings, time_fraction)
    if settings.optimiser == "adamw":
        return Schedule(
            settings.steps, settings.learning_rate, settings.seed, time_limit_seconds=time_limit
        )
    return CosineSgdSchedule(
        settings.steps,
        settings.learning_rate,
        settings.seed,
        time_limit_seconds=time_limit,
        epochs=settings.epochs,
        momentum=0.9,
        weight_decay=1e-4,
    )


def _load_original(settings: SrmaSettings) -> Model | None:
    """Return the model that the run continues, or None if `pretrained` only initialises it."""
    is_continued = settings.dense_steps and not settings.classes
    return (
        load_model(settings.pretrained)
        if is_continued and is_model_reference(settings.pretrained)
        else None
    )


def _create_encoder_spec(settings: SrmaSettings, sources: SourceDomains) -> SrmaSpec:
    """As in the paper, patches of unknown resolution are resized to one tile."""
    return SrmaSpec(
        blocks=settings.blocks,
        classes=sources.merger.classes,
        mpp=settings.tile_mpp if sources.has_known_resolution else PATCH_UM / settings.tile_px,
        patch_px=settings.tile_px,
        macenko=settings.method == "macenko",
    )


def _load_domain(
    source_patches: Sequence[SourcePatches], spec: SrmaSpec, progress: Progress
) -> ImageDataset:
    def read_image(source: Source, patch: Patch) -> np.ndarray:
        rgb = read_model_input(spec, patch, patch.mpp or source.mpp)
        return pad_to_min_side(rgb, spec.patch_px)

    loaders = [
        partial(read_image, source, patch)
        for source, patches in source_patches
        for patch in patches
    ]
    return load_image_dataset(loaders, progress)


def _train_encoder(
    run: TrainingRun,
    settings: SrmaSettings,
    spec: SrmaSpec,
    network: SrmaNetwork,
    sources: SourceDomains,
    target: TargetDomain | None,
) -> tuple[list[float], list[LinearProbe]]:
    """Run the encoder stage and the linear stage, and return the former's losses and the probes."""
    datasets = [_load_domain([source], spec, run.progress) for source in sources.source_patches]
    run.add_data_digests(*(dataset.digest for dataset in datasets))
    # If the encoder trains on labels, all runs reuse them, so that the label count stays exact.
    subsets_by_run = [
        sources.sample_subsets(datasets, 0 if settings.uses_labels_in_pretraining else run_index)
        for run_index in range(settings.runs)
    ]
    subsets = subsets_by_run[0]
    method: TrainingMethod
    if target:
        target_dataset = _load_domain(target.source_patches, spec, run.progress)
        run.add_data_digests(target_dataset.digest)
        method = ContrastiveMethod(network, subsets, target_dataset, settings, run.distributed)
    else:
        method = SourceOnlyMethod(network, subsets, settings, run.distributed)
    losses = run.train(method, _create_encoder_schedule(settings))
    encoder = fuse_batch_norms(network).to(memory_format=torch.channels_last)
    return losses, fit_linear_probes(encoder, subsets_by_run, settings, run.progress)


def train_srma(
    settings: SrmaSettings,
    targets: SlideSource | Unlabelled | Sequence[SlideSource | Unlabelled],
    out: str | Path,
    *,
    tests: Sequence[Source] = (),
    overwrite: bool = False,
    study: Study | str | Path | None = None,
    keep_anyway: bool = False,
    progress: Progress | None = None,
    watch: StepCallback | None = None,
) -> SrmaResult:
    """Train a tissue model with SRMA or a baseline, and write it to `out`. A stopped run resumes.

    If `settings.pretrained` is a tissue model, the new model keeps its classes and is compared
    with it. If the new model does harm, `out` gets the original, and the new one is written to the
    result's `review.held_back_path`.

    Args:
        settings: From `SrmaSettings.of`. Each source is a directory of labelled patches, or of
            slides with annotation files beside them. Resolutions are in µm per pixel.
        targets: Unlabelled slides, slide directories or patch directories. The supervised
            baselines ignore them.
        out: The model file to write.
        tests: Labelled directories to score the linear runs on. They do not affect the model.
        overwrite: Whether an existing `out` may be replaced.
        study: A study or its directory, whose slides the two models are also compared on.
        keep_anyway: Whether to write the new model to `out` even if it does harm.
        progress: Receives the progress, and can cancel the run.
        watch: Called after each step with the current stage's losses and an empty list.

    Raises:
        ResultExistsError: `out` exists and `overwrite` is false.
        InputError: The data or the settings are unusable, or training diverged.
        Cancelled: `progress` was cancelled.
    """
    settings.check_lengths()
    study = open_study(study)
    run = TrainingRun(
        settings,
        out,
        overwrite=overwrite,
        progress=progress,
        on_step=watch,
        supports_distributed=True,
    )
    progress = run.progress
    original = _load_original(settings)
    dense_original = original if original and isinstance(original.network, DenseNetwork) else None
    with run.open_process_cache() as cache_directory:
        original_classes = dense_original.spec.classes if dense_original else None
        sources = SourceDomains(settings, cache_directory, progress, original_classes)
    test_datasets = [EvaluationDataset(test, sources.merger) for test in tests]
    notes = [note for dataset in test_datasets for note in dataset.notes]
    spec = _create_encoder_spec(settings, sources)
    run.seed_torch()
    network = SrmaNetwork(spec)
    history = load_pretrained_weights(settings.pretrained, spec, network)
    target = None
    if not settings.is_supervised:
        review_mpp = original.spec.mpp if original else None
        target = TargetDomain(ensure_list(targets), spec, settings, progress, review_mpp)
        notes += target.notes
    if not sources.has_known_resolution:
        notes.append(f"No resolution was given, so each patch was taken to span {PATCH_UM} µm.")

    losses, probes = _train_encoder(run, settings, spec, network, sources, target)
    best_probe = min(probes, key=lambda probe: probe.valid_loss)
    network.classifier.load_state_dict(best_probe.classifier.state_dict())
    model = Model(name="", sha256="", spec=spec, network=network)
    predictor = PatchPredictor(model, run.device)
    scores = [dataset.score_probes(predictor, probes, progress) for dataset in test_datasets]

    if settings.dense_steps:
        patches = sources.list_labelled_patches(best_probe.subsets)
        teacher = None
        if dense_original:
            teacher = OriginalTeacher(dense_original, sources.dense_classes).to(run.device)
        if target:
            patches += pseudo_label_target(
                target.source_patches, predictor, teacher, settings.seed, progress
            )
        with run.open_process_cache() as cache_directory:
            model = train_dense_model(
                run,
                settings,
                model,
                patches,
                teacher=teacher,
                cache_directory=cache_directory,
                time_limit_seconds=_get_time_limit_seconds(settings, _DENSE_TIME_FRACTION),
            )
    else:
        atlas = build_atlas_from_tiles(network, best_probe.subsets, settings, progress)
        model = replace(model, atlas=atlas)
    entry = run.create_history_entry(settings.method, losses)
    entry["valid_loss"] = best_probe.valid_loss
    history, review = (*history, entry), None
    if original and run.distributed.is_main_process:
        review = save_guarded_model(
            original,
            replace(model, spec=model.spec.model_copy(update={"history": history})),
            run.output_path,
            targets=target.review_samples if target else (),
            study=study,
            keep_anyway=keep_anyway,
            device=run.device,
            progress=progress,
        )
    else:
        run.save_model(model.spec, model.network, history, atlas=model.atlas)
    return SrmaResult(
        model=run.finish(),
        scores=scores,
        notes=list(dict.fromkeys(notes)),
        review=review,
        is_main_process=run.distributed.is_main_process,
    )
