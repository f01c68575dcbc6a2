"""The reasons to review a slide, each as a sentence for its user."""

import math
from collections.abc import Callable

import numpy as np

from napari_srma.core.classes import ClassSet
from napari_srma.models.atlas import Atlas
from napari_srma.models.statistics import SlideComparison
from napari_srma.slides.slide import Slide

_MAX_MPP_RATIO = 1.5
_MIN_DOUBTFUL_ZOOM = 1.3
_ZOOM_ERROR = 0.08
"""The extra error of the log zoom on 1 mm² of tissue, which falls with the root of the area."""
_MAX_BLURRED_FRACTION = 0.5
_MIN_SCALE_MM2, _MIN_OFFSET_MM2 = 0.125, 0.5
_MAX_OFFSET = 20
"""Colorectal slides have offsets of 5 to 15, and skin and liver 30 to 50."""
_OFFSET_NOISE_MM2 = 1.0
"""On this area the limit of the offset doubles, since one field is less varied than a slide."""
_EPITHELIUM_CODES = "TUM", "NORM"
_EPITHELIUM_TOLERANCE = 0.7
"""Tumour and mucosa differ between patients more than other classes do, which raises the limit."""
_MAX_NOVEL_FRACTION = 0.6
_MIN_NOVELTY_SAMPLES = 12
_UNFAMILIAR_REASON = (
    "Most of the tissue is unlike the model's training data: it may be another organ or stain."
)


def explain_blur(blurred_fraction: float) -> str | None:
    if blurred_fraction <= _MAX_BLURRED_FRACTION:
        return None
    return f"{blurred_fraction:.0%} of the tissue is out of focus."


def explain_metadata_conflict(slide: Slide) -> str | None:
    """Compare `slide.mpp` with the objective and the resolution that its file states."""
    prefix = f"The resolution is stated as {slide.mpp:.3g} µm/px, but"
    file_mpp = slide.backend.resolution.mpp
    if objective := slide.backend.objective:
        low, high = objective.mpp_range
        min_mpp, max_mpp = low / _MAX_MPP_RATIO, high * _MAX_MPP_RATIO
        if not min_mpp < slide.mpp < max_mpp:
            expected = f"about {low:.2g}" if low == high else f"{low:.2g} to {high:.2g}"
            return f"{prefix} the scanner's {objective.power:g}× objective gives {expected}."
        if file_mpp and not min_mpp < file_mpp < max_mpp:
            return None  # The user has corrected a wrong tag.
    if file_mpp is None or max(file_mpp / slide.mpp, slide.mpp / file_mpp) < _MAX_MPP_RATIO:
        return None
    return f"{prefix} the file gives {file_mpp:.3g}."


def explain_scale(
    comparison: SlideComparison,
    tissue_mm2: float,
    mpp: float,
    measure_rescaled_zoom: Callable[[float], float | None],
) -> str | None:
    """Judge `comparison.zoom`. `measure_rescaled_zoom(factor)` measures it on reduced tissue.

    The estimate understates a large error, by an amount that depends on the weights. So a doubtful
    scale is also wrong if the tissue looks more familiar at twice or half the size.
    """
    zoom, compared_mm2 = comparison.zoom, tissue_mm2 * comparison.class_fractions.sum()
    if compared_mm2 < _MIN_SCALE_MM2:
        return None
    error = abs(math.log(zoom)) - _ZOOM_ERROR / math.sqrt(compared_mm2)
    if error < math.log(_MIN_DOUBTFUL_ZOOM):
        return None
    if error < math.log(_MAX_MPP_RATIO):
        factor = 2 if zoom > 1 else 0.5
        rescaled_zoom = measure_rescaled_zoom(factor)
        if rescaled_zoom is None or abs(math.log(rescaled_zoom)) >= error:
            return None
        zoom = math.sqrt(zoom * rescaled_zoom * factor)
    return (
        f"The resolution is stated as {mpp:.3g} µm/px, but the size of the cells suggests about "
        f"{mpp / zoom:.2g}."
    )


def explain_offset(comparison: SlideComparison, tissue_mm2: float, classes: ClassSet) -> str | None:
    fractions = comparison.class_fractions
    compared_mm2 = tissue_mm2 * fractions.sum()
    if compared_mm2 < _MIN_OFFSET_MM2:
        return None
    is_epithelium = np.isin(classes.codes[: len(fractions)], _EPITHELIUM_CODES)
    tolerance = _EPITHELIUM_TOLERANCE * fractions[is_epithelium].sum() / fractions.sum()
    limit = _MAX_OFFSET * (1 + tolerance + _OFFSET_NOISE_MM2 / compared_mm2)
    return _UNFAMILIAR_REASON if comparison.offset > limit else None


def explain_novelty(atlas: Atlas, embeddings: np.ndarray) -> str | None:
    """Judge unit `embeddings` by their nearest neighbours, for a model without statistics."""
    if len(embeddings) < _MIN_NOVELTY_SAMPLES:
        return None
    is_unfamiliar = np.mean(atlas.compute_novelty(embeddings) > 1) > _MAX_NOVEL_FRACTION
    return _UNFAMILIAR_REASON if is_unfamiliar else None
