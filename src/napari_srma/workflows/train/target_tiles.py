"""Reading unlabelled targets, which are slides, slide directories and patch directories."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from napari_srma.core.errors import InputError
from napari_srma.core.grid import Box, Grid, Window
from napari_srma.core.progress import Progress
from napari_srma.datasets.target_discovery import (
    DiscoveredSlide,
    PatchDirectory,
    expand_target_directory,
)
from napari_srma.datasets.tiling import compute_tile_offsets
from napari_srma.inference.pipeline import (
    SlideSource,
    make_no_tissue_error,
    open_slide_source,
    override_resolution,
    prepare_slide,
)
from napari_srma.slides.slide import Slide

_MIN_TISSUE_FRACTION = 0.25

type TargetSource = SlideSource | PatchDirectory | DiscoveredSlide


def find_targets(targets: Sequence[SlideSource]) -> list[TargetSource]:
    """Replace each directory in `targets` with its slides or its patches."""
    if not targets:
        raise InputError("There is nothing to adapt to. Give slides, or a directory of patches.")
    expanded: list[TargetSource] = []
    for target in targets:
        if isinstance(target, str | Path) and Path(target).is_dir():
            expanded += expand_target_directory(Path(target))
        else:
            expanded.append(target)
    return expanded


def read_targets[ResultT](
    targets: Sequence[TargetSource],
    mpp: float | None,
    read_target: Callable[[Slide | PatchDirectory], ResultT],
) -> tuple[list[ResultT], list[str]]:
    """Return the results of `read_target`, and a note for each discovered slide that failed."""
    results, errors = [], []
    for target in targets:
        if isinstance(target, PatchDirectory):
            results.append(read_target(target))
            continue
        slide_source = target.path if isinstance(target, DiscoveredSlide) else target
        try:
            with open_slide_source(slide_source, None) as slide:
                results.append(read_target(override_resolution(slide, mpp)))
        except InputError as error:
            if not isinstance(target, DiscoveredSlide):
                raise
            errors.append(error)
    if not results:
        raise errors[0]
    return results, [f"Left out: {error}" for error in errors]


def sample_tissue_squares(
    slide: Slide,
    grid: Grid,
    *,
    side_cells: int,
    side_px: int,
    max_count: int,
    rng: np.random.Generator,
    progress: Progress,
    tissue_mask: np.ndarray | None = None,
) -> list[np.ndarray]:
    """Read up to `max_count` random tissue squares of `side_cells` of `grid`, at `side_px`.

    Tissue is detected unless `tissue_mask` is given.
    """
    if not 0 < side_cells <= min(grid.shape):
        raise InputError(f"{slide.name} is too small to adapt to. Give a larger region.")
    if tissue_mask is None:
        tissue_mask = prepare_slide(slide, grid, None, progress).tissue_mask
    tops, lefts = (compute_tile_offsets(length, side_cells) for length in grid.shape)
    windows = [
        Window(top, left, top + side_cells, left + side_cells) for top in tops for left in lefts
    ]
    fractions = np.array([tissue_mask[window.slices].mean() for window in windows])
    candidates = np.flatnonzero(fractions >= min(_MIN_TISSUE_FRACTION, fractions.max()))
    indices = sorted(rng.permutation(candidates)[:max_count])
    progress.start_stage(f"Reading {slide.name}", len(indices))
    images = []
    unreadable_boxes: list[Box] = []
    for index in indices:
        previous_box_count = len(unreadable_boxes)
        square_grid = grid.crop_to_window(windows[index]).resize_to_side(side_px)
        rgb = slide.read(square_grid, unreadable_boxes)
        if len(unreadable_boxes) == previous_box_count:
            images.append(rgb)
        progress.advance()
    if not images:
        raise make_no_tissue_error(slide, unreadable_boxes)
    return images
