"""The dense network: three ResNet-18 stages and a small decoder.

It is implemented here, with timm's parameter names, because importing timm takes longer than
segmenting a biopsy.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from napari_srma.models.spec import CELL_PX, EMBEDDING_CELL_PX, ModelSpec

_FEATURE_COUNT = 128
_IDENTITY = nn.Identity()


class Normalise(nn.Module):
    """Maps uint8 `(batch, height, width, 3)` to standardised `(batch, 3, height, width)`."""

    mean: Tensor
    std: Tensor

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(spec.mean) * 255, persistent=False)
        self.register_buffer("std", torch.tensor(spec.std) * 255, persistent=False)

    def forward(self, rgb: Tensor) -> Tensor:
        # Broadcasting over whole rows is several times faster than over three channels.
        mean, std = self.mean.repeat(rgb.shape[2]), self.std.repeat(rgb.shape[2])
        rows = rgb.flatten(2).to(mean.dtype, copy=True).sub_(mean).div_(std)
        # Permuting leaves the pixels in channels-last order, the fastest on every device.
        return rows.view(rgb.shape).permute(0, 3, 1, 2)


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.downsample = (
            _build_projection(in_channels, out_channels, stride) if stride > 1 else nn.Identity()
        )

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.bn1(self.conv1(features)).relu_()
        return self.bn2(self.conv2(hidden)).add_(self.downsample(features)).relu_()


def _build_projection(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 1, stride, bias=False), nn.BatchNorm2d(out_channels)
    )


def build_stage(in_channels: int, out_channels: int, block_count: int) -> nn.Module:
    return nn.Sequential(
        *(
            _ResidualBlock(out_channels if index else in_channels, out_channels)
            for index in range(block_count)
        )
    )


class ResNetEncoder(nn.Module):
    """ResNet-18's stem and first three stages."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.normalise = Normalise(spec)
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.layer1 = build_stage(64, 64, spec.blocks[0])
        self.layer2 = build_stage(64, 128, spec.blocks[1])
        self.layer3 = build_stage(128, 256, spec.blocks[2])

    def _run_first_stage(self, rgb: Tensor) -> Tensor:
        return self.layer1(self.maxpool(self.bn1(self.conv1(self.normalise(rgb)))).relu_())

    def extract_stage_outputs(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs of the second stage (stride 8) and the third (stride 16)."""
        fine = self.layer2(self._run_first_stage(rgb))
        return fine, self.layer3(fine)


class DenseMaps(NamedTuple):
    """Consecutive rows of three maps `(batch, channel, row, column)`."""

    first_stage: Tensor
    second_stage: Tensor
    features: Tensor
    """The input of the classifier."""


def upsample_context(context: Tensor) -> Tensor:
    return functional.interpolate(context, scale_factor=2, mode="bilinear")


def _join_rows(bands: list[Tensor]) -> Tensor:
    return torch.cat(bands, dim=2) if len(bands) > 1 else bands[0]


class BaseDenseNetwork(nn.Module, ABC):
    """Maps uint8 `(batch, height, width, 3)` to logits `(batch, class, row, column)`."""

    cell_px = CELL_PX
    stride_px = 16
    """Inputs must start at, and span, a multiple of this."""
    margin_px: int
    classifier: nn.Conv2d

    @abstractmethod
    def iterate_maps(self, rgb: Tensor) -> Iterator[DenseMaps]:
        """Yield the maps in one or more bands, from the top down."""

    def extract_features(self, rgb: Tensor, head: Callable[[Tensor], Tensor] = _IDENTITY) -> Tensor:
        """Return the features, mapped by `head`, which must treat each cell separately."""
        return _join_rows([head(maps.features) for maps in self.iterate_maps(rgb)])

    def extract_descriptors(
        self,
        rgb: Tensor,
        rows: slice,
        columns: slice,
        column_stride: int = 1,
        head: Callable[[Tensor], Tensor] = _IDENTITY,
    ) -> tuple[Tensor, Tensor]:
        """Return `extract_features(rgb, head)`, and descriptors of squares of `EMBEDDING_CELL_PX`.

        The squares tile the cells `rows` × `columns`, and one column in `column_stride` is kept. A
        descriptor is the float32 mean output of the first stage, the second stage and the decoder.
        """
        side, scales = EMBEDDING_CELL_PX // CELL_PX, (2, 1, 1)
        outputs: list[Tensor] = []
        column_means: list[list[Tensor]] = [[] for _ in scales]
        for maps in self.iterate_maps(rgb):
            outputs.append(head(maps.features))
            # A band may end within a square, so rows are pooled afterwards.
            for bands, band, scale in zip(column_means, maps, scales, strict=True):
                band = band[..., columns.start * scale : columns.stop * scale].permute(0, 2, 3, 1)
                squares = band.unflatten(2, (-1, side * scale))[:, :, ::column_stride]
                bands.append(squares.mean(dim=3, dtype=torch.float32))
        means = [
            torch.cat(bands, dim=1)[:, rows.start * scale : rows.stop * scale]
            .unflatten(1, (-1, side * scale))
            .mean(dim=2)
            for bands, scale in zip(column_means, scales, strict=True)
        ]
        return _join_rows(outputs), torch.cat(means, dim=3).permute(0, 3, 1, 2)

    def embed_and_classify(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        """Return the embedding and the logits of each square of `EMBEDDING_CELL_PX`.

        The decoder maps any input close to some class, so the second stage's features are included.
        """
        _, *stage_bands = zip(*self.iterate_maps(rgb), strict=True)
        texture, features = (
            functional.avg_pool2d(_join_rows(list(bands)), EMBEDDING_CELL_PX // CELL_PX)
            for bands in stage_bands
        )
        unit_parts = [functional.normalize(part.float()) for part in (texture, features)]
        return torch.cat(unit_parts, dim=1), self.classifier(features)

    def forward(self, rgb: Tensor) -> Tensor:
        return self.extract_features(rgb, self.classifier)


class DenseNetwork(ResNetEncoder, BaseDenseNetwork):
    """The network that is trained and stored."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.detail = _build_projection(128, _FEATURE_COUNT)
        self.context = _build_projection(256, _FEATURE_COUNT)
        self.classifier = nn.Conv2d(_FEATURE_COUNT, len(spec.classes), 1)
        self.margin_px = self._compute_margin(spec.blocks)

    def _compute_margin(self, blocks: tuple[int, ...]) -> int:
        """Return the distance in pixels beyond which no input affects a cell."""
        radius = 5 + 8 * blocks[0] + (16 * blocks[1] - 4) + (32 * blocks[2] - 8) + self.stride_px
        return math.ceil(radius / self.stride_px) * self.stride_px

    def iterate_maps(self, rgb: Tensor) -> Iterator[DenseMaps]:
        first = self._run_first_stage(rgb)
        fine = self.layer2(first)
        context = upsample_context(self.context(self.layer3(fine)))
        yield DenseMaps(first, fine, self.detail(fine).add_(context).relu_())


def fuse_batch_norms[Network: nn.Module](network: Network) -> Network:
    """Return a copy for inference, with each batch norm folded into the convolution before it."""
    network = copy.deepcopy(network).eval()
    for parent in list(network.modules()):
        for (name, layer), (next_name, next_layer) in pairwise(parent.named_children()):
            if isinstance(layer, nn.Conv2d) and type(next_layer) is nn.BatchNorm2d:
                setattr(parent, name, fuse_conv_bn_eval(layer, next_layer))
                setattr(parent, next_name, nn.Identity())
    return network
