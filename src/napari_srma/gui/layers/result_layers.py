"""A result as napari layers: a paintable map, a class probability and the uncertainty."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Self

import numpy as np
from napari.layers import Image, Layer
from napari.types import FullLayerData
from napari.utils.colormaps import Colormap, DirectLabelColormap, ensure_colormap

from napari_srma.core.classes import BACKGROUND_CLASS, ClassSet
from napari_srma.gui.layers.coordinates import get_placement_options
from napari_srma.gui.state.entries import ResultEntry

TAG_KEY = "napari-srma result"
LABELS_OPACITY = 0.5


class LayerRole(Enum):
    MAP = auto()
    OUTLINES = auto()
    PROBABILITY = auto()
    UNCERTAINTY = auto()


@dataclass(frozen=True)
class ResultTag:
    """Identifies a layer's result. napari passes readers and writers only `layer.metadata`."""

    result: ResultEntry
    role: LayerRole

    def __deepcopy__(self, memo: dict) -> Self:
        """Keep a duplicated layer from copying the session."""
        return self


def get_result_tag(layer: Layer) -> ResultTag | None:
    return layer.metadata.get(TAG_KEY)


def create_label_colormap(colours: list[Any]) -> DirectLabelColormap:
    """Give label n the colour `colours[n - 1]`, and make all other labels transparent."""
    colour_by_label: dict[int | None, Any] = {None: "transparent", 0: "transparent"}
    colour_by_label.update(enumerate(colours, start=1))
    return DirectLabelColormap(color_dict=colour_by_label)


def get_class_colours(classes: ClassSet, alpha: float = 1) -> list[tuple[float, ...]]:
    """Return each class's RGBA colour in the range 0 to 1. The background is transparent."""
    return [
        (
            *np.divide(tissue_class.colour, 255),
            0 if tissue_class.code == BACKGROUND_CLASS.code else alpha,
        )
        for tissue_class in classes
    ]


def _create_fading_colormap(name: str) -> Colormap:
    """Return the colormap `name`, fading to transparent over its lowest quarter."""
    positions = np.linspace(0, 1, 64)
    colours = ensure_colormap(name).map(positions)
    colours[:, 3] = np.minimum(4 * positions, 1)
    return Colormap(colours, name=f"{name} overlay")


def format_probability_name(class_name: str) -> str:
    return f"Probability: {class_name}"


def create_layer_data(
    result: ResultEntry, role: LayerRole, slide_layer: Image | None = None
) -> FullLayerData:
    """Return the map, the uncertainty, or the first class's probability of `result`."""
    labels, scores = result.segmentation.labels, result.segmentation.scores
    metadata = {TAG_KEY: ResultTag(result, role)}
    if role is LayerRole.MAP:
        map_options = {
            "name": result.name,
            "colormap": create_label_colormap(get_class_colours(labels.classes)),
            "opacity": LABELS_OPACITY,
            "metadata": metadata,
            **get_placement_options(labels.grid, slide_layer),
        }
        return labels.values, map_options, "labels"
    if role is LayerRole.UNCERTAINTY:
        values, name, colormap = scores.compute_uncertainty(), "Uncertainty", "viridis"
    else:
        first_class = scores.classes.members[0]
        values = scores.probability(first_class.code)
        name, colormap = format_probability_name(first_class.name), "inferno"
    options = {
        "name": name,
        "colormap": _create_fading_colormap(colormap),
        "contrast_limits": (0, 1),
        "interpolation2d": "linear",
        "rgb": False,
        "opacity": 0.7,
        "visible": False,
        "metadata": metadata,
    }
    return values, options | get_placement_options(scores.grid, slide_layer), "image"


def create_result_layer_data(result: ResultEntry) -> list[FullLayerData]:
    """Return the uncertainty, probability and map layers of `result`, from bottom to top."""
    roles = LayerRole.UNCERTAINTY, LayerRole.PROBABILITY, LayerRole.MAP
    return [create_layer_data(result, role) for role in roles]
