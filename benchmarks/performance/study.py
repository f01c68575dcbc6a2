"""Opening, editing and rerunning studies of 500 and 5,000 slides. Arguments: DATA

The small slides differ only in trailing bytes, so one result is copied to all of them. The edits
are made on the carcinoma slide's map.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import tifffile

from benchmarks.common import CARCINOMA_SLIDE, get_data_directory, print_result
from napari_srma import Study, cohort, open_slide, refresh_study, segment
from napari_srma.core.grid import Grid
from napari_srma.core.maps import Segmentation
from napari_srma.io.results.result_directory import RECORD_FILENAME, SUMMARY_FILENAME, read_summary
from napari_srma.io.results.slide_record import SlideFileSignature, hash_file, read_record
from napari_srma.slides.fingerprint import compute_file_fingerprint

SLIDE_COUNTS = 500, 5000
EDIT_COUNT = 20


def time_call(function: Callable[[], object]) -> tuple[float, float]:
    """Return the wall-clock and CPU seconds of `function()`."""
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    function()
    return time.perf_counter() - start_time, time.process_time() - start_cpu_time


def print_times(name: str, wall_seconds: float, cpu_seconds: float) -> None:
    print_result(name, f"{wall_seconds:.3f} s, CPU {cpu_seconds:.3f} s")


def write_small_slide(source_path: Path, result: Segmentation, path: Path) -> Path:
    """Write a square of 512 px from the tumour of `result`."""
    grid, cells = result.labels.grid, np.argwhere(result.labels.get_class_mask("TUM"))
    y, x = cells[len(cells) // 2] * grid.step
    with open_slide(source_path) as slide:
        rgb = slide.read(Grid(x, y, 1, (512, 512)))
    resolution = (1e4 / grid.mpp,) * 2
    tifffile.imwrite(
        path, rgb, compression="jpeg", resolution=resolution, resolutionunit="centimeter"
    )
    return path


def copy_result(slide_path: Path, template: Path, directory: Path, slide_count: int) -> None:
    """Write `slide_count` slides to `directory`/slides, with their results in /study."""
    summary, record = read_summary(template), read_record(template)
    (directory / "slides").mkdir(parents=True)
    for index in range(slide_count):
        path, result_directory = directory / f"slides/{index}.tiff", directory / f"study/{index}"
        path.write_bytes(slide_path.read_bytes() + str(index).encode())
        slide_id = compute_file_fingerprint(path)
        result_directory.mkdir(parents=True)
        for name in record.files.keys() - {SUMMARY_FILENAME}:
            os.link(template / name, result_directory / name)
        summary_path = result_directory / SUMMARY_FILENAME
        new_summary = summary.model_copy(update={"slide": path.name, "slide_id": slide_id})
        summary_path.write_text(new_summary.model_dump_json(), "utf-8")
        changes = {
            "slide": SlideFileSignature.from_path(path, slide_id),
            "files": record.files | {SUMMARY_FILENAME: hash_file(summary_path)},
        }
        new_record = record.model_copy(update=changes)
        (result_directory / RECORD_FILENAME).write_text(new_record.model_dump_json(), "utf-8")


def time_edits(study: Study, slide_path: Path, result: Segmentation) -> None:
    [row] = study.add_slides([slide_path])
    study.save_map(row.slide_id, result)
    durations = []
    for index in range(EDIT_COUNT):
        before, values = result.get_corrections(), result.labels.values.copy()
        values[10 * index : 10 * index + 5] = 0
        result = replace(result, labels=replace(result.labels, values=values))
        save = partial(
            study.save_corrections_change, row.slide_id, before, result.get_corrections()
        )
        durations.append(time_call(save))
    print_times("  Saving a stroke, median", *map(statistics.median, zip(*durations, strict=True)))
    print_times("  Saving a stroke, worst", *max(durations))
    print_times("  Saving a note", *time_call(partial(study.set_note, row.slide_id, "A note")))
    print_times("  Then the exports, report and table", *time_call(partial(refresh_study, study)))


def run_benchmark(data_directory: Path, output_directory: Path) -> None:
    large_path = data_directory / CARCINOMA_SLIDE
    large_result = segment(large_path, smooth=False)
    small_path = write_small_slide(large_path, large_result, output_directory / "slide.tiff")
    [outcome] = cohort(small_path, output_directory / "template").outcomes
    for slide_count in SLIDE_COUNTS:
        directory = output_directory / str(slide_count)
        copy_result(small_path, outcome.directory, directory, slide_count)
        study_directory = directory / "study"
        print(f"{slide_count} slides")
        print_times("  Indexing the results, once", *time_call(partial(Study, study_directory)))
        rerun = partial(cohort, directory / "slides", study_directory)
        print_times("  A rerun that links and skips all slides", *time_call(rerun))
        open_rows = partial(lambda path: Study(path).list_rows(), study_directory)
        print_times("  Opening, and listing all rows", *time_call(open_rows))
        study = Study(study_directory)
        assert [row.status for row in study.list_rows()] == ["done"] * slide_count
        print_times("  Polling for changes", *time_call(study.get_revision))
        time_edits(study, large_path, large_result)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_benchmark(get_data_directory(), Path(temporary_directory))
