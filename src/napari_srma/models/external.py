"""External patch classifiers: the published SRMA and SRA checkpoints, and model directories.

Only weights and plain settings are read. No code from these files is executed.
"""

import argparse
import re
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from napari_srma.core.classes import ClassSet
from napari_srma.core.errors import InputError
from napari_srma.models import spec
from napari_srma.models.external_config import KATHER_CLASS_CODES, read_config_spec
from napari_srma.models.spec import ModelSpec, SrmaSpec

if TYPE_CHECKING:
    from torch import Tensor

HUB_PREFIX = "hf-hub:"
CHECKPOINT_SUFFIXES = ".pth", ".pt"

CONFIG_FILENAME = "config.json"
_TIMM_WEIGHT_FILENAMES = "model.safetensors", "pytorch_model.bin", "pytorch_model.pth", "model.pth"
_TORCHSCRIPT_FILENAME = "torchscript_model.pt"
"""WSInfer's copy of the network, which is code. Its repositories hold the plain weights too."""
_PUBLISHED_CLASS_CODES = (*KATHER_CLASS_CODES, "CSTR")
"""The output order of the SRMA checkpoints."""
_ENCODER_PREFIX = "encoder_q."
_STATE_DICT_KEYS = "model_state_dict", "state_dict_ema", "model_ema", "state_dict", "model"
"""Where training scripts put the weights in a checkpoint, in order of preference."""


@cache
def download_hub_model(repository: str) -> Path:
    """Download a Hugging Face model's configuration and weights, and return their directory."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    name, _, revision = repository.partition("@")
    try:
        directory = Path(hf_hub_download(name, CONFIG_FILENAME, revision=revision or None)).parent
        # Reject an unusable model before downloading its weights.
        read_config_spec(directory / CONFIG_FILENAME)
        for filename in _TIMM_WEIGHT_FILENAMES:
            try:
                return Path(hf_hub_download(name, filename, revision=revision or None)).parent
            except EntryNotFoundError:
                continue
        raise ValueError(f"it has none of {', '.join(_TIMM_WEIGHT_FILENAMES)}")
    except InputError:
        raise
    except Exception as error:  # The hub client has many error types of its own.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot download {HUB_PREFIX}{repository} ({cause}). Check the name and the network."
        ) from error


def _is_native_model(file: Path) -> bool:
    try:
        spec.read_spec(file)
    except InputError:
        return False
    return True


def locate_model(path: Path) -> Path | None:
    """Return the checkpoint or timm directory that `path` refers to, or None for a native file."""
    if (
        path.name in {CONFIG_FILENAME, _TORCHSCRIPT_FILENAME, *_TIMM_WEIGHT_FILENAMES}
        and path.with_name(CONFIG_FILENAME).is_file()
    ):
        return None if _is_native_model(path) else path.parent
    return path if path.is_dir() or path.suffix.lower() in CHECKPOINT_SUFFIXES else None


def get_model_name(path: Path) -> str:
    """Return a file's stem, a directory's name, or a Hub snapshot's repository name."""
    if not path.is_dir():
        return path.stem
    path = path.absolute()
    is_hub_snapshot = path.parent.name == "snapshots"
    return path.parents[1].name.rpartition("--")[2] if is_hub_snapshot else path.name


def find_weights_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    for filename in _TIMM_WEIGHT_FILENAMES:
        if (path / filename).is_file():
            return path / filename
    cause = "has no weights"
    if (path / _TORCHSCRIPT_FILENAME).is_file():
        cause = f"has only {_TORCHSCRIPT_FILENAME}, which is code and is never loaded"
    raise InputError(f"{path} {cause}. It needs one of {', '.join(_TIMM_WEIGHT_FILENAMES)}.")


def _load_tensors(file: Path) -> dict[str, "Tensor"]:
    import safetensors.torch
    import torch

    try:
        if file.suffix == ".safetensors":
            return safetensors.torch.load_file(file)
        # Training scripts often save their arguments too, which are plain data.
        with torch.serialization.safe_globals([argparse.Namespace]):
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        candidates = (*map(checkpoint.get, _STATE_DICT_KEYS), checkpoint)
        weights = next(candidate for candidate in candidates if isinstance(candidate, dict))
        return {name: tensor for name, tensor in weights.items() if torch.is_tensor(tensor)}
    except Exception as error:  # A damaged pickle can raise any exception type.
        raise InputError(
            f"{file} is damaged, or holds code as well as weights. Code is never loaded: "
            "download the file again, or ask its author for the weights alone."
        ) from error


def read_weights(path: Path) -> dict[str, "Tensor"]:
    """Return the external model's tensors, keyed by this package's parameter names."""
    tensors = {  # DataParallel and torch.compile add these prefixes.
        re.sub(r"^((module|_orig_mod)\.)+", "", name): tensor
        for name, tensor in _load_tensors(find_weights_file(path)).items()
    }
    if path.is_dir():
        return {f"timm.{name}": tensor for name, tensor in tensors.items()}
    return {
        name.removeprefix(_ENCODER_PREFIX): tensor
        for name, tensor in tensors.items()
        if name.startswith(_ENCODER_PREFIX)
    }


def read_spec(path: Path) -> ModelSpec:
    if path.is_dir():
        return read_config_spec(path / CONFIG_FILENAME)
    weights = read_weights(path)
    if not weights:
        raise InputError(
            f"{path} is not an SRMA or SRA checkpoint. For a timm or WSInfer model, give the "
            f"directory with its {CONFIG_FILENAME}."
        )
    if "fc.3.weight" not in weights:
        raise InputError(
            f"{path} is a pretrained encoder with no classifier. Use the authors' classifier "
            "checkpoint, such as best_model_srma_cls_k19.pth."
        )
    class_count = len(weights["fc.3.weight"])
    if class_count not in {9, 10}:
        raise InputError(
            f"{path} has {class_count} classes and does not name them. Only the published "
            "checkpoints' 9 or 10 classes are known."
        )
    classes = ClassSet.from_names(_PUBLISHED_CLASS_CODES[:class_count])
    return SrmaSpec(blocks=(2, 2, 2, 2), classes=classes, mpp=0.5, patch_px=224)
