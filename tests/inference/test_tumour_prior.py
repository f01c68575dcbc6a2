import numpy as np

from napari_srma.core.classes import ClassSet
from napari_srma.core.grid import Grid
from napari_srma.core.maps import ScoreMap
from napari_srma.inference.tumour_prior import apply_tumour_prior


def test_doubtful_tumour_survives_only_near_confident_tumour():
    tumour = np.zeros((100, 600), np.uint8)
    tumour[20:80, 20:80] = 250
    near, far = np.s_[48:52, 90:94], np.s_[48:52, 550:554]
    tumour[near] = tumour[far] = 150
    values = np.stack([tumour, 255 - tumour, np.zeros_like(tumour)])
    classes = ClassSet.from_names(["TUM", "STR"]).with_background()

    adjusted = apply_tumour_prior(ScoreMap(Grid(0, 0, 8, tumour.shape, 1.6), classes, values))

    is_tumour = adjusted.argmax(axis=0) == 0
    assert is_tumour[20:80, 20:80].all() and is_tumour[near].all()
    assert not is_tumour[far].any()
    assert (adjusted[0] <= tumour).all()
    np.testing.assert_array_equal(adjusted[1:], values[1:])
