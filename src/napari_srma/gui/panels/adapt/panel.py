"""The Adapt dock widget."""

from typing import get_args

from magicgui.widgets import ComboBox, FloatSpinBox
from napari import Viewer
from qtpy.QtWidgets import QCheckBox

from napari_srma.gui.panels.adapt.comparison_controller import ComparisonController
from napari_srma.gui.panels.adapt.comparison_view import ComparisonView
from napari_srma.gui.panels.adapt.controller import AdaptController
from napari_srma.gui.panels.adapt.target_checklist import TargetChecklist
from napari_srma.gui.state.session import EmbeddingRequest
from napari_srma.gui.widgets.controls import (
    AdvancedSection,
    PathEdit,
    PrimaryButton,
    create_button,
    create_mpp_spin_box,
)
from napari_srma.gui.widgets.job_bar import JobBar
from napari_srma.gui.widgets.layout import create_column, create_row
from napari_srma.gui.widgets.lifetime import subscribe
from napari_srma.gui.widgets.model_selector import ModelSelector
from napari_srma.gui.widgets.panel import Panel, create_research_notice, open_panel
from napari_srma.gui.widgets.plot import Plot
from napari_srma.gui.widgets.review_view import CandidateView
from napari_srma.gui.widgets.source_selector import SourceSelector
from napari_srma.models.registry import find_model, load_model_spec
from napari_srma.models.spec import ModelSpec, TimmSpec
from napari_srma.reports.plots import draw_training_curves
from napari_srma.training.sfda.settings import (
    DEFAULT_MINUTES,
    AdaptMethod,
    AdaptSelection,
    AdaptSettings,
)
from napari_srma.training.srma.settings import QUICK_MINUTES

_PLOT_HEIGHT_PX = 150


def _is_adaptable(spec: ModelSpec) -> bool:
    return spec.has_class_scores and not isinstance(spec, TimmSpec)


class AdaptPanel(Panel):
    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__(napari_viewer)
        self.controller = self.own_controller(AdaptController(self.session))
        self.model_selector = ModelSelector(self.session, accepts=_is_adaptable)
        self.target_checklist = TargetChecklist(self.session)
        self.labels_checkbox = QCheckBox("I have labelled source patches")
        self.source_selector = SourceSelector()
        self.source_selector.hide()
        self.minutes_spin_box = FloatSpinBox(value=DEFAULT_MINUTES, min=0.1, max=600, step=0.5)
        self._form = create_column(
            create_row("Model", self.model_selector),
            self.target_checklist,
            self.labels_checkbox,
            self.source_selector,
            create_row("Time budget, minutes", self.minutes_spin_box.native),
            self._create_advanced_section(),
        )
        self.primary_button = PrimaryButton("Adapt", self.start_job)
        self.job_bar = JobBar(self.controller.job)
        self.curve_plot = Plot(_PLOT_HEIGHT_PX)

        self.explore_button = create_button("Embedding", self._request_embedding)
        self.comparison_view = ComparisonView(
            self.context, self.own_controller(ComparisonController(self.session))
        )
        self.candidate_view = CandidateView(self.controller, self.explore_button)
        self._candidate_section = create_column(self.candidate_view, self.comparison_view)
        self.set_content(
            self._form,
            self.primary_button,
            self.job_bar,
            self._candidate_section,
            self.curve_plot,
            create_research_notice(),
        )

        self.labels_checkbox.toggled.connect(self._on_labels_toggled)
        self.source_selector.directory_edit.changed.connect(self._refresh_widgets)
        self.target_checklist.changed.connect(self._refresh_widgets)
        self.tab_visibility_changed.connect(self.comparison_view.set_tab_visible)
        subscribe(self._refresh_widgets, self.controller.changed)
        subscribe(self._refresh_curve, self.controller.curve_changed)
        subscribe(self._refresh_candidate, self.controller.candidate_changed)
        self._refresh_widgets()

    def start_job(self) -> None:
        options = {
            "minutes": self.minutes_spin_box.value,
            "method": self.method_selector.value,
            "select": self.criterion_selector.value,
            "valid": self.validation_edit.path,
            "mpp": self.mpp_spin_box.value or None,
        }
        self.controller.start_job(
            model=self.model_selector.model,
            targets=self.target_checklist.checked_targets,
            options=options,
            source=self.source_selector.source if self.labels_checkbox.isChecked() else None,
        )

    def _create_advanced_section(self) -> AdvancedSection:
        get_help = AdaptSettings.get_help
        self.method_selector = ComboBox(
            label="Method", choices=get_args(AdaptMethod), tooltip=get_help("method")
        )
        self.criterion_selector = ComboBox(
            label="Choose by", choices=get_args(AdaptSelection), tooltip=get_help("select")
        )
        self.validation_edit = PathEdit(label="Labelled folder", tooltip=get_help("valid"))
        self.mpp_spin_box = create_mpp_spin_box("from the files", get_help("mpp"))
        return AdvancedSection(
            self.method_selector, self.criterion_selector, self.validation_edit, self.mpp_spin_box
        )

    def _on_labels_toggled(self, has_labels: bool) -> None:
        self.source_selector.setVisible(has_labels)
        self.minutes_spin_box.value = QUICK_MINUTES if has_labels else DEFAULT_MINUTES
        for widget in (self.method_selector, self.criterion_selector, self.validation_edit):
            widget.enabled = not has_labels
        self._refresh_widgets()

    def _get_disabled_reason(self) -> str | None:
        if self.controller.job.is_busy:
            return "Adapting…"
        if self.labels_checkbox.isChecked() and self.source_selector.source is None:
            return "Choose the labelled patches first"
        if not self.target_checklist.checked_targets:
            return "Open a slide, or add a folder"
        return None

    def _refresh_widgets(self) -> None:
        has_candidate = self.controller.candidate is not None
        self._candidate_section.setVisible(has_candidate)
        self._form.setHidden(has_candidate)
        self._form.setEnabled(not self.controller.job.is_busy)
        self.primary_button.setHidden(has_candidate)
        self.primary_button.set_disabled_reason(self._get_disabled_reason())

    def _refresh_curve(self) -> None:
        curve = self.controller.curve
        if curve is None:
            self.curve_plot.hide()
            return
        figure = self.curve_plot.reset_figure()
        draw_training_curves(figure, curve.losses, curve.checkpoint_scores, curve.selected_step)

    def _refresh_candidate(self) -> None:
        candidate = self.controller.candidate
        if candidate is None:
            self.comparison_view.set_models(None)
            return
        self.explore_button.setVisible(load_model_spec(candidate.path).segments_tissue)
        with self.comparison_view.job_bar.job.catch_input_errors():
            self.comparison_view.set_models((find_model(candidate.original_model), candidate.path))

    def _request_embedding(self) -> None:
        if candidate := self.controller.candidate:
            open_panel(self.context.viewer, "Explore")
            request = EmbeddingRequest(
                original_model=candidate.original_model,
                adapted_model=candidate.path,
                source=candidate.source,
            )
            self.session.embedding_requested.emit(request)
