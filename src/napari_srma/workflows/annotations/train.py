"""Refitting a dense model's classifier on a study's annotations, with cross-validation by slide."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from napari_srma.analysis.evaluation.class_matching import match_class_name
from napari_srma.core.atomic_write import write_atomically
from napari_srma.core.classes import COLORECTAL_CLASSES, ClassSet
from napari_srma.core.errors import InputError
from napari_srma.core.progress import Progress
from napari_srma.inference.pipeline import override_resolution
from napari_srma.io.annotations.drawn import Annotations
from napari_srma.io.annotations.outlines import DEFAULT_REGION_NAME
from napari_srma.models.devices import prevent_triton_conflict
from napari_srma.models.networks.dense import DenseNetwork
from napari_srma.models.review import ModelReview
from napari_srma.models.serialization import load_model, serialise_model
from napari_srma.models.spec import DEFAULT_MODEL
from napari_srma.slides.slide import Slide
from napari_srma.study.ground_truth import DRAWN_TRUTH_FILENAME
from napari_srma.study.rows import SlideRow
from napari_srma.study.study import Study
from napari_srma.training.refit import copy_with_classifier
from napari_srma.workflows.annotations.fitting import LabelScores, fit_annotations
from napari_srma.workflows.annotations.importing import load_slide_annotations
from napari_srma.workflows.annotations.samples import sample_slide
from napari_srma.workflows.annotations.wand import load_feature_predictor
from napari_srma.workflows.guard.classifier import ClassifierGuard
from napari_srma.workflows.guard.samples import open_study, sample_study
from napari_srma.workflows.guard.saving import write_held_back_model
from napari_srma.workflows.settings import DEFAULT_DEVICE

_METHOD_NAME = "annotations"
_CLASSLESS_NAMES = {DEFAULT_REGION_NAME, "Region*"}
_TOTAL_BLOCK_COUNT, _BLOCKS_PER_SLIDE_RANGE = 400, (8, 48)


@dataclass(frozen=True, kw_only=True)
class AnnotationTraining:
    """A model that was trained on a study's annotations. Nothing is saved until `save_model`."""

    model_bytes: bytes
    classes: ClassSet
    slide_names: list[str]
    scores: dict[str, LabelScores]
    """By annotated label. Empty if no slide could be held out."""
    review: ModelReview
    notes: list[str]

    def save_model(
        self, path: str | Path, *, overwrite: bool = False, keep_anyway: bool = False
    ) -> None:
        """Write the model to `path`.

        Raises:
            InputError: It does harm and `keep_anyway` is false. It is then written to
                `<stem>.held-back.safetensors`.
            ResultExistsError: `path` has other content, and `overwrite` is false.
        """
        if self.review.is_harmful and not keep_anyway:
            held_back_path = write_held_back_model(Path(path), self.model_bytes)
            message = f"{self.review.summary} It was held back as {held_back_path}."
            raise InputError(message, setting="keep_anyway")
        with write_atomically(Path(path), overwrite=overwrite) as temporary_path:
            temporary_path.write_bytes(self.model_bytes)


@contextmanager
def _open_row(study: Study, row: SlideRow) -> Iterator[Slide]:
    """Open the slide at the resolution of its map, which the user may have set."""
    with study.open_store(row.slide_id) as store:
        summary = store.read_summary()
    with study.open_linked_slide(row.slide_id) as slide:
        if slide is None:
            raise InputError("Its file was not found. Relink it.")
        yield override_resolution(slide, summary.mpp if summary else None)


@contextmanager
def _skip_invalid_slide(row: SlideRow, notes: list[str]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        notes.append(f"{row.name} was left out. {error}")


def _load_study_annotations(
    study: Study, notes: list[str], progress: Progress
) -> list[tuple[SlideRow, Annotations]]:
    rows = [
        row
        for row in study.list_rows()
        if row.review_status != "excluded"
        and ((row.directory / DRAWN_TRUTH_FILENAME).exists() or "truth" in row.columns)
    ]
    progress.start_stage("Reading the annotations", len(rows))
    annotated = []
    for row in rows:
        with _skip_invalid_slide(row, notes), _open_row(study, row) as slide:
            _, annotations = load_slide_annotations(study, row.slide_id, slide)
            annotated += [(row, annotations)] if annotations.regions else []
        progress.advance()
    return annotated


def _add_new_classes(classes: ClassSet, annotations: Annotations) -> ClassSet:
    """Append a class for each name that matches none."""
    scoring = annotations.scoring
    for name in annotations.names:
        coded_name, target = scoring.mask_codes.get(name, name), classes.default_target.code
        is_matched = match_class_name(coded_name, classes, target, scoring.matches)
        if not (is_matched or name in _CLASSLESS_NAMES or coded_name in scoring.matches):
            known_class = COLORECTAL_CLASSES.find_class(coded_name)
            classes = ClassSet((*classes, known_class or annotations.resolve_class(name, classes)))
    return classes


def train_on_annotations(
    study: Study | str | Path,
    *,
    model: str | Path = DEFAULT_MODEL,
    device: str = DEFAULT_DEVICE,
    progress: Progress | None = None,
) -> AnnotationTraining:
    """Refit a model's classifier on the annotations of a study's slides that are not excluded.

    Classes without annotations keep the model's predictions as their targets, and a name that
    matches no class becomes a new class.

    Args:
        study: A study, or its directory.
        model: The dense tissue model to continue: a bundled or kept model's name, or a file.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
        progress: Receives the progress, and can cancel the run.

    Returns:
        The model, trained on all slides, which `save_model(path)` writes. Its `scores` come from
        up to five further fits, each scored on the slides that it left out. Its `review` says
        whether to keep it.

    Raises:
        InputError: `study` is not a study, `model` is not dense, or fewer than two classes are
            annotated on readable slides.
        Cancelled: `progress` was cancelled.
    """
    progress = progress or Progress()
    opened_study = open_study(study)
    assert opened_study is not None
    progress.start_stage("Loading the model")
    predictor = load_feature_predictor(model, device)
    original = load_model(model, expected_sha256=predictor.model.sha256)
    assert isinstance(original.network, DenseNetwork)
    notes: list[str] = []
    annotated = _load_study_annotations(opened_study, notes, progress)
    classes = original.spec.classes
    for _, annotations in annotated:
        classes = _add_new_classes(classes, annotations)

    block_count = np.clip(_TOTAL_BLOCK_COUNT // max(len(annotated), 1), *_BLOCKS_PER_SLIDE_RANGE)
    progress.start_stage("Reading the annotated tissue", len(annotated))
    slides, slide_names = [], []
    for row, annotations in annotated:
        with _skip_invalid_slide(row, notes), _open_row(opened_study, row) as slide:
            samples = sample_slide(
                slide,
                annotations,
                classes,
                predictor,
                block_count=int(block_count),
                progress=progress.create_silent_child(),
            )
            slides.append(samples)
            slide_names.append(row.name)
        progress.advance()
    label_count = len({label for slide in slides for label in np.unique(slide.labels)} - {""})
    if label_count < 2:
        message = f"Training needs annotations of at least two classes; found {label_count}."
        raise InputError(" ".join([message, *notes]))

    prevent_triton_conflict()
    history = original.spec.history
    known_ids = {slide_id for entry in history for slide_id in entry.get("slide_ids", ())}
    held_out = [slide for slide in slides if slide.slide_id not in known_ids]
    if known_count := len(slides) - len(held_out):
        notes.append(f"{original.name} was trained on {known_count} of the slides: not scored.")
    if len(slides) == 1:
        notes.append("No slide was held out. Annotate a second slide to get scores.")
        held_out = []
    if new_codes := classes.codes[len(original.spec.classes) :]:
        notes.append(f"New classes: {', '.join(new_codes)}.")

    annotated_ids = {slide.slide_id for slide in slides}
    other_slides, study_notes = sample_study(
        opened_study, original.spec.mpp, annotated_ids, progress
    )
    guard = ClassifierGuard(
        original,
        classes,
        other_slides,
        slides[0].features,
        device=predictor.device,
        progress=progress,
    )
    parameters, scores, review = fit_annotations(
        guard, slides, held_out, classes, has_new_classes=bool(new_codes), progress=progress
    )
    entry = {
        "method": _METHOD_NAME,
        "trained_from": original.sha256,
        "slide_ids": [slide.slide_id for slide in slides],
        "validation": {label: label_scores._asdict() for label, label_scores in scores.items()},
    }
    spec = original.spec.model_copy(update={"classes": classes, "history": (*history, entry)})
    network = copy_with_classifier(original.network, parameters)
    return AnnotationTraining(
        model_bytes=serialise_model(review.add_to_spec(spec), network, original.atlas),
        classes=classes,
        slide_names=slide_names,
        scores=scores,
        review=review,
        notes=notes + study_notes,
    )
