"""A grid of checkboxes, one per model."""

from html import escape
from pathlib import Path

from qtpy.QtCore import Signal
from qtpy.QtWidgets import QCheckBox, QGridLayout, QWidget

from napari_srma.core.text import truncate_text
from napari_srma.gui.state.session import Session
from napari_srma.gui.widgets.add_model_dialog import AddModelDialog
from napari_srma.gui.widgets.controls import create_button
from napari_srma.gui.widgets.lifetime import subscribe
from napari_srma.models.registry import list_bundled_models, list_registered_models
from napari_srma.models.spec import ModelSpec, read_spec

_COLUMN_COUNT = 3
_MAX_NAME_LENGTH = 14


class ModelChecklist(QWidget):
    """Lists all named models. The bundled localisers come first, and start checked."""

    changed = Signal()

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.checkboxes: dict[Path, QCheckBox] = {}
        self._session = session
        self._specs: dict[Path, ModelSpec] = {}
        self._layout = QGridLayout(self)
        self._layout.setContentsMargins(0, 0, 0, 0)
        self.add_button = create_button("Add model…", self._open_dialog)
        for path in list_bundled_models().values():
            if not read_spec(path).segments_tissue:
                self.add_model(path)
        self._add_catalog_models()
        subscribe(self._add_catalog_models, session.models.changed)

    @property
    def checked_specs(self) -> dict[Path, ModelSpec]:
        return {
            path: self._specs[path]
            for path, checkbox in self.checkboxes.items()
            if checkbox.isChecked()
        }

    def add_model(self, path: Path, *, is_checked: bool = True) -> None:
        spec = self._specs[path] = read_spec(path)
        if path not in self.checkboxes:
            checkbox = QCheckBox(truncate_text(path.stem, _MAX_NAME_LENGTH).replace("&", "&&"))
            checkbox.setToolTip(f"<p>{escape(path.stem)}: {spec.cam_method}</p>")
            checkbox.toggled.connect(self.changed)
            self._layout.removeWidget(self.add_button)
            self._layout.addWidget(checkbox, *divmod(len(self.checkboxes), _COLUMN_COUNT))
            self.checkboxes[path] = checkbox
            self._layout.addWidget(self.add_button, *divmod(len(self.checkboxes), _COLUMN_COUNT))
        self.checkboxes[path].setChecked(is_checked)

    def _add_catalog_models(self) -> None:
        for name, path in list_registered_models().items():
            if name in self._session.models.specs and path not in self.checkboxes:
                self.add_model(path, is_checked=False)

    def _open_dialog(self) -> None:
        AddModelDialog(self, self._session, on_added=self.add_model).open()
