"""Converting stored samples of any depth and colour space to uint8 RGB."""

import io
import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import imagecodecs
import numpy as np
from PIL import Image, ImageCms

from napari_srma.slides.backends.base import Backend, get_io_error_cause

_SAMPLED_TILES_PER_SIDE = 5
_SAMPLED_PIXELS_PER_TILE = 2**14
_OVERSHOOT = 1.03
"""Lossy codecs and resampling exceed the nominal range by up to this factor."""
_MAX_UNIT_FLOAT = 2
_MAX_FILLED_BITS = 14
_MAX_CHROMA_OFFSETS, _MAX_NEUTRAL_CHROMA_OFFSET = (25, 45), 6
_MAX_CHROMA_CONTRAST = 0.6


@dataclass(frozen=True)
class PixelFormat:
    """How to interpret samples of shape `(height, width, 3 or 4)`."""

    white: float = 255
    """The value of full intensity."""
    has_alpha: bool = True
    """Whether a fourth sample is opacity. Otherwise it is ignored."""

    @classmethod
    def from_samples(cls, pixels: np.ndarray, significant_bits: int | None = None) -> "PixelFormat":
        """Infer the format from `(count, 3 or 4)` pixels. Brightfield images are mostly bright."""
        pixels = pixels[np.isfinite(pixels).all(axis=1)]
        if not len(pixels):
            return cls(_infer_white(pixels[:, :3], significant_bits))
        # A constant fourth sample under a varying image is padding, whatever the header says.
        is_padding = np.ptp(pixels[:, -1]) == 0 and np.ptp(pixels[:, :3], axis=0).any()
        return cls(_infer_white(pixels[:, :3], significant_bits), has_alpha=not is_padding)

    def convert_to_rgb(self, pixels: np.ndarray, *, is_premultiplied: bool = False) -> np.ndarray:
        """Return uint8 RGB, composited over white like glass."""
        pixels = pixels if self.has_alpha else pixels[..., :3]
        if pixels.dtype.kind == "f":
            scaled = np.nan_to_num(pixels * np.float32(255 / self.white), nan=255)
            pixels = scaled.clip(0, 255).round().astype(np.uint8)
        elif pixels.dtype != np.uint8:
            shift = int(self.white).bit_length() - 8
            pixels = (pixels >> shift).clip(0, 255).astype(np.uint8)
        if pixels.shape[-1] == 3:
            return pixels
        if is_premultiplied:
            return np.minimum(pixels[..., :3], pixels[..., 3:]) + (255 - pixels[..., 3:])
        image = Image.fromarray(np.ascontiguousarray(pixels))
        background = Image.new("RGB", image.size, "white")
        background.paste(image, mask=image)
        return np.asarray(background)


def _infer_white(rgb: np.ndarray, significant_bits: int | None) -> float:
    if rgb.dtype.itemsize == 1:
        return 255
    is_float = rgb.dtype.kind == "f"
    if not is_float:  # Writers fill unscanned areas with the maximum of the dtype.
        scanned = rgb[(rgb != np.iinfo(rgb.dtype).max).any(axis=1)]
        if scanned.any() and scanned.max() < 2**_MAX_FILLED_BITS:
            rgb = scanned
    brightest = float(np.quantile(rgb, 0.999)) if rgb.size else 0
    if is_float and brightest <= _MAX_UNIT_FLOAT:
        return 1
    if brightest <= 0:
        return 2 ** (significant_bits or min(8 * rgb.dtype.itemsize, 16)) - 1
    bits = max(int(brightest / _OVERSHOOT).bit_length(), 8)
    # Writers state the container's depth by default, and some shift the samples to fill it.
    if significant_bits and bits <= significant_bits < 8 * rgb.dtype.itemsize:
        bits = significant_bits
    return 2**bits - 1


class SampleBackend(Backend):
    """A backend whose samples may need conversion. Their range is inferred once, for all tiles."""

    significant_bits: int | None = None
    is_premultiplied = False

    @abstractmethod
    def read_samples(self, level: int, column: int, row: int) -> np.ndarray | None:
        """Read a tile as `(height, width, 3 or 4)` of any dtype, or None if it was not scanned."""

    @cached_property
    def pixel_format(self) -> PixelFormat:
        level = self.levels[-1]
        columns, rows = (
            np.unique(np.linspace(0, math.ceil(length / tile) - 1, _SAMPLED_TILES_PER_SIDE).round())
            for length, tile in zip(level.size, level.tile, strict=True)
        )
        samples = []
        for column, row in product(map(int, columns), map(int, rows)):
            try:
                tile = self.read_samples(len(self.levels) - 1, column, row)
            except Exception as error:  # Each codec raises its own exception types.
                if get_io_error_cause(error):
                    raise
                continue
            if tile is not None:
                width, height = np.subtract(level.size, np.multiply((column, row), level.tile))
                pixels = tile[:height, :width].reshape(-1, tile.shape[-1])
                step = len(pixels) // _SAMPLED_PIXELS_PER_TILE | 1
                samples.append(pixels[::step].copy())
        pixels = np.concatenate(samples) if samples else np.zeros((0, 3), np.uint16)
        return PixelFormat.from_samples(pixels, self.significant_bits)

    def read_tile(self, level: int, column: int, row: int) -> np.ndarray:
        samples = self.read_samples(level, column, row)
        if samples is None:
            return np.full((*self.levels[level].tile[::-1], 3), 255, np.uint8)
        if samples.dtype == np.uint8 and samples.shape[-1] == 3:
            return samples
        return self.pixel_format.convert_to_rgb(samples, is_premultiplied=self.is_premultiplied)


def convert_ycbcr_to_rgb(pixels: np.ndarray) -> np.ndarray:
    image = Image.frombytes("YCbCr", pixels.shape[1::-1], pixels.tobytes())
    return np.asarray(image.convert("RGB"))


def build_srgb_transform(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Build a transform from `mode` under the ICC `profile`, or None without a usable profile."""
    if not profile:
        return None
    try:
        source = ImageCms.getOpenProfile(io.BytesIO(profile))
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:  # Viewers show such an image as stored.
        return None


def convert_cmyk_to_rgb(
    image: Image.Image, transform: ImageCms.ImageCmsTransform | None
) -> np.ndarray:
    return np.asarray(transform.apply(image) if transform else image.convert("RGB"))


def _has_ycbcr_statistics(pixels: np.ndarray) -> bool:
    """Chroma lies near 128 and varies less than luma, unlike the green and blue of any slide."""
    means, deviations = pixels.mean(axis=(0, 1)), pixels.std(axis=(0, 1))
    offsets = np.abs(means - 128)
    if (offsets[1:] < _MAX_NEUTRAL_CHROMA_OFFSET).all() and offsets[0] > 64:  # Glass or padding.
        return True
    is_smooth = deviations[1:] < _MAX_CHROMA_CONTRAST * deviations[0]
    return bool((offsets[1:] < _MAX_CHROMA_OFFSETS).all() and is_smooth.all())


def is_ycbcr_jpeg(data: bytes, *, is_tagged_ycbcr: bool) -> bool:
    """Return whether a three-component JPEG is YCbCr. Containers often state it wrongly."""
    with Image.open(io.BytesIO(data)) as image:
        components, adobe_transform = image.layer, image.info.get("adobe_transform")  # type: ignore[attr-defined]
    if len({component[1:3] for component in components}) > 1:  # Only chroma is subsampled.
        return True
    if adobe_transform is not None:
        return adobe_transform != 0
    if bytes(component[0] for component in components) == b"RGB":
        return False
    return is_tagged_ycbcr or _has_ycbcr_statistics(decode_jpeg(data, is_ycbcr=False))


def decode_jpeg(data: bytes, *, is_ycbcr: bool) -> np.ndarray:
    colour_space = "ycbcr" if is_ycbcr else "rgb"
    return imagecodecs.jpeg8_decode(data, colorspace=colour_space, outcolorspace="rgb")
