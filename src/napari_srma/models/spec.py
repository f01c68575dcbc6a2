"""Model specifications: a model file's metadata, one class per family. Imports no torch."""

import re
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from safetensors import SafetensorError, safe_open

from napari_srma.core.classes import ClassSet
from napari_srma.core.errors import InputError

METADATA_KEY = "napari-srma"
CELL_PX = 8
"""The side, in model pixels, of one output cell of a dense model or a localiser."""
EMBEDDING_CELL_PX = 32
"""The side, in model pixels, of the square that a dense model gives one embedding."""
MAX_CLASSES = 254
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
DEFAULT_MODEL, DEFAULT_CAM_MODEL = "colorectal", "pixelcam"

BlockCount = Annotated[int, Field(ge=1, le=2)]
ModelMpp = Annotated[float, Field(ge=0.01, le=100)]
LocalisationMethod = Literal["deepmil", "gradcampp", "tscam", "pixelcam", "unet"]
BackboneName = Literal["resnet18-short", "resnet18", "resnet50", "deit-tiny-short", "deit-tiny"]

BACKBONES: dict[str, tuple[str, tuple[int, ...]]] = {
    "resnet18-short": ("resnet18.tv_in1k", (2, 2, 1)),
    "resnet18": ("resnet18.tv_in1k", (2, 2, 2, 2)),
    "resnet50": ("resnet50.tv_in1k", (3, 4, 6, 3)),
    "deit-tiny-short": ("deit_tiny_patch16_224.fb_in1k", (6,)),
    "deit-tiny": ("deit_tiny_patch16_224.fb_in1k", (12,)),
}
"""Each backbone's pretrained timm weights, and its block count per stage."""


def is_backbone_compatible(architecture: str, backbone: str) -> bool:
    """Return whether `backbone` fits the head: TS-CAM needs a transformer, the others a ResNet."""
    return backbone.startswith("deit") == (architecture == "tscam")


def _reject_file_argument(argument: str) -> str:
    if re.search("pretrained|checkpoint|cache", argument):
        raise ValueError("it would make timm load other files")
    return argument


class TimmArchitecture(BaseModel, frozen=True):
    """The name and keyword arguments for `timm.create_model`."""

    name: str = Field(pattern=r"^\w+$")
    arguments: dict[Annotated[str, AfterValidator(_reject_file_argument)], Any] = {}

    @property
    def has_dynamic_size(self) -> bool:
        """Whether `arguments` make a transformer accept sizes other than that of its weights."""
        is_dynamic = self.arguments.get("dynamic_img_size") or self.arguments.get("use_naflex")
        return bool(is_dynamic) or self.arguments.get("strict_img_size") is False


class ModelSpec(BaseModel):
    """The base of all specifications; construct a subclass.

    Format version 1 stores every field below for every family, so subclasses only narrow them.
    Code outside `models` and `inference.predictors` reads the capability attributes, such as
    `segments_tissue`, and does not compare `architecture`.
    """

    # Validators are built on first use, so that `--help` does not wait for them.
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    segments_tissue: ClassVar[bool] = True
    """Whether it gives every map cell a tissue class. If not, it only makes heatmaps."""
    is_patch_wise: ClassVar[bool] = False
    """Whether it must run on separate patches of `patch_px`, and not on arbitrary tiles."""
    max_upsampling: ClassVar[float] = 1.25
    """The largest ratio of a slide's µm per pixel to `mpp` that it accepts."""
    family_fields: ClassVar[frozenset[str]] = frozenset()
    """The family-specific fields that apply to it."""

    format_version: Literal[1] = 1
    architecture: str
    blocks: tuple[BlockCount, ...] = Field((2, 2, 2), min_length=3, max_length=4)
    """The residual block count of each ResNet-18 stage."""
    backbone: BackboneName | None = None
    gated: bool = False
    """Whether DeepMIL's attention is gated."""
    timm: TimmArchitecture | None = None
    macenko: bool = False
    """Whether each patch is stain-normalised before inference."""
    classes: ClassSet
    mpp: ModelMpp | None
    """The training resolution in µm per pixel, or None if it is unknown."""
    patch_px: int = Field(gt=0, le=8192)
    """The side, at `mpp`, that a patch of unknown resolution is resized to."""
    patch_stride_px: PositiveInt | None = None
    """The distance between patches on a slide. None means half of `patch_px`."""
    mean: tuple[float, float, float] = IMAGENET_MEAN
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = IMAGENET_STD
    heat_midpoint: float = Field(0.5, gt=0, lt=1, exclude_if=lambda midpoint: midpoint == 0.5)
    """The raw heat that a heatmap shows as 0.5, which calibrates the default threshold."""
    history: tuple[dict[str, Any], ...] = ()
    """One entry per training or adaptation run, oldest first."""

    @model_validator(mode="after")
    def _check_class_count(self) -> Self:
        if (class_count := len(self.classes.with_background())) > MAX_CLASSES:
            raise ValueError(f"a map holds at most {MAX_CLASSES} classes; got {class_count}")
        return self

    @model_validator(mode="after")
    def _check_timm_field(self) -> Self:
        if self.timm and self.architecture != "timm":
            raise ValueError(f"architecture={self.architecture!r} requires `timm` to be None")
        return self

    @property
    def has_class_scores(self) -> bool:
        """Whether it classifies its input. If not, it only predicts one foreground mask."""
        return True

    @property
    def has_pixel_classifier(self) -> bool:
        """Whether its heatmap comes from a foreground classifier, and not from a CAM."""
        return False

    @property
    def is_transformer(self) -> bool:
        """Whether its backbone is one of `BACKBONES`' transformers, which have no batch norm."""
        return False

    @property
    def cam_method(self) -> str:
        """The method name recorded with its heatmaps."""
        return self.architecture

    @property
    def stride_px(self) -> int:
        """The number that the sides of a whole input image must be multiples of."""
        return 16

    @property
    def cell_px(self) -> int:
        """The side of one map cell, in model pixels."""
        return CELL_PX

    @property
    def embedding_cell_px(self) -> int:
        """The side of the square that gets one embedding, in model pixels."""
        return EMBEDDING_CELL_PX

    @property
    def cell_um(self) -> float:
        return self.cell_px * self.required_mpp

    @property
    def required_mpp(self) -> float:
        """`mpp`. Raises `InputError` if it is unknown."""
        if self.mpp is None:
            raise InputError(
                "This model was trained without a resolution. Leave out the µm per pixel.",
                setting="mpp",
            )
        return self.mpp

    @property
    def sensitivity(self) -> float | None:
        """The tumour recall on validation data, if the last history entry records it."""
        return self.history[-1].get("kept", {}).get("sensitivity") if self.history else None

    def with_overrides(self, mpp: float | None, stride_px: int | None) -> Self:
        """Return a copy with the user's resolution and stride. Only patch classifiers take them."""
        if mpp or stride_px:
            raise InputError(
                "Only a patch classifier takes a stride or a model resolution. Leave them out."
            )
        return self

    def dump_applicable_fields(self) -> dict[str, Any]:
        """Return the fields as JSON values, without those that only other families use."""
        optional_fields = {"blocks", "timm", "macenko", "patch_stride_px"}
        optional_fields |= {"backbone", "gated", "heat_midpoint"}
        return self.model_dump(mode="json", exclude=optional_fields - self.family_fields)


class DenseSpec(ModelSpec):
    """A fully convolutional tissue model."""

    family_fields = frozenset({"blocks"})

    architecture: Literal["dense-resnet18"] = "dense-resnet18"
    blocks: tuple[BlockCount, ...] = Field((2, 2, 2), min_length=3, max_length=3)
    mpp: ModelMpp

    @property
    def cam_method(self) -> str:
        return "gradcampp"


class LocaliserSpec(ModelSpec):
    """A backbone with a localisation head. It makes heatmaps only."""

    segments_tissue = False
    family_fields = frozenset({"backbone", "gated", "heat_midpoint"})

    architecture: LocalisationMethod
    backbone: BackboneName
    patch_px: int = Field(gt=0, le=8192, multiple_of=32)

    @model_validator(mode="after")
    def _check_backbone(self) -> Self:
        if not is_backbone_compatible(self.architecture, self.backbone):
            raise ValueError(
                f"architecture={self.architecture!r} cannot use backbone={self.backbone!r}"
            )
        return self

    @property
    def has_class_scores(self) -> bool:
        return self.architecture != "unet"

    @property
    def has_pixel_classifier(self) -> bool:
        return self.architecture in {"pixelcam", "unet"}

    @property
    def is_transformer(self) -> bool:
        return self.architecture == "tscam"

    @property
    def stride_px(self) -> int:
        return 32 if self.architecture == "unet" else super().stride_px


class PatchClassifierSpec(ModelSpec):
    """The base of the networks that give one prediction per patch."""

    is_patch_wise = True
    max_upsampling = 1.5  # WSInfer runs its 0.39 µm/px models on 20× scans.
    family_fields = frozenset({"timm", "macenko", "patch_stride_px"})

    @property
    def cam_method(self) -> str:
        return "probability"

    @property
    def cell_px(self) -> int:
        return self.patch_stride_px or self.patch_px // 2

    @property
    def embedding_cell_px(self) -> int:
        return self.cell_px

    def with_overrides(self, mpp: float | None, stride_px: int | None) -> Self:
        if stride_px and stride_px > self.patch_px:
            raise InputError(
                f"A stride of {stride_px} px, over the model's {self.patch_px} px patches, would "
                "skip tissue. Use a smaller one."
            )
        return self.model_copy(
            update={"mpp": mpp or self.mpp, "patch_stride_px": stride_px or self.patch_stride_px}
        )


class SrmaSpec(PatchClassifierSpec):
    """The ResNet-18 patch classifier of SRMA and SRA."""

    family_fields = PatchClassifierSpec.family_fields | {"blocks"}

    architecture: Literal["srma"] = "srma"


class TimmSpec(PatchClassifierSpec):
    """A patch classifier that timm builds."""

    architecture: Literal["timm"] = "timm"
    timm: TimmArchitecture


@cache
def _get_spec_adapter() -> TypeAdapter[ModelSpec]:
    families = DenseSpec | LocaliserSpec | SrmaSpec | TimmSpec
    return TypeAdapter(Annotated[families, Field(discriminator="architecture")])


def read_spec(path: Path) -> ModelSpec:
    """Read the specification of the model file `path`. Raises `InputError` if it is invalid."""
    try:
        with safe_open(path, framework="numpy") as file:
            return _get_spec_adapter().validate_json((file.metadata() or {})[METADATA_KEY])
    except (SafetensorError, KeyError, OSError) as error:
        raise InputError(
            f"{path} is not a napari-srma model, or is damaged. "
            "Use a .safetensors file written by `napari-srma train`."
        ) from error
    except ValidationError as error:
        first_error = error.errors()[0]
        if first_error["type"].startswith("union_tag"):
            field_name = "architecture"
        else:  # The location starts with the discriminator's value.
            field_name = next(map(str, first_error["loc"][1:]), "its description")
        raise InputError(
            f"{path} is damaged or from a newer napari-srma (cannot read {field_name}). "
            "Update napari-srma."
        ) from error
