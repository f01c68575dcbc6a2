"""The colour of a slide's glass and of its stain, judged on an overview of the whole slide."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from napari_srma.analysis.quality.masks import CELL_UM, select_scanned_pixels
from napari_srma.analysis.quality.stain import (
    StainMismatch,
    compute_he_fraction,
    find_stain_mismatch,
)
from napari_srma.slides.slide import Slide
from napari_srma.slides.tissue_detection import get_cached_grid

type ChannelGains = tuple[float, float, float]

_OVERVIEW_SIDE_PX = 384
_MAX_DECODED_PIXELS = 24_000_000
_SAMPLE_SIDE_PX = 12

_MAX_GLASS_RANGE = 6
"""The most that glass varies, in grey levels, among neighbouring pixels."""
_MIN_GLASS_PIXELS, _MIN_GLASS_FRACTION = 16, 0.001
_MAX_BRIGHTER_FRACTION = 0.005
_MIN_GLASS_LEVEL = 150
_MIN_CAST_RATIO = 1.04
_MIN_PINK_CAST_FRACTION = 0.15
_PINK_CAST_RATIOS = 1.08, 1.3
_MAX_MAGENTA_FRACTION = 0.03
_MAX_CAST_RATIO = 2.0
_MIN_UNCORRECTED_LEVEL = 215
_CORRECTED_LEVELS = 238, 247
_HIGHLIGHT_QUANTILE = 0.99
_MIN_HIGHLIGHT_LEVEL, _MAX_HIGHLIGHT_RATIO = 100, 1.6
_MIN_CORRECTED_HE_FRACTION = 0.5


@dataclass(frozen=True)
class ColourCheck:
    gains: ChannelGains | None
    """The factors for red, green and blue that neutralise the glass; None if it is neutral."""
    mismatch: StainMismatch | None
    """None if the slide is H&E."""


def _read_overview(slide: Slide) -> tuple[np.ndarray, float]:
    """Return an image of the slide and its pixel area in mm².

    A slide without a coarse level is sampled in evenly spaced squares, stacked in one column.
    """
    grid = slide.grid(max(CELL_UM / 2, max(slide.size) * slide.mpp / _OVERVIEW_SIDE_PX))
    stride = math.ceil(math.sqrt(math.prod(slide.backend.levels[-1].size) / _MAX_DECODED_PIXELS))
    if stride == 1 and (cached_grid := get_cached_grid(slide, CELL_UM)):
        # Resampling a small image again would cost a large fraction of segmenting it.
        rgb = slide.read_cached(cached_grid)
        if grid.step > cached_grid.step:
            rgb = cv2.resize(rgb, grid.shape[::-1], interpolation=cv2.INTER_AREA)
        return rgb, grid.cell_mm2
    if stride == 1 or min(grid.shape) < stride * _SAMPLE_SIDE_PX:
        return slide.read(grid), grid.cell_mm2
    squares = [
        slide.read(grid.crop_to_window(window))[: _SAMPLE_SIDE_PX // 2, : _SAMPLE_SIDE_PX // 2]
        for window in grid.window.split_into_tiles(_SAMPLE_SIDE_PX)[:: stride**2]
    ]
    return np.vstack(squares), grid.cell_mm2


def estimate_glass_colour(rgb: np.ndarray) -> np.ndarray | None:
    """Return the RGB of the glass in `rgb`, or None if no glass is recognisable.

    Glass is uniform, and nothing else in the scan is brighter in any channel.
    """
    is_scanned = select_scanned_pixels(rgb)
    ranges = cv2.morphologyEx(rgb, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    is_uniform = is_scanned & (cv2.inRange(ranges, (0,) * 3, (_MAX_GLASS_RANGE,) * 3) > 0)
    min_count = max(_MIN_GLASS_FRACTION * np.count_nonzero(is_scanned), _MIN_GLASS_PIXELS)
    if np.count_nonzero(is_uniform) < min_count:
        return None
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    glass_level = np.quantile(grey[is_uniform], 0.99)
    is_glass = is_uniform & (grey >= 0.95 * glass_level)
    glass = np.array(cv2.mean(rgb, is_glass.view(np.uint8))[:3])
    is_brighter = cv2.inRange(rgb, (0,) * 3, tuple(1.04 * glass + 4)) == 0
    is_pink = glass[1] <= glass.min() + 1 and glass.max() > 1.02 * glass[1]
    if is_pink:  # It may be oedema or mucin, so it needs more evidence.
        if not _PINK_CAST_RATIOS[0] <= glass.max() / max(glass[1], 1) <= _PINK_CAST_RATIOS[1]:
            return None
        min_count = _MIN_PINK_CAST_FRACTION * grey.size
    else:
        is_brighter &= is_scanned
    is_recognised = (
        glass.max() >= _MIN_GLASS_LEVEL
        and np.count_nonzero(is_glass) >= min_count
        and is_brighter.mean() <= _MAX_BRIGHTER_FRACTION
        and (grey[is_scanned] < 0.9 * glass_level).any()
    )
    return glass if is_recognised else None


def _compute_gains(glass: np.ndarray) -> ChannelGains | None:
    if glass.max() < _MIN_CAST_RATIO * glass.min() and glass.min() >= _MIN_UNCORRECTED_LEVEL:
        return None
    red, green, blue = (np.clip(glass.max(), *_CORRECTED_LEVELS) / glass).round(3).tolist()
    return red, green, blue


def _apply_gains(rgb: np.ndarray, gains: ChannelGains) -> np.ndarray:
    corrected = cv2.transform(rgb, np.diag(gains))
    corrected[~select_scanned_pixels(rgb)] = 255
    return corrected


def _find_gains_from_highlights(rgb: np.ndarray, pixel_mm2: float) -> ChannelGains | None:
    """Return the gains that whiten the brightest pixels, if they make the image clearly H&E.

    A microscope's field may show its lamp only in lumina, and a green lamp hides the eosin.
    """
    pixels = rgb[select_scanned_pixels(rgb)]
    if not len(pixels):
        return None
    brightness = pixels.sum(axis=1)
    white = pixels[brightness >= np.quantile(brightness, _HIGHLIGHT_QUANTILE)].mean(axis=0)
    if white.max() < _MIN_HIGHLIGHT_LEVEL or white.max() > _MAX_HIGHLIGHT_RATIO * white.min():
        return None
    if gains := _compute_gains(white):
        corrected = _apply_gains(rgb, gains)
        is_clear = compute_he_fraction(corrected) >= _MIN_CORRECTED_HE_FRACTION
        if is_clear and find_stain_mismatch(corrected, pixel_mm2) is None:
            return gains
    return None


def check_colours(slide: Slide) -> ColourCheck:
    """Measure the colour cast of `slide`, and judge its stain after correcting that."""
    rgb, pixel_mm2 = _read_overview(slide)
    # Decoding RGB as YCbCr turns white into a magenta that no stain gives.
    is_magenta = cv2.inRange(rgb, (252, 60, 252), (255, 175, 255))
    if np.count_nonzero(is_magenta) > _MAX_MAGENTA_FRACTION * is_magenta.size:
        cause = "its glass is magenta, as if RGB had been decoded as YCbCr"
        return ColourCheck(None, StainMismatch(cause))
    glass = estimate_glass_colour(rgb)
    if glass is not None and glass.max() > _MAX_CAST_RATIO * glass.min():
        cause = "its glass is strongly coloured, as in a wrong colour space"
        return ColourCheck(None, StainMismatch(cause))
    gains = None if glass is None else _compute_gains(glass)
    mismatch = find_stain_mismatch(_apply_gains(rgb, gains) if gains else rgb, pixel_mm2)
    if mismatch and glass is None and (gains := _find_gains_from_highlights(rgb, pixel_mm2)):
        return ColourCheck(gains, None)
    return ColourCheck(gains, mismatch)
