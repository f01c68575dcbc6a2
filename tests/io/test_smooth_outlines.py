import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from support.builders import make_segmentation

from napari_srma import InputError, evaluate, export, save_result
from napari_srma.core.geometry import rasterise_geometry
from napari_srma.core.grid import Grid
from napari_srma.io.annotations.reader import read_outlines
from napari_srma.io.exports.geojson import trace_smooth_polygons


@given(
    arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=9), elements=st.integers(1, 3))
)
def test_smooth_outlines_tile_the_map_and_keep_each_cell_centre(values):
    polygons = trace_smooth_polygons(values)
    assert shapely.is_valid(list(polygons.values())).all()
    assert sum(polygon.area for polygon in polygons.values()) == pytest.approx(values.size)
    for value, polygon in polygons.items():
        mask = rasterise_geometry(polygon, Grid(0, 0, 1, values.shape))
        assert np.array_equal(mask, values == value)


def test_smoothed_disc_has_the_area_and_perimeter_of_a_circle():
    values = (np.hypot(*np.mgrid[-20:21, -20:21]) < 15.3).astype(np.uint8)
    disc = trace_smooth_polygons(values)[1]
    assert disc.area == pytest.approx(values.sum(), rel=0.01)
    assert disc.length == pytest.approx(2 * np.pi * 15.3, rel=0.02)


def test_qupath_names_read_back_as_the_same_classes(tmp_path, run_cli):
    result = make_segmentation(np.arange(1, 11).repeat(3).reshape(5, 6))
    save_result(result, tmp_path / "result")
    path = tmp_path / "map.geojson"
    run_cli("export", tmp_path / "result", "--out", path, "--qupath-names", "--smooth")
    names = read_outlines(path).names
    assert names[:5] == ["Tumor", "Stroma", "Complex stroma", "Immune cells", "Necrosis"]
    evaluation = evaluate(result, path)
    assert list(evaluation.matches.values()) == result.labels.classes.codes
    assert evaluation.pooled_scores.confusion.accuracy == 1
    with pytest.raises(InputError, match="only to outlines"):
        export(result, tmp_path / "map.png", smooth=True)
