"""Latencies in the real window. Usage: python -m benchmarks.performance.panel SLIDE [READER]

speed.py runs this for each slide. With another plugin's READER, only the viewing is timed.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import napari
import numpy as np
from qtpy.QtOpenGLWidgets import QOpenGLWidget
from qtpy.QtWidgets import QApplication

from benchmarks.common import print_result
from napari_srma.gui.panels.segment.panel import SegmentPanel
from napari_srma.gui.plugin.launch import open_window
from napari_srma.workflows.segment import load_tissue_predictor
from napari_srma.workflows.settings import SegmentSettings

CAMERA_MOVE_COUNT = 12


def wait_until(condition: Callable[[], object]) -> tuple[float, float]:
    """Process events until `condition`. Return the seconds waited, and the longest freeze."""
    start_time = time.perf_counter()
    max_freeze = 0.0
    while not condition():
        iteration_start = time.perf_counter()
        QApplication.processEvents()
        max_freeze = max(max_freeze, time.perf_counter() - iteration_start)
        time.sleep(0.005)
    return time.perf_counter() - start_time, max_freeze


def process_events_for(seconds: float) -> float:
    """Return the longest freeze, in seconds."""
    deadline = time.perf_counter() + seconds
    return wait_until(lambda: time.perf_counter() > deadline)[1]


def time_final_frame(canvas: QOpenGLWidget, change_view: Callable[[], object]) -> float:
    """Return the seconds from `change_view` to the first frame that equals the final one."""
    start_time = time.perf_counter()
    change_view()
    frames = []
    for _ in range(3):
        QApplication.processEvents()
        frames.append((canvas.grabFramebuffer(), time.perf_counter() - start_time))
    process_events_for(0.3)
    final_frame = canvas.grabFramebuffer()
    for frame, seconds in frames:
        if frame == final_frame:
            return seconds
    return time.perf_counter() - start_time


def time_viewing(
    viewer: napari.Viewer, canvas: QOpenGLWidget, slide_path: str, reader: str
) -> None:
    open_seconds = time_final_frame(canvas, lambda: viewer.open(slide_path, plugin=reader))
    layer, rng = viewer.layers[0], np.random.default_rng(0)
    move_seconds = []
    for index in range(CAMERA_MOVE_COUNT):
        centre = layer.data_to_world(rng.uniform(0.1, 0.9, 2) * layer.level_shapes[0][:2])
        view = {"center": tuple(centre), "zoom": 0.9 / 3 ** (index % 3) / layer.scale[0]}
        move_seconds.append(time_final_frame(canvas, partial(viewer.scene.camera.update, view)))
    median_ms, max_ms = 1000 * statistics.median(move_seconds), 1000 * max(move_seconds)
    print_result(
        f"  {reader}: open; jump to a new position and zoom",
        f"{open_seconds:.2f} s; {median_ms:.0f} ms, at worst {max_ms:.0f}",
    )
    viewer.reset_view()


def time_segmentation(viewer: napari.Viewer, panel: SegmentPanel) -> None:
    job = panel.controller.job
    load_tissue_predictor(SegmentSettings(), keep_features=True)
    process_events_for(0.5)
    panel.primary_button.click()
    preview_seconds, preview_freeze = wait_until(lambda: len(viewer.layers) > 1)
    remaining_seconds, remaining_freeze = wait_until(lambda: not job.is_busy)
    print_result(
        "  Click to first preview; to finished map",
        f"{preview_seconds:.2f} s; {preview_seconds + remaining_seconds:.1f} s",
    )
    max_freeze = max(preview_freeze, remaining_freeze, process_events_for(1))
    print_result("  Longest freeze", f"{1000 * max_freeze:.0f} ms")
    panel.primary_button.click()
    process_events_for(min(remaining_seconds / 2, 3))
    job.cancel_requests()
    print_result("  Cancel", f"{wait_until(lambda: not job.is_busy)[0]:.2f} s")


def main(slide_path: str, reader: str | None = None) -> None:
    viewer, panel = open_window()
    viewer.window.resize(1366, 768)
    wait_until(panel.device_label.toolTip)
    process_events_for(0.5)
    canvas = panel.window().findChild(QOpenGLWidget)
    time_viewing(viewer, canvas, slide_path, reader or "napari-srma")
    if reader is None:
        time_segmentation(viewer, panel)
    viewer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
