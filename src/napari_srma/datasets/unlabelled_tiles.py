"""The target data of adaptation: tiles, and the slide or directory that each came from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from napari_srma.datasets.image_dataset import ImageDataset

BLOCK_PX = 32
"""The side of the square that counts as one sample when a tissue model is adapted."""
_CROP_ALIGNMENT_PX = 16
"""Crops start at multiples of this, so that every network's maps can be cropped to match."""


@dataclass(frozen=True)
class TileGroup:
    """The tiles `UnlabelledTiles.images[span]`, which share a stain."""

    span: slice
    is_slide: bool
    """If false, the tiles are patches from a directory, which each show one class."""


@dataclass(eq=False, kw_only=True)
class UnlabelledTiles(ImageDataset):
    groups: list[TileGroup]

    @classmethod
    def from_groups(cls, groups: Sequence[tuple[list[np.ndarray], bool]]) -> Self:
        """Concatenate `groups`, each a pair of `(images, is_slide)`."""
        tiles = cls([], groups=[])
        for images, is_slide in groups:
            tiles.groups.append(TileGroup(slice(len(tiles), len(tiles) + len(images)), is_slide))
            tiles.images += images
        return tiles

    @property
    def pixel_count(self) -> int:
        return sum(rgb.shape[0] * rgb.shape[1] for rgb in self.images)

    @property
    def min_side_px(self) -> int:
        return min(min(rgb.shape[:2]) for rgb in self.images)


def sample_aligned_crop(
    rng: np.random.Generator, side_px: int, rgb: np.ndarray, *maps: np.ndarray
) -> list[np.ndarray]:
    """Crop, flip and transpose `rgb` and its `maps` (..., row, column) in the same random way.

    A map of one cell applies to the whole tile, and is returned unchanged.
    """
    height, width = rgb.shape[:2]
    top, left = (
        _CROP_ALIGNMENT_PX * rng.integers((length - side_px) // _CROP_ALIGNMENT_PX + 1)
        for length in (height, width)
    )
    row_step, column_step = rng.choice([-1, 1], 2)
    is_transposed = rng.random() < 0.5

    def crop_planes(planes: np.ndarray) -> np.ndarray:
        if planes.shape[-2:] == (1, 1):
            return planes
        row, column, side = np.array([top, left, side_px]) * planes.shape[-2] // height
        crop = planes[..., row : row + side, column : column + side][..., ::row_step, ::column_step]
        return crop.swapaxes(-1, -2) if is_transposed else crop

    rgb_crop = np.ascontiguousarray(crop_planes(rgb.transpose(2, 0, 1)).transpose(1, 2, 0))
    return [rgb_crop, *map(crop_planes, maps)]
