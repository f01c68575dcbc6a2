"""The Compare CAMs dock widget."""

from functools import partial

from napari import Viewer

from napari_srma.gui.panels.cams.controller import CamController, find_shared_classes
from napari_srma.gui.panels.cams.model_checklist import ModelChecklist
from napari_srma.gui.panels.cams.view import HeatmapView
from napari_srma.gui.widgets.controls import CompactComboBox, PrimaryButton, create_button
from napari_srma.gui.widgets.job_bar import JobBar
from napari_srma.gui.widgets.layout import create_row
from napari_srma.gui.widgets.lifetime import subscribe
from napari_srma.gui.widgets.panel import Panel, create_research_notice, open_panel
from napari_srma.gui.widgets.region_selector import CURRENT_VIEW, RegionSelector
from napari_srma.gui.widgets.session_selectors import SlideSelector

_DEFAULT_TARGET = "TUM"


class CamPanel(Panel):
    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__(napari_viewer)
        self.controller = self.own_controller(CamController(self.session))
        self.slide_selector = SlideSelector(self.session)
        self.model_checklist = ModelChecklist(self.session)
        self.target_selector = CompactComboBox()
        self.region_selector = RegionSelector(self.context, default=CURRENT_VIEW)
        self.primary_button = PrimaryButton("Compare", self.start_job)
        self.job_bar = JobBar(self.controller.job)
        self.view = HeatmapView(self.context, self.controller)
        self.truth_button = create_button(
            "Add annotations for PxAP…", partial(open_panel, self.context.viewer, "Annotate")
        )
        self.set_content(
            create_row("Slide", self.slide_selector),
            self.model_checklist,
            create_row("Class", self.target_selector),
            create_row("Region", self.region_selector),
            self.primary_button,
            self.job_bar,
            self.view,
            self.view.job_bar,
            JobBar(self.controller.scorer.job),
            self.truth_button,
            create_research_notice(),
        )
        self.model_checklist.changed.connect(self._refresh_targets)
        self.tab_visibility_changed.connect(self.view.set_tab_visible)
        subscribe(self._refresh_widgets, self.controller.changed, self.session.ground_truth_changed)
        self._refresh_targets()

    def start_job(self) -> None:
        with self.controller.job.catch_input_errors():
            self.controller.start_job(
                models=list(self.model_checklist.checked_specs),
                target=self.target_selector.currentData(),
                region=self.region_selector.get_region(),
            )

    def _refresh_widgets(self) -> None:
        specs = list(self.model_checklist.checked_specs.values())
        self.primary_button.set_disabled_reason(self.controller.get_disabled_reason(specs))
        self.truth_button.setVisible(self.session.ground_truth is None)

    def _refresh_targets(self) -> None:
        selector = self.target_selector
        selected_code = selector.currentData()
        selector.clear()
        for tissue_class in find_shared_classes(list(self.model_checklist.checked_specs.values())):
            selector.addItem(tissue_class.name, tissue_class.code)
        index = selector.findData(selected_code or _DEFAULT_TARGET)
        if index < 0:
            index = max(selector.findData(_DEFAULT_TARGET), 0)
        selector.setCurrentIndex(index)
        self._refresh_widgets()
