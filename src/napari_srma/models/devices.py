"""Device selection and configuration. The order of preference is CUDA, MPS, CPU."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import torch

from napari_srma.core.errors import InputError
from napari_srma.core.maps import Precision

_MAX_INFERENCE_THREADS = 8


def choose_device(name: str = "auto") -> torch.device:
    """Resolve `auto`, `cpu`, `mps`, `cuda` or `cuda:N`. Raises `InputError` if unavailable."""
    available_names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if torch.backends.mps.is_available():
        available_names.append("mps")
    available_names.append("cpu")
    aliases = {"auto": available_names[0], "cuda": "cuda:0"}
    resolved_name = aliases.get(name.lower(), name.lower())
    if resolved_name not in available_names:
        raise InputError(
            f"The device '{name}' is not available; use one of: auto, "
            f"{', '.join(available_names)}. {get_gpu_status()}"
        )
    return torch.device(resolved_name)


def get_float_precision(device: torch.device) -> Precision:
    return "float32" if device.type == "cpu" else "float16"


def get_inference_thread_count() -> int:
    return min(torch.get_num_threads(), _MAX_INFERENCE_THREADS)


def get_inference_thread_pool() -> ThreadPoolExecutor:
    """Return a shared pool whose threads each limit torch to an equal part of its cores.

    Concurrent tiles or batches beat sequential ones, since cores do not wait for each other after
    each layer. That waiting is worst when another process takes a core.
    """
    return _create_thread_pool(torch.get_num_threads(), get_inference_thread_count())


@cache
def _create_thread_pool(core_count: int, thread_count: int) -> ThreadPoolExecutor:
    pool = ThreadPoolExecutor(thread_count, "inference")
    barrier = threading.Barrier(thread_count + 1)

    def limit_torch_threads() -> None:
        torch.get_num_threads()  # Otherwise torch resets this thread to the default on first use.
        torch.set_num_threads(core_count // thread_count)
        barrier.wait()

    for _ in range(thread_count):
        pool.submit(limit_torch_threads)
    barrier.wait()
    torch.set_num_threads(core_count)  # Restore the default for threads that start later.
    return pool


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"GPU ({torch.cuda.get_device_name(device)})"
    return "Apple GPU" if device.type == "mps" else f"CPU ({torch.get_num_threads()} threads)"


def prevent_triton_conflict() -> None:
    """Call before using timm or an optimiser, both of which import Triton if it is installed.

    Triton bundles its own LLVM, and loading that after the one in Mesa's graphics drivers crashes
    the process. Nothing here uses Triton, so its import is blocked once Mesa is loaded.
    """
    if sys.platform == "linux" and b"/libLLVM" in Path("/proc/self/maps").read_bytes():
        sys.modules.setdefault("triton", None)  # type: ignore[arg-type]


def get_gpu_status() -> str:
    """Return a sentence that says whether torch found a GPU, and if not, why."""
    if torch.cuda.is_available() or torch.backends.mps.is_available():
        return "torch found a GPU."
    if torch.version.cuda:
        return "torch found no NVIDIA GPU with a working driver."
    return "This build of torch has no GPU support; the README says how to get a CUDA build."
