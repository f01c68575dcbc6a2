"""The linear stage: classifiers on the frozen encoder, each fitted on a sample of labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from napari_srma.core.progress import Progress
from napari_srma.datasets.augmentation.contrastive import augment_batch
from napari_srma.datasets.image_dataset import ImageDataset
from napari_srma.models.networks.patch_classifiers import EMBEDDING_SIZE, SrmaNetwork
from napari_srma.training.loop import run_training_loop
from napari_srma.training.losses import compute_label_set_loss
from napari_srma.training.method import TrainingMethod
from napari_srma.training.precision import use_mixed_precision
from napari_srma.training.schedule import CosineSgdSchedule
from napari_srma.training.selection import CheckpointSelector
from napari_srma.training.srma.labels import LabelledSubset
from napari_srma.training.srma.settings import SrmaSettings

_BATCH_SIZE = 128
_VALID_FRACTION = 0.1
_STANDARDISED_NORM = 3


@dataclass(frozen=True)
class LinearProbe:
    classifier: nn.Linear
    valid_loss: float
    subsets: Sequence[LabelledSubset]
    """The labels that it was fitted on, one subset for each source."""


@torch.no_grad()
def _embed_views(
    encoder: SrmaNetwork,
    dataset: ImageDataset,
    indices: np.ndarray,
    settings: SrmaSettings,
    progress: Progress,
) -> Tensor:
    """Return embeddings (image, view, feature). View 0 is not augmented, and is for validation."""
    rng, device = np.random.default_rng(settings.seed), next(encoder.parameters()).device
    torch.manual_seed(settings.seed)
    batches = []
    for batch_indices in np.array_split(indices, math.ceil(len(indices) / _BATCH_SIZE)):
        views = []
        for view_index in range(settings.linear_views + 1):
            tiles = dataset.sample_crops(rng, batch_indices, settings.tile_px)
            rgb = torch.from_numpy(np.stack(tiles)).to(device)
            if view_index > 0:
                rgb = augment_batch(rgb, settings)
            with use_mixed_precision(device, includes_cpu=True):
                views.append(encoder.extract_features(rgb).float().cpu())
            progress.advance(len(batch_indices))
        batches.append(torch.stack(views, dim=1))
    return torch.cat(batches)


class _LinearProbeMethod(TrainingMethod):
    network: nn.Linear

    def __init__(self, embeddings: Tensor, allowed: Tensor) -> None:
        self.network = nn.Linear(EMBEDDING_SIZE, allowed.shape[1])
        nn.init.normal_(self.network.weight, std=0.01)
        nn.init.zeros_(self.network.bias)
        self._embeddings, self._allowed = embeddings, allowed

    def sample_batch(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        image_indices, view_indices = (
            torch.from_numpy(rng.integers(length, size=_BATCH_SIZE))
            for length in self._embeddings.shape[:2]
        )
        return self._embeddings[image_indices, view_indices], self._allowed[image_indices]

    def compute_loss(self, *batch: Tensor) -> Tensor:
        embeddings, allowed = batch
        return compute_label_set_loss(self.network(embeddings), allowed, smoothing=0)


@torch.enable_grad()
def _fit_classifier(
    embeddings: Tensor, allowed: Tensor, settings: SrmaSettings, seed: int, progress: Progress
) -> tuple[nn.Linear, float]:
    """Return the classifier with the lowest validation loss, and that loss."""
    mean, scale = torch.zeros(EMBEDDING_SIZE), 1.0
    if settings.linear_scaling:
        mean = embeddings.mean(dim=(0, 1))
        scale = _STANDARDISED_NORM / max(float(embeddings.var(dim=(0, 1)).sum().sqrt()), 1e-6)
    embeddings = (embeddings - mean) * scale
    torch.manual_seed(seed)
    valid_count = math.ceil(_VALID_FRACTION * len(embeddings))
    valid_rows, train_rows = torch.randperm(len(embeddings)).tensor_split([valid_count])
    method = _LinearProbeMethod(embeddings[train_rows, 1:], allowed[train_rows])
    valid_batch = embeddings[valid_rows, 0], allowed[valid_rows]
    epoch_steps, epochs = math.ceil(len(train_rows) / _BATCH_SIZE), settings.linear_epochs
    selector = CheckpointSelector(
        lambda: {"likelihood": -method.compute_loss(*valid_batch).item()}, epoch_steps
    )
    schedule = CosineSgdSchedule(epochs * epoch_steps, learning_rate=1, seed=seed, epochs=epochs)
    run_training_loop(
        method, schedule, device=torch.device("cpu"), progress=progress, selector=selector
    )
    classifier = method.network.requires_grad_(False)
    best_scores = selector.restore_best_weights(classifier, "valid-loss")
    # Fold the standardisation into the classifier.
    classifier.weight.mul_(scale)
    classifier.bias.sub_(classifier.weight @ mean)
    return classifier, -best_scores["likelihood"]


def fit_linear_probes(
    encoder: SrmaNetwork,
    subsets_by_run: Sequence[Sequence[LabelledSubset]],
    settings: SrmaSettings,
    progress: Progress,
) -> list[LinearProbe]:
    """Fit one probe for each run. An image is embedded once, however many runs use it."""
    indices_by_source = [
        np.unique(np.concatenate([subset.indices for subset in source_subsets]))
        for source_subsets in zip(*subsets_by_run, strict=True)
    ]
    view_count = sum(map(len, indices_by_source)) * (settings.linear_views + 1)
    progress.start_stage("Describing the patches", view_count)
    embeddings_by_source = [
        _embed_views(encoder, subset.dataset, indices, settings, progress)
        for subset, indices in zip(subsets_by_run[0], indices_by_source, strict=True)
    ]
    progress.start_stage("Fitting classifiers", len(subsets_by_run))
    probes = []
    for run_index, subsets in enumerate(subsets_by_run):
        embeddings = torch.cat(
            [
                source_embeddings[indices.searchsorted(subset.indices)]
                for source_embeddings, indices, subset in zip(
                    embeddings_by_source, indices_by_source, subsets, strict=True
                )
            ]
        )
        allowed = torch.from_numpy(np.concatenate([subset.allowed_classes for subset in subsets]))
        classifier, valid_loss = _fit_classifier(
            embeddings, allowed, settings, settings.seed + run_index, progress.create_silent_child()
        )
        probes.append(LinearProbe(classifier, valid_loss, subsets))
        progress.advance()
    return probes
