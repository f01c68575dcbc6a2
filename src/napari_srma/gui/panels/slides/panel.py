"""The Slides dock widget."""

from functools import partial
from pathlib import Path

from napari import Viewer
from qtpy.QtCore import QModelIndex, QPoint, QSize, Qt, QTimer
from qtpy.QtGui import QDragEnterEvent, QDropEvent, QKeySequence, QShortcut
from qtpy.QtWidgets import QApplication, QLineEdit, QMenu, QPushButton, QSizePolicy, QWidget

from napari_srma.gui.panels.slides.columns import COLUMNS, FILTERS, NOTE, format_review_summary
from napari_srma.gui.panels.slides.controller import ThumbnailController
from napari_srma.gui.panels.slides.history_dialog import HistoryDialog
from napari_srma.gui.panels.slides.model import SlideTableModel
from napari_srma.gui.panels.slides.position import PositionTracker
from napari_srma.gui.panels.slides.study_menu import DEFAULT_STUDY_TITLE, StudyMenu, add_menu_action
from napari_srma.gui.panels.slides.table import SlideTable
from napari_srma.gui.widgets.controls import CompactComboBox, StatusLabel, create_button
from napari_srma.gui.widgets.job_bar import JobBar
from napari_srma.gui.widgets.layout import create_row, set_column_layout
from napari_srma.gui.widgets.lifetime import close_with_widget, get_viewer_context, subscribe
from napari_srma.study.rows import ReviewStatus

_POLL_INTERVAL_MS = 500
_SIZE_HINT = QSize(560, 225)
_PREVIOUS_KEY, _NEXT_KEY, _REVIEWED_KEY = "PgUp", "PgDown", "K"
_REVIEW_STATUS_BY_TEXT: dict[str, ReviewStatus] = {
    "Mark as reviewed": "reviewed",
    "Mark as not reviewed": "unreviewed",
    "Exclude from the study": "excluded",
}


class SlidesPanel(QWidget):
    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__()
        self.context = context = get_viewer_context(napari_viewer)
        self.slide_list, self.review = context.slide_list, context.review
        self._link = context.session.study_link
        self._thumbnails = ThumbnailController(context.session)
        self.model = SlideTableModel(self.slide_list, self._thumbnails, self)
        self.table = SlideTable(self.model)
        self.study_menu = StudyMenu(self.slide_list, self)
        self.study_button = QPushButton("Study")
        self.study_button.setMenu(self.study_menu)
        self.filter_selector = CompactComboBox()
        self.filter_selector.addItems(list(FILTERS))
        self.search_edit = QLineEdit(placeholderText="Search", clearButtonEnabled=True)
        self.search_edit.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        self.history_button = create_button("History…", self.open_history)
        self.previous_button = self._create_key_button("Previous", _PREVIOUS_KEY)
        self.next_button = self._create_key_button("Next", _NEXT_KEY)
        self.reviewed_button = self._create_key_button("Reviewed", _REVIEWED_KEY)
        self.reviewed_button.setToolTip(f"Mark as reviewed, and go to the next ({_REVIEWED_KEY})")
        self.summary_label = StatusLabel()
        self.summary_label.setWordWrap(False)
        self.save_error_label = StatusLabel()
        self.job_bar = JobBar(self.slide_list.job)
        self.open_job_bar = JobBar(self.review.job, shows_progress=False)
        self.refresh_job_bar = JobBar(self.slide_list.refresh_job, shows_progress=False)
        set_column_layout(
            self,
            create_row(
                self.study_button,
                self.filter_selector,
                self.search_edit,
                self.history_button,
                self.previous_button,
                self.next_button,
                self.reviewed_button,
            ),
            self.table,
            self.job_bar,
            self.open_job_bar,
            self.refresh_job_bar,
            self.save_error_label,
            self.summary_label,
            margin=4,
        ).setStretch(1, 1)
        self.setAcceptDrops(True)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Expanding)
        self._position_tracker = PositionTracker(context)
        close_with_widget(self, self._thumbnails)
        close_with_widget(self, self._position_tracker)
        self._connect_signals()
        self._on_order_changed()
        self.slide_list.poll_changes()
        self.slide_list.find_missing_slides()

    def open_history(self, slide_id: str | None = None) -> HistoryDialog:
        """Open the history of `slide_id`, by default of the current slide."""
        row = self.slide_list.rows[slide_id or self.review.current_id or ""]
        dialog = HistoryDialog(self.context, row, self)
        dialog.open()
        return dialog

    def sizeHint(self) -> QSize:
        return _SIZE_HINT

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        if any(url.isLocalFile() for url in event.mimeData().urls()):
            event.acceptProposedAction()

    def dropEvent(self, event: QDropEvent) -> None:
        paths = [Path(url.toLocalFile()) for url in event.mimeData().urls() if url.isLocalFile()]
        event.setDropAction(Qt.DropAction.CopyAction)
        event.accept()
        # A dialog during the drop would block the file manager.
        self.context.session.scheduler.post_callback(partial(self.study_menu.open_paths, paths))

    def _create_key_button(self, text: str, key: str) -> QPushButton:
        button = QPushButton(text, toolTip=f"{text} slide ({key})")
        shortcut = QShortcut(QKeySequence(key), self)
        shortcut.setAutoRepeat(False)
        shortcut.activated.connect(button.click)
        return button

    def _connect_signals(self) -> None:
        review = self.review
        self.previous_button.clicked.connect(lambda: review.open_neighbour(-1))
        self.next_button.clicked.connect(lambda: review.open_neighbour(1))
        self.reviewed_button.clicked.connect(lambda: review.mark_reviewed())
        self.filter_selector.currentIndexChanged.connect(self._apply_filter)
        self.search_edit.textChanged.connect(self._apply_filter)
        self.model.order_changed.connect(self._on_order_changed)
        self.table.clicked.connect(self._open_clicked_row)
        self.table.customContextMenuRequested.connect(self._show_row_menu)
        subscribe(self._select_current_row, review.current_slide_changed)
        subscribe(self._refresh_widgets, self.slide_list.rows_changed, self._link.error_changed)
        subscribe(self._clear_filter, self._link.study_changed)
        timer = QTimer(self, interval=_POLL_INTERVAL_MS)
        timer.timeout.connect(self._poll_study)
        timer.start()

    def _poll_study(self) -> None:
        self._link.retry_failed_writes()
        self.slide_list.poll_changes()

    def _apply_filter(self) -> None:
        self.model.set_filter(self.filter_selector.currentText(), self.search_edit.text())

    def _clear_filter(self) -> None:
        self.filter_selector.setCurrentIndex(0)
        self.search_edit.clear()

    def _on_order_changed(self) -> None:
        self.review.order = self.model.slide_ids
        self._select_current_row()

    def _select_current_row(self) -> None:
        self.table.select_slide(self.review.current_id)
        self._refresh_widgets()

    def _refresh_widgets(self) -> None:
        rows, study = self.slide_list.rows, self._link.named_study
        for button in (self.history_button, self.reviewed_button):
            button.setEnabled(self.review.current_id in rows)
        for button in (self.previous_button, self.next_button):
            button.setEnabled(bool(self.model.slide_ids))
        self.table.empty_text = "No slide matches." if rows else "Drop slides or a folder here."
        title = study.directory.name if study else DEFAULT_STUDY_TITLE
        summary = f"{title}: {format_review_summary(rows.values())}."
        if len(self.model.slide_ids) != len(rows):
            summary += f" Showing {len(self.model.slide_ids)}."
        if not self._link.error_message:
            summary += f" Saved as you go. {_NEXT_KEY}: next, {_REVIEWED_KEY}: reviewed."
        # It keeps its height, or the first stroke would add a row and move the slide.
        self.summary_label.setText(summary if rows or study else " ")
        self.save_error_label.set_message(self._link.error_message, is_warning=True)

    def _open_clicked_row(self, index: QModelIndex) -> None:
        selection_keys = Qt.KeyboardModifier.ShiftModifier | Qt.KeyboardModifier.ControlModifier
        if not QApplication.keyboardModifiers() & selection_keys:
            self.review.open_row(self.model.slide_ids[index.row()])

    def _edit_note(self, slide_id: str) -> None:
        if (row_index := self.model.find_row_index(slide_id)) is not None:
            index = self.model.index(row_index, COLUMNS.index(NOTE))
            self.table.scrollTo(index)
            self.table.edit(index)

    def _show_row_menu(self, position: QPoint) -> None:
        slide_ids = self.table.selected_ids
        if not slide_ids:
            return
        menu = QMenu(self)
        menu.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        for text, status in _REVIEW_STATUS_BY_TEXT.items():
            add_menu_action(
                menu, text, partial(self.slide_list.set_review_status, slide_ids, status)
            )
        menu.addSeparator()
        if len(slide_ids) == 1:
            add_menu_action(menu, "Write a note", partial(self._edit_note, slide_ids[0]))
            add_menu_action(menu, "History…", partial(self.open_history, slide_ids[0]))
        copy_slides = self.table.copy_slides
        add_menu_action(menu, "Copy the selected rows", partial(copy_slides, slide_ids))
        add_menu_action(menu, "Copy the whole list", partial(copy_slides, self.model.slide_ids))
        menu.popup(self.table.viewport().mapToGlobal(position))
