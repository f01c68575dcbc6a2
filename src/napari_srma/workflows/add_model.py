"""Importing an external model into the registry."""

import re
from pathlib import Path

from napari_srma.core.errors import InputError
from napari_srma.models.registry import find_unused_name, get_registry_path
from napari_srma.models.serialization import load_model, save_model

_MAX_STEM_LENGTH = 70


def add_model(model: str | Path, name: str | None = None, *, mpp: float | None = None) -> Path:
    """Convert an external model to one float32 model file, and register it by name.

    Args:
        model: An SRMA or SRA checkpoint, a timm or WSInfer directory, or `hf-hub:owner/name`.
        name: The name that panels and commands find it by. None derives an unused one.
        mpp: The µm per pixel that it was trained at. Required unless the model says.

    Returns:
        The path of the registered file.

    Raises:
        InputError: The model is invalid, its resolution is unknown, or `name` is invalid or in use.
    """
    loaded_model = load_model(model)
    spec = loaded_model.spec.with_overrides(mpp, stride_px=None)
    if spec.mpp is None:
        raise InputError(
            f"{loaded_model.name} does not say what resolution it was trained at. "
            "Give its µm per pixel."
        )
    if not name:
        stem = re.sub(r"[^\w .+-]+", "-", loaded_model.name)[:_MAX_STEM_LENGTH].strip(" .+-")
        name = find_unused_name(stem or "model")
    path = get_registry_path(name)
    save_model(spec, loaded_model.network, path, loaded_model.atlas, full_precision=True)
    return path
