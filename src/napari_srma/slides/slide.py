"""A slide: sRGB pixels on any grid, independent of the file format."""

import copy
import math
import threading
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from itertools import product
from typing import NamedTuple, Self

import cv2
import numpy as np
from cachetools import LRUCache
from PIL import Image, ImageCms

from napari_srma.core.cpu import get_cpu_count
from napari_srma.core.errors import MissingResolutionError, UnreadableFileError
from napari_srma.core.grid import Box, Grid, Window
from napari_srma.core.slide_frame import SlideFrame
from napari_srma.slides.backends.base import Backend, get_io_error_cause
from napari_srma.slides.backends.pixel_format import build_srgb_transform
from napari_srma.slides.fingerprint import hash_samples
from napari_srma.slides.resolution import Resolution

_CACHE_BYTES = 192 * 2**20
_MAX_READ_PIXELS = 4096**2
_MAX_SIDE_PX = 1_000_000
_PARALLEL_TILE_PX = 1024
_LEVEL_TOLERANCE = 1.06
"""A level may be coarser than the requested step by this factor."""


def get_reader_thread_count() -> int:
    """Return the CPU count, capped at 12: further threads only contend for the GIL."""
    return min(get_cpu_count(), 12)


read_executor = ThreadPoolExecutor(get_reader_thread_count(), "slide-parts")


class CachedRead(NamedTuple):
    rgb: np.ndarray
    unreadable_boxes: list[Box]

    @property
    def nbytes(self) -> int:
        return self.rgb.nbytes


class TileCache:
    """A thread-safe LRU cache of tiles, which are arrays or other values with `nbytes`."""

    def __init__(self, max_bytes: int = _CACHE_BYTES) -> None:
        # Capping a tile's size at `max_bytes` lets the cache hold one oversized strip.
        self._tiles: LRUCache = LRUCache(max_bytes, lambda tile: min(tile.nbytes, max_bytes))
        self._lock = threading.Lock()

    def get_or_load[Tile](self, key: Hashable, load_tile: Callable[[], Tile]) -> Tile:
        with self._lock:
            tile = self._tiles.get(key)
        if tile is None:
            tile = load_tile()
            with self._lock:
                self._tiles[key] = tile
        return tile


def find_overlapping_tiles(window: Window, size: tuple[int, int]) -> dict[tuple[int, int], Window]:
    """Return the windows of the `size` (width, height) tiles in `window`, by (column, row)."""
    width, height = size
    rows = range(window.top // height, math.ceil(window.bottom / height))
    columns = range(window.left // width, math.ceil(window.right / width))
    first_tile = Window(0, 0, height, width)
    return {
        (column, row): first_tile.shift_by(row * height, column * width)
        for row, column in product(rows, columns)
    }


def paste_tile(canvas: np.ndarray, window: Window, tile: np.ndarray, tile_window: Window) -> None:
    """Copy the overlap of `tile`, located at `tile_window`, into `canvas`, located at `window`."""
    overlap = tile_window.clip_to(window)
    canvas[overlap.relative_to(window).slices] = tile[overlap.relative_to(tile_window).slices]


def _build_colour_transform(profile: bytes | None) -> ImageCms.ImageCmsTransform | None:
    """Build a transform from the ICC `profile` to sRGB, or return None if none is needed."""
    transform = build_srgb_transform(profile, "RGB")
    if transform is None:
        return None
    # Many profiles are sRGB already, and applying one doubles the cost of a read.
    probe = np.array([list(product(range(0, 256, 51), repeat=3))], np.uint8)
    difference = np.asarray(transform.apply(Image.fromarray(probe)), int) - probe
    return transform if np.abs(difference).max() > 2 else None


class Slide:
    """An open slide, from `open_slide`. Close it with `close()` or a `with` statement.

    Attributes:
        name: The file name, without its directory, and with any scene: `a.czi#scene-2`.
        size: (width, height) in full-resolution pixels. Non-square pixels are stretched to
            squares of their shorter side: see `SlideFrame.pixel_scale`.
        resolution: The pixel size and its source.
    """

    def __init__(
        self,
        name: str,
        backend: Backend,
        resolution: Resolution | None = None,
        fingerprint: str | None = None,
    ) -> None:
        self.name = name
        self._known_fingerprint = fingerprint
        self.backend = backend
        self.resolution = resolution or backend.resolution
        # An override changes the size of the file's pixels, and not their shape.
        self._pixel_scale = backend.resolution.pixel_scale
        self.size = self._stretch(backend.levels[0].size)
        if max(self.size) > _MAX_SIDE_PX:
            backend.close()
            raise UnreadableFileError(
                name,
                f"is {max(self.size):,} px long, over the limit of {_MAX_SIDE_PX:,}",
                "Its header may be damaged: copy it again.",
            )
        self._cache = TileCache()
        self._gain_table: np.ndarray | None = None
        self._colour_transform = _build_colour_transform(backend.icc_profile)
        # Copies share the cache, so the file closes with the last of them.
        self.close = weakref.finalize(self._cache, backend.close)

    def _stretch(self, pair: tuple[int, int]) -> tuple[int, int]:
        """Convert (x, y) from the file's pixels to square ones."""
        return round(pair[0] * self._pixel_scale[0]), round(pair[1] * self._pixel_scale[1])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def with_resolution(self, resolution: Resolution) -> "Slide":
        slide = copy.copy(self)
        slide.resolution = resolution
        return slide

    def with_channel_gains(self, gains: tuple[float, float, float]) -> "Slide":
        """Return a copy whose `read` multiplies red, green and blue by `gains`."""
        slide = copy.copy(self)
        table = np.arange(256)[:, None, None] * gains
        slide._gain_table = table.round().clip(0, 255).astype(np.uint8)
        return slide

    @property
    def mpp(self) -> float:
        """µm per full-resolution pixel. Raises `MissingResolutionError` if it is unknown."""
        if self.resolution.mpp is None:
            raise MissingResolutionError(self.name, self.resolution.source)
        return self.resolution.mpp

    @cached_property
    def fingerprint(self) -> str:
        """A content hash, which copying or renaming the file does not change."""
        coarsest_level, stored_size = len(self.backend.levels) - 1, self.backend.levels[0].size
        offsets = [
            np.linspace(0, max(side - 32, 0), 6, dtype=int).tolist()
            for side in self.backend.levels[-1].size
        ]
        windows = (Window(y, x, y + 32, x + 32) for x, y in product(*offsets))
        pixels = (self._read_level(coarsest_level, window, None).tobytes() for window in windows)
        return self._known_fingerprint or hash_samples(tuple(map(int, stored_size)), pixels)

    @property
    def frame(self) -> SlideFrame:
        uncropped_size = self.backend.uncropped_size
        return SlideFrame(
            slide=self.name,
            slide_size=self.size,
            scan_offset=self._stretch(self.backend.scan_offset),
            uncropped_size=self._stretch(uncropped_size) if uncropped_size else None,
            pixel_scale=self._pixel_scale,
            stage=self.backend.stage,
            orientation=self.backend.orientation,
        )

    def grid(self, cell_um: float) -> Grid:
        """Cover the slide with cells of `cell_um` µm. Raises `MissingResolutionError`."""
        return Grid.from_slide_size(self.size, cell_um / self.mpp, self.mpp)

    def read(self, grid: Grid, unreadable: list[Box] | None = None) -> np.ndarray:
        """Read `grid` as uint8 sRGB of shape `(*grid.shape, 3)`.

        A corrupt tile is read as white, and its box is appended to `unreadable`. An I/O error
        raises `UnreadableFileError`.
        """
        level_index = self._select_level(grid.step)
        x_scale, y_scale = self._get_level_scale(level_index)
        offset = self.backend.levels[level_index].offset
        left, top, right, bottom = np.divide(grid.box, (x_scale, y_scale) * 2) + offset
        if (right - left) * (bottom - top) > _MAX_READ_PIXELS and grid.window.size > 1:
            rgb = np.empty((*grid.shape, 3), np.uint8)
            for subwindow in grid.window.split_into_quadrants():
                rgb[subwindow.slices] = self.read(grid.crop_to_window(subwindow), unreadable)
            return rgb

        window = Window(math.floor(top), math.floor(left), math.ceil(bottom), math.ceil(right))
        if tuple(window) == (top, left, bottom, right) and window.shape == grid.shape:
            rgb = self._read_level(level_index, window, unreadable)
        else:
            # Padding by the filter's support makes adjacent reads seamless.
            window = window.expand_by(math.ceil(2 * max(grid.step / min(x_scale, y_scale), 1)))
            box = (left - window.left, top - window.top, right - window.left, bottom - window.top)
            image = Image.fromarray(self._read_level(level_index, window, unreadable))
            rgb = np.array(image.resize(grid.shape[::-1], Image.Resampling.BICUBIC, box))
        if self._colour_transform:
            rgb = np.array(self._colour_transform.apply(Image.fromarray(rgb)))
        return rgb if self._gain_table is None else cv2.LUT(rgb, self._gain_table)

    def read_cached(self, grid: Grid, unreadable: list[Box] | None = None) -> np.ndarray:
        """Read `grid` as `read` does, through a cache that this slide's copies share."""

        def read_uncorrected() -> CachedRead:
            slide = copy.copy(self)
            slide._gain_table = None
            boxes: list[Box] = []
            return CachedRead(slide.read(grid, boxes), boxes)

        rgb, boxes = self._cache.get_or_load(grid, read_uncorrected)
        if unreadable is not None:
            unreadable += boxes
        return rgb.copy() if self._gain_table is None else cv2.LUT(rgb, self._gain_table)

    def read_region_parallel(self, grid: Grid, unreadable: list[Box] | None = None) -> np.ndarray:
        """Read `grid` as `read` does, in tiles on the shared thread pool."""
        subwindows = grid.window.split_into_tiles(_PARALLEL_TILE_PX)
        if len(subwindows) == 1:
            return self.read(grid, unreadable)
        rgb = np.empty((*grid.shape, 3), np.uint8)

        def read_into_output(subwindow: Window) -> None:
            rgb[subwindow.slices] = self.read(grid.crop_to_window(subwindow), unreadable)

        list(read_executor.map(read_into_output, subwindows))
        return rgb

    def _get_level_scale(self, level_index: int) -> tuple[float, float]:
        """Return the (width, height) of the level's pixels in full-resolution square pixels."""
        x_scale, y_scale = self.backend.levels[level_index].downsample
        return x_scale * self._pixel_scale[0], y_scale * self._pixel_scale[1]

    def _select_level(self, step: float) -> int:
        """Return the index of the coarsest level that resolves `step`."""
        max_scale = step * _LEVEL_TOLERANCE / max(self._pixel_scale)
        scales = {
            index: max(level.downsample)
            for index, level in enumerate(self.backend.levels)
            if not index or max(level.downsample) * level.min_oversampling <= max_scale
        }
        best_scale = max(scales.values())
        return next(
            index
            for index, scale in scales.items()
            if math.isclose(scale, best_scale, rel_tol=0.01)
        )

    def _read_level(
        self, level_index: int, window: Window, unreadable: list[Box] | None
    ) -> np.ndarray:
        """Read `window` in the level's own pixels, repeating the edge beyond the slide."""
        level = self.backend.levels[level_index]
        (width, height), (x_scale, y_scale) = level.size, self._get_level_scale(level_index)
        rows = np.arange(window.top, window.bottom).clip(0, height - 1)
        columns = np.arange(window.left, window.right).clip(0, width - 1)
        clipped = Window(int(rows[0]), int(columns[0]), int(rows[-1]) + 1, int(columns[-1]) + 1)
        rgb = np.full((*clipped.shape, 3), 255, np.uint8)
        for (column, row), tile_window in find_overlapping_tiles(clipped, level.tile).items():
            load_tile = partial(self.backend.read_tile, level_index, column, row)
            try:
                tile = self._cache.get_or_load((level_index, column, row), load_tile)
                paste_tile(rgb, clipped, tile, tile_window)
            except (MemoryError, UnreadableFileError):
                raise
            except Exception as error:  # Each codec raises its own exception types.
                if cause := get_io_error_cause(error):
                    raise UnreadableFileError(
                        self.name,
                        f"could not be read: {cause}",
                        "Check the disk or the network, and try again or copy it again.",
                    ) from error
                if unreadable is not None:
                    top, left, bottom, right = tile_window.clip_to(Window(0, 0, height, width))
                    unreadable.append(
                        (left * x_scale, top * y_scale, right * x_scale, bottom * y_scale)
                    )
        if clipped == window:
            return rgb
        return gather_pixels(rgb, rows - clipped.top, columns - clipped.left)


def gather_pixels(rgb: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return `rgb[rows][:, columns]` for a uint8 image of shape `(height, width, 3)`."""
    # Moving a pixel as one three-byte item is several times faster than moving its channels.
    pixels = np.ascontiguousarray(rgb).view("V3")
    return pixels.take(rows, axis=0).take(columns, axis=1).view(np.uint8)
