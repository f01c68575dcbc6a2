import json

import numpy as np
import pytest
import safetensors.torch
import torch
from support.builders import make_tinted_texture
from support.external_models import KATHER_CLASS_CODES, calibrate_network, normalise_tiles

from napari_srma import InputError, segment
from napari_srma.models.networks.backbones import create_timm_model
from napari_srma.models.registry import load_model_spec
from napari_srma.models.serialization import load_model

MEAN, STD = (0.72, 0.57, 0.68), (0.11, 0.15, 0.1)
RESIZE = {"name": "Resize", "arguments": {"size": 64}}
TO_TENSOR = {"name": "ToTensor"}
NORMALIZE = {"name": "Normalize", "arguments": {"mean": MEAN, "std": STD}}
WSINFER_CONFIG = {
    "spec_version": "1.0",
    "architecture": "test_resnet",
    "num_classes": 2,
    "class_names": ["Other", "Tumor"],
    "patch_size_pixels": 128,
    "spacing_um_px": 0.25,
    "transform": [RESIZE, TO_TENSOR, NORMALIZE],
}


def write_model_directory(directory, config, weights=None):
    (directory / "config.json").write_text(json.dumps(config))
    if weights:
        safetensors.torch.save_file(weights, directory / "model.safetensors")
    return directory


def test_wsinfer_model_scores_the_resized_and_normalised_patch(tmp_path):
    torch.manual_seed(0)
    network = create_timm_model("test_resnet", num_classes=2)
    calibrate_network(network, network.get_classifier(), 64, MEAN, STD)
    write_model_directory(tmp_path, WSINFER_CONFIG, network.state_dict())
    rgb = make_tinted_texture(128, 192)
    # 128 px at 0.25 µm/px, resized to 64 px, are 64 px of this slide.
    result = segment(rgb, mpp=0.5, model=tmp_path, stride=64, smooth=False)
    tiles = [rgb[top : top + 64, left : left + 64] for top in (0, 64) for left in (0, 64, 128)]
    with torch.no_grad():
        expected = network(normalise_tiles(tiles, MEAN, STD)).softmax(1)[:, 1].reshape(2, 3)
    assert (result.labels.classes.codes[:2], result.labels.grid.cell_um) == (["Other", "TUM"], 32)
    assert np.ptp(expected.numpy()) > 0.3
    np.testing.assert_allclose(result.scores.probability("TUM"), expected, atol=1 / 255)


def test_wsinfer_model_of_40x_patches_runs_on_a_20x_scan(tmp_path):
    weights = create_timm_model("test_resnet", num_classes=2).state_dict()
    write_model_directory(tmp_path, WSINFER_CONFIG | {"patch_size_pixels": 100}, weights)
    result = segment(make_tinted_texture(100, 100), mpp=0.504, model=tmp_path, stride=64)
    assert result.labels.grid.cell_um == 25


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"label_names": ["a", "b"]}, (64, 0.5, MEAN, STD)),
        ({"transform": [TO_TENSOR]}, (128, 0.25, (0, 0, 0), (1, 1, 1))),
        (
            {
                "transform": [
                    {"name": "Resize", "arguments": {"size": [256, 256]}},
                    TO_TENSOR,
                    {"name": "Normalize", "arguments": {"mean": [0.5], "std": [0.25]}},
                ]
            },
            (256, 0.125, (0.5,) * 3, (0.25,) * 3),
        ),
    ],
)
def test_wsinfer_transform_sets_size_resolution_and_normalisation(tmp_path, changes, expected):
    spec = load_model_spec(write_model_directory(tmp_path, WSINFER_CONFIG | changes))
    assert (spec.patch_px, spec.mpp, spec.mean, spec.std) == expected


def test_unknown_wsinfer_transform_is_rejected(tmp_path):
    write_model_directory(tmp_path, WSINFER_CONFIG | {"transform": [{"name": "Scale"}]})
    with pytest.raises(InputError, match=r"WSInfer classifier .*transform.0.name"):
        load_model_spec(tmp_path)


def test_torchscript_is_never_loaded(tmp_path):
    write_model_directory(tmp_path, WSINFER_CONFIG)
    (tmp_path / "torchscript_model.pt").touch()
    with pytest.raises(InputError, match=r"is code and is never loaded.*model.safetensors"):
        load_model(tmp_path / "torchscript_model.pt")


@pytest.mark.parametrize(
    ("weights_px", "global_pool"), [(96, "token"), (160, "token"), (96, "avg")]
)
def test_transformer_takes_its_size_from_pretrained_cfg(tmp_path, weights_px, global_pool):
    torch.manual_seed(0)
    network = create_timm_model("test_vit", 9, img_size=weights_px, global_pool=global_pool)
    config = {
        "architecture": "test_vit",
        "num_classes": 9,
        "label_names": KATHER_CLASS_CODES,
        "global_pool": global_pool,
        "pretrained_cfg": {
            "input_size": [3, 96, 96],
            "fixed_input_size": True,
            "mean": MEAN,
            "std": STD,
        },
    }
    write_model_directory(tmp_path, config, network.state_dict())
    reference = create_timm_model(
        f"local-dir:{tmp_path}", 9, pretrained=True, global_pool=global_pool
    ).eval()
    tiles = make_tinted_texture(96, 96)[None]
    with torch.no_grad():
        logits = load_model(tmp_path).network(torch.from_numpy(tiles))
        expected = reference(normalise_tiles(tiles, MEAN, STD))
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def test_training_checkpoint_with_tagged_architecture_is_loaded(tmp_path):
    weights = create_timm_model("test_resnet", num_classes=2).state_dict()
    config = {"architecture": "test_resnet.r160_in1k", "id2label": {"1": "TUM", "0": "STR"}}
    write_model_directory(tmp_path, config)
    wrapped_weights = {f"module._orig_mod.{key}": tensor for key, tensor in weights.items()}
    torch.save({"epoch": 3, "state_dict": wrapped_weights}, tmp_path / "model.pth")
    model = load_model(tmp_path)
    assert model.spec.classes.codes == ["STR", "TUM"]
    torch.testing.assert_close(model.network.timm.state_dict(), weights)


def test_weights_of_another_network_are_not_called_damaged(tmp_path):
    weights = create_timm_model("test_resnet", num_classes=3).state_dict()
    with pytest.raises(InputError, match=r"2 tensors, such as fc.weight, differ .* 'test_resnet'"):
        load_model(write_model_directory(tmp_path, WSINFER_CONFIG, weights))
