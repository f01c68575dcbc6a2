import gzip
import json
import math
import zipfile
from xml.etree import ElementTree

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from napari_srma import InputError
from napari_srma.core.geometry import rasterise_geometry
from napari_srma.core.grid import Grid
from napari_srma.core.slide_frame import CoordinateOrigin, ScannerStage, SlideFrame
from napari_srma.io.annotations import reader
from napari_srma.io.annotations.outlines import make_polygon
from napari_srma.io.annotations.reader import read_outlines

CLASS_NAME = "Tumeur é病"


def make_square(low, high):
    return [(low, low), (high, low), (high, high), (low, high)]


def make_feature(shape_type, coordinates, **properties):
    geometry = {"type": shape_type, "coordinates": coordinates}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def format_vertices(tag, points):
    return "\n".join(
        f'<{tag} Order="{order}" X="{x}" Y="{y}"/>' for order, (x, y) in enumerate(points)
    )


def make_asap_xml(*shapes):
    body = "".join(
        f'<Annotation Type="{shape_type}" PartOfGroup="{group}"><Coordinates>'
        f"{format_vertices('Coordinate', points)}</Coordinates></Annotation>"
        for shape_type, group, points in shapes
    )
    return f"<ASAP_Annotations>\n<Annotations>{body}</Annotations>\n</ASAP_Annotations>"


def make_layered_xml(tag, *shapes, name=CLASS_NAME):
    body = "".join(
        f'<Region Type="{shape_type}" NegativeROA="{negative}">'
        f"<Vertices>{format_vertices(tag, points)}</Vertices></Region>"
        for shape_type, negative, points in shapes
    )
    layer = f'<Annotation Name="{name}"><Regions>{body}</Regions></Annotation>'
    return f"<Annotations>\n{layer}</Annotations>"


def make_ndpa_xml(*annotations):
    states = (
        f"<ndpviewstate><title>{CLASS_NAME}</title>{annotation}</ndpviewstate>"
        for annotation in annotations
    )
    return f"<annotations>\n{''.join(states)}</annotations>"


# Each is a 100 px square with a 20 px hole, and one point or ruler.
RING_DOCUMENTS = {
    "GeoJSON": json.dumps(
        [
            make_feature(
                "Polygon",
                [make_square(0, 100), make_square(40, 60)],
                classification={"name": CLASS_NAME},
            ),
            make_feature("Point", [5, 5]),
        ],
        indent=1,
        ensure_ascii=False,
    ),
    "ASAP": make_asap_xml(
        ("Polygon", CLASS_NAME, make_square(0, 100)),
        ("Spline", "Exclusion", make_square(40, 60)),
        ("Dot", CLASS_NAME, [(5, 5)]),
    ),
    "ImageScope": make_layered_xml(
        "Vertex", (1, 0, make_square(0, 100)), (0, 1, make_square(40, 60)), (4, 0, [(0, 0), (9, 9)])
    ),
    "HALO": make_layered_xml(
        "V",
        ("Rectangle", 0, [(0, 0), (100, 100)]),
        ("Polygon", 1, make_square(40, 60)),
        ("Pin", 0, [(5, 5)]),
    ),
}


def write_zip(path, content):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("folder/a.geojson", content)
        archive.writestr("__MACOSX/folder/._a.geojson", "metadata")


FILE_WRITERS = {
    "clean": lambda path, text: path.write_bytes(text.encode()),
    "byte-order mark": lambda path, text: path.write_bytes(text.encode("utf-8-sig")),
    "UTF-16": lambda path, text: path.write_bytes(text.encode("utf-16")),
    "CRLF": lambda path, text: path.write_bytes(f"\n{text}\n".replace("\n", "\r\n").encode()),
    "gzip": lambda path, text: path.write_bytes(gzip.compress(text.encode())),
    "zip": write_zip,
}


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(content):
        (tmp_path / "a.xml").write_text(
            content if isinstance(content, str) else json.dumps(content), "utf-8"
        )
        return read_outlines(tmp_path / "a.xml")

    return write_and_read


@pytest.mark.parametrize("encoding", FILE_WRITERS)
@pytest.mark.parametrize("format_name", RING_DOCUMENTS)
def test_format_is_detected_by_content_in_every_encoding(tmp_path, format_name, encoding):
    FILE_WRITERS[encoding](tmp_path / "Müller.XML", RING_DOCUMENTS[format_name])
    outlines = reader.read_ground_truth(tmp_path / "Müller.XML")
    assert (outlines.format, outlines.names, outlines.skipped_count) == (
        format_name,
        [CLASS_NAME],
        1,
    )
    assert outlines.merge_regions().equals(
        shapely.Polygon(make_square(0, 100), [make_square(40, 60)])
    )


def test_closed_lines_count_and_crossings_are_repaired(read_content):
    outlines = read_content(
        [
            make_feature("LineString", [*make_square(0, 100), (0, 1)], name="closed"),
            make_feature("LineString", make_square(0, 100), name="open"),
            make_feature(
                "Polygon", [[(0, 0), (10, 10), (10, 0), (0, 10)]], classification="bow tie"
            ),
            make_feature(
                "Polygon", [[(0, 0), (0, 0), (9, 0), (30, 0), (9, 0), (9, 9), (0, 9)]], name="spike"
            ),
        ]
    )
    assert {region.name: region.geometry.area for region in outlines.regions} == {
        "closed": 10000,
        "bow tie": 50,
        "spike": 81,
    }
    assert outlines.skipped_count == 1


def test_subclass_names_and_child_objects_are_read(read_content):
    child = make_feature(
        "Polygon", [make_square(1, 2)], classification={"names": ["Tumor", "Positive"]}
    )
    outlines = read_content(make_feature("Polygon", [make_square(0, 9)], childObjects=[child]))
    assert outlines.names == ["Unclassified", "Tumor: Positive"]


def test_ellipses_nested_regions_and_decimal_commas_are_read(read_content):
    ellipse = make_layered_xml("Vertex", (2, 0, [(0, 0), ("200,0", 100)]))
    assert read_content(ellipse).merge_regions().area == pytest.approx(math.pi * 5000, rel=1e-3)
    nested = make_layered_xml(
        "V",
        ("Polygon", 0, make_square(0, 100)),
        ("Polygon", 1, make_square(20, 80)),
        ("Polygon", 0, make_square(40, 60)),
    )
    assert read_content(nested).merge_regions().area == 100**2 - 60**2 + 20**2


def test_camelyon_groups_become_tumour_and_holes(read_content):
    outlines = read_content(
        make_asap_xml(("Polygon", "_0", make_square(0, 100)), ("Polygon", "_2", make_square(0, 50)))
    )
    assert (outlines.names, outlines.merge_regions().area) == (["Tumor"], 7500)


@pytest.mark.parametrize(
    ("format_name", "expected_left"), [("HALO", 0), ("GeoJSON", 0), ("ASAP", -1000)]
)
def test_origin_shifts_outlines_by_scan_offset(read_content, format_name, expected_left):
    frame = SlideFrame(slide="a", slide_size=(500, 500), scan_offset=(1000, 3000))
    outlines = read_content(RING_DOCUMENTS[format_name])
    assert outlines.to_slide_coordinates(frame).merge_regions().bounds[0] == expected_left
    expected_corners = {CoordinateOrigin.SCAN: (0, 0), CoordinateOrigin.SLIDE: (-1000, -3000)}
    for origin, corner in expected_corners.items():
        assert outlines.to_slide_coordinates(frame, origin).merge_regions().bounds[:2] == corner


def test_ndpa_coordinates_are_converted_from_stage_nanometres(read_content):
    circle = '<annotation type="circle"><x>1000</x><y>-2000</y><radius>5000</radius></annotation>'
    outlines = read_content(
        make_ndpa_xml(circle, '<annotation type="pin"><x>0</x><y>0</y></annotation>')
    )
    frame = SlideFrame(slide="a", slide_size=(100, 100))
    with pytest.raises(InputError, match="NDPI"):
        outlines.to_slide_coordinates(frame)
    frame_with_stage = frame.model_copy(
        update={"stage": ScannerStage(corner_nm=(-9000, -27000), pixel_nm=(500, 500))}
    )
    assert outlines.to_slide_coordinates(frame_with_stage).merge_regions().bounds == pytest.approx(
        (10, 40, 30, 60)
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('<!DOCTYPE a [<!ENTITY b "c">]><Annotations>&b;</Annotations>', "entities"),
        ("<Annotations>" + "<a>" * 100_000, "nested"),
        ("[" * 100 + "]" * 100, "nested"),
        ("[" * 100_000, "nested"),
        ("<html></html>", "<html>"),
        (RING_DOCUMENTS["ASAP"][:-30], "line"),
        ('{"type": "Polygon", "coordinates": [[[0, 0], [NaN, 1], [1, 1]]]}', "finite"),
        ('{"area_mm2": 1}', "not laid out"),
    ],
    ids=range(8),
)
def test_invalid_file_is_rejected_with_cause(read_content, content, cause):
    with pytest.raises(InputError, match=cause):
        read_content(content)


@pytest.mark.parametrize("encoding", ["clean", "gzip", "zip"])
def test_the_size_limit_counts_unpacked_bytes(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(reader, "MAX_FILE_SIZE_MB", 1)
    FILE_WRITERS[encoding](tmp_path / "a", "[" + " " * 2**21 + "]")
    with pytest.raises(InputError, match="limit of 1 MB"):
        read_outlines(tmp_path / "a")


@given(st.integers(0, 10_000), st.floats(0.7, 9))
def test_rasterising_equals_testing_each_centre(seed, step):
    area = make_polygon(np.random.default_rng(seed).uniform(-30, 130, (12, 2)))
    grid = Grid(2, 3, step, (30, 40))
    assert (
        rasterise_geometry(area, grid) == shapely.contains_xy(area, *grid.get_cell_centres())
    ).all()


@pytest.mark.parametrize(
    ("name", "regions", "classes"),
    [
        ("aperio/NP391-16_PLP_LVC_20x.xml", 1, ["Layer 1"]),
        ("aperio/TCGA-EJ-5519-01Z-00-DX1.xml", 3, None),
        ("aperio/SG_013_0061.xml", 5, None),
        ("asap/CMU-1_detection.xml", 23, ["malignant", "benign"]),
        ("asap/CMU-1_segmentation.xml", 4, ["malignant", "benign"]),
        ("asap/patient_004_node_4.xml", 3, ["Tumor"]),
        ("asap/tumor_085.xml", 50, ["metastasis"]),
        ("halo/HaloMultilayerTest.annotations", 13, None),
        ("ndpa/lazyslide_annotations_mixed.ndpa", 1, ["Tumor"]),
        ("qupath/TCGA-EJ-5519-01Z-00-DX1.json", 3, ["Tumor", "Other", "Negative"]),
        ("qupath/dlup_qupath05.geojson", 3, None),
        ("qupath/histoqc_holed.geojson", 1, ["Unclassified"]),
        ("qupath/luna_region_annotation_results.geojson", 1, ["Other"]),
        ("qupath/qupath_polygon.geojson", 1, ["Unclassified"]),
        ("qupath/wsidicom_qupath-brush.json", 1, ["brush"]),
        ("qupath/wsidicom_qupath-ellipse.json", 1, ["ellipse"]),
        ("qupath/wsidicom_qupath-line.json", 0, []),
        ("qupath/wsidicom_qupath-polygon-cell-classified.json", 4, ["Cell", "Nucleus"]),
    ],
)
def test_real_files_have_expected_regions(run_cli, unpack_dataset, name, regions, classes):
    description = json.loads(
        run_cli("info", unpack_dataset("formats") / "annotations" / name, "--json").out
    )
    assert description["regions"] == regions
    assert classes is None or sorted(description["classes"]) == sorted(classes)


@pytest.mark.parametrize("name", ["NP391-16_PLP_LVC_20x.xml", "SG_013_0061.xml"])
def test_real_imagescope_areas_equal_recorded_areas(unpack_dataset, name):
    path = unpack_dataset("formats") / "annotations/aperio" / name
    regions = list(ElementTree.parse(path).iter("Region"))
    recorded_area = sum(
        abs(float(region.get("Area"))) * (1 - 2 * int(region.get("NegativeROA")))
        for region in regions
    )
    assert sum(region.geometry.area for region in read_outlines(path).regions) == pytest.approx(
        recorded_area, rel=0.005
    )


def test_xml_and_geojson_annotations_of_one_slide_agree(unpack_dataset):
    directory = unpack_dataset("formats") / "annotations"
    xml, geojson = (read_outlines(path) for path in sorted(directory.glob("*/TCGA-EJ-5519*")))
    geojson_geometries = [
        part
        for region in geojson.regions
        for part in (region.geometry, *shapely.get_parts(region.geometry))
    ]
    overlaps = [
        max(
            (region.geometry & other).area / (region.geometry | other).area
            for other in geojson_geometries
        )
        for region in xml.regions
    ]
    assert sum(overlap > 0.99 for overlap in overlaps) >= 2, overlaps
