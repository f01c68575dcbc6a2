"""The tiled engine: reads a slide tile by tile, and streams each tile's scores."""

import logging
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from napari_srma.analysis.quality.focus import measure_detail
from napari_srma.core.errors import GpuMemoryError, is_out_of_memory
from napari_srma.core.grid import Box, Grid, Window
from napari_srma.core.progress import Progress
from napari_srma.inference.block_reader import BlockReader
from napari_srma.inference.predictors.base import Predictor
from napari_srma.inference.tile_planning import plan_tiles
from napari_srma.models.spec import EMBEDDING_CELL_PX
from napari_srma.slides.slide import Slide, gather_pixels

if TYPE_CHECKING:
    from napari_srma.inference.predictors.dense import ConvolutionalPredictor

logger = logging.getLogger(__name__)

_MIRROR_PADDING_CELLS = 6
_MIN_TILE_CELLS = 16
_GPU_SHAPE_STEP_PX = 256
_GPU_READER_COUNT = 3


class FeatureSamples(NamedTuple):
    """The model's description of some squares of a tile, for comparison with its atlas."""

    cells: np.ndarray
    """The (row, column) of a grid cell in each square, shape `(count, 2)`."""
    descriptors: np.ndarray
    """float32 of shape `(count, dimension)`."""


@dataclass(frozen=True)
class ScoredTile:
    window: Window
    scores: np.ndarray
    """uint8 of shape `(channel, *window.shape)`."""
    unreadable_boxes: list[Box]
    detail: np.ndarray | None = None
    """The fine-detail energy of the window, if the engine has a `detail_subdivision`."""
    samples: FeatureSamples | None = None


class _TilePixels(NamedTuple):
    rgb: np.ndarray
    unreadable_boxes: list[Box]
    detail: np.ndarray | None


def _get_mirrored_indices(start: int, stop: int, length: int) -> np.ndarray:
    """Return `range(start, stop)`, reflected at both ends into `range(length)`."""
    wrapped_indices = np.arange(start, stop) % (2 * length)
    return np.minimum(wrapped_indices, 2 * length - 1 - wrapped_indices)


def _split_after_out_of_memory(failed_tile: Window, other_tiles: list[Window]) -> deque[Window]:
    """Split all tiles to half the side of `failed_tile`, or raise if that is too small."""
    side = math.ceil(max(failed_tile.shape) / 2)
    if side < _MIN_TILE_CELLS:
        raise GpuMemoryError
    logger.info("Out of memory on a tile of %s cells; retrying at %d", failed_tile.shape, side)
    tiles = failed_tile, *other_tiles
    return deque(part for tile in tiles for part in tile.split_into_tiles(side))


def _cancel_pending(pending: deque[tuple[Window, Future]]) -> None:
    """Empty `pending`, and wait for the tasks that have started, since they read the slide."""
    wait([future for _, future in pending if not future.cancel()])
    pending.clear()


class BaseEngine[PredictorT: Predictor](ABC):
    """Scores the cells of `grid`, each of `cell_px` model pixels.

    A tile is read with `margin` cells of context, on one pixel lattice, so the scores do not
    depend on the tiling.
    """

    def __init__(
        self, slide: Slide, grid: Grid, predictor: PredictorT, *, cell_px: int, margin: int
    ) -> None:
        self.reader = BlockReader(slide)
        self._grid = grid
        self._predictor = predictor
        self._cell_px = cell_px
        self.margin = margin
        self.detail_subdivision = 0
        """If above 0, `stream_tiles` measures detail in this many cells along a map cell's side."""
        self.samples_features = False
        self.sample_stride = 1
        """A dense model describes one column of squares in this many."""

    @abstractmethod
    def _get_context_window(self, tile: Window) -> Window:
        """Return the cells that must be read to score `tile`. They may extend past the grid."""

    @abstractmethod
    def _predict_tile(self, tile: Window, rgb: np.ndarray) -> np.ndarray:
        """Map the pixels of `tile`'s context window to uint8 `(channel, *tile.shape)`."""

    def _predict_and_sample(
        self, tile: Window, rgb: np.ndarray
    ) -> tuple[np.ndarray, FeatureSamples | None]:
        """Return `_predict_tile`'s scores, and feature samples if the predictor gives any."""
        return self._predict_tile(tile, rgb), None

    @property
    def _is_on_cpu(self) -> bool:
        return self._predictor.device.type == "cpu"

    @property
    def _worker_count(self) -> int:
        """The number of tiles that may be scored at once."""
        return 1

    def plan_tiles(
        self, mask: np.ndarray, tile_px: int, priority_window: Window | None
    ) -> list[Window]:
        max_side = max(tile_px // self._cell_px, 1)
        return plan_tiles(mask, max_side, self.margin, priority_window, self._worker_count)

    def _get_source_indices(self, tile: Window) -> tuple[Window, np.ndarray, np.ndarray]:
        """Return the pixel window to read, and the source of each context row and column."""
        context = self._get_context_window(tile).scale_by(self._cell_px)
        height, width = self._grid.window.scale_by(self._cell_px).shape
        rows = _get_mirrored_indices(context.top, context.bottom, height)
        columns = _get_mirrored_indices(context.left, context.right, width)
        source_window = Window(
            top=int(rows.min()),
            left=int(columns.min()),
            bottom=int(rows.max()) + 1,
            right=int(columns.max()) + 1,
        )
        return source_window, rows, columns

    def _read_tile(self, tile: Window) -> tuple[np.ndarray, list[Box]]:
        source_window, rows, columns = self._get_source_indices(tile)
        pixel_grid = self._grid.subdivide_cells(self._cell_px)
        rgb, unreadable_boxes = self.reader.read_window(pixel_grid, source_window)
        if source_window != self._get_context_window(tile).scale_by(self._cell_px):
            rgb = gather_pixels(rgb, rows - source_window.top, columns - source_window.left)
        return rgb, unreadable_boxes

    def _read_and_measure(self, tile: Window) -> _TilePixels:
        rgb, unreadable_boxes = self._read_tile(tile)
        if not (factor := self.detail_subdivision):
            return _TilePixels(rgb, unreadable_boxes, None)
        context = self._get_context_window(tile)
        padded = tile.expand_by(1).clip_to(context)
        detail = measure_detail(
            rgb[padded.relative_to(context).scale_by(self._cell_px).slices],
            padded.scale_by(factor).shape,
            self._grid.cell_um / factor,
        )
        detail = detail[tile.relative_to(padded).scale_by(factor).slices]
        return _TilePixels(rgb, unreadable_boxes, detail)

    def _score_pixels(self, tile: Window, pixels: _TilePixels) -> ScoredTile:
        if self.samples_features:
            scores, samples = self._predict_and_sample(tile, pixels.rgb)
        else:
            scores, samples = self._predict_tile(tile, pixels.rgb), None
        return ScoredTile(tile, scores, pixels.unreadable_boxes, pixels.detail, samples)

    def score_tile(self, tile: Window) -> ScoredTile:
        return self._score_pixels(tile, self._read_and_measure(tile))

    def stream_tiles(self, tiles: list[Window], progress: Progress) -> Iterator[ScoredTile]:
        """Score `tiles` in order: each on one worker, or here while threads read the next ones."""
        from napari_srma.models.devices import get_inference_thread_pool

        progress.start_stage(self._predictor.stage_name, sum(tile.size for tile in tiles))
        uses_workers = 1 < self._worker_count <= len(tiles)
        reader_count = 1 if self._is_on_cpu else _GPU_READER_COUNT
        max_pending_count = 3 * self._worker_count if uses_workers else reader_count + 1
        task: Callable = self.score_tile if uses_workers else self._read_and_measure
        queued_tiles = deque(tiles)
        pending: deque[tuple[Window, Future]] = deque()
        readers = ThreadPoolExecutor(reader_count, "slide-reader")
        pool = get_inference_thread_pool() if uses_workers else readers
        try:
            while queued_tiles or pending:
                while queued_tiles and len(pending) < max_pending_count:
                    tile = queued_tiles.popleft()
                    pending.append((tile, pool.submit(task, tile)))
                tile, future = pending.popleft()
                try:
                    result = future.result()
                    scored_tile = result if uses_workers else self._score_pixels(tile, result)
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        raise
                    other_tiles = [*(window for window, _ in pending), *queued_tiles]
                    queued_tiles = _split_after_out_of_memory(tile, other_tiles)
                    _cancel_pending(pending)
                    continue
                yield scored_tile
                progress.advance(tile.size)
        finally:
            _cancel_pending(pending)
            readers.shutdown()


class TiledEngine(BaseEngine["ConvolutionalPredictor"]):
    """Runs a fully convolutional network, with one forward pass per tile."""

    def __init__(self, slide: Slide, grid: Grid, predictor: "ConvolutionalPredictor") -> None:
        cell_px = predictor.cell_px
        margin = predictor.margin_px // cell_px
        super().__init__(slide, grid, predictor, cell_px=cell_px, margin=margin)
        self._alignment = predictor.stride_px // cell_px

    @property
    def _worker_count(self) -> int:
        from napari_srma.models.devices import get_inference_thread_count

        return get_inference_thread_count() if self._is_on_cpu else 1

    def _get_context_window(self, tile: Window) -> Window:
        bounds = self._grid.window.expand_by(_MIRROR_PADDING_CELLS).align_to(self._alignment)
        context = tile.expand_by(self.margin).align_to(self._alignment).clip_to(bounds)
        if self._is_on_cpu:
            return context
        # A GPU takes longer to select kernels for a new shape than to run it, so sizes are rounded.
        step = _GPU_SHAPE_STEP_PX // self._cell_px
        return context.pad_to_multiple(step + -step % self._alignment, bounds)

    def _predict_tile(self, tile: Window, rgb: np.ndarray) -> np.ndarray:
        tile_in_context = tile.relative_to(self._get_context_window(tile))
        return self._predictor.predict_scores(rgb)[:, *tile_in_context.slices]

    def _predict_and_sample(
        self, tile: Window, rgb: np.ndarray
    ) -> tuple[np.ndarray, FeatureSamples | None]:
        # The squares lie on a lattice of the slide. Each belongs to the tile with its first cell.
        side = EMBEDDING_CELL_PX // self._cell_px
        step = side * self.sample_stride
        squares = Window(*(edge + -edge % side for edge in tile))
        squares = squares._replace(left=tile.left + -tile.left % step)
        context = self._get_context_window(tile)
        if not squares.size:
            return self._predict_tile(tile, rgb), None
        scores, descriptors = self._predictor.predict_and_describe(
            rgb, squares.relative_to(context), self.sample_stride
        )
        scores = scores[:, *tile.relative_to(context).slices]
        if descriptors is None:
            return scores, None
        corners = np.mgrid[squares.top : squares.bottom : side, squares.left : squares.right : step]
        centres = np.minimum(corners.reshape(2, -1).T + side // 2, np.subtract(self._grid.shape, 1))
        return scores, FeatureSamples(centres, descriptors)
