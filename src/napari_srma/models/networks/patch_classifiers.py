"""Networks that classify one patch at a time.

They were trained only on zero-padded patches, so running them densely would change their outputs.
"""

import inspect
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor, nn

from napari_srma.core.errors import InputError
from napari_srma.core.extras import require_extra
from napari_srma.models.networks.backbones import create_timm_model
from napari_srma.models.networks.dense import Normalise, ResNetEncoder, build_stage
from napari_srma.models.spec import ModelSpec, TimmSpec

EMBEDDING_SIZE = 128
_MIN_STAINED_FRACTION = 0.05
_STAIN_THRESHOLD = 205
"""Macenko's method estimates the stains from pixels below this value in every channel."""


def normalise_macenko(rgb: np.ndarray) -> np.ndarray:
    """Stain-normalise a uint8 RGB patch. A patch with too little stain is returned unchanged."""
    require_extra("macenko", "Macenko stain normalisation")
    from torchstain.numpy.normalizers import NumpyMacenkoNormalizer

    stained_pixels = rgb[rgb.max(axis=2) < _STAIN_THRESHOLD]
    if (
        stained_pixels.size < _MIN_STAINED_FRACTION * rgb.size
        or not np.ptp(stained_pixels, axis=0).all()
    ):
        return rgb
    with np.errstate(all="ignore"):
        return NumpyMacenkoNormalizer().normalize(rgb, stains=False)[0]


class PatchNetwork(nn.Module, ABC):
    """Maps RGB `(batch, height, width, 3)`, from 0 to 255, to logits `(batch, class)`."""

    @abstractmethod
    def embed_and_classify(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        """Return the classifier's input features and its logits."""


class SrmaNetwork(ResNetEncoder, PatchNetwork):
    """The SRMA classifier, with the parameter names of the published checkpoints."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        has_fourth_stage = len(spec.blocks) == 4
        self.layer4 = build_stage(256, 512, spec.blocks[3]) if has_fourth_stage else nn.Identity()
        feature_count = 512 if has_fourth_stage else 256
        self.fc = nn.Sequential(
            nn.Linear(feature_count, feature_count),
            nn.ReLU(),
            nn.Linear(feature_count, EMBEDDING_SIZE),
            nn.Linear(EMBEDDING_SIZE, len(spec.classes)),
        )

    @property
    def classifier(self) -> nn.Module:
        return self.fc[3]

    def extract_features(self, rgb: Tensor) -> Tensor:
        return self.fc[:3](self.layer4(self.extract_stage_outputs(rgb)[1]).mean(dim=(2, 3)))

    def embed_and_classify(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        features = self.extract_features(rgb)
        return features, self.classifier(features)

    def forward(self, rgb: Tensor) -> Tensor:
        return self.embed_and_classify(rgb)[1]


class TimmClassifier(PatchNetwork):
    def __init__(self, spec: TimmSpec) -> None:
        super().__init__()
        self.normalise = Normalise(spec)
        options = spec.timm.arguments | {"num_classes": len(spec.classes)}
        # As in timm, a network that is built for one input size takes it from the configuration.
        if not spec.timm.has_dynamic_size:
            options["pretrained_cfg_overlay"] = {"input_size": (3, spec.patch_px, spec.patch_px)}
        try:
            self.timm = create_timm_model(spec.timm.name, **options)
        except Exception as error:  # Each architecture checks its arguments in its own way.
            raise InputError(
                f"timm cannot build '{spec.timm.name}' ({error}). Update timm, or use another."
            ) from error
        self.is_resnet = type(self.timm).__name__ == "ResNet"
        self._architecture_name = spec.timm.name
        self.register_load_state_dict_pre_hook(TimmClassifier._convert_weights)

    def _find_mismatched_keys(self, weights: dict[str, Tensor]) -> list[str]:
        shapes, expected_shapes = (
            {key: tensor.shape for key, tensor in tensors.items() if "num_batches" not in key}
            for tensors in (weights, self.timm.state_dict())
        )
        return [
            key for key in expected_shapes | shapes if shapes.get(key) != expected_shapes.get(key)
        ]

    def _convert_weights(self, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
        """Convert the layer names and shapes of older timm versions and torchvision, in place."""
        prefix += "timm."
        keys = [key for key in state_dict if key.startswith(prefix)]
        weights = {key.removeprefix(prefix): state_dict.pop(key) for key in keys}
        module: Any = inspect.getmodule(type(self.timm))
        if self._find_mismatched_keys(weights):
            with suppress(Exception):  # The mismatch is reported below, whatever timm raises.
                if hasattr(module, "checkpoint_filter_fn"):
                    weights = module.checkpoint_filter_fn(dict(weights), self.timm)
                else:
                    weights = module._filter_fn(dict(weights))
        if mismatched_keys := self._find_mismatched_keys(weights):
            raise InputError(
                f"The model's weights do not fit its network and classes: {len(mismatched_keys)} "
                f"tensors, such as {mismatched_keys[0]}, differ from those of timm's "
                f"'{self._architecture_name}'. Check the architecture, the input size and the "
                "class names in its config.json."
            )
        state_dict.update({prefix + key: tensor for key, tensor in weights.items()})

    def embed_and_classify(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        maps = self.timm.forward_features(self.normalise(rgb))
        features = self.timm.forward_head(maps, pre_logits=True).flatten(1)
        return features, self.timm.forward_head(maps)

    def forward(self, rgb: Tensor) -> Tensor:
        return self.timm(self.normalise(rgb))
