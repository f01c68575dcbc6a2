"""File > Save Selected Layers, for a tissue map and for the annotation layer."""

from typing import Any

import numpy as np

from napari_srma.core.errors import InputError
from napari_srma.gui.layers.annotations.renderer import AnnotationLevel
from napari_srma.gui.layers.result_layers import TAG_KEY
from napari_srma.io.exports.segmentation import export, export_annotations


def write_labels(path: str, data: np.ndarray, attributes: dict[str, Any]) -> list[str]:
    """Export a map layer to `path`. Raises `InputError` for any other Labels layer."""
    tag = attributes["metadata"].get(TAG_KEY)
    if tag is None:
        raise InputError(
            f"The layer '{attributes['name']}' is not a tissue map. "
            "Save it with napari's own writer."
        )
    # napari's dialog has already confirmed replacing the file.
    export(tag.result.create_snapshot(data), path, overwrite=True)
    return [path]


def write_annotations(path: str, data: Any, attributes: dict[str, Any]) -> list[str]:
    """Export the annotation layer to `path`. Raises `InputError` for any other Image layer."""
    if not isinstance(data[0], AnnotationLevel):
        raise InputError(
            f"The layer '{attributes['name']}' is not the annotation layer. "
            "Save it with napari's own writer."
        )
    renderer = data[0].renderer
    export_annotations(
        renderer.annotations, path, renderer.frame, classes=renderer.classes, overwrite=True
    )
    return [path]
