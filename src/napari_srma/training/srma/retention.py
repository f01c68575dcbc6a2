"""Dense training that preserves the distinctions of the original model that the labels lack."""

from typing import Any

import torch
from torch import Tensor, nn

from napari_srma.core.classes import ClassSet
from napari_srma.models.networks.dense import fuse_batch_norms
from napari_srma.models.serialization import Model
from napari_srma.training.losses import compute_label_set_loss
from napari_srma.training.supervised.method import SupervisedMethod, compute_self_training_loss


def build_class_matrix(old_classes: ClassSet, new_classes: ClassSet) -> Tensor:
    """Return floats (new class, old class): 1 where the old class is or is part of the new one."""
    matches = [new_classes.find_class(code) for code in old_classes.codes]
    return torch.tensor([[match == new for match in matches] for new in new_classes]).float()


class OriginalTeacher(nn.Module):
    """Maps uint8 RGB to the original model's probabilities (batch, new class, row, column)."""

    class_matrix: Tensor

    def __init__(self, original: Model, classes: ClassSet) -> None:
        super().__init__()
        self.classes, self.mpp = classes, original.spec.required_mpp
        self.network = fuse_batch_norms(original.network).to(memory_format=torch.channels_last)
        self.register_buffer("class_matrix", build_class_matrix(original.spec.classes, classes))

    @torch.no_grad()
    def forward(self, rgb: Tensor) -> Tensor:
        probabilities = self.network(rgb).float().softmax(dim=1)
        return torch.einsum("no,bohw->bnhw", self.class_matrix, probabilities).float()


class RetentionMethod(SupervisedMethod):
    """Where a label allows several classes, such as DEB+MUC, `teacher` decides among them."""

    def __init__(self, *arguments: Any, teacher: OriginalTeacher) -> None:
        super().__init__(*arguments)
        self._teacher = teacher

    def compute_loss(self, *batch: Tensor) -> Tensor:
        rgb, allowed, cell_weights, _ = batch
        logits = self.network(rgb)
        is_ignored = ~allowed.any(dim=1, keepdim=True)
        label_loss = compute_label_set_loss(logits, allowed | is_ignored, cell_weights=cell_weights)
        return label_loss + compute_self_training_loss(logits, allowed, self._teacher(rgb))
