"""Formatting measurements for the panel, the terminal and the report."""

from napari_srma.analysis.measurement.metrics import Composition, MeasurementMetrics
from napari_srma.analysis.measurement.stroma_fields import StromaField
from napari_srma.core.classes import ClassSet

ZONE_TITLES = {
    "tumour_bed": "Tumour bed",
    "centre": "Centre",
    "inner_margin": "Inner margin",
    "outer_margin": "Outer margin",
    "macrodissection": "Macrodissection",
}


def format_percent(fraction: float | None) -> str:
    return "none" if fraction is None else f"{fraction:.1%}"


def format_length(length_um: float) -> str:
    """Return whole µm below 1 mm, and otherwise mm with two decimals."""
    return f"{length_um:.0f} µm" if round(length_um) < 1000 else f"{length_um / 1000:.2f} mm"


def get_named_fields(metrics: MeasurementMetrics) -> dict[str, StromaField]:
    fields = {"Your field": metrics.field} if metrics.field else {}
    for rank, field in enumerate(metrics.hotspots, start=1):
        fields[f"Hotspot {rank}"] = field
    return fields


def format_field(field: StromaField) -> str:
    if field.fault:
        return f"not valid: {field.fault}"
    return f"{format_percent(field.stroma_share)} stroma"


def format_stroma_summary(metrics: MeasurementMetrics) -> str:
    answer = f"{metrics.stroma_result.capitalize()}."
    if metrics.stroma_result == "unsuitable":
        return (
            f"{answer} The quality check asks for a review. There is no stroma category or area "
            "to dissect until you accept the slide."
        )
    if metrics.stroma_result == "no tumour found":
        tumour_mm2 = metrics.composition.area_mm2["TUM"]
        if not tumour_mm2:
            return answer
        return (
            f"{answer} The {tumour_mm2:.2g} mm² that the map marks as tumour is too scattered or "
            "uncertain for a bed: check it."
        )
    name, field = next(iter(get_named_fields(metrics).items()), ("", None))
    if field is None:
        return answer
    separator = " is" if field.fault else ":"
    return f"{answer} {name}{separator} {format_field(field)}."


def format_key_metrics(metrics: MeasurementMetrics) -> dict[str, str]:
    if "tumour_bed" not in metrics.zones:
        return {"Tumour bed": "none found"}
    zones, bed = metrics.zones, metrics.zones["tumour_bed"]
    fraction_sources = {
        "Mucin in the bed": (bed, "MUC"),
        "Necrosis and debris in the bed": (bed, "DEB"),
        "Lymphocyte-rich area, centre": (zones["centre"], "LYM"),
        "Lymphocyte-rich area, inner margin": (zones["inner_margin"], "LYM"),
        "Lymphocyte-rich area, outer margin": (zones["outer_margin"], "LYM"),
    }
    if dissection := zones.get("macrodissection"):
        fraction_sources["Tumour area in the macrodissection"] = dissection, "TUM"
    return {
        "Tumour bed": f"{bed.tissue_mm2:.2f} mm²",
        "Stroma % in the bed": format_percent(bed.stroma_share),
        **{
            name: format_percent(composition.share[code])
            for name, (composition, code) in fraction_sources.items()
            if code in composition.share
        },
        "Macrodissection": f"{dissection.tissue_mm2:.2f} mm²" if dissection else "withheld",
    }


def list_compositions(metrics: MeasurementMetrics) -> list[tuple[str, Composition]]:
    zones = [(ZONE_TITLES[zone], composition) for zone, composition in metrics.zones.items()]
    return [("Slide", metrics.composition), *zones, *metrics.regions.items()]


def format_composition_rows(composition: Composition, classes: ClassSet) -> list[list[str]]:
    """Return `[name, area in mm², percentage]` for each tissue class."""
    return [
        [
            tissue_class.name,
            f"{composition.area_mm2[tissue_class.code]:.2f}",
            format_percent(composition.share[tissue_class.code]),
        ]
        for tissue_class in classes
        if tissue_class.code in composition.share
    ]
