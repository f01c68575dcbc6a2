"""Named regions: the common representation of every outline format."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import shapely

from napari_srma.core.errors import InputError
from napari_srma.core.geometry import make_valid_polygon, rasterise_in_window
from napari_srma.core.grid import Grid
from napari_srma.core.ground_truth import GroundTruthMap
from napari_srma.core.slide_frame import CoordinateOrigin, SlideFrame
from napari_srma.core.text import format_count, replace_control_characters

DEFAULT_REGION_NAME = "Unclassified"
_NO_AREA_KIND = "points, rulers or open lines"
_MAX_COORDINATE = 1e10
_MAX_VERTICES = 2_000_000
_MAX_CROSSING_LENGTH = 200
"""The length limit of a self-intersecting outline, in diagonals of its bounding box."""
_OFF_SLIDE_TOLERANCE = 0.1
_MAX_CLOSING_GAP = 0.02
"""A line counts as closed if its ends are within this fraction of its length."""


@dataclass(frozen=True)
class Region:
    name: str
    geometry: shapely.Geometry


def _validate_points(points: Sequence | np.ndarray) -> np.ndarray:
    vertices = np.array(points, float)[:, :2] if len(points) else np.empty((0, 2))
    if not (np.abs(vertices) < _MAX_COORDINATE).all():
        raise ValueError("a coordinate is not a finite number")
    return vertices


def make_polygon(points: Sequence | np.ndarray, holes: Sequence = ()) -> shapely.Geometry:
    """Build a valid polygon, which is empty if `points` enclose nothing."""
    if len(points) < 3:
        return shapely.Polygon()
    rings = [_validate_points(hole) for hole in holes if len(hole) >= 3]
    vertices = _validate_points(points)
    polygon = shapely.Polygon(vertices, rings)
    if len(vertices) > _MAX_VERTICES:
        raise ValueError(f"an outline has more than the limit of {_MAX_VERTICES:,} corners")
    # Repairing takes time for each crossing, and their number grows with the length squared.
    is_long = polygon.exterior.length > _MAX_CROSSING_LENGTH * np.hypot(*np.ptp(vertices, axis=0))
    if is_long and not polygon.exterior.is_simple:
        raise ValueError("an outline crosses itself too often to be repaired")
    return make_valid_polygon(polygon)


def make_polygon_from_line(points: Sequence | np.ndarray) -> shapely.Geometry:
    """Build the polygon inside a closed line, or an empty one if the line is open."""
    vertices = _validate_points(points)
    length = np.hypot(*np.diff(vertices, axis=0).T).sum()
    is_closed = (
        len(vertices) > 3 and np.hypot(*(vertices[0] - vertices[-1])) <= _MAX_CLOSING_GAP * length
    )
    return make_polygon(vertices if is_closed else [])


def make_rectangle(points: Sequence | np.ndarray) -> shapely.Geometry:
    """Build a rectangle from two opposite corners, or from all four."""
    if len(points) != 2:
        return make_polygon(points)
    (left, top), (right, bottom) = points
    return make_polygon([(left, top), (right, top), (right, bottom), (left, bottom)])


def make_ellipse_from_axes(centre: np.ndarray, half_axes: np.ndarray) -> shapely.Geometry:
    """Build an ellipse from its `centre` (x, y) and a `(2, 2)` array with one half-axis per row."""
    angles = np.linspace(0, 2 * np.pi, 180, endpoint=False)
    return make_polygon(centre + np.c_[np.cos(angles), np.sin(angles)] @ half_axes)


def make_ellipse(points: Sequence | np.ndarray) -> shapely.Geometry:
    """Build an ellipse from the corners of its bounding box, or from its outline."""
    if len(points) not in (2, 4):
        return make_polygon(points)
    min_corner, max_corner = np.min(points, axis=0), np.max(points, axis=0)
    return make_ellipse_from_axes(
        (min_corner + max_corner) / 2, np.diag(max_corner - min_corner) / 2
    )


def subtract_holes(regions: list[Region], holes: list[shapely.Geometry]) -> list[Region]:
    """Subtract `holes` from `regions`, except from regions that lie inside a hole."""
    tree = shapely.STRtree(holes)

    def subtract_from(geometry: shapely.Geometry) -> shapely.Geometry:
        if not (holes and geometry.area):
            return geometry
        intersecting = [holes[index] for index in tree.query(geometry, "intersects")]
        applicable = [
            hole for hole in intersecting if (geometry - hole).area > 0.05 * geometry.area
        ]
        return geometry - shapely.union_all(applicable)

    return [Region(region.name, subtract_from(region.geometry)) for region in regions]


@dataclass(frozen=True)
class Outlines:
    """The regions of an annotation file, in that file's coordinates."""

    format: str
    regions: list[Region]
    origin: CoordinateOrigin | None = CoordinateOrigin.SCAN
    """None for nanometres on a Hamamatsu stage."""
    skipped: Counter[str] = field(default_factory=Counter)
    """The number of objects that are not in `regions`, by a plural noun for their kind."""
    source: str = "The annotation"
    object_kind: str | None = None
    """What `regions` are, as a plural noun, if they are not annotations."""
    is_in_file_pixels: bool = False
    """Whether it counts the slide file's pixels, which may not be square, as other programs do."""

    @classmethod
    def from_regions(
        cls,
        format: str,
        all_regions: list[Region],
        origin: CoordinateOrigin | None,
        skipped: Counter[str] | None = None,
    ) -> "Outlines":
        """Keep the regions with an area, and add the count of the others to `skipped`."""
        regions = [
            Region(
                replace_control_characters(region.name).strip() or DEFAULT_REGION_NAME,
                region.geometry,
            )
            for region in all_regions
            if region.geometry.area
        ]
        no_area_count = Counter({_NO_AREA_KIND: len(all_regions) - len(regions)})
        return cls(format, regions, origin, no_area_count + Counter(skipped))

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(region.name for region in self.regions))

    @property
    def skipped_count(self) -> int:
        return self.skipped.total()

    @property
    def notes(self) -> list[str]:
        """Sentences for the user about the objects that were read and skipped."""
        notes = [
            f"{format_count(count, kind)} {'was' if count == 1 else 'were'} skipped."
            for kind, count in self.skipped.items()
        ]
        if self.object_kind:
            notes.insert(
                0, f"{self.source} has no annotations, so its {self.object_kind} are used."
            )
        return notes

    def _transform_points(self, convert_points: Callable[[np.ndarray], np.ndarray]) -> "Outlines":
        geometries = shapely.transform([region.geometry for region in self.regions], convert_points)
        names = (region.name for region in self.regions)
        return replace(self, regions=list(map(Region, names, geometries)))

    def scale_by(self, factor: float) -> "Outlines":
        return self._transform_points(lambda points: points * factor)

    def to_slide_coordinates(
        self, frame: SlideFrame, origin: CoordinateOrigin | None = None
    ) -> "Outlines":
        """Convert to slide coordinates. `origin` overrides the format's default origin."""
        pixel_scale = np.array(frame.pixel_scale)
        if self.origin is not None:
            is_uncropped = (origin or self.origin) is CoordinateOrigin.SLIDE
            scale = 1 / pixel_scale if self.is_in_file_pixels else np.ones(2)
            offset = np.multiply(frame.scan_offset if is_uncropped else (0, 0), scale)
        elif frame.stage:
            offset, scale = np.array(frame.stage.corner_nm), frame.stage.pixel_nm / pixel_scale
        else:
            raise InputError(
                f"{self.source} counts from the middle of the glass, which only an NDPI file "
                f"records, and {frame.slide} is not one. Use the original NDPI slide."
            )
        outlines = self._transform_points(lambda points: (points - offset) / scale)
        return replace(outlines, origin=CoordinateOrigin.SCAN, is_in_file_pixels=False)

    def merge_regions(self) -> shapely.Geometry:
        """Return the union of all regions."""
        return shapely.union_all([region.geometry for region in self.regions])

    def _compute_off_slide_fraction(self, frame: SlideFrame) -> float:
        geometries = [region.geometry for region in self.regions]
        areas_on_slide = shapely.area(shapely.clip_by_rect(geometries, 0, 0, *frame.slide_size))
        return 1 - areas_on_slide.sum() / shapely.area(geometries).sum()

    def _diagnose_offset(
        self, frame: SlideFrame, origin: CoordinateOrigin | None
    ) -> tuple[str, CoordinateOrigin | None]:
        """Return the likely cause of off-slide regions, and the origin that fixes them, if any."""
        if self.origin and any(frame.scan_offset):
            is_cropped = (origin or self.origin) is CoordinateOrigin.SCAN
            other_origin = CoordinateOrigin.SLIDE if is_cropped else CoordinateOrigin.SCAN
            shifted = self.to_slide_coordinates(frame, other_origin)
            if shifted._compute_off_slide_fraction(frame) < _OFF_SLIDE_TOLERANCE:
                return (
                    f"It fits when counted from the other origin, '{other_origin}'.",
                    other_origin,
                )
        regions = self.to_slide_coordinates(frame, origin).regions
        left, top, right, bottom = shapely.total_bounds([region.geometry for region in regions])
        width, height = frame.slide_size
        cause = (
            f"It spans x {left:.0f} to {right:.0f} and y {top:.0f} to {bottom:.0f}, and the slide "
            f"{width} × {height} px, so it is probably of another slide or magnification."
        )
        return cause, None

    def place_on_slide(
        self, frame: SlideFrame, origin: CoordinateOrigin | None = None
    ) -> tuple["Outlines", list[str]]:
        """Return the outlines in slide coordinates, and notes for the user.

        Raises `InputError` if no region lies on the slide.
        """
        if not self.regions:
            objects = " and ".join(
                format_count(count, kind) for kind, count in self.skipped.items()
            )
            raise InputError(
                f"{self.source} has no closed regions{f', only {objects}' if objects else ''}. "
                "Outline areas, and export them again."
            )
        slide_outlines, notes = self.to_slide_coordinates(frame, origin), self.notes
        off_slide_fraction = slide_outlines._compute_off_slide_fraction(frame)
        if off_slide_fraction >= _OFF_SLIDE_TOLERANCE:
            cause, suggested_origin = self._diagnose_offset(frame, origin)
            if off_slide_fraction == 1:
                raise InputError(
                    f"{self.source} does not overlap {frame.slide}. {cause}",
                    setting="origin" if suggested_origin else None,
                    setting_value=suggested_origin,
                )
            notes.append(f"{off_slide_fraction:.0%} of {self.source} lies off the slide. {cause}")
        return slide_outlines, notes

    def rasterise(self, grid: Grid) -> GroundTruthMap:
        """Rasterise regions in slide coordinates. In an overlap, the smaller has precedence."""
        values_by_name = {name: value for value, name in enumerate(self.names, start=1)}
        values = np.zeros(grid.shape, np.min_scalar_type(len(values_by_name)))
        for region in sorted(self.regions, key=lambda region: -region.geometry.area):
            window, window_mask = rasterise_in_window(region.geometry, grid)
            values[window.slices][window_mask] = values_by_name[region.name]
        return GroundTruthMap(grid, tuple(values_by_name), values)

    def sample_on_grid(
        self, frame: SlideFrame, grid: Grid, origin: CoordinateOrigin | None
    ) -> GroundTruthMap:
        slide_outlines, notes = self.place_on_slide(frame, origin)
        truth_map = slide_outlines.rasterise(grid)
        if not truth_map.values.any():
            raise InputError(
                f"The regions in {self.source} are each under one map pixel ({grid.step:.0f} px)."
                " They may be cells, or not in full-resolution pixels."
            )
        return replace(truth_map, notes=tuple(notes), skipped_count=self.skipped_count)
