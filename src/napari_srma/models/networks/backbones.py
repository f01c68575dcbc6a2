"""timm's ResNets and DeiT, truncated and adapted to return feature maps."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from napari_srma.core.errors import InputError
from napari_srma.models.devices import prevent_triton_conflict
from napari_srma.models.spec import BACKBONES, BackboneName


class BackboneOutput(NamedTuple):
    maps: Tensor
    """Shape `(batch, channel, row, column)`."""
    attention: Tensor | None = None
    """A transformer's attention from its class token to each position."""


def create_timm_model(name: str, num_classes: int = 0, **options: Any) -> Any:
    prevent_triton_conflict()
    import timm

    return timm.create_model(name, num_classes=num_classes, **options)


def load_timm_weights(network: nn.Module, name: str) -> None:
    """Load timm's pretrained weights `name` into the matching layers of `network`."""
    try:
        weights = create_timm_model(name, pretrained=True).state_dict()
        unexpected_keys = network.load_state_dict(weights, strict=False).unexpected_keys
        if len(unexpected_keys) == len(weights):
            raise ValueError("they are for another kind of network")
    except Exception as error:  # The hub client has many error types of its own.
        raise InputError(
            f"Cannot start from the weights '{name}' ({error}). "
            "They are downloaded once, so check the name and the network."
        ) from error


def compute_receptive_radius(network: nn.Module) -> int:
    """Return the receptive field's radius, in pixels, of a chain of convolutions and poolings."""
    radius, total_stride = 0, 1
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Conv2d | nn.MaxPool2d) and "downsample" not in name:
            radius += int(torch.tensor(layer.kernel_size).max()) // 2 * total_stride
            total_stride *= int(torch.tensor(layer.stride).max())
    return radius


class ResNet(nn.Module):
    """A truncated ResNet with timm's parameter names. `limit_stride` caps its stride at 8."""

    def __init__(self, backbone: BackboneName, limit_stride: bool = True) -> None:
        super().__init__()
        timm_name, blocks = BACKBONES[backbone]
        full_network = create_timm_model(timm_name)
        for name in ("conv1", "bn1", "act1", "maxpool"):
            self.add_module(name, full_network.get_submodule(name))
        for stage_number, block_count in enumerate(blocks, start=1):
            stage_blocks = list(full_network.get_submodule(f"layer{stage_number}").children())
            stage = nn.Sequential(*stage_blocks[:block_count])
            self.add_module(f"layer{stage_number}", stage)
            for layer in stage.modules():
                if limit_stride and stage_number > 2 and isinstance(layer, nn.Conv2d):
                    layer.stride = (1, 1)
        feature_info = list(full_network.feature_info)[: len(blocks) + 1]
        self.stage_channels = [level["num_chs"] for level in feature_info]
        self.out_channels: int = self.stage_channels[-1]

    def extract_stage_outputs(self, inputs: Tensor) -> list[Tensor]:
        """Return the output of the stem and of each stage."""
        stage_outputs, features = [], inputs
        for name, layer in self.named_children():
            features = layer(features)
            if name.startswith(("act", "layer")):
                stage_outputs.append(features)
        return stage_outputs

    def forward(self, inputs: Tensor) -> BackboneOutput:
        for layer in self.children():
            inputs = layer(inputs)
        return BackboneOutput(inputs)


class Transformer(nn.Module):
    def __init__(self, backbone: BackboneName) -> None:
        super().__init__()
        timm_name, (depth,) = BACKBONES[backbone]
        self.vit = create_timm_model(timm_name, depth=depth, dynamic_img_size=True)
        self.out_channels: int = self.vit.embed_dim

    def forward(self, inputs: Tensor) -> BackboneOutput:
        vit = self.vit
        patches = vit.patch_embed(inputs)
        tokens = vit._pos_embed(patches)
        attention = tokens.new_zeros(tokens.shape[:2], dtype=torch.float32)
        for block in vit.blocks:
            attention = attention + _compute_class_token_attention(block.attn, block.norm1(tokens))
            tokens = block(tokens)
        maps = vit.norm(tokens)[:, 1:].reshape(patches.shape).permute(0, 3, 1, 2)
        return BackboneOutput(maps, attention[:, 1:].reshape_as(maps[:, :1]))


def _compute_class_token_attention(layer: Any, tokens: Tensor) -> Tensor:
    """Recompute the class token's attention, averaged over heads. Fused kernels omit it."""
    query_weights, key_weights, _ = layer.qkv.weight.unflatten(0, (3, layer.num_heads, -1))
    query_bias = layer.qkv.bias.unflatten(0, (3, layer.num_heads, -1))[0]
    query = torch.einsum("hkd,bd->bhk", query_weights, tokens[:, 0]) + query_bias
    # The keys' bias adds the same to every score, so it drops out of the softmax.
    scores = torch.einsum("bhk,hkd->bhd", query, key_weights) @ tokens.transpose(1, 2)
    return (scores * layer.scale).softmax(dim=-1).mean(dim=1)
