from functools import partial

import pytest
from qtpy.QtCore import QSettings
from qtpy.QtWidgets import QDialog
from support.builders import make_segmentation
from support.documents import read_report_text
from support.session import TUMOUR_STROMA_VALUES

from napari_srma import measure
from napari_srma.gui.panels.measure import report_dialog
from napari_srma.gui.state.jobs import JobRunner
from napari_srma.gui.widgets.dialogs import SaveTarget
from napari_srma.gui.widgets.job_bar import JobBar


@pytest.fixture
def run_dialog(qtbot, scheduler, tmp_path, monkeypatch):
    """Type into the dialog and close it. Returns the remarks that were stored."""
    job_bar = JobBar(JobRunner(scheduler))
    qtbot.addWidget(job_bar)
    settings = partial(QSettings, str(tmp_path / "settings.ini"), QSettings.Format.IniFormat)
    target = SaveTarget(tmp_path / "report.pdf", "")
    monkeypatch.setattr(report_dialog, "QSettings", lambda *_: settings())
    monkeypatch.setattr(report_dialog, "ask_save_target", lambda *_: target)

    def run(code, reviewer="", comment=""):
        def type_and_close(dialog):
            dialog.reviewer_field.insert(reviewer)
            dialog.comment_field.insertPlainText(comment)
            return code

        monkeypatch.setattr(report_dialog.ReportDialog, "exec", type_and_close)
        stored, measurement = [], measure(make_segmentation(TUMOUR_STROMA_VALUES))
        report_dialog.save_report(job_bar, measurement, None, lambda *pair: stored.append(pair))
        scheduler.run_until_idle()
        return stored

    return run


def test_closing_keeps_typed_text_and_saving_prints_it(run_dialog, tmp_path):
    rejected, accepted = QDialog.DialogCode.Rejected, QDialog.DialogCode.Accepted
    assert run_dialog(rejected, "Reviewer, A", "First") == [("Reviewer, A", "First")]
    assert run_dialog(rejected) == []  # The suggested reviewer is not stored by looking at it.
    assert not (tmp_path / "report.pdf").exists()
    assert run_dialog(accepted, comment="Second") == [("Reviewer, A", "Second")]
    text = read_report_text(tmp_path / "report.pdf")
    assert "Reviewer: Reviewer, A" in text
    assert "Comment: Second" in text
