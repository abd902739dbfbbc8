"""GAINImputer on Panels."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import sklearn

from pytsm import GAINImputer, Panel, datasets, read_panel
from pytsm.missingness import compare, hide
from tests.estimator_contract import EstimatorContract, small_cohort


def tiny(**options):
    usual = {"hidden_size": 8, "max_epochs": 1, "steps_per_epoch": 2, "random_state": 0}
    return GAINImputer(**usual | options)


def walks(count=60, steps=40, seed=0):
    """Irregular random walks; the second variable follows the first."""
    rng = np.random.default_rng(seed)
    gaps = rng.exponential(size=(count, steps))
    x = (rng.normal(size=(count, steps, 3)) * np.sqrt(gaps)[..., None]).cumsum(1)
    x[..., 1] = 50 - 2 * x[..., 0]
    return Panel.from_array(x, gaps.cumsum(1), variables=["a", "b", "c"])


@pytest.fixture(scope="module")
def model():
    options = {"hidden_size": 48, "max_epochs": 2, "steps_per_epoch": 120, "learning_rate": 0.01}
    return tiny(**options).fit(hide(walks(), random_state=0))


class TestContract(EstimatorContract):
    estimator = tiny(max_epochs=2, batch_size=64)
    changes = {"dropout": 0.5, "adversarial": True, "variant": "code"}  # noqa: RUF012
    tested_elsewhere = set(estimator.get_params()) - {*changes, "batch_size", "learning_rate"}

    def output(self, model, X):
        filled = np.asarray(model.transform(X))
        return np.pad(filled, [(0, 0), (0, 8 - filled.shape[1]), (0, 0)], constant_values=np.nan)


def test_new_series_are_filled_better_than_by_interpolation(model):
    truth = walks(seed=1)
    hidden = hide(truth, random_state=1)
    filled = model.transform(hidden)
    errors = compare(truth, hidden, {"gain": filled}, "standard")["mae"]
    assert errors["gain"] < 0.85 * errors["linear"] < 0.85 * errors["last"]
    seen = ~np.isnan(hidden.values)
    assert filled.values[seen].tobytes() == hidden.values[seen].tobytes()
    assert np.array_equal(filled.times, hidden.times) and filled.variables == hidden.variables


def test_draws_cover_the_truth_and_move_smoothly_through_a_gap(model):
    truth = walks(seed=1)
    hidden = hide(truth, 0.2, "block", random_state=1)
    draws = np.array([draw.values for draw in model.sample(hidden, 19, random_state=0)])
    gaps = np.isnan(hidden.values)
    covered = (draws.min(0) < truth.values) & (truth.values < draws.max(0))
    assert covered[gaps].mean() == pytest.approx(0.9, abs=0.08)
    noise, inside = draws - draws.mean(0), gaps[1:] & gaps[:-1]
    assert (
        np.corrcoef(noise[:, 1:][:, inside].ravel(), noise[:, :-1][:, inside].ravel())[0, 1] > 0.5
    )


def test_a_series_at_a_new_level_is_filled_at_that_level(model):
    truth = walks(5, seed=2).map_values(lambda values, _: values - 1000)
    hidden = hide(truth, random_state=0)
    with pytest.warns(UserWarning, match="'a' runs from -10.* another unit"):
        assert np.abs(model.transform(hidden).values - truth.values).max() < 25


@pytest.mark.filterwarnings("error")
def test_new_series_are_compared_with_those_of_training():
    panel = datasets.simulate_icu(120)[0]
    model, usual = tiny().fit(panel), panel.variables[0]
    model.transform(panel)
    without = panel.select(panel.variables[1:])
    with pytest.raises(ValueError, match=f"lacks the variables '{usual}'.*allow_absent"):
        model.transform(without)
    model.transform(without[:1])
    emptied = model.transform(without.select(panel.variables))
    allowed = model.set_params(allow_absent=[usual]).transform(without)
    np.testing.assert_array_equal(allowed.values, emptied.values)


def test_a_new_static_class_is_refused_unless_it_may_be_unknown():
    def cohort(ward):
        static = {"static": np.eye(2)[np.arange(6) % 2], "static_names": ["ward=A", ward]}
        return Panel.from_array(np.asarray(hide(walks(6), random_state=0)), **static)

    model = tiny().fit(cohort("ward=ICU"))
    with pytest.raises(ValueError, match=r"'MICU'.*unknown_categories"):
        model.transform(cohort("ward=MICU"))
    filled = model.set_params(unknown_categories="ignore").transform(cohort("ward=MICU"))
    assert np.isfinite(filled.values).all()


def test_a_rare_skewed_variable_is_filled_with_its_median_and_drawn_with_its_skew():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 6, 2))
    x[..., 1] = 7 + np.exp(3 + 2 * rng.normal(size=(600, 1)) + 0.1 * x[..., 1])
    x[:200, :, 1] = np.nan  # these series never have it
    x[..., 1][rng.random((600, 6)) < 0.7] = np.nan
    model = tiny(hidden_size=16, steps_per_epoch=60).fit(x)
    seen = x[..., 1][~np.isnan(x[..., 1])]
    assert np.median(model.transform(x[:200])[..., 1]) == pytest.approx(np.median(seen), rel=0.3)
    drawn = np.array(model.sample(x, 3, random_state=0))[:, :200, :, 1]
    assert seen.min() <= drawn.min() and drawn.max() <= seen.max()
    shares = [np.mean(drawn < value) for value in np.quantile(seen, [0.1, 0.5, 0.9])]
    np.testing.assert_allclose(shares, [0.1, 0.5, 0.9], atol=0.08)
    with pytest.warns(UserWarning, match="another unit"):
        higher = model.sample(1e4 * x[200:], 1, random_state=0)[0]
    assert higher[..., 1].min() >= 7  # a new level above the range lifts no limit below it


def test_a_fit_on_sparse_variables_makes_no_dense_table(monkeypatch):
    monkeypatch.setattr("pytsm.estimators.gain.held_out._HELD_BLOCKS", 1)
    steps, width, rng = np.arange(60_000), 300, np.random.default_rng(0)
    keys = {"id": steps // 40, "time": steps % 40, "variable": (7 * steps % width).astype(str)}
    panel = read_panel(pd.DataFrame(keys | {"value": rng.normal(size=len(steps))}))
    tracemalloc.start()
    tiny().fit(panel)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * len(steps) * width / 2


def test_series_come_back_as_series_under_pandas_output(model):
    hidden = hide(walks(3), random_state=0)
    wanted = model.transform(hidden).values
    with sklearn.config_context(transform_output="pandas"):
        np.testing.assert_array_equal(model.transform(hidden).values, wanted)
        assert tiny().fit_transform(np.asarray(hidden)).shape == hidden.shape
    assert isinstance(tiny().set_output(transform="pandas").fit_transform(hidden), Panel)


def test_fills_never_carry_the_future_to_a_prediction_time(model):
    hidden = hide(walks(3), random_state=0)
    with pytest.raises(ValueError, match="fill"):
        model.transform(hidden).each_step()
    changed = hidden.with_values(hidden.values + 3 * (hidden.times > 20)[:, None])
    ours, other = (model.transform(panel.at([0, 1, 2], 20)) for panel in (hidden, changed))
    np.testing.assert_array_equal(ours.values, other.values)
    assert (ours.prediction_times == 20).all()


def test_each_step_is_filled_from_its_own_past_and_learned_from_once(model):
    hidden = hide(walks(2, 12), random_state=0)
    hours = model.transform(hidden.each_step())
    for steps in (1, 5, 12):
        alone = model.transform(hidden.each_step()[steps - 1])
        np.testing.assert_allclose(hours[steps - 1].values, alone.values, atol=1e-3)
    ours, whole = (tiny().fit(X).transform(hidden) for X in (hidden.each_step(), hidden))
    np.testing.assert_array_equal(ours.values, whole.values)


def test_pieces_and_parts_join_up(model, monkeypatch):
    x = np.asarray(walks(3, 700, seed=3)).clip(-10, 60)
    panel = hide(Panel.from_array(x, lengths=[700, 0, 301], variables=[*"abc"]), random_state=0)
    whole = model.transform(panel).values
    monkeypatch.setattr("pytsm.estimators.gain.series._PIECE", 100)
    monkeypatch.setattr("pytsm.estimators.gain.estimator._PART_CELLS", 600)
    np.testing.assert_allclose(model.transform(panel).values, whole, atol=1e-2)


def test_variables_are_matched_by_name(model):
    panel = hide(walks(3), random_state=0)
    other = panel.with_values(panel.values[:, [2, 0, 1]], ["c", "a", "extra"])
    filled = model.transform(other)
    assert filled.variables == ("a", "b", "c", "extra")
    np.testing.assert_array_equal(filled.values[:, 3], panel.values[:, 1])
    np.testing.assert_array_equal(
        filled.values[:, :3], model.transform(panel.select(["a", "c"])).values
    )
    with pytest.raises(TypeError, match="fitted on series"):
        model.transform(panel.values)


def test_an_array_keeps_its_dtype_and_kinds_can_be_declared():
    x = np.random.default_rng(0).normal(size=(10, 12, 3))
    x[..., 1], x[..., 2] = np.where(x[..., 0] > 0, 2, 9), x[..., 2].round()
    hidden = hide(x, random_state=0)
    model = tiny(categorical=[1], integer=[2]).fit(hidden)
    for filled in (model.transform(hidden), *model.sample(hidden, 1)):
        assert np.array_equal(filled[~np.isnan(hidden)], x[~np.isnan(hidden)])
        assert set(filled[..., 1].flat) == {2, 9} and (filled[..., 2] % 1 == 0).all()


def test_a_variable_that_is_never_observed_keeps_losses_finite():
    panel = small_cohort()[0].select(["a", "b", "never"])
    with pytest.warns(UserWarning, match="'never' keep their gaps"):
        filled = (model := tiny(adversarial=True)).fit_transform(panel)
    assert np.isfinite(model.history_.training_loss + model.history_.validation_loss).all()
    assert np.isfinite(filled.values[:, :2]).all()


def test_panels_without_steps_pass(model):
    panel = walks(2)
    assert len(model.transform(panel[:0])) == 0
    empty = Panel.from_array(np.asarray(panel), lengths=[0, 0], variables=panel.variables)
    assert model.transform(empty).lengths.tolist() == [0, 0]
