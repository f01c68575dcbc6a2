"""The t-SNE plot, with a selection that is linked to the slide."""

from collections.abc import Iterator
from html import escape
from typing import Any

import numpy as np
from napari import Viewer
from qtpy.QtCore import QSignalBlocker, QSize
from qtpy.QtGui import QIcon, QImage, QPixmap
from qtpy.QtWidgets import QCheckBox, QListWidget, QListWidgetItem, QWidget
from superqt.utils import qdebounced

from napari_srma.analysis.embedding import Embedding
from napari_srma.gui.layers.context import ViewerContext
from napari_srma.gui.layers.coordinates import convert_world_to_pixels
from napari_srma.gui.panels.explore.controller import ExploreController
from napari_srma.gui.panels.explore.layers import EmbeddingLayers
from napari_srma.gui.widgets.controls import CompactComboBox, StatusLabel
from napari_srma.gui.widgets.layout import create_row, set_column_layout
from napari_srma.gui.widgets.lifetime import subscribe
from napari_srma.gui.widgets.plot import Plot
from napari_srma.reports.embedding_plot import draw_embedding

_PLOT_HEIGHT_PX = 290
_ICON_SIDE_PX = 56
_NEIGHBOUR_COUNT = 5
_PICK_RADIUS_PX = 12
_MAX_CLICK_DRAG_PX = 4
_HINT = "Click a point or the slide."


def _create_icon(rgb: np.ndarray) -> QIcon:
    height, width = rgb.shape[:2]
    image = QImage(rgb.tobytes(), width, height, 3 * width, QImage.Format.Format_RGB888)
    return QIcon(QPixmap.fromImage(image.copy()))


def _create_thumbnail_list() -> QListWidget:
    list_widget = QListWidget()
    list_widget.setViewMode(QListWidget.ViewMode.IconMode)
    list_widget.setMovement(QListWidget.Movement.Static)
    list_widget.setIconSize(QSize(_ICON_SIDE_PX, _ICON_SIDE_PX))
    list_widget.setGridSize(QSize(_ICON_SIDE_PX + 6, _ICON_SIDE_PX + 22))
    list_widget.setFixedHeight(_ICON_SIDE_PX + 30)
    return list_widget


class EmbeddingView(QWidget):
    """Hidden while the active slide has no embedding."""

    def __init__(self, context: ViewerContext, controller: ExploreController) -> None:
        super().__init__()
        self._context = context
        self._controller = controller
        self._selected_position: tuple[float, float] | None = None
        self._selection_marker: Any = None
        self._is_tab_visible = True
        self.layers = EmbeddingLayers(context)
        self.embedding_selector = CompactComboBox()
        self.colour_selector = CompactComboBox()
        self.colour_selector.addItems(["Colour by class", "Colour by domain"])
        self.novelty_checkbox = QCheckBox(
            checked=True, toolTip="Tissue unlike anything in training. Do not trust the map there."
        )
        self.plot = Plot(_PLOT_HEIGHT_PX, on_click=self._on_plot_clicked)
        self.selection_label = StatusLabel()
        self.neighbour_list = _create_thumbnail_list()
        set_column_layout(
            self,
            create_row(self.embedding_selector, self.colour_selector),
            self.plot,
            self.novelty_checkbox,
            self.selection_label,
            self.neighbour_list,
        )

        self._debounced_draw = qdebounced(self._draw_embedding, 0, parent=self)
        self.embedding_selector.currentIndexChanged.connect(self._draw_embedding)
        self.colour_selector.currentIndexChanged.connect(self._draw_embedding)
        self.novelty_checkbox.toggled.connect(self._draw_embedding)
        subscribe(self._refresh_widgets, controller.embeddings_changed)
        drag_callbacks, on_press = context.viewer.mouse_drag_callbacks, self._on_slide_pressed
        drag_callbacks.append(on_press)
        controller.call_on_close(lambda: drag_callbacks.remove(on_press))
        self.hide()

    @property
    def embedding(self) -> Embedding:
        return self._controller.embeddings[self.embedding_selector.currentIndex()]

    @property
    def _is_active(self) -> bool:
        return self._is_tab_visible and bool(self._controller.embeddings)

    def set_tab_visible(self, is_visible: bool) -> None:
        self._is_tab_visible = is_visible
        self._debounced_draw()

    def select_position(self, x: float, y: float) -> None:
        """Select the tile at these slide coordinates."""
        embedding = self.embedding
        tile_index = embedding.find_row_index(x, y)
        if tile_index is None:
            self._selected_position = None
            self._clear_selection(f"No tissue was explored there. {_HINT}")
            return
        vector = embedding.slide.vectors[tile_index]
        class_name = embedding.get_class(embedding.slide.labels[tile_index]).name
        self._show_similar(vector, embedding.get_tile_centre(tile_index), f"Seen as: {class_name}.")
        similarities = embedding.slide.vectors[embedding.plotted_indices] @ vector
        self._mark_point(int(similarities.argmax()))

    def _refresh_widgets(self) -> None:
        names = [embedding.model for embedding in self._controller.embeddings]
        if len(names) == 2:
            names = [f"Before: {names[0]}", f"After: {names[1]}"]
        with QSignalBlocker(self.embedding_selector):
            self.embedding_selector.clear()
            self.embedding_selector.addItems(names)
        self._selected_position = None
        self.setVisible(bool(names))
        self._context.registry.run_when_safe(self._draw_embedding)

    def _draw_embedding(self) -> None:
        if not self._is_active:
            self.layers.clear_layers()
            return
        embedding, is_coloured_by_class = self.embedding, self.colour_selector.currentIndex() == 0
        axes = draw_embedding(self.plot.reset_figure(), embedding, is_coloured_by_class)
        [self._selection_marker] = axes.plot(
            [], [], "ko", markersize=11, fillstyle="none", markeredgewidth=2
        )
        novel_fraction = embedding.novel_fraction
        self.novelty_checkbox.setEnabled(novel_fraction is not None)
        if novel_fraction is None:
            self.novelty_checkbox.setText("For unfamiliar tissue, give 100 labelled patches")
        else:
            self.novelty_checkbox.setText(f"Mark unfamiliar tissue ({novel_fraction:.1%})")
        self.layers.show_novelty(embedding if self.novelty_checkbox.isChecked() else None)
        self.neighbour_list.setVisible(bool(embedding.thumbnails))
        self._clear_selection(_HINT)
        if self._selected_position:
            self.select_position(*self._selected_position)

    def _clear_selection(self, message: str) -> None:
        self.layers.clear_selection()
        self.neighbour_list.clear()
        self.selection_label.set_message(message)
        self._mark_point(None)

    def _mark_point(self, point_index: int | None) -> None:
        indices = [] if point_index is None else [point_index]
        self._selection_marker.set_data(*self.embedding.plot[indices].T)
        self.plot.schedule_redraw()

    def _show_similar(
        self, vector: np.ndarray, position: tuple[float, float] | None, description: str
    ) -> None:
        embedding = self.embedding
        self._selected_position = position
        self.layers.show_similarity(embedding, vector, position)
        self.neighbour_list.clear()
        if not embedding.thumbnails:
            self.selection_label.set_message(description)
            return
        self.selection_label.set_message(f"{description} Most similar patches:")
        for index in embedding.find_nearest_sources(vector, _NEIGHBOUR_COUNT):
            label = str(embedding.source.labels[index])
            icon = _create_icon(embedding.thumbnails[index])
            item = QListWidgetItem(icon, embedding.get_class(label).code)
            similarity = embedding.source.vectors[index] @ vector
            item.setToolTip(f"<p>{escape(label)}: similarity {similarity:.2f}</p>")
            self.neighbour_list.addItem(item)

    def _on_plot_clicked(self, event: Any) -> None:
        if event.inaxes is None or not self._is_active:
            return
        embedding = self.embedding
        screen_points = event.inaxes.transData.transform(embedding.plot)
        distances = np.linalg.norm(screen_points - (event.x, event.y), axis=1)
        point_index = int(distances.argmin())
        if distances[point_index] > _PICK_RADIUS_PX:
            return
        source_index = point_index - len(embedding.plotted_indices)
        if source_index >= 0:
            description = f"A source tile: {embedding.source.labels[source_index]}."
            self._show_similar(embedding.source.vectors[source_index], None, description)
        else:
            position = embedding.get_tile_centre(embedding.plotted_indices[point_index])
            self.select_position(*position)
            self.layers.centre_on_tile(position, embedding.grid)
        self._mark_point(point_index)

    def _on_slide_pressed(self, viewer: Viewer, event: Any) -> Iterator[None]:
        """Select the clicked tile, unless the user drags or a drawing tool is active."""
        press_position, world_position = np.array(event.pos), event.position[-2:]
        is_left_button = event.button == 1
        yield
        while event.type == "mouse_move":
            yield
        is_click = np.linalg.norm(event.pos - press_position) < _MAX_CLICK_DRAG_PX
        mode = getattr(viewer.layers.selection.active, "mode", "pan_zoom")
        if is_left_button and is_click and mode == "pan_zoom" and self._is_active:
            slide_layer = self._context.slide_layers.active_layer
            [position] = convert_world_to_pixels(slide_layer, np.array([world_position]))
            self.select_position(*position)
