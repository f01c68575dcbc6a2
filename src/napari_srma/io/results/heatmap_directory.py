"""Saved heatmaps: a result directory for each, and a figure that compares them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from napari_srma.core.atomic_write import write_atomically
from napari_srma.core.heatmap import Heatmap
from napari_srma.core.settings import DEFAULT_THRESHOLD
from napari_srma.io.exports.comparison_figure import write_comparison_figure
from napari_srma.io.exports.rasters import write_score_tiff
from napari_srma.io.results.result_directory import COMPARISON_FILENAME
from napari_srma.io.results.saving import save_results
from napari_srma.slides.slide import Slide


def save_heatmaps(
    heatmaps: Sequence[Heatmap],
    folder: str | Path,
    slide: Slide | None = None,
    *,
    threshold: float = DEFAULT_THRESHOLD,
    pxaps: Mapping[str, float | None] | None = None,
    overwrite: bool = False,
) -> None:
    """Save each heatmap as a result directory, and a comparison.png of them all.

    Args:
        heatmaps: One or more heatmaps of the same slide and region.
        folder: The result directory of a single heatmap. Several heatmaps are saved in
            subdirectories named after their models.
        slide: The slide to draw under the heatmaps in the images.
        threshold: The heatmap value, from 0 to 1, at or above which tissue is marked.
        pxaps: The PxAP of each model, by name, for the figure's captions.
        overwrite: Replace different results.

    Raises:
        ResultExistsError: A directory holds a different result and `overwrite` is false.
        InputError: `folder` cannot be written.
    """
    directory, results = Path(folder), {}
    for heatmap in heatmaps:
        result_directory = directory / heatmap.record.model if len(heatmaps) > 1 else directory
        results[result_directory] = heatmap.thresholded(threshold)
    save_results(results, slide, overwrite=overwrite)
    # The figure is derived from saved results, so overwriting it loses no work.
    export_comparison(
        heatmaps, directory / COMPARISON_FILENAME, slide, threshold, pxaps or {}, overwrite=True
    )


def export_comparison(
    heatmaps: Sequence[Heatmap],
    path: Path,
    slide: Slide | None,
    threshold: float,
    pxaps: Mapping[str, float | None],
    *,
    overwrite: bool,
) -> None:
    with write_atomically(path, overwrite=overwrite) as temporary_path:
        write_comparison_figure(temporary_path, heatmaps, slide, threshold, pxaps)


def export_heatmap(heatmap: Heatmap, path: str | Path, *, overwrite: bool = False) -> None:
    with write_atomically(Path(path), overwrite=overwrite) as temporary_path:
        write_score_tiff(temporary_path, heatmap.scores)
