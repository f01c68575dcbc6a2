import numpy as np
import pytest
from shapely import box
from support.annotated_slides import write_slide
from support.session import open_blank_slide, write_annotations

from napari_srma import Study, open_slide
from napari_srma.gui.panels.annotate.controller import AnnotateController, Tool
from napari_srma.gui.panels.annotate.training_controller import TrainingController
from napari_srma.gui.state.annotations.controller import AnnotationController
from napari_srma.gui.state.annotations.importer import AnnotationImporter, ImportMode
from napari_srma.gui.state.entries import SlideEntry
from napari_srma.gui.state.study_link import wait_for_writes
from napari_srma.study.ground_truth import load_annotations

TRIANGLE = np.array([(10, 10), (200, 10), (10, 200)])


@pytest.fixture
def annotations(session, scheduler):
    annotations = AnnotationController(session)
    open_blank_slide(session)
    scheduler.run_until_idle()
    return annotations


@pytest.fixture
def controller(annotations):
    return AnnotateController(annotations)


def test_annotations_and_their_scoring_leave_and_return_with_their_slide(
    controller, annotations, session, scheduler
):
    first_entry = session.active_slide
    controller.draw_outline(TRIANGLE)
    annotations.update_settings(unannotated_negative=True)
    expected = annotations.annotations
    open_blank_slide(session, shade=200)
    controller.draw_outline(TRIANGLE)  # The slide's own annotations have not been read yet.
    scheduler.run_until_idle()
    assert (session.ground_truth, annotations.can_undo) == (None, False)
    assert not annotations.settings.unannotated_negative
    session.activate_slide(first_entry)
    scheduler.run_until_idle()
    assert annotations.annotations == expected
    assert session.ground_truth.settings.unannotated_negative


def test_undo_and_redo_are_saved(controller, annotations, session):
    controller.draw_outline(TRIANGLE)
    controller.add_class(" Nerve ")
    controller.draw_stroke(np.array([(400, 100)]))
    controller.select_tool(Tool.DELETE)
    controller.relabel_region((20, 20))
    for step, expected_names in [
        (annotations.undo_edit, ["Tumor", "Nerve"]),
        (annotations.redo_edit, ["Nerve"]),
    ]:
        step()
        wait_for_writes()
        [row] = session.study_link.get_study().list_rows()
        assert load_annotations(row.directory).names == expected_names


@pytest.mark.parametrize("points", [TRIANGLE[:2], TRIANGLE - 500, TRIANGLE * 0])
def test_outline_without_area_on_the_slide_changes_nothing(controller, annotations, points):
    controller.draw_outline(points)
    assert (annotations.regions, annotations.can_undo) == ((), False)


def test_annotations_follow_their_slide_into_a_new_study(session, scheduler, tmp_path):
    annotations, path = AnnotationController(session), write_slide(tmp_path, "slide")
    entry = session.open_slide(open_slide(path))
    scheduler.run_until_idle()
    AnnotateController(annotations).draw_outline(TRIANGLE)
    session.close_slide(entry)
    wait_for_writes()
    [row] = Study(tmp_path / "study").add_slides([path])
    assert load_annotations(row.directory).names == ["Tumor"]


@pytest.mark.parametrize(
    ("mode", "expected_names"),
    [(ImportMode.ADD, ["Tumor", "Wall"]), (ImportMode.REPLACE, ["Wall"]), (None, ["Tumor"])],
)
def test_import_asks_before_it_changes_existing_annotations(
    controller, annotations, scheduler, tmp_path, mode, expected_names
):
    controller.draw_outline(TRIANGLE)
    importer = AnnotationImporter(annotations)
    path = write_annotations(tmp_path / "a.json", {"Wall": box(300, 0, 600, 300)})
    importer.import_file(path, lambda _: mode)
    scheduler.run_until_idle()
    assert annotations.annotations.names == expected_names
    importer.import_file(write_annotations(path, {"Wall": box(900, 0, 999, 300)}), None)
    scheduler.run_until_idle()
    assert "does not overlap" in importer.job.status.message
    assert annotations.annotations.names == expected_names


def test_changing_the_origin_moves_the_last_import(annotations, session, scheduler, tmp_path):
    session.slide.backend.scan_offset = 100, 0
    importer = AnnotationImporter(annotations)
    path = write_annotations(tmp_path / "a.json", {"Wall": box(300, 0, 600, 300)})
    importer.import_file(path, None)
    scheduler.run_until_idle()
    annotations.update_settings(origin="slide")
    importer.repeat_import()
    scheduler.run_until_idle()
    assert [region.geometry.bounds for region in annotations.regions] == [(200, 0, 500, 300)]


def test_trained_model_is_registered_only_when_kept(session, scheduler, tmp_path, dark_model):
    annotations, path = AnnotationController(session), write_slide(tmp_path, "slide")
    session.open_slide(open_slide(path), SlideEntry("slide", path=path))
    scheduler.run_until_idle()
    controller, training = AnnotateController(annotations), TrainingController(session)
    controller.draw_outline(TRIANGLE)
    controller.select_class(1)
    controller.draw_outline(TRIANGLE + np.array([256, 0]))
    training.start_job(str(dark_model))
    scheduler.run_until_idle()
    assert "No slide was held out" in training.job.status.message
    wait_for_writes()
    training = TrainingController(session)  # As after a restart.
    scheduler.run_until_idle()
    assert training.suggest_name() == "dark-annotated" not in session.models.specs
    training.register_candidate("colorectal")
    assert "already a model" in training.job.status.message
    training.register_candidate("ours")
    assert session.models.specs["ours"].classes.codes == ["TUM", "BACK", "STR"]
