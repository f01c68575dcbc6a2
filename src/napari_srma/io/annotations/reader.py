"""Opening a ground truth file by its content, with limits on size and nesting."""

import gzip
import io
import json
import logging
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path, PurePosixPath
from xml.etree.ElementTree import Element

import shapely
from defusedxml import DefusedXmlException, ElementTree
from shapely.errors import ShapelyError

from napari_srma.core.errors import InputError
from napari_srma.core.ground_truth import GroundTruth
from napari_srma.core.label_sets import is_ignored_name
from napari_srma.core.slide_frame import SlideFrame
from napari_srma.core.text import decode_file_name, format_count
from napari_srma.io.annotations.geojson import read_geojson
from napari_srma.io.annotations.masks import MaskAnnotation
from napari_srma.io.annotations.outlines import Outlines, subtract_holes
from napari_srma.io.annotations.xml_formats import read_xml

logger = logging.getLogger(__name__)

MAX_FILE_SIZE_MB = 200
_WHOLE_SLIDE_NAME = "Whole slide"
_MAX_DEPTH = 64
_BOM_AND_WHITESPACE = b"\xef\xbb\xbf\xff\xfe\0 \t\r\n"
_TOO_DEEP_MESSAGE = f"it is nested more than {_MAX_DEPTH} levels deep"


def _get_first_character(content: bytes) -> bytes:
    return content[:4096].lstrip(_BOM_AND_WHITESPACE)[:1]


def is_outline_file(path: Path) -> bool:
    """Return whether `path` starts like JSON, XML or an archive, rather than an image."""
    try:
        with path.open("rb") as file:
            header = file.read(4096)
    except OSError:
        return False
    is_dicom = header[128:132] == b"DICM"
    is_text = _get_first_character(header) in {b"{", b"[", b"<"} and not is_dicom
    return is_text or header.startswith((b"PK", b"\x1f\x8b"))


def _get_single_member_name(archive: zipfile.ZipFile) -> str:
    names = [
        name
        for name in archive.namelist()
        if not name.endswith("/") and not PurePosixPath(name).name.startswith(".")
    ]
    if len(names) != 1:
        raise ValueError(f"the archive holds {len(names)} files, so unpack it and choose one")
    return names[0]


def _read_decompressed(path: Path) -> bytes:
    max_bytes = MAX_FILE_SIZE_MB * 2**20
    with path.open("rb") as file:
        signature = file.peek(2)[:2]
        if signature == b"PK":
            with (
                zipfile.ZipFile(file) as archive,
                archive.open(_get_single_member_name(archive)) as member,
            ):
                content = member.read(max_bytes + 1)
        elif signature == b"\x1f\x8b":
            with gzip.open(file) as member:
                content = member.read(max_bytes + 1)
        else:
            content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise ValueError(f"it holds more than the limit of {MAX_FILE_SIZE_MB} MB")
    return content


def _parse_xml(content: bytes) -> Element:
    depth = 0
    events = ElementTree.iterparse(io.BytesIO(content.lstrip()), ("start", "end"))
    for event, _ in events:
        depth += 1 if event == "start" else -1
        if depth > _MAX_DEPTH:
            raise ValueError(_TOO_DEEP_MESSAGE)
    return events.root


def _parse_json(content: bytes) -> object:
    document = json.loads(content)
    nodes = [document]
    for _ in range(_MAX_DEPTH):
        nodes = [
            child
            for node in nodes
            for child in (node.values() if isinstance(node, dict) else node)
            if isinstance(child, dict | list)
        ]
    if nodes:
        raise ValueError(_TOO_DEEP_MESSAGE)
    return document


def read_outlines(path: Path) -> Outlines:
    """Read GeoJSON or XML annotations, which may be zipped or gzipped. Raises `InputError`."""
    source = decode_file_name(path.name)
    try:
        content = _read_decompressed(path)
        match _get_first_character(content):
            case b"<":
                outlines = read_xml(_parse_xml(content))
            case b"{" | b"[":
                outlines = read_geojson(_parse_json(content))
            case _:
                raise ValueError("it is neither GeoJSON nor XML")
        return replace(outlines, source=source, is_in_file_pixels=outlines.origin is not None)
    except DefusedXmlException:
        cause = "it declares XML entities, which are not safe to expand"
    except RecursionError:
        cause = _TOO_DEEP_MESSAGE
    except OSError as error:
        cause = error.strerror or str(error)
    except (
        ValueError,
        SyntaxError,
        EOFError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        cause = str(error)
    except (LookupError, TypeError, AttributeError, OverflowError, ShapelyError):
        cause = "its content is not laid out as annotations are"
    raise InputError(
        f"Cannot read the annotations in {path}: {cause}. "
        "Export them again from QuPath, ASAP, ImageScope, HALO or NDP.view, in UTF-8."
    )


def read_ground_truth(path: Path) -> GroundTruth:
    return read_outlines(path) if is_outline_file(path) else MaskAnnotation(path)


def read_named_regions(path: str | Path, frame: SlideFrame) -> dict[str, shapely.Geometry]:
    """Read an annotation file as one geometry for each name, in slide coordinates.

    Regions such as "Ignore*" are cut out of the others, or out of the whole slide if there are
    no others. Skipped objects are logged as warnings. Raises `InputError`.
    """
    try:
        outlines, notes = read_outlines(Path(path)).place_on_slide(frame)
    except InputError as error:  # The `origin` setting does not apply to these files.
        raise InputError(str(error)) from error
    holes = [region.geometry for region in outlines.regions if is_ignored_name(region.name)]
    regions = [region for region in outlines.regions if not is_ignored_name(region.name)]
    if holes:
        ignored_names = ", ".join(filter(is_ignored_name, outlines.names))
        notes.append(f"Left out: {format_count(len(holes), 'regions')} named {ignored_names}.")
    for note in notes:
        logger.warning("%s: %s", outlines.source, note)
    if not regions:
        return {_WHOLE_SLIDE_NAME: shapely.box(0, 0, *frame.slide_size) - shapely.union_all(holes)}
    regions = subtract_holes(regions, holes)
    return {
        name: shapely.union_all([region.geometry for region in regions if region.name == name])
        for name in dict.fromkeys(region.name for region in regions)
    }


def read_region(path: str | Path, frame: SlideFrame) -> shapely.Geometry:
    """Return the union of `read_named_regions`."""
    return shapely.union_all(list(read_named_regions(path, frame).values()))
