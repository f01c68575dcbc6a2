import numpy as np
import torch

from napari_srma.datasets.augmentation.appearance import (
    simulate_clear_cytoplasm,
    simulate_pigment,
    simulate_thick_section,
)

BATCH_SIZE, SIDE_PX = 200, 32


def make_images():
    """Return pink cytoplasm with a grid of dark nuclei, and the mask of the nuclei."""
    nuclei = torch.zeros((SIDE_PX, SIDE_PX), dtype=torch.bool)
    nuclei[::4, ::4] = True
    colours = torch.tensor([[60.0, 40, 120], [200, 130, 180]])[..., None, None]
    return torch.where(nuclei, *colours).repeat(BATCH_SIZE, 1, 1, 1), nuclei


def test_clear_cytoplasm_spares_nuclei_and_mostly_stays_in_the_mask():
    images, nuclei = make_images()
    masks = torch.tensor([True, True, False, False]).expand(BATCH_SIZE, 1, 4, 4)
    changes = simulate_clear_cytoplasm(images.clone(), np.random.default_rng(0), masks) - images
    assert changes.min() >= 0
    assert changes[..., nuclei].max() < 1
    inside_count, outside_count = (
        (side.flatten(1).mean(dim=1) > 1).sum() for side in (changes[..., :8], changes[..., -8:])
    )
    assert 0 < outside_count < inside_count / 3 < BATCH_SIZE / 6


def test_pigment_darkens_some_tissue_but_no_glass():
    images, _ = make_images()
    images[..., :8] = 243
    changes = simulate_pigment(images.clone(), np.random.default_rng(0)) - images
    assert changes.max() <= 0
    assert not changes[..., :8].any()
    assert 0 < changes.flatten(1).any(dim=1).sum() < BATCH_SIZE / 5


def test_thick_section_adds_eosin_and_lowers_nuclear_contrast_in_some_images():
    images, nuclei = make_images()
    thickened = simulate_thick_section(images.clone(), np.random.default_rng(0))
    changed = thickened[(thickened != images).flatten(1).any(dim=1)]
    assert 0 < len(changed) < BATCH_SIZE / 4
    # Eosin absorbs green, and haematoxylin red.
    assert changed[:, 1, ~nuclei].mean() < images[0, 1, ~nuclei].mean() - 15
    assert (changed[:, 0, nuclei].mean(dim=1) > images[0, 0, nuclei].mean()).float().mean() > 0.9
