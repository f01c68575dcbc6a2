"""Building the atlas: a sample of the embeddings of a network's training data."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from napari_srma.analysis.quality.stain import compute_he_fraction
from napari_srma.core.progress import Progress
from napari_srma.datasets.augmentation.contrastive import augment_batch
from napari_srma.models.atlas import Atlas
from napari_srma.models.networks.dense import DenseNetwork, fuse_batch_norms
from napari_srma.models.networks.optimisation import optimise_network
from napari_srma.models.networks.patch_classifiers import SrmaNetwork
from napari_srma.training.srma.labels import LabelledSubset, sample_labelled_tiles
from napari_srma.training.srma.settings import SrmaSettings
from napari_srma.training.statistics import measure_feature_statistics
from napari_srma.training.supervised.method import SupervisedMethod

_MAX_BATCHES = 16
_STEPS_PER_BATCH, _MAX_MOSAIC_BATCHES = 20, 96
"""A long run gets more batches, so that its atlas spans more tiles."""
_STAGE_NAME = "Recording the training tissue"


@torch.inference_mode()
def build_atlas_from_mosaics(method: SupervisedMethod, steps: int, progress: Progress) -> Atlas:
    """Embed new batches from `method`, but no more than the `steps` that it trained on."""
    network, rng = fuse_batch_norms(method.network), np.random.default_rng(0)
    assert isinstance(network, DenseNetwork)
    device = next(network.parameters()).device
    batch_count = min(steps, max(steps // _STEPS_PER_BATCH, _MAX_BATCHES), _MAX_MOSAIC_BATCHES)
    progress.start_stage(_STAGE_NAME, batch_count)
    embeddings, class_indices, he_fractions = [], [], []
    for _ in range(batch_count):
        # Simulated stains and haze would make out-of-focus tissue look familiar.
        views = method.sample_views(rng, changes_appearance=False)
        he_fractions.append(compute_he_fraction(views.rgb[:, ::4, ::4].flatten(0, 1).cpu().numpy()))
        features, logits = network.embed_and_classify(views.rgb.to(device))
        embeddings.append(features.permute(0, 2, 3, 1).flatten(0, 2).cpu())
        class_indices.append(logits.argmax(dim=1).flatten().cpu())
        progress.advance()
    return replace(
        Atlas.from_embeddings(torch.cat(embeddings).numpy(), torch.cat(class_indices).numpy()),
        he_fraction=np.array([np.mean(he_fractions)]),
        statistics=measure_feature_statistics(
            network, method.sampler, steps * len(views.rgb), progress
        ),
    )


@torch.inference_mode()
def build_atlas_from_tiles(
    network: SrmaNetwork,
    subsets: Sequence[LabelledSubset],
    settings: SrmaSettings,
    progress: Progress,
) -> Atlas:
    """Embed augmented tiles of each of the labelled `subsets`."""
    device, rng = next(network.parameters()).device, np.random.default_rng(0)
    network = optimise_network(network, device, "float32")
    torch.manual_seed(0)
    tile_counts = np.full(len(subsets), settings.batch)
    batch_count = min(settings.steps, _MAX_BATCHES)
    progress.start_stage(_STAGE_NAME, batch_count)
    embeddings, class_indices = [], []
    for _ in range(batch_count):
        tiles, allowed = sample_labelled_tiles(rng, subsets, tile_counts, settings.tile_px)
        rgb = augment_batch(torch.from_numpy(np.stack(tiles)).to(device), settings)
        embeddings.append(network.extract_features(rgb).cpu())
        class_indices.append(allowed.argmax(axis=1))
        progress.advance()
    return Atlas.from_embeddings(torch.cat(embeddings).numpy(), np.concatenate(class_indices))
