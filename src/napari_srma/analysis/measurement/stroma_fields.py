"""Circular fields for the stroma percentage: measuring one, and searching for hotspots."""

import math

import cv2
import numpy as np
from pydantic import BaseModel

from napari_srma.analysis.measurement.settings import MeasureSettings
from napari_srma.core.grid import Window
from napari_srma.core.maps import LabelMap

_RIM_RADIUS_FRACTION, _SIDE_HALF_ANGLE = 0.8, math.radians(22.5)
"""A field's side lies beyond this fraction of the radius, within this angle of an axis."""
_MIN_TUMOUR_PER_SIDE_MM2 = 0.005
_SIDE_NAMES = "top", "right", "bottom", "left"
_MAX_HOTSPOTS = 3


class StromaField(BaseModel, frozen=True):
    x: float
    y: float
    """The centre, in full-resolution slide pixels."""
    diameter_mm: float
    tumour_mm2: float
    stroma_mm2: float
    stroma_share: float | None
    """Stroma ÷ (stroma + tumour), or None if the field is not valid."""
    fault: str | None
    """The reason why the field is not valid, or None."""


def get_stroma_codes(labels: LabelMap, settings: MeasureSettings) -> list[str]:
    """Return the classes that count as stroma: none, if stroma is merged with other tissue."""
    classes, stroma_parts = labels.classes, ["STR", "CSTR"]
    counted_parts = [*stroma_parts, "LYM"] if settings.lymphocytes_are_stroma else stroma_parts
    codes = classes.select_codes(*counted_parts)
    codes_with_stroma = {match.code for match in map(classes.find_class, stroma_parts) if match}
    return codes if codes_with_stroma and codes_with_stroma <= set(codes) else []


class StromaFieldAnalyser:
    """Measures fields. A field is centred on a cell and contains the cell centres it covers."""

    def __init__(self, labels: LabelMap, settings: MeasureSettings) -> None:
        self._grid, self._diameter_mm = labels.grid, settings.field_mm
        self._radius = 500 * settings.field_mm / labels.grid.cell_um
        self._padding = padding = math.floor(self._radius)
        masks = (
            labels.get_class_mask("TUM"),
            labels.get_class_mask(*get_stroma_codes(labels, settings)),
        )
        self._tumour_mask, self._stroma_mask = (np.pad(mask, padding) for mask in masks)
        row_offsets, column_offsets = np.ogrid[-padding : padding + 1, -padding : padding + 1]
        self._disc = np.hypot(row_offsets, column_offsets) <= self._radius
        rim = self._disc & (
            np.hypot(row_offsets, column_offsets) >= _RIM_RADIUS_FRACTION * self._radius
        )
        self._side_masks = [
            np.rot90(
                rim & (np.abs(np.arctan2(column_offsets, -row_offsets)) <= _SIDE_HALF_ANGLE),
                -quarter_turns,
            )
            for quarter_turns in range(4)
        ]
        self._min_tumour_per_side = math.ceil(
            _MIN_TUMOUR_PER_SIDE_MM2 * settings.field_mm**2 / 4 / labels.grid.cell_mm2
        )
        self._min_counted_cells = settings.least_counted * self._disc.sum()

    def _crop_masks(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        slices = window.expand_by(self._padding).shift_by(self._padding, self._padding).slices
        return self._tumour_mask[slices], self._stroma_mask[slices]

    def measure_field(self, x: float, y: float) -> StromaField:
        """Measure the field centred on the cell at slide position (x, y)."""
        grid = self._grid
        column, row = map(math.floor, grid.to_cells(np.array([x, y])))
        centre_cell = Window(row, column, row + 1, column + 1)
        tumour_count, stroma_count, fault = 0, 0, None
        if not centre_cell.clip_to(grid.window).size:
            fault = "its centre is off the slide"
        else:
            tumour_mask, stroma_mask = self._crop_masks(centre_cell)
            tumour_count = int(np.count_nonzero(tumour_mask & self._disc))
            stroma_count = int(np.count_nonzero(stroma_mask & self._disc))
            sides_without_tumour = [
                name
                for name, side_mask in zip(_SIDE_NAMES, self._side_masks, strict=True)
                if np.count_nonzero(tumour_mask & side_mask) < self._min_tumour_per_side
            ]
            if sides_without_tumour:
                fault = f"no tumour at its {', '.join(sides_without_tumour)}"
            elif tumour_count + stroma_count < self._min_counted_cells:
                fault = "too little of it is tumour or stroma"
        x, y = grid.to_slide(np.array([column, row]) + 0.5)
        return StromaField(
            x=x,
            y=y,
            diameter_mm=self._diameter_mm,
            tumour_mm2=tumour_count * grid.cell_mm2,
            stroma_mm2=stroma_count * grid.cell_mm2,
            stroma_share=None if fault else stroma_count / (tumour_count + stroma_count),
            fault=fault,
        )

    def find_hotspots(self, bed: np.ndarray) -> list[StromaField]:
        """Return the non-overlapping valid fields in `bed` with the highest stroma fractions.

        Each lies wholly on the slide.
        """
        # The grid's last row and column may extend beyond the slide.
        inset, (row_count, column_count) = math.ceil(self._radius - 0.5), self._grid.shape
        centres = Window(inset, inset, row_count - inset - 1, column_count - inset - 1)
        has_sides = all(side_mask.any() for side_mask in self._side_masks)
        if not (has_sides and bed.any()) or min(row_count, column_count) <= 2 * inset + 1:
            return []
        window = Window.from_mask(bed).clip_to(centres)
        if not window.size:
            return []
        tumour_mask, stroma_mask = (mask.astype(np.float32) for mask in self._crop_masks(window))

        def count_cells(mask: np.ndarray, kernel: np.ndarray) -> np.ndarray:
            # A side's kernel is mostly zeros, so only its bounding window is correlated.
            extent, (row_count, column_count) = Window.from_mask(kernel), window.shape
            source = mask[
                extent.top : extent.bottom + row_count - 1,
                extent.left : extent.right + column_count - 1,
            ]
            weights = kernel[extent.slices].astype(np.float32)
            counts = cv2.filter2D(source, -1, weights, anchor=(0, 0))
            return np.rint(counts[:row_count, :column_count])

        stroma_counts = count_cells(stroma_mask, self._disc)
        total_counts = stroma_counts + count_cells(tumour_mask, self._disc)
        is_valid = bed[window.slices] & (total_counts >= self._min_counted_cells)
        for side_mask in self._side_masks:
            is_valid &= count_cells(tumour_mask, side_mask) >= self._min_tumour_per_side
        fractions = np.where(is_valid, stroma_counts / total_counts.clip(min=1), -1)
        rows, columns = np.ogrid[: window.shape[0], : window.shape[1]]
        hotspots: list[StromaField] = []
        while len(hotspots) < _MAX_HOTSPOTS and fractions.max() >= 0:
            row, column = np.unravel_index(fractions.argmax(), fractions.shape)
            x, y = self._grid.crop_to_window(window).to_slide(np.array([column, row]) + 0.5)
            hotspots.append(self.measure_field(x, y))
            fractions[(rows - row) ** 2 + (columns - column) ** 2 < (2 * self._radius) ** 2] = -1
        return hotspots
