"""The safety checks of adaptation, and its stain correction."""

import numpy as np
import pytest
import torch
from support.builders import make_texture

from napari_srma import Progress, adapt, open_slide, segment
from napari_srma.core.classes import ClassSet
from napari_srma.datasets.augmentation.stain import apply_stain_matrix
from napari_srma.datasets.unlabelled_tiles import UnlabelledTiles
from napari_srma.models.serialization import load_model
from napari_srma.training.sfda import teacher as teacher_module
from napari_srma.training.sfda.checkpoint_evaluation import check_class_distribution
from napari_srma.training.sfda.decision_threshold import estimate_decision_threshold
from napari_srma.training.sfda.guided import GuidedAdaptation
from napari_srma.training.sfda.model import AdaptationModel
from napari_srma.training.sfda.settings import AdaptSettings
from napari_srma.training.sfda.stain import StainCorrection
from napari_srma.training.sfda.teacher import (
    TeacherTargets,
    compute_log_odds,
    compute_tumour_offset,
)

CLASSES = ClassSet.from_names(["TUM", "STR", "MUS"])


@pytest.mark.parametrize(
    ("original", "teacher", "adapted", "message"),
    [
        ([0, 60, 40], [0, 60, 40], [0.2, 55, 44.8], None),
        ([0, 60, 40], [0, 60, 40], [0.5, 60, 39.5], "tumour epithelium went from 0.0% to 0.5%"),
        ([20, 40, 40], [20, 40, 40], [10, 45, 45], "lost"),
        ([20, 40, 40], [20, 40, 40], [2, 97, 1], "collapsed into one class: stroma"),
        ([0, 98, 2], [0, 98, 2], [0, 99, 1], None),
        ([20, 40, 40], [20, 40, 40], [20, 60, 20], "shifted too far"),
        ([2, 8, 90], [20, 40, 40], [22, 42, 36], None),
    ],
)
def test_class_fractions_are_bounded_by_original_and_teacher(original, teacher, adapted, message):
    fault = check_class_distribution(
        CLASSES, 0, *(np.array(percentages) / 100 for percentages in (original, teacher, adapted))
    )
    assert (message in fault) if message else fault is None


@pytest.mark.parametrize(
    ("mean", "original_count", "has_stain_shift", "expected_count"),
    [
        (0, 20, False, 20),  # Confident tumour, but no stain shift.
        (-4, 0, True, 0),  # A stain shift, but no confident tumour.
        (0, 20, True, 500),
        (-9, 400, False, 375),
        (-9, 400, True, 0),
        (-9, 3, False, 0),
    ],
)
def test_tumour_count_changes_only_with_stain_shift(
    mean, original_count, has_stain_shift, expected_count
):
    log_odds = np.linspace(-5, 5, 1000) + mean
    offset = compute_tumour_offset(log_odds, original_count, has_stain_shift)
    assert np.count_nonzero(log_odds > offset) == expected_count


def create_adaptation_model(name, *are_slides):
    groups = [([make_texture(64, 64)], is_slide) for is_slide in are_slides]
    tiles = UnlabelledTiles.from_groups(groups)
    return AdaptationModel(load_model(name), tiles, torch.device("cpu"), Progress())


@pytest.mark.parametrize(("is_slide", "expected_count"), [(True, 64), (False, 1)])
def test_heatmap_model_predicts_per_cell_on_slides(is_slide, expected_count):
    model = create_adaptation_model("pixelcam", is_slide)
    assert len(compute_log_odds(model, model.predict_all_scores())) == expected_count


def test_cams_of_slides_are_not_refined(monkeypatch):
    monkeypatch.setattr(teacher_module, "refine_cams", lambda *_: pytest.fail("CAMs were refined."))
    assert len(TeacherTargets.from_model(create_adaptation_model("gradcampp", True)).cams) == 1


def test_tumour_that_moved_to_tumour_free_slide_is_removed_before_evaluation():
    model = create_adaptation_model("colorectal", True, True)
    carcinoma, tumour_free = scores = model.predict_all_scores()
    tumour_index = model.spec.classes.codes.index("TUM")
    for tile_scores in scores:
        tile_scores.zero_()[tumour_index] = -5
    carcinoma[tumour_index, :4] = 5
    teacher = TeacherTargets(
        images=model.tiles.images,
        scores=[tile_scores.clone() for tile_scores in scores],
        cams=[output.cams for output in model.predict_all_tiles()],
    )
    method = GuidedAdaptation(model, AdaptSettings(), teacher)
    carcinoma[tumour_index, 0], tumour_free[tumour_index, 0] = -5, 1  # The total is unchanged.
    method.before_evaluation()
    assert [int((tile_scores[tumour_index] > 0).sum()) for tile_scores in scores] == [24, 0]


def sample_mixture(*components):
    rng = np.random.default_rng(0)
    return np.concatenate(
        [rng.normal(mean, deviation, count) for mean, deviation, count in components]
    )


@pytest.mark.parametrize("benign_count", [20, 50, 150])
def test_threshold_separates_imbalanced_classes(benign_count):
    log_odds = sample_mixture((-0.7, 1.5, benign_count), (7, 0.7, 200 - benign_count))
    assert np.count_nonzero(log_odds[:benign_count] > 0) >= benign_count / 5
    assert (
        np.count_nonzero(log_odds > estimate_decision_threshold(log_odds, None))
        == 200 - benign_count
    )


@pytest.mark.parametrize(
    "components", [[(-4, 1, 99)], [(3, 1.5, 99)], [(2, 0.5, 50), (7, 0.5, 50)]]
)
def test_threshold_is_unchanged_for_single_class(components):
    assert estimate_decision_threshold(sample_mixture(*components), None) == 0


def test_positive_rate_is_capped_at_model_sensitivity():
    log_odds = sample_mixture((4, 1, 200))
    assert np.mean(log_odds > estimate_decision_threshold(log_odds, 0.8)) == 0.8
    assert estimate_decision_threshold(log_odds, 0.99) == 0


def test_stain_correction_reverses_colour_cast_and_fading():
    rgb = make_texture(96, 96)
    rgb[:10] = 250
    shifted = (apply_stain_matrix(rgb, np.diag([0.25, 0.4, 0.7])) * np.array([0.9, 1, 0.8])).astype(
        np.uint8
    )
    correction = StainCorrection.from_images([shifted])
    expected = StainCorrection.from_images([rgb]).correct_image(rgb).astype(int)
    assert correction.is_out_of_distribution
    assert (
        np.abs(correction.correct_image(shifted) - expected).mean()
        < np.abs(shifted - expected).mean() / 2
    )
    assert np.ptp(correction.correct_image(shifted)[0, 0]) <= 1


@pytest.mark.parametrize("level", [0, 128, 255])
def test_stain_correction_is_finite_on_blank_image(level):
    blank = np.full((32, 32, 3), level, np.uint8)
    assert np.isfinite(StainCorrection.from_images([blank]).matrix).all()


def read_slide_crop(data_directory, name, left, top, side):
    with open_slide(data_directory / "slides" / name) as slide:
        grid = slide.grid(1.6)
        window = grid.get_overlapping_window((left, top, left + side, top + side))
        return slide.read(grid.crop_to_window(window))


def test_adaptation_reduces_error_on_faded_real_slide(data_directory, tmp_path):
    original = "colorectal-srma"  # Fading harms `colorectal` too little for adaptation to help.
    rgb = read_slide_crop(data_directory, "mucinous_adenocarcinoma_20x.tiff", 3000, 9000, 2400)
    faded = open_slide(apply_stain_matrix(rgb, np.diag([0.15, 0.3, 0.45])), 1.6)
    output_path = tmp_path / "adapted.safetensors"
    # One small crop makes the model forget other tissue, so the model check would hold it back.
    options = {"steps": 20, "reviews": 1, "minutes": None, "keep_anyway": True}
    assert adapt(original, faded, output_path, **options).is_changed
    expected = segment(rgb, mpp=1.6, model=original).labels.values
    error_before, error_after = (
        np.mean(segment(faded, model=model).labels.values != expected)
        for model in (original, output_path)
    )
    assert error_after < 0.7 * error_before
