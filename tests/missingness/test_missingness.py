import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytsm import Panel
from pytsm.missingness import compare, fill, hide, score

NAN = np.nan
TABLE = np.random.default_rng(0).normal(size=(2000, 4))


@given(st.sampled_from(["mcar", "mnar", "block"]), st.floats(0, 1), st.integers(0, 40))
def test_hides_the_rate_of_each_columns_values_and_nothing_else(mechanism, rate, rows):
    x = np.where(TABLE > 1, NAN, TABLE)[:rows]
    hidden = hide(x, rate, mechanism, random_state=rows)
    kept, seen = ~np.isnan(hidden), ~np.isnan(x)
    assert np.array_equal(hidden[kept], x[kept])
    assert np.all(np.abs((seen & ~kept).sum(0) - rate * seen.sum(0)) <= 1)
    np.testing.assert_array_equal(hidden, hide(x, rate, mechanism, random_state=rows))


@pytest.mark.parametrize(
    ("mechanism", "options", "causes"),
    [("mcar", {}, []), ("mar", {"given": [0]}, [0]), ("mnar", {}, [2])],
)
def test_what_missingness_depends_on(mechanism, options, causes):
    gone = np.isnan(hide(TABLE, 0.3, mechanism, random_state=0, **options))
    shifts = np.abs(TABLE[gone[:, 2]].mean(0))
    assert np.flatnonzero(shifts > 0.15).tolist() == causes
    assert gone[:, 0].any() == (mechanism != "mar")


def test_blocks_are_runs_and_windows_agree():
    panel = Panel.from_array(TABLE.reshape(4, 500, 4))
    gone = np.isnan(np.asarray(hide(panel, 0.1, "block", block_size=10, random_state=0)))
    assert gone.sum() / (gone[:, 1:] & ~gone[:, :-1]).sum() > 9
    windows = np.asarray(hide(panel[0].windows(10, 5), random_state=0))
    np.testing.assert_array_equal(windows[1:, :5], windows[:-1, 5:])


def test_frames_keep_their_kinds():
    frame = pd.DataFrame({"n": [2**60 + 1] * 4, "b": [True] * 4, "c": pd.Categorical([*"aaaa"])})
    hidden = hide(frame, 0.5, "mnar", random_state=0)
    assert hidden.dtypes.astype(str).tolist() == ["Int64", "boolean", "category"]
    assert hidden.count().tolist() == [2, 2, 2] and hidden["n"].max() == 2**60 + 1


@pytest.mark.parametrize(
    ("method", "wanted"),
    [
        ("mean", [[4, 0, 4, 4, 4], [4] * 5, [4, 8, 4, 4, 4]]),
        ("last", [[4, 0, 0, 4, 4], [4] * 5, [4, 8, 8, 8, 8]]),
        ("linear", [[0, 0, 1, 4, 4], [4] * 5, [8] * 5]),
    ],
)
def test_simple_fills_stay_within_a_series(method, wanted):
    x = np.array([[NAN, 0, NAN, 4, NAN], [NAN] * 5, [NAN, 8, NAN, NAN, NAN]])[..., None]
    filled = fill(Panel.from_array(x, times=[0, 1, 2, 5, 9]), method)
    np.testing.assert_array_equal(np.asarray(filled)[..., 0], wanted)


def test_scores_cover_hidden_cells_only():
    truth = pd.DataFrame({"x": [0, 10, 4, 6, NAN], "c": [*"aabab"]})
    hidden = pd.DataFrame({"x": [0, 10, NAN, NAN, NAN], "c": ["a", "a", None, None, "b"]})
    filled = pd.DataFrame({"c": [*"aabbb"], "x": [0, 10, 7, 2, 99.0]})
    wanted = {"rmse": 0.125**0.5, "mae": 0.35, "error_rate": 0.5}
    assert score(truth, hidden, filled).to_dict() == pytest.approx(wanted)
    table = compare(truth, hidden, {"mine": filled}, scale=None)
    assert table["mae"].to_dict() == {"mine": 3.5, "mean": 1, "median": 1}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hide(TABLE, 20), "rate"),
        (lambda: hide(TABLE, mechanism="random"), "mechanism"),
        (lambda: hide(TABLE, given=[0]), "given"),
        (lambda: hide(TABLE, mechanism="mar", given=["age"]), "'age'"),
        (lambda: fill(TABLE, "zero"), "method"),
        (lambda: score(TABLE, TABLE, TABLE), "hidden lacks no value"),
        (lambda: score(TABLE, hide(TABLE), TABLE[1:]), "filled must have"),
        (lambda: score(TABLE, hide(TABLE), hide(TABLE)), "still has gaps"),
        (lambda: score(t := pd.DataFrame(TABLE), hide(t), t[::-1]), "rows in order"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
