"""Scoring a checkpoint without labels, by its class fractions and agreement with the teacher."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from napari_srma.core.classes import ClassSet
from napari_srma.training.selection import CheckpointScores
from napari_srma.training.sfda.guided import compute_map_correlation
from napari_srma.training.sfda.model import AdaptationModel, ModelOutput
from napari_srma.training.sfda.teacher import (
    TeacherTargets,
    compute_max_tumour_fraction,
    compute_prediction_logits,
    compute_tissue_fractions,
    get_target_class_index,
)

_COLLAPSE_FRACTION = 0.95
_MAX_SHIFT = 0.15
_MAX_DECREASE, _MAX_RELATIVE_DECREASE = 0.01, 0.3
_MIN_AGREEMENT_GAIN = 0.003


def check_class_distribution(
    classes: ClassSet,
    target_index: int,
    original: np.ndarray,
    teacher: np.ndarray,
    adapted: np.ndarray,
) -> str | None:
    """Describe how the class fractions `adapted` are unsafe, or return None.

    A fraction between that of `original` and that of `teacher` is always safe.
    """
    lower, upper = np.minimum(original, teacher), np.maximum(original, teacher)
    excess = np.maximum(adapted - upper, lower - adapted)

    def describe_change(index: int) -> str:
        name = classes.members[index].name.lower()
        return f"{name} went from {original[index]:.1%} to {adapted[index]:.1%}"

    if adapted.max() >= _COLLAPSE_FRACTION and excess[adapted.argmax()] > 1 - _COLLAPSE_FRACTION:
        return f"it collapsed into one class: {describe_change(int(adapted.argmax()))}"
    max_fraction = compute_max_tumour_fraction(original[target_index], teacher[target_index])
    if adapted[target_index] > max_fraction:
        return f"it found more than the images account for: {describe_change(target_index)}"
    max_decrease = max(_MAX_DECREASE, _MAX_RELATIVE_DECREASE * lower[target_index])
    if adapted[target_index] < lower[target_index] - max_decrease:
        return f"it lost what the original finds: {describe_change(target_index)}"
    if excess.max() > _MAX_SHIFT:
        return f"the class shares shifted too far: {describe_change(int(excess.argmax()))}"
    return None


class LabelFreeEvaluator:
    """Scores `model` as it trains. Construct it before training, since it records the original."""

    def __init__(self, model: AdaptationModel, teacher: TeacherTargets) -> None:
        self._model, self._teacher, self._spec = model, teacher, model.spec
        self._original_fractions = self._compute_group_fractions(model.predict_all_scores())
        self._teacher_fractions = self._compute_group_fractions(teacher.scores)
        self._min_agreement = self._compute_agreement() + _MIN_AGREEMENT_GAIN

    def _compute_group_fractions(self, scores: Sequence[Tensor]) -> list[np.ndarray]:
        """Return class fractions for each slide, since pooling would mask a fault on one."""
        groups = self._model.tiles.groups
        return [compute_tissue_fractions(self._model, scores[group.span]) for group in groups]

    def _compute_agreement(self) -> float:
        pairs = self._teacher.pair_with_outputs(self._model)
        return fmean(self._compare_outputs(*pair) for pair in pairs)

    def _compare_outputs(self, targets: TeacherTargets, outputs: list[ModelOutput]) -> float:
        """Average the teacher's relative probability of the predictions and the CAM correlation."""
        logits = compute_prediction_logits(self._model, [output.scores for output in outputs])
        teacher_logits = compute_prediction_logits(self._model, targets.scores)
        predicted_logits = teacher_logits.gather(1, logits.argmax(dim=1, keepdim=True))[:, 0]
        terms = [(predicted_logits - teacher_logits.amax(dim=1)).exp().mean()]
        if not self._spec.segments_tissue:
            cams = [output.cams for output in outputs]
            correlations = list(map(compute_map_correlation, cams, targets.cams))
            terms.append(torch.stack(correlations).mean())
        return float(np.mean(terms))

    def compute_scores(self, *, is_original: bool = False) -> CheckpointScores:
        """Score the current weights. "merit" is None if they are unsafe or gain too little."""
        spec, scores = self._spec, self._model.predict_all_scores()
        faults = [
            check_class_distribution(spec.classes, get_target_class_index(spec), *fractions)
            for fractions in zip(
                self._original_fractions,
                self._teacher_fractions,
                self._compute_group_fractions(scores),
                strict=True,
            )
        ]
        fault, agreement = next(filter(None, faults), None), self._compute_agreement()
        is_eligible = is_original or (fault is None and agreement >= self._min_agreement)
        pooled_fractions = compute_tissue_fractions(self._model, scores).tolist()
        return {
            "agreement": agreement,
            "fault": fault,
            "merit": agreement if is_eligible else None,
            "shares": dict(zip(spec.classes.codes, pooled_fractions, strict=True)),
        }
