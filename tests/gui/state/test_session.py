import subprocess
import sys
from pathlib import Path

import pytest
from support.builders import make_background, make_segmentation, write_tiff
from support.session import TUMOUR_STROMA_VALUES, add_result, open_blank_slide, paint_result

from napari_srma import InputError, gui, load_result, open_slide, save_result
from napari_srma.gui.state.entries import ResultEntry
from napari_srma.gui.state.study_link import wait_for_writes
from napari_srma.slides.resolution import Resolution
from napari_srma.study.study import Study


def test_state_and_controllers_import_without_qt_and_napari():
    root = Path(gui.__file__).parent
    paths = [*root.glob("state/[!_]*.py"), *root.glob("panels/*/*controller.py")]
    modules = [".".join(path.relative_to(root).with_suffix("").parts) for path in paths]
    lines = ["import sys", "sys.modules.update(qtpy=None, napari=None, superqt=None, torch=None)"]
    lines += [f"import napari_srma.gui.{module}" for module in modules]
    assert subprocess.run([sys.executable, "-c", "\n".join(lines)]).returncode == 0


def test_each_slide_has_its_own_results_and_active_result(session):
    first_slide = open_blank_slide(session)
    results = [add_result(session, first_slide), add_result(session, first_slide)]
    session.activate_result(results[0])
    open_blank_slide(session, shade=200)
    assert (session.results, session.active_result) == ([], None)
    session.activate_slide(first_slide)
    assert (session.results, session.active_result) == (results, results[0])


def test_activating_a_result_activates_its_slide_and_drops_the_ground_truth(session):
    result = add_result(session, open_blank_slide(session))
    open_blank_slide(session, shade=200)
    session.set_ground_truth(object())
    session.activate_result(result)
    assert (session.active_slide, session.ground_truth) == (result.slide_entry, None)


def test_result_of_an_unopened_slide_is_not_listed_with_the_open_slide(session):
    entry = open_blank_slide(session)
    result = add_result(session, slide="other.tiff")
    assert (session.slide, session.results, entry.results) == (None, [result], [])
    session.remove_result(result)
    assert (session.slides, session.active_slide) == ([entry], entry)


def test_results_outlive_their_slide_and_rejoin_it_at_its_resolution(session):
    entry = open_blank_slide(session)
    result, slide = add_result(session, entry), entry.slide
    session.set_resolution(entry, Resolution.from_override(0.25))
    session.close_slide(entry)
    assert (session.slide, session.active_result) == (None, result)
    assert session.open_slide(slide.with_resolution(Resolution(0.5, "the file"))) is entry
    assert session.slide.mpp == result.segmentation.record.mpp == 0.25


def test_new_resolution_reaches_areas_and_saved_results(session, tmp_path):
    entry = open_blank_slide(session)
    result = add_result(session, entry)
    original_mm2 = result.segmentation.labels.compute_tissue_mm2()
    assert not result.calibration_warning
    session.set_resolution(entry, Resolution.from_override(0.25))
    save_result(result.create_snapshot(), tmp_path / "result")
    for segmentation in (result.segmentation, load_result(tmp_path / "result")):
        assert segmentation.labels.compute_tissue_mm2() == pytest.approx(original_mm2 / 4)
        assert segmentation.record.mpp == segmentation.scores.grid.mpp == 0.25
    assert "0.25 µm per pixel" in result.calibration_warning


@pytest.mark.parametrize("is_slide_first", [True, False])
@pytest.mark.parametrize(
    ("file_mpp", "user_mpp", "expected_mpp"), [(None, None, 0.5), (1, None, 0.5), (1, 2, 2)]
)
def test_saved_result_and_slide_agree_on_one_resolution(
    session, tmp_path, is_slide_first, file_mpp, user_mpp, expected_mpp
):
    path = write_tiff(tmp_path / "slide.tiff", make_background(320, 640), file_mpp)
    result = ResultEntry(make_segmentation(TUMOUR_STROMA_VALUES), directory=tmp_path)
    if is_slide_first:
        session.open_slide(open_slide(path, user_mpp))
    session.add_result(result)
    if not is_slide_first:
        session.open_slide(open_slide(path, user_mpp))
    assert len(session.slides) == 1
    assert session.slide.mpp == result.segmentation.record.mpp == expected_mpp


def test_snapshot_rejects_a_label_that_is_no_class(session):
    result = add_result(session)
    paint_result(session, result, (0, 0), 99)
    with pytest.raises(InputError, match=r"label 99.*map pixels"):
        result.create_snapshot()
    assert result.create_sanitised_snapshot().labels.values[0, 0] == 1


def test_strokes_on_two_maps_are_autosaved_when_the_maps_are_removed(session):
    entry = open_blank_slide(session)
    results = [add_result(session, entry), add_result(session, entry)]
    paint_result(session, results[0], (0, 0), 3)
    paint_result(session, results[1], (1, 1), 4)
    for result in results:
        session.remove_result(result)
    wait_for_writes()
    values = Study.open_default().load_corrections(entry.slide.fingerprint).values
    assert (values[0, 0], values[1, 1]) == (3, 4)


def test_failed_autosave_is_reported_and_retried(session, scheduler, corrections_directory):
    result = add_result(session, open_blank_slide(session))
    corrections_directory.write_text("not a directory")
    for index, has_error in (((0, 0), True), ((1, 1), False)):
        paint_result(session, result, index, 3)
        scheduler.run_until_idle()
        wait_for_writes()
        scheduler.run_until_idle()
        assert ("not being saved" in session.study_link.error_message) == has_error
        if has_error:
            corrections_directory.unlink()
    corrections = Study.open_default().load_corrections(result.slide_id)
    assert (corrections.values == 3).sum() == 2


def test_registering_a_model_updates_the_catalog(session, dark_model):
    notifications = []
    session.models.changed.connect(lambda: notifications.append("ours" in session.models.specs))
    session.models.register_model(dark_model, "ours")
    assert notifications == [True]
