"""The one layer that displays the active slide's annotations."""

from weakref import WeakSet

from napari.layers import Image

from napari_srma.gui.layers.annotations.renderer import AnnotationRenderer, Draft
from napari_srma.gui.layers.coordinates import get_transform_options
from napari_srma.gui.layers.registry import LayerRegistry
from napari_srma.gui.layers.slide_sync import SlideLayerSync
from napari_srma.gui.state.annotations.controller import AnnotationController

LAYER_NAME = "Annotations"


class AnnotationLayerSync:
    """The layer appears with the first annotation or tool. Deleting it deletes no annotation."""

    def __init__(
        self, annotations: AnnotationController, registry: LayerRegistry, slides: SlideLayerSync
    ) -> None:
        self._annotations = annotations
        self._registry = registry
        self._slide_layers = slides
        self._layer: Image | None = None
        self._slide_layer: Image | None = None
        self._renderer: AnnotationRenderer | None = None
        self._copies: WeakSet[Image] = WeakSet()
        annotations.regions_changed.connect(self._on_regions_changed)
        annotations.settings_changed.connect(self._update_renderer)
        annotations.session.results_changed.connect(self._update_renderer)

    @property
    def layer(self) -> Image | None:
        return self._layer if self._registry.is_in_viewer(self._layer) else None

    def ensure_layer(self) -> Image | None:
        """Return the layer, adding it if necessary, or None if no slide is open."""
        slide, slide_layer = self._annotations.session.slide, self._slide_layers.active_layer
        self._remove_stale_layer()
        if self.layer is None and slide and slide_layer is not None:
            self._renderer = AnnotationRenderer(
                slide.frame, self._annotations.annotations, self._annotations.classes
            )
            self._slide_layer = slide_layer
            layer_list = self._registry.viewer.layers
            selection = list(layer_list.selection)
            self._layer = self._registry.add_overlay(self.create_copy())
            layer_list.selection = selection
        return self.layer

    def create_copy(self) -> Image:
        """Create a further layer that follows the annotations, for a view of napari's grid."""
        assert self._renderer is not None and self._slide_layer is not None
        layer = Image(
            self._renderer.create_levels(),
            name=LAYER_NAME,
            rgb=True,
            multiscale=True,
            contrast_limits=(0, 255),
            interpolation2d="linear",
            **get_transform_options(self._slide_layer),
        )
        self._copies.add(layer)
        return layer

    def set_draft(self, draft: Draft | None) -> None:
        if self._renderer and (draft or self._renderer.draft):
            self._renderer.draft = draft
            self._refresh_layers()

    def _remove_stale_layer(self) -> None:
        if self._slide_layer is not self._slide_layers.active_layer:
            layer, self._layer, self._renderer, self._slide_layer = self._layer, None, None, None
            self._registry.remove_layer(layer)

    def _refresh_layers(self) -> None:
        for layer in filter(self._registry.is_in_viewer, self._copies):
            layer.refresh(thumbnail=False, extent=False)

    def _on_regions_changed(self) -> None:
        self._registry.run_when_safe(self._synchronise_layer)

    def _synchronise_layer(self) -> None:
        self._remove_stale_layer()
        if self._annotations.regions:
            self.ensure_layer()
        self._update_renderer()

    def _update_renderer(self) -> None:
        renderer, controller = self._renderer, self._annotations
        if renderer and not (
            renderer.annotations is controller.annotations
            and renderer.classes == controller.classes
        ):
            renderer.draft = None
            renderer.set_annotations(controller.annotations, controller.classes)
            self._refresh_layers()
