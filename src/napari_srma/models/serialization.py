"""Reading and writing the model file: one safetensors file, with no pickle."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from napari_srma.core.atomic_write import write_atomically
from napari_srma.core.errors import InputError
from napari_srma.models import external
from napari_srma.models.atlas import Atlas
from napari_srma.models.networks.dense import DenseNetwork
from napari_srma.models.networks.localiser import Localiser
from napari_srma.models.networks.patch_classifiers import PatchNetwork, SrmaNetwork, TimmClassifier
from napari_srma.models.registry import find_model, load_model_spec
from napari_srma.models.spec import (
    METADATA_KEY,
    DenseSpec,
    LocaliserSpec,
    ModelSpec,
    SrmaSpec,
    TimmSpec,
)

_ATLAS_PREFIX = "atlas."

Network = DenseNetwork | Localiser | PatchNetwork


class ModelMismatchError(InputError):
    """A model file is not the one that made the result it is to be combined with."""


@dataclass(frozen=True)
class Model:
    """A loaded model."""

    name: str
    sha256: str
    """The digest of its weights file."""
    spec: ModelSpec
    network: Network
    atlas: Atlas | None = None


def _build_network(spec: ModelSpec) -> Network:
    match spec:
        case DenseSpec():
            return DenseNetwork(spec)
        case LocaliserSpec():
            return Localiser.from_spec(spec)
        case SrmaSpec():
            return SrmaNetwork(spec)
        case TimmSpec():
            return TimmClassifier(spec)
    raise ValueError(f"architecture={spec.architecture!r} has no network")


def load_model(model: str | Path, *, expected_sha256: str | None = None) -> Model:
    """Load a registered model, a model file or an external patch classifier, on the CPU.

    Pass a result's digest as `expected_sha256` wherever that result is combined with its model.
    Raises `ModelMismatchError` if the file has another digest, and `InputError` if it is invalid.
    """
    path = find_model(model)
    spec = load_model_spec(path)
    content = external.find_weights_file(path).read_bytes()
    sha256 = hashlib.sha256(content).hexdigest()
    if expected_sha256 not in {None, sha256}:
        raise ModelMismatchError(
            f"{path.name} is not the model that made this map, or has been replaced since. "
            "Use the original model file, or segment the slide again."
        )
    is_external = external.locate_model(path) is not None
    weights = external.read_weights(path) if is_external else safetensors.torch.load(content)
    network = _build_network(spec)
    invalid_weights_error = InputError(
        f"{path} is damaged: its weights are unusable, or do not fit its network and classes. "
        "Copy or train it again."
    )
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise invalid_weights_error
    atlas_keys = [key for key in weights if key.startswith(_ATLAS_PREFIX)]
    atlas_arrays = {key.removeprefix(_ATLAS_PREFIX): weights.pop(key).numpy() for key in atlas_keys}
    try:
        network.load_state_dict(weights)
        atlas = Atlas.from_arrays(atlas_arrays) if atlas_arrays else None
    except (RuntimeError, TypeError) as error:
        raise invalid_weights_error from error
    name = external.get_model_name(path)
    return Model(name=name, sha256=sha256, spec=spec, network=network.eval(), atlas=atlas)


def serialise_model(
    spec: ModelSpec, network: nn.Module, atlas: Atlas | None = None, *, full_precision: bool = False
) -> bytes:
    """Return the model file's content, with float16 weights unless `full_precision` is set."""
    tensors = dict(network.state_dict())
    if atlas:
        for key, array in atlas.to_arrays().items():
            tensors[_ATLAS_PREFIX + key] = torch.tensor(array)
    for key, tensor in tensors.items():
        if tensor.is_floating_point() and not full_precision:
            tensor = tensor.half()
        tensors[key] = tensor.cpu().contiguous()
    return safetensors.torch.save(tensors, {METADATA_KEY: spec.model_dump_json()})


def save_model(
    spec: ModelSpec,
    network: nn.Module,
    path: Path,
    atlas: Atlas | None = None,
    *,
    full_precision: bool = False,
) -> None:
    """Write `serialise_model`'s output to `path` atomically."""
    content = serialise_model(spec, network, atlas, full_precision=full_precision)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
