import csv
import errno
import json

import numpy as np
import pytest
import shapely
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from support.builders import make_segmentation

from napari_srma import InputError, ResultExistsError, export, load_result, save_result
from napari_srma.core.classes import COLORECTAL_CLASSES, ClassSet
from napari_srma.io.exports import geojson

label_arrays = arrays(
    np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=9), elements=st.integers(0, 3)
)


def read_features(path):
    return json.loads(path.read_text("utf-8"), parse_constant=pytest.fail)["features"]


def read_directory_contents(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.*")}


@given(label_arrays, st.floats(0.2, 2.4))
def test_outlines_are_valid_after_rounding_and_exact(tmp_path_factory, values, mpp):
    result, path = make_segmentation(values, mpp), tmp_path_factory.mktemp("x") / "a.geojson"
    export(result, path)
    rasterised = np.zeros_like(values)
    for feature in read_features(path):
        geometry = shapely.geometry.shape(feature["geometry"])
        assert geometry.geom_type == "MultiPolygon"
        assert geometry.is_valid
        assert (
            shapely.get_coordinates(geometry).round(2) == shapely.get_coordinates(geometry)
        ).all()
        mask = shapely.contains_xy(geometry, *result.labels.grid.get_cell_centres())
        rasterised[mask] += COLORECTAL_CLASSES.get_label_value(
            feature["properties"]["classification"]["name"]
        )
    assert (rasterised == values).all()


def test_outlines_follow_qupaths_rules(tmp_path):
    export(make_segmentation([[0, 1, 0], [0, 0, 1]]), tmp_path / "a.geojson")
    [feature] = read_features(tmp_path / "a.geojson")
    assert feature["properties"] == {
        "objectType": "annotation",
        "name": "Tumour epithelium",
        "classification": {"name": "TUM", "color": [225, 10, 0]},
        "measurements": {"Area mm2": 0.000512},
    }


@pytest.mark.parametrize(
    ("uncropped", "bounds"), [(False, (32, 0, 64, 32)), (True, (1032, 3000, 1064, 3032))]
)
def test_outline_origin_is_scanned_area_unless_uncropped(tmp_path, uncropped, bounds):
    export(
        make_segmentation([[0, 1]], scan_offset=(1000, 3000)),
        tmp_path / "a.geojson",
        uncropped=uncropped,
    )
    assert shapely.from_geojson((tmp_path / "a.geojson").read_text()).bounds == bounds


def test_checkerboard_is_traced_in_bounded_tiles(tmp_path, monkeypatch):
    monkeypatch.setattr(geojson, "_MAX_EDGES", 2000)
    export(make_segmentation(np.indices((100, 100)).sum(0) % 2 + 1), tmp_path / "a.geojson")
    geometries = [
        shapely.geometry.shape(feature["geometry"])
        for feature in read_features(tmp_path / "a.geojson")
    ]
    assert max(len(geometry.geoms) for geometry in geometries) <= 500
    assert sum(geometry.area for geometry in geometries) == 3200**2


def test_masks_store_labels_resolution_and_names(tmp_path):
    rng = np.random.default_rng(0)
    values = rng.integers(0, 11, (24, 28)).repeat(25, axis=0).repeat(25, axis=1)
    values[:30, -30:] = rng.integers(0, 11, (30, 30))
    save_result(make_segmentation(values), tmp_path / "r")
    with tifffile.TiffFile(tmp_path / "r/labels.ome.tif") as tiff:
        assert (tiff.asarray() == values).all()
        assert [level.shape for level in tiff.series[0].levels] == [
            (600, 700),
            (300, 350),
            (150, 175),
        ]
        image = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]
    assert image["Pixels"]["PhysicalSizeX"] == 16
    assert json.loads(image["Description"])["classes"]["1"] == "TUM"
    with Image.open(tmp_path / "r/labels.png") as png:
        assert (np.asarray(png) == values).all()


def test_class_names_are_escaped(tmp_path):
    names = ["=1+1", '<b>&"é病']
    result = make_segmentation([[1, 2]], classes=ClassSet.from_names(names).with_background())
    save_result(result, tmp_path / "r")
    with (tmp_path / "r/areas.csv").open(encoding="utf-8-sig") as file:
        assert [row["code"] for row in csv.DictReader(file)] == ["'=1+1", names[1], "BACK"]
    with tifffile.TiffFile(tmp_path / "r/scores.ome.tif") as tiff:
        channels = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]["Channel"]
    assert [channel["Name"] for channel in channels[:2]] == names
    assert load_result(tmp_path / "r").labels.classes == result.labels.classes


def test_a_map_without_tissue_exports_no_nan(tmp_path):
    save_result(make_segmentation([[10, 0]]), tmp_path / "r")
    assert "nan" not in (tmp_path / "r/areas.csv").read_text("utf-8-sig").lower()
    assert len(read_features(tmp_path / "r/annotations.geojson")) == 1


@pytest.mark.parametrize("values", [[[1, 2], [3, 0]], [[1]], [[1, 2, 3]], [[1], [2], [3]]])
def test_a_saved_result_reopens_with_its_corrections(tmp_path, values):
    result = make_segmentation(values)
    result.labels.values[0, 0] = 5
    save_result(result, tmp_path / "r")
    reopened = load_result(tmp_path / "r/summary.json")
    assert (reopened.labels.values == result.labels.values).all()
    assert (reopened.predicted == values).all()
    assert (reopened.scores.values == result.scores.values).all()
    assert (reopened.record, reopened.labels.grid) == (result.record, result.labels.grid)
    assert reopened.is_edited


def test_newer_format_version_is_rejected(tmp_path):
    save_result(make_segmentation([[1]]), tmp_path / "r")
    summary = tmp_path / "r/summary.json"
    summary.write_text(json.dumps(json.loads(summary.read_text()) | {"format_version": 2}))
    with pytest.raises(InputError, match="newer napari-srma"):
        load_result(tmp_path / "r")


def test_only_different_result_requires_overwrite(tmp_path):
    save_result(make_segmentation([[1, 2]], seconds=1), tmp_path / "r")
    (tmp_path / "r/notes.txt").write_text("mine")
    save_result(make_segmentation([[1, 2]], seconds=2), tmp_path / "r")
    before = read_directory_contents(tmp_path)
    with pytest.raises(ResultExistsError):
        save_result(make_segmentation([[2, 1]]), tmp_path / "r")
    with pytest.raises(ResultExistsError):
        export(make_segmentation([[2, 1]]), tmp_path / "r/labels.png")
    assert read_directory_contents(tmp_path) == before
    save_result(make_segmentation([[2, 1]]), tmp_path / "r", overwrite=True)
    assert load_result(tmp_path / "r").labels.values.tolist() == [[2, 1]]
    assert (tmp_path / "r/notes.txt").read_text() == "mine"


def test_full_disk_leaves_previous_result_intact(tmp_path, monkeypatch):
    save_result(make_segmentation([[1, 2]]), tmp_path / "r")
    before = read_directory_contents(tmp_path)

    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(InputError, match="No space left"):
        save_result(make_segmentation([[2, 1]]), tmp_path / "r", overwrite=True)
    assert read_directory_contents(tmp_path) == before
