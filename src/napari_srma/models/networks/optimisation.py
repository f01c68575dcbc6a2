"""Preparation of any network for inference at a given precision."""

import copy
from typing import Any

import torch
from torch import nn

from napari_srma.core.maps import Precision
from napari_srma.models.networks.backbones import ResNet
from napari_srma.models.networks.cpu.dense import StreamingDenseNetwork
from napari_srma.models.networks.cpu.quantisation import quantise_resnet
from napari_srma.models.networks.cpu.resnet import StreamingResNet, is_plain_resnet
from napari_srma.models.networks.dense import DenseNetwork, ResNetEncoder, fuse_batch_norms
from napari_srma.models.networks.localiser import Localiser
from napari_srma.models.networks.patch_classifiers import TimmClassifier


def _find_resnet(network: nn.Module) -> tuple[Any, Any] | None:
    """Return the module that holds `normalise` and the ResNet after it, if that can be streamed."""
    owner: Any
    resnet: Any
    match network:
        case ResNetEncoder():
            owner = resnet = network
        case Localiser() if isinstance(network.backbone.body, ResNet):
            owner, resnet = network.backbone, network.backbone.body
        case TimmClassifier(is_resnet=True):
            owner, resnet = network, network.timm
        case _:
            return None
    return (owner, resnet) if is_plain_resnet(resnet) else None


def supports_int8(network: nn.Module) -> bool:
    return _find_resnet(network) is not None


def _stream_network(network: nn.Module, is_int8: bool) -> nn.Module:
    """Return a copy of `network` in which a `StreamingResNet` replaces the ResNet's layers."""
    owner, resnet = _find_resnet(network)  # type: ignore[misc]
    encoder = StreamingResNet.from_network(resnet, owner.normalise.mean, owner.normalise.std)
    if is_int8:
        encoder = quantise_resnet(encoder)
    if isinstance(network, DenseNetwork):
        return StreamingDenseNetwork(network, encoder)
    replacements: dict[int, nn.Module] = {
        id(layer): nn.Identity()
        for name, layer in resnet.named_children()
        if name.startswith(("bn", "act", "maxpool", "layer"))
    }
    replacements |= {id(owner.normalise): nn.Identity(), id(resnet.conv1): encoder}
    return copy.deepcopy(network, memo=replacements).eval()


def optimise_network(network: nn.Module, device: torch.device, precision: Precision) -> Any:
    """Return a version of `network` for inference on `device`. `network` keeps its weights.

    A localiser's head stays in float32, since attention spans many orders of magnitude.
    """
    if device.type == "cpu" and precision in {"int8", "float32"} and supports_int8(network):
        return _stream_network(network.cpu(), is_int8=precision == "int8")
    # Only a ResNet's layers are known to run in declaration order, which fusing requires.
    is_fusable = not isinstance(network, TimmClassifier) or network.is_resnet
    optimised = fuse_batch_norms(network) if is_fusable else copy.deepcopy(network).eval()
    optimised.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    body = optimised.backbone if isinstance(optimised, Localiser) else optimised
    body.to(getattr(torch, precision))
    return optimised
