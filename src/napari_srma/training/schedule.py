"""Optimisers and learning-rate schedules."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal

import torch

from napari_srma.training.method import TrainingMethod

_WARM_UP_FRACTION = 0.04
_SGD_PHASE_COUNT = 4
_MIN_SGD_LEARNING_RATE = 1e-6


@dataclass(frozen=True)
class Schedule:
    """AdamW with a warm-up and a cosine decay, or SGD with a tenfold drop at each quarter."""

    steps: int
    learning_rate: float
    seed: int
    optimiser: Literal["adamw", "sgd"] = "adamw"
    time_limit_seconds: float | None = None
    """If `steps` would take longer, the whole schedule is compressed into this time."""

    def get_effective_step(self, step_count: int, elapsed_seconds: float) -> float:
        """Return the position in the schedule: by steps or by time, whichever is further."""
        step_by_time = self.steps * elapsed_seconds / (self.time_limit_seconds or math.inf)
        return min(max(step_count, step_by_time), self.steps)

    def get_learning_rate(self, step: float) -> float:
        if self.optimiser == "sgd":
            phase = _SGD_PHASE_COUNT * step // self.steps
            return max(self.learning_rate * 0.1**phase, _MIN_SGD_LEARNING_RATE)
        warm_up = min((step + 1) / (_WARM_UP_FRACTION * self.steps), 1)
        return self.learning_rate * warm_up * (1 + math.cos(math.pi * step / self.steps)) / 2

    def set_learning_rates(self, optimiser: torch.optim.Optimizer, step: float) -> None:
        # A time limit makes `step` jump by fractions, which torch's schedulers cannot do.
        for group in optimiser.param_groups:
            group["lr"] = group["boost"] * self.get_learning_rate(step)

    def create_optimiser(self, method: TrainingMethod) -> torch.optim.Optimizer:
        """Create an optimiser with one parameter group for each learning-rate multiplier."""
        parameters_by_multiplier = defaultdict(list)
        for name, parameter in method.network.named_parameters():
            if parameter.requires_grad:
                multiplier = method.get_learning_rate_multiplier(name, parameter)
                parameters_by_multiplier[multiplier].append(parameter)
        return self._create_torch_optimiser(
            [
                {"params": parameters, "boost": multiplier}
                for multiplier, parameters in parameters_by_multiplier.items()
            ]
        )

    def _create_torch_optimiser(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        if self.optimiser == "sgd":
            return torch.optim.SGD(groups, momentum=0.9, weight_decay=1e-4, nesterov=True)
        return torch.optim.AdamW(groups, weight_decay=0.05)


@dataclass(frozen=True, kw_only=True)
class CosineSgdSchedule(Schedule):
    """SRMA's schedule: SGD with no warm-up, and a cosine decay that steps once per epoch."""

    epochs: int
    momentum: float = 0
    weight_decay: float = 0

    def get_learning_rate(self, step: float) -> float:
        epoch = self.epochs * step // self.steps
        return self.learning_rate * (1 + math.cos(math.pi * epoch / self.epochs)) / 2

    def _create_torch_optimiser(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return torch.optim.SGD(groups, momentum=self.momentum, weight_decay=self.weight_decay)
