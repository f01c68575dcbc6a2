"""Rows and columns of widgets."""

from qtpy.QtWidgets import QHBoxLayout, QLabel, QVBoxLayout, QWidget


def create_row(*items: QWidget | str) -> QWidget:
    """Arrange `items` horizontally. A string becomes a label."""
    row = QWidget()
    layout = QHBoxLayout(row)
    layout.setContentsMargins(0, 0, 0, 0)
    for item in items:
        if isinstance(item, str):
            layout.addWidget(QLabel(item))
        else:
            layout.addWidget(item, stretch=1)
    return row


def set_column_layout(parent: QWidget, *widgets: QWidget, margin: int = 0) -> QVBoxLayout:
    layout = QVBoxLayout(parent)
    layout.setContentsMargins(margin, margin, margin, margin)
    layout.setSpacing(4)
    for widget in widgets:
        layout.addWidget(widget)
    return layout


def create_column(*widgets: QWidget) -> QWidget:
    column = QWidget()
    set_column_layout(column, *widgets)
    return column
