import numpy as np
import pytest
import torch

from napari_srma.training.wsol.seeds import (
    BACKGROUND_SEED,
    compute_pixel_loss,
    compute_seed_map,
    sample_seeds,
)


def test_background_seeds_are_lowest_40_percent_and_foreground_seeds_follow_cam():
    seed_map = compute_seed_map(np.arange(10, dtype=np.float32)[None])[0]
    assert (seed_map == BACKGROUND_SEED).tolist() == [True] * 4 + [False] * 6
    background, foreground = sample_seeds(np.random.default_rng(0), seed_map, 100_000) / 100_000
    assert background == pytest.approx([0.25] * 4 + [0] * 6, abs=0.01)
    assert foreground == pytest.approx([0] * 4 + [value / 39 for value in range(4, 10)], abs=0.01)
    background_only = sample_seeds(np.random.default_rng(0), np.zeros(10, np.uint8), 5)
    assert background_only.sum(axis=1).tolist() == [5, 0]


def test_pixel_loss_is_cross_entropy_over_sampled_pixels():
    logits = torch.randn(1, 2, 3, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.cross_entropy(logits[0].T[[0, 0, 2]], torch.tensor([0, 0, 1]))
    seed_counts = torch.tensor([[[2.0, 0, 0], [0, 0, 1]]])
    assert compute_pixel_loss(logits, seed_counts) == pytest.approx(expected)
