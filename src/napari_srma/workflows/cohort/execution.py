"""Running a job on each slide, in this process or on workers, and isolating its failures."""

import logging
import traceback
from collections.abc import Generator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from napari_srma.core.errors import Cancelled, InputError
from napari_srma.core.extras import require_extra
from napari_srma.core.progress import Progress
from napari_srma.core.text import build_file_name, encode_file_name
from napari_srma.io.results.slide_record import SlideSummary
from napari_srma.study.index import get_result_name
from napari_srma.workflows.cohort.jobs import SlideJob, SlideTask

type TaskResult = tuple[SlideSummary, str] | InputError
"""What `SlideJob.process_slide` returns, or the error that it raised."""

logger = logging.getLogger(__name__)


def get_marker_path(directory: Path) -> Path:
    """Return the file that exists while a slide runs, and remains if the process crashes."""
    name = get_result_name(directory)
    marker_name = build_file_name(f".running-{name.replace('/', '#')}")
    return directory.parents[name.count("/")] / encode_file_name(marker_name)


def _detach_traceback(error: InputError, original: BaseException) -> InputError:
    """Store the traceback of `original` as a note, which is picklable and retains no pixels."""
    error.add_note("".join(traceback.format_exception(original)).rstrip())
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)


def _try_process_slide(job: SlideJob, task: SlideTask, progress: Progress) -> TaskResult:
    marker_path = get_marker_path(task.directory)
    try:
        marker_path.touch()
        return job.process_slide(task, progress)
    except Cancelled:
        raise
    except InputError as error:
        return _detach_traceback(error, error)
    except Exception as error:  # No failure of one slide may stop the others.
        message = f"{task.slide_path.name} could not be analysed: {error!r}"
        return _detach_traceback(InputError(message), error)
    finally:
        with suppress(OSError):
            marker_path.unlink()


def _process_on_worker(job: SlideJob, task: SlideTask, gpu_count: int) -> TaskResult:
    from napari_srma.workflows.cohort.cluster import get_worker_index

    if gpu_count:
        job = job.with_device(f"cuda:{get_worker_index() % gpu_count}")
    return _try_process_slide(job, task, Progress())


def process_slides(
    job: SlideJob,
    tasks: list[SlideTask],
    worker_count: int | None,
    scheduler: str | None,
    progress: Progress,
) -> Generator[tuple[int, TaskResult]]:
    """Yield the index and the result of each task, in completion order."""
    import torch

    uses_local_gpus = job.settings.device in {"auto", "cuda"} and not scheduler
    gpu_count = torch.cuda.device_count() if uses_local_gpus else 0
    is_cluster_requested = bool(scheduler or worker_count)
    worker_count = min(worker_count or gpu_count, len(tasks))
    uses_cluster = bool(scheduler) or worker_count > 1
    if uses_cluster:
        try:
            require_extra("cluster", "Running on several workers")
        except InputError as error:
            if is_cluster_requested:
                raise
            logger.warning("Using one of %d GPUs. %s", gpu_count, error)
            uses_cluster = False
    if not uses_cluster:
        silent_progress = progress.create_silent_child()
        for index, task in enumerate(tasks):
            yield index, _try_process_slide(job, task, silent_progress)
        return

    from napari_srma.workflows.cohort.cluster import run_on_cluster

    job = job.with_absolute_paths()
    task_arguments = [
        (
            job,
            replace(
                task, slide_path=task.slide_path.absolute(), directory=task.directory.absolute()
            ),
            gpu_count,
        )
        for task in tasks
    ]
    yield from run_on_cluster(
        _process_on_worker, task_arguments, scheduler or worker_count, progress
    )
