"""Losses that teach codes to rank similar rows first, from the pairs within one batch.

Each takes ``distances`` [B,B] between the rows' relaxed codes, such as ``torch.cdist(h, h, p=1)``,
and ``similar`` [B,B], true for the pairs that should be near. The diagonals are ignored. A query's
positive is the next similar row, so shuffle the batch; its negatives are all dissimilar rows.
"""

import torch
from torch import Tensor
from torch.nn import functional


def _pairs(distances: Tensor, similar: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The similar and the dissimilar pairs, and how far each column comes after its row."""
    if distances.dim() != 2 or not distances.shape == similar.shape == distances.shape[::-1]:
        raise ValueError(
            "distances and similar must both be [batch, batch], not "
            f"{list(distances.shape)} and {list(similar.shape)}"
        )
    rows = torch.arange(distances.shape[0], device=distances.device)
    ahead = (rows - rows[:, None]) % distances.shape[0]
    return similar.bool() & (ahead > 0), ~similar.bool() & (ahead > 0), ahead


def _triplets(distances: Tensor, similar: Tensor) -> tuple[Tensor, Tensor]:
    """d(query, positive) - d(query, column) [B,B], and where that is a whole triplet."""
    positive, negative, ahead = _pairs(distances, similar)
    chosen = ahead.masked_fill(~positive, distances.shape[0]).argmin(1, keepdim=True)
    return distances.gather(1, chosen) - distances, negative & positive.any(1, keepdim=True)


def _mean(values: Tensor, counted: Tensor) -> Tensor:
    return torch.where(counted, values, 0).sum() / counted.sum().clamp(min=1)


def root_rank_loss(
    distances: Tensor, similar: Tensor, power: float = 0.3, population: int | None = None
) -> Tensor:
    """The r-th root rank loss of Song et al. (2018), which puts similar rows first.

    It is the mean over queries of::

        (floor(M / s) * sum_j sigmoid(d(query, positive) - d(query, negative_j))) ** power

    The sum over the batch's s negatives estimates the positive's rank among all M, the
    ``population``; by default M = s. The root makes mistakes near the top of the list cost most.

    Args:
        distances: [B,B], between the relaxed codes of a shuffled batch.
        similar: [B,B], true for the pairs that should be near.
        power: 1/r.
        population: M.

    Returns:
        The loss, as a scalar.

    Example:
        >>> root_rank_loss(torch.cdist(h, h, p=1), labels[:, None] == labels).backward()
    """
    excess, whole = _triplets(distances, similar)
    # In logarithms: the plain sum underflows to 0, where the root's slope is infinite.
    terms = functional.logsigmoid(excess).masked_fill(~whole, torch.finfo(excess.dtype).min)
    log_rank = terms.logsumexp(1)
    if population is not None:
        log_rank = log_rank + (population // whole.sum(1).clamp(min=1)).clamp(min=1).to(terms).log()
    return _mean((power * log_rank).exp(), whole.any(1))


def triplet_loss(distances: Tensor, similar: Tensor, margin: float = 4.0) -> Tensor:
    """The mean of ``relu(margin + d(query, positive) - d(query, negative))``.

    Args:
        distances: [B,B], between the relaxed codes of a shuffled batch.
        similar: [B,B], true for the pairs that should be near.
        margin: By how much a positive should be nearer than a negative.

    Returns:
        The loss, as a scalar.

    Example:
        >>> triplet_loss(torch.cdist(h, h, p=1), labels[:, None] == labels).backward()
    """
    excess, whole = _triplets(distances, similar)
    return _mean((margin + excess).relu(), whole)


def pairwise_loss(distances: Tensor, similar: Tensor, margin: float = 4.0) -> Tensor:
    """The mean ``d`` of similar pairs plus the mean ``relu(margin - d)`` of dissimilar ones.

    Args:
        distances: [B,B], between the relaxed codes of a shuffled batch.
        similar: [B,B], true for the pairs that should be near.
        margin: The distance beyond which a dissimilar pair costs nothing.

    Returns:
        The loss, as a scalar.

    Example:
        >>> pairwise_loss(torch.cdist(h, h, p=1), labels[:, None] == labels).backward()
    """
    positive, negative, _ = _pairs(distances, similar)
    return _mean(distances, positive) + _mean((margin - distances).relu(), negative)
