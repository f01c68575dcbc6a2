"""Third-party patch classifiers with random weights."""

import json

import numpy as np
import safetensors.torch
import torch
from torch import nn

from napari_srma.models.networks.backbones import create_timm_model
from support.builders import make_tinted_texture

KATHER_CLASS_CODES = ["BACK", "NORM", "DEB", "TUM", "ADI", "MUC", "MUS", "STR", "LYM"]


def normalise_tiles(tiles, mean, std):
    pixels = torch.tensor(np.array(tiles)) / 255
    return ((pixels - torch.tensor(mean)) / torch.tensor(std)).permute(0, 3, 1, 2)


def calibrate_network(network, output_layer, side, *normalisation):
    """Rescale an untrained network so that its logits vary between patches."""
    rgb = make_tinted_texture(2 * side, 3 * side)
    tiles = [
        rgb[top : top + side, left : left + side]
        for top in (0, side)
        for left in (0, side, 2 * side)
    ]
    batch = normalise_tiles(tiles, *normalisation)
    with torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.weight.fill_(1)
                layer.momentum = 1
        network.train()(batch)
        output_layer.weight.div_(network.eval()(batch).std(0).mean())
        output_layer.bias.sub_(network(batch).mean(0))
    return network


def write_timm_directory(directory, architecture="test_resnet", **config):
    torch.manual_seed(0)
    input_config = {"input_size": [3, 64, 64], "mean": [0, 0.1, 0.2], "std": [1, 0.5, 0.25]}
    network = create_timm_model(architecture, num_classes=9)
    calibrate_network(
        network, network.get_classifier(), 64, input_config["mean"], input_config["std"]
    )
    directory.mkdir(parents=True)
    safetensors.torch.save_file(network.state_dict(), directory / "model.safetensors")
    default_config = {
        "architecture": architecture,
        "label_names": KATHER_CLASS_CODES,
        "pretrained_cfg": input_config,
    }
    (directory / "config.json").write_text(json.dumps(default_config | config))
    return network, input_config["mean"], input_config["std"]
