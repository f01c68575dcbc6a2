"""An annotated slide cut into training tiles."""

import json
import logging
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from napari_srma.core.errors import InputError
from napari_srma.core.grid import Box, Grid, Window
from napari_srma.core.ground_truth import UNANNOTATED
from napari_srma.core.progress import Progress
from napari_srma.datasets.tiles.cache import (
    LABEL_PX,
    LABELS_PER_CELL,
    SMALL_REGION_FLAG,
    TILE_LABELS,
    TileSet,
    compute_cache_key,
    encode_labels,
    write_cache_file,
)
from napari_srma.datasets.tiles.discovery import AnnotatedSlide
from napari_srma.io.annotations.reader import read_ground_truth
from napari_srma.io.annotations.scale import diagnose_outlines_on_glass
from napari_srma.io.results.slide_record import hash_file
from napari_srma.slides.reader import open_slide
from napari_srma.slides.slide import Slide
from napari_srma.slides.tissue_detection import detect_tissue

logger = logging.getLogger(__name__)

_SMALL_REGION_CELLS = 25
_MIN_TISSUE_CELLS = 64
_FULL_STAIN_DENSITY = 0.6


def _get_tile_window(grid: Grid, index: int) -> Window:
    row, column = divmod(index, -(-grid.shape[1] // TILE_LABELS))
    window = Window(row, column, row + 1, column + 1).scale_by(TILE_LABELS)
    return window.clip_to(grid.window)


def _read_slide_tile(path: Path, mpp: float | None, grid: Grid, index: int) -> np.ndarray:
    unreadable: list[Box] = []
    with open_slide(path, mpp) as slide:
        rgb = slide.read(
            grid.crop_to_window(_get_tile_window(grid, index)).subdivide_cells(LABEL_PX), unreadable
        )
    if unreadable:
        left, top, _, _ = unreadable[0]
        raise InputError(
            f"{path} cannot be decoded at x {left:.0f}, y {top:.0f}. Copy it again, or remove it "
            "from the training directory."
        )
    return rgb


def _flag_small_regions(values: np.ndarray, name_count: int) -> None:
    for value in range(1, name_count + 1):
        mask = values == value
        if mask.any():
            slices = Window.from_mask(mask).slices
            _, components, statistics, _ = cv2.connectedComponentsWithStats(
                mask[slices].astype(np.uint8)
            )
            is_small = statistics[:, cv2.CC_STAT_AREA] < _SMALL_REGION_CELLS * LABELS_PER_CELL**2
            values[slices][is_small[components] & mask[slices]] += SMALL_REGION_FLAG


def _rasterise_annotations(
    annotated: AnnotatedSlide, slide: Slide, cell_grid: Grid, tissue_mask: np.ndarray
) -> tuple[np.ndarray, list[str]]:
    """Return the label value of each label pixel, and the name of each value from 1."""
    grid, origin = cell_grid.subdivide_cells(LABELS_PER_CELL), annotated.source.origin
    values, names = np.zeros(grid.shape, np.uint8), []
    if annotated.annotation_path:
        ground_truth = read_ground_truth(annotated.annotation_path)
        truth = ground_truth.sample_on_grid(slide.frame, grid, origin)
        hint = diagnose_outlines_on_glass(ground_truth, slide.frame, cell_grid, origin, tissue_mask)
        for note in filter(None, (*truth.notes, hint)):
            logger.warning("%s: %s", ground_truth.source, note)
        names = list(truth.names)
        if len(names) >= SMALL_REGION_FLAG - 1:
            raise InputError(
                f"{annotated.annotation_path} has {len(names)} different annotation names, and "
                f"the limit is {SMALL_REGION_FLAG - 2}. Give each annotation a class."
            )
        values = truth.values.astype(np.uint8)
        _flag_small_regions(values, len(names))
    return values, names


def _index_slide(
    annotated: AnnotatedSlide,
    slide: Slide,
    cell_grid: Grid,
    directory: Path,
    progress: Progress,
) -> dict[str, list]:
    """Write the label tiles to `directory`, and return the label names and the regions."""
    grid = cell_grid.subdivide_cells(LABELS_PER_CELL)
    tissue = detect_tissue(slide, cell_grid, progress.create_silent_child())
    values, names = _rasterise_annotations(annotated, slide, cell_grid, tissue.mask)
    # Haematoxylin absorbs red. Unannotated area counts by its nuclei, where the errors are.
    density = -np.log((tissue.colours[..., 0] + np.float32(1)) / 256)
    cell_weights = tissue.mask * (density / _FULL_STAIN_DENSITY).clip(0.05, 1) ** 2
    regions = []
    for index in range(int(np.prod(np.ceil(np.divide(grid.shape, TILE_LABELS))))):
        window = _get_tile_window(grid, index)
        tile = values[window.slices]
        areas = np.bincount(tile.ravel()) / LABELS_PER_CELL**2
        cells = Window(*(edge // LABELS_PER_CELL for edge in window)).slices
        is_unannotated = tile[::LABELS_PER_CELL, ::LABELS_PER_CELL] == UNANNOTATED
        has_tissue = (tissue.mask[cells] & is_unannotated).sum() >= _MIN_TISSUE_CELLS
        areas[UNANNOTATED] = cell_weights[cells][is_unannotated].sum() if has_tissue else 0
        if areas.any():
            write_cache_file(directory / f"{index}.png", encode_labels(tile))
            regions += [(index, int(value), float(areas[value])) for value in areas.nonzero()[0]]
    return {"names": names, "regions": regions}


def cache_slide(
    annotated: AnnotatedSlide,
    *,
    cell_um: float,
    cache_directory: Path,
    progress: Progress,
) -> TileSet:
    """Index the tiles of one slide, with map cells of `cell_um`. Pixels are cached on first use."""
    with open_slide(annotated.slide_path, annotated.mpp) as slide:
        cell_grid = slide.grid(cell_um)
        pixel_directory = cache_directory / compute_cache_key(slide.fingerprint, slide.mpp, cell_um)
        annotation_digest = annotated.annotation_path and hash_file(annotated.annotation_path)
        label_directory = pixel_directory / compute_cache_key(
            annotation_digest, annotated.source.origin
        )
        index_path = label_directory / "regions.json"
        if not index_path.exists():
            index = _index_slide(annotated, slide, cell_grid, label_directory, progress)
            write_cache_file(index_path, json.dumps(index).encode())
    index = json.loads(index_path.read_bytes())
    return TileSet(
        source=annotated.source,
        name=annotated.slide_path.name,
        label_names=tuple(index["names"]),
        regions=np.reshape(index["regions"], (-1, 3)),
        label_directory=label_directory,
        pixel_directory=pixel_directory,
        absent_classes=annotated.absent_classes,
        read_slide_tile=partial(
            _read_slide_tile,
            annotated.slide_path,
            annotated.mpp,
            cell_grid.subdivide_cells(LABELS_PER_CELL),
        ),
    )
