import shutil

import numpy as np
import pytest
import shapely
from support.session import open_blank_slide

from napari_srma import open_slide
from napari_srma.gui.panels.cams.controller import CamController
from napari_srma.gui.state.session import Session
from napari_srma.gui.state.study_link import wait_for_writes
from napari_srma.io.results.heatmap_autosave import HEATMAP_AUTOSAVE_FILENAME
from napari_srma.slides.resolution import Resolution


@pytest.fixture
def controller(session, marker_slide_path, dark_model):
    """A controller whose job on the marker slide is submitted, but has not run."""
    session.open_slide(open_slide(marker_slide_path))
    controller = CamController(session)
    controller.start_job([dark_model], "TUM")
    return controller


def test_heatmaps_of_an_inactive_slide_are_kept_but_not_reported(controller, session, scheduler):
    entry = session.active_slide
    open_blank_slide(session)
    scheduler.run_until_idle()
    assert (controller.heatmaps, controller.job.status.message) == ([], "")
    session.activate_slide(entry)
    assert [heatmap.record.model for heatmap in controller.heatmaps] == ["dark"]


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_finished_heatmaps_are_previewed_until_the_job_ends(
    controller, scheduler, dark_model, tmp_path, monkeypatch, is_cancelled
):
    monkeypatch.setattr("napari_srma.gui.panels.cams.controller._MIN_PREVIEW_MM2", 0)
    scheduler.run_until_idle()
    models = [shutil.copy(dark_model, tmp_path / f"{name}.safetensors") for name in "ab"]
    shown_models = []
    controller.heatmaps_changed.connect(
        lambda: shown_models.append([heatmap.record.model for heatmap in controller.heatmaps])
    )
    controller.start_job(models, "TUM")
    scheduler.run_workers()
    scheduler.run_callbacks()
    if is_cancelled:
        controller.job.discard_requests()
    scheduler.run_until_idle()
    assert shown_models == [["a"], ["dark"] if is_cancelled else ["a", "b"]]


def test_heatmaps_return_in_a_new_session(controller, session, scheduler, marker_slide_path):
    scheduler.run_until_idle()
    wait_for_writes()
    new_session = Session(scheduler)
    new_controller = CamController(new_session)
    new_session.open_slide(open_slide(marker_slide_path))
    scheduler.run_until_idle()
    [expected], [restored] = controller.heatmaps, new_controller.heatmaps
    for name in ("values", "probability", "region_mask", "tissue_mask"):
        np.testing.assert_array_equal(getattr(restored, name), getattr(expected, name), strict=True)
    assert (restored.record, restored.scores.grid) == (expected.record, expected.scores.grid)
    assert new_controller.format_rows(0.5) == controller.format_rows(0.5)


def test_replaced_heatmaps_can_be_restored(controller, session, scheduler, dark_model):
    scheduler.run_until_idle()
    whole_slide_mm2 = controller.heatmaps[0].tissue_mm2
    controller.start_job([dark_model], "TUM", shapely.box(300, 400, 400, 500))
    scheduler.run_until_idle()
    assert controller.heatmaps[0].tissue_mm2 < whole_slide_mm2
    wait_for_writes()
    study, slide_id = session.study_link.get_study(), session.slide.fingerprint
    [history_entry] = study.list_history(slide_id)
    assert study.load_map(slide_id) is None
    study.restore_history(slide_id, history_entry.entry_id)
    session.work_restored.emit()
    scheduler.run_until_idle()
    assert controller.heatmaps[0].tissue_mm2 == whole_slide_mm2


def test_damaged_heatmaps_are_reported(controller, session, scheduler):
    scheduler.run_until_idle()
    wait_for_writes()
    row = session.study_link.get_study().get_row(session.slide.fingerprint)
    path = row.directory / HEATMAP_AUTOSAVE_FILENAME
    path.write_bytes(path.read_bytes()[:200])
    new_controller = CamController(session)
    scheduler.run_until_idle()
    assert new_controller.heatmaps == []
    assert "damaged" in new_controller.job.status.message


def test_heatmaps_follow_the_resolution(controller, session, scheduler):
    scheduler.run_until_idle()
    original_mm2 = controller.heatmaps[0].tissue_mm2
    session.set_resolution(session.active_slide, Resolution.from_override(0.5))
    assert controller.heatmaps[0].tissue_mm2 == pytest.approx(original_mm2 / 4)
    assert (controller.job.status.message, bool(controller.calibration_warning)) == ("", True)
