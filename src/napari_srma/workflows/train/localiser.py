"""Training DeepMIL, GradCAM++, TS-CAM, PixelCAM or U-Net on labelled patches and slides."""

import math
from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from napari_srma.core.atomic_write import write_atomically
from napari_srma.core.classes import ClassSet
from napari_srma.core.errors import InputError
from napari_srma.core.progress import Progress
from napari_srma.core.text import build_file_name
from napari_srma.datasets.labelled_patches import Patch
from napari_srma.datasets.patch_groups import SourcePatches, TargetFunction, load_patch_groups
from napari_srma.datasets.tiles.sampler import TileSampler
from napari_srma.datasets.tiles.sources import list_labelled_data
from napari_srma.inference.localisation_protocol import ImageSample, evaluate_sample
from napari_srma.models.networks.backbones import load_timm_weights
from napari_srma.models.networks.heads import TsCam
from napari_srma.models.networks.localiser import Localiser
from napari_srma.models.registry import is_model_reference
from napari_srma.models.serialization import Model, load_model
from napari_srma.models.spec import BACKBONES, LocaliserSpec, is_backbone_compatible
from napari_srma.reports.plots import draw_training_curves
from napari_srma.training.run import TrainingRun
from napari_srma.training.schedule import Schedule
from napari_srma.training.selection import CheckpointScores, CheckpointSelector
from napari_srma.training.wsol.method import (
    MaskSupervisedMethod,
    WeaklySupervisedMethod,
    make_empty_target,
    make_mask_target,
)
from napari_srma.training.wsol.seeds import SeedGenerator
from napari_srma.training.wsol.settings import SLIDE_MODEL_MPP, LocaliserSettings, SelectionRule
from napari_srma.training.wsol.slide_method import SlideSupervisedMethod
from napari_srma.workflows.train.localiser_slides import create_slide_sampler
from napari_srma.workflows.train.setup import resolve_classes
from napari_srma.workflows.train.validation_set import (
    check_validation_masks,
    list_validation_patches,
)
from napari_srma.workflows.validate import get_accepted_classes, score_patches

_MASK_CLASSES = ClassSet.from_names(["Masked structure"])
_EVALUATION_COUNT = 20
"""The number of checkpoints scored in a run of `steps`. A run of `epochs` scores every epoch."""
_SIZE_SAMPLE_COUNT = 50


def _resolve_model_mpp(settings: LocaliserSettings, patches: Sequence[Patch]) -> float | None:
    """Return `model_mpp`, or else the resolution of a median patch resized to `image_px`."""
    source_mpp = settings.sources[0].mpp
    if settings.model_mpp or source_mpp is None:
        return settings.model_mpp
    if len(settings.sources) > 1:
        raise InputError(
            "With several directories, give the resolution for the model to work at.",
            setting="model_mpp",
        )
    areas = [math.prod(patch.read_rgb().shape[:2]) for patch in patches[:_SIZE_SAMPLE_COUNT]]
    return round(source_mpp * math.sqrt(np.median(areas)) / settings.image_px, 4)


def _create_spec(
    settings: LocaliserSettings, patches: Sequence[Patch], sampler: TileSampler | None
) -> LocaliserSpec:
    if not is_backbone_compatible(settings.method, settings.backbone):
        raise InputError(
            f"{settings.method} cannot use the backbone {settings.backbone}. "
            "tscam takes a DeiT, and the others a ResNet.",
            setting="backbone",
        )
    spec = LocaliserSpec(
        architecture=settings.method,
        backbone=settings.backbone,
        gated=settings.gated,
        classes=_MASK_CLASSES,
        mpp=_resolve_model_mpp(settings, patches),
        patch_px=settings.image_px,
    )
    if not spec.has_class_scores:
        return spec
    labels = {patch.label for patch in patches}.union(sampler.classes.codes if sampler else ())
    classes = resolve_classes(settings, labels, negations_are_classes=True)
    return LocaliserSpec(**dict(spec) | {"classes": classes})


def _load_pretrained_weights(
    name: str | None, spec: LocaliserSpec, network: Localiser
) -> tuple[dict[str, Any], ...]:
    """Load the model or timm weights `name` (None: ImageNet), and return their history."""
    if name is None:
        name = BACKBONES[spec.backbone][0]
    if not is_model_reference(name):
        if name:
            load_timm_weights(network.timm_module, name)
        return ()
    pretrained = load_model(name)
    if not isinstance(pretrained.network, Localiser) or pretrained.spec.backbone != spec.backbone:
        raise InputError(f"{name} has no {spec.backbone} backbone to start from.")
    get_head_fields = attrgetter("architecture", "classes.codes", "gated")
    if get_head_fields(pretrained.spec) == get_head_fields(spec):
        network.load_state_dict(pretrained.network.state_dict())
    else:
        network.timm_module.load_state_dict(pretrained.network.timm_module.state_dict())
    return pretrained.spec.history


def _create_selector(
    settings: LocaliserSettings,
    spec: LocaliserSpec,
    network: Localiser,
    rules: Collection[str],
    interval_steps: int,
) -> CheckpointSelector | None:
    patches = list_validation_patches(settings.valid, rules)
    if not patches:
        return None
    if spec.has_class_scores:
        get_accepted_classes([patch.label for patch in patches], spec.classes)  # Checks the labels.
    elif "b-cl" in rules:
        raise InputError("U-Net does not classify images. Select it by b-loc.", setting="select")
    else:
        check_validation_masks(settings.valid, patches)
    mpp = settings.sources[0].mpp if settings.model_mpp else None
    samples = {patch: ImageSample.from_patch(patch, spec, mpp) for patch in patches}

    def compute_scores() -> CheckpointScores:
        result = score_patches(
            patches,
            spec,
            lambda patch, class_indices: evaluate_sample(network, samples[patch], class_indices),
            Progress(),
        )
        scores = result.model_dump(include={"accuracy", "balanced_accuracy", "pxap"})
        return scores | {"sensitivity": result.get_recall(spec.classes.default_target.code)}

    return CheckpointSelector(compute_scores, interval_steps)


def _get_seed_teacher(settings: LocaliserSettings, run: TrainingRun) -> Model:
    """Load `seeds_from`, or train a DeepMIL, whose file stays until `run` finishes."""
    if settings.seeds_from:
        return load_model(settings.seeds_from)
    path = run.reserve_temporary_path("first.safetensors")
    teacher_settings = settings.with_options(method="deepmil", select="both")
    # The model's history omits the source directories, so it cannot tell whether they changed.
    settings_path = run.reserve_temporary_path("first.json")
    signature = teacher_settings.model_dump_json().encode()
    if path.exists() and settings_path.exists() and settings_path.read_bytes() == signature:
        return load_model(path)
    settings_path.unlink(missing_ok=True)
    teacher = train_localiser(teacher_settings, path, overwrite=True, progress=run.progress)
    get_curve_path(path).unlink()
    settings_path.write_bytes(signature)
    return teacher


def _create_method(
    settings: LocaliserSettings,
    spec: LocaliserSpec,
    network: Localiser,
    source_patches: Sequence[SourcePatches],
    sampler: TileSampler | None,
    run: TrainingRun,
) -> MaskSupervisedMethod | WeaklySupervisedMethod:
    make_target: TargetFunction = make_empty_target
    if not spec.has_class_scores:
        make_target = make_mask_target
    elif spec.has_pixel_classifier and source_patches:
        make_target = SeedGenerator(_get_seed_teacher(settings, run), run.device)
    groups = load_patch_groups(
        source_patches,
        model_mpp=settings.model_mpp,
        image_px=settings.image_px,
        make_target=make_target,
        progress=run.progress,
    )
    if sampler:
        return SlideSupervisedMethod(
            network, groups, spec.classes, settings, sampler=sampler, progress=run.progress
        )
    method_class = WeaklySupervisedMethod if spec.has_class_scores else MaskSupervisedMethod
    return method_class(network, groups, spec.classes, settings)


def get_curve_path(model_path: Path) -> Path:
    return model_path.with_name(build_file_name(model_path.name, ".curve.png"))


def _write_training_curves(
    model_path: Path, losses: list[float], all_scores: list[CheckpointScores], selected_step: int
) -> None:
    figure = Figure(figsize=(7, 5), layout="constrained")
    draw_training_curves(figure, losses, all_scores, selected_step)
    with write_atomically(get_curve_path(model_path)) as temporary_path:
        figure.savefig(temporary_path)


def train_localiser(
    settings: LocaliserSettings,
    out: str | Path,
    *,
    also: Mapping[SelectionRule, Path] | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Model:
    """Train a heatmap model, write it to `out` and return it. A stopped run resumes.

    Args:
        settings: From `LocaliserSettings.of`. Resolutions are in µm per pixel.
        out: The model file to write. The training curves go to `<out>.curve.png`.
        also: Further model files, for the checkpoints that other selection rules choose.
        overwrite: Whether existing model files may be replaced.
        progress: Receives the progress, and can cancel the run.

    Raises:
        ResultExistsError: A model file exists and `overwrite` is false.
        InputError: The data or the settings are unusable, or training diverged.
        Cancelled: `progress` was cancelled.
    """
    also = also or {}
    run = TrainingRun(
        settings, out, overwrite=overwrite, progress=progress, extra_output_paths=also.values()
    )
    outputs = [*also.items(), (settings.select, run.output_path)]
    data, sampler = list_labelled_data(settings.sources), None
    if data.slides:
        settings = settings.with_options(model_mpp=settings.model_mpp or SLIDE_MODEL_MPP)
        sampler = create_slide_sampler(settings, data.slides, run)
    all_patches = [patch for _, patches in data.patch_sources for patch in patches]
    spec = _create_spec(settings, all_patches, sampler)
    run.seed_torch()
    network = Localiser.from_spec(spec)
    if settings.train_attention and isinstance(network.head, TsCam):
        network.head.initialise_classifier()
    history = _load_pretrained_weights(settings.pretrained, spec, network)

    image_count = len(all_patches) + (len(sampler.regions) if sampler else 0)
    epoch_steps = math.ceil(image_count / settings.batch)
    steps = settings.steps or settings.epochs * epoch_steps
    interval_steps = math.ceil(steps / _EVALUATION_COUNT) if settings.steps else epoch_steps
    rules = {*also, settings.select}
    selector = _create_selector(settings, spec, network, rules, interval_steps)
    method = _create_method(settings, spec, network, data.patch_sources, sampler, run)
    schedule = Schedule(steps, settings.learning_rate, settings.seed, optimiser=settings.optimiser)
    losses = run.train(method, schedule, selector)

    for rule, path in outputs:
        scores = selector.restore_best_weights(network, rule) if selector else {"step": steps}
        entry = run.create_history_entry(settings.method, losses, select=rule) | {"kept": scores}
        run.save_model(spec, network, (*history, entry), path=path)
        if path == run.output_path:
            all_scores = selector.all_scores if selector else []
            _write_training_curves(path, losses, all_scores, scores["step"])
    return run.finish()
