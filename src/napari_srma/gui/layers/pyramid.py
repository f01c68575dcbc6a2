"""A slide as the list of lazy arrays that napari draws."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Self

import numpy as np

from napari_srma.core.grid import Grid, Window
from napari_srma.slides.slide import (
    Slide,
    TileCache,
    find_overlapping_tiles,
    get_reader_thread_count,
    paste_tile,
)

_TILE_SHAPE = (256, 256)
_MAX_COARSEST_SIDE_PX = 1024
_read_executor = ThreadPoolExecutor(get_reader_thread_count(), "viewing")
"""Separate from the jobs' pool, so that drawing never waits behind their reads."""


class PyramidLevel:
    """A lazy uint8 RGB array of `slide`, downsampled by `step`."""

    dtype = np.dtype(np.uint8)
    ndim = 3

    def __init__(self, slide: Slide, step: int, cache: TileCache) -> None:
        self.slide = slide
        self._grid = Grid.from_slide_size(slide.size, step)
        self._cache = cache
        self.shape = (*self._grid.shape, 3)
        self.size = math.prod(self.shape)

    def _read_tile(self, window: Window) -> np.ndarray:
        grid = self._grid.crop_to_window(window)
        return self._cache.get_or_load(grid.box + grid.shape, partial(self.slide.read, grid))

    def _read_window(self, window: Window) -> np.ndarray:
        rgb = np.empty((*window.shape, 3), np.uint8)
        tile_windows = [
            tile_window.clip_to(self._grid.window)
            for tile_window in find_overlapping_tiles(window, _TILE_SHAPE).values()
        ]
        tiles = _read_executor.map(self._read_tile, tile_windows)
        for tile_window, tile in zip(tile_windows, tiles, strict=True):
            paste_tile(rgb, window, tile, tile_window)
        return rgb

    def __getitem__(self, key: Any) -> np.ndarray:
        keys = key if isinstance(key, tuple) else (key,)
        row_key, column_key, channel_key = (*keys, slice(None), slice(None), slice(None))[:3]
        rows = np.arange(self.shape[0])[row_key]
        columns = np.arange(self.shape[1])[column_key]
        if not (rows.size and columns.size):
            return np.empty((*rows.shape, *columns.shape, 3), np.uint8)[..., channel_key]
        window = Window(
            top=int(rows.min()),
            left=int(columns.min()),
            bottom=int(rows.max()) + 1,
            right=int(columns.max()) + 1,
        )
        row_step, column_step = (
            slice(None, None, axis_key.step) if isinstance(axis_key, slice) else 0
            for axis_key in (row_key, column_key)
        )
        return self._read_window(window)[row_step, column_step, channel_key]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __deepcopy__(self, memo: dict) -> Self:
        """Share the open file with a duplicated layer."""
        return self


def create_pyramid(slide: Slide) -> list[PyramidLevel]:
    """Create levels at exact powers of two, since napari derives their scales from their shapes."""
    halving_count = math.ceil(math.log2(max(slide.size) / _MAX_COARSEST_SIDE_PX))
    max_halving_count = int(math.log2(min(slide.size))) - 1
    halving_count = max(min(halving_count, max_halving_count), 0)
    cache = TileCache()
    return [PyramidLevel(slide, 2**level, cache) for level in range(halving_count + 1)]
