"""Converting ground truth of any format to annotation regions."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from napari_srma.core.errors import InputError
from napari_srma.core.grid import Grid
from napari_srma.core.ground_truth import GroundTruth
from napari_srma.core.slide_frame import CoordinateOrigin
from napari_srma.datasets.recipe import DENSE_MPP
from napari_srma.io.annotations.drawn import Annotations, AnnotationScoring
from napari_srma.io.annotations.mask_classes import MAX_MASK_CLASSES
from napari_srma.io.annotations.mask_names import get_exported_slide_name
from napari_srma.io.annotations.mask_reader import open_mask_reader
from napari_srma.io.annotations.masks import MaskAnnotation
from napari_srma.io.annotations.outlines import Outlines, Region
from napari_srma.io.annotations.reader import read_ground_truth
from napari_srma.io.exports.geojson import trace_slide_outlines
from napari_srma.models.spec import CELL_PX
from napari_srma.slides.slide import Slide
from napari_srma.study.ground_truth import load_annotations
from napari_srma.study.study import Study
from napari_srma.workflows.annotations.editing import Regions, snap_regions
from napari_srma.workflows.cohort.ground_truth import SlideTruth

_MAX_UNCALIBRATED_SIDE = 2000
_MASK_SUBDIVISION = 3
"""Odd, so that the centre of each map pixel is also the centre of a traced cell."""
_MAX_TRACED_CELLS = 50_000_000
_PROBE_SIDE = 256
_ASPECT_TOLERANCE = 0.02
_MASK_NAME_PATTERN = re.compile("mask|annotation|truth|label", re.IGNORECASE)


@dataclass(frozen=True)
class ImportedRegions:
    source: str
    regions: Regions
    notes: tuple[str, ...]


def convert_to_regions(
    truth: GroundTruth,
    slide: Slide,
    origin: CoordinateOrigin | None = None,
    map_grid: Grid | None = None,
) -> ImportedRegions:
    """Place `truth` on `slide`. A mask is traced so that its scores on `map_grid` are unchanged.

    Raises `InputError` if `truth` is empty or does not fit the slide.
    """
    if map_grid is not None:
        grid = map_grid
    elif slide.resolution.mpp:
        grid = slide.grid(DENSE_MPP * CELL_PX)
    else:
        grid = Grid.from_max_side(slide.size, _MAX_UNCALIBRATED_SIDE)
    if isinstance(truth, Outlines):
        notes = truth.sample_on_grid(slide.frame, grid, origin).notes
        regions = truth.to_slide_coordinates(slide.frame, origin).regions
        return ImportedRegions(truth.source, snap_regions(regions), notes)
    is_on_grid = isinstance(truth, MaskAnnotation) and truth.size == grid.shape[::-1]
    if not is_on_grid and grid.window.size * _MASK_SUBDIVISION**2 <= _MAX_TRACED_CELLS:
        grid = grid.subdivide_cells(_MASK_SUBDIVISION)
    truth_map = truth.sample_on_grid(slide.frame, grid, origin)
    regions = [
        Region(truth_map.names[value - 1], outline)
        for value, _, outline in trace_slide_outlines(truth_map.values, grid, slide.size)
    ]
    if not regions:
        raise InputError(f"{truth.source} is empty: all of its pixels are unannotated.")
    return ImportedRegions(truth.source, snap_regions(regions), truth_map.notes)


def is_mask_of_slide(path: Path, slide: Slide) -> bool:
    """Return whether the image `path` covers `slide` or a named region, and looks like a mask."""
    fractions = (np.arange(_PROBE_SIDE) + 0.5) / _PROBE_SIDE
    try:
        reader = open_mask_reader(path)
        sizes = np.array([slide.size, slide.frame.uncropped_size or slide.size])
        aspect_ratio = reader.size[0] / reader.size[1]
        is_whole = np.isclose(sizes[:, 0] / sizes[:, 1], aspect_ratio, _ASPECT_TOLERANCE).any()
        if not (is_whole or get_exported_slide_name(path.name)):
            return False
        pixels = reader.read_pixels(fractions, fractions)
    except Exception:  # Each codec raises its own exception types. The slide reader reports them.
        return False
    colours = np.unique(pixels.reshape(-1, pixels.shape[2]), axis=0)
    if reader.is_lossy:
        return bool(_MASK_NAME_PATTERN.search(path.stem))
    return 1 < len(colours) <= MAX_MASK_CLASSES


def load_slide_annotations(
    study: Study, slide_id: str, slide: Slide
) -> tuple[Annotations, Annotations]:
    """Return the slide's saved annotations, and those in effect.

    A slide without saved annotations has those of the ground truth file that a cohort run gave it.
    """
    with study.open_store(slide_id) as store:
        saved = load_annotations(store.directory)
    source = study.get_truth_source(slide_id)
    truth = SlideTruth.from_json(source) if source else None
    if saved.regions or truth is None:
        return saved, saved
    try:
        imported = convert_to_regions(
            read_ground_truth(truth.get_file()), slide, truth.settings.origin
        )
    except InputError:  # The slide's row reports the cause as `not_scored`.
        return saved, saved
    return saved, Annotations(imported.regions, AnnotationScoring(**dict(truth.settings)))
