"""Data-parallel training across the processes that `accelerate launch` starts."""

import math
import os

import torch
from torch import Tensor, nn

from napari_srma.core.extras import require_extra


class DistributedContext:
    """Collective operations. In this single-process base class they are all no-ops."""

    rank = 0
    world_size = 1

    @property
    def is_main_process(self) -> bool:
        """Only the main process writes checkpoints and models."""
        return self.rank == 0

    def get_local_batch_size(self, global_batch_size: int) -> int:
        return math.ceil(global_batch_size / self.world_size)

    def resolve_device(self, requested_device: torch.device) -> torch.device:
        """Return the device of this process, which has the type of `requested_device`."""
        return requested_device

    def wrap_module(self, module: nn.Module) -> nn.Module:
        """Wrap `module` so that its gradients are averaged over the processes."""
        return module

    def gather_rows(self, rows: Tensor) -> Tensor:
        """Concatenate the `rows` of all processes."""
        return rows

    def average_values(self, *values: float) -> list[float]:
        """Average each of `values` over the processes."""
        return list(values)

    def wait_for_all(self) -> None:
        """Block until every process has reached this call."""


class _AccelerateContext(DistributedContext):
    def __init__(self, device: torch.device) -> None:
        require_extra("multi-gpu", "Training in several processes")
        from accelerate import Accelerator

        # The training loop chooses the precision itself.
        self._accelerator = Accelerator(cpu=device.type == "cpu", mixed_precision="no")
        self.rank = self._accelerator.process_index
        self.world_size = self._accelerator.num_processes

    def resolve_device(self, requested_device: torch.device) -> torch.device:
        return requested_device if requested_device.type == "cpu" else self._accelerator.device

    def wrap_module(self, module: nn.Module) -> nn.Module:
        return self._accelerator.prepare_model(module, device_placement=False)

    def gather_rows(self, rows: Tensor) -> Tensor:
        return self._accelerator.gather(rows)

    def average_values(self, *values: float) -> list[float]:
        row = torch.tensor([values], device=self._accelerator.device)
        return self.gather_rows(row).mean(dim=0).tolist()

    def wait_for_all(self) -> None:
        self._accelerator.wait_for_everyone()


SINGLE_PROCESS = DistributedContext()


def create_distributed_context(device: torch.device) -> DistributedContext:
    """Use accelerate only with several processes, because it fixes the device permanently."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        return _AccelerateContext(device)
    return SINGLE_PROCESS
