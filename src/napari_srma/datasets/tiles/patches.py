"""Labelled patches packed into training tiles."""

import io
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import batched, product
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from napari_srma.core.atomic_write import get_file_version
from napari_srma.core.progress import Progress
from napari_srma.datasets.labelled_patches import InMemoryPatch, Patch
from napari_srma.datasets.recipe import Source
from napari_srma.datasets.tiles.cache import (
    CACHE_CELL_PX,
    LABEL_PX,
    LABELS_PER_CELL,
    TILE_LABELS,
    UNLABELLED,
    TileSet,
    compute_cache_key,
    encode_labels,
    encode_pixels,
    write_cache_file,
)

_INSIDE_MASK, _OUTSIDE_MASK = 1, 2
_MAX_BUFFERED_LABELS = 4_000_000
"""Squares are sorted by colour in batches of this many label pixels, which is 300 MB of RGB."""
_BRIGHTNESS_BIN = 24

_Square = tuple[np.ndarray, np.ndarray]
"""RGB, and label values that are `LABEL_PX` times coarser."""


def _read_patch(patch: Patch, source: Source, cell_um: float, patch_um: float) -> _Square:
    rgb = patch.read_scaled(
        patch.mpp or source.mpp,
        cell_um / CACHE_CELL_PX,
        patch_um,
        multiple_px=LABEL_PX,
        resampling=Image.Resampling.BICUBIC,
    )
    height, width = (side // LABEL_PX for side in rgb.shape[:2])
    values = np.full((height, width), UNLABELLED, np.uint8)
    top, left = (int(side * (1 - source.labelled_centre) / 2) for side in values.shape)
    values[top : height - top, left : width - left] = _INSIDE_MASK
    mask = patch.read_mask()
    if mask is not None:
        coverage = cv2.resize(mask * np.uint8(255), (width, height), interpolation=cv2.INTER_AREA)
        outside_value = _OUTSIDE_MASK if patch.label in source.outside_mask else UNLABELLED
        values[(coverage < 128) & (values != UNLABELLED)] = outside_value
    return rgb, values


def _split_into_squares(rgb: np.ndarray, values: np.ndarray) -> Iterator[_Square]:
    side = min(*values.shape, TILE_LABELS)
    tops, lefts = (
        np.linspace(0, length - side, int(np.ceil(length / side - 0.1)), dtype=int)
        for length in values.shape
    )
    for top, left in product(tops, lefts):
        pixels = rgb[top * LABEL_PX :, left * LABEL_PX :][: side * LABEL_PX, : side * LABEL_PX]
        yield pixels, values[top : top + side, left : left + side]


def _get_colour_order(square: _Square) -> tuple[float, float]:
    red, green, blue = cv2.mean(square[0])[:3]
    return green // _BRIGHTNESS_BIN, red - blue


def _join_squares(arrays: Sequence[np.ndarray], column_count: int) -> np.ndarray:
    """Lay out `column_count` × `column_count` arrays, repeating them if there are too few."""
    repeated = (arrays[index % len(arrays)] for index in range(column_count**2))
    return np.vstack([np.hstack(row) for row in batched(repeated, column_count)])


def _pack_squares(squares: list[_Square]) -> Iterator[_Square]:
    """Join squares of one size and similar colour, which mostly come from one slide."""
    squares_by_side = defaultdict(list)
    for square in squares:
        squares_by_side[len(square[1])].append(square)
    for side, same_size in squares_by_side.items():
        column_count = TILE_LABELS // side
        for neighbours in batched(sorted(same_size, key=_get_colour_order), column_count**2):
            pixels, values = zip(*neighbours, strict=True)
            yield _join_squares(pixels, column_count), _join_squares(values, column_count)


def _generate_tiles(
    patches: Sequence[Patch], source: Source, cell_um: float, patch_um: float, progress: Progress
) -> Iterator[_Square]:
    squares: list[_Square] = []
    label_count = 0
    for patch in patches:
        rgb, values = _read_patch(patch, source, cell_um, patch_um)
        squares += _split_into_squares(rgb, values)
        label_count += values.size
        progress.advance()
        if label_count > _MAX_BUFFERED_LABELS:
            yield from _pack_squares(squares)
            squares, label_count = [], 0
    yield from _pack_squares(squares)


def _get_patch_version(patch: Patch) -> object:
    if isinstance(patch, InMemoryPatch):
        return zlib.crc32(patch.jpeg)
    paths = [path for path in (patch.image_path, patch.mask_path) if path]
    return [(path.name, get_file_version(path)) for path in paths]


def cache_patches(
    patches: Sequence[Patch],
    source: Source,
    *,
    cell_um: float,
    patch_um: float,
    cache_directory: Path,
    progress: Progress,
) -> TileSet:
    """Pack `patches`, which share one label, into cached tiles with map cells of `cell_um`.

    If `source.mpp` is None, the shorter side of each patch is taken to span `patch_um`.
    """
    label = patches[0].label
    outside_label = source.outside_mask.get(label)
    directory = cache_directory / compute_cache_key(
        [_get_patch_version(patch) for patch in patches],
        (label, bool(outside_label), source.mpp, source.labelled_centre, cell_um, patch_um),
    )
    index_path = directory / "regions.npy"
    if index_path.exists():
        progress.advance(len(patches))
    else:
        regions = []
        tiles = _generate_tiles(patches, source, cell_um, patch_um, progress)
        for index, (rgb, values) in enumerate(tiles):
            write_cache_file(directory / f"{index}.jpg", encode_pixels(rgb))
            write_cache_file(directory / f"{index}.png", encode_labels(values))
            for value, count in zip(*np.unique(values, return_counts=True), strict=True):
                if value != UNLABELLED:
                    regions.append((index, value, count / LABELS_PER_CELL**2))
        content = io.BytesIO()
        np.save(content, np.reshape(regions, (-1, 3)))
        write_cache_file(index_path, content.getvalue())
    return TileSet(
        source=source,
        name=label,
        label_names=(label, outside_label) if outside_label else (label,),
        regions=np.load(index_path),
        label_directory=directory,
        pixel_directory=directory,
    )
