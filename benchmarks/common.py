"""Paths and measurement helpers for the benchmarks. Memory is read from Linux's /proc."""

import re
import subprocess
import sys
import time
from pathlib import Path

CARCINOMA_SLIDE = "slides/mucinous_adenocarcinoma_20x.tiff"
CARCINOMA_ANNOTATIONS = "slides/mucinous_adenocarcinoma_20x.geojson"
LIPOMA_SLIDE = "slides/benign_lipoma_40x.svs"
CAM_MODELS = ["deepmil", "gradcampp", "tscam", "pixelcam"]
GLAS_MPP = 0.62

# The child reports its own peak memory, because getrusage would include the parent's at the fork.
_CHILD_SCRIPT = """
import atexit, sys
atexit.register(lambda: print(open("/proc/self/status").read(), file=sys.stderr))
import napari_srma.__main__
"""


def run_command(*arguments: object) -> tuple[float, float]:
    """Run `napari-srma` in a new process, and return its seconds and peak memory in GB."""
    command = [sys.executable, "-c", _CHILD_SCRIPT, *map(str, arguments)]
    start_time = time.perf_counter()
    stderr = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return time.perf_counter() - start_time, int(re.search(r"VmHWM:\s+(\d+)", stderr)[1]) / 1e6


def get_data_directory() -> Path:
    if len(sys.argv) < 2:
        sys.exit(f"Usage: {sys.argv[0]} DATA")
    return Path(sys.argv[1])


def print_result(name: str, value: str) -> None:
    print(f"{name:<62}{value}", flush=True)
