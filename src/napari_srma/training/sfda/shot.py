"""SHOT: information maximisation, with pseudo-labels from the nearest class centroids."""

import torch
from torch import Tensor
from torch.nn import functional

from napari_srma.training.sfda.clustering import compute_cosine_similarity
from napari_srma.training.sfda.method import PseudoLabelMethod, compute_entropy_bits


def _find_nearest_centroids(features: Tensor, memberships: Tensor) -> Tensor:
    """Return each row's nearest class, given soft or one-hot `memberships` (row, class)."""
    similarities = compute_cosine_similarity(features, memberships.T @ features)
    return similarities.masked_fill(memberships.sum(dim=0) == 0, -torch.inf).argmax(dim=1)


class Shot(PseudoLabelMethod):
    def assign_pseudo_labels(self, features: Tensor, logits: Tensor) -> Tensor:
        initial_labels = _find_nearest_centroids(features, logits.softmax(dim=1))
        memberships = functional.one_hot(initial_labels, logits.shape[1]).float()
        return _find_nearest_centroids(features, memberships)

    def compute_objective(self, features: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
        settings, probabilities = self.settings, logits.softmax(dim=1)
        label_loss = functional.cross_entropy(logits, labels, label_smoothing=settings.smoothing)
        return (
            settings.entropy_weight * compute_entropy_bits(probabilities).mean()
            - settings.diversity_weight * compute_entropy_bits(probabilities.mean(dim=0))
            + settings.label_weight * label_loss
        )
