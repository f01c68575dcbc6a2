"""Files that 0.4.0 wrote open with all their values. write_release_archive.py makes them.

The bundled heatmap models are also files that an earlier release wrote.
"""

import csv
import json
import shutil
import tarfile
from contextlib import chdir
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import shapely
from support.builders import write_slide

from napari_srma import (
    Study,
    cam,
    cohort,
    evaluate,
    export_measurement,
    export_scores,
    load_result,
    measure,
    open_slide,
    refresh_study,
)
from napari_srma.core.classes import COLORECTAL_CLASSES
from napari_srma.io.annotations.class_table import read_class_table
from napari_srma.io.results.corrections import read_corrections
from napari_srma.io.results.saving import save_results
from napari_srma.io.results.slide_record import SlideFileSignature, read_record
from napari_srma.models.serialization import load_model

SLIDE_PATH = Path("slides/first.tiff")
RESULT_DIRECTORY = Path("cohort/first")
MODEL_NAMES = ["tissue", "deepmil", "gradcampp", "pixelcam", "tscam", "unet", "srma", "timm"]
MATCHES = {"Layer 1": "TUM", "Wall": "STR+MUS", "Fold": "ignore"}
COHORT_OPTIONS = {
    "model": "models/tissue.safetensors",
    "measure": True,
    "heatmaps": ["models/pixelcam.safetensors"],
    "truth": "truth",
    "scoring": {"matches": MATCHES},
    "device": "cpu",
}


@pytest.fixture(autouse=True)
def release_directory(tmp_path):
    with tarfile.open(Path(__file__).with_name("release_0_4_0.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    with chdir(tmp_path):
        yield


@pytest.fixture
def expected_arrays(release_directory):
    with np.load("expected.npz") as arrays:
        return dict(arrays)


def read_json(path):
    return json.loads(Path(path).read_bytes())


def read_csv(path):
    return list(csv.reader(Path(path).read_text("utf-8-sig").splitlines()))


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_record_matches_summary(result, directory):
    summary = read_json(directory / "summary.json")
    for key in ("format_version", "grid", "classes", "area_mm2", "edited"):
        del summary[key]
    record = result.record.model_dump(mode="json")
    assert {key: record[key] for key in summary} == summary


def relocate_record(program_version):
    """Update the slide's path hash and modification time, which extraction changed."""
    record = read_json(RESULT_DIRECTORY / "record.json")
    record["slide"]["place"] = SlideFileSignature.hash_path(SLIDE_PATH)
    record["slide"]["modified_ns"] = SLIDE_PATH.stat().st_mtime_ns
    record["settings"]["version"] = program_version
    (RESULT_DIRECTORY / "record.json").write_text(json.dumps(record))


def test_result_directory_loads_all_values(expected_arrays):
    result = load_result(RESULT_DIRECTORY)
    np.testing.assert_array_equal(result.labels.values, expected_arrays["labels"])
    np.testing.assert_array_equal(result.predicted, expected_arrays["predicted"])
    np.testing.assert_array_equal(result.scores.values, expected_arrays["scores"])
    assert result.labels.classes.codes == ["TUM", "STR", "MUS", "BACK"]
    assert result.labels.area_mm2() == read_json("expected.json")["area_mm2"]
    assert result.is_edited
    assert_record_matches_summary(result, RESULT_DIRECTORY)


def test_slide_id_is_unchanged():
    with open_slide(SLIDE_PATH) as slide:
        assert slide.fingerprint == read_json(RESULT_DIRECTORY / "summary.json")["slide_id"]


@pytest.mark.parametrize("model_name", ["deepmil", "tscam"])
def test_heatmap_directory_loads_all_values(model_name, expected_arrays):
    directory = Path("heatmaps", model_name)
    result, heat = load_result(directory), expected_arrays[model_name]
    np.testing.assert_array_equal(result.scores.values[0], heat)
    np.testing.assert_array_equal(result.labels.values == 1, heat >= 0.25 * 255)
    assert (result.record.heatmap.method, result.record.heatmap.threshold) == (model_name, 0.25)
    assert_record_matches_summary(result, directory)


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_model_file_keeps_its_spec_and_predictions(model_name, expected_arrays):
    path = f"models/{model_name}.safetensors"
    spec = load_model(path).spec.model_dump(mode="json")
    expected_spec = read_json("expected.json")["specs"][model_name]
    current_colours = {member.code: list(member.colour) for member in COLORECTAL_CLASSES}
    for member in expected_spec["classes"]["members"]:
        member["colour"] = current_colours.get(member["code"], member["colour"])
    assert {key: spec[key] for key in expected_spec} == expected_spec
    # The stored map gives the tissue that 0.4.0 scored, around a section of 256 × 192 px.
    tissue_map = load_result(RESULT_DIRECTORY)
    [heatmap] = cam(
        SLIDE_PATH, models=[path], device="cpu", precision="float", tissue_map=tissue_map
    )
    tissue_mask = heatmap.tissue_mask
    assert tissue_mask.sum() * heatmap.scores.grid.step**2 >= 256 * 192
    # Rounding differs between processors.
    np.testing.assert_allclose(
        heatmap.values[tissue_mask].astype(int), expected_arrays[model_name][tissue_mask], atol=1
    )


def test_model_file_keeps_its_atlas():
    atlas = load_model("models/tissue.safetensors").atlas
    np.testing.assert_array_equal(atlas.vectors, np.eye(3, 256))
    assert (atlas.classes.tolist(), atlas.limit.tolist()) == ([0, 1, 2], [0.25])


def test_corrections_load_from_result_and_store(expected_arrays, monkeypatch):
    monkeypatch.setenv("NAPARI_SRMA_CORRECTIONS", "store")
    result = load_result(RESULT_DIRECTORY)
    saved_corrections, slide_id = read_corrections(RESULT_DIRECTORY / "corrections.tif")
    assert slide_id == result.record.slide_id
    for corrections in (saved_corrections, Study.open_default().load_corrections(slide_id)):
        np.testing.assert_array_equal(corrections.values, expected_arrays["corrections"])
        assert corrections.grid == result.labels.grid
        assert corrections.painted_classes.codes == ["MUS"]


def test_measurement_outlines_load_from_store(monkeypatch):
    monkeypatch.setenv("NAPARI_SRMA_CORRECTIONS", "store")
    with open_slide(SLIDE_PATH) as slide:
        outlines = Study.open_default().load_outlines(slide.fingerprint)
    [region] = outlines.regions
    assert region.equals(shapely.box(40, 40, 100, 100))
    assert outlines.zones["tumour_bed"].equals(shapely.box(64, 64, 160, 192))
    assert outlines.field == pytest.approx((120, 130))


def test_record_loads_all_values():
    record = read_record(RESULT_DIRECTORY)
    assert record.model_dump(mode="json") == read_json(RESULT_DIRECTORY / "record.json")
    assert record.verify_files(RESULT_DIRECTORY)


def test_measurements_are_unchanged():
    """The tumour is too small for a default bed now, so it is given the bed that 0.4.0 found."""
    bed = shapely.box(64, 64, 192, 192)
    export_measurement(measure(RESULT_DIRECTORY, bed=bed), "current.json")
    current, expected = read_json("current.json"), read_json(RESULT_DIRECTORY / "measurements.json")
    expected["drawn"] = ["tumour_bed"]
    for zone in ("centre", "inner_margin", "outer_margin"):  # A margin now needs a thick wall.
        assert current["zones"].pop(zone).keys() == expected["zones"].pop(zone).keys()
    assert {key: current[key] for key in expected} == expected


def test_class_table_loads_and_scores_are_unchanged():
    matches = read_class_table(Path("classes.json"))
    assert matches == MATCHES
    evaluation = evaluate(
        "cohort/first", "truth/first.geojson", matches=matches, name="cohort/first"
    )
    export_scores([evaluation], "current.json")
    export_scores([evaluation], "current.csv")
    assert read_json("current.json") == read_json("scores.json") | {"skipped": 0}
    assert read_csv("current.csv") == read_csv("scores.csv")


def test_cohort_resumes_without_repeating_finished_slide():
    relocate_record(version("napari-srma"))
    files, [expected_row] = read_files(RESULT_DIRECTORY), read_rows("cohort/cohort.csv")
    modified_ns = (RESULT_DIRECTORY / "record.json").stat().st_mtime_ns
    pooled_scores = read_json("cohort/cohort-scores.json")

    assert cohort(SLIDE_PATH, "cohort", **COHORT_OPTIONS).scores == pooled_scores
    assert not cohort("slides", "cohort", **COHORT_OPTIONS).failed

    assert read_files(RESULT_DIRECTORY) == files
    assert (RESULT_DIRECTORY / "record.json").stat().st_mtime_ns == modified_ns
    existing_row, new_row = read_rows("cohort/cohort.csv")
    assert existing_row == dict.fromkeys(new_row, "") | expected_row
    assert list(new_row.values())[:3] == ["second", "second.tiff", "done"]


def test_cohort_rerun_after_upgrade_keeps_corrections_and_table(expected_arrays):
    relocate_record("0.3.0")  # Any version other than the installed one.
    shutil.copy("cohort/cohort.csv", "release.csv")
    # The bytes of overview.png depend on the plotting library's version and the platform.
    assert not cohort(SLIDE_PATH, "cohort", overwrite=True, **COHORT_OPTIONS).failed
    assert read_record(RESULT_DIRECTORY).settings["version"] == version("napari-srma")
    result = load_result(RESULT_DIRECTORY)
    labels = result.labels
    # This model has no background class, and 0.4.0 gave its classes to the glass around tissue.
    is_background = labels.values == labels.classes.get_label_value("BACK")
    assert is_background.any() and not is_background[4:-4, 4:-4].any()
    np.testing.assert_array_equal(
        labels.values[~is_background], expected_arrays["labels"][~is_background]
    )
    [expected_row], [row] = read_rows("release.csv"), read_rows("cohort/cohort.csv")
    # Heatmaps now leave out the glass, and this tumour is too small for a default bed.
    [heatmap] = cam(SLIDE_PATH, models=COHORT_OPTIONS["heatmaps"], tissue_map=result)
    is_marked = expected_arrays["pixelcam"][heatmap.tissue_mask] >= 0.5 * 255
    expected_row |= {"pixelcam_marked_share": is_marked.mean(), "bed_mm2": "0"}
    del expected_row["bed_stroma_share"], expected_row["macrodissection_tumour_share"]
    for column in ("pixelcam_marked_share", "pixelcam_confidence"):
        assert float(row.pop(column)) == pytest.approx(float(expected_row.pop(column)), abs=0.01)
    glass_mm2 = is_background.sum() * labels.grid.cell_mm2
    for column, change in (("STR_mm2", -glass_mm2), ("BACK_mm2", glass_mm2)):
        assert float(row.pop(column)) == pytest.approx(float(expected_row.pop(column)) + change)
    assert {column: row[column] for column in expected_row} == expected_row


def test_cohort_migrates_with_its_table_scores_and_stored_edits(expected_arrays, monkeypatch):
    table, scores = read_csv("cohort/cohort.csv"), read_json("cohort/cohort-scores.json")
    files = read_files(RESULT_DIRECTORY)
    study = Study("cohort")
    assert refresh_study(study, verify=True) == scores
    assert (read_csv("cohort/cohort.csv"), read_files(RESULT_DIRECTORY)) == (table, files)
    [row] = study.list_missing_slides()
    assert (row.name, row.status, row.is_edited) == ("first.tiff", "done", True)

    monkeypatch.setenv("NAPARI_SRMA_CORRECTIONS", "store")
    store_files = read_files(Path("store"))
    assert [row.slide_id for row in study.relink_slides(Path("slides"))] == [row.slide_id]
    refresh_study(study)
    np.testing.assert_array_equal(
        study.load_map(row.slide_id).labels.values, expected_arrays["labels"]
    )
    assert read_json(RESULT_DIRECTORY / "measurements.json")["drawn"] == ["tumour_bed"]
    [old_report] = RESULT_DIRECTORY.glob(".history/*/report.html")
    assert old_report.read_bytes() == files[RESULT_DIRECTORY / "report.html"]
    assert read_files(Path("store")) == store_files


def test_slide_that_was_counted_twice_migrates_to_one_row(expected_arrays):
    result = load_result(RESULT_DIRECTORY)
    save_results({Path("cohort/renamed"): result.apply_corrections(None)}, None, overwrite=False)
    with Path("cohort/cohort.csv").open("a", encoding="utf-8") as file:
        file.write("renamed,renamed.tiff,done\nbad,bad.svs,failed,/Jane Doe/bad.svs is damaged.\n")
    study = Study("cohort")
    refresh_study(study)
    assert [line[1:4] for line in read_csv("cohort/cohort.csv")[1:]] == [
        ["bad.svs", "failed", "bad.svs is damaged."],
        ["first.tiff", "done", ""],
    ]
    np.testing.assert_array_equal(
        study.load_map(result.record.slide_id).labels.values, expected_arrays["labels"]
    )


def test_result_without_a_fingerprint_is_linked_by_name_and_size(expected_arrays):
    summary = read_json(RESULT_DIRECTORY / "summary.json")
    slide_id = summary.pop("slide_id")
    (RESULT_DIRECTORY / "summary.json").write_text(json.dumps(summary))
    (RESULT_DIRECTORY / "corrections.tif").unlink()
    study = Study("cohort")
    study.add_slides([write_slide(Path("other/first.tiff"), 128), SLIDE_PATH])
    assert (len(study.list_rows()), study.get_row(slide_id).directory.name) == (2, "first")
    assert study.load_corrections(slide_id).painted_classes.codes == ["MUS"]
