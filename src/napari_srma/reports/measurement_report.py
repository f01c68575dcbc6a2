"""Measurements as a report, outlines or JSON."""

from pathlib import Path

from napari_srma.analysis.measurement.metrics import Measurement
from napari_srma.core.atomic_write import write_atomically
from napari_srma.core.errors import InputError
from napari_srma.io.exports.zones import write_zones
from napari_srma.reports.rendering import write_document
from napari_srma.reports.slide_report import build_slide_report
from napari_srma.slides.slide import Slide


def check_slide(measurement: Measurement, slide: Slide | None) -> None:
    """Raise `InputError` if `slide` is not the slide that was measured."""
    record = measurement.result.record
    if slide and not record.matches_slide(slide.frame, slide.fingerprint):
        raise InputError(f"The map is of {record.slide}, and {slide.name} is another slide.")


def export_measurement(
    measurement: Measurement,
    path: str | Path,
    slide: Slide | None = None,
    *,
    overwrite: bool = False,
) -> None:
    """Write `measurement` in the format of `path`'s extension.

    Args:
        measurement: The result of `measure`.
        path: A report (.pdf or .html), the zones and fields in full-resolution slide pixels
            (.geojson), or the metrics, with areas in mm² and fractions from 0 to 1 (.json).
        slide: The slide for the report's H&E images. Without it, they show the map alone.
        overwrite: Replace an existing file with different content.

    Raises:
        ResultExistsError: `path` has different content and `overwrite` is false.
        InputError: The extension is unsupported, `slide` is not the measured slide, or `path`
            cannot be written.
    """
    path = Path(path)
    with write_atomically(path, overwrite=overwrite) as temporary_path:
        match path.suffix.lower():
            case ".html" | ".pdf":
                check_slide(measurement, slide)
                write_document(temporary_path, build_slide_report(measurement, slide))
            case ".geojson":
                write_zones(temporary_path, measurement)
            case ".json":
                temporary_path.write_text(measurement.figures.model_dump_json(indent=1), "utf-8")
            case _:
                raise InputError(f"Cannot export {path}. Use .pdf, .html, .geojson or .json.")
