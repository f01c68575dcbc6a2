"""Settings that the panels, the command line and the API share. Imports no torch."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from napari_srma.core.settings import DEFAULT_THRESHOLD, PrecisionSetting, Settings
from napari_srma.core.slide_frame import CoordinateOrigin
from napari_srma.models.spec import DEFAULT_CAM_MODEL, DEFAULT_MODEL

DEFAULT_DEVICE = "auto"

TilePx = Annotated[
    int,
    Field(
        ge=64,
        le=8192,
        description="The longest side of a tile. It changes speed and memory, not the result.",
    ),
]
AllowUnsuitable = Annotated[
    bool, Field(description="Run even on an image that is not H&E, and mark it for review.")
]


class _RunSettings(Settings):
    mpp: float | None = Field(None, description="µm per pixel, in place of what the file says.")
    device: str = Field(DEFAULT_DEVICE, description="auto, cpu, mps, cuda or cuda:N.")
    precision: PrecisionSetting = Field(
        "auto",
        description="auto lets a CPU use faster arithmetic where that is accurate; float does not.",
        exclude_if=lambda precision: precision == "auto",  # Records of 0.4.0 lack the field.
    )


class ModelSettings(_RunSettings):
    model: str | Path = Field(
        DEFAULT_MODEL,
        description="A bundled or kept model, a file, a timm directory or hf-hub:owner/name.",
    )
    model_mpp: PositiveFloat | None = Field(
        None, description="The µm per pixel that a patch classifier was trained at."
    )


class SlideSettings(ModelSettings):
    stride: PositiveInt | None = Field(
        None,
        description="Model pixels between a patch classifier's patches; half a patch if unset.",
    )
    tile_px: TilePx = 3072


class SegmentSettings(SlideSettings):
    smooth: bool = Field(True, description="Smooth the map along the image's edges (CRF).")
    allow_unsuitable: AllowUnsuitable = False


class EmbedSettings(SlideSettings):
    source: Path | None = Field(None, description="A directory of labelled patches.")
    source_mpp: PositiveFloat | None = Field(None, description="The µm per pixel of `source`.")
    points: int = Field(1000, ge=1, le=20_000, description="The maximum points per domain.")
    seed: int = Field(0, ge=0)


class CamSettings(_RunSettings):
    models: tuple[str | Path, ...] = Field(
        (DEFAULT_CAM_MODEL,),
        min_length=1,
        description="Bundled names or model files, one or several.",
    )
    target: str | None = Field(None, description="The class to show; tumour unless named.")
    threshold: float = Field(
        DEFAULT_THRESHOLD, gt=0, le=1, description="The heat from which tissue is marked."
    )
    model_mpp: PositiveFloat | None = Field(
        None, description="The µm per pixel of a model that was trained without a resolution."
    )
    tile_px: TilePx = 1280
    allow_unsuitable: AllowUnsuitable = False


class EvaluateSettings(Settings):
    matches: dict[str, str] = Field({}, description='Name in the truth: class, or "ignore".')
    mask_codes: dict[str, str] = Field({}, description="A mask's value: its name.")
    target: str | None = Field(None, description="The class for PxAP; tumour unless named.")
    origin: CoordinateOrigin | None = Field(
        None, description="Where the truth counts from on a slide with scan bounds."
    )
    unannotated_negative: bool = Field(
        False, description="Score unannotated area as negative, for tumour-only annotations."
    )
    complex_stroma: bool = Field(
        False, description="Relabel true stroma within 500 µm of tumour as complex stroma."
    )
