"""Labels over the canvas. napari's own text has no background, and is illegible over tissue."""

from collections.abc import Callable

import numpy as np
import shapely
from napari.components import ViewerModel
from napari.layers import Shapes
from qtpy.compat import isalive
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QLabel, QWidget

_STYLE = "background: #202020; color: white; border-radius: 3px; padding: 1px 4px;"
_OFFSET_PX = 8

type CanvasGetter = Callable[[], QWidget | None]


class CanvasLabels:
    """Shows the text of each shape of `layer` beside the part of its outline that is in view."""

    def __init__(self, viewer: ViewerModel, layer: Shapes, get_canvas: CanvasGetter) -> None:
        self._viewer = viewer
        self._layer = layer
        self._get_canvas = get_canvas
        self._widgets: list[QLabel] = []

    def show_texts(self, texts: list[str]) -> None:
        """Show one of `texts` for each shape, or none while the layer is not displayed."""
        viewer, layer = self._viewer, self._layer
        is_displayed = layer.visible and layer in viewer.layers and not viewer.canvas.grid.enabled
        canvas = self._get_canvas() if is_displayed and texts else None
        self._widgets = list(filter(isalive, self._widgets))
        label_count = 0
        for text, vertices in zip(texts, layer.data, strict=False):
            if canvas and text and (position := self._find_position(canvas, vertices)):
                if label_count == len(self._widgets):
                    self._widgets.append(self._create_widget(canvas))
                widget = self._widgets[label_count]
                widget.setText(text)
                widget.adjustSize()
                x = min(position.x + _OFFSET_PX, canvas.width() - widget.width())
                widget.move(round(x), round(max(position.y - widget.height() - _OFFSET_PX, 0)))
                widget.show()
                label_count += 1
        while len(self._widgets) > label_count:
            widget = self._widgets.pop()
            widget.hide()
            widget.deleteLater()

    @staticmethod
    def _create_widget(canvas: QWidget) -> QLabel:
        widget = QLabel(canvas, textFormat=Qt.TextFormat.PlainText, styleSheet=_STYLE)
        widget.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        return widget

    def _find_position(self, canvas: QWidget, vertices: np.ndarray) -> shapely.Point | None:
        """Return the middle of the visible part of the line, in canvas pixels."""
        camera, size = self._viewer.scene.camera, np.array([canvas.width(), canvas.height()])
        origin, *axes = (self._layer.data_to_world(point) for point in [(0, 0), (1, 0), (0, 1)])
        world_points = vertices @ np.subtract(axes, origin) + origin
        pixels = (world_points - camera.center[-2:])[:, ::-1] * camera.zoom + size / 2
        visible_part = shapely.clip_by_rect(shapely.LineString(pixels), 0, 0, *size)
        return visible_part.interpolate(0.5, normalized=True) if visible_part.length else None
