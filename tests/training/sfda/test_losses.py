"""Each method against a plain transcription of its formulas."""

import copy
import math
from itertools import permutations, product

import numpy as np
import pytest
import torch
from support.builders import make_random_localiser, make_texture

from napari_srma.core.classes import ClassSet
from napari_srma.core.progress import Progress
from napari_srma.datasets.unlabelled_tiles import UnlabelledTiles
from napari_srma.models.serialization import Model
from napari_srma.training.sfda.adadsa import AdaDsa, mix_statistics
from napari_srma.training.sfda.cdcl import Cdcl
from napari_srma.training.sfda.clustering import cluster_features
from napari_srma.training.sfda.guided import compute_guided_loss
from napari_srma.training.sfda.method import UNLABELLED
from napari_srma.training.sfda.model import AdaptationModel, ModelOutput
from napari_srma.training.sfda.settings import AdaptSettings
from napari_srma.training.sfda.sfda_de import SfdaDe
from napari_srma.training.sfda.shot import Shot

IMAGES = [make_texture(64, 64, seed) + np.uint8(10 * seed) for seed in range(5)]


def make_method(method_class, class_count=3, architecture="gradcampp", **options):
    spec, network = make_random_localiser(
        architecture, classes=ClassSet.from_names("abcd"[:class_count])
    )
    tiles = UnlabelledTiles.from_groups([(IMAGES, False)])
    model = AdaptationModel(Model("", "", spec, network), tiles, torch.device("cpu"), Progress())
    return method_class(model, AdaptSettings(**options))


def softmax(row):
    return np.exp(row) / np.exp(row).sum()


def compute_entropy(probabilities):
    return -sum(probability * math.log2(probability) for probability in probabilities)


def compute_cross_entropy(probabilities, label, smoothing):
    expected = [
        (1 - smoothing) * (label_index == label) + smoothing / len(probabilities)
        for label_index in range(len(probabilities))
    ]
    return -sum(
        target * math.log(probability)
        for target, probability in zip(expected, probabilities, strict=True)
    )


def compute_cosine(row, other_row):
    return row @ other_row / np.linalg.norm(row) / np.linalg.norm(other_row)


def sample_near_anchors(method, counts):
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    anchors = torch.nn.functional.normalize(method.model.anchors, dim=1)
    return 3 * anchors[labels] + 0.1 * torch.randn(len(labels), anchors.shape[1]), labels


def test_shot_loss():
    shot = make_method(Shot, entropy_weight=0.3, diversity_weight=0.7, label_weight=0.2)
    logits, labels = torch.randn(7, 3), torch.tensor([0, 1, 2, 2, 0, 0, 1])
    probabilities = [softmax(row) for row in logits.numpy()]
    label_loss = np.mean(
        [
            compute_cross_entropy(row, label, 0.1)
            for row, label in zip(probabilities, labels.tolist(), strict=True)
        ]
    )
    expected = (
        0.3 * np.mean([compute_entropy(row) for row in probabilities])
        - 0.7 * compute_entropy(np.mean(probabilities, axis=0))
        + 0.2 * label_loss
    )
    assert shot.compute_objective(None, logits, labels).item() == pytest.approx(expected, abs=1e-5)


def test_shot_labels_by_soft_and_then_hard_centroids():
    shot = make_method(Shot)
    features, logits = torch.randn(60, 4), torch.randn(60, 3)
    feature_rows, probabilities = (
        features.numpy(),
        np.array([softmax(row) for row in logits.numpy()]),
    )

    def find_nearest_centroids(centroids):
        return np.array(
            [
                np.argmax([compute_cosine(row, centroid) for centroid in centroids])
                for row in feature_rows
            ]
        )

    soft_labels = find_nearest_centroids(
        [
            np.average(feature_rows, axis=0, weights=probabilities[:, label_index])
            for label_index in range(3)
        ]
    )
    hard_labels = find_nearest_centroids(
        [feature_rows[soft_labels == label_index].mean(axis=0) for label_index in range(3)]
    )
    assert (soft_labels != hard_labels).any()
    assert shot.assign_pseudo_labels(features, logits).tolist() == hard_labels.tolist()


def test_cdcl_loss():
    cdcl = make_method(Cdcl, temperature=0.04, contrast_weight=0.5)
    features, labels = torch.randn(5, 256), [2, 0, 1, 1, 0]
    weights = cdcl.model.classifier.weight.detach()[:, :, 0, 0].numpy()
    terms = [
        -math.log(
            softmax(np.array([compute_cosine(row, anchor) / 0.04 for anchor in weights]))[label]
        )
        for row, label in zip(features.numpy(), labels, strict=True)
    ]
    loss = cdcl.compute_objective(features, None, torch.tensor(labels))
    assert loss.item() == pytest.approx(0.5 * sum(terms), rel=1e-4)


def test_clustering_moves_centroids_drops_outliers_and_allows_empty_clusters():
    angles = torch.tensor([-30, -25, -20, -10, 30, 47, 50, 55, 60, 62.0]).deg2rad()
    features = torch.stack([angles.cos(), angles.sin()], dim=1)
    anchors = torch.tensor([[0, 1], [-1, -1], [1, 0.0]])
    # 30° starts nearest to the last anchor, and ends with the group around 50°.
    assert cluster_features(features, anchors).tolist() == [2] * 4 + [0] * 6
    expected = [2, 2, 2, UNLABELLED, UNLABELLED, 0, 0, 0, 0, UNLABELLED]
    assert cluster_features(features, anchors, 0.75).tolist() == expected


def compute_mmd(surrogates, targets):
    pooled = [*surrogates, *targets]
    mean_squared_distance = np.mean(
        [np.sum((row - other_row) ** 2) for row, other_row in permutations(pooled, 2)]
    )

    def compute_mean_kernel(rows, other_rows):
        squared_distances = [
            np.sum((row - other_row) ** 2) for row, other_row in product(rows, other_rows)
        ]
        bandwidth = max(mean_squared_distance, 1e-5)
        return np.mean(
            [
                sum(np.exp(-distance / (2.0**exponent * bandwidth)) for exponent in range(-2, 3))
                for distance in squared_distances
            ]
        )

    within = compute_mean_kernel(surrogates, surrogates) + compute_mean_kernel(targets, targets)
    return within - 2 * compute_mean_kernel(surrogates, targets)


def compute_cdd(surrogates, targets):
    classes = range(len(targets))
    within = np.mean(
        [compute_mmd(surrogates[label_index], targets[label_index]) for label_index in classes]
    )
    return within - np.mean(
        [
            compute_mmd(surrogates[other_index], targets[label_index])
            for other_index, label_index in permutations(classes, 2)
        ]
    )


@pytest.mark.parametrize(
    ("counts", "rounds", "architecture"),
    [
        ([7, 9], [[0, 1], [0, 1]], "deepmil"),
        ([5, 7, 4, 10], [[0, 1, 3], [1, 3]], "gradcampp"),
        ([6, 5], [[0, 1]], "tscam"),
    ],
)
def test_sfda_de_loss(counts, rounds, architecture):
    options = {"kept_share": 1, "spread": 1.5, "contrast_weight": 0.5}
    method = make_method(SfdaDe, len(counts), architecture, **options)
    features, labels = sample_near_anchors(method, counts)
    assert method.assign_pseudo_labels(features, None).tolist() == labels.tolist()
    layer = method.model.classifier
    weights, bias = layer.weight.detach().numpy().sum(axis=(2, 3)), layer.bias.detach().numpy()
    class_features = [features[labels == label_index].numpy() for label_index in range(len(counts))]

    def classify_features(groups):
        logits = np.array(groups) @ weights.T + bias
        return logits if architecture == "tscam" else np.apply_along_axis(softmax, -1, logits)

    torch.manual_seed(1)
    expected = 0
    for round_index, classes in enumerate(rounds):
        targets = [
            class_features[label_index][3 * round_index : 3 * round_index + 3]
            for label_index in classes
        ]
        noises = torch.randn(len(classes), 3, features.shape[1]).numpy()
        surrogates = [
            np.linalg.norm(class_features[label_index].mean(axis=0))
            * weights[label_index]
            / np.linalg.norm(weights[label_index])
            + 1.5 * class_features[label_index].std(axis=0, ddof=1) * noise
            for label_index, noise in zip(classes, noises, strict=True)
        ]
        expected += compute_cdd(surrogates, targets) + compute_cdd(
            classify_features(surrogates), classify_features(targets)
        )
    torch.manual_seed(1)
    assert method.compute_objective(features, None, labels).item() == pytest.approx(
        0.5 * expected, rel=1e-3
    )
    assert method.compute_objective(features, None, torch.zeros_like(labels)).item() == 0


def test_adadsa_loss():
    method = make_method(AdaDsa, entropy_weight=0.3, anchor_weight=0.8, ramp=5)
    method.fraction_done = 0.2
    logits, source_logits = 2 * torch.randn(2, 40, 3)
    adapted_weight, terms = 2 / (1 + math.exp(-5 * 0.2)) - 1, []
    for probabilities, source in zip(
        *(map(softmax, rows.numpy()) for rows in (logits, source_logits)), strict=True
    ):
        label = np.argmax((1 - adapted_weight) * source + adapted_weight * probabilities)
        terms.append(
            0.3 * compute_entropy(probabilities)
            + 0.8 * compute_cross_entropy(probabilities, label, 0.1)
        )
    assert method.compute_objective(logits, source_logits).item() == pytest.approx(
        np.mean(terms), rel=1e-5
    )


def test_mixed_statistics_equal_those_of_pooled_samples():
    source, target = torch.randn(300, 4), 2 * torch.randn(100, 4) + 3
    moments = [torch.stack([rows.mean(0), rows.var(0, correction=0)]) for rows in (source, target)]
    mean, variance = mix_statistics(torch.tensor(0.25), *moments)
    pooled = torch.cat([source, target])
    assert torch.allclose(mean, pooled.mean(0), atol=1e-5)
    assert torch.allclose(variance, pooled.var(0, correction=0), atol=1e-4)


def test_adadsa_has_exact_target_statistics_at_every_depth():
    method, rgb = make_method(AdaDsa), torch.from_numpy(np.stack(IMAGES))
    method.after_step()
    network, inputs_by_norm = copy.deepcopy(method.model.network).eval(), {}
    for norm in network.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.register_forward_pre_hook(
                lambda layer, inputs: inputs_by_norm.update({layer: inputs[0].clone()})
            )
    network(rgb)
    assert len(inputs_by_norm) == len(method.alphas) > 10
    for norm, inputs in inputs_by_norm.items():
        assert torch.allclose(norm.running_mean, inputs.mean(dim=(0, 2, 3)), atol=1e-4)
        assert torch.allclose(norm.running_var, inputs.var(dim=(0, 2, 3), correction=0), rtol=1e-3)


def test_adadsa_training_loss_matches_saved_network():
    method, rgb = make_method(AdaDsa), torch.from_numpy(np.stack(IMAGES))
    source = method.model.predict_batch(rgb).logits[..., 0, 0]
    method.alphas.data = torch.linspace(-0.5, 1.5, len(method.alphas))
    method.after_step()
    assert (method.alphas.min(), method.alphas.max()) == (0, 1)
    saved_loss = method.compute_objective(method.model.predict_batch(rgb).logits[..., 0, 0], source)
    loss = method.compute_loss(rgb)
    assert loss.item() == pytest.approx(saved_loss.item(), rel=1e-4)
    loss.backward()
    assert method.alphas.grad.count_nonzero() == len(method.alphas)


def test_guided_loss():
    torch.manual_seed(0)
    scores, cams, target_scores, target_cams = torch.randn(4, 2, 3, 4, 4)
    output = ModelOutput(None, scores.mean(dim=(2, 3), keepdim=True), scores, cams)

    def compute_kl_divergence(expected, actual):
        targets, probabilities = softmax(expected.numpy()), softmax(actual.numpy())
        return np.sum(targets * np.log(targets / probabilities))

    positions = list(product(range(2), range(4), range(4)))
    cell_loss = np.mean(
        [
            compute_kl_divergence(
                target_scores[index, :, row, column], scores[index, :, row, column]
            )
            for index, row, column in positions
        ]
    )
    assert compute_guided_loss(output, target_scores, None).item() == pytest.approx(
        cell_loss, rel=1e-4
    )

    crop_loss = np.mean(
        [
            compute_kl_divergence(target_scores[index].mean((1, 2)), scores[index].mean((1, 2)))
            for index in (0, 1)
        ]
    )
    pairs = zip(cams.reshape(6, 16), target_cams.reshape(6, 16), strict=True)
    correlation = np.mean(
        [np.corrcoef(row.numpy(), other_row.numpy())[0, 1] for row, other_row in pairs]
    )
    errors = (cams - target_cams).abs().numpy()
    expected = (
        crop_loss
        + 2 * (1 - correlation)
        + 0.2 * np.where(errors < 1, errors**2 / 2, errors - 0.5).mean()
    )
    assert compute_guided_loss(output, target_scores, target_cams).item() == pytest.approx(
        expected, rel=1e-3
    )
