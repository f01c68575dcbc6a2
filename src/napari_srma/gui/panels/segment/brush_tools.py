"""The tools that paint on the active map, with their class and size."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from napari.layers import Labels
from qtpy.compat import isalive
from qtpy.QtCore import QSignalBlocker
from qtpy.QtGui import QIcon
from qtpy.QtWidgets import QCheckBox, QPushButton, QSpinBox, QWidget

from napari_srma.core.classes import BACKGROUND_CLASS
from napari_srma.gui.layers.context import ViewerContext
from napari_srma.gui.layers.maps.stroke_filter import PUT_BACK_LABEL
from napari_srma.gui.panels.segment.legend import create_swatch
from napari_srma.gui.widgets.controls import CompactComboBox, create_button, ignore_wheel_events
from napari_srma.gui.widgets.layout import create_row, set_column_layout
from napari_srma.gui.widgets.lifetime import subscribe
from napari_srma.io.exports.map_rendering import MapContent

_DEFAULT_BRUSH_UM = 120
_MAX_BRUSH_UM = 5000
_BRUSH_STEP_FACTOR = 1.3
_PRESSED_STYLE = "QPushButton:checked { background: #1f6fd0; color: white; }"


@dataclass(frozen=True)
class Tool:
    name: str
    mode: str
    """The mode of napari's Labels layer."""
    key: str
    description: str


PAINT = Tool("Paint", "paint", "B", "Paint with the chosen class")
FILL = Tool("Fill", "fill", "G", "Give a whole connected area the chosen class")
EXCLUDE = Tool("Exclude", "erase", "E", "Leave an area out of all measurements")
PUT_BACK = Tool(
    "Put back", "paint", "R", "Paint the model's own class over artefacts and your own strokes"
)
TOOLS = PAINT, FILL, EXCLUDE, PUT_BACK


def convert_to_brush_size(diameter_um: float, cell_um: float) -> int:
    """Return the nearest odd number of cells: napari centres its brush on a cell."""
    return 2 * int(diameter_um / cell_um / 2) + 1


class BrushTools(QWidget):
    """The buttons mirror the map layer's mode, so they also follow napari's own controls."""

    def __init__(self, context: ViewerContext, show_map: Callable[[], None]) -> None:
        super().__init__()
        self._context = context
        self._show_map = show_map
        self._layer: Labels | None = None
        self._is_release_pending = False
        """napari restores a hidden layer's mode when it is shown, which would undo a release."""
        self.buttons = {tool: self._create_tool_button(tool) for tool in TOOLS}
        self.undo_button = create_button("Undo", self.undo_stroke)
        self.undo_button.setToolTip("Undo the last stroke (Ctrl+Z)")
        self.class_selector = CompactComboBox()
        self.class_selector.setToolTip("The class that Paint and Fill assign")
        self.size_spin_box = QSpinBox(minimum=1, maximum=_MAX_BRUSH_UM, singleStep=25, suffix=" µm")
        self.size_spin_box.setToolTip("The brush's diameter ([ and ])")
        self.size_spin_box.setValue(_DEFAULT_BRUSH_UM)
        self.size_spin_box.setKeyboardTracking(False)
        self.glass_checkbox = QCheckBox("Paint glass too")
        self.glass_checkbox.setToolTip("Also paint what the model calls background")
        for widget in (self.class_selector, self.size_spin_box):
            ignore_wheel_events(widget)
        tool_row = create_row(*self.buttons.values(), self.undo_button)
        tool_row.layout().setSpacing(2)
        set_column_layout(
            self,
            tool_row,
            create_row("Class", self.class_selector),
            create_row("Brush", self.size_spin_box, self.glass_checkbox),
        )

        self.class_selector.currentIndexChanged.connect(self._apply_class)
        self.size_spin_box.valueChanged.connect(self._apply_options)
        self.glass_checkbox.toggled.connect(self._apply_options)
        session = context.session
        subscribe(self._bind_active_layer, session.active_result_changed, session.result_replaced)
        subscribe(self._release_over_prediction, context.result_layers.style_changed)
        subscribe(self._apply_options, session.resolution_changed)
        context.viewer.layers.selection.events.active.connect(self._refresh_buttons)
        self._bind_active_layer()

    @property
    def active_tool(self) -> Tool | None:
        layer = self._layer
        if layer is None or self._context.viewer.layers.selection.active is not layer:
            return None
        if layer.mode == PUT_BACK.mode and layer.selected_label == PUT_BACK_LABEL:
            return PUT_BACK
        return next((tool for tool in TOOLS if tool.mode == layer.mode), None)

    def select_tool(self, tool: Tool) -> None:
        if (layer := self._layer) is None:
            return
        self._show_map()
        self._context.viewer.layers.selection.active = layer
        class_label = self.class_selector.currentIndex() + 1
        layer.selected_label = PUT_BACK_LABEL if tool is PUT_BACK else class_label
        layer.mode = tool.mode
        self._show_painted_class()

    def toggle_tool(self, tool: Tool) -> None:
        if self.active_tool is tool:
            self.release_tool()
        else:
            self.select_tool(tool)

    def release_tool(self) -> None:
        if self._layer is not None:
            self._layer.mode = "pan_zoom"
            self._is_release_pending = not self._layer.visible

    def select_class(self, label: int) -> None:
        """Choose the class with the value `label`, if there is one, without activating a tool."""
        if 0 < label <= self.class_selector.count():
            self.class_selector.setCurrentIndex(label - 1)

    def resize_brush(self, step_count: int) -> None:
        diameter_um = self.size_spin_box.value() * _BRUSH_STEP_FACTOR**step_count
        self.size_spin_box.setValue(round(diameter_um) + step_count)

    def undo_stroke(self) -> None:
        if self._layer is not None:
            self._layer.undo()

    def put_back_artefacts(self) -> None:
        """Give all excluded artefacts the model's own class, as one stroke."""
        result = self._context.session.active_result
        if result is not None and self._layer is not None:
            self._show_map()
            cells = np.nonzero(result.uncalibrated.get_excluded_artefacts())
            self._layer.data_setitem(cells, PUT_BACK_LABEL)

    def _create_tool_button(self, tool: Tool) -> QPushButton:
        button = create_button(tool.name, partial(self.toggle_tool, tool))
        button.setCheckable(True)
        button.setStyleSheet(_PRESSED_STYLE)
        button.setToolTip(f"{tool.description} ({tool.key}). Esc releases the tool.")
        return button

    def _bind_active_layer(self) -> None:
        layer = self._context.result_layers.active_map_layer
        if layer is not self._layer:
            self._connect_layer(layer)
        result, selector = self._context.session.active_result, self.class_selector
        current_text = selector.currentText()
        with QSignalBlocker(selector):
            selector.clear()
            for tissue_class in result.uncalibrated.labels.classes if result else ():
                selector.addItem(QIcon(create_swatch(tissue_class)), tissue_class.name)
            selector.setCurrentText(current_text)
        self._apply_options()
        self._refresh_buttons()

    def _connect_layer(self, layer: Labels | None) -> None:
        callbacks = {
            "mode": self._refresh_buttons,
            "visible": self._repeat_release,
            "selected_label": self._follow_label,
            "brush_size": self._follow_brush_size,
        }
        for name, callback in callbacks.items():
            if self._layer is not None:
                self._layer.events[name].disconnect(callback)
            if layer is not None:
                layer.events[name].connect(callback)
        self._layer = layer
        self.release_tool()

    def _repeat_release(self) -> None:
        if self._is_release_pending:
            self.release_tool()

    def _release_over_prediction(self) -> None:
        """Release the tool while its strokes would be invisible."""
        if self._context.result_layers.style.content is MapContent.PREDICTION:
            self.release_tool()

    def _get_cell_um(self) -> float:
        result = self._context.session.active_result
        assert result is not None
        return result.segmentation.labels.grid.cell_um

    def _apply_options(self) -> None:
        if view := self._context.result_layers.active_map_view:
            view.stroke_filter.protects_glass = not self.glass_checkbox.isChecked()
            diameter_um = self.size_spin_box.value()
            with view.layer.events.brush_size.blocker(self._follow_brush_size):
                view.layer.brush_size = convert_to_brush_size(diameter_um, self._get_cell_um())

    def _apply_class(self) -> None:
        if self._layer is not None and self.active_tool is not PUT_BACK:
            self._layer.selected_label = self.class_selector.currentIndex() + 1
            self._show_painted_class()

    def _show_painted_class(self) -> None:
        """Tick the brush's class in the legend, since its strokes would be invisible otherwise."""
        result, result_layers = self._context.session.active_result, self._context.result_layers
        if result is not None and self.active_tool in {PAINT, FILL}:
            code = result.uncalibrated.labels.classes.codes[self.class_selector.currentIndex()]
            style = result_layers.style
            if code != BACKGROUND_CLASS.code:
                result_layers.set_style(replace(style, hidden_codes=style.hidden_codes - {code}))

    def _follow_label(self) -> None:
        if isalive(self) and self._layer is not None:
            with QSignalBlocker(self.class_selector):
                self.select_class(self._layer.selected_label)
            self._refresh_buttons()

    def _follow_brush_size(self) -> None:
        if isalive(self) and self._layer is not None:
            with QSignalBlocker(self.size_spin_box):
                cell_count = self._layer.brush_size // 2 * 2 + 1
                self.size_spin_box.setValue(round(cell_count * self._get_cell_um()))

    def _refresh_buttons(self) -> None:
        if isalive(self):
            active_tool = self.active_tool
            for tool, button in self.buttons.items():
                button.setChecked(tool is active_tool)
