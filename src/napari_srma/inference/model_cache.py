"""The process-wide cache of predictors. torch is imported on the first cache miss."""

import logging
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import overload

from napari_srma.core.atomic_write import get_file_version
from napari_srma.core.settings import PrecisionSetting
from napari_srma.inference.predictors.base import EmbeddingPredictor, EmbeddingTask, Predictor, Task
from napari_srma.models.external import find_weights_file
from napari_srma.models.registry import find_model
from napari_srma.models.spec import ModelSpec

logger = logging.getLogger(__name__)

MAX_CACHED_PREDICTORS = 9
"""Enough for one tissue model and a comparison of eight heatmap models."""


@lru_cache(MAX_CACHED_PREDICTORS)
def _load_cached_predictor(
    path: Path,
    file_version: tuple[int, int],
    mpp: float | None,
    patch_stride_px: int | None,
    task: Task,
    device: str,
    precision: PrecisionSetting,
) -> Predictor:
    """`file_version` is only part of the cache key."""
    from napari_srma.inference.predictors.factory import create_predictor
    from napari_srma.models.devices import choose_device, get_inference_thread_pool
    from napari_srma.models.serialization import load_model

    def load_on_worker() -> Predictor:
        model = load_model(path)
        spec = model.spec.model_copy(update={"mpp": mpp, "patch_stride_px": patch_stride_px})
        return create_predictor(replace(model, spec=spec), task, choose_device(device), precision)

    # On a worker, the many small operations do not wait for a core that is reading the slide.
    predictor = get_inference_thread_pool().submit(load_on_worker).result()
    model = predictor.model
    logger.info("Loaded %s (SHA-256 %s) on %s", model.name, model.sha256, predictor.device)
    return predictor


@overload
def load_predictor(
    model: str | Path,
    spec: ModelSpec,
    task: EmbeddingTask,
    device: str,
    precision: PrecisionSetting = ...,
) -> EmbeddingPredictor: ...
@overload
def load_predictor(
    model: str | Path, spec: ModelSpec, task: Task, device: str, precision: PrecisionSetting = ...
) -> Predictor: ...
def load_predictor(
    model: str | Path,
    spec: ModelSpec,
    task: Task,
    device: str,
    precision: PrecisionSetting = "auto",
) -> Predictor:
    """Load `model` with the resolution and stride of `spec`, cached until its file changes."""
    path = find_model(model).absolute()
    file_version = get_file_version(find_weights_file(path))
    return _load_cached_predictor(
        path, file_version, spec.mpp, spec.patch_stride_px, task, device, precision
    )


def clear_predictor_cache() -> None:
    _load_cached_predictor.cache_clear()
