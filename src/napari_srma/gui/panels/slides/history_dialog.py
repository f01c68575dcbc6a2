"""The work of a slide that something replaced, and restoring it."""

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QDialog, QWidget

from napari_srma.gui.layers.context import ViewerContext
from napari_srma.gui.state.jobs import JobRunner
from napari_srma.gui.state.study_link import SlideReference
from napari_srma.gui.widgets.controls import PrimaryButton, StatusLabel, create_button
from napari_srma.gui.widgets.job_bar import JobBar
from napari_srma.gui.widgets.layout import create_row, set_column_layout
from napari_srma.gui.widgets.lifetime import close_with_widget
from napari_srma.gui.widgets.table import Table
from napari_srma.io.results.history import HistoryEntry
from napari_srma.study.rows import SlideRow
from napari_srma.study.study import Study

_SIZE_PX = 520, 320
_HINT = "Restoring loses nothing: what it replaces is added to this list."
_EMPTY_HINT = "Nothing has been replaced on this slide."


class HistoryDialog(QDialog):
    def __init__(self, context: ViewerContext, row: SlideRow, parent: QWidget) -> None:
        super().__init__(parent)
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.setWindowTitle(f"History of {row.name}")
        self.resize(*_SIZE_PX)
        self._review, self._slide_id = context.review, row.slide_id
        self._entries: list[HistoryEntry] = []
        self._job = JobRunner(context.session.scheduler)
        close_with_widget(self, self._job)
        self.table = Table("Earlier work", "Replaced on", is_scrollable=True)
        self.hint_label = StatusLabel()
        self.job_bar = JobBar(self._job)
        self.primary_button = PrimaryButton("Restore", self._restore_entry)
        buttons = create_row(self.primary_button, create_button("Close", self.reject))
        set_column_layout(self, self.table, self.hint_label, self.job_bar, buttons, margin=8)
        self.table.itemSelectionChanged.connect(self._refresh_button)
        self._refresh_button()
        context.session.recorder.flush_edits()
        reference = SlideReference(row.slide_id, row.name)
        read = context.session.study_link.create_reader(reference, Study.list_history)
        self._job.submit_request(lambda _: read(), self._show_entries)

    def _show_entries(self, entries: list[HistoryEntry] | None) -> None:
        self._entries = entries or []
        self.table.set_rows(
            [
                [entry.description, f"{entry.created.astimezone():%d %b %Y, %H:%M:%S}"]
                for entry in self._entries
            ]
        )
        self.hint_label.set_message(_HINT if self._entries else _EMPTY_HINT)

    def _refresh_button(self) -> None:
        has_selection = bool(self.table.selectedItems())
        self.primary_button.set_disabled_reason(None if has_selection else "Choose a row first")

    def _restore_entry(self) -> None:
        entry = self._entries[self.table.currentRow()]
        self._review.restore_history(self._slide_id, entry.entry_id)
        self.accept()
