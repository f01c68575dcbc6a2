"""Conversion between napari's world coordinates and slide coordinates."""

from typing import Any

import numpy as np
import shapely
from napari.layers import Image, Layer, Shapes
from napari.utils.colormaps import DirectLabelColormap

from napari_srma.core.grid import Grid
from napari_srma.io.annotations.outlines import (
    make_ellipse_from_axes,
    make_polygon,
    make_polygon_from_line,
)


def get_scale_options(um_per_pixel: float | None) -> dict[str, Any]:
    """Return the layer options for a pixel size, or none if it is unknown."""
    if not um_per_pixel:
        return {}
    return {"scale": (um_per_pixel, um_per_pixel), "units": ("µm", "µm")}


def get_transform_options(layer: Layer) -> dict[str, Any]:
    """Return the layer options that reproduce the transform of `layer`."""
    return {
        "rotate": layer.rotate,
        "shear": layer.shear,
        "units": layer.units,
        "affine": layer.affine.affine_matrix,
        "scale": layer.scale,
        "translate": layer.translate,
    }


def get_placement_options(grid: Grid, slide_layer: Image | None) -> dict[str, Any]:
    """Return the layer options that place `grid` on `slide_layer`, or in µm if that is None."""
    offset = np.array(grid.napari_offset)
    if slide_layer is None:
        return {**get_scale_options(grid.cell_um), "translate": offset * grid.mpp}
    return get_transform_options(slide_layer) | {
        "scale": slide_layer.scale * grid.step,
        # napari applies `affine` last, so `translate` must exclude it.
        "translate": slide_layer.affine.inverse(slide_layer.data_to_world(offset)),
    }


def _is_equal_option(current: Any, value: Any) -> bool:
    if isinstance(value, DirectLabelColormap):  # Its `==` raises ValueError.
        return isinstance(current, DirectLabelColormap) and all(
            np.array_equal(current.color_dict.get(label), value.color_dict.get(label))
            for label in current.color_dict.keys() | value.color_dict.keys()
        )
    return np.array_equal(getattr(current, "affine_matrix", current), value)


def set_layer_options(layer: Layer, options: dict[str, Any]) -> None:
    """Set those of `options` that differ, since each assignment redraws the layer."""
    for name, value in options.items():
        if not _is_equal_option(getattr(layer, name), value):
            setattr(layer, name, value)


def align_layer(layer: Layer, grid: Grid, slide_layer: Image) -> None:
    """Transform `layer`, whose data lies on `grid`, so that it covers `slide_layer`."""
    set_layer_options(layer, get_placement_options(grid, slide_layer))


def convert_world_to_pixels(layer: Layer, world_points: np.ndarray) -> np.ndarray:
    """Convert (n, 2) world points to (x, y), in pixels of `layer` from its top-left corner."""
    return Grid.from_napari(np.array([layer.world_to_data(point) for point in world_points]))


def convert_slide_to_layer(grid: Grid, slide_points: np.ndarray) -> np.ndarray:
    """Convert (x, y) slide points to the (row, column) data coordinates of a layer on `grid`."""
    return grid.to_cells(slide_points)[..., ::-1] - 0.5


def convert_shapes_to_geometries(shapes: Shapes, layer: Layer) -> list[shapely.Geometry]:
    """Return one geometry per shape, in pixels of `layer`. Lines and open paths are empty."""
    geometries = []
    for vertices, shape_type in zip(shapes.data, shapes.shape_type, strict=True):
        world_points = np.array([shapes.data_to_world(vertex)[-2:] for vertex in vertices])
        points = convert_world_to_pixels(layer, world_points)
        if shape_type == "ellipse":  # Stored as the corners of its rotated bounding box.
            semi_axes = np.diff(points[:3], axis=0) / 2
            geometries.append(make_ellipse_from_axes(points.mean(axis=0), semi_axes))
        elif shape_type in {"line", "path"}:
            geometries.append(make_polygon_from_line(points))
        else:
            geometries.append(make_polygon(points))
    return geometries
