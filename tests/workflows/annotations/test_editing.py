import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from shapely import box

from napari_srma.core.geometry import rasterise_geometry
from napari_srma.core.grid import Grid
from napari_srma.core.slide_frame import CoordinateOrigin, SlideFrame
from napari_srma.io.annotations.drawn import Annotations
from napari_srma.io.annotations.outlines import Region
from napari_srma.io.annotations.reader import read_outlines
from napari_srma.io.exports.segmentation import export_annotations
from napari_srma.workflows.annotations.editing import paint_region, relabel_region, snap_regions

GRID = Grid(0.0137, 0.0291, 1, (40, 40))
FRAME = SlideFrame(slide="slide", slide_size=(40, 40))
NESTED_REGIONS = (
    Region("Tumor", box(0, 0, 30, 30)),
    Region("Stroma", box(5, 5, 25, 25)),
    Region("Tumor", box(10, 10, 15, 15)),
)
boxes = st.builds(
    lambda x, y, width, height: box(x, y, x + width, y + height),
    *[st.integers(0, 20)] * 2,
    *[st.integers(1, 20)] * 2,
)


def rasterise_names(regions):
    if not regions:
        return np.full(GRID.shape, "")
    truth = Annotations(regions).to_outlines().sample_on_grid(FRAME, GRID, None)
    return np.array(["", *truth.names])[truth.values]


@given(
    st.lists(st.builds(Region, st.sampled_from("ABC"), boxes), max_size=6),
    st.lists(st.tuples(boxes, st.sampled_from(["A", "B", None])), min_size=1, max_size=3),
)
def test_stroke_changes_only_the_area_under_it(regions, strokes):
    regions = tuple(regions)
    for geometry, name in strokes:
        expected = np.where(
            rasterise_geometry(geometry, GRID), name or "", rasterise_names(regions)
        )
        regions = paint_region(regions, geometry, name)
        assert np.array_equal(rasterise_names(regions), expected)


def test_outline_preserves_the_regions_that_it_encloses():
    regions = Region("Stroma", box(5, 5, 10, 10)), Region("Stroma", box(15, 5, 30, 10))
    regions = paint_region(regions, box(0, 0, 20, 20), "Tumor", keeps_enclosed=True)
    assert rasterise_names(regions)[7, [2, 7, 17, 25]].tolist() == ["Tumor", "Stroma"] * 2


def test_click_edits_the_innermost_region():
    assert relabel_region(NESTED_REGIONS, (12, 12), None) == NESTED_REGIONS[:2]
    assert relabel_region(NESTED_REGIONS, (7, 7), "Mucin")[1] == Region("Mucin", box(5, 5, 25, 25))
    assert relabel_region(NESTED_REGIONS, (35, 35), None) is NESTED_REGIONS


@pytest.mark.parametrize("uncropped", [False, True])
def test_export_preserves_holes_and_nesting(tmp_path, uncropped):
    ring = shapely.Point(35, 35).buffer(4) - shapely.Point(35, 35).buffer(1.234)
    regions = snap_regions([*NESTED_REGIONS, Region('Tümör: "a"', ring)])
    frame, path = FRAME.model_copy(update={"scan_offset": (100, 200)}), tmp_path / "a.geojson"
    export_annotations(Annotations(regions), path, frame, uncropped=uncropped)
    origin = CoordinateOrigin.SLIDE if uncropped else CoordinateOrigin.SCAN
    outlines = read_outlines(path).to_slide_coordinates(frame, origin)
    for actual, expected in zip(snap_regions(outlines.regions), regions, strict=True):
        assert actual.name == expected.name
        assert actual.geometry.equals(expected.geometry)
