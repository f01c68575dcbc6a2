"""The scale bar. napari's own recompiles a shader on every zoom and change of visibility."""

from napari.components import ViewerModel
from qtpy.QtCore import QEvent, QObject, Qt
from qtpy.QtGui import QColor, QPainter, QPaintEvent
from qtpy.QtWidgets import QWidget

from napari_srma.gui.layers.slide_layers import show_scale_bar
from napari_srma.io.exports.overview import choose_scale_bar_um, format_scale_bar

_MAX_LENGTH_PX = 160
_THICKNESS_PX = 3
_MARGIN_PX = 8
_BACKGROUND_COLOUR = QColor(32, 32, 32)


class ScaleBar(QWidget):
    """Lies in the bottom right corner of `canvas`, unless the user switches on napari's."""

    def __init__(self, viewer: ViewerModel, canvas: QWidget) -> None:
        super().__init__(canvas)
        self.text = ""
        self.length_px = 0
        self._viewer = viewer
        self.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        show_scale_bar(viewer)  # Later calls then do nothing.
        viewer.canvas.overlays.scale_bar.visible = False
        canvas.installEventFilter(self)
        for emitter in (
            viewer.scene.camera.events.zoom,
            viewer.dims.events.units,
            viewer.dims.events.range,
            viewer.canvas.overlays.scale_bar.events.visible,
        ):
            emitter.connect(self._update_geometry)
        self._update_geometry()

    def eventFilter(self, source: QObject, event: QEvent) -> bool:
        if event.type() == QEvent.Type.Resize:
            self._update_geometry()
        return False

    def paintEvent(self, event: QPaintEvent) -> None:
        bar_top = self.height() - _MARGIN_PX
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), _BACKGROUND_COLOUR)
            painter.fillRect(_MARGIN_PX, bar_top, self.length_px, _THICKNESS_PX, QColor("white"))
            painter.setPen(QColor("white"))
            painter.drawText(0, 0, self.width(), bar_top, Qt.AlignmentFlag.AlignCenter, self.text)

    def _update_geometry(self) -> None:
        viewer = self._viewer
        units = viewer.layers.extent.units
        self.setVisible(units is not None and not viewer.canvas.overlays.scale_bar.visible)
        if units is None:
            return
        is_physical = units[-1].is_compatible_with("µm")
        pixel_size = ((1 * units[-1]).m_as("µm") if is_physical else 1) / viewer.scene.camera.zoom
        length = choose_scale_bar_um(_MAX_LENGTH_PX * pixel_size)
        self.text = format_scale_bar(length) if is_physical else f"{length:g} px"
        self.length_px = round(length / pixel_size)
        width, height = self.length_px + 2 * _MARGIN_PX, self.fontMetrics().height() + 12
        corner = self.parentWidget().rect().bottomRight()
        self.setGeometry(
            corner.x() - width - _MARGIN_PX, corner.y() - height - _MARGIN_PX, width, height
        )
        self.update()
