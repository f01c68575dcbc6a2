"""Settings of supervised tissue-model training."""

from pathlib import Path

from pydantic import Field, NonNegativeFloat, PositiveFloat

from napari_srma.core.classes import ClassSet
from napari_srma.datasets.recipe import DENSE_MPP, PATCH_UM, Recipe
from napari_srma.models.spec import CELL_PX, BlockCount, DenseSpec


class TrainSettings(Recipe):
    model_mpp: PositiveFloat = Field(
        DENSE_MPP, description="The resolution that the model works at."
    )
    patch_um: float = Field(
        PATCH_UM, ge=16, description="The side of a patch of unknown resolution."
    )
    blocks: tuple[BlockCount, BlockCount, BlockCount] = Field(
        (2, 2, 2), description="Depth of each stage."
    )
    pretrained: str = Field(
        "resnet18.tv_in1k",
        description="A model file to continue, timm weights, or '' for a random start.",
    )
    steps: int = Field(1500, ge=1, description="Training steps.")
    batch: int = Field(6, ge=1, description="Mosaics per step.")
    mosaic_px: int = Field(256, ge=64, multiple_of=16, description="The side of a mosaic.")
    round_steps: int = Field(200, ge=1, description="Steps between refreshes of the tile pool.")
    pool_tiles: int = Field(400, ge=1, description="Tiles in the pool; each takes 0.8 MB.")
    self_training: NonNegativeFloat = Field(
        0, description="The weight of the teacher's labels on unlabelled and mixed tissue."
    )
    valid_fraction: float = Field(
        0.2, ge=0, lt=1, description="The fraction of annotated slides held out, rounded down."
    )
    cache_directory: Path | None = Field(
        None, description="Keeps tiles between runs. Unset: beside the model, until it is written."
    )

    @property
    def cell_um(self) -> float:
        return self.model_mpp * CELL_PX

    @property
    def patch_px(self) -> int:
        return round(self.patch_um / self.model_mpp)

    def create_model_spec(self, classes: ClassSet) -> DenseSpec:
        return DenseSpec(
            classes=classes, mpp=self.model_mpp, patch_px=self.patch_px, blocks=self.blocks
        )
