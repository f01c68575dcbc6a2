import numpy as np
import pytest
from support.builders import make_segmentation

from napari_srma import InputError, measure
from napari_srma.core.classes import COLORECTAL_CLASSES, ClassSet
from napari_srma.training.srma.labels import ClassMerger
from napari_srma.workflows.validate import get_accepted_classes

KATHER16_LABELS = ["01_TUMOR", "02_STROMA", "05_DEBRIS"]


def merge_labels(labels, **merge):
    merger = ClassMerger(ClassSet.from_names(["TUM", "STR", "MUS", "DEB", "MUC"]), labels, merge)
    return merger.classes.codes, [merger.map_label(label) for label in labels]


def test_classes_merge_by_synonym_by_request_and_when_indistinguishable():
    merged_codes = ["TUM", "STR+MUS", "DEB+MUC"]
    assert merge_labels(KATHER16_LABELS) == (merged_codes, merged_codes)
    assert merge_labels([*KATHER16_LABELS, "muscle"])[1] == ["TUM", "STR+MUS", "DEB+MUC", "MUS"]
    assert merge_labels([*KATHER16_LABELS, "MUS"], muscle="stroma") == (
        merged_codes,
        [*merged_codes, "STR+MUS"],
    )
    assert merge_labels(["TUM", "MUC"])[0] == ["TUM", "MUC"]


def test_merged_class_has_merged_name_and_accepts_label_of_each_part():
    classes = ClassMerger(COLORECTAL_CLASSES, [*KATHER16_LABELS, "03_COMPLEX"], {}).classes
    assert classes.find_class("mucus").name == "Debris and necrosis or mucin"
    assert classes.find_class("Stroma").name == "Stroma or smooth muscle"
    assert get_accepted_classes(["MUS", "STR", "TUM+MUC"], classes) == {
        "MUS": {"STR+MUS", "CSTR"},
        "STR": {"STR+MUS", "CSTR"},
        "TUM+MUC": {"TUM", "DEB+MUC"},
    }


def test_custom_class_merged_on_request_keeps_target_code():
    labels = ["Adenoma", "TUM", "STR"]
    classes = ClassMerger(ClassSet.from_names(labels), labels, {"adenoma": "TUM"}).classes
    assert classes.codes == ["TUM", "STR"]
    assert classes.find_class("adenoma").name == "Tumour epithelium or Adenoma"


@pytest.mark.parametrize(
    ("labels", "expected_stroma_fraction"),
    [
        (["TUM", "STR+MUS", "DEB+MUC"], None),
        (["TUM", "STR+MUS", "DEB+MUC", "CSTR"], None),
        (["TUM", "STR+CSTR", "DEB+MUC"], 0.25),
    ],
)
def test_measurements_do_not_take_merged_class_for_pure_class(labels, expected_stroma_fraction):
    classes = ClassMerger(COLORECTAL_CLASSES, labels, {}).classes.with_background()
    values = np.full((100, 100), classes.get_label_value("TUM"))
    values[:, :20], values[:, 20:40] = map(classes.get_label_value, labels[1:3])
    result = make_segmentation(values, classes=classes)
    metrics = measure(result).figures
    assert metrics.composition.stroma_share == expected_stroma_fraction
    assert metrics.composition.share["DEB+MUC"] == 0.2
    summary = metrics.get_summary_metrics()
    assert summary["bed_mm2"] > 0
    assert (summary["bed_necrosis_share"], summary["bed_mucin_share"]) == (None, None)
    assert result.labels.get_class_mask("MUC", "DEB").mean() == 0.2


@pytest.mark.parametrize(
    ("merge", "message"), [({"x": "TUM"}, "Cannot merge x"), ({"MUS": "STR", "STR": "TUM"}, "both")]
)
def test_unknown_and_chained_merges_are_rejected(merge, message):
    with pytest.raises(InputError, match=message):
        merge_labels(KATHER16_LABELS, **merge)
