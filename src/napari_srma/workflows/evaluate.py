"""Scoring a result against the user's ground truth."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from napari_srma.analysis.evaluation.class_matching import (
    IGNORE_LABEL,
    find_unused_overrides,
    format_class_label,
    format_names,
    match_class_names,
)
from napari_srma.analysis.evaluation.confusion import ConfusionMatrix
from napari_srma.analysis.evaluation.scoring import (
    UNSCORED,
    Evaluation,
    LabelComparison,
    build_reference,
    relabel_complex_stroma,
)
from napari_srma.core.classes import NOT_ANALYSED, ClassSet
from napari_srma.core.errors import InputError
from napari_srma.core.grid import Grid
from napari_srma.core.ground_truth import (
    MASK_BACKGROUND,
    MASK_FOREGROUND,
    UNANNOTATED,
    GroundTruth,
    GroundTruthMap,
)
from napari_srma.core.label_sets import get_label_codes
from napari_srma.core.maps import Segmentation
from napari_srma.core.progress import Progress
from napari_srma.core.slide_frame import CoordinateOrigin, SlideFrame
from napari_srma.io.annotations.reader import read_ground_truth
from napari_srma.io.annotations.scale import diagnose_scale
from napari_srma.io.results.result_directory import load_result
from napari_srma.workflows.settings import EvaluateSettings

_DEFAULTS = EvaluateSettings()
_POOR_ACCURACY, _POOR_KAPPA = 0.5, 0.2


def sample_ground_truth(
    truth: GroundTruth, frame: SlideFrame, grid: Grid, settings: EvaluateSettings
) -> GroundTruthMap:
    truth_map = truth.sample_on_grid(frame, grid, settings.origin)
    codes = settings.mask_codes
    if foreground_name := codes.get(truth_map.foreground_value, codes.get("1")):
        # A binary mask then contains only the class with that code.
        codes = {
            MASK_FOREGROUND: foreground_name,
            MASK_BACKGROUND: codes.get("0", IGNORE_LABEL),
            **codes,
        }
    return replace(truth_map, names=tuple(codes.get(name, name) for name in truth_map.names))


def get_target_codes(classes: ClassSet, settings: EvaluateSettings) -> frozenset[str]:
    return get_label_codes(settings.target or classes.default_target.code, classes)


def _describe_unused_matches(
    matches: dict[str, str | None], settings: EvaluateSettings
) -> list[str]:
    """Report likely typing errors. A class table may rightly list names that this file lacks."""
    return [
        f"The match for '{key}' was not used, since the truth has no such name"
        + (f"; it has '{similar_name}'." if similar_name else ".")
        for key, similar_name in find_unused_overrides(matches, settings.matches).items()
        if similar_name or None in matches.values()
    ]


def _is_agreement_poor(confusion: ConfusionMatrix) -> bool:
    has_several_labels = len(np.flatnonzero(confusion.support)) > 1
    return (confusion.accuracy or 0) < _POOR_ACCURACY or (
        has_several_labels and (confusion.kappa or 0) < _POOR_KAPPA
    )


def _compute_agreement(
    result: Segmentation, matches: dict[str, str | None], truth_map: GroundTruthMap
) -> float:
    """Return the fraction of the matched area of `truth_map`, on any grid, that `result` equals."""
    classes = result.labels.classes
    reference = build_reference(truth_map, matches, classes, unannotated_negative=False)
    is_correct = np.array(
        [[code in codes for code in (None, *classes.codes)] for codes in reference.labels.values()]
    )
    is_scored = reference.values != UNSCORED
    predicted = result.labels.values[result.labels.grid.get_nearest_indices(truth_map.grid)]
    correct_count = is_correct[reference.values[is_scored], predicted[is_scored]].sum()
    return correct_count / max(is_scored.sum(), 1)


def _build_notes(
    truth_map: GroundTruthMap, matches: dict[str, str | None], result: Segmentation
) -> list[str]:
    notes, areas = list(truth_map.notes), truth_map.compute_areas_mm2()
    if unmatched := [name for name, label in matches.items() if label is None]:
        area = sum(areas[name] for name in unmatched)
        notes.append(
            f"Not scored, since no class matches: {format_names(unmatched)} ({area:.3g} mm²)."
        )
    unanalysed_count = np.count_nonzero(
        (truth_map.values != UNANNOTATED) & (result.labels.values == NOT_ANALYSED)
    )
    if unanalysed_count:
        area = unanalysed_count * truth_map.grid.cell_mm2
        notes.append(f"{area:.3g} mm² of the truth was not analysed, and is not scored.")
    if MASK_FOREGROUND in matches:
        notes.append(f"The mask has two values, and is read as {matches[MASK_FOREGROUND]} or not.")
    if result.is_edited:
        notes.append("The map has corrections. They count in every score but PxAP.")
    return notes


def evaluate(
    result: str | Path | Segmentation,
    truth: str | Path | GroundTruth,
    *,
    name: str | None = None,
    progress: Progress | None = None,
    matches: Mapping[str, str] | None = None,
    mask_codes: Mapping[str, str] | None = None,
    target: str | None = _DEFAULTS.target,
    origin: CoordinateOrigin | Literal["scan", "slide"] | None = _DEFAULTS.origin,
    unannotated_negative: bool = _DEFAULTS.unannotated_negative,
    complex_stroma: bool = _DEFAULTS.complex_stroma,
) -> Evaluation:
    """Score a result against ground truth, at the centre of each map pixel.

    Args:
        result: A result, or a saved result's directory.
        truth: An annotation file, or a mask at any resolution: of the whole slide, or of the
            region that its file name states.
        name: The result's name in reports. The default is its model's name.
        progress: Receives updates, and can cancel the job.
        matches: For a name in the truth, its class, several joined by "+", or "ignore".
        mask_codes: For a mask's pixel value, its name.
        target: The positive class for PxAP. The default is tumour.
        origin: Whether the truth's coordinates start at the scanned area ("scan") or at the
            scanner's whole frame ("slide"). The default depends on the format.
        unannotated_negative: Score unannotated area as negative, for tumour-only annotations.
        complex_stroma: Relabel true stroma within 500 µm of tumour as complex stroma.

    Raises:
        InputError: A file or setting is invalid, no name matches a class, or the truth does not
            overlap the analysed area.
        Cancelled: `progress` was cancelled.
    """
    settings = EvaluateSettings(
        matches=matches or {},
        mask_codes=mask_codes or {},
        target=target,
        origin=origin,
        unannotated_negative=unannotated_negative,
        complex_stroma=complex_stroma,
    )
    progress = progress or Progress()
    if not isinstance(result, Segmentation):
        result = load_result(result)
    truth = read_ground_truth(Path(truth)) if isinstance(truth, str | Path) else truth
    classes, grid = result.labels.classes, result.labels.grid
    target_codes = get_target_codes(classes, settings)
    target_label = format_class_label(target_codes, classes)
    if settings.complex_stroma and not {"TUM", "STR", "CSTR"} <= set(classes.codes):
        raise InputError("Relabelling stroma needs a model with tumour, stroma and complex stroma.")

    progress.start_stage("Placing the ground truth")
    truth_map = sample_ground_truth(truth, result.record, grid, settings)
    matched_labels = match_class_names(truth_map.names, classes, target_label, settings.matches)
    match_notes = _describe_unused_matches(matched_labels, settings)
    if set(matched_labels.values()) <= {None, IGNORE_LABEL}:
        raise InputError(
            f"No name in {truth.source} matches a class: "
            f"{format_names(list(matched_labels)) or 'empty'}. "
            + "".join(f"{note} " for note in (*truth_map.notes, *match_notes))
            + f"Match them to {', '.join(classes.codes)} in the class table.",
            setting="match",
            setting_value="NAME=CLASS",
        )
    reference = build_reference(truth_map, matched_labels, classes, settings.unannotated_negative)
    if settings.complex_stroma:
        reference = relabel_complex_stroma(reference, grid.cell_um)
    comparison = LabelComparison(result, reference, target_codes)
    pooled_scores = comparison.compute_pooled_scores()
    has_overlap = (reference.annotated_mask & (comparison.true_indices != UNSCORED)).any()
    scale_hint = None
    if not has_overlap or _is_agreement_poor(pooled_scores.confusion):
        compute_fit = partial(_compute_agreement, result, matched_labels)
        scale_hint = diagnose_scale(truth, result.record, grid, settings.origin, compute_fit)
    if not has_overlap:
        raise InputError(
            f"{truth.source} does not overlap the analysed part of {result.record.slide}. "
            "Segment the annotated area too, or check that the truth is of this slide. "
            f"{scale_hint or ''}".strip()
        )
    notes = [scale_hint, *_build_notes(truth_map, matched_labels, result), *match_notes]
    return Evaluation(
        name=name or result.record.model,
        result=result,
        truth_source=truth.source,
        matches=matched_labels,
        target=target_label,
        comparison=comparison,
        pooled_scores=pooled_scores,
        region_scores=comparison.compute_region_scores(reference.annotated_mask, progress),
        settings={
            "origin": settings.origin or "the format's",
            **settings.model_dump(include={"unannotated_negative", "complex_stroma"}),
        },
        notes=list(filter(None, notes)),
        skipped_count=truth_map.skipped_count,
    )
