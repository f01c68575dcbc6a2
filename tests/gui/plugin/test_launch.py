import gc

import pytest
from napari.utils.notifications import notification_manager
from qtpy.QtCore import QMimeData, QPoint, QPointF, Qt, QUrl
from qtpy.QtGui import QDragEnterEvent, QDropEvent
from qtpy.QtWidgets import QApplication, QDockWidget
from support.gui import open_panel, wait_until

from napari_srma.gui.layers.registry import Tab
from napari_srma.gui.plugin import launch
from napari_srma.gui.plugin.viewer import SlideViewer
from napari_srma.gui.widgets.lifetime import close_sessions
from napari_srma.gui.window.toolbar import ViewToolbar


@pytest.fixture
def panel(make_napari_viewer, npe2pm, corrections_directory, monkeypatch):
    """The Segment panel of the launcher's window, at 1366×768."""
    npe2pm.register("napari")
    npe2pm.register("napari-srma")
    viewer = make_napari_viewer(show=True, ViewerClass=SlideViewer)
    monkeypatch.setattr(launch, "SlideViewer", lambda **_: viewer)
    monkeypatch.setattr(gc, "freeze", lambda: None)  # It would make this viewer uncollectable.
    _, panel = launch.open_window()
    viewer.window.resize(1366, 768)
    yield panel
    close_sessions()


def drop_files(widget, *paths):
    mime_data = QMimeData()
    mime_data.setUrls([QUrl.fromLocalFile(str(path)) for path in paths])
    arguments = (
        Qt.DropAction.CopyAction,
        mime_data,
        Qt.MouseButton.LeftButton,
        Qt.KeyboardModifier.NoModifier,
    )
    QApplication.sendEvent(widget, QDragEnterEvent(QPoint(9, 9), *arguments))
    QApplication.sendEvent(widget, QDropEvent(QPointF(9, 9), *arguments))


def test_slide_gets_most_of_a_small_screen(panel, qtbot):
    viewer, window = panel.context.viewer, panel.window()
    for tab in Tab:
        tab_panel = open_panel(viewer, tab.value)
        qtbot.wait(20)
        assert window.width() == 1366
        assert viewer.canvas.size[1] >= 0.65 * 1366
        assert tab_panel.widget().minimumSizeHint().width() <= tab_panel.viewport().width(), tab
    layer_list = window.findChild(QDockWidget, "layer list")
    assert not layer_list.isVisible()
    window.findChild(ViewToolbar).layers_action.trigger()
    assert layer_list.isVisible()


def test_files_open_without_a_choice_of_reader(panel, qtbot, marker_slide_path, tmp_path):
    viewer, window = panel.context.viewer, panel.window()
    (tmp_path / "broken.tif").write_bytes(b"no image")
    napari_drop_target = window.centralWidget().layout().itemAt(0).widget()
    for widget in (napari_drop_target, window):
        drop_files(widget, tmp_path / "broken.tif", marker_slide_path)
        wait_until(qtbot, lambda: panel.session.slide)
        assert panel.session.active_slide.path == marker_slide_path
        assert "broken.tif" in notification_manager.records[-1].message
        viewer.layers.clear()
