import json

import numpy as np
import pytest
from support.builders import make_segmentation
from support.gui import (
    click_and_wait,
    get_visible_layer_names,
    open_panel,
    open_path,
    stub_save_dialog,
    wait_for_job,
    wait_until,
)
from support.measurement import CELL_PX, STR, compute_stroma_fraction, make_bowel_wall, make_box

from napari_srma import measure, save_result
from napari_srma.core.quality import Quality
from napari_srma.gui.panels.measure.layers import BED, DISSECTION, FIELD, REGIONS, ZONES_LAYER_NAME
from napari_srma.gui.panels.measure.report_dialog import ReportDialog
from napari_srma.gui.panels.measure.ruler_tool import RULERS_LAYER_NAME
from napari_srma.gui.plugin.launch import dock_panels
from napari_srma.gui.state.study_link import wait_for_writes
from napari_srma.io.results.measurement_outlines import MeasurementOutlines
from napari_srma.slides.resolution import Resolution
from napari_srma.study.study import Study


@pytest.fixture
def result_directory(tmp_path):
    save_result(make_segmentation(make_bowel_wall()), tmp_path / "result")
    return tmp_path / "result"


def wait_for_metrics(qtbot, panel):
    qtbot.wait(50)
    assert not wait_for_job(qtbot, panel.job_bar)
    qtbot.waitUntil(lambda: panel.controller.measurement is not None, timeout=30_000)
    return panel.controller.measurement.figures


def test_panel_command_and_api_agree(
    viewer, qtbot, run_cli, result_directory, tmp_path, monkeypatch
):
    dock_panels(viewer)
    panel = open_panel(viewer, "Measure")
    map_layer = open_path(viewer, result_directory)
    panel.primary_button.click()
    metrics = wait_for_metrics(qtbot, panel)
    printed = json.loads(run_cli("measure", result_directory, "--json").out)
    assert metrics == measure(result_directory).figures
    assert metrics.model_dump(mode="json").items() <= printed.items()
    assert panel.view.metric_table.item(0, 1).text() == "15.36 mm²"

    map_layer.fill((65, 30), STR)
    assert wait_for_metrics(qtbot, panel).zones["tumour_bed"].share["MUC"] == 0
    map_layer.undo()
    assert wait_for_metrics(qtbot, panel) == metrics

    panel.view.field_table.cellClicked.emit(0, 0)
    assert wait_for_metrics(qtbot, panel).field == metrics.hotspots[0]
    field_layer = viewer.layers[FIELD]
    field_layer.data = [field_layer.data[0] - field_layer.data[0].mean(axis=0) + (185, 110)]
    expected_fraction = compute_stroma_fraction(make_bowel_wall(), 185, 110)
    assert wait_for_metrics(qtbot, panel).stroma_share == pytest.approx(expected_fraction)
    panel.edit_buttons[BED].click()
    viewer.layers[BED].data = [np.array([(50, 0), (50, 300), (300, 300), (300, 0)]) - 0.5]
    panel.edit_buttons[REGIONS].click()
    viewer.layers[REGIONS].add_rectangles([[(59.5, 19.5), (99.5, 49.5)]])
    edited_metrics = wait_for_metrics(qtbot, panel)
    expected = measure(
        result_directory,
        field=(110 * CELL_PX, 185 * CELL_PX),
        bed=make_box(50, 0, 300, 300),
        regions={"Region 1": make_box(60, 20, 100, 50)},
    )
    assert edited_metrics == expected.figures
    assert panel.view.zone_selector.currentText() == "Region 1"

    monkeypatch.setattr(ReportDialog, "exec", lambda _: ReportDialog.DialogCode.Accepted)
    stub_save_dialog(monkeypatch, tmp_path / "mine.html", "Report (*.html)")
    click_and_wait(qtbot, panel.save_button, panel.save_job_bar)
    assert "Edited by hand: the tumour bed" in (tmp_path / "mine.html").read_text("utf-8")

    viewer.layers.clear()
    qtbot.waitUntil(panel.primary_button.isVisible)
    open_path(viewer, result_directory)
    panel.primary_button.click()
    assert wait_for_metrics(qtbot, panel) == edited_metrics
    panel.reset_button.click()
    assert wait_for_metrics(qtbot, panel) == metrics
    wait_for_writes()
    assert (
        Study.open_default().load_outlines(panel.controller.result.slide_id)
        == MeasurementOutlines()
    )


@pytest.mark.filterwarnings("error:Applying the encoding failed")
def test_edit_invalidates_the_metrics_but_a_redraw_does_not(viewer, qtbot, result_directory):
    panel = open_panel(viewer, "Measure")
    map_layer = open_path(viewer, result_directory)
    panel.primary_button.click()
    metrics = wait_for_metrics(qtbot, panel)
    map_layer.refresh()
    assert panel.controller.measurement.figures is metrics
    map_layer.paint((5, 5), 99)
    qtbot.waitUntil(lambda: "label 99" in panel.job_bar.status_label.text())
    map_layer.undo()
    assert wait_for_metrics(qtbot, panel) == metrics


def test_selected_map_is_both_measured_and_displayed(viewer, qtbot, result_directory):
    panel = open_panel(viewer, "Measure")
    first_layer = open_path(viewer, result_directory)
    second_layer = open_path(viewer, result_directory)
    second_layer.fill((65, 30), STR)
    panel.result_selector.setCurrentIndex(0)
    panel.primary_button.click()
    assert wait_for_metrics(qtbot, panel).zones["tumour_bed"].share["MUC"] > 0
    assert (first_layer.visible, second_layer.visible) == (True, False)
    second_layer.visible = True
    assert wait_for_metrics(qtbot, panel).zones["tumour_bed"].share["MUC"] == 0
    assert panel.result_selector.currentText() == second_layer.name
    assert second_layer.name in get_visible_layer_names(viewer)
    assert not first_layer.visible


def test_review_withholds_the_answer_and_lines_keep_their_screen_width(viewer, qtbot, tmp_path):
    quality = Quality(status="review", reasons=("It is out of focus.",))
    save_result(make_segmentation(make_bowel_wall(), quality=quality), tmp_path / "result")
    panel = open_panel(viewer, "Measure")
    open_path(viewer, tmp_path / "result")
    panel.primary_button.click()
    wait_for_metrics(qtbot, panel)
    assert panel.view.summary_label.text().startswith("Unsuitable.")
    assert "out of focus" in panel.view.reason_label.text()
    assert not panel.edit_buttons[DISSECTION].isEnabled()
    result = panel.session.active_result
    panel.session.replace_segmentation(result, result.uncalibrated.with_acceptance(True))
    assert wait_for_metrics(qtbot, panel).stroma_result == "stroma-high"

    layer = viewer.layers[ZONES_LAYER_NAME]
    for zoom in 0.05, 4:
        viewer.scene.camera.zoom = zoom
        qtbot.wait(20)
        assert np.multiply(layer.edge_width, zoom * layer.scale[0]) == pytest.approx(2, rel=0.25)


def test_rulers_are_named_saved_and_follow_the_resolution(viewer, qtbot, marker_slide_path):
    panel = open_panel(viewer, "Measure")
    view, session = panel.ruler_view, panel.session
    open_path(viewer, marker_slide_path)
    wait_until(qtbot, view.draw_button.isEnabled)
    session.set_resolution(session.active_slide, Resolution.from_override(0.5))
    for end in (300, 400), (0, 200):
        view.draw_button.click()
        assert viewer.layers[RULERS_LAYER_NAME].mode == "add_line"
        viewer.layers[RULERS_LAYER_NAME].add_lines([[(0, 0), end]])
        wait_until(qtbot, lambda: not view.draw_button.isChecked())
    qtbot.keyClicks(view.rows[1].name_box, " deep")
    view.rows[0].name_box.setCurrentIndex(0)
    view.rows[0].name_box.activated.emit(0)
    expected_labels = ["Depth of invasion: 250 µm", "Ruler 2 deep: 100 µm"]
    assert list(viewer.layers[RULERS_LAYER_NAME].text.values) == expected_labels
    session.set_resolution(session.active_slide, Resolution.from_override(4))
    assert [row.length_label.text() for row in view.rows] == ["2.00 mm", "800 µm"]
    assert list(viewer.layers[RULERS_LAYER_NAME].scale) == [4, 4]

    view.rows[0].delete_button.click()
    viewer.layers.clear()
    open_path(viewer, marker_slide_path)
    wait_until(qtbot, lambda: RULERS_LAYER_NAME in viewer.layers)
    [ruler] = panel.controller.outlines.rulers
    assert (ruler.name, ruler.start, ruler.end) == ("Ruler 2 deep", (0.5, 0.5), (200.5, 0.5))
