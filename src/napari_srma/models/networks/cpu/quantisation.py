"""Conversion of a ResNet to int8, from its batch-norm statistics alone.

Those describe all of the training data, so they predict the range of each channel better than
calibration images do, and the result depends on nothing but the model file.
"""

import math
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from napari_srma.models.networks.cpu.convolution import Convolution, Int8Convolution
from napari_srma.models.networks.cpu.resnet import Block, Stem, StreamingResNet

_MAX_ACTIVATION, _MAX_WEIGHT = 255, 127
_RANGE_SIGMAS = 6
_MIN_RELATIVE_RANGE = 0.05
"""A channel that was nearly constant in training still gets this fraction of the mean range."""
_PROJECTION_OFFSET, _PROJECTION_STEP = 128, 2.0
"""A projection's output is signed, so it is stored with an offset, in coarser steps."""


class _Distribution(NamedTuple):
    """A normal distribution for each channel."""

    mean: Tensor
    std: Tensor

    @classmethod
    def from_output(cls, convolution: Convolution) -> "_Distribution":
        return cls(convolution.output_mean, convolution.output_std)

    @property
    def upper_limit(self) -> Tensor:
        return self.mean + _RANGE_SIGMAS * self.std

    def compute_rectified_mean(self) -> Tensor:
        z = self.mean / self.std.clamp(min=1e-12)
        density = (-z.square() / 2).exp() / math.sqrt(2 * math.pi)
        return self.mean * torch.special.ndtr(z) + self.std * density


class _Encoding(NamedTuple):
    """The uint8 encoding of a map: each channel's step, and its expected mean value."""

    scale: Tensor
    mean: Tensor


@cache
def _has_saturating_kernels() -> bool:
    """Return whether sums of two products saturate at 16 bits, as they do without VNNI."""
    ones, zeros = torch.ones(16), torch.zeros(16)
    weight = torch.full((16, 16, 1, 1), _MAX_WEIGHT, dtype=torch.int8)
    probe = Int8Convolution(weight, zeros, 1, 0, False, zeros, ones, ones / (16 * _MAX_WEIGHT))
    return bool(probe(torch.full((1, 4, 4, 16), 200, dtype=torch.uint8)).min() < 200)


def _compute_scale(upper_limits: list[Tensor]) -> Tensor:
    ranges = torch.stack(upper_limits).amax(dim=0).relu()
    return ranges.clamp(min=_MIN_RELATIVE_RANGE * ranges.mean() + 1e-6) / _MAX_ACTIVATION


def _round_kernels(weight: Tensor) -> Tensor:
    """Round so that each kernel keeps its sum, since neighbouring inputs are nearly equal."""
    taps = weight.flatten(2).numpy()
    floors = np.floor(taps)
    fractions = taps - floors
    # The taps with the largest fractions round up. The appended threshold lets none do so.
    thresholds = np.sort(np.pad(fractions, [(0, 0), (0, 0), (0, 1)], constant_values=2))
    indices = taps.shape[2] - fractions.sum(axis=2, keepdims=True).round().astype(int)
    rounded = floors + (fractions >= np.take_along_axis(thresholds, indices, axis=2))
    return torch.from_numpy(rounded).reshape(weight.shape)


def _quantise_convolution(
    convolution: Convolution, inputs: _Encoding, output_scale: Tensor, max_weight: int = _MAX_WEIGHT
) -> Int8Convolution:
    weight = convolution.weight * inputs.scale[:, None, None]
    weight_scale = weight.abs().amax(dim=(1, 2, 3)).clamp(min=1e-12) / max_weight
    weight = weight / weight_scale[:, None, None, None]
    rounded = _round_kernels(weight).clamp(-max_weight, max_weight)
    mean_error = ((rounded - weight).sum(dim=(2, 3)) * (inputs.mean / inputs.scale)).sum(dim=1)
    return Int8Convolution(
        weight=rounded.to(torch.int8),
        bias=(convolution.bias - weight_scale * mean_error) / output_scale,
        stride=convolution.stride,
        padding=convolution.padding,
        has_relu=convolution.has_relu,
        output_mean=convolution.output_mean,
        output_std=convolution.output_std,
        weight_scale=weight_scale / output_scale,
    )


def _quantise_block(block: Block, inputs: _Encoding, output_scale: Tensor) -> Block:
    convolutions, hidden = [], inputs
    for convolution in block.convolutions[:-1]:
        output = _Distribution.from_output(convolution)
        scale = _compute_scale([output.upper_limit])
        convolutions.append(_quantise_convolution(convolution, hidden, scale))
        hidden = _Encoding(scale, output.compute_rectified_mean())
    last = _quantise_convolution(block.convolutions[-1], hidden, output_scale)
    if block.projection is None:
        return Block((*convolutions, last), projection=None)
    projection = _quantise_convolution(block.projection, inputs, output_scale * _PROJECTION_STEP)
    projection = replace(projection, bias=projection.bias + _PROJECTION_OFFSET)
    bias = last.bias - _PROJECTION_OFFSET * _PROJECTION_STEP
    last = replace(last, bias=bias, residual_scale=_PROJECTION_STEP)
    return Block((*convolutions, last), projection)


def _estimate_sums(stage: list[Block], inputs: _Distribution) -> list[_Distribution]:
    """Return the distribution of the stage's first residual, and then of each block's sum."""
    projection = stage[0].projection
    sums = [_Distribution.from_output(projection) if projection else inputs]
    for index, block in enumerate(stage):
        residual, branch = sums[-1], _Distribution.from_output(block.convolutions[-1])
        mean = residual.mean if projection and not index else residual.mean.relu()
        sums.append(_Distribution(mean + branch.mean, residual.std.hypot(branch.std)))
    return sums


def quantise_resnet(network: StreamingResNet) -> StreamingResNet:
    """Return the int8 version of the float `network`.

    Each channel has its own step, which is folded into the weights on both sides of it. The blocks
    of a stage share their steps, so that residuals are added as they are.
    """
    output = _Distribution.from_output(network.stem.convolution)
    stem_scale = _compute_scale([output.upper_limit])
    stages: list[list[Block]] = []
    scales = [stem_scale]
    for stage in network.stages:
        sums = _estimate_sums(stage, output)
        scale = _compute_scale([distribution.upper_limit for distribution in sums])
        if stage[0].projection is None:  # Only the first stage can lack one.
            scales[-1] = scale
        stages.append([])
        input_scale = scales[-1]
        for block, block_sum in zip(stage, sums[1:], strict=True):
            inputs = _Encoding(input_scale, output.compute_rectified_mean())
            stages[-1].append(_quantise_block(block, inputs, scale))
            output, input_scale = block_sum, scale
        scales.append(scale)

    # Other layers rarely come near saturation, but most pixel values are near 255.
    max_weight = _MAX_WEIGHT // 2 if _has_saturating_kernels() else _MAX_WEIGHT
    colour = network.stem.padding_colour
    pixels = _Encoding(torch.ones(3), colour)
    convolution = _quantise_convolution(network.stem.convolution, pixels, scales[0], max_weight)
    stem = Stem(convolution, colour.round().clamp(0, _MAX_ACTIVATION).byte())
    return StreamingResNet(stem, stages, scales[1:])
