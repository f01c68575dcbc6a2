"""Fitting strokes twice: in full for their own slide, and as far as is safe for other slides.

One linear classifier often cannot do both, since a slide's errors resemble other slides' tumour.
"""

import base64
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

from napari_srma.core.classes import ClassSet
from napari_srma.models.networks.dense import DenseNetwork
from napari_srma.models.review import ModelReview
from napari_srma.models.serialization import Model, load_model, serialise_model
from napari_srma.models.spec import ModelSpec
from napari_srma.training.refit import (
    LabelledCells,
    classify_features,
    copy_with_classifier,
    interpolate_parameters,
    refit_classifier,
)
from napari_srma.workflows.guard.classifier import ClassifierGuard
from napari_srma.workflows.guard.verdict import TEACHING_TOLERANCE, TUMOUR_TEACHING_TOLERANCE

_ANCHOR_WEIGHT = 2
_SAFE_TUMOUR_WEIGHT = 20
_UPDATE_FRACTIONS = 1, 0.8, 0.6, 0.45, 0.3, 0.2, 0.1, 0
_SUFFICIENT_LEARNT_FRACTION = 0.95
_MAX_INCIDENTAL_TUMOUR_FRACTION = 0.1
_SAFE_MODEL_KEY = "safe_model"


@dataclass(frozen=True)
class FittedClassifier:
    parameters: Tensor
    review: ModelReview
    learnt_fraction: float
    """The fraction of the painted errors that it corrects."""


def fit_strokes(
    guard: ClassifierGuard, classes: ClassSet, strokes: LabelledCells, unpainted: np.ndarray
) -> tuple[FittedClassifier, FittedClassifier]:
    """Return the classifier for this slide and a harmless one, which may be the same object."""
    original, anchors = (
        guard.original_parameters,
        guard.select_anchor_features(includes_errors=True),
    )

    def find_errors(parameters: Tensor) -> np.ndarray:
        indices = classify_features(parameters, strokes.features)
        return ~strokes.allowed[np.arange(len(indices)), indices]

    was_wrong, tolerance, tumour_index = find_errors(original), TEACHING_TOLERANCE, None
    if "TUM" in classes.codes:
        tumour_index = classes.codes.index("TUM")
        was_tumour = classify_features(original, strokes.features) == tumour_index
        tumour_error_count = np.count_nonzero(was_tumour != strokes.allowed[:, tumour_index])
        if tumour_error_count > _MAX_INCIDENTAL_TUMOUR_FRACTION * was_wrong.sum():
            tolerance = TUMOUR_TEACHING_TOLERANCE

    def assess_update(refitted: Tensor, fraction: float) -> FittedClassifier:
        parameters = interpolate_parameters(original, refitted, fraction)
        remaining_count = np.count_nonzero(find_errors(parameters) & was_wrong)
        review = guard.review_classifier(parameters, tolerance)
        return FittedClassifier(parameters, review, 1 - remaining_count / max(was_wrong.sum(), 1))

    cautious = refit_classifier(
        original,
        strokes,
        unpainted,
        anchors,
        anchor_weight=_ANCHOR_WEIGHT,
        tumour_index=tumour_index,
        tumour_weight=_SAFE_TUMOUR_WEIGHT,
    )
    candidates = (assess_update(cautious, fraction) for fraction in _UPDATE_FRACTIONS)
    safe = next(candidate for candidate in candidates if not candidate.review.is_harmful)
    if safe.learnt_fraction >= _SUFFICIENT_LEARNT_FRACTION:
        return safe, safe
    refitted = refit_classifier(original, strokes, unpainted, anchors, anchor_weight=_ANCHOR_WEIGHT)
    full = assess_update(refitted, 1)
    return full, (safe if full.review.is_harmful else full)


def _serialise_with_classifier(model: Model, spec: ModelSpec, parameters: Tensor) -> bytes:
    assert isinstance(model.network, DenseNetwork)
    return serialise_model(spec, copy_with_classifier(model.network, parameters), model.atlas)


def serialise_taught_model(
    original: Model, classes: ClassSet, full: FittedClassifier, safe: FittedClassifier, cells: int
) -> bytes:
    """Return the file of `full`, which also stores `safe` for `extract_safe_model`."""
    entry: dict[str, object] = {
        "method": "corrections",
        "taught_from": original.sha256,
        "cells": cells,
    }
    if safe is not full:
        entry[_SAFE_MODEL_KEY] = {
            "classifier": base64.b64encode(
                safe.parameters.numpy().astype("<f2").tobytes()
            ).decode(),
            "review": safe.review.model_dump(mode="json", exclude={"notes"}),
        }
    spec = original.spec.model_copy(
        update={"classes": classes, "history": (*original.spec.history, entry)}
    )
    return _serialise_with_classifier(original, full.review.add_to_spec(spec), full.parameters)


def load_model_bytes(content: bytes) -> Model:
    with TemporaryDirectory() as directory:
        path = Path(directory, "taught.safetensors")
        path.write_bytes(content)
        return load_model(path)


def extract_safe_model(content: bytes) -> bytes:
    """Return the file of the harmless model within a taught model's file, or `content` itself."""
    model = load_model_bytes(content)
    *history, entry = model.spec.history
    stored = entry.pop(_SAFE_MODEL_KEY, None)
    if stored is None:
        return content
    values = np.frombuffer(base64.b64decode(stored["classifier"]), "<f2")
    parameters = torch.from_numpy(values.astype(np.float32)).view(len(model.spec.classes), -1)
    spec = model.spec.model_copy(update={"history": (*history, entry | {"is_limited": True})})
    spec = ModelReview.model_validate(stored["review"]).add_to_spec(spec)
    return _serialise_with_classifier(model, spec, parameters)
