"""From the annotation names of tiles to sets of a model's classes."""

from collections.abc import Sequence

import numpy as np

from napari_srma.analysis.evaluation.class_matching import (
    IGNORE_LABEL,
    check_overrides_used,
    match_class_name,
    parse_class_label,
)
from napari_srma.core.classes import COLORECTAL_CLASSES, ClassSet, normalise_class_name
from napari_srma.core.errors import InputError
from napari_srma.core.label_sets import get_label_codes
from napari_srma.datasets.tiles.cache import SMALL_REGION_FLAG, UNLABELLED, TileSet

_CLASSLESS_NAMES = {"unclassified", "region", "region*"}
"""QuPath's names for an annotation that only marks an area to work in."""


def _get_label(tile_set: TileSet, name: str, classes: ClassSet) -> str | None:
    """Return the label of the annotation `name`, `IGNORE_LABEL`, or None if it is unmatched."""
    return match_class_name(name, classes, classes.default_target.code, tile_set.source.matches)


def list_label_names(tile_sets: Sequence[TileSet]) -> set[str]:
    """Return the labels from which a new model's classes are derived.

    Raises `InputError` if a source's match names no annotation on any slide.
    """
    slides = [tile_set for tile_set in tile_sets if tile_set.is_slide]
    names = dict.fromkeys(name for slide in slides for name in slide.label_names)
    overrides = {key: label for slide in slides for key, label in slide.source.matches.items()}
    check_overrides_used(names, overrides, "the annotation files")
    labels = set()
    for tile_set in tile_sets:
        if not tile_set.is_slide:
            labels.add(tile_set.name)
            continue
        for name in tile_set.label_names:
            label = tile_set.source.matches.get(name) or _get_label(
                tile_set, name, COLORECTAL_CLASSES
            )
            if label and parse_class_label(label, COLORECTAL_CLASSES) != IGNORE_LABEL:
                labels.add(label)
            elif not label and normalise_class_name(name) not in _CLASSLESS_NAMES:
                labels.add(name)
        labels.update(f"not {name}" for name in tile_set.absent_classes)
    return labels


def build_label_table(tile_set: TileSet, classes: ClassSet) -> np.ndarray:
    """Return a boolean table of (label value, class): true where the class is right.

    Unlabelled tissue allows every class that the slide is not declared free of, and an ignored
    region allows none. Raises `InputError` for a name that matches no class, and for a region
    of a class that its slide is declared free of.
    """
    possible = set(classes.codes)
    for name in tile_set.absent_classes:
        possible -= get_label_codes(name, classes)
    table = np.zeros((2, SMALL_REGION_FLAG, len(classes)), bool)
    table[:, UNLABELLED] = [code in possible for code in classes.codes]
    for value, name in enumerate(tile_set.label_names, start=1):
        label = _get_label(tile_set, name, classes) if tile_set.is_slide else name
        if label is None and normalise_class_name(name) in _CLASSLESS_NAMES:
            table[:, value] = table[:, UNLABELLED]
        elif label is None:
            raise InputError(
                f"The annotation name '{name}' on {tile_set.name} is not one of the classes "
                f"({', '.join(classes.codes)}). Rename it, or match it to a class or to "
                f'"{IGNORE_LABEL}".',
                setting="match",
                setting_value="NAME=CLASS",
            )
        elif label != IGNORE_LABEL:
            codes = get_label_codes(label, classes) & possible
            if not codes:
                raise InputError(
                    f"{tile_set.name} is declared free of {', '.join(tile_set.absent_classes)}, "
                    f"but has a region named '{name}'. Remove the declaration or the region."
                )
            table[:, value] = [code in codes for code in classes.codes]
    return table.reshape(-1, len(classes))
