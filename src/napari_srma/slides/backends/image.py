"""PNG, JPEG, BMP and other single-resolution images."""

from pathlib import Path

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageOps

from napari_srma.core.errors import UnreadableFileError
from napari_srma.slides.backends.array import ArrayBackend
from napari_srma.slides.backends.base import Backend, NotColourError, UnsupportedFormatError
from napari_srma.slides.backends.orientation import apply_orientation
from napari_srma.slides.backends.pixel_format import (
    PixelFormat,
    build_srgb_transform,
    convert_cmyk_to_rgb,
)
from napari_srma.slides.resolution import Resolution

_PNG_BIT_DEPTH_OFFSET = 24
_SAMPLED_PIXEL_COUNT = 2**18


class ImageTooLargeError(UnreadableFileError):
    """An image exceeds Pillow's pixel limit."""


def _load_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            image.load()
            return image
    except Image.UnidentifiedImageError as error:
        raise UnsupportedFormatError(
            path,
            "is not an image that napari-srma can read",
            "Open a whole slide, or a TIFF, OME-Zarr, PNG, JPEG or BMP image.",
        ) from error
    except Image.DecompressionBombError as error:
        raise ImageTooLargeError(
            path, "is too large for a single-resolution image", "Convert it to a pyramidal TIFF."
        ) from error
    except (OSError, SyntaxError, ValueError) as error:
        raise UnreadableFileError(path, f"is truncated or damaged ({error})") from error


def read_image(path: Path) -> Image.Image:
    """Read the image as a viewer shows it, with its EXIF orientation applied."""
    image = _load_image(path)
    ImageOps.exif_transpose(image, in_place=True)
    return image


def convert_image_to_rgb(image: Image.Image) -> np.ndarray:
    if image.mode == "CMYK":
        transform = build_srgb_transform(image.info.get("icc_profile"), "CMYK")
        return convert_cmyk_to_rgb(image, transform)
    if not image.has_transparency_data:
        return np.asarray(image.convert("RGB"))
    rgba = np.asarray(image.convert("RGBA"))
    pixels = rgba.reshape(-1, 4)
    sampled_pixels = pixels[:: len(pixels) // _SAMPLED_PIXEL_COUNT | 1]
    return PixelFormat.from_samples(sampled_pixels).convert_to_rgb(rgba)


def _is_deep_png(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(_PNG_BIT_DEPTH_OFFSET + 1)[-1] == 16


def open_plain_image(path: Path) -> Backend:
    image = _load_image(path)
    if image.mode not in {"RGB", "RGBA", "P", "CMYK"}:
        raise NotColourError(path, "one channel")
    if image.format == "PNG" and _is_deep_png(path):  # Pillow keeps only the high bytes.
        pixels = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
    else:
        pixels = convert_image_to_rgb(image)
    backend = ArrayBackend(path, [pixels])
    backend.format = image.format or "image"
    x_dpi, y_dpi = image.info.get("dpi", (0, 0))
    backend.resolution = Resolution.from_density(x_dpi, y_dpi, "inch", "dpi setting")
    backend.icc_profile = image.info.get("icc_profile")
    return apply_orientation(backend, image.getexif().get(ExifTags.Base.Orientation))
