"""A prior on tumour from a wider neighbourhood than the network sees.

The network's false tumour is mostly unconfident and isolated, or lies in normal mucosa. True
tumour has confident tumour around it, or is confident itself.
"""

import cv2
import numpy as np

from napari_srma.core.classes import BACKGROUND_CLASS
from napari_srma.core.maps import MAX_SCORE, ScoreMap

_SIGMA_UM = 600
_SAMPLES_PER_SIGMA = 6
_CONFIDENCE_EXPONENT = 4
_HALF_EVIDENCE = 0.006
"""The evidence, as a fraction of the surrounding tissue, at which the prior is halfway."""
_HALF_EVIDENCE_PER_MUCOSA = 0.15
_MIN_PRIOR = 0.05
_MIN_TISSUE_FRACTION = 0.1


def apply_tumour_prior(scores: ScoreMap) -> np.ndarray:
    """Return `scores.values` with tumour scaled down where little confident tumour is near.

    The factor is between `_MIN_PRIOR` and 1. Scores without a tumour class are returned unchanged.
    """
    codes = scores.classes.codes
    if "TUM" not in codes:
        return scores.values
    height, width = scores.grid.shape
    sigma_cells = _SIGMA_UM / scores.grid.cell_um
    step = max(int(sigma_cells / _SAMPLES_PER_SIGMA), 1)

    def compute_local_mean(plane: np.ndarray) -> np.ndarray:
        padded = np.pad(plane, [(0, -height % step), (0, -width % step)]).astype(np.float32)
        coarse = cv2.resize(padded, None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_AREA)
        return cv2.GaussianBlur(coarse, (0, 0), sigma_cells / step, borderType=cv2.BORDER_CONSTANT)

    tumour = scores.get_channel("TUM")
    is_analysed = scores.values.any(axis=0)
    tissue = is_analysed * (MAX_SCORE - scores.get_channel(BACKGROUND_CLASS.code))
    tissue_fraction = np.maximum(compute_local_mean(tissue) / MAX_SCORE, _MIN_TISSUE_FRACTION)
    confidence = np.linspace(0, 1, MAX_SCORE + 1, dtype=np.float32) ** _CONFIDENCE_EXPONENT
    evidence = compute_local_mean(cv2.LUT(tumour, confidence)) / tissue_fraction
    half_evidence = np.full_like(evidence, _HALF_EVIDENCE)
    if "NORM" in codes:
        mucosa_fraction = (
            compute_local_mean(scores.get_channel("NORM")) / MAX_SCORE / tissue_fraction
        )
        half_evidence += _HALF_EVIDENCE_PER_MUCOSA * mucosa_fraction
    prior = _MIN_PRIOR + (1 - _MIN_PRIOR) * evidence**2 / (evidence**2 + half_evidence**2)
    values = scores.values.copy()
    values[codes.index("TUM")] = np.ceil(
        tumour * cv2.resize(prior, None, fx=step, fy=step)[:height, :width].clip(max=1)
    )
    return values
