"""Options that say how the annotations of slides are read."""

from typing import Annotated

from typer import Option

from napari_srma.core.errors import InputError
from napari_srma.datasets.recipe import Recipe

FreeOfOption = Annotated[
    list[str] | None,
    Option(help="CLASS=SLIDE: this slide or pattern has none of the class; may be repeated."),
]
MatchOption = Annotated[list[str] | None, Option(help="NAME=CLASS; may be repeated.")]


def parse_matches(pairs: list[str] | None) -> dict[str, str]:
    """Parse the values of `--match` into annotation name: label."""
    matches = {}
    for pair in pairs or []:
        name, _, class_name = pair.rpartition("=")
        if not (name and class_name):
            raise InputError(f"--match '{pair}' is not NAME=CLASS, such as 'Region 1=TUM'.")
        matches[name] = class_name
    return matches


def parse_free_of(pairs: list[str] | None) -> dict[str, list[str]]:
    """Parse the values of `--free-of` into class: slide names or patterns."""
    free_of: dict[str, list[str]] = {}
    for pair in pairs or []:
        class_name, _, pattern = pair.partition("=")
        if not (class_name and pattern):
            raise InputError(f"--free-of '{pair}' is not CLASS=SLIDE, such as 'TUM=colitis*'.")
        free_of.setdefault(class_name, []).append(pattern)
    return free_of


def add_slide_labels[RecipeT: Recipe](
    settings: RecipeT, free_of: list[str] | None, matches: list[str] | None
) -> RecipeT:
    """Return `settings` with the values of `--free-of` and `--match` in every source."""
    sources = [
        source.with_options(
            free_of={**source.free_of, **parse_free_of(free_of)},
            matches=source.matches | parse_matches(matches),
        )
        for source in settings.sources
    ]
    return settings.with_options(sources=sources)
