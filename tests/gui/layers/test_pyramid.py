import numpy as np
import pytest

from napari_srma import open_slide
from napari_srma.gui.layers.pyramid import create_pyramid


def test_all_levels_of_a_large_slide_are_aligned():
    gradient = np.arange(10_000).astype(np.uint16)[None, :, None] * 6
    levels = create_pyramid(open_slide(np.broadcast_to(gradient, (10_000, 10_000, 3))))
    assert [level.shape[0] for level in levels] == [10_000, 5000, 2500, 1250, 625]
    intensities = [int(level[0, round(0.8 * level.shape[1]), 0]) for level in levels[:3]]
    assert intensities == pytest.approx([8000 * 6 / 256] * 3, abs=1)
