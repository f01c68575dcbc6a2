"""The rules that decide, from two models' predictions, whether the new model does harm."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from napari_srma.core.classes import BACKGROUND_CLASS, ClassSet
from napari_srma.core.errors import InputError
from napari_srma.core.label_sets import get_label_codes
from napari_srma.models.review import ClassChange, Finding, ModelReview

_MAX_RELATIVE_TUMOUR_LOSS = 0.05
_MIN_TUMOUR_LOSS = 0.015
_MAX_RECOGNITION_LOSS, _MIN_RECOGNITION_GAIN = 0.15, 0.05
_MAX_RELATIVE_SHARE_LOSS, _MIN_SHARE_LOSS = 0.4, 0.02
_MIN_CORRECTED_FRACTION = 0.7
_MIN_EVIDENCE_FRACTION = 0.002


class TumourTolerance(NamedTuple):
    """Tumour on a slide may move by the larger of these."""

    relative: float
    absolute: float
    """Also the limit on the rise of false tumour in the reference tissue."""
    reclassified: float
    """The limit on the points of the reference carcinomas that join or leave tumour, as a fraction
    of their tumour."""


TEACHING_TOLERANCE = TumourTolerance(relative=0.05, absolute=0.005, reclassified=0.015)
"""Strokes on one slide say nothing about the others."""
TUMOUR_TEACHING_TOLERANCE = TEACHING_TOLERANCE._replace(reclassified=0.005)
"""Strokes that add or remove tumour move single slides by up to seven times `reclassified`."""
TRAINING_TOLERANCE = TumourTolerance(relative=0.25, absolute=0.01, reclassified=np.inf)
"""Adapting or training on a laboratory's slides is meant to change their maps."""


class PairedPredictions(NamedTuple):
    """Two models' class indices at the same points. Every array has the shape `(point,)`."""

    name: str
    old: np.ndarray
    new: np.ndarray
    weights: np.ndarray
    labels: np.ndarray | None = None
    """The true labels, such as "TUM" or "STR+CSTR". "" is a carcinoma's glands and stroma."""
    is_slide: bool = True
    """Whether it is the user's tissue."""
    is_stain_misleading: bool = False
    """Whether the old predictions depend on the stain, and so are no standard to hold to."""
    stain_induced_classes: frozenset[int] = frozenset()
    """The indices of the classes that correcting the stain reduces, so that they may fall."""


def get_allowed_classes(labels: np.ndarray, classes: ClassSet) -> np.ndarray:
    """Return bool `(point, class)`: whether the class is right for the point.

    "" allows all classes, and a label that `classes` cannot express allows none.
    """

    def get_codes(label: str) -> list[str]:
        try:
            return list(get_label_codes(label, classes)) if label else classes.codes
        except InputError:
            return []

    names, indices = np.unique(labels, return_inverse=True)
    return np.array([np.isin(classes.codes, get_codes(str(name))) for name in names])[indices]


class _LabelledEvidence:
    """The predictions on labelled tissue whose labels the classes can express."""

    def __init__(self, pair: PairedPredictions, classes: ClassSet) -> None:
        assert pair.labels is not None
        allowed = get_allowed_classes(pair.labels, classes)
        is_scored = allowed.any(axis=1) & ~allowed.all(axis=1)
        self.allowed, self.weights = allowed[is_scored], pair.weights[is_scored]
        self.old, self.new = pair.old[is_scored], pair.new[is_scored]
        points = np.arange(len(self.allowed))
        self.was_right, self.is_right = (
            self.allowed[points, each] for each in (self.old, self.new)
        )

    def compute_means(self, mask: np.ndarray, *values: np.ndarray) -> tuple[float, float]:
        old, new = (float(np.average(each[mask], weights=self.weights[mask])) for each in values)
        return old, new

    def supports_change(self, index: int, is_increase: bool) -> bool:
        """Return whether the points that joined, or left, class `index` are mostly corrections."""
        source, target = (self.old, self.new) if is_increase else (self.new, self.old)
        weights = self.weights * ((target == index) & (source != index))
        corrected = weights @ (self.is_right & ~self.was_right)
        total = corrected + weights @ (self.was_right & ~self.is_right)
        has_evidence = total > _MIN_EVIDENCE_FRACTION * self.weights.sum()
        return bool(has_evidence and corrected >= _MIN_CORRECTED_FRACTION * total)


def _get_name(classes: ClassSet, index: int) -> str:
    return classes.members[index].name.lower()


def _get_commonest_name(classes: ClassSet, indices: np.ndarray, weights: np.ndarray) -> str:
    return _get_name(classes, int(np.bincount(indices, weights, len(classes)).argmax()))


def compute_shares(classes: ClassSet, pair: PairedPredictions) -> np.ndarray:
    """Return `(2, class)`: each class's fraction of the tissue, under the old and the new model."""
    is_glass = np.equal(classes.codes, BACKGROUND_CLASS.code)
    areas = np.array(
        [np.bincount(each, pair.weights, len(classes)) for each in (pair.old, pair.new)]
    )
    # One denominator, so that tissue that turns into glass counts as a loss of its own class only.
    return areas * ~is_glass / max(areas[:, ~is_glass].sum(axis=1).max(), 1e-9)


def _find_slide_harms(
    classes: ClassSet,
    pair: PairedPredictions,
    evidence: Sequence[_LabelledEvidence],
    tolerance: TumourTolerance,
) -> Iterator[Finding]:
    for index, (old, new) in enumerate(compute_shares(classes, pair).T):
        if classes.codes[index] == "TUM":
            is_large = abs(new - old) > max(tolerance.relative * old, tolerance.absolute)
        else:
            is_large = old - new > max(_MAX_RELATIVE_SHARE_LOSS * old, _MIN_SHARE_LOSS)
        if not is_large or (new < old and index in pair.stain_induced_classes):
            continue
        if any(each.supports_change(index, new > old) for each in evidence):
            continue
        others, own = (pair.old, pair.new) if new > old else (pair.new, pair.old)
        other_name = _get_commonest_name(
            classes, others, pair.weights * ((own == index) & (others != index))
        )
        verb, link = ("rises", "at the cost of") if new > old else ("falls", "becoming")
        text = (
            f"{_get_name(classes, index)} {verb} from {old:.1%} to {new:.1%} of the tissue, "
            f"mostly {link} {other_name}"
        )
        yield Finding(location=pair.name, text=text, is_on_slide=pair.is_slide)


def _review_reference(
    classes: ClassSet, reference: _LabelledEvidence, name: str, tolerance: TumourTolerance
) -> ModelReview:
    changes, harms, gains = [], [], []
    allowed_counts = reference.allowed.sum(axis=1)
    for index, tissue_class in enumerate(classes):
        # Stroma's label is a pair of classes, which is reported under its first.
        mask = (reference.allowed.argmax(axis=1) == index) & (allowed_counts <= 2)
        if not mask.any():
            continue
        old, new = reference.compute_means(mask, reference.was_right, reference.is_right)
        changes.append(ClassChange(tissue_class=tissue_class, recognised=(old, new)))
        max_loss = _MAX_RECOGNITION_LOSS
        if tissue_class.code == "TUM":
            max_loss = max(_MAX_RELATIVE_TUMOUR_LOSS * old, _MIN_TUMOUR_LOSS)
        text = f"it recognises {new:.0%} of the {_get_name(classes, index)}"
        if old - new > max_loss:
            lost_weights = reference.weights * (mask & reference.was_right & ~reference.is_right)
            other_name = _get_commonest_name(classes, reference.new, lost_weights)
            text += f", down from {old:.0%}, and mistakes it for {other_name}"
            harms.append(Finding(location=name, text=text))
        elif new - old > _MIN_RECOGNITION_GAIN:
            gains.append(Finding(location=name, text=f"{text}, up from {old:.0%}"))
    tumour_index = classes.codes.index("TUM")
    old, new = false_tumour = reference.compute_means(
        ~reference.allowed[:, tumour_index],
        reference.old == tumour_index,
        reference.new == tumour_index,
    )
    if abs(new - old) > tolerance.absolute:
        verb, findings = ("rises", harms) if new > old else ("falls", gains)
        text = f"false tumour {verb} from {old:.1%} to {new:.1%}"
        findings.insert(0, Finding(location=name, text=text))
    return ModelReview(
        changes=changes, false_tumour=false_tumour, harms=harms, gains=gains, checked_tissue=[name]
    )


def _find_carcinoma_harms(
    classes: ClassSet,
    reference: PairedPredictions,
    evidence: Sequence[_LabelledEvidence],
    tolerance: TumourTolerance,
) -> list[Finding]:
    """Judge the reference's mixed tumour regions, which have the borders that pure ones lack."""
    mask, name = reference.labels == "", "reference carcinomas"
    old, new, weights = reference.old[mask], reference.new[mask], reference.weights[mask]
    was_tumour, is_tumour = (each == classes.codes.index("TUM") for each in (old, new))
    fraction = np.count_nonzero(was_tumour != is_tumour) / max(was_tumour.sum(), 1)
    if fraction > tolerance.reclassified:
        text = f"{fraction:.1%} of the tumour area changes, and more may on other slides"
        return [Finding(location=name, text=text)]
    pair = PairedPredictions(name, old, new, weights, is_slide=False)
    return list(_find_slide_harms(classes, pair, evidence, tolerance))


def judge_predictions(
    classes: ClassSet,
    pairs: Sequence[PairedPredictions],
    tolerance: TumourTolerance,
    annotated: PairedPredictions | None = None,
) -> ModelReview:
    """Judge `pairs`, of which at most one, the reference tissue, has labels.

    A large change on an unlabelled slide is harm, unless the same change corrects errors in the
    reference tissue, or in `annotated`: annotations that the new model was not trained on.
    """
    evidence = [_LabelledEvidence(annotated, classes)] if annotated is not None else []
    review = ModelReview()
    if reference := next((pair for pair in pairs if pair.labels is not None), None):
        evidence.append(_LabelledEvidence(reference, classes))
        review = _review_reference(classes, evidence[-1], reference.name, tolerance)
        review = review.with_harms(*_find_carcinoma_harms(classes, reference, evidence, tolerance))
    judged = [pair for pair in pairs if pair.labels is None and not pair.is_stain_misleading]
    harms = [
        harm for pair in judged for harm in _find_slide_harms(classes, pair, evidence, tolerance)
    ]
    slides = [pair for pair in pairs if pair.is_slide]
    notes = [
        f"The stain of {pair.name} misleads the old model, so its changes are not judged."
        for pair in slides
        if pair.is_stain_misleading
    ]
    recognised = {change.tissue_class: change.recognised for change in review.changes}
    shares = np.mean([compute_shares(classes, pair) for pair in slides], axis=0) if slides else None
    changes = [
        ClassChange(
            tissue_class=tissue_class,
            recognised=recognised.get(tissue_class),
            share=None if shares is None else tuple(shares[:, index]),
        )
        for index, tissue_class in enumerate(classes)
        if tissue_class.code != BACKGROUND_CLASS.code and (slides or tissue_class in recognised)
    ]
    checked_tissue = review.checked_tissue + [pair.name for pair in judged if not pair.is_slide]
    if slide_count := sum(pair.is_slide for pair in judged):
        checked_tissue.append(f"{slide_count} of your slides")
    return review.model_copy(
        update={
            "changes": changes,
            "harms": harms + review.harms,
            "checked_tissue": checked_tissue,
            "notes": notes,
        }
    )
