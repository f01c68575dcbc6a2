"""Heatmaps, masks and maps as descriptions of read-only Image layers."""

from dataclasses import dataclass, replace

import numpy as np
from napari.utils.colormaps import Colormap

from napari_srma.core.grid import Grid
from napari_srma.core.heatmap import Heatmap, quantise_threshold
from napari_srma.core.maps import MAX_SCORE, LabelMap
from napari_srma.gui.layers.result_layers import get_class_colours
from napari_srma.io.exports.comparison_figure import build_heatmap_colour_table

_MASK_COLORMAP = Colormap([(0, 0, 0, 0), (0, 1, 0.2, 0.55)], name="CAM mask")
_DIFFERENCE_COLORMAP = Colormap(
    [(0, 0.4, 1, 0.85), (0, 0.4, 1, 0), (1, 0.6, 0, 0), (1, 0.6, 0, 0.85)],
    controls=[0, 0.499, 0.501, 1],
    name="CAM difference",
)


@dataclass(frozen=True, kw_only=True)
class Overlay:
    """What one view displays over the slide."""

    name: str
    grid: Grid
    values: np.ndarray
    colormap: Colormap
    contrast_limits: tuple[float, float] = (0, 1)
    has_colorbar: bool = True


def create_heatmap_overlay(heatmap: Heatmap) -> Overlay:
    return Overlay(
        name=heatmap.record.model,
        grid=heatmap.window_grid,
        values=heatmap.values[heatmap.window.slices] / np.float32(MAX_SCORE),
        colormap=Colormap(build_heatmap_colour_table(), name="CAM heat"),
    )


def create_map_overlay(labels: LabelMap) -> Overlay:
    classes, window = labels.classes, labels.analysed_window
    colours = [(0, 0, 0, 0), *get_class_colours(classes, alpha=0.5)]
    return Overlay(
        name="",
        grid=labels.grid.crop_to_window(window),
        values=labels.values[window.slices].astype(np.float32),
        colormap=Colormap(colours, interpolation="zero", name=" ".join(classes.codes)),
        contrast_limits=(-0.5, len(classes) + 0.5),
        has_colorbar=False,
    )


def threshold_overlay(overlay: Overlay, threshold: float) -> Overlay:
    """Return `overlay` with a step colormap at `threshold`, so that the GPU draws the mask."""
    min_score = quantise_threshold(threshold)
    limits = (min_score - 0.75) / MAX_SCORE, (min_score - 0.25) / MAX_SCORE
    return replace(overlay, colormap=_MASK_COLORMAP, contrast_limits=limits, has_colorbar=False)


def create_difference_overlay(first: Heatmap, second: Heatmap, threshold: float | None) -> Overlay:
    return Overlay(
        name=f"{first.record.model} − {second.record.model}",
        grid=first.window_grid,
        values=first.difference(second, threshold),
        colormap=_DIFFERENCE_COLORMAP,
        contrast_limits=(-1, 1),
    )
