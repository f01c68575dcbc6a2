"""The apparent scale of a slide's tissue, measured on a few rescaled fields."""

from typing import TYPE_CHECKING

import numpy as np

from napari_srma.core.grid import Grid, Window
from napari_srma.models.spec import CELL_PX, EMBEDDING_CELL_PX
from napari_srma.models.statistics import FeatureStatistics
from napari_srma.slides.slide import Slide

if TYPE_CHECKING:
    from napari_srma.inference.predictors.dense import ConvolutionalPredictor

_FIELD_COUNT = 32
_FIELD_PX = 6 * EMBEDDING_CELL_PX
_INNER_SQUARES = Window(0, 0, *(_FIELD_PX // CELL_PX,) * 2).expand_by(-EMBEDDING_CELL_PX // CELL_PX)
"""In cells. The outer squares see the network's padding."""


def measure_rescaled_zoom(
    slide: Slide,
    points: np.ndarray,
    predictor: "ConvolutionalPredictor",
    statistics: FeatureStatistics,
    factor: float,
) -> float | None:
    """Return the zoom of fields that are reduced by `factor`, or None without textured tissue.

    `points` `(count, 2)` holds the (x, y) of tissue in slide pixels.
    """
    step = factor * predictor.model.spec.required_mpp / slide.mpp
    centres = points[np.linspace(0, len(points) - 1, _FIELD_COUNT, dtype=int)]
    field_size = step * _FIELD_PX
    corners = (centres - field_size / 2).clip(0, np.subtract(slide.size, field_size).clip(min=0))
    fields = (slide.read(Grid(x, y, step, (_FIELD_PX, _FIELD_PX))) for x, y in corners.tolist())
    descriptors = [predictor.predict_and_describe(rgb, _INNER_SQUARES, 1)[1] for rgb in fields]
    comparison = statistics.compare_slide(
        np.concatenate([part for part in descriptors if part is not None])
    )
    return comparison.zoom if comparison else None
