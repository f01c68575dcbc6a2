"""Holding out whole slides for validation."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from napari_srma.core.classes import ClassSet
from napari_srma.datasets.tiles.cache import UNLABELLED, TileSet
from napari_srma.datasets.tiles.labels import build_label_table


def _list_annotated_labels(tile_set: TileSet, classes: ClassSet) -> set[tuple[bool, ...]]:
    values = np.unique(tile_set.regions[:, 1]).astype(int)
    rows = build_label_table(tile_set, classes)[values[values != UNLABELLED]]
    return {tuple(row) for row in rows.tolist() if any(row) and not all(row)}


def choose_held_out_slides(
    tile_sets: Sequence[TileSet], classes: ClassSet, fraction: float, seed: int
) -> set[int]:
    """Return the indices of `fraction` of the annotated slides, rounded down.

    Copies of one slide stay together, and the last example of a class is never held out.
    """
    labels = [_list_annotated_labels(tile_set, classes) for tile_set in tile_sets]
    copies = defaultdict(set)
    for index, tile_set in enumerate(tile_sets):
        if tile_set.is_slide:
            copies[tile_set.pixel_directory.name].add(index)
    candidates = [copies[key] for key in sorted(copies) if any(labels[i] for i in copies[key])]

    def get_narrowest_labels(excluded: set[int]) -> np.ndarray:
        """Return, for each class, the size of the smallest remaining label set that holds it."""
        sizes = np.full(len(classes), len(classes))
        for index in set(range(len(labels))) - excluded:
            for label in labels[index]:
                sizes = np.where(label, np.minimum(sizes, sum(label)), sizes)
        return sizes

    held_out: set[int] = set()
    remaining_count = int(fraction * len(candidates))
    narrowest = get_narrowest_labels(held_out)
    for position in np.random.default_rng(seed).permutation(len(candidates)):
        extended = held_out | candidates[position]
        if remaining_count and np.array_equal(get_narrowest_labels(extended), narrowest):
            held_out, remaining_count = extended, remaining_count - 1
    return held_out
