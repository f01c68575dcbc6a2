import csv
import json

import numpy as np
import pytest
import shapely
from support.builders import make_segmentation

from napari_srma import InputError, evaluate, export_scores, save_result
from napari_srma.io.annotations.class_table import write_class_table

TUM, STR, CSTR, MUS, BACK = 1, 2, 3, 7, 10
CELL_PX = 32


@pytest.fixture
def write_truth(tmp_path):
    """Return a function that writes boxes, given in cells, as QuPath GeoJSON."""

    def write_boxes(*boxes, name="truth.geojson"):
        features = [
            {
                "geometry": shapely.box(*np.multiply(box, CELL_PX)).__geo_interface__,
                "properties": {"classification": {"name": label}},
            }
            for label, *box in boxes
        ]
        (tmp_path / name).write_text(json.dumps({"features": features}))
        return tmp_path / name

    return write_boxes


def make_striped_segmentation(*runs, **record):
    return make_segmentation(
        [[value for value, length in runs for _ in range(length)]] * 2, **record
    )


def test_pooled_and_region_scores_equal_known_values(write_truth):
    result = make_striped_segmentation((TUM, 8), (STR, 12), (BACK, 10))
    path = write_truth(("Tumor", 0, 0, 10, 2), ("stroma", 10, 0, 15, 2), ("Stroma", 25, 0, 30, 2))
    scores = evaluate(result, path).as_dict()
    assert scores["confusion"] == {"TUM": {"TUM": 16, "STR": 4}, "STR": {"STR": 10, "BACK": 10}}
    assert (scores["accuracy"], scores["pxap"]) == pytest.approx((26 / 40, 0.8 + 0.2 * 0.5))
    assert scores["kappa"] == pytest.approx((26 / 40 - 0.375) / (1 - 0.375))
    assert [(region["classes"], region["accuracy"]) for region in scores["per_region"]] == [
        (["TUM", "STR"], 26 / 30),
        (["STR"], 0),
    ]
    assert evaluate(result, path, target="stroma").pooled_scores.curve.pxap == pytest.approx(
        0.5 * 10 / 14 + 0.25
    )


def test_unannotated_area_is_ignored_unless_negative(write_truth):
    result, path = make_striped_segmentation((TUM, 6), (STR, 4)), write_truth(("TUM", 0, 0, 5, 2))
    ignored = evaluate(result, path).pooled_scores.get_summary_metrics()
    assert (ignored["accuracy"], ignored["kappa"], ignored["pxap"]) == (1, None, None)
    negative = evaluate(result, path, unannotated_negative=True).as_dict()
    assert negative["confusion"] == {"TUM": {"TUM": 10}, "not TUM": {"TUM": 2, "not TUM": 8}}


def test_smaller_overlapping_region_takes_precedence(write_truth):
    path = write_truth(("TUM", 2, 0, 4, 2), ("STR", 0, 0, 10, 2))
    result = make_striped_segmentation((STR, 2), (TUM, 2), (STR, 6))
    assert evaluate(result, path).pooled_scores.confusion.accuracy == 1


def test_names_are_merged_ignored_or_reported_as_unmatched(write_truth):
    result = make_striped_segmentation((STR, 2), (MUS, 2), (TUM, 6))
    path = write_truth(
        ("Wall", 0, 0, 4, 2), ("Fold", 4, 0, 6, 2), ("Nerve", 6, 0, 8, 2), ("01_TUMOR", 8, 0, 10, 2)
    )
    scores = evaluate(result, path, matches={"wall": "STR+muscle", "Fold": "ignore"}).as_dict()
    assert scores["confusion"] == {"STR+MUS": {"STR+MUS": 8}, "TUM": {"TUM": 4}}
    assert scores["unmatched"] == ["Nerve"]
    assert "'Nerve'" in scores["notes"][0]
    with pytest.raises(InputError, match="'Wall' is matched to 'MUSS'"):
        evaluate(result, path, matches={"Wall": "MUSS"})


def test_stroma_within_500_um_of_tumour_can_become_complex(write_truth):
    path = write_truth(("TUM", 0, 0, 5, 2), ("STR", 5, 0, 60, 2))
    result = make_striped_segmentation((TUM, 5), (CSTR, 500 // 16), (STR, 24))
    assert evaluate(result, path, complex_stroma=True).pooled_scores.confusion.accuracy == 1
    assert evaluate(result, path).pooled_scores.confusion.accuracy == pytest.approx(29 / 60)


def test_unanalysed_area_is_reported_and_not_scored(write_truth):
    scores = evaluate(
        make_striped_segmentation((TUM, 5), (0, 5)), write_truth(("TUM", 0, 0, 10, 2))
    )
    assert scores.pooled_scores.confusion.counts.sum() == 10
    assert "not analysed" in scores.notes[0]


@pytest.mark.parametrize(
    ("box", "record", "cause"),
    [
        ((100, 100, 110, 110), {}, "another slide"),
        ((100, 100, 104, 102), {"scan_offset": (3200, 3200)}, "other origin, 'slide'"),
        ((6, 0, 9, 2), {}, "analysed part"),
        ((0, 0, 0.1, 0.1), {}, "under one map pixel"),
    ],
)
def test_non_overlapping_truth_is_rejected_with_likely_cause(write_truth, box, record, cause):
    with pytest.raises(InputError, match=cause) as raised:
        evaluate(make_striped_segmentation((TUM, 5), (0, 5), **record), write_truth(("TUM", *box)))
    expected_remedy = ("origin", "slide") if "scan_offset" in record else (None, None)
    assert (raised.value.setting, raised.value.setting_value) == expected_remedy


def test_the_command_line_agrees_with_the_api(run_cli, write_truth, tmp_path):
    result = make_striped_segmentation((TUM, 6), (STR, 4))
    path = write_truth(("A", 0, 0, 5, 2), ("B", 5, 0, 10, 2))
    save_result(result, tmp_path / "r")
    write_class_table(tmp_path / "classes.json", {"A": "TUM"})
    command = ["evaluate", tmp_path / "r", "--truth", path, "--classes", tmp_path / "classes.json"]
    scores = json.loads(run_cli(*command, "--match", "B=STR", "--json").out)
    expected = evaluate(
        result, path, matches={"A": "TUM", "B": "STR"}
    ).pooled_scores.get_summary_metrics()
    assert {name: scores[name] for name in expected} == expected
    partial_run = run_cli(*command, "--out", tmp_path / "a.csv")
    assert (partial_run.status, "pxap: undefined" in partial_run.out, "'B'" in partial_run.err) == (
        0,
        True,
        True,
    )
    assert (tmp_path / "a.csv").exists()
    assert run_cli("evaluate", tmp_path, "--truth", path).status == 2


def test_reports_escape_names(write_truth, tmp_path):
    markup_name = "<script>$\\frac$</script>"
    path = write_truth(
        ("TUM", 0, 0, 5, 2), ("STR", 7, 0, 10, 2), (markup_name, 5, 0, 6, 2), name="=cmd.geojson"
    )
    scores = [evaluate(make_striped_segmentation((TUM, 5), (STR, 5)), path, name=markup_name)]
    for suffix in ("html", "csv", "json"):
        export_scores(scores, tmp_path / f"report.{suffix}")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert page.count("src=") == page.count('src="data:') == 2
    with (tmp_path / "report.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert {row["truth"] for row in rows} == {"'=cmd.geojson"}
    assert [row["kappa"] for row in rows if row["scope"] != "class"] == [
        "1.0",
        "undefined",
        "undefined",
    ]
    assert json.loads((tmp_path / "report.json").read_text())["unmatched"] == [markup_name]
