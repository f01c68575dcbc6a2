"""A figure of heatmaps side by side over their slide, on one colour scale."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from napari_srma.core.grid import Grid
from napari_srma.core.heatmap import Heatmap
from napari_srma.core.maps import MAX_SCORE
from napari_srma.core.text import truncate_text
from napari_srma.io.exports.fonts import get_text_style
from napari_srma.io.exports.overview import choose_scale_bar_um, format_scale_bar
from napari_srma.slides.slide import Slide

_SIDE_PX, _DPI = 700, 140


def build_heatmap_colour_table() -> np.ndarray:
    """Return float RGBA for each stored score, shape `(256, 4)`. Low scores are transparent."""
    from matplotlib import colormaps

    levels = np.linspace(0, 1, MAX_SCORE + 1)
    return np.column_stack([colormaps["turbo"](levels)[:, :3], 0.7 * np.minimum(4 * levels, 1)])


def _format_caption(heatmap: Heatmap, threshold: float, pxap: float | None) -> str:
    lines = [truncate_text(heatmap.record.model, 24), str(heatmap.verdict or "")]
    lines.append(f"{heatmap.marked_share(threshold):.1%} marked")
    if pxap is not None:
        lines.append(f"PxAP {pxap:.3f}")
    return "\n".join(lines)


def write_comparison_figure(
    path: Path,
    heatmaps: Sequence[Heatmap],
    slide: Slide | None,
    threshold: float,
    pxaps: Mapping[str, float | None],
) -> None:
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import ListedColormap
    from matplotlib.figure import Figure

    first_heatmap, text_style = heatmaps[0], get_text_style(9)
    window_grid = first_heatmap.window_grid
    view_grid = window_grid.resize_to_side(_SIDE_PX)
    slide_rgb = slide.read(view_grid) if slide else np.full((*view_grid.shape, 3), 255, np.uint8)
    height_inches, width_inches = np.maximum(np.divide(view_grid.shape, _DPI), (1, 1.9))
    panel_count = len(heatmaps) + 1
    column_count = min(
        panel_count, max(round(math.sqrt(2 * panel_count * height_inches / width_inches)), 1)
    )
    row_count = math.ceil(panel_count / column_count)
    size_inches = column_count * width_inches + 1.2, row_count * (height_inches + 0.7) + 0.7
    figure = Figure(size_inches, _DPI, layout="constrained")
    panels = figure.subplots(row_count, column_count, squeeze=False).ravel()
    colour_map = ListedColormap(build_heatmap_colour_table())

    def get_extent(grid: Grid) -> tuple[float, ...]:
        left, top, right, bottom = grid.box
        return left, right, bottom, top

    for panel in panels:
        panel.set_axis_off()
    for panel, heatmap in zip(panels, (None, *heatmaps), strict=False):
        panel.imshow(slide_rgb, extent=get_extent(view_grid))
        if heatmap:
            values, extent = heatmap.values[heatmap.window.slices], get_extent(heatmap.window_grid)
            panel.imshow(values, colour_map, vmin=0, vmax=MAX_SCORE, extent=extent)
            panel.set_title(
                _format_caption(heatmap, threshold, pxaps.get(heatmap.record.model)), **text_style
            )
    left, _, right, bottom = window_grid.box
    bar_um = choose_scale_bar_um((right - left) * window_grid.mpp / 2)
    panels[0].plot([left, left + bar_um / window_grid.mpp], [bottom] * 2, "k", linewidth=5)
    panels[0].set_title(f"Bar: {format_scale_bar(bar_um)}", **text_style)
    colour_bar = figure.colorbar(
        ScalarMappable(cmap=colour_map), ax=list(panels), aspect=40, shrink=0.8
    )
    colour_bar.set_label("Localisation × local probability", fontsize=9)
    colour_bar.ax.axhline(threshold, color="black")
    slide_name = truncate_text(first_heatmap.record.slide, 48)
    figure.suptitle(f"{first_heatmap.target.name} in {slide_name}\nResearch use only", **text_style)
    figure.savefig(path, format="png", pil_kwargs={"compress_level": 2})
