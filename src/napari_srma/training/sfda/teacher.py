"""Teacher targets: the unadapted model's predictions after test-time corrections.

Guided adaptation trains on them, and every method's checkpoints are scored against them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import Tensor

from napari_srma.core.classes import BACKGROUND_CLASS
from napari_srma.datasets.augmentation.stain import apply_stain_matrix
from napari_srma.datasets.unlabelled_tiles import TileGroup
from napari_srma.models.spec import ModelSpec
from napari_srma.training.sfda.cam_refinement import refine_cams
from napari_srma.training.sfda.decision_threshold import estimate_decision_threshold
from napari_srma.training.sfda.model import AdaptationModel, ModelOutput, flatten_to_rows
from napari_srma.training.sfda.stain import StainCorrection

_MAX_CONFIDENCE_DROP = 0.005
_STAIN_SHIFT_FRACTION, _OUT_OF_DISTRIBUTION_STAIN_SHIFT_FRACTION = 0.25, 0.1
"""There is a stain shift if correcting the stain changes this fraction of the predictions."""
_RELATIVE_DECREASE_TOLERANCE, _ABSOLUTE_DECREASE_TOLERANCE = 0.05, 0.005
"""Tumour may always decrease by this fraction of itself, plus this fraction of all predictions."""
_CONFIDENT_LOG_ODDS, _MIN_CONFIDENT_FRACTION = 1.5, 0.03
"""Tumour may increase only if this fraction of the predictions exceeds these log-odds."""
_MAX_INCREASE, _MAX_RELATIVE_INCREASE = 0.003, 0.03
_FADED_TILES = slice(None, None, 4)
_FADED_DENSITY = 0.45


def compute_prediction_logits(model: AdaptationModel, scores: Sequence[Tensor]) -> Tensor:
    """Return the logits (prediction, class) of the tiles with `scores`."""
    return flatten_to_rows(*map(model.pool_predictions, scores))


def get_target_class_index(spec: ModelSpec) -> int:
    """Return the class that is guarded against false positives: tumour, if the model has it."""
    return spec.classes.members.index(spec.classes.default_target)


def compute_tissue_fractions(model: AdaptationModel, scores: Sequence[Tensor]) -> np.ndarray:
    """Return each class's fraction of the predictions other than background."""
    predictions = compute_prediction_logits(model, scores).argmax(dim=1)
    counts = np.bincount(predictions, minlength=len(model.spec.classes))
    counts[np.array(model.spec.classes.codes) == BACKGROUND_CLASS.code] = 0
    return counts / max(int(counts.sum()), 1)


def compute_log_odds(model: AdaptationModel, scores: Sequence[Tensor]) -> np.ndarray:
    """Return each prediction's log-odds of tumour against the most likely other class."""
    logits = compute_prediction_logits(model, scores).numpy()
    target_index = get_target_class_index(model.spec)
    return logits[:, target_index] - np.delete(logits, target_index, axis=1).max(axis=1)


def compute_tumour_offset(
    log_odds: np.ndarray, original_count: int, has_stain_shift: bool
) -> float:
    """Return the smallest offset to subtract from `log_odds` that keeps the tumour count in bounds.

    The count may fall far below `original_count` only with a stain shift, and may rise above it
    only with a stain shift and confident tumour.
    """
    sorted_log_odds, count = np.sort(log_odds)[::-1], np.count_nonzero(log_odds > 0)
    is_confident = np.mean(log_odds > _CONFIDENT_LOG_ODDS) >= _MIN_CONFIDENT_FRACTION
    if count > original_count and not (has_stain_shift and is_confident):
        return float(sorted_log_odds[original_count])
    absolute_tolerance = max(_ABSOLUTE_DECREASE_TOLERANCE * len(sorted_log_odds), 1)
    min_count = int((1 - _RELATIVE_DECREASE_TOLERANCE) * original_count - absolute_tolerance)
    return float(sorted_log_odds[min_count]) if count < min_count and not has_stain_shift else 0


def compute_max_tumour_fraction(original: float, teacher: float) -> float:
    """Return the limit of a slide's adapted tumour fraction, given those two fractions."""
    upper = max(original, teacher)
    # Where stain correction revealed tumour, its exact amount is less certain.
    return upper + max(_MAX_INCREASE, _MAX_RELATIVE_INCREASE * upper, (teacher - original) / 2)


def _uses_cam_refinement(spec: ModelSpec, group: TileGroup) -> bool:
    """Refinement assumes one kind of structure in every tile, which most tiles of a slide lack.

    A pixel classifier already outlines that structure.
    """
    is_excluded = group.is_slide or spec.segments_tissue or spec.has_pixel_classifier
    return len(spec.classes) == 2 and not is_excluded


def _get_top_predictions(
    model: AdaptationModel, outputs: list[ModelOutput]
) -> tuple[Tensor, Tensor]:
    """Return the confidence and the class index of each prediction."""
    logits = compute_prediction_logits(model, [output.scores for output in outputs])
    return logits.softmax(dim=1).max(dim=1)


def _correct_stain(
    model: AdaptationModel, group: TileGroup
) -> tuple[list[np.ndarray], list[ModelOutput], bool]:
    """Return the tiles of `group`, their outputs, and whether there is a stain shift.

    Colour is informative, so an in-distribution stain stays uncorrected if correction lowers the
    confidence. CAM refinement does better on corrected tiles even then.
    """
    images, outputs = model.tiles.images[group.span], model.predict_all_tiles()[group.span]
    correction = StainCorrection.from_images(images)
    corrected_images = list(map(correction.correct_image, images))
    corrected_outputs = model.predict_images(corrected_images)
    confidences, classes = _get_top_predictions(model, outputs)
    corrected_confidences, corrected_classes = _get_top_predictions(model, corrected_outputs)
    changed_fraction = (classes != corrected_classes).float().mean()
    if correction.is_out_of_distribution:
        has_stain_shift = bool(changed_fraction >= _OUT_OF_DISTRIBUTION_STAIN_SHIFT_FRACTION)
    elif corrected_confidences.mean() >= confidences.mean() - _MAX_CONFIDENCE_DROP:
        has_stain_shift = bool(changed_fraction >= _STAIN_SHIFT_FRACTION)
    elif _uses_cam_refinement(model.spec, group):
        has_stain_shift = False
    else:
        return images, outputs, False
    return corrected_images, corrected_outputs, has_stain_shift


@dataclass(frozen=True, kw_only=True)
class TeacherTargets:
    """Each list has one entry per tile."""

    images: list[np.ndarray]
    """The tiles, with their stain corrected where that helps."""
    scores: list[Tensor]
    cams: list[Tensor]

    @classmethod
    def from_model(cls, model: AdaptationModel) -> Self:
        targets = cls(images=[], scores=[], cams=[])
        for group in model.tiles.groups:
            targets._add_group(model, group)
        return targets

    def pair_with_outputs(self, model: AdaptationModel) -> list[tuple[Self, list[ModelOutput]]]:
        """Return targets and `model`'s outputs: for the raw tiles, and for some faded copies.

        A laboratory's next slides may be paler than any that were sampled. Heatmap models get no
        faded copies, since learning from those ranks pale tumour worse.
        """
        raw_pair = self, model.predict_all_tiles()
        if not model.spec.segments_tissue:
            return [raw_pair]
        fading = _FADED_DENSITY * np.eye(3)
        faded = type(self)(
            images=[apply_stain_matrix(rgb, fading) for rgb in self.images[_FADED_TILES]],
            scores=self.scores[_FADED_TILES],
            cams=self.cams[_FADED_TILES],
        )
        return [raw_pair, (faded, model.predict_images(faded.images))]

    def _add_group(self, model: AdaptationModel, group: TileGroup) -> None:
        spec = model.spec
        images, outputs, has_stain_shift = _correct_stain(model, group)
        # A strided network's maps are offset by half a cell, which a 180° rotation cancels.
        rotated_outputs = model.predict_images([rgb[::-1, ::-1] for rgb in images])
        scores, cams = [], []
        for output, rotated in zip(outputs, rotated_outputs, strict=True):
            scores.append((output.scores + rotated.scores.flip(1, 2)) / 2)
            cams.append((output.cams + rotated.cams.flip(1, 2)) / 2)
        if _uses_cam_refinement(spec, group):
            cams = refine_cams(images, scores, cams)

        log_odds = compute_log_odds(model, scores)
        original_log_odds = compute_log_odds(model, model.predict_all_scores()[group.span])
        offset = compute_tumour_offset(
            log_odds, int(np.sum(original_log_odds > 0)), has_stain_shift
        )
        if not (spec.segments_tissue or group.is_slide):
            offset += estimate_decision_threshold(log_odds - offset, spec.sensitivity)
        for tile_scores in scores:
            tile_scores[get_target_class_index(spec)] -= offset
        self.images.extend(images)
        self.scores.extend(scores)
        self.cams.extend(cams)
