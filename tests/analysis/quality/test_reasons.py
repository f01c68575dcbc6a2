import numpy as np
import pytest

from napari_srma.analysis.quality.reasons import explain_scale
from napari_srma.models.statistics import SlideComparison


@pytest.mark.parametrize(
    ("zoom", "rescaled_zooms", "expected"),
    [
        (0.8, {}, None),
        (0.72, {0.5: 1.45}, None),
        (0.72, {0.5: 0.8}, "about 1.9."),
        (1.45, {2: 0.75}, "about 0.68."),
        (1.4, {2: None}, None),
        (1.6, {}, "about 0.62."),
    ],
)
def test_doubtful_scale_is_decided_on_rescaled_tissue(zoom, rescaled_zooms, expected):
    comparison = SlideComparison(np.ones(1), offset=10, zoom=zoom)
    reason = explain_scale(comparison, 100, 1, rescaled_zooms.__getitem__)
    assert reason.endswith(expected) if expected else reason is None
