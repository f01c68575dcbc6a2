import hashlib
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import shapely
from support.builders import make_segmentation, paint_labels, write_slide
from support.study import paint_slide, read_table_rows

from napari_srma import InputError, Study, load_result, refresh_study, save_result
from napari_srma.io.results.measurement_outlines import MeasurementOutlines
from napari_srma.study.recent import add_recent_study, list_recent_studies

SLIDE_ID = "ab"


@pytest.fixture
def study(tmp_path):
    study = Study(tmp_path / "study")
    study.add_slide(SLIDE_ID, "slide.tiff")
    study.save_map(SLIDE_ID, make_segmentation(np.full((20, 25), 2), slide_id=SLIDE_ID))
    return study


def restore_latest(study, kind):
    entry = next(entry for entry in study.list_history(SLIDE_ID) if entry.kind == kind)
    study.restore_history(SLIDE_ID, entry.entry_id)


def test_saving_over_a_result_archives_its_strokes_and_updates_the_table(study):
    paint_slide(study, SLIDE_ID, np.s_[:, :20], 1)
    fresh = make_segmentation(np.full((20, 25), 2), slide_id=SLIDE_ID)
    directory = study.get_row(SLIDE_ID).directory
    with pytest.raises(InputError, match="already exists"):
        save_result(fresh, directory)
    save_result(paint_labels(fresh, np.s_[0, 24], 1), directory, overwrite=True)
    assert read_table_rows(study.directory)["slide"]["TUM_mm2"] == "0.000256"
    restore_latest(study, "corrections")
    assert np.count_nonzero(load_result(directory).labels.values == 1) == 400


def test_replaced_map_and_its_taught_model_are_restored_with_current_strokes(study):
    sha256 = hashlib.sha256(b"model").hexdigest()
    taught = make_segmentation(np.full((20, 25), 3), model_sha256=sha256)
    study.save_map(SLIDE_ID, taught, taught_model=b"model")
    study.save_map(SLIDE_ID, make_segmentation(np.full((20, 25), 2)))
    assert study.load_taught_model(SLIDE_ID) is None
    paint_slide(study, SLIDE_ID, np.s_[0, 0], 1)
    restore_latest(study, "map")
    assert study.load_map(SLIDE_ID).labels.values[0, :2].tolist() == [1, 3]
    assert study.load_taught_model(SLIDE_ID) == b"model"
    assert [entry.kind for entry in study.list_history(SLIDE_ID)] == ["map", "map"]


def test_cleared_work_is_restored(study):
    paint_slide(study, SLIDE_ID, np.s_[0], 1)
    outlines = MeasurementOutlines({"tumour_bed": shapely.box(0, 0, 90, 50)}, [], (1.5, 2))
    study.save_outlines(SLIDE_ID, outlines)

    paint_slide(study, SLIDE_ID, np.s_[0], 2)
    study.save_outlines(SLIDE_ID, MeasurementOutlines())
    assert (study.load_corrections(SLIDE_ID), study.get_row(SLIDE_ID).is_edited) == (None, False)

    study = Study(study.directory)
    for entry in study.list_history(SLIDE_ID):
        study.restore_history(SLIDE_ID, entry.entry_id)
    assert study.load_map(SLIDE_ID).labels.values[0].tolist() == [1] * 25
    assert study.load_outlines(SLIDE_ID) == outlines


def test_review_state_is_seen_by_another_reader_and_exported(study):
    other, revision = Study(study.directory), study.get_revision()
    assert other.list_rows(revision) == []
    study.set_note(SLIDE_ID, "=cmd()")
    study.set_review_status(SLIDE_ID, "excluded")
    assert [row.note for row in other.list_rows(revision)] == ["=cmd()"]
    refresh_study(other)
    row = read_table_rows(study.directory)["slide"]
    assert (row["review_status"], row["review_note"]) == ("excluded", "'=cmd()")
    with pytest.raises(InputError, match="must be one of"):
        study.set_review_status(SLIDE_ID, "finished")


def test_state_candidate_model_and_recent_studies_persist(tmp_path):
    study = Study(tmp_path / "study")
    (tmp_path / "model").write_bytes(b"weights")
    study.set_state("position", {"slide_id": SLIDE_ID})
    study.save_candidate_model("adapted", tmp_path / "model", {"original_model": "dark"})
    for directory in (study.directory, Study(tmp_path / "other").directory, tmp_path / "gone"):
        add_recent_study(directory)
    assert [path.name for path in list_recent_studies()] == ["other", "study"]
    study = Study(study.directory)
    path, metadata = study.load_candidate_model("adapted")
    assert (path.read_bytes(), metadata) == (b"weights", {"original_model": "dark"})
    assert study.get_state("position") == {"slide_id": SLIDE_ID}
    study.discard_candidate_model("adapted")
    assert study.load_candidate_model("adapted") is None


def test_slides_are_relinked_by_content_or_follow_the_study(tmp_path):
    study = Study(tmp_path / "old/study")
    [row] = study.add_slides([write_slide(tmp_path / "old/slides/a.tiff", 128)])
    study = Study((tmp_path / "old").rename(tmp_path / "new") / "study")
    assert study.get_row(row.slide_id).path == tmp_path / "new/slides/a.tiff"
    write_slide(tmp_path / "archive/a.tiff", 256)
    shutil.move(tmp_path / "new/slides/a.tiff", tmp_path / "archive/b.tiff")
    assert (len(study.list_missing_slides()), study.load_thumbnail(row.slide_id)) == (1, None)
    study.relink_slides(tmp_path / "archive")
    assert [row.name for row in study.list_rows()] == ["b.tiff"]
    assert study.load_thumbnail(row.slide_id).startswith(b"\xff\xd8")


def test_edits_in_the_default_study_follow_the_slide(study):
    default_study = Study.open_default()
    default_study.add_slide(SLIDE_ID, "slide.tiff")
    default_study.save_map(SLIDE_ID, study.load_map(SLIDE_ID))
    paint_slide(default_study, SLIDE_ID, np.s_[0, :2], 1)
    default_study.save_outlines(SLIDE_ID, replace(MeasurementOutlines(), field=(5, 6)))
    study.add_slide(SLIDE_ID, "slide.tiff")
    paint_slide(study, SLIDE_ID, np.s_[0, 0], 7)
    paint_slide(default_study, SLIDE_ID, np.s_[0, 2], 4)
    study.add_slide(SLIDE_ID, "slide.tiff")
    assert study.load_map(SLIDE_ID).labels.values[0, :4].tolist() == [7, 1, 4, 2]
    assert study.load_outlines(SLIDE_ID).field == (5, 6)


def test_newer_or_damaged_index_is_reported_and_can_be_rebuilt(study):
    paint_slide(study, SLIDE_ID, np.s_[0, 0], 1)
    path = study.directory / ".study/index.sqlite"
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 2")
    with pytest.raises(InputError, match="newer napari-srma"):
        Study(study.directory)
    path.write_bytes(b"damaged" * 1000)
    with pytest.raises(InputError, match="If it is damaged"):
        Study(study.directory)
    path.unlink()
    assert Study(study.directory).load_map(SLIDE_ID).labels.values[0, 0] == 1
