"""Resampling a label map at any resolution, with smooth boundaries that follow its scores."""

import cv2
import numpy as np

from napari_srma.core.classes import NOT_ANALYSED
from napari_srma.core.grid import Grid
from napari_srma.core.maps import MAX_SCORE

CONTEXT_CELLS = 6
"""The distance beyond which a cell does not affect the interpolated labels."""
_MIN_PIXELS_PER_CELL = 2.4
"""Below this, a cell's corners are not visible, and the nearest cell is used."""
_MAX_UPSAMPLING = 9
_PIXELS_PER_SAMPLE = 2
_SMOOTHING_CELLS = 0.8
_SCORE_SCALE = 2**15 // (MAX_SCORE + 1)
"""Scores are uint16 for precision, with headroom for the margin and the cubic's overshoot."""
_MIN_MARGIN = 24 * _SCORE_SCALE
"""The lead of a cell's own label at its centre, which keeps a single cell visible."""


def _sample_nearest(values: np.ndarray, grid: Grid, view: Grid) -> np.ndarray:
    rows, columns = grid.get_nearest_indices(view)
    return values.take(rows[:, 0], axis=0).take(columns[0], axis=1)


def _compute_score_planes(
    values: np.ndarray, scores: np.ndarray, labels: list[int]
) -> list[np.ndarray]:
    """Return one smoothed uint16 plane for each of `labels`, whose argmax equals `values`."""
    masks = [values == label for label in labels]
    max_scores = scores.max(axis=0)
    planes = [
        scores[label - 1] if 0 < label <= len(scores) else np.zeros_like(values) for label in labels
    ]
    # Scores that contradict the label, after smoothing or a correction, say nothing of its edge.
    is_consistent = np.zeros(values.shape, bool)
    for mask, plane in zip(masks, planes, strict=True):
        is_consistent |= mask & (plane == max_scores)
    is_consistent &= max_scores > 0
    score_weights = is_consistent * np.uint16(_SCORE_SCALE)
    label_scores = ~is_consistent * np.uint16(MAX_SCORE * _SCORE_SCALE)
    planes = [
        cv2.GaussianBlur(plane * score_weights + mask * label_scores, (5, 5), _SMOOTHING_CELLS)
        for mask, plane in zip(masks, planes, strict=True)
    ]
    min_own_scores = np.zeros(values.shape, np.uint16)
    for mask, plane in zip(masks, planes, strict=True):
        np.maximum(min_own_scores, plane * ~mask, out=min_own_scores)
    min_own_scores += _MIN_MARGIN
    return [
        np.maximum(plane, min_own_scores * mask) for mask, plane in zip(masks, planes, strict=True)
    ]


def _resample_plane(plane: np.ndarray, grid: Grid, view: Grid) -> np.ndarray:
    """Upsample bicubically, then bilinearly to `view`, which is much faster than one bicubic."""
    # An odd factor keeps a sample at each cell's centre.
    factor = min(int(grid.step / view.step / _PIXELS_PER_SAMPLE) | 1, _MAX_UPSAMPLING)
    plane = cv2.resize(plane, None, fx=factor, fy=factor, interpolation=cv2.INTER_CUBIC)
    grid = grid.subdivide_cells(factor)
    column, row = grid.to_cells(view.to_slide(np.array([0.5, 0.5]))) - 0.5
    scale = view.step / grid.step
    return cv2.warpAffine(
        plane,
        np.array([(scale, 0, column), (0, scale, row)]),
        view.shape[::-1],
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )


def _interpolate_argmax(
    values: np.ndarray, scores: np.ndarray, grid: Grid, view: Grid
) -> np.ndarray:
    labels = np.flatnonzero(np.bincount(values.ravel())).tolist()
    if len(labels) == 1:
        return np.full(view.shape, labels[0], np.uint8)
    resampled = np.zeros(view.shape, np.uint8)
    max_scores = np.zeros(view.shape, np.uint16)
    for label, plane in zip(labels, _compute_score_planes(values, scores, labels), strict=True):
        view_scores = _resample_plane(plane, grid, view)
        # `labels` ascends, so the maximum is the label that took the lead last.
        np.maximum(resampled, (view_scores > max_scores) * np.uint8(label), out=resampled)
        np.maximum(max_scores, view_scores, out=max_scores)
    return resampled


def interpolate_labels(
    values: np.ndarray, scores: np.ndarray, grid: Grid, view: Grid
) -> np.ndarray:
    """Resample the uint8 labels `values` from `grid` to `view`; `NOT_ANALYSED` outside `grid`.

    `scores` is uint8 of shape `(classes, *grid.shape)`, with label n in channel n − 1. Labels
    without a channel are allowed. Each cell keeps its label at its centre, and the boundaries
    between centres lie where the interpolated scores cross. The time depends on the size of
    `values`, so crop it to `view` and `CONTEXT_CELLS` around it.
    """
    if grid.step < _MIN_PIXELS_PER_CELL * view.step:
        resampled = _sample_nearest(values, grid, view)
    else:
        resampled = _interpolate_argmax(values, scores, grid, view)
    x, y = view.get_cell_centres()
    left, top, right, bottom = grid.box
    resampled[((y < top) | (y >= bottom))[:, 0]] = NOT_ANALYSED
    resampled[:, ((x < left) | (x >= right))[0]] = NOT_ANALYSED
    return resampled
