import json
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import shapely
from support.builders import (
    write_darkness_model,
    write_localiser,
    write_slide,
)
from support.study import read_table_rows

from napari_srma import InputError, cohort, load_result, open_slide, save_result
from napari_srma.workflows.cohort import jobs


def read_directory_contents(output_directory):
    """Return the content of every path, except the index and history, with run times masked."""
    contents = {
        path.relative_to(output_directory).as_posix(): path.is_file() and path.read_bytes()
        for path in output_directory.rglob("*")
        if {".study", ".history"}.isdisjoint(path.parts)
    }
    for name in contents:
        if name.endswith("summary.json"):
            contents[name] = json.loads(contents[name]) | {"seconds": 0}
        elif name.endswith("record.json"):
            contents[name] = json.loads(contents[name])
            contents[name]["files"]["summary.json"] = 0
    return contents


def test_rerun_skips_only_current_results(slides, tmp_path, dark_model, segmented_names):
    def rerun_cohort(**options):
        segmented_names.clear()
        failed = cohort(slides, tmp_path / "out", **{"model": dark_model} | options).failed
        return "".join(name[0] for name in segmented_names), len(failed)

    assert [rerun_cohort(), rerun_cohort(), rerun_cohort(measure=True)] == [
        ("abc", 0),
        ("", 0),
        ("", 0),
    ]
    assert read_table_rows(tmp_path / "out")["a"]["stroma_category"] == "no valid field"
    (tmp_path / "out/a/annotations.geojson").unlink()
    (tmp_path / "out/b/record.json").write_text("{")
    assert rerun_cohort() == ("b", 0)
    assert (tmp_path / "out/a/annotations.geojson").exists()
    write_slide(slides / "c.tiff", 64)
    assert [rerun_cohort(), rerun_cohort(overwrite=True)] == [("c", 0), ("", 0)]
    assert rerun_cohort(smooth=False, overwrite=True) == ("abc", 0)
    other_model = write_darkness_model(tmp_path / dark_model.name, ("STR", "BACK"))
    assert rerun_cohort(smooth=False, overwrite=True, model=other_model) == ("abc", 0)
    assert str(tmp_path) not in (tmp_path / "out/a/record.json").read_text()


def test_corrections_appear_in_table_and_survive_model_change(slides, tmp_path, dark_model):
    output_directory = tmp_path / "out"
    cohort(slides, output_directory, model=dark_model)
    result, before = load_result(output_directory / "a"), read_table_rows(output_directory)["a"]
    result.labels.values[8:12, 6:8] = 0
    save_result(result, output_directory / "a", open_slide(slides / "a.tiff"), overwrite=True)
    assert not cohort(slides, output_directory, model=dark_model).failed
    after = read_table_rows(output_directory)["a"]
    assert (before["edited"], after["edited"]) == ("False", "True")
    assert float(before["TUM_mm2"]) - float(after["TUM_mm2"]) == pytest.approx(8 * 0.016**2)
    other_model = write_darkness_model(tmp_path / "other.safetensors", ("STR", "BACK"))
    assert (
        len(cohort(slides, output_directory, model=other_model).failed),
        read_table_rows(output_directory)["a"],
    ) == (3, after)
    cohort(slides, output_directory, model=other_model, overwrite=True)
    assert not load_result(output_directory / "a").labels.values[8:12, 6:8].any()


def test_slides_with_equal_names_keep_separate_directories(
    slides, tmp_path, dark_model, segmented_names
):
    write_slide(tmp_path / "later/a.tiff", 320)
    options = {"out": tmp_path / "out", "model": dark_model, "overwrite": True}
    first = cohort(slides, **options).outcomes[0].directory
    [second] = [outcome.directory for outcome in cohort(tmp_path / "later", **options).outcomes]
    assert (first.name, second.name[:2]) == ("a", "a-")
    assert (
        load_result(first).labels.compute_tissue_mm2()
        < load_result(second).labels.compute_tissue_mm2()
    )
    segmented_names.clear()
    outcomes = cohort([slides, tmp_path / "later"], **options).outcomes
    assert ([outcomes[0].directory, outcomes[-1].directory], segmented_names) == (
        [first, second],
        [],
    )


def test_failure_is_isolated_and_logged_with_its_traceback(
    slides, tmp_path, dark_model, monkeypatch
):
    segment = jobs.segment

    def fail_on_first_slide(slide, *args, **kwargs):
        if slide.name == "a.tiff":
            raise ZeroDivisionError
        return segment(slide, *args, **kwargs)

    monkeypatch.setattr(jobs, "segment", fail_on_first_slide)
    (slides / "b.tiff").write_bytes(b"II*\0")
    cohort(slides, tmp_path / "out", model=dark_model)
    row_a, row_b, row_c = read_table_rows(tmp_path / "out").values()
    assert "ZeroDivisionError" in row_a["reason"]
    assert "b.tiff" in row_b["reason"]
    assert row_c["status"] == "done"
    log = (tmp_path / "out/cohort.log").read_text("utf-8")
    assert "in fail_on_first_slide" in log
    assert "b.tiff failed" in log
    assert "c.tiff" not in log
    table = (tmp_path / "out/cohort.csv").read_text("utf-8-sig")
    assert "Traceback" not in table
    assert __file__ in log
    assert __file__ not in table


def test_ground_truth_is_matched_by_name_and_pooled(run_cli, slides, tmp_path, dark_model):
    def write_annotations(name, tumour, background):
        boxes = {"Tumor": shapely.box(*tumour), "glass": shapely.box(*background)}
        features = [
            {"geometry": box.__geo_interface__, "properties": {"name": label}}
            for label, box in boxes.items()
        ]
        (truth / name).write_text(json.dumps(features))

    truth = tmp_path / "truth"
    truth.mkdir()
    write_annotations("A.geojson", (96, 96, 160, 160), (384, 96, 448, 160))
    write_annotations("b.tiff.json", (384, 96, 448, 160), (384, 192, 512, 256))
    heatmap_model = write_localiser(tmp_path / "heat.safetensors", "gradcampp")
    options = "--out", tmp_path / "out", "--model", dark_model, "--truth", truth
    run = run_cli("segment", slides, *options, "--heatmap", heatmap_model, "--measure")
    assert (run.status, "accuracy: 0.8" in run.out) == (0, True)
    row_a, row_b, row_c = read_table_rows(tmp_path / "out").values()
    assert (row_a["accuracy"], row_b["accuracy"], row_c["not_scored"]) == (
        "1.0",
        "0.666667",
        "No ground truth has its name.",
    )
    scores = json.loads((tmp_path / "out/cohort-scores.json").read_text())
    assert scores["confusion"] == {"BACK": {"BACK": 48}, "TUM": {"BACK": 16, "TUM": 16}}
    assert "heat_marked_share" in row_a
    assert {"report.html", "heatmaps"} < {path.name for path in (tmp_path / "out/a").iterdir()}
    shutil.copy(truth / "A.geojson", truth / "a_mask.xml")
    run_cli("segment", slides, *options)
    assert "ambiguous" in read_table_rows(tmp_path / "out")["a"]["not_scored"]
    with pytest.raises(InputError, match="named after a slide"):
        cohort(slides, tmp_path / "out", truth=slides)
    link = tmp_path / "b.tiff"
    link.symlink_to(slides / "a.tiff")
    assert cohort(link, tmp_path / "linked", model=dark_model, truth=truth).scores["slides"] == 1


KILL_ON_RENAME_SCRIPT = """
import itertools, os, sys
from pathlib import Path
from napari_srma.cli.main import main

original_replace, call_counter = os.replace, itertools.count(1)
def replace_or_exit(source, target):
    if Path(target).name == sys.argv[1] and next(call_counter) == int(sys.argv[2]):
        os._exit(9)
    original_replace(source, target)
os.replace = os.rename = replace_or_exit
main(sys.argv[3:])
"""


def test_killed_run_resumes_to_identical_files(run_cli, slides, tmp_path, dark_model):
    def build_command(output_directory, *extra_options):
        options = "--out", tmp_path / output_directory, "--model", dark_model, "--measure"
        return ["segment", slides, *options, *extra_options]

    def run_until_killed(*arguments):
        process = subprocess.run(
            [sys.executable, "-c", KILL_ON_RENAME_SCRIPT, *arguments], capture_output=True
        )
        assert process.returncode == 9

    assert run_cli(*build_command("uninterrupted")).status == 0
    for kill_point in [("b", "1"), ("cohort.csv", "2"), ("record.json", "1")]:
        run_until_killed(*kill_point, *build_command("out"))
    assert run_cli(*build_command("out")).status == 0
    assert read_directory_contents(tmp_path / "out") == read_directory_contents(
        tmp_path / "uninterrupted"
    )

    # Killed while replacing a result whose old record still exists.
    run_until_killed("labels.ome.tif", "2", *build_command("out", "--no-smooth", "--overwrite"))
    with pytest.raises(InputError, match="not a saved result"):
        load_result(tmp_path / "out/b")
    assert run_cli(*build_command("out", "--overwrite")).status == 0
    assert read_directory_contents(tmp_path / "out") == read_directory_contents(
        tmp_path / "uninterrupted"
    )


def test_local_cluster_survives_failures_and_binds_to_loopback(slides, tmp_path, dark_model):
    (slides / "damaged.tiff").write_bytes(b"II*\0")
    output_directory, listening_addresses, killed_workers, test_process = (
        tmp_path / "out",
        set(),
        [],
        psutil.Process(),
    )
    before = {connection.laddr for connection in test_process.net_connections()}
    finished_event = threading.Event()

    def kill_busy_worker():
        while not killed_workers and not finished_event.is_set():
            for worker in (
                test_process.children() if any(output_directory.glob(".running-*")) else ()
            ):
                if any(Path(file.path).parent == slides for file in worker.open_files()):
                    sockets = [
                        connection
                        for process in (test_process, *test_process.children())
                        for connection in process.net_connections()
                    ]
                    listening_addresses.update(
                        connection.laddr for connection in sockets if connection.status == "LISTEN"
                    )
                    killed_workers.append(worker.kill())
                    break
            time.sleep(0.01)

    environment = dict(os.environ)
    kill_thread = threading.Thread(target=kill_busy_worker)
    kill_thread.start()
    try:
        result = cohort(slides, output_directory, model=dark_model, workers=2, device="cpu")
    finally:
        finished_event.set()
        kill_thread.join()
    assert (len(killed_workers), dict(os.environ)) == (1, environment)
    assert [outcome.slide.name for outcome in result.failed] == ["damaged.tiff"]
    assert "in process_slide" in (output_directory / "cohort.log").read_text("utf-8")
    assert {address.ip for address in listening_addresses - before} == {"127.0.0.1"}
    cohort(slides, tmp_path / "uninterrupted", model=dark_model, device="cpu")
    for directory in (output_directory, tmp_path / "uninterrupted"):
        (directory / "cohort.log").unlink()  # It has timestamps.
    assert read_directory_contents(output_directory) == read_directory_contents(
        tmp_path / "uninterrupted"
    )


def test_cohort_runs_on_an_existing_scheduler(run_cli, slides, tmp_path, dark_model):
    from distributed import LocalCluster

    options = "--out", tmp_path / "out", "--model", dark_model, "--scheduler"
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **loopback) as cluster:
        assert run_cli("segment", slides, *options, cluster.scheduler_address).status == 0
        assert len(cluster.workers[0].state.log) > 0
    assert [row["status"] for row in read_table_rows(tmp_path / "out").values()] == ["done"] * 3
    assert "Cannot reach" in run_cli("segment", slides, *options, "nonsense://x").err
