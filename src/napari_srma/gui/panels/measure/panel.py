"""The Measure dock widget."""

from dataclasses import replace
from functools import partial
from typing import Any

from magicgui.widgets import CheckBox, FloatSpinBox
from napari import Viewer
from qtpy.compat import isalive
from qtpy.QtOpenGLWidgets import QOpenGLWidget

from napari_srma.analysis.measurement.formatting import get_named_fields
from napari_srma.analysis.measurement.settings import MeasureSettings
from napari_srma.gui.layers.camera import centre_view, get_view_centre
from napari_srma.gui.panels.measure.controller import MeasureController
from napari_srma.gui.panels.measure.layers import BED, DISSECTION, FIELD, REGIONS, MeasureLayers
from napari_srma.gui.panels.measure.report_dialog import save_report
from napari_srma.gui.panels.measure.ruler_tool import RulerTool
from napari_srma.gui.panels.measure.ruler_view import RulerView
from napari_srma.gui.panels.measure.view import MeasurementView
from napari_srma.gui.state.entries import ResultEntry
from napari_srma.gui.widgets.controls import (
    AdvancedSection,
    PrimaryButton,
    StatusLabel,
    create_button,
)
from napari_srma.gui.widgets.job_bar import JobBar
from napari_srma.gui.widgets.keys import bind_key
from napari_srma.gui.widgets.layout import create_column, create_row
from napari_srma.gui.widgets.lifetime import subscribe
from napari_srma.gui.widgets.panel import Panel, create_research_notice
from napari_srma.gui.widgets.session_selectors import ResultSelector

_VIEW_UM_PER_FIELD_MM = 1500
_ZONE_HINT = "Drag a corner. Delete every outline to restore the automatic one. Esc ends."
_HINT_BY_NAME = {
    FIELD: "Drag the circle. Esc ends.",
    BED: _ZONE_HINT,
    DISSECTION: _ZONE_HINT,
    REGIONS: "Click the corners, and double-click the last. Esc ends.",
}
_SPIN_BOX_OPTIONS: dict[str, dict[str, Any]] = {
    "field_mm": {"label": "Field, mm", "min": 0.2, "max": 10, "step": 0.1},
    "margin_um": {"label": "Margin to each side, µm", "min": 10, "max": 5000, "step": 50},
    "gap_um": {"label": "Largest gap in the bed, µm", "min": 0, "max": 10_000, "step": 100},
    "stroma_high": {"label": "Stroma-high above", "min": 0.01, "max": 0.99, "step": 0.05},
    "least_counted": {"label": "Least tumour and stroma", "min": 0.01, "max": 1, "step": 0.05},
}


def _create_advanced_section() -> AdvancedSection:
    defaults = MeasureSettings()
    spin_boxes = [
        FloatSpinBox(
            name=name,
            value=getattr(defaults, name),
            tooltip=MeasureSettings.get_help(name),
            **options,
        )
        for name, options in _SPIN_BOX_OPTIONS.items()
    ]
    checkbox = CheckBox(name="lymphocytes_are_stroma", text="Lymphocytes count as stroma")
    return AdvancedSection(*spin_boxes, checkbox)


class MeasurePanel(Panel):
    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__(napari_viewer)
        self.controller = self.own_controller(MeasureController(self.session))
        self.controller.connect(self.context.review.map_read_ahead, self.controller.measure_ahead)
        self.layers = MeasureLayers(self.context, self.controller, self._find_canvas)
        self._displayed_result: ResultEntry | None = None
        self.result_selector = ResultSelector(self.session)
        self.calibration_label = StatusLabel()
        self.primary_button = PrimaryButton("Measure", self.controller.start_job)
        self.job_bar = JobBar(self.controller.job)
        self.save_job_bar = JobBar(self.controller.save_job)
        self.view = MeasurementView()
        self.ruler_tool = RulerTool(self.context, self.controller, self._find_canvas)
        self.ruler_view = RulerView(self.ruler_tool)
        self.edit_buttons = {
            name: create_button(text, partial(self._toggle_editing, name))
            for name, text in {
                FIELD: "Place a field",
                BED: "Edit bed",
                DISSECTION: "Edit dissection",
                REGIONS: "Draw a region",
            }.items()
        }
        for button in self.edit_buttons.values():
            button.setCheckable(True)
        self.hint_label = StatusLabel()
        self.add_button = create_button("Add an outline or a hole", self.layers.add_outline)
        self.reset_button = create_button("Reset outlines", self._reset_outlines)
        self.save_button = create_button("Report…", self._save_report)
        *first_buttons, region_button = self.edit_buttons.values()
        self._tools = create_column(
            create_row(*first_buttons),
            create_row(region_button, self.reset_button, self.save_button),
            self.hint_label,
            self.add_button,
        )
        self.advanced = _create_advanced_section()
        self.set_content(
            create_row("Result", self.result_selector),
            self.calibration_label,
            self.primary_button,
            self._tools,
            self.ruler_view,
            self.save_job_bar,
            self.view,
            self.job_bar,
            self.advanced,
            create_research_notice(),
        )

        self.view.field_table.cellClicked.connect(self._accept_field)
        self.advanced.form.changed.connect(self._apply_options)
        self.tab_visibility_changed.connect(self._on_tab_visibility_changed)
        bind_key(self, "M", partial(self.ruler_tool.toggle_mode, "add_line"))
        self.bind_tab_key("Esc", self._end_tools)
        subscribe(self._refresh_widgets, self.controller.changed, self.layers.editing_changed)
        subscribe(self._show_settings, self.controller.outlines_loaded)
        self._refresh_widgets()

    def _find_canvas(self) -> QOpenGLWidget | None:
        dock = self.parent() if isalive(self) else None
        return dock.parent().centralWidget().findChild(QOpenGLWidget) if dock else None

    def _refresh_widgets(self) -> None:
        result, measurement = self.controller.result, self.controller.measurement
        active_result = self.session.active_result
        warning = active_result.calibration_warning if active_result else ""
        self.calibration_label.set_message(warning, is_warning=True)
        self.primary_button.set_disabled_reason(self.controller.disabled_reason)
        self.primary_button.setVisible(result is None)
        self._tools.setVisible(result is not None)
        self.save_button.setEnabled(not self.controller.save_job.is_busy)
        edited_name = self.layers.edited_name
        for name, button in self.edit_buttons.items():
            button.setChecked(name == edited_name)
        needs_acceptance = result is not None and result.uncalibrated.needs_acceptance
        self.edit_buttons[DISSECTION].setEnabled(not needs_acceptance)
        self.hint_label.set_message(_HINT_BY_NAME.get(edited_name or "", ""))
        self.add_button.setVisible(edited_name in {BED, DISSECTION})
        # Outdated numbers of the same map stay, greyed out, so that the layout does not jump.
        self.view.setEnabled(measurement is not None)
        if measurement is not None or result is not self._displayed_result:
            self._displayed_result = result
            self.view.set_measurement(measurement)

    def _show_settings(self) -> None:
        if self.controller.result is None:  # The form may hold options for the next measurement.
            return
        with self.advanced.form.changed.blocked():
            for widget in self.advanced.form:
                value = getattr(self.controller.outlines.settings, widget.name)
                if isinstance(widget, FloatSpinBox):  # The command line allows a wider range.
                    widget.range = min(widget.min, value), max(widget.max, value)
                widget.value = value

    def _apply_options(self) -> None:
        self.controller.set_options(self.advanced.form.asdict())

    def _on_tab_visibility_changed(self, is_visible: bool) -> None:
        self.controller.set_paused(not is_visible)
        if not is_visible:
            self.layers.stop_editing()

    def _end_tools(self) -> None:
        self.layers.stop_editing()
        self.ruler_tool.end_tool()

    def _toggle_editing(self, name: str) -> None:
        if name == self.layers.edited_name:
            self.layers.stop_editing()
        elif name == FIELD:
            self._add_field()
        else:
            self.layers.start_editing(name)

    def _reset_outlines(self) -> None:
        self.layers.stop_editing()
        self.controller.set_outlines(self.controller.outlines.reset_outlines())

    def _set_field(self, centre: tuple[float, float]) -> None:
        self.controller.set_outlines(replace(self.controller.outlines, field=centre))
        self.layers.start_editing(FIELD)

    def _add_field(self) -> None:
        if result := self.controller.result:
            map_layer = self.context.result_layers.get_map_layer(result)
            grid = result.segmentation.labels.grid
            self._set_field(get_view_centre(self.context.viewer, map_layer, grid))

    def _accept_field(self, row_index: int) -> None:
        if measurement := self.controller.measurement:
            field = list(get_named_fields(measurement.figures).values())[row_index]
            centre_view(
                self.context.viewer,
                self.context.result_layers.active_map_layer,
                measurement.result.labels.grid,
                position=(field.x, field.y),
                span_um=_VIEW_UM_PER_FIELD_MM * field.diameter_mm,
            )
            self._set_field((field.x, field.y))

    def _save_report(self) -> None:
        if measurement := self.controller.measurement:
            save_report(self.save_job_bar, measurement, self.session.slide, self._set_remarks)
        else:
            self.controller.save_job.set_status("Wait for the figures, and then save.")

    def _set_remarks(self, reviewer: str, comment: str) -> None:
        outlines = replace(self.controller.outlines, reviewer=reviewer, comment=comment)
        self.controller.set_outlines(outlines)
