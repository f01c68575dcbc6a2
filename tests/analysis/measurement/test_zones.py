"""The default bed and its margin, on constructed maps of 16 µm cells."""

from dataclasses import replace

import numpy as np
import pytest
from support.builders import make_segmentation, paint_labels
from support.measurement import BACK, DEB, MUC, MUS, NORM, STR, TUM

from napari_srma import measure


def make_normal_wall():
    """Make labels, from the top: lumen, crypts in lamina propria, submucosa and muscle."""
    values = np.full((400, 500), MUS)
    values[:100], values[100:220] = BACK, STR
    values[100:140, np.arange(500) % 7 < 5] = NORM
    return values


def make_carcinoma():
    values = make_normal_wall()
    values[100:260, 200:320] = TUM
    return values


def test_mucosa_and_its_specks_are_outside_the_bed():
    values = make_carcinoma()
    expected = measure(make_segmentation(values)).masks["tumour_bed"]
    values[110:120, 150:160] = values[125:133, 350:358] = TUM
    bed = measure(make_segmentation(values)).masks["tumour_bed"]
    np.testing.assert_array_equal(bed, expected)
    np.testing.assert_array_equal(bed, make_carcinoma() == TUM)


def test_mucosa_between_and_inside_tumours_is_outside_the_bed():
    values = make_carcinoma()
    values[100:260, 350:420] = TUM
    values[170:190, 240:270] = NORM
    measurement = measure(make_segmentation(values))
    assert measurement.figures.zones["tumour_bed"].share["NORM"] == 0
    assert measurement.masks["tumour_bed"][200, 335]
    assert not measurement.masks["inner_margin"][180, 272]


def test_bud_in_the_wall_joins_the_bed():
    values = make_carcinoma()
    values[275:283, 250:258] = TUM
    assert measure(make_segmentation(values)).masks["tumour_bed"][278, 253]


@pytest.mark.parametrize("content", [MUC, DEB])
def test_luminal_content_is_outside_the_bed_and_the_margin(content):
    values = make_carcinoma()
    values[60:100, 50:450] = content
    masks = measure(make_segmentation(values)).masks
    assert not any(masks[zone][:100].any() for zone in masks)
    assert not masks["inner_margin"][105, 260]


def test_chain_of_mucin_pools_in_the_wall_is_in_the_bed():
    values = make_carcinoma()
    values[260:300, 200:320] = values[320:370, 100:300] = MUC
    values[350:390, 440:490] = MUC
    bed = measure(make_segmentation(values)).masks["tumour_bed"]
    assert (bed[280, 260], bed[350, 120], bed[370, 470]) == (True, True, False)


def test_margin_faces_the_wall_and_not_the_mucosa_or_an_ulcer():
    values = make_carcinoma()
    values[85:100, 200:320] = STR
    masks = measure(make_segmentation(values)).masks
    assert not masks["outer_margin"][:140].any()
    assert not masks["inner_margin"][:110].any()
    assert masks["inner_margin"][250, 260]
    assert masks["outer_margin"][(270, 200, 200), (260, 190, 330)].all()


def test_specks_in_colitis_give_no_bed():
    values = make_normal_wall()
    for column in range(20, 480, 20):
        values[115:130, column : column + 12] = TUM
    values[170:180, 100:110] = TUM
    metrics = measure(make_segmentation(values)).figures
    assert metrics.composition.area_mm2["TUM"] > 1
    assert (metrics.zones, metrics.stroma_result) == ({}, "no tumour found")


def test_small_carcinoma_in_a_biopsy_has_a_bed():
    values = np.full((200, 200), BACK)
    values[50:100, 40:160], values[100:115, 40:160] = NORM, STR
    values[70:100, 90:115] = TUM
    metrics = measure(make_segmentation(values)).figures
    assert metrics.zones["tumour_bed"].tissue_mm2 == pytest.approx(0.48 * 0.4)


@pytest.mark.parametrize(("side", "has_bed"), [(40, False), (70, True)])
def test_uncertain_tumour_needs_a_large_area(side, has_bed):
    values = np.full((200, 200), STR)
    values[50 : 50 + side, 50 : 50 + side] = TUM
    result = make_segmentation(values)
    scores = replace(result.scores, values=(result.scores.values * 0.6).astype(np.uint8))
    assert bool(measure(replace(result, scores=scores)).masks) == has_bed


def test_painted_tumour_has_a_bed_even_in_the_mucosa():
    result = paint_labels(make_segmentation(make_normal_wall()), np.s_[110:122, 50:62], TUM)
    assert measure(result).masks["tumour_bed"].sum() == 12 * 12
