"""Drawing a view of a slide for print: its pixels, lines, labels and scale bar."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
import shapely
from PIL import Image, ImageDraw, ImageOps

from napari_srma.core.grid import Box, Grid
from napari_srma.io.exports.fonts import load_font
from napari_srma.io.exports.overview import choose_scale_bar_um, format_scale_bar
from napari_srma.slides.slide import Slide

PRINT_DPI = 300
PIXELS_PER_MM = PRINT_DPI / 25.4
_SUBPIXEL_BITS = 3
_LABEL_SIZE_MM = 2.4


def fit_view(box: Box, mpp: float, width_mm: float, max_height_mm: float) -> Grid:
    """Return a grid that is `width_mm` wide at `PRINT_DPI`, with `box` whole at its centre."""
    left, top, right, bottom = box
    column_count = round(width_mm * PIXELS_PER_MM)
    step = max((right - left) / column_count, (bottom - top) / (max_height_mm * PIXELS_PER_MM))
    row_count = max(round((bottom - top) / step), 1)
    x, y = (left + right - column_count * step) / 2, (top + bottom - row_count * step) / 2
    return Grid(x, y, step, (row_count, column_count), mpp)


def read_view(slide: Slide | None, view: Grid) -> np.ndarray:
    """Read `view` as uint8 RGB. It is white beyond the slide, or throughout without one."""
    rgb = np.full((*view.shape, 3), 255, np.uint8)
    if slide:
        window = view.get_overlapping_window((0, 0, *slide.size)).clip_to(view.window)
        if window.size:
            rgb[window.slices] = slide.read_region_parallel(view.crop_to_window(window))
    return rgb


def draw_lines(
    rgb: np.ndarray, view: Grid, geometry: shapely.Geometry, colour: Sequence[int], width_mm: float
) -> bool:
    """Draw the lines or polygon borders of `geometry`, in slide coordinates, in place.

    A thin border of black or white keeps the line visible on a map of the same colour. Returns
    whether any of it is in `view`.
    """
    width_px = max(round(width_mm * PIXELS_PER_MM), 1)
    lines = geometry.boundary if shapely.get_dimensions(geometry) == 2 else geometry
    # Distant points would overflow OpenCV's fixed-point coordinates.
    lines = shapely.clip_by_rect(lines, *view.crop_to_window(view.window.expand_by(width_px)).box)
    paths = [
        np.rint((view.to_cells(shapely.get_coordinates(part)) - 0.5) * 2**_SUBPIXEL_BITS).astype(
            np.int32
        )
        for part in shapely.get_parts(lines)
    ]
    border_colour = (255, 255, 255) if sum(colour) < 200 else (0, 0, 0)
    for line_colour, thickness in (border_colour, width_px + 2), (tuple(colour), width_px):
        cv2.polylines(rgb, paths, False, line_colour, thickness, cv2.LINE_AA, _SUBPIXEL_BITS)
    return not lines.is_empty


def draw_label(image: Image.Image, view: Grid, geometry: shapely.Geometry, text: str) -> None:
    """Draw `text` on a white box, at the top of an area or at the middle of a line in `view`."""
    visible_part = shapely.clip_by_rect(geometry, *view.box)
    if visible_part.is_empty:
        return
    left, top, right, bottom = visible_part.bounds
    x, y = view.to_cells(
        np.array([(left + right) / 2, top if geometry.area else (top + bottom) / 2])
    )
    draw, font = ImageDraw.Draw(image), load_font(text, _LABEL_SIZE_MM * PIXELS_PER_MM)
    padding = round(0.5 * PIXELS_PER_MM)
    *_, half_width, half_height = np.add(draw.textbbox((0, 0), text, font, anchor="mm"), padding)
    x = min(max(x, half_width), image.width - half_width)
    y = min(max(y, half_height), image.height - half_height)
    box = x - half_width, y - half_height, x + half_width, y + half_height
    draw.rounded_rectangle(box, padding, fill="white", outline="black")
    draw.text((x, y), text, "black", font, anchor="mm", align="center")


def add_scale_bar(image: Image.Image, view: Grid) -> Image.Image:
    """Return `image` with a bar of a round length below it, unless the resolution is unknown."""
    if math.isnan(view.cell_um):
        return image
    length_um = choose_scale_bar_um(image.width / 4 * view.cell_um)
    length_px, text = round(length_um / view.cell_um), format_scale_bar(length_um)
    unit = round(PIXELS_PER_MM)
    image = ImageOps.expand(image, (0, 0, 0, 4 * unit), "white")
    draw, font = ImageDraw.Draw(image), load_font(text, _LABEL_SIZE_MM * PIXELS_PER_MM)
    y = image.height - 2 * unit
    draw.rectangle((unit, y - unit // 4, unit + length_px - 1, y + unit // 4), "black")
    draw.text((length_px + 2 * unit, y), text, "black", font, anchor="lm")
    return image
