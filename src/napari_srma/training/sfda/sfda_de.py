"""SFDA-DE: class-wise alignment of target features with Gaussian surrogates of the source."""

import torch
from torch import Tensor
from torch.nn import functional

from napari_srma.training.sfda.clustering import cluster_features
from napari_srma.training.sfda.method import PseudoLabelMethod

_MIN_GAUSSIAN_SAMPLES = 5
_SAMPLES_PER_CLASS = 3
_BANDWIDTH_FACTORS = (0.25, 0.5, 1, 2, 4)


def _compute_pairwise_mmd(surrogates: Tensor, targets: Tensor) -> Tensor:
    """Return the MMD (surrogate class, target class) of inputs (class, sample, feature)."""
    pooled = torch.cat(torch.broadcast_tensors(surrogates[:, None], targets[None]), dim=2)
    squared_distances = (pooled[:, :, :, None] - pooled[:, :, None]).square().sum(dim=-1)
    pooled_count, sample_count = pooled.shape[2], targets.shape[1]
    pair_count = pooled_count * (pooled_count - 1)
    bandwidth = (squared_distances.detach().sum((2, 3), keepdim=True) / pair_count).clamp(min=1e-5)
    exponents = [-squared_distances / (factor * bandwidth) for factor in _BANDWIDTH_FACTORS]
    signs = pooled.new_tensor([1, -1]).repeat_interleave(sample_count) / sample_count
    return torch.stack(exponents).exp().sum(dim=0) @ signs @ signs


def _compute_contrastive_discrepancy(surrogates: Tensor, targets: Tensor) -> Tensor:
    """Return the mean MMD within classes minus the mean MMD between classes."""
    mmd, class_count = _compute_pairwise_mmd(surrogates, targets), len(targets)
    return mmd.trace() / class_count - (mmd.sum() - mmd.trace()) / (class_count * (class_count - 1))


class SfdaDe(PseudoLabelMethod):
    def assign_pseudo_labels(self, features: Tensor, logits: Tensor) -> Tensor:
        """Also estimate the mean and standard deviation of each class's surrogate."""
        anchors = self.model.anchors.cpu()
        labels = cluster_features(features, anchors, self.settings.kept_share)
        self.state["gaussians"] = {}
        for label, direction in enumerate(functional.normalize(anchors, dim=1)):
            class_features = features[labels == label]
            if len(class_features) >= _MIN_GAUSSIAN_SAMPLES:
                mean = class_features.mean(dim=0).norm() * direction
                deviation = self.settings.spread * class_features.std(dim=0)
                deviation = deviation.where(deviation > 0, 1e-4)
                self.state["gaussians"][label] = torch.stack([mean, deviation])
        return labels

    def _classify_features(self, features: Tensor) -> Tensor:
        """Return probabilities or, as the authors' code does for a transformer, logits."""
        logits = functional.linear(features, self.model.anchors, self.model.classifier.bias)
        return logits if self.model.spec.is_transformer else logits.softmax(dim=-1)

    def compute_objective(self, features: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
        """Sum over rounds that each take 3 new samples per class, while 2 classes have enough."""
        gaussians = self.state["gaussians"]
        features_by_label = {label: features[labels == label] for label in gaussians}
        loss = features.sum() * 0  # Differentiable even if there is no round.
        for end in range(_SAMPLES_PER_CLASS, len(features) + 1, _SAMPLES_PER_CLASS):
            round_labels = [label for label in gaussians if len(features_by_label[label]) >= end]
            if len(round_labels) < 2:
                break
            rows = slice(end - _SAMPLES_PER_CLASS, end)
            targets = torch.stack([features_by_label[label][rows] for label in round_labels])
            parameters = torch.stack([gaussians[label] for label in round_labels], dim=1)
            means, deviations = parameters.to(targets)
            surrogates = means[:, None] + deviations[:, None] * torch.randn_like(targets)
            loss = loss + _compute_contrastive_discrepancy(surrogates, targets)
            loss = loss + _compute_contrastive_discrepancy(
                self._classify_features(surrogates), self._classify_features(targets)
            )
        return self.settings.contrast_weight * loss
