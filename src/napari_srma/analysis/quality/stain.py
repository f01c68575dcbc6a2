"""Whether the colours of an overview image are those of H&E, and if not, what they are."""

from dataclasses import dataclass

import cv2
import numpy as np

from napari_srma.analysis.quality.masks import (
    DENSITY_TABLE,
    apply_morphology,
    select_scanned_pixels,
)

MIN_HE_FRACTION = 0.15
_MAX_STAINED_LEVEL = 210
_MIN_STAINED_PIXELS, _MIN_STAINED_FRACTION = 16, 0.002
_MAX_SAMPLE_COUNT = 4096
_CLEAR_EOSIN_LIMIT, _EOSIN_LIMIT, _PURPLE_LIMIT = 1.8, 2.2, 2.55
"""For `_has_eosin`. H&E has about 1.5, its haematoxylin 2.35, and immunostains 2.7 to 3."""
_MIN_PURPLE_FRACTION, _MAX_BROWN_FRACTION = 0.5, 0.02
_MIN_INK_DENSITY = 0.6
_MAX_GREY_RANGE = 6
_MAX_BLACK_LEVEL = 20
_MIN_BIOPSY_FRACTION, _MIN_BIOPSY_MM2 = 0.04, 0.3
_MIN_SLIDE_GLASS_FRACTION = 0.2
_MAX_BLOOD_RED_RATIO = 0.4
_MIN_SWAP_MM2 = 1.0
_MAX_SWAPPED_RED_RATIO = 0.72
_MAX_SWAP_SPREAD_RATIO = 0.6


@dataclass(frozen=True)
class StainMismatch:
    cause: str
    """Why the slide is not H&E, as a clause."""
    is_certain: bool = True
    """False if the slide may be H&E all the same."""


def _has_eosin(densities: np.ndarray, limit: float = _EOSIN_LIMIT) -> np.ndarray:
    """Select the `densities` `(..., 3)` that absorb more green than haematoxylin and DAB can."""
    red, green, blue = np.moveaxis(densities, -1, 0)
    # Mixtures of those two lie on the plane 2.09 × red + blue = 2.35 × green.
    return (2.09 * red + blue < limit * green) & (blue < green)


def _select_stained_pixels(rgb: np.ndarray) -> np.ndarray:
    return cv2.inRange(rgb, (_MAX_STAINED_LEVEL,) * 3, (255,) * 3) == 0


def compute_he_fraction(rgb: np.ndarray) -> float:
    """Return the fraction of the stained pixels of the image `rgb` that have a hue of H&E."""
    pixels = rgb[_select_stained_pixels(rgb)]
    return float(_has_eosin(DENSITY_TABLE[pixels]).mean()) if len(pixels) else 1.0


def _has_swapped_channels(densities: np.ndarray) -> bool:
    """Detect BGR order. Haematoxylin and eosin differ in how they absorb red, and not blue."""
    red, green, blue = densities.T
    red_low, red_median, red_high = np.quantile(red / green, [0.1, 0.5, 0.9])
    if red_median > _MAX_SWAPPED_RED_RATIO:  # With faded eosin, the red hardly varies either.
        return False
    blue_low, blue_high = np.quantile(blue / green, [0.1, 0.9])
    has_blue_spread = red_high - red_low < _MAX_SWAP_SPREAD_RATIO * (blue_high - blue_low)
    # Blood spreads the blue too, but it absorbs almost no red.
    return bool(has_blue_spread and red_low > min(blue_low, _MAX_BLOOD_RED_RATIO))


def _looks_like_ycbcr(pixels: np.ndarray) -> bool:
    """Detect luma in the red channel, with two nearly constant chroma channels."""
    red_spread, *chroma_spreads = pixels.std(axis=0)
    is_centred = np.abs(np.median(pixels[:, 1:], axis=0) - 138).max() < 25
    return bool(is_centred and max(*chroma_spreads, 4) < 0.5 * red_spread)


def _sample_pixels(rgb: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return up to `_MAX_SAMPLE_COUNT` evenly spaced pixels of `mask`, shape `(count, 3)`."""
    indices = np.flatnonzero(mask)
    positions = np.linspace(0, len(indices) - 1, min(len(indices), _MAX_SAMPLE_COUNT), dtype=int)
    return rgb.reshape(-1, 3).take(indices[positions], axis=0)


def _is_grey(pixels: np.ndarray) -> np.ndarray:
    return np.ptp(pixels, axis=1) <= _MAX_GREY_RANGE


def _is_he_among_debris(rgb: np.ndarray, is_stained: np.ndarray, pixel_mm2: float) -> bool:
    """Judge the stain without ink, dust and the coverslip's edge, which can outweigh a biopsy."""
    pixels = rgb[is_stained]
    densities = DENSITY_TABLE[pixels]
    is_he = _has_eosin(densities)
    pink_mm2 = _has_eosin(densities, _CLEAR_EOSIN_LIMIT).sum() * pixel_mm2
    if is_he.mean() < _MIN_BIOPSY_FRACTION and pink_mm2 < _MIN_BIOPSY_MM2:
        return False
    is_debris = np.zeros_like(is_stained)
    is_debris[is_stained] = ~is_he & (_is_grey(pixels) | (densities.max(axis=1) > _MIN_INK_DENSITY))
    is_debris = apply_morphology(is_debris, cv2.MORPH_DILATE, 3)[is_stained] & ~is_he
    return bool(is_he.sum() >= MIN_HE_FRACTION * np.count_nonzero(~is_debris))


def _describe_other_stain(pixels: np.ndarray, has_glass: bool) -> StainMismatch:
    """Name the stain of `pixels` `(count, 3)`, which have too little eosin for H&E."""
    if _is_grey(pixels).mean() > 0.9:
        return StainMismatch("it is a grey image, without the colours of H&E")
    densities = DENSITY_TABLE[pixels]
    red, green, blue = densities.T
    if (
        _has_eosin(densities, _PURPLE_LIMIT).mean() >= _MIN_PURPLE_FRACTION
        and np.mean((blue > green) & (green > 1.15 * red)) <= _MAX_BROWN_FRACTION
    ):
        cause = "it has almost no eosin, so it is faded or has another stain"
        return StainMismatch(cause, is_certain=False)
    if has_glass and np.mean((red < 1.4 * green) & (green > np.minimum(red, blue))) > 0.7:
        return StainMismatch("it is blue or brown with almost no eosin, like an immunostain")
    return StainMismatch(f"only {_has_eosin(densities).mean():.0%} of it has the colours of H&E")


def find_stain_mismatch(rgb: np.ndarray, pixel_mm2: float) -> StainMismatch | None:
    """Judge the image `rgb`, whose glass must be neutral. Returns None for H&E or bare glass."""
    is_stained = _select_stained_pixels(rgb)
    has_glass = bool(np.count_nonzero(~is_stained) > _MIN_SLIDE_GLASS_FRACTION * is_stained.size)
    is_stained &= select_scanned_pixels(rgb)
    stained_count = np.count_nonzero(is_stained)
    if stained_count < max(_MIN_STAINED_PIXELS, _MIN_STAINED_FRACTION * is_stained.size):
        return None
    pixels = _sample_pixels(rgb, is_stained)
    if _looks_like_ycbcr(pixels):
        return StainMismatch("its colours look like YCbCr values that are stored as RGB")
    densities = DENSITY_TABLE[pixels]
    is_he = _has_eosin(densities)
    if is_he.mean() >= MIN_HE_FRACTION or (
        has_glass and _is_he_among_debris(rgb, is_stained, pixel_mm2)
    ):
        is_large = is_he.mean() * stained_count * pixel_mm2 >= _MIN_SWAP_MM2
        if is_large and _has_swapped_channels(densities[is_he]):
            return StainMismatch("its red and blue channels look swapped (BGR in place of RGB)")
        return None
    if not has_glass and np.median(rgb) < _MAX_BLACK_LEVEL:
        return StainMismatch("it has a black background, like fluorescence")
    return _describe_other_stain(pixels, has_glass)
