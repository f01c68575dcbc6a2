"""Choosing what is drawn over the slide, and how."""

from dataclasses import replace

from qtpy.QtCore import QSignalBlocker, Qt
from qtpy.QtWidgets import QSlider, QWidget

from napari_srma.gui.layers.context import ViewerContext
from napari_srma.gui.layers.result_layers import LayerRole, format_probability_name
from napari_srma.gui.widgets.controls import CompactComboBox, ignore_wheel_events
from napari_srma.gui.widgets.layout import create_row, set_column_layout
from napari_srma.gui.widgets.lifetime import subscribe
from napari_srma.io.exports.map_rendering import DrawMode, MapContent


class DisplayControls(QWidget):
    def __init__(self, context: ViewerContext) -> None:
        super().__init__()
        self._context = context
        self._result_layers = context.result_layers
        self.content_selector = CompactComboBox()
        self.mode_selector = CompactComboBox()
        self.mode_selector.addItems([mode.value for mode in DrawMode])
        self.mode_selector.setToolTip(
            "Automatic fades the fill as you zoom in. F is the next mode."
        )
        self.opacity_slider = QSlider(Qt.Orientation.Horizontal, maximum=100, toolTip="Opacity")
        self.opacity_slider.setFixedWidth(80)
        for widget in (self.content_selector, self.mode_selector, self.opacity_slider):
            ignore_wheel_events(widget)
        self._style_row = create_row(self.mode_selector, "Opacity", self.opacity_slider)
        set_column_layout(self, create_row("Show", self.content_selector), self._style_row)
        self._refresh_style()
        self._reset_content()

        self.content_selector.currentIndexChanged.connect(self.show_content)
        self.mode_selector.currentIndexChanged.connect(self._apply_style)
        self.opacity_slider.valueChanged.connect(self._apply_style)
        subscribe(self._refresh_style, self._result_layers.style_changed)
        subscribe(self._reset_content, context.session.active_result_changed)
        subscribe(self._refresh_contents, context.session.results_changed)

    def select_next_mode(self) -> None:
        self.mode_selector.setCurrentIndex((self.mode_selector.currentIndex() + 1) % len(DrawMode))

    def show_map(self) -> None:
        """Switch to the tissue map, unless the current content shows the user's strokes."""
        if self.content_selector.currentText() != MapContent.CORRECTIONS.value:
            with QSignalBlocker(self.content_selector):
                self.content_selector.setCurrentIndex(0)
        self.show_content()

    def show_content(self) -> None:
        role, detail = self.content_selector.currentData()
        result = self._context.session.active_result
        self._style_row.setEnabled(role is LayerRole.MAP)
        self._set_map_content(detail if role is LayerRole.MAP else MapContent.MAP)
        self._context.overlay_toggle.show_overlays()
        layer = self._result_layers.show_role(role)
        if result is None or layer is None or role is LayerRole.MAP:
            return
        if role is LayerRole.PROBABILITY:
            layer.data = result.uncalibrated.scores.probability(detail)
            layer.name = self.content_selector.currentText()
        layer.colorbar.visible = True

    def _set_map_content(self, content: MapContent) -> None:
        self._result_layers.set_style(replace(self._result_layers.style, content=content))

    def _refresh_contents(self) -> None:
        """List the active result's contents, and keep the selection."""
        selector, result = self.content_selector, self._context.session.active_result
        current_text = selector.currentText()
        with QSignalBlocker(selector):
            selector.clear()
            for content in MapContent:
                selector.addItem(content.value, (LayerRole.MAP, content))
            selector.addItem("Uncertainty", (LayerRole.UNCERTAINTY, None))
            for tissue_class in result.uncalibrated.scores.classes if result else ():
                name = format_probability_name(tissue_class.name)
                selector.addItem(name, (LayerRole.PROBABILITY, tissue_class.code))
            selector.setCurrentText(current_text)

    def _reset_content(self) -> None:
        self._refresh_contents()
        with QSignalBlocker(self.content_selector):
            self.content_selector.setCurrentIndex(0)
        self._style_row.setEnabled(True)
        self._set_map_content(MapContent.MAP)

    def _refresh_style(self) -> None:
        style = self._result_layers.style
        with QSignalBlocker(self.mode_selector), QSignalBlocker(self.opacity_slider):
            self.mode_selector.setCurrentText(style.mode.value)
            self.opacity_slider.setValue(round(100 * style.opacity))

    def _apply_style(self) -> None:
        mode, opacity = DrawMode(self.mode_selector.currentText()), self.opacity_slider.value()
        style = replace(self._result_layers.style, mode=mode, opacity=opacity / 100)
        self._result_layers.set_style(style)
