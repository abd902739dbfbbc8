import math

import pytest
import torch

from pytsm.nn.ranking import pairwise_loss, root_rank_loss, triplet_loss

LOSSES = [root_rank_loss, triplet_loss, pairwise_loss]


def batch(labels, scale=1.0):
    torch.manual_seed(0)
    codes = (scale * torch.randn(len(labels), 8, dtype=torch.float64)).requires_grad_()
    labels = torch.tensor(labels)
    return codes, torch.cdist(codes, codes, p=1), labels[:, None] == labels


def test_losses_follow_their_formulas():
    labels = [0, 1, 0, 2, 1, 0]
    _, d, similar = batch(labels)
    positives = {0: 2, 1: 4, 2: 5, 4: 1, 5: 0}  # row 3 has none
    excess = [
        [(d[q, i] - d[q, j]).item() for j in range(6) if labels[j] != labels[q]]
        for q, i in positives.items()
    ]
    ranks = [100 // len(row) * sum(1 / (1 + math.exp(-e)) for e in row) for row in excess]
    expected = sum(rank**0.4 for rank in ranks) / 5
    assert root_rank_loss(d, similar, 0.4, population=100).item() == pytest.approx(expected)
    hinges = [max(0, 2 + e) for row in excess for e in row]
    assert triplet_loss(d, similar, 2).item() == pytest.approx(sum(hinges) / len(hinges))
    expected = d[similar & (d > 0)].mean() + (9 - d[~similar]).relu().mean()
    assert pairwise_loss(d, similar, 9).item() == pytest.approx(expected.item())


def test_wide_separated_codes_keep_a_finite_gradient():
    labels = torch.tensor([0, 0, 1, 1])
    codes = (2.0 * labels[:, None] - 1).repeat(1, 1024).requires_grad_()
    root_rank_loss(1024 - codes @ codes.T, labels[:, None] == labels).backward()
    assert codes.grad.isfinite().all()


@pytest.mark.parametrize("loss", [root_rank_loss, triplet_loss])
@pytest.mark.parametrize("labels", [[0], [0, 0, 0], [0, 1, 2]])
def test_a_batch_without_triplets_teaches_nothing(loss, labels):
    codes, distances, similar = batch(labels)
    value = loss(distances, similar)
    value.backward()
    assert value == 0
    assert not codes.grad.any()


@pytest.mark.parametrize("loss", LOSSES)
def test_mismatched_shapes_are_refused(loss):
    with pytest.raises(ValueError, match=r"\[batch, batch\]"):
        loss(torch.zeros(3, 4), torch.zeros(3, 4, dtype=torch.bool))
