"""Sampling a dense model's features from a slide's annotated and unannotated tissue."""

from dataclasses import dataclass

import numpy as np

from napari_srma.analysis.evaluation.class_matching import match_class_names
from napari_srma.analysis.evaluation.scoring import (
    UNSCORED,
    ReferenceMap,
    build_reference,
    relabel_complex_stroma,
)
from napari_srma.core.classes import ClassSet
from napari_srma.core.errors import InputError
from napari_srma.core.features import DEQUANTISATION_TABLE
from napari_srma.core.grid import Grid, Window
from napari_srma.core.progress import Progress
from napari_srma.inference.pipeline import create_map_grid, prepare_slide
from napari_srma.inference.predictors.base import Predictor
from napari_srma.io.annotations.drawn import Annotations
from napari_srma.slides.slide import Slide
from napari_srma.workflows.evaluate import sample_ground_truth
from napari_srma.workflows.settings import EvaluateSettings

_BLOCK_CELLS = 48
_MAX_CELLS_PER_LABEL = 1500


@dataclass(frozen=True, kw_only=True)
class SlideSamples:
    """Sampled tissue cells of one slide. The first axis of each array is the cell."""

    slide_id: str
    quantised_features: np.ndarray
    labels: np.ndarray
    """The annotated label, such as "TUM" or "STR+MUS", or "" for unannotated tissue."""
    areas_mm2: np.ndarray
    """The area of tissue that each cell stands for."""

    @property
    def features(self) -> np.ndarray:
        return DEQUANTISATION_TABLE[self.quantised_features]


def _build_reference(
    slide: Slide, grid: Grid, annotations: Annotations, classes: ClassSet
) -> ReferenceMap:
    settings = EvaluateSettings(**dict(annotations.scoring))
    truth_map = sample_ground_truth(annotations.to_outlines(), slide.frame, grid, settings)
    target = classes.default_target.code
    matches = match_class_names(truth_map.names, classes, target, settings.matches)
    reference = build_reference(truth_map, matches, classes, settings.unannotated_negative)
    if settings.complex_stroma and "CSTR" in classes.codes:
        return relabel_complex_stroma(reference, grid.cell_um)
    return reference


def _choose_blocks(
    masks: list[np.ndarray], block_count: int, rng: np.random.Generator
) -> list[Window]:
    """Choose about `block_count` random blocks, equally many among those that meet each mask."""
    windows = Window(0, 0, *masks[0].shape).split_into_tiles(_BLOCK_CELLS)
    chosen: set[int] = set()
    for mask in masks:
        candidates = np.flatnonzero([mask[window.slices].any() for window in windows])
        chosen.update(rng.permutation(candidates)[: -(-block_count // len(masks))])
    return [windows[index] for index in sorted(chosen)]


def sample_slide(
    slide: Slide,
    annotations: Annotations,
    classes: ClassSet,
    predictor: Predictor,
    *,
    block_count: int,
    progress: Progress,
) -> SlideSamples:
    """Run the model on about `block_count` blocks. Raises `InputError` if no tissue has a class."""
    rng = np.random.default_rng(0)
    grid = create_map_grid(slide, predictor.model.spec)
    reference = _build_reference(slide, grid, annotations, classes)
    tissue_mask = prepare_slide(slide, grid, None, progress).tissue_mask
    masks = {label: reference.values == index for index, label in enumerate(reference.labels)}
    masks[""] = (reference.values == UNSCORED) & ~reference.annotated_mask
    masks = {label: mask & tissue_mask for label, mask in masks.items() if mask[tissue_mask].any()}
    if not any(masks):
        raise InputError("None of its tissue is annotated with a class.")

    engine = predictor.create_engine(slide, grid, tissue_mask)
    blocks = _choose_blocks(list(masks.values()), block_count, rng)
    parts_by_label: dict[str, list[np.ndarray]] = {label: [] for label in masks}
    for tile in engine.stream_tiles(blocks, progress):
        if tile.unreadable_boxes:
            raise InputError(f"{slide.name} is damaged: its tissue cannot be read. Copy it again.")
        for label, mask in masks.items():
            features = tile.scores[predictor.channel_count :, mask[tile.window.slices]]
            parts_by_label[label].append(features.T)
    samples = [
        rng.permutation(np.concatenate(parts))[:_MAX_CELLS_PER_LABEL]
        for parts in parts_by_label.values()
    ]
    sample_counts = list(map(len, samples))
    areas_mm2 = np.array([np.count_nonzero(mask) * grid.cell_mm2 for mask in masks.values()])
    return SlideSamples(
        slide_id=slide.fingerprint,
        quantised_features=np.concatenate(samples),
        labels=np.repeat(list(masks), sample_counts),
        areas_mm2=np.repeat(areas_mm2 / sample_counts, sample_counts),
    )
