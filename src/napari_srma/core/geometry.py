"""Outlines on a slide, as shapely geometry in slide coordinates."""

import numpy as np
import shapely

from napari_srma.core.grid import Grid, Window

_EDGE_BATCH_SIZE = 2048


def make_valid_polygon(geometry: shapely.Geometry) -> shapely.Geometry:
    """Repair the self-intersections of `geometry`, and drop its spikes and points."""
    return shapely.make_valid(geometry, method="structure", keep_collapsed=False)


def _extract_edges(geometry: shapely.Geometry) -> np.ndarray:
    """Return the edges of all rings, with shape `(edge_count, 2, 2)`: edge, endpoint, (x, y)."""
    points, ring_indices = shapely.get_coordinates(
        shapely.get_rings(shapely.get_parts(geometry)), return_index=True
    )
    return np.stack([points[:-1], points[1:]], axis=1)[ring_indices[:-1] == ring_indices[1:]]


def rasterise_in_window(geometry: shapely.Geometry, grid: Grid) -> tuple[Window, np.ndarray]:
    """Return a valid polygon's bounding window, and in it a mask of the covered cell centres.

    Scanline filling costs a hundredth of testing every cell and, unlike a drawing library's fill,
    includes no extra boundary cells.
    """
    window = Window(0, 0, 0, 0)
    if geometry.area:
        window = grid.get_overlapping_window(geometry.bounds).clip_to(grid.window)
    row_count, column_count = window.shape
    crossings = np.zeros((row_count, column_count + 1), np.uint8)
    edges = grid.crop_to_window(window).to_cells(_extract_edges(geometry)) - 0.5
    for start in range(0, len(edges), _EDGE_BATCH_SIZE):
        (x0, x1), (y0, y1) = edges[start : start + _EDGE_BATCH_SIZE].T
        start_rows, stop_rows = np.ceil(np.sort([y0, y1], axis=0)).clip(0, row_count).astype(int)
        edge_indices = np.repeat(np.arange(len(start_rows)), stop_rows - start_rows)
        row_indices = (
            np.arange(len(edge_indices))
            - np.cumsum(stop_rows - start_rows)[edge_indices]
            + stop_rows[edge_indices]
        )
        crossing_x = (
            x0[edge_indices]
            + (row_indices - y0[edge_indices]) * (x1 - x0)[edge_indices] / (y1 - y0)[edge_indices]
        )
        np.bitwise_xor.at(
            crossings, (row_indices, np.ceil(crossing_x).clip(0, column_count).astype(int)), 1
        )
    return window, np.bitwise_xor.accumulate(crossings[:, :-1], axis=1).view(bool)


def rasterise_geometry(geometry: shapely.Geometry, grid: Grid) -> np.ndarray:
    """Return a bool mask of `grid.shape`: the cells whose centres lie inside a valid polygon."""
    mask = np.zeros(grid.shape, bool)
    window, window_mask = rasterise_in_window(geometry, grid)
    mask[window.slices] = window_mask
    return mask
