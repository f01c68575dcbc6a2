"""The source-only baseline: supervised training of the whole network, with no target data."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from napari_srma.datasets.augmentation.contrastive import augment_batch
from napari_srma.models.networks.patch_classifiers import SrmaNetwork
from napari_srma.training.distributed import DistributedContext
from napari_srma.training.losses import compute_label_set_loss
from napari_srma.training.method import TrainingMethod
from napari_srma.training.srma.labels import LabelledSubset, sample_labelled_tiles
from napari_srma.training.srma.settings import SrmaSettings


class SourceOnlyMethod(TrainingMethod):
    stage_name = "Learning the source"
    prefetches_batches = True
    uses_mixed_precision_on_cpu = True

    def __init__(
        self,
        network: SrmaNetwork,
        subsets: Sequence[LabelledSubset],
        settings: SrmaSettings,
        distributed: DistributedContext,
    ) -> None:
        self.network = network
        self._subsets, self._settings = subsets, settings
        self._batch_size = distributed.get_local_batch_size(settings.batch)

    def get_learning_rate_multiplier(self, name: str, parameter: nn.Parameter) -> float:
        return self._settings.head_boost if name.startswith("fc.") else 1

    def sample_batch(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        source_weights = np.array(self._settings.domain_probabilities[:-1])
        counts = rng.multinomial(self._batch_size, source_weights / source_weights.sum())
        tiles, allowed = sample_labelled_tiles(rng, self._subsets, counts, self._settings.tile_px)
        return torch.from_numpy(np.stack(tiles)), torch.from_numpy(allowed)

    def compute_loss(self, *batch: Tensor) -> Tensor:
        rgb, allowed = batch
        return compute_label_set_loss(self.network(augment_batch(rgb, self._settings)), allowed)
