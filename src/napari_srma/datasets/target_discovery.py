"""Finding the slides and unlabelled patches in a target directory."""

from dataclasses import dataclass
from pathlib import Path

from napari_srma.core.errors import InputError
from napari_srma.datasets.labelled_patches import find_images
from napari_srma.slides.discovery import is_slide_directory, list_slides
from napari_srma.slides.reader import expand_scenes, open_slide

_MAX_PATCH_PX = 2048
_MAX_CALIBRATED_PATCH_PX = 512


@dataclass(frozen=True)
class PatchDirectory:
    image_paths: list[Path]


@dataclass(frozen=True)
class DiscoveredSlide:
    """A slide found in a directory. Unlike one that the user named, it is skipped if unusable."""

    path: Path


def _is_patch(path: Path) -> bool:
    try:
        with open_slide(path) as image:
            is_calibrated = image.resolution.mpp is not None
            return max(image.size) <= (_MAX_CALIBRATED_PATCH_PX if is_calibrated else _MAX_PATCH_PX)
    except InputError:  # Reading it as a slide reports the error later.
        return False


def expand_target_directory(directory: Path) -> list[Path | PatchDirectory | DiscoveredSlide]:
    """Return the slides in `directory` or, if it has none, all the images below it.

    A directory that is itself one slide is returned as it is.
    """
    if is_slide_directory(directory):
        return [*expand_scenes([directory])]
    slide_paths, image_paths = list_slides(directory), find_images(directory)
    if image_paths and set(slide_paths) <= set(image_paths):
        largest_path = max(image_paths, key=lambda path: path.stat().st_size)
        if _is_patch(largest_path):
            return [PatchDirectory(image_paths)]
    slide_paths = [path for path in expand_scenes(slide_paths) if not _is_patch(path)]
    if not slide_paths:
        raise InputError(
            f"{directory} is neither a directory of slides nor a directory of patches. Give the "
            "directory that directly holds the slides, or one with only images of up to "
            f"{_MAX_PATCH_PX} px."
        )
    return [DiscoveredSlide(path) for path in slide_paths]
