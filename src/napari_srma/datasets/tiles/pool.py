"""A bounded sample of tiles on the training device, from which views are cut."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from napari_srma.core.progress import Progress
from napari_srma.datasets.augmentation.appearance import (
    simulate_clear_cytoplasm,
    simulate_pigment,
    simulate_scanner,
    simulate_stain,
    simulate_thick_section,
)
from napari_srma.datasets.augmentation.geometry import draw_mosaic_masks, draw_sampling_grids
from napari_srma.datasets.tiles.cache import (
    LABELS_PER_CELL,
    SMALL_REGION_FLAG,
    TILE_CELLS,
    TILE_LABELS,
    TILE_PX,
)
from napari_srma.datasets.tiles.glass import detect_glass, relabel_glass
from napari_srma.datasets.tiles.sampler import SMALL_REGION_WEIGHT, TileSampler
from napari_srma.models.spec import CELL_PX
from napari_srma.slides.slide import get_reader_thread_count

_GLASS_VALUE = 243
_CHUNK_TILES = 64
_CENTRES_PER_REGION = 32


@dataclass(frozen=True, kw_only=True)
class Views:
    """A batch of augmented views, and their labels for each map cell."""

    rgb: Tensor
    """uint8 (batch, height, width, 3)."""
    allowed: Tensor
    """bool (batch, class, row, column). Unlabelled cells allow every class, ignored ones none."""
    cell_weights: Tensor
    """float (batch, row, column)."""
    targets: Tensor
    """The teacher's probabilities (batch, class, row, column); 0 where it has not been run."""


class TilePool:
    """The tiles of the regions `region_indices` of `sampler`, decoded on `device`."""

    def __init__(
        self,
        sampler: TileSampler,
        region_indices: np.ndarray,
        device: torch.device,
        progress: Progress,
    ) -> None:
        self._sampler, self._device, self._progress = sampler, device, progress
        self._regions = sampler.regions[region_indices]
        self._region_indices = region_indices
        keys, self._region_tiles = np.unique(
            self._regions[["tile_set", "tile"]], return_inverse=True
        )
        self._tile_sets = [sampler.tile_sets[index] for index in keys["tile_set"]]
        self._set_indices = torch.tensor(keys["tile_set"].astype(np.int64), device=device)
        self._label_tables = torch.tensor(np.array(sampler.label_tables), device=device)
        self._pixels = torch.empty(
            (len(keys), TILE_PX, TILE_PX, 3), dtype=torch.uint8, device=device
        )
        self._labels = self._pixels.new_empty((len(keys), TILE_LABELS, TILE_LABELS))
        self._glass_levels = self._pixels.new_empty((len(keys), 1, TILE_CELLS, TILE_CELLS))
        target_shape = len(keys), self._label_tables.shape[-1], TILE_CELLS, TILE_CELLS
        self._targets = torch.zeros(target_shape, dtype=torch.float16, device=device)
        self._errors = torch.zeros((len(keys), TILE_CELLS, TILE_CELLS), device=device)
        self._centres = np.empty((len(region_indices), _CENTRES_PER_REGION, 2))
        self._probabilities = np.empty(len(region_indices))
        self._read_tiles(keys.tolist())

    def _read_tile(self, key: tuple[int, int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        set_index, tile_index = key
        rgb, values = self._sampler.tile_sets[set_index].read_tile(tile_index)
        is_ignored = ~self._sampler.label_tables[set_index].any(axis=1)[values]
        if is_ignored.any():
            scale = TILE_PX // TILE_LABELS
            rgb[is_ignored.repeat(scale, axis=0).repeat(scale, axis=1)] = _GLASS_VALUE
        return rgb, values, detect_glass(rgb)

    def _read_tiles(self, keys: list[tuple[int, int]]) -> None:
        with ThreadPoolExecutor(get_reader_thread_count(), "training-tiles") as executor:
            for start in range(0, len(keys), 4 * _CHUNK_TILES):
                tiles = executor.map(self._read_tile, keys[start : start + 4 * _CHUNK_TILES])
                for index, (rgb, values, glass_levels) in enumerate(tiles, start):
                    self._pixels[index] = torch.from_numpy(rgb)
                    self._labels[index] = torch.from_numpy(values)
                    self._glass_levels[index] = torch.from_numpy(glass_levels)
                    self._progress.advance(0)

    def _look_up_labels(self, tiles: Tensor, values: Tensor, glass_levels: Tensor) -> Tensor:
        """Return the allowed classes (batch, class, row, column) of the label `values`."""
        set_indices = self._set_indices[tiles][:, None, None]
        allowed = self._label_tables[set_indices, values.long()].permute(0, 3, 1, 2)
        return relabel_glass(allowed, glass_levels, self._sampler.classes)

    @torch.no_grad()
    def apply_teacher(self, predict: Callable[[Tensor], Tensor]) -> None:
        """Store targets and errors for the tiles of slides.

        `predict` maps uint8 RGB (batch, height, width, 3) to probabilities for each map cell.
        """
        slide_tiles = [index for index, x in enumerate(self._tile_sets) if x.is_slide]
        chunk_size = 2 if self._device.type == "cpu" else _CHUNK_TILES
        for chunk in batched(slide_tiles, chunk_size):
            tiles = torch.tensor(chunk, device=self._device)
            pixels = self._pixels[tiles].permute(0, 3, 1, 2).float()
            side = TILE_CELLS * CELL_PX
            pixels = functional.interpolate(pixels, side, mode="bicubic", antialias=True)
            probabilities = predict(pixels.clamp(0, 255).round().byte().permute(0, 2, 3, 1))
            values = self._labels[tiles, ::LABELS_PER_CELL, ::LABELS_PER_CELL]
            allowed = self._look_up_labels(tiles, values, self._glass_levels[tiles])
            self._errors[tiles] = (probabilities * ~allowed).sum(dim=1)
            self._targets[tiles] = probabilities.half()
            self._progress.advance(0)

    def draw_centres(self, rng: np.random.Generator, previous_errors: np.ndarray) -> np.ndarray:
        """Choose view centres in each region, more of them where the teacher is wrong.

        `previous_errors` are those of all regions when these were drawn. Returns them updated.
        """
        errors = previous_errors.copy()
        for start in range(0, len(self._regions), 16 * _CHUNK_TILES):
            chunk = slice(start, start + 16 * _CHUNK_TILES)
            regions = self._regions[chunk]
            tiles, values, floors = (
                torch.tensor(np.ascontiguousarray(array), device=self._device)
                for array in (
                    self._region_tiles[chunk],
                    regions["label_value"],
                    regions["error_floor"],
                )
            )
            is_in_region = (self._labels[tiles] == values[:, None, None]).float()
            coverage = functional.avg_pool2d(is_in_region, LABELS_PER_CELL).flatten(1)
            cell_errors = self._errors[tiles].flatten(1)
            mean_errors = (coverage * cell_errors).sum(dim=1) / coverage.sum(dim=1)
            errors[self._region_indices[chunk]] = mean_errors.cpu().numpy()
            cumulative = (coverage * (floors[:, None] + cell_errors)).cumsum(dim=1)
            fractions = cumulative.new_tensor(rng.uniform(1e-4, 1, self._centres[chunk].shape[:2]))
            cells = torch.searchsorted(cumulative, fractions * cumulative[:, -1:]).cpu().numpy()
            self._centres[chunk] = np.dstack(np.divmod(cells, TILE_CELLS)[::-1]) + 0.5
        floors = self._regions["error_floor"]
        weights = (floors + errors[self._region_indices]) / (
            floors + previous_errors[self._region_indices]
        )
        self._probabilities = self._sampler.normalise_weights(self._region_indices, weights)
        return errors

    def _find_tumour(self, allowed: Tensor, targets: Tensor) -> Tensor:
        """Return a mask (batch, 1, row, column) of tumour, by label or else by the teacher."""
        is_tumour = allowed.new_tensor([code == "TUM" for code in self._sampler.classes.codes])
        is_certain = allowed.sum(dim=1, keepdim=True) == 1
        is_likely = allowed & (is_certain | (targets > 0.5))
        return (is_likely & is_tumour[:, None, None]).any(dim=1, keepdim=True)

    @torch.no_grad()
    def draw_views(
        self, rng: np.random.Generator, count: int, side_px: int, *, changes_appearance: bool = True
    ) -> Views:
        """Cut `count` rotated views of `side_px`, some joined in pairs as mosaics."""
        slots = rng.choice(len(self._regions), count, p=self._probabilities)
        sources = [self._tile_sets[index].source for index in self._region_tiles[slots]]
        tiles = torch.tensor(self._region_tiles[slots], device=self._device)
        pixel_grids, cell_grids = draw_sampling_grids(
            rng,
            centres=self._centres[slots, rng.integers(_CENTRES_PER_REGION, size=count)],
            zoom_ranges=np.array([source.zoom for source in sources]),
            side_px=side_px,
            device=self._device,
        )

        def resample_planes(planes: Tensor, grids: Tensor, mode: str) -> Tensor:
            return functional.grid_sample(planes.float(), grids, mode, "reflection", False)

        rgb = resample_planes(self._pixels[tiles].permute(0, 3, 1, 2), pixel_grids, "bilinear")
        values = resample_planes(self._labels[tiles, None], cell_grids, "nearest")
        glass_levels = resample_planes(self._glass_levels[tiles], cell_grids, "nearest")
        allowed = self._look_up_labels(tiles, values[:, 0], glass_levels)
        cell_weights = torch.where(values >= SMALL_REGION_FLAG, SMALL_REGION_WEIGHT, 1.0)
        targets = resample_planes(self._targets[tiles], cell_grids, "bilinear")
        if changes_appearance:
            rgb = simulate_clear_cytoplasm(rgb, rng, self._find_tumour(allowed, targets))
            # Each view gets its own stain before mixing, or colour would reveal its class.
            rgb = simulate_stain(rgb, rng, np.array([source.density for source in sources]))
            rgb = simulate_thick_section(rgb, rng)

        partners, pixel_masks = draw_mosaic_masks(rng, count, side_px, self._device)
        cell_masks = pixel_masks[..., CELL_PX // 2 :: CELL_PX, CELL_PX // 2 :: CELL_PX]
        rgb = torch.where(pixel_masks, rgb[partners], rgb)
        if changes_appearance:
            rgb = simulate_scanner(simulate_pigment(rgb, rng), rng)
        allowed, cell_weights, targets = (
            torch.where(cell_masks, planes[partners], planes)
            for planes in (allowed, cell_weights, targets)
        )
        return Views(
            rgb=rgb.round().byte().permute(0, 2, 3, 1).contiguous(),
            allowed=allowed,
            cell_weights=cell_weights[:, 0],
            targets=targets,
        )
