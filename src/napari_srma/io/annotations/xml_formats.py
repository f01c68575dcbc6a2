"""ASAP, ImageScope, HALO and Hamamatsu XML annotations, distinguished by their content."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from xml.etree.ElementTree import Element

import shapely

from napari_srma.core.slide_frame import CoordinateOrigin
from napari_srma.io.annotations.outlines import (
    DEFAULT_REGION_NAME,
    Outlines,
    Region,
    make_ellipse,
    make_polygon,
    make_polygon_from_line,
    make_rectangle,
    subtract_holes,
)

Points = list[tuple[float, float]]

_SHAPE_BUILDERS: dict[str, Callable[[Points], shapely.Geometry]] = {
    **dict.fromkeys(("0", "polygon", "spline"), make_polygon),
    **dict.fromkeys(("1", "rectangle"), make_rectangle),
    **dict.fromkeys(("2", "ellipse"), make_ellipse),
}
"""Keyed by ImageScope's type number or the others' type name. Other types have no area."""
_EXCLUSION_PATTERN = re.compile(r"_2|exclu(de|ded|sions?)|holes?", re.IGNORECASE)
_CAMELYON_TUMOUR_GROUPS = {"_0", "_1"}
_DEFAULT_NAME_PATTERN = re.compile(r"(layer \d+|description)?", re.IGNORECASE)


def _parse_number(text: str | None) -> float:
    """Parse a decimal point or, as some Windows locales write, a decimal comma."""
    return float((text or "").replace(",", "."))


def _is_flag_set(element: Element, attribute: str) -> bool:
    return element.get(attribute, "0").lower() in {"1", "true"}


def _parse_shape(element: Element, vertices: Iterable[Element]) -> shapely.Geometry:
    build_shape = _SHAPE_BUILDERS.get(element.get("Type", "polygon").lower())
    points = [
        (_parse_number(vertex.get("X")), _parse_number(vertex.get("Y"))) for vertex in vertices
    ]
    if build_shape is make_polygon and _is_flag_set(element, "HasEndcaps"):  # HALO's open pen line.
        build_shape = make_polygon_from_line
    return build_shape(points) if build_shape else shapely.Polygon()


def _parse_asap(root: Element) -> Outlines:
    regions, holes = [], []
    for annotation in root.iter("Annotation"):
        vertices = sorted(
            annotation.iter("Coordinate"), key=lambda vertex: int(vertex.get("Order", 0))
        )
        geometry = _parse_shape(annotation, vertices)
        group = annotation.get("PartOfGroup", "None").strip()
        if _EXCLUSION_PATTERN.fullmatch(group) and geometry.area:
            holes.append(geometry)
        elif group in _CAMELYON_TUMOUR_GROUPS:
            regions.append(Region("Tumor", geometry))
        else:
            regions.append(
                Region(DEFAULT_REGION_NAME if group in {"None", ""} else group, geometry)
            )
    return Outlines.from_regions("ASAP", subtract_holes(regions, holes), CoordinateOrigin.SLIDE)


def _get_region_name(layer: Element, region: Element) -> str:
    """Return the first non-default name of the layer, the region or an attribute of either."""
    attributes = [*region.findall("Attributes/*"), *layer.findall("Attributes/*")]
    candidates = [
        layer.get("Name"),
        region.get("Text"),
        *(attribute.get("Value") for attribute in attributes),
        *(attribute.get("Name") for attribute in layer.findall("Attributes/*")),
    ]
    names = (name.strip() for name in candidates if name)
    fallback = layer.get("Name") or f"Layer {layer.get('Id', 1)}"
    return next((name for name in names if not _DEFAULT_NAME_PATTERN.fullmatch(name)), fallback)


def _parse_layers(root: Element) -> Outlines:
    """Parse ImageScope's and HALO's layout. A negative region affects only its own layer."""
    all_regions, layers = [], list(root.iter("Annotation"))
    # ImageScope saves an algorithm's output as a layer, with copies of the regions that it ran on.
    drawn_layers = [
        layer for layer in layers if not layer.get("MacroName") and layer.findall(".//Region")
    ]
    for layer in drawn_layers or layers:
        regions, holes = [], []
        for region in layer.iter("Region"):
            geometry = _parse_shape(region, region.findall("Vertices/*"))
            if _is_flag_set(region, "NegativeROA") and geometry.area:
                holes.append(geometry)
            else:
                regions.append(Region(_get_region_name(layer, region), geometry))
        all_regions += subtract_holes(regions, holes)
    if root.find(".//V") is not None:
        return Outlines.from_regions("HALO", all_regions, CoordinateOrigin.SCAN)
    skipped = Counter(
        "algorithm output regions"
        for layer in layers
        if drawn_layers and layer.get("MacroName")
        for _ in layer.iter("Region")
    )
    return Outlines.from_regions("ImageScope", all_regions, CoordinateOrigin.SLIDE, skipped)


def _parse_ndpa_shape(annotation: Element) -> shapely.Geometry:
    def parse_point(element: Element) -> tuple[float, float]:
        return _parse_number(element.findtext("x")), _parse_number(element.findtext("y"))

    if annotation.get("type") == "circle":
        (x, y), radius = parse_point(annotation), _parse_number(annotation.findtext("radius"))
        return make_ellipse([(x - radius, y - radius), (x + radius, y + radius)])
    points = [parse_point(element) for element in annotation.iter("point")]
    is_closed = annotation.findtext("closed", "0").strip() == "1"
    return make_polygon(points) if is_closed else make_polygon_from_line(points)


def _parse_ndpa(root: Element) -> Outlines:
    regions = [
        Region(
            state.findtext("title", "").strip() or DEFAULT_REGION_NAME,
            _parse_ndpa_shape(annotation),
        )
        for state in root.iter("ndpviewstate")
        for annotation in state.iter("annotation")
    ]
    return Outlines.from_regions("NDPA", regions, None)


def read_xml(root: Element) -> Outlines:
    parsers = {
        "ASAP_Annotations": _parse_asap,
        "Annotations": _parse_layers,
        "annotations": _parse_ndpa,
    }
    if root.tag not in parsers:
        raise ValueError(f"<{root.tag}> does not start an ASAP, ImageScope, HALO or NDPA file")
    return parsers[root.tag](root)
