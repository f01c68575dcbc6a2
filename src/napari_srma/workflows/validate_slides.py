"""Scoring a tissue model on annotated slides."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from napari_srma.analysis.evaluation.class_matching import check_overrides_used
from napari_srma.core.label_sets import get_label_codes
from napari_srma.core.progress import Progress
from napari_srma.datasets.tiles.discovery import AnnotatedSlide
from napari_srma.workflows.cohort.ground_truth import compute_pooled_scores, get_evaluation_counts
from napari_srma.workflows.evaluate import evaluate
from napari_srma.workflows.segment import segment


class SlideValidation(BaseModel):
    """Scores pooled over the annotated map pixels of all slides. An undefined score is None."""

    slides: int
    accuracy: float | None = None
    weighted_f1: float | None = None
    kappa: float | None = None
    pxap: float | None = None
    dice_per_class: dict[str, float | None] = {}
    confusion: dict[str, dict[str, int]] = {}
    """Map pixels by true label, then by predicted label."""
    per_slide: dict[str, dict[str, float | None]]
    """Each slide's scores, and as `false_<class>` the fraction of its tissue that was given a
    class that it is declared free of."""
    notes: list[str]


def score_slides(
    slides: Sequence[AnnotatedSlide],
    model: str | Path,
    device: str,
    progress: Progress,
    model_mpp: float | None = None,
    *,
    checks_matches: bool = False,
) -> SlideValidation:
    """Segment each slide with default settings, and score it against its annotations.

    With `checks_matches`, a match whose name is on none of `slides` raises `InputError`.
    """
    labelled = [slide for slide in slides if slide.is_labelled]
    notes = [
        f"{slide.slide_path.name} has no annotation file."
        for slide in slides
        if not slide.is_labelled
    ]
    per_slide: dict[str, dict[str, float | None]] = {}
    counts = []
    truth_names: dict[str, str | None] = {}
    overrides: dict[str, str] = {}
    progress.start_stage("Scoring slides", len(labelled))
    for slide in labelled:
        name = slide.slide_path.name
        if name in per_slide:
            name = f"{name} ({len(per_slide) + 1})"
        result = segment(
            slide.slide_path,
            model=model,
            mpp=slide.mpp,
            model_mpp=model_mpp,
            device=device,
            allow_unsuitable=True,  # The scores themselves show whether the model suits the slide.
            progress=progress.create_silent_child(),
        )
        fractions = result.labels.compute_tissue_fractions()
        per_slide[name] = {
            f"false_{code}": fractions.get(code)
            for class_name in slide.absent_classes
            for code in sorted(get_label_codes(class_name, result.labels.classes))
        }
        if slide.annotation_path:
            evaluation = evaluate(
                result,
                slide.annotation_path,
                matches=slide.source.matches,
                origin=slide.source.origin,
                progress=progress.create_silent_child(),
            )
            per_slide[name] |= evaluation.pooled_scores.get_summary_metrics()
            notes += [f"{name}: {note}" for note in evaluation.notes]
            counts.append(get_evaluation_counts(evaluation))
            truth_names |= evaluation.matches
            overrides |= slide.source.matches
        progress.advance()
    if checks_matches:
        check_overrides_used(truth_names, overrides, "the ground truth")
    pooled = compute_pooled_scores(counts) if counts else {}
    return SlideValidation.model_validate(
        pooled | {"slides": len(labelled), "per_slide": per_slide, "notes": notes}
    )
