"""Reading and moving the viewer's camera in slide coordinates."""

import numpy as np
import shapely
from napari.components import ViewerModel
from napari.layers import Image, Layer

from napari_srma.core.grid import Grid
from napari_srma.gui.layers.coordinates import convert_slide_to_layer, convert_world_to_pixels
from napari_srma.io.annotations.outlines import make_polygon

_UM_PER_SCREEN_PX_AT_1X = 10
"""Scanners call 0.25 µm/px 40× and 0.5 µm/px 20×."""


def get_view_size(viewer: ViewerModel) -> np.ndarray:
    """Return the (height, width) of one view in screen pixels."""
    return np.array(viewer.canvas.viewbox_size(viewer.layers))


def get_visible_area(viewer: ViewerModel, slide_layer: Image) -> shapely.Geometry:
    """Return the area in view, in slide coordinates."""
    camera = viewer.scene.camera
    half_size = get_view_size(viewer) / camera.zoom / 2
    corners = camera.center[-2:] + half_size * [(-1, -1), (-1, 1), (1, 1), (1, -1)]
    return make_polygon(convert_world_to_pixels(slide_layer, corners))


def get_view_centre(viewer: ViewerModel, map_layer: Layer, grid: Grid) -> tuple[float, float]:
    """Return the view's centre in slide coordinates. `map_layer` lies on `grid`."""
    [centre] = convert_world_to_pixels(map_layer, np.array([viewer.scene.camera.center[-2:]]))
    x, y = grid.to_slide(centre)
    return float(x), float(y)


def centre_view(
    viewer: ViewerModel, map_layer: Layer, grid: Grid, position: tuple[float, float], span_um: float
) -> None:
    """Show `span_um` around the slide coordinates `position`. `map_layer` lies on `grid`."""
    camera = viewer.scene.camera
    world_span = span_um / grid.cell_um * map_layer.scale[0]
    camera.center = tuple(map_layer.data_to_world(convert_slide_to_layer(grid, np.array(position))))
    camera.zoom = get_view_size(viewer).min() / world_span


def get_magnification(viewer: ViewerModel, slide_layer: Image, mpp: float) -> float:
    """Return the objective power of the view, for a slide at `mpp` µm/px."""
    return float(_UM_PER_SCREEN_PX_AT_1X * viewer.scene.camera.zoom * slide_layer.scale[0] / mpp)


def set_magnification(
    viewer: ViewerModel, slide_layer: Image, mpp: float, magnification: float
) -> None:
    viewer.scene.camera.zoom *= magnification / get_magnification(viewer, slide_layer, mpp)


def move_view(viewer: ViewerModel, slide_layer: Image, position: tuple[float, float]) -> None:
    """Centre the view on the (x, y) slide coordinates `position`."""
    viewer.scene.camera.center = tuple(slide_layer.data_to_world(np.subtract(position[::-1], 0.5)))
