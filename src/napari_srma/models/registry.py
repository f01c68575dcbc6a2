"""The model registry: the bundled models and the user's own, each addressed by name."""

import logging
import os
import re
import shutil
from pathlib import Path

from platformdirs import user_data_path

from napari_srma.core.atomic_write import write_atomically
from napari_srma.core.errors import InputError
from napari_srma.models import external
from napari_srma.models.spec import ModelSpec, read_spec

logger = logging.getLogger(__name__)

_BUNDLED_DIRECTORY = Path(__file__).parents[1] / "weights"
_MODEL_SUFFIX = ".safetensors"


def _list_models(directory: Path) -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in directory.glob(f"[!.]*{_MODEL_SUFFIX}")))


def get_user_model_directory() -> Path:
    if configured_path := os.environ.get("NAPARI_SRMA_MODELS"):
        return Path(configured_path)
    return user_data_path("napari-srma", appauthor=False) / "models"


def list_bundled_models() -> dict[str, Path]:
    return _list_models(_BUNDLED_DIRECTORY)


def list_registered_models() -> dict[str, Path]:
    """Return the bundled models, then the user's. A user's model cannot shadow a bundled one."""
    bundled_models = list_bundled_models()
    return bundled_models | _list_models(get_user_model_directory()) | bundled_models


def read_registered_specs() -> dict[str, ModelSpec]:
    """Return the specification of each registered model, skipping unreadable files."""
    specs = {}
    for name, path in list_registered_models().items():
        try:
            specs[name] = read_spec(path)
        except InputError as error:
            logger.info("Skipping the model %s: %s", name, error)
    return specs


def is_model_reference(name: str) -> bool:
    """Return whether `name` is a registered model, a model file or a checkpoint."""
    return name in list_registered_models() or name.lower().endswith(
        (_MODEL_SUFFIX, *external.CHECKPOINT_SUFFIXES)
    )


def find_model(model: str | Path) -> Path:
    """Resolve a name, a path or an `hf-hub:` reference to a local file or timm directory."""
    if str(model).startswith(external.HUB_PREFIX):
        return external.download_hub_model(str(model).removeprefix(external.HUB_PREFIX))
    path = list_registered_models().get(str(model), Path(model))
    if not path.exists():
        raise InputError(
            f"There is no model '{model}'. Give a model file, a timm directory, "
            f"{external.HUB_PREFIX}owner/name, or one of: {', '.join(list_registered_models())}."
        )
    return external.locate_model(path) or path


def load_model_spec(model: str | Path) -> ModelSpec:
    path = find_model(model)
    return external.read_spec(path) if external.locate_model(path) else read_spec(path)


def _is_name_registered(name: str) -> bool:
    return name.casefold() in map(str.casefold, list_registered_models())


def find_unused_name(stem: str) -> str:
    """Return `stem`, with a number appended if it is registered already."""
    name, suffix = stem, 1
    while _is_name_registered(name):
        suffix += 1
        name = f"{stem}-{suffix}"
    return name


def get_registry_path(name: str) -> Path:
    """Return the path for a new model. Raises `InputError` if `name` is invalid or in use."""
    if not re.fullmatch(r"\w([\w .+-]{0,78}\w)?", name):
        raise InputError(
            f"'{name}' cannot name a model. Use up to 80 letters, digits, spaces and dashes."
        )
    if _is_name_registered(name):
        raise InputError(f"There is already a model named '{name}'. Choose another name.")
    return get_user_model_directory() / f"{name}{_MODEL_SUFFIX}"


def keep_model(file: str | Path, name: str) -> Path:
    """Copy the model `file` into the registry, where panels and commands find it as `name`.

    Returns:
        The path of the copy.

    Raises:
        InputError: `file` is not a model file, or `name` is invalid or in use.
    """
    read_spec(Path(file))
    path = get_registry_path(name)
    with write_atomically(path, overwrite=False) as temporary_path:
        shutil.copyfile(file, temporary_path)
    return path
