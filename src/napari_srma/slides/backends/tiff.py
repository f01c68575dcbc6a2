"""Aperio, OME and generic TIFF. Decoding tiles directly is several times faster than OpenSlide."""

import errno
import math
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import imagecodecs
import numpy as np
import simplejpeg
import tifffile
from PIL import Image, ImageCms
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from napari_srma.slides.backends.base import (
    PyramidLevel,
    compute_downsample,
    create_level,
    list_level_downsamples,
)
from napari_srma.slides.backends.pixel_format import (
    SampleBackend,
    build_srgb_transform,
    convert_cmyk_to_rgb,
    convert_ycbcr_to_rgb,
    is_ycbcr_jpeg,
)
from napari_srma.slides.backends.tiff_metadata import list_pages

# An Adobe marker that tells the decoder that the samples are RGB and need no conversion.
_ADOBE_RGB_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
_RGB_DECODING_COMPRESSIONS = tifffile.TIFF.IMAGE_COMPRESSIONS
_REDUCTIONS = (2, 4, 8)
_JPEG2000_COMPRESSIONS = {
    COMPRESSION.JPEG2000,
    COMPRESSION.JPEG_2000_LOSSY,
    COMPRESSION.APERIO_JP2000_RGB,
}


def get_page_size(page: tifffile.TiffPage) -> tuple[int, int]:
    return page.imagewidth, page.imagelength


def get_tile_size(page: tifffile.TiffPage) -> tuple[int, int]:
    """Return (width, height). A strip counts as a tile as wide as the image."""
    if page.is_tiled:
        return page.tilewidth, page.tilelength
    return page.imagewidth, page.rowsperstrip


def find_largest_series(tiff: tifffile.TiffFile) -> int:
    return int(np.argmax([math.prod(get_page_size(series.keyframe)) for series in tiff.series]))


def list_pyramid_pages(
    tiff: tifffile.TiffFile, series: tifffile.TiffPageSeries
) -> list[tifffile.TiffPage]:
    """List the unpadded levels, widest first, without label and macro images."""
    base_page = series.keyframe
    full_size, tile = get_page_size(base_page), get_tile_size(base_page)
    pages = [level.keyframe for level in series.levels]
    if not tiff.is_ome:
        pages += [page for page in list_pages(tiff) if page.is_tiled]
    pages_by_width: dict[int, tifffile.TiffPage] = {}
    for page in pages:
        scales = list_level_downsamples(full_size, get_page_size(page), tile)
        if (
            len(scales) == 1
            and scales[0] == compute_downsample(full_size, get_page_size(page))
            and page.samplesperpixel == base_page.samplesperpixel
        ):
            pages_by_width.setdefault(page.imagewidth, page)
    return [pages_by_width[width] for width in sorted(pages_by_width, reverse=True)]


@dataclass(frozen=True, eq=False)
class TiffImage:
    """One focal plane at one resolution."""

    pages: tuple[Any, ...]
    """A `TiffPage` or `TiffFrame` with all channels, or one for each."""
    depth_index: int = 0
    """The plane within a page that has `ImageDepth`."""

    @cached_property
    def header(self) -> tifffile.TiffPage:
        return self.pages[0].keyframe

    @property
    def size(self) -> tuple[int, int]:
        return get_page_size(self.header)

    @property
    def channel_count(self) -> int:
        return len(self.pages) * self.header.samplesperpixel

    @cached_property
    def is_planar(self) -> bool:
        return self.header.planarconfig == PLANARCONFIG.SEPARATE or self.header.samplesperpixel == 1

    @cached_property
    def is_plain_jpeg(self) -> bool:
        page = self.header
        layout = page.compression, page.samplesperpixel, page.bitspersample
        return layout == (COMPRESSION.JPEG, 3, 8) and not self.is_planar

    @property
    def is_reducible(self) -> bool:
        """Whether its tiles can be decoded at reduced sizes."""
        page = self.header
        is_plain_jpeg2000 = (
            page.compression in _JPEG2000_COMPRESSIONS
            and (page.samplesperpixel, page.bitspersample, page.tiledepth) == (3, 8, 1)
            and not self.is_planar
            and not any(side % max(_REDUCTIONS) for side in get_tile_size(page))
        )
        return page.is_tiled and (self.is_plain_jpeg or is_plain_jpeg2000)

    def list_segments(self, column: int, row: int) -> list[tuple[Any, int]]:
        """List the page and the index of each tile or strip that holds channels of one tile."""
        header, (tile_width, tile_height) = self.header, get_tile_size(self.header)
        column_count = math.ceil(header.imagewidth / tile_width)
        slice_length = column_count * math.ceil(header.imagelength / tile_height)
        index = self.depth_index // header.tiledepth * slice_length + row * column_count + column
        channel_length = slice_length * math.ceil(header.imagedepth / header.tiledepth)
        return [
            (page, index + channel * channel_length)
            for page in self.pages
            for channel in range(header.samplesperpixel if self.is_planar else 1)
        ]


class TiffBackend(SampleBackend):
    """One focal plane. JPEG and JPEG 2000 tiles also decode at reduced sizes, as extra levels."""

    format = "TIFF"

    def __init__(self, images: Sequence[TiffImage]) -> None:
        """`images` are the levels, largest first. The caller closes their file."""
        self._file_lock = threading.Lock()
        self._jpeg_markers: dict[TiffImage, bytes] = {}
        self._header = header = images[0].header
        self.significant_bits = header.bitspersample
        self.has_palette = header.photometric == PHOTOMETRIC.PALETTE
        self.is_premultiplied = EXTRASAMPLE.ASSOCALPHA in header.extrasamples
        self.levels, self._level_sources = [], []
        for reduction in (1, *_REDUCTIONS):
            for image in images:
                tile = get_tile_size(image.header)
                level = create_level(images[0].size, get_tile_size(header), image.size, tile)
                if level and (reduction == 1 or image.is_reducible):
                    self.levels.append(_reduce_level(level, reduction, image.is_plain_jpeg))
                    self._level_sources.append((image, reduction))

    def _read_segment(self, page: Any, index: int) -> bytes:
        file, byte_count = page.parent.filehandle, page.databytecounts[index]
        with self._file_lock:
            file.open()  # tifffile closes the other files of a multi-file OME-TIFF.
            file.seek(page.dataoffsets[index])
            data = file.read(byte_count)
        if len(data) < byte_count:  # The length was checked when the file was opened.
            raise OSError(errno.EIO, "the file became shorter while it was open")
        return data

    def read_samples(self, level: int, column: int, row: int) -> np.ndarray | None:
        image, reduction = self._level_sources[level]
        segments = image.list_segments(column, row)
        if not all(page.databytecounts[index] for page, index in segments):
            return None  # Scanners omit tiles of plain glass.
        if image.is_plain_jpeg:
            width, height = self.levels[level].tile if reduction > 1 else (0, 0)
            header = image.header.jpegtables or b"\xff\xd8\xff\xd9"
            data = header[:-2] + self._get_jpeg_marker(image) + self._read_segment(*segments[0])[2:]
            return simplejpeg.decode_jpeg(data, min_width=width, min_height=height)
        if reduction > 1:
            samples = _decode_reduced_jpeg2000(self._read_segment(*segments[0]), reduction)
            return self._convert_colours(image, samples)
        channels = [self._decode_segment(image, page, index) for page, index in segments]
        return self._convert_colours(image, np.dstack(channels) if image.is_planar else channels[0])

    def _get_jpeg_marker(self, image: TiffImage) -> bytes:
        """Return the marker that makes the decoder assume the right colour space."""
        if image not in self._jpeg_markers:
            is_rgb = image.header.photometric == PHOTOMETRIC.RGB and not self._is_ycbcr(image)
            # A JFIF marker in a tile correctly overrides this one.
            self._jpeg_markers[image] = _ADOBE_RGB_MARKER if is_rgb else b""
        return self._jpeg_markers[image]

    def _is_ycbcr(self, image: TiffImage) -> bool:
        """Inspect the largest tile of an image that is tagged as RGB."""
        page, tables = image.pages[0], image.header.jpegtables
        data = self._read_segment(page, int(np.argmax(page.databytecounts)))
        with suppress(OSError, RuntimeError):  # The tile is corrupt.
            return is_ycbcr_jpeg(tables[:-2] + data[2:] if tables else data, is_tagged_ycbcr=False)
        return False

    def _decode_segment(self, image: TiffImage, page: Any, index: int) -> np.ndarray:
        header, data = page.keyframe, self._read_segment(page, index)
        if image.is_planar and header.compression == COMPRESSION.JPEG:
            # tifffile refuses planes tagged as YCbCr, which is how Bio-Formats tags all JPEG.
            return np.atleast_3d(imagecodecs.jpeg_decode(data, tables=page.jpegtables))
        decoded = header.decode(data, index, jpegtables=page.jpegtables)[0]
        return decoded[image.depth_index % header.tiledepth]

    @cached_property
    def _cmyk_transform(self) -> ImageCms.ImageCmsTransform | None:
        return build_srgb_transform(self._header.iccprofile, "CMYK")

    def _convert_colours(self, image: TiffImage, samples: np.ndarray) -> np.ndarray:
        header = image.header
        match header.photometric:
            case PHOTOMETRIC.PALETTE if len(image.pages) == 1:
                colormap: Any = header.colormap
                # The specification asks for 16 bits, but some writers store 8.
                colours = colormap >> 8 if colormap.max() > 255 else colormap
                return colours.T.astype(np.uint8).take(samples[..., 0], axis=0)
            case PHOTOMETRIC.SEPARATED:
                inks = (samples[..., :4] >> max(header.bitspersample - 8, 0)).astype(np.uint8)
                cmyk = Image.frombytes("CMYK", inks.shape[1::-1], inks.tobytes())
                return convert_cmyk_to_rgb(cmyk, self._cmyk_transform)
            case PHOTOMETRIC.YCBCR if _needs_ycbcr_conversion(image):
                return convert_ycbcr_to_rgb(samples[..., :3])
        return samples[..., :3] if EXTRASAMPLE.UNSPECIFIED in header.extrasamples else samples


def _decode_reduced_jpeg2000(data: bytes, reduction: int) -> np.ndarray:
    try:
        return imagecodecs.jpeg2k_decode(data, skipres=reduction.bit_length() - 1)
    except imagecodecs.Jpeg2kError:  # The tile may have too few wavelet levels.
        return imagecodecs.jpeg2k_decode(data)[::reduction, ::reduction].copy()


def _needs_ycbcr_conversion(image: TiffImage) -> bool:
    if image.header.compression not in _RGB_DECODING_COMPRESSIONS:
        return True
    tiff = image.header.parent
    is_bio_formats = tiff.is_ome or "Bio-Formats" in tiff.pages.first.software
    return image.is_planar and not is_bio_formats


def _reduce_level(level: PyramidLevel, reduction: int, is_jpeg: bool) -> PyramidLevel:
    (width, height), (tile_width, tile_height) = level.size, level.tile
    reduced = PyramidLevel(
        (math.ceil(width / reduction), math.ceil(height / reduction)),
        (tile_width // reduction, tile_height // reduction),
        (level.downsample[0] * reduction, level.downsample[1] * reduction),
    )
    if is_jpeg or reduction == 1:
        return reduced
    # A wavelet's low-pass samples are centred on the first pixel of each square, and aliased.
    offset = (1 - 1 / reduction) / 2
    return replace(reduced, offset=offset, min_oversampling=1.5 if reduction == 2 else 2)
