"""Segmentation of one slide."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from napari_srma.core.classes import BACKGROUND_CLASS, NOT_ANALYSED
from napari_srma.core.errors import InputError
from napari_srma.core.features import SlideFeatures
from napari_srma.core.grid import Box, Grid, Window
from napari_srma.core.maps import LabelMap, Segmentation
from napari_srma.core.progress import Progress
from napari_srma.core.quality import NO_ARTEFACT
from napari_srma.core.settings import PrecisionSetting
from napari_srma.inference.block_reader import BlockReader
from napari_srma.inference.glass import estimate_tissue_mask
from napari_srma.inference.model_cache import load_predictor
from napari_srma.inference.pipeline import (
    PreparedSlide,
    RegionSource,
    SlideSource,
    create_map_grid,
    create_run_record,
    make_no_tissue_error,
    open_slide_source,
    override_resolution,
    predict_slide,
    prefetch_pixels,
    prepare_slide,
    rasterise_region,
)
from napari_srma.inference.predictors.base import Predictor, SegmentationTask
from napari_srma.inference.quality_check import QualityCheck, screen_slide
from napari_srma.io.results.result_directory import inherit_acceptance, load_slide_corrections
from napari_srma.io.results.saving import save_results
from napari_srma.models.registry import find_model, load_model_spec
from napari_srma.models.spec import ModelSpec
from napari_srma.slides.slide import Slide
from napari_srma.slides.tissue_detection import DetectedTissue
from napari_srma.workflows.save import edit_result_directory
from napari_srma.workflows.settings import SegmentSettings, SlideSettings

if TYPE_CHECKING:
    from napari_srma.inference.segmenter import Segmenter

_DEFAULTS = SegmentSettings()
_PREVIEW_SIDE_UM = 500


def load_tissue_spec(settings: SlideSettings) -> ModelSpec:
    """Return the specification of `settings.model` with the overrides in `settings`."""
    spec = load_model_spec(settings.model)
    if not spec.segments_tissue:
        raise InputError(
            f"{settings.model} makes heatmaps, not tissue maps. "
            "Use it in Compare CAMs or `napari-srma cam`."
        )
    spec = spec.with_overrides(settings.model_mpp, settings.stride)
    if spec.mpp is None:
        raise InputError(
            f"{settings.model} does not say what resolution it was trained at. "
            "Give its µm per pixel.",
            setting="model_mpp",
        )
    return spec


def load_tissue_predictor(settings: SlideSettings, keep_features: bool = False) -> Predictor:
    task = SegmentationTask(keep_features=keep_features)
    return load_predictor(
        settings.model, load_tissue_spec(settings), task, settings.device, settings.precision
    )


def _classify_tissue(
    prepared: PreparedSlide,
    predictor: Predictor,
    *,
    tile_px: int,
    progress: Progress,
    on_tile: Callable[[LabelMap], None] | None,
    priority_box: Box | None = None,
    quality_check: QualityCheck | None = None,
) -> "Segmenter":
    from napari_srma.inference.segmenter import Segmenter

    segmenter = Segmenter(
        prepared.grid, prepared.region_mask, prepared.tissue_mask, predictor.model.spec.classes
    )

    def publish_labels(window: Window) -> None:
        segmenter.update_labels(window)
        if on_tile:
            on_tile(segmenter.labels)

    predict_slide(
        prepared,
        predictor,
        tile_px=tile_px,
        progress=progress,
        accumulator=segmenter.accumulator,
        priority_box=priority_box,
        on_update=publish_labels,
        quality_check=quality_check,
    )
    return segmenter


def _prepare_preview(slide: Slide, grid: Grid, region_mask: np.ndarray, view: Box) -> PreparedSlide:
    """Select a square at the centre of `view` as tissue, without running tissue detection."""
    centre = np.tile(np.reshape(view, (2, 2)).mean(axis=0), 2)
    corner_offsets = np.array([-1, -1, 1, 1]) * _PREVIEW_SIDE_UM / 2 / grid.mpp
    window = grid.get_overlapping_window(tuple(centre + corner_offsets)).clip_to(grid.window)
    mask = np.zeros_like(region_mask)
    mask[window.slices] = region_mask[window.slices]
    colours = np.zeros((*grid.shape, 3), np.uint8)
    return PreparedSlide(
        slide=slide,
        reader=BlockReader(slide),
        grid=grid,
        region_mask=mask,
        tissue_mask=mask,
        colours=colours,
        window=grid.window,
        subdivision=1,
        detected=DetectedTissue(mask, colours, mask, np.zeros_like(mask)),
    )


def run_segmentation(
    slide: Slide,
    settings: SegmentSettings,
    region: RegionSource | np.ndarray | None,
    progress: Progress,
    priority_box: Box | None = None,
    on_tile: Callable[[LabelMap], None] | None = None,
    keep_features: bool = False,
) -> Segmentation:
    """Segment an open slide from `priority_box` outwards, passing the partial map to `on_tile`.

    If both are given, a preview of the box's centre is published before tissue detection starts.
    """
    start_time = time.perf_counter()
    slide = override_resolution(slide, settings.mpp)
    spec = load_tissue_spec(settings)
    grid = create_map_grid(slide, spec)
    region_mask = rasterise_region(slide, grid, region)
    with ThreadPoolExecutor(1) as pool:  # Importing torch takes seconds, so it overlaps reading.
        predictor_future = pool.submit(load_tissue_predictor, settings, keep_features)
        screened = screen_slide(slide, predictor_future.result, settings.allow_unsuitable)
        slide = screened.slide
        if priority_box and on_tile:
            progress.start_stage("Loading the model")
            _classify_tissue(
                _prepare_preview(slide, grid, region_mask, priority_box),
                predictor_future.result(),
                tile_px=_DEFAULTS.tile_px,
                progress=progress,
                on_tile=on_tile,
            )
        prepared = prepare_slide(slide, grid, region_mask, progress)
        progress.start_stage("Loading the model")
        prefetch_pixels(prepared, spec, settings.tile_px, should_stop=predictor_future.done)
        predictor = predictor_future.result()

    if BACKGROUND_CLASS.code not in predictor.model.spec.classes.codes:
        tissue_mask = estimate_tissue_mask(
            screened, prepared, settings.device, settings.precision, progress
        )
        prepared = replace(prepared, tissue_mask=tissue_mask)
    quality_check = QualityCheck(screened, prepared, predictor)
    segmenter = _classify_tissue(
        prepared,
        predictor,
        tile_px=settings.tile_px,
        progress=progress,
        on_tile=on_tile,
        priority_box=priority_box,
        quality_check=quality_check,
    )
    if settings.smooth:
        segmenter.smooth_labels(prepared.colours, predictor.device, progress)
    labels, accumulator = segmenter.labels, segmenter.accumulator
    if not labels.compute_tissue_fractions():
        raise make_no_tissue_error(slide, accumulator.unreadable_boxes)
    features = None
    if accumulator.feature_tiles:
        features = SlideFeatures(
            model_path=find_model(settings.model).absolute(),
            model_sha256=predictor.model.sha256,
            tiles=accumulator.feature_tiles,
            tissue_mask=accumulator.tissue_mask,
            colours=prepared.colours,
        )
    record = create_run_record(
        slide, predictor, accumulator, start_time=start_time, smoothed=settings.smooth
    )
    record, artefacts = quality_check.assess_run(accumulator, labels.tissue_mask, record)
    if artefacts is not None:
        labels.values[artefacts != NO_ARTEFACT] = NOT_ANALYSED
    return Segmentation(
        labels=labels,
        predicted=labels.values.copy(),
        scores=segmenter.scores,
        record=record,
        features=features,
        artefacts=artefacts,
    )


def segment(
    slide: SlideSource,
    out: str | Path | None = None,
    *,
    region: RegionSource | None = None,
    overwrite: bool = False,
    keep_features: bool = False,
    progress: Progress | None = None,
    model: str | Path = _DEFAULTS.model,
    mpp: float | None = _DEFAULTS.mpp,
    device: str = _DEFAULTS.device,
    precision: PrecisionSetting = _DEFAULTS.precision,
    smooth: bool = _DEFAULTS.smooth,
    tile_px: int = _DEFAULTS.tile_px,
    stride: int | None = _DEFAULTS.stride,
    model_mpp: float | None = _DEFAULTS.model_mpp,
    allow_unsuitable: bool = _DEFAULTS.allow_unsuitable,
) -> Segmentation:
    """Map the tissue classes of a slide.

    Args:
        slide: A path, an RGB array of shape `(height, width, 3)`, or an open slide.
        out: The result directory to write. Corrections saved there for this slide are applied to
            the new map.
        region: Geometry in full-resolution pixels, or an annotation file. None is the whole slide.
        overwrite: Replace a different result in `out`.
        keep_features: Keep a dense model's features in memory, so that `teach` needs no slide.
        progress: Receives the progress, and can cancel the run.
        model: A bundled or kept model's name, a file, a timm directory or `hf-hub:owner/name`.
        mpp: The slide's µm per pixel, in place of the value in its file.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
        precision: `auto` lets a CPU use faster arithmetic where that is accurate. `float` does not.
        smooth: Refine the labels along the image's edges with a CRF.
        tile_px: The longest tile side in model pixels. It changes only speed and memory use.
        stride: The model pixels between a patch classifier's patches. None is half a patch.
        model_mpp: The µm per pixel that a patch classifier was trained at.
        allow_unsuitable: Run even on an image that is not H&E, and mark the result for review.

    Returns:
        The segmentation. `labels.values` is uint8 `(row, column)`, with 0 where nothing was
        analysed. `scores.values` is uint8 `(class, row, column)`, with 255 for probability 1.

    Raises:
        InputError: An option, the slide or the model is invalid, or the region has no tissue.
        UnsuitableSlideError: The image is not H&E, and `allow_unsuitable` is false.
        ResultExistsError: `out` holds a different result, and `overwrite` is false.
        Cancelled: `progress` was cancelled.
    """
    settings = SegmentSettings(
        model=model,
        mpp=mpp,
        device=device,
        precision=precision,
        smooth=smooth,
        tile_px=tile_px,
        stride=stride,
        model_mpp=model_mpp,
        allow_unsuitable=allow_unsuitable,
    )
    progress = progress or Progress()
    with open_slide_source(slide, out) as opened_slide:
        result = run_segmentation(
            opened_slide, settings, region, progress, keep_features=keep_features
        )
        if out is not None:
            progress.start_stage("Saving")
            with edit_result_directory(Path(out), opened_slide.fingerprint):
                result = result.apply_corrections(load_slide_corrections(Path(out), opened_slide))
                result = inherit_acceptance(result, Path(out))
                save_results({Path(out): result}, opened_slide, overwrite=overwrite)
    return result
