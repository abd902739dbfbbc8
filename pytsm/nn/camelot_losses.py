"""CAMELOT's three losses."""

import torch
from torch import Tensor
from torch.nn import functional


def cluster_outcome_loss(
    cluster_logits: Tensor,
    outcome_logits: Tensor,
    targets: Tensor,
    prior: Tensor,
    sample_weight: Tensor | None = None,
) -> Tensor:
    """The class-weighted cross-entropy, as an exact expectation over each row's cluster.

    The classes' weights go as 1 / prior and sum to 1. They also shift the logits here, so that
    ``outcome_logits`` learn the probabilities without those weights.

    Args:
        cluster_logits: [B,K], each row's logits of the clusters.
        outcome_logits: [K,C], each cluster's logits of the classes.
        targets: [B], each row's class.
        prior: [C], the share of each class.
        sample_weight: [B], a factor on each row's loss.

    Returns:
        The mean over the rows.

    Example:
        >>> loss = cluster_outcome_loss(logits, network.cluster_outcomes(), y, prior)
    """
    shift = prior.log().neg()
    expected = cluster_logits.softmax(1) @ (outcome_logits + shift).log_softmax(1)  # [B,C]
    if sample_weight is not None:
        expected = expected * sample_weight[:, None]
    total = functional.nll_loss(
        expected, targets, shift.softmax(0).to(expected.dtype), reduction="sum"
    )
    return total / targets.shape[0]


def cluster_balance_loss(cluster_logits: Tensor) -> Tensor:
    """A loss that is least when a batch uses all clusters alike.

    Args:
        cluster_logits: [B,K], each row's logits of the clusters.

    Returns:
        ``sum(p log p)`` over the clusters' shares of the batch. The shares count hard assignments,
        plus one each, and take their gradient from the soft ones. Soft shares alone would also be
        even if every row were undecided.

    Example:
        >>> loss = cluster_balance_loss(network(x).cluster_logits)
    """
    soft = cluster_logits.softmax(1)
    hard = torch.zeros_like(soft).scatter(1, soft.argmax(1, keepdim=True), 1.0)
    shares = ((hard + (soft - soft.detach())).sum(0) + 1) / sum(soft.shape)
    return (shares * shares.log()).sum()


def cluster_separation_loss(clusters: Tensor) -> Tensor:
    """A loss that is least when the clusters' vectors lie far apart.

    Args:
        clusters: [K,width]. They are scaled to unit length first, or growing them would lower the
            loss without end.

    Returns:
        Minus the mean squared distance between two of them.

    Example:
        >>> loss = cluster_separation_loss(network.clusters)
    """
    unit = functional.normalize(clusters, dim=1)
    count = unit.shape[0]
    # The mean squared distance between two points is twice their variance.
    return -2 * unit.var(0, correction=int(count > 1)).sum()
