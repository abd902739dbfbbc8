"""CAMELOT's three losses."""

import torch
from torch import Tensor
from torch.nn import functional


def cluster_outcome_loss(
    cluster_logits: Tensor, outcome_logits: Tensor, targets: Tensor, prior: Tensor
) -> Tensor:
    """The class-weighted cross-entropy, as an exact expectation over each row's cluster.

    ``cluster_logits`` is [B,K], ``outcome_logits`` [K,C], ``targets`` [B] and ``prior`` [C], the
    share of each class. The weights go as 1 / prior and sum to 1. They also shift the logits here,
    so that ``outcome_logits`` learn the unweighted probabilities.
    """
    shift = prior.log().neg()
    expected = cluster_logits.softmax(1) @ (outcome_logits + shift).log_softmax(1)  # [B,C]
    total = functional.nll_loss(
        expected, targets, shift.softmax(0).to(expected.dtype), reduction="sum"
    )
    return total / targets.shape[0]


def cluster_balance_loss(cluster_logits: Tensor) -> Tensor:
    """``sum(p log p)`` over the clusters' shares of the batch: least when all are used alike.

    The shares count hard assignments, plus one each, and take their gradient from the soft ones.
    Soft shares would be as content with rows that are all undecided.
    """
    soft = cluster_logits.softmax(1)
    hard = torch.zeros_like(soft).scatter(1, soft.argmax(1, keepdim=True), 1.0)
    shares = ((hard + (soft - soft.detach())).sum(0) + 1) / sum(soft.shape)
    return (shares * shares.log()).sum()


def cluster_separation_loss(clusters: Tensor) -> Tensor:
    """Minus the mean squared distance between two of the ``clusters`` [K,width].

    They are scaled to unit length first; otherwise growing them lowers the loss without end.
    """
    unit = functional.normalize(clusters, dim=1)
    count = unit.shape[0]
    # The mean squared distance between two points is twice their variance.
    return -2 * unit.var(0, correction=int(count > 1)).sum()
