"""The speed baseline: ResNet-18 over 224 px patches at 0.5 µm/px and stride 112."""

import time
from collections.abc import Callable

import timm
import torch

from benchmarks.common import print_result

PATCH_PX = 224
STRIDE_PX = 112
MM2_PER_PATCH = (STRIDE_PX * 0.5e-3) ** 2
_BATCH_SIZE = 32


def create_baseline_network() -> torch.nn.Module:
    return timm.create_model("resnet18", num_classes=9).eval()


@torch.inference_mode()
def measure_call_rate(network: Callable, inputs: object, call_count: int) -> float:
    """Return the calls per second of `network(inputs)`, after one warm-up call."""
    network(inputs)
    start_time = time.perf_counter()
    for _ in range(call_count):
        network(inputs)
    return call_count / (time.perf_counter() - start_time)


def measure_baseline_speed() -> float:
    """Print and return the baseline's mm² per second on the CPU, without reading."""
    batch = torch.rand(_BATCH_SIZE, 3, PATCH_PX, PATCH_PX)
    call_rate = measure_call_rate(create_baseline_network(), batch, call_count=8)
    speed = call_rate * _BATCH_SIZE * MM2_PER_PATCH
    print_result("Baseline: ResNet-18, sliding window, network only", f"{speed:.3f} mm²/s")
    return speed
