"""Reading selected rows and columns of a mask image without loading all of it."""

import json
import math
import struct
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import BmpImagePlugin, ExifTags, Image, JpegImagePlugin, PngImagePlugin

from napari_srma.slides.backends.tiff import find_largest_series, list_pyramid_pages
from napari_srma.slides.backends.tiff_metadata import check_not_truncated, is_tiff

MAX_MASK_CLASSES = 64
_BAND_BYTES = 2**25
_CMYK_MESSAGE = "it is a CMYK image, and a mask must be grey or RGB"
_HEADER_READERS: dict[bytes, Callable[..., Image.Image]] = {
    b"\x89P": PngImagePlugin.PngImageFile,
    b"\xff\xd8": JpegImagePlugin.JpegImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
}


def _parse_class_names(description: str | None) -> dict[int, str]:
    """Parse the `{value: name}` table that napari-srma writes into its masks' descriptions."""
    with suppress(ValueError, TypeError, LookupError, AttributeError):
        return {
            int(value): str(name)
            for value, name in json.loads(description or "")["classes"].items()
        }
    return {}


def _convert_to_indices(fractions: np.ndarray, length: int) -> np.ndarray:
    return (fractions * length).astype(int).clip(0, length - 1)


class Polarity(Enum):
    """Which end of a grey mask's range is the background."""

    ZERO_IS_BACKGROUND = auto()
    MAXIMUM_IS_BACKGROUND = auto()
    UNCERTAIN = auto()
    """The stored values and the displayed shades disagree, and either may be meant."""


class MaskReader(ABC):
    size: tuple[int, int]
    is_lossy: bool
    names: dict[int, str]
    palette: np.ndarray | None = None
    transparent_indices: tuple[int, ...] = ()
    """The palette indices that are fully transparent."""
    channel_names: tuple[str, ...] = ()
    """The name of each channel, if the header shows that the channels are not colour or alpha."""
    polarity = Polarity.ZERO_IS_BACKGROUND
    max_value = 255

    @abstractmethod
    def read_pixels(self, row_fractions: np.ndarray, column_fractions: np.ndarray) -> np.ndarray:
        """Read `(rows, columns, channels)` pixels at ascending fractions of the image's sides."""


def _read_page_pixels(
    page: tifffile.TiffPage | tifffile.TiffFrame, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    layout = page.keyframe
    assert layout is not None
    pixels = np.zeros((len(rows), len(columns), layout.samplesperpixel), layout.dtype)
    segments = page.segments(maxworkers=1, buffersize=2**22)
    if layout.is_memmappable:  # One uncompressed strip may be the whole image.
        planes = page.asarray(out="memmap").reshape(layout.shaped)
        segments = ((plane, (index, 0, 0, 0, 0), plane.shape) for index, plane in enumerate(planes))
    for segment, (plane, _, top, left, _), _ in segments:
        if segment is not None:
            _, height, width, channel_count = segment.shape
            row_slice = slice(*rows.searchsorted([top, top + height]))
            column_slice = slice(*columns.searchsorted([left, left + width]))
            selected = segment[0][np.ix_(rows[row_slice] - top, columns[column_slice] - left)]
            pixels[row_slice, column_slice, plane : plane + channel_count] = selected
    return pixels


def _get_polarity(tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> Polarity:
    # ImageJ writes min-is-white for its inverting lookup table, and keeps 255 as the foreground.
    if page.photometric != tifffile.PHOTOMETRIC.MINISWHITE or tiff.is_imagej:
        return Polarity.ZERO_IS_BACKGROUND
    # tifffile writes every bool array as min-is-white by default, without inverting it.
    is_bool_array = page.bitspersample == 1 and page.software == "tifffile.py"
    return Polarity.UNCERTAIN if is_bool_array else Polarity.MAXIMUM_IS_BACKGROUND


def format_channel_name(index: int) -> str:
    return f"channel {index + 1}"


def _list_channel_names(ome_image: dict, channel_count: int) -> tuple[str, ...]:
    channels = ome_image.get("Pixels", {}).get("Channel")
    if not isinstance(channels, list) or len(channels) != channel_count:
        channels = [{}] * channel_count
    return tuple(
        str(channel.get("Name") or format_channel_name(index))
        for index, channel in enumerate(channels)
    )


class _TiffMaskReader(MaskReader):
    def __init__(self, path: Path) -> None:
        self._path = path
        with tifffile.TiffFile(path) as tiff:
            series = tiff.series[find_largest_series(tiff)]
            page = series.keyframe
            check_not_truncated(path, list_pyramid_pages(tiff, series))
            self._has_channel_pages = series.axes == "CYX" and page.samplesperpixel == 1
            if series.size != page.size and not self._has_channel_pages:
                raise ValueError(f"it is a stack of images {series.shape} that are not channels")
            if page.photometric == tifffile.PHOTOMETRIC.SEPARATED:
                raise ValueError(_CMYK_MESSAGE)
            self.size = page.imagewidth, page.imagelength
            self.is_lossy = page.compression == tifffile.COMPRESSION.JPEG
            self.polarity, self.max_value = _get_polarity(tiff, page), 2**page.bitspersample - 1
            ome = tifffile.xml2dict(tiff.ome_metadata)["OME"] if tiff.ome_metadata else {}
            ome_image = ome["Image"] if isinstance(ome.get("Image"), dict) else {}
            self.names = _parse_class_names(ome_image.get("Description"))
            if page.photometric == tifffile.PHOTOMETRIC.PALETTE and page.colormap is not None:
                self.palette = (page.colormap.T >> 8).astype(np.uint8)

            channel_count = series.size // math.prod(self.size)
            if channel_count > MAX_MASK_CLASSES:
                raise ValueError(f"it has {channel_count} channels, over {MAX_MASK_CLASSES}")
            is_grey = page.photometric <= tifffile.PHOTOMETRIC.MINISBLACK
            has_alpha = page.samplesperpixel == 2 and any(page.extrasamples)
            if channel_count > 4 or (channel_count > 1 and is_grey and not has_alpha):
                self.channel_names = _list_channel_names(ome_image, channel_count)

    def read_pixels(self, row_fractions: np.ndarray, column_fractions: np.ndarray) -> np.ndarray:
        with tifffile.TiffFile(self._path) as tiff:
            series = tiff.series[find_largest_series(tiff)]
            levels: list[list[Any]] = [[page] for page in list_pyramid_pages(tiff, series)]
            if self._has_channel_pages:
                levels = [list(level.pages) for level in series.levels]
            sufficient_levels = [
                pages
                for pages in levels
                if pages[0].keyframe.imagewidth >= 2 * len(column_fractions)
            ]
            pages = (sufficient_levels or levels[:1])[-1]
            rows = _convert_to_indices(row_fractions, pages[0].keyframe.imagelength)
            columns = _convert_to_indices(column_fractions, pages[0].keyframe.imagewidth)
            return np.dstack([_read_page_pixels(page, rows, columns) for page in pages])


def _replace_palette_with_indices(png: bytes) -> bytes:
    """Return `png` with the grey `(i, i, i)` for index i, since libvips applies the palette."""
    start = 8
    while png[start + 4 : start + 8] != b"PLTE":
        start += 12 + struct.unpack_from(">I", png, start)[0]
    (length,) = struct.unpack_from(">I", png, start)
    chunk = b"PLTE" + np.arange(length // 3, dtype=np.uint8).repeat(3).tobytes()
    return png[: start + 4] + chunk + zlib.crc32(chunk).to_bytes(4) + png[start + 12 + length :]


class _ImageMaskReader(MaskReader):
    def __init__(self, path: Path, header: Image.Image) -> None:
        if header.mode == "CMYK":
            raise ValueError(_CMYK_MESSAGE)
        self._path, self._format, self._stored_size = path, header.format, header.size
        exif = Image.Exif()
        exif.load(header.info.get("exif", b""))  # `getexif` would decode a whole PNG.
        self._orientation = exif.get(ExifTags.Base.Orientation)
        self._is_transposed = self._orientation in {5, 6, 7, 8}
        self.size = header.size[::-1] if self._is_transposed else header.size
        self.is_lossy = header.format == "JPEG"
        self.names = _parse_class_names(header.info.get("Description"))
        if header.mode == "P" and header.palette:
            channel_count = len(header.palette.rawmode or "RGB")
            colours = np.frombuffer(bytes(header.palette.palette), np.uint8).reshape(
                -1, channel_count
            )
            self.palette = colours[:, 2::-1] if header.format == "BMP" else colours
            alphas = header.info.get("transparency", b"")
            self.transparent_indices = (
                (alphas,)
                if isinstance(alphas, int)
                else tuple(index for index, alpha in enumerate(alphas) if not alpha)
            )

    def read_pixels(self, row_fractions: np.ndarray, column_fractions: np.ndarray) -> np.ndarray:
        if self._is_transposed:
            row_fractions, column_fractions = column_fractions, row_fractions
        width, height = self._stored_size
        rows = _convert_to_indices(row_fractions, height)
        columns = _convert_to_indices(column_fractions, width)
        row_step = -1 if self._orientation in {3, 4, 6, 7} else 1
        pixels = self._read_stored_pixels(
            rows if row_step == 1 else height - 1 - rows[::-1],
            width - 1 - columns if self._orientation in {2, 3, 7, 8} else columns,
        )[::row_step]
        return pixels.swapaxes(0, 1) if self._is_transposed else pixels

    def _read_stored_pixels(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        if self._format == "BMP":
            with Image.open(self._path) as bitmap:
                return np.atleast_3d(np.asarray(bitmap))[np.ix_(rows, columns)]

        import pyvips  # Pillow decodes a PNG only as a whole.

        width, height = self._stored_size
        content = self._path.read_bytes()
        if self.palette is not None:
            content = _replace_palette_with_indices(content)
        image = pyvips.Image.new_from_buffer(content, "", access="sequential", fail_on="truncated")
        region, band_height = pyvips.Region.new(image), max(_BAND_BYTES // (4 * width), 1)
        dtype = np.uint16 if image.format == "ushort" else np.uint8
        pixels = np.empty((len(rows), len(columns), image.bands), dtype)
        for top in range(0, height, band_height):
            band = np.frombuffer(region.fetch(0, top, width, min(band_height, height - top)), dtype)
            row_slice = slice(*rows.searchsorted([top, top + band_height]))
            pixels[row_slice] = band.reshape(-1, width, image.bands)[
                np.ix_(rows[row_slice] - top, columns)
            ]
        return pixels if self.palette is None else pixels[..., :1]


def pack_colours(rgb: np.ndarray) -> np.ndarray:
    """Pack `(..., 3)` RGB into int32 values 0xRRGGBB."""
    red, green, blue = (rgb[..., channel].astype(np.int32) for channel in range(3))
    return red << 16 | green << 8 | blue


def open_mask_reader(path: Path) -> MaskReader:
    if is_tiff(path):
        return _TiffMaskReader(path)
    with path.open("rb") as file:
        # `Image.open` would reject a large image, although only its header is read here.
        read_header = _HEADER_READERS.get(file.peek(2)[:2])
        if not file.peek(1):
            raise ValueError("it is empty")
        if read_header is None:
            raise ValueError("it is neither GeoJSON, XML, nor a TIFF, PNG, JPEG or BMP mask")
        return _ImageMaskReader(path, read_header(file))
