"""An image of the slide beside its map, with a legend."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from napari_srma.core.grid import Grid, Window
from napari_srma.core.maps import LabelMap
from napari_srma.core.text import replace_control_characters, truncate_text
from napari_srma.io.exports.fonts import load_font
from napari_srma.io.exports.rasters import build_palette
from napari_srma.slides.slide import Slide

_SIDE_PX = 1100
_LEGEND_WIDTH_PX = 430
_LINE_HEIGHT_PX = 28
_GAP_PX = 16
_FONT_PX = 16
_MAX_NAME_LENGTH = 26
_OPACITY = 140


def choose_scale_bar_um(max_length_um: float) -> float:
    """Return the largest 1, 2 or 5 times a power of ten that does not exceed `max_length_um`."""
    unit = 10.0 ** np.floor(np.log10(max_length_um))
    return float(max(factor * unit for factor in (0.5, 1, 2, 5) if factor * unit <= max_length_um))


def format_scale_bar(length_um: float) -> str:
    return f"{length_um / 1000:g} mm" if length_um >= 1000 else f"{length_um:g} µm"


def _draw_legend(draw: ImageDraw.ImageDraw, left: int, labels: LabelMap, pixel_um: float) -> None:
    draw.font = load_font("", _FONT_PX)
    areas, fractions = labels.area_mm2(), labels.compute_tissue_fractions()
    right, y = left + _LEGEND_WIDTH_PX - _GAP_PX, _GAP_PX

    def draw_row(name: str, area: str, percentage: str) -> None:
        name = truncate_text(replace_control_characters(name), _MAX_NAME_LENGTH)
        draw.text(
            (left + _LINE_HEIGHT_PX, y + _FONT_PX - 1),
            name,
            "black",
            load_font(name, _FONT_PX),
            "ls",
        )
        draw.text((right - 90, y), area, "black", anchor="ra")
        draw.text((right, y), percentage, "black", anchor="ra")

    draw_row("", "mm²", "of tissue")
    for tissue_class in labels.classes:
        if tissue_class.code in fractions:
            y += _LINE_HEIGHT_PX
            draw.rectangle((left, y, left + 18, y + 18), tissue_class.colour)
            draw_row(
                tissue_class.name,
                f"{areas[tissue_class.code]:.2f}",
                f"{fractions[tissue_class.code]:.1%}",
            )
    bar_um = choose_scale_bar_um(300 * pixel_um)
    y += 2 * _LINE_HEIGHT_PX
    draw.rectangle((left, y, left + bar_um / pixel_um, y + 4), "black")
    draw.text((left, y + 8), f"{format_scale_bar(bar_um)}\n\nResearch use only", "black")


def render_slide_and_overlay(
    labels: LabelMap, window: Window, slide: Slide | None, side_px: int
) -> tuple[Grid, Image.Image, Image.Image]:
    """Render `window`, `side_px` long, as `(grid, slide image, slide image with the map)`.

    Without `slide`, the slide image is white.
    """
    view_grid = labels.grid.crop_to_window(window).resize_to_side(side_px)
    slide_image = (
        Image.fromarray(slide.read(view_grid))
        if slide
        else Image.new("RGB", view_grid.shape[::-1], "white")
    )
    opacity = np.where(labels.tissue_mask[window.slices], _OPACITY, 0)
    overlay_rgba = np.dstack([build_palette(labels.classes)[labels.values[window.slices]], opacity])
    overlay = Image.fromarray(overlay_rgba.astype(np.uint8)).resize(
        slide_image.size, Image.Resampling.NEAREST
    )
    composite = slide_image.copy()
    composite.paste(overlay, mask=overlay)
    return view_grid, slide_image, composite


def write_overview(path: Path, labels: LabelMap, slide: Slide | None) -> None:
    view_grid, slide_image, composite = render_slide_and_overlay(
        labels, labels.analysed_window, slide, _SIDE_PX
    )
    rows, columns = view_grid.shape
    # A wide slide goes above its map, a tall one beside it.
    x, y = (0, rows + _GAP_PX) if columns > 1.3 * rows else (columns + _GAP_PX, 0)
    height = max(y + rows, (len(labels.classes) + 6) * _LINE_HEIGHT_PX)
    canvas = Image.new("RGB", (x + columns + _GAP_PX + _LEGEND_WIDTH_PX, height), "white")
    canvas.paste(slide_image)
    canvas.paste(composite, (x, y))
    _draw_legend(ImageDraw.Draw(canvas), x + columns + _GAP_PX, labels, view_grid.cell_um)
    canvas.save(path, "PNG", compress_level=2)
