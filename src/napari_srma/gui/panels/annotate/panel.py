"""The Annotate dock widget."""

from collections import Counter
from functools import partial
from pathlib import Path

from napari import Viewer
from qtpy.QtCore import QSignalBlocker, Qt
from qtpy.QtWidgets import QInputDialog

from napari_srma.core.text import sanitise_file_stem
from napari_srma.gui.panels.annotate.controller import AnnotateController, Tool
from napari_srma.gui.panels.annotate.mouse_tools import MouseTools
from napari_srma.gui.panels.annotate.tool_bar import KEY_BY_TOOL, ToolBar
from napari_srma.gui.panels.annotate.training_controller import TrainingController
from napari_srma.gui.state.export_filters import list_outline_filters
from napari_srma.gui.widgets.annotation_import import ask_and_import_file, ask_import_mode
from napari_srma.gui.widgets.controls import PrimaryButton, create_button
from napari_srma.gui.widgets.dialogs import ask_save_target
from napari_srma.gui.widgets.job_bar import JobBar
from napari_srma.gui.widgets.layout import create_column, create_row
from napari_srma.gui.widgets.lifetime import subscribe
from napari_srma.gui.widgets.model_selector import ModelSelector
from napari_srma.gui.widgets.panel import Panel
from napari_srma.gui.widgets.review_view import CandidateView
from napari_srma.gui.widgets.table import Table
from napari_srma.io.exports.segmentation import export_annotations
from napari_srma.models.spec import DenseSpec

_CLASS_KEYS = "1234567890"
_MAX_ROW_COUNT = 64


class AnnotatePanel(Panel):
    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__(napari_viewer)
        self.annotations = annotations = self.context.annotations
        self.controller = controller = self.own_controller(AnnotateController(annotations))
        self.training = self.own_controller(TrainingController(self.session))
        self.tools = MouseTools(self.context, controller)
        self.tool_bar = ToolBar(controller)
        self.class_table = Table("Class", "Key", "Regions")
        self.class_table.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.undo_button = create_button("Undo", self.tools.undo_step)
        self.redo_button = create_button("Redo", annotations.redo_edit)
        self.clear_button = create_button("Clear", controller.clear_regions)
        self.import_button = create_button(
            "Import…", partial(ask_and_import_file, self, self.context)
        )
        self.export_button = create_button("Export…", self._export_file)
        self._editor = create_column(
            self.tool_bar,
            self.class_table,
            create_row(self.undo_button, self.redo_button, self.clear_button),
            create_row(
                create_button("Add class…", self._add_class), self.import_button, self.export_button
            ),
            self.tool_bar.options,
        )
        self.import_job_bar = JobBar(self.context.annotation_importer.job)
        self.wand_job_bar = JobBar(controller.job)
        self.save_job_bar = JobBar(controller.save_job)
        self.model_selector = ModelSelector(self.session, lambda spec: isinstance(spec, DenseSpec))
        self.model_selector.setToolTip("The model that the wand uses and that training continues.")
        self.primary_button = PrimaryButton("Train on my annotations", self.start_job)
        self.job_bar = JobBar(self.training.job)
        self.training_view = CandidateView(self.training)
        self.set_content(
            self._editor,
            JobBar(annotations.load_job, shows_progress=False),
            self.wand_job_bar,
            self.import_job_bar,
            self.save_job_bar,
            create_row("Model", self.model_selector),
            self.primary_button,
            self.job_bar,
            self.training_view,
        )

        self._bind_keys()
        self.class_table.itemSelectionChanged.connect(self._on_row_selected)
        self.tool_bar.brush_size_changed.connect(self.tools.update_cursor)
        self.model_selector.model_changed.connect(self._on_model_changed)
        self.tab_visibility_changed.connect(self._on_tab_visibility_changed)
        subscribe(self._refresh_widgets, controller.changed)
        subscribe(self._refresh_training, self.training.changed)
        subscribe(self._follow_map_model, self.session.active_result_changed)
        self._refresh_widgets()
        self._follow_map_model()

    def start_job(self) -> None:
        self.training.start_job(self.model_selector.model)

    def import_file(self, path: Path) -> None:
        """Import `path` once the slides that were dropped together with it are open."""
        importer, choose_mode = self.context.annotation_importer, partial(ask_import_mode, self)
        self.session.scheduler.post_callback(partial(importer.import_file, path, choose_mode))

    def _bind_keys(self) -> None:
        for index, key in enumerate(_CLASS_KEYS):
            self.bind_tab_key(key, partial(self.controller.select_class, index))
        for tool, key in KEY_BY_TOOL.items():
            self.bind_tab_key(key, self.tool_bar.buttons[tool].click)
        for key, callback in {
            "Ctrl+Z": self.tools.undo_step,
            "Ctrl+Shift+Z": self.annotations.redo_edit,
            "Return": self.tools.finish_polygon,
            "Enter": self.tools.finish_polygon,
            "Escape": self.tools.cancel_draft,
            "Backspace": self.tools.remove_vertex,
        }.items():
            self.bind_tab_key(key, callback)

    def _on_tab_visibility_changed(self, is_visible: bool) -> None:
        if not is_visible:
            self.controller.select_tool(Tool.MOVE)

    def _on_model_changed(self) -> None:
        self.controller.model = self.model_selector.model

    def _follow_map_model(self) -> None:
        result = self.session.active_result
        name = result.uncalibrated.record.model if result else ""
        if isinstance(self.session.models.specs.get(name), DenseSpec):
            self.model_selector.select_model(name)

    def _on_row_selected(self) -> None:
        if rows := self.class_table.selectionModel().selectedRows():
            self.controller.select_class(rows[0].row())

    def _add_class(self) -> None:
        name, is_accepted = QInputDialog.getText(self, "Add class", "Name")
        if is_accepted:
            self.controller.add_class(name)

    def _refresh_widgets(self) -> None:
        annotations, controller = self.annotations, self.controller
        self._editor.setEnabled(annotations.is_editable)
        self.undo_button.setEnabled(annotations.can_undo)
        self.redo_button.setEnabled(annotations.can_redo)
        for button in (self.clear_button, self.export_button):
            button.setEnabled(bool(annotations.regions))
        classes, class_by_name = controller.classes[:_MAX_ROW_COUNT], controller.class_by_name
        counts = Counter(class_by_name[region.name].code for region in annotations.regions)
        rows = [
            [each.name, _CLASS_KEYS[index : index + 1], str(counts[each.code] or "")]
            for index, each in enumerate(classes)
        ]
        with QSignalBlocker(self.class_table):
            self.class_table.set_rows(rows)
            self.class_table.set_row_colours(classes)
            self.class_table.selectRow(controller.classes.index(controller.selected_class))

    def _refresh_training(self) -> None:
        self.primary_button.set_disabled_reason("Training…" if self.training.job.is_busy else None)
        self.scroll_to_bottom()

    def _export_file(self) -> None:
        slide, annotations = self.session.slide, self.annotations
        assert slide is not None
        write = partial(export_annotations, annotations.annotations, classes=annotations.classes)
        filters = list_outline_filters(slide.frame, {"Annotations for QuPath": {}})
        target = ask_save_target(
            self, "Export", sanitise_file_stem(slide.name), dict.fromkeys(filters, ".geojson")
        )
        if target is not None:
            options = filters[target.file_filter]
            self.save_job_bar.submit_save(
                partial(write, target.path, slide.frame, **options), target.path
            )
