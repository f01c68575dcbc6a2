"""The dialog that lists the keys."""

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QDialog, QFormLayout, QLabel, QWidget

from napari_srma.gui.widgets.keys import format_key

_KEYS_BY_SECTION = {
    "In every tab": [
        (["H"], "Hide or show every overlay"),
        (["O"], "Hide or show the overview"),
        (["Ctrl+0"], "Show the whole slide"),
        (["Ctrl+1", "Ctrl+2", "Ctrl+3", "Ctrl+4", "Ctrl+5"], "2×, 5×, 10×, 20×, 40×"),
        (["Space"], "Hold to move the slide while a tool is active"),
        (["M"], "Ruler"),
        (["Ctrl+P"], "Export the view"),
        (["PgUp", "PgDown"], "Previous slide, next slide"),
        (["K"], "Mark the slide as reviewed, and open the next"),
        (["Ctrl+L"], "Hide or show napari's layer list and controls"),
    ],
    "Segment": [
        (["F"], "Outline, fill or both"),
        (["B", "G", "E", "R"], "Paint, fill, exclude, put back"),
        (["[", "]"], "Smaller brush, larger brush"),
        (["Esc", "Ctrl+Z"], "Release the tool, undo"),
    ],
    "Annotate": [
        (["1 to 9", "0"], "Choose the class"),
        (["P", "F", "B", "W"], "Polygon, freehand, brush, wand"),
        (["V", "E", "R", "D"], "Move, eraser, relabel, delete"),
        (["Return", "Esc", "Backspace"], "Finish the polygon, drop it, remove its last point"),
        (["Ctrl+Z", "Ctrl+Shift+Z"], "Undo, redo"),
    ],
}


def show_key_list(parent: QWidget) -> QDialog:
    dialog = QDialog(parent, windowTitle="Keys")
    dialog.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    layout = QFormLayout(dialog)
    layout.setHorizontalSpacing(24)
    for section, rows in _KEYS_BY_SECTION.items():
        layout.addRow(QLabel(f"<h3>{section}</h3>"))
        for keys, description in rows:
            layout.addRow(", ".join(format_key(key) or key for key in keys), QLabel(description))
    dialog.show()
    return dialog
