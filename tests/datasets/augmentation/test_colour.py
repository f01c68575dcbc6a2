import colorsys
from itertools import permutations

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance

from napari_srma.datasets.augmentation.colour import jitter_colours, shift_hue


@pytest.mark.parametrize("turns", [-0.1, 0, 0.07])
def test_shift_hue_matches_hsv_rotation(turns):
    pixels = np.random.default_rng(0).random((81, 3))
    expected = [
        colorsys.hsv_to_rgb((hue + turns) % 1, saturation, value)
        for hue, saturation, value in (colorsys.rgb_to_hsv(*pixel) for pixel in pixels)
    ]
    actual = shift_hue(torch.from_numpy(pixels)[..., None, None], torch.tensor(turns))
    np.testing.assert_allclose(actual[..., 0, 0], expected, atol=1e-5)


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_jitter_colours_matches_pillow_in_every_order(order):
    class FixedGenerator:
        def permuted(self, values, axis):
            return np.array([order])

        def uniform(self, low, high, count):
            return np.full(count, high)

    rgb = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    expected = Image.fromarray(rgb)
    enhancers = ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color
    for index in order:
        expected = enhancers[index](expected).enhance(1.4)
    images = torch.from_numpy(rgb).permute(2, 0, 1)[None] / 255
    actual = jitter_colours(images, FixedGenerator(), strength=0.4, max_hue_turns=0)
    np.testing.assert_allclose(255 * actual[0].permute(1, 2, 0), np.array(expected), atol=4)
