"""The self-supervised stage: SRMA, SRA and MoCo v2."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.swa_utils import get_ema_multi_avg_fn

from napari_srma.datasets.augmentation.contrastive import augment_batch
from napari_srma.datasets.image_dataset import ImageDataset
from napari_srma.models.networks.patch_classifiers import EMBEDDING_SIZE, SrmaNetwork
from napari_srma.training.distributed import DistributedContext
from napari_srma.training.losses import compute_label_set_loss
from napari_srma.training.method import TrainingMethod
from napari_srma.training.srma.labels import LabelledSubset, sample_labelled_tiles
from napari_srma.training.srma.losses import (
    KeyEmbeddings,
    compute_cross_domain_loss,
    compute_easy_fraction,
    compute_in_domain_loss,
)
from napari_srma.training.srma.settings import SrmaSettings

_LABELLED_FRACTION = 0.75
"""The fraction of a batch's source tiles that are labelled, if `label_weight` is above 0."""


class MomentumEncoderPair(nn.Module):
    """Both encoders and the queue, as one module, so that a checkpoint holds them all."""

    vectors: Tensor
    domains: Tensor

    def __init__(self, encoder: SrmaNetwork, queue_length: int, domain_count: int) -> None:
        super().__init__()
        self.query = encoder
        self.key = copy.deepcopy(encoder).requires_grad_(False)
        vectors = functional.normalize(torch.randn(queue_length, EMBEDDING_SIZE))
        self.register_buffer("vectors", vectors)
        self.register_buffer("domains", torch.randint(domain_count, (queue_length,)))

    @torch.no_grad()
    def update_key_encoder(self, momentum: float) -> None:
        """Average the parameters only: the key encoder keeps its own batch-norm statistics."""
        update_average = get_ema_multi_avg_fn(momentum)
        update_average(list(self.key.parameters()), list(self.query.parameters()), None)

    def enqueue_keys(self, keys: KeyEmbeddings) -> None:
        # Not in place, because the backward pass still needs the previous queue.
        self.vectors = torch.cat([keys.vectors, self.vectors])[: len(self.vectors)]
        self.domains = torch.cat([keys.domains, self.domains])[: len(self.domains)]


class ContrastiveMethod(TrainingMethod):
    network: MomentumEncoderPair
    stage_name = "Matching source and target"
    prefetches_batches = True
    uses_mixed_precision_on_cpu = True

    def __init__(
        self,
        encoder: SrmaNetwork,
        subsets: Sequence[LabelledSubset],
        target_dataset: ImageDataset,
        settings: SrmaSettings,
        distributed: DistributedContext,
    ) -> None:
        domain_count = len(subsets) + 1
        encoder.classifier.requires_grad_(settings.label_weight > 0)
        self.network = MomentumEncoderPair(encoder, settings.queue, domain_count)
        self._subsets, self._settings, self._distributed = subsets, settings, distributed
        self._datasets = [*(subset.dataset for subset in subsets), target_dataset]
        self._domain_groups = torch.arange(domain_count)
        if settings.method == "moco":
            self._domain_groups.zero_()
        elif settings.in_domain != "K:1":
            self._domain_groups //= len(subsets)

    def get_learning_rate_multiplier(self, name: str, parameter: nn.Parameter) -> float:
        return self._settings.head_boost if ".fc." in name else 1

    def sample_batch(self, rng: np.random.Generator) -> tuple[Tensor, ...]:
        """Return tiles, their domains, and the allowed classes of the leading, labelled tiles."""
        settings = self._settings
        batch_size = self._distributed.get_local_batch_size(settings.batch)
        unlabelled_counts = rng.multinomial(batch_size, settings.domain_probabilities)
        labelled_counts = rng.binomial(
            unlabelled_counts[:-1], _LABELLED_FRACTION if settings.label_weight else 0
        )
        unlabelled_counts[:-1] -= labelled_counts
        tiles, allowed = sample_labelled_tiles(
            rng, self._subsets, labelled_counts, settings.tile_px
        )
        for dataset, count in zip(self._datasets, unlabelled_counts, strict=True):
            indices = rng.integers(len(dataset), size=count)
            tiles += dataset.sample_crops(rng, indices, settings.tile_px)
        domains = np.concatenate(
            [
                np.arange(len(counts)).repeat(counts)
                for counts in (labelled_counts, unlabelled_counts)
            ]
        )
        return tuple(map(torch.from_numpy, (np.stack(tiles), domains, allowed)))

    def compute_loss(self, *batch: Tensor) -> Tensor:
        rgb, domains, allowed = batch
        encoders, settings = self.network, self._settings
        encoders.update_key_encoder(settings.momentum)
        query_features = encoders.query.extract_features(augment_batch(rgb, settings)).float()
        key_features = encoders.key.extract_features(augment_batch(rgb, settings)).float()
        queries = functional.normalize(query_features)
        keys = KeyEmbeddings(functional.normalize(key_features), domains)
        queue = KeyEmbeddings(encoders.vectors, encoders.domains)
        encoders.enqueue_keys(KeyEmbeddings(*map(self._distributed.gather_rows, keys)))
        with torch.autocast(rgb.device.type, enabled=False):
            logits = encoders.query.classifier(query_features[: len(allowed)])
            label_loss = compute_label_set_loss(logits, allowed)
            return self.compute_objective(queries, keys, queue) + settings.label_weight * label_loss

    def _get_easy_fraction(self) -> float:
        settings = self._settings
        if settings.cross_domain == "off":
            return 0
        if not settings.easy_to_hard:
            return 1
        return compute_easy_fraction(self.fraction_done, settings.step_width, settings.step_height)

    def compute_objective(
        self, queries: Tensor, keys: KeyEmbeddings, queue: KeyEmbeddings
    ) -> Tensor:
        """Equation 1."""
        settings = self._settings
        in_domain_loss = compute_in_domain_loss(
            queries, keys, queue, self._domain_groups.to(queries.device), settings.temperature
        )
        if settings.method == "moco":
            return in_domain_loss
        cross_domain_loss = compute_cross_domain_loss(
            queries,
            keys,
            queue,
            source_count=len(self._subsets),
            easy_fraction=self._get_easy_fraction(),
            temperature=settings.temperature,
            pools_sources=settings.cross_domain == "1:1",
            is_symmetric=settings.method != "sra",
        )
        # A weight of 0 keeps the loss differentiable while the easy fraction is 0.
        in_domain_weight = 0 if settings.in_domain == "off" else 1
        return in_domain_weight * in_domain_loss + cross_domain_loss
