"""The trees and the linear model beside the networks, and long dense series."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import pytsm
from pytsm.estimators.ridge import Ridge

QUICK = {"hidden_size": 8, "summary_size": 8, "n_members": 1, "max_epochs": 3, "random_state": 0}


def rhythms(count, steps, seed=0):
    """Noisy waves of three frequencies, which no statistic tells apart."""
    rng, y = np.random.default_rng(seed), np.arange(count) % 3
    waves = np.sin(np.arange(steps) * (0.6 + 0.2 * y[:, None]) + 7 * rng.random((count, 1)))
    return (waves + 0.3 * rng.normal(size=waves.shape))[..., None], y


@pytest.mark.parametrize("kind", [pytsm.Classifier, pytsm.GRUDClassifier])
def test_few_long_series_are_learned_and_saved(kind, tmp_path):
    model, (new, truth) = kind(**QUICK).fit(*rhythms(24, 400)), rhythms(30, 400, seed=1)
    assert model.score(new, truth) > 0.9
    model.save(tmp_path / "model")
    assert_allclose(pytsm.load(tmp_path / "model").predict_proba(new), model.predict_proba(new))
    assert np.isfinite(model.explain(new[:2])["importance"]).all()


def test_merged_steps_show_no_row_its_future():
    x, y = rhythms(12, 400)
    model = pytsm.Classifier(**QUICK).fit(x, y)
    assert model.merged_steps_ == 3
    ends = np.array([0, 1, 2, 3, 100, 101, 102])
    together = model.predict_proba(pytsm.Panel.from_array(x).at(0 * ends, ends))
    alone = [model.predict_proba(x[:1, : end + 1]) for end in ends]
    assert_allclose(together, np.vstack(alone), atol=1e-5)


def test_noise_gives_modest_probabilities():
    x = np.random.default_rng(0).normal(size=(300, 30, 2))
    model = pytsm.Classifier(**QUICK).fit(x[:100], np.arange(100) % 2)
    assert np.abs(model.predict_proba(x[100:]) - 0.5).mean() < 0.1


def test_copies_in_one_group_do_not_vouch_for_each_other():
    features = np.random.default_rng(0).normal(size=(30, 500)).astype(np.float32).repeat(2, axis=0)
    targets = torch.tensor([-1.0, 1.0] * 15).repeat_interleave(2)

    def held_out_error(groups):
        start = Ridge.constant(features, np.zeros(1))
        _, outputs = start.improved(
            features, lambda o: (o[:, 0] - targets) ** 2, np.ones(60), groups
        )
        return np.square(outputs[:, 0] - targets.numpy()).mean()

    assert held_out_error(np.arange(60)) < 0.01
    assert held_out_error(np.arange(60) // 2) > 0.8


def test_a_warm_start_keeps_what_the_trees_and_the_linear_model_knew():
    (x, y), (new, truth) = rhythms(60, 40), rhythms(60, 40, seed=1)
    model = pytsm.Classifier(**QUICK, warm_start=True).fit(x, y)
    first_trees = model.blend_.terms[0][0]
    model.fit(x[y < 2][:6], y[y < 2][:6])
    assert model.blend_.terms[0][0] is first_trees
    assert model.score(new, truth) > 0.85
    before = model.predict_proba(new)
    model.set_params(learning_rate=1e-9).fit(x, (y + 1) % 3)
    assert_allclose(model.predict_proba(new), before, atol=1e-4)


def test_what_explain_gives_the_blend_adds_up_to_its_outputs():
    x, y = rhythms(60, 40)
    model = pytsm.Classifier(**QUICK).fit(x, y)
    rows, factors = model._inputs(x), np.tile([1.0, -1, 0], (60, 1))
    credit = np.hstack(model.blend_.contributions(rows, np.arange(60), factors)).sum(1)
    assert np.ptp((model.blend_.outputs(rows) * factors).sum(1) - credit) < 1e-3 < np.ptp(credit)
