"""The tasks that a model can run, and the interface of a predictor. Imports no torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from collections.abc import Sequence

    import numpy as np
    import torch

    from napari_srma.core.grid import Grid
    from napari_srma.core.maps import Precision
    from napari_srma.core.progress import Progress
    from napari_srma.datasets.labelled_patches import Patch
    from napari_srma.inference.engine import BaseEngine
    from napari_srma.models.serialization import Model
    from napari_srma.slides.slide import Slide


@dataclass(frozen=True)
class SegmentationTask:
    """One probability channel per class."""

    keep_features: bool = False
    """Append the classifier's input features, if the model's classifier can be refitted."""


@dataclass(frozen=True)
class HeatmapTask:
    """Two channels for one class: its heat and its local probability."""

    class_code: str


@dataclass(frozen=True)
class EmbeddingTask:
    """One channel per embedding dimension, followed by the predicted class index."""


type Task = SegmentationTask | HeatmapTask | EmbeddingTask


class Predictor(Protocol):
    """A model prepared for one task on one device."""

    model: "Model"
    device: "torch.device"
    precision: "Precision"
    stage_name: str
    """The progress stage shown while it runs."""
    channel_count: int
    """The number of uint8 score channels per cell. Any channels after these are features."""

    def create_engine(
        self, slide: "Slide", grid: "Grid", tissue_mask: "np.ndarray"
    ) -> "BaseEngine":
        """Return the engine that runs this predictor on the `tissue_mask` cells of `grid`."""


class EmbeddingPredictor(Predictor, Protocol):
    """A predictor for `EmbeddingTask`, which also embeds labelled patches."""

    def embed_patches(
        self, patches: "Sequence[Patch]", mpp: float | None, progress: "Progress"
    ) -> "np.ndarray":
        """Return uint8 of shape `(len(patches), channel_count)` for the patches' centres."""
