import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logit
from sklearn.metrics import adjusted_rand_score, roc_auc_score
from sklearn.model_selection import cross_val_score

import pytsm
from pytsm.datasets.planted import simulate_groups
from pytsm.encoders.grud import GRUDEncoder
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


def test_a_class_is_explained_by_the_episodes_that_change_its_risk(planted):
    model, cohort = planted
    table = model.explain(cohort.panel[:60], target=1)
    assert (table["target"] == 1).all()
    totals = table.groupby("row")["importance"].sum()
    risk = model.predict_cluster_proba(cohort.panel[:60]) @ model.cluster_proba_[:, 1]
    assert np.corrcoef(totals, logit(risk))[0, 1] > 0.95
    low_risk = table[table["row"].isin(np.flatnonzero(cohort.group[:60] == 0))]
    lowest = low_risk.groupby("variable", observed=True)["importance"].sum().idxmin()
    assert lowest == cohort.episodes.loc[0, "variable"]
    opposite = model.explain(cohort.panel[:60], target=0)
    np.testing.assert_allclose(opposite["importance"], -table["importance"], atol=1e-4)


class MeanOfValues(torch.nn.Module):
    """Its layer is lazy, and it counts on x having the variables alone."""

    def __init__(self):
        super().__init__()
        self.dense = torch.nn.LazyLinear(5)

    def forward(self, batch):
        assert batch.x.shape[2] == batch.width == 3
        return self.dense(batch.x.nan_to_num().sum(1) / batch.lengths[:, None])


@pytest.mark.parametrize(
    "encoder", ["auto", "attention", "joint", "summary", GRUDEncoder(3, 4), MeanOfValues()], ids=str
)
def test_every_encoder_learns_explains_and_is_saved(encoder, tmp_path):
    rng, y = np.random.default_rng(0), np.arange(80) % 2
    x = rng.normal(size=(80, 6, 3)) + [0, 4, 0] * y[:, None, None]
    x[rng.random(x.shape) < 0.2] = np.nan
    static = np.where(rng.random((80, 2)) < 0.2, np.nan, rng.normal(size=(80, 2)))
    panel = pytsm.Panel.from_array(x, lengths=3 + np.arange(80) % 4, static=static)
    model = tiny(encoder=encoder, max_epochs=6, batch_size=16, learning_rate=0.03).fit(panel, y)
    assert model.score(panel, y) > 0.9
    embedded = model.embed(panel)
    np.testing.assert_allclose(model.embed(panel[:1]), embedded[:1], atol=1e-4)
    table = model.explain(panel[:20])
    assert table["importance"].abs().groupby(table["variable"]).sum().idxmax() == "x1"
    assert np.isfinite(model.cluster_maps(panel[:4], "attention")["importance"]).all()
    model.save(tmp_path / "model")
    loaded = pytsm.load(tmp_path / "model", encoder=None if isinstance(encoder, str) else encoder)
    np.testing.assert_array_equal(loaded.embed(panel), embedded)


def two_kinds():
    """Two plain groups, in which one row in four has the other group's outcome."""
    kind, odd = np.arange(160) % 2, np.arange(160) % 8 < 2
    x = np.random.default_rng(0).normal(size=(160, 4, 2)) + 5 * kind[:, None, None]
    return pytsm.Panel.from_array(x), kind ^ odd, odd


def test_weights_shift_the_probabilities_and_a_weight_of_zero_removes_a_row():
    (panel, y, odd), options = two_kinds(), {"max_epochs": 8, "batch_size": 32}

    def risks(model):
        return model.predict_proba(panel[2:4])[:, 1]

    np.testing.assert_allclose(risks(tiny(**options).fit(panel, y)), [0.25, 0.75], atol=0.07)
    weighted = tiny(**options).fit(panel, y, sample_weight=np.where(odd, 9, 1))
    np.testing.assert_allclose(risks(weighted), [0.75, 0.25], atol=0.07)
    assert weighted.cluster_summary()["size"].tolist() == [80, 80]
    by_class = tiny(class_weight={1: 3}, **options).fit(panel, y)
    np.testing.assert_allclose(risks(by_class), [0.5, 0.9], atol=0.07)
    without = tiny().fit(panel[~odd], y[~odd]).embed(panel)
    np.testing.assert_array_equal(tiny().fit(panel, y, sample_weight=~odd).embed(panel), without)


def test_an_eval_set_stops_training_and_its_rows_are_not_members():
    panel, y, _ = two_kinds()
    options = {"max_epochs": 6, "batch_size": 32, "patience": 1}
    agreeing, opposed = (
        tiny(**options).fit(panel[:120], y[:120], eval_set=(panel[120:], labels))
        for labels in (y[120:], 1 - y[120:])
    )
    assert opposed.history_[0].best_epoch == 0 < agreeing.history_[0].best_epoch
    assert agreeing.cluster_summary()["size"].sum() == 120


def test_a_warm_start_keeps_the_grid_and_the_clusters_and_learns_the_new_outcomes():
    panel, y, odd = two_kinds()
    model = tiny(max_epochs=8, batch_size=32, warm_start=True).fit(panel, y)
    grid, clusters = model.grid_, model.predict_cluster(panel)
    model.set_params(max_epochs=1).fit(panel[~odd].last(3), y[~odd])
    assert model.grid_ == grid and len(model.history_) == 2
    np.testing.assert_array_equal(model.predict_cluster(panel), clusters)
    np.testing.assert_allclose(model.cluster_proba_[:, 1], [0, 1], atol=0.1)
    with pytest.raises(ValueError, match="cannot change 'n_clusters'"):
        model.set_params(n_clusters=3).fit(panel, y)


@pytest.fixture(scope="module", params=["lstm", "attention", "joint"])
def timed(request):
    panel = small_cohort()[0]
    rng = np.random.default_rng(0)
    cases = panel.at(panel.ids.repeat(3), rng.uniform(0, panel.ends.max(), 3 * len(panel)))
    return tiny(encoder=request.param, max_epochs=1).fit(cases, np.arange(len(cases)) % 2), panel


@settings(max_examples=8)
@given(share=st.floats(0, 1))
def test_no_row_sees_its_future(timed, share):
    model, panel = timed
    now = share * panel.ends.max()
    changed = panel.with_values(np.where((panel.times > now)[:, None], 0.5, panel.values))
    cases = panel.at(panel.ids, now)
    np.testing.assert_array_equal(model.embed(changed.at(panel.ids, now)), model.embed(cases))
    hours, known = panel.each_step(), panel.times <= now
    np.testing.assert_allclose(
        model.embed(changed.each_step())[known], model.embed(hours[known].compact()), atol=1e-4
    )


def test_the_wait_is_an_input_and_each_step_agrees_with_at(timed):
    model, panel = timed
    hours = panel[:9].each_step()
    last = hours.lengths == panel.lengths[hours.groups]
    now, later = (panel[:9].at(hours.ids[last], hours.ends[last] + wait) for wait in (0, 5))
    np.testing.assert_allclose(model.embed(hours)[last], model.embed(now), atol=1e-4)
    assert np.abs(model.embed(later) - model.embed(now)).max(1).min() > 1e-3
    table = model.explain(later)
    np.testing.assert_allclose(table["value"][table["variable"] == "(wait)"], 5, rtol=1e-4)


def test_new_series_are_compared_with_those_of_training(planted):
    model, cohort = planted
    with pytest.raises(ValueError, match=r"lacks the variables.*allow_absent"):
        model.predict(cohort.panel.select(cohort.panel.variables[1:]))
    with pytest.warns(UserWarning, match="another unit"):
        model.predict(cohort.panel.map_values(lambda values, _: values + 100))


def test_a_fit_names_a_mistyped_year_and_keeps_its_bins(planted):
    cohort = planted[1]
    x, times, lengths, _ = cohort.panel[:150].batch()
    times[3, lengths[3] - 1 :] += 8760
    with pytest.warns(UserWarning, match="the series 3 last up to"):
        model = tiny(max_epochs=1).fit(
            pytsm.Panel.from_array(x, times, lengths), np.arange(150) % 2
        )
    assert model.grid_.step == planted[0].grid_.step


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
    with pytest.raises(ValueError, match="leave target out"):
        tiny().fit(panel, y).explain(panel, "attention", target=1)
