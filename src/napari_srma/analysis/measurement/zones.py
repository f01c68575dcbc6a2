"""The tumour bed, its invasive margin and the macrodissection area, as masks on the map's grid."""

from functools import cached_property

import numpy as np

from napari_srma.analysis.measurement.morphology import (
    Components,
    close_mask,
    dilate_mask,
    fill_holes,
    open_mask,
    select_components,
)
from napari_srma.core.classes import BACKGROUND_CLASS
from napari_srma.core.maps import MAX_SCORE, Segmentation

_GLAND_GAP_UM = 200
"""Glands this close together form one focus of tumour, or one stretch of mucosa."""
_MIN_FIRST_FOCUS_MM2, _MIN_FOCUS_MM2 = 0.1, 0.05
"""The confident tumour in a slide's largest focus (a disc of 0.36 mm), and in a further one."""
_MIN_CONFIDENCE = 0.8
_LARGE_FOCUS_MM2 = 1
"""A focus with this much tumour is convincing at any confidence."""
_MIN_PATCH_MM2 = 0.02
"""About four crypts in cross-section: the smallest mucosa, painted focus or part of the bed."""
_MIN_POOL_WIDTH_UM = 100
"""Thinner mucin or debris is a film on a surface."""
_MAX_POOL_OPEN_FRACTION = 1 / 3
"""A pool with more of its border on glass or mucosa is open to the lumen."""
_MIN_WALL_WIDTH_UM, _MIN_WALL_DEPTH_UM = 200, 1000
"""The wall has this width throughout, and reaches this depth or else muscle or fat.

Other tissue beside the bed is the floor of an ulcer, a cut edge, or a pocket under the mucosa.
"""
_DISSECTION_GAP_UM = 2000


class ZoneFinder:
    """Finds the zones of one result."""

    def __init__(self, result: Segmentation) -> None:
        self._result = result
        self._labels = result.labels
        self._cell_um, self._cell_mm2 = result.labels.grid.cell_um, result.labels.grid.cell_mm2
        self._tumour = result.labels.get_class_mask("TUM")
        self._gland_gap = _GLAND_GAP_UM / self._cell_um

    @cached_property
    def _tissue(self) -> np.ndarray:
        return self._labels.tissue_mask

    @cached_property
    def _mucosa(self) -> np.ndarray:
        """Normal crypts, with the lamina propria and any specks of tumour between them."""
        epithelium = self._labels.get_class_mask("NORM")
        closed = close_mask(epithelium, self._gland_gap)
        return select_components(closed, epithelium, _MIN_PATCH_MM2 / self._cell_mm2)

    @cached_property
    def _dilated_mucosa(self) -> np.ndarray:
        return dilate_mask(self._mucosa, self._gland_gap / 2)

    @cached_property
    def _contents(self) -> np.ndarray:
        """What a lumen or a pool contains: mucin, debris and blood."""
        return self._labels.get_class_mask("MUC", "DEB")

    def _find_convincing_tumour(self, gap: float) -> np.ndarray:
        """Return the convincing foci, and smaller ones within `gap`, less specks in the mucosa."""
        result = self._result
        is_painted = result.labels.values != result.predicted
        glands = Components(self._tumour)
        is_speck = glands.count_cells(self._tumour) * self._cell_mm2 < _MIN_FIRST_FOCUS_MM2
        is_speck &= glands.count_cells(self._dilated_mucosa) > 0
        tumour = glands.select(~is_speck | (glands.count_cells(is_painted) > 0))
        is_confident = result.scores.get_channel("TUM") >= _MIN_CONFIDENCE * MAX_SCORE
        foci = Components(dilate_mask(tumour, self._gland_gap / 2))
        tumour_mm2, confident_mm2, painted_mm2 = (
            foci.count_cells(mask) * self._cell_mm2
            for mask in (tumour, tumour & is_confident, tumour & is_painted)
        )
        is_certain = (tumour_mm2 >= _LARGE_FOCUS_MM2) | (painted_mm2 >= _MIN_PATCH_MM2)
        if not is_certain.any() and confident_mm2.max() < _MIN_FIRST_FOCUS_MM2:
            return np.zeros_like(tumour)
        convincing = tumour & foci.select(is_certain | (confident_mm2 >= _MIN_FOCUS_MM2))
        return tumour & foci.select(foci.count_cells(tumour & dilate_mask(convincing, gap)) > 0)

    def _find_wall_pools(self, core: np.ndarray, gap: float) -> np.ndarray:
        """Return the pools in the wall that touch `core`, and mucin within `gap` of such pools."""
        pools = open_mask(self._contents & ~self._mucosa, _MIN_POOL_WIDTH_UM / self._cell_um)
        if not pools.any():
            return pools
        wall = self._tissue & ~self._contents & ~self._mucosa
        glass = self._labels.get_class_mask(BACKGROUND_CLASS.code)
        lumen = self._mucosa | (glass & ~fill_holes(self._tissue))
        components = Components(dilate_mask(pools, self._gland_gap / 2))
        open_counts, wall_counts = components.count_cells(lumen), components.count_cells(wall)
        is_enclosed = open_counts <= _MAX_POOL_OPEN_FRACTION * (open_counts + wall_counts)
        pools &= components.select(is_enclosed)
        adjoining = select_components(pools, dilate_mask(core, self._gland_gap / 2))
        mucin = pools & self._labels.get_class_mask("MUC")
        mucin = select_components(mucin, mucin, _MIN_FOCUS_MM2 / self._cell_mm2)
        return adjoining | (mucin & select_components(dilate_mask(mucin, gap / 2), adjoining))

    def find_bed(self, gap_um: float) -> np.ndarray:
        """Return convincing tumour with its gaps up to `gap_um` and its pools, less the mucosa."""
        gap = gap_um / self._cell_um
        tumour = self._find_convincing_tumour(gap) if self._tumour.any() else self._tumour
        if not tumour.any():
            return tumour
        core = close_mask(tumour, gap)
        bed = fill_holes(close_mask(core | self._find_wall_pools(core, gap), gap))
        bed &= tumour | ~self._mucosa
        return select_components(bed, tumour, _MIN_PATCH_MM2 / self._cell_mm2)

    def find_dissection(self, bed: np.ndarray) -> np.ndarray:
        """Return `bed` with the concavities closed that are too narrow to cut around."""
        return fill_holes(close_mask(bed, _DISSECTION_GAP_UM / self._cell_um))

    def find_margins(self, bed: np.ndarray, margin_um: float) -> dict[str, np.ndarray]:
        """Return the centre and the margins. The front borders the wall, not mucosa or a lumen."""
        outside = ~fill_holes(bed) & self._tissue & ~self._dilated_mucosa
        width, depth = _MIN_WALL_WIDTH_UM / self._cell_um, _MIN_WALL_DEPTH_UM / self._cell_um
        deep_tissue = open_mask(outside & self._labels.get_class_mask("MUS", "ADI"), width)
        deep_tissue |= open_mask(outside, depth)
        wall = select_components(open_mask(outside, width) & ~self._contents, deep_tissue)
        inner_boundary, outer_boundary = bed & dilate_mask(wall, 1), wall & dilate_mask(bed, 1)
        # The front lies half a cell nearer than the centres of the boundary cells beyond it.
        radius = margin_um / self._cell_um + 0.5
        inner_margin = bed & dilate_mask(outer_boundary, radius)
        outer_margin = outside & dilate_mask(inner_boundary, radius)
        return {
            "centre": bed & ~inner_margin,
            "inner_margin": inner_margin,
            "outer_margin": select_components(outer_margin, outer_boundary),
        }
