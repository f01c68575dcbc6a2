"""The Cohort dock widget."""

from typing import Any

from magicgui.types import FileDialogMode
from magicgui.widgets import CheckBox, LineEdit
from napari import Viewer
from qtpy.QtWidgets import QCheckBox

from napari_srma.gui.panels.cohort.controller import FORM_STATE_KEY, CohortController
from napari_srma.gui.widgets.controls import (
    AdvancedSection,
    PathEdit,
    PrimaryButton,
    StatusLabel,
    create_mpp_spin_box,
)
from napari_srma.gui.widgets.job_bar import JobBar
from napari_srma.gui.widgets.layout import create_column, create_row
from napari_srma.gui.widgets.lifetime import subscribe
from napari_srma.gui.widgets.model_selector import NO_MODEL, ModelSelector
from napari_srma.gui.widgets.panel import Panel, create_research_notice, open_slide_list
from napari_srma.io.annotations.class_table import read_class_table

_REVIEW_HINT = "You can review the finished slides in the list while the rest are segmented."


class CohortPanel(Panel):
    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__(napari_viewer)
        self.controller = self.own_controller(
            CohortController(self.session, self.context.slide_list)
        )
        self.slides_edit = PathEdit(
            tooltip="A folder of slides to add to the study, with its subfolders."
        )
        self.output_edit = PathEdit(tooltip="The study's folder. Each slide gets a folder in here.")
        self.truth_edit = PathEdit(
            tooltip="Optional: annotations or masks, named as the slides are."
        )
        self.model_selector = ModelSelector(self.session)
        self.heatmap_selector = ModelSelector(self.session, lambda spec: True, none_text="None")
        self.measure_checkbox = QCheckBox("Measure, and write a report for each", checked=True)
        self._form = create_column(
            create_row("Slides", self.slides_edit.native),
            create_row("Results", self.output_edit.native),
            create_row("Model", self.model_selector),
            create_row("Heatmap", self.heatmap_selector),
            create_row("Ground truth", self.truth_edit.native),
            self.measure_checkbox,
            self._create_advanced_section(),
        )
        self.primary_button = PrimaryButton("Run cohort", self.start_job)
        self.job_bar = JobBar(self.controller.job)
        self.hint_label = StatusLabel()
        self.set_content(
            self._form,
            self.primary_button,
            self.job_bar,
            self.hint_label,
            create_research_notice(),
        )

        self.slides_edit.changed.connect(self._refresh_widgets)
        self.output_edit.changed.connect(self._refresh_widgets)
        subscribe(
            self._refresh_widgets, self.controller.changed, self.context.slide_list.rows_changed
        )
        subscribe(self._show_study, self.context.slide_list.rows_reset)
        self._show_study()

    def start_job(self) -> None:
        if self.output_edit.path is None:
            return
        open_slide_list(self.context.viewer)
        class_table_path, heatmap_model = self.class_table_edit.path, self.heatmap_selector.model
        with self.controller.job.catch_input_errors():
            scoring = {
                "matches": read_class_table(class_table_path) if class_table_path else {},
                "unannotated_negative": self.negative_checkbox.value,
            }
            self.controller.start_job(
                self.slides_edit.path,
                self.output_edit.path,
                self._get_form_values(),
                model=self.model_selector.model,
                mpp=self.mpp_spin_box.value or None,
                measure=self.measure_checkbox.isChecked(),
                heatmaps=[] if heatmap_model == NO_MODEL else [heatmap_model],
                truth=self.truth_edit.path,
                scoring=scoring,
                overwrite=self.overwrite_checkbox.value,
                scheduler=self.scheduler_edit.value.strip() or None,
            )

    def _create_advanced_section(self) -> AdvancedSection:
        self.overwrite_checkbox = CheckBox(
            text="Replace different results", tooltip="Corrections stay."
        )
        self.mpp_spin_box = create_mpp_spin_box("from the files")
        self.class_table_edit = PathEdit(
            FileDialogMode.EXISTING_FILE,
            label="Class table",
            filter="*.json",
            tooltip="Saved in Evaluate.",
        )
        self.negative_checkbox = CheckBox(text="Unannotated is negative")
        self.scheduler_edit = LineEdit(label="dask scheduler", tooltip="Empty: this computer.")
        return AdvancedSection(
            self.overwrite_checkbox,
            self.mpp_spin_box,
            self.class_table_edit,
            self.negative_checkbox,
            self.scheduler_edit,
        )

    def _get_disabled_reason(self) -> str | None:
        if self.controller.job.is_busy:
            return "Running…"
        study = self.session.study_link.named_study
        has_slides = (
            study and self.context.slide_list.rows and study.directory == self.output_edit.path
        )
        if self.slides_edit.path is None and not has_slides:
            return "Choose the slides first"
        if self.output_edit.path is None:
            return "Choose where the results go"
        return None

    def _refresh_widgets(self) -> None:
        self._form.setEnabled(not self.controller.job.is_busy)
        self.primary_button.set_disabled_reason(self._get_disabled_reason())
        self.hint_label.set_message(_REVIEW_HINT if self.controller.job.is_busy else "")

    def _get_path_edits(self) -> dict[str, PathEdit]:
        return {
            "slides": self.slides_edit,
            "truth": self.truth_edit,
            "classes": self.class_table_edit,
        }

    def _get_form_values(self) -> dict[str, Any]:
        """Return what a later run should repeat. Replacing results is a choice for one run."""
        paths = {name: edit.path for name, edit in self._get_path_edits().items()}
        return {name: str(path.absolute()) if path else "" for name, path in paths.items()} | {
            "model": self.model_selector.model,
            "heatmap": self.heatmap_selector.model,
            "measure": self.measure_checkbox.isChecked(),
            "mpp": self.mpp_spin_box.value,
            "unannotated_negative": self.negative_checkbox.value,
        }

    def _show_study(self) -> None:
        """Fill the form with the open study's directory, and the settings of its last run."""
        if self.controller.study_directory is not None:  # The form started this study's run.
            return
        study = self.session.study_link.named_study
        values = self.context.slide_list.get_state(FORM_STATE_KEY, {})
        self.output_edit.line_edit.value = str(study.directory) if study else ""
        for name, edit in self._get_path_edits().items():
            edit.line_edit.value = values.get(name, "")
        if self.slides_edit.path and not self.slides_edit.path.exists():  # The slides have moved.
            self.slides_edit.line_edit.value = ""
        self.model_selector.select_model(values.get("model", self.model_selector.model))
        self.heatmap_selector.select_model(values.get("heatmap", NO_MODEL))
        self.measure_checkbox.setChecked(values.get("measure", True))
        self.mpp_spin_box.value = values.get("mpp", 0)
        self.negative_checkbox.value = values.get("unannotated_negative", False)
        self._refresh_widgets()
