"""Predictors for fully convolutional networks, which score a whole tile in one pass."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from napari_srma.core.features import MAX_FEATURE_VALUE
from napari_srma.core.grid import Grid, Window
from napari_srma.core.maps import MAX_SCORE, Precision
from napari_srma.inference.engine import TiledEngine
from napari_srma.inference.predictors.slide_cam import SlideCam
from napari_srma.models.devices import get_float_precision
from napari_srma.models.networks.localiser import Localiser
from napari_srma.models.networks.optimisation import optimise_network
from napari_srma.models.serialization import Model
from napari_srma.slides.slide import Slide


def _quantise_scores(scores: Tensor) -> Tensor:
    """Scale `scores` from [0, 1] in place, and return them as uint8."""
    return scores.mul_(MAX_SCORE).round_().byte()


class ConvolutionalPredictor(ABC):
    """The base of the predictors that `TiledEngine` runs."""

    stage_name: str

    def __init__(
        self,
        model: Model,
        device: torch.device,
        precision: Precision,
        network: Any,
        channel_count: int,
    ) -> None:
        self.model = model
        self.device = device
        self.network = network
        self.precision = precision
        self.channel_count = channel_count
        self.cell_px: int = network.cell_px
        self.stride_px: int = network.stride_px
        self.margin_px: int = network.margin_px

    def create_engine(self, slide: Slide, grid: Grid, tissue_mask: np.ndarray) -> TiledEngine:
        return TiledEngine(slide, grid, self)

    @abstractmethod
    def _compute_channels(self, rgb: Tensor) -> Tensor:
        """Map a batch of one uint8 image to uint8 `(channel, row, column)`, on the device."""

    @torch.inference_mode()
    def predict_scores(self, rgb: np.ndarray) -> np.ndarray:
        """Map uint8 `(height, width, 3)` to uint8 `(channel, row, column)`."""
        return self._compute_channels(torch.from_numpy(rgb).to(self.device)[None]).cpu().numpy()

    def predict_and_describe(
        self, rgb: np.ndarray, squares: Window, column_stride: int
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return `predict_scores(rgb)`, and any descriptors `(square, feature)` of `squares`."""
        return self.predict_scores(rgb), None


class DensePredictor(ConvolutionalPredictor):
    """Predicts the probability of each class of a dense tissue model."""

    stage_name = "Segmenting"

    def __init__(
        self, model: Model, device: torch.device, precision: Precision | None = None
    ) -> None:
        """`precision` defaults to the float type of `device`."""
        precision = precision or get_float_precision(device)
        network = optimise_network(model.network, device, precision)
        super().__init__(model, device, precision, network, channel_count=len(model.spec.classes))

    def _convert_features(self, features: Tensor) -> Tensor:
        # Softmax is many times faster over contiguous planes than over ten adjacent values.
        logits = self.network.classifier(features).float().contiguous()
        return _quantise_scores(logits.softmax(dim=1))

    def _compute_channels(self, rgb: Tensor) -> Tensor:
        return self.network.extract_features(rgb, self._convert_features)[0]

    @torch.inference_mode()
    def predict_and_describe(
        self, rgb: np.ndarray, squares: Window, column_stride: int
    ) -> tuple[np.ndarray, np.ndarray | None]:
        batch = torch.from_numpy(rgb).to(self.device)[None]
        scores, descriptors = self.network.extract_descriptors(
            batch, *squares.slices, column_stride, self._convert_features
        )
        return scores[0].cpu().numpy(), descriptors[0].flatten(1).T.cpu().numpy()


class FeaturePredictor(DensePredictor):
    """Also returns one channel for each input feature of the classifier."""

    def _convert_features(self, features: Tensor) -> Tensor:
        scores = super()._convert_features(features)
        compressed_features = features.float().div(MAX_FEATURE_VALUE).sqrt_().clamp_(max=1)
        parts = [
            part.permute(0, 2, 3, 1) for part in (scores, _quantise_scores(compressed_features))
        ]
        return torch.cat(parts, dim=3).permute(0, 3, 1, 2)


class CamPredictor(ConvolutionalPredictor):
    """Predicts one class's heat and local probability, from a localiser or a dense model."""

    def __init__(
        self, model: Model, device: torch.device, precision: Precision, class_code: str
    ) -> None:
        optimised_network = optimise_network(model.network, device, precision)
        localiser = Localiser.from_dense_network(optimised_network).to(device)
        network = SlideCam(localiser, model.spec, model.spec.classes.codes.index(class_code))
        super().__init__(model, device, precision, network, channel_count=2)
        self.stage_name = f"Running {model.name}"

    def _compute_channels(self, rgb: Tensor) -> Tensor:
        return _quantise_scores(self.network(rgb)[0])
