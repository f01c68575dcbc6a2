from types import SimpleNamespace

import numpy as np
import pytest
import torch

from napari_srma.datasets.augmentation.contrastive import augment_batch


def test_augment_batch_samples_independent_parameters_per_image():
    rgb = np.full((32, 32, 3), (200, 120, 180), np.uint8)
    rgb[:16, :10] = 20
    torch.manual_seed(0)
    settings = SimpleNamespace(stain_jitter=False, least_area=0.9, max_blur_px=0.625)
    views = augment_batch(torch.from_numpy(np.stack([rgb] * 400)), settings)
    assert views.shape == (400, 32, 32, 3)
    assert 0 <= views.min() <= views.max() <= 255.01
    is_grey = (views.amax(3) - views.amin(3)).amax((1, 2)) < 0.01
    assert is_grey.float().mean() == pytest.approx(0.2, abs=0.06)
    luma = views.mean(3)
    is_dark = luma < (luma.amax((1, 2), True) + luma.amin((1, 2), True)) / 2
    # The dark rectangle covers a different one of these pixels in each of the eight orientations.
    probes = is_dark[:, [3, 3, 28, 28, 13, 13, 18, 18], [13, 18, 13, 18, 3, 28, 3, 28]]
    assert (probes[probes.sum(1) == 1].sum(0) > 20).all()
