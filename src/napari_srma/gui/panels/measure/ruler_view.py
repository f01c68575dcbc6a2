"""The ruler's buttons, and a row for each ruler."""

from functools import partial

from qtpy.QtCore import QSignalBlocker
from qtpy.QtWidgets import QComboBox, QHBoxLayout, QLabel, QToolButton, QWidget

from napari_srma.gui.panels.measure.ruler_tool import RulerTool
from napari_srma.gui.widgets.controls import CompactComboBox, create_button
from napari_srma.gui.widgets.layout import create_row, set_column_layout
from napari_srma.gui.widgets.lifetime import subscribe

_SUGGESTED_NAMES = "Depth of invasion", "Distance to margin", "Distance to serosa", "Tumour size"


class RulerRow(QWidget):
    def __init__(self, tool: RulerTool, index: int) -> None:
        super().__init__()
        self._tool = tool
        self._index = index
        self.name_box = CompactComboBox()
        self.name_box.setEditable(True)
        self.name_box.setCompleter(None)
        self.name_box.setInsertPolicy(QComboBox.InsertPolicy.NoInsert)
        self.name_box.addItems(_SUGGESTED_NAMES)
        self.name_box.setToolTip("Type a name, or choose one")
        self.length_label = QLabel()
        self.delete_button = QToolButton(text="✕", toolTip="Delete this ruler")
        layout = QHBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self.name_box, stretch=1)
        layout.addWidget(self.length_label)
        layout.addWidget(self.delete_button)
        self.name_box.activated.connect(self._finish_renaming)
        self.name_box.lineEdit().returnPressed.connect(self._finish_renaming)
        # Saving on every key loses nothing when another slide opens meanwhile.
        self.name_box.lineEdit().textEdited.connect(self._rename_ruler)
        self.delete_button.clicked.connect(self._delete_ruler)

    def set_ruler(self, name: str, length: str) -> None:
        self.length_label.setText(length)
        typed_name = " ".join(self.name_box.currentText().split())
        if typed_name != name and (typed_name or not self.name_box.hasFocus()):
            with QSignalBlocker(self.name_box):
                self.name_box.setCurrentIndex(-1)
                self.name_box.setEditText(name)

    def _rename_ruler(self) -> None:
        self._tool.rename_ruler(self._index, self.name_box.currentText())

    def _finish_renaming(self) -> None:
        self._rename_ruler()
        self.name_box.clearFocus()

    def _delete_ruler(self) -> None:
        self._tool.delete_ruler(self._index)


class RulerView(QWidget):
    def __init__(self, tool: RulerTool) -> None:
        super().__init__()
        self._tool = tool
        self.rows: list[RulerRow] = []
        self.draw_button = create_button("Ruler (M)", partial(tool.toggle_mode, "add_line"))
        self.draw_button.setToolTip("Drag a line on the slide. M does the same in every tab.")
        self.move_button = create_button("Move ends", partial(tool.toggle_mode, "direct"))
        self.move_button.setToolTip("Drag the end of a ruler")
        for button in self.draw_button, self.move_button:
            button.setCheckable(True)
        self._layout = set_column_layout(self, create_row(self.draw_button, self.move_button))
        subscribe(self._refresh_widgets, tool.changed)
        self._refresh_widgets()

    def _refresh_widgets(self) -> None:
        tool = self._tool
        self.draw_button.setEnabled(tool.is_available)
        self.draw_button.setChecked(tool.mode == "add_line")
        self.move_button.setVisible(bool(tool.rulers))
        self.move_button.setChecked(tool.mode == "direct")
        while len(self.rows) < len(tool.rulers):
            self.rows.append(RulerRow(tool, len(self.rows)))
            self._layout.addWidget(self.rows[-1])
        for index, row in enumerate(self.rows):
            row.setVisible(index < len(tool.rulers))
        for row, ruler in zip(self.rows, tool.rulers, strict=False):
            row.set_ruler(ruler.name, tool.format_length(ruler.length_px))
