"""A model's class activation maps over a slide, and the masks and verdicts derived from them."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from napari_srma.core.classes import BACKGROUND_CLASS, NOT_ANALYSED, ClassSet, TissueClass
from napari_srma.core.errors import InputError
from napari_srma.core.grid import Grid, Window
from napari_srma.core.maps import (
    MAX_SCORE,
    HeatmapRecord,
    LabelMap,
    RunRecord,
    ScoreMap,
    Segmentation,
    Verdict,
)

VERDICT_FIELD_UM = 500
_OTHER_TISSUE_COLOUR = (120, 160, 200)


def select_target_class(classes: ClassSet, name: str | None, model_name: str) -> TissueClass:
    """Return the class `name`, or the default target. Raises `InputError` if there is no match."""
    target_class = classes.find_class(name) if name else classes.default_target
    if target_class is None or target_class.code == BACKGROUND_CLASS.code:
        codes = [code for code in classes.codes if code != BACKGROUND_CLASS.code]
        raise InputError(
            f"{model_name} has no heatmap for '{name}'. Choose from {', '.join(codes)}."
        )
    return target_class


def quantise_threshold(threshold: float) -> int:
    """Return the lowest stored score (0-255) at or above `threshold` (0-1)."""
    return int(np.ceil(round(threshold * MAX_SCORE, 6)))


@dataclass(frozen=True)
class Heatmap:
    """One model's heatmap of the class `target`. All arrays have shape `scores.grid.shape`."""

    target: TissueClass
    scores: ScoreMap
    """One channel: localisation × the class's local probability, on a fixed scale."""
    probability: np.ndarray | None
    """The local probability × 255 as uint8, or None for a model without class scores."""
    region_mask: np.ndarray
    """True for the analysed cells, including glass."""
    tissue_mask: np.ndarray
    method: str
    record: RunRecord
    artefacts: np.ndarray | None = None
    """The kind of each cell that is left out of `region_mask` as an artefact."""

    @property
    def values(self) -> np.ndarray:
        """uint8: the heatmap value × 255."""
        return self.scores.values[0]

    @cached_property
    def window(self) -> Window:
        return Window.from_mask(self.region_mask)

    @property
    def window_grid(self) -> Grid:
        return self.scores.grid.crop_to_window(self.window)

    @cached_property
    def _histogram(self) -> np.ndarray:
        return np.bincount(self.values[self.tissue_mask], minlength=MAX_SCORE + 1)

    @property
    def tissue_mm2(self) -> float:
        return int(self._histogram.sum()) * self.scores.grid.cell_mm2

    def marked_share(self, threshold: float) -> float:
        """Return the fraction of the tissue at or above `threshold` (0-1)."""
        return float(self._histogram[quantise_threshold(threshold) :].sum() / self._histogram.sum())

    @cached_property
    def verdict(self) -> Verdict | None:
        """The verdict of the most probable 500 µm field: a slide mean would hide a small tumour."""
        if self.probability is None:
            return None
        side = max(round(VERDICT_FIELD_UM / self.scores.grid.cell_um), 1)

        def sum_fields(values: np.ndarray) -> np.ndarray:
            return cv2.boxFilter(
                values[self.window.slices],
                cv2.CV_32F,
                (side, side),
                normalize=False,
                borderType=cv2.BORDER_CONSTANT,
            )

        score_sums = sum_fields(self.probability)
        tissue_counts = sum_fields(self.tissue_mask.view(np.uint8))
        # Ignore fields with less than half the tissue of the fullest field.
        is_valid = tissue_counts >= tissue_counts.max() / 2
        probability = float((score_sums[is_valid] / tissue_counts[is_valid]).max()) / MAX_SCORE
        confidence = round(max(probability, 1 - probability), 4)
        return Verdict(found=probability >= 0.5, confidence=confidence)

    def thresholded(self, threshold: float) -> Segmentation:
        """Segment at `threshold` (0-1) into the target class, other tissue and background."""
        target, grid = self.target, self.scores.grid
        other_tissue = TissueClass(f"not {target.code}", "Other tissue", _OTHER_TISSUE_COLOUR)
        classes = ClassSet((target, other_tissue, BACKGROUND_CLASS))
        background_mask = self.region_mask & ~self.tissue_mask
        values = np.full(grid.shape, NOT_ANALYSED, np.uint8)
        values[background_mask] = classes.get_label_value(BACKGROUND_CLASS.code)
        values[self.tissue_mask] = classes.get_label_value(other_tissue.code)
        target_mask = self.tissue_mask & (self.values >= quantise_threshold(threshold))
        values[target_mask] = classes.get_label_value(target.code)
        channels = [
            self.values,
            (MAX_SCORE - self.values) * self.tissue_mask,
            background_mask * np.uint8(MAX_SCORE),
        ]
        heatmap_record = HeatmapRecord(
            method=self.method, target=target.code, threshold=threshold, verdict=self.verdict
        )
        return Segmentation(
            labels=LabelMap(grid, classes, values),
            predicted=values.copy(),
            scores=ScoreMap(grid, classes, np.stack(channels)),
            record=self.record.model_copy(update={"heatmap": heatmap_record}),
            artefacts=self.artefacts,
        )

    def difference(self, other: "Heatmap", threshold: float | None = None) -> np.ndarray:
        """Return this heatmap minus `other`: float32 from −1 to 1, shape `window.shape`.

        With `threshold` (0-1), their masks are subtracted. Cells that either omits are 0.
        """
        indices = other.scores.grid.get_nearest_indices(self.window_grid)
        pair = np.stack([self.values[self.window.slices], other.values[indices]])
        pair = pair / MAX_SCORE if threshold is None else pair >= quantise_threshold(threshold)
        shared_mask = self.region_mask[self.window.slices] & other.region_mask[indices]
        return np.subtract(pair[0], pair[1], dtype=np.float32) * shared_mask
