"""Opening napari with all panels docked."""

import gc
import sys
from collections.abc import Sequence
from pathlib import Path

if sys.platform == "win32":
    # If Qt is loaded first, torch can fail to load c10.dll.
    import torch  # noqa: F401

import napari
from napari.layers import Layer
from qtpy.QtWidgets import QApplication, QWidget

from napari_srma.core.errors import InputError
from napari_srma.gui.panels.segment.panel import SegmentPanel
from napari_srma.gui.plugin.annotation_drop import is_annotation_file, read_annotations
from napari_srma.gui.plugin.reader import read_layers, read_sample
from napari_srma.gui.plugin.viewer import DropFilter, SlideViewer
from napari_srma.gui.window.docks import dock_panels
from napari_srma.gui.window.toolbar import ViewToolbar
from napari_srma.study.study import is_study_directory

_SWITCH_INTERVAL_SECONDS = 0.0005
"""The main thread releases the GIL in every Qt and OpenGL call. While a job runs Python code, it
waits this long to regain it, by default 5 ms."""


def open_window() -> tuple[napari.Viewer, SegmentPanel]:
    """Open a window with all panels, and with napari's layer docks hidden."""
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    viewer = SlideViewer(title="napari-srma")
    panel = dock_panels(viewer)
    window = panel.window()
    window.findChild(ViewToolbar).set_layer_docks_visible(False)
    DropFilter(viewer, window)
    # napari runs the garbage collector whenever a layer is removed. Exempt torch's many objects,
    # whether or not their import has finished.
    gc.freeze()
    panel.device_detected.connect(lambda: gc.freeze())
    return viewer, panel


def _maximise_window(window: QWidget) -> None:
    # The window manager maximises later, after the first slide has been fitted to the canvas.
    window.resize(window.screen().availableSize())
    window.showMaximized()
    QApplication.processEvents()


def run_application(paths: Sequence[Path], mpp: float | None = None, demo: bool = False) -> None:
    """Open slides, results, annotations or a study, or the `demo`, and run the event loop."""
    # Read first, so that an invalid file raises `InputError` before a window opens.
    study_paths = list(filter(is_study_directory, paths))
    if len(study_paths) > 1:
        raise InputError(f"A window shows one study; got {len(study_paths)} study directories.")
    annotation_paths = list(filter(is_annotation_file, paths))
    layer_paths = [path for path in paths if path not in {*study_paths, *annotation_paths}]
    layers = [data for path in layer_paths for data in read_layers(path, mpp)]
    viewer, panel = open_window()
    _maximise_window(panel.window())
    for layer_data in read_sample() if demo else layers:
        viewer.add_layer(Layer.create(*layer_data))
    for path in annotation_paths:
        read_annotations(str(path))
    if study_paths:
        panel.context.slide_list.open_study(study_paths[0])
    if demo:
        panel.start_job()
    napari.run()
