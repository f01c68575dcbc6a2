"""Stain correction towards the nearest typical appearance of H&E.

Unlike Macenko's method, it never has to decide which of two directions is haematoxylin, which
fails on slides with little eosin.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from napari_srma.datasets.augmentation.stain import (
    INVERSE_STAIN_MATRIX,
    OPTICAL_DENSITY_TABLE,
    STAIN_MATRIX,
    convert_density_to_rgb,
)

# The ranges of each value of `_measure_stain`: typical, and the widest in public H&E data sets.
_TYPICAL_RANGES = np.array([(0, 0.33), (0.55, 0.7), (0.42, 0.6), (2.6, 5)])
_OBSERVED_RANGES = np.array([(0, 1.25), (0.3, 0.85), (0.24, 0.7), (1.8, 7)])
_MAX_GAIN = 6
_CORRECTED_GLASS_DENSITY = 0.04
_MAX_SAMPLE_PIXELS = 100_000


def _measure_stain(densities: np.ndarray) -> np.ndarray:
    """Return eosin / haematoxylin, red / green, blue / green, and the 99th-percentile density."""
    concentrations = np.quantile(densities @ INVERSE_STAIN_MATRIX, 0.99, axis=0)
    haematoxylin, eosin, _ = concentrations.clip(min=0.01)
    norms = np.linalg.norm(densities, axis=1)
    peak_density = np.quantile(norms, 0.99)
    red, green, blue = densities[norms >= 0.2 * peak_density].mean(axis=0).clip(min=0.01)
    return np.array([eosin / haematoxylin, red / green, blue / green, max(peak_density, 0.01)])


def _compute_gains(densities: np.ndarray) -> np.ndarray:
    """Return the factor that brings each value of `_measure_stain` into its typical range."""
    measures = _measure_stain(densities)
    return (measures.clip(*_TYPICAL_RANGES.T) / measures).clip(1 / _MAX_GAIN, _MAX_GAIN)


@dataclass(frozen=True, kw_only=True)
class StainCorrection:
    glass_density: np.ndarray
    matrix: np.ndarray
    """3 × 3, on optical density as row vectors."""
    is_out_of_distribution: bool
    """Whether the stain lies outside the ranges that models are trained on."""

    @classmethod
    def from_images(cls, images: Sequence[np.ndarray]) -> Self:
        pixels = np.concatenate([rgb[::3, ::3].reshape(-1, 3) for rgb in images])
        densities = OPTICAL_DENSITY_TABLE[pixels[:: len(pixels) // _MAX_SAMPLE_PIXELS + 1]]
        totals = densities.sum(axis=1)
        glass_density = np.median(densities[totals <= np.quantile(totals, 0.01)], axis=0)
        densities = densities - glass_density
        measures = _measure_stain(densities)

        eosin_gain = _compute_gains(densities)[0]
        matrix = INVERSE_STAIN_MATRIX @ np.diag([1, eosin_gain, 1]) @ STAIN_MATRIX
        _, red_gain, blue_gain, _ = _compute_gains(densities @ matrix)
        matrix = matrix * (red_gain, 1, blue_gain)
        density_gain = _compute_gains(densities @ matrix)[3]
        return cls(
            glass_density=glass_density,
            matrix=matrix * density_gain,
            is_out_of_distribution=bool((measures != measures.clip(*_OBSERVED_RANGES.T)).any()),
        )

    def correct_image(self, rgb: np.ndarray) -> np.ndarray:
        offset = _CORRECTED_GLASS_DENSITY - self.glass_density @ self.matrix
        affine = np.column_stack([self.matrix.T, offset])
        return convert_density_to_rgb(cv2.transform(cv2.LUT(rgb, OPTICAL_DENSITY_TABLE), affine))
