"""A model's input pixels, resampled in blocks on one lattice."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from napari_srma.core.grid import Box, Grid, Window
from napari_srma.slides.slide import (
    CachedRead,
    Slide,
    TileCache,
    find_overlapping_tiles,
    paste_tile,
    read_executor,
)

_BLOCK_PX = 256
_CACHE_BYTES = 128 * 2**20
_MAX_PREFETCH_COUNT = _CACHE_BYTES // (3 * _BLOCK_PX**2) * 3 // 4


def _list_blocks(grid: Grid, window: Window) -> list[Window]:
    blocks = find_overlapping_tiles(window, (_BLOCK_PX, _BLOCK_PX)).values()
    return [block.clip_to(grid.window) for block in blocks]


class BlockReader:
    """Reads `slide` through a cache, which overlapping tiles and several models share.

    Resampling rounds by where a read starts, so fixed blocks also make the pixels independent of
    the tile size and the region.
    """

    def __init__(self, slide: Slide) -> None:
        self._slide = slide
        self._cache = TileCache(_CACHE_BYTES)

    def _get_block(self, grid: Grid, window: Window) -> CachedRead:
        def read_block() -> CachedRead:
            unreadable_boxes: list[Box] = []
            rgb = self._slide.read(grid.crop_to_window(window), unreadable_boxes)
            return CachedRead(rgb, unreadable_boxes)

        return self._cache.get_or_load((grid, window), read_block)

    def read_window(self, grid: Grid, window: Window) -> tuple[np.ndarray, list[Box]]:
        """Return the uint8 RGB of `window` within `grid`, and its unreadable boxes."""
        rgb = np.empty((*window.shape, 3), np.uint8)
        boxes: set[Box] = set()
        block_windows = _list_blocks(grid, window)
        blocks = read_executor.map(partial(self._get_block, grid), block_windows)
        for block_window, block in zip(block_windows, blocks, strict=True):
            paste_tile(rgb, window, block.rgb, block_window)
            boxes.update(block.unreadable_boxes)
        return rgb, [box for box in boxes if grid.get_overlapping_window(box).clip_to(window).size]

    def prefetch_windows(
        self, grid: Grid, windows: Iterable[Window], should_stop: Callable[[], bool]
    ) -> None:
        """Read `windows` into the cache, until `should_stop()` or the cache is nearly full."""
        blocks = dict.fromkeys(block for window in windows for block in _list_blocks(grid, window))
        for block in list(blocks)[:_MAX_PREFETCH_COUNT]:
            if should_stop():
                return
            self._get_block(grid, block)
