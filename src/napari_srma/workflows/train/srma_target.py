"""SRMA's unlabelled target domain: slides and patch directories, as patches."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from napari_srma.core.classes import COLORECTAL_CLASSES
from napari_srma.core.errors import InputError
from napari_srma.core.progress import Progress
from napari_srma.datasets.labelled_patches import InMemoryPatch, Patch
from napari_srma.datasets.patch_groups import OVERSAMPLING, SourcePatches
from napari_srma.datasets.recipe import DENSE_MPP, Source
from napari_srma.datasets.target_discovery import PatchDirectory
from napari_srma.inference.pipeline import SlideSource, create_map_grid, prepare_slide
from napari_srma.models.spec import DenseSpec, ModelSpec
from napari_srma.slides.slide import Slide
from napari_srma.training.srma.settings import SrmaSettings, Unlabelled
from napari_srma.workflows.guard.samples import TissueSample
from napari_srma.workflows.train.target_tiles import (
    find_targets,
    read_targets,
    sample_tissue_squares,
)

_REVIEW_SIDE_CELLS, _REVIEW_SQUARE_COUNT, _REVIEW_PATCH_COUNT = 12, 64, 200


class TargetDomain:
    """A sample of at most `settings.target_tiles` patches, spread evenly over the targets."""

    def __init__(
        self,
        targets: Sequence[SlideSource | Unlabelled],
        spec: ModelSpec,
        settings: SrmaSettings,
        progress: Progress,
        review_mpp: float | None = None,
    ) -> None:
        """With `review_mpp`, also read `review_samples`, on which the guard compares models."""
        if not targets:
            raise InputError(
                f"{settings.method} needs a target: slides, or a directory of patches.",
                setting="target",
            )
        self._spec, self._settings, self._progress = spec, settings, progress
        self._rng = np.random.default_rng(settings.seed)
        self.source_patches: list[SourcePatches] = []
        self._review_mpp = review_mpp
        self.review_samples: list[TissueSample] = []
        self.notes: list[str] = []
        unlabelled = [
            target if isinstance(target, Unlabelled) else Unlabelled(target) for target in targets
        ]
        expanded = [(find_targets([target.images]), target.mpp) for target in unlabelled]
        target_count = sum(len(sources) for sources, _ in expanded)
        self._max_tiles_per_target = math.ceil(settings.target_tiles / target_count)
        for sources, mpp in expanded:
            source_patches, skip_notes = read_targets(
                sources, mpp, partial(self._sample_target, mpp)
            )
            self.source_patches += source_patches
            self.notes += skip_notes

    def _sample_target(self, mpp: float | None, target: Slide | PatchDirectory) -> SourcePatches:
        if isinstance(target, Slide):
            return self._sample_slide(target)
        if mpp is None and self._settings.source_mpp:
            mpp = self._settings.source_mpp
            self.notes.append(f"The target's patches were taken to have the sources' {mpp} µm/px.")
        # Directory names may be labels, so the order must not depend on them.
        paths = sorted(target.image_paths, key=lambda path: path.name)
        indices = sorted(self._rng.permutation(len(paths))[: self._max_tiles_per_target])
        patches = [Patch(paths[index]) for index in indices]
        if review_mpp := self._review_mpp:
            side_um = self._spec.patch_px * self._spec.required_mpp
            review_patches = patches[:: math.ceil(len(patches) / _REVIEW_PATCH_COUNT)]
            images = [patch.read_scaled(mpp, review_mpp, side_um) for patch in review_patches]
            self.review_samples.append(TissueSample("the target's patches", images, review_mpp))
        return Source(folder=paths[0].parent, mpp=mpp), patches

    def _sample_slide(self, slide: Slide) -> SourcePatches:
        """Sample squares at a resolution that suits both the encoder and the dense stage."""
        dense_spec = DenseSpec(classes=COLORECTAL_CLASSES, mpp=DENSE_MPP, patch_px=1)
        grid = create_map_grid(slide, dense_spec)
        encoder_mpp = self._spec.required_mpp
        side_cells = math.ceil(round(self._spec.patch_px * encoder_mpp / grid.cell_um, 6))
        side_um = side_cells * grid.cell_um
        side_px = round(side_um / min(encoder_mpp, DENSE_MPP / OVERSAMPLING))
        sample_squares = partial(
            sample_tissue_squares,
            slide,
            grid,
            rng=self._rng,
            progress=self._progress,
            tissue_mask=prepare_slide(slide, grid, None, self._progress).tissue_mask,
        )
        max_count = min(self._max_tiles_per_target, self._settings.slide_tiles)
        tiles = sample_squares(side_cells=side_cells, side_px=side_px, max_count=max_count)
        if review_mpp := self._review_mpp:
            review_cells = min(_REVIEW_SIDE_CELLS, *grid.shape)
            images = sample_squares(
                side_cells=review_cells,
                side_px=round(review_cells * grid.cell_um / review_mpp),
                max_count=_REVIEW_SQUARE_COUNT,
            )
            self.review_samples.append(TissueSample(slide.name, images, review_mpp))
        path, mpp = Path(slide.name), side_um / side_px
        patches: list[Patch] = [InMemoryPatch.from_rgb(path, rgb, mpp=mpp) for rgb in tiles]
        return Source(folder=path, mpp=mpp), patches
