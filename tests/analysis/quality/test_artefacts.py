import cv2
import numpy as np
import pytest
from support.tissue import apply_filter, make_section

from napari_srma.analysis.quality.bubbles import detect_bubbles
from napari_srma.analysis.quality.folds import detect_folds
from napari_srma.analysis.quality.ink import detect_ink
from napari_srma.analysis.quality.masks import compute_densities

SECTION = make_section()
TISSUE_MASK = SECTION[..., 1] < 230


def draw_mask(draw, *arguments):
    return draw(np.zeros((400, 400), np.uint8), *arguments) > 0


def test_clean_section_has_no_artefact():
    densities = compute_densities(SECTION)
    assert not detect_folds(densities, TISSUE_MASK).any()
    assert not detect_ink(densities).any()
    assert not detect_bubbles(densities).any()


@pytest.mark.parametrize(
    "colour",
    [(60, 170, 110), (50, 80, 200), (60, 60, 60), (230, 60, 70), (250, 150, 30), (120, 50, 170)],
    ids=["green", "blue", "black", "red", "orange", "purple"],
)
def test_translucent_ink_is_found_on_glass_and_tissue(colour):
    stroke = draw_mask(cv2.line, (20, 150), (380, 230), 1, 30)
    mask = detect_ink(compute_densities(apply_filter(SECTION, stroke, colour)))
    assert mask[stroke & TISSUE_MASK].mean() > 0.95
    assert mask[stroke & ~TISSUE_MASK].mean() > 0.95
    assert mask[~stroke & TISSUE_MASK].mean() < 0.05


def test_red_stroke_within_tissue_is_ink_and_a_lake_of_blood_is_not():
    stroke = draw_mask(cv2.line, (120, 150), (280, 170), 1, 20)
    lake = draw_mask(cv2.circle, (200, 250), 30, 1, cv2.FILLED)
    rgb = apply_filter(SECTION, stroke, (230, 64, 77))
    rgb[lake] = 150, 28, 50
    mask = detect_ink(compute_densities(rgb))
    assert mask[stroke].mean() > 0.95
    assert not mask[lake].any()


def test_vessel_with_the_shape_of_a_stroke_is_not_ink():
    vessel = draw_mask(cv2.line, (120, 150), (280, 170), 1, 12)
    rgb = np.where(vessel[..., None], np.uint8((210, 65, 74)), SECTION)
    assert not detect_ink(compute_densities(rgb)).any()


def test_doubled_band_is_a_fold_and_a_vessel_is_not():
    band = draw_mask(cv2.line, (120, 120), (260, 220), 1, 8)
    folded = np.where(band[..., None], SECTION * (SECTION[::-1] / 243), SECTION).astype(np.uint8)
    mask = detect_folds(compute_densities(folded), TISSUE_MASK)
    assert mask[band].mean() > 0.8
    assert mask[~band & TISSUE_MASK].mean() < 0.02
    vessel = np.where(band[..., None], np.uint8((205, 50, 70)), SECTION)
    assert not detect_folds(compute_densities(vessel), TISSUE_MASK).any()


@pytest.mark.parametrize("radius", [6, 40])
def test_bubble_is_filled(radius):
    rim = draw_mask(cv2.circle, (200, 180), radius, 1, 2)
    disc = draw_mask(cv2.circle, (200, 180), radius, 1, cv2.FILLED)
    mask = detect_bubbles(compute_densities(apply_filter(SECTION, rim, (90, 90, 90))))
    assert mask[disc].mean() > 0.98
    assert mask[~disc & TISSUE_MASK].mean() < 0.02


def test_inked_margin_of_a_round_specimen_is_no_bubble():
    rgb = SECTION.copy()
    rgb[~draw_mask(cv2.circle, (200, 200), 80, 1, cv2.FILLED)] = 243
    margin = draw_mask(cv2.circle, (200, 200), 80, 1, 2)
    assert not detect_bubbles(compute_densities(apply_filter(rgb, margin, (60, 60, 60)))).any()
