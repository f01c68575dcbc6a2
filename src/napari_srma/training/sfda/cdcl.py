"""CDCL: a contrastive loss between each feature and the classifier weights of its cluster."""

from torch import Tensor
from torch.nn import functional

from napari_srma.training.sfda.clustering import cluster_features, compute_cosine_similarity
from napari_srma.training.sfda.method import PseudoLabelMethod


class Cdcl(PseudoLabelMethod):
    def assign_pseudo_labels(self, features: Tensor, logits: Tensor) -> Tensor:
        return cluster_features(features, self.model.anchors.cpu())

    def compute_objective(self, features: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
        settings = self.settings
        similarities = compute_cosine_similarity(features, self.model.anchors)
        loss = functional.cross_entropy(
            similarities / settings.temperature, labels, reduction="sum"
        )
        return settings.contrast_weight * loss
