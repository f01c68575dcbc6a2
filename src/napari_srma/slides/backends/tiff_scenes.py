"""Grouping a TIFF file's pages into scenes, focal planes and pyramid levels."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import tifffile
from tifffile import PHOTOMETRIC

from napari_srma.core.errors import InputError, UnreadableFileError
from napari_srma.slides.backends.base import (
    CONVERSION_REMEDY,
    Backend,
    NotColourError,
    UnsupportedFormatError,
    list_level_downsamples,
)
from napari_srma.slides.backends.orientation import apply_orientation
from napari_srma.slides.backends.tiff import (
    TiffBackend,
    TiffImage,
    find_largest_series,
    get_tile_size,
)
from napari_srma.slides.backends.tiff_metadata import (
    SeriesMetadata,
    add_tag_resolution,
    check_not_truncated,
    list_pages,
    list_series_metadata,
)
from napari_srma.slides.sampling import has_same_content
from napari_srma.slides.scenes import Scene

_GENERIC_KINDS = {"generic", "shaped", "uniform", "imagej"}
"""Series whose pyramids tifffile guesses from sizes alone."""
_FORMATS_BY_KIND = {"ome": "OME-TIFF", "scn": "leica", "bif": "ventana"}
_MAX_NAME_LENGTH = 64
_MPP_TOLERANCE = 0.05


@dataclass(eq=False)
class _Pyramid:
    """A scene while it is assembled."""

    planes: list[list[TiffImage]]
    """The levels of each focal plane, largest first."""
    name: str
    metadata: SeriesMetadata

    @property
    def base(self) -> TiffImage:
        return self.planes[0][0]


def _split_series(path: Path, series: tifffile.TiffPageSeries) -> list[list[TiffImage]]:
    """Split one level of a series into scenes, each a list of focal planes."""
    header, pages = series.keyframe, list(series)
    if any(page is None for page in pages):
        raise UnreadableFileError(
            path,
            "lacks some of its planes, which may be in other files",
            "Copy it again, with all OME-TIFF files of its set in one directory.",
        )
    # The series' leading axes run over pages, and the others lie within each page.
    axis_count = next(
        (count for count in range(series.ndim) if math.prod(series.shape[:count]) >= len(pages)), 0
    )
    axes, shape = series.axes[:axis_count], series.shape[:axis_count]
    if math.prod(shape) != len(pages):
        axes, shape = "I", (len(pages),)
    is_grey = header.samplesperpixel == 1
    scenes: dict[tuple, dict[int, list]] = defaultdict(lambda: defaultdict(list))
    for page, indices in zip(pages, np.ndindex(shape), strict=True):
        focal_index = indices[axes.index("Z")] if "Z" in axes else 0
        scene_key = tuple(
            index
            for axis, index in zip(axes, indices, strict=True)
            if axis != "Z" and not (is_grey and axis in "CS")
        )
        scenes[scene_key][focal_index].append(page)
    return [
        [
            TiffImage(tuple(channel_pages), depth_index)
            for channel_pages in planes.values()
            for depth_index in range(header.imagedepth)
        ]
        for planes in scenes.values()
    ]


def _get_page_name(page: tifffile.TiffPage) -> str:
    description = page.description if len(page.description) <= _MAX_NAME_LENGTH else ""
    return f"{page.tags.valueof('PageName', '')} {description}"


def _list_declared_pyramids(path: Path, tiff: tifffile.TiffFile) -> Iterator[_Pyramid]:
    """Yield what the metadata declares. A generic file declares no levels."""
    all_series = list(zip(tiff.series, list_series_metadata(tiff), strict=False))
    if tiff.series[0].kind not in {*_GENERIC_KINDS, "ome", "scn"}:
        all_series = [all_series[find_largest_series(tiff)]]
    for series, metadata in all_series:
        is_generic = series.kind in _GENERIC_KINDS
        for levels in [[level] for level in series.levels] if is_generic else [series.levels]:
            if not any(page is not None and page.parent is tiff for page in levels[0]):
                continue  # Another file of a multi-file OME-TIFF holds this scene.
            for scene in zip(*(_split_series(path, level) for level in levels), strict=False):
                planes = [list(images) for images in zip(*scene, strict=False)]
                page = planes[0][0].pages[0].aspage() if is_generic else series.keyframe
                name = levels[0].name + (_get_page_name(page) if is_generic else "")
                yield _Pyramid(planes, name, add_tag_resolution(metadata, page))


def _get_colour_error(path: Path, image: TiffImage) -> InputError | None:
    photometric, channel_count = image.header.photometric, image.channel_count
    if len(image.pages) > 1 or channel_count == 1:
        is_colour = channel_count == 3 or (channel_count, photometric) == (1, PHOTOMETRIC.PALETTE)
        return None if is_colour else NotColourError.from_channel_count(path, channel_count)
    if photometric in (PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB, PHOTOMETRIC.ITULAB):
        return UnsupportedFormatError(path, "has L*a*b* colours", "Save it as RGB.")
    channel_counts = {
        PHOTOMETRIC.RGB: (3, 4),
        PHOTOMETRIC.YCBCR: (3, 4),
        PHOTOMETRIC.SEPARATED: (4, 5),
    }
    if channel_count in channel_counts.get(photometric, (3,) if image.is_planar else ()):  # type: ignore[call-overload]
        return None
    return NotColourError(path, f"{channel_count} channels that are not RGB")


def _is_decodable(path: Path, image: TiffImage) -> bool:
    is_known = image.header.compression in tifffile.TIFF.DECOMPRESSORS
    return is_known and _get_colour_error(path, image) is None


def _list_level_scales(pyramid: _Pyramid, image: TiffImage) -> list[float]:
    """List the scales at which `image` may be a further level of `pyramid`."""
    base = pyramid.base
    if image.size == base.size or image.channel_count != base.channel_count:
        return []
    scales = list_level_downsamples(base.size, image.size, get_tile_size(base.header))
    return [x_scale for x_scale, _ in scales]


def _is_declared_level(pyramid: _Pyramid, other: _Pyramid, scales: list[float]) -> bool:
    header = other.base.header
    mpp, other_mpp = pyramid.metadata.resolution.mpp, other.metadata.resolution.mpp
    is_thumbnail = pyramid.base.header.is_tiled and not header.is_tiled and not other_mpp
    if header.is_reduced or is_thumbnail:
        return True
    return any(
        mpp and other_mpp and math.isclose(mpp * scale, other_mpp, rel_tol=_MPP_TOLERANCE)
        for scale in scales
    )


def _find_parent(path: Path, pyramids: list[_Pyramid], other: _Pyramid) -> _Pyramid | None:
    """Find the pyramid of which `other` is a level. Pixels decide where the tags do not."""
    fitting = [(pyramid, _list_level_scales(pyramid, other.base)) for pyramid in pyramids]
    fitting = [(pyramid, scales) for pyramid, scales in fitting if scales]
    # A focal plane's level also resembles the neighbouring planes, which may have theirs.
    fitting.sort(key=lambda item: item[0].planes[0][-1].size == other.base.size)
    declared = [
        pyramid for pyramid, scales in fitting if _is_declared_level(pyramid, other, scales)
    ]
    if (len(fitting) > 1 or not declared) and _is_decodable(path, other.base):
        backend = TiffBackend([other.base])
        for pyramid, scales in fitting:
            reference = TiffBackend(pyramid.planes[0])
            if any(has_same_content(path.name, reference, backend, scale) for scale in scales[:3]):
                return pyramid
    return declared[0] if declared else None


def _add_levels(pyramid: _Pyramid, other: _Pyramid) -> None:
    """Add `other` as levels of `pyramid`. Thumbnails may be processed, so they are not used."""
    is_thumbnail = pyramid.base.header.is_tiled and not other.base.header.is_tiled
    if len(other.planes) == len(pyramid.planes) and not is_thumbnail:
        for levels, other_levels in zip(pyramid.planes, other.planes, strict=True):
            sizes = {level.size for level in levels}
            levels += [level for level in other_levels if level.size not in sizes]


def _merge_levels(path: Path, declared: list[_Pyramid]) -> list[_Pyramid]:
    """Attach each image that is a reduced copy of another, and return the rest in file order."""
    pyramids: list[_Pyramid] = []
    for other in sorted(declared, key=lambda pyramid: -math.prod(pyramid.base.size)):
        if parent := _find_parent(path, pyramids, other):
            _add_levels(parent, other)
        elif not (pyramids and other.base.header.is_reduced):
            pyramids.append(other)
    return sorted(pyramids, key=declared.index)


def _merge_focal_planes(path: Path, pyramids: list[_Pyramid]) -> list[_Pyramid]:
    """Join consecutive pages that show the same tissue."""
    merged = pyramids[:1]
    for pyramid in pyramids[1:]:
        previous_levels, levels = merged[-1].planes[-1], pyramid.planes[0]
        if (
            previous_levels[0].size == levels[0].size
            and all(_is_decodable(path, images[0]) for images in (previous_levels, levels))
            and has_same_content(path.name, TiffBackend(previous_levels), TiffBackend(levels))
        ):
            merged[-1].planes += pyramid.planes
        else:
            merged.append(pyramid)
    return merged


def _add_unlisted_levels(tiff: tifffile.TiffFile, pyramid: _Pyramid) -> None:
    """Add the tiled pages that tifffile omits when a vendor's page order is unusual."""
    if len(pyramid.planes) > 1:
        return
    for image in (TiffImage((page,)) for page in list_pages(tiff) if page.is_tiled):
        if _list_level_scales(pyramid, image):
            _add_levels(pyramid, _Pyramid([[image]], "", pyramid.metadata))


def _open_planes(path: Path, tiff: tifffile.TiffFile, pyramid: _Pyramid) -> list[Backend]:
    header, metadata, kind = pyramid.base.header, pyramid.metadata, tiff.series[0].kind
    if header.compression not in tifffile.TIFF.DECOMPRESSORS:
        name = getattr(header.compression, "name", header.compression)
        raise UnsupportedFormatError(path, f"has an unknown compression, {name}", CONVERSION_REMEDY)
    if error := _get_colour_error(path, pyramid.base):
        raise error
    backends = []
    for levels in pyramid.planes:
        backend = TiffBackend(sorted(levels, key=lambda level: -math.prod(level.size)))
        backend.format = "aperio" if header.is_svs else _FORMATS_BY_KIND.get(kind, "TIFF")
        backend.resolution, backend.objective = metadata.resolution, metadata.objective
        backend.significant_bits = metadata.significant_bits or backend.significant_bits
        backend.icc_profile = header.iccprofile
        orientation = header.tags.valueof("Orientation") if kind in _GENERIC_KINDS else None
        backends.append(apply_orientation(backend, orientation))
    return backends


def list_tiff_scenes(path: Path, tiff: tifffile.TiffFile, resources: ExitStack) -> list[Scene]:
    """List the images in `tiff`. Any further files that they need are closed by `resources`."""
    pyramids = list(_list_declared_pyramids(path, tiff))
    if not pyramids:
        raise UnreadableFileError(path, "holds no pixels", "Open another file of its OME-TIFF set.")
    images = [image for pyramid in pyramids for levels in pyramid.planes for image in levels]
    pages = [page for image in images for page in image.pages]
    check_not_truncated(path, pages)
    for other_file in {page.parent for page in pages} - {tiff}:
        resources.callback(other_file.close)
    pyramids, kind = _merge_levels(path, pyramids), tiff.series[0].kind
    if kind in _GENERIC_KINDS:
        pyramids = _merge_focal_planes(path, pyramids)
    elif kind not in {"ome", "scn"}:
        _add_unlisted_levels(tiff, pyramids[0])
        check_not_truncated(path, [image.pages[0] for image in pyramids[0].planes[0]])
    has_tiles = any(pyramid.base.header.is_tiled for pyramid in pyramids)
    return [
        Scene(
            size=pyramid.base.size,
            open_planes=partial(_open_planes, path, tiff, pyramid),
            name=pyramid.name,
            mpp=pyramid.metadata.resolution.mpp,
            is_colour=_get_colour_error(path, pyramid.base) is None,
            is_stored_as_scan=(pyramid.base.header.is_tiled or not has_tiles)
            and not pyramid.metadata.resolution.is_rejected,
        )
        for pyramid in pyramids
    ]
