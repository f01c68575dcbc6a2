"""A localiser wrapped as a fully convolutional network, with heatmaps on one fixed scale.

Normalising each patch to its own range would highlight healthy tissue. Instead, a cell's heat is
its normalised CAM times the class's probability in its neighbourhood.
"""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional

from napari_srma.models.networks.backbones import BackboneOutput
from napari_srma.models.networks.heads import pool_local_mean
from napari_srma.models.networks.localiser import Localiser
from napari_srma.models.spec import CELL_PX, ModelSpec

_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 8, 64


def _blend_windows(
    forward: Callable[[Tensor], Tensor], inputs: Tensor, side: int, downsample: int
) -> Tensor:
    """Run `forward` on half-overlapping squares of `inputs`, and blend them with a Hann window.

    `inputs` is `(channel, row, column)`, and `forward` reduces each side by `downsample`.
    """
    windows = inputs.unfold(1, side, side // 2).unfold(2, side, side // 2).permute(1, 2, 0, 3, 4)
    indices = torch.tensor(list(product(*map(range, windows.shape[:2]))))
    batch_size = _CPU_BATCH_SIZE if inputs.is_cpu else _GPU_BATCH_SIZE
    outputs = torch.cat([forward(windows[*batch.T]) for batch in indices.split(batch_size)])
    output_side = side // downsample
    positions = torch.arange(output_side, device=inputs.device) + 0.5
    hann = torch.sin(torch.pi * positions / output_side) ** 2
    # The appended channel of ones accumulates the total weight.
    weighted = torch.cat([outputs, torch.ones_like(outputs[:, :1])], dim=1) * hann * hann[:, None]
    output_shape = inputs.shape[1] // downsample, inputs.shape[2] // downsample
    sums = functional.fold(
        weighted.flatten(1).T, output_shape, output_side, stride=output_side // 2
    )
    return sums[:-1] / sums[-1]


class SlideCam(nn.Module):
    """Maps uint8 `(1, height, width, 3)` to `(1, 2, row, column)`: heat and local probability."""

    cell_px = CELL_PX

    def __init__(self, network: Localiser, spec: ModelSpec, class_index: int) -> None:
        super().__init__()
        self.network = network
        self._class_index = class_index
        self._architecture = spec.architecture
        self._heat_midpoint = spec.heat_midpoint
        self._window_px = spec.patch_px
        self._pooling_radius_px = spec.patch_px // 4
        if self._architecture in {"deepmil", "tscam"}:  # Attention is normalised per window.
            self.stride_px = self._window_px // 2
            self.margin_px = self.stride_px + network.backbone.margin_px
        else:
            self.stride_px = network.backbone.stride_px
            self.margin_px = network.backbone.margin_px + self._pooling_radius_px
        self.margin_px += -self.margin_px % CELL_PX

    def _compute_channels(self, features: BackboneOutput, feature_stride_px: int) -> Tensor:
        pool = partial(pool_local_mean, radius=self._pooling_radius_px // feature_stride_px)
        head_output = self.network.run_head(features, pool)
        probability = head_output.compute_logits(pool).softmax(dim=1)[:, self._class_index]
        heat = self.network.normalise_cams(head_output)[:, self._class_index] * probability
        # A shift of the log-odds, which keeps the ranking and maps `heat_midpoint` to 0.5.
        odds = self._heat_midpoint / (1 - self._heat_midpoint)
        heat = heat / (heat + odds * (1 - heat))
        return torch.stack([heat, probability], dim=1)

    def _run_on_pixel_windows(self, windows: Tensor) -> Tensor:
        backbone = self.network.backbone
        features = backbone(windows.permute(0, 2, 3, 1).contiguous())
        channels = self._compute_channels(features, backbone.stride_px)
        return functional.interpolate(channels, self._window_px // CELL_PX, mode="bilinear")

    def _run_on_feature_windows(self, windows: Tensor) -> Tensor:
        return self._compute_channels(BackboneOutput(windows), CELL_PX)

    def forward(self, rgb: Tensor) -> Tensor:
        if self._architecture == "tscam":
            image = rgb[0].permute(2, 0, 1)
            return _blend_windows(self._run_on_pixel_windows, image, self._window_px, CELL_PX)[None]
        features = self.network.backbone(rgb)
        if self._architecture == "deepmil":
            # Only the attention depends on the window, so the backbone runs once.
            side = self._window_px // CELL_PX
            return _blend_windows(self._run_on_feature_windows, features.maps[0], side, 1)[None]
        if self._architecture == "unet":
            features = BackboneOutput(functional.avg_pool2d(features.maps, CELL_PX))
        return self._compute_channels(features, CELL_PX)
