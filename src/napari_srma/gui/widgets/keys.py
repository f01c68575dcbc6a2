"""Keyboard shortcuts that work wherever the focus is, except in a text box."""

from collections.abc import Callable

from qtpy.QtCore import Qt
from qtpy.QtGui import QKeySequence, QShortcut
from qtpy.QtWidgets import QAbstractSpinBox, QApplication, QWidget


def _is_text_box(widget: QWidget | None) -> bool:
    if widget is None or isinstance(widget, QAbstractSpinBox):
        return False
    return widget.testAttribute(Qt.WidgetAttribute.WA_InputMethodEnabled)


def bind_key(widget: QWidget, key: str, callback: Callable[[], object]) -> QShortcut:
    """Call `callback` on `key` while `widget` is in the window. It overrides napari's own key."""

    def invoke_callback() -> None:
        if not _is_text_box(QApplication.focusWidget()):
            callback()

    shortcut = QShortcut(QKeySequence(key), widget)
    shortcut.setAutoRepeat(False)
    shortcut.activated.connect(invoke_callback)
    return shortcut


def format_key(key: str) -> str:
    """Return `key` as the platform writes it: `Ctrl+1` is `⌘1` on macOS."""
    return QKeySequence(key).toString(QKeySequence.SequenceFormat.NativeText)
