"""Scoring a segmentation against ground truth on the same grid."""

from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import cv2
import numpy as np

from napari_srma.analysis.evaluation.class_matching import IGNORE_LABEL, format_class_label
from napari_srma.analysis.evaluation.confusion import ConfusionMatrix, map_predictions_to_labels
from napari_srma.analysis.evaluation.precision_recall import PrecisionRecallCurve
from napari_srma.core.classes import NOT_ANALYSED, ClassSet
from napari_srma.core.grid import Box, Window
from napari_srma.core.ground_truth import UNANNOTATED, GroundTruthMap
from napari_srma.core.label_sets import get_label_codes
from napari_srma.core.maps import MAX_SCORE, Segmentation
from napari_srma.core.progress import Progress

UNSCORED = 255
COMPLEX_STROMA_UM = 500
SUMMARY_METRICS = {
    "accuracy": "Accuracy",
    "kappa": "Kappa",
    "weighted_iou": "Weighted IoU",
    "dice": "Dice",
    "weighted_f1": "Weighted F1",
    "pxap": "PxAP",
}
_BLOCK_CELLS = 1024


@dataclass(frozen=True)
class EvaluationScores:
    confusion: ConfusionMatrix
    curve: PrecisionRecallCurve

    def get_summary_metrics(self) -> dict[str, float | None]:
        agreement = {
            name: getattr(self.confusion, name) for name in SUMMARY_METRICS if name != "pxap"
        }
        return agreement | {"pxap": self.curve.pxap}


@dataclass(frozen=True)
class RegionScores:
    """The scores of one connected component of the annotated area."""

    box: Box
    scores: EvaluationScores


@dataclass(frozen=True)
class ReferenceMap:
    """Ground truth expressed in a model's classes. `labels` maps each label to its codes."""

    labels: dict[str, frozenset[str]]
    values: np.ndarray
    """uint8: an index into `labels`, or `UNSCORED`."""
    annotated_mask: np.ndarray


def build_reference(
    truth: GroundTruthMap,
    matches: dict[str, str | None],
    classes: ClassSet,
    unannotated_negative: bool,
) -> ReferenceMap:
    """Relabel `truth`. With `unannotated_negative`, unannotated area is every unnamed class."""
    matched_labels = [
        None if matches[name] == IGNORE_LABEL else matches[name] for name in truth.names
    ]
    labels = {label: get_label_codes(label, classes) for label in matched_labels if label}
    remaining_codes = frozenset(classes.codes).difference(*labels.values())
    unannotated_label = None
    if unannotated_negative:
        if not remaining_codes:  # The truth already has a negative class, such as "benign".
            remaining_codes = max(labels.values(), key=len)
        unannotated_label = format_class_label(remaining_codes, classes)
        labels[unannotated_label] = remaining_codes
    label_indices = [
        list(labels).index(label) if label else UNSCORED
        for label in (unannotated_label, *matched_labels)
    ]
    return ReferenceMap(
        labels, np.array(label_indices, np.uint8)[truth.values], truth.values != UNANNOTATED
    )


def relabel_complex_stroma(reference: ReferenceMap, cell_um: float) -> ReferenceMap:
    """Relabel stroma near tumour as complex stroma, as in the SRMA paper."""
    if not {"TUM", "STR"} <= reference.labels.keys():
        return reference
    labels, values = reference.labels | {"CSTR": frozenset(["CSTR"])}, reference.values.copy()
    tumour_index, stroma_index, complex_index = map(list(labels).index, ("TUM", "STR", "CSTR"))
    non_tumour = (values != tumour_index).view(np.uint8)
    distances_um = cv2.distanceTransform(non_tumour, cv2.DIST_L2, cv2.DIST_MASK_PRECISE) * cell_um
    values[(distances_um <= COMPLEX_STROMA_UM) & (values == stroma_index)] = complex_index
    return ReferenceMap(labels, values, reference.annotated_mask)


class LabelComparison:
    """The truth and the prediction of each cell, as indices into `names`."""

    def __init__(
        self, result: Segmentation, reference: ReferenceMap, target_codes: frozenset[str]
    ) -> None:
        classes = result.labels.classes
        self.grid = result.labels.grid
        self.names, name_indices = map_predictions_to_labels(reference.labels, classes.codes)
        self.true_indices = np.where(
            result.labels.values == NOT_ANALYSED, np.uint8(UNSCORED), reference.values
        )
        lookup_table = np.full((UNSCORED + 1, len(classes) + 1), UNSCORED, np.uint8)
        lookup_table[: len(name_indices), 1:] = name_indices
        self.predicted_indices = lookup_table[self.true_indices, result.labels.values]
        self._target_channels = [result.scores.get_channel(code) for code in target_codes]
        # The model gave no scores where the user painted beyond the analysed region.
        self._has_scores = result.predicted != NOT_ANALYSED
        self._is_positive = np.array([codes <= target_codes for codes in reference.labels.values()])
        is_negative = [not codes & target_codes for codes in reference.labels.values()]
        self._is_ranked = self._is_positive | is_negative

    def get_error_mask(self, pair: tuple[int, int] | None = None) -> np.ndarray:
        """Return a mask of the misclassified cells, or of one (true, predicted) index `pair`."""
        if pair is None:
            return self.true_indices != self.predicted_indices
        return (self.true_indices == pair[0]) & (self.predicted_indices == pair[1])

    def compute_scores(
        self, window: Window, region_mask: np.ndarray | bool = True
    ) -> EvaluationScores:
        slices = window.slices
        scored_mask = (self.true_indices[slices] != UNSCORED) & region_mask
        true_indices = self.true_indices[slices][scored_mask]
        # A label that is only partly the target class is neither positive nor negative.
        is_ranked = self._is_ranked[true_indices] & self._has_scores[slices][scored_mask]
        channel_scores = [channel[slices][scored_mask] for channel in self._target_channels]
        target_scores = np.sum(channel_scores, axis=0).clip(0, MAX_SCORE)
        return EvaluationScores(
            ConfusionMatrix.from_indices(
                self.names, true_indices, self.predicted_indices[slices][scored_mask]
            ),
            PrecisionRecallCurve.from_scores(
                target_scores[is_ranked].astype(np.uint8),
                self._is_positive[true_indices][is_ranked],
            ),
        )

    def compute_pooled_scores(self) -> EvaluationScores:
        blocks = self.grid.window.split_into_tiles(_BLOCK_CELLS)
        block_scores = [self.compute_scores(block) for block in blocks]
        counts = reduce(add, (scores.confusion.counts for scores in block_scores))
        curve = reduce(add, (scores.curve for scores in block_scores))
        return EvaluationScores(ConfusionMatrix(self.names, counts), curve)

    def compute_region_scores(
        self, annotated_mask: np.ndarray, progress: Progress
    ) -> list[RegionScores]:
        scored_mask = (annotated_mask & (self.true_indices != UNSCORED)).view(np.uint8)
        _, components, stats, _ = cv2.connectedComponentsWithStats(scored_mask, connectivity=4)
        progress.start_stage("Scoring", len(stats))
        regions = []
        for component, (left, top, width, height, _) in enumerate(stats.tolist()[1:], start=1):
            window = Window(top, left, top + height, left + width)
            scores = self.compute_scores(window, components[window.slices] == component)
            regions.append(RegionScores(self.grid.crop_to_window(window).box, scores))
            progress.advance()
        return regions


@dataclass(frozen=True)
class Evaluation:
    """The scores of `result` against ground truth, pooled and for each annotated region."""

    name: str
    result: Segmentation
    truth_source: str
    matches: dict[str, str | None]
    target: str
    """The label of the positive class for PxAP."""
    comparison: LabelComparison
    pooled_scores: EvaluationScores
    region_scores: list[RegionScores]
    settings: dict[str, Any]
    notes: list[str]
    skipped_count: int = 0
    """The number of objects in the ground truth that are not regions. `notes` has their kinds."""

    def _convert_to_mm2(self, cell_count: float) -> float:
        return round(float(cell_count) * self.comparison.grid.cell_mm2, 6)

    def get_class_scores(self) -> dict[str, dict[str, float | None]]:
        confusion = self.pooled_scores.confusion.drop_absent_classes()
        columns = {name: getattr(confusion, name) for name in ("precision", "recall", "f1", "iou")}
        columns["area_mm2"] = [self._convert_to_mm2(cell_count) for cell_count in confusion.support]
        return {
            name: {column: values[index] for column, values in columns.items()}
            for index, name in enumerate(confusion.names)
        }

    def get_region_scores(self, max_count: int | None = None) -> list[dict[str, Any]]:
        return [
            {
                "region": region_number,
                "classes": list(region.scores.confusion.as_dict()),
                "box": [round(edge) for edge in region.box],
                "area_mm2": self._convert_to_mm2(region.scores.confusion.counts.sum()),
                **region.scores.get_summary_metrics(),
            }
            for region_number, region in enumerate(self.region_scores[:max_count], start=1)
        ]

    def as_dict(self) -> dict[str, Any]:
        """Return JSON-serialisable scores. Areas are mm², and an undefined score is None."""
        return {
            "format_version": 1,
            "result": self.name,
            "slide": self.result.record.slide,
            "model": self.result.record.model,
            "edited": self.result.is_edited,
            "truth": self.truth_source,
            "area_mm2": self._convert_to_mm2(self.pooled_scores.confusion.counts.sum()),
            **self.pooled_scores.get_summary_metrics(),
            "pxap_class": self.target,
            "rates": self.pooled_scores.curve.compute_rates(),
            "per_class": self.get_class_scores(),
            "confusion": self.pooled_scores.confusion.as_dict(),
            "matches": {name: label for name, label in self.matches.items() if label},
            "unmatched": [name for name, label in self.matches.items() if label is None],
            "skipped": self.skipped_count,
            "settings": self.settings,
            "notes": self.notes,
            "per_region": self.get_region_scores(),
            "curve": self.pooled_scores.curve.get_points(),
        }
