"""A saved result: the names of its files, its summary, and reading it."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

import numpy as np
import tifffile
from pydantic import ValidationError, model_validator

from napari_srma.core.atomic_write import (
    write_atomically,
)
from napari_srma.core.classes import BACKGROUND_CLASS, ClassSet
from napari_srma.core.corrections import Corrections
from napari_srma.core.errors import InputError, UnreadableFileError
from napari_srma.core.grid import Grid
from napari_srma.core.maps import MAX_SCORE, LabelMap, RunRecord, ScoreMap, Segmentation
from napari_srma.core.quality import ARTEFACT_CLASSES
from napari_srma.io.results.corrections import load_legacy_scene_corrections, read_corrections
from napari_srma.slides.slide import Slide

SUMMARY_FILENAME = "summary.json"
LABELS_FILENAME = "labels.ome.tif"
COMPARISON_FILENAME = "comparison.png"
RECORD_FILENAME = "record.json"
REPORT_FILENAME = "report.html"
MEASUREMENTS_FILENAME = "measurements.json"
AUTOSAVE_FILENAME = "autosave.tif"
"""All corrections, while they are newer than the exports. It takes precedence over them."""
OUTLINES_FILENAME = "outlines.json"
HEATMAP_DIRECTORY_NAME = "heatmaps"
JOURNAL_DIRECTORY_NAME = ".committing"
CORRECTIONS_FILENAME = "corrections.tif"
PREDICTION_FILENAME = "prediction.ome.tif"
SCORES_FILENAME = "scores.ome.tif"
HEATMAP_FILENAME = "heatmap.ome.tif"
ARTEFACTS_FILENAME = "artefacts.ome.tif"
OVERVIEW_FILENAME = "overview.png"
LABEL_IMAGE_FILENAME = "labels.png"
ANNOTATIONS_FILENAME = "annotations.geojson"
AREAS_FILENAME = "areas.csv"
RESULT_FILENAMES = {
    SUMMARY_FILENAME,
    LABELS_FILENAME,
    COMPARISON_FILENAME,
    MEASUREMENTS_FILENAME,
    PREDICTION_FILENAME,
    SCORES_FILENAME,
    HEATMAP_FILENAME,
    ARTEFACTS_FILENAME,
    OVERVIEW_FILENAME,
    CORRECTIONS_FILENAME,
    LABEL_IMAGE_FILENAME,
    ANNOTATIONS_FILENAME,
    AREAS_FILENAME,
    AUTOSAVE_FILENAME,
    OUTLINES_FILENAME,
}


class ResultSummary(RunRecord):
    """The content of summary.json."""

    format_version: Literal[1] = 1
    area_mm2: dict[str, float]
    edited: bool
    grid: Grid
    classes: ClassSet

    @model_validator(mode="after")
    def _check_grid_and_classes(self) -> Self:
        grid = self.grid
        has_valid_scale = 0.01 <= grid.cell_um <= 1e5 and grid.step > 0 and grid.mpp == self.mpp
        if not (has_valid_scale and max(map(abs, grid.box)) < 1e8):
            raise ValueError(f"`grid` has an implausible scale or extent: {grid}.")
        if BACKGROUND_CLASS.code not in self.classes.codes:
            raise ValueError(f"`classes` lacks {BACKGROUND_CLASS.code}.")
        return self


def write_summary(path: Path, summary: ResultSummary) -> None:
    path.write_text(summary.model_dump_json(indent=1), encoding="utf-8")


def write_acceptance(directory: Path, is_accepted: bool) -> None:
    """Set `quality.accepted` in the summary of the result in `directory`."""
    summary = read_summary(directory)
    if summary.quality is None:
        return
    quality = summary.quality.model_copy(update={"accepted": is_accepted})
    with write_atomically(directory / SUMMARY_FILENAME) as temporary_path:
        write_summary(temporary_path, summary.model_copy(update={"quality": quality}))


def inherit_acceptance(result: Segmentation, directory: Path) -> Segmentation:
    """Accept `result` if the user accepted the same slide and model for the same reasons."""
    with suppress(InputError):
        saved, record = read_summary(directory), result.record
        if (
            saved.quality
            and record.quality
            and saved.quality.accepted
            and saved.quality.reasons == record.quality.reasons
            and (saved.slide_id, saved.model_sha256) == (record.slide_id, record.model_sha256)
        ):
            return result.with_acceptance(True)
    return result


def finish_interrupted_save(directory: Path) -> None:
    """Move the files of a committed result into place. Does nothing if there are none."""
    journal_directory = directory / JOURNAL_DIRECTORY_NAME
    if not journal_directory.exists():
        return
    # The summary is removed first and written last, so a partial result is never seen as complete.
    files = sorted(journal_directory.iterdir(), key=lambda file: file.name == SUMMARY_FILENAME)
    if (journal_directory / AREAS_FILENAME).exists():
        stale_filenames = SUMMARY_FILENAME, HEATMAP_FILENAME, CORRECTIONS_FILENAME
        for filename in (*stale_filenames, ARTEFACTS_FILENAME, AUTOSAVE_FILENAME):
            (directory / filename).unlink(missing_ok=True)
        # Moving this file first records that the stale files have been removed.
        files.sort(key=lambda file: file.name != AREAS_FILENAME)
    for file in files:
        file.replace(directory / file.name)
    shutil.rmtree(journal_directory)


def find_result_directory(path: Path) -> Path | None:
    """Return the result directory for `path`: the directory itself, its summary or its labels."""
    required_filenames = (SUMMARY_FILENAME, LABELS_FILENAME)
    directory = path.parent if path.name in required_filenames else path
    return directory if all((directory / name).is_file() for name in required_filenames) else None


def list_result_directories(path: Path) -> list[Path]:
    """List the result at `path`, or the heatmap results in a comparison directory."""
    if directory := find_result_directory(path):
        return [directory]
    if (path / COMPARISON_FILENAME).is_file():
        return sorted(filter(find_result_directory, path.glob("*/")))
    return []


def read_summary(directory: Path) -> ResultSummary:
    try:
        content = (directory / SUMMARY_FILENAME).read_text(encoding="utf-8-sig")
        return ResultSummary.model_validate_json(content)
    except (OSError, ValueError) as error:
        details = error.errors() if isinstance(error, ValidationError) else []
        if any(detail["loc"] == ("format_version",) for detail in details):
            cause, remedy = "was saved by a newer napari-srma", "Update to open it."
        else:
            cause = f"is not a saved result: its {SUMMARY_FILENAME} is missing or damaged"
            remedy = "Give a directory written by Save or by `napari-srma segment`."
        raise UnreadableFileError(directory, cause, remedy) from error


def _read_raster(path: Path, shape: tuple[int, ...], max_value: int) -> np.ndarray:
    remedy = "Copy the whole result again."
    try:
        values = tifffile.imread(path)
    except Exception as error:  # Each codec raises its own exception types.
        raise UnreadableFileError(path, "is missing or damaged", remedy) from error
    if values.shape != shape or values.dtype != np.uint8 or values.max() > max_value:
        raise UnreadableFileError(path, "does not belong to this result", remedy)
    return values


def load_result(path: str | Path) -> Segmentation:
    """Load a saved result with its scores and corrections.

    Args:
        path: A result directory, or its summary.json or labels.ome.tif.

    Raises:
        InputError: A file is missing or damaged, or a newer napari-srma saved the result.
    """
    directory = find_result_directory(Path(path)) or Path(path)
    summary = read_summary(directory)
    grid, classes = summary.grid, summary.classes
    labels = _read_raster(directory / LABELS_FILENAME, grid.shape, len(classes))
    predicted = _read_raster(directory / PREDICTION_FILENAME, grid.shape, len(classes))
    scores = _read_raster(directory / SCORES_FILENAME, (len(classes), *grid.shape), MAX_SCORE)
    corrections_path = directory / CORRECTIONS_FILENAME
    corrections = read_corrections(corrections_path)[0] if corrections_path.exists() else None
    artefacts_path, artefacts = directory / ARTEFACTS_FILENAME, None
    if artefacts_path.exists() or (summary.quality and summary.quality.artefact_mm2):
        artefacts = _read_raster(artefacts_path, grid.shape, len(ARTEFACT_CLASSES))
    result = Segmentation(
        labels=LabelMap(grid, classes, labels),
        predicted=predicted,
        scores=ScoreMap(grid, classes, scores),
        record=RunRecord(**dict(summary)),
        base_corrections=corrections,
        artefacts=artefacts,
    )
    if (directory / AUTOSAVE_FILENAME).exists():
        return result.apply_corrections(read_corrections(directory / AUTOSAVE_FILENAME)[0])
    return result


def load_labels(directory: Path) -> LabelMap:
    """Load only the exported labels of a result, which is much faster than `load_result`."""
    summary = read_summary(directory)
    values = _read_raster(directory / LABELS_FILENAME, summary.grid.shape, len(summary.classes))
    return LabelMap(summary.grid, summary.classes, values)


def load_result_corrections(directory: Path, slide_id: str) -> Corrections | None:
    """Load the current corrections of the slide `slide_id` from `directory`."""
    finish_interrupted_save(directory)
    for filename in (AUTOSAVE_FILENAME, CORRECTIONS_FILENAME):
        if (directory / filename).exists():
            corrections, saved_slide_id = read_corrections(directory / filename)
            if saved_slide_id == slide_id:
                return corrections or None
    with suppress(InputError):
        summary = read_summary(directory)
        if summary.edited and summary.get_slide_id() == slide_id:
            return load_result(directory).get_corrections()
    return None


def load_slide_corrections(directory: Path, slide: Slide) -> Corrections | None:
    """Load the corrections of `slide`, also from a result that has no `slide_id`.

    Before its first map, a scene has those that version 0.4.0 stored for its whole file.
    """
    slide_ids = slide.fingerprint, slide.frame.compute_provisional_id()
    candidates = (load_result_corrections(directory, slide_id) for slide_id in slide_ids)
    corrections = next(filter(None, candidates), None)
    if corrections is None and not (directory / SUMMARY_FILENAME).exists():
        return load_legacy_scene_corrections(slide)
    return corrections


def list_result_files(directory: Path) -> list[Path]:
    """List the result files under `directory`, except reports, which can be regenerated."""
    paths = (path for path in directory.rglob("*") if path.name in RESULT_FILENAMES)
    return sorted(
        path
        for path in paths
        if not any(part.startswith(".") for part in path.relative_to(directory).parts)
    )
