"""The labels that a user painted, stored independently of any prediction."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from napari_srma.core.classes import NOT_ANALYSED, ClassSet
from napari_srma.core.grid import Grid
from napari_srma.core.slide_frame import OPERATIONS_BY_ORIENTATION, SlideFrame

UNCORRECTED, EXCLUDED = 0, 255


def merge_class_sets(classes: ClassSet, other_classes: ClassSet) -> ClassSet:
    """Append to `classes` those of `other_classes` that it lacks."""
    added = [other for other in other_classes if not classes.find_class(other.code)]
    return ClassSet((*classes, *added))


@dataclass(frozen=True)
class Corrections:
    """Painted labels on a grid. The object is false if nothing is painted."""

    grid: Grid
    classes: ClassSet
    values: np.ndarray
    """uint8, shape `grid.shape`: `UNCORRECTED`, a class's label value, or `EXCLUDED`."""
    is_in_file_frame: bool = False
    """Whether `grid` is in the file's pixels, not rotated or stretched, as in version 0.4.0."""

    @classmethod
    def create_empty(cls, grid: Grid, classes: ClassSet) -> Self:
        return cls(grid, classes, np.zeros(grid.shape, np.uint8))

    def __bool__(self) -> bool:
        return bool(self.values.any())

    @property
    def painted_classes(self) -> ClassSet:
        """The classes that occur in `values`."""
        painted_values = set(np.unique(self.values[self.values > 0]))
        by_value = self.classes.get_classes_by_value()
        return ClassSet(tuple(by_value[value] for value in by_value if value in painted_values))

    def resample_to_grid(self, grid: Grid, classes: ClassSet) -> Self:
        """Resample to `grid` and relabel for `classes`, appending any missing painted class."""
        classes = merge_class_sets(classes, self.painted_classes)
        lookup_table = np.zeros(256, np.uint8)
        lookup_table[EXCLUDED] = EXCLUDED
        for value, tissue_class in self.classes.get_classes_by_value().items():
            if matching_class := classes.find_class(tissue_class.code):
                lookup_table[value] = classes.get_label_value(matching_class.code)
        # Both grids are in slide pixels, so a change of `mpp` does not shift the corrections.
        rows, columns = self.grid.get_nearest_indices(grid)
        values = lookup_table[self.values[rows[:, 0]][:, columns[0]]]
        return replace(self, grid=grid, classes=classes, values=values)

    def convert_to_frame(self, frame: SlideFrame) -> Self:
        """Rotate, mirror and stretch corrections in the file's frame, as the slide's pixels are."""
        if not self.is_in_file_frame or (frame.orientation, frame.pixel_scale) == (1, (1, 1)):
            return replace(self, is_in_file_frame=False)
        *are_reversed, is_transposed = OPERATIONS_BY_ORIENTATION.get(frame.orientation, [False] * 3)
        grid = Grid.from_slide_size(frame.slide_size, self.grid.step, self.grid.mpp)
        axes = list(zip(grid.get_cell_centres(), frame.slide_size, frame.pixel_scale, strict=True))
        x, y = (
            (length - centres if is_reversed else centres) / scale
            for (centres, length, scale), is_reversed in zip(
                axes[::-1] if is_transposed else axes, are_reversed, strict=True
            )
        )
        rows = ((y - self.grid.y) // grid.step).astype(int).clip(0, self.grid.shape[0] - 1)
        columns = ((x - self.grid.x) // grid.step).astype(int).clip(0, self.grid.shape[1] - 1)
        return type(self)(grid, self.classes, self.values[rows, columns])

    def apply_to_labels(self, predicted: np.ndarray) -> np.ndarray:
        """Return `predicted` (uint8, `grid.shape`) with its analysed cells corrected."""
        labels = np.where(self.values == EXCLUDED, np.uint8(NOT_ANALYSED), self.values)
        return np.where((self.values > 0) & (predicted != NOT_ANALYSED), labels, predicted)

    def apply_change(self, before: "Corrections", after: "Corrections") -> Self:
        """Apply the cells that differ between `before` and `after`, on the finer grid."""
        grid = min(after.grid, self.grid, key=lambda grid: grid.step)
        current = self.resample_to_grid(grid, merge_class_sets(after.classes, before.classes))
        old_values = before.resample_to_grid(grid, current.classes).values
        new_values = after.resample_to_grid(grid, current.classes).values
        return replace(
            current,
            values=np.where(old_values != new_values, new_values, current.values),
            is_in_file_frame=(self or after).is_in_file_frame,
        )

    def contains(self, other: "Corrections") -> bool:
        """Return whether every painted cell of `other` has the same class in this object."""
        own = self.resample_to_grid(other.grid, other.classes)
        return bool(((other.values == UNCORRECTED) | (other.values == own.values)).all())

    def merge_corrections(self, newer: "Corrections") -> Self:
        """Combine with `newer`, which takes precedence where both are painted."""
        return self.apply_change(Corrections.create_empty(newer.grid, newer.classes), newer)
