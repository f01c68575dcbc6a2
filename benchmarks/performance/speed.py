"""Viewing and segmenting with the command, the API and the window. Arguments: DATA [SLIDE ...]

Each command runs at the default precision and in float. Without slides, it needs a display.
"""

import compileall
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import shapely
import torch
from torch.fx.experimental.optimization import fuse

from benchmarks.common import (
    CARCINOMA_SLIDE,
    LIPOMA_SLIDE,
    get_data_directory,
    print_result,
    run_command,
)
from benchmarks.performance.baseline import (
    create_baseline_network,
    measure_baseline_speed,
    measure_call_rate,
)
from benchmarks.performance.large_slides import write_repeated_slide
from napari_srma import load_result, segment
from napari_srma.workflows.segment import load_tissue_predictor
from napari_srma.workflows.settings import SegmentSettings

TILE_PX = 1024
REAL_SLIDE_RUN_COUNT = 3
GENERATED_SLIDE_OPTIONS = {
    "40×": {"size": (9_216, 26_624), "zoom": 2},
    "JPEG 2000": {"size": (9_216, 26_624), "codec": "jpeg2000"},
    "ten times the tissue": {"size": (49_152, 49_152)},
}


def benchmark_networks(baseline_speed: float) -> None:
    """Print the speed of the baseline's network and the bundled network on whole tiles."""
    resnet = fuse(create_baseline_network()).to(memory_format=torch.channels_last)
    tile = torch.rand(1, 3, TILE_PX, TILE_PX).contiguous(memory_format=torch.channels_last)
    predictor = load_tissue_predictor(SegmentSettings(device="cpu"))
    rgb = np.zeros((TILE_PX, TILE_PX, 3), np.uint8)
    for name, call_rate, mpp in (
        ("Baseline network", measure_call_rate(resnet, tile, call_count=5), 0.5),
        (
            f"Bundled network, {predictor.precision}",
            measure_call_rate(predictor.predict_scores, rgb, call_count=8),
            predictor.model.spec.mpp,
        ),
    ):
        speed = call_rate * (TILE_PX * mpp / 1000) ** 2
        print_result(
            f"{name}, fully convolutional, network only",
            f"{speed:.2f} mm²/s, {speed / baseline_speed:.1f}×",
        )


def benchmark_command(
    slide_path: Path, *options: str, baseline_speed: float, run_count: int, name: str = "Command"
) -> float:
    """Print and return the median seconds of `segment`."""
    runs = []
    for _ in range(run_count):
        with tempfile.TemporaryDirectory() as directory:  # A saved result would be reused.
            arguments = "segment", slide_path, "--out", directory, "--device", "cpu"
            runs.append(run_command(*arguments, *options))
            result = load_result(Path(directory) / slide_path.stem)
    durations, peaks_gb = zip(*runs, strict=True)
    seconds, tissue_mm2 = statistics.median(durations), result.labels.compute_tissue_mm2()
    speed = tissue_mm2 / seconds
    speedup = speed / baseline_speed
    print_result(
        f"  {name}, {result.record.precision}, {tissue_mm2:.1f} mm²",
        f"{seconds:.1f} s, {speed:.2f} mm²/s, {speedup:.1f}×, {max(peaks_gb):.2f} GB",
    )
    return seconds


def benchmark_precisions(slide_path: Path, baseline_speed: float, run_count: int) -> None:
    """Time the command in float, at the default precision, and beside a busy process."""
    time_command = partial(benchmark_command, slide_path, baseline_speed=baseline_speed)
    time_command("--precision=float", run_count=run_count)
    idle_seconds = time_command(run_count=run_count)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            busy_seconds = time_command(run_count=1, name="Beside a busy process")
        finally:
            busy_process.kill()
    print_result("  Busy time over idle time", f"{busy_seconds / idle_seconds:.2f}×")


def benchmark_api(
    slide_path: Path, output_directory: Path, region: shapely.Geometry | None = None
) -> None:
    start_time = time.perf_counter()
    segment(slide_path, output_directory / "api", region=region, device="cpu", overwrite=True)
    print_result("  API with exports, model loaded", f"{time.perf_counter() - start_time:.1f} s")


def benchmark_window(slide_path: Path) -> None:
    command = [sys.executable, "-m", "benchmarks.performance.panel", slide_path]
    subprocess.run(command, check=True)
    if find_spec("napari_wsi"):
        process = subprocess.run([*command, "napari-wsi"], stderr=subprocess.DEVNULL)
        if process.returncode:
            print_result("  napari-wsi", "cannot open the slide")


def iterate_slides(data_directory: Path, output_directory: Path) -> Iterator[tuple[str, Path, int]]:
    """Yield each slide's name, path and run count, generating it if necessary."""
    carcinoma_path = data_directory / CARCINOMA_SLIDE
    yield "The carcinoma slide, 20×", carcinoma_path, REAL_SLIDE_RUN_COUNT
    yield "The lipoma slide, 40×", data_directory / LIPOMA_SLIDE, REAL_SLIDE_RUN_COUNT
    for index, (name, options) in enumerate(GENERATED_SLIDE_OPTIONS.items()):
        slide_path = output_directory / f"generated-{index}.tiff"
        yield f"Generated, {name}", write_repeated_slide(carcinoma_path, slide_path, **options), 1


def run_benchmark(data_directory: Path, output_directory: Path, baseline_speed: float) -> None:
    benchmark_networks(baseline_speed)
    carcinoma_path = data_directory / CARCINOMA_SLIDE
    print("A region of the carcinoma slide")
    benchmark_command(
        carcinoma_path,
        "--roi=3000,9000,2000,2000",
        baseline_speed=baseline_speed,
        run_count=REAL_SLIDE_RUN_COUNT,
    )
    benchmark_api(carcinoma_path, output_directory, region=shapely.box(3000, 9000, 5000, 11000))
    for name, slide_path, run_count in iterate_slides(data_directory, output_directory):
        print(name, flush=True)
        benchmark_precisions(slide_path, baseline_speed, run_count)
        benchmark_api(slide_path, output_directory)
        benchmark_window(slide_path)
    print_result("--help", f"{run_command('--help')[0]:.2f} s")
    print_result("info SLIDE", f"{run_command('info', carcinoma_path)[0]:.2f} s")


def main() -> None:
    data_directory, slide_paths = get_data_directory(), sys.argv[2:]
    # An installed package has bytecode, but a checkout may not.
    compileall.compile_dir(str(files("napari_srma")), quiet=1)
    baseline_speed = measure_baseline_speed()
    for slide_path in map(Path, slide_paths):
        print(slide_path.name, flush=True)
        benchmark_precisions(slide_path, baseline_speed, REAL_SLIDE_RUN_COUNT)
    if not slide_paths:
        with tempfile.TemporaryDirectory() as temporary_directory:
            run_benchmark(data_directory, Path(temporary_directory), baseline_speed)


if __name__ == "__main__":
    main()
