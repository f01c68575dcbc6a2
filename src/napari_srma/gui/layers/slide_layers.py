"""Conversion between slides and napari Image layers."""

from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

from napari.components import ViewerModel
from napari.layers import Image, Layer
from napari.types import FullLayerData

from napari_srma.core.errors import InputError
from napari_srma.gui.layers.coordinates import get_scale_options
from napari_srma.gui.layers.pyramid import PyramidLevel, create_pyramid
from napari_srma.slides.backends.array import ArrayBackend
from napari_srma.slides.reader import open_slide
from napari_srma.slides.resolution import Resolution
from napari_srma.slides.slide import Slide

PATH_KEY = "napari-srma path"
_shown_scale_bars: WeakSet[Any] = WeakSet()


def create_slide_layer_data(slide: Slide, path: Path | None = None) -> FullLayerData:
    levels = create_pyramid(slide)
    is_multiscale = len(levels) > 1  # napari requires at least two levels, or a plain array.
    options = {
        "name": slide.name,
        "metadata": {PATH_KEY: path},
        "rgb": True,
        "contrast_limits": (0, 255),
        "interpolation2d": "linear",
        "multiscale": is_multiscale,
        **get_scale_options(slide.resolution.mpp),
    }
    return levels if is_multiscale else levels[0], options, "image"


def show_scale_bar(viewer: ViewerModel) -> None:
    """Switch on napari's scale bar, only once for each viewer, so that it can stay off."""
    scale_bar = viewer.canvas.overlays.scale_bar
    if scale_bar not in _shown_scale_bars:
        _shown_scale_bars.add(scale_bar)
        scale_bar.visible = scale_bar.box = True


def is_rgb_image(layer: Layer) -> bool:
    return isinstance(layer, Image) and layer.rgb and layer.ndim == 2


def _get_levels(layer: Image) -> list[Any]:
    return list(layer.data) if layer.multiscale else [layer.data]


def is_pyramid_layer(layer: Layer) -> bool:
    """Return whether this plugin's reader, and not another, opened `layer`."""
    return is_rgb_image(layer) and isinstance(_get_levels(layer)[0], PyramidLevel)


def _read_external_resolution(layer: Image, size: tuple[int, int]) -> Resolution:
    """Return the resolution from the layer's physical units, or else from its source file."""
    if all(unit.is_compatible_with("µm") for unit in layer.units):
        y_mpp, x_mpp = (
            (scale * unit).m_as("µm") for scale, unit in zip(layer.scale, layer.units, strict=True)
        )
        return Resolution.from_metadata(x_mpp, y_mpp, "layer's scale")
    if not layer.source.path:
        return Resolution(None, "the layer gives none")
    with suppress(InputError), open_slide(layer.source.path) as source_slide:
        if source_slide.size == size:
            return source_slide.resolution
    return Resolution()


def read_slide_from_layer(layer: Image) -> Slide:
    """Return the slide behind any 2D RGB layer, whichever plugin opened it."""
    levels = _get_levels(layer)
    if is_pyramid_layer(layer):
        return levels[0].slide
    slide = Slide(layer.name, ArrayBackend(layer.name, levels))
    return slide.with_resolution(_read_external_resolution(layer, slide.size))
