"""Calibrating a heatmap model's default threshold on slides that it was not trained on."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.special import logit

from napari_srma import cam
from napari_srma.core.maps import MAX_SCORE
from napari_srma.models.serialization import load_model, save_model
from recipes.cams.slide_scores import (
    compute_marked_fractions,
    compute_point_curve,
    compute_point_heatmaps,
)

CARCINOMA_SLIDE = "venous-invasion__HE"
TUMOUR_FREE_SLIDES = ["enterobius-vermicularis__HE", "hamartomatouspolyp__HE"]
THRESHOLDS = np.arange(1, MAX_SCORE) / MAX_SCORE

_MIN_TUMOUR_FRACTION = 0.8
_MAX_OTHER_POINT_FRACTION = 0.1
_MAX_TUMOUR_FREE_FRACTION = 0.005


def choose_threshold_index(
    tumour: Sequence[float], other_points: Sequence[float], tumour_free: Sequence[float]
) -> int:
    """Return the index into `THRESHOLDS` that is midway, in log-odds, between the limits.

    Each argument has the marked fraction at each threshold. If no threshold is both sensitive and
    specific enough, the lowest specific one is chosen.
    """
    is_unspecific = np.greater(other_points, _MAX_OTHER_POINT_FRACTION)
    is_unspecific |= np.greater_equal(tumour_free, _MAX_TUMOUR_FREE_FRACTION)
    lowest = min(np.count_nonzero(is_unspecific), len(THRESHOLDS) - 1)
    highest = max(np.count_nonzero(np.greater_equal(tumour, _MIN_TUMOUR_FRACTION)) - 1, lowest)
    log_odds = logit(THRESHOLDS)
    return int(np.abs(log_odds - log_odds[[lowest, highest]].mean()).argmin())


def calibrate_model(model_path: Path, slide_directory: Path, output_path: Path) -> None:
    """Write the uncalibrated model `model_path` to `output_path`, with a `heat_midpoint`."""
    carcinoma_path = slide_directory / f"{CARCINOMA_SLIDE}.tiff"
    [heatmap] = compute_point_heatmaps(carcinoma_path, [model_path])
    curve = compute_point_curve(heatmap, carcinoma_path)
    tumour, other_points = np.transpose([compute_marked_fractions(curve, x) for x in THRESHOLDS])
    tumour_free = np.zeros(len(THRESHOLDS))
    for name in TUMOUR_FREE_SLIDES:
        [heatmap] = cam(slide_directory / f"{name}.tiff", models=[model_path])
        tumour_free = np.maximum(tumour_free, list(map(heatmap.marked_share, THRESHOLDS)))
    index = choose_threshold_index(tumour, other_points, tumour_free)
    model = load_model(model_path)
    spec = model.spec.model_copy(update={"heat_midpoint": float(THRESHOLDS[index])})
    save_model(spec, model.network, output_path)
    print(
        f"Wrote {output_path}, with heat_midpoint {spec.heat_midpoint:.3f}. On the held-out slides "
        f"it has PxAP {curve.pxap:.3f}, and marks {tumour[index]:.0%} of the tumour points, "
        f"{other_points[index]:.1%} of the others and at most {tumour_free[index]:.2%} of a "
        "tumour-free slide."
    )
