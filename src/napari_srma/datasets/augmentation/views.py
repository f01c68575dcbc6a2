"""Training views for localisers, each cut from one patch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from napari_srma.datasets.augmentation.appearance import simulate_scanner, simulate_stain
from napari_srma.datasets.augmentation.colour import apply_wsol_jitter, convert_to_uint8_rgb
from napari_srma.datasets.augmentation.stain import sample_log_uniform
from napari_srma.datasets.patch_groups import OVERSAMPLING, PatchGroup, sample_patch_group

_PAPER_ZOOM = 256 / 224


@dataclass(frozen=True, kw_only=True)
class ViewBatch:
    """A batch of augmented views. A view has one region for each patch group that it shows."""

    rgb: Tensor
    """uint8 (batch, side, side, 3), on the training device."""
    targets: np.ndarray
    """The patches' target channel, as uint8 (batch, side, side)."""
    region_indices: np.ndarray
    """Each pixel's index into its view's `groups`, as uint8 (batch, side, side)."""
    groups: list[list[PatchGroup]]


def sample_rotated_crop(
    rng: np.random.Generator, image: np.ndarray, shape: tuple[int, int], scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the RGB and the target of a crop of `shape`, at a random position and angle.

    `scale` is the number of pixels of `image` per pixel of the crop.
    """
    angle = rng.uniform(0, 2 * math.pi)
    cos, sin = math.cos(angle), math.sin(angle)
    rotation = scale * np.array([[cos, -sin], [sin, cos]]) * np.array([rng.choice([-1, 1]), 1])
    size = np.array(image.shape[1::-1])
    span = math.sqrt(shape[0] * shape[1]) * scale
    centre = size / 2 + rng.uniform(-0.5, 0.5, 2) * np.maximum(size - span, size / 4)
    crop_to_image = np.column_stack([rotation, centre - rotation @ shape[::-1] / 2])

    def warp_image(interpolation: int) -> np.ndarray:
        flags = interpolation | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(
            image, crop_to_image, shape[::-1], flags=flags, borderMode=cv2.BORDER_REFLECT
        )

    return warp_image(cv2.INTER_LINEAR)[..., :3], warp_image(cv2.INTER_NEAREST)[..., 3]


def sample_scale(rng: np.random.Generator, group: PatchGroup) -> float:
    """Return a `scale` for `sample_rotated_crop` within the source's zoom range."""
    return OVERSAMPLING / sample_log_uniform(rng, *group.source.zoom)


def _sample_paper_crop(
    rng: np.random.Generator, image: np.ndarray, side_px: int
) -> tuple[np.ndarray, np.ndarray]:
    zoom = _PAPER_ZOOM / OVERSAMPLING
    size = [max(round(length * zoom), side_px) for length in image.shape[1::-1]]
    left, top = (rng.integers(length - side_px + 1) for length in size)
    row_step, column_step = rng.choice([-1, 1], 2)

    def crop_channels(channels: np.ndarray, interpolation: int) -> np.ndarray:
        resized = cv2.resize(channels, size, interpolation=interpolation)
        return resized[top : top + side_px, left : left + side_px][::row_step, ::column_step]

    rgb = crop_channels(image[..., :3], cv2.INTER_LINEAR)
    return rgb, crop_channels(image[..., 3], cv2.INTER_NEAREST_EXACT)


def _sample_patches(
    rng: np.random.Generator, groups: Sequence[PatchGroup], count: int
) -> list[tuple[PatchGroup, np.ndarray]]:
    sampled_groups = [sample_patch_group(rng, groups) for _ in range(count)]
    return [(group, group[int(rng.integers(len(group)))]) for group in sampled_groups]


def sample_crop_views(
    rng: np.random.Generator,
    groups: Sequence[PatchGroup],
    *,
    count: int,
    side_px: int,
    device: torch.device,
) -> ViewBatch:
    """Sample rotated crops, each with a simulated stain and scanner."""
    patches = _sample_patches(rng, groups, count)
    crops = [
        sample_rotated_crop(rng, image, (side_px, side_px), sample_scale(rng, group))
        for group, image in patches
    ]
    rgb, targets = map(np.stack, zip(*crops, strict=True))
    images = torch.from_numpy(rgb).to(device).permute(0, 3, 1, 2).contiguous().float()
    images = simulate_stain(images, rng, np.array([group.source.density for group, _ in patches]))
    return ViewBatch(
        rgb=convert_to_uint8_rgb(simulate_scanner(images, rng)),
        targets=targets,
        region_indices=np.zeros_like(targets),
        groups=[[group] for group, _ in patches],
    )


def sample_paper_views(
    rng: np.random.Generator,
    groups: Sequence[PatchGroup],
    *,
    count: int,
    side_px: int,
    device: torch.device,
) -> ViewBatch:
    """Sample the WSOL paper's views: enlarged by 256/224, cropped, flipped and colour-jittered."""
    patches = _sample_patches(rng, groups, count)
    crops = [_sample_paper_crop(rng, image, side_px) for _, image in patches]
    rgb, targets = map(np.stack, zip(*crops, strict=True))
    return ViewBatch(
        rgb=apply_wsol_jitter(torch.from_numpy(rgb).to(device), rng),
        targets=targets,
        region_indices=np.zeros_like(targets),
        groups=[[group] for group, _ in patches],
    )
