import numpy as np
import pytest
import torch

from napari_srma import Progress
from napari_srma.core.classes import COLORECTAL_CLASSES
from napari_srma.core.grid import Grid
from napari_srma.inference.segmenter import Segmenter

SHAPE = 200, 200
FOCUS = np.s_[96:104, 96:104]
"""100 µm across."""


def smooth_regions(*regions):
    """Smooth (selection, {code: probability}) regions of uniform colour, and return the codes."""
    mask = np.ones(SHAPE, bool)
    segmenter = Segmenter(Grid(0, 0, 12.8, SHAPE, 1), mask, mask, COLORECTAL_CLASSES)
    for selection, probabilities in regions:
        for code, plane in zip(COLORECTAL_CLASSES.codes, segmenter.scores.values, strict=True):
            plane[selection] = round(255 * probabilities.get(code, 0.003))
    segmenter.smooth_labels(np.full((*SHAPE, 3), 150, np.uint8), torch.device("cpu"), Progress())
    return np.array(COLORECTAL_CLASSES.codes)[segmenter.labels.values - 1]


@pytest.mark.parametrize(("outer", "strip"), [("MUC", "STR"), ("TUM", "STR"), ("MUC", "TUM")])
def test_confident_strip_of_two_map_pixels_survives(outer, strip):
    codes = smooth_regions((np.s_[:], {outer: 0.95}), (np.s_[:, 99:101], {strip: 0.9, outer: 0.07}))
    assert (codes[:, 99:101] == strip).all()
    assert np.count_nonzero(codes == strip) == 400


def test_unconfident_speck_is_removed():
    speck = np.s_[100, 100], {"MUS": 0.6, "STR": 0.38}
    assert (smooth_regions((np.s_[:], {"STR": 0.95}), speck) == "STR").all()


@pytest.mark.parametrize("outer", ["LYM", "NORM"])
def test_isolated_tumour_focus_survives_only_if_confident(outer):
    tissue = np.s_[:], {outer: 0.95}
    confident = smooth_regions(tissue, (FOCUS, {"TUM": 0.95, outer: 0.02}))
    assert (confident[97:103, 97:103] == "TUM").all()
    assert (smooth_regions(tissue, (FOCUS, {"TUM": 0.65, outer: 0.32})) == outer).all()


def test_unconfident_tumour_survives_beside_confident_tumour():
    regions = (np.s_[:], {"STR": 0.95}), (np.s_[:, :70], {"TUM": 0.95})
    codes = smooth_regions(*regions, (FOCUS, {"TUM": 0.65, "STR": 0.32}))
    assert (codes[98:102, 98:102] == "TUM").all()
