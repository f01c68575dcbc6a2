"""A backbone and a head that classify an image and produce class activation maps."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from napari_srma.core.errors import InputError
from napari_srma.models.networks.backbones import (
    BackboneOutput,
    ResNet,
    Transformer,
    compute_receptive_radius,
)
from napari_srma.models.networks.dense import BaseDenseNetwork, Normalise
from napari_srma.models.networks.heads import (
    DeepMil,
    GradCamPlusPlus,
    HeadOutput,
    MaskHead,
    PixelCam,
    PoolingFunction,
    TsCam,
    pool_global_mean,
)
from napari_srma.models.networks.unet import UNet
from napari_srma.models.spec import CELL_PX, LocaliserSpec

_CAM_SCALE_MOMENTUM = 0.05
_DENSE_CAM_SCALE = 2.0
"""The CAM scale for dense models, which store none. It is typical of `colorectal`'s classes."""


class _ImageBackbone(nn.Sequential):
    """Maps uint8 `(batch, height, width, 3)` to a `BackboneOutput`."""

    def __init__(self, spec: LocaliserSpec) -> None:
        body: ResNet | Transformer | UNet
        if spec.architecture == "unet":
            body = UNet(spec.backbone)
            stride_px, margin_px = body.stride_px, body.receptive_radius_px
        elif spec.architecture == "tscam":
            body, stride_px, margin_px = Transformer(spec.backbone), 2 * CELL_PX, 0
        else:
            body = ResNet(spec.backbone)
            stride_px, margin_px = CELL_PX, compute_receptive_radius(body)
        super().__init__()
        self.normalise, self.body = Normalise(spec), body
        self.out_channels = body.out_channels
        self.stride_px, self.margin_px = stride_px, margin_px


class _DenseBackbone(nn.Module):
    def __init__(self, network: BaseDenseNetwork) -> None:
        super().__init__()
        self.body = network
        self.stride_px, self.margin_px = network.stride_px, network.margin_px

    def forward(self, rgb: Tensor) -> BackboneOutput:
        return BackboneOutput(self.body.extract_features(rgb))


class Localiser(nn.Module):
    typical: Tensor
    """Each class's mean CAM on training images of that class: the fixed scale of its heatmaps."""

    def __init__(
        self, backbone: _ImageBackbone | _DenseBackbone, head: nn.Module, class_count: int
    ) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head
        self.dropout = 0.0
        self.register_buffer("typical", torch.ones(class_count))

    @classmethod
    def from_spec(cls, spec: LocaliserSpec) -> "Localiser":
        backbone = _ImageBackbone(spec)
        channel_count, class_count = backbone.out_channels, len(spec.classes)
        head: nn.Module
        if spec.architecture == "deepmil":
            head = DeepMil(channel_count, class_count, spec.gated)
        elif spec.architecture == "unet":
            head = MaskHead(channel_count)
        else:
            head_types = {"gradcampp": GradCamPlusPlus, "tscam": TsCam, "pixelcam": PixelCam}
            head = head_types[spec.architecture](channel_count, class_count)
        return cls(backbone, head, class_count)

    @classmethod
    def from_dense_network(cls, network: nn.Module) -> "Localiser":
        """Wrap a dense network's linear classifier as a GradCAM++ head. Localisers pass through."""
        if isinstance(network, Localiser):
            return network
        if not isinstance(network, BaseDenseNetwork):
            raise InputError(
                "A patch classifier has no CAM. Use a heatmap or a dense tissue model."
            )
        classifier = network.classifier
        head = GradCamPlusPlus(classifier.in_channels, classifier.out_channels)
        head.classifier.load_state_dict(classifier.state_dict())
        localiser = cls(_DenseBackbone(network), head, classifier.out_channels)
        localiser.typical.fill_(_DENSE_CAM_SCALE)
        return localiser.eval()

    @property
    def timm_module(self) -> nn.Module:
        """The submodule that timm's pretrained weights load into."""
        body: nn.Module = self.backbone.body
        return getattr(body, "vit", getattr(body, "encoder", body))

    def run_head(
        self, features: BackboneOutput, pool: PoolingFunction = pool_global_mean
    ) -> HeadOutput:
        """Run the head, always in full precision: attention spans many orders of magnitude."""
        maps = functional.dropout2d(features.maps.float(), self.dropout, self.training)
        with torch.autocast(maps.device.type, enabled=False):
            return self.head(features._replace(maps=maps), pool)

    def forward(self, rgb: Tensor) -> HeadOutput:
        return self.run_head(self.backbone(rgb))

    @torch.no_grad()
    def update_cam_scale(self, cams: Tensor, class_masks: Tensor) -> None:
        """Update the running mean `typical` with `cams`, at the positions in `class_masks`."""
        position_counts = class_masks.sum(dim=(0, 2, 3))
        mean = (cams.relu() * class_masks).sum(dim=(0, 2, 3)) / position_counts.clamp(min=1)
        self.typical.lerp_(mean, _CAM_SCALE_MOMENTUM * (position_counts > 0))

    def normalise_cams(self, head_output: HeadOutput) -> Tensor:
        """Map CAMs to [0, 1] on a fixed scale, on which half of `typical` gives 0.5."""
        if head_output.pixel_logits is not None:
            return head_output.cams
        scale = self.typical.clamp(min=1e-6)[:, None, None]
        return 1 - 0.25 ** (head_output.cams.relu() / scale)
