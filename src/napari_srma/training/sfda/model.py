"""The model under adaptation, behind one interface for heatmap models and tissue models."""

import copy
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from napari_srma.core.progress import Progress
from napari_srma.datasets.unlabelled_tiles import BLOCK_PX, UnlabelledTiles
from napari_srma.models.networks.backbones import BackboneOutput
from napari_srma.models.networks.dense import DenseNetwork, fuse_batch_norms
from napari_srma.models.networks.heads import pool_global_mean, pool_local_mean
from napari_srma.models.networks.localiser import Localiser
from napari_srma.models.serialization import Model
from napari_srma.models.spec import CELL_PX
from napari_srma.training.precision import use_mixed_precision

_INFERENCE_BATCH_PIXELS = 2**18


class ModelOutput(NamedTuple):
    """Maps of shape (channel, row, column), after a batch axis if there is one.

    The paper's methods work on samples. A sample is a whole image for a heatmap model, and a block
    of 4 × 4 cells for a tissue model.
    """

    features: Tensor
    """One vector per sample."""
    logits: Tensor
    """One vector per sample."""
    scores: Tensor
    """Each cell's contribution to its sample's logits."""
    cams: Tensor
    """Each cell's CAM, as a multiple of the class's typical CAM."""


def flatten_to_rows(*maps: Tensor) -> Tensor:
    """Concatenate the positions of `maps` (..., channel, row, column) as (position, channel)."""
    return torch.cat([tensor.movedim(-3, -1).flatten(0, -2) for tensor in maps])


class AdaptationModel:
    """A trainable copy of `model`, with its cached predictions on `tiles`."""

    def __init__(
        self, model: Model, tiles: UnlabelledTiles, device: torch.device, progress: Progress
    ) -> None:
        self.spec, self.tiles, self.device = model.spec, tiles, device
        self.network = Localiser.from_dense_network(copy.deepcopy(model.network))
        self.network.to(device).to(memory_format=torch.channels_last)
        self._progress = progress
        self._cached_outputs: list[ModelOutput] | None = None

    @property
    def classifier(self) -> nn.Conv2d:
        layer = self.network.head.classifier
        assert isinstance(layer, nn.Conv2d)
        return layer

    @property
    def anchors(self) -> Tensor:
        """The classifier's weights (class, feature), as they act on a constant feature map."""
        return self.classifier.weight.detach().sum(dim=(2, 3))

    def _pool_samples(self, maps: Tensor) -> Tensor:
        if self.spec.segments_tissue:
            return functional.avg_pool2d(maps, BLOCK_PX // CELL_PX)
        return pool_global_mean(maps)

    def pool_predictions(self, scores: Tensor) -> Tensor:
        """Return the logits by which the model is judged, from `scores` (..., class, row, column).

        A heatmap model gives one prediction per patch, but on slides one around each cell.
        """
        if self.spec.segments_tissue:
            return scores
        if all(group.is_slide for group in self.tiles.groups):
            radius = self.spec.patch_px // 4 // self.network.backbone.stride_px
            return pool_local_mean(scores, radius)
        return pool_global_mean(scores)

    def predict_batch(self, rgb: Tensor, network: Localiser | None = None) -> ModelOutput:
        """Run the backbone of `network`, by default the adapted one, and then the adapted head."""
        return self.predict_from_features((network or self.network).backbone(rgb))

    def predict_from_features(self, features: BackboneOutput) -> ModelOutput:
        head_output = self.network.run_head(features)
        scores = head_output.scores
        if head_output.attention is not None:
            scores = scores * head_output.attention
        return ModelOutput(
            features=self._pool_samples(features.maps.float()),
            logits=self._pool_samples(scores),
            scores=scores,
            cams=head_output.cams / self.network.typical.clamp(min=1e-6)[:, None, None],
        )

    @torch.no_grad()
    def predict_images(self, images: Sequence[np.ndarray]) -> list[ModelOutput]:
        """Return one output per image, on the CPU, from the network in inference mode."""
        network = fuse_batch_norms(self.network)
        outputs: list[ModelOutput] = []
        for (height, width, _), same_shape in groupby(images, np.shape):
            rgb = torch.from_numpy(np.stack(list(same_shape)))
            for batch in rgb.split(max(_INFERENCE_BATCH_PIXELS // (height * width), 1)):
                with use_mixed_precision(self.device, includes_cpu=True):
                    batch_output = self.predict_batch(batch.to(self.device), network)
                outputs += map(ModelOutput, *(maps.cpu() for maps in batch_output))
                self._progress.advance(0)
        return outputs

    def predict_all_tiles(self) -> list[ModelOutput]:
        """Return the output for each tile. It is cached until `invalidate_cache` is called."""
        self._cached_outputs = self._cached_outputs or self.predict_images(self.tiles.images)
        return self._cached_outputs

    def predict_all_scores(self) -> list[Tensor]:
        return [output.scores for output in self.predict_all_tiles()]

    def invalidate_cache(self) -> None:
        self._cached_outputs = None

    @torch.no_grad()
    def subtract_class_bias(self, class_index: int, amount: float) -> None:
        """Subtract `amount` from one class's logits, in the network and in the cache."""
        self.classifier.get_parameter("bias")[class_index] -= amount
        for output in self._cached_outputs or ():
            output.logits[class_index] -= amount
            output.scores[class_index] -= amount

    def export_network(self) -> Localiser | DenseNetwork:
        """Return the network as the class that its model file stores."""
        body = self.network.backbone.body
        if not isinstance(body, DenseNetwork):
            return self.network
        body.classifier.load_state_dict(self.classifier.state_dict())
        return body
