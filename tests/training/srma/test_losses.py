"""SRMA's equations, written out one sample at a time in the paper's notation."""

import math
from fractions import Fraction
from itertools import chain

import numpy as np
import pytest
import torch
from torch.nn import functional

from napari_srma import Source, SrmaSettings
from napari_srma.core.classes import ClassSet
from napari_srma.models.networks.patch_classifiers import SrmaNetwork
from napari_srma.models.spec import SrmaSpec
from napari_srma.training.distributed import SINGLE_PROCESS
from napari_srma.training.srma.contrastive import ContrastiveMethod
from napari_srma.training.srma.labels import LabelledSubset
from napari_srma.training.srma.losses import KeyEmbeddings, compute_easy_fraction

TAU = 0.2
SPEC = SrmaSpec(blocks=(1, 1, 1), classes=ClassSet.from_names("ab"), mpp=1, patch_px=32)
ENCODER = SrmaNetwork(SPEC)
BATCHES = {
    "every domain": (2, [0] * 7 + [1] * 3 + [2] * 10),
    "no second source": (2, [0] * 9 + [2] * 11),
    "no target": (2, [0] * 9 + [1] * 11),
    "only the target": (2, [2] * 20),
    "one source": (1, [0] * 8 + [1] * 12),
}


def compute_in_domain_probability(z, z_plus, queue):  # Eq. 2
    positive = torch.exp(z @ z_plus / TAU)
    return positive / (positive + sum(torch.exp(z @ q / TAU) for q in queue))


def compute_log_likelihood(pairs, queue):  # Eq. 3
    return sum(torch.log(compute_in_domain_probability(z, z_plus, queue)) for z, z_plus in pairs)


def compute_match_probabilities(z, queue):  # Eq. 5, for each q
    terms = [torch.exp(z @ q / TAU) for q in queue]
    total = sum(terms)
    return [term / total for term in terms]


def compute_cross_entropy(z, z_plus, queue):  # Eq. 6
    return -sum(
        p * torch.log(q)
        for p, q in zip(
            compute_match_probabilities(z, queue),
            compute_match_probabilities(z_plus, queue),
            strict=True,
        )
    )


def compute_symmetric_entropy(z, z_plus, queue):  # Eq. 7
    return (compute_cross_entropy(z, z_plus, queue) + compute_cross_entropy(z_plus, z, queue)) / 2


def compute_ratio(epoch, epochs=200, width=Fraction(1, 4), height=Fraction(15, 100)):  # Eq. 10
    return math.floor(epoch / (epochs * width)) * height


def sum_easiest(values, r):  # Eq. 8 over the sets of Eq. 11 and 16
    return sum(sorted(values, key=torch.Tensor.item)[: math.floor(r * len(values))])


def concatenate(lists):
    return list(chain.from_iterable(lists))


def compute_reference_loss(
    d, q, in_domain, cross_domain, r, compute_entropy=compute_symmetric_entropy
):
    """`d` and `q` hold the pairs and the queue of each source, and then of the target."""
    *d_s, d_t = d
    *q_s, q_t = q
    n_s, n_t, k = sum(map(len, d_s)), len(d_t), len(d_s)
    if in_domain == "1:1":  # Eq. 4 and 12
        source_sum = compute_log_likelihood(concatenate(d_s), concatenate(q_s))
    else:  # Eq. 13
        source_sum = sum(compute_log_likelihood(d_s[index], q_s[index]) for index in range(k))
    in_domain_loss = -(source_sum + compute_log_likelihood(d_t, q_t)) / (n_s + n_t)
    if r == 0:
        return in_domain_loss
    to_target = [[compute_entropy(*pair, q_t) for pair in d_s[index] if q_t] for index in range(k)]
    to_sources = [
        [compute_entropy(*pair, q_s[index]) for pair in d_t if q_s[index]] for index in range(k)
    ]
    if cross_domain == "1:1":  # Eq. 9 and 14
        to_target, to_sources = ([concatenate(direction)] for direction in (to_target, to_sources))
    total = sum(sum_easiest(entropies, r) for entropies in to_target + to_sources)
    return in_domain_loss + total / float(r * (n_s + k * n_t))  # Eq. 15


def make_embeddings(source_count, domains, queue_domains=None):
    torch.manual_seed(0)
    queue_domains = queue_domains or [index % (source_count + 1) for index in range(13)]
    z, z_plus, queue = (
        functional.normalize(torch.randn(len(rows), 6, dtype=torch.double))
        for rows in (domains, domains, queue_domains)
    )
    z.requires_grad_()
    keys = KeyEmbeddings(z_plus, torch.tensor(domains))
    queue_keys = KeyEmbeddings(queue, torch.tensor(queue_domains))
    masks = [keys.domains == domain for domain in range(source_count + 1)]
    d = [[(z[row], z_plus[row]) for row in mask.nonzero()[:, 0]] for mask in masks]
    q = [list(queue[queue_keys.domains == domain]) for domain in range(source_count + 1)]
    return (z, keys, queue_keys), d, q


def make_method(source_count, epoch=0, **options):
    settings = SrmaSettings.of(
        "paper", sources=[Source(folder="x")] * source_count, queue=8, **options
    )
    method = ContrastiveMethod(
        ENCODER, [LabelledSubset(None, None, None)] * source_count, None, settings, SINGLE_PROCESS
    )
    method.fraction_done = epoch / 200
    return method


def assert_loss_and_gradient_close(actual, expected, z):
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, z)[0] for loss in (actual, expected)))


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("cross_domain", ["1:1", "K:1"])
@pytest.mark.parametrize("in_domain", ["1:1", "K:1"])
def test_loss_and_gradient_match_equations(in_domain, cross_domain, batch):
    for epoch in (0, 50, 199):  # r is 0, 0.15 and 0.45.
        inputs, d, q = make_embeddings(*BATCHES[batch])
        method = make_method(len(d) - 1, epoch, in_domain=in_domain, cross_domain=cross_domain)
        expected = compute_reference_loss(d, q, in_domain, cross_domain, compute_ratio(epoch))
        assert_loss_and_gradient_close(method.compute_objective(*inputs), expected, inputs[0])


def test_four_pairings_give_different_losses():
    inputs, *_ = make_embeddings(*BATCHES["every domain"])
    losses = {
        make_method(2, 199, in_domain=in_domain, cross_domain=cross_domain)
        .compute_objective(*inputs)
        .item()
        for in_domain in ("1:1", "K:1")
        for cross_domain in ("1:1", "K:1")
    }
    assert len(losses) == 4


def test_domain_missing_from_queue_is_not_matched():
    inputs, d, q = make_embeddings(*BATCHES["every domain"], queue_domains=[0, 2] * 5)
    actual = make_method(2, 199, in_domain="K:1").compute_objective(*inputs)
    assert_loss_and_gradient_close(
        actual, compute_reference_loss(d, q, "K:1", "K:1", compute_ratio(199)), inputs[0]
    )


def test_baselines_and_ablations_match_equations():
    def compute_moco_loss(d, q):
        return -compute_log_likelihood(concatenate(d), concatenate(q)) / 20

    def compute_entropy(z, _, queue):
        return compute_cross_entropy(z, z, queue)

    r = compute_ratio(120)
    for options, expected in [
        ({"method": "moco"}, compute_moco_loss),
        (
            {"method": "sra"},
            lambda d, q: compute_reference_loss(d, q, "1:1", "K:1", r, compute_entropy),
        ),
        ({"cross_domain": "off"}, lambda d, q: compute_reference_loss(d, q, "1:1", "K:1", 0)),
        ({"easy_to_hard": False}, lambda d, q: compute_reference_loss(d, q, "1:1", "K:1", 1)),
        (
            {"in_domain": "off"},
            lambda d, q: (
                compute_reference_loss(d, q, "1:1", "K:1", r)
                - compute_reference_loss(d, q, "1:1", "K:1", 0)
            ),
        ),
    ]:
        inputs, d, q = make_embeddings(*BATCHES["every domain"])
        assert_loss_and_gradient_close(
            make_method(2, 120, **options).compute_objective(*inputs), expected(d, q), inputs[0]
        )


def test_easy_fraction_matches_equation():
    for width in (Fraction(1, 4), Fraction(1, 10)):
        actual = [compute_easy_fraction(epoch / 200, float(width), 0.1) for epoch in range(200)]
        expected = [
            float(compute_ratio(epoch, 200, width, Fraction(1, 10))) for epoch in range(200)
        ]
        assert actual == pytest.approx(expected)


def test_step_updates_key_encoder_then_scores_then_enqueues(monkeypatch):
    method = make_method(1, momentum=0.9)
    encoders, objective_inputs = method.network.eval(), []
    with torch.no_grad():
        encoders.key.conv1.weight.zero_()
        encoders.key.bn1.running_mean.fill_(7)
    previous_queue = encoders.vectors.clone()
    monkeypatch.setattr(
        method, "compute_objective", lambda *inputs: objective_inputs.extend(inputs) or 0
    )
    rgb = torch.from_numpy(np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype="u1"))
    method.compute_loss(rgb, torch.tensor([0, 1, 1]), torch.zeros((0, 2), dtype=torch.bool))
    queries, keys, queue = objective_inputs
    torch.testing.assert_close(encoders.key.conv1.weight, 0.1 * encoders.query.conv1.weight)
    assert encoders.key.bn1.running_mean.unique().tolist() == [7]
    assert (queries.requires_grad, keys.vectors.requires_grad) == (True, False)
    assert torch.equal(queue.vectors, previous_queue)
    assert torch.equal(encoders.vectors, torch.cat([keys.vectors, previous_queue[:5]]))
    assert encoders.domains[:3].tolist() == [0, 1, 1]
