"""Rotating and mirroring an image as its EXIF or TIFF `Orientation` tag says."""

import copy
from dataclasses import replace

import numpy as np

from napari_srma.core.grid import Grid
from napari_srma.core.slide_frame import OPERATIONS_BY_ORIENTATION
from napari_srma.slides.backends.base import Backend, PyramidLevel
from napari_srma.slides.resolution import Resolution
from napari_srma.slides.slide import Slide

_TILE_PX = 512


class _OrientedBackend(Backend):
    def __init__(self, backend: Backend, orientation: int) -> None:
        *self._reversed_axes, is_transposed = OPERATIONS_BY_ORIENTATION[orientation]
        self._axis_step = -1 if is_transposed else 1
        self.format, self.objective = backend.format, backend.objective
        self.icc_profile, self.orientation = backend.icc_profile, orientation
        pixel_scale = self._transpose(backend.resolution.pixel_scale)
        self.resolution = replace(backend.resolution, pixel_scale=pixel_scale)
        stored = copy.copy(backend)  # The outer slide applies the pixel shape and the profile.
        stored.resolution, stored.icc_profile = Resolution(), None
        self._stored = Slide("The image", stored)
        steps = sorted({round(max(level.downsample)) for level in backend.levels})
        self.levels = [
            PyramidLevel(
                self._transpose(Grid.from_slide_size(self._stored.size, step).shape[::-1]),
                (_TILE_PX, _TILE_PX),
                (step, step),
            )
            for step in steps
        ]

    def _transpose[T](self, pair: tuple[T, T]) -> tuple[T, T]:
        first, second = pair[:: self._axis_step]
        return first, second

    def read_tile(self, level: int, column: int, row: int) -> np.ndarray:
        step = self.levels[level].downsample[0]
        start = np.multiply(self._transpose((column, row)), _TILE_PX)
        size = np.minimum(self._transpose(self.levels[level].size) - start, _TILE_PX)
        mirrored_start = self._stored.size - (start + size) * step
        x, y = np.where(self._reversed_axes, mirrored_start, start * step).tolist()
        unreadable: list = []
        rgb = self._stored.read(Grid(x, y, step, (int(size[1]), int(size[0]))), unreadable)
        if unreadable:
            raise ValueError(f"The stored tiles at {unreadable} are corrupt.")
        x_step, y_step = (-1 if is_reversed else 1 for is_reversed in self._reversed_axes)
        return rgb[::y_step, ::x_step].transpose(*self._transpose((0, 1)), 2)


def apply_orientation(backend: Backend, orientation: int | None) -> Backend:
    if orientation in OPERATIONS_BY_ORIENTATION:
        return _OrientedBackend(backend, orientation)
    return backend
