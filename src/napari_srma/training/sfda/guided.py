"""Guided adaptation, the default: distilling `TeacherTargets` on raw and restained tiles.

The loss rewards neither confidence nor class balance, and batch-norm statistics stay frozen, so
nothing pushes the model to predict a class that the slides lack.
"""

from statistics import fmean

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from napari_srma.datasets.augmentation.appearance import simulate_clear_cytoplasm
from napari_srma.datasets.augmentation.colour import convert_to_uint8_rgb
from napari_srma.datasets.augmentation.stain import (
    apply_stain_matrix,
    sample_log_uniform,
    sample_stain_matrix,
)
from napari_srma.datasets.unlabelled_tiles import sample_aligned_crop
from napari_srma.models.networks.heads import PoolingFunction, pool_global_mean
from napari_srma.training.sfda.cam_refinement import standardise_maps
from napari_srma.training.sfda.method import AdaptationMethod
from napari_srma.training.sfda.model import AdaptationModel, ModelOutput, flatten_to_rows
from napari_srma.training.sfda.settings import AdaptSettings
from napari_srma.training.sfda.teacher import (
    TeacherTargets,
    compute_log_odds,
    compute_max_tumour_fraction,
    compute_prediction_logits,
    compute_tissue_fractions,
    get_target_class_index,
)

_CORRECTED_PROBABILITY, _TISSUE_MODEL_CORRECTED_PROBABILITY = 0.2, 0.5
_RESTAINED_DENSITY_RANGE = (0.3, 1.2)
_FULL_RATE_DISAGREEMENT = 0.2
"""The disagreement with the teacher from which a tissue model gets its full learning rate."""
_BIAS_MARGIN = 0.01
"""Exceeds the rounding error of a logit when the model is saved in half precision."""
_MAX_BIAS_OFFSET = 20
"""The logits of a diverged network would otherwise overflow the half-precision bias."""
_STAIN_JITTER = 0.3
_CAM_CORRELATION_WEIGHT, _CAM_VALUE_WEIGHT = 2, 0.2
_HEAD_MULTIPLIER, _TISSUE_MODEL_MULTIPLIER = 10, 0.5


def compute_map_correlation(maps: Tensor, other_maps: Tensor) -> Tensor:
    """Return the Pearson correlation of each pair of maps over their last two axes."""
    return (standardise_maps(maps) * standardise_maps(other_maps)).mean(dim=(-2, -1))


def _compute_kl_divergence(logits: Tensor, target_logits: Tensor) -> Tensor:
    return functional.kl_div(
        flatten_to_rows(logits).log_softmax(dim=1),
        flatten_to_rows(target_logits).log_softmax(dim=1),
        reduction="batchmean",
        log_target=True,
    )


def compute_guided_loss(
    output: ModelOutput,
    target_scores: Tensor,
    target_cams: Tensor | None,
    pool: PoolingFunction = pool_global_mean,
) -> Tensor:
    """Match each cell's scores or, given `target_cams`, the scores after `pool` and the CAMs."""
    if target_cams is None:
        return _compute_kl_divergence(output.scores, target_scores)
    return (
        _compute_kl_divergence(pool(output.scores), pool(target_scores))
        + _CAM_CORRELATION_WEIGHT * (1 - compute_map_correlation(output.cams, target_cams).mean())
        + _CAM_VALUE_WEIGHT * functional.smooth_l1_loss(output.cams, target_cams)
    )


def _compute_disagreement(
    model: AdaptationModel, targets: TeacherTargets, outputs: list[ModelOutput]
) -> float:
    """Return the fraction of the predictions in `outputs` whose class differs from `targets`."""
    predictions, target_predictions = (
        compute_prediction_logits(model, scores).argmax(dim=1)
        for scores in ([output.scores for output in outputs], targets.scores)
    )
    return float((predictions != target_predictions).float().mean())


def _compute_excess_log_odds(log_odds: np.ndarray, max_count: int) -> float:
    """Return the offset to subtract so that at most `max_count` of `log_odds` exceed 0."""
    return float(np.sort(log_odds)[::-1][max_count:].max(initial=0))


class GuidedAdaptation(AdaptationMethod):
    learning_rate = 3e-4
    uses_training_mode = False
    uses_colour_jitter = False

    def __init__(
        self, model: AdaptationModel, settings: AdaptSettings, teacher: TeacherTargets
    ) -> None:
        super().__init__(model, settings)
        self._teacher, self._target_index = teacher, get_target_class_index(model.spec)
        # Adam's step size does not shrink with the loss, so a small shift would cause forgetting.
        disagreement = fmean(
            _compute_disagreement(model, *pair) for pair in teacher.pair_with_outputs(model)
        )
        self._learning_rate_scale = min(disagreement / _FULL_RATE_DISAGREEMENT, 1) ** 2
        model.network.head.requires_grad_(not model.spec.segments_tissue)
        self._max_tumour_fractions = [
            compute_max_tumour_fraction(
                self._compute_tumour_fraction(model.predict_all_scores()[group.span]),
                self._compute_tumour_fraction(teacher.scores[group.span]),
            )
            for group in model.tiles.groups
        ]

    def _compute_tumour_fraction(self, scores: list[Tensor]) -> float:
        return compute_tissue_fractions(self.model, scores)[self._target_index]

    def before_evaluation(self) -> None:
        """Lower the tumour bias to the teacher's total and each slide's limit.

        A short run does not match the amount of tumour that closely.
        """
        model, scores = self.model, self.model.predict_all_scores()
        teacher_count = np.count_nonzero(compute_log_odds(model, self._teacher.scores) > 0)
        offset = _compute_excess_log_odds(compute_log_odds(model, scores), int(teacher_count))
        for group, limit in zip(model.tiles.groups, self._max_tumour_fractions, strict=True):
            fraction = self._compute_tumour_fraction(scores[group.span])
            if fraction > limit:
                log_odds = compute_log_odds(model, scores[group.span])
                max_count = int(np.count_nonzero(log_odds > 0) * limit / fraction)
                offset = max(offset, _compute_excess_log_odds(log_odds, max_count))
        if offset:
            offset = min(offset + _BIAS_MARGIN, _MAX_BIAS_OFFSET)
            model.subtract_class_bias(self._target_index, offset)

    def get_learning_rate_multiplier(self, name: str, parameter: nn.Parameter) -> float:
        if self.model.spec.segments_tissue:
            return _TISSUE_MODEL_MULTIPLIER * self._learning_rate_scale
        return _HEAD_MULTIPLIER if name.startswith("head.") else 1

    def sample_crop(self, rng: np.random.Generator, tile_index: int) -> list[np.ndarray]:
        teacher, is_tissue_model = self._teacher, self.model.spec.segments_tissue
        # Some crops have the corrected stain, so that the model keeps working on typical slides.
        is_corrected = rng.random() < (
            _TISSUE_MODEL_CORRECTED_PROBABILITY if is_tissue_model else _CORRECTED_PROBABILITY
        )
        image = teacher.images[tile_index] if is_corrected else self.model.tiles[tile_index]
        maps = teacher.scores[tile_index].numpy(), teacher.cams[tile_index].numpy()
        rgb, scores, cams = sample_aligned_crop(rng, self.crop_px, image, *maps)
        stain_matrix = sample_stain_matrix(rng)
        if is_corrected and is_tissue_model:  # See `TeacherTargets.pair_with_outputs`.
            stain_matrix *= sample_log_uniform(rng, *_RESTAINED_DENSITY_RANGE)
        else:
            stain_matrix = np.eye(3) + _STAIN_JITTER * (stain_matrix - np.eye(3))
        return [apply_stain_matrix(rgb, stain_matrix), scores, cams]

    def sample_batch(self, rng: np.random.Generator) -> tuple[Tensor, ...]:
        """Also bleach some of the teacher's tumour, since models miss it with clear cytoplasm."""
        rgb, scores, cams = (tensor.to(self.model.device) for tensor in super().sample_batch(rng))
        if "TUM" not in self.model.spec.classes.codes:
            return rgb, scores, cams
        classes = self.model.pool_predictions(scores).argmax(dim=1, keepdim=True)
        images = rgb.permute(0, 3, 1, 2).float()
        images = simulate_clear_cytoplasm(images, rng, classes == self._target_index)
        return convert_to_uint8_rgb(images), scores, cams

    def compute_loss(self, *batch: Tensor) -> Tensor:
        rgb, scores, cams = batch
        output = self.model.predict_batch(rgb)
        with torch.autocast(rgb.device.type, enabled=False):
            target_cams = None if self.model.spec.segments_tissue else cams
            return compute_guided_loss(output, scores, target_cams, self.model.pool_predictions)
