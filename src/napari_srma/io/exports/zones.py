"""A measurement's zones and fields as outlines."""

import json
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import shapely
from scipy.ndimage import gaussian_filter1d

from napari_srma.analysis.measurement.formatting import ZONE_TITLES, get_named_fields
from napari_srma.analysis.measurement.metrics import Measurement
from napari_srma.analysis.measurement.stroma_fields import StromaField
from napari_srma.core.geometry import make_valid_polygon
from napari_srma.core.grid import Grid
from napari_srma.io.exports.geojson import trace_label_polygons

ZONE_COLOURS = {
    "tumour_bed": (0, 0, 0),
    "inner_margin": (60, 60, 60),
    "outer_margin": (255, 255, 255),
    "macrodissection": (0, 90, 255),
}
FIELD_COLOUR = (0, 200, 0)
MARGIN_COLOUR = (255, 0, 255)
RULER_COLOUR = (90, 255, 0)
_SMOOTHING_CELLS, _SIMPLIFY_TOLERANCE_CELLS = 1.5, 0.2
_MIN_HOLE_MM2 = 0.02


def trace_mask_outline(mask: np.ndarray, grid: Grid) -> shapely.Geometry:
    """Trace `mask` along its cell borders, in slide coordinates."""
    if not mask.any():
        return shapely.Polygon()
    return shapely.transform(trace_label_polygons(mask.view(np.uint8))[1], grid.to_slide)


def trace_smooth_outline(mask: np.ndarray, grid: Grid) -> shapely.Geometry:
    """Return closed lines to draw around `mask`, within a cell of its border and its holes'."""
    contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
    lines = []
    for contour in contours:
        hole_mm2 = cv2.contourArea(contour, oriented=True) * grid.cell_mm2  # Positive for a hole.
        if len(contour) > 3 and not 0 <= hole_mm2 < _MIN_HOLE_MM2:
            points = gaussian_filter1d(contour[:, 0] + 0.5, _SMOOTHING_CELLS, axis=0, mode="wrap")
            lines.append(grid.to_slide(np.vstack([points, points[:1]])))
    return shapely.MultiLineString(lines).simplify(_SIMPLIFY_TOLERANCE_CELLS * grid.step)


def make_field_circle(field: StromaField, grid: Grid) -> shapely.Geometry:
    return shapely.Point(field.x, field.y).buffer(500 * field.diameter_mm / grid.mpp, 32)


def _create_feature(
    name: str, geometry: shapely.Geometry, colour: tuple[int, ...], pixel_scale: tuple[float, float]
) -> dict[str, Any]:
    """Return a QuPath annotation in the pixels of the slide's file."""
    geometry = shapely.transform(geometry, lambda points: points / pixel_scale)
    if geometry.area:
        geometry = make_valid_polygon(geometry)
    return {
        "type": "Feature",
        "properties": {
            "objectType": "annotation",
            "classification": {"name": name, "color": colour},
        },
        "geometry": shapely.set_precision(geometry, 0.01).__geo_interface__,
    }


def write_zones(path: Path, measurement: Measurement) -> None:
    """Write the zones, fields and rulers as GeoJSON."""
    grid, masks, metrics = measurement.result.labels.grid, measurement.masks, measurement.figures
    items = [
        (ZONE_TITLES[zone], trace_mask_outline(masks[zone], grid), colour)
        for zone, colour in ZONE_COLOURS.items()
        if zone in masks
    ]
    for name, field in get_named_fields(metrics).items():
        items.append((name, make_field_circle(field, grid), FIELD_COLOUR))
    pixel_scale = measurement.result.record.pixel_scale
    features = [_create_feature(*item, pixel_scale) for item in items if item[1].area]
    for ruler in metrics.rulers:
        line = shapely.LineString([ruler.start, ruler.end])
        features.append(_create_feature("Ruler", line, RULER_COLOUR, pixel_scale))
        features[-1]["properties"]["name"] = ruler.name
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}), "utf-8")
