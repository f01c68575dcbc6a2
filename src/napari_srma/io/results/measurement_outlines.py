"""The outlines that a user drew to measure a slide, which are saved automatically."""

import dataclasses
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import shapely
from pydantic import BaseModel
from shapely.geometry import shape

from napari_srma.analysis.measurement.formatting import ZONE_TITLES
from napari_srma.analysis.measurement.rulers import Ruler
from napari_srma.analysis.measurement.settings import MeasureSettings
from napari_srma.core.atomic_write import write_atomically
from napari_srma.core.errors import InputError, UnreadableFileError
from napari_srma.io.results.corrections import get_corrections_directory

_FIELD_NAME, _REGION_PREFIX = "Field", "Region"


def _get_store_path(slide_id: str) -> Path:
    return get_corrections_directory() / f"{slide_id}.geojson"


@dataclass(frozen=True)
class MeasurementOutlines:
    zones: dict[str, shapely.Geometry] = dataclasses.field(default_factory=dict)
    regions: list[shapely.Geometry] = dataclasses.field(default_factory=list)
    field: tuple[float, float] | None = None
    settings: MeasureSettings = dataclasses.field(default_factory=MeasureSettings)
    region_names: tuple[str, ...] = ()
    """The names of `regions`. Unless there is one for each, the regions are numbered."""
    rulers: tuple[Ruler, ...] = ()
    reviewer: str = ""
    comment: str = ""
    """`reviewer` and `comment` are printed in the slide's report."""

    def with_zone(self, zone: str, outlines: list[shapely.Geometry]) -> Self:
        """Set `zone` to the union of `outlines`, where one inside another is a hole.

        With no outlines, the zone is detected automatically again.
        """
        area = shapely.Polygon()
        for outline in sorted(outlines, key=shapely.area, reverse=True):
            is_hole = area.covers(outline) and outline.area < area.area
            area = area.difference(outline) if is_hole else area.union(outline)
        zones = self.zones | {zone: area}
        return replace(
            self, zones={name: outline for name, outline in zones.items() if outline.area}
        )

    def reset_outlines(self) -> Self:
        """Return a copy without zones, regions and field. Rulers, settings and remarks remain."""
        return replace(self, zones={}, regions=[], region_names=(), field=None)

    @property
    def named_regions(self) -> dict[str, shapely.Geometry]:
        if len(self.region_names) == len(self.regions):
            return dict(zip(self.region_names, self.regions, strict=True))
        return {
            f"{_REGION_PREFIX} {index}": outline
            for index, outline in enumerate(self.regions, start=1)
        }

    def to_measure_options(self) -> dict[str, Any]:
        """Return the keyword arguments for `measure`."""
        return {
            "bed": self.zones.get("tumour_bed"),
            "macrodissection": self.zones.get("macrodissection"),
            "regions": self.named_regions,
            "field": self.field,
            "rulers": self.rulers,
            "reviewer": self.reviewer,
            "comment": self.comment,
            **dict(self.settings),
        }

    def has_same_zones(self, other: Self) -> bool:
        """Return whether `other` differs at most in its rulers, reviewer and comment."""
        return other == replace(
            self, rulers=other.rulers, reviewer=other.reviewer, comment=other.comment
        )

    def contains(self, other: Self) -> bool:
        """Return whether every outline of `other` is kept. Fields and rulers may have moved."""
        geometries = {geometry.wkb for geometry in (*self.zones.values(), *self.regions)}
        return (
            (self.field is not None or other.field is None)
            and len(self.rulers) >= len(other.rulers)
            and other.comment in self.comment
            and all(item.wkb in geometries for item in (*other.zones.values(), *other.regions))
        )


class _OutlinesFile(BaseModel):
    """The content of outlines.json. Geometries are WKT, in full-resolution slide pixels."""

    format_version: Literal[1] = 1
    zones: dict[Literal["tumour_bed", "macrodissection"], str]
    regions: list[str]
    region_names: tuple[str, ...]
    field: tuple[float, float] | None
    settings: MeasureSettings
    rulers: tuple[Ruler, ...] = ()
    reviewer: str = ""
    comment: str = ""


def write_outlines(path: Path, outlines: MeasurementOutlines) -> None:
    content = _OutlinesFile.model_validate(
        {
            **vars(outlines),
            "zones": {zone: geometry.wkt for zone, geometry in outlines.zones.items()},
            "regions": [geometry.wkt for geometry in outlines.regions],
        }
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(content.model_dump_json(), "utf-8")


def read_outlines(path: Path) -> MeasurementOutlines:
    """Read `path`, or return no outlines if it does not exist."""
    if not path.exists():
        return MeasurementOutlines()
    try:
        content = _OutlinesFile.model_validate_json(path.read_bytes())
        return MeasurementOutlines(
            zones={zone: shapely.from_wkt(text) for zone, text in content.zones.items()},
            regions=[shapely.from_wkt(text) for text in content.regions],
            field=content.field,
            settings=content.settings,
            region_names=content.region_names,
            rulers=content.rulers,
            reviewer=content.reviewer,
            comment=content.comment,
        )
    except (OSError, ValueError, InputError, shapely.errors.ShapelyError) as error:
        raise UnreadableFileError(
            path, "is damaged, or from a newer napari-srma", "Update it, or move the file away."
        ) from error


def load_legacy_outlines(slide_id: str) -> MeasurementOutlines:
    """Read the slide's outlines from the store of version 0.4.0."""
    path = _get_store_path(slide_id)
    if not path.exists():
        return MeasurementOutlines()
    try:
        outlines = {
            feature["properties"]["classification"]["name"]: shape(feature["geometry"])
            for feature in json.loads(path.read_bytes())["features"]
        }
    except (OSError, ValueError, LookupError, TypeError, shapely.errors.ShapelyError) as error:
        raise UnreadableFileError(path, "is damaged", "Move the file away.") from error
    return MeasurementOutlines(
        zones={zone: outlines[name] for zone, name in ZONE_TITLES.items() if name in outlines},
        regions=[outline for name, outline in outlines.items() if name.startswith(_REGION_PREFIX)],
        field=outlines[_FIELD_NAME].centroid.coords[0] if _FIELD_NAME in outlines else None,
    )
