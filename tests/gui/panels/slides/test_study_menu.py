from qtpy.QtWidgets import QWidget
from support.builders import write_slide
from support.documents import read_report_text

from napari_srma.gui.panels.slides import study_menu
from napari_srma.gui.state.slide_list import SlideList
from napari_srma.gui.widgets.dialogs import SaveTarget


def test_reports_include_the_latest_edit(qtbot, session, scheduler, tmp_path, monkeypatch):
    slide_list, parent, opened_paths = SlideList(session), QWidget(), []
    qtbot.addWidget(parent)
    slide_list.open_study(tmp_path / "study", [write_slide(tmp_path / "a.tiff", 100)])
    scheduler.run_until_idle()
    [slide_id], menu = slide_list.rows, study_menu.StudyMenu(slide_list, parent)
    menu.aboutToShow.emit()
    actions = {action.text(): action for action in menu.actions()}
    path = tmp_path / "study.pdf"
    path.write_bytes(b"earlier")
    monkeypatch.setattr(study_menu, "_open_in_desktop", opened_paths.append)
    monkeypatch.setattr(study_menu, "ask_save_target", lambda *_: SaveTarget(path, ""))
    monkeypatch.setattr(study_menu, "ask_confirmation", lambda *_: True)
    for text in "Show the study report", "Save the study report…":
        slide_list.set_note(slide_id, f"Before {text}")
        actions[text].trigger()
        scheduler.run_until_idle()
    assert opened_paths == [tmp_path / "study/cohort-report.html"]
    assert slide_list.job.status.message == f"Saved {path}"
    assert "Before Save the study report" in read_report_text(path)
