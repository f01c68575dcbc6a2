"""A ResNet that streams an image through its layers in horizontal bands.

Each layer keeps the last rows of its input for the next band, so no row is computed twice. The
maps stay small enough for the allocator to reuse; those of a whole tile would be paged in anew
for every layer, which can take as long as the convolutions.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from napari_srma.models.networks.cpu.convolution import Convolution

_BAND_BYTES = 2**21
"""The approximate size of a band after the stem."""
_BAND_STEP_PX = 32
_STEM_STRIDE, _STEM_RADIUS_PX = 4, 5
_STEM_BAND_ROWS = _BAND_STEP_PX // _STEM_STRIDE
_PLAIN_LAYER_TYPES = {nn.BatchNorm2d, nn.Identity, nn.ReLU}


class RowQueue:
    """A first-in, first-out queue of the rows of maps `(batch, row, column, channel)`."""

    def __init__(self) -> None:
        self._bands: list[Tensor] = []

    def __len__(self) -> int:
        return sum(band.shape[1] for band in self._bands)

    def push(self, band: Tensor) -> None:
        self._bands.append(band)

    def pop(self, row_count: int, lookahead: int = 0) -> Tensor:
        """Remove `row_count` rows, and return a copy of them and of `lookahead` further rows."""
        rows = torch.cat(self._bands, dim=1)
        self._bands = [rows[:, row_count:].clone()]
        return rows[:, : row_count + lookahead]


def _pop_input_rows(
    convolution: Convolution, queue: RowQueue, band: Tensor, is_last: bool
) -> Tensor:
    """Push `band`, and return the rows for every output row that is now computable."""
    padding, stride = convolution.padding, convolution.stride
    zeros = band.new_zeros(len(band), padding, *band.shape[2:])
    if not queue:
        queue.push(zeros)
    queue.push(band)
    if is_last:
        queue.push(zeros)
    lookahead = 2 * padding + 1 - stride
    return queue.pop((len(queue) - lookahead) // stride * stride, lookahead)


@dataclass(frozen=True, eq=False)
class Block:
    """A residual block. Without a `projection`, its input is the residual."""

    convolutions: tuple[Convolution, ...]
    projection: Convolution | None

    def run_band(self, band: Tensor, queues: dict[object, RowQueue], is_last: bool) -> Tensor:
        queues[self].push(band)
        for convolution in self.convolutions:
            if convolution.padding:
                band = _pop_input_rows(convolution, queues[convolution], band, is_last)
            if convolution is not self.convolutions[-1]:
                band = convolution(band)
        row_count = band.shape[1] - 2 * convolution.padding
        if self.projection is None:
            return convolution(band, queues[self].pop(row_count))
        inputs = queues[self].pop(row_count * self.projection.stride)
        return convolution(band, self.projection(inputs))


@dataclass(frozen=True)
class Stem:
    """A 7 × 7 convolution of raw pixel values and a 3 × 3 max pooling, each of stride 2."""

    convolution: Convolution
    padding_colour: Tensor
    """The RGB value that is zero once normalised, in the convolution's input type."""

    def compute_rows(self, rgb: Tensor, start: int, stop: int) -> Tensor:
        """Return the output rows from `start` to `stop` for the whole image `rgb`."""
        batch_size, height, width, _ = rgb.shape
        top, bottom = _STEM_STRIDE * start - _STEM_RADIUS_PX, _STEM_STRIDE * stop + 2
        padded_width = width + -width % _STEM_STRIDE + _STEM_RADIUS_PX + 2
        padded = self.padding_colour.repeat(padded_width).repeat(batch_size, bottom - top, 1)
        padded = padded.unflatten(2, (padded_width, 3))
        rows = rgb[:, max(top, 0) : bottom]
        padded[:, max(-top, 0) :, _STEM_RADIUS_PX:][:, : rows.shape[1], :width] = rows
        maps = self.convolution(padded)
        # Positions outside the image are the pooling's padding.
        maps[:, : int(start == 0)] = 0
        maps[:, math.ceil(height / 2) - 2 * start + 1 :] = 0
        maps[:, :, 0] = 0
        maps[:, :, math.ceil(width / 2) + 1 :] = 0
        # max_pool2d is slower, since it also returns indices, and does not accept uint8.
        maps = torch.maximum(maps[:, :-1:2], maps[:, 1::2]).clamp_min_(maps[:, 2::2])
        return torch.maximum(maps[:, :, :-1:2], maps[:, :, 1::2]).clamp_min_(maps[:, :, 2::2])


@torch.no_grad()
def fold_batch_norm(layer: Any, norm: Any, has_relu: bool = True) -> Convolution:
    gain = norm.weight / (norm.running_var + norm.eps).sqrt()
    return Convolution(
        weight=layer.weight * gain[:, None, None, None],
        bias=norm.bias - gain * norm.running_mean,
        stride=layer.stride[0],
        padding=layer.padding[0],
        has_relu=has_relu,
        output_mean=norm.bias.detach(),
        output_std=gain.abs() * norm.running_var.sqrt(),
    )


def _convert_block(block: Any) -> Block:
    convolutions = tuple(
        fold_batch_norm(layer, norm)
        for layer, norm in pairwise(block.children())
        if isinstance(layer, nn.Conv2d)
    )
    if not isinstance(block.downsample, nn.Sequential):
        return Block(convolutions, projection=None)
    layer, norm = block.downsample
    return Block(convolutions, fold_batch_norm(layer, norm, has_relu=False))


def _list_stages(network: nn.Module) -> list[nn.Sequential]:
    return [
        stage
        for name, stage in network.named_children()
        if name.startswith("layer") and isinstance(stage, nn.Sequential)
    ]


def is_plain_resnet(network: Any) -> bool:
    """Return whether `network`, a ResNet with timm's layer names, can be streamed.

    Variants with grouped convolutions, attention, anti-aliasing or a deep stem cannot.
    """

    def is_plain_layer(name: str, layer: nn.Module) -> bool:
        if not isinstance(layer, nn.Conv2d):
            return type(layer) in _PLAIN_LAYER_TYPES or next(layer.children(), None) is not None
        side = 1 if "downsample" in name else layer.kernel_size[0]
        geometry = layer.kernel_size, layer.padding, layer.dilation, layer.groups
        return geometry == ((side, side), (side // 2, side // 2), (1, 1), 1)

    return (
        isinstance(network.conv1, nn.Conv2d)
        and network.conv1.weight.shape[1:] == (3, 7, 7)
        and type(network.bn1) is nn.BatchNorm2d
        and isinstance(network.maxpool, nn.MaxPool2d)
        and all(
            is_plain_layer(name, layer)
            for stage in _list_stages(network)
            for name, layer in stage.named_modules()
        )
    )


class StreamingResNet(nn.Module):
    """Maps RGB `(batch, height, width, 3)`, from 0 to 255, to the last stage's float32 maps."""

    def __init__(
        self, stem: Stem, stages: list[list[Block]], stage_scales: list[Tensor] | None = None
    ) -> None:
        """`stage_scales` convert each channel of a stage's uint8 output to its value."""
        super().__init__()
        self.stem, self.stages, self._stage_scales = stem, stages, stage_scales
        radius_px, stride_px = _STEM_RADIUS_PX, _STEM_STRIDE
        for block in (block for stage in stages for block in stage):
            for convolution in block.convolutions:
                radius_px += convolution.padding * stride_px
                stride_px *= convolution.stride
        self._min_band_px = radius_px + stride_px
        """Every layer gets at least one output row from a first band of this height."""

    @classmethod
    @torch.no_grad()
    def from_network(cls, network: Any, mean: Tensor, std: Tensor) -> Self:
        """Convert an `is_plain_resnet` network, whose input is `(rgb - mean) / std`."""
        convolution = fold_batch_norm(network.conv1, network.bn1)
        weight = convolution.weight / std[:, None, None]
        bias = convolution.bias - (weight.sum(dim=(2, 3)) * mean).sum(dim=1)
        stem = Stem(replace(convolution, weight=weight, bias=bias, padding=0), mean)
        return cls(stem, [list(map(_convert_block, stage)) for stage in _list_stages(network)])

    def _plan_bands(self, batch_size: int, height: int, width: int) -> list[int]:
        """Return the boundaries of the bands, in rows of the stem's output."""
        row_count = math.ceil(height / _STEM_STRIDE)
        if batch_size > 1:
            return [0, row_count]
        convolution = self.stem.convolution
        pixel_bytes = len(convolution.bias) * convolution.weight.element_size() / _STEM_STRIDE**2
        band_px = _BAND_BYTES / (pixel_bytes * width)
        first_rows, later_rows = (
            math.ceil(height_px / _BAND_STEP_PX) * _STEM_BAND_ROWS
            for height_px in (max(band_px, self._min_band_px), band_px)
        )
        return [0, *range(first_rows, row_count, later_rows), row_count]

    def iterate_bands(self, rgb: Tensor) -> Iterator[tuple[list[Tensor], bool]]:
        """Yield the next rows of each stage, for `dequantise_band`, and whether they are last."""
        boundaries = self._plan_bands(*rgb.shape[:3])
        row_count = boundaries[-1]
        queues: dict[object, RowQueue] = defaultdict(RowQueue)
        for start, stop in pairwise(boundaries):
            parts = [
                self.stem.compute_rows(rgb, top, min(top + _STEM_BAND_ROWS, stop))
                for top in range(start, stop, _STEM_BAND_ROWS)
            ]
            band, stage_bands = torch.cat(parts, dim=1), []
            for stage in self.stages:
                for block in stage:
                    band = block.run_band(band, queues, is_last=stop == row_count)
                stage_bands.append(band)
            yield stage_bands, stop == row_count

    def dequantise_band(self, band: Tensor, stage_index: int) -> Tensor:
        """Return a band of a stage as float32."""
        if self._stage_scales is None:
            return band
        return band.float().mul_(self._stage_scales[stage_index])

    def forward(self, rgb: Tensor) -> Tensor:
        bands = [stage_bands[-1] for stage_bands, _ in self.iterate_bands(rgb)]
        return self.dequantise_band(torch.cat(bands, dim=1), -1).permute(0, 3, 1, 2)
