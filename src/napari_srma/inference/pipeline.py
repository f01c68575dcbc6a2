"""The pipeline behind `segment`, `cam` and `embed`: `prepare_slide`, then `predict_slide`."""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from napari_srma.core.atomic_write import check_writable
from napari_srma.core.errors import InputError
from napari_srma.core.geometry import make_valid_polygon, rasterise_geometry
from napari_srma.core.grid import Box, Grid, Window
from napari_srma.core.maps import RunRecord
from napari_srma.core.progress import Progress
from napari_srma.inference.block_reader import BlockReader
from napari_srma.inference.predictors.base import Predictor
from napari_srma.inference.quality_check import QualityCheck
from napari_srma.inference.score_accumulator import ScoreAccumulator
from napari_srma.inference.tile_planning import plan_tiles
from napari_srma.io.annotations.reader import read_region
from napari_srma.models.spec import ModelSpec
from napari_srma.slides.reader import open_slide
from napari_srma.slides.resolution import Resolution
from napari_srma.slides.slide import Slide
from napari_srma.slides.tissue_detection import DetectedTissue, detect_tissue

logger = logging.getLogger(__name__)

type RegionSource = shapely.Geometry | str | Path
"""Geometry in full-resolution pixels, or the path of an annotation file."""
type SlideSource = str | Path | np.ndarray | Slide
"""The path of a slide, an RGB array of shape `(height, width, 3)`, or an open slide."""

_MAX_CELL_COUNT = 60_000_000
_DETECTION_MARGIN_CELLS = 32
_PREFETCH_MARGIN_PX = 128
_DETECTION_CELL_UM = 13
"""The approximate cell size for tissue detection. Much larger cells would miss fat."""


@dataclass(frozen=True, kw_only=True)
class PreparedSlide:
    """A slide with the cells of `grid` that a model is to score."""

    slide: Slide
    reader: BlockReader
    grid: Grid
    region_mask: np.ndarray
    """bool of `grid.shape`: the cells to analyse, glass included."""
    tissue_mask: np.ndarray
    """bool of `grid.shape`: the detected tissue, which may extend past `region_mask`."""
    colours: np.ndarray
    """uint8 of shape `(*grid.shape, 3)`: the mean RGB of each cell."""
    window: Window
    """The cells in which tissue was sought."""
    subdivision: int
    detected: DetectedTissue
    """The detection in `window`, with each cell split into `subdivision` × `subdivision`."""

    def get_section_mask(self) -> np.ndarray:
        """Return the cells of `tissue_mask` that are not glass, judged without a model."""
        mask = np.zeros(self.grid.shape, bool)
        mask[self.window.slices] = self.detected.downsample_by(self.subdivision).section_mask
        return mask


def ensure_list(value: Any) -> list[Any]:
    """Return a sequence other than a string as a list, and wrap anything else in one."""
    is_sequence = isinstance(value, Sequence) and not isinstance(value, str)
    return list(value) if is_sequence else [value]


@contextmanager
def open_slide_source(slide: SlideSource, output_path: str | Path | None) -> Iterator[Slide]:
    """Open `slide` unless it is open already, and check that `output_path` is writable."""
    with nullcontext(slide) if isinstance(slide, Slide) else open_slide(slide) as opened_slide:
        if output_path is not None:
            check_writable(Path(output_path))
        yield opened_slide


def override_resolution(slide: Slide, mpp: float | None) -> Slide:
    return slide if mpp is None else slide.with_resolution(Resolution.from_override(mpp))


def create_map_grid(slide: Slide, spec: ModelSpec, cell_px: int | None = None) -> Grid:
    """Return the model's grid on `slide`. Raises `InputError` if it is too coarse or too large."""
    max_mpp = spec.required_mpp * spec.max_upsampling
    if slide.mpp > max_mpp:
        raise InputError(
            f"{slide.name} is too coarse for the model: it has {slide.mpp:.3g} µm/px, and the "
            f"model needs {max_mpp:.3g} or finer. Use a higher magnification."
        )
    grid = slide.grid((cell_px or spec.cell_px) * spec.required_mpp)
    if grid.window.size > _MAX_CELL_COUNT:
        raise InputError(
            f"At {slide.mpp:.3g} µm/px, {slide.name} would cover more than "
            f"{_MAX_CELL_COUNT * grid.cell_mm2:,.0f} mm². Check its resolution."
        )
    return grid


def rasterise_region(
    slide: Slide, grid: Grid, region: RegionSource | np.ndarray | None
) -> np.ndarray:
    """Return `region` as a bool mask of `grid.shape`. None selects the whole slide."""
    if region is None:
        return np.ones(grid.shape, bool)
    if isinstance(region, np.ndarray):
        if region.shape != grid.shape:
            raise InputError(
                "That model's map pixels have another size. Use the model that made the map."
            )
        return region
    if not isinstance(region, shapely.Geometry):
        region = read_region(region, slide.frame)
    region_mask = rasterise_geometry(make_valid_polygon(region), grid)
    if not region_mask.any():
        width, height = slide.size
        raise InputError(
            f"The region lies outside {slide.name} ({width} × {height} px), or is smaller than "
            f"one {grid.cell_um:g} µm map pixel. Choose a region on the slide."
        )
    return region_mask


def make_no_tissue_error(slide: Slide, unreadable_boxes: Collection[Box] = ()) -> InputError:
    if unreadable_boxes:
        return InputError(f"{slide.name} is damaged: its tissue cannot be read. Copy it again.")
    return InputError(
        f"No tissue was found in the chosen region of {slide.name}. "
        "Choose a region with H&E-stained tissue."
    )


def prepare_slide(
    slide: Slide, grid: Grid, region: RegionSource | np.ndarray | None, progress: Progress
) -> PreparedSlide:
    """Rasterise `region` and detect its tissue. Raises `InputError` if it has none."""
    region_mask = rasterise_region(slide, grid, region)
    window = Window.from_mask(region_mask).expand_by(_DETECTION_MARGIN_CELLS).clip_to(grid.window)
    subdivision = 1
    if grid.cell_um > 2 * _DETECTION_CELL_UM:
        subdivision = round(grid.cell_um / _DETECTION_CELL_UM)
    detection_grid = grid.crop_to_window(window).subdivide_cells(subdivision)
    fine_detection = detect_tissue(slide, detection_grid, progress)
    detected = fine_detection.downsample_by(subdivision)
    tissue_mask = np.zeros(grid.shape, bool)
    tissue_mask[window.slices] = detected.mask
    if not tissue_mask[region_mask].any():
        raise make_no_tissue_error(slide)
    colours = np.zeros((*grid.shape, 3), np.uint8)
    colours[window.slices] = detected.colours
    return PreparedSlide(
        slide=slide,
        reader=BlockReader(slide),
        grid=grid,
        region_mask=region_mask,
        tissue_mask=tissue_mask,
        colours=colours,
        window=window,
        subdivision=subdivision,
        detected=fine_detection,
    )


def prefetch_pixels(
    prepared: PreparedSlide, spec: ModelSpec, tile_px: int, should_stop: Callable[[], bool]
) -> None:
    """Cache the pixels that `predict_slide` will read first, until `should_stop()`."""
    mask, cell_px = prepared.tissue_mask & prepared.region_mask, spec.cell_px
    tiles = plan_tiles(mask, max(tile_px // cell_px, 1), _PREFETCH_MARGIN_PX // cell_px + 1, None)
    windows = (tile.scale_by(cell_px) for tile in tiles)
    prepared.reader.prefetch_windows(prepared.grid.subdivide_cells(cell_px), windows, should_stop)


def predict_slide(
    prepared: PreparedSlide,
    predictor: Predictor,
    *,
    tile_px: int,
    progress: Progress,
    accumulator: ScoreAccumulator | None = None,
    priority_box: Box | None = None,
    on_update: Callable[[Window], None] | None = None,
    quality_check: QualityCheck | None = None,
) -> ScoreAccumulator:
    """Score the region's tissue into `accumulator`, or into a new one, and return it.

    Tiles nearest to `priority_box` (full-resolution pixels) run first, and `on_update` is called
    with each window that changes. Unreadable cells are removed from the accumulator's masks.
    """
    slide, grid, channel_count = prepared.slide, prepared.grid, predictor.channel_count
    if accumulator is None:
        accumulator = ScoreAccumulator(
            grid, prepared.region_mask, prepared.tissue_mask, channel_count
        )
    engine = predictor.create_engine(slide, grid, accumulator.tissue_mask)
    engine.reader = prepared.reader
    if quality_check:
        engine.sample_stride = quality_check.sample_stride
        engine.detail_subdivision = quality_check.detail_subdivision
        engine.samples_features = predictor.model.atlas is not None
    priority_window = grid.get_overlapping_window(priority_box) if priority_box else None
    tiles = engine.plan_tiles(accumulator.tissue_mask, tile_px, priority_window)
    logger.info("Running %s on %d tiles of %s", predictor.model.name, len(tiles), slide.name)
    for tile in engine.stream_tiles(tiles, progress):
        scores, features = np.split(tile.scores, [channel_count])
        accumulator.add_scores(tile.window, scores)
        if quality_check:
            quality_check.add_tile(tile)
        if len(features):
            accumulator.add_features(tile.window, features)
        excluded_windows = map(accumulator.exclude_unreadable_box, tile.unreadable_boxes)
        for window in (*excluded_windows, tile.window):
            if on_update:
                on_update(window)
    if accumulator.unreadable_boxes:
        logger.info("Skipped unreadable boxes %s", sorted(accumulator.unreadable_boxes))
    return accumulator


def create_run_record(
    slide: Slide,
    predictor: Predictor,
    accumulator: ScoreAccumulator,
    *,
    start_time: float,
    smoothed: bool,
) -> RunRecord:
    """Describe a finished run. `start_time` is a `time.perf_counter` value."""
    return RunRecord(
        **dict(slide.frame),
        slide_id=slide.fingerprint,
        mpp=slide.mpp,
        mpp_source=slide.resolution.source,
        model=predictor.model.name,
        model_sha256=predictor.model.sha256,
        smoothed=smoothed,
        device=str(predictor.device),
        precision=predictor.precision,
        seconds=round(time.perf_counter() - start_time, 2),
        unreadable_tiles=tuple(sorted(accumulator.unreadable_boxes)),
    )
