"""The weakly supervised heads: from features to class scores and class activation maps."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from napari_srma.models.networks.backbones import BackboneOutput

PoolingFunction = Callable[[Tensor], Tensor]
"""Averages maps over the whole image, or over each position's neighbourhood."""

_ATTENTION_CHANNELS = 128
_INITIAL_CLASS_MAP_BIAS = 3


def pool_global_mean(maps: Tensor) -> Tensor:
    return maps.mean(dim=(-2, -1), keepdim=True)


def pool_local_mean(maps: Tensor, radius: int) -> Tensor:
    """Average over the square that extends `radius` positions around each position."""
    side = 2 * radius + 1
    row_means = functional.avg_pool2d(maps, (1, side), 1, (0, radius), count_include_pad=False)
    return functional.avg_pool2d(row_means, (side, 1), 1, (radius, 0), count_include_pad=False)


@dataclass(frozen=True)
class HeadOutput:
    """Every tensor has the shape `(batch, channel, row, column)`."""

    scores: Tensor
    """The class logits at each position."""
    cams: Tensor
    attention: Tensor | None = None
    """The pooling weight of each position. None means uniform weights."""
    pixel_logits: Tensor | None = None
    """Background and foreground logits, from a head that classifies pixels."""
    token_attention: Tensor | None = None
    """A transformer's attention, scaled to a mean of 1. It affects the CAMs, but not the logits."""

    def compute_logits(self, pool: PoolingFunction = pool_global_mean) -> Tensor:
        if self.attention is None:
            return pool(self.scores)
        return pool(self.attention * self.scores) / pool(self.attention).clamp(min=1e-30)


class GradCamPlusPlus(nn.Module):
    """Average pooling and a linear layer.

    The gradient of such a logit is the same at every position, so the weights of GradCAM++ reduce
    to w / (2 + w · mean A) for each positive class weight w, and need no backward pass.
    """

    def __init__(self, channel_count: int, class_count: int) -> None:
        super().__init__()
        self.classifier = nn.Conv2d(channel_count, class_count, 1)

    def forward(self, features: BackboneOutput, pool: PoolingFunction) -> HeadOutput:
        maps = features.maps
        mean = pool(maps.detach())
        cams = [
            (maps * (weight / (2 + weight * mean))).sum(dim=1)
            for weight in self.classifier.weight.relu()
        ]
        return HeadOutput(self.classifier(maps), torch.stack(cams, dim=1).relu())


class DeepMil(nn.Module):
    """Each class pools the features with its own attention, and has its own linear layer."""

    def __init__(self, channel_count: int, class_count: int, gated: bool) -> None:
        super().__init__()
        self.classifier = nn.Conv2d(channel_count, class_count, 1)
        self.hidden = nn.Conv2d(channel_count, _ATTENTION_CHANNELS, 1)
        self.gate = nn.Conv2d(channel_count, _ATTENTION_CHANNELS, 1) if gated else None
        self.attend = nn.Conv2d(_ATTENTION_CHANNELS, class_count, 1)
        # Non-uniform initial attention would train only the positions that it favours.
        nn.init.zeros_(self.attend.weight)

    def forward(self, features: BackboneOutput, pool: PoolingFunction) -> HeadOutput:
        hidden = self.hidden(features.maps).tanh()
        if self.gate is not None:
            hidden = hidden * self.gate(features.maps).sigmoid()
        scores = self.attend(hidden)
        # Scaled by the position count, so that uniform attention is 1 at any image size.
        attention = scores.flatten(2).softmax(dim=2).view(scores.shape) * scores[0, 0].numel()
        return HeadOutput(self.classifier(features.maps), attention, attention)


class TsCam(nn.Module):
    """Class maps from the patch tokens, times the class token's attention to them."""

    def __init__(self, channel_count: int, class_count: int) -> None:
        super().__init__()
        self.classifier = nn.Conv2d(channel_count, class_count, 3, padding=1)

    @torch.no_grad()
    def initialise_classifier(self) -> None:
        """Start every class map at the same positive constant.

        Training changes only the differences between class maps. Random initial weights would
        persist as noise, and a negative map would invert the attention.
        """
        self.classifier.weight.zero_()
        nn.init.constant_(self.classifier.get_parameter("bias"), _INITIAL_CLASS_MAP_BIAS)

    def forward(self, features: BackboneOutput, pool: PoolingFunction) -> HeadOutput:
        assert features.attention is not None
        scores = self.classifier(features.maps)
        cams = scores * features.attention * scores[0, 0].numel()
        relative_attention = features.attention / pool_global_mean(features.attention)
        return HeadOutput(scores, cams, token_attention=relative_attention)


class PixelCam(nn.Module):
    """An image classifier and, on the same features, a foreground classifier for pixels."""

    def __init__(self, channel_count: int, class_count: int) -> None:
        super().__init__()
        self.classifier = nn.Conv2d(channel_count, class_count, 1)
        self.pixels = nn.Conv2d(channel_count, 2, 1)

    def forward(self, features: BackboneOutput, pool: PoolingFunction) -> HeadOutput:
        scores, pixel_logits = self.classifier(features.maps), self.pixels(features.maps)
        foreground = pixel_logits.softmax(dim=1)[:, 1:]
        return HeadOutput(scores, foreground.expand_as(scores), pixel_logits=pixel_logits)


class MaskHead(nn.Module):
    """U-Net's output layer. Its single class is the foreground of the training masks."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.pixels = nn.Conv2d(channel_count, 2, 1)

    def forward(self, features: BackboneOutput, pool: PoolingFunction) -> HeadOutput:
        pixel_logits = self.pixels(features.maps)
        foreground = pixel_logits.softmax(dim=1)[:, 1:]
        return HeadOutput(torch.zeros_like(foreground), foreground, pixel_logits=pixel_logits)
