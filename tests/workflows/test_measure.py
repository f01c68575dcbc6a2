"""Measurements of constructed maps, in 16 µm cells of 32 px."""

import json
import math

import numpy as np
import pytest
import shapely
from support.builders import make_segmentation
from support.measurement import (
    CELL_MM2,
    CELL_PX,
    CSTR,
    LYM,
    MUC,
    MUS,
    STR,
    TUM,
    compute_stroma_fraction,
    make_bowel_wall,
    make_box,
)

from napari_srma import InputError, export_measurement, measure, save_result
from napari_srma.analysis.measurement.formatting import (
    format_key_metrics,
    format_length,
    format_stroma_summary,
)
from napari_srma.analysis.measurement.rulers import Ruler
from napari_srma.core.classes import ClassSet
from napari_srma.core.quality import Quality
from napari_srma.io.annotations.reader import read_outlines
from napari_srma.io.results import measurement_outlines
from napari_srma.io.results.measurement_outlines import MeasurementOutlines


def approximate_cell_count(mm2):
    return pytest.approx(mm2 / CELL_MM2, abs=1e-6)


def test_composition_bed_and_margin_are_exact():
    metrics = measure(make_segmentation(make_bowel_wall())).figures
    composition, zones = metrics.composition, metrics.zones
    assert (
        approximate_cell_count(composition.tissue_mm2),
        approximate_cell_count(composition.area_mm2["LYM"]),
    ) == (350 * 300, 1500)
    assert composition.share["ADI"] == pytest.approx(70 / 350)
    bed, tumour_count = zones["tumour_bed"], 60_000 - 7000 - 600 - 300 - 500
    assert (60_000, tumour_count) == (
        approximate_cell_count(bed.tissue_mm2),
        approximate_cell_count(bed.area_mm2["TUM"]),
    )
    assert bed.stroma_share == pytest.approx(7000 / (7000 + tumour_count))
    assert (bed.share["MUC"], bed.share["DEB"]) == pytest.approx((0.01, 0.005))
    # 500 µm holds 31 cell centres. Neither the lumen nor the cut sides have a margin.
    sizes = [
        approximate_cell_count(zones[zone].tissue_mm2)
        for zone in ("inner_margin", "outer_margin", "centre")
    ]
    assert sizes == [31 * 300, 31 * 300, 169 * 300]
    lymphocytes = [zones[zone].share["LYM"] for zone in ("inner_margin", "outer_margin", "centre")]
    assert lymphocytes == pytest.approx([500 / 9300, 1000 / 9300, 0])
    assert zones["macrodissection"].share["TUM"] == pytest.approx(tumour_count / 60_000)


def test_a_round_tumours_margin_is_a_ring():
    radius = np.hypot(*np.ogrid[-200:201, -200:201])
    masks = measure(make_segmentation(np.where(radius <= 100, TUM, MUS))).masks
    inner, outer = (radius[masks[zone]] for zone in ("inner_margin", "outer_margin"))
    assert (inner.min(), outer.max()) == pytest.approx((100 - 31.25, 100 + 31.25), abs=1)
    assert (masks["inner_margin"] | masks["outer_margin"])[abs(radius - 100) < 30].all()


def test_bed_includes_nearby_tumour_and_mucin_but_not_small_foci():
    values = np.full((300, 600), MUS)
    values[100:200, 50:100] = values[100:200, 140:190] = values[100:200, 400:450] = TUM
    values[100:200, 450:500] = values[10:30, 250:290] = MUC
    values[280:284, 300:304] = TUM
    masks = measure(make_segmentation(values)).masks
    positions = [(150, 120), (150, 300), (150, 480), (20, 270), (281, 301)]
    assert [masks["tumour_bed"][position] for position in positions] == [
        True,
        False,
        True,
        False,
        False,
    ]
    assert not measure(make_segmentation(values), gap_um=500).masks["tumour_bed"][150, 120]


def test_field_counts_only_tumour_and_stroma():
    values = make_bowel_wall()
    for options, stroma in [
        ({}, (STR, CSTR)),
        ({"lymphocytes_are_stroma": True}, (STR, CSTR, LYM)),
    ]:
        metrics = measure(
            make_segmentation(values), field=(110.2 * CELL_PX, 185.9 * CELL_PX), **options
        ).figures
        assert metrics.stroma_share == pytest.approx(
            compute_stroma_fraction(values, 185, 110, stroma)
        )
        assert ("stroma, lymphocytes. Left" in metrics.counted) == bool(options)
    assert metrics.stroma_category == "stroma-low"
    high_metrics = measure(make_segmentation(values), field=(150 * CELL_PX, 135 * CELL_PX)).figures
    assert (high_metrics.stroma_share > 0.5, high_metrics.stroma_category) == (True, "stroma-high")
    area = high_metrics.field.tumour_mm2 + high_metrics.field.stroma_mm2
    assert area == pytest.approx(math.pi, rel=0.003)


def test_field_without_tumour_on_every_side_is_invalid():
    for position, fault in [((150, 240), "no tumour at its bottom"), ((150, -9), "off the slide")]:
        metrics = measure(
            make_segmentation(make_bowel_wall()), field=np.multiply(position, CELL_PX).tolist()
        ).figures
        assert (metrics.stroma_share, metrics.stroma_category) == (None, "no valid field")
        assert fault in metrics.field.fault


def test_hotspots_maximise_stroma_and_exclude_tumour_free_fields():
    values, (rows, columns) = np.full((300, 700), STR), np.indices((300, 700))
    values[:150] = TUM
    for column, radius in ((120, 30), (350, 55), (580, 45)):
        values[np.hypot(rows - 70, columns - column) <= radius] = STR
    first, second, third = measure(make_segmentation(values)).figures.hotspots
    assert [round(field.x / CELL_PX / 115) for field in (first, second, third)] == [3, 5, 1]
    for field in (first, second, third):
        row, column = int(field.y // CELL_PX), int(field.x // CELL_PX)
        assert field.stroma_share == pytest.approx(compute_stroma_fraction(values, row, column))
        assert row < 150 - 44
    result = make_segmentation(values)
    candidate_fields = [
        measure(result, field=(350 * CELL_PX, y * CELL_PX)).figures.field
        for y in range(60, 120, 12)
    ]
    assert first.stroma_share >= max(
        field.stroma_share for field in candidate_fields if not field.fault
    )


def test_undefined_metrics_are_none():
    values = np.full((300, 300), STR)
    values[100:130, 100:130] = TUM
    metrics = measure(make_segmentation(values)).figures
    assert (metrics.hotspots, metrics.stroma_result) == ([], "no valid field")
    benign_metrics = measure(make_segmentation(np.full((50, 50), STR))).figures
    assert (benign_metrics.zones, benign_metrics.composition.stroma_share) == ({}, None)
    assert format_stroma_summary(benign_metrics) == "No tumour found."
    assert benign_metrics.stroma_category == "no valid field"
    classes = ClassSet.from_names(["TUM", "not TUM"]).with_background()
    two_class_metrics = measure(
        make_segmentation(np.ones((200, 200)), classes=classes), field=(3200, 3200)
    ).figures
    assert (two_class_metrics.stroma_share, "lacks" in two_class_metrics.counted) == (None, True)


def test_drawn_outlines_replace_detected_zones(tmp_path):
    result, bed = make_segmentation(make_bowel_wall()), make_box(50, 0, 300, 300)
    measurement = measure(result, bed=bed, regions={"a": make_box(60, 20, 100, 50)})
    assert approximate_cell_count(measurement.figures.zones["tumour_bed"].tissue_mm2) == 250 * 300
    assert measurement.figures.zones["outer_margin"].share["ADI"] == pytest.approx(1 / 31)
    assert measurement.figures.regions["a"].share["MUC"] == 0.5
    export_measurement(measurement, tmp_path / "zones.geojson")
    assert {"Tumour bed", "Macrodissection", "Hotspot 1"} < {
        *read_outlines(tmp_path / "zones.geojson").names
    }
    assert (
        measure(result, bed=tmp_path / "zones.geojson").figures.zones == measurement.figures.zones
    )
    with pytest.raises(InputError, match="tumour bed lies off the slide"):
        measure(result, bed=make_box(-20, 0, -10, 9))


def test_hotspot_stays_on_the_slide():
    values = np.full((200, 200), TUM)
    values[:8, :] = values[:, :8] = values[10:50, 10:50] = STR
    hotspots = measure(make_segmentation(values)).figures.hotspots
    centres = np.array([(field.x, field.y) for field in hotspots]) / CELL_PX
    assert 62.5 <= centres.min() < 64
    assert centres.max() <= 200 - 62.5
    assert measure(make_segmentation(values[:120])).figures.hotspots == []


@pytest.mark.parametrize(
    ("percent", "expected_result", "expected_category"),
    [
        (43, "stroma-low", "stroma-low"),
        (47, "borderline", "stroma-low"),
        (53, "borderline", "stroma-high"),
        (57, "stroma-high", "stroma-high"),
    ],
)
def test_fraction_near_the_threshold_is_borderline(percent, expected_result, expected_category):
    values = np.where(np.random.default_rng(0).random((150, 150)) < percent / 100, STR, TUM)
    metrics = measure(make_segmentation(values), field=(2400, 2400)).figures
    assert (metrics.stroma_result, metrics.stroma_category) == (expected_result, expected_category)
    assert format_stroma_summary(metrics).startswith(expected_result.capitalize())


def test_slide_under_review_has_no_category_or_dissection_until_accepted():
    quality = Quality(status="review", reasons=("It is out of focus.",))
    result = make_segmentation(make_bowel_wall(), quality=quality)
    options = {"field": (150 * CELL_PX, 135 * CELL_PX), "macrodissection": make_box(50, 0, 99, 99)}
    measurement = measure(result, **options)
    metrics, columns = measurement.figures, measurement.figures.get_summary_metrics()
    assert (columns["stroma_result"], columns["field_stroma_share"]) == ("unsuitable", None)
    assert (metrics.stroma_category, metrics.hotspots) == ("no valid field", [])
    assert "macrodissection" not in measurement.masks | metrics.zones
    assert format_key_metrics(metrics)["Macrodissection"] == "withheld"
    expected = measure(make_segmentation(make_bowel_wall()), **options).figures
    assert measure(result.with_acceptance(True), **options).figures == expected


def test_saved_rulers_are_measured_and_exported(tmp_path):
    result = make_segmentation(make_bowel_wall(), pixel_scale=(2, 1))
    save_result(result, tmp_path / "r")
    rulers = (Ruler(name="Depth of invasion", start=(0, 0), end=(3000, 4000)),)
    outlines = MeasurementOutlines(rulers=rulers, field=(9, 9))
    measurement_outlines.write_outlines(tmp_path / "r/outlines.json", outlines.reset_outlines())
    measurement = measure(tmp_path / "r")
    assert [ruler.length_um for ruler in measurement.figures.rulers] == [2500]
    assert (
        measurement.figures.get_summary_metrics()["ruler_lengths"] == "Depth of invasion: 2.500 mm"
    )
    export_measurement(measurement, tmp_path / "zones.geojson")
    feature = json.loads((tmp_path / "zones.geojson").read_bytes())["features"][-1]
    assert feature["geometry"]["coordinates"] == [[0, 0], [1500, 4000]]
    reread = measure(result, bed=tmp_path / "zones.geojson").figures
    assert reread.zones == measurement.figures.zones
    assert not MeasurementOutlines().contains(outlines.reset_outlines())
    assert list(map(format_length, (12.4, 999.4, 999.6))) == ["12 µm", "999 µm", "1.00 mm"]


def test_outline_inside_another_is_a_hole():
    boxes = [shapely.box(2, 2, 4, 4), shapely.box(0, 0, 10, 10), shapely.box(8, 0, 12, 10)]
    assert MeasurementOutlines().with_zone("tumour_bed", boxes).zones["tumour_bed"].area == 116
