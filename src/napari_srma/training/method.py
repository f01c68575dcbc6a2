"""The interface between a training method and the training loop."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from torch import Tensor, nn


class TrainingMethod(ABC):
    network: nn.Module
    """The loop optimises those of its parameters that require a gradient."""
    stage_name = "Training"
    uses_training_mode = True
    """If false, the network stays in evaluation mode, so batch-norm statistics are frozen."""
    uses_mixed_precision_on_cpu = False
    prefetches_batches = False
    """If true, `sample_batch` runs one step ahead on another thread and must not read `state`."""
    epoch_steps: int | None = None
    state: dict[str, Any] | None = None
    """Saved in checkpoints, so it may hold only plain data and tensors."""
    fraction_done = 0.0

    def before_epoch(self) -> None:  # noqa: B027
        """Called before step 0, and then every `epoch_steps`."""

    def after_step(self) -> None:  # noqa: B027
        """Called after an optimiser step or a restored checkpoint has changed the parameters."""

    def get_learning_rate_multiplier(self, name: str, parameter: nn.Parameter) -> float:
        """Return the factor on the schedule's learning rate for the parameter `name`."""
        return 1

    @abstractmethod
    def sample_batch(self, rng: np.random.Generator) -> tuple[Tensor, ...]:
        """Sample a batch. All randomness must come from `rng`, so that a resumed run is exact."""

    @abstractmethod
    def compute_loss(self, *batch: Tensor) -> Tensor:
        """Return the scalar loss of a batch from `sample_batch`, moved to the training device."""
