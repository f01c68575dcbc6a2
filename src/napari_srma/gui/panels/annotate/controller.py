"""The drawing tools' state, and the edits that they make."""

from enum import StrEnum
from functools import partial

import numpy as np
import shapely

from napari_srma.core.classes import TissueClass
from napari_srma.core.errors import InputError
from napari_srma.core.progress import Progress
from napari_srma.gui.state.annotations.controller import AnnotationController
from napari_srma.gui.state.controller import Controller
from napari_srma.gui.state.entries import SlideEntry
from napari_srma.io.annotations.drawn import IGNORE_CLASS
from napari_srma.io.annotations.outlines import make_polygon
from napari_srma.io.exports.geojson import get_qupath_name
from napari_srma.models.spec import DEFAULT_MODEL
from napari_srma.workflows.annotations.editing import paint_region, relabel_region
from napari_srma.workflows.annotations.wand import DEFAULT_TOLERANCE, grow_region

_STROKE_TOLERANCE = 0.01
"""The simplification of a stroke's outline, as a fraction of its width."""
_WAND_RADIUS_RANGE_UM = 150, 1000


class Tool(StrEnum):
    MOVE = "Move"
    POLYGON = "Polygon"
    FREEHAND = "Freehand"
    BRUSH = "Brush"
    WAND = "Wand"
    ERASER = "Eraser"
    RELABEL = "Relabel"
    DELETE = "Delete"


class AnnotateController(Controller):
    """All positions are (x, y) in slide pixels."""

    def __init__(self, annotations: AnnotationController) -> None:
        super().__init__(annotations.session)
        self.annotations = annotations
        self.tool = Tool.MOVE
        self.brush_um = 100.0
        self.wand_tolerance = DEFAULT_TOLERANCE
        self.model = DEFAULT_MODEL
        self.job = self.create_job(clear_status_on=[self.session.active_slide_changed])
        self.save_job = self.create_job(clear_status_on=[self.session.active_slide_changed])
        self._selected_class = annotations.classes.default_target
        self._added_names: list[str] = []
        self.connect(annotations.changed, self.emit_changed)
        self.connect(annotations.settings_changed, self.emit_changed)
        self.connect(self.session.results_changed, self.emit_changed)

    @property
    def class_by_name(self) -> dict[str, TissueClass]:
        """The class of each name that is on the slide, or that the user added."""
        current, classes = self.annotations.annotations, self.annotations.classes
        names = *self._added_names, *current.names
        return {name: current.resolve_class(name, classes) for name in names}

    @property
    def classes(self) -> list[TissueClass]:
        """The classes to draw with. The first ten have number keys."""
        classes = *self.annotations.classes, IGNORE_CLASS, *self.class_by_name.values()
        return list(dict.fromkeys(classes))

    @property
    def selected_class(self) -> TissueClass:
        classes, code = self.classes, self._selected_class.code
        return next((each for each in classes if each.code == code), classes[0])

    @property
    def brush_px(self) -> float:
        """The brush's diameter in slide pixels. A slide without a resolution counts as 1 µm/px."""
        slide = self.session.slide
        return self.brush_um / ((slide and slide.resolution.mpp) or 1)

    def select_tool(self, tool: Tool) -> None:
        if tool is not self.tool:
            self.tool = tool
            self.emit_changed()

    def select_class(self, index: int) -> None:
        if index < len(classes := self.classes):
            self._selected_class = classes[index]
            self.emit_changed()

    def add_class(self, name: str) -> None:
        """Offer and select the class `name`, which may be another spelling of an existing one."""
        if name := name.strip():
            self._added_names.append(name)
            self.select_class(self.classes.index(self.class_by_name[name]))

    def draw_outline(self, points: np.ndarray, tolerance_px: float = 0) -> None:
        with self.job.catch_input_errors():
            try:
                geometry = make_polygon(points).simplify(tolerance_px)
            except ValueError as error:
                raise InputError(f"Cannot use this outline: {error}.") from error
            self._paint(geometry, self._get_region_name(), keeps_enclosed=True)

    def draw_stroke(self, points: np.ndarray) -> None:
        line = shapely.LineString(np.r_[points[:1], points])
        stroke = line.buffer(self.brush_px / 2).simplify(self.brush_px * _STROKE_TOLERANCE)
        self._paint(stroke, None if self.tool is Tool.ERASER else self._get_region_name())

    def relabel_region(self, position: tuple[float, float]) -> None:
        name = None if self.tool is Tool.DELETE else self._get_region_name()
        self.annotations.edit_regions(relabel_region(self.annotations.regions, position, name))

    def grow_region(self, position: tuple[float, float], view_radius_px: float) -> None:
        """Apply the wand, within about the radius of the view. Clicks are applied in order."""
        slide, model, tolerance = self.session.slide, self.model, self.wand_tolerance
        if slide is None:
            return

        def run_task(progress: Progress) -> shapely.Geometry:
            progress.start_stage("Growing the region")
            radius_um = float(np.clip(view_radius_px * slide.mpp, *_WAND_RADIUS_RANGE_UM))
            return grow_region(
                slide, position, model=model, radius_um=radius_um, tolerance=tolerance
            )

        on_result = partial(
            self._apply_wand, self.session.active_slide, position, self._get_region_name()
        )
        self.job.submit_request(run_task, on_result, is_cancellable=False)

    def clear_regions(self) -> None:
        if self.annotations.regions:
            self.annotations.edit_regions((), archives=True)

    def _get_region_name(self) -> str:
        """Return the slide's name for the selected class, or else QuPath's."""
        selected, current = self.selected_class, self.annotations.annotations
        names = (
            name
            for name in current.names
            if current.resolve_class(name, self.annotations.classes) == selected
        )
        return next(names, get_qupath_name(selected))

    def _apply_wand(
        self,
        entry: SlideEntry | None,
        position: tuple[float, float],
        name: str,
        geometry: shapely.Geometry,
    ) -> None:
        """Paint `geometry`, except over regions of other classes that were not clicked."""
        if entry is not self.session.active_slide:
            return
        others = np.array(
            [region.geometry for region in self.annotations.regions if region.name != name], object
        )
        shapely.prepare(geometry)
        protected = shapely.intersects(geometry, others) & ~shapely.contains_xy(others, *position)
        self._paint(geometry - shapely.union_all(others[protected]), name)

    def _paint(
        self, geometry: shapely.Geometry, name: str | None, keeps_enclosed: bool = False
    ) -> None:
        if slide := self.session.slide:
            parts = shapely.get_parts(geometry & shapely.box(0, 0, *slide.size))
            on_slide = shapely.multipolygons(parts[shapely.area(parts) > 0])
            if on_slide is not None:
                regions = paint_region(
                    self.annotations.regions, on_slide, name, keeps_enclosed=keeps_enclosed
                )
                self.annotations.edit_regions(regions)
