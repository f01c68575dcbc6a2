"""A slide's scores, accumulated tile by tile."""

import numpy as np

from napari_srma.core.grid import Box, Grid, Window


class ScoreAccumulator:
    """Holds uint8 `values` of shape `(channel_count, *grid.shape)`, and the masks of its cells."""

    def __init__(
        self, grid: Grid, region_mask: np.ndarray, tissue_mask: np.ndarray, channel_count: int
    ) -> None:
        self.grid = grid
        self.region_mask = region_mask.copy()
        self.tissue_mask = region_mask & tissue_mask
        self.values = np.zeros((channel_count, *grid.shape), np.uint8)
        self.feature_tiles: list[tuple[Window, np.ndarray]] = []
        self.unreadable_boxes: set[Box] = set()

    def add_scores(self, window: Window, scores: np.ndarray) -> None:
        """Copy `scores`, of shape `(channel, *window.shape)`, to the tissue cells of `window`."""
        destination = self.values[: len(scores), *window.slices]
        np.copyto(destination, scores, where=self.tissue_mask[window.slices])

    def add_features(self, window: Window, features: np.ndarray) -> None:
        """Store `features`, of shape `(feature, *window.shape)`, in channels-last order."""
        self.feature_tiles.append((window, features.transpose(1, 2, 0).copy()))

    def exclude_cells(self, mask: np.ndarray) -> None:
        """Remove the cells of the bool `mask` from both masks, and zero their scores."""
        self.region_mask[mask] = self.tissue_mask[mask] = False
        self.values[:, mask] = 0

    def exclude_unreadable_box(self, box: Box) -> Window:
        """Remove the cells that overlap `box` from both masks, and return their window."""
        window = self.grid.get_overlapping_window(box).clip_to(self.grid.window)
        self.unreadable_boxes.add(box)
        self.region_mask[window.slices] = self.tissue_mask[window.slices] = False
        self.values[:, *window.slices] = 0
        return window
