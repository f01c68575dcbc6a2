import csv
import json

import numpy as np
import pytest
import shapely
import tifffile
from support.builders import (
    corrupt_tile,
    make_background,
    make_texture,
    write_localiser,
    write_tiff,
)

from napari_srma import InputError, cam, evaluate, load_result, segment
from napari_srma.core.classes import ClassSet
from napari_srma.core.label_sets import get_label_codes

METHODS = ["deepmil", "gradcampp", "tscam", "pixelcam", "unet"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("localisers")
    return {name: write_localiser(directory / f"{name}.safetensors", name) for name in METHODS}


@pytest.mark.parametrize("method", METHODS)
def test_heatmap_is_independent_of_tiles_and_region(method, models):
    rgb, options = make_texture(330, 410), {"models": [models[method]], "mpp": 2}
    [slide_heatmap], [tiled_heatmap] = cam(rgb, **options), cam(rgb, tile_px=136, **options)
    [region_heatmap] = cam(rgb, region=shapely.box(130, 90, 270, 200), **options)
    assert slide_heatmap.values.std() > 1
    assert np.abs(slide_heatmap.values.astype(int) - tiled_heatmap.values).max() <= 1
    assert (
        np.abs(slide_heatmap.values.astype(int) - region_heatmap.values)[
            region_heatmap.tissue_mask & slide_heatmap.tissue_mask
        ].max()
        <= 1
    )
    assert not region_heatmap.values[~region_heatmap.region_mask].any()


@pytest.mark.parametrize("method", METHODS[:4])
def test_heat_is_bounded_by_local_probability(method, models):
    benign, malignant = (
        cam(make_texture(200, 200), models=[models[method]], mpp=2, target=name)[0]
        for name in ("benign", "malignant")
    )
    assert (malignant.values <= malignant.probability).all()
    total = benign.probability.astype(int) + malignant.probability
    assert np.abs(total - 255)[benign.tissue_mask].max() <= 1


def test_gradcampp_localises_a_dense_models_tumour(marker_slide_path, dark_model):
    [heatmap] = cam(marker_slide_path, models=[dark_model])
    mask = heatmap.thresholded(0.5).labels
    rows, columns = np.nonzero(mask.values == mask.classes.get_label_value("TUM"))
    box = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) * mask.grid.step
    assert box == pytest.approx((320, 160, 800, 960), abs=16)
    assert (heatmap.method, heatmap.verdict.found) == ("gradcampp", True)
    assert heatmap.marked_share(0.5) == pytest.approx(mask.compute_tissue_fractions()["TUM"])


def test_verdict_detects_small_tumour_in_benign_tissue(dark_model):
    rgb = np.full((1500, 1500, 3), (225, 150, 200), np.uint8)
    assert not cam(rgb, models=[dark_model], mpp=2)[0].verdict.found
    rgb[600:850, 600:850] = make_texture(250, 250)
    [heatmap] = cam(rgb, models=[dark_model], mpp=2)
    assert heatmap.verdict.found
    assert heatmap.marked_share(0.5) == pytest.approx(1 / 36, abs=0.005)


def test_difference_aligns_models_of_different_resolution(marker_slide_path, dark_model, tmp_path):
    finer = write_localiser(tmp_path / "finer.safetensors", "pixelcam", mpp=1)
    coarse, fine = cam(marker_slide_path, models=[dark_model, finer])
    expected = (coarse.values.astype(int) - fine.values[1::2, 1::2]) / 255
    assert coarse.difference(fine) == pytest.approx(expected, abs=1e-6)
    assert set(np.unique(coarse.difference(fine, 0.5))) <= {-1, 0, 1}
    assert not coarse.difference(coarse, 0.5).any()


def test_single_model_result_is_saved_and_can_be_evaluated(
    run_cli, marker_slide_path, dark_model, tmp_path
):
    assert run_cli("cam", marker_slide_path, "--out", tmp_path, "--model", dark_model).status == 0
    directory = tmp_path / "marker"
    summary = json.loads((directory / "summary.json").read_text())
    assert list(summary["area_mm2"]) == ["TUM", "not TUM", "BACK"]
    assert summary["heatmap"]["verdict"]["found"]
    heat = tifffile.imread(directory / "heatmap.ome.tif")
    assert np.array_equal(heat >= 128, load_result(directory).labels.values == 1)
    boxes = {"Tumor": shapely.box(340, 180, 460, 900), "Muscle": shapely.box(900, 100, 1400, 700)}
    features = [
        {"geometry": geometry.__geo_interface__, "properties": {"name": name}}
        for name, geometry in boxes.items()
    ]
    (tmp_path / "truth.json").write_text(json.dumps(features))
    scores = evaluate(directory, tmp_path / "truth.json").pooled_scores.get_summary_metrics()
    assert (scores["pxap"], scores["accuracy"]) == (1, 1)
    segment(marker_slide_path, directory, model=dark_model, overwrite=True)
    assert not (directory / "heatmap.ome.tif").exists()


def test_multiple_models_are_saved_in_separate_directories_all_or_nothing(
    run_cli, marker_slide_path, models, tmp_path
):
    same_name_model = write_localiser(tmp_path / "Deepmil.safetensors", "gradcampp")
    command = [
        "cam",
        marker_slide_path,
        "--out",
        tmp_path,
        "--model",
        same_name_model,
        "--model",
        models["deepmil"],
    ]
    assert run_cli(*command).status == run_cli(*command).status == 0
    directory = tmp_path / "marker"
    assert {path.name for path in directory.iterdir()} == {
        "Deepmil",
        "deepmil-2",
        "comparison.png",
        "record.json",
    }
    truth = directory / "Deepmil/labels.ome.tif"
    assert len(json.loads(run_cli("evaluate", directory, "--truth", truth, "--json").out)) == 2
    (directory / "Deepmil").rename(tmp_path / "moved")
    assert run_cli(*command, "--threshold", 0.2).status == 2
    assert not (directory / "Deepmil").exists()


def test_cohort_table_has_one_row_per_slide(run_cli, marker_slide_path, dark_model, tmp_path):
    empty_slide = write_tiff(tmp_path / "empty.tiff", make_background(600, 600))
    options = "--out", tmp_path / "o", "--model", dark_model
    assert run_cli("cam", empty_slide, marker_slide_path, *options).status == 1
    rows = list(csv.DictReader((tmp_path / "o/cohort.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["status"], row["dark_found"]) for row in rows] == [
        ("failed", ""),
        ("done", "True"),
    ]


def test_corrupt_tile_is_excluded_from_analysis(tmp_path, dark_model):
    path = write_tiff(tmp_path / "s.tiff", make_texture(1024, 1024), mpp=2)
    corrupt_tile(path, 5)
    [heatmap] = cam(path, models=[dark_model])
    assert heatmap.record.unreadable_tiles == ((256, 256, 512, 512),)
    assert not heatmap.thresholded(0.5).labels.values[32:64, 32:64].any()


def test_invalid_model_or_target_is_rejected(marker_slide_path, models, tmp_path):
    model_without_mpp = write_localiser(tmp_path / "u.safetensors", "pixelcam", mpp=None)
    with pytest.raises(InputError, match="unknown resolution"):
        cam(marker_slide_path, models=[model_without_mpp])
    assert (
        cam(marker_slide_path, models=[model_without_mpp], model_mpp=3)[0].scores.grid.cell_um == 24
    )
    with pytest.raises(InputError, match="Choose from benign, TUM"):
        cam(marker_slide_path, models=[models["tscam"]], target="mucin")
    with pytest.raises(InputError, match="makes heatmaps"):
        segment(marker_slide_path, model=models["tscam"])


def test_other_tissue_maps_to_benign_only_for_tumour_models():
    binary = ClassSet.from_names(["benign", "malignant"])
    assert [get_label_codes(label, binary) for label in ("Muscle", "05_DEBRIS")] == [{"benign"}] * 2
    assert get_label_codes("TUM+STR", binary) == {"benign", "TUM"}
    for label, classes in {"Wall": binary, "Muscle": ClassSet.from_names(["G2", "not G2"])}.items():
        with pytest.raises(InputError):
            get_label_codes(label, classes)
