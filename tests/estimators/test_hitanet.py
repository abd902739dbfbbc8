import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import pytsm
from pytsm.datasets import simulate_visits
from tests.estimator_contract import EstimatorContract, small_cohort

WEIGHTS = ["local", "global", "fused"]


def tiny(**options):
    return pytsm.HiTANetClassifier(width=8, max_epochs=2, n_members=2, random_state=0, **options)


class TestOnPanels(EstimatorContract):
    estimator = tiny()
    changes = {  # noqa: RUF012
        "width": 4,
        "heads": 4,
        "num_layers": 2,
        "time_scale": 30.0,
        "local_time": False,
        "global_time": False,
        "time_bias": True,
        "causal": True,
        "input_dropout": 0.5,
        "dropout": 0.5,
        "head_dropout": 0.7,
        "n_members": 1,
    }
    tested_elsewhere = (*EstimatorContract.tested_elsewhere, "min_code_count")


class TestOnVisits(EstimatorContract):
    estimator = tiny()
    changes = {"min_code_count": 5, "time_scale": "10D"}  # noqa: RUF012
    tested_elsewhere = (
        *EstimatorContract.tested_elsewhere,
        *TestOnPanels.changes.keys() - {"time_scale"},
    )

    def data(self):
        visits, y = simulate_visits(40)
        return visits, y.to_numpy()


@pytest.fixture(scope="module")
def cohort():
    return simulate_visits(60)


@pytest.fixture(scope="module")
def model(cohort):
    return tiny().fit(*cohort)


def dated(histories):
    days = [pd.date_range("2020-01-01", periods=len(h), freq="9D") for h in histories]
    return pytsm.Visits.from_lists(histories, days)


def test_it_learns_when_a_code_occurred_and_points_at_that_visit():
    (visits, y), (later, truth) = simulate_visits(1500), simulate_visits(400, seed=1)
    model = pytsm.HiTANetClassifier(n_members=1, random_state=0).fit(visits, y)
    assert roc_auc_score(truth, model.predict_proba(later)[:, 1]) > 0.9
    table = model.explain(later[truth.to_numpy() == 1])
    top = table.loc[table.groupby("id")["fused"].idxmax()]
    assert top["codes"].str.contains("trigger").mean() > 0.9


def test_explain_lists_every_visit_in_order_whatever_the_batches(model, cohort, monkeypatch):
    visits = cohort[0][[7, 2, 30, 2]]
    monkeypatch.setattr("pytsm.training.inputs._PREDICTION_ROWS", 3)
    table = model.explain(visits)
    assert list(table) == ["row", "id", "time", "codes", *WEIGHTS, "importance"]
    np.testing.assert_array_equal(table["id"], np.repeat([7, 2, 30, 2], visits.lengths))
    np.testing.assert_array_equal(table["time"], visits.times)
    np.testing.assert_allclose(table.groupby("row")[WEIGHTS].sum(), 1, atol=1e-5)
    for row in range(4):
        alone = model.explain(visits[row])[WEIGHTS]
        np.testing.assert_allclose(table.loc[table["row"] == row, WEIGHTS], alone, atol=1e-6)


def test_explain_takes_panels_windows_and_arrays():
    panel, y = small_cohort()
    windows = panel.windows(3, 1)
    table = tiny().fit(panel, y).explain(windows)
    assert list(table) == ["row", "id", "time", *WEIGHTS, "importance"]
    np.testing.assert_array_equal(table["id"], np.repeat(windows.ids, 3))
    x = np.asarray(panel)
    assert tiny().fit(x, y).explain(x[:2])["time"].tolist() == 2 * list(range(8))


def test_a_patient_without_visits_gets_a_finite_risk_and_no_lines(model):
    visits = dated([[], [["c000"], []], []])
    assert np.isfinite(model.predict_proba(visits)).all()
    assert model.explain(visits)[["row", "codes"]].to_numpy().tolist() == [[1, "c000"], [1, ""]]
    assert model.explain(visits[:1]).empty
    assert model.explain(visits[:0]).empty


def test_no_history_is_cut(model):
    rest = [["c001"]] * 600
    visits = dated([[["c002"], *rest], [["trigger"], *rest]])
    assert len(model.explain(visits)) == 2 * 601
    first, second = model.predict_proba(visits)[:, 1]
    assert first != second


def test_codes_are_matched_as_text_and_unseen_ones_are_alike(model):
    histories = [[["c001", code], ["c000"]] for code in ("c002", "new", "<other>", "C002")]
    known, *unseen = model.predict_proba(dated(histories))[:, 1]
    np.testing.assert_allclose(unseen, unseen[0], rtol=1e-6)
    assert abs(known - unseen[0]) > 1e-6
    np.testing.assert_allclose(model.predict_proba(dated(histories[:1]))[0, 1], known, rtol=1e-6)
    assert model.explain(dated(histories[1:2]))["codes"][0] == "c001 new"


def test_another_coding_system_is_noticed(model):
    with pytest.warns(UserWarning, match="knows only 0% of the codes"):
        model.predict_proba(dated([[["I50.9", "E11"]] * 10]))


def test_time_scale_is_a_duration_or_seconds(cohort):
    by_name, by_number = (tiny(time_scale=scale).fit(*cohort) for scale in ("2D", 2 * 86_400))
    assert by_name.scaling_.time_scale == 2 * 86_400
    visits = cohort[0]
    np.testing.assert_array_equal(by_name.predict_proba(visits), by_number.predict_proba(visits))


def test_a_variable_that_is_never_observed_does_no_harm():
    panel, y = small_cohort()
    x = np.asarray(panel).copy()
    x[..., 1] = np.nan
    assert np.isfinite(tiny().fit(x, y).predict_proba(np.asarray(panel))).all()


def test_bad_input_is_named(model, cohort):
    panel, y = small_cohort()
    with pytest.raises(TypeError, match="fitted on Visits"):
        model.predict_proba(panel)
    with pytest.raises(TypeError, match="not Visits"):
        tiny().fit(panel, y).predict_proba(cohort[0])
    with pytest.raises(TypeError, match="read_visits"):
        tiny().fit(cohort[0].to_frame(), cohort[1])
    with pytest.raises(ValueError, match="multiple of heads"):
        tiny(heads=3).fit(*cohort)
    with pytest.raises(ValueError, match="time_scale"):
        tiny(time_scale="soon").fit(*cohort)
    with pytest.raises(ValueError, match="time_scale"):
        tiny(time_scale=[1]).fit(*cohort)
    with pytest.raises(ValueError, match="no code that stands in 9999"):
        tiny(min_code_count=9999).fit(*cohort)


def test_the_plot_shows_one_rows_weights():
    histories = [[["$a$"], ["b"], ["$a$", "b"]], [["b"], ["$a$"]], []]
    visits = dated(histories)
    model = tiny().fit(visits, [0, 1, 0])
    figure = pytsm.plot.attention(model, visits, row=1, top=5)
    figure.draw_without_rendering()
    drawn = {line.get_label(): line.get_ydata() for line in figure.axes[0].lines}
    for kind in WEIGHTS:
        np.testing.assert_array_equal(drawn[kind], model.explain(visits[1])[kind])
    assert any(label.endswith(r"\$a\$") for label in drawn)
    with pytest.raises(ValueError, match="row 2 of X has no visits"):
        pytsm.plot.attention(model, visits, row=2)
