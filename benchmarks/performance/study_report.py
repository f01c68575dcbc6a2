"""The cost of a study's report, and of an edit that it follows. Arguments: [SLIDE_COUNT ...]

Every slide is a copy of one small square of the sample.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.performance.study import (
    SLIDE_COUNTS,
    copy_result,
    print_times,
    time_call,
    write_small_slide,
)
from napari_srma import Study, cohort, refresh_study, segment
from napari_srma.sample import SAMPLE_PATH
from napari_srma.workflows.cohort.study_report import export_study_report


def edit_note(study: Study, slide_id: str, note: str) -> None:
    study.set_note(slide_id, note)
    refresh_study(study)


def run_benchmark(slide_counts: list[int], output_directory: Path) -> None:
    result = segment(SAMPLE_PATH, smooth=False)
    slide_path = write_small_slide(SAMPLE_PATH, result, output_directory / "slide.tiff")
    [outcome] = cohort(slide_path, output_directory / "template").outcomes
    for slide_count in slide_counts:
        directory = output_directory / str(slide_count)
        copy_result(slide_path, outcome.directory, directory, slide_count)
        cohort(directory / "slides", directory / "study")
        study = Study(directory / "study")
        edit = partial(edit_note, study, study.list_slide_ids()[0])
        export = partial(export_study_report, study)
        print(f"{slide_count} slides")
        print_times("  An edit and its refresh, without a report", *time_call(partial(edit, "A")))
        print_times("  The first report, which draws all thumbnails", *time_call(export))
        print_times("  An edit and its refresh, with the report", *time_call(partial(edit, "B")))
        for path in directory / "report.html", directory / "report.pdf":
            times = time_call(partial(export, path))
            print_times(f"  Exporting {path.name}, {path.stat().st_size / 1e6:.0f} MB", *times)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_benchmark(list(map(int, sys.argv[1:] or SLIDE_COUNTS)), Path(temporary_directory))
