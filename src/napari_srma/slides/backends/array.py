"""Slides held in arrays: numpy, zarr, dask, or another plugin's layer."""

import copy
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from napari_srma.core.errors import InputError
from napari_srma.slides.backends.base import NotColourError, PyramidLevel, compute_downsample
from napari_srma.slides.backends.pixel_format import PixelFormat, SampleBackend

_TILE_PX = 1024


class ArrayBackend(SampleBackend):
    format = "array"

    def __init__(
        self,
        name: Path | str,
        pyramid: Sequence[Any],
        axes: str = "YXC",
        plane: Mapping[str, int] | None = None,
    ) -> None:
        """`axes` has a letter for each dimension: Y, X, C for colour, and any others.

        `plane` gives the index on each other axis that is longer than 1.
        """
        shape = pyramid[0].shape
        self._lengths = lengths = dict(zip(axes, shape, strict=False))
        self._plane = plane or {}
        channel_count = lengths.get("C", 1)
        if channel_count not in (3, 4):
            raise NotColourError.from_channel_count(name, channel_count)
        if len(shape) != len(axes) or any(
            length > 1 and axis not in {*"YXC", *self._plane} for axis, length in lengths.items()
        ):
            raise InputError(f"{name} is a stack of images {shape}. Export one plane of it.")
        if channel_count == 4 and axes[-1] != "C":  # Alpha is never stored as a separate plane.
            raise NotColourError(name, "4 channels")
        self._pyramid, self._axes = list(pyramid), axes
        sizes = [
            (array.shape[axes.index("X")], array.shape[axes.index("Y")]) for array in self._pyramid
        ]
        self.levels = self._stored_levels = [
            PyramidLevel(size, (_TILE_PX, _TILE_PX), compute_downsample(sizes[0], size))
            for size in sizes
        ]

    def remove_padding(self, downsamples: Sequence[tuple[float, float]]) -> None:
        """Crop each level that is larger than its stated (x, y) downsample implies."""
        self.levels = list(self._stored_levels)
        for index, (level, scales) in enumerate(zip(self._stored_levels, downsamples, strict=True)):
            width, height = map(math.ceil, np.divide(self.levels[0].size, scales))
            excess = np.subtract(level.size, (width, height))
            if excess.min() >= -1 and excess.max() > 1:
                size = min(width, level.size[0]), min(height, level.size[1])
                self.levels[index] = PyramidLevel(size, level.tile, scales)

    def copy_uncorrected(self) -> Self:
        """Return a copy that keeps any padding, and takes uint16 to have 16 bits."""
        backend = copy.copy(self)
        backend.levels = self._stored_levels
        if self._pyramid[0].dtype == np.uint16:
            backend.pixel_format = PixelFormat(white=2**16 - 1)
        return backend

    def read_samples(self, level: int, column: int, row: int) -> np.ndarray:
        array = self._pyramid[level]
        slices = {
            "Y": slice(row * _TILE_PX, (row + 1) * _TILE_PX),
            "X": slice(column * _TILE_PX, (column + 1) * _TILE_PX),
            "C": slice(None),
        }
        # A level may be downsampled along the other axes too.
        key = tuple(
            slices.get(axis, self._plane.get(axis, 0) * length // self._lengths[axis])
            for axis, length in zip(self._axes, array.shape, strict=True)
        )
        remaining_axes = [axis for axis in self._axes if axis in slices]
        return np.asarray(array[key]).transpose([remaining_axes.index(axis) for axis in "YXC"])
