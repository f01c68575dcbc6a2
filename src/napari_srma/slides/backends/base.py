"""The interface of a slide format: metadata and native tiles."""

import errno
import math
import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from napari_srma.core.errors import InputError, UnreadableFileError
from napari_srma.core.slide_frame import ScannerStage
from napari_srma.slides.resolution import Objective, Resolution

CONVERSION_REMEDY = "Export it as OME-TIFF from the scanner's software or from QuPath."
_IO_ERROR_CODES = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EACCES, errno.EMFILE)
_IO_ERROR_TEXTS = (
    "I/O error", "Short read of file", "Couldn't open", "Couldn't seek",  # OpenSlide
    "libdicom IO error",
    "Read error at", "Seek error at",  # libtiff, which does not pass `errno` on
)  # fmt: skip
_MAX_AMBIGUOUS_SIDE_TILES = 8


@dataclass(frozen=True)
class PyramidLevel:
    """A level's `size` and `tile` size in its own pixels. Every pair is (x, y)."""

    size: tuple[int, int]
    tile: tuple[int, int]
    downsample: tuple[float, float]
    offset: float = 0
    """Where the slide's origin lies on each axis, in the level's pixels."""
    min_oversampling: float = 1
    """A level with aliasing serves only reads that reduce it by at least this factor."""


def compute_downsample(
    full_size: tuple[int, int], level_size: tuple[int, int]
) -> tuple[float, float]:
    """Return a level's (x, y) scale, undoing the rounding of sizes that turns 16 into 16.0018."""
    factor = round(max(full_size) / max(level_size))
    if all(abs(full_size[axis] / factor - level_size[axis]) < 1 for axis in range(2)):
        return factor, factor
    return full_size[0] / level_size[0], full_size[1] / level_size[1]


def _list_padded_factors(
    full_size: tuple[int, int], level_size: tuple[int, int], tile: tuple[int, int]
) -> list[int]:
    """List the factors that give `level_size` after padding to whole tiles, powers of 2 if any."""
    if level_size[0] % tile[0] or level_size[1] % tile[1]:
        return []

    def is_matching(factor: int) -> bool:
        return all(
            full // factor <= length < math.ceil(full / factor) + tile_length
            for full, length, tile_length in zip(full_size, level_size, tile, strict=True)
        )

    powers = [2**exponent for exponent in range(1, 20)]
    return list(filter(is_matching, powers)) or list(filter(is_matching, range(3, 100)))


def list_level_downsamples(
    full_size: tuple[int, int], level_size: tuple[int, int], tile: tuple[int, int]
) -> list[tuple[float, float]]:
    """List each (x, y) scale at which an image of `level_size` may be a level of `full_size`.

    Some writers pad every level to a multiple of `tile`. A level of a few tiles then fits several
    scales, and must not be used.
    """
    (width, height), (level_width, level_height) = full_size, level_size
    if level_size == full_size:
        return [(1, 1)]
    if level_width > width or level_height > height:
        return []
    scales: list[tuple[float, float]] = [
        (factor, factor) for factor in _list_padded_factors(full_size, level_size, tile)
    ]
    is_large = max(level_width / tile[0], level_height / tile[1]) > _MAX_AMBIGUOUS_SIDE_TILES
    has_same_shape = abs(level_height - height * level_width / width) <= 2 + height / width
    if has_same_shape and not (scales and is_large):
        scales.append(compute_downsample(full_size, level_size))
    return list(dict.fromkeys(scales))


def create_level(
    full_size: tuple[int, int],
    full_tile: tuple[int, int],
    stored_size: tuple[int, int],
    tile: tuple[int, int],
) -> PyramidLevel | None:
    """Describe a stored level without its padding, or return None if its scale is ambiguous."""
    scales = list_level_downsamples(full_size, stored_size, full_tile)
    if len(scales) != 1:
        return None
    width, height = (
        min(stored_size[axis], math.ceil(full_size[axis] / scales[0][axis])) for axis in range(2)
    )
    return PyramidLevel((width, height), tile, scales[0])


def get_io_error_cause(error: Exception) -> str | None:
    """Describe `error` if the storage failed, which may pass. Return None for corrupt data."""
    if isinstance(error, OSError) and error.errno:
        return error.strerror or str(error)
    # OpenSlide reports both kinds with one exception type.
    is_failed_read = any(text in str(error) for text in _IO_ERROR_TEXTS)
    fallback = "I/O error, or the file is truncated" if is_failed_read else None
    causes = map(os.strerror, _IO_ERROR_CODES)
    return next((cause for cause in causes if cause in str(error)), fallback)


class NotColourError(InputError):
    """The image `name` is not RGB. `channels` describes its channels, such as "one channel"."""

    def __init__(self, name: Path | str, channels: str) -> None:
        super().__init__(name, channels)
        self.name, self.channels = name, channels

    @classmethod
    def from_channel_count(cls, name: Path | str, channel_count: int) -> "NotColourError":
        return cls(name, "one channel" if channel_count == 1 else f"{channel_count} channels")

    def __str__(self) -> str:
        return (
            f"{self.name} has {self.channels}, so it is not a brightfield colour image; it may be "
            "fluorescence or a mask. Open an RGB scan of an H&E slide."
        )


class UnsupportedFormatError(UnreadableFileError):
    """The file may be intact, but no backend reads its format."""


class Backend(ABC):
    format: str
    levels: list[PyramidLevel]
    """Full resolution first. Of two levels with equal downsample, the first is faster to read."""
    resolution = Resolution()
    objective: Objective | None = None
    icc_profile: bytes | None = None
    has_palette = False
    scan_offset = (0, 0)
    uncropped_size: tuple[int, int] | None = None
    stage: ScannerStage | None = None
    orientation = 1
    canvas: tuple[str, int, int] | None = None
    """If version 0.4.0 read all scenes as one image: its fingerprint, and this scene's x and y."""

    @abstractmethod
    def read_tile(self, level: int, column: int, row: int) -> np.ndarray:
        """Read a tile as uint8 RGB. Thread-safe. Tiles at the right and bottom may be padded."""

    def close(self) -> None:  # noqa: B027
        """Close the file, if one is open."""
