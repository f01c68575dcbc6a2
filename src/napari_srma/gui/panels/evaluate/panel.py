"""The Evaluate dock widget."""

from napari import Viewer
from qtpy.QtWidgets import QCheckBox
from superqt import QCollapsible

from napari_srma.gui.panels.evaluate.class_table import ClassTableEditor
from napari_srma.gui.panels.evaluate.controller import EvaluateController
from napari_srma.gui.panels.evaluate.layers import EvaluateLayers
from napari_srma.gui.panels.evaluate.score_view import ScoreView
from napari_srma.gui.panels.evaluate.truth_selector import TruthSelector
from napari_srma.gui.widgets.controls import CompactComboBox, PrimaryButton
from napari_srma.gui.widgets.job_bar import JobBar
from napari_srma.gui.widgets.layout import create_column, create_row
from napari_srma.gui.widgets.lifetime import subscribe
from napari_srma.gui.widgets.panel import Panel
from napari_srma.gui.widgets.session_selectors import SlideSelector
from napari_srma.workflows.settings import EvaluateSettings


class EvaluatePanel(Panel):
    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__(napari_viewer)
        self.controller = self.own_controller(EvaluateController(self.context.annotations))
        self.layers = EvaluateLayers(self.context, self.controller)
        self.score_view: ScoreView | None = None
        """Created with the first scores, since it imports matplotlib."""
        self.slide_selector = SlideSelector(self.session)
        self.job_bar = JobBar(self.controller.job)
        self.load_job_bar = JobBar(self.context.annotation_importer.job)
        self.save_job_bar = JobBar(self.controller.save_job)
        self.truth_selector = TruthSelector(self.context, self.controller)
        self.class_table = ClassTableEditor(self.controller, self.save_job_bar)
        self.negative_checkbox = self._create_checkbox(
            "Unannotated area is negative", "unannotated_negative"
        )
        self.complex_stroma_checkbox = self._create_checkbox(
            "Stroma near tumour is complex", "complex_stroma"
        )
        self.target_selector = CompactComboBox()
        advanced = QCollapsible("Advanced")
        advanced.layout().setContentsMargins(0, 0, 0, 0)
        advanced.addWidget(create_row("PxAP of", self.target_selector))
        advanced.addWidget(self.complex_stroma_checkbox)
        self.primary_button = PrimaryButton("Evaluate", self.controller.start_job)
        self._score_container = create_column()
        self.set_content(
            create_row("Slide", self.slide_selector),
            self.truth_selector,
            self.load_job_bar,
            self.class_table,
            self.negative_checkbox,
            advanced,
            self.primary_button,
            self.job_bar,
            self._score_container,
            self.save_job_bar,
        )

        self.target_selector.activated.connect(self._set_target)
        subscribe(self._refresh_widgets, self.controller.changed)
        subscribe(self._refresh_targets, self.controller.class_table_changed)
        subscribe(self._refresh_scores, self.controller.evaluations_changed)
        self._refresh_targets()
        self._refresh_widgets()

    def _create_checkbox(self, text: str, field_name: str) -> QCheckBox:
        checkbox = QCheckBox(text, toolTip=EvaluateSettings.get_help(field_name))
        controller = self.controller
        checkbox.clicked.connect(lambda value: controller.update_settings(**{field_name: value}))
        return checkbox

    def _set_target(self) -> None:
        self.controller.update_settings(target=self.target_selector.currentData())

    def _refresh_widgets(self) -> None:
        self.primary_button.set_disabled_reason(self.controller.disabled_reason)
        self.negative_checkbox.setChecked(self.controller.settings.unannotated_negative)
        self.complex_stroma_checkbox.setChecked(self.controller.settings.complex_stroma)
        self._score_container.setEnabled(not self.controller.is_outdated)

    def _refresh_targets(self) -> None:
        selector = self.target_selector
        selector.clear()
        for tissue_class in self.controller.classes:
            selector.addItem(tissue_class.name, tissue_class.code)
        selector.setCurrentIndex(selector.findData(self.controller.settings.target))

    def _refresh_scores(self) -> None:
        evaluations = self.controller.evaluations
        if evaluations and self.score_view is None:
            self.score_view = ScoreView(self.save_job_bar)
            self.score_view.errors_selected.connect(self.layers.show_errors)
            self._score_container.layout().addWidget(self.score_view)
        if self.score_view is not None:
            self.score_view.set_evaluations(evaluations)
        if evaluations:
            self.scroll_to_bottom()
