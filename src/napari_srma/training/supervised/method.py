"""Supervised training of a dense network, with hard example mining and self-training."""

import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from napari_srma.core.progress import Progress
from napari_srma.datasets.tiles.pool import TilePool, Views
from napari_srma.datasets.tiles.sampler import TileSampler
from napari_srma.training.losses import LABEL_SMOOTHING, compute_label_set_loss
from napari_srma.training.method import TrainingMethod
from napari_srma.training.precision import use_mixed_precision
from napari_srma.training.supervised.settings import TrainSettings

_TEACHER_TEMPERATURE = 0.5
_SELF_TRAINING_RAMP = (0.05, 0.3)
"""The fractions of training between which the moving average's labels rise to full weight."""
_AVERAGE_HORIZON_ROUNDS = 0.7


def compute_self_training_loss(logits: Tensor, allowed: Tensor, targets: Tensor) -> Tensor:
    """Return the mean cross-entropy against the teacher's `targets`, held to the `allowed` sets.

    All inputs are (batch, class, row, column). Cells without targets, and cells that allow fewer
    than two classes, do not count.
    """
    is_used = (allowed.sum(dim=1) > 1) & (targets.sum(dim=1) > 0.5)
    target_logits = targets.clamp(min=1e-6).log() / _TEACHER_TEMPERATURE
    sharpened = target_logits.masked_fill(~allowed, -1e4).softmax(dim=1)
    losses = nn.functional.cross_entropy(
        logits.float(), sharpened, reduction="none", label_smoothing=LABEL_SMOOTHING
    )
    return (losses * is_used).sum() / is_used.sum().clamp(min=1)


def _predict_probabilities(network: nn.Module, orientations: list[int], rgb: Tensor) -> Tensor:
    """Average over `orientations`: 0 to 3 are quarter turns, and 4 to 7 add a flip."""
    predictions = []
    for orientation in orientations:
        flip_count, turn_count = divmod(orientation, 4)
        oriented = (rgb.flip(1) if flip_count else rgb).rot90(turn_count, (1, 2)).contiguous()
        with use_mixed_precision(rgb.device, includes_cpu=True):
            probabilities = network(oriented).float().softmax(dim=1).rot90(-turn_count, (2, 3))
        predictions.append(probabilities.flip(2) if flip_count else probabilities)
    return torch.stack(predictions).mean(dim=0)


class SupervisedMethod(TrainingMethod):
    """Trains in rounds. Each round loads a new pool of tiles, and a teacher scores it.

    The teacher is a moving average of the network. Its errors decide where views are cut, and its
    probabilities are the targets for self-training.
    """

    state: dict[str, Any]
    uses_mixed_precision_on_cpu = True

    def __init__(
        self,
        network: nn.Module,
        sampler: TileSampler,
        settings: TrainSettings,
        progress: Progress,
    ) -> None:
        self.network = network
        self.sampler, self._settings, self._progress = sampler, settings, progress
        self.epoch_steps = settings.round_steps
        self._pool: TilePool | None = None
        prior_errors = torch.from_numpy(sampler.create_prior_errors())
        self.state = {"round": 0, "errors": prior_errors, "average": None}

    def _get_average(self) -> dict[str, Tensor]:
        weights = self.network.state_dict()
        average = self.state["average"] or copy.deepcopy(weights)
        # A checkpoint restores the state on the CPU.
        self.state["average"] = {name: x.to(weights[name].device) for name, x in average.items()}
        return self.state["average"]

    def before_epoch(self) -> None:
        self._pool = None
        self.state["round"] += 1
        self.state["round_errors"] = self.state["errors"]
        self.state["round_weights"] = copy.deepcopy(self._get_average())

    def _load_pool(self) -> TilePool:
        """Build the current round's pool from `state` alone, so that resuming changes nothing."""
        rng = np.random.default_rng([self._settings.seed, self.state["round"]])
        errors = self.state["round_errors"].numpy()
        regions = self.sampler.draw_regions(rng, self._settings.pool_tiles, errors)
        device = next(self.network.parameters()).device
        pool = TilePool(self.sampler, regions, device, self._progress)
        teacher = copy.deepcopy(self.network)
        teacher.load_state_dict(self.state["round_weights"])
        orientations = rng.permutation(8)[: 1 if device.type == "cpu" else 2].tolist()
        pool.apply_teacher(partial(_predict_probabilities, teacher.eval(), orientations))
        self.state["errors"] = torch.from_numpy(pool.draw_centres(rng, errors))
        return pool

    def sample_views(self, rng: np.random.Generator, *, changes_appearance: bool) -> Views:
        self._pool = self._pool or self._load_pool()
        return self._pool.draw_views(
            rng,
            self._settings.batch,
            self._settings.mosaic_px,
            changes_appearance=changes_appearance,
        )

    def sample_batch(self, rng: np.random.Generator) -> tuple[Tensor, ...]:
        views = self.sample_views(rng, changes_appearance=True)
        return views.rgb, views.allowed, views.cell_weights, views.targets

    def _update_average(self) -> None:
        rate = min(1 / (_AVERAGE_HORIZON_ROUNDS * self._settings.round_steps), 1)
        weights, average = self.network.state_dict(), self._get_average()
        names = [name for name, x in weights.items() if x.is_floating_point()]
        torch._foreach_lerp_([average[x] for x in names], [weights[x] for x in names], rate)

    def compute_loss(self, *batch: Tensor) -> Tensor:
        rgb, allowed, cell_weights, targets = batch
        self._update_average()
        logits = self.network(rgb)
        is_ignored = ~allowed.any(dim=1, keepdim=True)
        loss = compute_label_set_loss(logits, allowed | is_ignored, cell_weights=cell_weights)
        ramp = np.interp(self.fraction_done, _SELF_TRAINING_RAMP, (0, 1))
        if weight := float(ramp) * self._settings.self_training:
            loss = loss + weight * compute_self_training_loss(logits, allowed, targets)
        return loss
