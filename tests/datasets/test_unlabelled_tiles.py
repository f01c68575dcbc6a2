import numpy as np
import pytest

from napari_srma.datasets.unlabelled_tiles import sample_aligned_crop


@pytest.mark.parametrize("cell_px", [8, 16])
def test_maps_stay_aligned_with_pixels_in_all_orientations(cell_px):
    cells = np.arange(96 * 160 // cell_px**2, dtype=np.uint8).reshape(1, 96 // cell_px, -1)
    rgb = np.dstack([cells[0].repeat(cell_px, 0).repeat(cell_px, 1)] * 3)
    rng, orientations = np.random.default_rng(0), set()
    for _ in range(60):
        rgb_crop, cell_crop, label = sample_aligned_crop(rng, 64, rgb, cells, np.array([[[7]]]))
        values = rgb_crop[::cell_px, ::cell_px, 0].astype(int)
        assert np.array_equal(values, cell_crop[0])
        assert label.item() == 7
        orientations.add((values[0, 1] - values[0, 0], values[1, 0] > values[0, 0]))
    assert len(orientations) == 8
