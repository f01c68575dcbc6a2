"""Annotation files and masks that are dropped on the window."""

from pathlib import Path

import napari

from napari_srma.gui.layers.slide_layers import is_pyramid_layer, read_slide_from_layer
from napari_srma.io.annotations.reader import is_outline_file
from napari_srma.io.results.result_directory import list_result_directories


def is_annotation_file(path: Path, viewer: napari.Viewer | None = None) -> bool:
    """Return whether `path` holds outlines, or is a mask of a slide that is open in `viewer`."""
    if not path.is_file() or list_result_directories(path):
        return False
    if is_outline_file(path):
        return True
    from napari_srma.workflows.annotations.importing import is_mask_of_slide

    slides = map(read_slide_from_layer, filter(is_pyramid_layer, viewer.layers if viewer else ()))
    return any(is_mask_of_slide(path, slide) for slide in slides)


def read_annotations(path: str) -> list[tuple[None]]:
    """Import `path` in the Annotate panel, and return napari's value for "no layers"."""
    from napari_srma.gui.widgets.panel import open_panel  # Only a window has Qt.

    open_panel(napari.current_viewer(), "Annotate").import_file(Path(path))
    return [(None,)]
