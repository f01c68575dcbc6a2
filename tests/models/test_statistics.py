import numpy as np
import pytest

from napari_srma.models.atlas import Atlas
from napari_srma.models.statistics import FeatureStatistics

CLASSIFIER = np.array([[0] * 128 + [1], [0] * 129], np.float32)


def make_descriptors(log_zooms, seed):
    descriptors = np.random.default_rng(seed).uniform(0.5, 1.5, (len(log_zooms), 4, 320))
    descriptors[..., :32] *= np.exp(log_zooms)[:, None, None]
    return descriptors.astype(np.float32)


@pytest.fixture(scope="module")
def statistics():
    log_zooms = np.random.default_rng(0).uniform(-0.8, 0.8, 600)
    descriptors = make_descriptors(log_zooms, 1)
    return FeatureStatistics.from_views(descriptors, log_zooms, CLASSIFIER, np.array([True, False]))


@pytest.mark.parametrize("zoom", [0.5, 1, 2])
def test_zoom_is_recovered(statistics, zoom):
    descriptors = make_descriptors(np.full(100, np.log(zoom)), 2).reshape(-1, 320)
    comparison = statistics.compare_slide(descriptors)
    assert comparison.zoom == pytest.approx(zoom, rel=0.05)
    assert comparison.offset < 2


def test_consistent_difference_within_the_noise_gives_a_large_offset(statistics):
    descriptors = make_descriptors(np.zeros(100), 2).reshape(-1, 320)
    descriptors[:, 64::2] += 0.3
    assert statistics.compare_slide(descriptors).offset > 40


def test_atlas_arrays_round_trip_and_a_newer_version_is_rejected(statistics):
    atlas = Atlas(np.eye(2), np.zeros(2), np.ones(1), statistics=statistics)
    arrays = atlas.to_arrays()
    assert np.array_equal(Atlas.from_arrays(arrays).statistics.whitening, statistics.whitening)
    with pytest.raises(TypeError, match="format_version"):
        Atlas.from_arrays(arrays | {"statistics.format_version": np.array([2])})
