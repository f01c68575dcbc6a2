"""The per-cell inputs of a dense model's classifier, stored so that it can be refitted."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from napari_srma.core.grid import Window

MAX_FEATURE_VALUE = 32
"""A feature is stored as the byte 255 × √(value / this), which is most precise near zero."""
DEQUANTISATION_TABLE = (MAX_FEATURE_VALUE * (np.arange(256) / 255) ** 2).astype(np.float32)


@dataclass(frozen=True)
class SlideFeatures:
    model_path: Path
    model_sha256: str
    """The SHA-256 of the model file that computed the features."""
    tiles: list[tuple[Window, np.ndarray]]
    """Each tile's window and its uint8 features, shape `(*window.shape, feature_count)`."""
    tissue_mask: np.ndarray
    colours: np.ndarray
    """The mean RGB of each cell: uint8, shape `(*tissue_mask.shape, 3)`."""

    def select_features(self, mask: np.ndarray) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """Return the float32 features of the tissue cells in `mask`, and their (rows, columns)."""
        mask = mask & self.tissue_mask
        selected, indices = [], []
        for window, features in self.tiles:
            selected.append(features[mask[window.slices]])
            indices.append(np.argwhere(mask[window.slices]) + window[:2])
        return DEQUANTISATION_TABLE[np.concatenate(selected)], tuple(np.concatenate(indices).T)
