"""Modal dialogs for saving and for confirmation."""

from pathlib import Path
from typing import NamedTuple

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QFileDialog, QMessageBox, QWidget


class SaveTarget(NamedTuple):
    path: Path
    file_filter: str


def ask_save_target(
    parent: QWidget, title: str, default_name: str, suffix_by_filter: dict[str, str]
) -> SaveTarget | None:
    """Ask for a file, and append the selected filter's suffix if needed. None if cancelled."""
    # The suffix may be appended afterwards, so the writer confirms overwriting.
    path, file_filter = QFileDialog.getSaveFileName(
        parent,
        title,
        default_name,
        ";;".join(suffix_by_filter),
        options=QFileDialog.Option.DontConfirmOverwrite,
    )
    if not path:
        return None
    if not path.lower().endswith(tuple(suffix_by_filter.values())):
        path += suffix_by_filter[file_filter]
    return SaveTarget(Path(path), file_filter)


def ask_confirmation(parent: QWidget, question: str) -> bool:
    buttons = QMessageBox.StandardButton
    box = QMessageBox(QMessageBox.Icon.Question, "SRMA", question, buttons.Yes | buttons.No, parent)
    box.setTextFormat(Qt.TextFormat.PlainText)
    box.setDefaultButton(buttons.No)
    return box.exec() == buttons.Yes
