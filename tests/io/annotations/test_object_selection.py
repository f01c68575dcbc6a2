"""Which objects of an annotation file count as regions, and how the others are reported."""

import json

import numpy as np
import pytest
import shapely
from support.builders import make_segmentation, make_texture

from napari_srma import InputError, evaluate, segment
from napari_srma.core.slide_frame import CoordinateOrigin, SlideFrame
from napari_srma.io.annotations.reader import read_named_regions, read_outlines, read_region
from napari_srma.io.annotations.scale import diagnose_outlines_on_glass

FRAME = SlideFrame(slide="a.svs", slide_size=(1000, 800))


def make_feature(name, box, plane=None, feature_id=None, **properties):
    geometry = shapely.geometry.mapping(shapely.box(*box)) | ({"plane": plane} if plane else {})
    properties["classification"] = {"name": name}
    return {"type": "Feature", "id": feature_id, "geometry": geometry, "properties": properties}


TUMOUR = make_feature("Tumor", (0, 0, 400, 400))


@pytest.fixture
def write_document(tmp_path):
    def write_file(content):
        path = tmp_path / "truth.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    return write_file


@pytest.mark.parametrize(
    ("object_type", "kind"),
    [
        ({"objectType": "cell"}, "cells"),
        ({"objectType": "detection"}, "detections"),
        ({"objectType": "tile"}, "tiles"),
        ({"objectType": "tmaCore"}, "TMA cores"),
        ({"object_type": "cell"}, "cells"),
        ({"type": "tile"}, "tiles"),
        ({"feature_id": "PathDetectionObject"}, "detections"),
    ],
)
def test_other_objects_are_counted_and_do_not_change_scores(write_document, object_type, kind):
    result = make_segmentation(np.ones((20, 30), np.uint8))
    objects = [make_feature("Stroma", (x, 0, x + 90, 90), **object_type) for x in (0, 100)]
    expected = evaluate(result, write_document([TUMOUR])).as_dict()
    scores = evaluate(result, write_document([*objects, TUMOUR])).as_dict()
    assert scores == expected | {"notes": [f"2 {kind} were skipped."], "skipped": 2}


def test_detections_are_used_without_annotations(write_document):
    features = [
        make_feature("Tumor", (0, 0, 9, 9), objectType="cell"),
        make_feature("Stroma", (0, 0, 90, 90), objectType="detection"),
    ]
    outlines = read_outlines(write_document(features))
    assert outlines.names == ["Stroma"]
    assert outlines.notes == [
        "truth.json has no annotations, so its detections are used.",
        "1 cell was skipped.",
    ]


@pytest.mark.parametrize(
    ("planes", "expected_names"),
    [
        ([{"z": 3}, None], ["1"]),
        ([{"c": -1, "z": 0, "t": 0}, None, {"t": 1}], ["0", "1"]),
        ([None, {"z": 2}, {"z": 2}], ["1", "2"]),
    ],
)
def test_only_the_plane_with_most_regions_is_read(write_document, planes, expected_names):
    features = [make_feature(str(index), (0, 0, 9, 9), plane) for index, plane in enumerate(planes)]
    outlines = read_outlines(write_document(features))
    assert outlines.names == expected_names
    assert outlines.skipped == {"objects outside the main z or t plane": 1}


@pytest.mark.parametrize("key", ["children", "childObjects"])
def test_children_are_read_at_any_depth(write_document, key):
    cell = make_feature("Tumor", (1, 1, 2, 2), objectType="cell")
    child = make_feature("Tumor", (0, 0, 9, 9), **{key: [cell]})
    core = make_feature("A-1", (0, 0, 99, 99), objectType="tmaCore", **{key: [child]})
    root = {"type": "Feature", "geometry": None, "properties": {"objectType": "root", key: [core]}}
    outlines = read_outlines(write_document({"root": root}))
    assert (outlines.names, outlines.skipped) == (["Tumor"], {"TMA cores": 1, "cells": 1})


def make_layer(tag, region_attributes, layer_attributes='Name="Tumor"', is_closed=False):
    corners = [(0, 0), (90, 0), (90, 90), (0, 90), *[(0, 0)] * is_closed]
    vertices = "".join(f'<{tag} X="{x}" Y="{y}"/>' for x, y in corners)
    region = f"<Region {region_attributes}><Vertices>{vertices}</Vertices></Region>"
    return f"<Annotation {layer_attributes}><Regions>{region}</Regions></Annotation>"


@pytest.mark.parametrize(
    ("attributes", "is_closed", "expected_counts"),
    [
        ('HasEndcaps="1"', False, (0, 1)),
        ('HasEndcaps="1" NegativeROA="1"', False, (0, 1)),
        ('HasEndcaps="1"', True, (1, 0)),
        ('HasEndcaps="0"', False, (1, 0)),
    ],
)
def test_halo_open_lines_are_skipped(write_document, attributes, is_closed, expected_counts):
    layer = make_layer("V", f'Type="Polygon" {attributes}', is_closed=is_closed)
    outlines = read_outlines(write_document(f"<Annotations>{layer}</Annotations>"))
    assert (len(outlines.regions), outlines.skipped_count) == expected_counts


def test_imagescope_analysis_layer_does_not_replace_drawn_regions(write_document):
    drawn = make_layer("Vertex", 'Type="0"', 'Name="Tumor" MacroName=""')
    analysis = make_layer("Vertex", 'Type="0"', 'Name="Count" MacroName="Nuclear v9"')
    outlines = read_outlines(write_document(f"<Annotations>{drawn}{analysis}</Annotations>"))
    assert (outlines.names, outlines.skipped) == (["Tumor"], {"algorithm output regions": 1})


@pytest.mark.parametrize("name", ["Ignore*", "ignore", "Artefact", "Exclusion", "Ignore*: fold"])
def test_ignored_regions_are_cut_out_of_a_region(write_document, caplog, name):
    boxes = (0, 0, 100, 100), (300, 0, 900, 700), (0, 600, 50, 650)
    ignored = [make_feature(name, box) for box in boxes]
    cell = make_feature("Tumor", (0, 700, 50, 750), objectType="cell")
    regions = read_named_regions(write_document([TUMOUR, *ignored, cell]), FRAME)
    assert list(regions) == ["Tumor"]
    assert regions["Tumor"].equals(shapely.box(0, 0, 300, 400) - shapely.box(0, 0, 100, 100))
    assert caplog.messages == [
        "truth.json: 1 cell was skipped.",
        f"truth.json: Left out: 3 regions named {name}.",
    ]


def test_segment_leaves_ignored_regions_out(write_document, dark_model):
    path = write_document([TUMOUR, make_feature("Ignore*", (0, 0, 192, 400))])
    result = segment(make_texture(384, 384), mpp=1, model=dark_model, region=path)
    x, _ = result.labels.grid.get_cell_centres()
    assert (result.region_mask == (x > 192)).all()


def test_ignored_regions_alone_are_cut_out_of_the_slide(write_document):
    path = write_document([make_feature("Ignore*", (0, 0, 500, 800))])
    assert read_region(path, FRAME).equals(shapely.box(500, 0, 1000, 800))


def test_region_file_without_areas_is_rejected_with_counts(write_document):
    with pytest.raises(InputError, match="only 1 point, ruler or open line"):
        read_region(write_document({"type": "Point", "coordinates": [1, 1]}), FRAME)


def test_non_square_pixels_are_scaled_once(write_document):
    frame = FRAME.model_copy(update={"pixel_scale": (2, 1), "scan_offset": (100, 10)})
    outlines = read_outlines(write_document([TUMOUR]))
    placed = outlines.to_slide_coordinates(frame, CoordinateOrigin.SLIDE)
    assert placed.to_slide_coordinates(frame).merge_regions().bounds == (-100, -10, 700, 390)


@pytest.fixture(scope="module")
def result_with_tissue_at_bottom_right():
    labels = np.full((40, 60), 10, np.uint8)
    labels[24:36, 36:44], labels[24:36, 44:56] = 1, 2
    return make_segmentation(labels, mpp=0.34)


def make_scaled_truth(result, scale):
    boxes = {"Tumor": (36, 24, 44, 36), "Stroma": (44, 24, 56, 36)}
    step = result.labels.grid.step
    return [make_feature(name, np.multiply(box, step * scale)) for name, box in boxes.items()]


@pytest.mark.parametrize(
    ("scale", "unit"),
    [(0.34, "in µm."), (1 / 2, "downsample of 2."), (1 / 4, "downsample of 4."), (1, None)],
)
def test_outlines_in_other_units_get_a_hint(
    write_document, result_with_tissue_at_bottom_right, scale, unit
):
    result = result_with_tissue_at_bottom_right
    path = write_document(make_scaled_truth(result, scale))
    notes = evaluate(result, path).notes
    glass_hint = diagnose_outlines_on_glass(
        read_outlines(path), result.record, result.labels.grid, None, result.labels.tissue_mask
    )
    assert notes == ([glass_hint] if unit else [])
    assert unit in glass_hint if unit else glass_hint is None


def test_small_correct_outline_at_top_left_gets_no_hint(write_document):
    result = make_segmentation(np.ones((40, 60), np.uint8))
    assert evaluate(result, write_document([TUMOUR])).notes == []
