"""A study's ground truth, drawn or matched to slides by file name, and its scores."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from napari_srma.analysis.evaluation.confusion import ConfusionMatrix
from napari_srma.analysis.evaluation.precision_recall import PrecisionRecallCurve
from napari_srma.analysis.evaluation.scoring import Evaluation, EvaluationScores
from napari_srma.core.errors import InputError
from napari_srma.core.maps import Segmentation
from napari_srma.core.progress import Progress
from napari_srma.core.text import decode_file_name, remove_directory_names
from napari_srma.datasets.tiles.discovery import match_annotation_files
from napari_srma.io.annotations.drawn import ANNOTATIONS_SOURCE
from napari_srma.io.results.slide_record import EvaluationCounts, TableColumns, hash_file
from napari_srma.study.ground_truth import DRAWN_TRUTH_FILENAME, load_annotations
from napari_srma.workflows.evaluate import evaluate
from napari_srma.workflows.settings import EvaluateSettings


def get_evaluation_counts(evaluation: Evaluation) -> EvaluationCounts:
    """Return the cell counts of `evaluation` that `compute_pooled_scores` sums."""
    scores = evaluation.pooled_scores
    return EvaluationCounts(
        confusion=scores.confusion.as_dict(),
        positives=scores.curve.positives.tolist(),
        negatives=scores.curve.negatives.tolist(),
    )


@dataclass(frozen=True)
class SlideTruth:
    """The files that are named after one slide, and the settings to score against them with."""

    files: tuple[Path, ...]
    is_shared: bool
    """Whether one of `files` also matches another slide."""
    settings: EvaluateSettings

    def to_json(self) -> dict[str, Any]:
        return {
            "files": list(map(str, self.files)),
            "is_shared": self.is_shared,
            "settings": self.settings.model_dump(mode="json"),
        }

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        settings = EvaluateSettings(**content["settings"])
        return cls(tuple(map(Path, content["files"])), content["is_shared"], settings)

    def get_dependencies(self) -> dict[str, Any]:
        """Return the file digests and settings that the slide's scores depend on."""
        return {
            "files": {
                decode_file_name(path.name): hash_file(path) for path in self.files if path.exists()
            },
            "is_shared": self.is_shared,
            **dict(self.settings),
        }

    def get_file(self) -> Path:
        """Raises `InputError` unless exactly one file matches, and matches no other slide."""
        if not self.files:
            raise InputError("No ground truth has its name.")
        if len(self.files) > 1 or self.is_shared:
            names = ", ".join(decode_file_name(path.name) for path in self.files)
            raise InputError(f"Its ground truth is ambiguous ({names}). Give each slide one file.")
        return self.files[0]


def get_truth_dependencies(directory: Path, truth: SlideTruth | None) -> dict[str, Any] | None:
    """Return what the scores of the slide in the result `directory` depend on."""
    if (directory / DRAWN_TRUTH_FILENAME).exists():
        return {"annotations": hash_file(directory / DRAWN_TRUTH_FILENAME)}
    return truth.get_dependencies() if truth else None


def score_slide(
    directory: Path, truth: SlideTruth | None, result: Segmentation, progress: Progress
) -> tuple[TableColumns, EvaluationCounts | None]:
    """Score `result` against the annotations in its `directory`, or else against `truth`."""
    annotation_path = directory / DRAWN_TRUTH_FILENAME
    columns: TableColumns = {}
    notes = []
    try:
        if annotation_path.exists():
            columns["truth"] = ANNOTATIONS_SOURCE
            annotations = load_annotations(directory)
            options = dict(annotations.scoring)
            if truth:
                options["target"] = truth.settings.target
                notes += [
                    f"{decode_file_name(path.name)} is not used, since the slide has annotations."
                    for path in truth.files
                ]
            evaluation = evaluate(result, annotations.to_outlines(), progress=progress, **options)
        elif truth:
            path = truth.get_file()
            evaluation = evaluate(result, path, progress=progress, **dict(truth.settings))
            columns["truth"] = decode_file_name(path.name)
        else:
            return {}, None
    except InputError as error:  # The map is still valid.
        paths = annotation_path, *(truth.files if truth else ())
        return columns | {"not_scored": remove_directory_names(str(error), paths)}, None
    for name, value in evaluation.pooled_scores.get_summary_metrics().items():
        columns[name] = "undefined" if value is None else round(value, 6)
    columns["truth_notes"] = " ".join([*notes, *evaluation.notes])
    return columns, get_evaluation_counts(evaluation)


def match_ground_truth(
    directory: Path, slide_paths: Sequence[Path], settings: EvaluateSettings
) -> dict[Path, SlideTruth]:
    """Match the files in `directory` to `slide_paths`. Raises `InputError` if none matches."""
    matches = match_annotation_files(directory.resolve(), slide_paths)
    if not any(matches.values()):
        raise InputError(
            f"No file in {directory} is named after a slide, as {slide_paths[0].stem}.geojson "
            "is. Give the directory that holds the annotations or masks."
        )
    match_counts = Counter(path for paths in matches.values() for path in paths)
    return {
        slide_path: SlideTruth(
            tuple(paths), any(match_counts[path] > 1 for path in paths), settings
        )
        for slide_path, paths in matches.items()
    }


def compute_pooled_scores(slide_counts: Sequence[EvaluationCounts]) -> dict[str, Any]:
    """Score the cells of all slides together, so each slide is weighted by its annotated area."""
    cell_counts: Counter[tuple[str, str]] = Counter()
    for counts in slide_counts:
        for true_name, row in counts.confusion.items():
            cell_counts.update({(true_name, name): count for name, count in row.items()})
    names = tuple(sorted({name for pair in cell_counts for name in pair}))
    matrix = [[cell_counts[true_name, name] for name in names] for true_name in names]
    confusion = ConfusionMatrix(names, np.array(matrix))
    histograms = [(counts.positives, counts.negatives) for counts in slide_counts]
    curve = PrecisionRecallCurve(*np.sum(histograms, axis=0))
    return {
        "format_version": 1,
        "slides": len(slide_counts),
        **EvaluationScores(confusion, curve).get_summary_metrics(),
        "dice_per_class": dict(zip(names, confusion.f1, strict=True)),
        "confusion": confusion.as_dict(),
    }
