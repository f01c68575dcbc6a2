"""Describing how a slide's map, and the categories measured on it, differ after teaching."""

from typing import NamedTuple

from napari_srma.analysis.measurement.metrics import MeasurementMetrics, measure_segmentation
from napari_srma.core.maps import Segmentation
from napari_srma.core.progress import Progress
from napari_srma.io.results.measurement_outlines import MeasurementOutlines

_MUCINOUS_FRACTION = 0.5
"""A carcinoma is mucinous if more than this fraction of it is extracellular mucin."""
_MIN_SHARE_CHANGE = 0.002


class MapChanges(NamedTuple):
    classes: str
    """A sentence with each class's percentage of the tissue before and after, if it changed."""
    categories: list[str]
    """A sentence for each measurement that is now in another category."""


def _describe_class_changes(before: Segmentation, after: Segmentation) -> str:
    old, new = (result.labels.compute_tissue_fractions() for result in (before, after))
    changes = [
        (each.name.lower(), old.get(each.code, 0), new.get(each.code, 0))
        for each in after.labels.classes
    ]
    texts = [
        f"{name} from {old_share:.1%} to {new_share:.1%}"
        for name, old_share, new_share in sorted(changes, key=lambda row: -abs(row[2] - row[1]))
        if abs(new_share - old_share) >= _MIN_SHARE_CHANGE
    ]
    if not texts:
        return f"No class's share of this slide moved by {100 * _MIN_SHARE_CHANGE:g} points."
    return f"On this slide: {'; '.join(texts)}."


def _format_stroma_result(metrics: MeasurementMetrics) -> str:
    share = "" if metrics.stroma_share is None else f" ({metrics.stroma_share:.0%})"
    return f"'{metrics.stroma_result}'{share}"


def describe_category_changes(old: MeasurementMetrics, new: MeasurementMetrics) -> list[str]:
    sentences = []
    old_bed, new_bed = old.zones.get("tumour_bed"), new.zones.get("tumour_bed")
    if old_bed and new_bed:
        old_mucin, new_mucin = (bed.share.get("MUC") or 0 for bed in (old_bed, new_bed))
        if (old_mucin > _MUCINOUS_FRACTION) != (new_mucin > _MUCINOUS_FRACTION):
            sentences.append(
                f"Mucin in the tumour bed went from {old_mucin:.0%} to {new_mucin:.0%}, across the "
                f"{_MUCINOUS_FRACTION:.0%} that defines mucinous carcinoma."
            )
    elif old_bed or new_bed:
        sentences.append("The tumour bed is gone." if old_bed else "There is now a tumour bed.")
    if (old.stroma_result, old.stroma_category) != (new.stroma_result, new.stroma_category):
        sentences.append(
            f"The stroma result went from {_format_stroma_result(old)} to "
            f"{_format_stroma_result(new)}."
        )
    return sentences


def describe_map_changes(
    before: Segmentation,
    after: Segmentation,
    outlines: MeasurementOutlines | None = None,
    progress: Progress | None = None,
) -> MapChanges:
    """Compare two maps of one slide, measured with the user's `outlines` or with the defaults."""
    outlines, progress = outlines or MeasurementOutlines(), progress or Progress()
    old, new = (
        measure_segmentation(
            result, outlines.settings, outlines.zones, {}, outlines.field, progress
        ).figures
        for result in (before, after)
    )
    return MapChanges(_describe_class_changes(before, after), describe_category_changes(old, new))
