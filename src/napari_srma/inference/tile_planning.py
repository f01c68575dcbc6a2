"""Partitioning of a cell mask into tiles, and their processing order."""

import math
from collections import deque
from functools import partial

import numpy as np

from napari_srma.core.grid import Window

_MAX_FIRST_TILE_CELLS = 64
_MIN_BALANCED_TILE_CELLS = 128


def _crop_to_mask(tiles: list[Window], mask: np.ndarray) -> list[Window]:
    """Crop each tile to the bounding box of its `mask` cells, and drop the empty tiles."""
    return [
        Window.from_mask(mask[tile.slices]).shift_by(tile.top, tile.left)
        for tile in tiles
        if mask[tile.slices].any()
    ]


def _split_if_cheaper(tile: Window, mask: np.ndarray, margin: int) -> list[Window]:
    """Split `tile` recursively where the skipped cells outweigh the quadrants' extra margins."""
    if max(tile.shape) <= 2 * margin + 1:
        return [tile]
    quadrants = _crop_to_mask(tile.split_into_quadrants(), mask)
    parts = [part for quadrant in quadrants for part in _split_if_cheaper(quadrant, mask, margin)]
    split_cost = sum(part.expand_by(margin).size for part in parts)
    return parts if split_cost < tile.expand_by(margin).size else [tile]


def _get_sort_key(priority_window: Window, tile: Window) -> tuple[bool, float]:
    """Order the tiles that overlap `priority_window` first, then by distance between centres."""
    row_offset, column_offset = np.subtract(tile, priority_window).reshape(2, 2).sum(axis=0)
    return not tile.clip_to(priority_window).size, math.hypot(row_offset, column_offset)


def _split_in_half(tile: Window) -> list[Window]:
    height, width = tile.shape
    if height > width:
        middle = tile.top + height // 2
        return [tile._replace(bottom=middle), tile._replace(top=middle)]
    middle = tile.left + width // 2
    return [tile._replace(right=middle), tile._replace(left=middle)]


def _balance_tiles(tiles: list[Window], mask: np.ndarray, worker_count: int) -> list[Window]:
    """Split each tile that exceeds one worker's part of the remaining work, so that none idles."""
    balanced_tiles, queued_tiles = [], deque(tiles)
    while queued_tiles:
        max_size = sum(tile.size for tile in queued_tiles) / worker_count
        tile = queued_tiles.popleft()
        if tile.size > max(max_size, _MIN_BALANCED_TILE_CELLS**2):
            queued_tiles.extendleft(reversed(_crop_to_mask(_split_in_half(tile), mask)))
        else:
            balanced_tiles.append(tile)
    return balanced_tiles


def plan_tiles(
    mask: np.ndarray,
    max_side: int,
    margin: int,
    priority_window: Window | None,
    worker_count: int = 1,
) -> list[Window]:
    """Return disjoint tiles that cover `mask`, nearest to `priority_window` first. All in cells."""
    if not mask.any():
        return []
    coarse_tiles = _crop_to_mask(Window.from_mask(mask).split_into_tiles(max_side), mask)
    tiles = [part for tile in coarse_tiles for part in _split_if_cheaper(tile, mask, margin)]
    if priority_window is not None:
        sort_key = partial(_get_sort_key, priority_window)
        tiles.sort(key=sort_key)
        if max(tiles[0].shape) > _MAX_FIRST_TILE_CELLS:  # A small tile shows a result sooner.
            tiles[:1] = sorted(_crop_to_mask(tiles[0].split_into_quadrants(), mask), key=sort_key)
    return _balance_tiles(tiles, mask, worker_count) if worker_count > 1 else tiles
