"""Refitting a dense model's classifier on a user's corrections."""

import hashlib
import time
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from napari_srma.core.atomic_write import write_atomically
from napari_srma.core.classes import NOT_ANALYSED, ClassSet
from napari_srma.core.corrections import EXCLUDED, Corrections
from napari_srma.core.errors import InputError
from napari_srma.core.features import SlideFeatures
from napari_srma.core.grid import Grid
from napari_srma.core.maps import Segmentation
from napari_srma.core.progress import Progress
from napari_srma.core.quality import NO_ARTEFACT
from napari_srma.inference.pipeline import SlideSource, open_slide_source
from napari_srma.inference.segmenter import Segmenter
from napari_srma.models.devices import choose_device, prevent_triton_conflict
from napari_srma.models.networks.dense import DenseNetwork
from napari_srma.models.registry import list_registered_models
from napari_srma.models.review import ModelReview
from napari_srma.models.serialization import load_model
from napari_srma.study.study import Study
from napari_srma.training.refit import LabelledCells
from napari_srma.workflows.guard.classifier import ClassifierGuard
from napari_srma.workflows.guard.map_changes import MapChanges, describe_map_changes
from napari_srma.workflows.guard.samples import open_study, sample_study
from napari_srma.workflows.guard.taught_model import (
    extract_safe_model,
    fit_strokes,
    serialise_taught_model,
)
from napari_srma.workflows.segment import run_segmentation
from napari_srma.workflows.settings import DEFAULT_DEVICE, SegmentSettings

_MAX_CORRECTED_CELLS_PER_CLASS = 1500
_MAX_UNCORRECTED_CELLS_PER_CLASS = 300


@dataclass(frozen=True, kw_only=True)
class RefitResult:
    result: Segmentation
    """The refitted model's map, with the corrections still applied."""
    previous_result: Segmentation
    model_bytes: bytes
    """The content of the file of the model that made `result`."""
    review: ModelReview
    """That model's effect on other tissue."""
    kept_fraction: float
    """The fraction of the painted errors that the model of `save_model` corrects."""

    @cached_property
    def changes(self) -> MapChanges:
        """How the slide's class fractions and measured categories differ from before."""
        return describe_map_changes(self.previous_result, self.result)

    @property
    def outcome(self) -> str:
        """A message that says whether the model suits other slides, and why."""
        if not self.review.is_harmful:
            return self.review.summary
        return (
            f"This fit is for this slide only. {self.review.describe_harms()} A kept model takes "
            f"only the safe part, which corrects {self.kept_fraction:.0%} of what you painted."
        )

    def save_model(
        self, path: str | Path, *, overwrite: bool = False, keep_anyway: bool = False
    ) -> None:
        """Write the model, without the part that harms other slides unless `keep_anyway`.

        Raises `ResultExistsError` if `path` has other content and `overwrite` is false.
        """
        content = self.model_bytes
        if self.review.is_harmful and not keep_anyway:
            content = extract_safe_model(content)
            warnings.warn(f"{self.outcome} `keep_anyway=True` saves all of it.", stacklevel=2)
        with write_atomically(Path(path), overwrite=overwrite) as temporary_path:
            temporary_path.write_bytes(content)


def _recompute_features(
    result: Segmentation, slide: SlideSource | None, model: str | Path | None, progress: Progress
) -> SlideFeatures:
    """Run the model that made `result` over the same region again, keeping its features."""
    record = result.record
    if model is None and record.model not in list_registered_models():
        raise InputError(
            f"Learning needs the model '{record.model}'. Choose it, and segment again."
        )
    if slide is None:
        raise InputError(f"Learning needs the slide {record.slide}. Open it first.")
    settings = SegmentSettings(
        model=model or record.model,
        mpp=record.mpp,
        precision="auto" if record.precision == "int8" else "float",
        smooth=False,
        allow_unsuitable=True,
    )
    with open_slide_source(slide, None) as opened_slide:
        if not record.matches_slide(opened_slide.frame, opened_slide.fingerprint):
            raise InputError(
                f"The map is of {record.slide}, and {opened_slide.name} is another slide."
            )
        recorded_model = load_model(settings.model, expected_sha256=record.model_sha256)
        if not isinstance(recorded_model.network, DenseNetwork):
            raise InputError(
                "A patch classifier or a heatmap cannot learn. Use a dense tissue model."
            )
        features = run_segmentation(
            opened_slide, settings, result.region_mask, progress, keep_features=True
        ).features
    assert features is not None
    return features


def _restrict_to_tissue(
    corrections: Corrections, grid: Grid, classes: ClassSet, tissue_mask: np.ndarray
) -> Corrections:
    """Resample `corrections` to `grid`, without excluded cells and cells outside `tissue_mask`."""
    resampled = corrections.resample_to_grid(grid, classes)
    values = np.where(tissue_mask & (resampled.values != EXCLUDED), resampled.values, 0)
    if not values.any():
        raise InputError("The corrections lie only on glass, or outside the map. Paint on tissue.")
    # Resampling again drops the new classes that were painted only on glass.
    return replace(resampled, values=values).resample_to_grid(grid, classes)


def sample_per_label(labels: np.ndarray, max_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return a mask of up to `max_count` random cells for each non-zero value in `labels`."""
    mask = np.zeros(labels.shape, bool)
    for label in np.unique(labels[labels > 0]):
        mask.flat[rng.permutation(np.flatnonzero(labels == label))[:max_count]] = True
    return mask


def teach(
    result: Segmentation,
    slide: SlideSource | None = None,
    *,
    model: str | Path | None = None,
    study: Study | str | Path | None = None,
    device: str = DEFAULT_DEVICE,
    progress: Progress | None = None,
) -> RefitResult:
    """Refit the model's classifier on the corrections in `result`, and map the slide again.

    Args:
        result: A dense model's segmentation, whose `labels` differ from its prediction.
        slide: The slide of `result`. Not needed if it was segmented with `keep_features`.
        model: The model that made `result`. Needed only with `slide`, and only if the model is
            neither bundled nor kept.
        study: A study or its directory. The fit spares its other slides, and is checked on them.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
        progress: Receives the progress, and can cancel the run.

    Returns:
        The new `result`, its `changes`, and the refitted model, which `save_model(path)` writes.
        `outcome` says whether all of that model is safe for other slides.

    Raises:
        ModelMismatchError: The model file's SHA-256 is not the one that made `result`.
        InputError: No tissue was corrected, the model is not dense, or `slide` is missing or is
            another slide.
        Cancelled: `progress` was cancelled.
    """
    progress = progress or Progress()
    start_time = time.perf_counter()
    corrections = result.get_corrections()
    if result.record.heatmap or not corrections.painted_classes:
        raise InputError("There is nothing to learn from yet. Paint a tissue map with a class.")
    study = open_study(study)
    features = result.features or _recompute_features(result, slide, model, progress)
    # A refitted result's record names the refitted model, but its features name the original.
    original = load_model(features.model_path, expected_sha256=features.model_sha256)
    assert isinstance(original.network, DenseNetwork)
    grid, tissue_mask = result.labels.grid, features.tissue_mask
    targets = _restrict_to_tissue(corrections, grid, original.spec.classes, tissue_mask)

    rng = np.random.default_rng(0)
    corrected_features, corrected_cells = features.select_features(
        sample_per_label(targets.values, _MAX_CORRECTED_CELLS_PER_CLASS, rng)
    )
    is_uncorrected = corrections.resample_to_grid(grid, targets.classes).values == 0
    uncorrected_labels = np.where(is_uncorrected & tissue_mask, result.predicted, 0)
    uncorrected_features, _ = features.select_features(
        sample_per_label(uncorrected_labels, _MAX_UNCORRECTED_CELLS_PER_CLASS, rng)
    )
    class_indices = targets.values[corrected_cells].astype(np.int64) - 1
    prevent_triton_conflict()
    classes, torch_device = targets.classes, choose_device(device)
    slides, notes = sample_study(study, original.spec.mpp, {result.record.slide_id}, progress)
    guard = ClassifierGuard(
        original,
        classes,
        slides,
        np.concatenate([corrected_features, uncorrected_features]),
        device=torch_device,
        progress=progress,
    )
    progress.start_stage("Learning")
    strokes = LabelledCells(
        features=corrected_features,
        allowed=np.eye(len(classes), dtype=bool)[class_indices],
        weights=1 / np.bincount(class_indices)[class_indices],
    )
    full, safe = fit_strokes(guard, classes, strokes, uncorrected_features)
    model_bytes = serialise_taught_model(original, classes, full, safe, len(class_indices))

    segmenter = Segmenter(grid, result.region_mask, tissue_mask, classes)
    segmenter.classify_features(features, full.parameters, progress)
    if result.record.smoothed:
        segmenter.smooth_labels(features.colours, torch_device, progress)
    if result.artefacts is not None:
        segmenter.labels.values[result.artefacts != NO_ARTEFACT] = NOT_ANALYSED
    record = result.record.model_copy(
        update={
            "model": f"{original.name}-taught",
            "model_sha256": hashlib.sha256(model_bytes).hexdigest(),
            "seconds": round(time.perf_counter() - start_time, 2),
        }
    )
    refitted_result = Segmentation(
        labels=segmenter.labels,
        predicted=segmenter.labels.values.copy(),
        scores=segmenter.scores,
        record=record,
        features=features,
        artefacts=result.artefacts,
    )
    return RefitResult(
        result=refitted_result.apply_corrections(corrections),
        previous_result=result,
        model_bytes=model_bytes,
        review=full.review.with_notes(*notes),
        kept_fraction=safe.learnt_fraction,
    )
