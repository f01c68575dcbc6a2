"""Convolutions with a fused residual sum and ReLU, on maps `(batch, row, column, channel)`.

They pad only columns, because the caller supplies the rows above and below a band.
"""

from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import Tensor
from torch.nn import functional

_DILATION, _GROUPS = [1, 1], 1


@cache
def has_onednn_kernels() -> bool:
    """Return whether oneDNN has fast float and int8 convolutions here: on x86 with AVX2."""
    return torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx2"))


@dataclass(frozen=True, eq=False)
class Convolution:
    """A float32 convolution. Instances hash by identity."""

    weight: Tensor
    """Shape `(output channel, input channel, side, side)`."""
    bias: Tensor
    stride: int
    padding: int
    has_relu: bool
    output_mean: Tensor
    output_std: Tensor
    """Each output channel's statistics on the training data, before the residual and the ReLU."""

    @property
    def _geometry(self) -> tuple[list[int], list[int]]:
        return [0, self.padding], [self.stride] * 2

    @property
    def _activation(self) -> tuple[str, list[float], str]:
        return "relu" if self.has_relu else "none", [], ""

    @cached_property
    def _packed_weight(self) -> Tensor:
        weight = self.weight.contiguous(memory_format=torch.channels_last)
        input_shape = [1, weight.shape[1], 64, 64]  # Selects the layout for channels-last maps.
        return torch.ops.mkldnn._reorder_convolution_weight(
            weight, *self._geometry, _DILATION, _GROUPS, input_shape
        )

    def _convolve(self, inputs: Tensor, residual: Tensor | None) -> Tensor:
        padding, stride = self._geometry
        if not has_onednn_kernels():
            outputs = functional.conv2d(inputs, self.weight, self.bias, stride, padding)
            if residual is not None:
                outputs += residual
            return outputs.relu_() if self.has_relu else outputs
        arguments = inputs, self._packed_weight, self.bias, padding, stride, _DILATION, _GROUPS
        if residual is None:
            return torch.ops.mkldnn._convolution_pointwise(*arguments, *self._activation)
        return torch.ops.mkldnn._convolution_pointwise_.binary(
            residual, *arguments, "add", None, *self._activation
        )

    def __call__(self, inputs: Tensor, residual: Tensor | None = None) -> Tensor:
        """Convolve `inputs`, and add `residual`, which may be overwritten."""
        if residual is not None:
            residual = residual.permute(0, 3, 1, 2)
        return self._convolve(inputs.permute(0, 3, 1, 2), residual).permute(0, 2, 3, 1)


@dataclass(frozen=True, eq=False)
class Int8Convolution(Convolution):
    """Maps uint8 to uint8 with an int8 `weight`. `bias` is in units of the output."""

    weight_scale: Tensor
    """For each output channel, the factor from the integer sum to units of the output."""
    residual_scale: float = 1.0

    @cached_property
    def _packed_weight(self) -> Tensor:
        padding, stride = self._geometry
        input_shape = [1, self.weight.shape[1], 64, 64]
        return torch.ops.onednn.qconv_prepack(
            self.weight, self.weight_scale, 1.0, 0, stride, padding, _DILATION, _GROUPS, input_shape
        )

    def _convolve(self, inputs: Tensor, residual: Tensor | None) -> Tensor:
        padding, stride = self._geometry
        zero_points = torch.zeros(len(self.bias), dtype=torch.long)
        operands = inputs, 1.0, 0, self._packed_weight, self.weight_scale, zero_points
        options = self.bias, stride, padding, _DILATION, _GROUPS, 1.0, 0, None
        if residual is None:
            return torch.ops.onednn.qconv_pointwise(*operands, *options, *self._activation)
        return torch.ops.onednn.qconv2d_pointwise.binary(
            *operands, residual, *options, self.residual_scale, 0, "sum", None, *self._activation
        )
