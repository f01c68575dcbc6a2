"""The inset that shows the whole slide and the current view."""

import numpy as np
from qtpy.QtCore import QEvent, QObject, QPointF, Qt
from qtpy.QtGui import QColor, QImage, QMouseEvent, QPainter, QPaintEvent, QPen, QPolygonF
from qtpy.QtWidgets import QWidget

from napari_srma.core.grid import Grid
from napari_srma.gui.layers.camera import get_visible_area, move_view
from napari_srma.gui.layers.context import ViewerContext
from napari_srma.gui.state.controller import Controller
from napari_srma.gui.widgets.lifetime import close_with_widget, subscribe

_MAX_SIDE_PX = 160
_THUMBNAIL_SIDE_PX = 2 * _MAX_SIDE_PX
"""Enough for a high-density screen."""
_MARGIN_PX = 8
_MIN_MARKER_SIDE_PX = 8
_CROSSHAIR_RADIUS_PX = 10
_VIEW_COLOUR = QColor(0, 90, 255)
_BORDER_COLOUR = QColor(90, 90, 90)


class OverviewInset(QWidget):
    """Lies in the top right corner of `canvas`. A click or a drag moves the view."""

    def __init__(self, context: ViewerContext, canvas: QWidget) -> None:
        super().__init__(canvas)
        self._context = context
        self._is_requested = True
        self._thumbnail: QImage | None = None
        self._slide_size = (1, 1)
        self._controller = Controller(context.session)
        self._job = self._controller.create_job()
        close_with_widget(self, self._controller)
        self.setCursor(Qt.CursorShape.PointingHandCursor)
        self.setToolTip("Click or drag to move the view.")
        canvas.installEventFilter(self)
        context.viewer.scene.camera.events.connect(self._on_camera_changed)
        context.viewer.canvas.grid.events.enabled.connect(self._update_visibility)
        subscribe(
            self._load_thumbnail, context.session.active_slide_changed, context.session.slide_opened
        )
        self._load_thumbnail()

    def set_requested(self, is_requested: bool) -> None:
        """Show the inset whenever a slide fills the canvas, or never."""
        self._is_requested = is_requested
        self._update_visibility()

    def get_view_outline(self) -> np.ndarray | None:
        """Return the view's corners in this widget's (x, y) pixels, or None without a slide."""
        slide_layer = self._context.slide_layers.active_layer
        if slide_layer is None:
            return None
        area = get_visible_area(self._context.viewer, slide_layer)
        return np.array(area.exterior.coords) * self._get_scale() if area.area else None

    def eventFilter(self, source: QObject, event: QEvent) -> bool:
        if event.type() == QEvent.Type.Resize:
            self._move_to_corner()
        return False

    def paintEvent(self, event: QPaintEvent) -> None:
        outline = self.get_view_outline()
        if self._thumbnail is None or outline is None:
            return
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform)
            painter.drawImage(self.rect(), self._thumbnail)
            painter.setPen(_BORDER_COLOUR)
            painter.drawRect(self.rect().adjusted(0, 0, -1, -1))
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            for pen in (QPen(QColor("white"), 4), QPen(_VIEW_COLOUR, 2)):
                painter.setPen(pen)
                _draw_view_marker(painter, outline)

    def mousePressEvent(self, event: QMouseEvent) -> None:
        slide_layer = self._context.slide_layers.active_layer
        if slide_layer is not None and event.buttons() & Qt.MouseButton.LeftButton:
            point = np.divide((event.position().x(), event.position().y()), self._get_scale())
            x, y = np.clip(point, 0, self._slide_size)
            move_view(self._context.viewer, slide_layer, (x, y))

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        self.mousePressEvent(event)

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        """Consume the event, which the canvas would pass to the active tool."""

    def _get_scale(self) -> np.ndarray:
        return np.divide((self.width(), self.height()), self._slide_size)

    def _on_camera_changed(self) -> None:
        self.update()

    def _update_visibility(self) -> None:
        is_single_view = not self._context.viewer.canvas.grid.enabled
        self.setVisible(self._is_requested and self._thumbnail is not None and is_single_view)

    def _move_to_corner(self) -> None:
        self.move(self.parentWidget().width() - self.width() - _MARGIN_PX, _MARGIN_PX)

    def _load_thumbnail(self) -> None:
        self._job.discard_requests()
        self._thumbnail = None
        self._update_visibility()
        if slide := self._context.session.slide:
            self._slide_size = slide.size
            grid = Grid.from_max_side(slide.size, _THUMBNAIL_SIDE_PX)
            self._job.submit_request(lambda _: slide.read(grid), self._show_thumbnail)

    def _show_thumbnail(self, rgb: np.ndarray) -> None:
        height, width = rgb.shape[:2]
        image = QImage(rgb.tobytes(), width, height, 3 * width, QImage.Format.Format_RGB888)
        self._thumbnail = image.copy()  # `image` does not own its pixels.
        scale = _MAX_SIDE_PX / max(self._slide_size)
        self.setFixedSize(*(max(round(side * scale), 1) for side in self._slide_size))
        self._move_to_corner()
        self._update_visibility()


def _draw_view_marker(painter: QPainter, outline: np.ndarray) -> None:
    """Draw `outline`, or a crosshair if it is too small to find."""
    if np.ptp(outline, axis=0).max() >= _MIN_MARKER_SIDE_PX:
        painter.drawPolygon(QPolygonF([QPointF(x, y) for x, y in outline]))
        return
    centre = QPointF(*outline[:-1].mean(axis=0))
    for offset in (QPointF(_CROSSHAIR_RADIUS_PX, 0), QPointF(0, _CROSSHAIR_RADIUS_PX)):
        painter.drawLine(centre - offset, centre + offset)
