"""Pseudo-labels by spherical k-means, for CDCL and SFDA-DE."""

import math

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional

from napari_srma.training.sfda.method import UNLABELLED

_CONVERGENCE_TOLERANCE = 0.001
_MAX_ITERATIONS = 100


def compute_cosine_similarity(rows: Tensor, other_rows: Tensor) -> Tensor:
    return functional.normalize(rows, dim=1) @ functional.normalize(other_rows, dim=1).T


def _fit_centroids(features: Tensor, anchors: Tensor) -> Tensor:
    centroids = anchors
    for _ in range(_MAX_ITERATIONS):
        clusters = compute_cosine_similarity(features, centroids).argmax(dim=1)
        memberships = functional.one_hot(clusters, len(anchors)).T
        is_empty = memberships.sum(dim=1, keepdim=True) == 0
        previous_centroids = centroids
        centroids = torch.where(is_empty, anchors, memberships.float() @ features)
        shifts = (1 - compute_cosine_similarity(previous_centroids, centroids).diagonal()) / 2
        if shifts.mean() < _CONVERGENCE_TOLERANCE:
            break
    return centroids


def cluster_features(features: Tensor, anchors: Tensor, labelled_fraction: float = 1) -> Tensor:
    """Return each row's class, or `UNLABELLED` beyond a cluster's nearest `labelled_fraction`."""
    centroids = _fit_centroids(features, anchors)
    similarities, clusters = compute_cosine_similarity(features, centroids).max(dim=1)
    _, class_indices = linear_sum_assignment(
        compute_cosine_similarity(centroids, anchors).numpy(), maximize=True
    )
    labels = torch.full_like(clusters, UNLABELLED)
    for cluster_index, class_index in enumerate(class_indices):
        rows = (clusters == cluster_index).nonzero()[:, 0]
        nearest = similarities[rows].topk(math.floor(labelled_fraction * len(rows))).indices
        labels[rows[nearest]] = int(class_index)
    return labels
