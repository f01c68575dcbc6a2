import numpy as np
import pytest
from support.builders import make_segmentation

from napari_srma.core.classes import COLORECTAL_CLASSES
from napari_srma.models.review import ModelReview
from napari_srma.models.spec import DenseSpec
from napari_srma.workflows.guard.map_changes import describe_map_changes
from napari_srma.workflows.guard.verdict import (
    TEACHING_TOLERANCE,
    TRAINING_TOLERANCE,
    PairedPredictions,
    judge_predictions,
)

REFERENCE = [("TUM", "TUM", "TUM", 1000), ("NORM", "NORM", "NORM", 1000), ("", "TUM", "TUM", 1000)]


def make_pair(rows, **fields):
    """Each row is (label or None, old code, new code, point count)."""
    labels, old, new, counts = zip(*rows, strict=True)
    old, new = (np.repeat(list(map(COLORECTAL_CLASSES.codes.index, x)), counts) for x in (old, new))
    if labels[0] is None:
        return PairedPredictions("case 7", old, new, np.ones(len(old)), **fields)
    labels = np.repeat(labels, counts)
    return PairedPredictions("reference tissue", old, new, np.ones(len(old)), labels, False)


def make_slide(old_code, new_code, changed_count, **fields):
    rows = [(None, old_code, new_code, changed_count), (None, "ADI", "ADI", 673)]
    return make_pair([*rows, (None, old_code, old_code, 327 - changed_count)], **fields)


def judge(*pairs, tolerance=TRAINING_TOLERANCE):
    return judge_predictions(COLORECTAL_CLASSES, pairs, tolerance)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (("DEB", "DEB", "LYM", 50), "0% of the debris and necrosis, down from 100%, and mistakes"),
        (("TUM", "TUM", "NORM", 60), "94% of the tumour epithelium, down from 100%"),
        (("not TUM", "LYM", "TUM", 20), "false tumour rises from 0.0% to 2.0%"),
        (("", "TUM", "STR", 500), "reference carcinomas, tumour epithelium falls"),
    ],
)
def test_loss_on_reference_tissue_is_harm(row, expected):
    summary = judge(make_pair([*REFERENCE, row])).summary
    assert summary.startswith("Do not keep the new model.")
    assert expected in summary


def test_tumour_on_a_slide_has_a_tighter_limit_in_teaching():
    assert not judge(make_slide("TUM", "STR", 16), tolerance=TEACHING_TOLERANCE).is_harmful
    assert judge(make_slide("TUM", "STR", 17), tolerance=TEACHING_TOLERANCE).is_harmful
    assert not judge(make_slide("TUM", "STR", 17)).is_harmful
    review = judge(make_slide("TUM", "STR", 103))
    assert "On case 7, tumour epithelium falls from 32.7% to 22.4%" in review.summary
    assert review.format_rows()[0] == ["Tumour epithelium", "", "32.7 → 22.4"]
    spec = review.add_to_spec(
        DenseSpec(classes=COLORECTAL_CLASSES, mpp=2, patch_px=8, history=[{}])
    )
    assert "case 7" not in spec.model_dump_json()
    assert "On one slide, tumour" in ModelReview.from_spec(spec).summary


def test_change_on_a_slide_is_excused_only_by_evidence():
    slide = make_slide("MUS", "STR", 300)
    assert "mostly becoming stroma" in judge(make_pair(REFERENCE), slide).summary
    corrected = make_pair([*REFERENCE, ("STR+CSTR", "MUS", "STR", 100)])
    assert "can be kept" in judge(corrected, slide).summary
    misleading = judge(make_slide("MUS", "STR", 300, is_stain_misleading=True))
    assert (misleading.is_harmful, misleading.needs_attention) == (False, True)
    for code, is_harmful in (("MUS", False), ("MUC", True)):
        induced_classes = frozenset([COLORECTAL_CLASSES.codes.index(code)])
        slide = make_slide("MUS", "STR", 300, stain_induced_classes=induced_classes)
        assert judge(slide).is_harmful == is_harmful


def test_mucin_crossing_the_threshold_is_reported():
    def make_map(mucin_width):
        is_mucin = np.arange(100) % 10 < mucin_width
        return make_segmentation(
            np.pad(np.tile(np.where(is_mucin, 6, 1), (100, 1)), 20, constant_values=7)
        )

    changes = describe_map_changes(make_map(6), make_map(4))
    assert "across the 50% that defines mucinous carcinoma" in changes.categories[0]
    assert "mucin from 30.6% to 20.4%" in changes.classes
    assert not describe_map_changes(make_map(7), make_map(6)).categories
