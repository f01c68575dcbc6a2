"""Segmenting on a CUDA GPU, against a sliding window with eight loader workers. Arguments: DATA"""

import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import openslide
import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks.common import CARCINOMA_SLIDE, get_data_directory, print_result, run_command
from benchmarks.performance.baseline import (
    MM2_PER_PATCH,
    PATCH_PX,
    STRIDE_PX,
    create_baseline_network,
)
from benchmarks.performance.large_slides import write_repeated_slide
from napari_srma import Progress, cam, segment

SLIDE_SIZE = 34_816, 24_576
BATCH_SIZE = 128
BATCH_COUNT = 120
WARM_UP_BATCH_COUNT = 24
PATCHES_PER_ROW = 256


class SlidingWindowDataset(Dataset):
    """The baseline's patches, in rows from the top of the slide."""

    def __init__(self, slide_path: Path) -> None:
        self.slide_path = slide_path
        self.slide = None  # Each loader worker opens its own handle.

    def __len__(self) -> int:
        return BATCH_SIZE * BATCH_COUNT

    def __getitem__(self, index: int) -> np.ndarray:
        if self.slide is None:
            self.slide = openslide.OpenSlide(self.slide_path)
        row, column = divmod(index, PATCHES_PER_ROW)
        location = column * STRIDE_PX, row * STRIDE_PX
        image = self.slide.read_region(location, level=0, size=(PATCH_PX, PATCH_PX))
        return np.array(image.convert("RGB"))


@torch.inference_mode()
def measure_sliding_window_speed(slide_path: Path) -> float:
    """Return mm² per second in half precision, excluding the workers' start-up."""
    network = create_baseline_network().cuda().half()
    loader = DataLoader(
        SlidingWindowDataset(slide_path), BATCH_SIZE, num_workers=8, pin_memory=True
    )
    end_times = []
    for batch in loader:
        network(batch.cuda().permute(0, 3, 1, 2).half() / 255).softmax(dim=1).cpu()
        end_times.append(time.perf_counter())
    area_mm2 = (len(end_times) - WARM_UP_BATCH_COUNT) * BATCH_SIZE * MM2_PER_PATCH
    return area_mm2 / (end_times[-1] - end_times[WARM_UP_BATCH_COUNT - 1])


def time_segmentation(slide_path: Path) -> tuple[float, float, str]:
    """Return the seconds, the tissue area in mm², and a summary of each stage's seconds."""
    start_by_stage = {}
    progress = Progress(lambda state: start_by_stage.setdefault(state.stage, time.perf_counter()))
    start_time = time.perf_counter()
    result = segment(slide_path, device="cuda", progress=progress)
    end_time = time.perf_counter()
    intervals = zip(start_by_stage, pairwise([*start_by_stage.values(), end_time]), strict=True)
    stage_summary = ", ".join(f"{stage} {end - start:.2f}" for stage, (start, end) in intervals)
    return end_time - start_time, result.labels.compute_tissue_mm2(), stage_summary


def benchmark_large_slide(source_path: Path, output_directory: Path) -> None:
    slide_path = write_repeated_slide(source_path, output_directory / "large.tiff", SLIDE_SIZE)
    seconds, _, stage_summary = time_segmentation(slide_path)
    print_result("First call", f"{seconds:.2f} s: {stage_summary}")
    runs = [time_segmentation(slide_path) for _ in range(5)]
    seconds, tissue_mm2, stage_summary = statistics.median_low(runs)
    print_result(
        f"File to map, {tissue_mm2:.0f} mm², median of five", f"{seconds:.2f} s: {stage_summary}"
    )
    print_result(
        "Peak memory reserved by torch", f"{torch.cuda.max_memory_reserved() / 1e9:.2f} GB"
    )
    baseline_speed = measure_sliding_window_speed(slide_path)
    speedup = tissue_mm2 / seconds / baseline_speed
    print_result("Sliding window", f"{baseline_speed:.1f} mm²/s, so {speedup:.1f}×")
    seconds, peak_gb = run_command("segment", slide_path, "--out", output_directory)
    print_result("Whole command, with exports", f"{seconds:.1f} s, {peak_gb:.1f} GB of RAM")


def benchmark_real_slide(slide_path: Path) -> None:
    gpu_labels, cpu_labels = (
        segment(slide_path, device=device, precision="float").labels for device in ("cuda", "cpu")
    )
    agreement = (gpu_labels.values == cpu_labels.values)[cpu_labels.tissue_mask].mean()
    print_result("Tissue map pixels that agree with the CPU", f"{agreement:.3%}")
    for model in ("pixelcam", "deepmil", "tscam"):
        start_time = time.perf_counter()
        cam(slide_path, models=[model], device="cuda")
        seconds = time.perf_counter() - start_time
        print_result(f"{model} on the carcinoma slide, first call", f"{seconds:.1f} s")


if __name__ == "__main__":
    carcinoma_path = get_data_directory() / CARCINOMA_SLIDE
    print_result("Device", torch.cuda.get_device_name())
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark_large_slide(carcinoma_path, Path(temporary_directory))
    benchmark_real_slide(carcinoma_path)
