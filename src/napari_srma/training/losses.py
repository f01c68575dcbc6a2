"""Losses that several training methods share."""

import torch
from torch import Tensor

LABEL_SMOOTHING = 0.03


def compute_label_set_loss(
    logits: Tensor,
    allowed: Tensor,
    smoothing: float = LABEL_SMOOTHING,
    cell_weights: Tensor | float = 1,
) -> Tensor:
    """Return the weighted mean of −log P(any allowed class).

    `logits` and the boolean `allowed` are (batch, class, ...). A cell that allows every class is
    unlabelled and does not count.
    """
    log_probabilities = logits.float().log_softmax(dim=1)
    losses = -log_probabilities.masked_fill(~allowed, -torch.inf).logsumexp(dim=1)
    smoothed_losses = (1 - smoothing) * losses - smoothing * log_probabilities.mean(dim=1)
    weights = ~allowed.all(dim=1) * cell_weights
    return (smoothed_losses * weights).sum() / weights.sum().clamp(min=1)
