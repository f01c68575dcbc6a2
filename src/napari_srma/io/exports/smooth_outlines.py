"""Smoothing the borders of a label map without changing its topology."""

import numpy as np
import shapely

_MAX_SHIFT_CELLS = 0.4
_TOLERANCE_CELLS = 0.03
_ITERATION_COUNT = 20
_TAUBIN_FACTORS = 0.5, -0.52
"""Alternating these steps towards the neighbours' mean smooths a line without shrinking it."""


def smooth_border_lines(lines: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Smooth `lines`, which run in unit steps along the cell borders of a raster of `shape`.

    As in marching squares, each step becomes one vertex between the two cell centres that it
    separates, so lines never cross. Junctions and the raster's outer edge stay fixed.
    """
    corners, corner_lines = shapely.get_coordinates(lines, return_index=True)
    is_step = corner_lines[:-1] == corner_lines[1:]
    starts, ends = corners[:-1][is_step], corners[1:][is_step]
    step_lines = corner_lines[:-1][is_step]
    is_first, is_last = np.r_[True, ~is_step][:-1][is_step], np.r_[~is_step, True][1:][is_step]

    def is_on_edge(points: np.ndarray) -> np.ndarray:
        return ((points == 0) | (points == shape[::-1])).any(axis=1)

    terminals = np.concatenate([starts[is_first], ends[is_last]])
    _, terminal_ids, degrees = np.unique(terminals, axis=0, return_inverse=True, return_counts=True)
    is_ring = degrees[terminal_ids[: len(lines)]] == 2
    keeps_start = is_on_edge(starts) | (is_first & ~is_ring[step_lines])
    keeps_end = is_last & ~is_ring[step_lines]

    midpoints = (starts + ends) / 2
    is_kept = np.stack([keeps_start, np.ones_like(keeps_start), keeps_end], axis=1)
    points = np.stack([starts, midpoints, ends], axis=1)[is_kept]
    normals = np.zeros((len(starts), 3, 2))
    normals[:, 1] = np.abs(ends - starts)[:, ::-1] * ~is_on_edge(midpoints)[:, None]
    max_shifts = normals[is_kept] * _MAX_SHIFT_CELLS
    point_lines = np.repeat(step_lines, is_kept.sum(axis=1))

    firsts = np.flatnonzero(np.diff(point_lines, prepend=-1))
    lasts = np.r_[firsts[1:], len(points)] - 1
    previous, following = np.arange(len(points)) - 1, np.arange(len(points)) + 1
    previous[firsts], following[lasts] = lasts, firsts
    lower_bounds, upper_bounds = points - max_shifts, points + max_shifts
    for factor in _TAUBIN_FACTORS * _ITERATION_COUNT:
        neighbour_means = (points[previous] + points[following]) / 2
        points = (points + factor * (neighbour_means - points)).clip(lower_bounds, upper_bounds)

    indices = np.insert(np.arange(len(points)), lasts[is_ring] + 1, firsts[is_ring])
    smoothed = shapely.linestrings(points[indices], indices=point_lines[indices])
    return shapely.simplify(smoothed, _TOLERANCE_CELLS)
