"""SRMA training against a plain loop, and a patch classifier against the baseline. Arguments: DATA

Training uses a GPU if there is one.
"""

import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from benchmarks.common import CARCINOMA_SLIDE, get_data_directory, print_result, run_command
from benchmarks.performance.baseline import measure_baseline_speed
from napari_srma import Cancelled, Source, SrmaSettings, load_result, train_srma
from napari_srma.core.cpu import get_cpu_count
from napari_srma.models.devices import choose_device
from napari_srma.training.srma.losses import (
    KeyEmbeddings,
    compute_cross_domain_loss,
    compute_in_domain_loss,
)

DEVICE = choose_device()
IS_CPU = DEVICE.type == "cpu"
WARM_UP_STEP_COUNT = 2 if IS_CPU else 17
STEP_COUNTS = {"quick": 40, "paper": 7} if IS_CPU else {"quick": 200, "paper": 66}
BATCH_SIZES = {"quick": 64, "paper": 16 if IS_CPU else 128}
EMBEDDING_SIZE = 128
TEMPERATURE = 0.2


class ViewPairDataset(Dataset):
    """Two torchvision views of each image, and a domain. It omits gamma, distortion and noise."""

    def __init__(self, directory: Path, side_px: int) -> None:
        paths = sorted(directory.glob("*/*"))
        self.images = [Image.open(path).resize((side_px, side_px)) for path in paths]
        rotations = [transforms.RandomRotation((angle, angle)) for angle in (0, 90, 180)]
        blur = transforms.GaussianBlur(side_px // 20 * 2 + 1)
        self.transform = transforms.Compose(
            [
                transforms.RandomResizedCrop(side_px, (0.2, 1)),
                transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
                transforms.RandomChoice(rotations),
                transforms.RandomGrayscale(0.2),
                transforms.RandomApply([blur], 0.5),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize(0.45, 0.225),
            ]
        )

    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor, int]:
        image = self.images[index % len(self.images)]
        return self.transform(image), self.transform(image), index % 2


def create_plain_encoder(stage_count: int) -> nn.Module:
    network = timm.create_model("resnet18")
    if stage_count < 4:
        network.layer4 = nn.Identity()
    width = 32 * 2**stage_count
    network.fc = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, EMBEDDING_SIZE))
    return network.to(DEVICE)


def time_plain_loop(settings: SrmaSettings, step_count: int) -> list[float]:
    """Return the time at the end of each step of a plain torch loop with SRMA's losses."""
    query_encoder, key_encoder = (create_plain_encoder(len(settings.blocks)) for _ in range(2))
    queue = KeyEmbeddings(
        vectors=functional.normalize(torch.randn(settings.queue, EMBEDDING_SIZE, device=DEVICE)),
        domains=torch.randint(2, (settings.queue,), device=DEVICE),
    )
    optimiser = torch.optim.SGD(query_encoder.parameters(), lr=0.03, momentum=0.9)
    domain_groups = torch.arange(2, device=DEVICE)
    dataset = ViewPairDataset(settings.sources[0].folder, settings.tile_px)
    worker_count = 0 if IS_CPU else min(get_cpu_count(), 8)
    end_times = []
    for batch in DataLoader(dataset, settings.batch, num_workers=worker_count):
        query_views, key_views, domains = (tensor.to(DEVICE) for tensor in batch)
        with torch.no_grad():
            parameter_pairs = zip(key_encoder.parameters(), query_encoder.parameters(), strict=True)
            for key_parameter, query_parameter in parameter_pairs:
                key_parameter.lerp_(query_parameter, 1 - settings.momentum)
            keys = KeyEmbeddings(functional.normalize(key_encoder(key_views)), domains)
        queries = functional.normalize(query_encoder(query_views))
        loss = compute_in_domain_loss(queries, keys, queue, domain_groups, TEMPERATURE)
        loss = loss + compute_cross_domain_loss(
            queries, keys, queue, 1, 1, TEMPERATURE, pools_sources=False
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        queue = KeyEmbeddings(
            vectors=torch.cat([keys.vectors, queue.vectors])[: settings.queue],
            domains=torch.cat([keys.domains, queue.domains])[: settings.queue],
        )
        loss.item()  # Synchronise with the GPU.
        end_times.append(time.perf_counter())
        if len(end_times) == step_count:
            break
    return end_times


def time_train_srma(settings: SrmaSettings, step_count: int, model_path: Path) -> list[float]:
    """Return the time at the end of each of the first `step_count` steps of `train_srma`."""
    end_times = []

    def record_step(*_: object) -> None:
        end_times.append(time.perf_counter())
        if len(end_times) == step_count:
            raise Cancelled

    try:
        train_srma(settings, settings.sources[0].folder, model_path, watch=record_step)
    except Cancelled:
        return end_times
    raise AssertionError(f"Training ended after {len(end_times)} steps; expected {step_count}.")


def compute_step_seconds(end_times: list[float]) -> float:
    durations = np.diff(end_times[WARM_UP_STEP_COUNT:])
    # Loader workers, which only the GPU run has, deliver batches in bursts that a median hides.
    return np.median(durations) if IS_CPU else np.mean(durations)


def benchmark_training(patch_directory: Path, output_directory: Path) -> None:
    for preset, step_count in STEP_COUNTS.items():
        settings = SrmaSettings.of(
            preset,
            sources=[Source(folder=patch_directory, mpp=0.5)],
            batch=BATCH_SIZES[preset],
            pretrained="",
            easy_to_hard=False,
            minutes=None,
        )
        plain_rate = settings.batch / compute_step_seconds(time_plain_loop(settings, step_count))
        end_times = time_train_srma(settings, step_count, output_directory / preset)
        rate = settings.batch / compute_step_seconds(end_times)
        print_result(
            f"Training on {DEVICE}, {preset}, batch {settings.batch}",
            f"{rate:.1f} against {plain_rate:.1f} samples/s, {rate / plain_rate:.2f}×",
        )


def write_srma_checkpoint(path: Path) -> None:
    network = create_plain_encoder(stage_count=4).cpu().eval()
    network.fc.append(nn.Linear(EMBEDDING_SIZE, 9))
    network.fc[3].bias.data[0] = 100  # Always predict a tissue class, so that the area is counted.
    weights = {f"encoder_q.{name}": tensor for name, tensor in network.state_dict().items()}
    torch.save({"model_state_dict": weights}, path)


def benchmark_patch_classifier(slide_path: Path, output_directory: Path) -> None:
    baseline_speed = measure_baseline_speed()
    checkpoint_path = output_directory / "srma.pth"
    write_srma_checkpoint(checkpoint_path)
    for region in ("3000,9000,2000,2000", "1000,9000,6000,5000"):
        options = "--model", checkpoint_path, "--roi", region, "--device", "cpu", "--overwrite"
        seconds, peak_gb = run_command("segment", slide_path, "--out", output_directory, *options)
        tissue_mm2 = load_result(output_directory / slide_path.stem).labels.compute_tissue_mm2()
        speed = tissue_mm2 / seconds
        print_result(
            f"Patch classifier, whole command, {tissue_mm2:.1f} mm²",
            f"{seconds:.1f} s, {speed:.3f} mm²/s, {speed / baseline_speed:.2f}×, {peak_gb:.2f} GB",
        )


def run_benchmark(data_directory: Path, output_directory: Path) -> None:
    with zipfile.ZipFile(data_directory / "kather19_sample.zip") as archive:
        archive.extractall(output_directory)
    if IS_CPU:
        benchmark_patch_classifier(data_directory / CARCINOMA_SLIDE, output_directory)
    benchmark_training(output_directory / "kather19_sample", output_directory)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_benchmark(get_data_directory(), Path(temporary_directory))
