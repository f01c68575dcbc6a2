"""Comparing the images of one file on a few textured windows: their focus and their content."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import cv2
import numpy as np

from napari_srma.core.grid import Grid, Window
from napari_srma.slides.backends.base import Backend
from napari_srma.slides.slide import Slide

_PROBES_PER_SIDE, _PROBE_PX, _BLOCK_PX = 8, 128, 8
_FOCUS_WINDOW_COUNT, _FOCUS_WINDOW_PX, _FOCUS_MPP = 12, 256, 0.5
_NOISE_SIGMA_PX = 1.0
_CONTENT_WINDOW_COUNT, _CONTENT_WINDOW_PX = 6, 192
_MAX_CONTENT_READ_PX, _MIN_CONTENT_WINDOW_PX = 1024, 32
_MIN_CORRELATION, _MAX_FLAT_DIFFERENCE = 0.6, 3


def _read_grey(slide: Slide, grid: Grid) -> np.ndarray:
    return cv2.cvtColor(slide.read(grid), cv2.COLOR_RGB2GRAY).astype(np.float32)


def _find_textured_points(slide: Slide, count: int) -> list[tuple[float, float]]:
    """Return the (x, y) of up to `count` points with high contrast, spread over the slide."""
    coarsest_step = max(max(level.downsample) for level in slide.backend.levels)
    step = max(min(coarsest_step, max(slide.size) / (_PROBES_PER_SIDE * _PROBE_PX)), 1)
    grid = Grid.from_slide_size(slide.size, step)
    starts = (
        np.linspace(0, max(length - _PROBE_PX, 0), min(length // _PROBE_PX + 1, _PROBES_PER_SIDE))
        for length in grid.shape
    )
    candidates = []
    for top, left in product(*(axis.astype(int).tolist() for axis in starts)):
        window = Window(top, left, top + _PROBE_PX, left + _PROBE_PX).clip_to(grid.window)
        grey = _read_grey(slide, grid.crop_to_window(window))
        block = (_BLOCK_PX, _BLOCK_PX)
        variance = cv2.blur(grey**2, block) - cv2.blur(grey, block) ** 2
        row, column = np.unravel_index(variance.argmax(), variance.shape)
        # The median prefers tissue to a speck of dust or the edge of a scanned area.
        contrast = float(np.median(variance)), float(variance.max())
        candidates.append((contrast, (float(left + column) * step, float(top + row) * step)))
    return [point for _, point in sorted(candidates, reverse=True)[:count]]


def _create_window_grid(slide: Slide, centre: tuple[float, float], side: int, step: int) -> Grid:
    grid = Grid.from_slide_size(slide.size, step)
    top, left = (
        max(min(round(position / step - side / 2), length - side), 0)
        for position, length in zip(centre[::-1], grid.shape, strict=True)
    )
    return grid.crop_to_window(Window(top, left, top + side, left + side).clip_to(grid.window))


def _measure_sharpness(grey: np.ndarray) -> float:
    """Return the Laplacian's energy, independently of pixel noise and exposure."""
    smoothed = cv2.GaussianBlur(grey, (0, 0), _NOISE_SIGMA_PX)
    return float(cv2.Laplacian(smoothed, cv2.CV_32F).var() / (grey.mean() + 1) ** 2)


def select_sharpest_plane(name: str, planes: Sequence[Backend]) -> Backend:
    """Return the focal plane that is sharpest over the most tissue."""
    if len(planes) == 1:
        return planes[0]
    middle = Slide(name, planes[len(planes) // 2])
    step = max(round(_FOCUS_MPP / (middle.resolution.mpp or _FOCUS_MPP)), 1)
    grids = [
        _create_window_grid(middle, point, _FOCUS_WINDOW_PX, step)
        for point in _find_textured_points(middle, _FOCUS_WINDOW_COUNT)
    ]
    slides = (Slide(name, plane) for plane in planes)
    sharpness = np.array(
        [[_measure_sharpness(_read_grey(slide, grid)) for grid in grids] for slide in slides]
    )
    # Each window has one vote, except that nearly blank ones have less.
    peaks = sharpness.max(axis=0)
    votes = sharpness / np.maximum(peaks, peaks.max() / 10 + 1e-12)
    return planes[int(votes.sum(axis=1).argmax())]


def has_same_content(name: str, reference: Backend, other: Backend, scale: float = 1) -> bool:
    """Return whether `other` shows `reference`, downsampled by `scale` or at another focus."""
    reference_slide, slide = Slide(name, reference), Slide(name, other)
    width, height = np.minimum(slide.size, np.divide(reference_slide.size, scale).clip(1))
    slide.size = int(width), int(height)  # A level may be padded.
    coarsest_step = max(max(level.downsample) for level in reference.levels)
    side = round(_MAX_CONTENT_READ_PX * coarsest_step / scale)
    side = max(min(side, _CONTENT_WINDOW_PX), _MIN_CONTENT_WINDOW_PX)
    matches = []
    for point in _find_textured_points(slide, _CONTENT_WINDOW_COUNT):
        grid = _create_window_grid(slide, point, side, 1)
        reference_grid = replace(grid, x=grid.x * scale, y=grid.y * scale, step=scale)
        first, second = (
            cv2.blur(grey, (_BLOCK_PX, _BLOCK_PX))
            for grey in (_read_grey(slide, grid), _read_grey(reference_slide, reference_grid))
        )
        covariance = ((first - first.mean()) * (second - second.mean())).mean()
        is_correlated = covariance > _MIN_CORRELATION * first.std() * second.std()
        matches.append(is_correlated or np.abs(first - second).mean() < _MAX_FLAT_DIFFERENCE)
    return all(matches)
