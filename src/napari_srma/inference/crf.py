"""Smoothing a map with a conditional random field (mean field, Potts model)."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from napari_srma.core.grid import Window
from napari_srma.core.progress import Progress
from napari_srma.inference.tile_planning import plan_tiles
from napari_srma.models.devices import get_inference_thread_pool

_CPU_TILE_CELLS, _GPU_TILE_CELLS = 240, 480
_MIN_SCORE = 0.5
_DEFAULT_CELL_UM = 12.8


@dataclass(frozen=True)
class Crf:
    """Pairwise terms that decay with distance, in cells, and with colour difference.

    The weights are low enough for a confident strip of one cell to keep its class.
    """

    spatial_sigma: float = 1.5
    spatial_weight: float = 1.0
    bilateral_sigma: float = 4.0
    colour_sigma: float = 20.0
    bilateral_weight: float = 2.0
    iterations: int = 3
    offsets: tuple[int, ...] = (1, 3, 6)
    """Neighbours lie at these distances, in cells, in eight directions."""

    @classmethod
    def from_cell_size(cls, cell_um: float) -> Self:
        """Return the defaults over the same distances in µm, for cells of `cell_um`."""
        zoom = _DEFAULT_CELL_UM / cell_um
        return cls(
            spatial_sigma=cls.spatial_sigma * max(zoom, 1),
            bilateral_sigma=max(cls.bilateral_sigma * zoom, 1),
            offsets=tuple(sorted({max(round(offset * zoom), 1) for offset in cls.offsets})),
        )

    @property
    def radius(self) -> int:
        """The distance in cells beyond which a score cannot affect a marginal."""
        return self.iterations * max(self.offsets)

    def list_neighbour_offsets(self) -> list[tuple[int, int]]:
        directions = [(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x]
        return [(y * offset, x * offset) for offset in self.offsets for y, x in directions]

    def _compute_kernel(self, sigma: float, total_weight: float) -> list[float]:
        values = [
            math.exp(-(y * y + x * x) / (2 * sigma**2)) for y, x in self.list_neighbour_offsets()
        ]
        return [total_weight * value / sum(values) for value in values]

    def _shift_to_neighbours(self, planes: Tensor) -> list[Tensor]:
        """Return one zero-padded view of `planes` for each neighbour offset."""
        padding = max(self.offsets)
        padded = pad(planes, (padding,) * 4)
        centre = Window(0, 0, *planes.shape[1:]).shift_by(padding, padding)
        return [
            padded[:, *centre.shift_by(*offset).slices] for offset in self.list_neighbour_offsets()
        ]

    def compute_marginals(self, scores: Tensor, colours: Tensor) -> Tensor:
        """Return class probabilities. Both inputs are (channel, row, column), from 0 to 255.

        Cells whose scores are all 0 do not affect their neighbours.
        """
        pairwise_weights = []
        for neighbour_colours, spatial_weight, bilateral_weight in zip(
            self._shift_to_neighbours(colours),
            self._compute_kernel(self.spatial_sigma, self.spatial_weight),
            self._compute_kernel(self.bilateral_sigma, self.bilateral_weight),
            strict=True,
        ):
            squared_distance = (colours - neighbour_colours).square_().sum(0)
            similarity = squared_distance.div_(-2 * self.colour_sigma**2).exp_()
            pairwise_weights.append(similarity * bilateral_weight + spatial_weight)
        has_scores = scores.amax(dim=0) > 0
        unary = scores.clamp(min=_MIN_SCORE).log()
        marginals = unary.softmax(dim=0)
        for _ in range(self.iterations):
            logits = unary.clone()
            neighbours = self._shift_to_neighbours(marginals * has_scores)
            for weight, neighbour_marginals in zip(pairwise_weights, neighbours, strict=True):
                logits.addcmul_(neighbour_marginals, weight)
            marginals = logits.softmax(dim=0)
        return marginals

    def smooth_labels(
        self,
        scores: np.ndarray,
        colours: np.ndarray,
        tissue_mask: np.ndarray,
        device: torch.device,
        progress: Progress,
    ) -> np.ndarray:
        """Return the best class index in each cell of `tissue_mask`; others are arbitrary.

        `scores` is uint8 (class, row, column), and `colours` is uint8 (row, column, 3).
        """
        map_window = Window(0, 0, *tissue_mask.shape)
        is_cpu = device.type == "cpu"
        tiles = plan_tiles(
            tissue_mask, _CPU_TILE_CELLS if is_cpu else _GPU_TILE_CELLS, self.radius, None
        )
        progress.start_stage("Smoothing", len(tiles))
        class_indices = np.zeros(tissue_mask.shape, np.uint8)

        @torch.inference_mode()
        def smooth_tile(tile: Window) -> None:
            context = tile.expand_by(self.radius).clip_to(map_window)
            inputs = scores[:, *context.slices], colours[context.slices].transpose(2, 0, 1)
            marginals = self.compute_marginals(
                *(torch.from_numpy(planes.copy()).to(device).float() for planes in inputs)
            )
            tile_marginals = marginals[:, *tile.relative_to(context).slices]
            class_indices[tile.slices] = tile_marginals.max(dim=0).indices.cpu().numpy()

        map_tiles = get_inference_thread_pool().map if is_cpu else map
        for _ in map_tiles(smooth_tile, tiles):
            progress.advance()
        return class_indices
