"""The engine that runs a patch classifier over a slide at a stride."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from napari_srma.core.grid import Grid, Window
from napari_srma.core.progress import Progress
from napari_srma.inference.engine import BaseEngine, FeatureSamples, ScoredTile
from napari_srma.slides.slide import Slide

if TYPE_CHECKING:
    from napari_srma.inference.predictors.patch import PatchPredictor

_SAMPLE_STRIDE = 6
"""One patch in the square of this is embedded a second time, for the quality check."""


class PatchEngine(BaseEngine["PatchPredictor"]):
    """Gives each `tissue_mask` cell the scores of the patch centred on it."""

    def __init__(
        self, slide: Slide, grid: Grid, predictor: "PatchPredictor", tissue_mask: np.ndarray
    ) -> None:
        cell_px, self._patch_px = predictor.spec.cell_px, predictor.spec.patch_px
        margin = math.ceil((self._patch_px - cell_px) / 2 / cell_px)
        super().__init__(slide, grid, predictor, cell_px=cell_px, margin=margin)
        self._tissue_mask = tissue_mask
        self._progress = Progress()

    def _get_context_window(self, tile: Window) -> Window:
        return tile.expand_by(self.margin)

    def stream_tiles(self, tiles: list[Window], progress: Progress) -> Iterator[ScoredTile]:
        self._progress = progress.create_silent_child()
        return super().stream_tiles(tiles, progress)

    def _cut_patches(self, rgb: np.ndarray, cells: np.ndarray) -> list[np.ndarray]:
        """Return the patch centred on each of `cells`, as (row, column) within the tile."""
        cell_px, patch_px = self._cell_px, self._patch_px
        corners = (cells + self.margin) * cell_px - (patch_px - cell_px) // 2
        return [rgb[top : top + patch_px, left : left + patch_px] for top, left in corners]

    def _predict_and_sample(
        self, tile: Window, rgb: np.ndarray
    ) -> tuple[np.ndarray, FeatureSamples | None]:
        scores = self._predict_tile(tile, rgb)
        cells = np.argwhere(self._tissue_mask[tile.slices])
        cells = cells[~((cells + tile[:2]) % _SAMPLE_STRIDE).any(axis=1)]
        if not len(cells):
            return scores, None
        patches = self._cut_patches(rgb, cells)
        embeddings = self._predictor.extract_features(patches, self._progress).numpy()
        return scores, FeatureSamples(cells + tile[:2], embeddings)

    def _predict_tile(self, tile: Window, rgb: np.ndarray) -> np.ndarray:
        tile_mask = self._tissue_mask[tile.slices]
        patches = self._cut_patches(rgb, np.argwhere(tile_mask))
        if not patches:  # Unreadable regions have removed every cell of this tile from the mask.
            return np.zeros((0, *tile.shape), np.uint8)
        patch_scores = self._predictor.predict_tile_scores(patches, self._progress)
        scores = np.zeros((patch_scores.shape[1], *tile.shape), np.uint8)
        scores[:, tile_mask] = patch_scores.T
        return scores
