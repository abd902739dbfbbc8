import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import train_test_split

from pytsm.data import Panel, Visits, as_panel, cells, match_labels

NAN = np.nan


def random_arrays(seed, count=5, steps=12, width=3):
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, steps, width)).astype(np.float32)
    x[random.random(x.shape) < 0.5] = NAN
    times = random.choice([1, 2, 3, 40], (count, steps)).cumsum(axis=1)
    return x, times, random.integers(0, steps + 1, count)


def sparse_twin(panel):
    steps = len(panel._times)
    stored = cells.SparseCells.of(
        *panel._cells.observed(np.arange(steps)), steps, len(panel.variables)
    )
    return Panel(**vars(panel) | {"_cells": stored})


@given(st.integers(0, 999), st.lists(st.integers(0, 4), min_size=1, max_size=7), st.booleans())
def test_batch_gives_the_rows_padded(seed, rows, sparse):
    x, times, lengths = random_arrays(seed)
    panel = Panel.from_array(x, times, lengths, static=np.arange(5)[:, None])
    panel = sparse_twin(panel) if sparse else panel
    for batch in panel.batch(rows), panel[rows].batch(), panel[rows].compact().batch():
        assert (batch.x.dtype, batch.times.dtype) == (np.float32, np.float64)
        assert_array_equal(batch.lengths, lengths[rows])
        assert_array_equal(batch.static[:, 0], rows)
        assert (np.diff(batch.times) >= 0).all()
        for place, row in enumerate(rows):
            length = lengths[row]
            assert_array_equal(batch.x[place, :length], x[row, :length])
            assert np.isnan(batch.x[place, length:]).all()
            assert_array_equal(batch.times[place, :length], times[row, :length] - times[row, 0])


@given(st.integers(0, 999))
def test_sparse_storage_behaves_like_dense(seed):
    dense = Panel.from_array(*random_arrays(seed))
    for change in (
        lambda panel: panel[::2].select(["x2", "new", "x0"]),
        lambda panel: panel.windows(3, 1).map_values(lambda values, columns: values + columns),
        lambda panel: panel.bin(4, "last", keep_empty=True),
    ):
        a, b = change(dense), change(sparse_twin(dense))
        pd.testing.assert_frame_equal(a.to_frame(), b.to_frame())
        assert_array_equal(a.counts(), b.counts())


@pytest.mark.parametrize("origin", [1_700_000_000.0, 2**60, np.datetime64("2024-01-01T00:00:00")])
def test_the_clocks_origin_does_not_matter(origin):
    panel = Panel.from_array(np.zeros((1, 3, 1)), origin + np.array([0, 1, 3]))
    assert_array_equal(panel.batch().times, [[0, 1, 3]])
    assert panel.starts[0] == origin and panel.ends[0] == origin + 3


def test_padding_may_hold_anything():
    x, times = [[[1], [np.inf]], [[2], [3]]], [[5, NAN], [1, 2]]
    panel = Panel.from_array(torch.tensor(x, requires_grad=True), times, torch.tensor([1, 2]))
    assert_array_equal(panel.values[:, 0], [1, 2, 3])


def test_rows_without_steps():
    panel = Panel.from_array(np.zeros((2, 3, 2)), lengths=[0, 0])
    assert panel.batch().x.shape == (2, 1, 2) and np.isnan(panel.batch().x).all()
    assert len(panel.windows(2)) == 0 and panel.bin(1).lengths.tolist() == [0, 0]
    assert [len(values) for values in panel.observed()] == [0, 0]
    assert panel[[]].to_frame().empty


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": np.zeros((2, 3))}, r"x must have shape"),
        ({"x": np.full((1, 2, 1), "a")}, "real numbers"),
        ({"x": [[[0.0], [1e300]]]}, r"x\[0, 1, 0\] is infinite"),
        ({"times": [[0, 1], [1, 0]]}, "backwards in series 1"),
        ({"times": [0, NAN]}, "missing or infinite"),
        ({"times": [0, 1, 2]}, "times must have shape"),
        ({"times": np.array(["1500", "1501"], "M8[Y]")}, "between the years"),
        ({"lengths": [1, 3]}, "between 0 and"),
        ({"lengths": [1.5, 1]}, "whole numbers"),
        ({"ids": ["a", "a"]}, "repeats 'a'"),
        ({"variables": ["a", "b"]}, "1 columns"),
        ({"static": np.zeros(2)}, "static must have shape"),
    ],
)
def test_bad_arrays_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Panel.from_array(**{"x": np.zeros((2, 2, 1))} | arguments)


@given(st.integers(0, 999), st.integers(1, 6), st.integers(1, 6))
def test_windows_by_steps(seed, size, stride):
    x, times, lengths = random_arrays(seed)
    windows = Panel.from_array(x, times, lengths).windows(size, stride)
    expected = [(r, s) for r in range(5) for s in range(0, lengths[r] - size + 1, stride)]
    assert windows.ids.tolist() == [row for row, _ in expected]
    assert windows.starts.tolist() == [times[row, s] for row, s in expected]
    assert windows.ends.tolist() == [times[row, s + size - 1] for row, s in expected]
    for got, (row, s) in zip(windows.batch().x, expected, strict=True):
        assert_array_equal(got, x[row, s : s + size])


@given(st.integers(0, 999), st.integers(1, 9), st.integers(1, 9))
def test_windows_by_duration(seed, size, stride):
    x, hours, lengths = random_arrays(seed)
    windows = Panel.from_array(x, hours.astype("m8[h]"), lengths).windows(f"{size}h", f"{stride}h")
    expected = []
    for row in np.flatnonzero(lengths):
        own = hours[row, : lengths[row]]
        for start in range(own[0], own[-1] + 1, stride):
            inside = own[(own >= start) & (own < start + size)]
            if len(inside) and (row, inside[0], inside[-1]) not in expected:
                expected.append((row, inside[0], inside[-1]))
            if start + size > own[-1]:
                break
    hour = np.timedelta64(1, "h")
    assert (
        list(zip(windows.ids, windows.starts / hour, windows.ends / hour, strict=True)) == expected
    )


def test_windows_are_views_in_the_sources_time_zone():
    x = np.zeros((1, 24, 2), np.float32)
    times = pd.date_range("2024-03-31", periods=24, freq="h", tz="Europe/Berlin")
    windows = Panel.from_array(x, times, ids=["pump"]).windows("6h", "1h")
    assert np.shares_memory(windows._cells.table, x) and windows.lengths.tolist() == [6] * 19
    assert windows.spans().iloc[0].tolist() == ["pump", times[0], times[5]]
    assert len(windows.observed()[0]) == 24
    assert len(pickle.dumps(windows[:1].compact())) < len(pickle.dumps(windows[:1]))


def test_a_long_gap_costs_nothing():
    times = np.array(["1800-01-01", "2000-01-01"], "M8[s]")
    assert len(Panel.from_array(np.zeros((1, 2, 1)), times).windows("1s", "1ms")) == 2


@pytest.mark.parametrize(
    ("size", "stride", "message"),
    [("6h", None, "plain numbers"), (0, 1, "at least 1"), (2.5, 1, "whole"), ("6h", 2, "both")],
)
def test_bad_windows(size, stride, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Panel.from_array(np.zeros((1, 9, 1))).windows(size, stride)


def test_a_duration_needs_a_unit():
    with pytest.raises(ValueError, match="not a duration"):
        Panel.from_array(np.zeros((1, 2, 1)), np.arange(2).astype("m8[h]")).windows("6")


@pytest.mark.parametrize("origin", [0, 1_700_000_000])
def test_bins(origin):
    x = [[[1, NAN], [3, 5], [7, NAN]]]
    panel = Panel.from_array(x, origin + np.array([0, 0.05, 0.3]))
    assert_array_equal(panel.bin(0.1).values, [[2, 5], [7, NAN]])
    assert_allclose(panel.bin(0.1).elapsed(), [0, 0.3], atol=1e-6)
    assert_array_equal(panel.bin(0.1, "last", keep_empty=True).values[:, 0], [3, NAN, NAN, 7])
    with pytest.raises(ValueError, match="longer"):
        panel.bin(1e-12, keep_empty=True)


def test_variables_and_static_features_are_matched_by_name():
    static = pd.DataFrame({"age": [50, 60], "ward=A": [1, NAN]})
    panel = Panel.from_array([[[1, 2]], [[3, 4]]], variables=["HR", "Na"], static=static)
    chosen = panel.select(["na", "K", "HR"], ["ward=B", "Age", "height"])
    assert_array_equal(chosen.values, [[2, NAN, 1], [4, NAN, 3]])
    assert_array_equal(chosen.static, [[0, 50, NAN], [NAN, 60, NAN]])
    assert as_panel(np.zeros((1, 1, 2)), ["a", "b"]).variables == ("a", "b")
    with pytest.raises(ValueError, match="none of the variables"):
        panel.select(["K"])


def test_selecting_thousands_of_absent_variables_stores_none():
    panel = Panel.from_array(np.ones((100, 100, 1))).select([f"x{n}" for n in range(5000)])
    assert panel.nbytes < 1e6 and np.nansum(panel.batch([0]).x[0, :, 0]) == 100


def test_copies_leave_the_original_alone():
    x = np.ones((2, 3, 1), np.float32)
    panel = Panel.from_array(x)
    panel.batch().x[:] = panel.batch(slice(0, 2)).lengths[:] = panel.values[:] = 0
    changed = panel.windows(2, 1).with_values(np.arange(8)[:, None])
    assert_array_equal(changed.batch().x[1, :, 0], [2, 3])
    assert changed.starts.tolist() == [0, 1, 0, 1]
    assert (x == 1).all() and panel.lengths.tolist() == [3, 3]


def test_choosing_rows():
    panel = Panel.from_array(np.arange(8).reshape(4, 2, 1), ids=list("abcd"))
    assert panel[-1].ids.tolist() == ["d"] and panel[panel.ids > "b"].ids.tolist() == ["c", "d"]
    assert panel.by_id(["c", "a"]).last(1).values.tolist() == [[5], [1]]
    train, test = train_test_split(panel, test_size=1, shuffle=False)
    assert (train.ids.tolist(), test.ids.tolist()) == (["a", "b", "c"], ["d"])
    assert np.asarray(panel).shape == panel.shape == (4, 2, 1)
    with pytest.raises(KeyError, match="'z'"):
        panel.by_id("z")
    with pytest.raises(TypeError, match="by_id"):
        panel["a"]


def test_visits_batch_and_vocabulary():
    visits = Visits.from_lists([[["b", "a", "a"], ["c"]], [], [["b"]]], [[10, 14], [], [3]])
    batch = visits.batch([2, 1, 0])
    assert (batch.codes.tolist(), batch.offsets.tolist()) == ([1, 0, 1, 2], [0, 1, 3, 4])
    assert batch.lengths.tolist() == [1, 0, 2] and batch.times[2].tolist() == [0, 4]
    assert visits.code_text().tolist() == ["a b", "c", "b"]
    assert visits.select(["c"]).code_text().tolist() == ["", "c", ""]
    assert visits.until(3).lengths.tolist() == [1, 0, 1] and visits.until(4).lengths[0] == 2
    assert visits.code_counts().tolist() == [1, 2, 1]
    assert visits.select(["?", "b"], other="?").to_frame()["code"].tolist() == list("?b?b")
    assert visits.select(["b"]).batch([0]).offsets.tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    "y",
    [
        [1, 0, 2],
        pd.Series({10: 0, 20: 2, 30: 1, 40: 9}),
        pd.Series({"10": 0, "20": 2, "30": 1}),
        pd.Series([0, 2, 1, 1], [10.0, 20.0, 30.0, 30.0]),
        pd.DataFrame({"died": [0, 2, 1], "ID": [10, 20, 30]}),
        pd.DataFrame({"patient": [10, 20, 30], "died": [0, 2, 1]}),
    ],
)
def test_labels_are_matched_by_id(y):
    panel = Panel.from_array(np.zeros((3, 2, 1)), ids=[30, 10, 20])
    assert match_labels(panel, y).tolist() == [1, 0, 2]
    if not isinstance(y, list):
        assert match_labels(panel.windows(1), y).tolist() == [1, 1, 0, 0, 2, 2]


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([0], "a label for each of the 2 rows"),
        (pd.Series([0, 1], [3, 4]), "nothing for the id '007'"),
        (pd.Series({7: 0, 8: 1}), "leading zeros"),
        (pd.Series({"007": NAN, "008": 1}), "missing for the id '007'"),
        (pd.Series([0, 1, 1], ["007", "007", "008"]), "different labels"),
    ],
)
def test_bad_labels(y, message):
    with pytest.raises(ValueError, match=message):
        match_labels(Panel.from_array(np.zeros((2, 1, 1)), ids=["007", "008"]), y)


def test_labels_of_windows_are_never_taken_for_their_series():
    windows = Panel.from_array(np.zeros((1, 3, 1))).windows(1)
    assert match_labels(windows, pd.Series([0, 1, 1], windows.ids)).tolist() == [0, 1, 1]
    with pytest.raises(ValueError, match="to_numpy"):
        match_labels(windows, pd.Series([0, 1, 1]))
