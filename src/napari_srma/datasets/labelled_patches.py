"""Labelled directories: `<label>/*`, or `images/<label>/*` beside `masks/<label>/*`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import simplejpeg
from PIL import Image

from napari_srma.core.errors import InputError
from napari_srma.datasets.tiling import resize_image
from napari_srma.models.spec import ModelSpec
from napari_srma.slides.backends.image import convert_image_to_rgb, read_image

_IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff"}
_JPEG_QUALITY = 97


@dataclass(frozen=True)
class Patch:
    image_path: Path
    label: str = ""
    """Empty for an unlabelled patch."""
    mask_path: Path | None = None
    mpp: float | None = field(default=None, kw_only=True)
    """The resolution of a patch that was cut from a slide. Others have their source's."""

    def read_rgb(self) -> np.ndarray:
        """Return uint8 RGB of shape (height, width, 3)."""
        return convert_image_to_rgb(read_image(self.image_path))

    def read_scaled(
        self,
        mpp: float | None,
        target_mpp: float,
        side_um: float,
        *,
        multiple_px: int = 1,
        resampling: Image.Resampling = Image.Resampling.BILINEAR,
    ) -> np.ndarray:
        """Return RGB at `target_mpp`. If `mpp` is None, the shorter side spans `side_um`."""
        rgb = self.read_rgb()
        height, width = rgb.shape[:2]
        zoom = (mpp or side_um / min(height, width)) / target_mpp
        size = width * zoom, height * zoom
        return resize_image(rgb, size, multiple_px=multiple_px, resampling=resampling)

    def read_for_model(self, spec: ModelSpec, mpp: float | None) -> np.ndarray:
        """Return the whole image as one input: at the model's resolution, or `patch_px` square."""
        if mpp is None:
            return resize_image(self.read_rgb(), (spec.patch_px, spec.patch_px))
        side_um = spec.patch_px * spec.required_mpp
        return self.read_scaled(mpp, spec.required_mpp, side_um, multiple_px=spec.stride_px)

    def read_mask(self) -> np.ndarray | None:
        """Return a boolean (height, width) mask of the labelled structure, if there is one."""
        if self.mask_path is None:
            return None
        image = read_image(self.mask_path)
        if len(image.getbands()) > 1:
            image = image.convert("L")
        values = np.asarray(image)
        # JPEG compression leaves ringing artefacts around a mask's edges.
        is_jpeg = self.mask_path.suffix.lower() in {".jpg", ".jpeg"}
        return values > (values.max() / 2 if is_jpeg else 0)


@dataclass(frozen=True, kw_only=True)
class InMemoryPatch(Patch):
    """A crop of `image_path`, held as JPEG so that a whole cohort's crops fit in memory."""

    jpeg: bytes

    @classmethod
    def from_rgb(cls, image_path: Path, rgb: np.ndarray, *, mpp: float, label: str = "") -> Self:
        jpeg = simplejpeg.encode_jpeg(np.ascontiguousarray(rgb), _JPEG_QUALITY)
        return cls(image_path, label, mpp=mpp, jpeg=jpeg)

    def read_rgb(self) -> np.ndarray:
        return simplejpeg.decode_jpeg(self.jpeg)


def _list_visible_entries(directory: Path) -> list[Path]:
    """List `directory` without hidden files and macOS archive metadata."""
    paths = directory.glob("*")
    return sorted(path for path in paths if not path.name.startswith((".", "__MACOSX")))


def _list_images(directory: Path) -> list[Path]:
    paths = _list_visible_entries(directory)
    return [path for path in paths if path.suffix.lower() in _IMAGE_SUFFIXES]


def find_images(directory: Path) -> list[Path]:
    """List the images below `directory` at any depth, except in directories named `masks`."""
    image_paths = _list_images(directory)
    for path in _list_visible_entries(directory):
        if path.is_dir() and path.name.casefold() != "masks":
            image_paths += find_images(path)
    return image_paths


def list_patches(directory: Path) -> list[Patch]:
    """List the patches of a labelled directory. Raises `InputError` if there are none."""
    image_root = directory / "images" if (directory / "images").is_dir() else directory
    patches = []
    for label_directory in _list_visible_entries(image_root):
        label = label_directory.name
        mask_paths = {path.stem: path for path in _list_images(directory / "masks" / label)}
        patches += [
            Patch(path, label, mask_paths.get(path.stem)) for path in _list_images(label_directory)
        ]
    if not patches:
        raise InputError(
            f"{directory} holds no labelled images. Give a directory with one subdirectory per "
            "class, or with images/<class>/ beside masks/<class>/."
        )
    return patches
