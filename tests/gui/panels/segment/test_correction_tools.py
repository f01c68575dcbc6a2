import numpy as np
import pytest
from qtpy.QtWidgets import QMessageBox
from support.builders import make_background, make_stripes, make_texture, write_tiff
from support.gui import TIMEOUT_MS, click_and_wait, open_panel, open_path, segment_slide

from napari_srma import save_result, segment
from napari_srma.gui.panels.segment.brush_tools import EXCLUDE, PAINT
from napari_srma.models.registry import list_registered_models
from napari_srma.study.study import Study


def test_corrections_survive_a_rerun_and_a_crash(
    viewer,
    segment_panel,
    marker_layer,
    qtbot,
    marker_slide_path,
    dark_model,
    tmp_path,
    monkeypatch,
):
    panel, tools = segment_panel, segment_panel.result_view.tools
    result_layers = panel.context.result_layers
    layer = segment_slide(qtbot, panel)
    save_result(segment(marker_slide_path, model=dark_model), tmp_path / "uncorrected")
    panel.result_view.legend.cellClicked.emit(1, 0)
    assert layer.mode == "pan_zoom"
    tools.brush.buttons[PAINT].click()
    assert (layer.mode, layer.selected_label) == ("paint", 2)
    layer.paint((20, 24), 2)
    tools.brush.buttons[EXCLUDE].click()
    layer.paint((40, 24), 0)
    layer.paint((55, 40), 0)
    tools.brush.undo_button.click()
    study, slide_id = Study.open_default(), panel.session.slide.fingerprint
    qtbot.waitUntil(lambda: bool(study.get_row(slide_id) and study.load_corrections(slide_id)))
    expected = layer.data.copy()
    assert (expected[20, 24], expected[40, 24], expected[55, 40]) == (2, 0, 1)
    second_layer = segment_slide(qtbot, panel)
    assert second_layer is not layer
    assert np.array_equal(second_layer.data, expected)

    viewer.layers.clear()  # Only the study remains.
    open_path(viewer, marker_slide_path)
    qtbot.waitUntil(lambda: result_layers.active_map_layer is not None, timeout=TIMEOUT_MS)
    assert np.array_equal(result_layers.active_map_layer.data, expected)
    assert np.array_equal(segment_slide(qtbot, panel).data, expected)
    open_path(viewer, tmp_path / "uncorrected")
    qtbot.waitUntil(tools.restore_button.isVisible)
    click_and_wait(qtbot, tools.restore_button, tools.job_bar)
    assert np.array_equal(result_layers.active_map_layer.data, expected)

    monkeypatch.setattr(QMessageBox, "exec", lambda _: QMessageBox.StandardButton.Yes)
    tools.clear_button.click()
    qtbot.waitUntil(lambda: not study.load_corrections(slide_id))
    assert result_layers.active_map_layer.data[20, 24] == 1


def test_new_class_is_learnt_and_registered(viewer, segment_panel, qtbot, tmp_path):
    rgb = make_background(448, 640)
    rgb[:320] = np.hstack([make_texture(320, 320), make_stripes(320, 320)])
    open_path(viewer, write_tiff(tmp_path / "slide.tiff", rgb, 1.6))
    panel, tools = segment_panel, segment_panel.result_view.tools
    result_layers = panel.context.result_layers
    panel.model_selector.select_model("colorectal")
    segment_slide(qtbot, panel)
    click_and_wait(qtbot, tools.uncertain_button, tools.job_bar)
    assert viewer.scene.camera.zoom == pytest.approx(min(viewer.canvas.size) / 1500, rel=0.3)
    tools.add_class("Nerve")
    assert panel.result_view.legend.item(10, 0).text() == "Nerve"
    for row in (10, 24):
        for column in (50, 60, 70):
            result_layers.active_map_layer.paint((row, column), 11)
        click_and_wait(qtbot, tools.learn_button, tools.learn_job_bar)
        assert result_layers.active_map_layer.data[33, 60] == 11
    assert len(viewer.layers) == 5  # The slide, the first result and the latest.
    tools.controller.register_model("with nerves")
    assert "with nerves" in list_registered_models()
    assert open_panel(viewer, "Cohort").model_selector.findText("with nerves") > 0
