"""A model's embeddings of a slide's tiles and of its source patches."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from napari_srma.core.classes import ClassSet, TissueClass
from napari_srma.core.grid import Grid
from napari_srma.core.label_sets import parse_label


def _get_primary_class_name(label: str) -> str:
    """Return the first class name in `label`, or `label` itself if it is negated."""
    names, is_negated = parse_label(label)
    return label if is_negated else names[0]


@dataclass(frozen=True)
class EmbeddedPoints:
    """Embeddings and their labels, one row for each point."""

    vectors: np.ndarray
    """Unit vectors, shape `(point_count, feature_count)`."""
    labels: np.ndarray
    """Class codes, or the directory names of source patches, shape `(point_count,)`."""


@dataclass(frozen=True)
class Embedding:
    """The embeddings of a slide's tiles (the cells of `grid`) and of source patches."""

    model: str
    classes: ClassSet
    grid: Grid
    tissue_mask: np.ndarray
    """bool, shape `grid.shape`. `slide` has a row for each true cell, in row-major order."""
    slide: EmbeddedPoints
    source: EmbeddedPoints
    """The patches of the source directory, or else the model's stored training sample."""
    thumbnails: list[np.ndarray]
    """One image for each row of `source`; empty without a source directory."""
    novelty: np.ndarray | None
    """Shape `grid.shape`: above 1, tissue is unlike the training data. None if unavailable."""
    plotted_indices: np.ndarray
    """The indices of the rows of `slide` that `plot` includes."""
    plot: np.ndarray
    """t-SNE coordinates, shape `(count, 2)`: the plotted rows, then all rows of `source`."""

    @property
    def novel_fraction(self) -> float | None:
        return None if self.novelty is None else float((self.novelty[self.tissue_mask] > 1).mean())

    @cached_property
    def all_classes(self) -> ClassSet:
        """The model's classes, followed by those that only the source has."""
        names = map(_get_primary_class_name, sorted(set(self.source.labels)))
        return ClassSet.from_names([*self.classes.codes, *names])

    def get_class(self, label: str) -> TissueClass:
        find_class = self.all_classes.find_class
        tissue_class = find_class(label) or find_class(_get_primary_class_name(label))
        assert tissue_class
        return tissue_class

    def get_tile_centre(self, row_index: int) -> tuple[float, float]:
        """Return the slide (x, y) of the centre of the tile at `row_index` in `slide`."""
        x, y = self.grid.to_slide(np.argwhere(self.tissue_mask)[row_index, ::-1] + 0.5)
        return float(x), float(y)

    def find_row_index(self, x: float, y: float) -> int | None:
        """Return the row of `slide` for the tile at slide (x, y), or None outside the tissue."""
        column, row = np.floor(self.grid.to_cells(np.array([x, y]))).astype(int)
        rows, columns = self.grid.shape
        if not (0 <= row < rows and 0 <= column < columns and self.tissue_mask[row, column]):
            return None
        return int(np.count_nonzero(self.tissue_mask.flat[: row * columns + column]))

    def similarity(self, vector: np.ndarray) -> np.ndarray:
        """Return float32 of `grid.shape`: 1 for tiles equal to `vector`, 0 up to the median."""
        cosines = self.slide.vectors @ vector
        median = np.median(cosines)
        similarities = np.zeros(self.grid.shape, np.float32)
        scaled_cosines = (cosines - median) / max(1 - median, 1e-6)
        similarities[self.tissue_mask] = scaled_cosines.clip(0, 1) ** 3
        return similarities

    def find_nearest_sources(self, vector: np.ndarray, count: int) -> np.ndarray:
        return np.argsort(-(self.source.vectors @ vector))[:count]
