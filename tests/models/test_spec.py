import json

import numpy as np
import pytest
import safetensors.numpy
from safetensors import safe_open

from napari_srma import InputError
from napari_srma.models.registry import list_bundled_models
from napari_srma.models.spec import (
    METADATA_KEY,
    DenseSpec,
    LocaliserSpec,
    SrmaSpec,
    TimmSpec,
    read_spec,
)

STORED_KEYS = [
    *("format_version", "architecture", "blocks", "backbone", "gated", "timm", "macenko"),
    *("classes", "mpp", "patch_px", "patch_stride_px", "mean", "std", "history"),
]
"""The keys that version 0.4.0 writes for every architecture, in order."""


def write_metadata(path, **overrides):
    """Write a file with no weights, and `colorectal`'s metadata updated with `overrides`."""
    with safe_open(list_bundled_models()["colorectal"], framework="numpy") as file:
        fields = json.loads(file.metadata()[METADATA_KEY]) | overrides
    safetensors.numpy.save_file({"unused": np.zeros(1)}, path, {METADATA_KEY: json.dumps(fields)})
    return path


@pytest.mark.parametrize(
    ("overrides", "expected_type"),
    [
        ({}, DenseSpec),
        ({"architecture": "unet", "backbone": "resnet18", "patch_px": 64}, LocaliserSpec),
        ({"architecture": "srma"}, SrmaSpec),
        ({"architecture": "timm", "timm": {"name": "resnet18"}}, TimmSpec),
    ],
)
def test_architecture_selects_the_type_and_all_keys_are_stored(tmp_path, overrides, expected_type):
    spec = read_spec(write_metadata(tmp_path / "m.safetensors", **overrides))
    assert type(spec) is expected_type
    assert list(json.loads(spec.model_dump_json())) == STORED_KEYS


@pytest.mark.parametrize(
    ("overrides", "field_name"),
    [
        ({"format_version": 2}, "format_version"),
        ({"architecture": "future-net"}, "architecture"),
        ({"mpp": None}, "mpp"),
        ({"blocks": [2, 2, 2, 2]}, "blocks"),
        ({"architecture": "timm"}, "timm"),
        ({"timm": {"name": "resnet18"}}, "its description"),
        ({"architecture": "tscam", "backbone": "resnet18", "patch_px": 64}, "its description"),
    ],
)
def test_invalid_metadata_names_the_field(tmp_path, overrides, field_name):
    with pytest.raises(InputError, match=f"cannot read {field_name}"):
        read_spec(write_metadata(tmp_path / "m.safetensors", **overrides))
