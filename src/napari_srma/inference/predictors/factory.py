"""Selection of the predictor class for a model and a task."""

from typing import overload

import torch

from napari_srma.core.settings import PrecisionSetting
from napari_srma.inference.precision import select_precision
from napari_srma.inference.predictors.base import (
    EmbeddingPredictor,
    EmbeddingTask,
    HeatmapTask,
    Predictor,
    SegmentationTask,
    Task,
)
from napari_srma.inference.predictors.dense import CamPredictor, DensePredictor, FeaturePredictor
from napari_srma.inference.predictors.embedding import (
    DenseEmbeddingPredictor,
    PatchEmbeddingPredictor,
)
from napari_srma.inference.predictors.patch import PatchCamPredictor, PatchPredictor
from napari_srma.models.serialization import Model
from napari_srma.models.spec import DenseSpec, LocaliserSpec, PatchClassifierSpec


@overload
def create_predictor(
    model: Model, task: EmbeddingTask, device: torch.device, setting: PrecisionSetting = ...
) -> EmbeddingPredictor: ...
@overload
def create_predictor(
    model: Model, task: Task, device: torch.device, setting: PrecisionSetting = ...
) -> Predictor: ...
def create_predictor(
    model: Model, task: Task, device: torch.device, setting: PrecisionSetting = "auto"
) -> Predictor:
    """Prepare `model` for `task` on `device`. Raises `ValueError` if it cannot run the task."""
    precision = select_precision(model, device, allow_reduced=setting == "auto")
    match model.spec, task:
        case DenseSpec(), SegmentationTask(keep_features=True):
            return FeaturePredictor(model, device, precision)
        case DenseSpec(), SegmentationTask():
            return DensePredictor(model, device, precision)
        case DenseSpec(), EmbeddingTask():
            return DenseEmbeddingPredictor(model, device, precision)
        case DenseSpec() | LocaliserSpec(), HeatmapTask(class_code):
            return CamPredictor(model, device, precision, class_code)
        case PatchClassifierSpec(), SegmentationTask():
            return PatchPredictor(model, device, precision)
        case PatchClassifierSpec(), EmbeddingTask():
            return PatchEmbeddingPredictor(model, device, precision)
        case PatchClassifierSpec(), HeatmapTask(class_code):
            return PatchCamPredictor(model, device, precision, class_code)
    raise ValueError(f"architecture={model.spec.architecture!r} does not support {task}")
