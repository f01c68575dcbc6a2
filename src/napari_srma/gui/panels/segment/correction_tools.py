"""The buttons that correct a tissue map and teach the model."""

from collections.abc import Callable

from qtpy.QtWidgets import QInputDialog, QWidget

from napari_srma.analysis.uncertainty import UNCERTAINTY_WINDOW_UM
from napari_srma.gui.layers.camera import centre_view
from napari_srma.gui.layers.context import ViewerContext
from napari_srma.gui.panels.segment.brush_tools import PAINT, BrushTools
from napari_srma.gui.panels.segment.correction_controller import CorrectionController
from napari_srma.gui.widgets.controls import create_button
from napari_srma.gui.widgets.dialogs import ask_confirmation
from napari_srma.gui.widgets.job_bar import JobBar
from napari_srma.gui.widgets.layout import create_row, set_column_layout
from napari_srma.gui.widgets.lifetime import subscribe
from napari_srma.gui.widgets.review_view import KeepModelDialog
from napari_srma.models.registry import find_unused_name

_UNCERTAIN_VIEW_UM = 3 * UNCERTAINTY_WINDOW_UM


class CorrectionTools(QWidget):
    """`show_map` switches the display from a probability or the uncertainty to the map."""

    def __init__(
        self, context: ViewerContext, controller: CorrectionController, show_map: Callable[[], None]
    ) -> None:
        super().__init__()
        self.controller = controller
        self._context = context
        self.job_bar = JobBar(controller.job)
        self.learn_job_bar = JobBar(controller.learn_job)
        self.brush = BrushTools(context, show_map)
        self.class_button = create_button("New class…", self._ask_class_name)
        self.clear_button = create_button("Clear…", self._confirm_clear)
        self.clear_button.setToolTip("Remove all corrections of this slide.")
        self.uncertain_button = create_button("Next uncertain area", controller.find_uncertain_area)
        self.learn_button = create_button("Learn from my corrections", controller.learn_corrections)
        self.keep_button = create_button("Keep as a model…", self._ask_model_name)
        self.restore_button = create_button(
            "Restore my saved corrections", controller.restore_corrections
        )
        self._learning_row = create_row(self.learn_button, self.keep_button)
        set_column_layout(
            self,
            self.restore_button,
            self.brush,
            create_row(self.class_button, self.clear_button, self.uncertain_button),
            self._learning_row,
            self.job_bar,
            self.learn_job_bar,
        )
        subscribe(self._refresh_widgets, controller.changed)
        subscribe(self._show_uncertain_area, controller.uncertain_position_selected)
        self._refresh_widgets()

    def add_class(self, name: str) -> None:
        """Add the class `name`, and select the brush with it."""
        with self.controller.job.catch_input_errors():
            self.brush.select_class(self.controller.add_class(name))
            self.brush.select_tool(PAINT)

    def _refresh_widgets(self) -> None:
        result = self._context.session.active_result
        if result is None:
            return
        self.restore_button.setVisible(self.controller.can_restore)
        self.keep_button.setVisible(result.taught_model is not None)
        self.learn_button.setHidden(result.is_heatmap_mask)
        self.class_button.setHidden(result.is_heatmap_mask)
        self._learning_row.setEnabled(not self.controller.learn_job.is_busy)

    def _show_uncertain_area(self, position: tuple[float, float]) -> None:
        layer = self._context.result_layers.active_map_layer
        grid = self.controller.result.segmentation.labels.grid
        centre_view(self._context.viewer, layer, grid, position, span_um=_UNCERTAIN_VIEW_UM)

    def _ask_class_name(self) -> None:
        result = self.controller.result
        name, is_accepted = QInputDialog.getText(self, "New class", "Its name")
        if is_accepted and name.strip():
            self._context.session.activate_result(result)
            self.add_class(name.strip())

    def _confirm_clear(self) -> None:
        result = self.controller.result
        if ask_confirmation(
            self, "Remove all corrections of this slide? They stay in its history."
        ):
            # A job that ended while the dialog was open may have activated another slide.
            self._context.session.activate_result(result)
            self.controller.clear_corrections()

    def _ask_model_name(self) -> None:
        result = self.controller.result
        dialog = KeepModelDialog(
            self, find_unused_name(result.uncalibrated.record.model), self.controller.read_review()
        )
        if dialog.exec():
            self._context.session.activate_result(result)
            with self.controller.learn_job.catch_input_errors():
                self.controller.register_model(
                    dialog.name_edit.text().strip(),
                    keep_anyway=dialog.keep_anyway_checkbox.isChecked(),
                )
        dialog.deleteLater()
