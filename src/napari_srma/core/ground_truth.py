"""Ground truth, independent of its file format."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from napari_srma.core.grid import Grid
from napari_srma.core.slide_frame import CoordinateOrigin, SlideFrame

UNANNOTATED = 0
MASK_FOREGROUND, MASK_BACKGROUND = "mask foreground", "mask background"


@dataclass(frozen=True)
class GroundTruthMap:
    """Ground truth sampled on a grid, with `notes` for the user about how it was read."""

    grid: Grid
    names: tuple[str, ...]
    values: np.ndarray
    """Integers of shape `grid.shape`: a 1-based index into `names`, or `UNANNOTATED`."""
    notes: tuple[str, ...] = ()
    foreground_value: str = "1"
    """The pixel value that `MASK_FOREGROUND` has in a binary mask."""
    skipped_count: int = 0
    """The number of objects in the file that are not in `values`, such as cells and lines."""

    def compute_areas_mm2(self) -> dict[str, float]:
        cell_counts = np.bincount(
            self.values[self.values != UNANNOTATED], minlength=len(self.names) + 1
        )
        areas = dict.fromkeys(self.names, 0.0)
        for name, count in zip(self.names, cell_counts[1:].tolist(), strict=True):
            areas[name] += count * self.grid.cell_mm2
        return areas


class GroundTruth(Protocol):
    @property
    def source(self) -> str: ...

    def sample_on_grid(
        self, frame: SlideFrame, grid: Grid, origin: CoordinateOrigin | None
    ) -> GroundTruthMap:
        """Sample at each cell centre. `origin` overrides the format's default origin."""
