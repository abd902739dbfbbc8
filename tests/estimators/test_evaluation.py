"""pytsm.evaluate: its scores, its intervals and its pictures."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import pytsm
from pytsm.metrics.bootstrap import GroupedRows
from pytsm.metrics.classification import class_scorer
from tests.estimator_contract import small_cohort

PANEL, Y = small_cohort(120)
QUICK = {"n_members": 1, "max_epochs": 4, "learning_rate": 0.03, "batch_size": 32}
QUICK |= {"encoder": "summary", "summary_size": 8, "trees": False, "random_state": 0}
RNG = np.random.default_rng(0)


def values(table, **wanted):
    for column, value in wanted.items():
        table = table[table[column] == value]
    return dict(zip(table["metric"], table["value"], strict=True))


def rows(count):
    return np.zeros((count, 1, 1))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(1, 3))
def test_a_resample_scores_as_its_rows_would(seed, digits):
    rng = np.random.default_rng(seed)
    groups, weights = rng.permutation(60) % 12, rng.random(60)
    y, risk = np.arange(60) % 3 == 0, rng.random(60).round(digits).clip(0.01, 0.99)
    counts = rng.integers(0, 3, (12, 1)).astype(float) + np.eye(12, 1)
    grouped = GroupedRows.of(groups, weights)
    scorer = class_scorer(np.c_[~y, y], np.c_[1 - risk, risk], np.array([0, 1]), 1, grouped)
    each = {"sample_weight": weights * counts[groups, 0]}
    expected = {
        "auroc": metrics.roc_auc_score(y, risk, **each),
        "auprc": metrics.average_precision_score(y, risk, **each),
        "f1": metrics.f1_score(y, risk > 0.5, **each),
        "precision": metrics.precision_score(y, risk > 0.5, **each),
        "recall": metrics.recall_score(y, risk > 0.5, **each),
        "accuracy": metrics.accuracy_score(y, risk > 0.5, **each),
        "log_loss": metrics.log_loss(y, risk, **each),
        "brier": metrics.brier_score_loss(y, risk, **each),
    }
    assert {metric: v[0] for (metric, _), v in scorer(counts).items()} == pytest.approx(expected)


def test_intervals_are_drawn_by_series():
    y, risk = RNG.random(300) < 0.3, RNG.random(300)
    once = pytsm.evaluate({"risk": risk}, rows(300), y)
    steps = pytsm.Panel.from_array(np.zeros((300, 20, 1))).each_step()
    repeated = pytsm.evaluate({"risk": risk.repeat(20)}, steps, y.repeat(20))
    pd.testing.assert_frame_equal(once, repeated)
    groups = np.arange(300).repeat(20)
    grouped = pytsm.evaluate({"risk": risk.repeat(20)}, rows(6000), y.repeat(20), groups)
    pd.testing.assert_frame_equal(once, grouped)
    brier = once.set_index("metric").loc["brier"]
    usual_width = 2 * 1.96 * np.std((risk - y) ** 2) / np.sqrt(300)
    assert brier["high"] - brier["low"] == pytest.approx(usual_width, rel=0.1)


def test_differences_are_paired():
    y = RNG.normal(size=200)
    guess = y + RNG.normal(size=200)
    table = pytsm.evaluate({"a": guess, "b": y + 0.99 * (guess - y)}, rows(200), y)
    first, second = (line for _, line in table[table["metric"] == "mae"].iterrows())
    assert first["low"] < second["value"] < first["value"]
    assert second["difference_low"] < second["difference"] < second["difference_high"] < 0


def test_the_positive_class_is_named_and_can_be_chosen():
    y = pd.Series(np.where((Y == 1) & (np.arange(120) < 60), "sepsis", "well"), PANEL.ids)
    model = pytsm.Classifier(**QUICK).fit(PANEL, y)
    chances = model.predict_proba(PANEL)
    for positive, place in ((None, 0), ("well", 1)):
        name = model.classes_[place]
        expected = metrics.average_precision_score(y == name, chances[:, place])
        table = pytsm.evaluate(model, PANEL, y[::-1], positive=positive, n_bootstrap=0)
        assert values(table, target=name)["auprc"] == pytest.approx(expected)
        scores = pytsm.metrics.classification_scores(y, chances, model.classes_, positive)
        assert (scores.positive, scores["auprc"]) == (name, pytest.approx(expected))
        legend = pytsm.plot.performance(model, PANEL, y, positive=positive).axes[0].get_legend()
        assert legend.texts[0].get_text().startswith(name)
    table = pytsm.evaluate({"model": model, "same": chances[:, 0]}, PANEL, y, n_bootstrap=0)
    assert values(table, model="same") == pytest.approx(values(table, model="model"))
    with pytest.raises(ValueError, match="not among the classes 'sepsis', 'well'"):
        pytsm.evaluate(model, PANEL, y, positive="ill")


def test_labels_are_scored_where_they_are_known():
    y = pd.DataFrame({"soon": Y, "late": np.where(np.arange(120) % 5, Y, np.nan)}, PANEL.ids)
    model = pytsm.Classifier(**QUICK).fit(PANEL, y)
    table = pytsm.evaluate(model, PANEL, y[["late", "soon"]], n_bootstrap=20)
    known, late = y["late"].notna(), model.predict_proba(PANEL)[:, 1]
    expected = metrics.brier_score_loss(y["late"][known], late[known])
    assert values(table, target="late")["brier"] == pytest.approx(expected)
    assert list(table["target"].unique()) == ["soon", "late", "(all)"]


@pytest.mark.parametrize("scoring", ["roc_auc", "average_precision"])
def test_scikit_learn_scores_a_table_of_two_labels(scoring):
    y = pd.DataFrame({"sick": Y, "well": 1 - Y}, pd.Index(PANEL.ids, name="id"))
    model = pytsm.Classifier(**QUICK)
    assert cross_val_score(model, PANEL, y, cv=2, scoring=scoring, error_score="raise").min() > 0.7


def test_numbers_and_quantiles():
    y = 1e6 + Y + RNG.normal(size=120)
    model = pytsm.Regressor(quantiles=[0.9, 0.5, 0.1], **QUICK).fit(PANEL, y)
    high, middle, low = model.predict(PANEL).T
    pairs = (high, 0.9), (middle, 0.5), (low, 0.1)
    assert values(pytsm.evaluate(model, PANEL, y, n_bootstrap=20)) == pytest.approx(
        {
            "mae": metrics.mean_absolute_error(y, middle),
            "rmse": metrics.root_mean_squared_error(y, middle),
            "r2": metrics.r2_score(y, middle),
            "pinball": np.mean([metrics.mean_pinball_loss(y, p, alpha=a) for p, a in pairs]),
            "coverage": np.mean((low <= y) & (y <= high)),
        }
    )
    title = pytsm.plot.performance(model, PANEL, y).axes[0].get_title()
    assert f"MAE {metrics.mean_absolute_error(y, middle):.3g}" in title


def test_folds_never_show_a_model_the_series_that_it_predicts():
    ids = np.arange(60)
    steps = pytsm.Panel.from_array(np.eye(60)[:, None].repeat(5, 1)).each_step()
    last_step = FunctionTransformer(lambda X: np.asarray(X.last(1))[:, 0])
    memory = make_pipeline(last_step, LogisticRegression(C=1e4))
    y = (ids % 2).repeat(5)
    assert values(pytsm.evaluate(memory.fit(steps, y), steps, y, n_bootstrap=0))["auroc"] == 1
    assert values(pytsm.evaluate(memory, steps, y, folds=3, n_bootstrap=0))["auroc"] < 0.7


def test_folds_fit_copies_and_keep_a_class_that_only_one_row_has():
    model, y = pytsm.Classifier(**QUICK | {"max_epochs": 12}), np.r_[-1, Y[1:]]
    scores = values(pytsm.evaluate([model], PANEL, y, folds=2, positive=1, n_bootstrap=0))
    assert scores["auroc"] > 0.8 and scores["fit_seconds"] > 0 and not hasattr(model, "task_")


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        ({}, {}, "at least one"),
        ({"a": Y * 2.0}, {}, "between 0 and 1"),
        ({"a": Y[1:]}, {}, "each of the 120 rows"),
        ({"a": Y}, {"confidence": 95}, "confidence must be"),
        ({"a": Y}, {"folds": 1}, "folds must be"),
    ],
)
def test_bad_input_is_refused(models, options, message):
    with pytest.raises(ValueError, match=message):
        pytsm.evaluate(models, PANEL, Y, **options)


def test_the_explanation_shows_the_models_numbers():
    model = pytsm.Classifier(**QUICK).fit(PANEL, Y)
    totals = model.explain(PANEL[3]).groupby("variable", observed=True)["importance"].sum()
    bars = pytsm.plot.explanation(model, PANEL, row=3, max_variables=2).axes[0]
    names = [label.get_text() for label in bars.get_yticklabels()]
    assert names == list(totals.abs().nlargest(2).index)
    assert [bar.get_width() for bar in bars.patches] == pytest.approx(list(totals[names]))
