"""How well a heatmap ranks positive cells above negative ones (PxAP)."""

from dataclasses import dataclass

import numpy as np

from napari_srma.core.maps import MAX_SCORE


@dataclass(frozen=True)
class PrecisionRecallCurve:
    """Histograms of the scores of positive and negative cells. Adding curves pools the cells."""

    positives: np.ndarray
    negatives: np.ndarray

    @classmethod
    def from_scores(cls, scores: np.ndarray, is_positive: np.ndarray) -> "PrecisionRecallCurve":
        """Build from uint8 `scores`, or from probabilities, which are rounded to 256 levels."""
        if scores.dtype.kind == "f":
            scores = (scores.clip(0, 1) * MAX_SCORE).round().astype(np.uint8)
        return cls(
            *(
                np.bincount(scores[mask], minlength=MAX_SCORE + 1)
                for mask in (is_positive, ~is_positive)
            )
        )

    @classmethod
    def from_thresholds(
        cls, scores: np.ndarray, is_positive: np.ndarray, step_count: int
    ) -> "PrecisionRecallCurve":
        """Build from probabilities, with the inclusive thresholds 0, 1 / `step_count`, …, 1."""
        bin_indices = (scores.clip(0, 1) * step_count).astype(int)
        return cls(
            *(
                np.bincount(bin_indices[mask], minlength=step_count + 1)
                for mask in (is_positive, ~is_positive)
            )
        )

    def __add__(self, other: "PrecisionRecallCurve") -> "PrecisionRecallCurve":
        return PrecisionRecallCurve(
            self.positives + other.positives, self.negatives + other.negatives
        )

    @property
    def is_defined(self) -> bool:
        """Whether both kinds of cell occur. Without negatives, any heatmap would score 1."""
        return bool(self.positives.any() and self.negatives.any())

    def _accumulate_counts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the descending thresholds, and the true and false positive counts at each."""
        scores = np.flatnonzero(self.positives + self.negatives)[::-1]
        thresholds = scores / (len(self.positives) - 1)
        return thresholds, self.positives[scores].cumsum(), self.negatives[scores].cumsum()

    def get_points(self) -> dict[str, list[float]]:
        if not self.is_defined:
            return {"threshold": [], "precision": [], "recall": []}
        thresholds, true_positives, false_positives = self._accumulate_counts()
        return {
            "threshold": thresholds.tolist(),
            "precision": (true_positives / (true_positives + false_positives)).tolist(),
            "recall": (true_positives / true_positives[-1]).tolist(),
        }

    @property
    def pxap(self) -> float | None:
        if not self.is_defined:
            return None
        points = self.get_points()
        return float(np.diff(points["recall"], prepend=0) @ points["precision"])

    def compute_rates(self) -> dict[str, float | None]:
        """Return the threshold with the best mean foreground and background IoU, and its rates."""
        names = ("threshold", "tpr", "fnr", "tnr", "fpr")
        if not self.is_defined:
            return dict.fromkeys(names)
        thresholds, true_positives, false_positives = self._accumulate_counts()
        positive_count, negative_count = true_positives[-1], false_positives[-1]
        false_negatives = positive_count - true_positives
        foreground_iou = true_positives / (positive_count + false_positives)
        background_iou = (negative_count - false_positives) / (negative_count + false_negatives)
        best_index = (foreground_iou + background_iou).argmax()
        tpr = true_positives[best_index] / positive_count
        fpr = false_positives[best_index] / negative_count
        values = (thresholds[best_index], tpr, 1 - tpr, 1 - fpr, fpr)
        return dict(zip(names, map(float, values), strict=True))
