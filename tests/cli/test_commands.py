import csv
import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import shapely
import tifffile
import torch
from PIL import Image
from support.builders import (
    corrupt_tile,
    make_background,
    make_marker_image,
    make_texture,
    write_slide,
    write_tiff,
)

from napari_srma import segment
from napari_srma.inference.predictors.dense import DensePredictor


def read_summary(directory):
    return json.loads((directory / "summary.json").read_text("utf-8"))


def test_segment_writes_documented_files_and_matches_api(run_cli, tmp_path):
    (tmp_path / "Müller 病理").mkdir()
    slide = write_tiff(tmp_path / "Müller 病理/a.b.svs", make_texture(400, 600))
    assert run_cli("segment", slide, "--out", tmp_path / "résultats").status == 0
    directory = tmp_path / "résultats/a.b"
    expected = {"labels.ome.tif", "annotations.geojson", "overview.png", "areas.csv", "labels.png"}
    assert expected < {path.name for path in directory.iterdir()}
    assert {"mpp", "model", "device", "seconds", "format_version"} < set(read_summary(directory))
    expected_mm2 = {code: round(area, 6) for code, area in segment(slide).labels.area_mm2().items()}
    assert read_summary(directory)["area_mm2"] == expected_mm2
    assert str(tmp_path) not in (directory / "summary.json").read_text("utf-8")


def test_different_result_requires_overwrite(run_cli, marker_slide_path, tmp_path, dark_model):
    command = ["segment", marker_slide_path, "--out", tmp_path / "out", "--model", dark_model]
    assert [run_cli(*command).status, run_cli(*command).status] == [0, 0]
    rejected_run = run_cli(*command, "--mpp", 0.9)
    assert (rejected_run.status, read_summary(tmp_path / "out/marker")["mpp"]) == (2, 1)
    assert "--overwrite" in rejected_run.err
    assert run_cli(*command, "--mpp", 0.9, "--overwrite").status == 0
    assert read_summary(tmp_path / "out/marker")["mpp"] == 0.9


@pytest.mark.parametrize("is_file", [False, True])
def test_roi_restricts_the_analysed_area(run_cli, marker_slide_path, tmp_path, dark_model, is_file):
    (tmp_path / "roi.geojson").write_text(shapely.to_geojson(shapely.box(160, 320, 640, 480)))
    roi = tmp_path / "roi.geojson" if is_file else "160,320,480,160"
    run_cli("segment", marker_slide_path, "--out", tmp_path, "--model", dark_model, "--roi", roi)
    assert read_summary(tmp_path / "marker")["area_mm2"] == pytest.approx(
        {"TUM": 0.0256, "BACK": 0.0512}
    )


def write_truncated_tiff(path):
    write_tiff(path, make_texture(700, 700))
    path.write_bytes(path.read_bytes()[:-20000])


def write_truncated_jpeg(path):
    Image.fromarray(make_texture(300, 300)).save(path, "JPEG")
    path.write_bytes(path.read_bytes()[:3000])


def write_fluorescence_image(path):
    write_tiff(path, np.where(make_marker_image() < 200, (10, 200, 30), 0).astype(np.uint8))


def write_five_channel_image(path):
    tifffile.imwrite(path, np.ones((5, 64, 64), np.uint16), ome=True, metadata={"axes": "CYX"})


INVALID_SLIDE_WRITERS = {
    "not an image": lambda path: path.write_text("Dear colleague"),
    "not an image ": lambda path: path.touch(),
    "No such file": lambda path: None,
    "truncated": write_truncated_tiff,
    "truncated or damaged": write_truncated_jpeg,
    "or damaged": lambda path: path.write_bytes(b"II*\0\xff\xff\0\0"),
    "fluorescence": write_fluorescence_image,
    "5 channels": write_five_channel_image,
    "too coarse": lambda path: write_tiff(path, make_texture(300, 300), mpp=8),
    "--mpp": lambda path: write_tiff(path, make_texture(300, 300), mpp=None),
    "No tissue": lambda path: write_tiff(path, make_background(600, 600)),
}


@pytest.mark.parametrize("cause", INVALID_SLIDE_WRITERS)
def test_invalid_slide_prints_one_error_line(run_cli, tmp_path, cause):
    INVALID_SLIDE_WRITERS[cause](tmp_path / "bad.svs")
    run = run_cli("segment", tmp_path / "bad.svs", "--out", tmp_path / "out")
    assert (run.status, run.err.count("\n")) == (2, 1)
    assert cause.strip() in run.err
    assert "bad.svs" in run.err
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("--roi", "1200,0,300,300", "No tissue"),
        ("--roi", "9000,9000,50,50", "outside"),
        ("--roi", "1,2,3", "X,Y,W,H"),
        ("--mpp", "nan", "mpp"),
        ("--device", "cuda:9", "not available"),
        ("--model", "lung", "colorectal"),
    ],
)
def test_invalid_option_is_rejected(run_cli, marker_slide_path, tmp_path, option, value, cause):
    run = run_cli("segment", marker_slide_path, "--out", tmp_path / "out", option, value)
    assert run.status == 2
    assert cause in run.err


def test_unwritable_output_directory_is_rejected(run_cli, marker_slide_path):
    run = run_cli("segment", marker_slide_path, "--out", marker_slide_path / "out")
    assert run.status == 2
    assert "Cannot write" in run.err


def test_checkpoint_with_pickled_code_is_rejected(run_cli, marker_slide_path, tmp_path):
    torch.save({"network": torch.nn.Linear(1, 1)}, tmp_path / "model.pth")
    run = run_cli(
        "segment", marker_slide_path, "--out", tmp_path, "--model", tmp_path / "model.pth"
    )
    assert run.status == 2
    assert "Code is never loaded" in run.err


def test_corrupt_tile_is_reported(run_cli, tmp_path, dark_model):
    corrupt_tile(write_tiff(tmp_path / "a.tif", make_texture(768, 768)), 4)
    run = run_cli("segment", tmp_path / "a.tif", "--out", tmp_path, "--model", dark_model)
    assert run.status == 0
    assert "not analysed" in run.err
    assert sum(read_summary(tmp_path / "a")["area_mm2"].values()) == pytest.approx(8 * 0.256**2)


def test_cohort_continues_after_failure_and_separates_equal_names(
    run_cli, marker_slide_path, tmp_path, dark_model
):
    (tmp_path / "more").mkdir()
    write_slide(tmp_path / "more/marker.tiff", 128)
    (tmp_path / "more/=bad.svs").write_text("no")
    output_directory = tmp_path / "out"
    options = "--out", output_directory, "--model", dark_model
    assert run_cli("segment", tmp_path / "more", marker_slide_path, *options).status == 1
    with (output_directory / "cohort.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [(row["slide"], row["status"]) for row in rows] == [
        ("'=bad.svs", "failed"),
        *[("marker.tiff", "done")] * 2,
    ]
    assert len(list(output_directory.glob("*/summary.json"))) == 2


def test_info_describes_slide_model_and_system(run_cli, marker_slide_path):
    assert json.loads(run_cli("info", marker_slide_path, "--json").out)["mpp"] == 1
    assert json.loads(run_cli("info", "colorectal", "--json").out)["cell_um"] <= 16
    assert "colorectal" in run_cli("info").out


@pytest.mark.parametrize(
    "code",
    [
        "from napari_srma.cli.main import main; main(['--help'])",
        "from napari_srma.cli.main import main; main(['info', sys.argv[1]])",
    ],
)
def test_help_and_info_import_no_torch(marker_slide_path, code):
    block_torch = "import sys; sys.modules['torch'] = None; "
    assert (
        subprocess.run([sys.executable, "-c", block_torch + code, marker_slide_path]).returncode
        == 0
    )


def test_segment_imports_no_napari_or_qt(tmp_path):
    slide = write_tiff(tmp_path / "slide.tiff", make_texture(400, 600))
    code = "import sys; sys.modules.update(napari=None, qtpy=None); import napari_srma.__main__"
    command = [sys.executable, "-c", code, "segment", slide, "--out", tmp_path / "out"]
    assert subprocess.run(command).returncode == 0


def test_gpu_out_of_memory_names_the_device_option(
    run_cli, marker_slide_path, tmp_path, monkeypatch
):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(DensePredictor, "predict_and_describe", raise_out_of_memory)
    run = run_cli("segment", marker_slide_path, "--out", tmp_path)
    assert run.status == 2
    assert "--device cpu" in run.err


def test_study_directory_is_passed_to_the_window(run_cli, tmp_path, monkeypatch):
    calls = []
    launcher = SimpleNamespace(run_application=lambda *arguments: calls.append(arguments))
    monkeypatch.setitem(sys.modules, "napari_srma.gui.plugin.launch", launcher)
    monkeypatch.setenv("QT_QPA_PLATFORM", "offscreen")
    assert run_cli(tmp_path).status == 0
    assert calls == [([tmp_path], None, False)]
