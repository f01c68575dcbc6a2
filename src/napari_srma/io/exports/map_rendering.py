"""Drawing a map's class outlines and fill for any view, on screen and in exports."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

import cv2
import numpy as np
from PIL import Image

from napari_srma.analysis.label_interpolation import CONTEXT_CELLS, interpolate_labels
from napari_srma.core.classes import BACKGROUND_CLASS, NOT_ANALYSED, ClassSet, TissueClass
from napari_srma.core.corrections import UNCORRECTED
from napari_srma.core.grid import Grid, Window
from napari_srma.core.maps import LabelMap, Segmentation
from napari_srma.core.quality import ARTEFACT_CLASSES

EXCLUDED_CLASS = TissueClass("excluded by you", "Excluded by you", (60, 60, 60))
_HATCHED_CLASSES = (*ARTEFACT_CLASSES, EXCLUDED_CLASS)
_FILL_FADE_UM_PER_PIXEL = 0.8, 4.0
"""The automatic fill is absent at the first value, about 12×, and full from the second, 2.5×."""
_OUTLINE_FADE_UM_PER_PIXEL = 3.0, 8.0
"""Beyond these, automatic outlines would cover small structures, so they fade into the fill."""
_WIDE_LINE_UM_PER_PIXEL = 2.5
"""Below this, lines are two pixels wide, since the two colours of a boundary would blend."""
_HATCH_PERIOD_PX, _SPARSE_HATCH_PERIOD_PX = 12, 36
"""The second applies with wide lines, where the user judges the tissue under the hatching."""
_HATCH_FILL_FRACTION = 0.5


class DrawMode(Enum):
    AUTO = "Automatic"
    """Fill at low power, which fades into outlines at high power."""
    OUTLINE = "Outline"
    FILL = "Fill"
    BOTH = "Outline and fill"


class MapContent(Enum):
    MAP = "Tissue map"
    PREDICTION = "Prediction without my corrections"
    CORRECTIONS = "Only my corrections"


@dataclass(frozen=True, kw_only=True)
class MapStyle:
    mode: DrawMode = DrawMode.AUTO
    content: MapContent = MapContent.MAP
    opacity: float = 0.5
    """The fill's opacity, from 0 to 1. Outlines are more opaque, and vanish with it at 0."""
    hidden_codes: frozenset[str] = frozenset({BACKGROUND_CLASS.code})
    """The codes of the classes and the keys of the artefact kinds that are not drawn."""

    @property
    def line_opacity(self) -> float:
        return 1 - (1 - self.opacity) ** 4

    def compute_opacities(self, um_per_pixel: float) -> tuple[float, float]:
        """Return the opacities of the fill and of the outlines at a screen resolution."""
        fill, outline = self.opacity, self.line_opacity
        if self.mode is DrawMode.AUTO:
            position = math.log(um_per_pixel)
            fill *= float(np.interp(position, np.log(_FILL_FADE_UM_PER_PIXEL), (0, 1)))
            outline = float(
                np.interp(position, np.log(_OUTLINE_FADE_UM_PER_PIXEL), (outline, fill))
            )
        return (
            0 if self.mode is DrawMode.OUTLINE else fill,
            fill if self.mode is DrawMode.FILL else outline,
        )


DEFAULT_STYLE = MapStyle()


def _get_classes_by_label(classes: ClassSet) -> dict[int, TissueClass]:
    """Return `classes`, followed by `_HATCHED_CLASSES` if their labels fit in uint8."""
    all_classes = (*classes, *_HATCHED_CLASSES)
    return dict(enumerate(all_classes if len(all_classes) < 256 else classes, start=1))


def _get_correction_mask(result: Segmentation, window: Window) -> np.ndarray:
    """Return the corrected cells of `window`, including those that the model now agrees with."""
    labels = result.labels.values[window.slices]
    mask = labels != result.predicted[window.slices]
    if result.base_corrections is not None:
        grid = result.labels.grid.crop_to_window(window)
        painted = result.base_corrections.resample_to_grid(grid, result.labels.classes).values
        mask |= (painted != UNCORRECTED) & (painted == labels)
    return mask


def _select_labels(result: Segmentation, window: Window, content: MapContent) -> np.ndarray:
    """Return the labels to draw in `window`. Those of `_HATCHED_CLASSES` follow the classes."""
    predicted = result.predicted[window.slices]
    labels = predicted if content is MapContent.PREDICTION else result.labels.values[window.slices]
    class_count = len(result.labels.classes)
    values = (labels * (labels <= class_count)).astype(np.uint8, copy=False)
    if len(_get_classes_by_label(result.labels.classes)) > class_count:
        is_excluded = labels == NOT_ANALYSED
        values[is_excluded & (predicted != NOT_ANALYSED)] = class_count + len(_HATCHED_CLASSES)
        if result.artefacts is not None:
            kinds = result.artefacts[window.slices]
            values += (kinds + np.uint8(class_count)) * (is_excluded & (kinds > 0))
    if content is MapContent.CORRECTIONS:
        values *= _get_correction_mask(result, window)
    return values


def _build_colour_table(classes: ClassSet, style: MapStyle, um_per_pixel: float) -> np.ndarray:
    """Return premultiplied RGBA as uint32: 256 fill colours by label, then 256 line colours."""
    fill, outline = style.compute_opacities(um_per_pixel)
    hidden_codes = style.hidden_codes
    if style.content is MapContent.CORRECTIONS:  # A stroke of background must be visible too.
        hidden_codes -= {BACKGROUND_CLASS.code}
    table = np.zeros((2, 256, 4), np.uint8)
    for label, tissue_class in _get_classes_by_label(classes).items():
        if tissue_class.code in hidden_codes:
            continue
        colour = np.array((*tissue_class.colour, 255))
        if label <= len(classes):
            table[:, label] = np.rint([fill * colour, outline * colour])
        else:  # A white fill keeps the hatching visible over dark tissue.
            table[0, label] = round(255 * _HATCH_FILL_FRACTION * fill)
            table[1, label] = np.rint(style.line_opacity * colour)
    return table.view(np.uint32).ravel()


def _create_hatching(view: Grid, pixel_ratio: int, period_px: int) -> np.ndarray:
    """Return a bool mask of diagonal lines, which continue across adjacent views."""
    row_count, column_count = view.shape
    offset = round(view.x / view.step) + round(view.y / view.step)
    diagonals = np.arange(offset, offset + row_count + column_count - 1)
    is_line = diagonals % (period_px * pixel_ratio) < 2 * pixel_ratio
    return np.lib.stride_tricks.sliding_window_view(is_line, column_count)


def render_map(
    result: Segmentation, view: Grid, style: MapStyle = DEFAULT_STYLE, pixel_ratio: float = 1
) -> np.ndarray:
    """Return the overlay of `result` on `view` as uint8 RGBA of shape `(*view.shape, 4)`.

    Each class is outlined on its own side of a boundary. Areas that are left out are hatched.
    `pixel_ratio` is the number of pixels of `view` per screen pixel: with 3, a print at three
    times the screen's resolution has the same line width and fill as the screen.
    """

    def read_window(window: Window) -> tuple[np.ndarray, np.ndarray]:
        values = _select_labels(result, window, style.content)
        return values, result.scores.values[:, *window.slices]

    return _render_overlay(result.labels, read_window, view, style, pixel_ratio)


def render_labels(labels: LabelMap, view: Grid, style: MapStyle = DEFAULT_STYLE) -> np.ndarray:
    """Return the overlay of a map that has no scores, as `render_map` does."""

    def read_window(window: Window) -> tuple[np.ndarray, np.ndarray]:
        return labels.values[window.slices], np.zeros((1, *window.shape), np.uint8)

    return _render_overlay(labels, read_window, view, style, pixel_ratio=1)


def _render_overlay(
    label_map: LabelMap,
    read_window: Callable[[Window], tuple[np.ndarray, np.ndarray]],
    view: Grid,
    style: MapStyle,
    pixel_ratio: float,
) -> np.ndarray:
    """Render `view`. `read_window` returns the labels and the scores of a window of `label_map`."""
    grid = label_map.grid
    um_per_pixel = view.step * grid.mpp * pixel_ratio
    has_wide_lines = um_per_pixel <= _WIDE_LINE_UM_PER_PIXEL
    line_px = max(round(pixel_ratio * (2 if has_wide_lines else 1)), 1)
    padded_window = view.window.expand_by(line_px + 1)
    padded_view = view.crop_to_window(padded_window)
    window = grid.get_overlapping_window(padded_view.box).expand_by(CONTEXT_CELLS)
    window = window.clip_to(grid.window)
    if not window.size:
        return np.zeros((*view.shape, 4), np.uint8)
    values, scores = read_window(window)
    labels = interpolate_labels(values, scores, grid.crop_to_window(window), padded_view)
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * line_px + 1,) * 2)
    is_line = cv2.morphologyEx(labels, cv2.MORPH_GRADIENT, kernel) > 0
    class_count = len(label_map.classes)
    if values.max() > class_count:
        period_px = _SPARSE_HATCH_PERIOD_PX if has_wide_lines else _HATCH_PERIOD_PX
        hatching = _create_hatching(padded_view, max(round(pixel_ratio), 1), period_px)
        is_line |= (labels > class_count) & hatching
    table = _build_colour_table(label_map.classes, style, um_per_pixel)
    rgba = table.take(is_line * np.uint16(256) + labels).view(np.uint8).reshape(*labels.shape, 4)
    rgba = cv2.GaussianBlur(rgba, (3, 3), 0.55)  # Antialiasing.
    return cv2.cvtColor(rgba[view.window.relative_to(padded_window).slices], cv2.COLOR_mRGBA2RGBA)


def list_drawn_classes(
    result: Segmentation, view: Grid, style: MapStyle = DEFAULT_STYLE
) -> list[TissueClass]:
    """List the classes and the kinds of excluded area that `render_map` draws on `view`."""
    grid = result.labels.grid
    window = grid.get_overlapping_window(view.box).clip_to(grid.window)
    counts = np.bincount(_select_labels(result, window, style.content).ravel(), minlength=256)
    table = _build_colour_table(result.labels.classes, style, view.step * grid.mpp)
    is_drawn = table.reshape(2, 256).any(axis=0)
    classes = _get_classes_by_label(result.labels.classes)
    return [classes[label] for label in classes if counts[label] and is_drawn[label]]


def draw_map(
    rgb: np.ndarray,
    result: Segmentation,
    view: Grid,
    style: MapStyle = DEFAULT_STYLE,
    pixel_ratio: float = 1,
) -> np.ndarray:
    """Return `rgb`, the slide's uint8 pixels on `view`, with `render_map` drawn over it."""
    image = Image.fromarray(rgb)
    overlay = Image.fromarray(render_map(result, view, style, pixel_ratio))
    image.paste(overlay, mask=overlay)
    return np.array(image)
