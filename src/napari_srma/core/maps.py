"""Results: continuous scores, discrete labels, and a segmentation that holds both."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, Field

from napari_srma.core.classes import BACKGROUND_CLASS, NOT_ANALYSED, ClassSet
from napari_srma.core.corrections import EXCLUDED, UNCORRECTED, Corrections, merge_class_sets
from napari_srma.core.errors import InputError
from napari_srma.core.features import SlideFeatures
from napari_srma.core.grid import Box, Grid, Window
from napari_srma.core.quality import NO_ARTEFACT, Quality, measure_artefact_areas
from napari_srma.core.slide_frame import SlideFrame

MAX_SCORE = 255
"""The stored score for a probability of 1."""


@dataclass(frozen=True)
class ScoreMap:
    """Class probabilities on a grid."""

    grid: Grid
    classes: ClassSet
    values: np.ndarray
    """uint8, shape `(len(classes), *grid.shape)`: probability × 255, or 0 where not analysed."""

    def get_channel(self, code: str) -> np.ndarray:
        return self.values[self.classes.codes.index(code)]

    def select_class(self, code: str) -> "ScoreMap":
        tissue_class = self.classes.members[self.classes.codes.index(code)]
        return ScoreMap(self.grid, ClassSet((tissue_class,)), self.get_channel(code)[None])

    def probability(self, code: str) -> np.ndarray:
        """Return float32 probabilities of `grid.shape`. Raises `ValueError` if `code` is absent."""
        return self.get_channel(code) / np.float32(MAX_SCORE)

    def compute_uncertainty(self) -> np.ndarray:
        """Return 1 − the highest probability as float32 of `grid.shape`; 0 if not analysed."""
        max_scores = self.values.max(axis=0)
        return np.where(max_scores > 0, MAX_SCORE - max_scores, 0) / np.float32(MAX_SCORE)


@dataclass(frozen=True)
class LabelMap:
    """One class for each cell of a grid."""

    grid: Grid
    classes: ClassSet
    values: np.ndarray
    """uint8, shape `grid.shape`: `classes.get_label_value(code)` or `NOT_ANALYSED`."""

    @property
    def analysed_window(self) -> Window:
        """The bounding window of the analysed cells, or the whole grid if there are none."""
        return Window.from_mask(self.values > 0) if self.values.any() else self.grid.window

    @property
    def tissue_mask(self) -> np.ndarray:
        return (self.values != NOT_ANALYSED) & ~self.get_class_mask(BACKGROUND_CLASS.code)

    def get_class_mask(self, *codes: str) -> np.ndarray:
        """Return a bool mask of the cells with one of `codes`. Absent codes match no cell."""
        is_selected = np.zeros(256, bool)
        for code in self.classes.select_codes(*codes):
            is_selected[self.classes.get_label_value(code)] = True
        return is_selected[self.values]

    def area_mm2(self) -> dict[str, float]:
        """Return the area in mm² of each class, by code, including the background."""
        return {
            tissue_class.code: int(np.count_nonzero(self.values == value)) * self.grid.cell_mm2
            for value, tissue_class in self.classes.get_classes_by_value().items()
        }

    def compute_tissue_mm2(self) -> float:
        return sum(area for code, area in self.area_mm2().items() if code != BACKGROUND_CLASS.code)

    def compute_tissue_fractions(self) -> dict[str, float]:
        """Return each tissue class's fraction of the tissue area, or {} if there is no tissue."""
        areas = self.area_mm2()
        del areas[BACKGROUND_CLASS.code]
        total = sum(areas.values())
        return {code: area / total for code, area in areas.items()} if total else {}


class Verdict(BaseModel, frozen=True):
    """Whether a model finds a class anywhere in a region, with a `confidence` of 0.5 to 1."""

    found: bool
    confidence: float

    def __str__(self) -> str:
        return f"{'Found' if self.found else 'Not found'}, {self.confidence:.0%}"


class HeatmapRecord(BaseModel, frozen=True):
    """The parameters with which a heatmap was thresholded into a map."""

    method: str
    target: str
    threshold: float
    verdict: Verdict | None


Precision = Literal["int8", "bfloat16", "float16", "float32"]


class RunRecord(SlideFrame):
    """The provenance of a result: its slide, model and settings."""

    slide_id: str = Field("", pattern="^[0-9a-f]*$")
    """`Slide.fingerprint`. Empty in results saved before version 0.4."""
    mpp: float
    mpp_source: str
    model: str
    model_sha256: str
    smoothed: bool
    device: str
    precision: Precision | None = None
    """The arithmetic that the network ran in. None in results saved by 0.4.0, which used float."""
    seconds: float = 0.0
    unreadable_tiles: tuple[Box, ...] = ()
    heatmap: HeatmapRecord | None = None
    quality: Quality | None = None
    """None in results saved by version 0.4.0 or earlier."""

    def get_slide_id(self) -> str:
        return self.slide_id or self.compute_provisional_id()

    def matches_slide(self, frame: SlideFrame, slide_id: str) -> bool:
        if self.slide_id:
            return self.slide_id == slide_id
        return (self.slide, self.slide_size) == (frame.slide, frame.slide_size)

    @property
    def unreadable_tiles_warning(self) -> str:
        if not self.unreadable_tiles:
            return ""
        x, y, *_ = self.unreadable_tiles[0]
        return (
            f"{len(self.unreadable_tiles)} corrupt tile(s) of {self.slide} could not be read and "
            f'are marked "not analysed"; the first is at x {x:.0f}, y {y:.0f}.'
        )


@dataclass(frozen=True)
class Segmentation:
    """A slide's result. `labels`, `predicted` and `scores` share one grid and one class set."""

    labels: LabelMap
    """The labels that are displayed and exported, including the user's corrections."""
    predicted: np.ndarray
    """The model's labels without corrections: uint8, shape `labels.grid.shape`."""
    scores: ScoreMap
    record: RunRecord
    base_corrections: Corrections | None = None
    """Corrections made before this prediction, including those that it now agrees with."""
    features: SlideFeatures | None = None
    artefacts: np.ndarray | None = None
    """uint8, shape `labels.grid.shape`: an `ArtefactKind` or `NO_ARTEFACT`. None if there is none.

    Artefact cells keep their scores, and are `NOT_ANALYSED` in `predicted`. A class that is
    painted on one is a correction, which includes the cell again.
    """

    @property
    def needs_acceptance(self) -> bool:
        """Whether the quality check asks for a review, and the user has not accepted the result."""
        return self.record.quality is not None and self.record.quality.needs_acceptance

    def with_acceptance(self, is_accepted: bool) -> Self:
        """Return a copy, sharing all arrays, with `record.quality.accepted` set."""
        if self.record.quality is None:
            return self
        quality = self.record.quality.model_copy(update={"accepted": is_accepted})
        return replace(self, record=self.record.model_copy(update={"quality": quality}))

    @property
    def region_mask(self) -> np.ndarray:
        """The cells that were analysed, including glass and artefacts. Only these are paintable."""
        mask = self.predicted != NOT_ANALYSED
        return mask if self.artefacts is None else mask | (self.artefacts != NO_ARTEFACT)

    def get_excluded_artefacts(self) -> np.ndarray:
        """Return `artefacts` without the cells that the user has painted back in."""
        if self.artefacts is None:
            return np.zeros_like(self.predicted)
        return self.artefacts * (self.labels.values == NOT_ANALYSED)

    def compute_artefact_mm2(self) -> dict[str, float]:
        """Return the area of `get_excluded_artefacts()` by `ArtefactKind.key`, without zeros."""
        return measure_artefact_areas(self.get_excluded_artefacts(), self.labels.grid.cell_mm2)

    def restore_artefacts(self, mask: np.ndarray | None = None) -> Self:
        """Paint the excluded artefacts in the bool `mask`, or all, with their top-scoring class."""
        is_restored = self.get_excluded_artefacts() != NO_ARTEFACT
        if mask is not None:
            is_restored &= mask
        values = self.labels.values.copy()
        values[is_restored] = self.scores.values[:, is_restored].argmax(axis=0) + 1
        return replace(self, labels=replace(self.labels, values=values))

    def _correct_prediction(self, corrections: Corrections) -> np.ndarray:
        """Return `predicted` with `corrections`, which must be on the same grid and classes."""
        labels = corrections.apply_to_labels(self.predicted)
        if self.artefacts is None:
            return labels
        is_restored = (self.artefacts != NO_ARTEFACT) & (corrections.values != EXCLUDED)
        return np.where(is_restored, corrections.values, labels)

    @property
    def is_edited(self) -> bool:
        """Whether any corrections exist, even if the model now predicts the same labels."""
        return bool(self.base_corrections) or not np.array_equal(self.labels.values, self.predicted)

    def has_same_prediction(self, other: "Segmentation") -> bool:
        """Return whether one model predicted the same labels on the same grid for both."""
        return (
            self.record.model_sha256 == other.record.model_sha256
            and self.record.heatmap == other.record.heatmap
            and self.labels.grid == other.labels.grid
            and np.array_equal(self.predicted, other.predicted)
        )

    def get_corrections(self) -> Corrections:
        """Return `base_corrections`, updated with the later edits to `labels`."""
        grid, classes, labels = self.labels.grid, self.labels.classes, self.labels.values
        base_corrections = self.base_corrections or Corrections.create_empty(grid, classes)
        before = base_corrections.resample_to_grid(grid, classes)
        painted_values = np.where(labels == NOT_ANALYSED, np.uint8(EXCLUDED), labels)
        painted_values[labels == self.predicted] = UNCORRECTED
        is_changed = labels != self._correct_prediction(before)
        after = replace(before, values=np.where(is_changed, painted_values, before.values))
        return base_corrections.apply_change(before, after)

    def with_classes(self, other_classes: ClassSet) -> Self:
        """Add missing classes with zero scores. Raises `InputError` above 254 classes."""
        classes = merge_class_sets(self.labels.classes, other_classes)
        if classes == self.labels.classes:
            return self
        if len(classes) >= EXCLUDED:
            raise InputError(f"A map holds at most {EXCLUDED - 1} classes.")
        scores = np.pad(
            self.scores.values, [(0, len(classes) - len(self.scores.values)), (0, 0), (0, 0)]
        )
        labels = replace(self.labels, classes=classes)
        return replace(self, labels=labels, scores=ScoreMap(labels.grid, classes, scores))

    def apply_corrections(self, corrections: Corrections | None) -> Self:
        """Return the prediction with `corrections` applied, replacing any earlier ones."""
        if not corrections:
            return replace(
                self,
                labels=replace(self.labels, values=self.predicted.copy()),
                base_corrections=None,
            )
        if self.record.quality:  # A map by version 0.4.0 is in the file's frame too.
            corrections = corrections.convert_to_frame(self.record)
        result = self.with_classes(corrections.painted_classes)
        resampled = corrections.resample_to_grid(result.labels.grid, result.labels.classes)
        values = self._correct_prediction(resampled)
        return replace(
            result, labels=replace(result.labels, values=values), base_corrections=corrections
        )
