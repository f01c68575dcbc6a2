"""The training loop. A `TrainingMethod` supplies the network, the batches and the loss."""

import math
import time
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from itertools import count, pairwise

import numpy as np
import torch
from torch import Tensor, nn

from napari_srma.core.errors import InputError
from napari_srma.core.progress import Progress
from napari_srma.training.checkpoint import Checkpoint
from napari_srma.training.distributed import SINGLE_PROCESS, DistributedContext
from napari_srma.training.method import TrainingMethod
from napari_srma.training.precision import use_mixed_precision
from napari_srma.training.schedule import Schedule
from napari_srma.training.selection import CheckpointScores, CheckpointSelector

_CHECKPOINT_SECONDS = 10
_SAVE_BUDGET_SECONDS = 0.2
"""A checkpoint that takes longer to save is saved proportionally less often."""

_SeededBatch = tuple[tuple[Tensor, ...], int]
"""A batch, and the seed for torch during its step."""
StepCallback = Callable[[list[float], list[CheckpointScores]], None]
"""Called after each step with all losses and all checkpoint scores so far."""


class _LossModule(nn.Module):
    """Exposes a method's loss as `forward`, which DistributedDataParallel needs to wrap."""

    def __init__(self, method: TrainingMethod) -> None:
        super().__init__()
        self.network = method.network
        self._compute_loss = method.compute_loss

    def forward(self, *batch: Tensor) -> Tensor:
        return self._compute_loss(*batch)


def _generate_batches(
    method: TrainingMethod, seed: int, first_step: int, rank: int
) -> Generator[_SeededBatch, None, None]:
    def sample_batch(step: int) -> _SeededBatch:
        rng = np.random.default_rng([seed, step, rank])
        return method.sample_batch(rng), int(rng.integers(2**63))

    if not method.prefetches_batches:
        yield from map(sample_batch, count(first_step))
    with ThreadPoolExecutor(1, "batches") as executor:
        futures = (executor.submit(sample_batch, step) for step in count(first_step))
        for current, _ in pairwise(futures):
            yield current.result()


def _run_step(
    method: TrainingMethod,
    loss_module: nn.Module,
    optimiser: torch.optim.Optimizer,
    device: torch.device,
    seeded_batch: _SeededBatch,
) -> float:
    batch, seed = seeded_batch
    torch.manual_seed(seed)
    method.network.train(method.uses_training_mode)
    with use_mixed_precision(device, includes_cpu=method.uses_mixed_precision_on_cpu):
        loss = loss_module(*(tensor.to(device) for tensor in batch))
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    method.after_step()
    return loss.item()


def run_training_loop(
    method: TrainingMethod,
    schedule: Schedule,
    *,
    device: torch.device,
    progress: Progress,
    checkpoint: Checkpoint | None = None,
    selector: CheckpointSelector | None = None,
    on_step: StepCallback | None = None,
    distributed: DistributedContext = SINGLE_PROCESS,
) -> list[float]:
    """Train `method.network` in place, resuming from `checkpoint`, and return each step's loss.

    Raises `InputError` if the loss is not finite or `checkpoint` belongs to another run.
    """
    network = method.network.to(device).to(memory_format=torch.channels_last)
    optimiser = schedule.create_optimiser(method)
    losses: list[float] = []
    start_time = time.monotonic()
    next_save_time = start_time + _CHECKPOINT_SECONDS
    effective_step = 0.0
    state = checkpoint.load_state() if checkpoint else None
    if state:
        network.load_state_dict(state["network"])
        optimiser.load_state_dict(state["optimiser"])
        losses, effective_step, method.state = state["losses"], state["position"], state["method"]
        start_time -= state["seconds"]
        if selector:
            selector.state = state["selector"]
        method.after_step()
    loss_module = distributed.wrap_module(_LossModule(method))
    batches = _generate_batches(method, schedule.seed, len(losses), distributed.rank)
    progress.start_stage(method.stage_name, schedule.steps - effective_step)
    while effective_step < schedule.steps:
        if method.epoch_steps and len(losses) % method.epoch_steps == 0:
            method.before_epoch()
        schedule.set_learning_rates(optimiser, effective_step)
        method.fraction_done = effective_step / schedule.steps
        loss = _run_step(method, loss_module, optimiser, device, next(batches))
        # Averaging the elapsed time makes every process stop at the same step.
        loss, elapsed_seconds = distributed.average_values(loss, time.monotonic() - start_time)
        losses.append(loss)
        if not math.isfinite(loss):
            raise InputError(
                f"Training diverged at step {len(losses)}: the loss is {loss}. "
                f"Use a learning rate below {schedule.learning_rate:g}."
            )
        previous_step = effective_step
        effective_step = schedule.get_effective_step(len(losses), elapsed_seconds)
        is_last_step = effective_step == schedule.steps
        if selector and (is_last_step or selector.is_due(previous_step, effective_step)):
            selector.evaluate_checkpoint(network.eval(), len(losses))
        now = time.monotonic()
        if checkpoint and distributed.is_main_process and (is_last_step or now >= next_save_time):
            checkpoint.save_state(
                {
                    "network": network.state_dict(),
                    "optimiser": optimiser.state_dict(),
                    "losses": losses,
                    "position": effective_step,
                    "seconds": now - start_time,
                    "method": method.state,
                    "selector": selector.state if selector else None,
                }
            )
            save_seconds = time.monotonic() - now
            next_save_time = now + _CHECKPOINT_SECONDS * max(1, save_seconds / _SAVE_BUDGET_SECONDS)
        if on_step:
            on_step(losses, selector.all_scores if selector else [])
        progress.advance(effective_step - previous_step)
    batches.close()
    network.eval()
    return losses
