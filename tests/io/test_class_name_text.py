import io
import warnings

import numpy as np
import pytest
import tifffile
from matplotlib.figure import Figure
from support.builders import make_segmentation

from napari_srma import load_result, save_result
from napari_srma.analysis.evaluation.confusion import ConfusionMatrix
from napari_srma.core.classes import ClassSet
from napari_srma.io.annotations.reader import read_ground_truth
from napari_srma.io.exports.fonts import load_font
from napari_srma.reports.plots import draw_confusion_matrix

NAMES = ("肿瘤", "종양", "腫瘍ひらがな", "Bağ dokusu", "Опухоль", "a\x01b")


@pytest.mark.parametrize("name", ["a\x01b", "a\x0bb\x00", '<a> & "b\'s" 肿瘤', "a\uffffb"])
def test_class_name_survives_ome_tiff(tmp_path, name):
    classes = ClassSet.from_names([name, "BACK"])
    result = make_segmentation(np.ones((4, 4), np.uint8), classes=classes)
    save_result(result, tmp_path / "result")
    assert load_result(tmp_path / "result").labels.classes == classes
    for path in (tmp_path / "result").glob("*.ome.tif"):
        assert "Image" in tifffile.xml2dict(tifffile.tiffcomment(path))["OME"]
    truth = read_ground_truth(tmp_path / "result/labels.ome.tif")
    assert truth.sample_on_grid(result.record, result.labels.grid, None).names == (name,)


def test_plot_has_glyphs_for_every_class_name():
    figure = Figure()
    draw_confusion_matrix(figure, ConfusionMatrix(NAMES, np.eye(len(NAMES), dtype=int)))
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        figure.savefig(io.BytesIO())
    assert not [warning for warning in caught_warnings if "Glyph" in str(warning.message)]


@pytest.mark.parametrize("name", NAMES[:-1])
def test_pillow_font_has_glyphs_for_class_name(name):
    font = load_font(name, 16)
    missing_glyph = bytes(font.getmask("\U0010fffd"))
    assert missing_glyph not in [bytes(font.getmask(character)) for character in name]
