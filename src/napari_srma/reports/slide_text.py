"""The sentences of a slide's report: its quality flag, edits, method and settings."""

from napari_srma.analysis.measurement.formatting import ZONE_TITLES
from napari_srma.analysis.measurement.metrics import (
    BORDERLINE_TOLERANCE,
    Measurement,
    MeasurementMetrics,
)
from napari_srma.core.quality import format_artefact_areas
from napari_srma.reports.document import Text

_QUALITY_SENTENCES = {
    "ok": "Quality check: passed.",
    "review": "Quality check: NEEDS REVIEW.",
    "accepted": "Quality check: flagged, and accepted by the user.",
}


def _describe_edits(metrics: MeasurementMetrics) -> str:
    edits = ["the map"] if metrics.edited else []
    edits += [f"the {ZONE_TITLES[zone].lower()}" for zone in metrics.drawn]
    return f"Edited by hand: {', '.join(edits)}." if edits else "Nothing was edited by hand."


def describe_status(measurement: Measurement) -> Text:
    """Return the quality flag and the edits, as a warning if the slide is flagged."""
    result = measurement.result
    quality, warning = result.record.quality, result.record.unreadable_tiles_warning
    if quality is None:
        sentences = ["Quality check: not run, since an earlier version made this map."]
    else:
        sentences = [_QUALITY_SENTENCES[quality.label], *quality.reasons, *quality.notes]
    if areas := format_artefact_areas(result.compute_artefact_mm2()):
        sentences.append(f"Artefacts left out: {areas}.")
    if warning and warning not in sentences:
        sentences.append(warning)
    sentences.append(_describe_edits(measurement.figures))
    is_flagged = warning or (quality and quality.status == "review")
    return Text(" ".join(sentences), "warning" if is_flagged else "body")


def describe_method(measurement: Measurement) -> list[str]:
    """Return paragraphs that state the model, each setting and the limits of the figures."""
    metrics, record = measurement.figures, measurement.result.record
    settings, grid = metrics.settings, measurement.result.labels.grid
    bed = (
        "The tumour bed was drawn by hand."
        if "tumour_bed" in metrics.drawn
        else f"The tumour bed joins tumour that is less than {settings.gap_um:g} µm apart. "
        "It leaves out normal mucosa, luminal mucin and isolated specks of tumour."
    )
    return [
        f"The model {record.model} (SHA-256 {record.model_sha256[:16]}…) classified the tissue in "
        f"map pixels of {grid.cell_um:.3g} µm, {'with' if record.smoothed else 'without'} "
        f"smoothing. The slide has {record.mpp:.4g} µm per pixel ({record.mpp_source}).",
        f"{metrics.counted} A field is a circle {settings.field_mm:g} mm across. It is valid with "
        f"tumour on all four sides, and if at least {100 * settings.least_counted:g}% of it is "
        "tumour or stroma. Hotspots are the valid fields with the most stroma. Stroma-high is "
        f"above {100 * settings.stroma_high:g}%. A field within "
        f"{100 * BORDERLINE_TOLERANCE:g} percentage points of that is borderline.",
        f"{bed} The invasive margin reaches {settings.margin_um:g} µm to each side of its front, "
        "where that faces the wall and not the mucosa or the lumen.",
        "All percentages are of area. Lymphocyte-rich area is not a cell density, and tumour area "
        "is not a percentage of tumour nuclei.",
    ]
