import numpy as np
import pytest

from napari_srma.analysis.label_interpolation import interpolate_labels
from napari_srma.core.grid import Grid, Window


def make_grid(values):
    return Grid(100, 50, 32, values.shape, 0.5)


@pytest.mark.parametrize("factor", [1, 3, 7, 15, 41])
def test_every_cell_keeps_its_label_at_its_centre_despite_contradicting_scores(factor):
    rng = np.random.default_rng(0)
    values = rng.integers(0, 6, (12, 14), np.uint8)
    scores = rng.integers(0, 256, (4, 12, 14), np.uint8)
    grid = make_grid(values)
    labels = interpolate_labels(values, scores, grid, grid.subdivide_cells(factor))
    assert np.array_equal(labels[factor // 2 :: factor, factor // 2 :: factor], values)


@pytest.mark.parametrize("crossing", [9.8, 10.0, 10.25])
def test_boundary_lies_where_the_scores_cross(crossing):
    ramp = np.tile(127.5 - 60 * (np.arange(20) + 0.5 - crossing), (5, 1)).clip(0, 255)
    scores = np.rint([ramp, 255 - ramp]).astype(np.uint8)
    values = scores.argmax(axis=0).astype(np.uint8) + 1
    grid = make_grid(values)
    labels = interpolate_labels(values, scores, grid, grid.subdivide_cells(40))
    assert (labels[100] == 1).sum() / 40 == pytest.approx(crossing, abs=0.08)


def test_painted_diagonal_is_straight():
    values = (1 + np.tri(20, dtype=np.uint8)).astype(np.uint8)
    scores = np.stack([np.full_like(values, 255), np.zeros_like(values)])
    grid = make_grid(values)
    labels = interpolate_labels(values, scores, grid, grid.subdivide_cells(20))
    offsets = (labels[100:300] == 2).sum(axis=1) - np.arange(100, 300)
    assert np.ptp(offsets) <= 3  # Nearest neighbours give 19.


def test_area_outside_the_grid_is_not_analysed():
    values = np.ones((2, 2), np.uint8)
    grid = make_grid(values)
    view = grid.crop_to_window(Window(-1, -1, 3, 3)).subdivide_cells(4)
    labels = interpolate_labels(values, values[None] * 255, grid, view)
    assert np.array_equal(labels, np.pad(np.ones((8, 8)), 4))
