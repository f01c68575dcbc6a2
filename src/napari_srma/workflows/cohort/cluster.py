"""Running tasks on dask.distributed: on this machine's devices, or on a remote cluster."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import dask
from distributed import Client, KilledWorker, LocalCluster, as_completed, get_worker

from napari_srma.core.cpu import get_cpu_count
from napari_srma.core.errors import InputError
from napari_srma.core.progress import Progress

_POLL_INTERVAL_SECONDS = 0.1
_CONNECT_TIMEOUT_SECONDS = 15
_WORKER_WARNING_SECONDS, _WORKER_TIMEOUT_SECONDS = 3.0, 600.0

logger = logging.getLogger(__name__)


@contextmanager
def _restore_environment() -> Iterator[None]:
    """Undo every change to `os.environ` on exit."""
    original_environment = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - original_environment.keys():
            del os.environ[name]
        os.environ.update(original_environment)


@contextmanager
def start_local_cluster(worker_count: int) -> Iterator[LocalCluster]:
    """Start workers on loopback with temporary TLS keys, since any client can run code."""
    thread_count = str(max(get_cpu_count() // worker_count, 1))
    # By default dask gives each worker one core and an allocator setting that slows torch.
    worker_environment = {"OMP_NUM_THREADS": thread_count, "MKL_NUM_THREADS": thread_count}
    with (
        _restore_environment(),  # dask sets the workers' variables in this process too.
        dask.config.set({"distributed.nanny.pre-spawn-environ": worker_environment}),
    ):
        cluster = LocalCluster(
            n_workers=worker_count,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            security=True,
            memory_limit=0,
            silence_logs=logging.CRITICAL,
        )
        try:
            yield cluster
        finally:
            # On a busy machine, killed workers outlast dask's timeout. Their results are complete.
            with suppress(TimeoutError):
                cluster.close()


def get_worker_index() -> int:
    return int(get_worker().name)


def _wait_for_workers(client: Client, progress: Progress) -> None:
    """Block while the scheduler has no workers: with a warning, and then with an `InputError`."""
    start_time, has_warned = time.monotonic(), False
    while not client.nthreads():
        elapsed_seconds = time.monotonic() - start_time
        problem = f"The scheduler {client.scheduler.address} has no workers"
        if elapsed_seconds > _WORKER_TIMEOUT_SECONDS:
            raise InputError(f"{problem}. Start one with `dask worker`, and run again.")
        if elapsed_seconds > _WORKER_WARNING_SECONDS and not has_warned:
            logger.warning("%s. Waiting up to %.0f s for one.", problem, _WORKER_TIMEOUT_SECONDS)
            has_warned = True
        progress.advance(0)
        time.sleep(_POLL_INTERVAL_SECONDS)


def run_on_cluster(
    function: Callable[..., Any],
    task_arguments: Sequence[tuple],
    scheduler_or_worker_count: str | int,
    progress: Progress,
) -> Iterator[tuple[int, Any]]:
    """Yield each task's index and result in completion order.

    dask retries the task of a dead worker on another. If that keeps happening, the task's result
    is an `InputError`.
    """
    with ExitStack() as stack:
        address: str | LocalCluster
        if isinstance(scheduler_or_worker_count, int):
            address = stack.enter_context(start_local_cluster(scheduler_or_worker_count))
        else:
            address = scheduler_or_worker_count
        try:
            client = stack.enter_context(
                Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
            )
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot reach the scheduler {address} ({error}).") from error
        pending_indices = {
            client.submit(function, *arguments, pure=False, priority=-index): index
            for index, arguments in enumerate(task_arguments)
        }
        finished_futures = as_completed(pending_indices, loop=client.loop)
        while pending_indices:
            if isinstance(address, str):
                _wait_for_workers(client, progress)
            progress.advance(0)
            time.sleep(_POLL_INTERVAL_SECONDS)
            for future in finished_futures.next_batch(block=False):
                try:
                    result = future.result()
                except KilledWorker:
                    result = InputError("It crashed each worker that tried it. Check the file.")
                except Exception as error:  # For example, a worker lacks this package.
                    raise InputError(f"The cluster cannot run the slides: {error!r}") from error
                yield pending_indices.pop(future), result
