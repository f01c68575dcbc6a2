"""Going to the next slide of a study with the Measure tab open. Arguments: SLIDES RESULT...

Each RESULT is a saved result of a slide under the directory SLIDES. Needs a display, such as
`xvfb-run`. The time runs from the request until the zones are drawn. In the second half, a stroke
is painted just before each request, so that saving it and refreshing the study compete with it.
"""

import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from napari import Viewer
from qtpy.QtTest import QTest

from benchmarks.common import print_result
from napari_srma import Study, refresh_study
from napari_srma.gui.plugin.launch import open_window
from napari_srma.gui.widgets.lifetime import close_sessions
from napari_srma.gui.widgets.panel import open_panel

ROUND_COUNT = 3
REVIEW_MS = 2000
"""The time on each slide, in which the next is read ahead."""


def wait_until(condition: Callable[[], object]) -> None:
    while not condition():
        QTest.qWait(2)


def create_study(directory: Path, slide_directory: Path, result_directories: list[Path]) -> None:
    for result_directory in result_directories:
        shutil.copytree(result_directory, directory / result_directory.name)
    study = Study(directory)
    study.relink_slides(slide_directory)
    refresh_study(study)


def time_slide_changes(viewer: Viewer, round_count: int, *, is_corrected: bool) -> None:
    """Print the median times to each slide of the open study, but the first."""
    panel = open_panel(viewer, "Measure")
    review, controller = panel.context.review, panel.controller
    wait_until(lambda: controller.measurement)
    durations: dict[str, list[tuple[float, float]]] = {}
    for index, slide_id in enumerate(review.order * round_count):
        QTest.qWait(REVIEW_MS)
        if is_corrected:
            cells = np.argwhere(controller.result.uncalibrated.labels.tissue_mask)
            map_layer = panel.context.result_layers.active_map_layer
            map_layer.paint(cells[len(cells) // 2], 1 + index % 4)
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        review.open_row(slide_id)
        while not (controller.measurement and controller.result.slide_id == slide_id):
            QTest.qWait(2)
        viewer.screenshot(flash=False)
        metrics = controller.measurement.figures
        if slide_id != review.order[0]:
            durations.setdefault(
                f"{metrics.slide}, {metrics.composition.tissue_mm2:.0f} mm²", []
            ).append((time.perf_counter() - start_time, time.process_time() - start_cpu_time))
    for name, pairs in durations.items():
        wall_seconds, cpu_seconds = map(statistics.median, zip(*pairs, strict=True))
        suffix = ", after a stroke" if is_corrected else ""
        print_result(name + suffix, f"{wall_seconds:.2f} s, CPU {cpu_seconds:.2f} s")


if __name__ == "__main__":
    slide_directory, *result_directories = map(Path, sys.argv[1:])
    with tempfile.TemporaryDirectory() as temporary_directory:
        for kind in "DATA", "CONFIG":
            os.environ[f"XDG_{kind}_HOME"] = f"{temporary_directory}/{kind.lower()}"
        study_directory = Path(temporary_directory, "study")
        create_study(study_directory, slide_directory, result_directories)
        viewer, _ = open_window()
        viewer.open(study_directory, plugin="napari-srma")
        for is_corrected in False, True:
            time_slide_changes(viewer, ROUND_COUNT, is_corrected=is_corrected)
        close_sessions()
