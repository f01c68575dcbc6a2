"""The Segment dock widget."""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from napari import Viewer
from napari.layers import Labels
from qtpy.QtCore import Signal
from qtpy.QtWidgets import QCheckBox, QSpinBox

from napari_srma.core.errors import InputError
from napari_srma.core.progress import Progress
from napari_srma.gui.layers.camera import get_visible_area
from napari_srma.gui.panels.segment.brush_tools import TOOLS
from napari_srma.gui.panels.segment.controller import SegmentController
from napari_srma.gui.panels.segment.correction_controller import CorrectionController
from napari_srma.gui.panels.segment.preview_layer import PreviewLayer
from napari_srma.gui.panels.segment.resolution_editor import ResolutionEditor
from napari_srma.gui.panels.segment.result_view import ResultView
from napari_srma.gui.widgets.controls import PrimaryButton, StatusLabel, create_button
from napari_srma.gui.widgets.job_bar import JobBar
from napari_srma.gui.widgets.layout import create_row
from napari_srma.gui.widgets.lifetime import subscribe
from napari_srma.gui.widgets.model_selector import ModelSelector
from napari_srma.gui.widgets.panel import Panel, create_research_notice
from napari_srma.gui.widgets.region_selector import RegionSelector
from napari_srma.gui.widgets.session_selectors import SlideSelector
from napari_srma.models.registry import load_model_spec
from napari_srma.workflows.info import describe_system
from napari_srma.workflows.settings import SegmentSettings

_CORRECTIONS_HINT = "This slide has saved corrections. Segment it to get them back."


def _detect_device(progress: Progress) -> dict[str, Any]:
    """Describe the compute device, and do slow first-use work off the main thread."""
    system_info = describe_system()  # Imports torch.
    Labels(np.zeros((2, 2), np.uint8))  # Constructing the first Labels layer takes a second.
    return system_info


class SegmentPanel(Panel):
    device_detected = Signal()

    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__(napari_viewer)
        self.controller = self.own_controller(SegmentController(self.session))
        self._preview_layer = PreviewLayer(self.context, self.controller)
        self._uses_stride = False
        self.slide_selector = SlideSelector(self.session)
        self._slide_row = create_row("Slide", self.slide_selector)
        self.resolution_editor = ResolutionEditor(self.session)
        self.model_selector = ModelSelector(self.session)
        self.stride_spin_box = QSpinBox(minimum=1, toolTip=SegmentSettings.get_help("stride"))
        self._stride_row = create_row("Pixels between patches", self.stride_spin_box)
        self.region_selector = RegionSelector(self.context)
        self.smooth_checkbox = QCheckBox(
            "Smooth", checked=SegmentSettings().smooth, toolTip=SegmentSettings.get_help("smooth")
        )
        self.device_label = StatusLabel("Looking for a GPU…")
        self.corrections_label = StatusLabel()
        self.save_error_label = StatusLabel()
        self.primary_button = PrimaryButton("Segment tissue", self.start_job)
        self.job_bar = JobBar(self.controller.job)
        self.override_button = create_button(
            "Segment it anyway", partial(self.start_job, allow_unsuitable=True)
        )
        self.override_button.setToolTip("The map will be marked for review.")
        self.result_view = ResultView(
            self.context, self.own_controller(CorrectionController(self.session))
        )
        region_row = create_row("Region", self.region_selector)
        region_row.layout().addWidget(self.smooth_checkbox)
        self.set_content(
            self._slide_row,
            self.resolution_editor,
            create_row("Model", self.model_selector),
            self._stride_row,
            region_row,
            self.corrections_label,
            self.primary_button,
            self.job_bar,
            self.override_button,
            self.result_view,
            self.result_view.job_bar,
            self.save_error_label,
            create_row(create_research_notice(), self.device_label),
        )

        self.model_selector.model_changed.connect(self._refresh_stride)
        self.model_selector.model_changed.connect(self.controller.clear_refusal)
        self.tab_visibility_changed.connect(self._on_tab_visibility_changed)
        self._bind_keys()
        subscribe(
            self._refresh_widgets, self.controller.changed, self.session.study_link.error_changed
        )
        subscribe(self.scroll_to_bottom, self.controller.result_added)
        subscribe(
            self._refresh_slide_row, self.session.slides_changed, self.session.results_changed
        )
        self._refresh_stride()
        self._refresh_slide_row()
        self._refresh_widgets()
        self._device_job = self.controller.create_job()
        self._device_job.submit_request(_detect_device, self._show_device)

    def start_job(self, *, allow_unsuitable: bool = False) -> None:
        slide_layer = self.context.slide_layers.active_layer
        if slide_layer is None:
            return
        with self.controller.job.catch_input_errors():
            settings = SegmentSettings(
                model=self.model_selector.model,
                smooth=self.smooth_checkbox.isChecked(),
                stride=self.stride_spin_box.value() if self._uses_stride else None,
                allow_unsuitable=allow_unsuitable,
            )
            region = self.region_selector.get_region()
            view_box = get_visible_area(self.context.viewer, slide_layer).bounds
            self.controller.start_job(settings, region, view_box)

    def _bind_keys(self) -> None:
        brush = self.result_view.tools.brush
        for tool in TOOLS:
            self.bind_tab_key(tool.key, partial(brush.toggle_tool, tool))
        self.bind_tab_key("Esc", brush.release_tool)
        self.bind_tab_key("Ctrl+Z", brush.undo_stroke)
        self.bind_tab_key("[", partial(brush.resize_brush, -1))
        self.bind_tab_key("]", partial(brush.resize_brush, 1))
        self.bind_tab_key("F", self.result_view.display.select_next_mode)

    def _on_tab_visibility_changed(self, is_visible: bool) -> None:
        """Leave the other panels the corrected map, which is what they work on."""
        if not is_visible:
            self.result_view.tools.brush.release_tool()
            self.result_view.display_selector.setCurrentIndex(0)

    def _refresh_widgets(self) -> None:
        self.override_button.setVisible(self.controller.is_refused)
        self.primary_button.set_disabled_reason(self.controller.disabled_reason)
        has_corrections = self.controller.has_unused_corrections
        self.corrections_label.set_message(_CORRECTIONS_HINT if has_corrections else "")
        self.save_error_label.set_message(self.session.study_link.error_message, is_warning=True)

    def _refresh_slide_row(self) -> None:
        """Hide the row if it offers no choice, and the Result row names the slide."""
        self._slide_row.setHidden(len(self.session.slides) == 1 and bool(self.session.results))

    def _refresh_stride(self) -> None:
        self._uses_stride = False
        with suppress(InputError):  # Segmenting reports an unreadable model.
            spec = load_model_spec(self.model_selector.model)
            if spec.is_patch_wise:
                self._uses_stride = True
                self.stride_spin_box.setMaximum(spec.patch_px)
                self.stride_spin_box.setValue(spec.cell_px)
        self._stride_row.setVisible(self._uses_stride)

    def _show_device(self, system_info: dict[str, Any]) -> None:
        self.device_label.setText(f"On the {system_info['device_name']}")
        self.device_label.setToolTip(system_info["gpu"])
        self.device_detected.emit()
