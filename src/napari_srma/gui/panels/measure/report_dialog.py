"""The dialog that edits a report's reviewer and comment, and saves the report."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from qtpy.QtCore import QSettings
from qtpy.QtWidgets import (
    QDialog,
    QDialogButtonBox,
    QFormLayout,
    QLineEdit,
    QPlainTextEdit,
    QWidget,
)

from napari_srma.analysis.measurement.metrics import Measurement
from napari_srma.core.text import sanitise_file_stem
from napari_srma.gui.widgets.controls import StatusLabel
from napari_srma.gui.widgets.dialogs import ask_save_target
from napari_srma.gui.widgets.job_bar import JobBar
from napari_srma.reports.measurement_report import export_measurement
from napari_srma.slides.slide import Slide

_SUFFIX_BY_FILTER = {
    "Report (*.pdf)": ".pdf",
    "Report (*.html)": ".html",
    "Outlines for QuPath (*.geojson)": ".geojson",
    "Figures (*.json)": ".json",
}
_LAST_REVIEWER_KEY = "last_reviewer"


class ReportDialog(QDialog):
    def __init__(self, parent: QWidget, reviewer: str, comment: str) -> None:
        super().__init__(parent)
        self.setWindowTitle("Report")
        self.setMinimumWidth(460)
        self.reviewer_field = QLineEdit(reviewer)
        self.comment_field = QPlainTextEdit(comment, tabChangesFocus=True)
        buttons = QDialogButtonBox(QDialogButtonBox.StandardButton.Close)
        buttons.addButton("Save report…", QDialogButtonBox.ButtonRole.AcceptRole).setDefault(True)
        buttons.accepted.connect(self.accept)
        buttons.rejected.connect(self.reject)
        layout = QFormLayout(self)
        layout.addRow("Reviewer", self.reviewer_field)
        layout.addRow("Comment", self.comment_field)
        layout.addRow(StatusLabel("Both are saved with the slide, also if you close this window."))
        layout.addRow(buttons)

    def get_remarks(self) -> tuple[str, str]:
        """Return the reviewer and the comment."""
        return self.reviewer_field.text().strip(), self.comment_field.toPlainText().strip()


def save_report(
    job_bar: JobBar,
    measurement: Measurement,
    slide: Slide | None,
    set_remarks: Callable[[str, str], None],
) -> None:
    """Ask for the reviewer and comment, pass them to `set_remarks`, and ask for a file to write."""
    settings = QSettings("napari-srma", "report")
    default_reviewer = measurement.reviewer or settings.value(_LAST_REVIEWER_KEY, "", str)
    dialog = ReportDialog(job_bar.window(), default_reviewer, measurement.comment)
    initial_remarks = dialog.get_remarks()
    is_accepted = dialog.exec() == QDialog.DialogCode.Accepted
    reviewer, comment = remarks = dialog.get_remarks()
    dialog.deleteLater()
    if not is_accepted and remarks == initial_remarks:
        return
    if reviewer and reviewer != default_reviewer:
        settings.setValue(_LAST_REVIEWER_KEY, reviewer)
    if remarks != (measurement.reviewer, measurement.comment):
        set_remarks(reviewer, comment)
    default_name = f"{sanitise_file_stem(measurement.figures.slide)} report"
    if is_accepted and (
        target := ask_save_target(job_bar.window(), "Save", default_name, _SUFFIX_BY_FILTER)
    ):
        measurement = replace(measurement, reviewer=reviewer, comment=comment)
        job_bar.submit_save(
            partial(export_measurement, measurement, target.path, slide), target.path
        )
