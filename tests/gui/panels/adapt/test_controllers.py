import shutil
from types import SimpleNamespace

from support.session import open_blank_slide

from napari_srma import open_slide
from napari_srma.gui.panels.adapt import controller as adapt_controller
from napari_srma.gui.panels.adapt.comparison_controller import ComparisonController
from napari_srma.gui.panels.adapt.controller import AdaptController
from napari_srma.gui.state.candidate import CandidateModel
from napari_srma.gui.state.study_link import wait_for_writes
from napari_srma.models.review import Finding, ModelReview


def test_candidate_survives_a_new_run_and_an_invalid_name(session, dark_model, models_directory):
    controller = AdaptController(session)
    controller.candidate = candidate = CandidateModel(original_model="colorectal")
    shutil.copyfile(dark_model, candidate.path)
    controller.start_job("colorectal", targets=[], options={})
    controller.register_candidate("colorectal")
    assert (controller.job.is_busy, controller.candidate) == (False, candidate)
    controller.register_candidate("ours")
    assert controller.candidate is None
    assert (models_directory / "ours.safetensors").read_bytes() == dark_model.read_bytes()


def test_harmful_candidate_survives_a_restart_until_it_is_kept_anyway(
    session, scheduler, dark_model, monkeypatch
):
    review = ModelReview(harms=[Finding(location="case 7", text="tumour falls", is_on_slide=True)])

    def write_model(model, *_):
        shutil.copyfile(dark_model, model.path)
        return SimpleNamespace(
            selected_scores={"step": 1, "fault": ""},
            losses=[1.0],
            reviews=[],
            outcome="Adapted.",
            notes=[],
            review=review,
        )

    def restart_controller():
        scheduler.run_until_idle()
        wait_for_writes()
        controller = AdaptController(session)
        scheduler.run_until_idle()
        return controller

    monkeypatch.setattr(adapt_controller, "_adapt_without_labels", write_model)
    first = AdaptController(session)
    first.start_job("colorectal", targets=[], options={})
    second = restart_controller()
    assert second.candidate.path.read_bytes() == dark_model.read_bytes()
    assert second.candidate.review == review
    second.register_candidate("ours")
    assert "ours" not in session.models.specs
    second.register_candidate("ours", keep_anyway=True)
    assert "ours" in session.models.specs
    assert restart_controller().candidate is None


def test_comparison_of_an_inactive_slide_is_dropped(
    session, scheduler, marker_slide_path, dark_model
):
    session.open_slide(open_slide(marker_slide_path))
    controller = ComparisonController(session)
    controller.start_job((dark_model, dark_model))
    scheduler.run_until_idle()
    assert len(controller.results) == 2
    controller.start_job((dark_model, dark_model))
    scheduler.run_workers()
    open_blank_slide(session)
    scheduler.run_until_idle()
    assert not controller.results
