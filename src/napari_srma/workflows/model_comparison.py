"""Running an original and an adapted model on one slide, and scoring both."""

from collections.abc import Sequence
from pathlib import Path

from napari_srma.core.ground_truth import GroundTruth
from napari_srma.core.heatmap import Heatmap
from napari_srma.core.maps import Segmentation
from napari_srma.core.progress import Progress
from napari_srma.core.settings import DEFAULT_THRESHOLD
from napari_srma.inference.pipeline import RegionSource
from napari_srma.models.spec import read_spec
from napari_srma.slides.slide import Slide
from napari_srma.workflows.cam import compute_heatmaps
from napari_srma.workflows.evaluate import evaluate
from napari_srma.workflows.segment import run_segmentation
from napari_srma.workflows.settings import CamSettings, EvaluateSettings, SegmentSettings

ModelResult = Segmentation | Heatmap


def run_models(
    slide: Slide, model_paths: tuple[Path, Path], region: RegionSource | None, progress: Progress
) -> Sequence[ModelResult]:
    """Return a segmentation from each tissue model, or a heatmap from each heatmap model.

    An unusual stain is not refused, since it is what a model is adapted to.
    """
    if not read_spec(model_paths[0]).segments_tissue:
        return compute_heatmaps(
            slide, CamSettings(models=model_paths, allow_unsuitable=True), region, progress
        )
    return [
        run_segmentation(
            slide, SegmentSettings(model=path, allow_unsuitable=True), region, progress
        )
        for path in model_paths
    ]


def score_result(
    result: ModelResult, truth: GroundTruth, settings: EvaluateSettings, progress: Progress
) -> dict[str, float | None]:
    """Return the summary metrics of `result`, with a heatmap cut at the default threshold."""
    if isinstance(result, Heatmap):
        result = result.thresholded(DEFAULT_THRESHOLD)
        settings = settings.with_options(target=None, complex_stroma=False)
    evaluation = evaluate(result, truth, progress=progress, **dict(settings))
    return evaluation.pooled_scores.get_summary_metrics()
