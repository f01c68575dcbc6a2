"""A TIFF file's resolution, objective and integrity checks."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from defusedxml import ElementTree

from napari_srma.core.errors import UnreadableFileError
from napari_srma.slides.resolution import MICRONS_PER_UNIT, Objective, Resolution

TIFF_MAGICS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MAX_SIDE_PX = 2_000_000
_TAG_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}
_SCANNER_SOURCE = "scanner metadata"


@dataclass(frozen=True)
class SeriesMetadata:
    """What a vendor's or OME's description says about one series."""

    resolution: Resolution = Resolution()  # noqa: RUF009
    objective: Objective | None = None
    significant_bits: int | None = None


def is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in TIFF_MAGICS


def list_pages(tiff: tifffile.TiffFile) -> list[tifffile.TiffPage]:
    return [page.aspage() for page in tiff.pages]


def check_not_truncated(path: Path, pages: Sequence[Any]) -> None:
    """Check each `TiffPage` or `TiffFrame` against the size of its file."""
    for page in pages:
        if (
            np.add(page.dataoffsets, page.databytecounts).max(initial=0)
            > page.parent.filehandle.size
        ):
            raise UnreadableFileError(path, "is truncated: some of its tiles lie past its end")
        if (
            not 0 < math.prod(page.keyframe.chunked) <= len(page.dataoffsets)
            or max(page.shape) > _MAX_SIDE_PX
        ):
            raise UnreadableFileError(path, "is damaged: its size does not match its tiles")


def list_ome_metadata(xml: str | bytes) -> list[SeriesMetadata]:
    """Describe each image in OME-XML that has pixel data."""
    root = ElementTree.fromstring(xml)
    powers = {
        objective.get("ID"): objective.get("NominalMagnification")
        for objective in root.iterfind(".//{*}Objective")
    }
    descriptions = []
    for image in root.iterfind("{*}Image"):
        pixels, settings = image.find("{*}Pixels"), image.find("{*}ObjectiveSettings")
        if pixels is None or pixels.find("{*}TiffData") is None:
            continue
        x_um, y_um = (
            float(pixels.get(f"PhysicalSize{axis}", 0))
            * MICRONS_PER_UNIT.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0)
            for axis in "XY"
        )
        if settings is not None:
            power = powers.get(settings.get("ID"))
        else:
            power = next(iter(powers.values())) if len(powers) == 1 else None
        descriptions.append(
            SeriesMetadata(
                Resolution.from_metadata(x_um, y_um, "OME metadata"),
                Objective.from_metadata(power, is_nominal=False),
                int(pixels.get("SignificantBits", 0)) or None,
            )
        )
    return descriptions


def _list_leica_metadata(xml: str) -> list[SeriesMetadata]:
    descriptions = []
    for image in ElementTree.fromstring(xml).iterfind("{*}collection/{*}image"):
        pixels, view = image.find("{*}pixels"), image.find("{*}view")
        x_um, y_um = (  # The view is in nm.
            float(view.get(name)) / 1000 / float(pixels.get(name)) for name in ("sizeX", "sizeY")
        )
        objective = Objective.from_metadata(image.findtext(".//{*}objective"), is_nominal=False)
        resolution = Resolution.from_metadata(x_um, y_um, _SCANNER_SOURCE)
        descriptions.append(SeriesMetadata(resolution, objective))
    return descriptions


def _read_vendor_metadata(tiff: tifffile.TiffFile) -> SeriesMetadata:
    """Read the description of a format that has one scan in each file."""
    first_page = tiff.pages.first
    if first_page.is_svs:
        text, patterns = first_page.description, (r"\|\s*MPP\s*=([^|]+)", r"\|\s*AppMag\s*=([^|]+)")
    elif tiff.is_qpi:
        text = first_page.description
        patterns = r"<PixelSizeMicrons>([^<]+)", r"<Magnification>([^<]+)"
    elif tiff.is_bif:
        text = str(first_page.tags.valueof("XMP"))
        patterns = r'ScanRes="([^"]+)', r'Magnification="([^"]+)'
    else:
        return SeriesMetadata()
    # Scanners in some countries write a decimal comma.
    mpp, power = (
        match[1].replace(",", ".") if (match := re.search(pattern, text)) else None
        for pattern in patterns
    )
    return SeriesMetadata(
        Resolution.from_metadata(mpp, None, _SCANNER_SOURCE),
        Objective.from_metadata(power, is_nominal=True),
    )


def list_series_metadata(tiff: tifffile.TiffFile) -> list[SeriesMetadata]:
    """Describe each of `tiff.series`."""
    match tiff.series[0].kind:
        case "ome":
            descriptions = list_ome_metadata(tiff.ome_metadata or "")
        case "scn":
            descriptions = _list_leica_metadata(tiff.pages.first.description)
        case _:
            return [_read_vendor_metadata(tiff)] * len(tiff.series)
    return descriptions + [SeriesMetadata()] * (len(tiff.series) - len(descriptions))


def add_tag_resolution(metadata: SeriesMetadata, page: tifffile.TiffPage) -> SeriesMetadata:
    """Use the TIFF tags as a last resort, since they often hold a print setting."""
    tiff = page.parent
    if (
        metadata.resolution != Resolution()
        or "XResolution" not in page.tags
        or (page.resolution == (1, 1) and not tiff.is_imagej)
    ):
        return metadata
    unit = (tiff.imagej_metadata or {}).get("unit") or _TAG_UNITS.get(page.resolutionunit, "")
    x_density, y_density = page.resolution
    if "YResolution" not in page.tags:
        y_density = x_density
    resolution = Resolution.from_density(x_density, y_density, unit, "TIFF tags")
    return replace(metadata, resolution=resolution)


def has_overlapping_tiles(tiff: tifffile.TiffFile) -> bool:
    """Return whether the tiles of a Ventana BIF file need stitching."""
    descriptions = (str(page.tags.valueof("XMP")) for page in list_pages(tiff))
    return any(re.search(r'Overlap[XY]="-?0*\.?0*[1-9]', text) for text in descriptions)
