"""Finding the position where a correction would help most."""

import cv2
import numpy as np

from napari_srma.core.corrections import UNCORRECTED
from napari_srma.core.maps import Segmentation

UNCERTAINTY_WINDOW_UM = 500


def find_most_uncertain_point(
    result: Segmentation, visited_points: list[tuple[float, float]]
) -> tuple[float, float] | None:
    """Return the slide (x, y) of the most uncertain square that is not corrected or visited."""
    grid, labels = result.labels.grid, result.labels
    corrections = result.get_corrections().resample_to_grid(grid, labels.classes)
    candidate_mask = labels.tissue_mask & (corrections.values == UNCORRECTED)
    uncertainty = result.scores.compute_uncertainty() * candidate_mask
    radius = UNCERTAINTY_WINDOW_UM / grid.mpp
    for x, y in visited_points:
        window = grid.get_overlapping_window((x - radius, y - radius, x + radius, y + radius))
        uncertainty[window.clip_to(grid.window).slices] = 0
    if not uncertainty.any():
        return None
    side = round(UNCERTAINTY_WINDOW_UM / grid.cell_um) | 1
    local_mean = cv2.blur(uncertainty, (side, side), borderType=cv2.BORDER_CONSTANT)
    row, column = np.unravel_index(np.where(uncertainty > 0, local_mean, -1).argmax(), grid.shape)
    x, y = grid.to_slide(np.array([column, row]) + 0.5)
    return float(x), float(y)
