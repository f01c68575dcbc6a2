"""What `segment` and `cam` share: parsing `--roi`, and running one slide or a cohort."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

from typer import Exit

from napari_srma.cli.terminal import print_error, print_report, print_warning, show_progress_bar
from napari_srma.core.errors import InputError
from napari_srma.core.text import build_file_name, decode_file_name, encode_file_name
from napari_srma.slides.scene_paths import format_scene_name, split_scene_path

if TYPE_CHECKING:
    import shapely

    from napari_srma.workflows.cohort.jobs import SlideJob
    from napari_srma.workflows.cohort.run import SlideOutcome
    from napari_srma.workflows.settings import EvaluateSettings

_UNPRINTED_SCORES = {"format_version", "confusion"}


def parse_roi(roi: str | None) -> "shapely.Geometry | Path | None":
    """Parse `--roi`: an existing path, or `X,Y,W,H` in full-resolution pixels."""
    import shapely

    if roi is None:
        return None
    if Path(roi).exists():
        return Path(roi)
    message = f"--roi '{roi}' is neither a file nor X,Y,W,H in pixels with W and H above 0."
    try:
        left, top, width, height = map(float, roi.split(","))
    except ValueError as error:
        raise InputError(message) from error
    if not (width > 0 and height > 0 and math.isfinite(left + top + width + height)):
        raise InputError(message)
    return shapely.box(left, top, left + width, top + height)


def _print_outcome(outcome: "SlideOutcome") -> None:
    if isinstance(outcome.result, InputError):
        print_error(outcome.result)
        return
    slide_name, summary = outcome.slide.absolute().name, outcome.result
    print(
        f"{decode_file_name(slide_name)}: {summary.headline}; "
        f"saved in {decode_file_name(str(outcome.directory))}",
        flush=True,
    )
    for notice in (summary.notice, *map(summary.columns.get, ("not_scored", "truth_notes"))):
        if notice:
            print_warning(notice)


def _get_result_directory(output_directory: Path, slide_path: Path) -> Path:
    file_path, scene_number = split_scene_path(slide_path.absolute())
    stem = encode_file_name(build_file_name(decode_file_name(file_path.stem)))
    return output_directory / stem / (format_scene_name(scene_number) if scene_number else "")


def run_slide_jobs(
    input_paths: list[Path],
    output_directory: Path,
    job: "SlideJob",
    workers: int | None,
    scheduler: str | None,
    truth_directory: Path | None = None,
    scoring: "EvaluateSettings | None" = None,
) -> None:
    """Run the slides as a study, or one file outside a study directly. A failure exits."""
    from napari_srma.study.discovery import find_slides
    from napari_srma.study.study import is_study_directory
    from napari_srma.study.table import TABLE_FILENAME
    from napari_srma.workflows.cohort.ground_truth import match_ground_truth
    from napari_srma.workflows.cohort.jobs import SlideTask
    from napari_srma.workflows.cohort.run import LOG_FILENAME, SlideOutcome, run_cohort

    slide_paths = find_slides(input_paths, truth_directory)
    truths = {}
    if truth_directory and scoring:
        truths = match_ground_truth(truth_directory, slide_paths, scoring)
    is_single = len(input_paths) == 1 and slide_paths == input_paths and not scheduler
    with show_progress_bar() as progress:
        if is_single and not is_study_directory(output_directory):
            [slide_path] = slide_paths
            directory = _get_result_directory(output_directory, slide_path)
            task = SlideTask(slide_path, directory, truth=truths.get(slide_path))
            summary, _ = job.process_slide(task, progress)
            _print_outcome(SlideOutcome(slide_path, directory, summary))
            return
        result = run_cohort(
            slide_paths,
            output_directory,
            job,
            truths,
            workers=workers,
            scheduler=scheduler,
            progress=progress,
            on_slide=_print_outcome,
        )
    if result.scores:
        scores = {
            name: value for name, value in result.scores.items() if name not in _UNPRINTED_SCORES
        }
        print_report({"Pooled scores": scores}, as_json=False)
    if result.failed:
        print_warning(
            f"{len(result.failed)} of {len(slide_paths)} slides failed; see "
            f"{output_directory / TABLE_FILENAME}, and {LOG_FILENAME} beside it for details."
        )
        raise Exit(2 if is_single else 1)
