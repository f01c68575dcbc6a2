"""The base classes of the adaptation methods."""

import math
from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from napari_srma.datasets.augmentation.colour import apply_wsol_jitter
from napari_srma.datasets.unlabelled_tiles import sample_aligned_crop
from napari_srma.training.method import TrainingMethod
from napari_srma.training.sfda.model import AdaptationModel, flatten_to_rows
from napari_srma.training.sfda.settings import AdaptSettings

UNLABELLED = -1
_MAX_CROP_PX = 128
_BATCH_PIXELS = 16 * _MAX_CROP_PX**2
_MAX_BATCH_SIZE = 64


def compute_entropy_bits(probabilities: Tensor) -> Tensor:
    return -(probabilities * probabilities.clamp(min=1e-12).log2()).sum(dim=-1)


class AdaptationMethod(TrainingMethod):
    """A method that has access only to the model and the unlabelled tiles."""

    learning_rate: ClassVar[float]
    uses_colour_jitter: ClassVar[bool] = True
    uses_mixed_precision_on_cpu = True
    state: dict[str, Any]

    def __init__(self, model: AdaptationModel, settings: AdaptSettings) -> None:
        self.model, self.settings = model, settings
        self.network, self.state = model.network, {}
        self.crop_px = model.tiles.min_side_px
        if not model.spec.segments_tissue:
            self.crop_px = min(self.crop_px, _MAX_CROP_PX)
        self._batch_size = min(_BATCH_PIXELS // self.crop_px**2, _MAX_BATCH_SIZE)
        # An epoch ends once the crops add up to the tiles' area.
        self.epoch_steps = math.ceil(model.tiles.pixel_count / (self._batch_size * self.crop_px**2))
        model.network.head.requires_grad_(False)

    @abstractmethod
    def sample_crop(self, rng: np.random.Generator, tile_index: int) -> list[np.ndarray]:
        """Return a random RGB crop of a tile, followed by the targets that the loss needs."""

    def sample_batch(self, rng: np.random.Generator) -> tuple[Tensor, ...]:
        tile_indices = np.resize(rng.permutation(len(self.model.tiles)), self._batch_size)
        crops = [self.sample_crop(rng, tile_index) for tile_index in tile_indices.tolist()]
        rgb, *targets = (torch.from_numpy(np.stack(arrays)) for arrays in zip(*crops, strict=True))
        if self.uses_colour_jitter:
            rgb = apply_wsol_jitter(rgb.to(self.model.device), rng)
        return rgb, *targets

    def after_step(self) -> None:
        self.model.invalidate_cache()

    def before_evaluation(self) -> None:
        """Called before a checkpoint is scored. It may still change the weights."""


class PseudoLabelMethod(AdaptationMethod):
    """Pseudo-labels the samples before each epoch, and trains the backbone under a frozen head."""

    learning_rate = 1e-4

    @abstractmethod
    def assign_pseudo_labels(self, features: Tensor, logits: Tensor) -> Tensor:
        """Return a class index, or `UNLABELLED`, for each row."""

    @abstractmethod
    def compute_objective(self, features: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the loss of a batch with one sample per row."""

    def before_epoch(self) -> None:
        features, logits, *_ = zip(*self.model.predict_all_tiles(), strict=True)
        labels = self.assign_pseudo_labels(flatten_to_rows(*features), flatten_to_rows(*logits))
        self.state["labels"] = labels.view(len(logits), 1, *logits[0].shape[1:])

    def sample_crop(self, rng: np.random.Generator, tile_index: int) -> list[np.ndarray]:
        labels = self.state["labels"][tile_index].numpy()
        return sample_aligned_crop(rng, self.crop_px, self.model.tiles[tile_index], labels)

    def compute_loss(self, *batch: Tensor) -> Tensor:
        rgb, labels = batch
        output = self.model.predict_batch(rgb)
        with torch.autocast(rgb.device.type, enabled=False):
            return self.compute_objective(
                flatten_to_rows(output.features), flatten_to_rows(output.logits), labels.flatten()
            )
