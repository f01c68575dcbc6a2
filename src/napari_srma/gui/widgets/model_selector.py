"""Selecting one model: a bundled one, a registered one, or a file."""

from collections.abc import Callable
from pathlib import Path

from qtpy.QtCore import QSignalBlocker, Signal

from napari_srma.gui.state.session import Session
from napari_srma.gui.widgets.add_model_dialog import AddModelDialog
from napari_srma.gui.widgets.controls import CompactComboBox
from napari_srma.gui.widgets.lifetime import subscribe
from napari_srma.models.registry import list_registered_models
from napari_srma.models.spec import DEFAULT_MODEL, ModelSpec

NO_MODEL = ""


def is_tissue_model(spec: ModelSpec) -> bool:
    return spec.segments_tissue


class ModelSelector(CompactComboBox):
    """Lists the models that `accepts` passes. `none_text` adds a default item for `NO_MODEL`."""

    model_changed = Signal()

    def __init__(
        self,
        session: Session,
        accepts: Callable[[ModelSpec], bool] = is_tissue_model,
        none_text: str | None = None,
    ) -> None:
        super().__init__()
        self.model = NO_MODEL if none_text else DEFAULT_MODEL
        """The selected model's name or path."""
        self._session = session
        self._accepts = accepts
        self.addItem("Add model…")
        if none_text:
            self._add_model_item(none_text, NO_MODEL)
        self._add_catalog_models()
        self.select_model(self.model)
        self.currentIndexChanged.connect(self._on_index_changed)
        subscribe(self._add_catalog_models, session.models.changed)
        subscribe(self._replace_model, session.models.model_replaced)

    def select_model(self, model: str | Path) -> None:
        """Select a model by name or path, adding an item for it if necessary."""
        name_by_path = {path: name for name, path in list_registered_models().items()}
        self.model = name_by_path.get(Path(model), str(model))
        self._add_model_item(Path(self.model).name, self.model)
        with QSignalBlocker(self):
            self.setCurrentIndex(self.findData(self.model))
        self.model_changed.emit()

    def _add_model_item(self, text: str, model: str) -> None:
        if self.findData(model) < 0:
            with QSignalBlocker(self):
                self.insertItem(self.count() - 1, text, model)

    def _add_catalog_models(self) -> None:
        for name, spec in self._session.models.specs.items():
            if self._accepts(spec):
                self._add_model_item(name, name)

    def _replace_model(self, removed_path: Path, replacement: str) -> None:
        if self.model == str(removed_path):
            self.select_model(replacement)
        with QSignalBlocker(self):
            self.removeItem(self.findData(str(removed_path)))

    def _on_index_changed(self) -> None:
        model = self.currentData()
        if model is None:
            AddModelDialog(self, self._session, on_added=self.select_model).open()
            model = self.model
        self.select_model(model)
