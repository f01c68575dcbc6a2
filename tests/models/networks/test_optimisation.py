import os
import subprocess
import sys

import pytest
import timm
import torch
from support.builders import make_random_localiser

from napari_srma import open_slide
from napari_srma.core.classes import COLORECTAL_CLASSES
from napari_srma.core.grid import Grid
from napari_srma.models.networks.cpu import convolution, resnet
from napari_srma.models.networks.cpu.quantisation import quantise_resnet
from napari_srma.models.networks.optimisation import optimise_network
from napari_srma.models.networks.patch_classifiers import SrmaNetwork, TimmClassifier
from napari_srma.models.serialization import load_model
from napari_srma.models.spec import SrmaSpec, TimmSpec
from napari_srma.sample import SAMPLE_PATH

CPU = torch.device("cpu")
needs_int8 = pytest.mark.skipif(not convolution.has_onednn_kernels(), reason="needs x86 with AVX2")


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def tissue():
    with open_slide(SAMPLE_PATH) as slide:
        return torch.from_numpy(slide.read(Grid(300, 300, 1.6, (512, 256))))[None]


@pytest.fixture(scope="module")
def dense_network():
    return load_model("colorectal").network


def fit_batch_norms(network, *inputs):
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
            layer.weight.uniform_(0.2, 0.6)  # timm starts each block as the identity.
    network.train()(*inputs)
    return network.eval()


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("has_onednn", [pytest.param(True, marks=needs_int8), False])
def test_streamed_dense_network_matches_original(monkeypatch, dense_network, tissue, has_onednn):
    monkeypatch.setattr(convolution, "has_onednn_kernels", lambda: has_onednn)
    monkeypatch.setattr(resnet, "_BAND_BYTES", 1)
    streamed, rgb = optimise_network(dense_network, CPU, "float32"), tissue[:, :240, :96]
    assert len(list(streamed.iterate_maps(rgb))) == 5
    squares = slice(2, 26), slice(2, 10)
    torch.testing.assert_close(
        streamed.extract_descriptors(rgb, *squares),
        dense_network.extract_descriptors(rgb, *squares),
        atol=1e-3,
        rtol=0,
    )


@pytest.mark.parametrize("shape", [(201, 51), (38, 38), (163, 30)])
def test_streamed_localiser_matches_original_on_odd_sizes(monkeypatch, tissue, shape):
    monkeypatch.setattr(resnet, "_BAND_BYTES", 1)
    network, rgb = make_random_localiser("pixelcam")[1].eval(), tissue[:, : shape[0], : shape[1]]
    actual = optimise_network(network, CPU, "float32").backbone(rgb).maps
    assert compute_relative_error(actual, network.backbone(rgb).maps) < 1e-4


@pytest.mark.parametrize("architecture", ["srma", "resnet26"])
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("float32", 1e-4), pytest.param("int8", 0.15, marks=needs_int8)]
)
def test_patch_classifier_matches_original(tissue, architecture, precision, tolerance):
    torch.manual_seed(0)
    fields = {"classes": COLORECTAL_CLASSES, "mpp": 1.6, "patch_px": 64}
    if architecture == "srma":
        network = SrmaNetwork(SrmaSpec(blocks=(1, 1, 1), **fields))
    else:
        arguments = {"layers": (1, 2, 1, 1), "channels": (32, 32, 32, 32)}
        network = TimmClassifier(
            TimmSpec(timm={"name": "resnet26", "arguments": arguments}, **fields)
        )
    patches = tissue[0, :, :64].unflatten(0, (8, 64))
    optimised = optimise_network(fit_batch_norms(network, patches), CPU, precision)
    assert any(isinstance(layer, resnet.StreamingResNet) for layer in optimised.modules())
    actual, expected = (model.embed_and_classify(patches)[0] for model in (optimised, network))
    assert compute_relative_error(actual, expected) < tolerance


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("resnet18d", {}),
        ("seresnet18", {}),
        ("resnetblur18", {}),
        ("resnext50_32x4d", {}),
        ("resnet18", {"avg_down": True}),
        ("resnet18", {"output_stride": 8}),
        ("resnet18", {"act_layer": "silu"}),
    ],
)
def test_resnet_variants_are_not_streamed(name, options):
    network = timm.create_model(name, layers=(1, 1, 1, 1), channels=(32, 32, 32, 32), **options)
    assert not resnet.is_plain_resnet(network)


@needs_int8
def test_int8_maps_are_identical_for_any_band_height(monkeypatch, dense_network, tissue):
    normalise = dense_network.normalise
    encoder = resnet.StreamingResNet.from_network(dense_network, normalise.mean, normalise.std)
    encoder = quantise_resnet(encoder)
    expected = encoder(tissue)
    monkeypatch.setattr(resnet, "_BAND_BYTES", 1)
    assert torch.equal(encoder(tissue), expected)


@needs_int8
def test_int8_is_accurate_without_vnni():
    script = """
from napari_srma.inference.precision import measure_precision_error
from napari_srma.models.serialization import load_model
print(measure_precision_error(load_model("colorectal-srma"), "int8"))
"""
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    assert float(subprocess.check_output([sys.executable, "-c", script], env=environment)) < 0.015
