"""Adding a napari-srma model file, or importing an external patch classifier."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QDialog, QDoubleSpinBox, QFileDialog, QLineEdit, QWidget

from napari_srma.core.progress import Progress
from napari_srma.gui.state.jobs import JobRunner
from napari_srma.gui.state.session import Session
from napari_srma.gui.widgets.controls import PrimaryButton, StatusLabel, create_button
from napari_srma.gui.widgets.job_bar import JobBar
from napari_srma.gui.widgets.layout import create_row, set_column_layout
from napari_srma.gui.widgets.lifetime import close_with_widget, subscribe
from napari_srma.models import external
from napari_srma.models.registry import find_model, load_model_spec

_FILE_FILTER = "Models (*.safetensors *.pth *.pt *.bin config.json)"
_DESCRIPTION = (
    "A napari-srma model file, a published SRMA or SRA classifier (.pth), a timm classifier's "
    f"folder, or one on the Hugging Face Hub as {external.HUB_PREFIX}owner/name. "
    "Only weights are loaded, never code."
)


def _import_model(model: str, mpp: float | None, progress: Progress) -> Path:
    """Convert and register an external model, or validate a native file. Return its path."""
    from napari_srma.workflows.add_model import add_model

    progress.start_stage("Fetching the model")
    path = find_model(model)
    if external.locate_model(path):
        progress.advance()
        return add_model(path, mpp=mpp)
    load_model_spec(path)
    return path


class AddModelDialog(QDialog):
    def __init__(self, parent: QWidget, session: Session, on_added: Callable[[Path], None]) -> None:
        super().__init__(parent)
        self.setWindowTitle("Add model")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.setMinimumWidth(440)
        self._session = session
        self._on_added = on_added
        self._job = JobRunner(session.scheduler)
        self.model_edit = QLineEdit()
        self.mpp_spin_box = QDoubleSpinBox()
        self.mpp_spin_box.setDecimals(3)
        self.mpp_spin_box.setSpecialValueText("the model's own, if it is known")
        self.primary_button = PrimaryButton("Add", self._start_import)
        self.primary_button.setDefault(True)
        self.job_bar = JobBar(self._job)
        set_column_layout(
            self,
            StatusLabel(_DESCRIPTION),
            create_row("Model", self.model_edit),
            create_row(
                create_button("Choose a file…", self._ask_file),
                create_button("Choose a folder…", self._ask_directory),
            ),
            create_row("Trained at µm per pixel", self.mpp_spin_box),
            self.primary_button,
            self.job_bar,
            margin=10,
        )
        self.model_edit.textChanged.connect(self._refresh_widgets)
        subscribe(self._refresh_widgets, self._job.busy_changed)
        close_with_widget(self, self._job)
        self._refresh_widgets()

    def _refresh_widgets(self) -> None:
        reason = None
        if self._job.is_busy:
            reason = "Adding…"
        elif not self.model_edit.text().strip():
            reason = "Choose a model first"
        self.primary_button.set_disabled_reason(reason)

    def _ask_file(self) -> None:
        path, _ = QFileDialog.getOpenFileName(self, "Model", filter=_FILE_FILTER)
        if path:
            self.model_edit.setText(path)

    def _ask_directory(self) -> None:
        if directory := QFileDialog.getExistingDirectory(self, "Model"):
            self.model_edit.setText(directory)

    def _start_import(self) -> None:
        model, mpp = self.model_edit.text().strip(), self.mpp_spin_box.value() or None
        self._job.submit_request(partial(_import_model, model, mpp), self._accept_model)

    def _accept_model(self, path: Path) -> None:
        self._session.models.reload_models()
        self._on_added(path)
        self.accept()
