import json

import numpy as np
import pytest
import shapely
from qtpy.QtCore import QPoint, Qt
from support.builders import make_background, make_segmentation, write_tiff
from support.gui import (
    click_and_wait,
    get_table_rows,
    get_visible_layer_names,
    open_panel,
    open_path,
    run_panel,
    stub_open_dialog,
    stub_save_dialog,
    wait_for_job,
    wait_until,
)
from support.session import TUMOUR_STROMA_VALUES, write_annotations

from napari_srma import save_result
from napari_srma.core.classes import COLORECTAL_CLASSES
from napari_srma.core.grid import Window
from napari_srma.gui.panels.evaluate import truth_selector
from napari_srma.gui.panels.evaluate.class_table import UNMATCHED
from napari_srma.gui.state.annotations.importer import ImportMode


@pytest.fixture
def panel(viewer, qtbot, tmp_path):
    panel = open_panel(viewer, "Evaluate")
    open_path(viewer, write_tiff(tmp_path / "slide.tiff", make_background(320, 640), 0.5))
    save_result(make_segmentation(TUMOUR_STROMA_VALUES), tmp_path / "result")
    open_path(viewer, tmp_path / "result")
    wait_until(qtbot, lambda: panel.context.annotations.is_editable)
    return panel


@pytest.fixture
def truth_path(panel, qtbot, tmp_path, monkeypatch):
    """Loads ground truth with tumour left of column 10, where the result has it left of 8."""
    boxes = {"Tumor": shapely.box(0, 0, 320, 320), "Wall": shapely.box(320, 0, 640, 320)}
    path = write_annotations(tmp_path / "truth.json", boxes)
    assert panel.primary_button.text() == "Annotate or load ground truth first"
    stub_open_dialog(monkeypatch, path)
    click_and_wait(qtbot, panel.truth_selector.load_button, panel.load_job_bar)
    return path


def evaluate_accuracies(qtbot, panel):
    run_panel(qtbot, panel)
    return [row[1] for row in get_table_rows(panel.score_view.table)]


def get_class_selector(panel, row_index):
    return panel.class_table.table.cellWidget(row_index, 1)


def test_truth_layer_and_unmatched_names_are_shown(viewer, panel, truth_path, qtbot):
    layer, corner = viewer.layers["Annotations"], (-0.5, -0.5)
    assert tuple(layer.data[0][160, 160][:3]) == COLORECTAL_CLASSES.find_class("TUM").colour
    assert layer.data_to_world(corner) == pytest.approx(viewer.layers[0].data_to_world(corner))
    class_names = [get_class_selector(panel, row).currentText() for row in range(2)]
    assert class_names == ["Tumour epithelium", UNMATCHED]
    assert evaluate_accuracies(qtbot, panel) == ["0.800"]
    assert "'Wall'" in panel.job_bar.status_label.text()
    assert panel.score_view.table.item(0, 6).text() == "undefined"


def test_all_results_are_scored_and_a_matrix_entry_shows_its_errors(
    viewer, panel, truth_path, qtbot, tmp_path
):
    get_class_selector(panel, 1).setCurrentText("Stroma")
    open_path(viewer, tmp_path / "result").data[:, 8:13] = 1
    assert evaluate_accuracies(qtbot, panel) == ["0.900", "0.850"]
    assert Window.from_mask(panel.layers.disagreement_layer.data) == (0, 10, 10, 13)

    panel.score_view.table.setCurrentCell(0, 0)
    canvas = panel.score_view.matrix_canvas
    qtbot.wait(100)
    x, y = canvas.figure.axes[0].transData.transform((1, 0)) / canvas.device_pixel_ratio
    position = QPoint(int(x), canvas.height() - int(y))
    qtbot.mouseClick(canvas, Qt.MouseButton.LeftButton, pos=position)
    assert panel.layers.disagreement_layer.name == "Tumour epithelium read as Stroma"
    assert Window.from_mask(panel.layers.disagreement_layer.data) == (0, 8, 10, 10)


def test_saved_class_table_gives_the_same_scores_on_the_command_line(
    panel, truth_path, qtbot, tmp_path, monkeypatch, run_cli
):
    get_class_selector(panel, 1).setCurrentText("STR+MUS")
    evaluate_accuracies(qtbot, panel)
    buttons = {"table": panel.class_table.save_button, "scores": panel.score_view.export_button}
    for name, button in buttons.items():
        stub_save_dialog(monkeypatch, tmp_path / name, "JSON (*.json)")
        click_and_wait(qtbot, button, panel.save_job_bar)
    options = ["--truth", truth_path, "--classes", tmp_path / "table.json", "--json"]
    printed = json.loads(run_cli("evaluate", tmp_path / "result", *options).out)
    printed |= {"result": "test", "truth": "the annotation layer"}
    assert printed == json.loads((tmp_path / "scores.json").read_text())


def test_shapes_layers_are_ground_truth(viewer, panel, qtbot, monkeypatch):
    tumour = viewer.add_shapes([[(0, 0), (160, 160)]], name="tumour", units="µm")
    stroma = viewer.add_shapes([[(0, 160), (160, 320)]], features={"class": ["Stroma"]}, units="µm")
    panel.truth_selector.layer_menu.aboutToShow.emit()
    panel.truth_selector.layer_menu.actions()[-1].trigger()
    wait_for_job(qtbot, panel.load_job_bar)
    assert evaluate_accuracies(qtbot, panel) == ["0.900"]
    stroma.data, tumour.data = [], [np.array([(0, 0), (0, 128), (160, 128), (160, 0)])]
    monkeypatch.setattr(truth_selector, "ask_import_mode", lambda *_: ImportMode.REPLACE)
    panel.truth_selector.use_layers([tumour, stroma])
    wait_for_job(qtbot, panel.load_job_bar)
    assert not panel.score_view.isEnabled()
    assert evaluate_accuracies(qtbot, panel) == ["1.000"]


def test_labels_layer_is_ground_truth(viewer, panel, qtbot):
    values = np.zeros((320, 640), np.uint8)
    values[:, :320] = 4
    layer = viewer.add_labels(values, name="Tumour", scale=(0.5, 0.5), units="µm")
    panel.truth_selector.use_layers([layer])
    wait_for_job(qtbot, panel.load_job_bar)
    panel.negative_checkbox.click()
    assert evaluate_accuracies(qtbot, panel) == ["0.900"]


def test_truth_and_scores_do_not_carry_over_to_another_slide(
    viewer, panel, truth_path, qtbot, tmp_path
):
    evaluate_accuracies(qtbot, panel)
    open_path(viewer, write_tiff(tmp_path / "other.tiff", make_background(320, 600), 0.5))
    assert panel.primary_button.text() == "Annotate or load ground truth first"
    assert not panel.score_view.isVisible()
    qtbot.wait(50)
    assert not [layer for layer in viewer.layers if layer.name.startswith(("Annot", "Disagree"))]


def test_panels_share_the_active_slide(viewer, panel, tmp_path):
    open_path(viewer, write_tiff(tmp_path / "b.tiff", make_background(64, 64)))
    assert get_visible_layer_names(viewer) == ["b.tiff"]
    panel.slide_selector.setCurrentIndex(0)
    assert open_panel(viewer, "Segment").slide_selector.currentText() == "slide.tiff"
    assert get_visible_layer_names(viewer) == [
        "slide.tiff",
        "Outlines: test",
        "test map: slide.tiff",
    ]


def test_truth_layer_follows_the_resolution(viewer, panel, truth_path):
    open_panel(viewer, "Segment").resolution_editor.spin_box.setValue(0.25)
    corner = viewer.layers[0].data_to_world((319.5, 639.5))
    assert viewer.layers["Annotations"].data_to_world((319.5, 639.5)) == pytest.approx(corner)


@pytest.mark.parametrize("method", ["clear", "remove_selected", "slide first"])
def test_deleting_every_layer_leaves_usable_panels(viewer, panel, truth_path, qtbot, method):
    evaluate_accuracies(qtbot, panel)
    viewer.layers.select_all()
    if method == "slide first":
        viewer.layers.pop(0)
    if method == "clear":
        viewer.layers.clear()
    else:
        viewer.layers.remove_selected()
    qtbot.wait(50)
    assert (len(viewer.layers), panel.primary_button.text()) == (0, "Open a slide first")
