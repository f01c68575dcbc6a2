"""Importing a file or napari layers into the annotations, which are the ground truth."""

from functools import partial

from napari.layers import Labels, Layer, Shapes
from qtpy.QtWidgets import QMenu, QPushButton, QWidget

from napari_srma.core.slide_frame import CoordinateOrigin
from napari_srma.gui.layers.context import ViewerContext
from napari_srma.gui.layers.result_layers import get_result_tag
from napari_srma.gui.panels.evaluate.controller import EvaluateController
from napari_srma.gui.panels.evaluate.layer_truth import read_layer_truth
from napari_srma.gui.widgets.annotation_import import ask_and_import_file, ask_import_mode
from napari_srma.gui.widgets.controls import CompactComboBox, StatusLabel, create_button
from napari_srma.gui.widgets.layout import create_row, set_column_layout
from napari_srma.gui.widgets.lifetime import subscribe
from napari_srma.workflows.settings import EvaluateSettings

_ORIGIN_BY_TEXT = {
    "As the format has it": None,
    "Scanned area (QuPath, HALO)": CoordinateOrigin.SCAN,
    "Whole frame (ASAP, ImageScope)": CoordinateOrigin.SLIDE,
}


class TruthSelector(QWidget):
    def __init__(self, context: ViewerContext, controller: EvaluateController) -> None:
        super().__init__()
        self._context = context
        self._controller = controller
        self.load_button = create_button(
            "Load ground truth…", partial(ask_and_import_file, self, context)
        )
        self.layer_menu = QMenu(self)
        self.layer_button = QPushButton("Use a layer")
        self.layer_button.setMenu(self.layer_menu)
        self.source_label = StatusLabel()
        self.origin_selector = CompactComboBox()
        self.origin_selector.addItems(list(_ORIGIN_BY_TEXT))
        self.origin_selector.setToolTip(EvaluateSettings.get_help("origin"))
        self._origin_row = create_row("Origin", self.origin_selector)
        set_column_layout(
            self,
            create_row(self.load_button, self.layer_button),
            self.source_label,
            self._origin_row,
        )
        self.layer_menu.aboutToShow.connect(self._populate_layer_menu)
        self.origin_selector.currentTextChanged.connect(self._set_origin)
        subscribe(self._refresh_widgets, controller.changed)
        self._refresh_widgets()

    def use_layers(self, layers: list[Layer]) -> None:
        """Copy `layers` into the annotations, and hide them, since later edits are not followed."""
        importer = self._context.annotation_importer
        with importer.job.catch_input_errors():
            truth = read_layer_truth(layers, self._context.slide_layers.active_layer)
            importer.import_truth(lambda: truth, partial(ask_import_mode, self))
            for layer in layers:
                if not get_result_tag(layer):
                    layer.visible = False

    def _refresh_widgets(self) -> None:
        slide, region_count = self._context.session.slide, len(self._context.annotations.regions)
        self.setEnabled(slide is not None)
        self._origin_row.setVisible(slide is not None and any(slide.frame.scan_offset))
        self.source_label.set_message(
            f"Truth: the slide's annotations ({region_count})." if region_count else ""
        )

    def _set_origin(self, text: str) -> None:
        self._controller.update_settings(origin=_ORIGIN_BY_TEXT[text])
        self._context.annotation_importer.repeat_import()

    def _populate_layer_menu(self) -> None:
        candidates = [
            layer
            for layer in self._context.viewer.layers
            if isinstance(layer, Shapes | Labels)
            and layer.ndim == 2
            and not self._context.registry.is_overlay(layer)
        ]
        layers_by_text = {layer.name.replace("&", "&&"): [layer] for layer in candidates}
        shapes_layers = [layer for layer in candidates if isinstance(layer, Shapes)]
        if len(shapes_layers) > 1:
            layers_by_text["All Shapes layers, one class each"] = shapes_layers
        self.layer_menu.clear()
        for text, layers in layers_by_text.items():
            action = self.layer_menu.addAction(text)
            action.triggered.connect(lambda *_, layers=layers: self.use_layers(layers))
        if not layers_by_text:
            self.layer_menu.addAction("Draw a Shapes or Labels layer first").setEnabled(False)
