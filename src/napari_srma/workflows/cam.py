"""Heatmaps of one slide, from one model or several."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from napari_srma.core.classes import NOT_ANALYSED, ClassSet, TissueClass
from napari_srma.core.errors import InputError
from napari_srma.core.ground_truth import GroundTruth
from napari_srma.core.heatmap import Heatmap, select_target_class
from napari_srma.core.maps import ScoreMap, Segmentation
from napari_srma.core.progress import Progress
from napari_srma.core.quality import NO_ARTEFACT
from napari_srma.core.settings import DEFAULT_THRESHOLD, PrecisionSetting
from napari_srma.inference.glass import (
    covers_tissue,
    estimate_tissue_mask,
    resample_tissue_mask,
    retains_stained_cells,
)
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
    prepare_slide,
)
from napari_srma.inference.predictors.base import HeatmapTask, Predictor
from napari_srma.inference.quality_check import QualityCheck, ScreenedSlide, screen_slide
from napari_srma.io.results.heatmap_directory import save_heatmaps
from napari_srma.models.registry import find_model, load_model_spec
from napari_srma.models.spec import DEFAULT_MODEL, ModelSpec
from napari_srma.slides.slide import Slide
from napari_srma.workflows.evaluate import evaluate
from napari_srma.workflows.save import edit_result_directory
from napari_srma.workflows.segment import run_segmentation
from napari_srma.workflows.settings import CamSettings, EvaluateSettings, SegmentSettings

_DEFAULTS = CamSettings()
_MAX_SEGMENTED_MM2 = 30
"""Above this area of tissue, `estimate_tissue_mask` replaces a missing tissue map."""


@dataclass(frozen=True)
class CamModel:
    """A model's file and specification, and the class that its heatmap shows."""

    path: Path
    spec: ModelSpec
    target: TissueClass

    def load_predictor(self, settings: CamSettings) -> Predictor:
        task = HeatmapTask(self.target.code)
        return load_predictor(self.path, self.spec, task, settings.device, settings.precision)


def resolve_cam_models(settings: CamSettings) -> list[CamModel]:
    """Resolve and validate the distinct models of `settings`, without loading their weights."""
    cam_models = []
    for path in dict.fromkeys(find_model(model).absolute() for model in settings.models):
        spec = load_model_spec(path)
        spec = spec.model_copy(update={"mpp": spec.mpp or settings.model_mpp})
        if spec.mpp is None:
            raise InputError(
                f"{path.name} was trained on images of unknown resolution, so it cannot be scaled "
                "to a slide. Give the µm per pixel of those images, or train it with a resolution.",
                setting="model_mpp",
            )
        target_name = settings.target if spec.has_class_scores else None
        target = select_target_class(spec.classes, target_name, path.stem)
        cam_models.append(CamModel(path, spec, target))
    return cam_models


def _deduplicate_model_names(heatmaps: Sequence[Heatmap]) -> list[Heatmap]:
    """Append a number to each repeated model name, since the names become directory names."""
    used_names: set[str] = set()
    renamed_heatmaps = []
    for heatmap in heatmaps:
        name, suffix = heatmap.record.model, 1
        while name.casefold() in used_names:
            suffix += 1
            name = f"{heatmap.record.model}-{suffix}"
        used_names.add(name.casefold())
        record = heatmap.record.model_copy(update={"model": name})
        renamed_heatmaps.append(replace(heatmap, record=record))
    return renamed_heatmaps


def _find_tissue_model(cam_models: Sequence[CamModel]) -> str | Path:
    """Return the first dense tissue model among `cam_models`, or else the default one."""
    paths = (
        cam_model.path
        for cam_model in cam_models
        if cam_model.spec.segments_tissue and not cam_model.spec.is_patch_wise
    )
    return next(paths, DEFAULT_MODEL)


def _segment_small_area(
    slide: Slide,
    prepared: PreparedSlide,
    region: RegionSource | None,
    model: str | Path,
    settings: CamSettings,
    progress: Progress,
) -> Segmentation | None:
    """Return the tissue map of `region`, or None if that is large or `model` cannot judge it."""
    cell_count = np.count_nonzero(prepared.get_section_mask() & prepared.region_mask)
    if cell_count * prepared.grid.cell_mm2 > _MAX_SEGMENTED_MM2:
        return None
    with suppress(InputError):  # The heatmap model may accept a slide that `model` refuses.
        options = SegmentSettings(model=model, device=settings.device, precision=settings.precision)
        tissue_map = run_segmentation(slide, options, region, progress)
        if retains_stained_cells(resample_tissue_mask(tissue_map, prepared), prepared):
            return tissue_map
    return None


def _compute_heatmap(
    cam_model: CamModel,
    screened: ScreenedSlide,
    prepared: PreparedSlide,
    tissue_map: Segmentation | None,
    settings: CamSettings,
    progress: Progress,
) -> Heatmap:
    """Score `prepared.tissue_mask`, and exclude what `tissue_map` excludes, or else artefacts."""
    start_time = time.perf_counter()
    slide, grid = prepared.slide, prepared.grid
    progress.start_stage(f"Loading {cam_model.path.stem}")
    predictor = cam_model.load_predictor(settings)
    quality_check = QualityCheck(screened, prepared, predictor)
    accumulator = predict_slide(
        prepared,
        predictor,
        tile_px=settings.tile_px,
        progress=progress,
        quality_check=quality_check,
    )
    if not accumulator.tissue_mask.any():
        raise make_no_tissue_error(slide, accumulator.unreadable_boxes)
    record = create_run_record(slide, predictor, accumulator, start_time=start_time, smoothed=False)
    artefacts = None
    if tissue_map:
        indices = tissue_map.labels.grid.get_nearest_indices(grid)
        artefacts = tissue_map.get_excluded_artefacts()[indices]
    record, artefacts = quality_check.assess_run(
        accumulator, accumulator.tissue_mask, record, artefacts
    )
    if tissue_map:
        accumulator.exclude_cells(tissue_map.labels.values[indices] == NOT_ANALYSED)
    elif artefacts is not None:
        accumulator.exclude_cells(artefacts != NO_ARTEFACT)
    if not accumulator.tissue_mask.any():
        raise InputError(f"All tissue of {slide.name} is out of focus, folded or inked.")
    return Heatmap(
        target=cam_model.target,
        scores=ScoreMap(grid, ClassSet((cam_model.target,)), accumulator.values[:1]),
        probability=accumulator.values[1] if cam_model.spec.has_class_scores else None,
        region_mask=accumulator.region_mask,
        tissue_mask=accumulator.tissue_mask,
        method=cam_model.spec.cam_method,
        record=record,
        artefacts=artefacts,
    )


def compute_heatmaps(
    slide: Slide,
    settings: CamSettings,
    region: RegionSource | None,
    progress: Progress,
    tissue_map: Segmentation | None = None,
    on_preview: Callable[[list[Heatmap]], None] | None = None,
) -> list[Heatmap]:
    """Return one heatmap per model, over the tissue of `tissue_map` if that covers `region`.

    Before each model after the first, `on_preview` receives the finished heatmaps.
    """
    slide = override_resolution(slide, settings.mpp)
    cam_models = resolve_cam_models(settings)
    tissue_model = _find_tissue_model(cam_models)
    grids = [create_map_grid(slide, cam_model.spec) for cam_model in cam_models]
    screened_slides = [
        screen_slide(slide, partial(cam_model.load_predictor, settings), settings.allow_unsuitable)
        for cam_model in cam_models
    ]
    screened = screened_slides[0]
    prepared_by_grid = {
        grid: prepare_slide(screened.slide, grid, region, progress) for grid in dict.fromkeys(grids)
    }
    first_prepared = prepared_by_grid[grids[0]]
    if not (tissue_map and covers_tissue(tissue_map, first_prepared)):
        tissue_map = _segment_small_area(
            slide, first_prepared, region, tissue_model, settings, progress
        )
    for grid, prepared in prepared_by_grid.items():
        if tissue_map:
            tissue_mask = resample_tissue_mask(tissue_map, prepared)
        else:
            tissue_mask = estimate_tissue_mask(
                screened, prepared, settings.device, settings.precision, progress, tissue_model
            )
        prepared_by_grid[grid] = replace(prepared, tissue_mask=tissue_mask)
    heatmaps: list[Heatmap] = []
    for cam_model, screened_slide, grid in zip(cam_models, screened_slides, grids, strict=True):
        if heatmaps and on_preview:
            on_preview(_deduplicate_model_names(heatmaps))
        prepared = prepared_by_grid[grid]
        heatmaps.append(
            _compute_heatmap(cam_model, screened_slide, prepared, tissue_map, settings, progress)
        )
    return _deduplicate_model_names(heatmaps)


def score_heatmaps(
    heatmaps: Sequence[Heatmap], truth: GroundTruth, settings: EvaluateSettings, progress: Progress
) -> dict[str, float | None]:
    """Return each model's PxAP for its target class. PxAP does not depend on the threshold."""
    options = dict(settings.with_options(target=None, complex_stroma=False))
    pxap_by_model = dict.fromkeys(heatmap.record.model for heatmap in heatmaps)
    errors = []
    for heatmap in heatmaps:
        try:
            result = heatmap.thresholded(DEFAULT_THRESHOLD)
            scores = evaluate(result, truth, progress=progress, **options).pooled_scores
            pxap_by_model[heatmap.record.model] = scores.curve.pxap
        except InputError as error:  # The ground truth may share no class with this model.
            errors.append(error)
    if len(errors) == len(heatmaps):
        raise errors[0]
    return pxap_by_model


def cam(
    slide: SlideSource,
    out: str | Path | None = None,
    *,
    region: RegionSource | None = None,
    tissue_map: Segmentation | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    models: Sequence[str | Path] = _DEFAULTS.models,
    target: str | None = _DEFAULTS.target,
    threshold: float = _DEFAULTS.threshold,
    mpp: float | None = _DEFAULTS.mpp,
    model_mpp: float | None = _DEFAULTS.model_mpp,
    device: str = _DEFAULTS.device,
    precision: PrecisionSetting = _DEFAULTS.precision,
    tile_px: int = _DEFAULTS.tile_px,
    allow_unsuitable: bool = _DEFAULTS.allow_unsuitable,
) -> list[Heatmap]:
    """Compute a heatmap of one class with each of `models`.

    Args:
        slide: A path, an RGB array of shape `(height, width, 3)`, or an open slide.
        out: The directory to write, with one result directory per model.
        region: Geometry in full-resolution pixels, or an annotation file. None is the whole slide.
        tissue_map: A result of `segment` for this slide. If it covers the region, the heatmaps
            have its tissue and its artefacts, with any corrections. Otherwise a tissue model runs.
        overwrite: Replace different results in `out`.
        progress: Receives the progress, and can cancel the run.
        models: Names of bundled or kept models, or model files.
        target: The name or code of the class to show. None is tumour.
        threshold: The heat, above 0 and up to 1, from which the saved masks mark tissue.
        mpp: The slide's µm per pixel, in place of the value in its file.
        model_mpp: The µm per pixel of a model that was trained without a resolution.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
        precision: `auto` lets a CPU use faster arithmetic where that is accurate. `float` does not.
        tile_px: The longest tile side in model pixels. It changes only speed and memory use.
        allow_unsuitable: Run even on an image that is not H&E, and mark the result for review.

    Returns:
        One heatmap per distinct model. `values` is uint8 `(row, column)`, with 255 for heat 1.

    Raises:
        InputError: An option, the slide or a model is invalid, or the region has no tissue.
        UnsuitableSlideError: The image is not H&E, and `allow_unsuitable` is false.
        ResultExistsError: `out` holds a different result, and `overwrite` is false.
        Cancelled: `progress` was cancelled.
    """
    settings = CamSettings(
        models=models,
        target=target,
        threshold=threshold,
        mpp=mpp,
        model_mpp=model_mpp,
        device=device,
        precision=precision,
        tile_px=tile_px,
        allow_unsuitable=allow_unsuitable,
    )
    progress = progress or Progress()
    with open_slide_source(slide, out) as opened_slide:
        if tissue_map and not tissue_map.record.matches_slide(
            opened_slide.frame, opened_slide.fingerprint
        ):
            raise InputError(
                f"`tissue_map` belongs to another slide, {tissue_map.record.slide}, "
                f"and not to {opened_slide.name}."
            )
        heatmaps = compute_heatmaps(opened_slide, settings, region, progress, tissue_map)
        if out is not None:
            progress.start_stage("Saving")
            with edit_result_directory(Path(out), opened_slide.fingerprint):
                save_heatmaps(
                    heatmaps, out, opened_slide, threshold=settings.threshold, overwrite=overwrite
                )
    return heatmaps
