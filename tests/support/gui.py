"""Driving the panels in tests that have a window."""

from qtpy.QtCore import Qt
from qtpy.QtGui import QKeySequence
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QFileDialog

TIMEOUT_MS = 90_000


def open_panel(viewer, name):
    """Dock the panel `name` if necessary, and make it the current tab."""
    dock, panel = viewer.window.add_plugin_dock_widget("napari-srma", name)
    dock.raise_()
    return panel


def open_path(viewer, path):
    """Open a slide or a result, and return its topmost layer."""
    return viewer.open(path, plugin="napari-srma")[-1]


def press_key(window, key):
    """Send `key`, such as "Ctrl+1", as the window system would, so that shortcuts see it."""
    combination = QKeySequence(key)[0]
    QTest.keyClick(window.windowHandle(), combination.key(), combination.keyboardModifiers())


def wait_for_job(qtbot, job_bar):
    """Return the status text once the job has ended."""
    qtbot.waitUntil(lambda: not job_bar.job.is_busy, timeout=TIMEOUT_MS)
    return job_bar.status_label.text()


def click_and_wait(qtbot, button, job_bar):
    qtbot.mouseClick(button, Qt.MouseButton.LeftButton)
    return wait_for_job(qtbot, job_bar)


def run_panel(qtbot, panel):
    """Click the panel's primary button, and return the status text once its job has ended."""
    return click_and_wait(qtbot, panel.primary_button, panel.job_bar)


def segment_slide(qtbot, panel):
    """Run the Segment panel, and return the active map layer."""
    run_panel(qtbot, panel)
    return panel.context.result_layers.active_map_layer


def get_table_rows(table):
    return [
        [table.item(row, column).text() for column in range(table.columnCount())]
        for row in range(table.rowCount())
    ]


def get_visible_layer_names(viewer):
    return [layer.name for layer in viewer.layers if layer.visible]


def get_grid_layer_names(viewer):
    """Return the layer names in each view of napari's grid."""
    viewboxes = viewer.canvas.grid.iter_viewboxes(viewer.layers)
    return [[viewer.layers[index].name for index in indices] for _, indices in viewboxes if indices]


def stub_directory_dialog(monkeypatch, directory):
    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(directory))


def stub_open_dialog(monkeypatch, path):
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_, **__: (str(path), ""))


def stub_save_dialog(monkeypatch, path, file_filter):
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_, **__: (str(path), file_filter))


def wait_until(qtbot, condition):
    qtbot.waitUntil(lambda: bool(condition()), timeout=TIMEOUT_MS)
