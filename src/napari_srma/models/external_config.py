"""The `config.json` of a timm or WSInfer patch classifier."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from napari_srma.core.classes import ClassSet
from napari_srma.core.errors import InputError
from napari_srma.core.text import format_validation_error
from napari_srma.models.spec import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    MAX_CLASSES,
    TimmArchitecture,
    TimmSpec,
)

KATHER_CLASS_CODES = "ADI", "BACK", "DEB", "LYM", "MUC", "MUS", "NORM", "STR", "TUM"
_KATHER_PATCH_UM = 112
_WSINFER_KEYS = {"patch_size_pixels", "spacing_um_px"}

ArchitectureName = Annotated[str, AfterValidator(lambda name: name.partition(".")[0])]
"""timm's name without the tag of its pretrained weights, such as ".a1_in1k"."""
Mean = tuple[float, float, float]
StandardDeviation = tuple[PositiveFloat, PositiveFloat, PositiveFloat]


def _parse_classes(names: Sequence[str], key: str) -> ClassSet:
    """Return one class per output. Synonyms are rejected, as merging them would shift indices."""
    if not 2 <= len(names) <= MAX_CLASSES or not all(name.strip() for name in names):
        raise ValueError(f'"{key}" must name each output in order, for 2 to {MAX_CLASSES} classes')
    classes = ClassSet.from_names(names)
    for index, name in enumerate(names):
        if classes.members[index : index + 1] != (classes.find_class(name),):
            raise ValueError(f"the label '{name}' means the same as an earlier one; rename it")
    return classes


def _get_square_side(size: int | Sequence[int]) -> int:
    sides = {size} if isinstance(size, int) else set(size)
    if len(sides) != 1:
        raise ValueError("its input is not a square RGB image")
    return sides.pop()


class _TimmInputConfig(BaseModel, allow_inf_nan=False):
    input_size: tuple[int, PositiveInt, PositiveInt] = (3, 224, 224)
    mean: Mean = IMAGENET_MEAN
    std: StandardDeviation = IMAGENET_STD
    label_names: list[str] | dict[int, str] | None = Field(
        None, validation_alias=AliasChoices("label_names", "labels", "id2label")
    )


class _TimmConfig(_TimmInputConfig):
    """Files from early timm versions have the input fields at top level."""

    architecture: ArchitectureName
    global_pool: str | None = None
    model_args: dict[str, Any] | None = None
    pretrained_cfg: _TimmInputConfig | None = None

    def build_spec(self) -> TimmSpec:
        input_config = self.pretrained_cfg or self
        names = self.label_names or input_config.label_names or []
        if isinstance(names, dict):
            names = [names.get(index, "") for index in range(max(names, default=-1) + 1)]
        classes = _parse_classes(names, "label_names")
        pooling = {"global_pool": self.global_pool} if self.global_pool else {}
        timm = TimmArchitecture(name=self.architecture, arguments=pooling | (self.model_args or {}))
        channel_count, *size = input_config.input_size
        if channel_count != 3:
            raise ValueError("its input is not a square RGB image")
        fixed_size = None if timm.has_dynamic_size else timm.arguments.get("img_size")
        patch_px = _get_square_side(fixed_size or size)
        has_kather_classes = set(classes.codes) == set(KATHER_CLASS_CODES)
        return TimmSpec(
            timm=timm,
            classes=classes,
            mpp=_KATHER_PATCH_UM / patch_px if has_kather_classes else None,
            patch_px=patch_px,
            mean=input_config.mean,
            std=input_config.std,
        )


class _ResizeArguments(BaseModel):
    size: PositiveInt | list[PositiveInt]


class _NormalizeArguments(BaseModel, allow_inf_nan=False):
    mean: Mean | tuple[float]
    std: StandardDeviation | tuple[PositiveFloat]


class _WsinferTransform(BaseModel):
    name: Literal["Resize", "ToTensor", "Normalize"]
    arguments: dict[str, Any] | None = None


class _WsinferConfig(BaseModel, allow_inf_nan=False):
    """Version 1.0 of WSInfer's schema. Each transform is the torchvision class of that name."""

    architecture: ArchitectureName
    class_names: list[str]
    patch_size_pixels: PositiveInt
    spacing_um_px: PositiveFloat
    transform: list[_WsinferTransform]

    def build_spec(self) -> TimmSpec:
        patch_px = self.patch_size_pixels
        mean, std = np.zeros(3), np.ones(3)
        for transform in self.transform:
            if transform.name == "Resize":
                size = _ResizeArguments.model_validate(transform.arguments).size
                patch_px = _get_square_side(size)
            elif transform.name == "Normalize":
                arguments = _NormalizeArguments.model_validate(transform.arguments)
                mean, std = mean + std * arguments.mean, std * arguments.std
        return TimmSpec(
            timm=TimmArchitecture(name=self.architecture),
            classes=_parse_classes(self.class_names, "class_names"),
            # Reading at this resolution gives the resized patch.
            mpp=self.spacing_um_px * self.patch_size_pixels / patch_px,
            patch_px=patch_px,
            mean=mean.tolist(),
            std=std.tolist(),
        )


def read_config_spec(file: Path) -> TimmSpec:
    """Read the `config.json` at `file`. Raises `InputError` if its model cannot be used."""
    program = "timm"
    try:
        content = json.loads(file.read_bytes())
        if isinstance(content, dict) and content.keys() & _WSINFER_KEYS:
            program = "WSInfer"
            return _WsinferConfig.model_validate(content).build_spec()
        return _TimmConfig.model_validate(content).build_spec()
    except (OSError, ValueError, TypeError) as error:
        cause = format_validation_error(error) if isinstance(error, ValidationError) else error
        raise InputError(
            f"{file} does not describe a {program} classifier that can be used ({cause}). "
            f"Give a directory with {program}'s config.json and model.safetensors."
        ) from error
