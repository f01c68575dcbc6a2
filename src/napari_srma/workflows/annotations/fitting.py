"""Refitting a classifier on annotations, as far as held-out slides show that it helps."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from napari_srma.core.classes import ClassSet
from napari_srma.core.label_sets import get_label_codes
from napari_srma.core.progress import Progress
from napari_srma.models.review import Finding, ModelReview
from napari_srma.training.refit import (
    LabelledCells,
    classify_features,
    interpolate_parameters,
    refit_classifier,
)
from napari_srma.workflows.annotations.samples import SlideSamples
from napari_srma.workflows.guard.classifier import ClassifierGuard
from napari_srma.workflows.guard.verdict import (
    TRAINING_TOLERANCE,
    PairedPredictions,
    get_allowed_classes,
)

_MAX_FOLD_COUNT = 5
_MAX_ANNOTATED_CELLS, _MAX_UNANNOTATED_CELLS = 16_000, 3000
_ANCHOR_WEIGHT = 0.7
_UPDATE_FRACTIONS = 1, 0.6, 0.3, 0.1
_MAX_DICE_LOSS, _MIN_DICE_GAIN = 0.02, 0.02
_MIN_JUDGED_DICE = 0.3
"""A label that scores below this with both models is too rare or vague to judge them by."""
_HELD_OUT_NAME = "held-out slides"


class LabelScores(NamedTuple):
    """One label's Dice on held-out slides, before and after training."""

    slide_count: int
    area_mm2: float
    old_dice: float
    new_dice: float


class AnnotationFit(NamedTuple):
    parameters: Tensor
    scores: dict[str, LabelScores]
    review: ModelReview


def compute_label_dice(
    labels: np.ndarray, areas: np.ndarray, predicted: np.ndarray, classes: ClassSet
) -> dict[str, float]:
    """Return each label's Dice over the annotated cells. `predicted` indexes `classes`.

    A set of classes that includes another label is scored only through that label's errors.
    """
    is_correct = get_allowed_classes(labels, classes)[np.arange(len(labels)), predicted]
    dice_by_label = {}
    names = filter(None, np.unique(labels).tolist())
    codes_by_label = {label: get_label_codes(label, classes) for label in names}
    for label, codes in codes_by_label.items():
        if any(other_codes < codes for other_codes in codes_by_label.values()):
            continue
        is_predicted = np.isin(classes.codes, list(codes))[predicted]
        overlap = areas[(labels == label) & is_correct].sum()
        errors = areas[((labels == label) | is_predicted) & ~is_correct].sum()
        dice_by_label[label] = float(2 * overlap / (2 * overlap + errors))
    return dice_by_label


def _fit_classifier(
    guard: ClassifierGuard, slides: Sequence[SlideSamples], classes: ClassSet
) -> Tensor:
    """Each label of each slide counts by the square root of its area."""
    slide_weights = []
    for slide in slides:
        _, indices, counts = np.unique(slide.labels, return_inverse=True, return_counts=True)
        slide_weights.append(np.sqrt(slide.areas_mm2 / counts[indices]))
    features = np.concatenate([slide.features for slide in slides])
    labels = np.concatenate([slide.labels for slide in slides])
    rng = np.random.default_rng(0)
    annotated = rng.permutation(np.flatnonzero(labels != ""))[:_MAX_ANNOTATED_CELLS]
    unannotated = rng.permutation(np.flatnonzero(labels == ""))[:_MAX_UNANNOTATED_CELLS]
    allowed = get_allowed_classes(labels[annotated], classes)
    return refit_classifier(
        guard.original_parameters,
        LabelledCells(features[annotated], allowed, np.concatenate(slide_weights)[annotated]),
        features[unannotated],
        guard.select_anchor_features(includes_errors=False),
        anchor_weight=_ANCHOR_WEIGHT,
    )


def _score_held_out_slides(
    original: Tensor, fits: Sequence[tuple[SlideSamples, Tensor]], classes: ClassSet
) -> tuple[PairedPredictions, dict[str, LabelScores]]:
    """`fits` pairs each slide with a classifier that was fitted without it."""
    parts = [
        (
            classify_features(original, slide.features),
            classify_features(parameters, slide.features),
            slide.areas_mm2,
            slide.labels,
        )
        for slide, parameters in fits
    ]
    old, new, areas, labels = map(np.concatenate, zip(*parts, strict=True))
    old_dice, new_dice = (compute_label_dice(labels, areas, each, classes) for each in (old, new))
    scores = {
        label: LabelScores(
            slide_count=sum(label in slide.labels for slide, _ in fits),
            area_mm2=float(areas[labels == label].sum()),
            old_dice=old_dice[label],
            new_dice=new_dice[label],
        )
        for label in old_dice
    }
    return PairedPredictions(_HELD_OUT_NAME, old, new, areas, labels), scores


def _add_held_out_findings(
    review: ModelReview, scores: dict[str, LabelScores], classes: ClassSet
) -> ModelReview:
    harms, gains = [], []
    for label in sorted(scores, key=lambda label: (label != "TUM", -scores[label].area_mm2)):
        old, new = scores[label].old_dice, scores[label].new_dice
        codes = get_label_codes(label, classes)
        name = " or ".join(each.name.lower() for each in classes if each.code in codes)
        text = f"agreement with your {name if len(codes) <= 2 else label} (Dice)"
        if old - new > _MAX_DICE_LOSS:
            harms.append(
                Finding(location=_HELD_OUT_NAME, text=f"{text} falls from {old:.2f} to {new:.2f}")
            )
        elif new - old > _MIN_DICE_GAIN:
            gains.append(
                Finding(location=_HELD_OUT_NAME, text=f"{text} rises from {old:.2f} to {new:.2f}")
            )
    if not gains:
        gains = [Finding(location=_HELD_OUT_NAME, text="it is no better than the old one")]
    return review.model_copy(
        update={
            "harms": harms + review.harms,
            "gains": gains + review.gains,
            "checked_tissue": [_HELD_OUT_NAME, *review.checked_tissue],
        }
    )


def fit_annotations(
    guard: ClassifierGuard,
    slides: Sequence[SlideSamples],
    held_out: Sequence[SlideSamples],
    classes: ClassSet,
    *,
    has_new_classes: bool,
    progress: Progress,
) -> AnnotationFit:
    """Fit on all `slides`, and apply the largest fraction of that update that does no harm.

    Each of `held_out` is scored by a further fit without it. A new class needs the whole update.
    """
    original, fold_count = guard.original_parameters, min(len(held_out), _MAX_FOLD_COUNT)
    progress.start_stage("Training, and scoring on held-out slides", fold_count + 1)
    fold_fits = []
    for fold in (held_out[index::fold_count] for index in range(fold_count)):
        fold_ids = {slide.slide_id for slide in fold}
        training_slides = [slide for slide in slides if slide.slide_id not in fold_ids]
        parameters = _fit_classifier(guard, training_slides, classes)
        fold_fits += [(slide, parameters) for slide in fold]
        progress.advance()
    refitted = _fit_classifier(guard, slides, classes)
    slide_counts = Counter(label for slide in slides for label in np.unique(slide.labels).tolist())
    rare_labels = {label for label, count in slide_counts.items() if count == 1}

    def assess_update(fraction: float) -> AnnotationFit:
        parameters = interpolate_parameters(original, refitted, fraction)
        if not fold_fits:
            return AnnotationFit(
                parameters, {}, guard.review_classifier(parameters, TRAINING_TOLERANCE)
            )
        fits = [
            (slide, interpolate_parameters(original, fit, fraction)) for slide, fit in fold_fits
        ]
        pair, scores = _score_held_out_slides(original, fits, classes)
        review = guard.review_classifier(parameters, TRAINING_TOLERANCE, pair)
        judged_scores = {
            label: each
            for label, each in scores.items()
            if label not in rare_labels and max(each.old_dice, each.new_dice) >= _MIN_JUDGED_DICE
        }
        if names := ", ".join(sorted(rare_labels & scores.keys())):
            review = review.with_notes(
                f"Annotated on one slide only, and so scored by a fit that never saw it: {names}."
            )
        if judged_scores:
            review = _add_held_out_findings(review, judged_scores, classes)
        return AnnotationFit(parameters, scores, review)

    full = assess_update(1)
    if has_new_classes or not full.review.is_harmful:
        return full
    for fit in map(assess_update, _UPDATE_FRACTIONS[1:]):
        if not fit.review.is_harmful:
            note = (
                f"Training was applied only in part, to avoid harm. {full.review.describe_harms()}"
            )
            return fit._replace(review=fit.review.with_notes(note))
    return full
