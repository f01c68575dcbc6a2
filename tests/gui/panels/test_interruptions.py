"""The window while jobs are cancelled, fail, or lose their layers or their panel."""

import gc
import threading
import time

import pytest
import torch
from napari.layers import Labels
from qtpy.QtCore import QThreadPool
from support.builders import make_background, make_marker_image, write_tiff
from support.gui import open_panel, open_path, run_panel, segment_slide, wait_for_job, wait_until

from napari_srma.gui.panels.segment import controller as segment_controller
from napari_srma.gui.widgets.lifetime import close_sessions
from napari_srma.gui.widgets.region_selector import WHOLE_SLIDE
from napari_srma.inference.predictors.dense import ConvolutionalPredictor
from napari_srma.study.study import Study


@pytest.fixture
def panel(segment_panel, marker_layer):
    return segment_panel


def wait_for_preview(qtbot, viewer):
    qtbot.waitUntil(lambda: "Segmenting…" in viewer.layers, timeout=30_000)


@pytest.mark.parametrize("interruption", ["cancel", "close the slide", "open another"])
def test_preview_grows_and_the_map_stays_with_its_slide(
    viewer, segment_panel, qtbot, tmp_path, resume_event, interruption
):
    panel = segment_panel
    slide_layer = open_path(viewer, write_tiff(tmp_path / "a.tif", make_marker_image(), 2))
    panel.start_job()
    panel.start_job()
    wait_for_preview(qtbot, viewer)
    assert (panel.controller.preview.values == 0).any()
    expected_names = []
    if interruption == "cancel":
        panel.job_bar.cancel_button.click()
    elif interruption == "close the slide":
        viewer.layers.remove(slide_layer)
    else:
        open_path(viewer, write_tiff(tmp_path / "b.tif", make_background(500, 500), 0.25))
        expected_names = ["dark map: a.tif"]
    resume_event.set()
    wait_for_job(qtbot, panel.job_bar)
    qtbot.waitUntil(lambda: "Segmenting…" not in viewer.layers)
    map_layers = [layer for layer in viewer.layers if isinstance(layer, Labels)]
    assert [layer.name for layer in map_layers] == expected_names
    for layer in map_layers:
        assert (panel.context.slide_layers.active_layer, layer.visible) == (slide_layer, True)


def test_repeated_start_adds_one_result(viewer, panel, qtbot, resume_event):
    panel.primary_button.click()
    panel.primary_button.click()
    panel.start_job()
    resume_event.set()
    wait_for_job(qtbot, panel.job_bar)
    assert len(viewer.layers) == 3  # The slide, the outlines and the map.


def test_layers_can_be_renamed_and_deleted_during_a_job(viewer, panel, qtbot, resume_event):
    panel.primary_button.click()
    wait_for_preview(qtbot, viewer)
    viewer.layers[0].name = "renamed"
    viewer.layers.pop()
    resume_event.set()
    assert "mm² of tissue" in wait_for_job(qtbot, panel.job_bar)
    viewer.layers[-1].name = "mine"
    assert panel.result_view.result_selector.currentText() == "mine"
    panel.result_view.display_selector.setCurrentText("Uncertainty")
    viewer.layers.remove("Uncertainty")
    panel.result_view.display.show_content()
    assert viewer.layers["Uncertainty"].visible
    measure_panel = open_panel(viewer, "Measure")
    measure_panel.primary_button.click()
    viewer.layers.remove("mine")
    wait_for_job(qtbot, measure_panel.job_bar)
    assert measure_panel.primary_button.text() == "Segment a slide first"
    assert panel.primary_button.isEnabled()


def test_closing_the_slide_cancels_its_job(viewer, panel, qtbot, resume_event):
    panel.primary_button.click()
    wait_for_preview(qtbot, viewer)
    viewer.layers.pop(0)
    resume_event.set()
    assert wait_for_job(qtbot, panel.job_bar) == "Cancelled."
    qtbot.waitUntil(lambda: len(viewer.layers) == 0)
    assert panel.primary_button.text() == "Open a slide first"


def test_closing_the_viewer_cancels_its_job(viewer, panel, qtbot, monkeypatch):
    cancelled_event = threading.Event()

    def run_until_cancelled(slide, settings, region, progress, **_):
        try:
            for _ in range(3000):
                progress.advance(0)
                time.sleep(0.01)
        except Exception:
            cancelled_event.set()
            raise

    monkeypatch.setattr(segment_controller, "run_segmentation", run_until_cancelled)
    panel.primary_button.click()
    viewer.close()
    qtbot.waitUntil(cancelled_event.is_set, timeout=10_000)


def test_running_job_does_not_block_napari_on_exit(viewer, panel, qtbot, resume_event):
    panel.primary_button.click()
    wait_for_preview(qtbot, viewer)
    assert QThreadPool.globalInstance().waitForDone(1000)
    close_sessions()
    assert not panel.controller.job.is_busy


def test_session_and_autosave_outlive_the_panels(viewer, qtbot, marker_slide_path, dark_model):
    panel = open_panel(viewer, "Segment")
    panel.model_selector.select_model(dark_model)
    open_path(viewer, marker_slide_path)
    map_layer = segment_slide(qtbot, panel)
    slide_id = panel.session.slide.fingerprint
    panel.resolution_editor.spin_box.setValue(0.5)
    viewer.window.remove_dock_widget("all")
    with qtbot.waitSignal(panel.destroyed):
        panel.deleteLater()
    viewer.cursor.position = (250, 200)
    map_layer.paint((20, 24), 2)
    map_layer.name = "mine"
    del panel
    gc.collect()
    study = Study.open_default()
    wait_until(qtbot, lambda: study.get_row(slide_id) and study.load_corrections(slide_id))
    panel = open_panel(viewer, "Segment")
    assert panel.resolution_editor.spin_box.value() == 0.5
    assert panel.result_view.result_selector.currentText() == "mine"


def test_out_of_memory_leaves_a_message_in_every_panel(viewer, panel, qtbot, monkeypatch):
    def raise_out_of_memory(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    open_panel(viewer, "Compare CAMs").region_selector.setCurrentText(WHOLE_SLIDE)
    with monkeypatch.context() as patch:
        patch.setattr(ConvolutionalPredictor, "predict_scores", raise_out_of_memory)
        patch.setattr("napari_srma.workflows.adapt.AdaptationModel", raise_out_of_memory)
        for name in ("Segment", "Compare CAMs", "Adapt"):
            assert "too little free memory" in run_panel(qtbot, open_panel(viewer, name))
    assert "mm² of tissue" in run_panel(qtbot, panel)
