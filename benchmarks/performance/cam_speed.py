"""Heatmaps with the command, the API and the window. Arguments: DATA [SCREENSHOT_DIRECTORY]"""

import gc
import sys
import tempfile
import time
from pathlib import Path

import napari
import psutil
import shapely

from benchmarks.common import (
    CAM_MODELS,
    CARCINOMA_ANNOTATIONS,
    CARCINOMA_SLIDE,
    LIPOMA_SLIDE,
    get_data_directory,
    print_result,
    run_command,
)
from benchmarks.performance.panel import wait_until
from napari_srma import cam, open_slide
from napari_srma.gui.panels.cams.panel import CamPanel
from napari_srma.gui.state.annotations.importer import ImportMode
from napari_srma.gui.widgets.region_selector import WHOLE_SLIDE
from napari_srma.gui.window.docks import dock_panels

CARCINOMA_MPP = 0.504
REGION_SIDE_PX = 1984  # 1 mm
REGION_CORNERS = [(3000, 5000), (5000, 9000), (2000, 12000), (4000, 14000)]
MODEL_SWITCH_COUNT = 120
MEMORY_REPORT_INTERVAL = 20
SLIDER_MOVE_COUNT = 10
PXAP_COLUMN = 3


def benchmark_command(data_directory: Path, output_directory: Path) -> None:
    model_options = [f"--model={model}" for model in CAM_MODELS]
    region_option = f"--roi=3000,5000,{REGION_SIDE_PX},{REGION_SIDE_PX}"
    cases = {
        f"{model}, carcinoma": (CARCINOMA_SLIDE, f"--model={model}")
        for model in [*CAM_MODELS, "colorectal"]
    }
    cases["four models, 1 mm²"] = CARCINOMA_SLIDE, *model_options, region_option
    cases["four models, 40× lipoma"] = LIPOMA_SLIDE, *model_options
    for index, (name, (slide_name, *options)) in enumerate(cases.items()):
        seconds, peak_gb = run_command(
            "cam", data_directory / slide_name, *options, "--out", output_directory / str(index)
        )
        print_result(f"Command: {name}", f"{seconds:.1f} s, {peak_gb:.2f} GB")


def benchmark_api(data_directory: Path) -> None:
    durations = []
    with open_slide(data_directory / CARCINOMA_SLIDE) as slide:
        for x, y in REGION_CORNERS:
            region = shapely.box(x, y, x + REGION_SIDE_PX, y + REGION_SIDE_PX)
            start_time = time.perf_counter()
            cam(slide, region=region, models=CAM_MODELS)
            durations.append(time.perf_counter() - start_time)
    print_result(
        "API: four models, 1 mm², first call and slowest later",
        f"{durations[0]:.1f} s, {max(durations[1:]):.1f} s",
    )


def move_camera(viewer: napari.Viewer, corner: tuple[int, int], view_mm2: float) -> None:
    """Centre a view of `view_mm2` on the region whose top-left (x, y) is `corner`."""
    height, width = viewer.canvas.viewbox_size(viewer.layers)
    camera = viewer.scene.camera
    camera.center = [(start + REGION_SIDE_PX / 2) * CARCINOMA_MPP for start in reversed(corner)]
    camera.zoom = (height * width / view_mm2) ** 0.5 / 1000
    viewer.screenshot(flash=False)  # Force a redraw.


def save_screenshot(viewer: napari.Viewer, directory: Path | None, name: str) -> None:
    """Write `name`.png after one second of redrawing, unless `directory` is None."""
    if directory is not None:
        deadline = time.perf_counter() + 1
        wait_until(lambda: time.perf_counter() > deadline)
        viewer.screenshot(directory / f"{name}.png", canvas_only=False, flash=False)


def run_comparison(panel: CamPanel) -> tuple[float, float]:
    """Click Compare, and return the seconds until it ends and those of the longest freeze."""
    panel.primary_button.click()
    return wait_until(lambda: not panel.job_bar.job.is_busy)


def open_cam_panel(data_directory: Path) -> tuple[napari.Viewer, CamPanel]:
    viewer = napari.Viewer()
    dock_panels(viewer)
    viewer.window.resize(1366, 768)
    viewer.open(data_directory / CARCINOMA_SLIDE, plugin="napari-srma")
    dock, panel = viewer.window.add_plugin_dock_widget("napari-srma", "Compare CAMs")
    dock.raise_()
    wait_until(panel.primary_button.isEnabled)
    return viewer, panel


def benchmark_window(data_directory: Path, screenshot_directory: Path | None) -> None:
    viewer, panel = open_cam_panel(data_directory)
    for corner in REGION_CORNERS:
        move_camera(viewer, corner, view_mm2=1)
        seconds, freeze_seconds = run_comparison(panel)
        print_result("Panel: four models, 1 mm²", f"{seconds:.1f} s, frozen {freeze_seconds:.1f} s")
    move_camera(viewer, REGION_CORNERS[0], view_mm2=1)
    run_comparison(panel)
    save_screenshot(viewer, screenshot_directory, "cams")

    panel.region_selector.setCurrentText(WHOLE_SLIDE)
    print_result("Panel: four models, whole slide", f"{run_comparison(panel)[0]:.0f} s")
    start_time = time.perf_counter()
    for index in range(SLIDER_MOVE_COUNT):
        panel.view.threshold_slider.setValue(0.05 + index / 20)
    seconds = (time.perf_counter() - start_time) / SLIDER_MOVE_COUNT
    print_result("Panel: one move of the slider", f"{seconds:.2f} s")

    panel.view.mask_checkbox.setChecked(False)
    importer = panel.context.annotation_importer
    importer.import_file(data_directory / CARCINOMA_ANNOTATIONS, lambda _: ImportMode.REPLACE)
    wait_until(lambda: panel.view.table.item(0, PXAP_COLUMN).text())
    panel.view.reveal_heatmaps()
    save_screenshot(viewer, screenshot_directory, "cams-slide")
    viewer.close()


def benchmark_memory(data_directory: Path) -> None:
    """Alternate between one model and two, so that each comparison adds or removes layers."""
    viewer, panel = open_cam_panel(data_directory)
    checkboxes = list(panel.model_checklist.checkboxes.values())
    for switch_index in range(MODEL_SWITCH_COUNT):
        model_count = 1 + switch_index % 2
        for index, checkbox in enumerate(checkboxes):
            checkbox.setChecked((switch_index + index) % len(checkboxes) < model_count)
        move_camera(viewer, REGION_CORNERS[0], view_mm2=0.1)
        run_comparison(panel)
        if (switch_index + 1) % MEMORY_REPORT_INTERVAL == 0:
            gc.collect()
            memory_mb = psutil.Process().memory_info().rss / 1e6
            print_result(f"Panel: memory after {switch_index + 1} switches", f"{memory_mb:.0f} MB")
    viewer.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark_command(get_data_directory(), Path(temporary_directory))
    benchmark_api(get_data_directory())
    benchmark_window(get_data_directory(), Path(sys.argv[2]) if len(sys.argv) > 2 else None)
    benchmark_memory(get_data_directory())
