"""The models that panels offer by name."""

from pathlib import Path

from psygnal import Signal

from napari_srma.models.registry import keep_model, read_registered_specs


class ModelCatalog:
    """The bundled and registered models."""

    changed = Signal()
    model_replaced = Signal(Path, str)
    """A temporary model file, and the path of its registered copy or "" if it was discarded."""

    def __init__(self) -> None:
        self.specs = read_registered_specs()

    def reload_models(self) -> None:
        """Scan the user's model directory again."""
        specs = read_registered_specs()
        if specs.keys() != self.specs.keys():
            self.specs = specs
            self.changed.emit()

    def register_model(self, model_path: Path, name: str) -> Path:
        """Copy `model_path` into the user's model directory as `name`, and return the copy."""
        registered_path = keep_model(model_path, name)
        self.reload_models()
        return registered_path
