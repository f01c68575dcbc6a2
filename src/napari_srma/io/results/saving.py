"""Saving results: staging their files, archiving what they replace, and committing them."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from napari_srma.core.atomic_write import (
    create_temporary_directory,
    has_different_content,
    sync_file,
)
from napari_srma.core.errors import InputError, ResultExistsError
from napari_srma.core.maps import LabelMap, Segmentation
from napari_srma.core.quality import ARTEFACT_CLASSES
from napari_srma.io.exports.geojson import write_geojson
from napari_srma.io.exports.overview import write_overview
from napari_srma.io.exports.rasters import write_label_png, write_label_tiff, write_score_tiff
from napari_srma.io.exports.tables import write_areas
from napari_srma.io.results.corrections import write_corrections
from napari_srma.io.results.history import archive_files, get_entry_directory, list_history
from napari_srma.io.results.result_directory import (
    ANNOTATIONS_FILENAME,
    AREAS_FILENAME,
    ARTEFACTS_FILENAME,
    AUTOSAVE_FILENAME,
    CORRECTIONS_FILENAME,
    HEATMAP_FILENAME,
    JOURNAL_DIRECTORY_NAME,
    LABEL_IMAGE_FILENAME,
    LABELS_FILENAME,
    MEASUREMENTS_FILENAME,
    OUTLINES_FILENAME,
    OVERVIEW_FILENAME,
    PREDICTION_FILENAME,
    REPORT_FILENAME,
    SCORES_FILENAME,
    SUMMARY_FILENAME,
    ResultSummary,
    finish_interrupted_save,
    load_result,
    read_summary,
    write_summary,
)
from napari_srma.slides.slide import Slide


def _write_files(result: Segmentation, directory: Path, slide: Slide | None) -> ResultSummary:
    labels = result.labels
    with ThreadPoolExecutor(3) as pool:  # These are the slow writers.
        futures = [
            pool.submit(write_score_tiff, directory / SCORES_FILENAME, result.scores),
            pool.submit(write_geojson, directory / ANNOTATIONS_FILENAME, labels, result.record),
            pool.submit(write_overview, directory / OVERVIEW_FILENAME, labels, slide),
        ]
    for future in futures:
        future.result()
    write_label_tiff(directory / LABELS_FILENAME, labels)
    write_label_tiff(directory / PREDICTION_FILENAME, replace(labels, values=result.predicted))
    if heatmap := result.record.heatmap:
        write_score_tiff(directory / HEATMAP_FILENAME, result.scores.select_class(heatmap.target))
    if result.artefacts is not None:
        artefacts = LabelMap(labels.grid, ARTEFACT_CLASSES, result.artefacts)
        write_label_tiff(directory / ARTEFACTS_FILENAME, artefacts)
    write_label_png(directory / LABEL_IMAGE_FILENAME, labels)
    write_areas(directory / AREAS_FILENAME, labels)
    corrections = result.get_corrections() if result.is_edited else None
    if corrections:
        write_corrections(directory / CORRECTIONS_FILENAME, corrections, result.record.slide_id)
    quality = result.record.quality
    if quality:
        quality = quality.model_copy(update={"artefact_mm2": result.compute_artefact_mm2()})
    summary = ResultSummary(
        **dict(result.record) | {"quality": quality},
        area_mm2={code: round(area, 6) for code, area in labels.area_mm2().items()},
        edited=result.is_edited,
        grid=labels.grid,
        classes=labels.classes,
    )
    write_summary(directory / SUMMARY_FILENAME, summary)
    return summary


def _contains_different_result(
    directory: Path, staging_directory: Path, summary: ResultSummary
) -> bool:
    if (directory / SUMMARY_FILENAME).exists():
        try:
            saved_summary = read_summary(directory)
        except InputError:
            return True
        if saved_summary.model_copy(update={"seconds": summary.seconds}) != summary:
            return True
    files = (file for file in staging_directory.iterdir() if file.name != SUMMARY_FILENAME)
    if (directory / AUTOSAVE_FILENAME).exists():
        return True
    has_corrections = (directory / CORRECTIONS_FILENAME).exists()
    if has_corrections and not (staging_directory / CORRECTIONS_FILENAME).exists():
        return True
    return any(has_different_content(directory / file.name, file) for file in files)


def archive_corrections(directory: Path, description: str) -> None:
    """Copy the file with the current corrections of `directory` to its history."""
    paths = [directory / AUTOSAVE_FILENAME, directory / CORRECTIONS_FILENAME]
    archive_files(
        directory, [path for path in paths if path.exists()][:1], "corrections", description
    )


def _is_archived(directory: Path, saved: Segmentation) -> bool:
    """Return whether the history has the prediction of `saved`, the map in `directory`."""
    for entry in list_history(directory):
        entry_directory = get_entry_directory(directory, entry)
        with suppress(InputError):
            if entry.kind == "map" and (
                read_summary(entry_directory).model_sha256 == saved.record.model_sha256
                and load_result(entry_directory).has_same_prediction(saved)
            ):
                return True
    return False


def _archive_map(directory: Path, description: str) -> None:
    filenames = [
        SUMMARY_FILENAME, LABELS_FILENAME, PREDICTION_FILENAME, SCORES_FILENAME,
        ARTEFACTS_FILENAME, CORRECTIONS_FILENAME, AUTOSAVE_FILENAME, REPORT_FILENAME,
    ]  # fmt: skip
    archive_files(directory, (directory / name for name in filenames), "map", description)


def _archive_replaced_work(directory: Path, result: Segmentation) -> None:
    """Copy the map and the corrections in `directory` to its history, if `result` lacks them."""
    description = "Corrections before a result was saved over them"
    try:
        saved = load_result(directory)
    except InputError:
        if any((directory / name).exists() for name in (LABELS_FILENAME, SUMMARY_FILENAME)):
            _archive_map(directory, "Damaged map")
        archive_corrections(directory, description)
        return
    is_same_slide = saved.record.matches_slide(result.record, result.record.slide_id)
    corrections = saved.get_corrections()
    are_corrections_kept = not corrections or (
        is_same_slide and result.get_corrections().contains(corrections)
    )
    is_map_kept = is_same_slide and saved.has_same_prediction(result)
    # Labels that another program edited are in no corrections file.
    are_labels_kept = are_corrections_kept or (
        saved.base_corrections is not None and saved.base_corrections.contains(corrections)
    )
    if not (are_labels_kept and (is_map_kept or _is_archived(directory, saved))):
        _archive_map(directory, f"Map by {saved.record.model}")
    if not are_corrections_kept:
        archive_corrections(directory, description)
    if not is_same_slide:
        outlines_path = directory / OUTLINES_FILENAME
        archive_files(directory, [outlines_path], "outlines", "Another slide's outlines")
        outlines_path.unlink(missing_ok=True)


def _commit_result(staging_directory: Path, directory: Path, is_different: bool) -> None:
    """Move the staged files into `directory`, through a journal that survives a crash."""
    if not directory.exists():
        staging_directory.rename(directory)
        return
    if is_different:
        for filename in (REPORT_FILENAME, MEASUREMENTS_FILENAME):
            (directory / filename).unlink(missing_ok=True)
    staging_directory.rename(directory / JOURNAL_DIRECTORY_NAME)
    finish_interrupted_save(directory)


def save_results(
    results: Mapping[Path, Segmentation], slide: Slide | None, *, overwrite: bool
) -> None:
    """Save each result in its directory. A `ResultExistsError` leaves all of them unchanged."""
    with ExitStack() as exit_stack:
        staged = []
        for directory, result in results.items():
            finish_interrupted_save(directory)
            temporary_directory = exit_stack.enter_context(create_temporary_directory(directory))
            staging_directory = temporary_directory / "result"
            staging_directory.mkdir()
            summary = _write_files(result, staging_directory, slide)
            for file in staging_directory.iterdir():
                sync_file(file)
            is_different = _contains_different_result(directory, staging_directory, summary)
            if is_different and not overwrite:
                raise ResultExistsError(directory)
            staged.append((staging_directory, directory, result, is_different))
        for staging_directory, directory, result, is_different in staged:
            if is_different:
                _archive_replaced_work(directory, result)
            _commit_result(staging_directory, directory, is_different)
