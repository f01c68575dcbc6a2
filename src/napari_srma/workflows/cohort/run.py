"""Running a job on many slides, with one output directory, table and log."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from napari_srma.core.errors import InputError, ResultExistsError
from napari_srma.core.progress import Progress
from napari_srma.core.settings import PrecisionSetting
from napari_srma.core.text import encode_file_name, remove_directory_names
from napari_srma.inference.pipeline import RegionSource, ensure_list
from napari_srma.io.results.result_directory import SUMMARY_FILENAME
from napari_srma.io.results.slide_record import SlideSummary
from napari_srma.slides.scene_paths import get_file_path
from napari_srma.study.discovery import find_slides
from napari_srma.study.index import get_result_name
from napari_srma.study.rows import SlideRow
from napari_srma.study.study import Study
from napari_srma.workflows.cohort.execution import TaskResult, get_marker_path, process_slides
from napari_srma.workflows.cohort.ground_truth import SlideTruth, match_ground_truth
from napari_srma.workflows.cohort.jobs import SegmentJob, SlideJob, SlideTask
from napari_srma.workflows.cohort.refresh import load_slide_truth, refresh_study
from napari_srma.workflows.settings import EvaluateSettings, SegmentSettings

logger = logging.getLogger(__name__)

LOG_FILENAME = "cohort.log"
_MAX_TABLE_TIME_FRACTION = 0.05
"""The table is rewritten between slides, for at most this fraction of a run's time."""
_DEFAULTS = SegmentSettings()


@dataclass(frozen=True)
class SlideOutcome:
    slide: Path
    directory: Path
    result: SlideSummary | InputError
    """The slide's summary, or its error, with the traceback in `__notes__`."""


@dataclass(frozen=True)
class CohortResult:
    outcomes: list[SlideOutcome]
    """One per slide, in input order."""
    scores: dict[str, Any] | None
    """The scores pooled over the study's slides with ground truth, or None if there are none."""

    @property
    def failed(self) -> list[SlideOutcome]:
        return [outcome for outcome in self.outcomes if isinstance(outcome.result, InputError)]


def _log_outcome(log_path: Path, outcome: SlideOutcome) -> None:
    """Log `outcome`, and append it to `log_path` if it is a failure.

    The file is written directly, because a handler would also receive concurrent cohorts' records.
    """
    if not isinstance(outcome.result, InputError):
        logger.info("%s: %s", outcome.slide, outcome.result.headline)
        return
    notes = getattr(outcome.result, "__notes__", [])
    message = "\n".join([f"{outcome.slide} failed: {outcome.result}", *notes])
    logger.info("%s", message)
    timestamp = datetime.now().astimezone().isoformat(timespec="seconds")
    try:
        with log_path.open("a", encoding="utf-8", errors="backslashreplace") as log_file:
            log_file.write(f"{timestamp} {message}\n\n")
    except OSError as error:
        logger.warning("Cannot write %s: %s", log_path, error)


def _record_result(
    study: Study, row: SlideRow, task: SlideTask, job: SlideJob, result: TaskResult
) -> None:
    if not isinstance(result, InputError):
        study.record_summary(row.slide_id, *result)
        return
    # In these cases the earlier result remains valid, so its row does too.
    is_missing = row.status == "done" and not get_file_path(task.slide_path).exists()
    if not (is_missing or isinstance(result, ResultExistsError)):
        paths = [task.slide_path, task.directory / SUMMARY_FILENAME]
        paths += [Path(job.region)] if isinstance(job.region, str | Path) else []
        study.record_failure(row.slide_id, remove_directory_names(str(result), paths))


def _create_outcomes(
    slide_paths: list[Path], directory: Path, result: TaskResult
) -> list[SlideOutcome]:
    """Return an outcome for each of `slide_paths`, which are copies of one slide."""
    if isinstance(result, InputError):
        return [SlideOutcome(path, directory, result) for path in slide_paths]
    (summary, _), (first_path, *copy_paths) = result, slide_paths
    outcomes = [SlideOutcome(first_path, directory, summary)]
    for path in copy_paths:
        notice = f"{path} is a copy of {first_path}, so they share one row."
        outcomes.append(
            SlideOutcome(path, directory, summary.model_copy(update={"notice": notice}))
        )
    return outcomes


def run_cohort(
    slide_paths: Sequence[Path],
    output_directory: Path,
    job: SlideJob,
    truths: Mapping[Path, SlideTruth],
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
    on_slide: Callable[[SlideOutcome], None] | None = None,
) -> CohortResult:
    """Run `job` on each slide of the study `output_directory`. A failed slide stops no other."""
    progress = progress or Progress()
    progress.start_stage("Loading the model")
    job.with_device("cpu" if scheduler else job.settings.device).validate_settings()
    study = Study(output_directory)
    rows: dict[str, SlideRow] = {}
    paths_by_id = defaultdict(list)
    for row, path in zip(study.register_slides(slide_paths, progress), slide_paths, strict=True):
        rows[row.slide_id] = row
        paths_by_id[row.slide_id].append(path)
    study.set_truth_sources(
        {slide_id: truths[paths[0]].to_json() for slide_id, paths in paths_by_id.items() if truths}
    )
    study.write_table()

    # A slide that was running when the previous run crashed goes last, as it may be the cause.
    ordered_rows = sorted(rows.values(), key=lambda row: get_marker_path(row.directory).exists())
    tasks = [
        SlideTask(
            slide_path=paths_by_id[row.slide_id][0],
            directory=output_directory / encode_file_name(get_result_name(row.directory)),
            slide_id=row.slide_id,
            truth=load_slide_truth(study, row.slide_id),
        )
        for row in ordered_rows
    ]
    outcome_by_path, next_table_time = {}, 0.0
    progress.start_stage(f"Analysing {len(tasks)} slides", len(tasks))
    try:
        with closing(process_slides(job, tasks, workers, scheduler, progress)) as results:
            for index, result in results:
                row, task = ordered_rows[index], tasks[index]
                _record_result(study, row, task, job, result)
                if (start_time := time.monotonic()) >= next_table_time:
                    with suppress(InputError):  # Excel may lock it. The final write reports that.
                        study.write_table()
                    duration = time.monotonic() - start_time
                    next_table_time = start_time + duration / _MAX_TABLE_TIME_FRACTION
                for outcome in _create_outcomes(paths_by_id[row.slide_id], task.directory, result):
                    outcome_by_path[outcome.slide] = outcome
                    _log_outcome(output_directory / LOG_FILENAME, outcome)
                    if on_slide:
                        on_slide(outcome)
                progress.advance()
    except BaseException:
        with suppress(InputError):
            study.write_table()
        raise
    scores = refresh_study(study, progress.create_silent_child(), verify=True)
    return CohortResult([outcome_by_path[path] for path in slide_paths], scores)


def cohort(
    slides: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    measure: bool = False,
    heatmaps: Sequence[str | Path] = (),
    truth: str | Path | None = None,
    scoring: dict[str, Any] | None = None,
    region: RegionSource | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
    on_slide: Callable[[SlideOutcome], None] | None = None,
    model: str | Path = _DEFAULTS.model,
    mpp: float | None = _DEFAULTS.mpp,
    device: str = _DEFAULTS.device,
    precision: PrecisionSetting = _DEFAULTS.precision,
    smooth: bool = _DEFAULTS.smooth,
    tile_px: int = _DEFAULTS.tile_px,
    stride: int | None = _DEFAULTS.stride,
    model_mpp: float | None = _DEFAULTS.model_mpp,
    allow_unsuitable: bool = _DEFAULTS.allow_unsuitable,
) -> CohortResult:
    """Segment many slides into `out`. A repeated call resumes, and reuses current results.

    `region`, `overwrite`, `progress` and the parameters from `model` on are those of `segment`.

    Args:
        slides: Slide files, or directories with slides at any depth.
        out: The study, with one result directory per slide, `cohort.csv` and `cohort.log`.
        measure: Also measure each map, and write its report.
        heatmaps: Models whose heatmaps are also written.
        truth: A directory of ground truth files, named after the slides.
        scoring: Keyword arguments for `evaluate`.
        workers: The number of local processes. None is one per GPU. With several, call this
            under `if __name__ == "__main__":`.
        scheduler: The address of a dask scheduler to run on.
        on_slide: Called with each slide's outcome, in completion order.

    Returns:
        Every slide's outcome, and the pooled scores. A slide that fails raises nothing: it is
        listed in `failed`, and its traceback is appended to `cohort.log`.

    Raises:
        InputError: There are no slides, an option or a model is invalid, `out` is not writable,
            or the scheduler cannot be reached.
        Cancelled: `progress` was cancelled.
    """
    truth_directory = Path(truth) if truth else None
    slide_paths = find_slides([Path(path) for path in ensure_list(slides)], truth_directory)
    if not slide_paths:
        raise InputError("There are no slides. Give slide files, or a directory of them.")
    settings = SegmentSettings(
        model=model,
        mpp=mpp,
        device=device,
        precision=precision,
        smooth=smooth,
        tile_px=tile_px,
        stride=stride,
        model_mpp=model_mpp,
        allow_unsuitable=allow_unsuitable,
    )
    job = SegmentJob(
        settings=settings,
        region=region,
        overwrite=overwrite,
        measure=measure,
        heatmaps=tuple(heatmaps),
    )
    truths = {}
    if truth_directory:
        truths = match_ground_truth(truth_directory, slide_paths, EvaluateSettings(**scoring or {}))
    return run_cohort(
        slide_paths,
        Path(out),
        job,
        truths,
        workers=workers,
        scheduler=scheduler,
        progress=progress,
        on_slide=on_slide,
    )
