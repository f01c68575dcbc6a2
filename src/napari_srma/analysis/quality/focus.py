"""Out-of-focus tissue, which has lost fine detail but kept its coarse contrast."""

import cv2
import numpy as np

from napari_srma.analysis.quality.masks import apply_morphology, iterate_components

DETAIL_UM = 3.2
"""The pixel size at which fine detail is measured. JPEG noise is small at this scale."""
_WINDOW_SIDE = 11
_MAX_BLURRED_RATIO = 0.27
"""Of fine to coarse RMS contrast: sharp tissue has about 1, and a 5 µm blur leaves 0.17."""
_MIN_CONTRAST = 6
_MIN_CELL_COUNT = 250
_CLOSING_SIDE = 15


def _compute_laplacian_energy(plane: np.ndarray) -> np.ndarray:
    laplacian = cv2.Laplacian(plane, cv2.CV_32F)
    return np.square(laplacian, out=laplacian)


def measure_detail(rgb: np.ndarray, shape: tuple[int, int], cell_um: float) -> np.ndarray:
    """Return the fine-detail energy of `rgb`, averaged to float32 cells of `shape`."""
    samples_per_cell = cell_um / DETAIL_UM
    if samples_per_cell >= 3:  # A whole number keeps the result independent of the tiling.
        samples_per_cell = round(samples_per_cell)
    height, width = (max(round(side * samples_per_cell), 1) for side in shape)
    green = cv2.resize(cv2.extractChannel(rgb, 1), (width, height), interpolation=cv2.INTER_AREA)
    return cv2.resize(_compute_laplacian_energy(green), shape[::-1], interpolation=cv2.INTER_AREA)


def detect_blur(
    rgb: np.ndarray, detail: np.ndarray, tissue_mask: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the out-of-focus cells, and their fraction of the tissue that has any contrast.

    `detail` is from `measure_detail`, and must be valid in `tissue_mask`.
    """

    def sum_windows(energy: np.ndarray) -> np.ndarray:
        return cv2.blur(cv2.copyTo(energy, tissue_mask.view(np.uint8)), (_WINDOW_SIDE,) * 2)

    contrast = sum_windows(_compute_laplacian_energy(cv2.extractChannel(rgb, 1)))
    has_contrast = tissue_mask & (contrast > _MIN_CONTRAST**2)
    is_blurred = has_contrast & (sum_windows(detail) < _MAX_BLURRED_RATIO**2 * contrast)
    fraction = int(np.count_nonzero(is_blurred)) / max(int(np.count_nonzero(has_contrast)), 1)
    mask = np.zeros_like(is_blurred)
    for window, component in iterate_components(is_blurred, _MIN_CELL_COUNT, _CLOSING_SIDE):
        # Windows that overlap sharp tissue count as sharp, so the blur extends further.
        closed = apply_morphology(component, cv2.MORPH_CLOSE, _CLOSING_SIDE)
        mask[window.slices] |= apply_morphology(closed, cv2.MORPH_DILATE, _WINDOW_SIDE // 2)
    return mask & tissue_mask, fraction
