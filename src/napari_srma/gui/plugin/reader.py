"""File > Open, drag and drop, and File > Open Sample."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import napari
from napari.types import FullLayerData

from napari_srma.gui.layers.result_layers import create_result_layer_data
from napari_srma.gui.layers.slide_layers import create_slide_layer_data, show_scale_bar
from napari_srma.gui.plugin.annotation_drop import is_annotation_file, read_annotations
from napari_srma.gui.state.entries import ResultEntry
from napari_srma.io.results.result_directory import list_result_directories, load_result
from napari_srma.sample import SAMPLE_PATH
from napari_srma.slides.discovery import is_slide_directory
from napari_srma.slides.reader import is_supported, list_scenes, open_slide
from napari_srma.slides.scene_paths import is_scene_name
from napari_srma.slides.slide import Slide
from napari_srma.study.study import is_study_directory


def _prepare_slide_layer(slide: Slide, path: Path | None = None) -> list[FullLayerData]:
    """Return the slide's layer data, and show the current viewer's scale bar."""
    if viewer := napari.current_viewer():
        show_scale_bar(viewer)
    return [create_slide_layer_data(slide, path)]


def _list_saved_results(path: Path) -> list[Path]:
    """List the results at `path`, which for a file with several scenes is their parent."""
    scene_directories = (child for child in sorted(path.glob("*/")) if is_scene_name(child.name))
    return list_result_directories(path) or [
        directory for child in scene_directories for directory in list_result_directories(child)
    ]


def read_layers(path: str | Path, mpp: float | None = None) -> list[FullLayerData]:
    """Read the saved results at `path`, or else each of its scenes, optionally at `mpp` µm/px."""
    result_directories = _list_saved_results(Path(path))
    if not result_directories:
        return [
            layer
            for scene in reversed(list_scenes(path))  # The last layer is the one that is shown.
            for layer in _prepare_slide_layer(open_slide(scene, mpp), scene.absolute())
        ]
    layers = []
    for directory in result_directories:
        layers += create_result_layer_data(ResultEntry(load_result(directory), directory=directory))
    return layers


def open_study(path: str) -> list[tuple[None]]:
    """Open a study in the slide list, and return napari's value for "no layers"."""
    from napari_srma.gui.widgets.panel import open_slide_list  # Only a window has Qt.

    open_slide_list(napari.current_viewer()).slide_list.open_study(Path(path))
    return [(None,)]


def get_reader(path: str | list[str]) -> Callable[[str], list[Any]] | None:
    """Return a reader, or None for what another plugin may read, such as a mask or a stack."""
    if isinstance(path, list):
        return None
    viewer = napari.current_viewer()
    if viewer and is_annotation_file(Path(path), viewer):
        return read_annotations
    if viewer and is_study_directory(Path(path)):
        return open_study
    if _list_saved_results(Path(path)):
        return read_layers
    if Path(path).is_dir() and not is_slide_directory(Path(path)):
        return None
    # A damaged slide is accepted, so that the user is told what is wrong with it.
    return read_layers if is_supported(Path(path)) else None


def read_sample() -> list[FullLayerData]:
    return read_layers(SAMPLE_PATH)
