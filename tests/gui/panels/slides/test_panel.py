import csv
import io
from dataclasses import replace

import pytest
import shapely
from qtpy.QtCore import QMimeData, QPointF, Qt, QUrl
from qtpy.QtGui import QDropEvent, QShortcut
from qtpy.QtWidgets import QApplication, QLineEdit
from support.gui import open_panel, stub_directory_dialog, wait_for_job, wait_until
from support.review import create_study, write_slides

from napari_srma.gui.panels.slides.columns import COLUMNS, NOTE, TUMOUR
from napari_srma.gui.state.study_link import wait_for_writes
from napari_srma.gui.widgets.panel import open_slide_list
from napari_srma.io.annotations.outlines import Region


@pytest.fixture
def study(tmp_path, dark_model):
    return create_study(tmp_path, dark_model, count=3)


@pytest.fixture
def panel(viewer, qtbot, study):
    """The Slides panel on `study`, which was opened as File > Open Folder does."""
    viewer.open(study.directory, plugin="napari-srma")
    panel = open_slide_list(viewer)
    wait_until(qtbot, lambda: panel.context.session.active_result)
    return panel


def get_names(panel):
    return [panel.model.index(index, 0).data() for index in range(panel.model.rowCount())]


def activate_shortcut(qtbot, panel, key):
    """Xvfb has no window manager, so no window has the focus that a real key press needs."""
    [shortcut] = [item for item in panel.findChildren(QShortcut) if item.key().toString() == key]
    shortcut.activated.emit()
    wait_for_job(qtbot, panel.open_job_bar)
    return panel.context.session.slide.name


def test_keys_follow_the_sorted_and_filtered_list(viewer, panel, qtbot, study):
    panel.table.sortByColumn(COLUMNS.index(TUMOUR), Qt.SortOrder.DescendingOrder)
    panel.filter_selector.setCurrentText("To review")
    assert get_names(panel) == ["c.tiff", "b.tiff", "a.tiff"]
    assert activate_shortcut(qtbot, panel, "PgUp") == "b.tiff"
    assert activate_shortcut(qtbot, panel, "K") == "a.tiff"
    assert len(get_names(panel)) == 3
    assert "1 of 3 reviewed" in panel.summary_label.text()
    panel.search_edit.setText("TIFF")
    assert get_names(panel) == ["c.tiff", "a.tiff"]
    assert activate_shortcut(qtbot, panel, "PgUp") == "c.tiff"

    camera = viewer.scene.camera
    camera.center, camera.zoom = (100, 120), 7
    wait_until(qtbot, lambda: (study.get_state("position") or {}).get("zoom") == 7)
    panel.slide_list.open_study(None)
    wait_until(qtbot, lambda: not viewer.layers)
    panel.slide_list.open_study(study.directory)
    wait_until(qtbot, lambda: panel.context.session.active_result)
    assert (viewer.layers[0].name, camera.center[-2:], camera.zoom) == ("c.tiff", (100, 120), 7)


def test_note_is_saved_while_typing_and_copied_as_text(panel, qtbot, study):
    panel.table.edit(panel.model.index(0, COLUMNS.index(NOTE)))
    qtbot.keyClicks(panel.table.findChild(QLineEdit), "=1+1 ok")
    wait_for_writes()
    assert study.list_rows()[0].note == "=1+1 ok"
    panel.table.selectAll()
    qtbot.keyClick(panel.table, Qt.Key.Key_C, Qt.KeyboardModifier.ControlModifier)
    rows = list(csv.DictReader(io.StringIO(QApplication.clipboard().text()), dialect="excel-tab"))
    assert [row["Note"] for row in rows] == ["'=1+1 ok", "", ""]
    assert float(rows[2]["Tumour mm²"]) == pytest.approx(study.list_rows()[2].tumour_mm2, abs=1e-4)


def test_dropped_directory_starts_a_study(viewer, qtbot, tmp_path, monkeypatch):
    panel, mime_data = open_slide_list(viewer), QMimeData()
    mime_data.setUrls([QUrl.fromLocalFile(str(write_slides(tmp_path / "slides", count=2)))])
    stub_directory_dialog(monkeypatch, tmp_path / "new")
    empty_summary_height = panel.summary_label.sizeHint().height()
    assert not panel.summary_label.isHidden()
    button, modifier = Qt.MouseButton.LeftButton, Qt.KeyboardModifier.NoModifier
    panel.dropEvent(QDropEvent(QPointF(), Qt.DropAction.CopyAction, mime_data, button, modifier))
    wait_until(qtbot, lambda: get_names(panel) == ["a.tiff", "b.tiff"])
    assert panel.summary_label.sizeHint().height() == empty_summary_height
    assert open_panel(viewer, "Cohort").primary_button.isEnabled()
    panel.study_menu.aboutToShow.emit()
    assert f"new (in {tmp_path.name})" in [action.text() for action in panel.study_menu.actions()]


def test_reset_outlines_are_restored_from_the_history(viewer, panel, qtbot):
    measure_panel = open_panel(viewer, "Measure")
    controller = measure_panel.controller
    wait_until(qtbot, lambda: controller.measurement)
    controller.set_options({"margin_um": 5})
    controller.set_outlines(replace(controller.outlines, field=(100.0, 200.0)))
    measure_panel.reset_button.click()
    dialog = panel.open_history()
    wait_for_job(qtbot, dialog.job_bar)
    dialog.table.selectRow(0)
    dialog.primary_button.click()
    wait_until(qtbot, lambda: controller.outlines.field and controller.measurement)
    assert controller.outlines.field == (100, 200)
    assert measure_panel.advanced.form.margin_um.value == 5


def test_annotations_leave_and_return_with_their_slide(viewer, panel, qtbot):
    annotations, regions = panel.context.annotations, (Region("Tumour", shapely.box(9, 9, 99, 99)),)
    wait_until(qtbot, lambda: annotations.is_editable)
    annotations.edit_regions(regions)
    activate_shortcut(qtbot, panel, "PgDown")
    assert "Annotations" not in viewer.layers
    activate_shortcut(qtbot, panel, "PgUp")
    wait_until(qtbot, lambda: "Annotations" in viewer.layers)
    assert annotations.regions == regions
