"""The dialogs for importing annotations, which the Annotate and Evaluate panels share."""

from functools import partial
from pathlib import Path

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QFileDialog, QMessageBox, QWidget

from napari_srma.gui.layers.context import ViewerContext
from napari_srma.gui.state.annotations.importer import ImportMode


def ask_import_mode(parent: QWidget, question: str) -> ImportMode | None:
    cancel_button = QMessageBox.StandardButton.Cancel
    box = QMessageBox(QMessageBox.Icon.Question, "SRMA", question, cancel_button, parent)
    box.setTextFormat(Qt.TextFormat.PlainText)
    mode_by_button = {
        box.addButton("Add", QMessageBox.ButtonRole.AcceptRole): ImportMode.ADD,
        box.addButton("Replace", QMessageBox.ButtonRole.DestructiveRole): ImportMode.REPLACE,
    }
    box.exec()
    return mode_by_button.get(box.clickedButton())


def ask_and_import_file(parent: QWidget, context: ViewerContext) -> None:
    entry = context.session.active_slide
    path, _ = QFileDialog.getOpenFileName(parent, "Annotations or a mask")
    if path and entry:
        # A job that ended while the dialog was open may have activated another slide.
        context.session.activate_slide(entry)
        context.annotation_importer.import_file(Path(path), partial(ask_import_mode, parent))
