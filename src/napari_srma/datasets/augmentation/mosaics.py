"""Synthetic slide regions for localisers, assembled from patches.

A network that has only seen padded patches fails on whole slides. Mosaics add what slides have:
wide areas, irregular borders between tissues, and edges against glass.
"""

import math
from collections.abc import Sequence

import cv2
import numpy as np
import torch

from napari_srma.core.grid import Window
from napari_srma.datasets.augmentation.appearance import simulate_scanner, simulate_stain
from napari_srma.datasets.augmentation.colour import convert_to_uint8_rgb
from napari_srma.datasets.augmentation.stain import sample_log_uniform
from napari_srma.datasets.augmentation.views import ViewBatch, sample_rotated_crop, sample_scale
from napari_srma.datasets.patch_groups import PatchGroup, sample_patch_group
from napari_srma.datasets.tiling import crop_random_square

_SIMILAR_PATCH_COUNT = 40
_SMALL_PATCH_RANGE_PX = (50, 90)
_REGION_COUNT_RANGE = (3, 18)


def _sample_partition(rng: np.random.Generator, side_px: int, region_count: int) -> np.ndarray:
    """Return a label image of about `region_count` regions with irregular borders."""
    size = (side_px // 2,) * 2
    displacements = cv2.resize(rng.normal(0, 4, (8, 8, 2)), size, interpolation=cv2.INTER_CUBIC)
    rows, columns = np.indices(size) + displacements.transpose(2, 0, 1)
    anisotropy = sample_log_uniform(rng, 0.2, 5)
    seed_rows, seed_columns = rng.uniform(0, size[0], (2, region_count, 1, 1))
    labels = ((rows - seed_rows) ** 2 + anisotropy * (columns - seed_columns) ** 2).argmin(axis=0)
    if rng.random() < 0.35:  # One disconnected region, as where glands invade stroma.
        noise = rng.normal(size=(rng.integers(5, 12),) * 2)
        field = cv2.resize(noise, size, interpolation=cv2.INTER_CUBIC)
        labels[field > rng.uniform(0.4, 1)] = region_count
    return labels.repeat(2, axis=0).repeat(2, axis=1)


def _sample_square(rng: np.random.Generator, image: np.ndarray, side_px: int) -> np.ndarray:
    return np.rot90(crop_random_square(rng, image, side_px), int(rng.integers(4)))


def _tile_similar_patches(
    rng: np.random.Generator, group: PatchGroup, side_px: float
) -> np.ndarray:
    """Tile about `side_px` with patches of similar colour, which mostly come from one slide."""
    first_index = int(rng.integers(len(group)))
    square_px = min(group[first_index].shape[:2])
    # Large patches are often cropped too, or seams would identify the classes with small patches.
    if rng.random() < 0.45:
        square_px = min(square_px, int(rng.integers(*_SMALL_PATCH_RANGE_PX)))
    column_count = math.ceil(side_px / square_px - 0.3)
    if column_count <= 1 or rng.random() < 0.3:
        return _sample_square(rng, group[first_index], square_px)
    distances = np.abs(group.mean_colours - group.mean_colours[first_index]).sum(axis=1)
    images = group.read_images(
        rng.choice(distances.argsort()[:_SIMILAR_PATCH_COUNT], column_count**2)
    )
    square_px = min(square_px, *(min(image.shape[:2]) for image in images))
    squares = np.array([_sample_square(rng, image, square_px) for image in images])
    grid = squares.reshape(column_count, column_count, square_px, square_px, 4)
    return np.concatenate(np.concatenate(grid, 1), 1)


def _restain_pixels(rng: np.random.Generator, pixels: np.ndarray, group: PatchGroup) -> np.ndarray:
    """Restain `pixels` (pixel, 3), repeated to fill the square that `simulate_stain` takes."""
    side = math.ceil(math.sqrt(len(pixels)))
    square = torch.from_numpy(np.resize(pixels, (side**2, 3)).T.astype(np.float32, order="C"))
    stained = simulate_stain(square.view(1, 3, side, side), rng, np.array([group.source.density]))
    return stained.view(3, -1).T[: len(pixels)].numpy()


def sample_mosaic_views(
    rng: np.random.Generator,
    groups: Sequence[PatchGroup],
    *,
    count: int,
    side_px: int,
    device: torch.device,
) -> ViewBatch:
    """Sample mosaics, with a simulated stain for each region and a scanner for each view."""
    rgb = np.empty((count, side_px, side_px, 3), np.float32)
    targets, region_indices = np.empty((2, count, side_px, side_px), np.uint8)
    groups_by_view: list[list[PatchGroup]] = [[] for _ in range(count)]
    for view_index, view_groups in enumerate(groups_by_view):
        region_count = round(sample_log_uniform(rng, *_REGION_COUNT_RANGE))
        partition = _sample_partition(rng, side_px, region_count)
        for region_index, value in enumerate(np.unique(partition)):
            window = Window.from_mask(partition == value)
            mask = partition[window.slices] == value
            group = sample_patch_group(rng, groups)
            scale = sample_scale(rng, group)
            tiled = _tile_similar_patches(rng, group, math.sqrt(window.size) * scale)
            crop, target = sample_rotated_crop(
                rng, np.ascontiguousarray(tiled), window.shape, scale
            )
            # With one stain per view, colour would identify a region's source and so its class.
            rgb[view_index][window.slices][mask] = _restain_pixels(rng, crop[mask], group)
            np.copyto(targets[view_index][window.slices], target, where=mask)
            region_indices[view_index][window.slices][mask] = region_index
            view_groups.append(group)
    images = torch.from_numpy(rgb).to(device).permute(0, 3, 1, 2).contiguous()
    return ViewBatch(
        rgb=convert_to_uint8_rgb(simulate_scanner(images, rng)),
        targets=targets,
        region_indices=region_indices,
        groups=groups_by_view,
    )
