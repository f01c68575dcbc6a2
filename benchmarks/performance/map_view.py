"""Latencies of viewing and painting a map of 250 mm² of tissue in the real window.

Usage: python -m benchmarks.performance.map_view SLIDE RESULT_DIRECTORY [WIDTH HEIGHT]

A smaller map is repeated to 250 mm². The views stay on the slide, so its pixels are read too.
"""

import math
import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np
from qtpy.QtCore import QEvent, QEventLoop, QObject, QTimer
from qtpy.QtOpenGLWidgets import QOpenGLWidget

from benchmarks.common import print_result
from benchmarks.performance.panel import process_events_for, wait_until
from napari_srma.core.maps import Segmentation
from napari_srma.gui.plugin.launch import open_window
from napari_srma.gui.state.entries import ResultEntry
from napari_srma.gui.state.study_link import wait_for_writes
from napari_srma.gui.widgets.lifetime import close_sessions
from napari_srma.io.results.result_directory import load_result

TISSUE_MM2 = 250
MAGNIFICATIONS = 1, 2, 5, 10, 20, 40
REPEAT_COUNT = 3
SETTLE_MS = 500
UM_PER_PIXEL_AT_1X = 10


def repeat_map(result: Segmentation) -> Segmentation:
    repeats = 1, math.ceil(TISSUE_MM2 / result.labels.compute_tissue_mm2())
    values = np.tile(result.labels.values, repeats)
    grid = replace(result.labels.grid, shape=values.shape)
    return Segmentation(
        replace(result.labels, grid=grid, values=values),
        values.copy(),
        replace(result.scores, grid=grid, values=np.tile(result.scores.values, repeats)),
        result.record,
    )


class FrameTimer(QObject):
    """Records when the window shows a newly painted canvas, and ignores other widgets' frames."""

    def __init__(self, canvas: QOpenGLWidget) -> None:
        super().__init__()
        self._is_painted = False
        self._frame_time = math.nan
        canvas.installEventFilter(self)
        canvas.frameSwapped.connect(self._record_frame)

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        self._is_painted |= event.type() == QEvent.Type.Paint
        return False

    def measure_ms(self, change_view: Callable[[], object]) -> float:
        """Return the time from `change_view` to the last frame that it causes, or NaN."""
        self._frame_time = math.nan
        start_time = time.perf_counter()
        change_view()
        loop = QEventLoop()
        QTimer.singleShot(SETTLE_MS, loop.quit)
        loop.exec()
        return 1000 * (self._frame_time - start_time)

    def _record_frame(self) -> None:
        if self._is_painted:
            self._is_painted, self._frame_time = False, time.perf_counter()


def print_times(name: str, milliseconds: list[float]) -> None:
    print_result(name, f"{np.median(milliseconds):.0f} ms, at worst {np.max(milliseconds):.0f}")


def main(slide_path: str, result_path: str, width: str = "1366", height: str = "768") -> None:
    viewer, panel = open_window()
    panel.window().showNormal()
    viewer.window.resize(int(width), int(height))
    wait_until(panel.device_label.toolTip)
    viewer.open(slide_path, plugin="napari-srma")
    source = load_result(result_path)
    result = panel.session.add_result(ResultEntry(repeat_map(source)))
    process_events_for(1)
    layer, toggle = panel.context.result_layers.active_map_layer, panel.context.overlay_toggle
    measure_ms = FrameTimer(panel.window().findChild(QOpenGLWidget)).measure_ms
    tissue_mm2 = result.segmentation.labels.compute_tissue_mm2()
    print_result("Tissue; canvas", f"{tissue_mm2:.0f} mm²; {viewer.canvas.size[::-1]} px")

    camera, rng = viewer.scene.camera, np.random.default_rng(0)
    tissue_cells = np.argwhere(source.labels.tissue_mask)
    jump_ms, pan_ms, hide_ms, show_ms = [], [], [], []
    for magnification in MAGNIFICATIONS * REPEAT_COUNT:
        centre = np.array(layer.data_to_world(rng.choice(tissue_cells)))
        zoom = magnification / UM_PER_PIXEL_AT_1X
        jump_ms.append(measure_ms(partial(camera.update, {"center": tuple(centre), "zoom": zoom})))
        pan_ms.append(measure_ms(partial(camera.update, {"center": tuple(centre + 150 / zoom)})))
        hide_ms.append(measure_ms(partial(toggle.set_visible, False)))
        show_ms.append(measure_ms(toggle.show_overlays))
    print_times("Jump and zoom to a sharp image", jump_ms)
    print_times("Pan by 150 px", pan_ms)
    print_times("Hide the overlays", hide_ms)
    print_times("Show them again", show_ms)

    camera.update({"center": tuple(centre), "zoom": 10 / UM_PER_PIXEL_AT_1X})
    cell = layer.world_to_data(centre)
    print_times(
        "One dab of the brush at 10×",
        [measure_ms(partial(layer.paint, cell, 1 + index % 2)) for index in range(10)],
    )
    close_sessions()
    wait_for_writes()
    viewer.close()


if __name__ == "__main__":
    with TemporaryDirectory() as directory:  # Keep the strokes out of the user's default study.
        os.environ["NAPARI_SRMA_CORRECTIONS"] = directory
        main(*sys.argv[1:])
