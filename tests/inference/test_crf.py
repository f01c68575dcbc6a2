import math

import numpy as np
import pytest
import torch
from support.builders import make_texture

from napari_srma import Progress
from napari_srma.inference import crf


def test_crf_matches_naive_mean_field():
    rng, model = np.random.default_rng(0), crf.Crf(offsets=(1, 3), iterations=3)
    scores = rng.integers(1, 255, (3, 6, 7)).astype(float)
    colours = rng.uniform(90, 150, (3, 6, 7))

    def build_kernel(sigma):
        values = {
            offset: math.exp(-(offset[0] ** 2 + offset[1] ** 2) / 2 / sigma**2)
            for offset in model.list_neighbour_offsets()
        }
        return {offset: value / sum(values.values()) for offset, value in values.items()}

    spatial_kernel, bilateral_kernel = (
        build_kernel(model.spatial_sigma),
        build_kernel(model.bilateral_sigma),
    )
    marginals = scores / scores.sum(0)
    for _ in range(model.iterations):
        energy = np.log(scores)
        for row, column in np.ndindex(6, 7):
            for row_offset, column_offset in model.list_neighbour_offsets():
                if 0 <= row + row_offset < 6 and 0 <= column + column_offset < 7:
                    distance = np.sum(
                        (
                            colours[:, row, column]
                            - colours[:, row + row_offset, column + column_offset]
                        )
                        ** 2
                    )
                    colour_similarity = math.exp(-distance / 2 / model.colour_sigma**2)
                    weight = (
                        model.spatial_weight * spatial_kernel[row_offset, column_offset]
                        + model.bilateral_weight
                        * bilateral_kernel[row_offset, column_offset]
                        * colour_similarity
                    )
                    energy[:, row, column] += (
                        weight * marginals[:, row + row_offset, column + column_offset]
                    )
        marginals = np.exp(energy) / np.exp(energy).sum(0)
    assert model.compute_marginals(
        torch.tensor(scores), torch.tensor(colours)
    ).numpy() == pytest.approx(marginals)


def test_crf_result_is_independent_of_tile_size(monkeypatch):
    rng = np.random.default_rng(0)
    inputs = (
        rng.integers(0, 255, (4, 130, 150), np.uint8),
        make_texture(130, 150),
        np.ones((130, 150), bool),
    )
    expected = crf.Crf().smooth_labels(*inputs, torch.device("cpu"), Progress())
    monkeypatch.setattr(crf, "_CPU_TILE_CELLS", 40)
    assert (crf.Crf().smooth_labels(*inputs, torch.device("cpu"), Progress()) == expected).all()
