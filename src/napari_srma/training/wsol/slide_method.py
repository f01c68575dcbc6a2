"""Training a localiser on annotated slides, with hard-negative mining, and on any patches."""

import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from napari_srma.core.classes import ClassSet
from napari_srma.core.progress import Progress
from napari_srma.datasets.patch_groups import PatchGroup
from napari_srma.datasets.tiles.cache import TILE_CELLS
from napari_srma.datasets.tiles.pool import TilePool
from napari_srma.datasets.tiles.sampler import TileSampler
from napari_srma.models.networks.backbones import BackboneOutput
from napari_srma.models.networks.dense import fuse_batch_norms
from napari_srma.models.networks.heads import HeadOutput, pool_local_mean
from napari_srma.models.networks.localiser import Localiser
from napari_srma.training.precision import use_mixed_precision
from napari_srma.training.wsol.method import WeaklySupervisedMethod
from napari_srma.training.wsol.settings import LocaliserSettings
from napari_srma.training.wsol.slide_bags import BagLabeller, SlideBags

_TARGET_HEAT = 0.9
"""A CAM's heat only approaches 1, so a target of 1 would inflate the CAMs without limit."""
_HEAT_MARGIN = 0.005
_HEAT_LOSS_WEIGHT = 2


def compute_heat_loss(heat: Tensor, masks: Tensor, bags: SlideBags) -> Tensor:
    """Return the cross-entropy of each pure bag's mean `heat` (batch, row, column).

    `masks` is `bags.masks` at the resolution of `heat`.
    """
    means = torch.einsum("byx,bryx->br", heat, masks) / masks.sum(dim=(2, 3)).clamp(min=1e-6)
    losses = functional.binary_cross_entropy(
        _HEAT_MARGIN + (1 - 2 * _HEAT_MARGIN) * means,
        _TARGET_HEAT * bags.has_target,
        reduction="none",
    )
    return (losses * bags.is_pure).sum() / bags.is_pure.sum().clamp(min=1)


class SlideSupervisedMethod(WeaklySupervisedMethod):
    """Trains in rounds. Each loads a pool of tiles, and samples most where the heat is false."""

    state: dict[str, Any]

    def __init__(
        self,
        network: Localiser,
        groups: list[PatchGroup],
        classes: ClassSet,
        settings: LocaliserSettings,
        *,
        sampler: TileSampler,
        progress: Progress,
    ) -> None:
        super().__init__(network, groups, classes, settings)
        self._sampler, self._progress = sampler, progress
        self._labeller = BagLabeller(sampler, classes)
        self._patch_view_count = 0
        if groups:
            self._patch_view_count = int(settings.batch * (1 - settings.slide_fraction))
        self._pool: TilePool | None = None
        self.epoch_steps = settings.round_steps
        self.state = {"round": 0, "errors": torch.from_numpy(sampler.create_prior_errors())}

    def _compute_heat(
        self, network: Localiser, features: BackboneOutput
    ) -> tuple[HeadOutput, Tensor]:
        """Return the head's output, and the target's heat as on a slide: (batch, row, column)."""
        radius = self._settings.image_px // 4 // network.backbone.stride_px
        pool = partial(pool_local_mean, radius=radius)
        output = network.run_head(features, pool)
        heat = network.normalise_cams(output) * output.compute_logits(pool).softmax(dim=1)
        return output, heat[:, self._labeller.target_index]

    def _predict_target_heat(self, network: Localiser, rgb: Tensor) -> Tensor:
        """Return the heat in each annotation class that is the target, and 0 in the others."""
        with use_mixed_precision(rgb.device, includes_cpu=True):
            features = network.backbone(rgb.contiguous())
        heat = functional.interpolate(self._compute_heat(network, features)[1][:, None], TILE_CELLS)
        is_target = self._labeller.class_table[:, self._labeller.target_index]
        return heat * heat.new_tensor(is_target / max(is_target.sum(), 1))[:, None, None]

    def before_epoch(self) -> None:
        self._pool = None
        self.state["round"] += 1
        self.state["round_errors"] = self.state["errors"]
        self.state["round_weights"] = copy.deepcopy(self.network.state_dict())

    def _load_pool(self) -> TilePool:
        """Build the current round's pool from `state` alone, so that resuming changes nothing."""
        rng = np.random.default_rng([self._settings.seed, self.state["round"]])
        errors = self.state["round_errors"].numpy()
        regions = self._sampler.draw_regions(rng, self._settings.pool_tiles, errors)
        pool = TilePool(self._sampler, regions, self.network.typical.device, self._progress)
        miner = copy.deepcopy(self.network)
        miner.load_state_dict(self.state["round_weights"])
        pool.apply_teacher(partial(self._predict_target_heat, fuse_batch_norms(miner)))
        self.state["errors"] = torch.from_numpy(pool.draw_centres(rng, errors))
        return pool

    def sample_batch(self, rng: np.random.Generator) -> tuple[Tensor, ...]:
        """Return the slide views' RGB and `SlideBags`, followed by the patches' batch, if any."""
        self._pool = self._pool or self._load_pool()
        view_count = self._settings.batch - self._patch_view_count
        views = self._pool.draw_views(rng, view_count, self._settings.view_px)
        batch = views.rgb, *self._labeller.create_bags(views)
        if not self._patch_view_count:
            return batch
        return *batch, *self._sample_patch_batch(rng, self._patch_view_count)

    def _compute_slide_loss(self, features: BackboneOutput, bags: SlideBags) -> Tensor:
        output, heat = self._compute_heat(self.network, features)
        masks = functional.adaptive_avg_pool2d(bags.masks.float(), (heat.shape[1], heat.shape[2]))
        heat_loss = compute_heat_loss(heat, masks, bags)
        return self._compute_class_loss(output, masks, bags.allowed) + _HEAT_LOSS_WEIGHT * heat_loss

    def compute_loss(self, *batch: Tensor) -> Tensor:
        bag_end = 1 + len(SlideBags._fields)
        rgb, bags, patch_batch = batch[0], SlideBags(*batch[1:bag_end]), batch[bag_end:]
        # One pass for both kinds of view, or batch norm would normalise them differently.
        maps, attention = self.network.backbone(torch.cat([rgb, *patch_batch[:1]]))

        def select_features(views: slice) -> BackboneOutput:
            return BackboneOutput(maps[views], None if attention is None else attention[views])

        with torch.autocast(rgb.device.type, enabled=False):
            loss = self._compute_slide_loss(select_features(slice(len(rgb))), bags)
            if not patch_batch:
                return loss
            patch_output = self.network.run_head(select_features(slice(len(rgb), None)))
            return loss + self._compute_patch_loss(patch_output, *patch_batch[1:])
