"""Scanner formats, through OpenSlide."""

import errno
import math
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import openslide
from PIL import ImageCms

from napari_srma.core.atomic_write import get_file_version
from napari_srma.core.errors import UnreadableFileError
from napari_srma.core.slide_frame import ScannerStage
from napari_srma.slides.backends.base import (
    CONVERSION_REMEDY,
    Backend,
    PyramidLevel,
    UnsupportedFormatError,
)
from napari_srma.slides.backends.pixel_format import PixelFormat
from napari_srma.slides.resolution import Objective, Resolution

_DEFAULT_TILE_PX = 512
_NOMINAL_POWER_VENDORS = {"aperio", "hamamatsu", "ventana"}
_VARIANT_ERROR_TEXTS = "not supported", "unsupported", "bad direction", "can't find main image"


def _open_handle(path: Path) -> openslide.OpenSlide:
    try:
        return openslide.OpenSlide(path)
    except openslide.OpenSlideError as error:
        if any(text in str(error).lower() for text in _VARIANT_ERROR_TEXTS):
            cause = f"is a variant of its format that OpenSlide cannot read ({error})"
            raise UnsupportedFormatError(path, cause, CONVERSION_REMEDY) from error
        raise UnreadableFileError(
            path,
            f"cannot be read as a brightfield slide ({error})",
            "Copy it again, with every file and directory that belongs to it. If the scanner's "
            "software opens this copy, export it from there as OME-TIFF.",
        ) from error


def _read_scanner_stage(slide: openslide.OpenSlide) -> ScannerStage | None:
    try:
        centre_nm = [
            float(slide.properties[f"hamamatsu.{axis}OffsetFromSlideCentre"]) for axis in "XY"
        ]
        pixel_nm = 1000 * np.array(
            [float(slide.properties[f"openslide.mpp-{axis}"]) for axis in "xy"]
        )
    except (KeyError, ValueError):
        return None
    return ScannerStage(
        corner_nm=tuple(centre_nm - pixel_nm * slide.dimensions / 2), pixel_nm=tuple(pixel_nm)
    )


class OpenSlideBackend(Backend):
    """A slide cropped to its scanned area, so that coordinates agree with QuPath's."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._reopen_lock = threading.Lock()
        self._slide = slide = _open_handle(path)
        self._file_version = get_file_version(path)
        properties = slide.properties
        self.format = properties["openslide.vendor"]
        self.resolution = Resolution.from_metadata(
            properties.get("openslide.mpp-x"), properties.get("openslide.mpp-y"), "scanner metadata"
        )
        self.objective = Objective.from_metadata(
            properties.get("openslide.objective-power"),
            is_nominal=self.format in _NOMINAL_POWER_VENDORS,
        )
        with suppress(ImageCms.PyCMSError, OSError):  # Viewers show such a slide as stored.
            self.icc_profile = slide.color_profile.tobytes() if slide.color_profile else None
        x, y, width, height = (
            int(properties.get(f"openslide.bounds-{name}", default))
            for name, default in zip(
                ("x", "y", "width", "height"), (0, 0, *slide.dimensions), strict=True
            )
        )
        self.scan_offset, self.uncropped_size = (x, y), slide.dimensions
        self.stage = _read_scanner_stage(slide)

        def get_tile_length(level: int, dimension: str) -> int:
            native_length = int(properties.get(f"openslide.level[{level}].tile-{dimension}", 0))
            return native_length if 64 <= native_length <= 1024 else _DEFAULT_TILE_PX

        # OpenSlide positions reads with its own downsamples, so the levels must use them too.
        self.levels = [
            PyramidLevel(
                size=(math.ceil(width / scale), math.ceil(height / scale)),
                tile=(get_tile_length(level, "width"), get_tile_length(level, "height")),
                downsample=(scale, scale),
            )
            for level, scale in enumerate(slide.level_downsamples)
        ]

    def _reopen_file(self) -> openslide.OpenSlide:
        """Raises `OSError` if the file was readable and no longer is, which no tile explains."""
        if get_file_version(self._path) != self._file_version:
            raise OSError(errno.ESTALE, "the file changed while it was open")
        try:
            return openslide.OpenSlide(self._path)
        except openslide.OpenSlideError as error:
            raise OSError(errno.EIO, f"it no longer opens ({error})") from error

    def read_tile(self, level: int, column: int, row: int) -> np.ndarray:
        (width, height), (scale, _) = self.levels[level].tile, self.levels[level].downsample
        x, y = self.scan_offset
        corner = x + round(column * width * scale), y + round(row * height * scale)
        shared_handle = self._slide
        try:
            rgba = shared_handle.read_region(corner, level, (width, height))
        except openslide.OpenSlideError:
            # A corrupt tile, possibly another thread's, permanently invalidates the handle.
            with self._reopen_lock:
                if self._slide is shared_handle:
                    self._slide = self._reopen_file()
            with self._reopen_file() as private_handle:
                rgba = private_handle.read_region(corner, level, (width, height))
        return PixelFormat().convert_to_rgb(np.asarray(rgba))

    def close(self) -> None:
        self._slide.close()
