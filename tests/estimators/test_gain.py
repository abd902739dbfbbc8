"""GAINImputer on tables."""

import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.stats import ks_2samp
from sklearn.datasets import load_wine
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

import pytsm
from pytsm import GAINImputer
from pytsm.estimators.gain.distributions import quantile_points
from pytsm.missingness import compare, hide, score
from tests.estimator_contract import EstimatorContract


def tiny(**options):
    usual = {"hidden_size": 8, "max_epochs": 1, "steps_per_epoch": 2, "random_state": 0}
    return GAINImputer(**usual | options)


def quick(**options):
    return tiny(**{"hidden_size": 32, "max_epochs": 2, "steps_per_epoch": 100} | options)


def mixed(rows=300):
    """Every column follows from the first."""
    x = np.random.default_rng(0).uniform(0, 3, rows)
    group = x.astype(int)
    columns = {
        "x": x,
        "single": (1e3 * x).astype(np.float32),
        "count": (10 * x).astype(np.uint8),
        "flag": x > 1,
        "text": np.array(["007", "b", "c"])[group],
        "grade": pd.Categorical.from_codes(group, [9, 2, 5, 7], ordered=True),
    }
    return pd.DataFrame(columns, index=np.arange(rows)[::-1] // 2)


class TestContract(EstimatorContract):
    estimator = tiny(max_epochs=2, steps_per_epoch=4)
    changes = {  # noqa: RUF012
        "variant": "code",
        "categorical": (2,),
        "integer": (1,),
        "ignore": (0,),
        "hidden_size": 5,
        "dropout": 0.5,
        "adversarial": True,
        "hide_rate": 0.5,
        "hint_rate": (0.1, {"variant": "code"}),
        "alpha": (1.0, {"variant": "paper"}),
        "steps_per_epoch": 3,
    }

    def data(self):
        x = np.random.default_rng(0).normal(size=(200, 3))
        x[:, 1], x[:, 2] = x[:, 0] ** 2, np.sign(x[:, 0])
        return hide(x, random_state=0), None

    def output(self, model, X):
        return model.transform(X)


@estimator_checks.parametrize_with_checks([tiny()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "check",
    [
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_global_output_transform_pandas",
        "check_set_output_transform_polars",
        "check_global_set_output_transform_polars",
    ],
)
def test_scikit_learn_checks_of_set_output(check):
    getattr(estimator_checks, check)("GAINImputer", tiny())


@pytest.mark.parametrize("variant", ["masked", "paper"])
def test_a_frame_keeps_its_names_dtypes_and_values(variant, tmp_path):
    truth = mixed()
    hidden = hide(truth, random_state=0)
    quick(variant=variant, learning_rate=0.01).fit(hidden).save(tmp_path / "model")
    model = pytsm.load(tmp_path / "model")
    filled = model.transform(hidden)
    for result in (filled, *model.sample(hidden, 1)):
        assert result.notna().all().all()
        pd.testing.assert_frame_equal(result.mask(hidden.isna()), hidden, check_exact=True)
    scores = compare(truth, hidden, {"gain": filled})
    assert (scores.loc["gain"] < (0.2 if variant == "masked" else 0.8) * scores.loc["mean"]).all()
    pd.testing.assert_frame_equal(model.transform(hidden.iloc[:, ::-1]), filled)


@pytest.mark.parametrize("library", ["arrow", "polars"])
def test_other_frames_come_back_as_they_came(library):
    hidden = hide(mixed(60).astype({"grade": str}).astype({"grade": "category"}), random_state=0)
    table = pa.Table.from_pandas(hidden, preserve_index=False)
    table = pytest.importorskip("polars").DataFrame(table) if library == "polars" else table
    filled = tiny().fit_transform(table)
    assert type(filled) is type(table) and filled.schema == table.schema
    assert filled["count"].to_numpy().tolist() == tiny().fit_transform(hidden)["count"].tolist()


def test_only_a_columns_own_classes_are_imputed_and_better_than_the_mode():
    cause = np.random.default_rng(0).uniform(0, 3, 400)
    truth = np.c_[cause, np.array([5.0, 9, 2])[cause.astype(int)]]
    hidden, gaps = truth.copy(), slice(0, None, 4)
    hidden[gaps, 1] = np.nan
    model = quick(categorical=[1]).fit(hidden)
    for filled in (model.transform(hidden), *model.sample(hidden, 2, random_state=0)):
        assert set(filled[:, 1]) == {2, 5, 9}
        assert np.mean(filled[gaps, 1] == truth[gaps, 1]) > 0.85


@settings(max_examples=20)
@given(st.sampled_from([np.float32, np.float64]), st.data())
def test_observed_cells_return_bit_for_bit(dtype, data):
    cells = st.floats(allow_infinity=False, width=32) | st.sampled_from([np.nan, 0.0, -0.0, 1.0])
    x = data.draw(arrays(dtype, st.tuples(st.integers(1, 25), st.integers(1, 4)), elements=cells))
    x[0] = np.nan_to_num(x[0])
    model = tiny().fit(x)
    for filled in (model.transform(x), *model.sample(x, 1, random_state=0)):
        assert np.isfinite(filled).all() and filled.dtype == dtype
        assert filled[~np.isnan(x)].tobytes() == x[~np.isnan(x)].tobytes()


@pytest.mark.parametrize("size", [1e-300, 1e300])
def test_fills_follow_the_unit(size):
    hidden = hide(mixed(30)[["x", "single"]].to_numpy(), random_state=0)
    np.testing.assert_allclose(
        tiny().fit_transform(size * hidden) / size, tiny().fit_transform(hidden), 1e-3
    )


def test_integers_stay_integers_in_arrays_and_object_columns():
    whole = np.array([[2**60 + 1, 1], [3, 2]])
    assert tiny().fit_transform(whole).tolist() == whole.tolist()
    filled = tiny().fit_transform(pd.DataFrame({"n": [1, None, 3, 3]}, dtype=object))
    assert {type(value) for value in filled["n"]} == {int}


def test_floats_with_few_values_are_not_rounded_unless_declared():
    hidden = hide(np.random.default_rng(0).integers(1, 4, (80, 2)).astype(float), random_state=0)
    filled = tiny(integer=[0]).fit_transform(hidden)
    assert set(filled[:, 0]) == {1, 2, 3} and len(set(filled[:, 1])) > 3


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_small_table_is_filled_as_well_as_by_mice():
    truth = load_wine().data
    hidden = hide(truth, random_state=0)
    ours, mice = (m.fit_transform(hidden) for m in (quick(), IterativeImputer()))
    assert score(truth, hidden, ours)["rmse"] < 1.05 * score(truth, hidden, mice)["rmse"]


def test_offsets_and_wild_values_spoil_no_fill_and_the_training_range_is_no_limit():
    x = np.random.default_rng(0).normal(size=500)
    hidden = hide(np.c_[1e12 + x, 2 * x], random_state=1)
    hidden[0, 0] = 0
    filled = quick().fit(hidden).transform([[1e12 + 1, np.nan], [np.nan, -2], [1e12 + 5, np.nan]])
    np.testing.assert_allclose(filled[:2] - [1e12, 0], [[1, 2], [-1, -2]], rtol=0.05)
    assert filled[2, 1] > np.nanmax(hidden[:, 1])


def test_a_column_in_another_unit_gives_a_warning():
    table = pd.DataFrame(np.random.default_rng(0).normal(37, 1, (100, 2)), columns=["a", "temp"])
    model = GAINImputer(max_epochs=1, steps_per_epoch=2).fit(table)
    with warnings.catch_warnings(action="error"):
        model.transform(hide(table, random_state=0))
    with pytest.warns(UserWarning, match="^'temp' runs from 9.* ran from 3.* another unit"):
        model.transform(table.assign(temp=1.8 * table["temp"] + 32))


def test_draws_cover_the_truth_and_keep_correlations():
    covariance = 0.2 * np.eye(3) + 0.8
    truth = np.random.default_rng(0).multivariate_normal(np.zeros(3), covariance, 1500)
    hidden = hide(truth, 0.4, random_state=0)
    model, gaps = quick().fit(hidden), np.isnan(hidden)
    draws = np.array(model.sample(hidden, 19, random_state=0))
    covered = (draws.min(0) < truth) & (truth < draws.max(0))
    assert covered[gaps].mean() == pytest.approx(0.9, abs=0.05)
    empty = draws[:, gaps.all(1)].reshape(-1, 3)
    np.testing.assert_allclose(np.cov(empty.T), covariance, atol=0.25)
    np.testing.assert_array_equal(model.sample(hidden, 1, random_state=0)[0], draws[0])


def test_draws_have_each_columns_support_and_skew():
    z = np.random.default_rng(0).multivariate_normal(np.zeros(5), 0.3 * np.eye(5) + 0.7, 1500).T
    columns = {
        "enzyme": 7 + np.exp(3 + 1.5 * z[0]),
        "saturation": 100 - np.exp(z[1]).round(),
        "mostly_zero": np.maximum(z[2] - 0.7, 0) ** 2,
        "flag": 1.0 * (z[3] > 0.5),
        "normal": z[4],
    }
    truth = pd.DataFrame(columns)
    hidden = hide(truth, random_state=0)
    model = quick().fit(hidden)
    draws = model.sample(hidden, 4, random_state=0)
    assert model.transform(hidden)["enzyme"].min() >= 7
    for name, column in hidden.items():
        drawn = np.concatenate([draw[name][column.isna()] for draw in draws])
        assert ks_2samp(drawn, truth[name], method="asymp").statistic < 0.1, name
        if name != "normal":
            assert column.min() <= drawn.min() and drawn.max() <= column.max(), name
        if name == "flag":
            assert set(drawn) == {0, 1}


@settings(max_examples=50)
@given(st.lists(st.integers(0, 4) | st.floats(-1e6, 1e6), min_size=1, max_size=60))
def test_a_columns_quantiles_rise_and_give_repeated_values_their_share(values):
    values = np.array(values, float)
    ranks, points = quantile_points(values)
    grid = np.interp(np.linspace(0, 1, 2001), ranks, points)
    assert (grid[0], grid[-1]) == (values.min(), values.max()) and (np.diff(grid) >= 0).all()
    for value, count in zip(*np.unique(values, return_counts=True), strict=True):
        if count >= 3:
            assert np.mean(grid == value) >= count / len(values) - 2e-3


def test_ids_come_back_exactly_and_are_never_invented():
    ids = 202401150000000001 + np.arange(40)
    frame = mixed(40)[["x"]].assign(long=ids, counter=np.arange(40), income=np.arange(40) ** 3)
    hidden = hide(frame, random_state=0)
    with pytest.warns(UserWarning, match="'long', 'counter' keep their gaps"):
        filled = tiny().fit_transform(hidden)
    pd.testing.assert_frame_equal(filled[["long", "counter"]], hidden[["long", "counter"]])
    assert filled["income"].notna().all()
    assert tiny(integer=["counter"], ignore=["long"]).fit_transform(hidden)["counter"].notna().all()
    with pytest.raises(TypeError, match="202401150000000001, which an array of floats would round"):
        tiny().fit([[int(ids[0]), None], [3, 1.5]])


def test_arrow_columns_that_are_not_filled_are_not_converted():
    table = pa.table(
        {
            "x": [0.1, None, 123456789.123456789],
            "code": ["038.9", "038.9", None],
            "nested": [[2**60 + 1, None], None, []],
            "skipped": [np.nan, None, 1.0],
        }
    )
    filled = tiny(ignore=["nested", "skipped"]).fit_transform(table)
    assert filled["nested"] == table["nested"] and filled["skipped"].null_count == 1
    assert filled["x"].to_pylist()[::2] == table["x"].to_pylist()[::2]
    assert filled["code"].to_pylist() == ["038.9"] * 3


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        (["1", "2", "3"], [1.0, 2.0, 3.0]),
        ([1, 2, 3], ["1", "2", "3"]),
        (["1", "2", "3"], ["1.0", "2.0", "3.0"]),
        (["ICU", "Ward A", "x"], ["icu ", "WARD  A", "X"]),
        ([False, True, True], ["false", "true", "true"]),
    ],
)
def test_a_class_is_known_in_another_spelling(trained, given):
    def table(classes):
        x = mixed(30)["x"].to_numpy()
        return hide(pd.DataFrame({"x": x, "c": np.array(classes)[x.astype(int)]}), random_state=0)

    model = tiny(categorical=["c"]).fit(table(trained))
    wanted, filled = model.transform(table(trained)), model.transform(table(given))
    np.testing.assert_array_equal(filled["x"], wanted["x"])
    assert filled["c"].tolist() == [dict(zip(trained, given, strict=True))[c] for c in wanted["c"]]


def test_numbers_that_come_as_text_stay_text():
    model = tiny().fit(mixed(30)[["x", "single"]])
    filled = model.transform(pd.DataFrame({"x": ["0.50", None], "single": [None, 900.0]}))
    assert filled["x"][0] == "0.50" and 0 < float(filled["x"][1]) < 3


def test_a_pipeline_fits_once_and_keeps_names(monkeypatch):
    frame, y = load_wine(return_X_y=True, as_frame=True)
    hidden = hide((frame - frame.mean()) / frame.std(), random_state=0)
    pipeline = make_pipeline(tiny(), LogisticRegression()).set_output(transform="pandas")
    assert cross_val_score(pipeline, hidden, y, cv=2).min() > 0.8
    pipeline.fit(hidden, y)
    monkeypatch.delattr("pytsm.training.adam.Adam.step")
    assert pipeline[0].transform(hidden[:1]).columns.equals(frame.columns)
    assert pipeline[0].transform(hidden[:0]).shape == (0, 13)


def test_columns_that_cannot_be_learned_stay_as_they_are():
    frame = mixed(40)[["x", "single"]].assign(
        name=[f"p{i}" for i in range(40)], day=pd.date_range("2020", periods=40), empty=np.nan
    )
    hidden = hide(frame, random_state=0)
    with pytest.warns(UserWarning, match="'name', 'day', 'empty' keep their gaps"):
        filled = tiny(ignore=["single"]).fit_transform(hidden)
    assert filled["x"].notna().all()
    pd.testing.assert_frame_equal(filled.iloc[:, 1:], hidden.iloc[:, 1:])


def test_new_rows_may_have_new_classes_and_accidental_dtypes():
    model = quick().fit(mixed())
    rows = pd.DataFrame(
        {"x": [0.5, 2.5], "text": ["new", None], "grade": pd.Categorical([9, None])}
    )
    filled = model.transform(rows.assign(single=None, count=np.nan, flag=np.nan))
    assert filled["text"].tolist() == ["new", "c"] and filled["grade"].tolist() == [9, 5]
    assert filled["flag"].tolist() == [False, True] and (filled["count"] % 1 == 0).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: tiny(categorical=["age"]).fit(t), "categorical names the column 'age'"),
        (lambda t: tiny(categorical=["x"], ignore=["x"]).fit(t), "'x' is in two"),
        (lambda t: tiny(integer=["text"]).fit(t), "'text' must hold numbers"),
        (lambda t: tiny(categorical=["x"]).fit(mixed(1001)), "1,001 classes"),
        (lambda t: tiny().fit(t.to_numpy()), "pass a data frame"),
        (lambda t: tiny(dropout=0.1, variant="code").fit(t), "dropout"),
        (lambda t: tiny(hide_rate=0.0).fit(t), "hide_rate"),
        (lambda t: tiny().fit(t.assign(x=np.inf)), "'x' is infinite in row 0"),
        (lambda t: tiny().fit(t[["x"]] * np.nan), "no values to learn from"),
        (lambda t: tiny().fit(t).transform(t.drop(columns="x")), "lacks 'x'"),
        (lambda t: tiny().fit(t).transform(t.assign(y=1)), "also has 'y'"),
        (lambda t: tiny().fit(t).transform(t.assign(text=7)), "same dtype"),
        (lambda t: tiny().fit(t).sample(t, 0), "n_draws"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(mixed(30))
