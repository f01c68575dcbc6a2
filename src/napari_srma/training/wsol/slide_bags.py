"""Weak labels for views of annotated slides: each region is reduced to a few labelled bags."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from napari_srma.core.classes import ClassSet
from napari_srma.core.label_sets import get_label_codes
from napari_srma.datasets.tiles.cache import UNLABELLED
from napari_srma.datasets.tiles.pool import Views
from napari_srma.datasets.tiles.sampler import TileSampler

_MIN_BAG_VIEW_FRACTION = 0.04
_MIN_SMALL_REGION_CELLS = 4
_MIN_MIXED_VIEW_FRACTION = 0.4
"""A smaller part of a mixed region may hold none of the target class."""


class SlideBags(NamedTuple):
    """Views are padded to the same number of bags, with empty bags that have no label."""

    masks: Tensor
    """bool (batch, bag, row, column)."""
    allowed: Tensor
    """bool (batch, class, bag). A bag that the classifier must not learn from allows all."""
    has_target: Tensor
    """bool (batch, bag): the bag holds the target class."""
    is_pure: Tensor
    """bool (batch, bag): the bag holds only the target class, or none of it."""


class BagLabeller:
    """Translates the annotation labels of `sampler` into bags for a model with `classes`."""

    def __init__(self, sampler: TileSampler, classes: ClassSet) -> None:
        self.target_index = classes.members.index(classes.default_target)
        self.class_table = np.array(
            [
                np.isin(classes.codes, list(get_label_codes(code, classes)))
                for code in sampler.classes.codes
            ]
        )
        """bool (annotation class, model class)."""
        self._unannotated_labels = {tuple(table[UNLABELLED]) for table in sampler.label_tables}

    def _list_bags(
        self, label: np.ndarray, mask: np.ndarray, is_small: bool
    ) -> list[tuple[np.ndarray, np.ndarray, bool, bool]]:
        """Return the fields of `SlideBags` for each bag of the cells `mask`, which have `label`."""
        allowed = label @ self.class_table
        has_target = bool(allowed[self.target_index])
        if not allowed.any():
            return []
        if has_target and allowed.sum() > 1:
            if tuple(label) in self._unannotated_labels or mask.mean() < _MIN_MIXED_VIEW_FRACTION:
                return []
            return [(mask, np.arange(len(allowed)) == self.target_index, True, False)]
        if is_small:
            # The classifier judges a neighbourhood, which a small region's label does not describe.
            bag = mask, np.ones_like(allowed), has_target, True
            return [bag] if mask.sum() >= _MIN_SMALL_REGION_CELLS else []
        # A mean over the whole view would dilute a small false positive.
        rows, columns = 2 * np.indices(mask.shape) // len(mask)
        quadrants = [mask & (2 * rows + columns == index) for index in range(4)]
        return [
            (quadrant, allowed, has_target, True)
            for quadrant in quadrants
            if quadrant.mean() >= _MIN_BAG_VIEW_FRACTION
        ]

    def create_bags(self, views: Views) -> SlideBags:
        is_small = views.cell_weights[:, None] > 1
        all_keys = torch.cat([views.allowed, is_small], dim=1).permute(0, 2, 3, 1).cpu().numpy()
        bags_by_view = [
            [
                bag
                for key in np.unique(keys.reshape(-1, keys.shape[-1]), axis=0)
                for bag in self._list_bags(key[:-1], (keys == key).all(axis=-1), key[-1])
            ]
            for keys in all_keys
        ]
        shape = len(all_keys), max(1, *map(len, bags_by_view))
        masks = np.zeros((*shape, *all_keys.shape[1:3]), bool)
        allowed = np.ones((*shape, self.class_table.shape[1]), bool)
        fields = masks, allowed, np.zeros(shape, bool), np.zeros(shape, bool)
        for view_index, bags in enumerate(bags_by_view):
            for bag_index, bag in enumerate(bags):
                for field, value in zip(fields, bag, strict=True):
                    field[view_index, bag_index] = value
        return SlideBags(*map(torch.from_numpy, (masks, allowed.mT, *fields[2:])))
