"""Classifier and Regressor: every encoder, every task, and the shared training options."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score

import pytsm
from pytsm.datasets import simulate_visits
from pytsm.encoders.attention import AttentionEncoder
from pytsm.features.scaling import Scaling
from pytsm.training.inputs import ScaledRows
from tests.estimator_contract import EstimatorContract, small_cohort

PANEL, Y = small_cohort(200)
FRESH, TRUTH = small_cohort(200, seed=1)
QUICK = {"hidden_size": 8, "summary_size": 16, "n_members": 1, "max_epochs": 10, "batch_size": 32}
QUICK |= {"learning_rate": 0.02, "random_state": 0}


def classifier(**options):
    return pytsm.Classifier(**QUICK | options)


def regressor(**options):
    return pytsm.Regressor(**QUICK | options)


class MeanEncoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.LazyLinear(4)

    def forward(self, batch):
        return self.layer(batch.x.nanmean(1).nan_to_num()).tanh()


class TestClassifier(EstimatorContract):
    estimator = classifier(max_epochs=2)
    changes = {  # noqa: RUF012
        "encoder": "summary",
        "trees": False,
        "hidden_size": 5,
        "summary_size": 0,
        "dropout": 0.5,
        "head_dropout": 0.7,
        "n_members": 2,
    }


class TestRegressor(EstimatorContract):
    estimator = regressor(max_epochs=2, trees=False)
    changes = {"loss": "absolute", "quantiles": [0.2, 0.7]}  # noqa: RUF012
    tested_elsewhere = (*EstimatorContract.tested_elsewhere, *TestClassifier.changes)

    def output(self, model, X):
        return model.predict(X)


@pytest.mark.parametrize("encoder", ["grud", "attention", "joint", "summary", MeanEncoder()])
def test_any_encoder_learns_classes_and_numbers(encoder):
    alone = {"encoder": encoder, "trees": False, "summary_size": 16 * (encoder == "summary")}
    risk = classifier(**alone).fit(PANEL, Y).predict_proba(FRESH)[:, 1]
    assert roc_auc_score(TRUTH, risk) > 0.9
    assert regressor(**alone).fit(PANEL, 100 + 10.0 * Y).score(FRESH, 100 + 10.0 * TRUTH) > 0.5


@pytest.mark.parametrize("encoder", ["auto", "grud", "summary"])
def test_visits_feed_the_encoders_too(encoder):
    visits, _ = simulate_visits(200)
    y = visits.select(["trigger"]).presence()[:, 0]
    model = classifier(encoder=encoder, max_epochs=3).fit(visits[:150], y[:150])
    assert roc_auc_score(y[150:], model.predict_proba(visits[150:])[:, 1]) > 0.9


def test_an_own_encoder_is_saved_without_its_code(tmp_path):
    module = MeanEncoder()
    model = classifier(encoder=module, max_epochs=1).fit(PANEL, Y)
    assert module.layer.has_uninitialized_params()
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match=r"encoder=MeanEncoder\("):
        pytsm.load(tmp_path / "model")
    loaded = pytsm.load(tmp_path / "model", encoder=MeanEncoder())
    assert_array_equal(loaded.predict_proba(PANEL), model.predict_proba(PANEL))
    with pytest.raises(ValueError, match="encoder must be"):
        classifier(encoder="lstm").fit(PANEL, Y)


def test_quantiles_of_several_targets_cover_their_share():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, 2, 1))
    y = x[:, 1] * [1, -50] + rng.normal(size=(1500, 2)) * [1, 20]
    hidden = np.where(rng.random(y.shape) < 0.2, np.nan, y)
    model = regressor(quantiles=[0.9, 0.1, 0.5], batch_size=128).fit(x[:1000], hidden[:1000])
    predicted = model.predict(x[1000:])
    assert predicted.shape == (500, 2, 3) and (np.diff(predicted[..., [1, 2, 0]]) >= 0).all()
    assert_allclose((y[1000:, :, None] <= predicted).mean(0), [[0.9, 0.1, 0.5]] * 2, atol=0.07)
    assert model.score(x[1000:], hidden[1000:]) > 0.55


def test_a_constant_target_is_predicted_exactly():
    predicted = regressor(max_epochs=1).fit(PANEL, np.c_[np.full(200, 1e-6), Y]).predict(FRESH)
    assert_allclose(predicted[:, 0], 1e-6)


def test_an_unknown_label_teaches_nothing():
    censored = np.where((np.arange(200) % 4 > 1) & (Y == 1), np.nan, Y)
    y = pd.DataFrame({"soon": Y, "later": censored}, pd.Index(PANEL.ids, name="id"))
    model = classifier().fit(PANEL, y)
    assert model.predict_proba(FRESH)[TRUTH == 1, 1].mean() > 0.7  # as 0, they would halve it
    assert model.score(PANEL, y[["later", "soon"]]) > 0.9


def test_scikit_learn_scores_two_labels():
    scores = cross_val_score(classifier(), PANEL, np.c_[Y, 1 - Y], cv=2, scoring="roc_auc")
    assert scores.min() > 0.9


@pytest.mark.parametrize("trees", [False, True])
def test_weights_move_the_rate(trees):
    x, y = np.zeros((400, 1, 1)), np.arange(400) % 4 == 0

    def rate(sample_weight=None, **options):
        model = classifier(trees=trees, max_epochs=3, **options).fit(x, y, None, sample_weight)
        return model.predict_proba(x[:1])[0, 1]

    assert rate() == pytest.approx(0.25, abs=0.05)
    assert rate(class_weight="balanced") == pytest.approx(0.5, abs=0.05)
    assert rate(class_weight={True: 9}) == rate(1 + 8 * y) == pytest.approx(0.75, abs=0.05)


def test_rows_of_weight_zero_teach_nothing():
    kept = np.arange(200) % 3 > 0
    weights = pd.Series(kept, pd.Index(PANEL.ids, name="id"))[::-1]
    first, second = (
        classifier(max_epochs=2).fit(PANEL, y, sample_weight=weights).predict_proba(FRESH)
        for y in (Y, np.where(kept, Y, 1 - Y))
    )
    assert_array_equal(first, second)


def test_eval_set_is_what_validation_sees():
    model = classifier(trees=False).fit(PANEL, Y, eval_set=[(FRESH, TRUTH)])
    loss = -np.log(model.predict_proba(FRESH)[np.arange(200), TRUTH]).mean()
    assert min(model.history_[0].validation_loss) == pytest.approx(loss, rel=1e-4)


def test_a_warm_start_goes_on_from_the_present_model():
    model = classifier(trees=False, warm_start=True).fit(PANEL, Y)
    before = model.predict_proba(PANEL)
    model.set_params(max_epochs=1, learning_rate=1e-9).fit(FRESH[:20:2], TRUTH[:20:2])
    assert_allclose(model.predict_proba(PANEL), before, atol=1e-5)
    with pytest.raises(ValueError, match="classes 7"):
        model.fit(PANEL, 7 * Y)
    with pytest.raises(ValueError, match="cannot change 'hidden_size'"):
        model.set_params(hidden_size=3).fit(PANEL, Y)


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (classifier(), {"sample_weight": -np.ones(200)}, "from 0"),
        (classifier(), {"sample_weight": np.zeros(200)}, "all rows are 0"),
        (classifier(), {"eval_set": FRESH}, "one pair"),
        (classifier(), {"eval_set": (FRESH, TRUTH + 5)}, "classes 5, 6"),
        (classifier(class_weight={"x": 2}), {}, "class_weight names 'x'"),
        (classifier(encoder=torch.nn.Identity()), {}, "series, width"),
        (classifier(encoder="summary", summary_size=0), {}, "summary_size"),
        (regressor(quantiles=[0.5, 2]), {}, "between 0 and 1"),
        (regressor(), {"y": ["a"] * 200}, "must hold numbers"),
        (regressor(), {"y": np.full((200, 2), np.nan)}, "no known value"),
        (regressor(), {"y": np.where(Y, np.nan, 1)}, "missing for the id"),
    ],
)
def test_bad_input_is_named(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model.fit(PANEL, **{"y": Y} | arguments)


def test_members_in_threads_give_the_model_that_one_thread_gives(set_threads):
    results = []
    for threads in (1, 2):
        set_threads(threads)
        results.append(classifier(n_members=3, max_epochs=2).fit(PANEL, Y).predict_proba(FRESH))
        assert torch.get_num_threads() == threads
    assert_allclose(*results, atol=1e-6)
    with pytest.raises(FloatingPointError, match="learning_rate"):
        classifier(n_members=3, learning_rate=1e30).fit(PANEL, Y)


def test_attention_on_sparse_values_equals_dense():
    scaling = Scaling.fit(PANEL)
    encoder = AttentionEncoder(scaling, 8, input_dropout=0.3)
    results = []
    for sparse in (False, True):
        inputs = ScaledRows.of(scaling, PANEL.as_sparse() if sparse else PANEL, torch.device("cpu"))
        batch = inputs.sparse_if_quicker().batch(np.arange(9))
        assert isinstance(batch.values, tuple) == sparse
        torch.manual_seed(0)
        vectors = encoder(batch)
        results.append((vectors, torch.autograd.grad(vectors.sin().sum(), encoder.values.weight)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "model",
    [
        classifier(),
        classifier(encoder="summary"),
        regressor(),
        pytsm.GRUDClassifier(**QUICK),
        pytsm.HiTANetClassifier(width=16, n_members=1, max_epochs=15, random_state=0),
    ],
    ids=["blend", "summary", "regressor", "grud", "hitanet"],
)
def test_explain_finds_a_planted_spike(model):
    rng = np.random.default_rng(0)
    x, y, when = rng.normal(size=(440, 8, 3)), np.arange(440) % 2, rng.integers(8, size=440)
    x[rng.random(x.shape) < 0.3] = np.nan
    x[y == 1, when[y == 1], 1] = 7
    panel = pytsm.Panel.from_array(x, static=rng.normal(size=(440, 1)))
    model.fit(panel[:400], y[:400])
    by_measurement = {"by": "measurement"} if isinstance(model, pytsm.HiTANetClassifier) else {}
    table = model.explain(panel[401::2], **by_measurement)
    top = table.loc[table.groupby("row")["importance"].idxmax()]
    assert ((top["variable"] == "x1") & (top["time"] == when[401::2])).mean() >= 0.9
    measured = table.dropna(subset="time")
    assert_array_equal(measured["value"], x[401::2][~np.isnan(x[401::2])].astype(np.float32))
    assert model.embed(panel[:5]).shape == (5, model.network_[0].width)
    assert model.explain(panel[:0]).empty
