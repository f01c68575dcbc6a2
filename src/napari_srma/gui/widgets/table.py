"""A compact read-only table."""

from collections.abc import Iterable, Sequence
from html import escape

from qtpy.QtCore import Qt
from qtpy.QtGui import QColor, QIcon, QPixmap
from qtpy.QtWidgets import QAbstractItemView, QHeaderView, QTableWidget, QTableWidgetItem

from napari_srma.core.classes import TissueClass

_ROW_HEIGHT_PX = 20
_MIN_COLUMN_WIDTH_PX = 40
_FRAME_HEIGHT_PX = 6
_SWATCH_SIDE_PX = 16


class Table(QTableWidget):
    """Its height fits its rows, unless `is_scrollable`."""

    def __init__(self, *headings: str, is_scrollable: bool = False) -> None:
        super().__init__(0, len(headings))
        self._is_scrollable = is_scrollable
        self._rows: list[Sequence[str]] = []
        self.setHorizontalHeaderLabels(headings)
        self.verticalHeader().hide()
        self.verticalHeader().setMinimumSectionSize(_ROW_HEIGHT_PX)
        self.verticalHeader().setDefaultSectionSize(_ROW_HEIGHT_PX)
        self.horizontalHeader().setSectionResizeMode(QHeaderView.ResizeMode.ResizeToContents)
        self.horizontalHeader().setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)
        self.horizontalHeader().setMinimumSectionSize(_MIN_COLUMN_WIDTH_PX)
        self.setEditTriggers(QAbstractItemView.EditTrigger.NoEditTriggers)
        self.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
        self.setSelectionMode(QAbstractItemView.SelectionMode.SingleSelection)
        self.setWordWrap(False)
        self.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        if not is_scrollable:
            self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)

    def set_rows(self, rows: Sequence[Sequence[str]]) -> None:
        """Display `rows`. If they equal the current ones, the items are kept."""
        if rows and rows == self._rows:
            return
        self._rows = list(rows)
        self.setRowCount(len(rows))
        for row_index, texts in enumerate(rows):
            for column_index, text in enumerate(texts):
                item = QTableWidgetItem(text)
                item.setToolTip(f"<p>{escape(text)}</p>")
                if column_index > 0:
                    item.setTextAlignment(
                        Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
                    )
                self.setItem(row_index, column_index, item)
        if not self._is_scrollable:
            header_height = self.horizontalHeader().sizeHint().height()
            self.setFixedHeight(header_height + self.verticalHeader().length() + _FRAME_HEIGHT_PX)

    def set_row_colours(self, classes: Iterable[TissueClass]) -> None:
        """Start each row with a swatch of the corresponding class."""
        for row_index, tissue_class in enumerate(classes):
            swatch = QPixmap(_SWATCH_SIDE_PX, _SWATCH_SIDE_PX)
            swatch.fill(QColor(*tissue_class.colour))
            icon = QIcon(swatch)
            icon.addPixmap(swatch, QIcon.Mode.Selected)  # Qt would tint it in a selected row.
            self.item(row_index, 0).setIcon(icon)
