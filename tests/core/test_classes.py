import pytest

from napari_srma.core.classes import COLORECTAL_CLASSES
from napari_srma.core.errors import InputError
from napari_srma.core.label_sets import get_label_codes


@pytest.mark.parametrize("name", ["Tumor", "tumour", "TUM", "01_TUMOR", " Tumour epithelium "])
def test_classes_match_by_name(name):
    assert COLORECTAL_CLASSES.find_class(name).code == "TUM"


@pytest.mark.parametrize(
    ("label", "expected_codes"),
    [
        ("02_STROMA", {"STR", "MUS"}),
        ("05_DEBRIS", {"DEB", "MUC"}),
        ("Stroma", {"STR"}),
        ("STR+muscle", {"STR", "MUS"}),
        ("benign", set(COLORECTAL_CLASSES.codes) - {"TUM"}),
    ],
)
def test_label_resolves_to_set_of_codes(label, expected_codes):
    assert get_label_codes(label, COLORECTAL_CLASSES) == expected_codes


@pytest.mark.parametrize("label", ["nerve", "STR+nerve", "not nerve"])
def test_label_with_unknown_class_is_rejected(label):
    with pytest.raises(InputError, match="nerve"):
        get_label_codes(label, COLORECTAL_CLASSES)
