"""Settings and presets of localiser training."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat

from napari_srma.datasets.recipe import Preset, Recipe, check_preset
from napari_srma.models.spec import BackboneName, LocalisationMethod

SelectionRule = Literal["both", "b-cl", "b-loc", "last"]

SLIDE_MODEL_MPP = 1.4


class LocaliserSettings(Recipe):
    """Settings of `train_localiser`. Create them with `LocaliserSettings.of`."""

    method: LocalisationMethod
    backbone: BackboneName = Field(description="tscam takes a DeiT, and the others a ResNet.")
    gated: bool = Field(False, description="DeepMIL's gated attention.")
    pretrained: str | None = Field(
        None, description="A model file or timm weights, or '' for a random start. Unset: ImageNet."
    )
    seeds_from: str | None = Field(
        None, description="The model whose CAMs seed PixelCAM. Unset: train a DeepMIL first."
    )
    seeds: int = Field(ge=1, description="PixelCAM's seed pixels per class, image and step.")
    valid: Path | None = Field(
        None, description="A labelled directory for choosing the checkpoint."
    )
    select: SelectionRule = Field(
        "both",
        description="Keep the checkpoint with the best accuracy (b-cl), PxAP (b-loc), sum of the "
        "two (both), or the last.",
    )
    model_mpp: PositiveFloat | None = Field(
        None,
        description=f"The resolution to work at. Unset: {SLIDE_MODEL_MPP} with slides, and "
        "otherwise images are resized to image_px.",
    )
    image_px: int = Field(224, ge=32, multiple_of=32, description="The side of a whole image.")
    views: Literal["paper", "crops", "mosaics"] = Field(description="How samples are made.")
    view_px: int = Field(ge=32, multiple_of=32, description="The side of a sample.")
    batch: int = Field(ge=1, description="Samples per step.")
    steps: int | None = Field(None, ge=1, description="Training steps. They replace epochs.")
    epochs: int = Field(1000, ge=1, description="Passes over the images, where steps is unset.")
    optimiser: Literal["adamw", "sgd"]
    head_boost: PositiveFloat = Field(description="The head's learning-rate multiplier.")
    spread: NonNegativeFloat = Field(
        0, description="The weight of the attention's KL divergence from uniform."
    )
    train_attention: bool = Field(
        False, description="TS-CAM must also classify with its attention as the pooling."
    )
    slide_fraction: float = Field(
        0.5, gt=0, lt=1, description="With both slides and patches, the slides' part of a batch."
    )
    round_steps: int = Field(150, ge=1, description="Steps between refreshes of the tile pool.")
    pool_tiles: int = Field(200, ge=1, description="Slide tiles in the pool; each takes 0.8 MB.")
    cache_directory: Path | None = Field(
        None, description="Keeps tiles between runs. Unset: beside the model, until it is written."
    )
    dropout: float = Field(0.1, ge=0, lt=1, description="The channel dropout probability.")

    @classmethod
    def of(cls, method: LocalisationMethod, preset: Preset = "quick", **options: Any) -> Self:
        """Return `preset` with the fields in `options` replaced. Raises `InputError` if invalid."""
        check_preset(preset)
        if "epochs" in options:
            options = {"steps": None} | options
        values = _PRESETS[preset]["all"] | _PRESETS[preset].get(method, {}) | options
        return cls(method=method, **values)


_MOSAIC_OPTIONS = {"views": "mosaics", "batch": 8}

_PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "paper": {
        "all": {
            "backbone": "resnet50",
            "views": "paper",
            "view_px": 224,
            "batch": 32,
            "optimiser": "sgd",
            "head_boost": 10,
            "seeds": 5,
        },
        "tscam": {"backbone": "deit-tiny", "head_boost": 1},
        "unet": {"dropout": 0},
    },
    "quick": {
        "all": {
            "backbone": "resnet18-short",
            "views": "crops",
            "view_px": 128,
            "batch": 16,
            "steps": 300,
            "optimiser": "adamw",
            "learning_rate": 5e-4,
            "head_boost": 10,
            "spread": 0.3,
            "seeds": 64,
        },
        "gradcampp": {**_MOSAIC_OPTIONS, "view_px": 192, "steps": 300, "learning_rate": 1e-3},
        "tscam": {
            **_MOSAIC_OPTIONS,
            "backbone": "deit-tiny-short",
            "view_px": 224,
            "steps": 800,
            "train_attention": True,
            "head_boost": 1,
        },
        "unet": {"batch": 8, "steps": 1200, "learning_rate": 1e-3, "head_boost": 2, "dropout": 0},
    },
}
