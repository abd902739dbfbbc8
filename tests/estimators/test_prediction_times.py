"""Models on rows that end at a time: they never see the future, and share the past."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score

import pytsm
from pytsm.nn import GRUD

QUICK = {"hidden_size": 8, "summary_size": 8, "n_members": 1, "max_epochs": 1, "random_state": 0}
TINY_ATTENTION = {"width": 8, "n_members": 1, "max_epochs": 1, "random_state": 0}
MODELS = {
    "grud": pytsm.Classifier(encoder="grud", **QUICK),
    "attention": pytsm.Classifier(encoder="attention", trees=False, **QUICK),
    "joint": pytsm.Classifier(encoder="joint", trees=False, **QUICK),
    "summary": pytsm.Classifier(encoder="summary", **QUICK),
    "bidirectional": pytsm.GRUDClassifier(bidirectional=True, **QUICK),
    "hitanet": pytsm.HiTANetClassifier(**TINY_ATTENTION),
    "causal hitanet": pytsm.HiTANetClassifier(causal=True, time_bias=True, **TINY_ATTENTION),
}


def arrays(seed, count=12, steps=7):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, steps, 3))
    x[rng.random(x.shape) < 0.4] = np.nan
    return x, (0.5 + rng.random((count, steps))).cumsum(1)


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    steps = pytsm.Panel.from_array(*arrays(0)).each_step()
    cases = pytsm.Panel.from_array(*arrays(0)).at(steps.ids, steps.prediction_times + 0.3)
    return MODELS[request.param].fit(cases, np.arange(len(cases)) % 2)


@pytest.mark.filterwarnings("ignore:.*another unit")
@settings(max_examples=8)
@given(seed=st.integers(1, 999), now=st.floats(0, 7))
def test_changing_the_future_changes_nothing(model, seed, now):
    x, times = arrays(seed, 4)
    future = times > now
    changed = np.where(future[..., None], 1e4 * arrays(seed + 1, 4)[0], x), times + 50 * future
    ids, moments = np.tile(np.arange(4), 3), np.repeat([now / 2, now, now + 99], 4)
    past = moments <= now
    known = pytsm.Panel.from_array(x, times, (~future).sum(1))
    alone = np.vstack(
        [
            model.predict_proba(known.at(*pair))
            for pair in zip(ids[past], moments[past], strict=True)
        ]
    )
    for values in ((x, times), changed):
        together = model.predict_proba(pytsm.Panel.from_array(*values).at(ids, moments))
        assert_allclose(together[past], alone, atol=1e-5)


def test_each_step_and_at_use_one_formula(model):
    panel = pytsm.Panel.from_array(*arrays(1, 3))
    steps = panel.each_step()
    alone = [
        model.predict_proba(panel.at(*pair)) for pair in zip(steps.ids, panel.times, strict=True)
    ]
    assert_allclose(model.predict_proba(steps), np.vstack(alone), atol=1e-5)


def test_rows_that_share_a_past_are_computed_once(monkeypatch):
    read, forward = [], GRUD.forward

    def count(layer, x, times, lengths):
        read.append(int(lengths.sum()))
        return forward(layer, x, times, lengths)

    monkeypatch.setattr(GRUD, "forward", count)
    steps = pytsm.Panel.from_array(*arrays(0, 10, 50)).each_step()
    model = pytsm.GRUDClassifier(**QUICK).fit(steps, np.arange(500) % 2)
    assert sum(read) == 500
    model.predict(steps)
    assert sum(read) == 1000


@pytest.mark.parametrize("summary_size", [0, 8])
def test_the_wait_is_an_input(summary_size):
    rng = np.random.default_rng(0)
    panel, waits = pytsm.Panel.from_array(rng.normal(size=(300, 3, 1))), rng.exponential(size=300)
    cases, y = panel.at(panel.ids, 2 + waits), waits > 0.7
    options = QUICK | {"summary_size": summary_size, "max_epochs": 30, "learning_rate": 0.05}
    model = pytsm.GRUDClassifier(**options).fit(cases[:200], y[:200])
    assert roc_auc_score(y[200:], model.predict_proba(cases[200:])[:, 1]) > 0.95


def test_thinned_epochs_keep_the_rate_of_a_rare_label(monkeypatch):
    monkeypatch.setattr("pytsm.training.supervision._FEWEST_DRAWN", 0)
    steps = pytsm.Panel.from_array(*arrays(0, 200, 30)).each_step()
    y = np.random.default_rng(0).random(len(steps)) < 0.05
    model = pytsm.Classifier(**QUICK | {"max_epochs": 10, "batch_size": 16}).fit(steps, y)
    assert model.predict_proba(steps)[:, 1].mean() == pytest.approx(y.mean(), abs=0.012)
