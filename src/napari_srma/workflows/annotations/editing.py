"""Edits of annotation regions. Each returns new regions, and reuses the unchanged ones."""

from collections.abc import Sequence

import numpy as np
import shapely

from napari_srma.io.annotations.outlines import Region
from napari_srma.io.exports.geojson import DECIMALS

_GRID_SIZE_PX = 10**-DECIMALS
"""Regions have the precision of the export, which therefore changes no score."""
_INTERIORS_INTERSECT = "T********"

type Regions = tuple[Region, ...]


def _get_geometries(regions: Sequence[Region]) -> np.ndarray:
    return np.array([region.geometry for region in regions], object)


def _split_into_regions(name: str, geometry: shapely.Geometry) -> list[Region]:
    """Return one region for each polygon in `geometry`."""
    return [Region(name, part) for part in shapely.get_parts(geometry) if part.area]


def snap_regions(regions: Sequence[Region]) -> Regions:
    """Round valid `regions` to the export's precision, and drop those that collapse."""
    geometries = shapely.set_precision(_get_geometries(regions), _GRID_SIZE_PX)
    return tuple(
        Region(region.name, geometry)
        for region, geometry in zip(regions, geometries, strict=True)
        if geometry.area
    )


def _resolve_overlaps(
    geometries: np.ndarray, tree: shapely.STRtree, indices: Sequence[int]
) -> dict[int, shapely.Geometry]:
    """Return the visible part of each of `indices`, and of all that overlap them transitively.

    An edit changes areas, and would otherwise change which overlapping region takes precedence.
    """
    ranks = np.argsort(np.argsort(-shapely.area(geometries), kind="stable"))
    visible_parts, pending = {}, set(indices)
    while pending:
        index = pending.pop()
        geometry = geometries[index]
        neighbours = tree.query(geometry, "intersects")
        neighbours = neighbours[neighbours != index]
        is_overlap = shapely.contains_properly(geometry, geometries[neighbours])
        is_overlap[~is_overlap] = shapely.relate_pattern(
            geometry, geometries[neighbours[~is_overlap]], _INTERIORS_INTERSECT
        )
        neighbours = neighbours[is_overlap]
        if len(smaller := geometries[neighbours[ranks[neighbours] > ranks[index]]]):
            covered = shapely.union_all(smaller, grid_size=_GRID_SIZE_PX)
            geometry = shapely.difference(geometry, covered, grid_size=_GRID_SIZE_PX)
        visible_parts[index] = geometry
        pending.update(set(neighbours.tolist()) - visible_parts.keys())
    return visible_parts


def paint_region(
    regions: Regions, geometry: shapely.Geometry, name: str | None, *, keeps_enclosed: bool = False
) -> Regions:
    """Give the area of the valid `geometry` the class `name`, or erase it if that is None.

    With `keeps_enclosed`, regions of other classes that lie wholly inside it are preserved.
    """
    geometry = shapely.set_precision(geometry, _GRID_SIZE_PX)
    geometries = _get_geometries(regions)
    tree = shapely.STRtree(geometries)
    touched = tree.query(geometry, "intersects").tolist()
    if not geometry.area or (name is None and not touched):
        return regions
    visible_parts = _resolve_overlaps(geometries, tree, touched)
    edited, merged, enclosed = [], [], []
    for index, visible_part in sorted(visible_parts.items()):
        for part in _split_into_regions(regions[index].name, visible_part):
            if not geometry.intersects(part.geometry):
                edited.append(part)
            elif part.name == name:
                merged.append(part.geometry)
            elif keeps_enclosed and geometry.contains_properly(part.geometry):
                edited.append(part)
                enclosed.append(part.geometry)
            else:
                remainder = shapely.difference(part.geometry, geometry, grid_size=_GRID_SIZE_PX)
                edited += _split_into_regions(part.name, remainder)
    if name is not None:
        painted = shapely.union_all([geometry, *merged], grid_size=_GRID_SIZE_PX)
        if enclosed:
            holes = shapely.union_all(enclosed, grid_size=_GRID_SIZE_PX)
            painted = shapely.difference(painted, holes, grid_size=_GRID_SIZE_PX)
        edited += _split_into_regions(name, painted)
    unchanged = (region for index, region in enumerate(regions) if index not in visible_parts)
    return *unchanged, *edited


def relabel_region(regions: Regions, position: tuple[float, float], name: str | None) -> Regions:
    """Give the polygon at `position` (x, y) the class `name`, or delete it if that is None."""
    geometries = _get_geometries(regions)
    indices = np.flatnonzero(shapely.contains_xy(geometries, *position))[::-1]
    if not len(indices):
        return regions
    index = indices[shapely.area(geometries[indices]).argmin()]
    region = regions[index]
    if region.name == name:
        return regions
    parts = shapely.get_parts(region.geometry)
    is_selected = shapely.contains_xy(parts, *position)
    edited = [Region(name, part) for part in parts[is_selected]] if name else []
    if not is_selected.all():
        edited.append(Region(region.name, shapely.multipolygons(parts[~is_selected])))
    return *regions[:index], *edited, *regions[index + 1 :]
