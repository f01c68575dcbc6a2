"""Detecting the cells that the model must analyse.

The mask favours recall: it excludes only plain glass, grey debris and pen ink. The model classifies
glass too, so a false positive only costs time, whereas a false negative loses tissue.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields

import cv2
import numpy as np

from napari_srma.core.errors import InputError
from napari_srma.core.grid import Box, Grid, Window
from napari_srma.core.progress import Progress
from napari_srma.slides.slide import Slide, get_reader_thread_count

_BLOCK_CELLS = 320
_SAMPLES_PER_CELL = 2
_MIN_STAIN = 3.0
_MIN_LINE_CONTRAST = 5
_CLEAR_STAIN, _CLEAR_LINE_CONTRAST = 5.0, 12
_SECTION_CLOSING_RADIUS_UM = 60
"""With these, the section agrees best with what the tissue model does not call glass."""
_MIN_TEXTURE_CONTRAST = 20
_CLOSING_RADIUS_UM = 130
"""Closing fills adipocytes up to twice this wide."""
_DENSITY_SIDE_CELLS, _MIN_STAINED_DENSITY = 11, 0.125
"""Sparser faint cells are noise and dust on the glass, which closing would join into sheets."""
_MIN_COMPONENT_MM2 = 0.003
_MARGIN_UM = 48
_INK_RADIUS_UM = 32
"""Pen strokes are at least twice this wide; dark nuclei and pigment are not."""
_MAX_GREY_CHROMA, _MAX_GREY_LEVEL = 12, 190
_MIN_DEBRIS_GREY_FRACTION = 0.03
_MIN_DEBRIS_GREY_RATIO = 3
"""Debris has at least this many dark grey cells for each coloured one."""
_MIN_COLOURED_MM2 = 0.1


@dataclass(frozen=True)
class DetectedTissue:
    mask: np.ndarray
    """bool, shape `grid.shape`: true for each cell that may contain tissue."""
    colours: np.ndarray
    """uint8, shape `(*grid.shape, 3)`: the mean RGB of each cell."""
    section_mask: np.ndarray
    """The cells of `mask` that are not glass. It is the tissue where no model can judge."""
    ink_mask: np.ndarray
    """The opaque green, blue and black ink that `mask` excludes."""

    def downsample_by(self, factor: int) -> "DetectedTissue":
        if factor == 1:
            return self
        size = self.mask.shape[1] // factor, self.mask.shape[0] // factor

        def resize_mask(mask: np.ndarray) -> np.ndarray:
            return cv2.resize(mask * np.uint8(255), size, interpolation=cv2.INTER_AREA) > 127

        return DetectedTissue(
            mask=resize_mask(self.mask),
            colours=cv2.resize(self.colours, size, interpolation=cv2.INTER_AREA),
            section_mask=resize_mask(self.section_mask),
            ink_mask=resize_mask(self.ink_mask),
        )


@dataclass(frozen=True)
class _AppearanceMasks:
    """One bool mask for each colour or texture property of a cell."""

    stained: np.ndarray
    clearly_stained: np.ndarray
    ink_coloured: np.ndarray
    black: np.ndarray
    pale: np.ndarray
    textured: np.ndarray
    pink: np.ndarray
    coloured: np.ndarray
    dark_grey: np.ndarray


def _make_disc_kernel(radius_um: float, grid: Grid) -> np.ndarray:
    side = 2 * max(round(radius_um / grid.cell_um), 1) + 1
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side))


def _compute_appearance_masks(fine_rgb: np.ndarray, coarse_rgb: np.ndarray) -> np.ndarray:
    """Stack the fields of `_AppearanceMasks`. `fine_rgb` has twice `coarse_rgb`'s resolution."""
    red, green, blue = cv2.split(coarse_rgb.astype(np.float32))
    max_channel = np.maximum(np.maximum(red, green), blue)
    min_channel = np.minimum(np.minimum(red, green), blue)
    # Both stains absorb green most, which neither glass nor green, blue or black ink does.
    stain = (red + blue) / 2 - green
    # Fat shows only as thin dark lines. Unlike a gradient, this ignores the edges of scan fields.
    line_contrast = cv2.morphologyEx(
        fine_rgb[..., 1].copy(), cv2.MORPH_BLACKHAT, np.ones((5, 5), np.uint8)
    )
    line_contrast = cv2.dilate(line_contrast, np.ones((2, 2), np.uint8))[1::2, 1::2]
    green_or_blue = (green - red > 18) & (green > 1.2 * red)
    deep_blue = (blue > 2.1 * red) & (blue - red > 35) & (green > red - 4)
    grey = (max_channel < 130) & (max_channel - min_channel < 22) & (np.abs(red - green) < 6)
    coloured = max_channel - min_channel > _MAX_GREY_CHROMA
    return np.array(
        [
            (stain >= _MIN_STAIN) | (line_contrast >= _MIN_LINE_CONTRAST) | (max_channel < 160),
            (stain >= _CLEAR_STAIN) | (line_contrast >= _CLEAR_LINE_CONTRAST) | (max_channel < 160),
            green_or_blue | deep_blue | grey,
            (max_channel < 45) & (red - green < 8),
            min_channel > 110,
            line_contrast >= _MIN_TEXTURE_CONTRAST,
            red - green > 10,
            coloured,
            ~coloured & (max_channel < _MAX_GREY_LEVEL),
        ]
    )


def _check_brightfield(slide: Slide, appearance: _AppearanceMasks) -> None:
    # Some scanners fill unscanned area with black, but pale glass then surrounds the tissue.
    non_black_count = np.count_nonzero(~appearance.black)
    if (
        non_black_count < 0.75 * appearance.black.size
        and np.count_nonzero(appearance.pale) <= 0.15 * non_black_count
    ):
        raise InputError(
            f"{slide.name} has a black background, so it looks like fluorescence. "
            "The model needs a brightfield scan of an H&E slide."
        )


def _detect_ink(appearance: _AppearanceMasks, grid: Grid) -> np.ndarray:
    """Return a mask of pen ink. A textured ink colour with little pink is a bluish stain."""
    ink_count = np.count_nonzero(appearance.ink_coloured)
    pink_count = np.count_nonzero(appearance.pink)
    is_stain = (
        ink_count > pink_count
        and np.count_nonzero(appearance.ink_coloured & appearance.textured) > ink_count / 2
    )
    ink_candidates = (appearance.black if is_stain else appearance.ink_coloured).view(np.uint8)
    kernel = _make_disc_kernel(_INK_RADIUS_UM, grid)
    return cv2.dilate(cv2.morphologyEx(ink_candidates, cv2.MORPH_OPEN, kernel), kernel) > 0


def _close_gaps(mask: np.ndarray, radius_um: float, grid: Grid) -> np.ndarray:
    """Close the bool `mask` with a disc of `radius_um`, and remove its small components."""
    kernel = _make_disc_kernel(radius_um, grid)
    closed_mask = cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_CLOSE, kernel)
    _, components, stats, _ = cv2.connectedComponentsWithStats(closed_mask)
    min_area = min(_MIN_COMPONENT_MM2 / grid.cell_mm2, mask.size / 4)
    is_large = stats[:, cv2.CC_STAT_AREA] >= min_area
    is_large[0] = False
    return is_large[components]


def _detect_grey_debris(mask: np.ndarray, appearance: _AppearanceMasks, grid: Grid) -> np.ndarray:
    """Return a mask of dust, bubbles on glass and the coverslip's edge, with the glass around them.

    They are the components of the section `mask` that have no stain.
    """
    is_grey, is_coloured = appearance.dark_grey & mask, appearance.coloured & mask
    if not is_grey.any() or np.count_nonzero(is_coloured) * grid.cell_mm2 < _MIN_COLOURED_MM2:
        return np.zeros_like(mask)
    count, components, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    grey_counts = np.bincount(components[is_grey], minlength=count)
    coloured_counts = np.bincount(components[is_coloured], minlength=count)
    is_debris = (grey_counts >= _MIN_DEBRIS_GREY_FRACTION * stats[:, cv2.CC_STAT_AREA]) & (
        grey_counts > _MIN_DEBRIS_GREY_RATIO * coloured_counts
    )
    debris_mask = is_debris[components]
    contours, _ = cv2.findContours(
        debris_mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE
    )
    surroundings = np.zeros(mask.shape, np.uint8)
    cv2.drawContours(surroundings, contours, -1, (1,), cv2.FILLED)
    margin_kernel = _make_disc_kernel(2 * _MARGIN_UM, grid)
    cv2.drawContours(surroundings, contours, -1, (1,), len(margin_kernel))
    return surroundings.view(bool) & (debris_mask | ~mask)


def get_cached_grid(slide: Slide, cell_um: float) -> Grid | None:
    """Return the grid that detection in cells of `cell_um` passes to `read_cached`, if any."""
    grid = slide.grid(cell_um)
    return grid.subdivide_cells(_SAMPLES_PER_CELL) if max(grid.shape) <= _BLOCK_CELLS else None


def detect_tissue(slide: Slide, grid: Grid, progress: Progress | None = None) -> DetectedTissue:
    """Detect tissue on `grid`. Raises `InputError` if the slide looks like fluorescence."""
    progress = progress or Progress()
    blocks = grid.window.split_into_tiles(_BLOCK_CELLS)
    progress.start_stage("Finding tissue", len(blocks))
    masks = np.empty((len(fields(_AppearanceMasks)), *grid.shape), bool)
    colours = np.empty((*grid.shape, 3), np.uint8)
    unreadable_boxes: list[Box] = []
    read_pixels = slide.read_cached if len(blocks) == 1 else slide.read

    def analyse_block(block: Window) -> None:
        padded = block.expand_by(2).clip_to(grid.window)
        fine_rgb = read_pixels(
            grid.crop_to_window(padded).subdivide_cells(_SAMPLES_PER_CELL), unreadable_boxes
        )
        coarse_rgb = cv2.resize(fine_rgb, padded.shape[::-1], interpolation=cv2.INTER_AREA)
        inner_slices = block.relative_to(padded).slices
        masks[:, *block.slices] = _compute_appearance_masks(fine_rgb, coarse_rgb)[:, *inner_slices]
        colours[block.slices] = coarse_rgb[inner_slices]

    with ThreadPoolExecutor(get_reader_thread_count(), "tissue") as executor:
        for _ in executor.map(analyse_block, blocks):
            progress.advance()
    appearance = _AppearanceMasks(*masks)
    _check_brightfield(slide, appearance)
    for box in unreadable_boxes:  # The finer level that the model reads may be intact.
        appearance.stained[grid.get_overlapping_window(box).clip_to(grid.window).slices] = True

    ink_mask = _detect_ink(appearance, grid)
    section_mask = _close_gaps(
        appearance.clearly_stained & ~ink_mask, _SECTION_CLOSING_RADIUS_UM, grid
    )
    density = cv2.blur(appearance.stained * np.uint8(255), (_DENSITY_SIDE_CELLS,) * 2)
    is_dense = appearance.stained & (density >= 255 * _MIN_STAINED_DENSITY)
    mask = _close_gaps((is_dense | section_mask) & ~ink_mask, _CLOSING_RADIUS_UM, grid)
    mask = cv2.dilate(mask.view(np.uint8), _make_disc_kernel(_MARGIN_UM, grid)).view(bool)
    mask &= ~(ink_mask | _detect_grey_debris(section_mask, appearance, grid))
    return DetectedTissue(mask, colours, section_mask & mask, ink_mask)
