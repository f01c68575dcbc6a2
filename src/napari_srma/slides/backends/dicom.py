"""DICOM slides. OpenSlide reads the usual kind, and the others are read frame by frame."""

import errno
import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
from pydicom import encaps, filereader, uid

from napari_srma.core.errors import UnreadableFileError
from napari_srma.slides.backends.base import (
    CONVERSION_REMEDY,
    Backend,
    NotColourError,
    UnsupportedFormatError,
    compute_downsample,
    create_level,
    list_level_downsamples,
)
from napari_srma.slides.backends.openslide import OpenSlideBackend
from napari_srma.slides.backends.pixel_format import (
    SampleBackend,
    convert_ycbcr_to_rgb,
    decode_jpeg,
    is_ycbcr_jpeg,
)
from napari_srma.slides.discovery import is_dicom
from napari_srma.slides.resolution import Objective, Resolution

_PER_FRAME_GROUPS_TAG = 0x52009230
_PIXEL_DATA_TAG, _ELEMENT_HEADER_BYTES = b"\xe0\x7f\x10\x00O", 12
_SEARCH_BYTES = 2**18
_DECODERS: dict[str, Callable[[bytes], np.ndarray]] = {
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, imagecodecs.jpeg2k_decode),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, imagecodecs.jpegls_decode),
    **{f"1.2.840.10008.1.2.4.{number}": imagecodecs.jpegxl_decode for number in (110, 111, 112)},
}

type _Frames = dict[tuple[int, int], tuple["_Instance", int]]
"""The file and the frame index of each (column, row) of one focal plane of one level."""


class _Instance:
    """One file. Per-frame metadata is slow to parse, so it is read only on demand."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            self.header = filereader.read_partial(
                file, lambda tag, *_: tag >= _PER_FRAME_GROUPS_TAG
            )
            self._header_length = file.tell()
        self.syntax = self.header.file_meta.get("TransferSyntaxUID")
        self.size = tuple(
            self.header.get(f"TotalPixelMatrix{axis}", 0) for axis in ("Columns", "Rows")
        )
        self.tile = self.header.get("Columns", 0), self.header.get("Rows", 0)

    def has_type(self, image_type: str) -> bool:
        return all(self.size) and image_type in self.header.get("ImageType", ())

    @property
    def is_tagged_ycbcr(self) -> bool:
        return self.header.PhotometricInterpretation.startswith("YBR")

    @cached_property
    def _pixel_offset(self) -> int:
        """Find the pixel data by its tag, which is faster than parsing the frames' metadata."""
        with self.path.open("rb") as file:
            for start in range(self._header_length, self.path.stat().st_size, _SEARCH_BYTES):
                file.seek(start)
                offset = file.read(_SEARCH_BYTES + len(_PIXEL_DATA_TAG)).find(_PIXEL_DATA_TAG)
                if offset >= 0:
                    return start + offset + _ELEMENT_HEADER_BYTES
        raise UnreadableFileError(self.path, "is truncated: it has no pixel data")

    @cached_property
    def is_ycbcr(self) -> bool:
        """Return the colour space of the frames, which for JPEG is decided by the first of them."""
        if self.syntax == uid.JPEGBaseline8Bit:
            with self.path.open("rb") as file:
                file.seek(self._pixel_offset)
                encaps.parse_basic_offsets(file)
                data = next(encaps.generate_fragments(file))
            with suppress(OSError, RuntimeError):  # The frame is corrupt.
                return is_ycbcr_jpeg(data, is_tagged_ycbcr=self.is_tagged_ycbcr)
        return self.is_tagged_ycbcr

    @cached_property
    def fragment_offsets(self) -> list[int]:
        with self.path.open("rb") as file:
            file.seek(self._pixel_offset)
            encaps.parse_basic_offsets(file)
            return encaps.parse_fragments(file)[1]

    def check_decodable(self) -> None:
        frame_count = int(self.header.NumberOfFrames)
        if self.syntax == uid.ExplicitVRLittleEndian:
            is_complete = self._get_frame_offset(frame_count) <= self.path.stat().st_size
        elif self.syntax == uid.JPEGBaseline8Bit or self.syntax in _DECODERS:
            is_complete = len(self.fragment_offsets) >= frame_count
            if len(self.fragment_offsets) > frame_count:
                cause = "splits its frames into fragments"
                raise UnsupportedFormatError(self.path, cause, CONVERSION_REMEDY)
        else:
            cause = f"has the unsupported transfer syntax {self.syntax.name}"
            raise UnsupportedFormatError(self.path, cause, CONVERSION_REMEDY)
        if not is_complete:
            raise UnreadableFileError(self.path, "is truncated: some of its frames are missing")

    def _get_frame_offset(self, index: int) -> int:
        return (
            self._pixel_offset + index * math.prod(self.tile) * 3 * self.header.BitsAllocated // 8
        )

    def read_frame(self, index: int) -> np.ndarray:
        with self.path.open("rb") as file:
            if self.syntax == uid.ExplicitVRLittleEndian:
                file.seek(start := self._get_frame_offset(index))
                data = file.read(self._get_frame_offset(index + 1) - start)
            else:
                file.seek(self.fragment_offsets[index])
                data = next(encaps.generate_fragments(file))
        if self.syntax == uid.JPEGBaseline8Bit:
            return decode_jpeg(data, is_ycbcr=self.is_ycbcr)
        if self.syntax in _DECODERS:
            pixels = _DECODERS[self.syntax](data)
        else:
            samples = np.frombuffer(data, f"<u{self.header.BitsAllocated // 8}")
            is_planar = self.header.get("PlanarConfiguration") == 1
            pixels = samples.reshape(3, -1).T if is_planar else samples
            pixels = pixels.reshape(*self.tile[::-1], 3)
        # JPEG 2000 undoes YBR_ICT and YBR_RCT itself.
        is_converted = self.header.PhotometricInterpretation != "YBR_FULL"
        return pixels if is_converted else convert_ycbcr_to_rgb(pixels)

    def list_frame_positions(self) -> list[tuple[float, int, int]]:
        """List the (z, column, row) of each frame. PS3.3 C.7.6.17.3 defines the implicit order."""
        header, (width, height) = self.header, self.tile
        if header.get("DimensionOrganizationType") == "TILED_FULL" or header.NumberOfFrames == 1:
            column_count, row_count = (
                math.ceil(self.size[0] / width),
                math.ceil(self.size[1] / height),
            )
            start = header.get("ConcatenationFrameOffsetNumber", 0)
            indices = range(start, start + int(header.NumberOfFrames))
            return [
                (
                    index // (column_count * row_count),
                    index % column_count,
                    index // column_count % row_count,
                )
                for index in indices
            ]
        groups = pydicom.dcmread(
            self.path, stop_before_pixels=True
        ).PerFrameFunctionalGroupsSequence
        positions = [group.PlanePositionSlideSequence[0] for group in groups]
        return [
            (
                float(position.get("ZOffsetInSlideCoordinateSystem") or 0),
                (position.ColumnPositionInTotalImagePixelMatrix - 1) // width,
                (position.RowPositionInTotalImagePixelMatrix - 1) // height,
            )
            for position in positions
        ]


def _list_planes(instances: list[_Instance]) -> list[_Frames]:
    """List the focal planes of one level. Each may be a file, or a file may hold several."""
    planes: dict[tuple[str, float], _Frames] = defaultdict(dict)
    for instance in sorted(instances, key=lambda item: item.header.get("InstanceNumber") or 0):
        instance.check_decodable()
        image_uid = instance.header.get("ConcatenationUID") or instance.header.SOPInstanceUID
        positions = instance.list_frame_positions()
        # Scanners that follow a focus map record another z for each tile of one plane.
        is_stack = len({position[1:] for position in positions}) < len(positions)
        for index, (z, column, row) in sorted(enumerate(positions), key=lambda item: item[1][0]):
            is_implicit = isinstance(z, int)
            planes[image_uid, z if is_stack or is_implicit else 0][column, row] = instance, index
    return list(planes.values())


class _FrameBackend(SampleBackend):
    format = "dicom"

    def __init__(self, frames_by_level: list[_Frames]) -> None:
        instances = [next(iter(frames.values()))[0] for frames in frames_by_level]
        base = instances[0]
        self.significant_bits = base.header.get("BitsStored")
        self.levels, self._frames = [], []
        for instance, frames in zip(instances, frames_by_level, strict=True):
            if level := create_level(base.size, base.tile, instance.size, instance.tile):
                self.levels.append(level)
                self._frames.append(frames)

    def read_samples(self, level: int, column: int, row: int) -> np.ndarray | None:
        if (column, row) not in self._frames[level]:
            return None
        instance, index = self._frames[level][column, row]
        return instance.read_frame(index)


def _list_series_instances(path: Path, series_uid: str) -> list[_Instance]:
    """List the files of the series in the directory of `path`, without copies."""
    instances = {}
    for file_path in sorted({path, *filter(is_dicom, path.parent.glob("[!.]*"))}):
        try:
            instance = _Instance(file_path)
        except Exception as error:  # It may be a damaged file of another slide.
            if isinstance(error, OSError) and error.errno in (errno.EIO, errno.ESTALE):
                raise
            continue
        if instance.header.get("SeriesInstanceUID") == series_uid:
            instances[instance.header.get("SOPInstanceUID"), instance.size] = instance
    return list(instances.values())


def _list_levels(path: Path) -> list[list[_Instance]]:
    """List the files of each level of the series that `path` belongs to, largest first."""
    header = _Instance(path).header
    if header.get("SOPClassUID") != uid.VLWholeSlideMicroscopyImageStorage:
        cause = "is a DICOM file, but not a whole-slide image"
        raise UnsupportedFormatError(path, cause, "Open a slide, or export it as TIFF or PNG.")
    instances = _list_series_instances(path, header.get("SeriesInstanceUID"))
    levels = defaultdict(list)
    for instance in instances:
        if instance.has_type("VOLUME"):
            levels[instance.size].append(instance)
    for instance in instances:
        if instance.has_type("THUMBNAIL"):  # The standard makes it the coarsest level.
            levels.setdefault(instance.size, [instance])
    if not levels:
        raise UnreadableFileError(
            path,
            "is a label or an overview, and no scan of its DICOM series is beside it",
            "Copy all files of the series into one directory.",
        )
    return [levels[size] for size in sorted(levels, reverse=True)]


def _is_usual_level(base: _Instance, instances: list[_Instance]) -> bool:
    """Return whether the level has one focal plane, no padding, and colours as tagged."""
    instance, *other_instances = instances
    scales = list_level_downsamples(base.size, instance.size, base.tile)
    return (
        not other_instances
        and instance.header.get("TotalPixelMatrixFocalPlanes", 1) == 1
        and scales == [compute_downsample(base.size, instance.size)]
        and instance.is_ycbcr == instance.is_tagged_ycbcr
    )


def _open_frame_planes(levels: list[list[_Instance]]) -> list[Backend]:
    planes_by_level = list(map(_list_planes, levels))
    plane_count = len(planes_by_level[0])
    # Coarser levels may hold only one plane, which then serves all.
    planes_by_level = [planes for planes in planes_by_level if len(planes) in (1, plane_count)]
    return [
        _FrameBackend([planes[index % len(planes)] for planes in planes_by_level])
        for index in range(plane_count)
    ]


def _set_metadata(backend: Backend, header: pydicom.Dataset) -> None:
    with suppress(AttributeError, LookupError, TypeError):
        measures = header.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
        y_um, x_um = (round(1000 * float(value), 9) for value in measures.PixelSpacing)
        backend.resolution = Resolution.from_metadata(x_um, y_um, "scanner metadata")
    for optical_path in header.get("OpticalPathSequence", [])[:1]:
        backend.icc_profile = optical_path.get("ICCProfile")
        power = optical_path.get("ObjectiveLensPower")
        backend.objective = Objective.from_metadata(power, is_nominal=False)


def open_dicom_planes(path: Path, resources: ExitStack) -> list[Backend]:
    """Open each focal plane of the series that the file `path` belongs to."""
    levels = _list_levels(path)
    header = levels[0][0].header
    if header.get("SamplesPerPixel") != 3:
        raise NotColourError(path, "only greyscale channels")
    planes: list[Backend] = []
    if all(_is_usual_level(levels[0][0], instances) for instances in levels):
        with suppress(UnreadableFileError):  # OpenSlide lacks several transfer syntaxes.
            backend = OpenSlideBackend(path)
            resources.callback(backend.close)
            planes = [backend]
    planes = planes or _open_frame_planes(levels)
    for plane in planes:
        _set_metadata(plane, header)
    return planes
