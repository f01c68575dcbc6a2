"""Estimating, without labels, the log-odds threshold between tumour and other images.

Under domain shift, a model often still ranks images well while its threshold is biased. The two
classes may be imbalanced, and the threshold only ever moves towards less tumour.
"""

import numpy as np
from sklearn.mixture import GaussianMixture

_MIN_IMAGE_COUNT = 30
_MIN_SEPARATION = 2
"""The distance between the two components' means, in standard deviations."""


def _find_mixture_boundary(log_odds: np.ndarray) -> float:
    """Return the boundary of two Gaussians if they are separated and lie either side of 0."""
    mixture = GaussianMixture(2, random_state=0).fit(log_odds[:, None])
    low_mean, high_mean = np.sort(mixture.means_[:, 0])
    is_separated = high_mean - low_mean >= _MIN_SEPARATION * np.sqrt(mixture.covariances_.mean())
    if not (is_separated and low_mean < 0 < high_mean):
        return 0
    candidates = np.linspace(0, high_mean, 200)
    is_tumour = mixture.predict(candidates[:, None]) == mixture.means_.argmax()
    return float(candidates[is_tumour.argmax()])


def _find_sensitivity_threshold(log_odds: np.ndarray, sensitivity: float) -> float:
    """Cap the positive rate at `sensitivity`, an unbiased model's rate if all images are tumour."""
    sampling_margin = 2 * np.sqrt(sensitivity * (1 - sensitivity) / len(log_odds))
    is_biased = np.mean(log_odds > 0) > sensitivity + sampling_margin
    return float(np.quantile(log_odds, 1 - sensitivity)) if is_biased else 0


def estimate_decision_threshold(log_odds: np.ndarray, sensitivity: float | None) -> float:
    """Return the tumour log-odds above which an image counts as tumour. 0 changes nothing.

    `sensitivity` is the model's tumour recall on its own validation data, if known.
    """
    if len(log_odds) < _MIN_IMAGE_COUNT or np.ptp(log_odds) == 0:
        return 0
    return max(
        _find_mixture_boundary(log_odds), _find_sensitivity_threshold(log_odds, sensitivity or 1)
    )
