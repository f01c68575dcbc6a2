import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from napari_srma.core.classes import COLORECTAL_CLASSES
from napari_srma.core.corrections import Corrections
from napari_srma.core.grid import Grid, Window


@given(st.integers(1, 90), st.integers(1, 90), st.integers(1, 50))
def test_tiles_cover_each_cell_once(rows, columns, side):
    coverage = np.zeros((rows, columns))
    for tile in Window(0, 0, rows, columns).split_into_tiles(side):
        coverage[tile.slices] += 1
        assert max(tile.shape) <= side
    assert (coverage == 1).all()


@given(st.floats(0.3, 300), st.integers(0, 5000), st.integers(0, 5000))
def test_cropped_grid_box_maps_back_to_its_window(step, top, left):
    grid, window = Grid(3, 7, step, (6000, 6000)), Window(top, left, top + 9, left + 4)
    assert grid.get_overlapping_window(grid.crop_to_window(window).box) == window


def test_napari_offset_aligns_pixel_corners():
    grid = Grid(64, 32, 16, (4, 4))
    corner = np.array(grid.napari_offset) - grid.step / 2
    assert Grid.from_napari(corner).tolist() == [64, 32]


@given(st.floats(0.3, 300), st.floats(-1e6, 1e6), st.floats(-1e6, 1e6), st.integers(1, 9))
def test_cell_slide_and_napari_coordinates_agree(step, x, y, factor):
    grid, cell = Grid(x, y, step, (50, 70)), np.array([12.5, 30.5])
    centre = grid.to_slide(cell)
    assert grid.to_cells(centre) == pytest.approx(cell, abs=1e-6)
    assert grid.subdivide_cells(factor).to_slide(cell * factor) == pytest.approx(centre, abs=1e-6)
    napari_point = np.array(grid.napari_offset) + step * np.array([30, 12])
    assert Grid.from_napari(napari_point) == pytest.approx(centre, abs=1e-6)


@given(st.lists(st.integers(0, 99), min_size=4, max_size=4, unique=True), st.integers(1, 120))
def test_padded_window_contains_original_and_stays_within_bounds(edges, multiple):
    (top, bottom), (left, right) = sorted(edges[:2]), sorted(edges[2:])
    window, bounds = Window(top, left, bottom, right), Window(0, 0, 99, 99)
    padded = window.pad_to_multiple(multiple, bounds)
    assert (window.clip_to(padded), padded.clip_to(bounds)) == (window, padded)
    assert all(side % multiple == 0 or side == 99 for side in padded.shape)


@given(st.floats(20, 60), st.floats(5, 20), st.integers(0, 15), st.integers(0, 11))
def test_corrections_round_trip_through_finer_grid(coarse_step, fine_step, row, column):
    grid = Grid.from_slide_size((800, 1000), coarse_step)
    fine_grid = Grid.from_slide_size((800, 1000), min(fine_step, coarse_step / 2))
    corrections = Corrections.create_empty(grid, COLORECTAL_CLASSES)
    corrections.values[row, column] = 3
    upsampled = corrections.resample_to_grid(fine_grid, COLORECTAL_CLASSES)
    restored = upsampled.resample_to_grid(grid, COLORECTAL_CLASSES)
    assert np.array_equal(restored.values, corrections.values)
