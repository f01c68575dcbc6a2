"""Copying what the viewer shows as drawings, which a job can render at another resolution."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import cv2
import numpy as np
import shapely
from napari.layers import Image, Labels, Layer, Points, Shapes
from PIL import Image as PillowImage

from napari_srma.core.classes import COLORECTAL_CLASSES, TissueClass
from napari_srma.core.errors import InputError
from napari_srma.core.grid import Grid, Window
from napari_srma.gui.layers.annotations.renderer import AnnotationLevel
from napari_srma.gui.layers.camera import get_visible_area
from napari_srma.gui.layers.context import ViewerContext
from napari_srma.gui.layers.coordinates import convert_shapes_to_geometries, convert_world_to_pixels
from napari_srma.gui.layers.result_layers import LayerRole, get_result_tag
from napari_srma.gui.layers.slide_layers import is_pyramid_layer
from napari_srma.gui.panels.measure.layers import COLOUR_BY_NAME
from napari_srma.reports.document import COLUMN_GAP_MM, Document, LegendEntry
from napari_srma.reports.figures import fit_view
from napari_srma.reports.view_figure import (
    FIGURE_MAX_HEIGHT_MM,
    FIGURE_WIDTH_MM,
    ColourBar,
    Drawing,
    LegendItem,
    MapDrawing,
    ShapeDrawing,
    ViewPanel,
    build_view_figure,
)

_MAX_LEVEL_STEP = 1.5
"""A pyramid level may have this many figure pixels in one of its own."""
_MAX_LEGEND_COLOURS = 24
"""A legend lists at most this many colours of one layer."""
_COLOUR_STEPS = 256
_ZONE_NAME_BY_COLOUR = {colour: name for name, colour in COLOUR_BY_NAME.items()}


def _convert_colours(colours: np.ndarray) -> np.ndarray:
    """Convert float RGBA from 0 to 1 to uint8."""
    return np.rint(255 * np.asarray(colours)).astype(np.uint8)


def _has_colour_scale(layer: Image) -> bool:
    colormap = layer.colormap
    is_continuous = (
        colormap.interpolation == "linear" and len(colormap.colors) > _MAX_LEGEND_COLOURS
    )
    return not layer.rgb and (layer.colorbar.visible or is_continuous)


@dataclass(frozen=True, kw_only=True)
class _RasterDrawing:
    read_rgba: Callable[[], np.ndarray]
    matrix: np.ndarray
    """Shape (2, 3): from a (column, row) of the view to one of `read_rgba()`."""
    opacity: float
    list_legend_items: Callable[[np.ndarray], Sequence[LegendItem]]

    def draw(self, rgb: np.ndarray, view: Grid) -> tuple[np.ndarray, Sequence[LegendItem]]:
        flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
        rgba = cv2.warpAffine(self.read_rgba(), self.matrix, view.shape[::-1], flags=flags)
        if not rgba[..., 3].any():
            return rgb, []
        image, alpha = PillowImage.fromarray(rgb), (rgba[..., 3] * self.opacity).astype(np.uint8)
        image.paste(PillowImage.fromarray(rgba), mask=PillowImage.fromarray(alpha))
        return np.array(image), self.list_legend_items(rgba)


class _ViewCapture:
    """Converts layers to drawings on `view`, the visible part of the active slide."""

    def __init__(self, context: ViewerContext, row_count: int, column_count: int) -> None:
        self._context = context
        slide, result = context.session.slide, context.session.active_result
        self._classes = [
            *(result.segmentation.labels.classes if result else ()),
            *COLORECTAL_CLASSES,
        ]
        self._layer: Any = context.slide_layers.active_layer
        if slide and self._layer is not None:
            self.name = slide.name
            self._grid = Grid.from_slide_size(slide.size, 1, slide.resolution.mpp or np.nan)
        elif result and context.result_layers.active_map_layer is not None:
            self.name, self._grid = (
                result.segmentation.record.slide,
                result.segmentation.labels.grid,
            )
            self._layer = context.result_layers.active_map_layer
        else:
            raise InputError("Open a slide first.")
        area = self._move_to_slide(get_visible_area(context.viewer, self._layer))
        area &= shapely.box(*self._grid.box)
        if not area.area:
            raise InputError("No part of the slide is in view.")
        zoom = context.viewer.scene.camera.zoom
        self._screen_step = self._grid.step / (zoom * self._layer.scale[0])
        width_mm = (FIGURE_WIDTH_MM + COLUMN_GAP_MM) / column_count - COLUMN_GAP_MM
        self.view = fit_view(
            area.bounds, self._grid.mpp, width_mm, FIGURE_MAX_HEIGHT_MM / row_count
        )

    def capture_layer(self, layer: Layer) -> list[Drawing]:
        tag = get_result_tag(layer)
        if not layer.opacity or (layer is self._layer and tag is None) or is_pyramid_layer(layer):
            return []
        if tag and tag.role is LayerRole.OUTLINES:
            result = tag.result.apply_calibration(tag.result.create_sanitised_snapshot())
            return [MapDrawing(result, self._context.result_layers.style, self._screen_step)]
        if layer.ndim != 2:
            return []
        if isinstance(layer, Shapes):
            return self._capture_shapes(layer)
        if isinstance(layer, Points):
            return self._capture_points(layer)
        return self._capture_raster(layer) if isinstance(layer, Image | Labels) else []

    def _move_to_slide(self, geometry: shapely.Geometry) -> shapely.Geometry:
        return shapely.transform(geometry, self._grid.to_slide)

    def _convert_to_slide(self, layer: Layer, points: Any) -> np.ndarray:
        """Convert (row, column) data coordinates of `layer` to slide (x, y)."""
        world_points = np.array([layer.data_to_world(point) for point in points])
        return self._grid.to_slide(convert_world_to_pixels(self._layer, world_points))

    def _create_shape_drawings(
        self, layer: Shapes | Points, geometries: list[shapely.Geometry], colours: np.ndarray
    ) -> list[Drawing]:
        # The Measure panel draws several kinds of line in one layer, and their text as widgets.
        is_overlay = self._context.registry.is_overlay(layer)
        texts = layer.text.values if layer.text.visible or is_overlay else ""
        labels = np.broadcast_to(texts, len(geometries))
        names = _ZONE_NAME_BY_COLOUR if is_overlay else {}
        drawings: list[Drawing] = []
        for geometry, rgba, label in zip(
            geometries, _convert_colours(colours), labels, strict=True
        ):
            colour = tuple(rgba[:3].tolist())
            if rgba[3]:
                name = names.get(colour, layer.name)
                drawings.append(ShapeDrawing(name, geometry, colour, str(label)))
        return drawings

    def _capture_shapes(self, layer: Shapes) -> list[Drawing]:
        areas = convert_shapes_to_geometries(layer, self._layer)
        geometries = [
            shapely.LineString(self._convert_to_slide(layer, vertices))
            if shape_type in {"line", "path"}
            else self._move_to_slide(area)
            for area, vertices, shape_type in zip(areas, layer.data, layer.shape_type, strict=True)
        ]
        return self._create_shape_drawings(layer, geometries, layer.edge_color) if areas else []

    def _capture_points(self, layer: Points) -> list[Drawing]:
        if not len(layer.data):
            return []
        centres = self._convert_to_slide(layer, layer.data)
        radii = layer.size / 2 * layer.scale[0] / self._layer.scale[0] * self._grid.step
        circles = shapely.buffer(shapely.points(centres), np.maximum(radii, self.view.step))
        return self._create_shape_drawings(layer, list(circles), layer.face_color)

    def _capture_raster(self, layer: Image | Labels) -> list[Drawing]:
        levels = list(layer.data) if layer.multiscale else [layer.data]
        full_shape = np.array(levels[0].shape[:2])
        corners = self._convert_to_slide(layer, full_shape * [(0, 0), (0, 1), (1, 0)] - 0.5)
        view_corners = self.view.to_cells(corners)
        width_in_view = np.linalg.norm(view_corners[1] - view_corners[0])
        min_width = width_in_view / _MAX_LEVEL_STEP
        level = next((item for item in reversed(levels) if item.shape[1] >= min_width), levels[0])
        # Rows: the view's offset for one column, and for one row, of the level.
        axes = (view_corners[1:] - view_corners[0]) / np.array(level.shape[1::-1])[:, None]
        inverse = np.linalg.inv(axes)
        view_box = self.view.shape[::-1] * np.array([(0, 0), (1, 0), (0, 1), (1, 1)])
        cells = (view_box - view_corners[0]) @ inverse
        window = Window(
            *np.floor(cells.min(axis=0)[::-1]).astype(int).tolist(),
            *np.ceil(cells.max(axis=0)[::-1]).astype(int).tolist(),
        ).clip_to(Window(0, 0, *level.shape[:2]))
        if not window.size:
            return []
        # OpenCV's coordinates are those of pixel centres.
        offset = (0.5 - view_corners[0]) @ inverse - 0.5 - (window.left, window.top)
        stride = max(int(level.shape[1] / width_in_view), 1)
        slices = np.s_[window.top : window.bottom : stride, window.left : window.right : stride]
        colour_values = self._get_colour_function(layer)
        # A lazy level is read by the job. An array is copied now, since it may be painted on.
        values = level[slices].copy() if isinstance(level, np.ndarray) else None
        return [
            _RasterDrawing(
                read_rgba=lambda: colour_values(
                    np.asarray(level[slices]) if values is None else values
                ),
                matrix=np.column_stack([inverse.T, offset]) / stride,
                opacity=layer.opacity,
                list_legend_items=self._get_legend_function(layer, level),
            )
        ]

    @staticmethod
    def _get_colour_table(layer: Image) -> np.ndarray:
        positions = np.linspace(0, 1, _COLOUR_STEPS) ** layer.gamma
        return _convert_colours(layer.colormap.map(positions))

    def _get_colour_function(self, layer: Image | Labels) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function from the layer's values to uint8 RGBA."""
        if isinstance(layer, Labels):
            colormap = layer.colormap
            return lambda values: _convert_colours(colormap.map(values))
        low, high = layer.contrast_limits
        table = None if layer.rgb else self._get_colour_table(layer)

        def colour_values(values: np.ndarray) -> np.ndarray:
            scaled = (np.nan_to_num(values.astype(np.float32), nan=low) - low) / (high - low)
            levels = _convert_colours(scaled.clip(0, 1))
            if table is not None:
                return table[levels]
            return levels if levels.shape[2] == 4 else cv2.cvtColor(levels, cv2.COLOR_RGB2RGBA)

        return colour_values

    def _get_legend_function(
        self, layer: Image | Labels, level: Any
    ) -> Callable[[np.ndarray], Sequence[LegendItem]]:
        """Return a function that names the colours in view: by their class, or else by `layer`."""
        name, classes = layer.name, self._classes
        shape: Literal["area", "line"] = "area"
        if isinstance(level, AnnotationLevel):
            annotations, shape = level.renderer.annotations, "line"
            annotated_classes = (
                annotations.resolve_class(item, level.renderer.classes)
                for item in annotations.names
            )
            classes = [
                TissueClass(item.code, f"{item.name}, annotated", item.colour)
                for item in annotated_classes
            ]
        elif isinstance(layer, Image) and _has_colour_scale(layer):
            colours = tuple(map(tuple, self._get_colour_table(layer).tolist()))
            colour_bar = ColourBar(name, colours, tuple(layer.contrast_limits))
            return lambda _: [colour_bar]
        name_by_colour = {item.colour: item.name for item in reversed(classes)}

        def list_entries(rgba: np.ndarray) -> Sequence[LegendItem]:
            packed = np.unique(rgba.view(np.uint32)[rgba[..., 3:] > 0])
            colours = list(map(tuple, packed[:, None].view(np.uint8)[:, :3].tolist()))
            if shape == "area" and len(colours) > _MAX_LEGEND_COLOURS:
                return []
            return [
                LegendEntry(name_by_colour.get(colour, name), colour, shape)
                for colour in colours
                if shape == "area" or colour in name_by_colour
            ]

        return list_entries


def capture_view(context: ViewerContext) -> tuple[str, Callable[[], Document]]:
    """Return the slide's name, and a function for a job that draws the current view.

    Raises `InputError` if no slide is in view.
    """
    layers, grid = context.viewer.layers, context.viewer.canvas.grid
    groups = [
        visible_layers
        for _, indices in grid.iter_viewboxes(layers)
        if (visible_layers := [layers[index] for index in indices if layers[index].visible])
    ] or [[]]
    row_count, column_count = grid.actual_shape(layers)
    capture = _ViewCapture(context, row_count, column_count)
    panels = [
        ViewPanel(
            [drawing for layer in group for drawing in capture.capture_layer(layer)],
            ", ".join(layer.name for layer in group if layer.name_overlay.visible),
        )
        for group in groups
    ]
    slide, name, view = context.session.slide, capture.name, capture.view
    return name, lambda: build_view_figure(slide, name, view, panels, column_count)
