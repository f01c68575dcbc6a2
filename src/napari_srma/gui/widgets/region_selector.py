"""Selecting the part of the active slide to process."""

import shapely
from napari.layers import Shapes

from napari_srma.core.errors import InputError
from napari_srma.gui.layers.camera import get_visible_area
from napari_srma.gui.layers.context import ViewerContext
from napari_srma.gui.layers.coordinates import convert_shapes_to_geometries
from napari_srma.gui.widgets.controls import CompactComboBox

WHOLE_SLIDE, CURRENT_VIEW, DRAWN_SHAPES = "Whole slide", "Current view", "Shapes I drew"
_EDGE_WIDTH_SCREEN_PX = 3


class RegionSelector(CompactComboBox):
    def __init__(self, context: ViewerContext, default: str = WHOLE_SLIDE) -> None:
        super().__init__()
        self._context = context
        self.addItems([WHOLE_SLIDE, CURRENT_VIEW, DRAWN_SHAPES])
        self.setCurrentText(default)
        self.currentTextChanged.connect(self._on_changed)

    def get_region(self) -> shapely.Geometry | None:
        """Return the region in slide coordinates, or None for the whole slide.

        Raises `InputError` if shapes are selected and none is drawn.
        """
        slide_layer = self._context.slide_layers.active_layer
        if slide_layer is None or self.currentText() == WHOLE_SLIDE:
            return None
        if self.currentText() == CURRENT_VIEW:
            return get_visible_area(self._context.viewer, slide_layer)
        shapes = self._ensure_shapes_layer()
        region = shapely.union_all(convert_shapes_to_geometries(shapes, slide_layer))
        if not region.area:
            raise InputError(
                f"The layer '{shapes.name}' encloses no area. "
                "Draw a rectangle, ellipse or polygon on the slide first."
            )
        return region

    def _on_changed(self, text: str) -> None:
        if text == DRAWN_SHAPES and self._context.slide_layers.active_layer is not None:
            self._ensure_shapes_layer()

    def _ensure_shapes_layer(self) -> Shapes:
        """Return the user's selected or topmost visible Shapes layer, or else a new one."""
        viewer, registry = self._context.viewer, self._context.registry
        for layer in (viewer.layers.selection.active, *reversed(viewer.layers)):
            is_drawing = isinstance(layer, Shapes) and not registry.is_overlay(layer)
            if is_drawing and registry.visibility.is_visible_outside_grid(layer):
                return layer
        slide_layer = self._context.slide_layers.active_layer
        assert slide_layer is not None
        shapes = Shapes(
            name="Regions",
            ndim=2,
            scale=slide_layer.scale,
            units=slide_layer.units,
            edge_color="lime",
            face_color="#00ff0018",
            edge_width=_EDGE_WIDTH_SCREEN_PX / (viewer.scene.camera.zoom * slide_layer.scale[0]),
        )
        viewer.add_layer(shapes)
        shapes.mode = "add_rectangle"
        return shapes
