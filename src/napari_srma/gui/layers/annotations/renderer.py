"""Drawing annotations as a lazy RGBA pyramid.

A Shapes layer triangulates each polygon, has no holes, and takes seconds for thousands of them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np
import shapely

from napari_srma.core.classes import ClassSet
from napari_srma.core.grid import Grid, Window
from napari_srma.core.slide_frame import SlideFrame
from napari_srma.gui.layers.maps.outline_pyramid import RgbaLevel
from napari_srma.io.annotations.drawn import Annotations

type Colour = tuple[int, int, int]

_SHIFT_BITS = 4
_EDGE_FLAG = 128
_EDGE_KERNEL, _HALO_KERNEL = np.ones((7, 7), np.uint8), np.ones((3, 3), np.uint8)
_MARGIN_PX = 4
_FILL_ALPHA, _HALO_ALPHA, _STROKE_ALPHA = 45, 200, 150
_DRAFT_WIDTH_PX, _MAX_STROKE_WIDTH_PX = 3, 30_000
_MAX_COARSEST_SIDE_PX = 512


@dataclass(frozen=True)
class Draft:
    """An unfinished outline, or with a `width` in slide pixels an unfinished stroke."""

    points: np.ndarray
    colour: Colour
    width: float = 0


def _convert_to_fixed_point(points: np.ndarray, grid: Grid) -> np.ndarray:
    fixed_points = np.rint((grid.to_cells(points) - 0.5) * 2**_SHIFT_BITS)
    return fixed_points.clip(-(2**30), 2**30).astype(np.int32)


class _RegionRaster:
    """One state of the annotations, flattened for drawing any view."""

    def __init__(self, annotations: Annotations, colour_by_name: Mapping[str, Colour]) -> None:
        regions = annotations.regions
        geometries = np.array([region.geometry for region in regions], object)
        order = np.argsort(-shapely.area(geometries), kind="stable")
        polygons, region_indices = shapely.get_parts(geometries[order], return_index=True)
        rings, polygon_indices = shapely.get_rings(polygons, return_index=True)
        self._points = shapely.get_coordinates(rings)
        self._ring_offsets = np.r_[0, shapely.get_num_coordinates(rings).cumsum()].tolist()
        self._polygon_offsets = polygon_indices.searchsorted(range(len(polygons) + 1)).tolist()
        self._bounds = shapely.bounds(polygons).reshape(-1, 4)
        palette = np.zeros((2, _EDGE_FLAG, 4), np.uint8)
        palette[1, 0, 3] = _HALO_ALPHA
        value_by_name = {}
        for index, (name, colour) in enumerate(colour_by_name.items()):
            value = value_by_name[name] = index % (_EDGE_FLAG - 1) + 1
            palette[:, value] = (*colour, _FILL_ALPHA), (*colour, 255)
        self._palette = palette.view(np.uint32).ravel()
        self._values = [value_by_name[regions[index].name] for index in order[region_indices]]
        self.render_view = lru_cache(2)(self.render_uncached)

    def render_uncached(self, grid: Grid) -> np.ndarray:
        window = grid.window.expand_by(_MARGIN_PX)
        padded_grid = grid.crop_to_window(window)
        box, values = np.array(padded_grid.box), np.zeros(padded_grid.shape, np.uint8)
        is_in_view = ((self._bounds[:, :2] < box[2:]) & (self._bounds[:, 2:] > box[:2])).all(axis=1)
        if not is_in_view.any():
            return np.zeros((*grid.shape, 4), np.uint8)
        points, offsets = _convert_to_fixed_point(self._points, padded_grid), self._ring_offsets
        for index in np.flatnonzero(is_in_view).tolist():
            ring_indices = range(*self._polygon_offsets[index : index + 2])
            rings = [points[offsets[ring] : offsets[ring + 1]] for ring in ring_indices]
            cv2.fillPoly(values, rings, self._values[index], shift=_SHIFT_BITS)
        is_edge = cv2.morphologyEx(values, cv2.MORPH_GRADIENT, _EDGE_KERNEL) > 0
        is_edge &= cv2.dilate(values, _HALO_KERNEL) > 0
        values |= is_edge.view(np.uint8) * np.uint8(_EDGE_FLAG)
        pixels = self._palette.take(values[grid.window.relative_to(window).slices])
        return pixels.view(np.uint8).reshape(*grid.shape, 4)


class AnnotationRenderer:
    """Renders `annotations` and `draft` for the slide of `frame`."""

    def __init__(self, frame: SlideFrame, annotations: Annotations, classes: ClassSet) -> None:
        self.frame = frame
        self.draft: Draft | None = None
        self.set_annotations(annotations, classes)

    def set_annotations(self, annotations: Annotations, classes: ClassSet) -> None:
        self.annotations, self.classes = annotations, classes
        colours = {
            name: annotations.resolve_class(name, classes).colour for name in annotations.names
        }
        self._raster = _RegionRaster(annotations, colours)

    def render_view(self, grid: Grid) -> np.ndarray:
        """Return uint8 RGBA of shape `(*grid.shape, 4)`."""
        rgba, draft = self._raster.render_view(grid), self.draft
        if draft is None:
            return rgba
        rgba = rgba.copy()
        lines = [_convert_to_fixed_point(np.r_[draft.points[:1], draft.points], grid)]
        if draft.width:
            width = int(np.clip(round(draft.width / grid.step), 1, _MAX_STROKE_WIDTH_PX))
            passes = [((*draft.colour, _STROKE_ALPHA), width)]
        else:
            passes = [
                ((0, 0, 0, 255), _DRAFT_WIDTH_PX + 2),
                ((*draft.colour, 255), _DRAFT_WIDTH_PX),
            ]
        for colour, width in passes:
            cv2.polylines(rgba, lines, not draft.width, colour, width, shift=_SHIFT_BITS)
        return rgba

    def read_window(self, grid: Grid, window: Window) -> np.ndarray:
        # napari reads the pixel under the cursor, which must not evict the view from the cache.
        render = self._raster.render_uncached if window.size == 1 else self.render_view
        return render(grid.crop_to_window(window))

    def create_levels(self) -> list[AnnotationLevel]:
        """Create at least two levels, as napari requires of a multiscale layer."""
        size = self.frame.slide_size
        halving_count = max(math.ceil(math.log2(max(size) / _MAX_COARSEST_SIDE_PX)), 1)
        grids = [Grid.from_slide_size(size, 2**level) for level in range(halving_count + 1)]
        return [AnnotationLevel(self, grid) for grid in grids]


class AnnotationLevel(RgbaLevel):
    """A pyramid level through which napari's writer reaches the annotations."""

    def __init__(self, renderer: AnnotationRenderer, grid: Grid) -> None:
        super().__init__(grid, renderer.read_window)
        self.renderer = renderer
