from itertools import combinations

import numpy as np
import pytest
from pydantic import TypeAdapter
from skimage.color import deltaE_ciede2000, rgb2lab

from napari_srma.core.classes import CODE_BY_COLOUR, COLORECTAL_CLASSES, TissueClass

SIMULATION_MATRICES = {
    "normal": np.eye(3),
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}
"""Machado, Oliveira and Fernandes (2009) at full severity, on linear RGB."""
TISSUE_COLOURS = np.array([(130, 70, 160), (225, 150, 195)])
"""Haematoxylin's purple and eosin's pink."""


def simulate_fill(code, vision):
    """Return the Lab colours of the class's fill, at the default opacity, over each tissue."""
    rgb = (COLORECTAL_CLASSES.find_class(code).colour + TISSUE_COLOURS) / 2 / 255
    linear = np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
    linear = (linear @ np.transpose(SIMULATION_MATRICES[vision])).clip(0, 1)
    return rgb2lab(
        np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    )


@pytest.mark.parametrize("vision", SIMULATION_MATRICES)
def test_fills_differ_over_tissue(vision):
    fills = {code: simulate_fill(code, vision) for code in COLORECTAL_CLASSES.codes[:-1]}
    differences = {
        (first, second): deltaE_ciede2000(fills[first], fills[second]).min()
        for first, second in combinations(fills, 2)
    }
    for pair in ("TUM", "NORM"), ("STR", "MUS"), ("TUM", "STR"):
        assert differences[pair] > 20, pair
    assert min(differences.values()) > 6


def test_saved_class_gets_the_current_colour_unless_it_has_its_own():
    tumour = COLORECTAL_CLASSES.find_class("TUM")
    adapter, fields = TypeAdapter(TissueClass), {"code": "TUM", "name": "Tumour"}
    assert adapter.validate_python(fields | {"colour": [228, 26, 28]}).colour == tumour.colour
    assert adapter.validate_python(fields | {"colour": [1, 2, 3]}).colour == (1, 2, 3)
    assert CODE_BY_COLOUR[228, 26, 28] == CODE_BY_COLOUR[tumour.colour] == "TUM"
