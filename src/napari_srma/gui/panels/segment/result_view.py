"""Viewing, correcting and saving the active result."""

from functools import partial
from pathlib import Path

import numpy as np
from qtpy.QtWidgets import QFileDialog, QWidget
from superqt.utils import qdebounced

from napari_srma.core.text import sanitise_file_stem
from napari_srma.gui.layers.context import ViewerContext
from napari_srma.gui.panels.segment.correction_controller import CorrectionController
from napari_srma.gui.panels.segment.correction_tools import CorrectionTools
from napari_srma.gui.panels.segment.display_controls import DisplayControls
from napari_srma.gui.panels.segment.legend import HOVER_HINT, Legend, describe_map_pixel
from napari_srma.gui.panels.segment.quality_view import QualityView
from napari_srma.gui.state.export_filters import list_outline_filters
from napari_srma.gui.widgets.controls import StatusLabel, create_button
from napari_srma.gui.widgets.dialogs import ask_save_target
from napari_srma.gui.widgets.job_bar import JobBar
from napari_srma.gui.widgets.layout import create_row, set_column_layout
from napari_srma.gui.widgets.lifetime import subscribe
from napari_srma.gui.widgets.session_selectors import ResultSelector
from napari_srma.io.exports.segmentation import export
from napari_srma.workflows.save import save_result

_LEGEND_DELAY_MS = 150
_SUFFIX_BY_FILTER = {
    "Mask (*.ome.tif)": ".ome.tif",
    "Mask (*.png)": ".png",
    "Areas (*.csv)": ".csv",
}


class ResultView(QWidget):
    """Hidden while the active slide has no result."""

    def __init__(self, context: ViewerContext, controller: CorrectionController) -> None:
        super().__init__()
        self._context = context
        self._session = session = context.session
        self._controller = controller
        self.result_selector = ResultSelector(session)
        self.display = DisplayControls(context)
        self.display_selector = self.display.content_selector
        self.legend = Legend(context.result_layers)
        self.calibration_label = StatusLabel()
        self.hover_label = StatusLabel(HOVER_HINT)
        self.tools = CorrectionTools(context, controller, show_map=self.display.show_map)
        self.quality_view = QualityView(controller, self.tools.brush.put_back_artefacts)
        self.save_button = create_button("Save result…", self._save_result)
        self.export_button = create_button("Export file…", self._export_file)
        self._save_row = create_row(self.save_button, self.export_button)
        # The panel lays this out, so that a failed save is reported even while this view is hidden.
        self.job_bar = JobBar(
            controller.create_job(clear_status_on=[session.active_result_changed])
        )
        set_column_layout(
            self,
            create_row("Result", self.result_selector),
            self.quality_view,
            self.display,
            self.legend,
            self.calibration_label,
            self.hover_label,
            self.tools,
            self._save_row,
        )

        self._debounced_legend = qdebounced(self._refresh_legend, _LEGEND_DELAY_MS, parent=self)
        self.result_selector.activated.connect(self.display.show_content)
        self.legend.cellClicked.connect(self._select_class)
        context.viewer.cursor.events.position.connect(self._refresh_hover_label)
        subscribe(self._refresh_widgets, session.active_result_changed, session.result_replaced)
        subscribe(self._refresh_legend, session.resolution_changed)
        subscribe(self._schedule_legend_refresh, session.result_edited)
        subscribe(self._refresh_save_row, self.job_bar.job.busy_changed)
        self._refresh_widgets()

    def _refresh_widgets(self) -> None:
        self.hover_label.setText(HOVER_HINT)
        self._refresh_legend()
        # Showing it last makes the first layout use the final sizes.
        self.setVisible(self._session.active_result is not None)

    def _schedule_legend_refresh(self) -> None:
        self._debounced_legend()
        self._refresh_hover_label()

    def _refresh_legend(self) -> None:
        result = self._session.active_result
        if result is None:
            self.legend.set_rows([])
            return
        self.legend.show_segmentation(result.segmentation)
        self.quality_view.refresh_widgets()
        self.calibration_label.set_message(result.calibration_warning, is_warning=True)

    def _refresh_save_row(self) -> None:
        self._save_row.setEnabled(not self.job_bar.job.is_busy)

    def _refresh_hover_label(self) -> None:
        layer = self._context.result_layers.active_map_layer
        if layer is not None:
            position = layer.world_to_data(self._context.viewer.cursor.position)
            row, column = np.rint(position).astype(int)
            segmentation = self._controller.result.uncalibrated
            self.hover_label.setText(describe_map_pixel(segmentation, row, column))

    def _select_class(self, row_index: int) -> None:
        self.tools.brush.select_class(row_index + 1)

    def _save_result(self) -> None:
        result = self._controller.result
        default_parent = str(result.directory.parent) if result.directory else ""
        parent = QFileDialog.getExistingDirectory(self, "Save the result in", default_parent)
        if not parent:
            return
        directory = Path(parent) / sanitise_file_stem(result.uncalibrated.record.slide)
        if result.directory and Path(parent).resolve() == result.directory.parent.resolve():
            directory = result.directory
        with self.job_bar.job.catch_input_errors():
            write = partial(save_result, result.create_snapshot(), directory, result.slide)
            self.job_bar.submit_save(write, directory)

    def _export_file(self) -> None:
        result = self._controller.result
        record = result.uncalibrated.record
        options_by_filter = list_outline_filters(record)
        suffix_by_filter = dict.fromkeys(options_by_filter, ".geojson") | _SUFFIX_BY_FILTER
        target = ask_save_target(self, "Export", sanitise_file_stem(record.slide), suffix_by_filter)
        if target is None:
            return
        options = options_by_filter.get(target.file_filter, {})
        with self.job_bar.job.catch_input_errors():
            write = partial(export, result.create_snapshot(), target.path, **options)
            self.job_bar.submit_save(write, target.path)
