"""Labelled patches cut from the annotated regions of slides."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.signal import fftconvolve

from napari_srma.core.classes import ClassSet
from napari_srma.core.progress import Progress
from napari_srma.datasets.labelled_patches import InMemoryPatch
from napari_srma.datasets.tiles.cache import (
    CACHE_CELL_PX,
    LABEL_PX,
    LABELS_PER_CELL,
    UNLABELLED,
    TileSet,
)
from napari_srma.datasets.tiles.labels import build_label_table

_MIN_LABEL_COVERAGE = 0.8
_MAX_PATCHES_PER_LABEL = 500
"""For each slide, so that one large region neither dominates nor fills the memory."""


def _get_labels_by_value(tile_set: TileSet, classes: ClassSet) -> dict[int, str]:
    """Return the label of each label value, except for ignored and unlabelled regions."""
    table = build_label_table(tile_set, classes)
    labels = {}
    for value in np.unique(tile_set.regions[:, 1]).astype(int).tolist():
        allowed = table[value]
        if allowed.all() or not allowed.any():
            continue
        if value == UNLABELLED:
            labels[value] = "not " + "+".join(np.compress(~allowed, classes.codes))
        else:
            labels[value] = "+".join(np.compress(allowed, classes.codes))
    return labels


def _find_covered_squares(mask: np.ndarray, side: int) -> Iterator[tuple[int, int]]:
    """Yield the (top, left) of disjoint squares of `side` that `mask` covers, best first."""
    areas = fftconvolve(mask, np.ones((side, side)), "valid").round()
    while areas.max() >= _MIN_LABEL_COVERAGE * side**2:
        top, left = divmod(int(areas.argmax()), areas.shape[1])
        yield top, left
        areas[max(top - side + 1, 0) : top + side, max(left - side + 1, 0) : left + side] = 0


def cut_labelled_patches(
    tile_set: TileSet,
    classes: ClassSet,
    *,
    cell_um: float,
    side_um: float,
    rng: np.random.Generator,
    progress: Progress,
) -> list[InMemoryPatch]:
    """Cut disjoint squares of `side_um` that lie at least 80% within one label of a slide.

    `tile_set` must have been cached with `cell_um`, and its tiles must span at least `side_um`.
    """
    mpp = cell_um / CACHE_CELL_PX
    side = round(side_um / cell_um * LABELS_PER_CELL)
    labels_by_value = _get_labels_by_value(tile_set, classes)
    patches = []
    patch_counts: Counter[str] = Counter()
    for tile_index, value, _ in rng.permutation(tile_set.regions).astype(int).tolist():
        label = labels_by_value.get(value)
        if label is None or patch_counts[label] >= _MAX_PATCHES_PER_LABEL:
            continue
        rgb, values = tile_set.read_tile(tile_index)
        for top, left in _find_covered_squares(values == value, side):
            crop = rgb[top * LABEL_PX :, left * LABEL_PX :][: side * LABEL_PX, : side * LABEL_PX]
            patches.append(InMemoryPatch.from_rgb(Path(tile_set.name), crop, mpp=mpp, label=label))
            patch_counts[label] += 1
        progress.advance(0)
    return patches
