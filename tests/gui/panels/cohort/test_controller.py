from support.review import write_slides

from napari_srma.gui.panels.cohort.controller import FORM_STATE_KEY, CohortController
from napari_srma.gui.state.slide_list import SlideList
from napari_srma.study.study import Study


def test_run_opens_its_study_and_skips_excluded_slides(session, scheduler, tmp_path, dark_model):
    slide_directory = write_slides(tmp_path / "slides", count=2)
    study = Study(tmp_path / "study")
    study.add_slides([slide_directory])
    study.set_review_status(study.list_rows()[0].slide_id, "excluded")
    slide_list = SlideList(session)
    controller = CohortController(session, slide_list)
    controller.start_job(None, study.directory, {"model": "dark"}, model=dark_model)
    scheduler.run_until_idle()
    assert controller.job.status.message == "1 done, 0 failed."
    assert [row.status for row in slide_list.rows.values()] == ["pending", "done"]
    assert slide_list.get_state(FORM_STATE_KEY) == {"model": "dark"}


def test_run_without_slides_says_so(session, scheduler, tmp_path):
    controller = CohortController(session, SlideList(session))
    controller.start_job(None, tmp_path / "study", {})
    scheduler.run_until_idle()
    assert "no slide to segment" in controller.job.status.message
