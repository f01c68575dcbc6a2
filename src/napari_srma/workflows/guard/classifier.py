"""Checking refitted classifiers, which need the network to run only once."""

from collections.abc import Sequence

import numpy as np
import torch

from napari_srma.core.classes import ClassSet
from napari_srma.core.features import DEQUANTISATION_TABLE
from napari_srma.core.progress import Progress
from napari_srma.inference.predictors.base import SegmentationTask
from napari_srma.inference.predictors.factory import create_predictor
from napari_srma.models.networks.dense import DenseNetwork
from napari_srma.models.review import ModelReview
from napari_srma.models.serialization import Model
from napari_srma.training.refit import (
    classify_features,
    get_classifier_parameters,
    rescale_atlas_features,
)
from napari_srma.workflows.guard.baseline import run_baselines
from napari_srma.workflows.guard.samples import TissueSample
from napari_srma.workflows.guard.verdict import (
    PairedPredictions,
    TumourTolerance,
    get_allowed_classes,
    judge_predictions,
)

_REFERENCE_ANCHOR_STEP, _SLIDE_ANCHOR_STEP = 3, 5


class ClassifierGuard:
    """The features of the reference tissue and of `slides`, under the dense model `original`.

    `classes` are the original's, followed by any new ones. `slide_features` give the atlas's scale.
    """

    def __init__(
        self,
        original: Model,
        classes: ClassSet,
        slides: Sequence[TissueSample],
        slide_features: np.ndarray,
        *,
        device: torch.device,
        progress: Progress,
    ) -> None:
        assert isinstance(original.network, DenseNetwork)
        self.original_parameters = get_classifier_parameters(original.network, len(classes))
        self._classes = classes
        predictor = create_predictor(original, SegmentationTask(keep_features=True), device)
        self._pairs: list[PairedPredictions] = []
        self._features: list[np.ndarray] = []
        for baseline in run_baselines(predictor, slides, progress):
            outputs = baseline.outputs[..., predictor.channel_count :]
            self._features.append(DEQUANTISATION_TABLE[outputs.reshape(-1, outputs.shape[-1])])
            indices = classify_features(self.original_parameters, self._features[-1])
            self._pairs.append(baseline.pair_with(indices, indices))
        self._atlas_features = rescale_atlas_features(original.atlas, slide_features)
        self._has_reference = any(pair.labels is not None for pair in self._pairs)

    def select_anchor_features(self, *, includes_errors: bool) -> np.ndarray:
        """Return features whose predictions should stay, optionally with known errors."""
        parts = [self._atlas_features]
        for pair, features in zip(self._pairs, self._features, strict=True):
            if pair.labels is not None:
                allowed = get_allowed_classes(pair.labels, self._classes)
                is_right = allowed[np.arange(len(allowed)), pair.old]
                parts.append(features[is_right | includes_errors][::_REFERENCE_ANCHOR_STEP])
            elif not pair.is_stain_misleading:
                parts.append(features[::_SLIDE_ANCHOR_STEP])
        return np.concatenate(parts)

    def review_classifier(
        self,
        parameters: torch.Tensor,
        tolerance: TumourTolerance,
        annotated: PairedPredictions | None = None,
    ) -> ModelReview:
        """Judge `parameters`. The atlas stands in for reference tissue that does not apply."""
        pairs = [
            pair._replace(new=classify_features(parameters, features))
            for pair, features in zip(self._pairs, self._features, strict=True)
        ]
        if len(self._atlas_features) and not self._has_reference:
            old, new = (
                classify_features(each, self._atlas_features)
                for each in (self.original_parameters, parameters)
            )
            name = "the model's training sample"
            pairs.append(PairedPredictions(name, old, new, np.ones(len(old)), is_slide=False))
        return judge_predictions(self._classes, pairs, tolerance, annotated)
