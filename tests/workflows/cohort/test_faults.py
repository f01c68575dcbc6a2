"""A cohort never omits or repeats a slide, ignores or destroys work, or leaks a directory."""

import errno
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import shapely
from support.builders import (
    write_darkness_model,
    write_localiser,
    write_slide,
)
from support.study import paint_slide, read_table_rows

from napari_srma import (
    InputError,
    Source,
    SrmaSettings,
    Study,
    cohort,
    load_result,
    refresh_study,
    save_result,
    teach,
)
from napari_srma.io.results.measurement_outlines import MeasurementOutlines
from napari_srma.slides.backends.tiff import TiffBackend
from napari_srma.study.discovery import find_slides
from napari_srma.workflows.cohort import cluster


@pytest.fixture
def slide_path(tmp_path):
    return write_slide(tmp_path / "Jane Doe/a.tiff", 384)


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run_cohort(slide_path, output_directory, dark_model):
    def run(slides=slide_path.parent, **options):
        return cohort(slides, output_directory, **{"model": dark_model, "smooth": False} | options)

    return run


def write_annotation(path, name, box):
    feature = {"geometry": shapely.box(*box).__geo_interface__, "properties": {"name": name}}
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps([feature]))
    return path


def open_first_slide(directory):
    study = Study(directory)
    return study, study.list_rows()[0].slide_id


def test_every_possible_slide_gets_a_row_and_no_output_does(tmp_path, dark_model, run_cli):
    root = tmp_path / "slides"
    write_slide(root / "x/y/deep.qptiff", 128)
    write_slide(root / "x/no suffix", 256)
    for name in ("b.vsi", "c.isyntax", "empty.svs", "also-empty.svs"):
        (root / name).write_bytes(b"" if "empty" in name else name.encode())
    (root / "IM0001").write_bytes(bytes(128) + b"DICM")
    (root / "notes").write_text("not a slide")
    for _ in range(2):
        assert run_cli("segment", root, "--out", root, "--model", dark_model).status == 1
        assert {row["slide"]: row["status"] for row in read_table_rows(root).values()} == {
            "deep.qptiff": "done",
            "no suffix": "done",
            **dict.fromkeys(["b.vsi", "c.isyntax", "empty.svs", "also-empty.svs"], "failed"),
            "IM0001": "failed",
        }


def test_dicom_series_without_suffixes_beside_a_thumbnail_is_one_slide(unpack_dataset, tmp_path):
    directory = tmp_path / "case/scan"
    directory.mkdir(parents=True)
    series = (unpack_dataset("formats") / "slides/synthetic_openslide").glob("*.dcm")
    for index, path in enumerate(series):
        shutil.copy(path, directory / f"1.2.840.{index}")
    (directory / "thumbnail.jpg").write_bytes(b"jpeg")
    assert set(find_slides([tmp_path])) == {directory, directory / "thumbnail.jpg"}
    study = Study(tmp_path / "out")
    with study.open_linked_slide(study.add_slides([tmp_path])[0].slide_id) as slide:
        assert slide.backend.format == "dicom"


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems require Unicode file names.")
def test_latin_1_file_name_is_analysed(slide_path, output_directory, dark_model, run_cli):
    slide_path.rename(slide_path.with_name(os.fsdecode(b"c\xf4lon.tiff")))
    run = run_cli("segment", slide_path.parent, "--out", output_directory, "--model", dark_model)
    assert (run.status, read_table_rows(output_directory)["côlon"]["slide"]) == (0, "côlon.tiff")


def test_renamed_moved_or_copied_slide_keeps_one_row(
    run_cohort, slide_path, output_directory, tmp_path, segmented_names
):
    run_cohort()
    paint_slide(*open_first_slide(output_directory), np.s_[8, 8], 0)
    directory = slide_path.parent.rename(tmp_path / "moved")
    shutil.copy((directory / "a.tiff").rename(directory / "b.tiff"), directory / "copy.tiff")
    assert "is a copy of" in run_cohort(directory).outcomes[1].result.notice
    [row] = read_table_rows(output_directory).values()
    assert (row["slide"], row["edited"], segmented_names) == ("b.tiff", "True", ["a.tiff"])


def test_replaced_file_gets_its_own_row(run_cohort, slide_path, output_directory):
    run_cohort()
    paint_slide(*open_first_slide(output_directory), np.s_[8, 8], 0)
    write_slide(slide_path, 128)
    assert not run_cohort().failed
    old_row, new_row = read_table_rows(output_directory).values()
    assert (old_row["status"], old_row["TUM_mm2"], new_row["edited"]) == ("replaced", "", "False")
    assert float(new_row["TUM_mm2"]) == pytest.approx(0.128 * 0.256, rel=0.2)
    assert load_result(output_directory / "a").is_edited


def test_cohort_and_measure_use_the_saved_strokes_and_outlines(
    run_cohort, run_cli, output_directory, tmp_path
):
    model = write_darkness_model(tmp_path / "model.safetensors", ("TUM", "BACK"))
    run_cohort(model=model, measure=True)
    study, slide_id = open_first_slide(output_directory)
    paint_slide(study, slide_id, np.s_[8, 8], 0)
    study.save_outlines(
        slide_id, MeasurementOutlines({"tumour_bed": shapely.box(96, 96, 160, 160)})
    )
    figures = json.loads(run_cli("measure", output_directory / "a", "--json").out)
    assert figures["bed_mm2"] == pytest.approx(15 * 0.016**2)

    bed_path = write_annotation(tmp_path / "bed.geojson", "bed", (160, 160, 192, 192))
    assert run_cli("measure", output_directory / "a", "--bed", bed_path).status == 0
    report = (output_directory / "a/report.html").read_bytes()
    run_cohort(model=model, measure=True)
    assert read_table_rows(output_directory)["a"]["bed_mm2"] == "0.001024"
    assert (output_directory / "a/report.html").read_bytes() == report
    assert (
        json.loads(run_cli("measure", output_directory / "a", "--reset", "--json").out)["drawn"]
        == []
    )


def test_rerun_keeps_a_taught_map(run_cohort, slide_path, output_directory, dark_model):
    run_cohort()
    paint_slide(*open_first_slide(output_directory), np.s_[8:10, 8], 2)
    refit = teach(load_result(output_directory / "a"), slide_path, model=dark_model)
    save_result(refit.result, output_directory / "a", overwrite=True)
    for overwrite in (False, True):
        assert not run_cohort(overwrite=overwrite).failed
        assert read_table_rows(output_directory)["a"]["model"] == "dark-taught"


def test_heatmaps_add_to_the_row_and_leave_with_their_map(
    run_cohort, run_cli, slide_path, output_directory, tmp_path
):
    def run_cam(name, *options):
        model = write_localiser(tmp_path / f"{name}.safetensors", "gradcampp")
        run = run_cli(
            "cam", slide_path.parent, "--out", output_directory, "--model", model, *options
        )
        assert run.status == 0
        return read_table_rows(output_directory)["a"]

    run_cam("first")
    assert not run_cohort().failed
    before = read_table_rows(output_directory)["a"]
    after = run_cam("second", "--overwrite")
    assert ("first_marked_share" in before, "first_marked_share" in after) == (True, False)
    assert (after["TUM_mm2"], "second_marked_share" in after) == (before["TUM_mm2"], True)

    other_model = write_darkness_model(tmp_path / "other.safetensors", ("STR", "BACK"))
    options = "--out", output_directory, "--model", other_model, "--overwrite"
    assert run_cli("segment", slide_path, *options).status == 0
    row = read_table_rows(output_directory)["a"]
    assert (row["model"], "second_marked_share" in row) == ("other", False)
    study, slide_id = open_first_slide(output_directory)
    entry = next(entry for entry in study.list_history(slide_id) if entry.kind == "heatmaps")
    study.restore_history(slide_id, entry.entry_id)
    assert load_result(output_directory / "a/heatmaps").record.model == "second"


def test_pooled_scores_follow_edits_models_and_exclusions(run_cohort, output_directory, tmp_path):
    def read_accuracy():
        return json.loads((output_directory / "cohort-scores.json").read_bytes())["accuracy"]

    write_annotation(tmp_path / "truth/a.geojson", "Tumor", (96, 96, 160, 160))
    assert run_cohort(truth=tmp_path / "truth").scores["accuracy"] == 1
    study, slide_id = open_first_slide(output_directory)
    paint_slide(study, slide_id, np.s_[6, 6:10], 2)
    refresh_study(study)
    assert read_accuracy() == 0.75
    other_model = write_darkness_model(tmp_path / "other.safetensors", ("STR", "BACK"))
    run_cohort(model=other_model, overwrite=True)
    assert not (output_directory / "cohort-scores.json").exists()
    run_cohort(overwrite=True)
    assert read_accuracy() == 0.75
    study.set_review_status(slide_id, "excluded")
    assert refresh_study(study) is None


def test_io_error_fails_the_slide_until_it_passes(run_cohort, output_directory, monkeypatch):
    read_tile = TiffBackend.read_tile

    def fail_on_second_column(self, level, column, row):
        if column == 1:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return read_tile(self, level, column, row)

    with monkeypatch.context() as patch:
        patch.setattr(TiffBackend, "read_tile", fail_on_second_column)
        run_cohort()
    row = read_table_rows(output_directory)["a"]
    assert (row["status"], os.strerror(errno.EIO) in row["reason"]) == ("failed", True)
    run_cohort()
    row = read_table_rows(output_directory)["a"]
    assert (row["status"], row["reason"], row["unreadable_tiles"]) == ("done", "", "0")


def test_incomplete_result_is_never_reused(run_cohort, output_directory, monkeypatch):
    read_tile = TiffBackend.read_tile

    def fail_on_one_tile(self, level, column, row):
        if (column, row) == (1, 0):
            raise ValueError("An error that cannot be told from a corrupt tile.")
        return read_tile(self, level, column, row)

    with monkeypatch.context() as patch:
        patch.setattr(TiffBackend, "read_tile", fail_on_one_tile)
        run_cohort()
    incomplete = read_table_rows(output_directory)["a"]
    assert not run_cohort().failed
    complete = read_table_rows(output_directory)["a"]
    assert (incomplete["unreadable_tiles"], complete["unreadable_tiles"]) == ("1", "0")
    assert float(complete["TUM_mm2"]) > float(incomplete["TUM_mm2"])


def test_directory_names_reach_no_export(run_cli, slide_path, dark_model, monkeypatch):
    directory = slide_path.parent
    monkeypatch.chdir(directory.parent)
    (directory / "truncated.tiff").write_bytes(b"II*\0")
    (directory / "gone.svs").symlink_to(directory / "John Doe/missing.svs")
    (directory / "Doe, DICOM").mkdir()
    (directory / "Doe, DICOM/b.vsi").write_bytes(b"vsi")
    (directory / "truth").mkdir()
    (directory / "truth/a.geojson").write_text("{")
    output_directory = directory / "out"
    options = "--out", output_directory, "--model", dark_model, "--truth", directory / "truth"
    assert run_cli("segment", directory.name, *options).status == 1
    rows = read_table_rows(output_directory)
    assert "a.geojson" in rows["a"]["not_scored"]
    assert all(rows[name]["slide"] in rows[name]["reason"] for name in ("b", "gone", "truncated"))

    result_directory = shutil.copytree(output_directory / "a", directory / "Doe result")
    truth_path = write_annotation(directory / "t.geojson", "Tumor", (96, 96, 160, 160))
    exports = [directory / f"scores.{suffix}" for suffix in ("csv", "json")]
    options = "--truth", truth_path, "--out", exports[0], "--out", exports[1]
    assert run_cli("evaluate", result_directory, output_directory / "a", *options).status == 0
    assert [scores["result"] for scores in json.loads(exports[1].read_bytes())] == [
        "dark (1)",
        "dark (2)",
    ]
    for path in (*exports, output_directory / "cohort.csv", output_directory / "a/record.json"):
        assert "Doe" not in path.read_text("utf-8")
    history_settings = SrmaSettings.of(sources=[Source(folder=directory)]).dump_without_paths()
    assert "Doe" not in json.dumps(history_settings)


def test_two_runs_into_one_study_both_finish(slides, output_directory, dark_model):
    with ThreadPoolExecutor(2) as pool:
        futures = [
            pool.submit(cohort, slides, output_directory, model=dark_model, smooth=False)
            for _ in range(2)
        ]
    assert [future.result().failed for future in futures] == [[], []]
    assert [row["status"] for row in read_table_rows(output_directory).values()] == ["done"] * 3


def test_scheduler_without_workers_warns_and_times_out(run_cohort, monkeypatch, caplog):
    from distributed import LocalCluster

    monkeypatch.setattr(cluster, "_WORKER_WARNING_SECONDS", 0)
    monkeypatch.setattr(cluster, "_WORKER_TIMEOUT_SECONDS", 1)
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with (
        LocalCluster(n_workers=0, processes=False, **loopback) as local_cluster,
        pytest.raises(InputError, match="has no workers"),
    ):
        run_cohort(scheduler=local_cluster.scheduler_address)
    assert "Waiting up to" in caplog.text
