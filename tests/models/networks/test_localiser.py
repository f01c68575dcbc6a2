"""Tests of each head against a direct implementation of its definition."""

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score
from support.builders import make_random_localiser, make_texture

from napari_srma.analysis.evaluation.precision_recall import PrecisionRecallCurve
from napari_srma.core.classes import ClassSet
from napari_srma.inference.localisation_protocol import compute_image_cam
from napari_srma.models.networks.dense import fuse_batch_norms
from napari_srma.models.networks.heads import HeadOutput
from napari_srma.models.networks.localiser import Localiser
from napari_srma.models.serialization import load_model

RGB = torch.from_numpy(make_texture(64, 96, seed=3))[None]


def compute_reference_gradcampp(features, compute_logit):
    """Chattopadhyay et al., with true first, second and third derivatives of exp(logit)."""
    maps = features.double().requires_grad_()
    score = compute_logit(maps).exp()
    [first_derivative] = torch.autograd.grad(score, maps, create_graph=True)
    weights = []
    for channel in range(maps.shape[1]):
        # The head is position-invariant, so one position represents all.
        second_derivative = torch.autograd.grad(
            first_derivative[0, channel, 0, 0], maps, create_graph=True
        )[0][0, channel, 0, 0]
        third_derivative = torch.autograd.grad(second_derivative, maps, retain_graph=True)[0][
            0, channel, 0, 0
        ]
        alpha = second_derivative / (
            2 * second_derivative + maps[0, channel].sum() * third_derivative
        )
        weights.append((alpha * first_derivative[0, channel].relu()).sum() / score)
    return (torch.stack(weights)[:, None, None] * maps[0]).sum(0).relu().detach()


@pytest.mark.parametrize("model", ["gradcampp", "colorectal"])
def test_gradcampp_matches_autograd_reference(model):
    network = (
        load_model(model).network if model == "colorectal" else make_random_localiser(model)[1]
    )
    network = Localiser.from_dense_network(network)
    linear = network.head.classifier
    with torch.inference_mode():
        cams = network(RGB).cams
    features = network.backbone(RGB).maps.detach()
    for class_index in (0, 1):
        weight = linear.weight.detach()[class_index, :, 0, 0].double()
        expected = compute_reference_gradcampp(
            features, lambda maps, weight=weight: maps.mean((2, 3))[0] @ weight
        )
        assert expected.std() > 0
        assert torch.allclose(cams[0, class_index].double(), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("gated", [False, True])
def test_deepmil_pools_each_class_with_its_own_attention(gated):
    network = make_random_localiser("deepmil", gated=gated)[1]
    head, head_output = network.head, network(RGB)
    feature_rows = network.backbone(RGB).maps[0].flatten(1).T

    def apply_linear(layer, inputs):
        return inputs @ layer.weight[..., 0, 0].T + layer.bias

    hidden = apply_linear(head.hidden, feature_rows).tanh()
    if gated:
        hidden = hidden * apply_linear(head.gate, feature_rows).sigmoid()
    attention = apply_linear(head.attend, hidden).softmax(dim=0).T
    logits = apply_linear(head.classifier, attention @ feature_rows).diagonal()
    assert torch.allclose(head_output.compute_logits().flatten(), logits, atol=1e-5)
    assert torch.allclose(head_output.cams[0].flatten(1) / len(feature_rows), attention, atol=1e-6)


def test_tscam_multiplies_class_maps_by_summed_attention():
    network = make_random_localiser("tscam")[1]
    block_attentions = []
    for block in network.timm_module.blocks:
        block.attn.fused_attn = False
        torch.nn.init.normal_(block.attn.qkv.bias)
        block.attn.qkv.weight.data *= 4
        block.attn.attn_drop.register_forward_hook(
            lambda _, __, output: block_attentions.append(output)
        )
    head_output = network(RGB)
    attention = sum(weights[0, :, 0, 1:].mean(dim=0) for weights in block_attentions).view(4, 6)
    tokens = network.timm_module.forward_features(network.backbone.normalise(RGB))[:, 1:]
    maps = network.head.classifier(tokens.transpose(1, 2).reshape(1, -1, 4, 6))
    assert torch.allclose(head_output.cams / 24, maps * attention, atol=1e-5)
    assert torch.allclose(head_output.compute_logits().flatten(), maps.mean((2, 3))[0], atol=1e-5)
    assert head_output.scores[0, 0, 1:-1, 1:-1].std() > 0


@pytest.mark.parametrize(
    ("method", "backbone", "shape"),
    [
        ("deepmil", "resnet50", (2048, 28, 28)),
        ("gradcampp", "resnet18", (512, 28, 28)),
        ("tscam", "deit-tiny", (192, 14, 14)),
        ("unet", "resnet50", (16, 224, 224)),
    ],
)
def test_paper_backbones_have_expected_feature_shapes(method, backbone, shape):
    network = make_random_localiser(method, backbone=backbone)[1]
    rgb = torch.from_numpy(make_texture(224, 224))[None]
    with torch.inference_mode():
        maps = network.backbone(rgb).maps
        assert maps.shape[1:] == shape
        assert torch.allclose(
            fuse_batch_norms(network).backbone(rgb).maps, maps, atol=1e-2 * maps.max()
        )


def test_heads_support_any_class_count():
    classes = ClassSet.from_names(["a", "b", "c"])
    for method in ("deepmil", "gradcampp", "tscam", "pixelcam"):
        head_output = make_random_localiser(method, classes=classes)[1](RGB)
        assert (head_output.compute_logits().numel(), head_output.cams.shape[1]) == (3, 3)


def test_protocol_normalises_cams_but_not_pixel_probabilities():
    cams = torch.tensor([[[[5.0, 5.0]], [[0.2, 0.4]]]])
    assert compute_image_cam(HeadOutput(cams, cams), [0], (1, 2)).tolist() == [[0, 0]]
    assert compute_image_cam(HeadOutput(cams, cams), [1], (1, 4))[0] == pytest.approx(
        [0, 0.25, 0.75, 1]
    )
    pixel_output = HeadOutput(cams, cams, pixel_logits=cams)
    assert compute_image_cam(pixel_output, [1], (1, 2))[0] == pytest.approx([0.2, 0.4])


def test_protocol_thresholds_have_a_step_of_one_thousandth():
    rng = np.random.default_rng(0)
    scores = rng.random(5000)
    positive = rng.random(5000) < scores
    expected = average_precision_score(positive, np.floor(scores * 1000))
    assert PrecisionRecallCurve.from_thresholds(scores, positive, 1000).pxap == pytest.approx(
        expected
    )
