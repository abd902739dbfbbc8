import numpy as np
import pytest
import torch

import pytsm
from tests.estimator_contract import EstimatorContract, small_cohort


class TestContract(EstimatorContract):
    estimator = pytsm.GRUDClassifier(hidden_size=8, max_epochs=2, n_members=2)
    changes = {  # noqa: RUF012
        "hidden_size": 5,
        "summary_size": 0,
        "variant": "forward",
        "num_layers": 2,
        "bidirectional": True,
        "dropout": 0.5,
        "head_dropout": 0.7,
        "n_members": 1,
    }


def small(**options):
    quick = {"hidden_size": 8, "n_members": 1, "max_epochs": 3, "random_state": 0}
    return pytsm.GRUDClassifier(**quick | options)


def test_summaries_too_large_to_remember_give_the_same_model(monkeypatch):
    panel, y = small_cohort()
    remembered = small().fit(panel, y).predict_proba(panel)
    monkeypatch.setattr("pytsm.training.inputs.ScaledRows.for_many_passes", lambda inputs: inputs)
    np.testing.assert_array_equal(small().fit(panel, y).predict_proba(panel), remembered)


def test_a_variable_that_is_never_observed():
    """Nothing was learned about it, so seeing it later changes nothing."""
    panel, y = small_cohort()
    values = panel.values
    values[:, 1] = np.nan
    blind = panel.with_values(values)
    model = small().fit(blind, y)
    assert np.isfinite([model.history_[0].training_loss, model.history_[0].validation_loss]).all()
    np.testing.assert_array_equal(model.predict_proba(panel), model.predict_proba(blind))
    assert model.decay_curves()["b"].isna().all()


def test_tiny_and_empty_inputs():
    x = np.random.default_rng(0).normal(size=(3, 1, 1))
    panel = pytsm.Panel.from_array(x, lengths=[1, 0, 1])
    model = small().fit(panel, [0, 1, 2])
    assert np.isfinite(model.predict_proba(panel)).all()
    assert np.isfinite(model.predict_proba(panel[[1]])).all()
    assert model.predict_proba(panel[:0]).shape == (0, 3)


def test_real_times_reach_the_network():
    rng = np.random.default_rng(0)
    y = np.arange(400) % 2
    times = (rng.exponential(size=(400, 8)) * (1 + 4 * y[:, None])).cumsum(1)
    panel = pytsm.Panel.from_array(np.ones((400, 8, 1)), times)
    model = small(max_epochs=15, learning_rate=0.03).fit(panel[:300], y[:300])
    assert model.score(panel[300:], y[300:]) > 0.85


def test_decay_curves_follow_the_weights():
    panel, y = small_cohort()
    model = small(max_epochs=1).fit(panel, y)
    layer = model.network_[0].encoder.layer
    layer.decay_x_weight.data[:] = torch.tensor([np.log(2), 0, -1])
    layer.decay_x_bias.data.zero_()
    curves = model.decay_curves(np.array([0, 1, 2]) * model.scaling_.time_scale)
    np.testing.assert_allclose(curves.T, [[1, 0.5, 0.25], [1, 1, 1], [1, 1, 1]], 1e-6)

    (ax,) = pytsm.plot.decay(model, ["A"]).axes
    assert [text.get_text() for text in ax.get_legend().texts] == ["a", "2 others"]
    np.testing.assert_allclose(ax.lines[-1].get_ydata(), model.decay_curves()["a"])
    assert len(pytsm.plot.decay(model).axes[0].get_legend().texts) == 3
    with pytest.raises(ValueError, match="variables must be among"):
        pytsm.plot.decay(model, ["z"])
    with pytest.raises(ValueError, match="variant='decay'"):
        small(variant="mean", max_epochs=1).fit(panel, y).decay_curves()
