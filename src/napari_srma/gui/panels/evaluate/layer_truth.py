"""Reading napari's own Shapes and Labels layers as ground truth."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from napari.layers import Image, Labels, Layer, Shapes

from napari_srma.core.errors import InputError
from napari_srma.core.grid import Grid
from napari_srma.core.ground_truth import UNANNOTATED, GroundTruth, GroundTruthMap
from napari_srma.core.slide_frame import CoordinateOrigin, SlideFrame
from napari_srma.gui.layers.coordinates import convert_shapes_to_geometries
from napari_srma.gui.layers.result_layers import get_result_tag
from napari_srma.io.annotations.outlines import Outlines, Region

_CLASS_COLUMNS = ("class", "classification", "label", "name")


@dataclass(frozen=True, kw_only=True)
class _LabelsTruth:
    source: str
    data: Any
    name_by_value: dict[int, str]
    offset: np.ndarray
    """The (row, column) in `data` of the slide's first pixel."""
    step: np.ndarray
    """Rows and columns of `data` per slide pixel."""

    def sample_on_grid(
        self, frame: SlideFrame, grid: Grid, origin: CoordinateOrigin | None
    ) -> GroundTruthMap:
        values = self._sample_values(grid)
        unique_values = np.union1d(values, np.array([UNANNOTATED], values.dtype))
        painted_values = unique_values[1:].tolist()
        if not painted_values:
            raise InputError(
                f"Nothing is painted over {frame.slide} in '{self.source}'. "
                "Paint on the slide, or use another layer."
            )
        names = []
        for value in painted_values:
            default_name = self.source if len(painted_values) == 1 else str(value)
            names.append(self.name_by_value.get(value, default_name))
        return GroundTruthMap(
            grid, tuple(names), unique_values.searchsorted(values).astype(np.uint32)
        )

    def _sample_values(self, grid: Grid) -> np.ndarray:
        """Sample `data` at the centres of `grid`, row by row, since it may be lazy."""
        x_centres, y_centres = map(np.ravel, grid.get_cell_centres())
        rows = np.rint(self.offset[0] + (y_centres - 0.5) * self.step[0]).astype(int)
        columns = np.rint(self.offset[1] + (x_centres - 0.5) * self.step[1]).astype(int)
        height, width = self.data.shape
        is_inside = (columns >= 0) & (columns < width)
        values = np.zeros(grid.shape, self.data.dtype)
        for index in np.flatnonzero((rows >= 0) & (rows < height)):
            values[index, is_inside] = np.asarray(self.data[rows[index]])[columns[is_inside]]
        return values


def _read_labels_layer(layer: Labels, slide_layer: Image) -> GroundTruth:
    """A tissue map keeps its classes, and a single painted value takes the layer's name."""
    offset, next_row, next_column = (
        np.array(layer.world_to_data(slide_layer.data_to_world(point)))
        for point in ((0, 0), (1, 0), (0, 1))
    )
    row_step, column_step = next_row - offset, next_column - offset
    if not np.allclose([row_step[1], column_step[0]], 0, atol=1e-7):
        raise InputError(f"'{layer.name}' is rotated against the slide. Align the two layers.")
    name_by_value = {}
    if tag := get_result_tag(layer):
        classes_by_value = tag.result.uncalibrated.labels.classes.get_classes_by_value()
        name_by_value = {
            value: tissue_class.code for value, tissue_class in classes_by_value.items()
        }
    return _LabelsTruth(
        source=layer.name,
        data=layer.data[0] if layer.multiscale else layer.data,
        name_by_value=name_by_value,
        offset=offset,
        step=row_step + column_step,
    )


def _read_shapes_layers(layers: list[Shapes], slide_layer: Image) -> GroundTruth:
    """A shape's class is its `class` feature, or else its layer's name."""
    regions: list[Region] = []
    for layer in layers:
        column = next((name for name in _CLASS_COLUMNS if name in layer.features), None)
        names = layer.features[column].astype(str) if column else [layer.name] * len(layer.data)
        regions += map(Region, names, convert_shapes_to_geometries(layer, slide_layer))
    source = ", ".join(layer.name for layer in layers)
    return replace(Outlines.from_regions("napari", regions, CoordinateOrigin.SCAN), source=source)


def read_layer_truth(layers: list[Layer], slide_layer: Image) -> GroundTruth:
    """Read one Labels layer, or any number of Shapes layers, over `slide_layer`."""
    if isinstance(layers[0], Labels):
        return _read_labels_layer(layers[0], slide_layer)
    return _read_shapes_layers(layers, slide_layer)
