"""The optical-density model of H&E, and random changes of stain for single images."""

import cv2
import numpy as np

# Rows: haematoxylin, eosin (Ruifrok and Johnston) and the residual direction, as optical density.
STAIN_MATRIX = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [-0.33, -0.08, 0.94]])
INVERSE_STAIN_MATRIX = np.linalg.inv(STAIN_MATRIX)
OPTICAL_DENSITY_TABLE = -np.log((np.arange(256, dtype=np.float32) + 1) / 256)


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def sample_stain_matrix(rng: np.random.Generator) -> np.ndarray:
    """Return a 3 × 3 matrix on optical density that changes each stain's amount and hue."""
    strength = rng.uniform(0.3, 1.1)
    amounts = np.exp(strength * rng.normal(0, (0.2, 0.35, 0.3)))
    hues = STAIN_MATRIX + strength * rng.normal(0, 0.06, (3, 3))
    return INVERSE_STAIN_MATRIX @ (amounts[:, None] * hues)


def convert_density_to_rgb(density: np.ndarray) -> np.ndarray:
    return np.clip(256 * np.exp(-density) - 0.5, 0, 255).astype(np.uint8)


def apply_stain_matrix(rgb: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Multiply the optical density of uint8 `rgb`, as row vectors, by `matrix`."""
    return convert_density_to_rgb(cv2.transform(cv2.LUT(rgb, OPTICAL_DENSITY_TABLE), matrix.T))
