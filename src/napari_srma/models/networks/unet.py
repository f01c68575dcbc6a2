"""U-Net's encoder and decoder, the fully supervised upper bound for localisation."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from napari_srma.models.networks.backbones import BackboneOutput, ResNet, compute_receptive_radius
from napari_srma.models.spec import BackboneName

_DECODER_CHANNELS = (256, 128, 64, 32, 16)


def _build_conv_layers(in_channels: int, out_channels: int) -> list[nn.Module]:
    return [
        nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(),
    ]


class UNet(nn.Module):
    out_channels = _DECODER_CHANNELS[-1]

    def __init__(self, backbone: BackboneName) -> None:
        super().__init__()
        self.encoder = ResNet(backbone, limit_stride=False)
        bottleneck_channels, *skip_channels = reversed(self.encoder.stage_channels)
        widths = _DECODER_CHANNELS[-len(self.encoder.stage_channels) :]
        self.decoder = nn.ModuleList(
            nn.Sequential(
                *_build_conv_layers(in_channels + skip_width, width),
                *_build_conv_layers(width, width),
            )
            for in_channels, skip_width, width in zip(
                (bottleneck_channels, *widths), (*skip_channels, 0), widths, strict=False
            )
        )
        self.stride_px = 2 ** len(widths)
        self.receptive_radius_px = compute_receptive_radius(self.encoder) + 3 * self.stride_px

    def forward(self, inputs: Tensor) -> BackboneOutput:
        *skips, features = self.encoder.extract_stage_outputs(inputs)
        for block in self.decoder:
            features = functional.interpolate(features, scale_factor=2)
            features = block(torch.cat([features, skips.pop()], dim=1) if skips else features)
        return BackboneOutput(features)
