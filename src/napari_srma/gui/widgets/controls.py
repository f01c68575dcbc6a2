"""Labels, buttons and input fields."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from magicgui.types import FileDialogMode
from magicgui.widgets import Container, FileEdit, FloatSpinBox
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QComboBox, QLabel, QPushButton, QWidget
from superqt import QCollapsible

WARNING_COLOUR = "#f0803c"
WARNING_STYLE = f"color: {WARNING_COLOUR}"


class StatusLabel(QLabel):
    """Wrapped plain text, so that a file or class name is never parsed as markup."""

    def __init__(self, text: str = "") -> None:
        super().__init__(text)
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setWordWrap(True)
        self.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.setMinimumWidth(1)

    def set_message(self, message: str, *, is_warning: bool = False) -> None:
        """Display `message`, or hide the label if it is empty."""
        style = WARNING_STYLE if is_warning else ""
        if style != self.styleSheet():
            self.setStyleSheet(style)
        self.setText(message)
        self.setVisible(bool(message))


class PrimaryButton(QPushButton):
    """A panel's main button. While it is disabled, its text gives the reason."""

    def __init__(self, text: str, on_click: Callable[[], None]) -> None:
        super().__init__(text)
        self._enabled_text = text
        self.setMinimumHeight(32)
        self.setStyleSheet("QPushButton:enabled { background: #1f6fd0; color: white; }")
        self.clicked.connect(lambda: on_click())

    def set_disabled_reason(self, reason: str | None) -> None:
        """Disable the button with the text `reason`, or enable it if that is None."""
        self.setEnabled(reason is None)
        self.setText(reason or self._enabled_text)


def create_button(text: str, on_click: Callable[[], object]) -> QPushButton:
    button = QPushButton(text)
    button.clicked.connect(lambda: on_click())
    return button


class AdvancedSection(QCollapsible):
    """A collapsed form of magicgui widgets."""

    def __init__(self, *widgets: Any) -> None:
        super().__init__("Advanced")
        self.form: Container = Container(widgets=widgets)
        self.form.margins = (0, 0, 0, 0)
        self.addWidget(self.form.native)


def create_mpp_spin_box(unset_text: str, tooltip: str = "") -> FloatSpinBox:
    """Create an optional resolution field, which displays its default of 0 as `unset_text`."""
    spin_box = FloatSpinBox(label="µm per pixel", max=100, step=0.001, tooltip=tooltip)
    spin_box.native.setSpecialValueText(unset_text)
    return spin_box


class CompactComboBox(QComboBox):
    """A combo box that a long item does not widen."""

    def __init__(self) -> None:
        super().__init__()
        self.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.setMinimumContentsLength(8)


def ignore_wheel_events(widget: QWidget) -> None:
    """Keep scrolling the panel from changing the value of `widget`."""
    widget.wheelEvent = lambda event: event.ignore()


class PathEdit(FileEdit):
    """An optional path, by default of a directory."""

    def __init__(
        self, mode: FileDialogMode = FileDialogMode.EXISTING_DIRECTORY, **options: Any
    ) -> None:
        super().__init__(mode=mode, **options)
        self.choose_btn.text = "Choose…"
        self.line_edit.min_width = 60

    @property
    def path(self) -> Path | None:
        text = self.line_edit.value.strip()
        return Path(text).expanduser() if text else None
