"""Embedding of a slide's tissue and of labelled source patches with one model."""

from pathlib import Path

import cv2
import numpy as np

from napari_srma.analysis.embedding import EmbeddedPoints, Embedding
from napari_srma.analysis.quality.colour import check_colours
from napari_srma.core.classes import BACKGROUND_CLASS
from napari_srma.core.progress import Progress
from napari_srma.core.settings import PrecisionSetting
from napari_srma.datasets.labelled_patches import Patch, list_patches
from napari_srma.inference.model_cache import load_predictor
from napari_srma.inference.pipeline import (
    RegionSource,
    SlideSource,
    create_map_grid,
    make_no_tissue_error,
    open_slide_source,
    override_resolution,
    predict_slide,
    prepare_slide,
)
from napari_srma.inference.predictors.base import EmbeddingPredictor, EmbeddingTask
from napari_srma.inference.predictors.embedding import unpack_embeddings
from napari_srma.models.atlas import Atlas
from napari_srma.models.statistics import normalise_rows
from napari_srma.workflows.segment import load_tissue_spec
from napari_srma.workflows.settings import EmbedSettings

_DEFAULTS = EmbedSettings()
_BATCH_SIZE = 32
_THUMBNAIL_PX = 96
_MIN_TSNE_POINTS = 5
_MIN_ATLAS_PATCHES = 100


def _sample_balanced(patches: list[Patch], max_count: int, rng: np.random.Generator) -> list[Patch]:
    """Sample up to `max_count` patches in random order, round-robin over their labels."""
    shuffled_patches = [patches[index] for index in rng.permutation(len(patches))]
    labels = np.array([patch.label for patch in shuffled_patches])
    ranks_in_label = np.empty(len(labels), int)
    for label in set(labels):
        ranks_in_label[labels == label] = np.arange(np.count_nonzero(labels == label))
    selected_indices = ranks_in_label.argsort(kind="stable")[:max_count]
    return [shuffled_patches[index] for index in sorted(selected_indices)]


def _embed_source_patches(
    patches: list[Patch], predictor: EmbeddingPredictor, mpp: float | None, progress: Progress
) -> tuple[EmbeddedPoints, list[np.ndarray]]:
    """Return the embeddings of `patches`, and a thumbnail of each."""
    progress.start_stage("Describing the source patches", len(patches))
    packed_batches, thumbnails = [], []
    for start in range(0, len(patches), _BATCH_SIZE):
        batch = patches[start : start + _BATCH_SIZE]
        packed_batches.append(predictor.embed_patches(batch, mpp, progress))
        thumbnails += [patch.read_scaled(None, 1, _THUMBNAIL_PX) for patch in batch]
        progress.advance(len(batch))
    vectors, _ = unpack_embeddings(np.concatenate(packed_batches))
    return EmbeddedPoints(vectors, np.array([patch.label for patch in patches])), thumbnails


def _compute_novelty_map(atlas: Atlas, vectors: np.ndarray, tissue_mask: np.ndarray) -> np.ndarray:
    """Average the novelty over 3 × 3 tissue cells, since one outlier is often a class boundary."""
    novelty = np.zeros(tissue_mask.shape, np.float32)
    novelty[tissue_mask] = atlas.compute_novelty(vectors)
    tissue_fraction = cv2.blur(tissue_mask.astype(np.float32), (3, 3))
    return np.divide(cv2.blur(novelty, (3, 3)), tissue_fraction, out=novelty, where=tissue_mask)


def _project_with_tsne(vectors: np.ndarray, seed: int) -> np.ndarray:
    from sklearn.manifold import TSNE

    if len(vectors) < _MIN_TSNE_POINTS or not np.ptp(vectors, axis=0).any():
        return vectors[:, :2]
    perplexity = min(30, (len(vectors) - 1) / 3)
    return TSNE(perplexity=perplexity, max_iter=500, random_state=seed).fit_transform(vectors)


def _compute_embedding(
    slide: SlideSource, settings: EmbedSettings, region: RegionSource | None, progress: Progress
) -> Embedding:
    spec = load_tissue_spec(settings)
    patches = list_patches(settings.source) if settings.source else []
    with open_slide_source(slide, None) as opened_slide:
        opened_slide = override_resolution(opened_slide, settings.mpp)
        grid = create_map_grid(opened_slide, spec, spec.embedding_cell_px)
        if gains := check_colours(opened_slide).gains:
            opened_slide = opened_slide.with_channel_gains(gains)
        prepared = prepare_slide(opened_slide, grid, region, progress)
        progress.start_stage("Loading the model")
        predictor = load_predictor(
            settings.model, spec, EmbeddingTask(), settings.device, settings.precision
        )
        accumulator = predict_slide(
            prepared, predictor, tile_px=settings.tile_px, progress=progress
        )
    tissue_mask = accumulator.tissue_mask
    vectors, class_indices = unpack_embeddings(accumulator.values[:, tissue_mask].T)

    rng = np.random.default_rng(settings.seed)
    atlas, class_codes = predictor.model.atlas, np.array(spec.classes.codes)
    source = EmbeddedPoints(vectors[:0], class_codes[:0])
    thumbnails: list[np.ndarray] = []
    if patches:
        patches = _sample_balanced(patches, settings.points, rng)
        source, thumbnails = _embed_source_patches(
            patches, predictor, settings.source_mpp, progress
        )
        if atlas is None and len(patches) >= _MIN_ATLAS_PATCHES:
            atlas = Atlas.from_embeddings(source.vectors, np.zeros(len(patches)))
    elif atlas:
        atlas_indices = rng.permutation(len(atlas.vectors))[: settings.points]
        source = EmbeddedPoints(
            normalise_rows(atlas.vectors[atlas_indices]), class_codes[atlas.classes[atlas_indices]]
        )
    novelty = _compute_novelty_map(atlas, vectors, tissue_mask) if atlas else None
    # Background is dropped unless it is novel, since unfamiliar tissue may be classified as that.
    is_retained = class_codes[class_indices] != BACKGROUND_CLASS.code
    if novelty is not None:
        is_retained |= novelty[tissue_mask] > 1
    if not is_retained.any():
        raise make_no_tissue_error(opened_slide, accumulator.unreadable_boxes)
    vectors, class_indices = vectors[is_retained], class_indices[is_retained]
    tissue_mask[tissue_mask.copy()] = is_retained

    progress.start_stage("Arranging the plot")
    plotted_indices = np.sort(rng.permutation(len(vectors))[: settings.points])
    plotted_vectors = np.concatenate([vectors[plotted_indices], source.vectors])
    return Embedding(
        model=predictor.model.name,
        classes=spec.classes,
        grid=grid,
        tissue_mask=tissue_mask,
        slide=EmbeddedPoints(vectors, class_codes[class_indices]),
        source=source,
        thumbnails=thumbnails,
        novelty=novelty,
        plotted_indices=plotted_indices,
        plot=_project_with_tsne(plotted_vectors, settings.seed),
    )


def embed(
    slide: SlideSource,
    *,
    region: RegionSource | None = None,
    progress: Progress | None = None,
    model: str | Path = _DEFAULTS.model,
    source: str | Path | None = _DEFAULTS.source,
    source_mpp: float | None = _DEFAULTS.source_mpp,
    points: int = _DEFAULTS.points,
    seed: int = _DEFAULTS.seed,
    mpp: float | None = _DEFAULTS.mpp,
    device: str = _DEFAULTS.device,
    precision: PrecisionSetting = _DEFAULTS.precision,
    stride: int | None = _DEFAULTS.stride,
    model_mpp: float | None = _DEFAULTS.model_mpp,
    tile_px: int = _DEFAULTS.tile_px,
) -> Embedding:
    """Embed a slide's tissue with a tissue model, and compare it with training data.

    Args:
        slide: A path, an RGB array of shape `(height, width, 3)`, or an open slide.
        region: Geometry in full-resolution pixels, or an annotation file. None is the whole slide.
        progress: Receives the progress, and can cancel the run.
        model: A bundled or kept model's name, a file, a timm directory or `hf-hub:owner/name`.
        source: A directory of labelled patches. None uses the model's own atlas, if it has one.
        source_mpp: The µm per pixel of the `source` patches.
        points: The maximum number of plotted points, for the slide and for the source each.
        seed: The seed for sampling and t-SNE.
        mpp: The slide's µm per pixel, in place of the value in its file.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
        precision: `auto` lets a CPU use int8 where that is accurate; `float` does not.
        stride: The model pixels between a patch classifier's patches. None is half a patch.
        model_mpp: The µm per pixel that a patch classifier was trained at.
        tile_px: The longest tile side in model pixels. It changes only speed and memory use.

    Returns:
        The embedding. `slide.vectors` and `source.vectors` are float32 `(count, dimension)` with
        unit rows, `plot` is `(point, 2)`, and `novelty` is None or float32 of `grid.shape`.

    Raises:
        InputError: An option, the slide or the model is invalid, or the region has no tissue.
        Cancelled: `progress` was cancelled.
    """
    settings = EmbedSettings(
        model=model,
        source=source,
        source_mpp=source_mpp,
        points=points,
        seed=seed,
        mpp=mpp,
        device=device,
        precision=precision,
        stride=stride,
        model_mpp=model_mpp,
        tile_px=tile_px,
    )
    return _compute_embedding(slide, settings, region, progress or Progress())
