import numpy as np
import pytest
import shapely
from qtpy.QtCore import QEvent, QPointF, Qt
from qtpy.QtGui import QMouseEvent
from qtpy.QtOpenGLWidgets import QOpenGLWidget
from qtpy.QtWidgets import QApplication
from support.annotated_slides import write_annotations
from support.builders import make_segmentation, make_texture, write_tiff
from support.gui import (
    click_and_wait,
    open_panel,
    open_path,
    run_panel,
    stub_save_dialog,
    wait_for_job,
    wait_until,
)
from support.session import TUMOUR_STROMA_VALUES

from napari_srma import evaluate, save_result
from napari_srma.core.classes import COLORECTAL_CLASSES
from napari_srma.gui.panels.annotate.controller import Tool

LEFT_BUTTON, NO_BUTTON = Qt.MouseButton.LeftButton, Qt.MouseButton.NoButton


@pytest.fixture
def panel(viewer, qtbot, tmp_path):
    panel = open_panel(viewer, "Annotate")
    open_path(viewer, write_tiff(tmp_path / "slide.tiff", make_texture(320, 640), 0.5))
    wait_until(qtbot, lambda: panel.annotations.is_editable)
    return panel


def send_mouse_event(panel, event_type, position):
    """Send a left-button event to the canvas, at the slide position (x, y)."""
    viewer, canvas = panel.context.viewer, panel.window().findChild(QOpenGLWidget)
    camera = viewer.scene.camera
    world = np.array(viewer.layers[0].data_to_world(np.array(position[::-1]) - 0.5))
    y, x = (world - camera.center[-2:]) * camera.zoom + (canvas.height() / 2, canvas.width() / 2)
    button = NO_BUTTON if event_type == QEvent.Type.MouseMove else LEFT_BUTTON
    buttons = NO_BUTTON if event_type == QEvent.Type.MouseButtonRelease else LEFT_BUTTON
    point, modifiers = QPointF(x, y), Qt.KeyboardModifier.NoModifier
    QApplication.sendEvent(
        canvas, QMouseEvent(event_type, point, point, button, buttons, modifiers)
    )


def drag_mouse(qtbot, panel, *positions):
    send_mouse_event(panel, QEvent.Type.MouseButtonPress, positions[0])
    for position in positions[1:]:
        qtbot.wait(30)
        send_mouse_event(panel, QEvent.Type.MouseMove, position)
    qtbot.wait(30)
    send_mouse_event(panel, QEvent.Type.MouseButtonRelease, positions[-1])


def select_tool(panel, tool, class_index):
    panel.class_table.selectRow(class_index)
    panel.tool_bar.buttons[tool].click()


def get_name_at(panel, x, y):
    names = (
        region.name
        for region in panel.annotations.regions
        if shapely.contains_xy(region.geometry, x, y)
    )
    return next(names, None)


def evaluate_in_panel(qtbot, panel):
    run_panel(qtbot, panel)
    return panel.controller.evaluations[0].pooled_scores.confusion.as_dict()


def test_drawn_annotations_give_the_same_scores_after_export_and_drop(
    viewer, panel, qtbot, tmp_path, monkeypatch
):
    save_result(make_segmentation(TUMOUR_STROMA_VALUES), tmp_path / "result")
    open_path(viewer, tmp_path / "result")
    wait_until(qtbot, lambda: panel.annotations.is_editable)
    viewer.reset_view()
    select_tool(panel, Tool.FREEHAND, 1)
    drag_mouse(qtbot, panel, (90, 90), (200, 100), (190, 220), (100, 210))
    select_tool(panel, Tool.POLYGON, 0)
    for corner in [(20, 20), (400, 30), (390, 300), (30, 290)]:
        drag_mouse(qtbot, panel, corner)
    zoom = viewer.scene.camera.zoom
    send_mouse_event(panel, QEvent.Type.MouseButtonDblClick, (30, 290))
    send_mouse_event(panel, QEvent.Type.MouseButtonRelease, (30, 290))
    assert viewer.scene.camera.zoom == zoom
    panel.tool_bar.size_slider.setValue(3)
    select_tool(panel, Tool.BRUSH, 3)
    drag_mouse(qtbot, panel, (380, 160), (560, 160))
    select_tool(panel, Tool.ERASER, 3)
    drag_mouse(qtbot, panel, (280, 160))
    names = [get_name_at(panel, x, 160) for x in (50, 150, 280, 370, 590, 610)]
    assert names == ["Tumor", "Stroma", None, "Immune cells", "Immune cells", None]

    map_layer = panel.context.result_layers.active_map_layer
    assert not map_layer.visible
    panel.tool_bar.buttons[Tool.MOVE].click()
    assert map_layer.visible

    evaluate_panel = open_panel(viewer, "Evaluate")
    expected = evaluate_in_panel(qtbot, evaluate_panel)
    exported_path, saved_path = tmp_path / "exported.geojson", tmp_path / "saved.geojson"
    stub_save_dialog(monkeypatch, exported_path, "Annotations for QuPath (*.geojson)")
    click_and_wait(qtbot, panel.export_button, panel.save_job_bar)
    viewer.layers["Annotations"].save(str(saved_path), plugin="napari-srma")
    assert saved_path.read_bytes() == exported_path.read_bytes()
    panel.clear_button.click()
    assert panel.session.ground_truth is None
    viewer.open(exported_path, plugin="napari-srma")
    wait_until(qtbot, lambda: panel.annotations.regions)
    assert evaluate_in_panel(qtbot, evaluate_panel) == expected
    file_scores = evaluate(tmp_path / "result", exported_path).pooled_scores
    assert file_scores.confusion.as_dict() == expected


def test_five_thousand_polygons_stay_editable_in_one_layer(viewer, panel, qtbot, tmp_path):
    boxes = [(x, y, x + 6, y + 6) for x in range(0, 600, 6) for y in range(0, 300, 6)]
    path = tmp_path / "patches.geojson"
    write_annotations(path, [("Tumor" if box[0] < 300 else "Stroma", box) for box in boxes])
    viewer.open(path, plugin="napari-srma")
    wait_until(qtbot, lambda: panel.annotations.regions)
    original = panel.annotations.regions
    assert len(original) == 5000
    assert [layer.name for layer in viewer.layers] == ["slide.tiff", "Annotations"]
    pixels = viewer.layers["Annotations"].data[0]
    tumour_colour, stroma_colour = (each.colour for each in COLORECTAL_CLASSES.members[:2])
    assert (tuple(pixels[99, 99][:3]), tuple(pixels[99, 399][:3])) == (tumour_colour, stroma_colour)

    panel.tool_bar.size_slider.setValue(0)
    select_tool(panel, Tool.BRUSH, 1)
    drag_mouse(qtbot, panel, (99, 99))
    assert tuple(pixels[99, 99][:3]) == stroma_colour
    assert len(set(map(id, original)) - set(map(id, panel.annotations.regions))) < 30
    panel.undo_button.click()
    assert panel.annotations.regions is original


def test_keys_choose_the_class_and_the_wand_needs_no_map(viewer, panel, qtbot, dark_model):
    panel.model_selector.select_model(dark_model)
    panel.window().activateWindow()
    wait_until(qtbot, panel.window().isActiveWindow)
    for key in (Qt.Key.Key_5, Qt.Key.Key_W):
        qtbot.keyClick(panel.window().findChild(QOpenGLWidget), key)
    drag_mouse(qtbot, panel, (320, 160))
    assert wait_for_job(qtbot, panel.wand_job_bar) == ""
    assert get_name_at(panel, 320, 160) == "Necrosis"
    viewer.layers.selection.active = viewer.layers[0]
    assert panel.tool_bar.buttons[Tool.MOVE].isChecked()
    assert viewer.mouse_double_click_callbacks
