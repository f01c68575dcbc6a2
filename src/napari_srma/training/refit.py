"""Refitting a dense model's linear classifier on a few labels, without forgetting the rest."""

import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from napari_srma.models.atlas import Atlas
from napari_srma.models.networks.dense import DenseNetwork

_ITERATION_COUNT = 30
_UPDATE_PENALTY = 0.004
_WHITENING_RIDGE = 0.03
_BOUNDARY_WIDTH = 2
"""The log-odds of tumour within which a cell counts as near the decision boundary."""
_MIN_SAMPLE_WEIGHT = 0.2
"""Stops a stroke that overlaps a neighbouring class from relabelling all of that class."""
_NEW_CLASS_BIAS = -6


class LabelledCells(NamedTuple):
    features: np.ndarray
    """float32 `(cell, feature)`."""
    allowed: np.ndarray
    """bool `(cell, class)`: the classes that are right for each cell."""
    weights: np.ndarray


def get_classifier_parameters(network: DenseNetwork, class_count: int) -> Tensor:
    """Return `(class_count, feature + 1 bias)`. Rows of new classes are never predicted."""
    state = network.classifier.state_dict()
    original = torch.column_stack([state["weight"].flatten(1), state["bias"]])
    parameters = functional.pad(original, (0, 0, 0, class_count - len(original)))
    parameters[len(original) :, -1] = original[:, -1].min().clamp(max=0) + _NEW_CLASS_BIAS
    return parameters


def copy_with_classifier(network: DenseNetwork, parameters: Tensor) -> DenseNetwork:
    network = copy.deepcopy(network)
    network.classifier = nn.Conv2d(parameters.shape[1] - 1, len(parameters), 1)
    network.classifier.load_state_dict(
        {"weight": parameters[:, :-1, None, None], "bias": parameters[:, -1]}
    )
    return network


def classify_features(parameters: Tensor, features: np.ndarray) -> np.ndarray:
    """Return the class index of each row of `features`."""
    logits = functional.linear(torch.from_numpy(features), parameters[:, :-1], parameters[:, -1])
    return logits.numpy().argmax(axis=-1)


def interpolate_parameters(original: Tensor, refitted: Tensor, fraction: float) -> Tensor:
    """Apply `fraction` of the update, at the model file's precision."""
    return original.lerp(refitted, fraction).half().float()


def rescale_atlas_features(atlas: Atlas | None, slide_features: np.ndarray) -> np.ndarray:
    """Scale the atlas's unit vectors to the median norm of `slide_features`."""
    if atlas is None:
        return slide_features[:0]
    directions = torch.tensor(atlas.vectors[:, -slide_features.shape[1] :]).float()
    norm = float(np.median(np.linalg.norm(slide_features, axis=1)))
    return functional.normalize(directions).numpy() * norm


def _compute_sample_weights(features: Tensor, misclassified: Tensor, anchors: Tensor) -> Tensor:
    """Down-weight the `features` that are nearer to a `misclassified` row than to any anchor."""
    if not (len(misclassified) and len(anchors)):
        return torch.ones(len(features))
    directions = functional.normalize(features)
    misclassified_distances, anchor_distances = (
        1 - (directions @ functional.normalize(rows[:: len(rows) // 1024 + 1]).T).amax(dim=1)
        for rows in (misclassified, anchors)
    )
    ratios = misclassified_distances / anchor_distances.clamp(min=1e-6)
    return ratios.pow(4).clamp(_MIN_SAMPLE_WEIGHT, 1)


def _compute_log_odds(logits: Tensor, index: int) -> Tensor:
    return logits[index] - torch.cat([logits[:index], logits[index + 1 :]]).logsumexp(dim=0)


def refit_classifier(
    original: Tensor,
    labelled: LabelledCells,
    unlabelled_features: np.ndarray,
    anchor_features: np.ndarray,
    *,
    anchor_weight: float,
    tumour_index: int | None = None,
    tumour_weight: float = 0,
) -> Tensor:
    """Return new parameters in the shape of `original`, `(class, feature + 1 bias)`.

    The loss has three terms: `labelled`, with weight 1; the original predictions on
    `unlabelled_features`, from the same slides, with weight 1; and those on `anchor_features`,
    from other tissue, with `anchor_weight`. If `tumour_index` is given, `tumour_weight` also
    penalises any shift of that class's decision boundary among the anchors.
    """
    parts = [torch.from_numpy(each) for each in (labelled[0], unlabelled_features, anchor_features)]
    counts = list(map(len, parts))
    features = functional.pad(torch.cat(parts), (0, 1), value=1)
    original_logits = original @ features.T  # Softmax is fastest along the first axis.
    labelled_logits, unlabelled_logits, anchor_logits = original_logits.split(counts, dim=1)
    allowed = torch.from_numpy(labelled.allowed).T
    is_wrong = ~allowed.gather(0, labelled_logits.argmax(dim=0, keepdim=True))[0]
    label_offsets = torch.where(allowed, 0, -torch.inf)
    targets = torch.cat([unlabelled_logits, anchor_logits], dim=1).softmax(dim=0)
    targets[:, : counts[1]] *= _compute_sample_weights(parts[1], parts[0][is_wrong], parts[2])
    targets[:, : counts[1]] /= max(counts[1], 1)
    targets[:, counts[1] :] *= anchor_weight / max(counts[2], 1)
    label_weights = torch.from_numpy(labelled.weights / labelled.weights.sum()).float()
    if tumour_index is not None:
        original_odds = _compute_log_odds(anchor_logits, tumour_index)
        proximity = (original_odds / _BOUNDARY_WIDTH / 2).cosh().pow(-2)
        boundary_weights = tumour_weight * functional.normalize(proximity, p=1, dim=0)

    # The features are strongly correlated, so the update is optimised in whitened coordinates.
    variances, directions = torch.linalg.eigh(features.double().T @ features.double() / sum(counts))
    whitening = (directions * (variances + _WHITENING_RIDGE).rsqrt()).T.float()
    whitened = whitening @ features.T
    update = torch.zeros_like(original, requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [update], max_iter=_ITERATION_COUNT, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimiser.zero_grad()
        logits = original_logits + update @ whitened
        log_probabilities = logits.log_softmax(dim=0)
        loss = (
            _UPDATE_PENALTY * (update @ whitening).square().sum()
            - (log_probabilities[:, : counts[0]] + label_offsets).logsumexp(dim=0) @ label_weights
            - (log_probabilities[:, counts[0] :] * targets).sum()
        )
        if tumour_index is not None:
            odds = _compute_log_odds(logits[:, counts[0] + counts[1] :], tumour_index)
            loss = loss + (odds - original_odds).square() @ boundary_weights
        loss.backward()
        return loss

    optimiser.step(compute_loss)
    return original + update.detach() @ whitening
