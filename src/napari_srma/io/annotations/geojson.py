"""GeoJSON as QuPath 0.2 to 0.7 and other tools write it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import shapely

from napari_srma.core.slide_frame import CoordinateOrigin
from napari_srma.io.annotations.outlines import (
    DEFAULT_REGION_NAME,
    Outlines,
    Region,
    make_polygon,
    make_polygon_from_line,
)

type Feature = dict[str, Any]

_KINDS_BY_OBJECT_TYPE = {
    **dict.fromkeys(("tmaCore", "tma_core", "TMACoreObject"), "TMA cores"),
    **dict.fromkeys(("tile", "PathTileObject"), "tiles"),
    **dict.fromkeys(("detection", "PathDetectionObject"), "detections"),
    **dict.fromkeys(("cell", "PathCellObject"), "cells"),
}
"""In order of preference for a file without annotations. Any other type is an annotation."""
_OTHER_PLANE_KIND = "objects outside the main z or t plane"


def _parse_geometry(geometry: dict[str, Any]) -> shapely.Geometry:
    geometry_type, coordinates = geometry["type"], geometry.get("coordinates") or []
    match geometry_type:
        case "Polygon":
            return (
                make_polygon(coordinates[0], coordinates[1:]) if coordinates else shapely.Polygon()
            )
        case "LineString":
            return make_polygon_from_line(coordinates)
        case "Point" | "MultiPoint":
            return shapely.Polygon()
        case "MultiPolygon" | "MultiLineString":
            parts = [
                {"type": geometry_type.removeprefix("Multi"), "coordinates": part}
                for part in coordinates
            ]
        case "GeometryCollection":
            parts = geometry["geometries"]
        case _:
            raise ValueError(f"'{geometry_type}' is not a geometry type")
    return shapely.disjoint_subset_union_all([_parse_geometry(part) for part in parts])


def _get_region_name(properties: dict[str, Any]) -> str:
    classification = properties.get("classification")
    if isinstance(classification, dict):
        classification = classification.get("name") or classification.get("names")
    if isinstance(classification, list):
        classification = ": ".join(classification)
    fallbacks = (properties.get(key) for key in ("class", "label", "name"))
    return str(classification or next(filter(None, fallbacks), "")).strip() or DEFAULT_REGION_NAME


def _get_object_type(feature: Feature) -> str:
    """Return QuPath's object type, which 0.2 stores in `id` and 0.3 in `object_type`."""
    properties = feature["properties"]
    candidates = (properties.get(key) for key in ("objectType", "object_type", "type"))
    return str(next(filter(None, candidates), feature.get("id")))


def _get_plane(feature: Feature) -> tuple[int, int]:
    plane = feature["geometry"].get("plane") or {}
    return plane.get("t", 0), plane.get("z", 0)


def _iterate_features(node: Any) -> Iterator[Feature]:
    """Yield each feature that has a geometry, at any depth of QuPath's object hierarchy."""
    if isinstance(node, list):
        for item in node:
            yield from _iterate_features(item)
    elif "features" in node or "root" in node:
        yield from _iterate_features(node["features"] if "features" in node else node["root"])
    elif "geometry" in node or node["type"] == "Feature":
        feature = node | {"properties": node.get("properties") or {}}
        if node.get("geometry") and _get_object_type(feature) not in {"root", "PathRootObject"}:
            yield feature
        for parent in (feature["properties"], feature):
            children = parent.get("childObjects") or parent.get("children")
            if isinstance(children, list):  # Other programs store identifiers under this key.
                yield from _iterate_features([item for item in children if isinstance(item, dict)])
    else:
        yield {"geometry": node, "properties": {}}


def _read_one_plane(features: list[Feature]) -> Outlines:
    """Read the plane that has the most regions, or the first of several such planes."""
    regions_by_plane = defaultdict(list)
    for feature in sorted(features, key=_get_plane):
        regions_by_plane[_get_plane(feature)].append(
            Region(_get_region_name(feature["properties"]), _parse_geometry(feature["geometry"]))
        )
    regions = max(
        regions_by_plane.values(),
        key=lambda regions: sum(region.geometry.area > 0 for region in regions),
        default=[],
    )
    skipped = Counter({_OTHER_PLANE_KIND: len(features) - len(regions)})
    return Outlines.from_regions("GeoJSON", regions, CoordinateOrigin.SCAN, skipped)


def read_geojson(document: Any) -> Outlines:
    """Read the annotations or, if none has an area, the first other kind of object."""
    features_by_kind: dict[str, list[Feature]] = {
        kind: [] for kind in _KINDS_BY_OBJECT_TYPE.values()
    }
    annotations: list[Feature] = []
    for feature in _iterate_features(document):
        kind = _KINDS_BY_OBJECT_TYPE.get(_get_object_type(feature))
        (features_by_kind[kind] if kind else annotations).append(feature)
    outlines = _read_one_plane(annotations)
    for kind, features in features_by_kind.items():
        if outlines.regions:
            outlines.skipped.update([kind] * len(features))
        elif features:
            objects = _read_one_plane(features)
            outlines = replace(
                objects, skipped=outlines.skipped + objects.skipped, object_kind=kind
            )
    return outlines
