"""The number of CPUs that this process may use, and work that yields them to other threads."""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor


def get_cpu_count() -> int:
    """Count the logical CPUs in this process's affinity mask, which a job scheduler may limit."""
    if sys.version_info >= (3, 13):  # GPU machines often run Python 3.12.
        return os.process_cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def run_at_low_priority[T](function: Callable[..., T], *arguments: object) -> T:
    """Call `function` on a thread that yields the CPU to others. Only Linux has such a setting."""

    def call_function() -> T:
        if sys.platform == "linux":  # This cannot be undone, so the thread is used only once.
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)
        return function(*arguments)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call_function).result()
