"""Displaying, thresholding and saving the active slide's heatmaps."""

from functools import partial
from itertools import combinations
from pathlib import Path

from qtpy.QtCore import QSignalBlocker, Qt
from qtpy.QtWidgets import QCheckBox, QFileDialog, QWidget
from superqt import QLabeledDoubleSlider
from superqt.utils import qdebounced

from napari_srma.core.heatmap import VERDICT_FIELD_UM
from napari_srma.core.settings import DEFAULT_THRESHOLD
from napari_srma.core.text import sanitise_file_stem
from napari_srma.gui.layers.context import ViewerContext
from napari_srma.gui.layers.overlay_layers import OverlayLayers
from napari_srma.gui.layers.overlays import (
    Overlay,
    create_difference_overlay,
    create_heatmap_overlay,
    threshold_overlay,
)
from napari_srma.gui.panels.cams.controller import CamController
from napari_srma.gui.widgets.controls import CompactComboBox, StatusLabel, create_button
from napari_srma.gui.widgets.dialogs import ask_save_target
from napari_srma.gui.widgets.job_bar import JobBar
from napari_srma.gui.widgets.layout import create_row, set_column_layout
from napari_srma.gui.widgets.lifetime import subscribe
from napari_srma.gui.widgets.table import Table
from napari_srma.io.exports.segmentation import export
from napari_srma.io.results.heatmap_directory import (
    export_comparison,
    export_heatmap,
    save_heatmaps,
)

SIDE_BY_SIDE, ON_THE_SLIDE, HIDDEN = "Side by side", "One, on the slide", "Nothing"
HEATMAP_FILTER, FIGURE_FILTER = "Heatmap (*.ome.tif)", "Figure of all models (*.png)"
_SUFFIX_BY_FILTER = {
    HEATMAP_FILTER: ".ome.tif",
    "Mask (*.ome.tif)": ".ome.tif",
    "Mask (*.png)": ".png",
    "Outlines for QuPath (*.geojson)": ".geojson",
    FIGURE_FILTER: ".png",
}


class HeatmapView(QWidget):
    """Hidden while the active slide has no heatmaps."""

    def __init__(self, context: ViewerContext, controller: CamController) -> None:
        super().__init__()
        self._context = context
        self._controller = controller
        self._heatmap_overlays: list[Overlay] = []
        self._is_tab_visible = True
        self.layers = OverlayLayers(context)
        self.title_label = StatusLabel()
        self.calibration_label = StatusLabel()
        self.table = Table("Model", "Verdict", "Marked", "PxAP")
        self.table.horizontalHeaderItem(1).setToolTip(
            f"From the {VERDICT_FIELD_UM / 1000:g} mm field where the class is likeliest."
        )
        self.table.horizontalHeaderItem(2).setToolTip("The fraction of the tissue in the mask.")
        self.display_selector = CompactComboBox()
        self.display_selector.addItems([SIDE_BY_SIDE, ON_THE_SLIDE, HIDDEN])
        self.difference_selector = CompactComboBox()
        self.difference_selector.setToolTip(
            "Orange where the first model scores higher, blue where the second does."
        )
        self.mask_checkbox = QCheckBox("Mask from")
        self.threshold_slider = QLabeledDoubleSlider(Qt.Orientation.Horizontal)
        self.threshold_slider.setRange(0.01, 1)
        self.threshold_slider.setSingleStep(0.01)  # type: ignore[arg-type]
        self.threshold_slider.setValue(DEFAULT_THRESHOLD)
        mask_row = create_row(self.mask_checkbox, self.threshold_slider)
        mask_row.layout().setStretch(0, 0)
        self.save_button = create_button("Save all…", self._save_all)
        self.export_button = create_button("Export file…", self._export_file)
        self._save_row = create_row(self.save_button, self.export_button)
        # The panel lays this out, so that a failed save is reported even while this view is hidden.
        self.job_bar = JobBar(controller.save_job)
        set_column_layout(
            self,
            self.title_label,
            self.calibration_label,
            self.table,
            mask_row,
            create_row("Show", self.display_selector),
            create_row("Difference", self.difference_selector),
            self._save_row,
        )

        self._debounced_draw = qdebounced(self._draw_layers, 0, parent=self)
        self.display_selector.currentIndexChanged.connect(self._draw_layers)
        self.difference_selector.currentIndexChanged.connect(self._draw_layers)
        self.table.itemSelectionChanged.connect(self._draw_layers)
        self.mask_checkbox.toggled.connect(self._draw_layers)
        self.threshold_slider.valueChanged.connect(self._on_threshold_changed)
        subscribe(self._on_grid_interrupted, self.layers.grid_interrupted)
        subscribe(self._refresh_widgets, controller.heatmaps_changed)
        subscribe(self.reveal_heatmaps, controller.comparison_finished)
        subscribe(self._refresh_table, controller.scorer.changed)
        subscribe(self._refresh_save_row, controller.save_job.busy_changed)
        self.hide()

    @property
    def _threshold(self) -> float:
        return round(self.threshold_slider.value(), 2)

    @property
    def _selected_index(self) -> int:
        return min(max(self.table.currentRow(), 0), len(self._heatmap_overlays) - 1)

    def set_tab_visible(self, is_visible: bool) -> None:
        """Remove the layers while another tab is current."""
        if is_visible != self._is_tab_visible:
            self._is_tab_visible = is_visible
            self._debounced_draw()

    def reveal_heatmaps(self) -> None:
        """Show the heatmaps if they are hidden, and fit the camera to them."""
        if self.display_selector.currentText() == HIDDEN:
            self.display_selector.setCurrentText(SIDE_BY_SIDE)
        self.layers.fit_camera()

    def _refresh_widgets(self) -> None:
        heatmaps = self._controller.heatmaps
        self._heatmap_overlays = [create_heatmap_overlay(heatmap) for heatmap in heatmaps]
        self.setVisible(bool(heatmaps))
        target_names = dict.fromkeys(heatmap.target.name for heatmap in heatmaps)
        self.title_label.setText(", ".join(target_names))
        self.calibration_label.set_message(self._controller.calibration_warning, is_warning=True)
        selector = self.difference_selector
        selected_text = selector.currentText()
        with QSignalBlocker(selector):
            selector.clear()
            selector.addItem("None")
            for pair in combinations(range(len(heatmaps)), 2):
                selector.addItem(" − ".join(heatmaps[index].record.model for index in pair), pair)
            selector.setCurrentText(selected_text)
        self._refresh_table()
        with QSignalBlocker(self.table):
            self.table.selectRow(self._selected_index)
        self._context.registry.run_when_safe(self._draw_layers)

    def _refresh_table(self) -> None:
        with QSignalBlocker(self.table):
            self.table.set_rows(self._controller.format_rows(self._threshold))

    def _refresh_save_row(self) -> None:
        self._save_row.setEnabled(not self._controller.save_job.is_busy)

    def _on_threshold_changed(self) -> None:
        with QSignalBlocker(self.mask_checkbox):
            self.mask_checkbox.setChecked(True)
        self._refresh_table()
        self._draw_layers()

    def _on_grid_interrupted(self) -> None:
        self.display_selector.setCurrentText(HIDDEN)

    def _create_overlays(self) -> list[Overlay]:
        display = self.display_selector.currentText()
        if display == HIDDEN or not self._heatmap_overlays:
            return []
        overlays = self._heatmap_overlays
        if display == ON_THE_SLIDE:
            overlays = [overlays[self._selected_index]]
        threshold = self._threshold if self.mask_checkbox.isChecked() else None
        if threshold is not None:
            overlays = [threshold_overlay(overlay, threshold) for overlay in overlays]
        pair = self.difference_selector.currentData()
        if pair is None:
            return overlays
        first, second = (self._controller.heatmaps[index] for index in pair)
        difference = create_difference_overlay(first, second, threshold)
        return [*overlays, difference] if len(overlays) > 1 else [difference]

    def _draw_layers(self) -> None:
        overlays, slide_layer = self._create_overlays(), self._context.slide_layers.active_layer
        if slide_layer is None or not overlays or not self._is_tab_visible:
            self.layers.clear_layers()
        else:
            self.layers.show_overlays(slide_layer, overlays)

    def _save_all(self) -> None:
        heatmaps, slide = self._controller.heatmaps, self._context.session.slide
        pxaps = self._controller.pxap_by_model
        if parent := QFileDialog.getExistingDirectory(self, "Save the heatmaps in"):
            directory = Path(parent) / sanitise_file_stem(heatmaps[0].record.slide)
            write = partial(
                save_heatmaps, heatmaps, directory, slide, pxaps=pxaps, threshold=self._threshold
            )
            self.job_bar.submit_save(write, directory)

    def _export_file(self) -> None:
        heatmaps, slide = self._controller.heatmaps, self._context.session.slide
        heatmap, threshold = heatmaps[self._selected_index], self._threshold
        pxaps = self._controller.pxap_by_model
        default_name = f"{sanitise_file_stem(heatmap.record.slide)}-{heatmap.record.model}"
        target = ask_save_target(self, "Export", default_name, _SUFFIX_BY_FILTER)
        if target is None or slide is None:
            return
        path, file_filter = target

        def write_output(overwrite: bool) -> None:
            if file_filter == FIGURE_FILTER:
                export_comparison(heatmaps, path, slide, threshold, pxaps, overwrite=overwrite)
            elif file_filter == HEATMAP_FILTER:
                export_heatmap(heatmap, path, overwrite=overwrite)
            else:
                export(heatmap.thresholded(threshold), path, overwrite=overwrite)

        self.job_bar.submit_save(write_output, path)
