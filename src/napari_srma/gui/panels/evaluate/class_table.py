"""The editable table that matches names in the ground truth to classes."""

from functools import partial
from pathlib import Path

from qtpy.QtWidgets import QComboBox, QFileDialog, QHeaderView, QWidget

from napari_srma.analysis.evaluation.class_matching import IGNORE_LABEL, parse_class_label
from napari_srma.gui.panels.evaluate.controller import EvaluateController
from napari_srma.gui.state.formatting import format_class_name
from napari_srma.gui.widgets.controls import (
    WARNING_STYLE,
    CompactComboBox,
    create_button,
    ignore_wheel_events,
)
from napari_srma.gui.widgets.dialogs import ask_save_target
from napari_srma.gui.widgets.job_bar import JobBar
from napari_srma.gui.widgets.layout import create_row, set_column_layout
from napari_srma.gui.widgets.lifetime import subscribe
from napari_srma.gui.widgets.table import Table
from napari_srma.io.annotations.class_table import (
    read_class_table,
    read_mask_codes,
    write_class_table,
)

UNMATCHED = "no match: choose"
_MERGED_LABELS = ("STR+CSTR", "STR+CSTR+MUS", "DEB+MUC", "not TUM")
_MAX_ROW_COUNT = 64
"""Further names are not listed, but the scores' notes still report them if unmatched."""


class ClassTableEditor(QWidget):
    """Hidden while no ground truth is loaded."""

    def __init__(self, controller: EvaluateController, save_job_bar: JobBar) -> None:
        super().__init__()
        self._controller = controller
        self._save_job_bar = save_job_bar
        self.table = Table("Name in truth", "Class")
        self.table.horizontalHeader().setSectionResizeMode(1, QHeaderView.ResizeMode.Fixed)
        self.table.setColumnWidth(1, 185)
        self.table.verticalHeader().setDefaultSectionSize(24)
        self.table.setToolTip(
            'Give two names one class to merge them; type "A+B" to accept either class.'
        )
        self.load_button = create_button("Load table…", self._load_table)
        self.save_button = create_button("Save table…", self._save_table)
        set_column_layout(self, self.table, create_row(self.load_button, self.save_button))
        subscribe(self._refresh_widgets, controller.class_table_changed)
        self._refresh_widgets()

    def _refresh_widgets(self) -> None:
        matches = list(self._controller.class_by_name.items())[:_MAX_ROW_COUNT]
        self.table.set_rows([[name, ""] for name, _ in matches])
        for row_index, (name, label) in enumerate(matches):
            self.table.setCellWidget(row_index, 1, self._create_selector(name, label))
        if self.parentWidget() or not matches:  # Showing it without a parent would open a window.
            self.setVisible(bool(matches))

    def _create_selector(self, name: str, label: str | None) -> QComboBox:
        classes = self._controller.classes
        selector = CompactComboBox()
        selector.setEditable(True)
        selector.setInsertPolicy(QComboBox.InsertPolicy.NoInsert)
        ignore_wheel_events(selector)
        selector.addItems([tissue_class.name for tissue_class in classes])
        selector.addItems(
            [merged for merged in _MERGED_LABELS if parse_class_label(merged, classes)]
        )
        selector.addItem(IGNORE_LABEL)
        selector.setCurrentText(format_class_name(label, classes) if label else UNMATCHED)
        selector.lineEdit().setCursorPosition(0)
        selector.setStyleSheet("" if label else WARNING_STYLE)
        selector.currentTextChanged.connect(partial(self._set_match, name, selector))
        return selector

    def _set_match(self, name: str, selector: QComboBox, text: str) -> None:
        selector.setStyleSheet("")
        label = text.strip()
        self._controller.set_match(name, None if label == UNMATCHED else label)

    def _load_table(self) -> None:
        path, _ = QFileDialog.getOpenFileName(self, "Class table", filter="Tables (*.json *.csv)")
        if not path:
            return
        controller = self._controller
        with controller.save_job.catch_input_errors():
            if Path(path).suffix.lower() == ".csv":
                controller.update_settings(mask_codes=read_mask_codes(Path(path)))
            else:
                controller.update_settings(matches=read_class_table(Path(path)))

    def _save_table(self) -> None:
        matches = dict(self._controller.settings.matches)
        matches |= {name: label for name, label in self._controller.class_by_name.items() if label}
        if target := ask_save_target(self, "Class table", "classes", {"JSON (*.json)": ".json"}):
            self._save_job_bar.submit_save(
                partial(write_class_table, target.path, matches), target.path
            )
