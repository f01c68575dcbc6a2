import numpy as np
import pytest
from qtpy.QtCore import QPoint, Qt
from qtpy.QtWidgets import QLineEdit
from support.gui import open_panel, open_path, press_key, wait_until

from napari_srma.gui.layers.camera import get_visible_area
from napari_srma.gui.window.toolbar import ViewToolbar


@pytest.fixture
def toolbar(viewer, qtbot, marker_slide_path):
    """The toolbar of a window with one panel and the marker slide."""
    panel = open_panel(viewer, "Slides")
    window = panel.window()
    toolbar = ViewToolbar(panel.context, window)
    open_path(viewer, marker_slide_path)
    window.activateWindow()
    wait_until(qtbot, lambda: window.isActiveWindow() and toolbar.overview.isVisible())
    return toolbar


def test_keys_work_anywhere_but_in_a_text_box(viewer, toolbar, qtbot):
    panel, window = open_panel(viewer, "Slides"), toolbar.window()
    slide_layer, points = viewer.layers[0], viewer.add_points(units="µm")
    panel.filter_selector.setFocus()
    for key, magnification in zip("12345", (2, 5, 10, 20, 40), strict=True):
        press_key(window, f"Ctrl+{key}")
        assert toolbar.magnification_label.text() == f"{magnification}×"
        assert 1 / viewer.scene.camera.zoom == pytest.approx(10 / magnification)
    press_key(window, "H")
    assert (slide_layer.visible, points.visible) == (True, False)
    assert not toolbar.overlays_action.isChecked()

    text_box = panel.findChild(QLineEdit)
    text_box.setFocus()
    for key in ("H", "O", "Ctrl+1"):
        press_key(window, key)
    assert (text_box.text(), toolbar.magnification_label.text()) == ("ho", "40×")
    assert not points.visible
    assert toolbar.overview.isVisible()


def test_overview_shows_and_moves_the_view(viewer, toolbar, qtbot):
    overview, slide_layer = toolbar.overview, viewer.layers[0]
    toolbar.magnification_actions[40].trigger()
    point = QPoint(overview.width() // 4, overview.height() // 2)
    qtbot.mouseClick(overview, Qt.MouseButton.LeftButton, pos=point)
    height, width = slide_layer.level_shapes[0][:2]
    centre = get_visible_area(viewer, slide_layer).centroid.coords[0]
    assert centre == pytest.approx((width / 4, height / 2))
    outline = overview.get_view_outline()
    np.testing.assert_allclose(outline[:-1].mean(axis=0), (point.x(), point.y()))
    viewer.layers.clear()
    assert not overview.isVisible()
    assert not toolbar.magnification_actions[40].isEnabled()


def test_scale_bar_is_true_and_replaces_that_of_napari(viewer, toolbar):
    scale_bar, napari_scale_bar = toolbar.scale_bar, viewer.canvas.overlays.scale_bar
    for magnification, expected in ((2, ("500 µm", 100)), (40, ("20 µm", 80))):
        toolbar.magnification_actions[magnification].trigger()
        assert (scale_bar.text, scale_bar.length_px) == expected
    assert (scale_bar.isVisible(), napari_scale_bar.visible) == (True, False)
    napari_scale_bar.visible = True
    assert not scale_bar.isVisible()
    napari_scale_bar.visible = False
    viewer.layers.clear()
    assert not scale_bar.isVisible()
    viewer.add_image(np.zeros((900, 900, 3), np.uint8))
    viewer.scene.camera.zoom = 1
    assert (scale_bar.text, scale_bar.length_px) == ("100 px", 100)
