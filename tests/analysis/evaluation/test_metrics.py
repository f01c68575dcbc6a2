import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn import metrics

from napari_srma.analysis.evaluation.confusion import ConfusionMatrix
from napari_srma.analysis.evaluation.precision_recall import PrecisionRecallCurve

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
label_arrays = arrays(int, 40, elements=st.integers(0, 4))


@given(label_arrays, label_arrays)
def test_agreement_equals_scikit_learn(true_labels, predicted_labels):
    assume(len({*true_labels, *predicted_labels}) > 1)
    confusion = ConfusionMatrix.from_indices(tuple("abcde"), true_labels, predicted_labels)
    pair, present_labels = (true_labels, predicted_labels), np.unique(true_labels)
    assert confusion.accuracy == pytest.approx(metrics.accuracy_score(*pair))
    assert confusion.balanced_accuracy == pytest.approx(metrics.balanced_accuracy_score(*pair))
    assert confusion.kappa == pytest.approx(metrics.cohen_kappa_score(*pair))
    assert confusion.weighted_f1 == pytest.approx(metrics.f1_score(*pair, average="weighted"))
    assert confusion.weighted_iou == pytest.approx(metrics.jaccard_score(*pair, average="weighted"))
    assert confusion.dice == pytest.approx(
        metrics.f1_score(*pair, labels=present_labels, average="macro")
    )
    assert confusion.drop_absent_classes().f1 == pytest.approx(
        metrics.f1_score(*pair, average=None)
    )
    assert confusion.drop_absent_classes().iou == pytest.approx(
        metrics.jaccard_score(*pair, average=None)
    )


@given(arrays(np.uint8, 60), arrays(bool, 60))
def test_pxap_equals_scikit_learn_and_pools(scores, is_positive):
    assume(0 < is_positive.sum() < 60)
    pooled = PrecisionRecallCurve.from_scores(scores[:25], is_positive[:25])
    pooled += PrecisionRecallCurve.from_scores(scores[25:], is_positive[25:])
    assert pooled.pxap == pytest.approx(metrics.average_precision_score(is_positive, scores))


@given(st.integers(0, 1000), st.floats(0.05, 0.95))
def test_pxap_of_probabilities_is_within_a_threshold_step(seed, positive_fraction):
    rng = np.random.default_rng(seed)
    is_positive = rng.random(20_000) < positive_fraction
    scores = rng.beta(1 + is_positive, 2 - is_positive)
    expected = metrics.average_precision_score(is_positive, scores)
    assert PrecisionRecallCurve.from_scores(scores, is_positive).pxap == pytest.approx(
        expected, abs=1 / 255
    )


@given(arrays(np.uint8, 30), arrays(bool, 30))
def test_rates_are_at_the_best_mean_iou(scores, is_positive):
    assume(0 < is_positive.sum() < 30)

    def compute_mean_iou(threshold):
        return metrics.jaccard_score(is_positive, scores >= threshold, average="macro")

    rates = PrecisionRecallCurve.from_scores(scores, is_positive).compute_rates()
    threshold = round(rates.pop("threshold") * 255)
    assert compute_mean_iou(threshold) == pytest.approx(
        max(map(compute_mean_iou, np.unique(scores)))
    )
    (tnr, fpr), (fnr, tpr) = metrics.confusion_matrix(
        is_positive, scores >= threshold, normalize="true"
    )
    assert rates == pytest.approx({"tpr": tpr, "fnr": fnr, "tnr": tnr, "fpr": fpr})


def test_undefined_scores_are_none():
    confusion = ConfusionMatrix.from_indices(("a", "b"), np.zeros(5, int), np.zeros(5, int))
    assert (confusion.accuracy, confusion.kappa, confusion.f1) == (1, None, [1, None])
    for is_positive in (np.zeros(5, bool), np.ones(5, bool)):
        assert (
            PrecisionRecallCurve.from_scores(np.arange(5, dtype=np.uint8), is_positive).pxap is None
        )
