"""Settings and presets of SRMA and its baselines. Imports no torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from napari_srma.core.errors import InputError
from napari_srma.datasets.recipe import Preset, Recipe, check_preset
from napari_srma.models.spec import BlockCount

if TYPE_CHECKING:
    from pathlib import Path

    import numpy as np

    from napari_srma.slides.slide import Slide

SrmaMethod = Literal["srma", "sra", "moco", "source-only", "macenko"]
Pairing = Literal["1:1", "K:1", "off"]

QUICK_MINUTES = 15
_MAX_BLUR_UM = 1.0
"""The paper's largest blur sigma: 2 px at 0.5 µm/px."""


@dataclass(frozen=True)
class Unlabelled:
    """An unlabelled target with its own resolution."""

    images: "str | Path | np.ndarray | Slide"
    """A slide, a directory of slides or a directory of patches."""
    mpp: float | None = None
    """µm per pixel, in place of what the files state."""


class SrmaSettings(Recipe):
    """Settings of `train_srma`. The defaults are the paper's, and `of` applies a preset."""

    method: SrmaMethod = Field("srma", description="SRMA, or one of the paper's baselines.")
    merge: dict[str, str] = Field({}, description="Maps a class to the one it is merged into.")
    minutes: PositiveFloat | None = Field(None, description="A time budget, which shortens stages.")

    pretrained: str = Field(
        "", description="A tissue model, timm's ResNet-18 weights, or '' for a random start."
    )
    blocks: tuple[BlockCount, ...] = Field((2, 2, 2, 2), min_length=3, max_length=4)
    tile_px: int = Field(224, ge=32, le=1024, description="The side of the encoder's tiles.")
    tile_mpp: PositiveFloat = Field(0.5, description="The tiles' µm per pixel.")
    target_tiles: PositiveInt = Field(200_000, description="The maximum number of target tiles.")
    slide_tiles: PositiveInt = Field(300, description="The maximum number of tiles per slide.")
    ratios: tuple[PositiveFloat, ...] = Field(
        (), description="Sampling weights of each source, then the target. Unset: half is target."
    )
    least_area: float = Field(0.2, gt=0, le=1, description="A random crop's minimum area fraction.")
    stain_jitter: bool = Field(False, description="Also vary the stains. The paper does not.")
    label_weight: NonNegativeFloat = Field(
        0, description="The weight of a loss on labelled tiles. The paper has none."
    )

    in_domain: Pairing = Field("1:1", description="Contrast the sources as one, or each alone.")
    cross_domain: Pairing = Field(
        "K:1", description="Pick the easiest matches among all sources (1:1) or in each (K:1)."
    )
    easy_to_hard: bool = Field(True, description="If false, all samples are always matched.")
    step_width: float = Field(0.25, gt=0, le=1, description="Easy-to-hard's s_w.")
    step_height: float = Field(0.15, gt=0, le=1, description="Easy-to-hard's s_h.")
    temperature: PositiveFloat = 0.2
    momentum: float = Field(0.999, ge=0, lt=1, description="The key encoder's momentum.")
    queue: PositiveInt = Field(65_536, description="The queue's length.")
    batch: int = Field(128, ge=2, description="Tiles per step, over all processes.")
    steps: PositiveInt = Field(156_200, description="Training steps of the encoder.")
    epochs: PositiveInt = Field(200, description="The number of SGD learning-rate changes.")
    optimiser: Literal["adamw", "sgd"] = "sgd"
    learning_rate: PositiveFloat = 0.03
    head_boost: PositiveFloat = Field(1, description="The head's learning-rate multiplier.")

    labels: tuple[PositiveFloat, ...] = Field(
        (1000,),
        min_length=1,
        description="Labels to use, as a count or a fraction up to 1: for all sources or for each.",
    )
    runs: PositiveInt = Field(10, description="Linear classifiers, each on its own label sample.")
    linear_epochs: PositiveInt = 100
    linear_views: PositiveInt = Field(100, description="Augmented views of each labelled tile.")
    linear_scaling: bool = Field(False, description="Standardise the embeddings first.")

    dense_steps: int = Field(
        6000, ge=0, description="Steps of the dense stage. With 0, the model runs patch by patch."
    )

    @classmethod
    def of(cls, preset: Preset = "quick", **options: Any) -> Self:
        """Return `preset` with the fields in `options` replaced. Raises `InputError` if invalid."""
        check_preset(preset)
        return cls(**_PRESETS[preset] | options)

    def check_lengths(self) -> None:
        """Raise `InputError` unless `ratios` and `labels` match the number of sources."""
        source_count = len(self.sources)
        if len(self.ratios) not in {0, source_count + 1}:
            raise InputError(
                f"Got {len(self.ratios)} ratios. Give {source_count + 1} ratios: one for each "
                "source, then the target's.",
                setting="ratios",
            )
        if len(self.labels) not in {1, source_count}:
            raise InputError(
                f"Got {len(self.labels)} label counts for {source_count} sources. Give one for all "
                "sources, or one for each.",
                setting="labels",
            )

    @property
    def source_mpp(self) -> float | None:
        """The µm per pixel that all sources share, or None."""
        resolutions = {source.mpp for source in self.sources}
        return resolutions.pop() if len(resolutions) == 1 else None

    @property
    def is_supervised(self) -> bool:
        return self.method in {"source-only", "macenko"}

    @property
    def uses_labels_in_pretraining(self) -> bool:
        return self.is_supervised or self.label_weight > 0

    def get_label_count(self, source_index: int, available_count: int) -> int:
        requested = self.labels[source_index % len(self.labels)]
        count = requested * available_count if requested <= 1 else requested
        return min(round(count), available_count)

    @property
    def max_blur_px(self) -> float:
        return _MAX_BLUR_UM / self.tile_mpp

    @property
    def domain_probabilities(self) -> list[float]:
        """The sampling probability of each source, and then of the target."""
        source_count = len(self.sources)
        ratios = self.ratios or (1,) * source_count + (source_count,)
        return [ratio / sum(ratios) for ratio in ratios]


_PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "quick": {
        "minutes": QUICK_MINUTES,
        "pretrained": "resnet18.tv_in1k",
        "blocks": (2, 2, 2),
        "tile_px": 48,
        "tile_mpp": 1.6,
        "target_tiles": 8000,
        "slide_tiles": 8000,
        "least_area": 0.5,
        "momentum": 0.99,
        "queue": 2048,
        "batch": 64,
        "steps": 800,
        "optimiser": "adamw",
        "learning_rate": 5e-4,
        "head_boost": 4,
        "stain_jitter": True,
        "label_weight": 2,
        "labels": (4000,),
        "linear_epochs": 50,
        "linear_scaling": True,
        "linear_views": 4,
        "dense_steps": 900,
    },
}
