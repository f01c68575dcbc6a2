"""The study's rows as a sorted and filtered Qt model."""

from html import escape
from typing import Any

from qtpy.QtCore import QAbstractTableModel, QModelIndex, QObject, QSize, Qt, Signal
from qtpy.QtGui import QColor, QIcon, QPainter, QPixmap

from napari_srma.gui.panels.slides import columns
from napari_srma.gui.panels.slides.columns import COLUMNS, FILTERS, Column, ListedSlide, sort_slides
from napari_srma.gui.panels.slides.controller import ThumbnailController
from napari_srma.gui.state.slide_list import SlideList
from napari_srma.gui.widgets.controls import WARNING_COLOUR
from napari_srma.gui.widgets.lifetime import subscribe

THUMBNAIL_SIZE = QSize(40, 28)
_THUMBNAIL_PIXEL_RATIO = 2
_MAX_THUMBNAIL_COUNT = 1000
_MUTED_COLOUR = "#8a919c"
_NO_PARENT = QModelIndex()
_Role = Qt.ItemDataRole


def _create_thumbnail(jpeg: bytes) -> QIcon:
    """Centre the image on a transparent pixmap of one size, so that the names line up."""
    thumbnail, image = QPixmap(THUMBNAIL_SIZE * _THUMBNAIL_PIXEL_RATIO), QPixmap()
    thumbnail.fill(Qt.GlobalColor.transparent)
    if jpeg and image.loadFromData(jpeg):
        image = image.scaled(
            thumbnail.size(),
            Qt.AspectRatioMode.KeepAspectRatio,
            Qt.TransformationMode.SmoothTransformation,
        )
        painter = QPainter(thumbnail)
        painter.drawPixmap(thumbnail.rect().center() - image.rect().center(), image)
        painter.end()
    thumbnail.setDevicePixelRatio(_THUMBNAIL_PIXEL_RATIO)
    icon = QIcon(thumbnail)
    icon.addPixmap(thumbnail, QIcon.Mode.Selected)  # Qt would tint the stain.
    return icon


def _get_tooltip(slide: ListedSlide, column: Column) -> str:
    row = slide.row
    if column is columns.STATUS:
        return f"No file at {row.path}" if slide.is_missing and row.path else row.reason
    if column in (columns.TUMOUR, columns.STROMA) and row.is_stale:
        return "Being updated with your edits"
    if column is columns.STROMA:
        return row.stroma_result
    if column is columns.QUALITY:
        return row.quality_reasons
    if column is columns.SLIDE:
        return str(row.path or row.name)
    return (row.note or "Double-click to write a note") if column is columns.NOTE else ""


def _get_colour(slide: ListedSlide, column: Column) -> str | None:
    if column is columns.STATUS and slide.has_problem:
        return WARNING_COLOUR
    if column is columns.QUALITY and slide.row.quality == "review":
        return WARNING_COLOUR
    is_outdated = slide.row.is_stale and column.decimal_count is not None
    return _MUTED_COLOUR if is_outdated or slide.row.review_status == "excluded" else None


class SlideTableModel(QAbstractTableModel):
    """An edit never moves or hides its row. Sorting or filtering again does."""

    order_changed = Signal()

    def __init__(
        self, slide_list: SlideList, thumbnails: ThumbnailController, parent: QObject
    ) -> None:
        super().__init__(parent)
        self.slide_ids: list[str] = []
        self._slide_list = slide_list
        self._thumbnails = thumbnails
        self._row_index_by_id: dict[str, int] = {}
        self._thumbnail_by_id: dict[str, QIcon] = {}
        self._placeholder = _create_thumbnail(b"")
        self._sort_column, self._is_descending = columns.SLIDE, False
        self._matches_filter, self._search_text = FILTERS["All slides"], ""
        subscribe(self._rebuild_order, slide_list.rows_reset)
        subscribe(self._update_rows, slide_list.rows_changed)
        subscribe(self._set_thumbnail, thumbnails.thumbnail_loaded)
        self._rebuild_order()

    def get_slide(self, slide_id: str) -> ListedSlide:
        slide_list = self._slide_list
        return ListedSlide(slide_list.rows[slide_id], slide_id in slide_list.missing_ids)

    def find_row_index(self, slide_id: str | None) -> int | None:
        return self._row_index_by_id.get(slide_id or "")

    def set_filter(self, filter_name: str, search_text: str) -> None:
        """List the slides that pass `FILTERS[filter_name]`, with the text in their name or note."""
        self._matches_filter = FILTERS[filter_name]
        self._search_text = search_text.strip().casefold()
        self._rebuild_order()

    def sort(self, column: int, order: Qt.SortOrder = Qt.SortOrder.AscendingOrder) -> None:
        self._sort_column = COLUMNS[column]
        self._is_descending = order == Qt.SortOrder.DescendingOrder
        self._rebuild_order()

    def rowCount(self, parent: QModelIndex = _NO_PARENT) -> int:
        return 0 if parent.isValid() else len(self.slide_ids)

    def columnCount(self, parent: QModelIndex = _NO_PARENT) -> int:
        return 0 if parent.isValid() else len(COLUMNS)

    def headerData(
        self, section: int, orientation: Qt.Orientation, role: int = _Role.DisplayRole
    ) -> Any:
        is_heading = orientation == Qt.Orientation.Horizontal and role == _Role.DisplayRole
        return COLUMNS[section].heading if is_heading else None

    def flags(self, index: QModelIndex) -> Qt.ItemFlag:
        flags = Qt.ItemFlag.ItemIsEnabled | Qt.ItemFlag.ItemIsSelectable
        is_note = COLUMNS[index.column()] is columns.NOTE
        return flags | Qt.ItemFlag.ItemIsEditable if is_note else flags

    def data(self, index: QModelIndex, role: int = _Role.DisplayRole) -> Any:
        slide_id, column = self.slide_ids[index.row()], COLUMNS[index.column()]
        if slide_id not in self._slide_list.rows:  # Removed, and not yet announced.
            return None
        slide = self.get_slide(slide_id)
        match role:
            case _Role.DisplayRole if column is columns.STROMA:
                return slide.stroma_text
            case _Role.DisplayRole | _Role.EditRole:
                return column.format_value(slide)
            case _Role.DecorationRole if column is columns.SLIDE:
                return self._get_thumbnail(slide_id)
            case _Role.ToolTipRole if tooltip := _get_tooltip(slide, column):
                return f"<p>{escape(tooltip)}</p>"
            case _Role.ForegroundRole if colour := _get_colour(slide, column):
                return QColor(colour)
            case _Role.TextAlignmentRole if column.decimal_count is not None:
                return Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
        return None

    def setData(self, index: QModelIndex, value: Any, role: int = _Role.EditRole) -> bool:
        slide_id = self.slide_ids[index.row()]
        if value != self._slide_list.rows[slide_id].note:
            self._slide_list.set_note(slide_id, value)
        return True

    def _is_listed(self, slide: ListedSlide) -> bool:
        has_text = self._search_text in f"{slide.row.name}\n{slide.row.note}".casefold()
        return has_text and self._matches_filter(slide)

    def _sort_ids(self, slides: list[ListedSlide]) -> list[str]:
        slides = sort_slides(slides, self._sort_column, is_descending=self._is_descending)
        return [slide.row.slide_id for slide in slides]

    def _set_order(self, slide_ids: list[str]) -> None:
        self.beginResetModel()
        self.slide_ids = slide_ids
        self._row_index_by_id = {slide_id: index for index, slide_id in enumerate(slide_ids)}
        self.endResetModel()
        self.order_changed.emit()

    def _rebuild_order(self) -> None:
        slides = map(self.get_slide, self._slide_list.rows)
        self._set_order(self._sort_ids(list(filter(self._is_listed, slides))))

    def _update_rows(self, slide_ids: list[str]) -> None:
        rows, needs_new_order, added_ids = self._slide_list.rows, False, []
        for slide_id in slide_ids:
            if self._thumbnail_by_id.get(slide_id) is self._placeholder:
                del self._thumbnail_by_id[slide_id]  # The slide may have been relinked.
            if slide_id in self._row_index_by_id:
                needs_new_order |= slide_id not in rows
                self._emit_row_changed(slide_id)
            elif slide_id in rows and self._is_listed(self.get_slide(slide_id)):
                added_ids.append(slide_id)
        if needs_new_order or added_ids:
            listed_ids = filter(rows.__contains__, [*self.slide_ids, *added_ids])
            self._set_order(self._sort_ids(list(map(self.get_slide, listed_ids))))

    def _emit_row_changed(self, slide_id: str, column_count: int = len(COLUMNS)) -> None:
        if (row_index := self.find_row_index(slide_id)) is not None:
            self.dataChanged.emit(self.index(row_index, 0), self.index(row_index, column_count - 1))

    def _get_thumbnail(self, slide_id: str) -> QIcon:
        if slide_id not in self._thumbnail_by_id:
            self._thumbnails.request_thumbnail(slide_id)
        return self._thumbnail_by_id.get(slide_id, self._placeholder)

    def _set_thumbnail(self, slide_id: str, jpeg: bytes) -> None:
        if len(self._thumbnail_by_id) >= _MAX_THUMBNAIL_COUNT:
            del self._thumbnail_by_id[next(iter(self._thumbnail_by_id))]
        self._thumbnail_by_id[slide_id] = _create_thumbnail(jpeg) if jpeg else self._placeholder
        self._emit_row_changed(slide_id, column_count=1)
