"""Settings of source-free adaptation. Imports no torch."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from napari_srma.core.settings import Settings

DEFAULT_MINUTES = 2

AdaptMethod = Literal["guided", "shot", "cdcl", "sfda-de", "adadsa"]
AdaptSelection = Literal["label-free", "b-cl", "b-loc", "last"]


class AdaptSettings(Settings):
    method: AdaptMethod = Field("guided", description="guided is ours; the rest are the paper's.")
    minutes: PositiveFloat | None = Field(DEFAULT_MINUTES, description="The time budget.")
    steps: int = Field(600, ge=1, description="The maximum number of training steps.")
    select: AdaptSelection = Field(
        "label-free",
        description="How to choose the checkpoint. b-cl (accuracy) and b-loc (PxAP) need a "
        "labelled directory. Only label-free checks the result for harm.",
    )
    valid: Path | None = Field(None, description="A labelled directory, for b-cl and b-loc.")
    mpp: float | None = Field(None, description="µm per pixel, in place of what the files state.")
    device: str = "auto"
    seed: int = Field(0, ge=0)
    reviews: int = Field(5, ge=1, description="Checkpoints to choose from, besides the original.")
    learning_rate: PositiveFloat | None = Field(None, description="Unset: the method's own.")
    optimiser: Literal["adamw", "sgd"] = "adamw"

    entropy_weight: NonNegativeFloat = Field(0.6, description="SHOT's and AdaDSA's λ_ent.")
    diversity_weight: NonNegativeFloat = Field(0.6, description="SHOT's λ_div.")
    label_weight: NonNegativeFloat = Field(0.1, description="SHOT's λ_pseu.")
    anchor_weight: NonNegativeFloat = Field(0.6, description="AdaDSA's λ_ce.")
    contrast_weight: PositiveFloat = Field(0.1, description="λ_cdcl and λ_sfde.")
    smoothing: float = Field(0.1, ge=0, lt=1, description="SHOT's and AdaDSA's label smoothing.")
    temperature: PositiveFloat = Field(0.08, description="CDCL's τ.")
    kept_share: float = Field(0.8, gt=0, le=1, description="SFDA-DE's τ.")
    spread: PositiveFloat = Field(1, description="SFDA-DE's γ.")
    ramp: PositiveFloat = Field(10, description="The ramp-up rate of AdaDSA's own labels (a).")

    def dump_without_paths(self) -> dict[str, Any]:
        """Dump as JSON values for a model file, without paths that may identify patients."""
        return self.model_dump(mode="json", exclude={"valid"})
