"""Sampling the tiles for source-free adaptation, at the model's resolution."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from napari_srma.core.errors import InputError
from napari_srma.core.progress import Progress
from napari_srma.datasets.labelled_patches import Patch
from napari_srma.datasets.target_discovery import PatchDirectory
from napari_srma.datasets.tiling import split_into_squares
from napari_srma.datasets.unlabelled_tiles import BLOCK_PX, UnlabelledTiles
from napari_srma.inference.pipeline import SlideSource, create_map_grid
from napari_srma.models.spec import CELL_PX, ModelSpec
from napari_srma.slides.resolution import Resolution
from napari_srma.slides.slide import Slide
from napari_srma.training.sfda.settings import DEFAULT_MINUTES, AdaptSettings
from napari_srma.workflows.train.target_tiles import (
    find_targets,
    read_targets,
    sample_tissue_squares,
)

_PIXELS_PER_MINUTE, _PATCHES_PER_MINUTE, _SLIDES_PER_MINUTE = 2_500_000, 250, 5
_MIN_MINUTES, _MAX_MINUTES = 1, 20
"""The sample grows with the time budget, within this range."""
_MIN_TISSUE_TILE_PX, _MAX_TISSUE_TILE_PX = 96, 192

_ImageGroup = tuple[list[np.ndarray], bool]
"""The images of one target, and whether it is a slide."""


def _sample_patches(
    paths: list[Path], spec: ModelSpec, mpp: float | None, minutes: float, progress: Progress
) -> list[np.ndarray]:
    """Sample and order by hashes, so that directory names, which may be labels, have no effect."""
    progress.start_stage("Reading patches")
    images, remaining_pixels = [], minutes * _PIXELS_PER_MINUTE
    for path in sorted(paths, key=lambda path: hashlib.sha256(bytes(Path(path.name))).digest()):
        rgb = Patch(path).read_for_model(spec, mpp)
        # A greyscale image is a mask or blank.
        if np.ptp(rgb, axis=2).any() and min(rgb.shape[:2]) >= BLOCK_PX:
            images.append(rgb)
            remaining_pixels -= rgb.size / 3
        progress.advance(0)
        if remaining_pixels <= 0 or len(images) >= minutes * _PATCHES_PER_MINUTE:
            break
    if not images:
        raise InputError(
            f"{paths[0]} and the images with it have no colour, or are under {BLOCK_PX} px at "
            "the model's resolution. Give H&E patches, and check their µm per pixel."
        )
    return sorted(images, key=lambda rgb: (rgb.shape, hashlib.sha256(rgb.tobytes()).digest()))


def _sample_slide(
    slide: Slide, spec: ModelSpec, minutes: float, rng: np.random.Generator, progress: Progress
) -> list[np.ndarray]:
    if spec.mpp is None:
        raise InputError(
            "This model was trained on images of unknown resolution, so it cannot be scaled to "
            f"{slide.name}. Adapt it to a directory of patches, or train it with a resolution."
        )
    grid = create_map_grid(slide, spec)
    preferred_px = _MAX_TISSUE_TILE_PX if spec.segments_tissue else spec.patch_px
    slide_px = max(min(grid.shape) * CELL_PX // BLOCK_PX, 1) * BLOCK_PX
    side_px = min(preferred_px, slide_px)
    return sample_tissue_squares(
        slide,
        grid,
        side_cells=side_px // CELL_PX,
        side_px=side_px,
        max_count=math.ceil(minutes * _PIXELS_PER_MINUTE / side_px**2),
        rng=rng,
        progress=progress,
    )


def _split_to_common_size(groups: list[_ImageGroup]) -> list[_ImageGroup]:
    """Split into equal squares: a tissue model trains on whole tiles, which must stack."""
    min_side_px = min(min(rgb.shape[:2]) for images, _ in groups for rgb in images)
    side_px = min(max(min_side_px // BLOCK_PX * BLOCK_PX, _MIN_TISSUE_TILE_PX), _MAX_TISSUE_TILE_PX)
    return [
        ([square for rgb in images for square in split_into_squares(rgb, side_px)], is_slide)
        for images, is_slide in groups
    ]


def sample_tiles(
    targets: Sequence[SlideSource], spec: ModelSpec, settings: AdaptSettings, progress: Progress
) -> tuple[UnlabelledTiles, list[str]]:
    """Return as many tiles of `targets` as the time budget allows, and notes for the user."""
    sources = find_targets(targets)
    minutes = float(np.clip(settings.minutes or DEFAULT_MINUTES, _MIN_MINUTES, _MAX_MINUTES))
    rng, notes = np.random.default_rng(settings.seed), []
    max_source_count = round(minutes * _SLIDES_PER_MINUTE)
    if len(sources) > max_source_count:
        notes.append(
            f"The time budget allowed for {max_source_count} of the {len(sources)} slides, "
            "at random."
        )
        indices = sorted(rng.permutation(len(sources))[:max_source_count])
        sources = [sources[index] for index in indices]
    if settings.mpp is not None:
        Resolution.from_override(settings.mpp)  # Checks its range.
    elif any(isinstance(source, PatchDirectory) for source in sources):
        notes.append(
            f"No resolution was given, so each patch was resized to {spec.patch_px} px, "
            "the model's training size."
        )
    minutes_per_source = minutes / len(sources)

    def sample_target(target: Slide | PatchDirectory) -> _ImageGroup:
        if isinstance(target, Slide):
            return _sample_slide(target, spec, minutes_per_source, rng, progress), True
        paths = target.image_paths
        return _sample_patches(paths, spec, settings.mpp, minutes_per_source, progress), False

    groups, skip_notes = read_targets(sources, settings.mpp, sample_target)
    if spec.segments_tissue:
        groups = _split_to_common_size(groups)
    return UnlabelledTiles.from_groups(groups), notes + skip_notes
