"""The target and the test sets of `srma_in_house`, cut from the `colorectal` recipe's slides."""

import json
import shutil
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely

from napari_srma import Progress, Source, open_slide
from napari_srma.core.classes import COLORECTAL_CLASSES
from napari_srma.core.grid import Grid
from napari_srma.datasets.labelled_patches import InMemoryPatch
from napari_srma.datasets.recipe import DENSE_MPP, PATCH_UM
from napari_srma.datasets.slide_patches import cut_labelled_patches
from napari_srma.datasets.tiles.cache import CACHE_CELL_PX, TileSet
from napari_srma.datasets.tiles.glass import WIDE_GLASS, detect_glass
from napari_srma.datasets.tiles.labels import build_label_table
from napari_srma.datasets.tiles.sources import cache_tile_sets, list_labelled_data
from napari_srma.datasets.tiling import split_into_squares
from napari_srma.models.spec import CELL_PX

CELL_UM = DENSE_MPP * CELL_PX
"""That of `colorectal`, so that its tile cache can be reused."""
PATCH_MPP = CELL_UM / CACHE_CELL_PX
PATCH_CELLS = 6
"""The side of the quick preset's tiles."""
PATCH_PX = PATCH_CELLS * CACHE_CELL_PX
TARGET_TILES_PER_SLIDE, TARGET_PATCHES_PER_TILE = 64, 10
REGION_TILES_PER_LABEL, REGION_PATCHES_PER_LABEL = 8, 40
"""For each slide."""
REGION_LABELS = {*COLORECTAL_CLASSES.codes, "STR+CSTR"}
"""Mixed regions are not scored, because most predictions would count as correct in them."""


def drop_ignored_tiles(tile_set: TileSet) -> TileSet:
    """Remove every tile that touches an ignored region, such as an area reserved for testing."""
    is_ignored = ~build_label_table(tile_set, COLORECTAL_CLASSES).any(axis=1)
    tile_indices, label_values = tile_set.regions[:, :2].astype(int).T
    is_used = ~np.isin(tile_indices, tile_indices[is_ignored[label_values]])
    return replace(tile_set, regions=tile_set.regions[is_used])


def sample_target_patches(tile_set: TileSet, rng: np.random.Generator) -> Iterator[InMemoryPatch]:
    """Sample squares from random tiles, whatever their labels, except squares of bare glass."""
    tile_indices = np.unique(tile_set.regions[:, 0]).astype(int)
    for tile_index in rng.permutation(tile_indices)[:TARGET_TILES_PER_SLIDE].tolist():
        rgb, _ = tile_set.read_tile(tile_index)
        squares = split_into_squares(rgb, PATCH_PX)
        glass_levels = split_into_squares(detect_glass(rgb)[..., None], PATCH_CELLS)
        for index in rng.permutation(len(squares))[:TARGET_PATCHES_PER_TILE]:
            if glass_levels[index].min() < WIDE_GLASS:
                yield InMemoryPatch.from_rgb(Path(tile_set.name), squares[index], mpp=PATCH_MPP)


def sample_region_patches(tile_set: TileSet, rng: np.random.Generator) -> Iterator[InMemoryPatch]:
    """Sample squares that lie within a region of one class."""
    regions, sampled_regions = rng.permutation(tile_set.regions), []
    for value, name in enumerate(tile_set.label_names, start=1):
        if name in REGION_LABELS:
            is_candidate = (regions[:, 1] == value) & (regions[:, 2] >= PATCH_CELLS**2)
            sampled_regions += list(regions[is_candidate][:REGION_TILES_PER_LABEL])
    patches_by_label = defaultdict(list)
    for patch in cut_labelled_patches(
        replace(tile_set, regions=np.reshape(sampled_regions, (-1, 3))),
        COLORECTAL_CLASSES,
        cell_um=CELL_UM,
        side_um=PATCH_CELLS * CELL_UM,
        rng=rng,
        progress=Progress(),
    ):
        patches_by_label[patch.label].append(patch)
    for patches in patches_by_label.values():
        for index in rng.permutation(len(patches))[:REGION_PATCHES_PER_LABEL]:
            yield patches[index]


def read_point_patches(slide_path: Path) -> Iterator[InMemoryPatch]:
    """Read a square around each annotated point of a validation slide."""
    features = json.loads(slide_path.with_suffix(".geojson").read_bytes())["features"]
    with open_slide(slide_path) as slide:
        step = PATCH_MPP / slide.mpp
        for feature in features:
            centre = shapely.geometry.shape(feature["geometry"]).centroid
            x, y = (coordinate - step * PATCH_PX / 2 for coordinate in (centre.x, centre.y))
            rgb = slide.read(Grid(x, y, step, (PATCH_PX, PATCH_PX), slide.mpp))
            label = "+".join(sorted(feature["properties"]["classification"]["name"].split("+")))
            yield InMemoryPatch.from_rgb(slide_path, rgb, mpp=PATCH_MPP, label=label)


def write_patches(patches: Iterator[InMemoryPatch], directory: Path) -> None:
    for index, patch in enumerate(patches):
        path = directory / patch.label / f"{patch.image_path.stem}-{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(patch.jpeg)


def prepare_patches(data_directory: Path, patch_directory: Path, cache_directory: Path) -> None:
    """Write `target`, `regions` and `points` to `patch_directory`, unless it exists."""
    if patch_directory.exists():
        return
    temporary_directory = patch_directory.with_suffix(".partial")
    shutil.rmtree(temporary_directory, ignore_errors=True)
    sources = [Source(folder=data_directory / "train" / x) for x in ("slides", "other-slides")]
    tile_sets = cache_tile_sets(
        list_labelled_data(sources),
        cell_um=CELL_UM,
        patch_um=PATCH_UM,
        cache_directory=cache_directory,
        progress=Progress(),
    )
    rng = np.random.default_rng(0)
    for tile_set in map(drop_ignored_tiles, tile_sets):
        write_patches(sample_target_patches(tile_set, rng), temporary_directory / "target/tissue")
        write_patches(sample_region_patches(tile_set, rng), temporary_directory / "regions")
    for slide_path in sorted((data_directory / "valid/slides").glob("*.tiff")):
        write_patches(read_point_patches(slide_path), temporary_directory / "points")
    temporary_directory.rename(patch_directory)
