"""SRMA's losses. Embeddings are unit rows. Sources are domains 0 to K − 1, and the target is K."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class KeyEmbeddings(NamedTuple):
    """The momentum encoder's embeddings, which get no gradient, and the domain of each."""

    vectors: Tensor
    domains: Tensor


def compute_in_domain_loss(
    queries: Tensor,
    keys: KeyEmbeddings,
    queue: KeyEmbeddings,
    domain_groups: Tensor,
    temperature: float,
) -> Tensor:
    """Equations 2 to 4, 12 and 13. Domains with the same value in `domain_groups` count as one."""
    positive = (queries * keys.vectors).sum(dim=1, keepdim=True)
    is_other_group = domain_groups[keys.domains][:, None] != domain_groups[queue.domains]
    negative = (queries @ queue.vectors.T).masked_fill(is_other_group, -torch.inf)
    return -(torch.cat([positive, negative], dim=1) / temperature).log_softmax(dim=1)[:, 0].mean()


def _compute_matching_entropies(
    queries: Tensor, keys: Tensor, queue: Tensor, temperature: float, is_symmetric: bool
) -> Tensor:
    """Equations 5 to 7, for each sample. SRA is not symmetric: it takes the query's entropy."""
    log_query = (queries @ queue.T / temperature).log_softmax(dim=1)
    if not is_symmetric:
        return -(log_query.exp() * log_query).sum(dim=1)
    log_key = (keys @ queue.T / temperature).log_softmax(dim=1)
    return -(log_query.exp() * log_key + log_key.exp() * log_query).sum(dim=1) / 2


def _round_down(value: float) -> int:
    """Floor with a tolerance: in floating point, 3 × 0.15 × 20 is just below 9."""
    return math.floor(round(value, 9))


def compute_easy_fraction(fraction_done: float, step_width: float, step_height: float) -> float:
    """Equation 10."""
    return min(_round_down(fraction_done / step_width) * step_height, 1)


def compute_cross_domain_loss(
    queries: Tensor,
    keys: KeyEmbeddings,
    queue: KeyEmbeddings,
    source_count: int,
    easy_fraction: float,
    temperature: float,
    *,
    pools_sources: bool,
    is_symmetric: bool = True,
) -> Tensor:
    """Equations 8, 9, 11 and 14 to 16, over the `easy_fraction` of samples with least entropy."""
    if not easy_fraction:
        return queries.new_zeros(())

    def compute_entropies(query_domain: int, queue_domain: int) -> Tensor:
        candidates = queue.vectors[queue.domains == queue_domain]
        rows = (keys.domains == query_domain) & (len(candidates) > 0)
        return _compute_matching_entropies(
            queries[rows], keys.vectors[rows], candidates, temperature, is_symmetric
        )

    target_domain = source_count
    to_target = [compute_entropies(source, target_domain) for source in range(source_count)]
    to_sources = [compute_entropies(target_domain, source) for source in range(source_count)]
    pools = (
        [torch.cat(to_target), torch.cat(to_sources)] if pools_sources else to_target + to_sources
    )
    easiest = [pool.sort().values[: _round_down(easy_fraction * len(pool))] for pool in pools]
    pair_count = torch.where(keys.domains == target_domain, source_count, 1).sum()
    return torch.cat(easiest).sum() / (easy_fraction * pair_count)
