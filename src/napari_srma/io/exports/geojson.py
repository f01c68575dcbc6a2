"""Label maps and annotations as GeoJSON that QuPath imports."""

import json
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from napari_srma.core.classes import NOT_ANALYSED, ClassSet, TissueClass
from napari_srma.core.grid import Grid, Window
from napari_srma.core.maps import LabelMap
from napari_srma.core.slide_frame import SlideFrame
from napari_srma.io.annotations.drawn import IGNORE_CLASS, Annotations
from napari_srma.io.exports.smooth_outlines import smooth_border_lines

_MAX_EDGES = 250_000
"""A map with more cell borders than this is traced in tiles, which bounds memory use."""
DECIMALS = 2
"""QuPath 0.6 and later round to this, and reject geometry that rounding makes invalid."""
_QUPATH_NAME_BY_CODE = {
    "TUM": "Tumor",
    "STR": "Stroma",
    "LYM": "Immune cells",
    "DEB": "Necrosis",
    IGNORE_CLASS.code: "Ignore*",
}


def _find_borders(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the cells that differ from the cell above, and from the cell to the left."""
    padded = np.pad(values, 1, constant_values=NOT_ANALYSED)
    return padded[1:, 1:-1] != padded[:-1, 1:-1], padded[1:-1, 1:] != padded[1:-1, :-1]


def _split_by_edge_count(values: np.ndarray, window: Window) -> Iterator[Window]:
    if sum(map(np.count_nonzero, _find_borders(values[window.slices]))) <= _MAX_EDGES:
        yield window
    else:
        for quadrant in window.split_into_quadrants():
            yield from _split_by_edge_count(values, quadrant)


def _trace_border_lines(values: np.ndarray) -> np.ndarray:
    """Return the borders between labels as lines from junction to junction, in unit steps."""
    starts = [np.argwhere(borders)[:, ::-1] for borders in _find_borders(values)]
    edges = [
        np.stack([start, start + step], axis=1)
        for start, step in zip(starts, np.eye(2), strict=True)
    ]
    lines = shapely.multilinestrings(shapely.linestrings(np.concatenate(edges)))
    return shapely.get_parts(shapely.line_merge(lines))


def _group_faces(faces: np.ndarray, labels: np.ndarray) -> dict[int, shapely.MultiPolygon]:
    return {
        int(label): shapely.multipolygons(faces[labels == label])
        for label in np.unique(labels[labels != NOT_ANALYSED])
    }


def trace_label_polygons(values: np.ndarray) -> dict[int, shapely.MultiPolygon]:
    """Return each label's exact outline in cell units. Faces between borders are always valid."""
    faces = shapely.get_parts(shapely.polygonize(_trace_border_lines(values)))
    columns, rows = shapely.get_coordinates(shapely.point_on_surface(faces)).astype(int).T
    return _group_faces(shapely.simplify(faces, 0, preserve_topology=False), values[rows, columns])


def trace_smooth_polygons(values: np.ndarray) -> dict[int, shapely.MultiPolygon]:
    """As `trace_label_polygons`, with smooth shared borders. Each cell centre keeps its label."""
    lines = _trace_border_lines(values)
    faces = shapely.get_parts(shapely.polygonize(smooth_border_lines(lines, values.shape)))
    # The two cells beside the first edge of each line include a cell of every face.
    starts, ends = (shapely.get_coordinates(shapely.get_point(lines, index)) for index in (0, 1))
    midpoints, normals = (starts + ends) / 2, (ends - starts)[:, ::-1] / 2
    centres = np.concatenate([midpoints + normals, midpoints - normals])
    face_indices, centre_indices = shapely.STRtree(shapely.points(centres)).query(faces, "contains")
    columns, rows = centres[centre_indices].astype(int).T
    labels = np.zeros(len(faces), values.dtype)
    labels[face_indices] = values[rows, columns]
    return _group_faces(faces, labels)


def get_qupath_name(tissue_class: TissueClass) -> str:
    """Return the name of QuPath's built-in class for `tissue_class`, or else its own name."""
    return _QUPATH_NAME_BY_CODE.get(tissue_class.code, tissue_class.name)


def _convert_to_file_pixels(
    geometry: shapely.Geometry, frame: SlideFrame, uncropped: bool
) -> shapely.Geometry:
    offset = frame.scan_offset if uncropped else (0, 0)
    return shapely.transform(geometry, lambda points: (points + offset) / frame.pixel_scale)


def _serialise_feature(geometry: shapely.Geometry, properties: dict[str, Any]) -> str:
    rounded = shapely.transform(geometry, lambda points: np.round(points, DECIMALS))
    properties_json = json.dumps({"objectType": "annotation", **properties})
    geometry_json = shapely.to_geojson(shapely.orient_polygons(rounded))
    return f'{{"type":"Feature","properties":{properties_json},"geometry":{geometry_json}}}'


def _write_features(path: Path, features: Iterable[str]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write('{"type":"FeatureCollection","features":[\n')
        for index, feature in enumerate(features):
            file.write(f",\n{feature}" if index else feature)
        file.write("\n]}\n")


def trace_slide_outlines(
    values: np.ndarray, grid: Grid, slide_size: tuple[int, int], *, smooth: bool = False
) -> Iterator[tuple[int, int, shapely.MultiPolygon]]:
    """Yield (label value, cell count, outline in slide pixels), once for each tile with a label."""
    trace = trace_smooth_polygons if smooth else trace_label_polygons

    def convert_to_slide(window: Window, points: np.ndarray) -> np.ndarray:
        return np.minimum(grid.crop_to_window(window).to_slide(points), slide_size)

    if not values.any():
        return
    for window in _split_by_edge_count(values, Window.from_mask(values != NOT_ANALYSED)):
        tile = values[window.slices]
        for value, outline in trace(tile).items() if tile.any() else ():
            slide_outline = shapely.transform(outline, partial(convert_to_slide, window))
            yield value, int(np.count_nonzero(tile == value)), slide_outline


def write_geojson(
    path: Path,
    labels: LabelMap,
    frame: SlideFrame,
    uncropped: bool = False,
    *,
    qupath_names: bool = False,
    smooth: bool = False,
) -> None:
    """Write one annotation per class, in the pixels of the slide's file."""

    def serialise_class(value: int, cell_count: int, outline: shapely.Geometry) -> str:
        tissue_class = labels.classes.get_classes_by_value()[value]
        class_name = get_qupath_name(tissue_class) if qupath_names else tissue_class.code
        properties = {
            "name": tissue_class.name,
            "classification": {"name": class_name, "color": tissue_class.colour},
            "measurements": {"Area mm2": round(cell_count * labels.grid.cell_mm2, 6)},
        }
        return _serialise_feature(_convert_to_file_pixels(outline, frame, uncropped), properties)

    outlines = trace_slide_outlines(labels.values, labels.grid, frame.slide_size, smooth=smooth)
    _write_features(path, starmap(serialise_class, outlines))


def write_annotation_geojson(
    path: Path, annotations: Annotations, classes: ClassSet, frame: SlideFrame, uncropped: bool
) -> None:
    """Write one annotation per region, coloured as the class of `classes` that it matches."""
    properties_by_name = {
        name: {
            "classification": {
                "name": name,
                "color": annotations.resolve_class(name, classes).colour,
            }
        }
        for name in annotations.names
    }
    geometries = np.array([region.geometry for region in annotations.regions], object)
    geometries = _convert_to_file_pixels(geometries, frame, uncropped)
    if frame.pixel_scale != (1, 1):  # Scaling leaves the precision that regions are valid at.
        geometries = shapely.set_precision(geometries, 10**-DECIMALS)
    properties = (properties_by_name[region.name] for region in annotations.regions)
    _write_features(path, map(_serialise_feature, geometries, properties))
