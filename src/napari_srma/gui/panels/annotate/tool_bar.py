"""The buttons of the drawing tools, and the setting of the active one."""

from functools import partial

from qtpy.QtCore import Qt, Signal
from qtpy.QtWidgets import QSlider, QWidget

from napari_srma.gui.panels.annotate.controller import AnnotateController, Tool
from napari_srma.gui.widgets.controls import StatusLabel, create_button
from napari_srma.gui.widgets.layout import create_row, set_column_layout
from napari_srma.gui.widgets.lifetime import subscribe

KEY_BY_TOOL = dict(zip(Tool, "VPFBWERD", strict=True))
_HINT_BY_TOOL = {
    Tool.MOVE: "Choose a tool and a class, or drop an annotation file on the window.",
    Tool.POLYGON: "Click the corners. Double-click or Enter ends, and Esc cancels.",
    Tool.FREEHAND: "Drag around a region. Hold Space to move the slide.",
    Tool.BRUSH: "Drag to paint. Hold Space to move the slide.",
    Tool.WAND: "Click tissue to add the similar tissue around it.",
    Tool.ERASER: "Drag to erase. Hold Space to move the slide.",
    Tool.RELABEL: "Click a region to give it the chosen class.",
    Tool.DELETE: "Click a region to delete it.",
}
_BRUSH_SIZES_UM = 10, 15, 25, 40, 60, 100, 150, 250, 400, 600, 1000, 2000
_TOLERANCE_RANGE_PERCENT = 2, 50
_BUTTONS_PER_ROW = 4
_BUTTON_STYLE = "QPushButton:checked { background: #1f6fd0; color: white; }"


class ToolBar(QWidget):
    brush_size_changed = Signal()

    def __init__(self, controller: AnnotateController) -> None:
        super().__init__()
        self._controller = controller
        self.buttons = {
            tool: create_button(tool, partial(self._select_tool, tool)) for tool in Tool
        }
        for tool, button in self.buttons.items():
            button.setCheckable(True)
            button.setFocusPolicy(Qt.FocusPolicy.NoFocus)
            button.setToolTip(f"Key: {KEY_BY_TOOL[tool]}")
        self.setStyleSheet(_BUTTON_STYLE)
        self.size_slider = self._create_slider(
            0, len(_BRUSH_SIZES_UM) - 1, _BRUSH_SIZES_UM.index(controller.brush_um)
        )
        self.tolerance_slider = self._create_slider(
            *_TOLERANCE_RANGE_PERCENT, round(controller.wand_tolerance * 100)
        )
        self._size_label, self._hint_label = StatusLabel(), StatusLabel()
        self._size_row = create_row("Size", self.size_slider, self._size_label)
        self._tolerance_row = create_row("Tolerance", self.tolerance_slider)
        buttons = list(self.buttons.values())
        set_column_layout(
            self,
            create_row(*buttons[:_BUTTONS_PER_ROW]),
            create_row(*buttons[_BUTTONS_PER_ROW:]),
        )
        self.options = QWidget()
        """The active tool's hint and setting. Their height varies, so they go below the classes."""
        set_column_layout(self.options, self._size_row, self._tolerance_row, self._hint_label)
        subscribe(self._refresh_widgets, controller.changed)
        self._refresh_widgets()

    def _create_slider(self, minimum: int, maximum: int, value: int) -> QSlider:
        slider = QSlider(Qt.Orientation.Horizontal, minimum=minimum, maximum=maximum)
        slider.setValue(value)
        slider.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        slider.valueChanged.connect(self._apply_sliders)
        return slider

    def _select_tool(self, tool: Tool) -> None:
        self._controller.select_tool(tool)
        self._refresh_widgets()

    def _apply_sliders(self) -> None:
        self._controller.brush_um = _BRUSH_SIZES_UM[self.size_slider.value()]
        self._controller.wand_tolerance = self.tolerance_slider.value() / 100
        self.brush_size_changed.emit()
        self._refresh_widgets()

    def _refresh_widgets(self) -> None:
        controller, slide = self._controller, self._controller.session.slide
        for tool, button in self.buttons.items():
            button.setChecked(tool is controller.tool)
        self._size_row.setVisible(controller.tool in {Tool.BRUSH, Tool.ERASER})
        self._tolerance_row.setVisible(controller.tool is Tool.WAND)
        unit = "px" if slide and not slide.resolution.mpp else "µm"
        self._size_label.setText(f"{controller.brush_um:g} {unit}")
        self._hint_label.setText(_HINT_BY_TOOL[controller.tool] if slide else "Open a slide first.")
