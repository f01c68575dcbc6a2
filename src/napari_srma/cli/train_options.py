"""The arguments and options that the `train` commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from napari_srma.core.errors import InputError
from napari_srma.datasets.recipe import Recipe, Source, read_recipe

DataArgument = Annotated[
    list[Path], Argument(help="Labelled directories; with --recipe, their parent.")
]
OutputModelOption = Annotated[Path, Option(help="The model file to write (.safetensors).")]
PatchMppOption = Annotated[float | None, Option(help="µm per pixel of the images.")]
RecipeOption = Annotated[Path | None, Option(help="A TOML file of sources and settings.")]


def build_settings[RecipeT: Recipe](
    create_settings: Callable[..., RecipeT],
    directories: list[Path],
    mpp: float | None,
    recipe_path: Path | None,
    options: dict[str, Any],
) -> RecipeT:
    """Build settings from `directories` or a recipe. Any `options` but None override them."""
    overrides = {name: value for name, value in options.items() if value is not None}
    if not recipe_path:
        sources = [Source(folder=directory, mpp=mpp) for directory in directories]
        return create_settings(sources=sources, **overrides)
    if len(directories) > 1 or mpp is not None:
        raise InputError(
            "A recipe names its own directories and resolutions. Give only their parent."
        )
    return read_recipe(recipe_path, directories[0], create_settings).with_options(**overrides)
