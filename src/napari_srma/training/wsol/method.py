"""Training methods for localisers: from image labels alone or, for U-Net, from masks."""

from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from napari_srma.core.classes import ClassSet
from napari_srma.core.errors import InputError
from napari_srma.core.label_sets import get_label_codes
from napari_srma.datasets.augmentation.mosaics import sample_mosaic_views
from napari_srma.datasets.augmentation.views import ViewBatch, sample_crop_views, sample_paper_views
from napari_srma.datasets.labelled_patches import Patch
from napari_srma.datasets.patch_groups import PatchGroup
from napari_srma.datasets.recipe import Source
from napari_srma.models.networks.heads import HeadOutput
from napari_srma.models.networks.localiser import Localiser
from napari_srma.models.spec import CELL_PX
from napari_srma.training.losses import compute_label_set_loss
from napari_srma.training.method import TrainingMethod
from napari_srma.training.wsol.seeds import compute_pixel_loss, sample_seeds
from napari_srma.training.wsol.settings import LocaliserSettings

_VIEW_SAMPLERS = {
    "paper": sample_paper_views,
    "crops": sample_crop_views,
    "mosaics": sample_mosaic_views,
}
_MIN_REGION_PIXELS = 40**2
"""A smaller region of a mosaic is left unlabelled, since it may not show its image's class."""


def make_empty_target(source: Source, patch: Patch, rgb: np.ndarray) -> np.ndarray:
    return np.zeros(rgb.shape[:2], np.uint8)


def make_mask_target(source: Source, patch: Patch, rgb: np.ndarray) -> np.ndarray:
    if patch.label in (*source.background, *source.foreground):
        return np.full(rgb.shape[:2], patch.label in source.foreground, np.uint8)
    mask = patch.read_mask()
    if mask is None:
        raise InputError(
            f"U-Net learns from masks, and {patch.image_path} has none. "
            "Put one with the same name in masks/<class>/."
        )
    return np.asarray(Image.fromarray(mask).resize(rgb.shape[1::-1]), np.uint8)


def _compute_attention_divergence(attention: Tensor) -> Tensor:
    """Return the KL divergence from uniform attention, which is 1 everywhere.

    A few cells suffice to classify an image, so without this penalty attention ignores the rest.
    """
    return (attention * attention.clamp(min=1e-9).log()).mean()


class _LocaliserMethod(TrainingMethod):
    network: Localiser
    uses_mixed_precision_on_cpu = True

    def __init__(
        self,
        network: Localiser,
        groups: list[PatchGroup],
        classes: ClassSet,
        settings: LocaliserSettings,
    ) -> None:
        self.network = network
        self._groups, self._classes, self._settings = groups, classes, settings
        network.dropout = settings.dropout

    def get_learning_rate_multiplier(self, name: str, parameter: nn.Parameter) -> float:
        """Boost the new layers and, as the paper does, a ResNet's fourth stage."""
        is_boosted = name.startswith("head.") or ".layer4." in name or ".decoder." in name
        return self._settings.head_boost if is_boosted else 1

    def _sample_views(self, rng: np.random.Generator, count: int) -> ViewBatch:
        return _VIEW_SAMPLERS[self._settings.views](
            rng,
            self._groups,
            count=count,
            side_px=self._settings.view_px,
            device=next(self.network.parameters()).device,
        )


class MaskSupervisedMethod(_LocaliserMethod):
    def sample_batch(self, rng: np.random.Generator) -> tuple[Tensor, ...]:
        views = self._sample_views(rng, self._settings.batch)
        return views.rgb, torch.from_numpy(views.targets)

    def compute_loss(self, *batch: Tensor) -> Tensor:
        rgb, masks = batch
        return nn.functional.cross_entropy(self.network(rgb).pixel_logits, masks.long())


class WeaklySupervisedMethod(_LocaliserMethod):
    """Multiple-instance learning in which each region of a view is one labelled bag."""

    def sample_batch(self, rng: np.random.Generator) -> tuple[Tensor, ...]:
        return self._sample_patch_batch(rng, self._settings.batch)

    def _sample_patch_batch(self, rng: np.random.Generator, count: int) -> tuple[Tensor, ...]:
        """Return RGB, each bag's cell mask, each bag's allowed classes, and the seed counts."""
        views = self._sample_views(rng, count)
        cell_px = max(self.network.backbone.stride_px, CELL_PX)
        cell_centres = np.s_[:, cell_px // 2 :: cell_px, cell_px // 2 :: cell_px]
        region_indices, seed_maps = views.region_indices[cell_centres], views.targets[cell_centres]
        view_count, max_region_count = len(views.groups), max(map(len, views.groups))
        bags = region_indices[:, None] == np.arange(max_region_count)[:, None, None]
        allowed = np.ones((view_count, len(self._classes), max_region_count), bool)
        seed_counts = np.zeros((view_count, 2, *region_indices.shape[1:]), np.float32)
        for view_index, groups in enumerate(views.groups):
            for region_index, group in enumerate(groups):
                bag = bags[view_index, region_index]
                if bag.all() or bag.sum() * cell_px**2 >= _MIN_REGION_PIXELS:
                    codes = list(get_label_codes(group.label, self._classes))
                    allowed[view_index, :, region_index] = np.isin(self._classes.codes, codes)
                    seed_counts[view_index][:, bag] = sample_seeds(
                        rng, seed_maps[view_index][bag], self._settings.seeds
                    )
        return views.rgb, *map(torch.from_numpy, (bags, allowed, seed_counts))

    def compute_loss(self, *batch: Tensor) -> Tensor:
        rgb, bags, allowed, seed_counts = batch
        output = self.network(rgb)
        with torch.autocast(rgb.device.type, enabled=False):
            return self._compute_patch_loss(output, bags, allowed, seed_counts)

    def _compute_patch_loss(
        self, output: HeadOutput, bags: Tensor, allowed: Tensor, seed_counts: Tensor
    ) -> Tensor:
        loss = self._compute_class_loss(output, bags, allowed)
        if output.pixel_logits is not None:
            loss = loss + compute_pixel_loss(output.pixel_logits, seed_counts)
        return loss

    def _compute_class_loss(self, output: HeadOutput, bags: Tensor, allowed: Tensor) -> Tensor:
        """Also update the network's CAM scale from the bags that have a single class."""
        is_only_class = allowed & (allowed.sum(dim=1, keepdim=True) == 1)
        class_masks = torch.einsum("bcr,bryx->bcyx", is_only_class.float(), bags.float())
        self.network.update_cam_scale(output.cams, class_masks)
        loss = self._compute_bag_loss(output, bags, allowed)
        if self._settings.train_attention and output.token_attention is not None:
            attention_pooled = replace(output, attention=output.token_attention)
            loss = loss + self._compute_bag_loss(attention_pooled, bags, allowed)
        return loss

    def _compute_bag_loss(self, output: HeadOutput, bags: Tensor, allowed: Tensor) -> Tensor:
        weights = bags / bags.sum(dim=(2, 3), keepdim=True).clamp(min=1)
        logits = output.compute_logits(lambda maps: torch.einsum("bcyx,bryx->bcr", maps, weights))
        loss = compute_label_set_loss(logits, allowed)
        if output.attention is not None:
            loss = loss + self._settings.spread * _compute_attention_divergence(output.attention)
        return loss
