"""The position of a raster on its slide.

Slide coordinates are (x, y) in full-resolution pixels from the top-left *corner* of the scanned
area, as in QuPath. Cells are indexed (row, column).
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in slide coordinates."""


class Window(NamedTuple):
    """A half-open rectangle of cell indices, which may extend beyond its grid."""

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def from_mask(cls, mask: np.ndarray) -> "Window":
        """Return the bounding window of the true cells. Raises `IndexError` if there are none."""
        rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
        return cls(int(rows[0]), int(columns[0]), int(rows[-1]) + 1, int(columns[-1]) + 1)

    @property
    def shape(self) -> tuple[int, int]:
        return max(self.bottom - self.top, 0), max(self.right - self.left, 0)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, slice]:
        rows, columns = self.shape
        return slice(self.top, self.top + rows), slice(self.left, self.left + columns)

    def expand_by(self, margin: int) -> "Window":
        return Window(
            self.top - margin, self.left - margin, self.bottom + margin, self.right + margin
        )

    def scale_by(self, factor: int) -> "Window":
        return Window(*(edge * factor for edge in self))

    def shift_by(self, rows: int, columns: int) -> "Window":
        return Window(
            self.top + rows, self.left + columns, self.bottom + rows, self.right + columns
        )

    def relative_to(self, outer: "Window") -> "Window":
        return self.shift_by(-outer.top, -outer.left)

    def clip_to(self, bounds: "Window") -> "Window":
        return Window(
            max(self.top, bounds.top),
            max(self.left, bounds.left),
            min(self.bottom, bounds.bottom),
            min(self.right, bounds.right),
        )

    def align_to(self, multiple: int) -> "Window":
        """Expand the window until every edge is divisible by `multiple`."""
        return Window(
            self.top - self.top % multiple,
            self.left - self.left % multiple,
            self.bottom + -self.bottom % multiple,
            self.right + -self.right % multiple,
        )

    def pad_to_multiple(self, multiple: int, bounds: "Window") -> "Window":
        """Expand within `bounds` until each side is divisible by `multiple` or fills `bounds`."""
        rows, columns = (
            min(length + -length % multiple, max_length)
            for length, max_length in zip(self.shape, bounds.shape, strict=True)
        )
        top, left = min(self.top, bounds.bottom - rows), min(self.left, bounds.right - columns)
        return Window(top, left, top + rows, left + columns)

    def split_into_tiles(self, max_side: int) -> list["Window"]:
        """Split into near-equal tiles of at most `max_side` cells a side, in row-major order."""

        def split_range(start: int, length: int) -> list[tuple[int, int]]:
            edges = np.linspace(start, start + length, math.ceil(length / max_side) + 1)
            return list(pairwise(round(edge) for edge in edges))

        return [
            Window(top, left, bottom, right)
            for top, bottom in split_range(self.top, self.shape[0])
            for left, right in split_range(self.left, self.shape[1])
        ]

    def split_into_quadrants(self) -> list["Window"]:
        return self.split_into_tiles(math.ceil(max(self.shape) / 2))


@dataclass(frozen=True)
class Grid:
    """A raster of square cells (map pixels) with its top-left corner at slide position (x, y)."""

    x: float
    y: float
    step: float
    """Full-resolution pixels per cell."""
    shape: tuple[int, int]
    """(rows, columns)."""
    mpp: float = math.nan
    """µm per full-resolution pixel, or NaN if unknown."""

    @classmethod
    def from_slide_size(cls, size: tuple[int, int], step: float, mpp: float = math.nan) -> "Grid":
        """Create the grid whose cell centres lie on a slide of `size` (width, height) pixels."""
        width, height = size
        return cls(0, 0, step, (max(round(height / step), 1), max(round(width / step), 1)), mpp)

    @classmethod
    def from_max_side(cls, size: tuple[int, int], max_side: int) -> "Grid":
        """Cover a slide of `size` with at most `max_side` cells a side, and `step` ≥ 1."""
        return cls.from_slide_size(size, max(max(size) / max_side, 1))

    @property
    def window(self) -> Window:
        return Window(0, 0, *self.shape)

    @property
    def cell_um(self) -> float:
        """The side length of a cell in µm."""
        return self.step * self.mpp

    @property
    def cell_mm2(self) -> float:
        return (self.cell_um / 1000) ** 2

    @property
    def box(self) -> Box:
        rows, columns = self.shape
        return self.x, self.y, self.x + columns * self.step, self.y + rows * self.step

    @property
    def napari_offset(self) -> tuple[float, float]:
        """The first cell's (row, column) in napari, whose origin is a pixel's *centre*."""
        shift = (self.step - 1) / 2
        return self.y + shift, self.x + shift

    @staticmethod
    def from_napari(rows_columns: np.ndarray) -> np.ndarray:
        """Convert `(..., 2)` points from an image layer's (row, column) to slide (x, y)."""
        return np.asarray(rows_columns)[..., ::-1] + 0.5

    def crop_to_window(self, window: Window) -> "Grid":
        x, y = self.x + window.left * self.step, self.y + window.top * self.step
        return replace(self, x=x, y=y, shape=window.shape)

    def resize_to_side(self, side: int) -> "Grid":
        """Return a grid over the same area whose longer side has `side` cells."""
        scale = side / max(self.shape)
        rows, columns = (max(round(length * scale), 1) for length in self.shape)
        return replace(self, step=self.step / scale, shape=(rows, columns))

    def subdivide_cells(self, factor: int) -> "Grid":
        """Return a grid over the same area with each cell split into `factor` × `factor`."""
        return replace(self, step=self.step / factor, shape=self.window.scale_by(factor).shape)

    def get_overlapping_window(self, box: Box) -> Window:
        """Return the window of the cells that overlap `box`, not clipped to the grid."""
        # Rounding keeps an edge that lies on a cell border out of the next cell.
        left, top, right, bottom = np.round((np.array(box) - (self.x, self.y) * 2) / self.step, 6)
        return Window(math.floor(top), math.floor(left), math.ceil(bottom), math.ceil(right))

    def to_slide(self, columns_rows: np.ndarray) -> np.ndarray:
        """Convert `(..., 2)` points from (column, row) at the grid's corner to slide (x, y)."""
        return columns_rows * self.step + (self.x, self.y)

    def to_cells(self, points: np.ndarray) -> np.ndarray:
        """Convert `(..., 2)` points from slide (x, y) to fractional (column, row)."""
        return (points - (self.x, self.y)) / self.step

    def get_cell_centres(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the centres' slide x, shape `(1, columns)`, and y, shape `(rows, 1)`."""
        rows, columns = np.ogrid[: self.shape[0], : self.shape[1]]
        return self.x + (columns + 0.5) * self.step, self.y + (rows + 0.5) * self.step

    def get_nearest_indices(self, other: "Grid") -> tuple[np.ndarray, np.ndarray]:
        """Return this grid's rows and columns nearest to `other`'s centres, shaped to broadcast."""
        x, y = other.get_cell_centres()
        rows = ((y - self.y) // self.step).astype(int).clip(0, self.shape[0] - 1)
        columns = ((x - self.x) // self.step).astype(int).clip(0, self.shape[1] - 1)
        return rows, columns
