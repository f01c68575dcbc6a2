"""Deriving a study's rows, exports, reports, table and pooled scores from its saved work."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from napari_srma.core.atomic_write import remove_temporary_files, write_atomically
from napari_srma.core.errors import InputError
from napari_srma.core.maps import RunRecord, Segmentation
from napari_srma.core.progress import Progress
from napari_srma.core.quality import Quality, format_artefact_areas
from napari_srma.core.text import remove_directory_names
from napari_srma.io.annotations.drawn import ANNOTATIONS_SOURCE
from napari_srma.io.results import result_directory as files
from napari_srma.io.results.measurement_outlines import MeasurementOutlines
from napari_srma.io.results.slide_record import SlideSummary, TableColumns
from napari_srma.slides.slide import Slide
from napari_srma.study.report import update_study_report
from napari_srma.study.slide_store import SlideStore
from napari_srma.study.study import Study
from napari_srma.workflows.cohort.ground_truth import SlideTruth, compute_pooled_scores, score_slide

SCORES_FILENAME = "cohort-scores.json"
_REPORT_FILENAMES = files.MEASUREMENTS_FILENAME, files.REPORT_FILENAME


def _get_quality_columns(quality: Quality | None) -> TableColumns:
    if quality is None:
        return {}
    return {
        "quality": quality.status,
        "quality_reasons": " ".join(quality.reasons),
        "quality_accepted": quality.accepted,
    }


def _format_notice(record: RunRecord) -> str:
    """Return the warning that the command line prints for `record`, or ""."""
    if record.quality is None:
        return record.unreadable_tiles_warning
    if not record.quality.needs_acceptance:
        return ""
    return f"{record.slide} needs review. {' '.join(record.quality.reasons)}"


def _summarise_heatmaps(directory: Path) -> SlideSummary:
    summaries = list(map(files.read_summary, files.list_result_directories(directory)))
    columns: TableColumns = {}
    headlines = []
    for summary in summaries:
        if (heatmap := summary.heatmap) is None:
            continue
        marked_count, unmarked_count = (
            round(summary.area_mm2[code] / summary.grid.cell_mm2)
            for code in summary.classes.codes[:2]
        )
        fraction = marked_count / max(marked_count + unmarked_count, 1)
        columns = columns or {
            "mpp": summary.mpp,
            **_get_quality_columns(summary.quality),
            "unreadable_tiles": len(summary.unreadable_tiles),
            "class": heatmap.target,
            "threshold": heatmap.threshold,
        }
        columns[f"{summary.model}_sha256"] = summary.model_sha256
        columns[f"{summary.model}_marked_share"] = round(fraction, 6)
        for name, value in dict(heatmap.verdict or {}).items():
            columns[f"{summary.model}_{name}"] = value
        headlines.append(f"{summary.model} marks {fraction:.1%}")
    return SlideSummary(
        headline=f"{', '.join(headlines)} of the tissue",
        columns=columns,
        notice=_format_notice(summaries[0]) if summaries else "",
    )


def _measure_and_export(
    store: SlideStore,
    work_version: str,
    result: Segmentation,
    outlines: MeasurementOutlines,
    slide: Slide | None,
    progress: Progress,
) -> TableColumns:
    """Measure without the lock, and write the reports unless an edit has outdated them."""
    from napari_srma.reports.measurement_report import export_measurement
    from napari_srma.workflows.measure import measure

    try:
        measurement = measure(result, progress=progress, **outlines.to_measure_options())
    except InputError as error:  # An outline is invalid, but the map's areas are not.
        with store.lock():
            for filename in _REPORT_FILENAMES:
                (store.directory / filename).unlink(missing_ok=True)
        return {"not_measured": str(error)}
    with TemporaryDirectory() as staging_directory:
        for filename in _REPORT_FILENAMES:
            export_measurement(measurement, Path(staging_directory, filename), slide)
        with store.lock():
            for filename in _REPORT_FILENAMES if store.get_work_version() == work_version else ():
                with write_atomically(store.directory / filename) as temporary_path:
                    shutil.copyfile(Path(staging_directory, filename), temporary_path)
    return {
        name: round(value, 6) if isinstance(value, float) else value
        for name, value in measurement.figures.get_summary_metrics().items()
        if value is not None
    }


def summarise_slide(
    store: SlideStore, slide: Slide | None, truth: SlideTruth | None, progress: Progress
) -> tuple[SlideSummary, str]:
    """Bring the slide's exports and reports up to date, and compute its row.

    Returns the summary, and the `get_work_version()` of the files that it describes.
    """
    with store.lock():
        result = store.load_map()
        if result is None or result.record.heatmap:
            return _summarise_heatmaps(store.directory), store.get_work_version()
        is_renamed = slide is not None and slide.name != result.record.slide
        if slide and is_renamed:
            result = replace(result, record=result.record.model_copy(update={"slide": slide.name}))
        if is_renamed or (store.directory / files.AUTOSAVE_FILENAME).exists():
            result = store.save_map(result, slide)
        outlines = None
        if store.is_measured:
            store.enable_measuring()
            outlines = store.load_outlines()
        heatmap_summary = _summarise_heatmaps(store.directory / files.HEATMAP_DIRECTORY_NAME)
        work_version = store.get_work_version()
    record = result.record
    columns: TableColumns = {
        **record.model_dump(include={"mpp", "model", "model_sha256", "smoothed"}),
        **_get_quality_columns(record.quality),
        "edited": result.is_edited,
        "unreadable_tiles": len(record.unreadable_tiles),
        **{f"{code}_mm2": round(area, 6) for code, area in result.labels.area_mm2().items()},
    }
    headline = f"{result.labels.compute_tissue_mm2():.2f} mm² of tissue"
    if record.quality:
        artefact_mm2 = result.compute_artefact_mm2()
        columns["artefact_mm2"] = round(sum(artefact_mm2.values(), 0.0), 6)
        if artefact_mm2:
            headline += f" (left out: {format_artefact_areas(artefact_mm2)})"
        headline += f"; quality {record.quality.label}"
    if outlines is not None:
        columns |= _measure_and_export(store, work_version, result, outlines, slide, progress)
    for name, value in heatmap_summary.columns.items():
        columns.setdefault(name, value)
    score_columns, counts = score_slide(store.directory, truth, result, progress)
    columns |= score_columns
    summary = SlideSummary(
        headline=headline,
        columns=columns,
        notice=_format_notice(record),
        counts=counts,
    )
    return summary, work_version


def load_slide_truth(study: Study, slide_id: str) -> SlideTruth | None:
    source = study.get_truth_source(slide_id)
    return SlideTruth.from_json(source) if source else None


def _refresh_row(study: Study, slide_id: str, progress: Progress) -> None:
    row, truth = study.get_row(slide_id), load_slide_truth(study, slide_id)
    if row is None:
        return
    try:
        with study.open_linked_slide(slide_id) as slide:
            store = SlideStore(row.directory, slide_id)
            summary, work_version = summarise_slide(store, slide, truth, progress)
    except InputError as error:
        paths = [row.directory / files.SUMMARY_FILENAME, *filter(None, [row.path])]
        study.record_failure(slide_id, remove_directory_names(str(error), paths))
        return
    is_annotated = ANNOTATIONS_SOURCE in {row.columns.get("truth"), summary.columns.get("truth")}
    if (
        truth is None
        and not is_annotated
        and not row.columns.keys().isdisjoint({"truth", "not_scored"})
    ):
        # Version 0.4.0 did not record where the ground truth is.
        summary.columns["not_scored"] = "Run the slide again with its ground truth."
    study.record_summary(slide_id, summary, work_version)


def _write_pooled_scores(study: Study) -> dict[str, Any] | None:
    path = study.directory / SCORES_FILENAME
    with study.lock_table():
        remove_temporary_files(path)
        if not (slide_counts := study.list_evaluation_counts()):
            path.unlink(missing_ok=True)
            return None
        scores = compute_pooled_scores(slide_counts)
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(scores, indent=1))
    return scores


def refresh_study(
    study: Study, progress: Progress | None = None, *, verify: bool = False
) -> dict[str, Any] | None:
    """Recompute each stale row with its exports and reports, then the pooled scores and table.

    Args:
        study: The study to bring up to date.
        progress: Receives the progress, and can cancel the job. Unfinished rows stay stale.
        verify: Also check every slide's files for changes made outside the study.

    Returns:
        The scores pooled over the scored slides that are not excluded, or None if there are none.

    Raises:
        InputError: The table or the scores cannot be written.
    """
    progress = progress or Progress()
    slide_ids = study.list_stale_slide_ids(verify)
    progress.start_stage("Updating the table", len(slide_ids))
    for slide_id in slide_ids:
        _refresh_row(study, slide_id, progress.create_silent_child())
        progress.advance()
    scores = _write_pooled_scores(study)
    study.write_table()
    update_study_report(study, progress)
    return scores
