"""AdaDSA: each batch norm learns one coefficient that mixes source and target statistics."""

import copy
import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from napari_srma.datasets.tiling import split_into_squares
from napari_srma.datasets.unlabelled_tiles import sample_aligned_crop
from napari_srma.models.networks.dense import fuse_batch_norms
from napari_srma.training.sfda.method import AdaptationMethod, compute_entropy_bits
from napari_srma.training.sfda.model import AdaptationModel, flatten_to_rows
from napari_srma.training.sfda.settings import AdaptSettings

_MAX_STATISTICS_PIXELS = 8_000_000
"""One batch of this size needs about 1.5 GB."""


def _find_batch_norms(network: nn.Module) -> dict[str, nn.BatchNorm2d]:
    modules = network.named_modules()
    return {name: module for name, module in modules if isinstance(module, nn.BatchNorm2d)}


def _get_statistics(network: nn.Module) -> list[Tensor]:
    """Return the stacked mean and variance, of shape (2, channel), of each batch norm."""
    return [
        torch.stack([norm.get_buffer("running_mean"), norm.get_buffer("running_var")])
        for norm in _find_batch_norms(network).values()
    ]


def _set_statistics(norm: nn.Module, mean: Tensor, variance: Tensor) -> None:
    norm.get_buffer("running_mean").copy_(mean)
    norm.get_buffer("running_var").copy_(variance)


@torch.no_grad()
def _measure_statistics(network: nn.Module, rgb: Tensor) -> list[Tensor]:
    """Measure in one batch, so that each layer's input is already normalised by the new values."""

    def record_statistics(norm: nn.Module, inputs: tuple[Tensor]) -> None:
        variance, mean = torch.var_mean(inputs[0], dim=(0, 2, 3), correction=0)
        _set_statistics(norm, mean, variance)

    network = copy.deepcopy(network).eval()
    for norm in _find_batch_norms(network).values():
        norm.register_forward_pre_hook(record_statistics)
    network(rgb)
    return _get_statistics(network)


def mix_statistics(alpha: Tensor, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and variance of a mixture in which `target` has the weight `alpha`."""
    mixed_mean = torch.lerp(source[0], target[0], alpha)
    source_moment, target_moment = (
        variance + (mean - mixed_mean) ** 2 for mean, variance in (source, target)
    )
    return mixed_mean, torch.lerp(source_moment, target_moment, alpha)


class AdaDsa(AdaptationMethod):
    learning_rate = 0.03
    uses_training_mode = False

    def __init__(self, model: AdaptationModel, settings: AdaptSettings) -> None:
        super().__init__(model, settings)
        self._backbone = model.network.requires_grad_(False).backbone
        self._source_network = fuse_batch_norms(model.network)
        self._source_statistics = _get_statistics(self._backbone)
        rgb = self._create_statistics_batch().to(model.device)
        self._target_statistics = _measure_statistics(self._backbone, rgb)
        self.alphas = nn.Parameter(torch.ones(len(self._source_statistics), device=model.device))
        self.network = nn.ModuleList([model.network, nn.ParameterList([self.alphas])])

    def _create_statistics_batch(self) -> Tensor:
        """Return squares that cover every tile, subsampled to `_MAX_STATISTICS_PIXELS`."""
        squares = [
            square
            for rgb in self.model.tiles.images
            for square in split_into_squares(rgb, self.crop_px)
        ]
        stride = math.ceil(len(squares) * self.crop_px**2 / _MAX_STATISTICS_PIXELS)
        return torch.from_numpy(np.stack(squares[::stride]))

    def _mix_all_statistics(self) -> list[tuple[Tensor, Tensor]]:
        return list(
            map(mix_statistics, self.alphas, self._source_statistics, self._target_statistics)
        )

    def _predict_adapted_logits(self, rgb: Tensor) -> Tensor:
        """Fold each mixture into a scale and an offset, since statistics get no gradient."""
        tensors = {}
        norms = _find_batch_norms(self._backbone).items()
        for (name, norm), (mean, variance) in zip(norms, self._mix_all_statistics(), strict=True):
            scale = norm.weight / (variance + norm.eps).sqrt()
            tensors[f"{name}.weight"] = scale
            tensors[f"{name}.bias"] = norm.bias - scale * mean
            tensors[f"{name}.running_mean"] = torch.zeros_like(mean)
            tensors[f"{name}.running_var"] = torch.full_like(mean, 1 - norm.eps)
        features = functional_call(self._backbone, tensors, rgb)
        return self.model.predict_from_features(features).logits

    def sample_crop(self, rng: np.random.Generator, tile_index: int) -> list[np.ndarray]:
        return sample_aligned_crop(rng, self.crop_px, self.model.tiles[tile_index])

    def compute_objective(self, logits: Tensor, source_logits: Tensor) -> Tensor:
        settings, probabilities = self.settings, logits.softmax(dim=1)
        adapted_weight = 2 / (1 + math.exp(-settings.ramp * self.fraction_done)) - 1
        labels = source_logits.softmax(dim=1).lerp(probabilities, adapted_weight).argmax(dim=1)
        label_loss = functional.cross_entropy(logits, labels, label_smoothing=settings.smoothing)
        entropy = compute_entropy_bits(probabilities).mean()
        return settings.entropy_weight * entropy + settings.anchor_weight * label_loss

    def compute_loss(self, *batch: Tensor) -> Tensor:
        [rgb] = batch
        with torch.no_grad():
            source_logits = self.model.predict_batch(rgb, self._source_network).logits
        logits = self._predict_adapted_logits(rgb)
        return self.compute_objective(flatten_to_rows(logits), flatten_to_rows(source_logits))

    @torch.no_grad()
    def after_step(self) -> None:
        super().after_step()
        self.alphas.clamp_(0, 1)
        norms = _find_batch_norms(self._backbone).values()
        for norm, (mean, variance) in zip(norms, self._mix_all_statistics(), strict=True):
            _set_statistics(norm, mean, variance)
