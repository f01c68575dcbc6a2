"""A view of a slide as a figure for print, with its legend and scale bar."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import shapely
from PIL import Image, ImageDraw

from napari_srma.core.atomic_write import write_atomically
from napari_srma.core.errors import InputError
from napari_srma.core.grid import Grid
from napari_srma.core.maps import Segmentation
from napari_srma.io.exports.fonts import load_font
from napari_srma.io.exports.map_rendering import MapStyle, draw_map, list_drawn_classes
from napari_srma.reports import figures
from napari_srma.reports.document import (
    COLUMN_GAP_MM,
    RESEARCH_NOTICE,
    Block,
    Columns,
    Document,
    Figure,
    Legend,
    LegendEntry,
    Picture,
    Text,
)
from napari_srma.reports.rendering import render_image, render_pdf
from napari_srma.slides.slide import Slide

FIGURE_WIDTH_MM, FIGURE_MAX_HEIGHT_MM = 180, 220
_COLOUR_BAR_SIZE_PX = 480, 30
_OPTIONS_BY_SUFFIX: dict[str, dict[str, Any]] = {
    ".png": {"compress_level": 3},
    ".tif": {"compression": "tiff_lzw"},
    ".tiff": {"compression": "tiff_lzw"},
    ".jpg": {"quality": 95, "subsampling": 0},
    ".jpeg": {"quality": 95, "subsampling": 0},
}


@dataclass(frozen=True)
class ColourBar:
    name: str
    colours: tuple[tuple[int, ...], ...]
    """RGBA from the lower to the upper of `limits`."""
    limits: tuple[float, float]


type LegendItem = LegendEntry | ColourBar


class Drawing(Protocol):
    def draw(self, rgb: np.ndarray, view: Grid) -> tuple[np.ndarray, Sequence[LegendItem]]:
        """Return `rgb`, which covers `view` and may be modified, with this drawn over it."""


@dataclass(frozen=True)
class MapDrawing:
    result: Segmentation
    style: MapStyle
    screen_step: float
    """Slide pixels per screen pixel, on which the fill's fading and the line width depend."""

    def draw(self, rgb: np.ndarray, view: Grid) -> tuple[np.ndarray, Sequence[LegendItem]]:
        classes = list_drawn_classes(self.result, view, self.style)
        return (
            draw_map(rgb, self.result, view, self.style, self.screen_step / view.step),
            [LegendEntry(tissue_class.name, tissue_class.colour) for tissue_class in classes],
        )


@dataclass(frozen=True)
class ShapeDrawing:
    name: str
    geometry: shapely.Geometry
    """In slide coordinates."""
    colour: tuple[int, ...]
    label: str = ""
    line_mm: float = 0.25

    def draw(self, rgb: np.ndarray, view: Grid) -> tuple[np.ndarray, Sequence[LegendItem]]:
        if not figures.draw_lines(rgb, view, self.geometry, self.colour, self.line_mm):
            return rgb, []
        if self.label:
            image = Image.fromarray(rgb)
            figures.draw_label(image, view, self.geometry, self.label)
            rgb = np.array(image)
        return rgb, [LegendEntry(self.name, self.colour, "line")]


@dataclass(frozen=True)
class ViewPanel:
    drawings: Sequence[Drawing]
    caption: str = ""


def _create_colour_bar(colour_bar: ColourBar, caption: str) -> Figure:
    width, height = _COLOUR_BAR_SIZE_PX
    gradient = Image.fromarray(np.array([colour_bar.colours], np.uint8)).resize((width, height))
    image = Image.new("RGB", (width, 2 * height + 4), "white")
    image.paste(gradient, mask=gradient)
    draw, font = ImageDraw.Draw(image), load_font("", height - 4)
    draw.rectangle((0, 0, width - 1, height), outline="grey")
    for x, limit, anchor in zip((0, width), colour_bar.limits, ("ld", "rd"), strict=True):
        draw.text((x, image.height), f"{limit:.3g}", "black", font, anchor)
    picture = Picture.from_image(image, width / figures.PIXELS_PER_MM, is_lossless=True)
    return Figure(picture, caption)


def _create_legend(items: Sequence[LegendItem]) -> list[Block]:
    entries = [item for item in dict.fromkeys(items) if isinstance(item, LegendEntry)]
    blocks: list[Block] = [Legend(entries)] if entries else []
    bars_by_scale = defaultdict(list)
    for item in items:
        if isinstance(item, ColourBar):
            bars_by_scale[item.colours, item.limits].append(item)
    for bars in bars_by_scale.values():
        blocks.append(_create_colour_bar(bars[0], ", ".join(bar.name for bar in bars)))
    return blocks


def build_view_figure(
    slide: Slide | None, name: str, view: Grid, panels: Sequence[ViewPanel], column_count: int
) -> Document:
    """Draw `view`, which is at `PRINT_DPI`, once for each of `panels`."""
    slide_rgb = figures.read_view(slide, view)
    width_mm = view.shape[1] / figures.PIXELS_PER_MM
    cells: list[list[Block]] = []
    legend_items: list[LegendItem] = []
    for panel in panels:
        rgb = slide_rgb.copy()
        for drawing in panel.drawings:
            rgb, items = drawing.draw(rgb, view)
            legend_items += items
        image = figures.add_scale_bar(Image.fromarray(rgb), view)
        figure = Figure(Picture.from_image(image, width_mm, is_lossless=True))
        cells.append([Text(panel.caption, "heading"), figure] if panel.caption else [figure])
    scale_note = " The pixel size is unknown." if math.isnan(view.mpp) else ""
    rows = [
        Columns([*row, *[[]] * (column_count - len(row))]) for row in batched(cells, column_count)
    ]
    return Document(
        title=name,
        is_figure=True,
        width_mm=column_count * (width_mm + COLUMN_GAP_MM) - COLUMN_GAP_MM,
        blocks=[
            *rows,
            *_create_legend(legend_items),
            Text(f"{name}.{scale_note} {RESEARCH_NOTICE}", "small"),
        ],
    )


def write_figure(path: Path, document: Document, *, overwrite: bool) -> None:
    """Write PDF, or PNG, TIFF or JPEG tagged with `PRINT_DPI`, by the extension of `path`."""
    suffix = path.suffix.lower()
    if suffix not in {".pdf", *_OPTIONS_BY_SUFFIX}:
        raise InputError(f"Cannot export {path}. Use .png, .tif, .jpg or .pdf.")
    with write_atomically(path, overwrite=overwrite) as temporary_path:
        if suffix == ".pdf":
            temporary_path.write_bytes(render_pdf(document))
        else:
            dpi = figures.PRINT_DPI
            image = render_image(document, dpi)
            image.save(temporary_path, dpi=(dpi, dpi), **_OPTIONS_BY_SUFFIX[suffix])
