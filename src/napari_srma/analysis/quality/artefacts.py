"""The artefact mask of a slide, from all detectors."""

from dataclasses import dataclass

import cv2
import numpy as np

from napari_srma.analysis.quality.bubbles import detect_bubbles
from napari_srma.analysis.quality.focus import detect_blur
from napari_srma.analysis.quality.folds import detect_folds
from napari_srma.analysis.quality.ink import detect_ink
from napari_srma.analysis.quality.masks import (
    CELL_UM,
    apply_morphology,
    compute_densities,
    get_surrounding_ring,
    iterate_components,
)
from napari_srma.core.grid import Window
from napari_srma.core.quality import NO_ARTEFACT, ArtefactKind
from napari_srma.slides.tissue_detection import DetectedTissue

_CELL_TOLERANCE = 0.3
_MAX_FILL_LEVEL = 3
_MIN_FILL_SIDE, _FILL_MARGIN_SIDE = 79, 11
_MAX_DUST_CELL_COUNT = 300
_COVERSLIP_EDGE_WIDTH = 24
_TISSUE_DISTANCE = 2


@dataclass(frozen=True)
class DetectedArtefacts:
    kinds: np.ndarray
    """uint8: an `ArtefactKind` or `NO_ARTEFACT` for each cell."""
    blurred_fraction: float
    """The fraction of the tissue that is out of focus."""


def _resize(image: np.ndarray, shape: tuple[int, ...], interpolation: int) -> np.ndarray:
    if image.shape[:2] == shape:
        return image
    if image.dtype == bool:
        return _resize(image * np.uint8(255), shape, interpolation) > 127
    return cv2.resize(image, shape[::-1], interpolation=interpolation)


def _unmark_black_fill(kinds: np.ndarray, rgb: np.ndarray) -> None:
    """Clear `kinds` where the scanner filled unscanned area with black, which is not ink."""
    is_black = cv2.inRange(rgb, (0,) * 3, (_MAX_FILL_LEVEL,) * 3)
    if is_black.any():
        is_fill = apply_morphology(is_black, cv2.MORPH_OPEN, _MIN_FILL_SIDE)
        kinds[apply_morphology(is_fill, cv2.MORPH_DILATE, _FILL_MARGIN_SIDE) > 0] = NO_ARTEFACT


def _remove_dirt_on_glass(ink_mask: np.ndarray, section_mask: np.ndarray) -> np.ndarray:
    """Return `ink_mask` without dust and the coverslip's edge, where they touch no tissue."""
    interior = Window(0, 0, *ink_mask.shape).expand_by(-_COVERSLIP_EDGE_WIDTH)
    is_interior = np.zeros_like(ink_mask)
    is_interior[interior.slices] = True
    mask = np.zeros_like(ink_mask)
    for window, component in iterate_components(ink_mask, 1, _TISSUE_DISTANCE):
        ring = get_surrounding_ring(component, 0, _TISSUE_DISTANCE)
        is_stroke = np.count_nonzero(component & is_interior[window.slices]) > _MAX_DUST_CELL_COUNT
        if is_stroke or section_mask[window.slices][ring].any():
            mask[window.slices] |= component
    return mask


def detect_artefacts(
    tissue: DetectedTissue,
    detail: np.ndarray | None,
    scored_mask: np.ndarray,
    *,
    cell_um: float,
    is_he: bool,
    output_shape: tuple[int, int],
) -> DetectedArtefacts:
    """Detect artefacts on the cells of `tissue`, and resize the mask to `output_shape`.

    Args:
        tissue: The detected tissue, in cells of `cell_um`.
        detail: `measure_detail` of the same area, or None if focus cannot be judged.
        scored_mask: Where `detail` is valid, in any cell size.
        cell_um: The cell size of `tissue`.
        is_he: Whether the stain is H&E. Otherwise colours say nothing, and only focus is judged.
        output_shape: The shape of the map over the same area.
    """
    scale = 1 if abs(cell_um / CELL_UM - 1) < _CELL_TOLERANCE else cell_um / CELL_UM
    shape = tuple(max(round(side * scale), 1) for side in tissue.mask.shape)
    rgb, section_mask, opaque_ink, scored_mask = (
        _resize(image, shape, cv2.INTER_AREA)
        for image in (tissue.colours, tissue.section_mask, tissue.ink_mask, scored_mask)
    )
    kinds, blurred_fraction = np.zeros(shape, np.uint8), 0.0
    if is_he:
        densities = compute_densities(rgb)
        kinds[detect_folds(densities, section_mask)] = ArtefactKind.FOLD
        ink_mask = _remove_dirt_on_glass(opaque_ink | detect_ink(densities), section_mask)
        kinds[ink_mask] = ArtefactKind.INK
        kinds[detect_bubbles(densities)] = ArtefactKind.BUBBLE
        _unmark_black_fill(kinds, rgb)
    if detail is not None:
        clean_mask = section_mask & scored_mask & (kinds == NO_ARTEFACT)
        is_blurred, blurred_fraction = detect_blur(
            rgb, _resize(detail, shape, cv2.INTER_AREA), clean_mask
        )
        kinds[is_blurred] = ArtefactKind.OUT_OF_FOCUS
    return DetectedArtefacts(
        _resize(kinds, output_shape, cv2.INTER_NEAREST_EXACT), blurred_fraction
    )
