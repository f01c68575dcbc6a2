import numpy as np
import pytest
from PIL import Image
from support.builders import make_segmentation

from napari_srma import evaluate, save_result
from napari_srma.analysis.evaluation.class_matching import parse_class_label
from napari_srma.core.classes import COLORECTAL_CLASSES, ClassSet

LABELS = np.repeat([[1, 2]], 4, axis=0).repeat(3, axis=1).astype(np.uint8)


@pytest.mark.parametrize(
    "name",
    [
        *("Tumor-", "Tumor (-)", "Tumor −", "Tumor\u2013", "Tumor?", "Tumor (?)", "?Tumor"),
        *("-Tumor", "!Tumor", "Tumor+", "Tumor+/-", "Tumor*", "50% tumor", "Tumor? area"),
        *("Tumor- region", "Tumor: Negative", "Tumor\uff1f"),
    ],
)
def test_name_with_a_sign_matches_no_class(name):
    assert parse_class_label(name, COLORECTAL_CLASSES) is None


@pytest.mark.parametrize(
    ("name", "expected_label"),
    [
        ("Tumor-area", "TUM"),
        ("Tumor - area", "TUM"),
        ("01 - Tumor", "TUM"),
        ("(Tumor)", "TUM"),
        ("smooth-muscle", "MUS"),
        ("Non-tumor", "not TUM"),
        ("STR + MUS", "STR+MUS"),
    ],
)
def test_separators_do_not_affect_matching(name, expected_label):
    assert parse_class_label(name, COLORECTAL_CLASSES) == expected_label


def test_classes_that_differ_in_sign_are_distinct():
    classes = ClassSet.from_names(["CD8+", "CD8-", "CD8", "other", "TUM"])
    labels = ["CD8+", "CD8-", "CD8", "CD8++TUM", "not CD8+"]
    assert [parse_class_label(label, classes) for label in labels] == labels


@pytest.fixture
def mask_path(tmp_path):
    Image.fromarray(LABELS).save(tmp_path / "a.png")
    return tmp_path / "a.png"


def test_mistyped_match_option_is_rejected(run_cli, tmp_path, mask_path):
    save_result(make_segmentation(LABELS), tmp_path / "result")
    (tmp_path / "codes.csv").write_text("group,GT_code\ntumor,1\nstroma,2")
    output = run_cli(
        *("evaluate", tmp_path / "result", "--truth", mask_path),
        *("--mask-codes", tmp_path / "codes.csv", "--match", "Strmoa=MUS"),
    )
    assert "'Strmoa=MUS' names nothing in a.png" in output.err
    assert "Did you mean 'stroma'?" in output.err
    assert output.status == 2


def test_match_option_for_an_absent_class_is_a_warning(run_cli, tmp_path, mask_path):
    save_result(make_segmentation(LABELS), tmp_path / "result")
    options = "--match", "1=TUM", "--match", "2=STR", "--match", "3=MUS"
    output = run_cli("evaluate", tmp_path / "result", "--truth", mask_path, *options)
    assert (output.status, output.err) == (0, "--match '3' names nothing in a.png.\n")


def test_class_table_may_list_absent_names_but_near_misses_are_noted(mask_path):
    evaluation = evaluate(
        make_segmentation(LABELS),
        mask_path,
        mask_codes={"1": "tumor", "2": "stroma"},
        matches={"Nerve": "ignore", "Strmoa": "MUS"},
    )
    assert evaluation.notes == [
        "The match for 'Strmoa' was not used, since the truth has no such name; it has 'stroma'."
    ]
