import pytest
from support.session import add_result, open_blank_slide, paint_result

from napari_srma import InputError, open_slide
from napari_srma.gui.panels.segment.controller import SegmentController
from napari_srma.gui.panels.segment.correction_controller import CorrectionController
from napari_srma.slides.resolution import Resolution
from napari_srma.workflows.settings import SegmentSettings


@pytest.fixture
def controller(session, marker_slide_path, dark_model):
    """A controller whose job on the marker slide is submitted, but has not run."""
    session.open_slide(open_slide(marker_slide_path))
    controller = SegmentController(session)
    controller.start_job(SegmentSettings(model=dark_model))
    return controller


def get_tumour_area_text(session):
    return f"{session.active_result.segmentation.labels.area_mm2()['TUM']:.2f}"


def test_new_resolution_updates_the_legend_and_clears_the_summary(controller, session, scheduler):
    scheduler.run_until_idle()
    assert get_tumour_area_text(session) == "0.18"
    assert controller.job.status.message.startswith("0.18 mm²")
    session.set_resolution(session.active_slide, Resolution.from_override(0.5))
    assert (get_tumour_area_text(session), controller.job.status.message) == ("0.04", "")


def test_resolution_that_changes_during_the_job_applies_to_its_result(
    controller, session, scheduler
):
    session.set_resolution(session.active_slide, Resolution.from_override(0.5))
    scheduler.run_until_idle()
    assert controller.job.status.message.startswith("0.04 mm²")


def test_second_slide_has_no_result_or_message_of_the_first(controller, session, scheduler):
    scheduler.run_until_idle()
    corrections = CorrectionController(session)
    corrections.learn_corrections()
    scheduler.run_until_idle()
    assert corrections.learn_job.status.message
    open_blank_slide(session)
    assert session.active_result is None
    assert controller.job.status.message == corrections.learn_job.status.message == ""


def test_finished_map_of_a_closed_slide_is_dropped(controller, session, scheduler):
    scheduler.run_workers()
    session.close_slide(session.active_slide)
    scheduler.run_until_idle()
    assert (session.slides, controller.job.status.message) == ([], "Cancelled.")


def test_restoring_keeps_strokes_that_are_painted_during_the_job(session, scheduler):
    entry, controller = open_blank_slide(session), CorrectionController(session)
    paint_result(session, add_result(session, entry), (0, 0), 3)
    result = add_result(session, entry)
    scheduler.run_until_idle()
    assert controller.can_restore
    controller.restore_corrections()
    scheduler.run_workers()
    paint_result(session, result, (1, 1), 4)
    scheduler.run_until_idle()
    values = result.segmentation.labels.values
    assert (values[0, 0], values[1, 1], controller.can_restore) == (3, 4, False)


def test_corrections_without_a_map_are_announced(session, scheduler):
    entry, controller = open_blank_slide(session), SegmentController(session)
    result = add_result(session, entry)
    paint_result(session, result, (0, 0), 3)
    scheduler.run_until_idle()
    assert not controller.has_unused_corrections
    session.remove_result(result)
    scheduler.run_until_idle()
    assert controller.has_unused_corrections


def test_class_name_with_a_plus_is_rejected(session):
    add_result(session)
    with pytest.raises(InputError, match="cannot name a class"):
        CorrectionController(session).add_class("a+b")
