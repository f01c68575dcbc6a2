"""Selecting the best checkpoint of a run by each selection rule."""

from collections.abc import Callable
from typing import Any

from torch import nn

CheckpointScores = dict[str, Any]
"""A checkpoint's metrics as plain data. An unavailable metric is None or absent."""

_METRICS_BY_RULE = {
    "b-cl": ["accuracy"],
    "b-loc": ["pxap"],
    "both": ["balanced_accuracy", "pxap"],
    "label-free": ["merit"],
    "valid-loss": ["likelihood"],
    "last": ["step"],
}
"""Each rule maximises the sum of its metrics."""


class CheckpointSelector:
    """Scores the network every `interval_steps`, and stores the best weights for each rule."""

    def __init__(
        self, compute_scores: Callable[[], CheckpointScores], interval_steps: float
    ) -> None:
        self._compute_scores = compute_scores
        self._interval_steps = interval_steps
        self.state: dict[str, Any] = {"curve": [], "best": {}}
        """Saved in checkpoints, so it may hold only plain data and tensors."""

    @property
    def all_scores(self) -> list[CheckpointScores]:
        return self.state["curve"]

    def is_due(self, previous_step: float, step: float) -> bool:
        return previous_step // self._interval_steps < step // self._interval_steps

    def evaluate_checkpoint(self, network: nn.Module, step: int) -> None:
        self.record_scores(network, step, self._compute_scores())

    def record_scores(self, network: nn.Module, step: int, scores: CheckpointScores) -> None:
        """Record `scores` for the current weights. A tie goes to the later checkpoint."""
        scores = {"step": step, **scores}
        self.all_scores.append(scores)
        weights = {
            name: tensor.detach().cpu().clone() for name, tensor in network.state_dict().items()
        }
        for rule, metric_names in _METRICS_BY_RULE.items():
            values = [scores[name] for name in metric_names if scores.get(name) is not None]
            total, best = sum(values), self.state["best"].get(rule)
            if values and (best is None or total >= best["merit"]):
                self.state["best"][rule] = {"merit": total, "review": scores, "weights": weights}

    def restore_best_weights(self, network: nn.Module, rule: str) -> CheckpointScores:
        """Load the best weights by `rule` into `network`, and return their scores."""
        best = self.state["best"][rule]
        network.load_state_dict(best["weights"])
        return best["review"]
