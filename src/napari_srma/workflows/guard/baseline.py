"""The old model's predictions, against which a new model is judged."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch

from napari_srma.core.classes import ClassSet, TissueClass
from napari_srma.core.heatmap import quantise_threshold
from napari_srma.core.progress import Progress
from napari_srma.core.settings import DEFAULT_THRESHOLD
from napari_srma.inference.predictors.base import HeatmapTask, Predictor, SegmentationTask
from napari_srma.inference.predictors.factory import create_predictor
from napari_srma.models.serialization import Model
from napari_srma.models.spec import ModelSpec
from napari_srma.training.sfda.stain import StainCorrection
from napari_srma.workflows.guard.samples import TissueSample, load_reference_tissue, predict_sample
from napari_srma.workflows.guard.verdict import PairedPredictions

_STAIN_IMAGE_COUNT = 12
_MAX_STAIN_DISAGREEMENT = 0.2
_MAX_RELATIVE_STAIN_EFFECT, _MIN_STAIN_EFFECT = 0.3, 0.02
_MIN_REFERENCE_RECALL, _MIN_REFERENCE_CONTRAST = 0.1, 3
_MAX_REFERENCE_UPSAMPLING = 2


def get_output_classes(spec: ModelSpec) -> ClassSet:
    """Return a tissue model's classes, or the two sides of a heatmap model's threshold."""
    if spec.segments_tissue:
        return spec.classes
    target = spec.classes.default_target
    return ClassSet((target, TissueClass(f"not {target.code}", "Other tissue", (200, 200, 200))))


def create_review_predictor(model: Model, device: torch.device) -> Predictor:
    """Reduced precision is not used, as its noise would count as a difference between models."""
    spec = model.spec
    task = (
        SegmentationTask()
        if spec.segments_tissue
        else HeatmapTask(spec.classes.default_target.code)
    )
    return create_predictor(model, task, device, "float")


def convert_to_indices(predictor: Predictor, outputs: np.ndarray) -> np.ndarray:
    """Convert `outputs` `(..., channel)` to indices into `get_output_classes`."""
    if predictor.model.spec.segments_tissue:
        return outputs[..., : predictor.channel_count].argmax(axis=-1)
    return (outputs[..., 0] < quantise_threshold(DEFAULT_THRESHOLD)).astype(int)


@dataclass(frozen=True)
class Baseline:
    sample: TissueSample
    outputs: np.ndarray
    """uint8 `(image, point, channel)`."""
    indices: np.ndarray
    """`(image, point)`: indices into `get_output_classes`."""
    is_stain_misleading: bool = False
    stain_induced_classes: frozenset[int] = frozenset()

    def pair_with(self, new: np.ndarray, old: np.ndarray | None = None) -> PairedPredictions:
        """Pair `new` with `indices`, or with `old`. Both have one entry for each point."""
        sample, (image_count, point_count) = self.sample, self.indices.shape
        return PairedPredictions(
            name=sample.name,
            old=(self.indices if old is None else old).ravel(),
            new=new.ravel(),
            weights=np.repeat(sample.weights or [1.0] * image_count, point_count),
            labels=np.repeat(sample.labels, point_count) if sample.labels else None,
            is_slide=not sample.labels,
            is_stain_misleading=self.is_stain_misleading,
            stain_induced_classes=self.stain_induced_classes,
        )


def _run_baseline(predictor: Predictor, sample: TissueSample, progress: Progress) -> Baseline:
    outputs = predict_sample(predictor, sample, progress)
    return Baseline(sample, outputs, convert_to_indices(predictor, outputs))


def _run_reference_baseline(
    predictor: Predictor, reference: TissueSample, progress: Progress
) -> Baseline | None:
    """Return None for a model that does not tell colorectal tumour from other tissue."""
    spec = predictor.model.spec
    codes = get_output_classes(spec).codes
    if "TUM" not in codes or reference.mpp > _MAX_REFERENCE_UPSAMPLING * (spec.mpp or 0):
        return None
    baseline = _run_baseline(predictor, reference, progress)
    is_marked, labels = baseline.indices == codes.index("TUM"), np.array(reference.labels)
    false_fraction = is_marked[~np.isin(labels, ["TUM", ""])].mean()
    min_recall = max(_MIN_REFERENCE_RECALL, _MIN_REFERENCE_CONTRAST * false_fraction)
    return baseline if is_marked[labels == "TUM"].mean() > min_recall else None


def _run_slide_baseline(predictor: Predictor, sample: TissueSample, progress: Progress) -> Baseline:
    """Also record how far correcting the stain changes the predictions."""
    baseline = _run_baseline(predictor, sample, progress)
    correction = StainCorrection.from_images(sample.images)
    if not correction.is_out_of_distribution and np.allclose(
        correction.matrix, np.eye(3), atol=0.2
    ):
        return baseline
    images = sample.images[:: max(len(sample.images) // _STAIN_IMAGE_COUNT, 1)]
    stained, corrected = (
        _run_baseline(predictor, TissueSample("", each, sample.mpp), progress).indices
        for each in (images, list(map(correction.correct_image, images)))
    )
    classes = get_output_classes(predictor.model.spec)
    shares = (
        np.array(
            [np.bincount(each.ravel(), minlength=len(classes)) for each in (stained, corrected)]
        )
        / stained.size
    )
    has_moved = np.ptp(shares, axis=0) > np.maximum(
        _MAX_RELATIVE_STAIN_EFFECT * shares.max(axis=0), _MIN_STAIN_EFFECT
    )
    has_target_moved = has_moved[classes.members.index(classes.default_target)]
    is_misleading = has_target_moved or np.mean(stained != corrected) > _MAX_STAIN_DISAGREEMENT
    induced_indices = np.flatnonzero(has_moved & (shares[0] > shares[1]))
    return replace(
        baseline,
        is_stain_misleading=bool(is_misleading),
        stain_induced_classes=frozenset(induced_indices.tolist()),
    )


@lru_cache(32)
def _get_cache_entry(sample: TissueSample, sha256: str, kind: type) -> list[Baseline | None]:
    """Return the list that holds the baseline for these arguments, once it has been run."""
    return []


def run_baselines(
    predictor: Predictor, slides: Sequence[TissueSample], progress: Progress
) -> list[Baseline]:
    """Run the old model on the reference tissue, if that applies to it, and on `slides`."""
    progress.start_stage("Running the old model for comparison", len(slides) + 1)
    baselines: list[Baseline] = []
    for sample in (load_reference_tissue(), *slides):
        entry = _get_cache_entry(sample, predictor.model.sha256, type(predictor))
        if not entry:
            run_baseline = _run_reference_baseline if sample.labels else _run_slide_baseline
            entry.append(run_baseline(predictor, sample, progress))
        baselines += filter(None, entry[:1])
        progress.advance()
    return baselines
