"""A viewer with its session, and the objects that keep the two synchronised."""

from collections.abc import Iterator
from contextlib import contextmanager

from napari.components import ViewerModel
from napari.layers import Layer

from napari_srma.gui.layers.annotations.layer_sync import AnnotationLayerSync
from napari_srma.gui.layers.overlay_toggle import OverlayToggle
from napari_srma.gui.layers.registry import LayerRegistry
from napari_srma.gui.layers.result_sync import ResultLayerSync
from napari_srma.gui.layers.slide_sync import SlideLayerSync
from napari_srma.gui.state.annotations.controller import AnnotationController
from napari_srma.gui.state.annotations.importer import AnnotationImporter
from napari_srma.gui.state.review import ReviewController
from napari_srma.gui.state.scheduler import Scheduler
from napari_srma.gui.state.session import Session
from napari_srma.gui.state.slide_list import SlideList


class ViewerContext:
    """Everything that the panels of one viewer share. It lives as long as the viewer."""

    def __init__(self, viewer: ViewerModel, scheduler: Scheduler) -> None:
        self.viewer = viewer
        self.session = Session(scheduler)
        self.slide_list = SlideList(self.session)
        self.review = ReviewController(self.session, self.slide_list, self._replace_slide_layers)
        self.registry = LayerRegistry(viewer, scheduler)
        self.slide_layers = SlideLayerSync(self.session, self.registry)
        self.result_layers = ResultLayerSync(self.session, self.registry, self.slide_layers)
        self.overlay_toggle = OverlayToggle(self.registry, self.slide_layers)
        self.annotations = AnnotationController(self.session)
        self.annotation_importer = AnnotationImporter(self.annotations)
        self.annotation_layer = AnnotationLayerSync(
            self.annotations, self.registry, self.slide_layers
        )
        for layer in list(viewer.layers):
            self._on_inserted(layer)
        # napari holds lambdas strongly, which ties this object's lifetime to the viewer's.
        events = viewer.layers.events
        events.inserted.connect(lambda event: self._on_inserted(event.value))
        events.removed.connect(lambda event: self._on_removed(event.value))
        events.renamed.connect(lambda: self._on_renamed())

    @contextmanager
    def _replace_slide_layers(self) -> Iterator[None]:
        with self.registry.batch_list_changes():
            with self.registry.pool.recycle_layers():
                yield
            self.overlay_toggle.show_overlays()
            self.viewer.reset_view()

    def _on_inserted(self, layer: Layer) -> None:
        with self.registry.defer_list_changes():
            self.slide_layers.handle_inserted(layer)
            self.result_layers.handle_inserted(layer)

    def _on_removed(self, layer: Layer) -> None:
        with self.registry.defer_list_changes():
            self.slide_layers.handle_removed(layer)
            self.result_layers.handle_removed(layer)

    def _on_renamed(self) -> None:
        self.slide_layers.synchronise_names()
        self.result_layers.synchronise_names()
