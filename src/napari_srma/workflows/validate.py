"""Scoring a model on labelled patches and annotated slides."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
from pydantic import BaseModel, Field

from napari_srma.analysis.evaluation.confusion import ConfusionMatrix, map_predictions_to_labels
from napari_srma.analysis.evaluation.precision_recall import PrecisionRecallCurve
from napari_srma.core.classes import ClassSet
from napari_srma.core.errors import UnreadableFileError
from napari_srma.core.label_sets import get_label_codes
from napari_srma.core.maps import MAX_SCORE
from napari_srma.core.progress import Progress
from napari_srma.datasets.labelled_patches import Patch
from napari_srma.datasets.patch_groups import SourcePatches
from napari_srma.datasets.recipe import Source
from napari_srma.datasets.tiles.sources import list_labelled_data
from napari_srma.inference.engine import TiledEngine
from napari_srma.inference.localisation_protocol import PROTOCOL_NOTE, ImageSample, evaluate_sample
from napari_srma.inference.pipeline import create_map_grid, ensure_list
from napari_srma.inference.predictors.dense import DensePredictor
from napari_srma.inference.predictors.patch import PatchPredictor
from napari_srma.models.devices import choose_device
from napari_srma.models.networks.dense import fuse_batch_norms
from napari_srma.models.networks.localiser import Localiser
from napari_srma.models.serialization import Model, load_model
from napari_srma.models.spec import ModelSpec
from napari_srma.slides.reader import open_slide
from napari_srma.slides.resolution import Resolution
from napari_srma.workflows.settings import ModelSettings
from napari_srma.workflows.validate_slides import SlideValidation, score_slides

_TILE_CELLS = 160
_DEFAULTS = ModelSettings()

PatchPrediction = tuple[int, PrecisionRecallCurve | None]
"""The predicted class index, and the curve of the patch's mask if it has one."""
PatchEvaluator = Callable[[Patch, list[int]], PatchPrediction]
"""Takes a patch and the indices of its true classes."""


class ValidationResult(BaseModel):
    """Scores over patches; with no patches, over the annotated map pixels of the slides."""

    images: int
    accuracy: float | None = None
    balanced_accuracy: float | None = None
    weighted_f1: float | None = None
    kappa: float | None = None
    pxap: float | None
    f1: dict[str, float | None] = {}
    confusion: dict[str, dict[str, int]] = {}
    """Counts by true label, then by predicted class."""
    accepted: dict[str, list[str]] = {}
    """The classes that count as right for each label of the patches."""
    notes: list[str] = []
    slides: SlideValidation | None = Field(None, exclude_if=lambda scores: scores is None)
    """The scores of the annotated slides, if there were any."""

    def get_recall(self, code: str) -> float | None:
        """Return the fraction of patches labelled with only `code` that were classified as it."""
        rows = [self.confusion[label] for label, codes in self.accepted.items() if codes == [code]]
        patch_count = sum(sum(row.values()) for row in rows)
        return sum(row.get(code, 0) for row in rows) / patch_count if patch_count else None


def get_accepted_classes(labels: list[str], classes: ClassSet) -> dict[str, frozenset[str]]:
    """Return the class codes that count as right for each of `labels`."""
    accepted = {label: get_label_codes(label, classes) for label in labels}
    # A data set with no label for complex stroma files it under stroma.
    stroma = classes.find_class("STR")
    has_complex_label = any("CSTR" in codes for codes in accepted.values())
    if stroma and "CSTR" in classes.codes and not has_complex_label:
        return {
            label: codes | {"CSTR"} if stroma.code in codes else codes
            for label, codes in accepted.items()
        }
    return accepted


def _predict_dense_scores(patch: Patch, predictor: DensePredictor, mpp: float | None) -> np.ndarray:
    spec = predictor.model.spec
    with open_slide(patch.image_path, mpp) as slide:
        if mpp is None:
            resolution = Resolution(spec.patch_px * spec.required_mpp / min(slide.size))
            slide = slide.with_resolution(resolution)
        grid = create_map_grid(slide, spec)
        scores = np.empty((len(spec.classes), *grid.shape), np.uint8)
        for window in grid.window.split_into_tiles(_TILE_CELLS):
            tile = TiledEngine(slide, grid, predictor).score_tile(window)
            if tile.unreadable_boxes:
                raise UnreadableFileError(
                    patch.image_path, "is damaged", "Copy it again, or remove it."
                )
            scores[:, *window.slices] = tile.scores
    return scores


def _evaluate_densely(
    predictor: DensePredictor, mpp: float | None, patch: Patch, true_indices: list[int]
) -> PatchPrediction:
    scores, mask = _predict_dense_scores(patch, predictor, mpp), patch.read_mask()
    predicted_index = int(scores.mean(axis=(1, 2)).argmax())
    if mask is None:
        return predicted_index, None
    probabilities = scores[true_indices].sum(axis=0, dtype=np.float32) / MAX_SCORE
    probabilities = cv2.resize(probabilities, mask.shape[::-1], interpolation=cv2.INTER_LINEAR)
    return predicted_index, PrecisionRecallCurve.from_scores(probabilities, mask)


def _evaluate_tiles(
    predictor: PatchPredictor, mpp: float | None, patch: Patch, true_indices: list[int]
) -> PatchPrediction:
    probabilities = predictor.predict_probabilities(predictor.extract_tiles(patch, mpp), Progress())
    return int(probabilities.mean(dim=0).argmax()), None


def create_patch_evaluator(model: Model, device: torch.device, mpp: float | None) -> PatchEvaluator:
    """Return the function that classifies a patch of `mpp` µm per pixel with `model`."""
    if model.spec.is_patch_wise:
        return partial(_evaluate_tiles, PatchPredictor(model, device), mpp)
    if not isinstance(model.network, Localiser):
        return partial(_evaluate_densely, DensePredictor(model, device), mpp)
    localiser = fuse_batch_norms(model.network).to(device)
    return lambda patch, true_indices: evaluate_sample(
        localiser, ImageSample.from_patch(patch, model.spec, mpp), true_indices
    )


def score_patches(
    patches: list[Patch], spec: ModelSpec, evaluate_patch: PatchEvaluator, progress: Progress
) -> ValidationResult:
    """Classify `patches`, and score the predictions against their labels and masks."""
    codes, labels = spec.classes.codes, sorted({patch.label for patch in patches})
    accepted = get_accepted_classes(labels, spec.classes) if spec.has_class_scores else {}
    predicted_indices, curves = [], []
    progress.start_stage("Classifying", len(patches))
    for patch in patches:
        true_indices = [codes.index(code) for code in accepted.get(patch.label, codes)]
        predicted_index, curve = evaluate_patch(patch, true_indices)
        predicted_indices.append(predicted_index)
        if curve is not None:
            curves.append(curve)
        progress.advance()
    pxap = sum(curves[1:], curves[0]).pxap if curves else None
    if not spec.has_class_scores:
        return ValidationResult(images=len(patches), pxap=pxap)

    names, label_table = map_predictions_to_labels(accepted, codes)
    label_indices = np.array([names.index(patch.label) for patch in patches])
    confusion = ConfusionMatrix.from_indices(
        names, label_indices, label_table[label_indices, predicted_indices]
    )
    counts: dict[str, Counter[str]] = {label: Counter() for label in accepted}
    for patch, predicted_index in zip(patches, predicted_indices, strict=True):
        counts[patch.label][codes[predicted_index]] += 1
    return ValidationResult(
        images=len(patches),
        accuracy=confusion.accuracy,
        balanced_accuracy=confusion.balanced_accuracy,
        weighted_f1=confusion.weighted_f1,
        kappa=confusion.kappa,
        pxap=pxap,
        f1=dict(zip(accepted, confusion.f1, strict=False)),
        confusion={label: dict(counter.most_common()) for label, counter in counts.items()},
        accepted={label: sorted(label_codes) for label, label_codes in accepted.items()},
    )


def _validate_patches(
    patch_sources: Sequence[SourcePatches], settings: ModelSettings, progress: Progress
) -> ValidationResult:
    model, device = load_model(settings.model), choose_device(settings.device)
    model = replace(model, spec=model.spec.with_overrides(settings.model_mpp, None))
    notes = []
    if settings.mpp is None:
        notes.append(
            f"No resolution was given, so each image was resized to {model.spec.patch_px} px, "
            "the model's training size."
        )
    if not model.spec.segments_tissue:
        notes.append(PROTOCOL_NOTE)
    patches = [patch for _, source_patches in patch_sources for patch in source_patches]
    evaluate_patch = create_patch_evaluator(model, device, settings.mpp)
    result = score_patches(patches, model.spec, evaluate_patch, progress)
    return result.model_copy(update={"notes": notes})


def validate(
    dataset: str | Path | Sequence[str | Path],
    progress: Progress | None = None,
    *,
    model: str | Path = _DEFAULTS.model,
    mpp: float | None = _DEFAULTS.mpp,
    device: str = _DEFAULTS.device,
    model_mpp: float | None = _DEFAULTS.model_mpp,
    free_of: Mapping[str, Sequence[str]] | None = None,
    matches: Mapping[str, str] | None = None,
) -> ValidationResult:
    """Score a model on directories of labelled patches, of annotated slides, or both.

    Args:
        dataset: One directory or several.
        progress: Reports the stages, and cancels the job.
        model: A model's name or file.
        mpp: µm per pixel of the patches; with no patches, of the slides, in place of the files'.
        device: auto, cpu, mps, cuda or cuda:N.
        model_mpp: µm per pixel that a patch classifier was trained at.
        free_of: For each class, the names or patterns of the slides that have none of it.
        matches: The label, or "ignore", of each annotation name that is not a class.

    Raises:
        InputError: A directory holds no labelled data, or a file or label cannot be used.
    """
    settings = ModelSettings(model=model, mpp=mpp, device=device, model_mpp=model_mpp)
    progress = progress or Progress()
    if mpp is not None:
        Resolution.from_override(mpp)
    data = list_labelled_data(
        [
            Source(folder=directory, mpp=mpp, free_of=free_of or {}, matches=matches or {})
            for directory in ensure_list(dataset)
        ]
    )
    if not data.slides:
        return _validate_patches(data.patch_sources, settings, progress)
    slides = score_slides(data.slides, model, device, progress, model_mpp, checks_matches=True)
    if data.patch_sources:
        result = _validate_patches(data.patch_sources, settings, progress)
        return result.model_copy(update={"slides": slides})
    return ValidationResult(
        images=slides.slides,
        f1=slides.dice_per_class,
        slides=slides,
        **slides.model_dump(exclude={"slides", "dice_per_class", "per_slide"}),
    )
