"""Heatmaps and scores at the model-labelled points of the corpus's slides."""

from collections.abc import Sequence
from pathlib import Path

import shapely

from napari_srma import cam, evaluate
from napari_srma.analysis.evaluation.precision_recall import PrecisionRecallCurve
from napari_srma.core.heatmap import Heatmap, quantise_threshold
from napari_srma.core.settings import DEFAULT_THRESHOLD

_MAX_POINT_AREA_PX = 50**2


def compute_point_heatmaps(slide_path: Path, models: Sequence[str | Path]) -> list[Heatmap]:
    """Run `models` only around the points in the slide's annotation file."""
    shapes = shapely.get_parts(shapely.from_geojson(slide_path.with_suffix(".geojson").read_text()))
    points = shapely.union_all(shapes[shapely.area(shapes) < _MAX_POINT_AREA_PX])
    return cam(slide_path, region=points, models=models, allow_unsuitable=True)


def compute_point_curve(heatmap: Heatmap, slide_path: Path) -> PrecisionRecallCurve:
    """Return the heat of the analysed tumour and non-tumour annotations. Mixed labels drop out."""
    result = heatmap.thresholded(DEFAULT_THRESHOLD)
    return evaluate(result, slide_path.with_suffix(".geojson")).pooled_scores.curve


def compute_marked_fractions(curve: PrecisionRecallCurve, threshold: float) -> tuple[float, float]:
    """Return the fractions of the tumour and of the other points that `threshold` marks."""
    tumour, other = (
        float(counts[quantise_threshold(threshold) :].sum() / counts.sum())
        for counts in (curve.positives, curve.negatives)
    )
    return tumour, other
