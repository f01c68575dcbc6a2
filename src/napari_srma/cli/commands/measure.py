"""`napari-srma measure`."""

from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from napari_srma.analysis.measurement.settings import MeasureSettings
from napari_srma.cli.options import JsonOption, OverwriteOption
from napari_srma.cli.terminal import print_error, print_report, print_warning
from napari_srma.core.errors import InputError

if TYPE_CHECKING:
    from napari_srma.slides.slide import Slide


def _get_help(name: str) -> str:
    return (
        f"{MeasureSettings.get_help(name)} Unset: as saved, or {getattr(MeasureSettings(), name)}."
    )


def _parse_point(text: str) -> tuple[float, float]:
    try:
        x, y = map(float, text.split(","))
    except ValueError as error:
        raise InputError(f"--field '{text}' is not X,Y in pixels.") from error
    return x, y


def _open_report_slide(
    path: Path | None, result_directory: Path, slide_id: str
) -> "AbstractContextManager[Slide | None]":
    """Open `path`, or else the slide that the result's study is linked to, if there is one."""
    from napari_srma.slides.reader import open_slide
    from napari_srma.study.index import find_study_directory
    from napari_srma.study.study import Study

    if path:
        return open_slide(path)
    if study_directory := find_study_directory(result_directory.resolve()):
        with suppress(InputError):  # A read-only study cannot be opened.
            study = Study(study_directory)
            if study.get_row(slide_id):
                return study.open_linked_slide(slide_id)
    return nullcontext()


def run_measure(
    result: Annotated[Path, Argument(help="A result directory.")],
    slide: Annotated[
        Path | None, Option(help="The slide, for the report's images. Unset: the study's, if any.")
    ] = None,
    bed: Annotated[Path | None, Option(help="Your own outline of the tumour bed.")] = None,
    macrodissection: Annotated[Path | None, Option(help="Your own outline to dissect.")] = None,
    regions: Annotated[Path | None, Option(help="Outlines to measure, by name.")] = None,
    field: Annotated[str | None, Option(help="X,Y in pixels: the centre of your field.")] = None,
    field_mm: Annotated[float | None, Option(help=_get_help("field_mm"))] = None,
    margin_um: Annotated[float | None, Option(help=_get_help("margin_um"))] = None,
    gap_um: Annotated[float | None, Option(help=_get_help("gap_um"))] = None,
    stroma_high: Annotated[float | None, Option(help=_get_help("stroma_high"))] = None,
    least_counted: Annotated[float | None, Option(help=_get_help("least_counted"))] = None,
    lymphocytes_are_stroma: Annotated[
        bool,
        Option("--lymphocytes-are-stroma", help=MeasureSettings.get_help("lymphocytes_are_stroma")),
    ] = False,
    reviewer: Annotated[str | None, Option(help="The reviewer's name, for the report.")] = None,
    comment: Annotated[str | None, Option(help="A comment, for the report.")] = None,
    reset: Annotated[
        bool, Option("--reset", help="Ignore the saved zones, field, regions and settings.")
    ] = False,
    out: Annotated[
        list[Path] | None,
        Option(help="A .pdf, .html, .geojson or .json file. Unset: report.html in the result."),
    ] = None,
    overwrite: OverwriteOption = False,
    json: JsonOption = False,
) -> None:
    """Measure stroma, the tumour bed and its margin, and write a report.
    Without --out, the outlines, settings, reviewer and comment are saved with the result."""
    from napari_srma.analysis.measurement import formatting
    from napari_srma.io.results import result_directory as files
    from napari_srma.io.results.measurement_outlines import read_outlines
    from napari_srma.reports.measurement_report import check_slide, export_measurement
    from napari_srma.study.index import find_study_directory
    from napari_srma.workflows.measure import measure, override_outlines
    from napari_srma.workflows.save import edit_result_directory

    directory = files.find_result_directory(result) or result
    segmentation = files.load_result(directory)
    outlines = read_outlines(directory / files.OUTLINES_FILENAME)
    outlines = override_outlines(
        outlines.reset_outlines() if reset else outlines,
        segmentation.record,
        bed=bed,
        macrodissection=macrodissection,
        regions=regions,
        field=_parse_point(field) if field else None,
        field_mm=field_mm,
        margin_um=margin_um,
        gap_um=gap_um,
        stroma_high=stroma_high,
        least_counted=least_counted,
        lymphocytes_are_stroma=lymphocytes_are_stroma or None,
        reviewer=reviewer,
        comment=comment,
    )
    measurement = measure(segmentation, **outlines.to_measure_options())
    figures = measurement.figures
    with _open_report_slide(slide, directory, segmentation.record.get_slide_id()) as opened_slide:
        check_slide(measurement, opened_slide)
        for path in out or []:
            export_measurement(measurement, path, opened_slide, overwrite=overwrite)
        if not out:
            path = directory / files.REPORT_FILENAME
            try:
                with edit_result_directory(directory, segmentation.record.get_slide_id()) as store:
                    store.save_outlines(outlines)
                    export_measurement(measurement, path, opened_slide, overwrite=True)
                    if (figures_path := directory / files.MEASUREMENTS_FILENAME).exists():
                        export_measurement(measurement, figures_path, overwrite=True)
                if slide and find_study_directory(directory.resolve()):
                    # The study rewrote the report, and may not know where the slide is.
                    export_measurement(measurement, path, opened_slide, overwrite=True)
                print_warning(f"Wrote {path}.")
            except InputError as error:  # A read-only result can still be measured.
                print_error(error)
    if json:
        print_report(figures.model_dump(mode="json") | figures.get_summary_metrics(), as_json=True)
        return
    print(formatting.format_stroma_summary(figures), figures.counted, sep="\n")
    fields = formatting.get_named_fields(figures)
    print_report(
        {name: formatting.format_field(value) for name, value in fields.items()}, as_json=False
    )
    for ruler in figures.rulers:
        print(f"{ruler.name}: {formatting.format_length(ruler.length_um)}")
    print_report(formatting.format_key_metrics(figures), as_json=False)
    for name, composition in formatting.list_compositions(figures):
        percentages = (
            f"{code} {formatting.format_percent(fraction)}"
            for code, fraction in composition.share.items()
            if fraction
        )
        print(f"{name}, {composition.tissue_mm2:.2f} mm²: {', '.join(percentages)}")
