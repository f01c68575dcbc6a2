from types import SimpleNamespace

import numpy as np
import pytest
import torch

from napari_srma.core.classes import ClassSet
from napari_srma.datasets.tiles.pool import Views
from napari_srma.training.wsol.slide_bags import BagLabeller
from napari_srma.training.wsol.slide_method import compute_heat_loss

ANNOTATION_CLASSES = ClassSet.from_names(["TUM", "STR", "MUC"])


def create_bags(label, unannotated_label=("TUM", "STR", "MUC"), point_label=None):
    """Label one view of 16 × 16 cells, with an optional point of 3 × 3 cells."""

    def encode_label(codes):
        return np.isin(ANNOTATION_CLASSES.codes, codes)

    allowed, weights = np.tile(encode_label(label)[:, None, None], (1, 16, 16)), np.ones((16, 16))
    if point_label:
        allowed[:, :3, :3], weights[:3, :3] = encode_label(point_label)[:, None, None], 8
    sampler = SimpleNamespace(
        classes=ANNOTATION_CLASSES, label_tables=[encode_label(unannotated_label)[None]]
    )
    views = Views(
        rgb=None,
        targets=None,
        allowed=torch.from_numpy(allowed)[None],
        cell_weights=torch.from_numpy(weights)[None],
    )
    return BagLabeller(sampler, ClassSet.from_names(["benign", "malignant"])).create_bags(views)


def describe_bags(bags):
    """Return each bag's cell count, allowed classes, `has_target` and `is_pure`."""
    fields = bags.masks[0].sum(dim=(1, 2)), bags.allowed[0].T, bags.has_target[0], bags.is_pure[0]
    return [bag for bag in zip(*(field.tolist() for field in fields), strict=True) if bag[0]]


@pytest.mark.parametrize(
    ("label", "unannotated_label", "expected"),
    [
        (["TUM"], ["TUM", "STR", "MUC"], [(64, [False, True], True, True)] * 4),
        (["STR", "MUC"], ["STR", "MUC"], [(64, [True, False], False, True)] * 4),
        (["TUM", "STR"], ["TUM", "STR", "MUC"], [(256, [False, True], True, False)]),
        (["TUM", "STR", "MUC"], ["TUM", "STR", "MUC"], []),
        (["TUM", "STR"], ["TUM", "STR"], []),  # A slide that is free of mucin may have no tumour.
        ([], ["TUM", "STR", "MUC"], []),
    ],
)
def test_region_label_decides_its_bags(label, unannotated_label, expected):
    assert describe_bags(create_bags(label, unannotated_label)) == expected


def test_point_in_mixed_region_trains_only_the_heat():
    bags = create_bags(["TUM", "STR"], point_label=["STR"])
    assert describe_bags(bags) == [
        (9, [True, True], False, True),
        (247, [False, True], True, False),
    ]
    heat = torch.full((1, 16, 16), 0.5, requires_grad=True)
    loss = compute_heat_loss(heat, bags.masks.float(), bags)
    loss.backward()
    assert loss.item() == pytest.approx(np.log(2))
    assert torch.equal(heat.grad[0] > 0, bags.masks[0, 0])
    assert (heat.grad >= 0).all()
