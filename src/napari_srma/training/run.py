"""The set-up, execution and clean-up that all training workflows share."""

import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from napari_srma.core.atomic_write import check_writable
from napari_srma.core.errors import ResultExistsError
from napari_srma.core.progress import Progress
from napari_srma.core.text import build_file_name
from napari_srma.datasets.recipe import Recipe
from napari_srma.models.atlas import Atlas
from napari_srma.models.devices import choose_device, prevent_triton_conflict
from napari_srma.models.serialization import Model, load_model, save_model
from napari_srma.models.spec import ModelSpec
from napari_srma.training.checkpoint import Checkpoint
from napari_srma.training.distributed import SINGLE_PROCESS, create_distributed_context
from napari_srma.training.loop import StepCallback, run_training_loop
from napari_srma.training.method import TrainingMethod
from napari_srma.training.schedule import Schedule
from napari_srma.training.selection import CheckpointSelector
from napari_srma.training.sfda.settings import AdaptSettings

_FINAL_LOSS_STEPS = 50


class TrainingRun:
    """One resumable run that writes a model to `output_path`.

    Construction checks the outputs and chooses the device, so it fails before any data is read:
    with `ResultExistsError` if an output exists and `overwrite` is false, and with `InputError`
    if an output is not writable or the device is unavailable.
    """

    def __init__(
        self,
        settings: Recipe | AdaptSettings,
        output_path: str | Path,
        *,
        overwrite: bool,
        progress: Progress | None,
        extra_output_paths: Collection[Path] = (),
        on_step: StepCallback | None = None,
        supports_distributed: bool = False,
    ) -> None:
        self.output_path = Path(output_path)
        self.progress = progress or Progress()
        for path in (*extra_output_paths, self.output_path):
            if path.exists() and not overwrite:
                raise ResultExistsError(path)
            check_writable(path)
        prevent_triton_conflict()
        device = choose_device(settings.device)
        self.distributed = (
            create_distributed_context(device) if supports_distributed else SINGLE_PROCESS
        )
        self.device = self.distributed.resolve_device(device)
        self._settings = settings
        self._on_step = on_step
        self._signature = settings.model_dump_json(exclude={"device"})
        self._temporary_paths: set[Path] = set()

    def add_data_digests(self, *digests: str) -> None:
        """Tie the checkpoint to the training data, so that a run on other data cannot resume it."""
        self._signature = " ".join([self._signature, *digests])

    def seed_torch(self) -> None:
        """Seed torch's global generator. Call this before a network is initialised."""
        torch.manual_seed(self._settings.seed)

    def reserve_temporary_path(self, suffix: str) -> Path:
        """Return `<output_path>.<suffix>`, which survives a stop and is deleted by `finish`."""
        path = self.output_path.with_name(build_file_name(self.output_path.name, f".{suffix}"))
        self._temporary_paths.add(path)
        return path

    @contextmanager
    def open_process_cache(self) -> Iterator[Path]:
        """Yield a cache directory beside the output for this process alone, and delete it after."""
        path = self.reserve_temporary_path(f"cache-{self.distributed.rank}")
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def train(
        self,
        method: TrainingMethod,
        schedule: Schedule,
        selector: CheckpointSelector | None = None,
        *,
        checkpoint_suffix: str = "checkpoint",
    ) -> list[float]:
        """Run or resume one stage, and return its losses. Each stage needs its own suffix."""
        return run_training_loop(
            method,
            schedule,
            device=self.device,
            progress=self.progress,
            checkpoint=Checkpoint(self.reserve_temporary_path(checkpoint_suffix), self._signature),
            selector=selector,
            on_step=self._on_step,
            distributed=self.distributed,
        )

    def create_history_entry(
        self, method_name: str, losses: Sequence[float] = (), **setting_overrides: Any
    ) -> dict[str, Any]:
        """Return this run's entry for `ModelSpec.history`, with no file paths in it."""
        settings = self._settings.with_options(**setting_overrides)
        entry: dict[str, Any] = {"method": method_name, "settings": settings.dump_without_paths()}
        if losses:
            entry["final_loss"] = float(np.mean(losses[-_FINAL_LOSS_STEPS:]))
        return entry

    def save_model(
        self,
        spec: ModelSpec,
        network: nn.Module,
        history: tuple[dict[str, Any], ...],
        *,
        atlas: Atlas | None = None,
        path: Path | None = None,
    ) -> None:
        """Write the model with `history` to `path` or `output_path`, in the main process only."""
        if self.distributed.is_main_process:
            spec = spec.model_copy(update={"history": history})
            save_model(spec, network, path or self.output_path, atlas)

    def finish(self) -> Model:
        """Delete the checkpoints and temporary paths, and return the model at `output_path`."""
        if self.distributed.is_main_process:
            for path in self._temporary_paths:
                if path.is_dir():
                    shutil.rmtree(path, ignore_errors=True)
                else:
                    path.unlink(missing_ok=True)
        self.distributed.wait_for_all()
        return load_model(self.output_path)
