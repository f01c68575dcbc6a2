"""Random rotation, scale, reflection and mosaics for batches of views."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from napari_srma.datasets.tiles.cache import TILE_CELLS
from napari_srma.models.spec import CELL_PX

_CENTRE_JITTER = 0.25
"""How far a view's centre moves from the chosen cell, as a fraction of the view's side."""
_MIRRORED_PROBABILITY = 0.12
_MIRRORED_HALF_SIDE_CELLS = (3, 7)
_MOSAIC_PROBABILITY = 0.5
_MOSAIC_OCTAVES = (96, 1, 1), (24, 0.5, 1), (14, 1.5, 0.3)
"""Knot spacing in pixels, maximum amplitude and probability. The last makes small nests."""


def draw_sampling_grids(
    rng: np.random.Generator,
    *,
    centres: np.ndarray,
    zoom_ranges: np.ndarray,
    side_px: int,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """Return `grid_sample` grids into tiles, for the pixels and for the map cells of each view.

    `centres` is (batch, 2) as (x, y) in cells, and `zoom_ranges` is (batch, 2). Some views repeat
    a small square by reflection, as the engine does at the edge of a small image.
    """
    count, side_cells = len(centres), side_px // CELL_PX
    angles = rng.uniform(0, 2 * np.pi, count)
    scales = np.exp(-rng.uniform(*np.log(zoom_ranges).T))
    flips = rng.choice([-1, 1], count)
    cos, sin = scales * np.cos(angles), scales * np.sin(angles)
    is_mirrored = rng.random(count) < _MIRRORED_PROBABILITY
    half_sides = np.where(
        is_mirrored, rng.uniform(*_MIRRORED_HALF_SIDE_CELLS, count), 4 * side_cells
    )
    jitter = np.minimum(_CENTRE_JITTER * side_cells, half_sides / 2)[:, None]
    margin = np.minimum(min(side_cells, TILE_CELLS) / 3, half_sides / 2)[:, None]
    centres = (centres + jitter * rng.uniform(-1, 1, (count, 2))).clip(margin, TILE_CELLS - margin)
    parameters = np.column_stack([flips * cos, flips * sin, -sin, cos, centres, half_sides])
    x_axes, y_axes, origins, limits = torch.tensor(
        parameters[:, None, None], dtype=torch.float32, device=device
    ).split(2, dim=-1)

    def build_grid(point_count: int) -> Tensor:
        steps = ((torch.arange(point_count, device=device) + 0.5) / point_count - 0.5) * side_cells
        offsets = steps[:, None] * x_axes + steps[:, None, None] * y_axes
        folded = limits - ((offsets + limits) % (4 * limits) - 2 * limits).abs()
        return (origins + folded) * (2 / TILE_CELLS) - 1

    return build_grid(side_px), build_grid(side_cells)


def draw_mosaic_masks(
    rng: np.random.Generator, count: int, side_px: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return each view's partner index, and a mask (count, 1, side, side) of what they swap.

    The masks have winding borders, islands and strands, which patches lack and slides have.
    """
    pair_count = (count + 1) // 2
    field = torch.zeros((pair_count, 1, side_px, side_px), device=device)
    for knot_spacing_px, max_amplitude, probability in _MOSAIC_OCTAVES:
        knot_count = side_px // knot_spacing_px + 2
        amplitudes = max_amplitude * rng.uniform(0.1, 1, (pair_count, 1, 1, 1))
        amplitudes *= rng.random(amplitudes.shape) < probability
        noise = amplitudes * rng.normal(size=(pair_count, 1, knot_count, knot_count))
        field += functional.interpolate(field.new_tensor(noise), side_px, mode="bicubic")
    is_mosaic = rng.random(pair_count) < _MOSAIC_PROBABILITY
    thresholds = np.where(is_mosaic, rng.uniform(0, 0.5, pair_count), np.inf)
    masks = field > field.new_tensor(thresholds)[:, None, None, None]
    indices = torch.arange(count, device=device)
    return (indices ^ 1).clamp(max=count - 1), masks[indices // 2]
