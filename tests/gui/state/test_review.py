"""The slide list and review, on a real study."""

import csv
import shutil
from dataclasses import replace

import numpy as np
import pytest
from support.builders import write_darkness_model
from support.review import create_study
from support.session import add_result, open_blank_slide, paint_result

from napari_srma import cohort, load_result, open_slide
from napari_srma.analysis.measurement.rulers import Ruler
from napari_srma.gui.panels.measure.controller import MeasureController
from napari_srma.gui.panels.segment.controller import SegmentController
from napari_srma.gui.panels.segment.correction_controller import CorrectionController
from napari_srma.gui.state.review import ReviewController
from napari_srma.gui.state.slide_list import SlideList
from napari_srma.gui.state.study_link import wait_for_writes
from napari_srma.io.results.measurement_outlines import MeasurementOutlines
from napari_srma.slides.resolution import Resolution
from napari_srma.study.recent import list_recent_studies
from napari_srma.study.study import Study
from napari_srma.workflows.settings import SegmentSettings

STROKE = np.s_[6:10, 6:10]


@pytest.fixture
def run_until_saved(scheduler):
    def run_jobs_and_writes():
        for _ in range(3):
            scheduler.run_until_idle()
            wait_for_writes()
        scheduler.run_until_idle()

    return run_jobs_and_writes


@pytest.fixture
def study(tmp_path, dark_model):
    return create_study(tmp_path, dark_model, count=3)


@pytest.fixture
def slide_list(session):
    return SlideList(session)


@pytest.fixture
def review(session, slide_list, study, run_until_saved):
    """A controller that shows the first of three segmented slides."""
    review = ReviewController(session, slide_list)
    slide_list.open_study(study.directory)
    run_until_saved()
    review.open_neighbour(1)
    run_until_saved()
    return review


def read_table(study):
    with (study.directory / "cohort.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def get_labels(session):
    return session.active_result.segmentation.labels.values


def test_strokes_reach_the_row_and_return_with_the_slide(
    review, session, slide_list, study, run_until_saved
):
    slide_id = review.current_id
    original_mm2 = slide_list.rows[slide_id].tumour_mm2
    paint_result(session, session.active_result, STROKE, 0)
    expected = get_labels(session).copy()
    review.mark_reviewed()
    run_until_saved()
    assert [entry.name for entry in session.slides] == ["b.tiff"]
    row = slide_list.rows[slide_id]
    assert (row.is_edited, row.is_stale, row.review_status) == (True, False, "reviewed")
    assert row.tumour_mm2 == pytest.approx(original_mm2 - 16 * 0.016**2, abs=1e-4)
    assert np.array_equal(load_result(row.directory).labels.values, expected)
    review.open_neighbour(-1)
    run_until_saved()
    assert np.array_equal(get_labels(session), expected)
    assert list_recent_studies() == [study.directory]


def test_read_ahead_is_dropped_after_another_process_edits_the_slide(
    review, session, study, run_until_saved
):
    slide_id = review.order[1]
    before = study.load_map(slide_id).get_corrections()
    after = replace(before, values=before.values.copy())
    after.values[STROKE] = 2
    Study(study.directory).save_corrections_change(slide_id, before, after)
    review.open_neighbour(1)
    run_until_saved()
    assert (get_labels(session)[STROKE] == 2).all()


def test_repeated_key_marks_no_unseen_slide(review, slide_list, run_until_saved):
    review.mark_reviewed()
    review.mark_reviewed()
    run_until_saved()
    statuses = [row.review_status for row in slide_list.rows.values()]
    assert statuses == ["reviewed", "unreviewed", "unreviewed"]


def test_cleared_corrections_are_restored_from_the_history(review, session, study, run_until_saved):
    paint_result(session, session.active_result, STROKE, 2)
    CorrectionController(session).clear_corrections()
    run_until_saved()
    assert not study.load_corrections(review.current_id)
    [entry] = study.list_history(review.current_id)
    review.restore_history(review.current_id, entry.entry_id)
    run_until_saved()
    assert len(session.results) == 1
    assert (get_labels(session)[STROKE] == 2).all()


def test_study_follows_the_selected_map_and_the_resolution(
    review, session, study, tmp_path, run_until_saved
):
    original = session.active_result
    other_model = write_darkness_model(tmp_path / "other.safetensors", ("STR", "BACK"))
    SegmentController(session).start_job(SegmentSettings(model=other_model))
    run_until_saved()
    assert (len(session.results), study.get_row(review.current_id).columns["model"]) == (2, "other")
    session.activate_result(original)
    run_until_saved()
    assert study.get_row(review.current_id).columns["model"] == "dark"
    original_mm2 = study.get_row(review.current_id).tumour_mm2
    session.set_resolution(session.active_slide, Resolution.from_override(session.slide.mpp * 2))
    run_until_saved()
    assert study.get_row(review.current_id).tumour_mm2 == pytest.approx(4 * original_mm2, rel=0.01)


def test_taught_map_returns_with_its_model(review, session, dark_model, run_until_saved):
    session.models.register_model(dark_model, "dark")
    paint_result(session, session.active_result, STROKE, 2)
    controller = CorrectionController(session)
    controller.learn_corrections()
    run_until_saved()
    taught = session.active_result
    for offset in (1, -1):
        review.open_neighbour(offset)
        run_until_saved()
    [reopened] = session.results
    assert taught.taught_model is not None
    assert reopened.taught_model == taught.taught_model
    assert np.array_equal(get_labels(session), taught.segmentation.labels.values)
    controller.learn_corrections()
    run_until_saved()
    assert "of this slide moved" in controller.learn_job.status.message


def test_field_and_settings_belong_to_their_slide(review, session, run_until_saved):
    controller = MeasureController(session)
    controller.start_job()
    run_until_saved()
    controller.set_options({"field_mm": 0.2})
    controller.set_outlines(replace(controller.outlines, field=(120.0, 150.0)))
    for offset, expected in ((1, (None, 2)), (-1, ((120, 150), 0.2))):
        review.open_neighbour(offset)
        run_until_saved()
        assert (controller.outlines.field, controller.outlines.settings.field_mm) == expected
    assert controller.measurement.figures.settings.field_mm == 0.2


def test_unrelated_slide_joins_the_default_study(review, session, slide_list, run_until_saved):
    result = add_result(session, open_blank_slide(session))
    paint_result(session, result, (0, 0), 3)
    run_until_saved()
    assert (len(slide_list.rows), review.current_id) == (3, None)
    assert Study.open_default().load_corrections(result.slide_id)


def test_strokes_follow_an_open_slide_into_a_new_study(
    session, slide_list, study, tmp_path, dark_model, run_until_saved
):
    path = tmp_path / "slides/a.tiff"
    cohort([path], Study.open_default().directory, model=dark_model)
    review = ReviewController(session, slide_list)
    session.open_slide(open_slide(path))
    run_until_saved()
    slide_list.open_study(study.directory)
    run_until_saved()
    paint_result(session, session.active_result, STROKE, 2)
    run_until_saved()
    assert (study.load_map(review.current_id).labels.values[STROKE] == 2).all()


def test_moved_slides_are_relinked(review, session, slide_list, tmp_path, run_until_saved):
    review.open_neighbour(1)
    run_until_saved()
    shutil.copytree(tmp_path / "slides", tmp_path / "moved")
    (tmp_path / "slides/a.tiff").unlink()
    slide_list.find_missing_slides()
    review.open_neighbour(-1)
    run_until_saved()
    assert slide_list.missing_ids == {review.current_id}
    assert "a.tiff is missing" in review.job.status.message
    assert (session.slide, len(session.results)) == (None, 1)
    slide_list.relink_slides(tmp_path / "moved")
    run_until_saved()
    review.open_row(review.current_id)
    run_until_saved()
    assert (session.slide.name, slide_list.missing_ids, len(slide_list.rows)) == (
        "a.tiff",
        set(),
        3,
    )


def test_map_appears_when_a_run_finishes_the_open_slide(
    session, slide_list, study, tmp_path, dark_model, run_until_saved
):
    review = ReviewController(session, slide_list)
    slide_list.open_study(tmp_path / "second", [tmp_path / "slides/a.tiff"])
    run_until_saved()
    review.open_row(*slide_list.rows)
    run_until_saved()
    assert (session.slide.name, session.results) == ("a.tiff", [])
    cohort([tmp_path / "slides/a.tiff"], tmp_path / "second", model=dark_model)
    slide_list.poll_changes()
    run_until_saved()
    assert len(session.results) == 1


def test_closing_leaves_the_table_up_to_date(review, session, slide_list, study):
    slide_list.set_note(review.current_id, "mucinous")
    paint_result(session, session.active_result, STROKE, 0)
    session.close()
    assert not study.get_row(review.current_id).is_stale
    assert "mucinous" in read_table(study)[0].values()


@pytest.mark.parametrize("change", [None, "stroke", "ruler"])
def test_measurement_from_reading_ahead_is_used_only_while_current(
    review, session, study, run_until_saved, change
):
    controller, slide_id = MeasureController(session), review.order[2]
    review.map_read_ahead.connect(controller.measure_ahead)
    review.open_neighbour(1)
    run_until_saved()
    if change == "ruler":
        ruler = Ruler(name="Depth", start=(0, 0), end=(30, 40))
        study.save_outlines(slide_id, MeasurementOutlines(rulers=(ruler,)))
    submitted = []
    controller.job.busy_changed.connect(lambda: submitted.append(controller.job.is_busy))
    review.open_neighbour(1)
    run_until_saved()
    if change == "stroke":
        paint_result(session, session.active_result, STROKE, 0)
        run_until_saved()
    assert any(submitted) == (change is not None)
    assert np.array_equal(controller.measurement.result.labels.values, get_labels(session))
    assert bool(controller.measurement.figures.rulers) == (change == "ruler")
