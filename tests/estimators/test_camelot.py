import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score, roc_auc_score
from sklearn.model_selection import cross_val_score

import pytsm
from pytsm.datasets.planted import simulate_groups
from tests.estimator_contract import EstimatorContract, small_cohort


def tiny(**options):
    options = {"n_clusters": 2, "hidden_size": 6, "max_epochs": 2, "random_state": 0} | options
    return pytsm.CAMELOTClassifier(**options)


# Barely trained models leave clusters empty.
pytestmark = pytest.mark.filterwarnings("ignore:.*clusters ended empty")


class TestContract(EstimatorContract):
    estimator = tiny(random_state=None)
    changes = {  # noqa: RUF012
        "n_clusters": 3,
        "step": 3.0,
        "n_steps": 4,
        "encoder": "grud",
        "hidden_size": 5,
        "num_layers": 1,
        "dropout": 0.0,
        "ridge": 1.0,
        "start": "embedding",
        "outcome_weight": 0.0,
        "balance_weight": 1.0,
        "separation_weight": 1.0,
        "anchor_weight": 0.0,
    }
    tested_elsewhere = (*EstimatorContract.tested_elsewhere, "risk_tolerance")

    def output(self, model, X):
        return np.hstack([model.predict_proba(X), model.predict_cluster_proba(X), model.embed(X)])


@pytest.fixture(scope="module")
def planted():
    """Two of the three groups have the same risk, so only their physiology parts them."""
    cohort = simulate_groups(500, risks=(0.1, 0.7, 0.7))
    model = pytsm.CAMELOTClassifier(n_clusters=3, random_state=0)
    return model.fit(cohort.panel[:400], cohort.outcome), cohort


def test_planted_groups_are_recovered_in_new_series(planted):
    model, cohort = planted
    clusters = model.predict_cluster(cohort.panel[400:])
    assert adjusted_rand_score(cohort.group[400:], clusters) >= 0.9
    summary = model.cluster_summary()
    assert (
        summary["size"].tolist() == np.bincount(model.predict_cluster(cohort.panel[:400])).tolist()
    )
    assert summary["p_1"].is_monotonic_increasing
    np.testing.assert_allclose(summary["p_1"], [0.1, 0.7, 0.7], atol=0.1)
    np.testing.assert_array_equal(
        model.predict_proba(cohort.panel[400:])[:, 1], summary["p_1"][clusters]
    )
    np.testing.assert_array_equal(
        model.predict_cluster_proba(cohort.panel[400:]).argmax(1), clusters
    )


def test_maps_point_at_the_planted_variables_and_times(planted):
    model, cohort = planted
    groups = cohort.group.groupby(model.predict_cluster(cohort.panel)).agg(lambda g: g.mode()[0])
    for cluster, cells in model.cluster_maps(cohort.panel).groupby("cluster"):
        episode, top = cohort.episodes.loc[groups[cluster]], cells.nlargest(2, "importance")
        assert (top["variable"] == episode["variable"]).all()
        assert top["time"].between(episode["start"], episode["end"] - model.grid_.step).all()
        np.testing.assert_allclose(top["value"], episode["shift"], atol=0.5)


@pytest.mark.parametrize("method", ["gradients", "attention"])
def test_a_clusters_map_is_its_members_mean(planted, method):
    model, cohort = planted
    panel = cohort.panel[:12]
    rows, clusters = model.explain(panel, method), model.cluster_maps(panel, method)
    assert list(rows) == ["row", "id", "cluster", "time", "variable", "value", "importance"]
    sizes = np.bincount(model.predict_cluster(panel))[clusters["cluster"]]
    keys = ["cluster", "time", "variable"]
    totals = rows.groupby(keys, observed=True)["importance"].sum()
    totals = totals.reindex(pd.MultiIndex.from_frame(clusters[keys]), fill_value=0)
    np.testing.assert_allclose(clusters["importance"], totals / sizes, atol=1e-3)


def test_scores_are_those_of_the_predictions(planted):
    model, cohort = planted
    scores = model.cluster_scores(cohort.panel, cohort.outcome[::-1])
    risk = model.predict_proba(cohort.panel)[:, 1]
    assert scores["auroc"] == pytest.approx(roc_auc_score(cohort.outcome, risk))
    assert scores["silhouette"] > 0.05
    with pytest.raises(ValueError, match="classes 2, and"):
        model.cluster_scores(cohort.panel, 2 * cohort.outcome)


def test_an_empty_cluster_is_reported():
    y = np.arange(60) % 2
    x = np.broadcast_to(
        5.0 + y[:, None, None], (60, 4, 2)
    )  # two distinct series for three clusters
    with pytest.warns(UserWarning, match=r"1 of the 3 clusters ended empty \(2\)"):
        model = tiny(n_clusters=3, max_epochs=20, batch_size=16).fit(x, y)
    assert model.empty_clusters_.tolist() == [2]
    assert model.cluster_summary()["size"].tolist() == [30, 30, 0]
    assert model.cluster_maps(x)["cluster"].unique().tolist() == [0, 1]
    np.testing.assert_array_equal(model.predict(x), y)


def test_datetimes_text_classes_and_static_features():
    panel, y = small_cohort()
    x, hours, lengths, static = panel.batch()
    static[5, 0] = np.nan
    times = np.datetime64("2020-01-01", "s") + (hours * 3600).astype("m8[s]")
    panel = pytsm.Panel.from_array(x, times, lengths, ["a", "b", "c"], static, None, ["a", "age"])
    model = tiny(step="2h").fit(panel, np.array(["home", "ward", "icu"])[y + (np.arange(40) > 29)])
    assert list(model.cluster_summary())[3:] == ["p_home", "p_icu", "p_ward"]
    table = model.explain(panel[[5]])
    assert table["time"].unique()[1] == pd.Timedelta("2h")
    assert table["variable"].unique().tolist() == ["a", "b", "c", "a (static)", "age"]
    np.testing.assert_allclose(table["value"][table["variable"] == "age"], static[5, 1], rtol=1e-4)
    assert table["value"][table["variable"] == "a (static)"].isna().all()


def test_absent_and_constant_variables_empty_rows_and_no_rows():
    x = np.random.default_rng(0).normal(size=(30, 5, 9))
    x[..., 0], x[..., 1] = np.nan, 7
    panel = pytsm.Panel.from_array(x, lengths=np.arange(30) % 6)
    model = tiny().fit(panel, np.arange(30) % 2)
    assert np.isfinite(model.predict_cluster_proba(panel)).all()
    for method in ("gradients", "attention"):
        assert np.isfinite(model.explain(panel, method)["importance"]).all()
    assert model.predict_proba(panel[:0]).shape == (0, 2)
    assert model.explain(panel[:0]).empty
    assert model.cluster_maps(panel[:0]).empty


def test_cross_validation_on_ragged_series():
    panel, y = small_cohort()
    scores = cross_val_score(tiny(), panel, y, cv=2, error_score="raise")
    assert len(scores) == 2


def test_bad_input_is_named():
    panel, y = small_cohort()
    with pytest.raises(ValueError, match="n_clusters=50 is more than"):
        tiny(n_clusters=50).fit(panel, y)
    with pytest.raises(ValueError, match="one column"):
        tiny().fit(panel, np.stack([y, y], 1))
    with pytest.raises(ValueError, match="method must be"):
        tiny().fit(panel, y).explain(panel, "shap")
