"""Agreement between true and predicted classes. An undefined score is None."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np


def divide_or_none(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None


def map_predictions_to_labels(
    labels: Mapping[str, frozenset[str]], codes: Sequence[str]
) -> tuple[tuple[str, ...], np.ndarray]:
    """Return confusion matrix names, and the name index for each (true label, predicted code).

    A label denotes a set of classes. A prediction in the true label's set is correct; any other
    counts as the narrowest label that contains it, or else as its own code.
    """
    names = tuple(dict.fromkeys([*labels, *codes]))

    def get_name_index(true_label: str, code: str) -> int:
        containing_labels = [label for label, label_codes in labels.items() if code in label_codes]
        narrowest = min(containing_labels, key=lambda label: len(labels[label]), default=code)
        return names.index(true_label if true_label in containing_labels else narrowest)

    return names, np.array(
        [[get_name_index(true_label, code) for code in codes] for true_label in labels]
    )


@dataclass(frozen=True)
class ConfusionMatrix:
    names: tuple[str, ...]
    counts: np.ndarray
    """Shape `(len(names), len(names))`: true class by predicted class."""

    @classmethod
    def from_indices(
        cls, names: tuple[str, ...], true_indices: np.ndarray, predicted_indices: np.ndarray
    ) -> "ConfusionMatrix":
        """Count the pairs of two equally sized arrays of indices into `names`."""
        class_count = len(names)
        pair_indices = np.ravel(true_indices).astype(np.intp) * class_count + np.ravel(
            predicted_indices
        )
        return cls(
            names,
            np.bincount(pair_indices, minlength=class_count**2).reshape(class_count, class_count),
        )

    def drop_absent_classes(self) -> "ConfusionMatrix":
        """Remove the classes that occur in neither the truth nor the prediction."""
        present = np.flatnonzero(self.support + self._predicted_counts)
        return ConfusionMatrix(
            tuple(self.names[index] for index in present), self.counts[np.ix_(present, present)]
        )

    def as_dict(self) -> dict[str, dict[str, int]]:
        """Return the non-zero counts, keyed by true and then by predicted class."""
        return {
            true_name: {name: count for name, count in zip(self.names, row, strict=True) if count}
            for true_name, row in zip(self.names, self.counts.tolist(), strict=True)
            if any(row)
        }

    @property
    def support(self) -> np.ndarray:
        return self.counts.sum(axis=1, dtype=float)

    @property
    def _predicted_counts(self) -> np.ndarray:
        return self.counts.sum(axis=0, dtype=float)

    def _divide_per_class(
        self, numerators: np.ndarray, denominators: np.ndarray
    ) -> list[float | None]:
        return [
            divide_or_none(numerator, denominator)
            for numerator, denominator in zip(numerators, denominators, strict=True)
        ]

    def _compute_weighted_mean(
        self, scores: list[float | None], weights: np.ndarray
    ) -> float | None:
        return divide_or_none(np.dot([score or 0 for score in scores], weights), weights.sum())

    @property
    def recall(self) -> list[float | None]:
        return self._divide_per_class(self.counts.diagonal(), self.support)

    @property
    def precision(self) -> list[float | None]:
        return self._divide_per_class(self.counts.diagonal(), self._predicted_counts)

    @property
    def f1(self) -> list[float | None]:
        return self._divide_per_class(
            2 * self.counts.diagonal(), self.support + self._predicted_counts
        )

    @property
    def iou(self) -> list[float | None]:
        true_positives = self.counts.diagonal()
        return self._divide_per_class(
            true_positives, self.support + self._predicted_counts - true_positives
        )

    @property
    def weighted_iou(self) -> float | None:
        return self._compute_weighted_mean(self.iou, self.support)

    @property
    def dice(self) -> float | None:
        """The unweighted mean F1 of the classes that occur in the truth."""
        return self._compute_weighted_mean(self.f1, self.support > 0)

    @property
    def accuracy(self) -> float | None:
        return divide_or_none(self.counts.trace(), self.counts.sum())

    @property
    def balanced_accuracy(self) -> float | None:
        return self._compute_weighted_mean(self.recall, self.support > 0)

    @property
    def weighted_f1(self) -> float | None:
        return self._compute_weighted_mean(self.f1, self.support)

    @property
    def kappa(self) -> float | None:
        """Cohen's kappa, or None if the truth and the prediction are the same single class."""
        total, chance_agreement = self.support.sum(), self.support @ self._predicted_counts
        return divide_or_none(
            total * self.counts.trace() - chance_agreement, total**2 - chance_agreement
        )
