"""A map's outlines and fill as a lazy pyramid, which napari requests at screen resolution."""

import math
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np

from napari_srma.core.grid import Box, Grid, Window

OUTLINE_OPTIONS: dict[str, Any] = {
    "rgb": True,
    "multiscale": True,
    "cache": False,
    "contrast_limits": (0, 255),
    "interpolation2d": "linear",
}
"""The options of an Image layer that displays the pyramid."""
_LEVELS_PER_OCTAVE = 6
"""napari shows the coarsest level that fills the screen, so line widths vary by only 12%."""
_MAX_PIXELS_PER_SLIDE_PIXEL = 16
_COARSEST_SIDE_PX = 32
"""napari caches the coarsest level as its thumbnail, so it must be too small to be displayed."""


def _subtract_window(window: Window, inner: Window) -> list[Window]:
    """Return up to four windows that cover `window` without `inner`, which lies in it."""
    if not inner.size:
        return [window]
    parts = (
        window._replace(bottom=inner.top),
        window._replace(top=inner.bottom),
        inner._replace(left=window.left, right=inner.left),
        inner._replace(left=inner.right, right=window.right),
    )
    return [part for part in parts if part.size]


class ViewCache:
    """Keeps the last rendered view, so that a pan or a stroke renders only what changed."""

    def __init__(self, render_view: Callable[[Grid], np.ndarray]) -> None:
        self._render_view = render_view
        self._lock = threading.Lock()  # napari's asynchronous mode reads on another thread.
        self._grid: Grid | None = None
        self._window = Window(0, 0, 0, 0)
        self._rgba = np.zeros((0, 0, 4), np.uint8)
        self._stale_box: Box | None = None

    def clear(self) -> None:
        with self._lock:
            self._grid = None

    def invalidate_box(self, box: Box) -> None:
        """Render `box`, in slide coordinates, again on the next read."""
        with self._lock:
            lefts, tops, rights, bottoms = zip(box, self._stale_box or box, strict=True)
            self._stale_box = min(lefts), min(tops), max(rights), max(bottoms)

    def read_window(self, grid: Grid, window: Window) -> np.ndarray:
        with self._lock:
            rgba = np.empty((*window.shape, 4), np.uint8)
            cached = window.clip_to(self._window) if grid == self._grid else Window(0, 0, 0, 0)
            missing = _subtract_window(window, cached)
            if cached.size:
                source = self._rgba[cached.relative_to(self._window).slices]
                rgba[cached.relative_to(window).slices] = source
                if self._stale_box:
                    # Three pixels more cover the line's width and its antialiasing.
                    stale = grid.get_overlapping_window(self._stale_box).expand_by(3)
                    missing.append(stale.clip_to(cached))
            for part in missing:
                if part.size:
                    view = grid.crop_to_window(part)
                    rgba[part.relative_to(window).slices] = self._render_view(view)
            self._grid, self._window, self._rgba, self._stale_box = grid, window, rgba, None
            return rgba


class RgbaLevel:
    """A lazy uint8 RGBA array on `grid`, whose pixels come from `read_window(grid, window)`."""

    dtype = np.dtype(np.uint8)
    ndim = 3

    def __init__(self, grid: Grid, read_window: Callable[[Grid, Window], np.ndarray]) -> None:
        self.grid = grid
        self._read_window = read_window
        self.shape = (*grid.shape, 4)
        self.size = math.prod(self.shape)

    def __getitem__(self, key: Any) -> np.ndarray:
        keys = key if isinstance(key, tuple) else (key,)
        row_key, column_key, channel_key = (*keys, slice(None), slice(None), slice(None))[:3]
        rows, columns = range(self.shape[0])[row_key], range(self.shape[1])[column_key]
        (top, bottom, row_step), (left, right, column_step) = (
            (axis.start, axis.stop, slice(None, None, axis.step))
            if isinstance(axis, range)
            else (axis, axis + 1, 0)
            for axis in (rows, columns)
        )
        rgba = self._read_window(self.grid, Window(top, left, bottom, right))
        return rgba[row_step, column_step, channel_key]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __deepcopy__(self, memo: dict) -> Self:
        return self


def create_outline_pyramid(map_grid: Grid, cache: ViewCache) -> list[RgbaLevel]:
    """Return levels over the area of `map_grid`, from finest to coarsest."""
    finest = map_grid.subdivide_cells(math.ceil(map_grid.step * _MAX_PIXELS_PER_SLIDE_PIXEL))
    octave_count = math.log2(max(finest.shape) / _COARSEST_SIDE_PX)
    levels = [RgbaLevel(finest, cache.read_window)]
    for index in range(1, max(math.ceil(octave_count * _LEVELS_PER_OCTAVE), 2)):
        factor = 2 ** (index / _LEVELS_PER_OCTAVE)
        rows, columns = (max(round(length / factor), 1) for length in finest.shape)
        grid = replace(finest, step=finest.step * factor, shape=(rows, columns))
        levels.append(RgbaLevel(grid, cache.read_window))
    return levels
