"""Checking a model whose whole network has changed, and holding back a harmful model's file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from napari_srma.core.atomic_write import write_atomically
from napari_srma.core.classes import BACKGROUND_CLASS
from napari_srma.core.corrections import merge_class_sets
from napari_srma.core.progress import Progress
from napari_srma.core.text import build_file_name
from napari_srma.models.review import Finding, ModelReview
from napari_srma.models.serialization import Model, save_model, serialise_model
from napari_srma.study.study import Study
from napari_srma.workflows.guard.baseline import (
    convert_to_indices,
    create_review_predictor,
    get_output_classes,
    run_baselines,
)
from napari_srma.workflows.guard.samples import (
    SQUARE_PX,
    TissueSample,
    open_study,
    predict_sample,
    sample_study,
)
from napari_srma.workflows.guard.verdict import TRAINING_TOLERANCE, judge_predictions

_MAX_TARGET_PIXELS = 400 * SQUARE_PX**2


def _limit_samples(samples: Sequence[TissueSample]) -> list[TissueSample]:
    """Keep evenly spaced images, so that all `samples` hold about `_MAX_TARGET_PIXELS`."""
    limited = []
    for sample in filter(lambda sample: len(sample.images), samples):
        pixel_count = len(samples) * sum(rgb.size // 3 for rgb in sample.images)
        step = min(pixel_count // _MAX_TARGET_PIXELS + 1, len(sample.images) // 12 or 1)
        limited.append(TissueSample(sample.name, sample.images[::step], sample.mpp))
    return limited


def review_model(
    original: Model,
    candidate: Model,
    *,
    targets: Sequence[TissueSample] = (),
    study: Study | str | Path | None = None,
    device: torch.device,
    progress: Progress,
) -> ModelReview:
    """Compare `candidate` with `original` on reference tissue, `targets` and `study`'s slides."""
    old_classes, new_classes = (get_output_classes(model.spec) for model in (original, candidate))
    classes = merge_class_sets(old_classes, new_classes)
    merged_indices = np.array(
        [classes.members.index(classes.find_class(each.code) or each) for each in new_classes]
    )
    slides, notes = sample_study(open_study(study), original.spec.mpp, (), progress)
    old_predictor, new_predictor = (
        create_review_predictor(model, device) for model in (original, candidate)
    )
    baselines = run_baselines(old_predictor, [*_limit_samples(targets), *slides], progress)
    progress.start_stage("Checking the new model", len(baselines))
    pairs = []
    for baseline in baselines:
        outputs = predict_sample(new_predictor, baseline.sample, progress)
        pairs.append(baseline.pair_with(merged_indices[convert_to_indices(new_predictor, outputs)]))
        progress.advance()
    review = judge_predictions(classes, pairs, TRAINING_TOLERANCE)
    if lost_names := [
        each.name.lower()
        for index, each in enumerate(old_classes)
        if index not in merged_indices and each.code != BACKGROUND_CLASS.code
    ]:
        harm = Finding(location="", text=f"It no longer knows {', '.join(lost_names)}")
        review = review.model_copy(update={"harms": [harm, *review.harms]})
    return review.with_notes(*notes)


def write_held_back_model(path: Path, content: bytes) -> Path:
    """Write `content` beside `path`, under a name that no other model has."""
    index = 1
    while True:
        suffix = f".held-back{'' if index == 1 else f'-{index}'}.safetensors"
        held_back_path = path.with_name(build_file_name(path.stem, suffix))
        if not held_back_path.exists() or held_back_path.read_bytes() == content:
            with write_atomically(held_back_path) as temporary_path:
                temporary_path.write_bytes(content)
            return held_back_path
        index += 1


def save_guarded_model(
    original: Model,
    candidate: Model,
    path: Path,
    *,
    targets: Sequence[TissueSample] = (),
    study: Study | str | Path | None = None,
    keep_anyway: bool = False,
    device: torch.device,
    progress: Progress,
) -> ModelReview:
    """Review `candidate`, and write it to `path` with the review in its last history entry.

    If it does harm and `keep_anyway` is false, `path` gets `original`, and `candidate` goes to
    the review's `held_back_path`.
    """
    review = review_model(
        original, candidate, targets=targets, study=study, device=device, progress=progress
    )
    saved = replace(candidate, spec=review.add_to_spec(candidate.spec))
    if review.is_harmful and not keep_anyway:
        content = serialise_model(saved.spec, saved.network, saved.atlas)
        review = review.model_copy(update={"held_back_path": write_held_back_model(path, content)})
        saved = original
    save_model(saved.spec, saved.network, path, saved.atlas)
    return review
