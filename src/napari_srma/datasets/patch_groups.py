"""Labelled patches in memory, grouped by source and label, with a per-pixel target channel."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image

from napari_srma.core.errors import InputError
from napari_srma.core.progress import Progress
from napari_srma.datasets.image_dataset import ImageDataset
from napari_srma.datasets.labelled_patches import Patch, list_patches
from napari_srma.datasets.recipe import Source
from napari_srma.datasets.tiling import resize_image

OVERSAMPLING = 1.4
"""Patches are stored at this multiple of the model's resolution, so that rotation does not blur."""

SourcePatches = tuple[Source, list[Patch]]
TargetFunction = Callable[[Source, Patch, np.ndarray], np.ndarray]
"""Maps a patch and its resized RGB to a uint8 target of shape (height, width)."""


@dataclass(eq=False, kw_only=True)
class PatchGroup(ImageDataset):
    """The patches of one label in one source. Their channels are RGB and the target."""

    source: Source
    label: str

    @cached_property
    def mean_colours(self) -> np.ndarray:
        """The mean RGB of each patch, of shape (patch, 3)."""
        return np.array([image[..., :3].mean(axis=(0, 1)) for image in self.images])


def check_source_labels(source: Source, patches: Sequence[Patch]) -> None:
    """Raise `InputError` if the options of `source` name a label that no patch has."""
    named_labels = {*source.shares, *source.outside_mask, *source.background, *source.foreground}
    labels = {patch.label for patch in patches}
    if unknown_labels := named_labels - labels:
        raise InputError(
            f"{source.folder} has no label '{min(unknown_labels)}'. In the recipe, use one of: "
            f"{', '.join(sorted(labels))}."
        )


def list_source_patches(sources: Sequence[Source]) -> list[SourcePatches]:
    source_patches = [(source, list_patches(source.folder)) for source in sources]
    for source, patches in source_patches:
        check_source_labels(source, patches)
    return source_patches


def _read_oversampled(
    patch: Patch, mpp: float | None, model_mpp: float | None, image_px: int
) -> np.ndarray:
    resampling = Image.Resampling.BICUBIC
    if mpp and model_mpp:
        side_um = image_px * model_mpp
        return patch.read_scaled(mpp, model_mpp / OVERSAMPLING, side_um, resampling=resampling)
    side_px = image_px * OVERSAMPLING
    return resize_image(patch.read_rgb(), (side_px, side_px), resampling=resampling)


def load_patch_groups(
    source_patches: Sequence[SourcePatches],
    *,
    model_mpp: float | None,
    image_px: int,
    make_target: TargetFunction,
    progress: Progress,
) -> list[PatchGroup]:
    """Load patches for `model_mpp`, or as squares of `image_px` if a resolution is unknown."""
    progress.start_stage("Reading patches", sum(len(patches) for _, patches in source_patches))
    groups = []
    for source, patches in source_patches:
        images_by_label = defaultdict(list)
        for patch in patches:
            rgb = _read_oversampled(patch, source.mpp, model_mpp, image_px)
            images_by_label[patch.label].append(np.dstack([rgb, make_target(source, patch, rgb)]))
            progress.advance()
        groups += [
            PatchGroup(images, source=source, label=label)
            for label, images in images_by_label.items()
        ]
    return groups


def sample_patch_group(rng: np.random.Generator, groups: Sequence[PatchGroup]) -> PatchGroup:
    """Sample a group in proportion to its label's entry in `Source.shares`."""
    weights = np.array([group.source.shares.get(group.label, 1) for group in groups])
    return groups[rng.choice(len(weights), p=weights / weights.sum())]
