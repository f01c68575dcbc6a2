"""The checkpoint file from which a stopped training run resumes."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from napari_srma.core.atomic_write import write_atomically
from napari_srma.core.errors import InputError

_CHECKPOINT_VERSION = 1


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    run_signature: str
    """Identifies the settings and the data, so that another run's state is never resumed."""

    def save_state(self, state: dict[str, Any]) -> None:
        with write_atomically(self.path) as temporary_path, temporary_path.open("wb") as file:
            torch.save({**state, "run": self.run_signature, "version": _CHECKPOINT_VERSION}, file)

    def load_state(self) -> dict[str, Any] | None:
        """Return the saved state, if any. Raises `InputError` if it is corrupt or another run's."""
        if not self.path.exists():
            return None
        mismatch_error = InputError(
            f"{self.path} is not from a run with these settings, this data and this version. "
            "Delete it to start again."
        )
        try:
            state = torch.load(self.path, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
            raise mismatch_error from error
        if (state.get("run"), state.get("version")) != (self.run_signature, _CHECKPOINT_VERSION):
            raise mismatch_error
        return state
