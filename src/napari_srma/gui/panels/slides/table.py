"""The view of the slide list."""

from qtpy.QtCore import QEvent, QModelIndex, Qt
from qtpy.QtGui import QKeyEvent, QKeySequence, QPainter, QPaintEvent, QResizeEvent
from qtpy.QtWidgets import (
    QAbstractItemView,
    QApplication,
    QHeaderView,
    QLineEdit,
    QStyledItemDelegate,
    QStyleOptionViewItem,
    QTableView,
    QWidget,
)

from napari_srma.gui.panels.slides.columns import COLUMNS, NOTE, format_spreadsheet_text
from napari_srma.gui.panels.slides.model import THUMBNAIL_SIZE, SlideTableModel

_ROW_PADDING_PX = 2
_NAME_FRACTION_OF_SPARE_WIDTH = 0.4


class _NoteDelegate(QStyledItemDelegate):
    """Saves a note at every keystroke, since a run may reset the model while the user types."""

    def createEditor(
        self, parent: QWidget, option: QStyleOptionViewItem, index: QModelIndex
    ) -> QWidget:
        editor = QLineEdit(parent)
        editor.setText(index.data(Qt.ItemDataRole.EditRole))
        editor.textEdited.connect(self._commit_note)
        return editor

    def setEditorData(self, editor: QWidget, index: QModelIndex) -> None:
        """Leave the text alone: the study's copy lags behind the typing."""

    def _commit_note(self) -> None:
        self.commitData.emit(self.sender())


class SlideTable(QTableView):
    def __init__(self, model: SlideTableModel) -> None:
        super().__init__()
        self.empty_text = ""
        self._model = model
        self.setModel(model)
        self.setItemDelegateForColumn(COLUMNS.index(NOTE), _NoteDelegate(self))
        self.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
        self.setEditTriggers(QAbstractItemView.EditTrigger.DoubleClicked)
        self.setHorizontalScrollMode(QAbstractItemView.ScrollMode.ScrollPerPixel)
        self.setContextMenuPolicy(Qt.ContextMenuPolicy.CustomContextMenu)
        self.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        self.setIconSize(THUMBNAIL_SIZE)
        self.setWordWrap(False)
        self.setShowGrid(False)
        self.setTabKeyNavigation(False)
        self.verticalHeader().hide()
        self.verticalHeader().setSectionResizeMode(QHeaderView.ResizeMode.Fixed)
        self.verticalHeader().setDefaultSectionSize(THUMBNAIL_SIZE.height() + _ROW_PADDING_PX)
        header = self.horizontalHeader()
        header.setHighlightSections(False)
        header.setStretchLastSection(True)
        header.setSortIndicator(0, Qt.SortOrder.AscendingOrder)
        for index, column in enumerate(COLUMNS):
            header.resizeSection(index, column.width_px)
        self.setSortingEnabled(True)

    @property
    def selected_ids(self) -> list[str]:
        ranges = self.selectionModel().selection()
        indices = {index for part in ranges for index in range(part.top(), part.bottom() + 1)}
        return [self._model.slide_ids[index] for index in sorted(indices)]

    def select_slide(self, slide_id: str | None) -> None:
        row_index = self._model.find_row_index(slide_id)
        if row_index is None:
            self.clearSelection()
        elif self.selected_ids != [slide_id]:
            index = self._model.index(row_index, 0)
            flag = self.selectionModel().SelectionFlag
            self.selectionModel().setCurrentIndex(index, flag.ClearAndSelect | flag.Rows)
            self.scrollTo(index)

    def copy_slides(self, slide_ids: list[str]) -> None:
        text = format_spreadsheet_text(map(self._model.get_slide, slide_ids))
        QApplication.clipboard().setText(text)

    def event(self, event: QEvent) -> bool:
        if event.type() == QEvent.Type.ShortcutOverride and (
            event.matches(QKeySequence.StandardKey.Copy)
            or event.matches(QKeySequence.StandardKey.SelectAll)
        ):
            event.accept()  # Takes these keys from napari's menus.
            return True
        return super().event(event)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.matches(QKeySequence.StandardKey.Copy):
            self.copy_slides(self.selected_ids)
            return
        super().keyPressEvent(event)
        if event.key() in (Qt.Key.Key_Up, Qt.Key.Key_Down) and self.currentIndex().isValid():
            self.clicked.emit(self.currentIndex())

    def resizeEvent(self, event: QResizeEvent) -> None:
        """Divide the spare width between the name and the note."""
        super().resizeEvent(event)
        if event.size().width() != event.oldSize().width():
            spare_px = max(event.size().width() - sum(column.width_px for column in COLUMNS), 0)
            extra_px = round(_NAME_FRACTION_OF_SPARE_WIDTH * spare_px)
            self.setColumnWidth(0, COLUMNS[0].width_px + extra_px)

    def keyboardSearch(self, search: str) -> None:
        """Ignore typing, which would select a row other than the open slide's."""

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        if not self._model.slide_ids:
            painter = QPainter(self.viewport())
            painter.drawText(self.viewport().rect(), Qt.AlignmentFlag.AlignCenter, self.empty_text)
            painter.end()
