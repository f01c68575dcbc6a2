import shutil
from dataclasses import replace

import numpy as np
import pytest
from support.builders import (
    make_background,
    make_segmentation,
    make_stripes,
    make_texture,
    paint_labels,
    write_darkness_model,
    write_tiff,
)

from napari_srma import InputError, Study, load_result, open_slide, save_result, segment, teach
from napari_srma.analysis.uncertainty import find_most_uncertain_point
from napari_srma.core.classes import COLORECTAL_CLASSES, ClassSet
from napari_srma.models.serialization import ModelMismatchError

NERVE_CLASSES = ClassSet.from_names(["Nerve"])


def test_corrections_transfer_by_class_name_to_another_grid():
    first = paint_labels(
        make_segmentation(np.full((4, 4), 2)).with_classes(NERVE_CLASSES), np.s_[0], 11
    )
    first = paint_labels(paint_labels(first, np.s_[1], 7), np.s_[2], 0)
    classes = ClassSet.from_names(["muscle", "fat", "glass"])
    finer = make_segmentation(np.full((8, 8), 2), mpp=1, classes=classes).apply_corrections(
        first.get_corrections()
    )
    assert finer.labels.classes.codes == ["MUS", "ADI", "BACK", "Nerve"]
    assert finer.labels.values[:, 0].tolist() == [4, 4, 1, 1, 0, 0, 2, 2]
    assert (finer.predicted == 2).all()


def test_corrections_persist_when_prediction_agrees_or_is_missing():
    corrections = paint_labels(make_segmentation([[2, 2, 2]]), np.s_[0, :2], 7).get_corrections()
    second = make_segmentation([[7, 0, 2]]).apply_corrections(corrections)
    assert (second.labels.values.tolist(), second.is_edited) == ([[7, 0, 2]], True)
    assert make_segmentation([[1, 1, 1]]).apply_corrections(
        second.get_corrections()
    ).labels.values.tolist() == [[7, 7, 1]]
    undone = paint_labels(
        make_segmentation([[1, 1, 1]]).apply_corrections(corrections), np.s_[0, 0], 1
    )
    assert undone.get_corrections().values.tolist() == [[0, 7, 0]]


def test_changes_from_two_maps_are_merged():
    uncorrected = make_segmentation([[2, 2, 2]])
    left, right = (
        paint_labels(uncorrected, np.s_[0, column], 7).get_corrections() for column in (0, 2)
    )
    study = Study.open_default()
    study.add_slide("ab", "slide.tiff")
    for before, after in [
        (uncorrected.get_corrections(), left),
        (uncorrected.get_corrections(), right),
    ]:
        study.save_corrections_change("ab", before, after)
    assert study.load_corrections("ab").values.tolist() == [[7, 0, 7]]
    study.save_corrections_change("ab", left, uncorrected.get_corrections())
    assert study.load_corrections("ab").values.tolist() == [[0, 0, 7]]


def test_fingerprint_depends_on_content_only(marker_slide_path, tmp_path):
    other = write_tiff(tmp_path / "other.tiff", make_texture(1203, 1607), levels=(1, 4))
    copy = shutil.copy(marker_slide_path, tmp_path / "renamed.tiff")
    assert (
        open_slide(marker_slide_path).fingerprint
        == open_slide(copy).fingerprint
        != open_slide(other).fingerprint
    )
    assert (
        open_slide(make_texture(90, 90)).fingerprint
        != open_slide(make_texture(90, 90, 1)).fingerprint
    )


@pytest.mark.parametrize("is_legacy_result", [False, True])
def test_rerun_preserves_saved_corrections(
    run_cli, marker_slide_path, dark_model, tmp_path, is_legacy_result
):
    result = paint_labels(segment(marker_slide_path, model=dark_model), np.s_[20:30, 22:26], 2)
    directory = tmp_path / "marker"
    if is_legacy_result:
        result = replace(result, record=result.record.model_copy(update={"slide_id": ""}))
    save_result(result, directory)
    if is_legacy_result:
        (directory / "corrections.tif").unlink()
    options = "--model", dark_model, "--no-smooth", "--overwrite"
    assert run_cli("segment", marker_slide_path, "--out", tmp_path, *options).status == 0
    new_result = load_result(directory)
    assert (new_result.record.smoothed, new_result.is_edited) == (False, True)
    assert np.array_equal(
        new_result.labels.values != new_result.predicted, result.labels.values != result.predicted
    )
    (directory / "corrections.tif").write_bytes(b"cut")
    assert "damaged" in run_cli("segment", marker_slide_path, "--out", tmp_path, *options).err


def test_corrections_of_a_replaced_slide_are_backed_up(marker_slide_path, dark_model, tmp_path):
    output_directory = tmp_path / "r"
    save_result(
        paint_labels(segment(marker_slide_path, model=dark_model), np.s_[20:30], 2),
        output_directory,
    )
    before = (output_directory / "corrections.tif").read_bytes()
    write_tiff(marker_slide_path, make_texture(1203, 1607))
    assert not segment(
        marker_slide_path, output_directory, model=dark_model, overwrite=True
    ).is_edited
    assert not list(output_directory.glob("*corrections*"))
    archived_paths = output_directory.glob(".history/*-corrections-*/corrections.tif")
    assert [path.read_bytes() for path in archived_paths] == [before]
    assert not load_result(output_directory).is_edited


def test_most_uncertain_point_skips_visited_and_corrected_areas():
    scores = np.zeros((10, 200, 200), np.uint8)
    scores[1] = 255
    scores[1, 20:51, 20:51], scores[1, 120:151, 100:131] = 200, 130
    result = make_segmentation(np.full((200, 200), 2), scores=scores)
    first, second = (115.5 * 32, 135.5 * 32), (35.5 * 32, 35.5 * 32)
    assert find_most_uncertain_point(result, []) == first
    assert find_most_uncertain_point(result, [first]) == second
    assert find_most_uncertain_point(paint_labels(result, np.s_[100:], 1), []) == second
    assert find_most_uncertain_point(result, [first, second]) is None


@pytest.fixture
def slide(tmp_path):
    """Blotches in columns 0 to 39, and stripes in 40 to 79."""
    rgb = make_background(448, 640)
    rgb[:320] = np.hstack([make_texture(320, 320), make_stripes(320, 320)])
    return write_tiff(tmp_path / "slide.tiff", rgb, 1.6)


def test_teach_learns_new_class_and_preserves_other_labels(slide, tmp_path):
    result = segment(slide, keep_features=True)
    with pytest.raises(InputError, match="nothing to learn"):
        teach(result)
    corrected = paint_labels(result.with_classes(NERVE_CLASSES), np.s_[8:32, 58:62], 11)
    refit = teach(corrected)
    assert (refit.result.predicted[4:36, 44:76] == 11).mean() > 0.9
    assert (refit.result.predicted == result.predicted)[:, :34].mean() > 0.95
    assert np.array_equal(refit.result.get_corrections().values, corrected.get_corrections().values)

    model = tmp_path / "taught.safetensors"
    refit.save_model(model)
    new_result = segment(slide, model=model)
    assert new_result.labels.classes.codes == [*COLORECTAL_CLASSES.codes, "Nerve"]
    assert new_result.record.model_sha256 == refit.result.record.model_sha256
    assert (new_result.predicted == refit.result.predicted).mean() > 0.99

    save_result(corrected, tmp_path / "saved")
    with pytest.raises(InputError, match="needs the slide"):
        teach(load_result(tmp_path / "saved"))
    reopened = teach(load_result(tmp_path / "saved"), slide).result
    assert (reopened.predicted == refit.result.predicted).mean() > 0.99


@pytest.mark.parametrize("keep_features", [False, True])
def test_teach_rejects_a_replaced_model_file(marker_slide_path, tmp_path, keep_features):
    model_path = write_darkness_model(tmp_path / "model.safetensors")
    original_content = model_path.read_bytes()
    result = segment(marker_slide_path, model=model_path, keep_features=keep_features)
    corrected = paint_labels(result, np.s_[20:30, 22:26], 2)

    write_darkness_model(model_path, ("STR", "BACK"))
    with pytest.raises(ModelMismatchError, match=r"model\.safetensors is not the model that made"):
        teach(corrected, marker_slide_path, model=model_path)

    model_path.write_bytes(original_content)
    assert teach(corrected, marker_slide_path, model=model_path).result.is_edited


def test_teach_accepts_its_own_result(marker_slide_path, dark_model):
    result = segment(marker_slide_path, model=dark_model, keep_features=True)
    first_refit = teach(paint_labels(result, np.s_[20:30, 22:26], 2))
    assert teach(first_refit.result).result.record.model == "dark-taught"
