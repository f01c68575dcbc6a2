"""The metrics of a tissue map. A `share` is a fraction from 0 to 1, or None if undefined."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import shapely
from pydantic import BaseModel

from napari_srma.analysis.evaluation.confusion import divide_or_none
from napari_srma.analysis.measurement.rulers import MeasuredRuler
from napari_srma.analysis.measurement.settings import MeasureSettings
from napari_srma.analysis.measurement.stroma_fields import (
    StromaField,
    StromaFieldAnalyser,
    get_stroma_codes,
)
from napari_srma.analysis.measurement.zones import ZoneFinder
from napari_srma.core.classes import BACKGROUND_CLASS
from napari_srma.core.errors import InputError
from napari_srma.core.geometry import make_valid_polygon, rasterise_geometry
from napari_srma.core.maps import LabelMap, Segmentation
from napari_srma.core.progress import Progress

StromaCategory = Literal["stroma-high", "stroma-low", "no valid field"]
StromaResult = Literal[StromaCategory, "borderline", "no tumour found", "unsuitable"]
BORDERLINE_TOLERANCE = 0.05
"""A stroma fraction this near the threshold is borderline: half a step of visual scoring."""


class Composition(BaseModel, frozen=True):
    tissue_mm2: float
    area_mm2: dict[str, float]
    share: dict[str, float | None]
    """Each class's fraction of the tissue, which excludes glass and unanalysed cells."""
    stroma_share: float | None
    """Stroma ÷ (stroma + tumour)."""

    @classmethod
    def from_labels(
        cls, labels: LabelMap, mask: np.ndarray | None, stroma_codes: list[str]
    ) -> "Composition":
        values = labels.values if mask is None else labels.values[mask]
        counts = np.bincount(values.ravel(), minlength=len(labels.classes) + 1)[1:].tolist()
        cell_counts = dict(zip(labels.classes.codes, counts, strict=True))
        del cell_counts[BACKGROUND_CLASS.code]
        tissue_count = sum(cell_counts.values())
        stroma_count = sum(cell_counts[code] for code in stroma_codes)
        has_tumour_and_stroma = stroma_codes and cell_counts.get("TUM")
        return cls(
            tissue_mm2=tissue_count * labels.grid.cell_mm2,
            area_mm2={code: count * labels.grid.cell_mm2 for code, count in cell_counts.items()},
            share={
                code: divide_or_none(count, tissue_count) for code, count in cell_counts.items()
            },
            stroma_share=divide_or_none(stroma_count, stroma_count + cell_counts["TUM"])
            if has_tumour_and_stroma
            else None,
        )


class MeasurementMetrics(BaseModel, frozen=True):
    """The content of measurements.json."""

    format_version: Literal[1] = 1
    slide: str
    model: str
    edited: bool
    composition: Composition
    regions: dict[str, Composition]
    zones: dict[str, Composition]
    """tumour_bed, centre, inner_margin, outer_margin and macrodissection; none without a bed.

    A result that needs acceptance has no macrodissection.
    """
    drawn: list[str]
    """The zones that the user outlined."""
    hotspots: list[StromaField]
    field: StromaField | None
    """The field that the user placed."""
    stroma_share: float | None
    """The stroma fraction of `field`, or else of the first hotspot."""
    stroma_category: StromaCategory
    """The side of the threshold, or "no valid field" whenever `stroma_share` is None."""
    stroma_result: StromaResult
    """The answer to display: `stroma_category`, "borderline", or why there is no category."""
    rulers: list[MeasuredRuler] = []
    counted: str
    """A description of the classes that count as stroma."""
    settings: MeasureSettings

    def get_summary_metrics(self) -> dict[str, float | str | None]:
        def get_fraction(zone: str, code: str) -> float | None:
            return self.zones[zone].share.get(code) if zone in self.zones else None

        bed, field = self.zones.get("tumour_bed"), self.field or next(iter(self.hotspots), None)
        return {
            "stroma_result": self.stroma_result,
            "stroma_category": self.stroma_category,
            "field_stroma_share": self.stroma_share,
            "field_x": field.x if field else None,
            "field_y": field.y if field else None,
            "bed_mm2": bed.tissue_mm2 if bed else 0,
            "bed_stroma_share": bed.stroma_share if bed else None,
            "bed_mucin_share": get_fraction("tumour_bed", "MUC"),
            "bed_necrosis_share": get_fraction("tumour_bed", "DEB"),
            "centre_lymphocyte_share": get_fraction("centre", "LYM"),
            "inner_margin_lymphocyte_share": get_fraction("inner_margin", "LYM"),
            "outer_margin_lymphocyte_share": get_fraction("outer_margin", "LYM"),
            "macrodissection_tumour_share": get_fraction("macrodissection", "TUM"),
            "ruler_lengths": "; ".join(
                f"{ruler.name}: {ruler.length_um / 1000:.3f} mm" for ruler in self.rulers
            )
            or None,
        }


@dataclass(frozen=True)
class Measurement:
    """The metrics (`figures`) of `result`, and the zones in which they were measured."""

    result: Segmentation
    figures: MeasurementMetrics
    masks: dict[str, np.ndarray]
    """Each zone's bool mask, shape `result.labels.grid.shape`."""
    reviewer: str = ""
    comment: str = ""


def _describe_counted_classes(labels: LabelMap, stroma_codes: list[str]) -> str:
    if not (stroma_codes and "TUM" in labels.classes.codes):
        return (
            "There is no stroma percentage, since the model lacks tumour or stroma as a class of "
            "its own."
        )
    names = {tissue_class.code: tissue_class.name.lower() for tissue_class in labels.classes}
    excluded_names = [name for code, name in names.items() if code not in {*stroma_codes, "TUM"}]
    return (
        f"Stroma % is stroma ÷ (stroma + {names['TUM']}). Counted as stroma: "
        f"{', '.join(names[code] for code in stroma_codes)}. Left out: {', '.join(excluded_names)}."
    )


def _rasterise_outline(labels: LabelMap, outline: shapely.Geometry, description: str) -> np.ndarray:
    mask = rasterise_geometry(make_valid_polygon(outline), labels.grid)
    if not mask.any():
        raise InputError(
            f"{description} lies off the slide, or covers no map pixel. Draw it again."
        )
    return mask


def _categorise_stroma(fraction: float | None, threshold: float) -> StromaCategory:
    if fraction is None:
        return "no valid field"
    return "stroma-high" if fraction > threshold else "stroma-low"


def _get_stroma_result(
    result: Segmentation, bed: np.ndarray, fraction: float | None, threshold: float
) -> StromaResult:
    if result.needs_acceptance:
        return "unsuitable"
    if fraction is None and "TUM" in result.labels.classes.codes and not bed.any():
        return "no tumour found"
    if fraction is not None and round(abs(fraction - threshold), 9) <= BORDERLINE_TOLERANCE:
        return "borderline"
    return _categorise_stroma(fraction, threshold)


def measure_segmentation(
    result: Segmentation,
    settings: MeasureSettings,
    zone_outlines: Mapping[str, shapely.Geometry],
    regions: Mapping[str, shapely.Geometry],
    field_centre: tuple[float, float] | None,
    progress: Progress,
) -> Measurement:
    """Measure `result`. `zone_outlines` may override "tumour_bed" and "macrodissection"."""
    labels, stroma_codes = result.labels, get_stroma_codes(result.labels, settings)
    progress.start_stage("Measuring", 3)
    masks = {
        zone: _rasterise_outline(labels, outline, f"The outline of the {zone.replace('_', ' ')}")
        for zone, outline in zone_outlines.items()
    }
    finder = ZoneFinder(result)
    bed = masks["tumour_bed"] if "tumour_bed" in masks else finder.find_bed(settings.gap_um)
    progress.advance()
    if bed.any():
        dissection_mask = masks.get("macrodissection")
        if dissection_mask is None:
            dissection_mask = finder.find_dissection(bed)
        margin_masks = finder.find_margins(bed, settings.margin_um)
        masks = {"tumour_bed": bed, **margin_masks, "macrodissection": dissection_mask}
    if result.needs_acceptance:
        masks.pop("macrodissection", None)
    progress.advance()
    analyser = StromaFieldAnalyser(labels, settings)
    hotspots = analyser.find_hotspots(bed) if stroma_codes and not result.needs_acceptance else []
    user_field = analyser.measure_field(*field_centre) if field_centre and stroma_codes else None
    stroma_fraction = next((field.stroma_share for field in (user_field, *hotspots) if field), None)
    if result.needs_acceptance:
        stroma_fraction = None
    progress.advance()
    region_compositions = {}
    for name, outline in regions.items():
        mask = _rasterise_outline(labels, outline, f"The region '{name}'")
        region_compositions[name] = Composition.from_labels(labels, mask, stroma_codes)
    metrics = MeasurementMetrics(
        slide=result.record.slide,
        model=result.record.model,
        edited=result.is_edited,
        composition=Composition.from_labels(labels, None, stroma_codes),
        regions=region_compositions,
        zones={zone: Composition.from_labels(labels, masks[zone], stroma_codes) for zone in masks},
        drawn=sorted(zone_outlines),
        hotspots=hotspots,
        field=user_field,
        stroma_share=stroma_fraction,
        stroma_category=_categorise_stroma(stroma_fraction, settings.stroma_high),
        stroma_result=_get_stroma_result(result, bed, stroma_fraction, settings.stroma_high),
        counted=_describe_counted_classes(labels, stroma_codes),
        settings=settings,
    )
    return Measurement(result, metrics, masks)
