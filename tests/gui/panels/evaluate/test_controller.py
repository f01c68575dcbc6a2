import pytest
import shapely
from support.session import add_result, open_blank_slide, paint_result

from napari_srma.gui.panels.evaluate.controller import EvaluateController
from napari_srma.gui.state.annotations.controller import AnnotationController
from napari_srma.gui.state.truth_scorer import TruthScorer
from napari_srma.io.annotations.outlines import Region
from napari_srma.slides.resolution import Resolution

REGIONS = (
    Region("Tumor", shapely.box(0, 0, 320, 320)),
    Region("Stroma", shapely.box(320, 0, 640, 320)),
)
SETTING_CHANGES = {
    "option": lambda controller, _: controller.update_settings(unannotated_negative=True),
    "target": lambda controller, _: controller.update_settings(target="STR"),
    "class match": lambda controller, _: controller.set_match("Stroma", "MUS"),
    "slide": lambda _, session: open_blank_slide(session, shade=200),
}
DATA_CHANGES = {
    "stroke": lambda _, session: paint_result(session, session.active_result, (0, 9), 1),
    "annotation": lambda controller, _: controller.annotations.edit_regions(REGIONS[:1]),
    "new map": lambda _, session: add_result(session, session.active_slide),
    "resolution": lambda _, session: session.set_resolution(
        session.active_slide, Resolution.from_override(0.25)
    ),
}


@pytest.fixture
def controller(session, scheduler):
    """A controller with ground truth, whose job has finished but not yet replied."""
    add_result(session, open_blank_slide(session))
    controller = EvaluateController(AnnotationController(session))
    scheduler.run_until_idle()
    controller.annotations.edit_regions(REGIONS)
    controller.start_job()
    scheduler.run_workers()
    return controller


def test_scores_are_delivered_if_nothing_changes(controller, scheduler):
    scheduler.run_until_idle()
    [evaluation] = controller.evaluations
    assert evaluation.pooled_scores.get_summary_metrics()["accuracy"] == pytest.approx(0.9)


@pytest.mark.parametrize("change", SETTING_CHANGES | DATA_CHANGES)
def test_change_during_the_job_drops_its_scores(controller, session, scheduler, change):
    (SETTING_CHANGES | DATA_CHANGES)[change](controller, session)
    scheduler.run_until_idle()
    assert controller.evaluations == []
    assert ("Evaluate again" in controller.job.status.message) == (change != "slide")


@pytest.mark.parametrize("change", SETTING_CHANGES)
def test_later_setting_change_removes_the_scores(controller, session, scheduler, change):
    scheduler.run_until_idle()
    SETTING_CHANGES[change](controller, session)
    assert controller.evaluations == []


@pytest.mark.parametrize("change", DATA_CHANGES)
def test_later_data_change_marks_the_scores_outdated(controller, session, scheduler, change):
    scheduler.run_until_idle()
    DATA_CHANGES[change](controller, session)
    assert controller.is_outdated
    controller.start_job()
    scheduler.run_until_idle()
    assert not controller.is_outdated


def test_other_panels_score_only_with_the_current_settings(controller, session, scheduler):
    scorer, published_scores = TruthScorer(session), set()
    scorer.changed.connect(lambda: published_scores.add(scorer.scores))
    scorer.set_score_function(lambda truth, settings, progress: settings.target)
    scheduler.run_callbacks()
    scheduler.run_workers()
    controller.update_settings(target="STR")
    scheduler.run_until_idle()
    assert published_scores == {None, "STR"}
