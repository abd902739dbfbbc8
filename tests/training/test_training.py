import copy

import numpy as np
import pytest
import torch
from torch import nn

from pytsm.training.adam import Adam, Group
from pytsm.training.loop import cosine, train


def run(validate=None, rate=0.1, loss=None, steps=3, **settings):
    network = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    x = torch.randn(8, 2)
    history = train(
        network,
        loss or (lambda rows: (network(x[rows]) - x[rows]).square().mean()),
        lambda: [np.arange(8)] * steps,
        validate and (lambda: validate(network)),
        groups=[Group(network.parameters(), rate)],
        **settings,
    )
    return network, history


@pytest.mark.parametrize("averaging", [0.0, 0.5])
def test_the_best_epochs_weights_are_restored(averaging):
    losses, states = iter([3, 1, 2, 4]), []

    def validate(network):
        assert not network.training and not torch.is_grad_enabled()
        states.append(copy.deepcopy(network.state_dict()))
        return next(losses)

    network, history = run(validate, max_epochs=4, averaging=averaging)
    assert (history.validation_loss, history.best_epoch) == ([3, 1, 2, 4], 1)
    torch.testing.assert_close(network.state_dict(), states[1], rtol=0, atol=0)
    assert not torch.equal(states[1]["0.weight"], states[3]["0.weight"])
    assert not network.training


@pytest.mark.parametrize(
    ("patience", "steps", "epochs"), [(1, 1, 2), (4, 1, 5), (None, 1, 9), ("auto", 20, 6)]
)
def test_patience(patience, steps, epochs):
    _, history = run(lambda network: 1.0, max_epochs=9, patience=patience, steps=steps)
    assert len(history.training_loss) == epochs


def test_without_validation_the_last_epoch_stays():
    _, history = run(max_epochs=4, patience=1)
    assert history.best_epoch == 3
    assert history.training_loss[-1] < history.training_loss[0]


def test_a_schedule_sees_the_share_done():
    seen = []
    run(max_epochs=2, steps=2, schedule=lambda done: seen.append(done) or 1.0)
    assert seen == [0.125, 0.375, 0.625, 0.875]
    assert [cosine(0), cosine(0.5), cosine(1)] == pytest.approx([0, 0.5, 0])


def test_a_loss_that_is_not_finite_is_an_error():
    with pytest.raises(FloatingPointError, match="learning_rate"):
        run(rate=1e30, max_epochs=3)


@pytest.mark.parametrize(("verbose", "shown"), [(True, True), (False, False), (None, False)])
def test_progress_goes_to_stderr(capsys, verbose, shown):
    run(max_epochs=2, verbose=verbose, description="[b]Work")
    out, err = capsys.readouterr()
    assert not out
    assert ("[b]Work" in err and "epoch 2" in err) if shown else not err


@pytest.mark.parametrize("max_norm", [None, 0.05])
def test_adam_equals_torchs(max_norm):
    ours = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 1))
    ours.to(memory_format=torch.channels_last)
    theirs, x = copy.deepcopy(ours), torch.randn(5, 2, 3, 3)
    unused = nn.Parameter(torch.ones(2))
    adam = Adam(
        [Group(ours[0].parameters(), 0.01, 0.3), Group([*ours[2].parameters(), unused], 0.02)],
        max_norm,
    )
    adamw = torch.optim.AdamW(
        [
            {"params": theirs[0].parameters(), "lr": 0.005, "weight_decay": 0.3},
            {"params": theirs[2].parameters(), "lr": 0.01, "weight_decay": 0.0},
        ]
    )
    for _ in range(10):
        adam.step(ours(x).square().mean(), rate_factor=0.5)
        adamw.zero_grad()
        theirs(x).square().mean().backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), max_norm or np.inf)
        adamw.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert unused.tolist() == [1, 1]
