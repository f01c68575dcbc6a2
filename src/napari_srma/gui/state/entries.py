"""The slides and results of a session. Only `Session` modifies entries that it holds."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from napari_srma.core.errors import InputError
from napari_srma.core.maps import RunRecord, Segmentation
from napari_srma.gui.state.calibration import format_recalibration_warning, recalibrate_segmentation
from napari_srma.gui.state.study_link import SlideReference
from napari_srma.slides.fingerprint import hash_samples
from napari_srma.slides.resolution import Resolution
from napari_srma.slides.slide import Slide


def format_map_name(record: RunRecord) -> str:
    return f"{record.model} {'mask' if record.heatmap else 'map'}: {record.slide}"


def _replace_label_values(segmentation: Segmentation, values: np.ndarray) -> Segmentation:
    return replace(segmentation, labels=replace(segmentation.labels, values=values))


@dataclass(eq=False)
class SlideEntry:
    """A slide with its results. If only results are open, `slide` is None."""

    name: str
    slide: Slide | None = None
    resolution_override: Resolution | None = None
    """The resolution that the user or a saved result set in place of the file's."""
    results: list[ResultEntry] = field(default_factory=list)
    active_result: ResultEntry | None = None
    path: Path | None = None
    """The slide's file, if this plugin opened it."""

    @property
    def reference(self) -> SlideReference:
        if self.active_result is not None:
            return self.active_result.reference
        assert self.slide is not None
        return SlideReference(self.slide.fingerprint, self.slide.name, self.path)

    @property
    def resolution(self) -> Resolution:
        if self.slide is not None:
            return self.slide.resolution
        return self.resolution_override or Resolution()


class ResultEntry:
    """An editable tissue map, or a heatmap's mask."""

    def __init__(
        self,
        segmentation: Segmentation,
        *,
        directory: Path | None = None,
        taught_model: bytes | None = None,
        is_study_map: bool = False,
    ) -> None:
        self.uncalibrated = segmentation
        """At the resolution that the model ran at. Its label array is painted in place."""
        self.directory = directory
        """The directory that the result was opened from."""
        self.taught_model = taught_model
        """The content of the model file, if learning from corrections produced this result."""
        self.is_study_map = is_study_map
        """Whether selecting this result makes it the slide's map in the study."""
        self.has_imported_corrections = False
        """Whether it has corrections from a result directory, which the study may lack."""
        self.name = format_map_name(segmentation.record)
        self.slide_entry: SlideEntry | None = None

    @property
    def resolution(self) -> Resolution:
        return self.slide_entry.resolution if self.slide_entry else Resolution()

    @property
    def slide(self) -> Slide | None:
        return self.slide_entry.slide if self.slide_entry else None

    @property
    def segmentation(self) -> Segmentation:
        """A live view at the slide's current resolution. Pass jobs a snapshot instead."""
        return self.apply_calibration(self.uncalibrated)

    @property
    def calibration_warning(self) -> str:
        record = self.uncalibrated.record
        return format_recalibration_warning(record, self.resolution, remedy="Segment again.")

    @property
    def is_heatmap_mask(self) -> bool:
        return self.uncalibrated.record.heatmap is not None

    @property
    def short_name(self) -> str:
        """The model's name, unless the user renamed the layer."""
        record = self.uncalibrated.record
        return self.name.replace(format_map_name(record), record.model)

    @property
    def slide_id(self) -> str:
        """The key of the slide's saved work. Results from before version 0.4 record none."""
        record = self.uncalibrated.record
        if record.slide_id:
            return record.slide_id
        if self.slide is not None:
            return self.slide.fingerprint
        return hash_samples(record.slide_size, [record.slide.encode()])

    @property
    def reference(self) -> SlideReference:
        path = self.slide_entry.path if self.slide_entry else None
        return SlideReference(self.slide_id, self.uncalibrated.record.slide, path, self.directory)

    def apply_calibration(self, segmentation: Segmentation) -> Segmentation:
        """Return `segmentation` at the slide's current resolution."""
        return recalibrate_segmentation(segmentation, self.resolution)

    def set_label_values(self, values: np.ndarray) -> None:
        """Share `values`, the array that the user paints on."""
        self.uncalibrated = _replace_label_values(self.uncalibrated, np.asarray(values))

    def create_snapshot(self, values: np.ndarray | None = None) -> Segmentation:
        """Copy `segmentation`, optionally with other label `values`.

        Raises `InputError` if a painted label is not a class.
        """
        labels = self.uncalibrated.labels
        if values is None:
            values = labels.values
        max_label, class_count = np.max(values), len(labels.classes)
        if max_label > class_count:
            raise InputError(
                f"'{self.name}' is painted with label {max_label}, but its classes are 1 to "
                f"{class_count}. Repaint those map pixels with a class from the legend."
            )
        return _replace_label_values(self.segmentation, np.array(values, np.uint8))

    def create_sanitised_snapshot(self) -> Segmentation:
        """Copy `uncalibrated`, with the prediction in place of labels that are not classes."""
        labels = self.uncalibrated.labels
        is_class = (labels.values >= 0) & (labels.values <= len(labels.classes))
        values = np.where(is_class, labels.values, self.uncalibrated.predicted)
        return _replace_label_values(self.uncalibrated, values.astype(np.uint8))

    def release_features(self) -> None:
        """Free the cached network features, which only speed up learning."""
        self.uncalibrated = replace(self.uncalibrated, features=None)
