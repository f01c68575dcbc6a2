"""An embedding on the slide: unfamiliar tissue, similar tissue and the selected tile."""

import numpy as np
from napari.layers import Image, Points
from napari.utils.colormaps import Colormap

from napari_srma.analysis.embedding import Embedding
from napari_srma.core.grid import Grid
from napari_srma.gui.layers.camera import get_view_size, move_view
from napari_srma.gui.layers.context import ViewerContext
from napari_srma.gui.layers.coordinates import convert_slide_to_layer, get_placement_options
from napari_srma.gui.layers.overlay_layers import OverlayLayers
from napari_srma.gui.layers.overlays import Overlay
from napari_srma.gui.layers.registry import Tab
from napari_srma.io.exports.comparison_figure import build_heatmap_colour_table

NOVELTY_LAYER, SIMILARITY_LAYER = "Unfamiliar tissue", "Similar tissue"
MARKER_LAYER = "Chosen tile"
_NOVELTY_COLORMAP = Colormap([(0, 0, 0, 0), (0, 0, 0, 0.6)], name="Unfamiliar")
_MAX_TILES_IN_VIEW = 20


class EmbeddingLayers:
    """All methods but the `clear_*` ones require an open active slide."""

    def __init__(self, context: ViewerContext) -> None:
        self._context = context
        self._novelty_layers = OverlayLayers(context, Tab.EXPLORE, hides_maps=False)
        self._similarity_layers = OverlayLayers(context, Tab.EXPLORE)
        self._marker_layer: Points | None = None

    @property
    def _slide_layer(self) -> Image:
        return self._context.slide_layers.active_layer

    def clear_layers(self) -> None:
        self._novelty_layers.clear_layers()
        self.clear_selection()

    def clear_selection(self) -> None:
        self._similarity_layers.clear_layers()
        self._context.registry.remove_layer(self._marker_layer)
        self._marker_layer = None

    def show_novelty(self, embedding: Embedding | None) -> None:
        """Shade the tissue that is unlike the training data, or remove the shading."""
        if embedding is None or embedding.novelty is None:
            self._novelty_layers.clear_layers()
            return
        overlay = Overlay(
            name=NOVELTY_LAYER,
            grid=embedding.grid,
            values=(embedding.novelty > 1).astype(np.float32),
            colormap=_NOVELTY_COLORMAP,
            has_colorbar=False,
        )
        self._novelty_layers.show_overlays(self._slide_layer, [overlay])

    def show_similarity(
        self, embedding: Embedding, vector: np.ndarray, position: tuple[float, float] | None
    ) -> None:
        """Show each tile's similarity to `vector`, and mark the tile at `position`, if any."""
        overlay = Overlay(
            name=SIMILARITY_LAYER,
            grid=embedding.grid,
            values=embedding.similarity(vector),
            colormap=Colormap(build_heatmap_colour_table(), name="Similarity"),
        )
        self._similarity_layers.show_overlays(self._slide_layer, [overlay])
        marker_layer = self._ensure_marker_layer(embedding.grid)
        positions = np.reshape(position or (), (-1, 2))
        marker_layer.data = convert_slide_to_layer(embedding.grid, positions)
        marker_layer.selected_data = set()

    def centre_on_tile(self, position: tuple[float, float], grid: Grid) -> None:
        viewer, slide_layer = self._context.viewer, self._slide_layer
        camera = viewer.scene.camera
        move_view(viewer, slide_layer, position)
        world_span = _MAX_TILES_IN_VIEW * grid.step * slide_layer.scale[0]
        camera.zoom = max(camera.zoom, get_view_size(viewer).min() / world_span)

    def _ensure_marker_layer(self, grid: Grid) -> Points:
        if not self._context.registry.is_in_viewer(self._marker_layer):
            layer = Points(
                ndim=2,
                name=MARKER_LAYER,
                symbol="square",
                size=1.3,
                face_color="transparent",
                border_color="lime",
                border_width=0.15,
                canvas_size_limits=(10, 10_000),
                **get_placement_options(grid, self._slide_layer),
            )
            self._marker_layer = self._context.registry.add_overlay(layer, tab=Tab.EXPLORE)
        return self._marker_layer
