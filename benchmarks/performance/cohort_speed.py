"""A cohort of 100 slides of 4 mm², against one such slide. Arguments: DATA"""

import statistics
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.common import CARCINOMA_SLIDE, get_data_directory, print_result
from benchmarks.performance.large_slides import write_repeated_slide
from napari_srma import cohort, segment

SLIDE_COUNT = 100
SINGLE_RUN_COUNT = 5


def time_single_runs(slide_path: Path, output_directory: Path, run_count: int) -> list[float]:
    durations = []
    for index in range(run_count):
        start_time = time.perf_counter()
        segment(slide_path, output_directory / str(index))
        durations.append(time.perf_counter() - start_time)
    return durations


def run_benchmark(data_directory: Path, output_directory: Path) -> None:
    slide_path = write_repeated_slide(
        data_directory / CARCINOMA_SLIDE, output_directory / "slide.tiff", size=(4096, 4096)
    )
    slide_directory, result_directory = output_directory / "slides", output_directory / "results"
    slide_directory.mkdir()
    for index in range(SLIDE_COUNT):
        # Identical files would count as one slide.
        (slide_directory / f"{index}.tiff").write_bytes(slide_path.read_bytes() + bytes([index]))

    segment(slide_path, output_directory / "warm-up")
    single_durations = time_single_runs(slide_path, output_directory / "before", SINGLE_RUN_COUNT)
    memory_gb = []
    start_time = time.perf_counter()
    result = cohort(
        slide_directory,
        result_directory,
        on_slide=lambda _: memory_gb.append(psutil.Process().memory_info().rss / 1e9),
    )
    seconds_per_slide = (time.perf_counter() - start_time) / SLIDE_COUNT
    single_durations += time_single_runs(slide_path, output_directory / "after", SINGLE_RUN_COUNT)
    single_seconds = statistics.median(single_durations)
    print_result("One slide, with exports and the model loaded", f"{single_seconds:.2f} s")
    print_result(
        f"Each of {SLIDE_COUNT}, {len(result.failed)} failed",
        f"{seconds_per_slide:.2f} s, {single_seconds / seconds_per_slide:.0%} of that speed",
    )
    print_result(
        "Memory after slides 10, 50 and 100",
        ", ".join(f"{memory_gb[count - 1]:.2f} GB" for count in (10, 50, 100)),
    )
    start_time = time.perf_counter()
    cohort(slide_directory, result_directory)
    print_result("A rerun that skips all slides", f"{time.perf_counter() - start_time:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_benchmark(get_data_directory(), Path(temporary_directory))
