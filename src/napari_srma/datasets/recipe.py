"""Labelled sources and the settings that all training methods share, read from a TOML recipe."""

import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import Field, NonNegativeFloat, PositiveFloat

from napari_srma.core.errors import InputError
from napari_srma.core.settings import Settings
from napari_srma.core.slide_frame import CoordinateOrigin

DENSE_MPP = 1.6
PATCH_UM = 112
"""The assumed side of a patch of unknown resolution, which is that of Kather-19's patches."""

Preset = Literal["quick", "paper"]

_PATH_FIELDS = {"pretrained", "seeds_from"}
_DIRECTORY_FIELDS = {"valid", "cache_directory"}


class Source(Settings):
    """A directory of labelled patches, or of slides with annotation files beside them."""

    folder: Path
    mpp: PositiveFloat | None = Field(None, description="Unset: resize patches to `patch_um`.")
    shares: dict[str, NonNegativeFloat] = Field({}, description="Each label's sampling weight.")
    outside_mask: dict[str, str] = Field({}, description="The label outside the masks.")
    labelled_centre: float = Field(1, gt=0, le=1, description="The labelled fraction of the side.")
    density: tuple[PositiveFloat, PositiveFloat] = Field(
        (0.55, 1.6), description="The range of the stain strength's random factor."
    )
    zoom: tuple[PositiveFloat, PositiveFloat] = Field(
        (0.8, 1.25), description="The range of scales."
    )
    background: tuple[str, ...] = Field((), description="Labels with nothing to localise.")
    foreground: tuple[str, ...] = Field((), description="Labels whose images are all structure.")
    free_of: dict[str, tuple[str, ...]] = Field(
        {}, description="For each class, the names or patterns of the slides that have none of it."
    )
    matches: dict[str, str] = Field({}, description='Annotation name: label, or "ignore".')
    origin: CoordinateOrigin | None = Field(
        None, description="Where annotations count from on a slide with scan bounds."
    )


class Recipe(Settings):
    """The settings that every training method has."""

    sources: tuple[Source, ...] = Field(min_length=1)
    classes: tuple[str, ...] = Field((), description="Unset: the classes that the labels name.")
    learning_rate: PositiveFloat = 1e-3
    seed: int = Field(0, ge=0)
    device: str = "auto"

    def dump_without_paths(self) -> dict[str, Any]:
        """Dump as JSON values for a model file, without directories, which may name patients."""
        options: dict[str, Any] = {
            name: Path(value).name for name, value in self if value and name in _PATH_FIELDS
        }
        options |= {name: name for name, value in self if value and name in _DIRECTORY_FIELDS}
        options["sources"] = [
            source.with_options(folder=f"source-{index}", free_of={})
            for index, source in enumerate(self.sources, start=1)
        ]
        return self.with_options(**options).model_dump(mode="json")


def check_preset(preset: str) -> None:
    if preset not in get_args(Preset):
        raise InputError(f"There is no preset '{preset}'. Use quick or paper.")


def read_recipe[RecipeT: Recipe](
    path: Path, data_directory: Path, create_settings: Callable[..., RecipeT]
) -> RecipeT:
    """Read the TOML recipe `path`, whose directories are relative to `data_directory`."""
    try:
        settings = create_settings(**tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, TypeError, InputError) as error:
        raise InputError(f"Cannot use the recipe {path}: {error}") from error
    if valid_directory := getattr(settings, "valid", None):
        settings = settings.with_options(valid=data_directory / valid_directory)
    sources = [
        source.with_options(folder=data_directory / source.folder) for source in settings.sources
    ]
    return settings.with_options(sources=sources)
