import numpy as np
import pytest
import torch
from support.builders import make_background, make_texture

from napari_srma.core.classes import ClassSet
from napari_srma.datasets.tiles.glass import detect_glass, relabel_glass

CLASSES = ClassSet.from_names(["TUM", "STR", "ADI", "BACK"])


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("TUM+STR", ["TUM+STR", "BACK", "BACK"]),
        ("STR+ADI", ["STR+ADI", "ADI+BACK", "BACK"]),
        ("TUM+STR+ADI+BACK", ["TUM+STR+ADI+BACK", "ADI+BACK", "BACK"]),
        ("ADI", ["ADI", "ADI", "ADI"]),
        ("", ["", "", ""]),
    ],
)
def test_glass_is_never_a_cellular_class(label, expected):
    rgb = make_texture(480, 480)
    rgb[100:160, 100:160], rgb[:, 300:] = make_background(60, 60), make_background(480, 180)
    allowed = torch.tensor([code in label.split("+") for code in CLASSES.codes])
    allowed = relabel_glass(
        allowed[None, :, None, None].expand(1, -1, 48, 48),
        torch.from_numpy(detect_glass(rgb))[None, None],
        CLASSES,
    )
    tissue_lumen_and_glass = allowed[0, :, 13, [2, 13, 40]].T.numpy()
    assert ["+".join(np.compress(row, CLASSES.codes)) for row in tissue_lumen_and_glass] == expected
