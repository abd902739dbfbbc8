"""Rows as of a time, labels by id and time, joins, and torch's DataLoader."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from torch.utils.data import DataLoader, StackDataset

import pytsm
from pytsm.data import Panel, Visits, match_labels
from tests.data.test_panel import random_arrays

NAN = np.nan


@given(st.integers(0, 999), st.none() | st.integers(1, 50), st.booleans())
def test_at_holds_exactly_the_steps_that_were_known(seed, lookback, dated):
    x, times, lengths = random_arrays(seed)
    rng = np.random.default_rng(seed)
    ids, moments = rng.integers(5, size=9), rng.integers(-3, 150, size=9)
    if dated:
        panel = Panel.from_array(x, times.astype("m8[h]"), lengths)
        cases = panel.at(ids, moments.astype("m8[h]"), lookback and f"{lookback}h")
    else:
        cases = Panel.from_array(x, times, lengths).at(ids, moments, lookback)
    assert_array_equal(cases.ids, ids)
    for row, (id, moment) in enumerate(zip(ids, moments, strict=True)):
        own = times[id, : lengths[id]]
        known = np.flatnonzero((own <= moment) & (own > moment - (lookback or np.inf)))
        assert_array_equal(cases[row].values, x[id, known])
        wait = moment - own[known[-1]] if len(known) else 0
        assert cases[row].waits.tolist() == [wait * (3600 if dated else 1)]


@given(st.integers(0, 999), st.booleans())
def test_each_step_is_at_every_step(seed, binned):
    panel = Panel.from_array(*random_arrays(seed))
    panel = panel.bin(4) if binned else panel
    steps = panel.each_step()
    same = panel.at(steps.ids, steps.prediction_times)
    assert len(steps) == panel.lengths.sum()
    assert_array_equal(steps.ends, panel.times)
    pd.testing.assert_frame_equal(steps.spans(), same.spans())


def test_a_bin_counts_once_it_has_ended():
    binned = Panel.from_array([[[1], [2], [3]]], [0, 23, 29]).bin(6)
    assert binned.times.tolist() == [0, 18, 24]
    assert binned.until(24).values.tolist() == [[1], [2]]
    assert binned.at(0, [5, 6, 23, 24, 29, 30]).lengths.tolist() == [0, 1, 1, 2, 2, 3]
    assert Panel.from_array([[[1], [2]]], [0, 0.25]).bin(0.1).until(0.3).lengths.tolist() == [2]


def test_bins_can_sum():
    panel = Panel.from_array([[[1, NAN], [3, 5], [7, NAN]]], [0, 1, 3])
    assert_array_equal(panel.bin(2, "sum").values, [[4, 5], [7, NAN]])


def test_times_follow_the_datas_clock():
    hours = pd.date_range("2024-03-01", periods=3, freq="h", tz="Europe/Berlin")
    zoned = Panel.from_array(np.ones((1, 3, 1)), hours, ids=["a"])
    for time in ("2024-03-01 01:00", hours[1], hours[[1]].tz_convert("UTC")):
        assert zoned.at("a", time).spans()["time"].tolist() == [hours[1]]
    naive = Panel.from_array(np.ones((1, 3, 1)), hours.tz_localize(None), ids=["a"])
    for panel, ids, times, message in [
        (zoned, "a", "24h", "origin="),
        (zoned, "a", 24, "datetimes"),
        (zoned, "a", "01/02/2024", "datetimes"),
        (zoned, "b", hours, "nothing for the id 'b'"),
        (zoned, ["a", "a"], hours, "a time for each id"),
        (zoned, "a", [pd.NaT], "missing"),
        (zoned.windows(1), "a", hours, "before cutting"),
        (naive, "a", hours, "timezone="),
    ]:
        with pytest.raises(ValueError, match=message):
            panel.at(ids, times)


def test_three_centuries_do_not_overflow():
    dates = np.array(["1804-01-01", "2104-01-01"], "M8[s]")
    seconds = (dates[1] - dates[0]).astype(float)
    panel = Panel.from_array(np.ones((1, 2, 1)), dates)
    assert panel.elapsed().tolist() == panel.batch().times[0].tolist() == [0, seconds]
    assert panel.durations.tolist() == panel[:].until("1D").at(0, dates[1]).waits.tolist()
    assert panel.until("1D").lengths.tolist() == [1]
    assert_array_equal(panel.bin("1D").times, dates)
    assert_array_equal(panel.windows("1D").starts, dates)
    assert panel.at(0, dates[0], lookback="100000D").lengths.tolist() == [1]


@pytest.mark.parametrize("keys", [("id", "time"), ("subject_id", "prediction_time"), ("a", "b")])
def test_labels_are_matched_by_id_and_time(keys):
    steps = Panel.from_array(np.ones((2, 2, 1)), [3, 5], ids=[20, 10]).each_step()
    table = pd.DataFrame({keys[0]: [10, 10, 20, 20, 30], keys[1]: [3, 5, 5, 3, 3], "y": [*"cdbae"]})
    for y in (table, table.set_index(list(keys))["y"]):
        assert match_labels(steps, y).tolist() == [*"abcd"]
    with pytest.raises(ValueError, match="nothing for the id 10 at the time 3"):
        match_labels(steps, table[1:].set_index(list(keys)))


def test_pandas_row_numbers_are_not_taken_for_ids():
    panel = Panel.from_array(np.ones((8, 1, 1)), ids=np.arange(1, 9))
    outcomes = pd.DataFrame({"patient": np.arange(1, 9), "died": np.arange(8) % 2})
    died = outcomes["died"]
    for y in (died, died[::-1], died.drop(7), died.drop(6), outcomes[["died"]]):
        with pytest.raises(ValueError, match=r"row numbers.*set_index.*to_numpy"):
            match_labels(panel[:5], y)
    assert match_labels(panel[:3], outcomes.set_index("patient")["died"]).tolist() == [0, 1, 0]
    assert match_labels(panel[:3], died.rename_axis("id")).tolist() == [1, 0, 1]
    numbered = Panel.from_array(np.ones((8, 1, 2)))
    assert match_labels(numbered[[3, 2]].select(["x1"]), died).tolist() == [1, 0]


def test_join_puts_codes_beside_values():
    labs = Panel.from_array(
        [[[1], [2], [3]], [[4], [5], [6]]], [0, 5, 5], [3, 1], ["Na"], [[70], [80]], [7, 8], ["age"]
    )
    visits = Visits.from_lists([[["flu"]], [["flu"], ["cut", "flu"]]], [[1], [2, 5]], ["9", "7"])
    both = labs.join(visits)
    assert (both.ids.tolist(), both.variables) == (["7", "8", "9"], ("Na", "cut", "flu"))
    assert both.times.tolist() == [0, 2, 5, 5, 0, 1]
    assert_array_equal(both[0].values, [[1, NAN, NAN], [NAN, NAN, 1], [2, 1, 1], [3, NAN, NAN]])
    assert_array_equal(both.static[:, 0], [70, 80, NAN])
    assert labs.join(visits, how="left").ids.tolist() == [7, 8]
    dated = Panel.from_array([[[1]]], np.array([0], "M8[h]"), ids=[7])
    for other, message in [(labs, "both have 'Na'"), (dated, "datetimes"), (visits[:1], "no id")]:
        with pytest.raises(ValueError, match=message):
            labs.join(other)


def test_a_data_loader_gives_the_panels_batches():
    panel, y = Panel.from_array(*random_arrays(0)), torch.arange(5)
    plain = next(iter(DataLoader(panel, 3, collate_fn=pytsm.collate)))
    stacked, labels = next(iter(DataLoader(StackDataset(panel, y), 3, collate_fn=pytsm.collate)))
    assert labels.tolist() == [0, 1, 2]
    for batch in (plain, stacked):
        for got, wanted in zip(batch, panel.batch([0, 1, 2]), strict=True):
            assert_array_equal(got.numpy(), wanted)


def test_a_code_stays_apart_from_a_variable_of_its_name():
    labs = Panel.from_array([[[140]]], variables=["Na"], ids=[7])
    both = labs.join(Visits.from_lists([[["Na"]]], [[0]], [7]))
    assert (both.variables, both.values.tolist()) == (("Na", "Na:occurred"), [[140, 1]])


def test_labels_as_of_a_time_do_not_label_the_whole_series():
    panel = Panel.from_array(np.ones((2, 3, 1)), ids=[20, 10])
    table = pd.DataFrame({"id": [10, 20], "time": [1, 1], "days": [4.5, 2.0]})
    with pytest.raises(ValueError, match=r"panel\.at"):
        match_labels(panel, table)
    assert match_labels(panel.at(table["id"], table["time"]), table).tolist() == [4.5, 2.0]
    assert match_labels(panel, {10: "a", 20: "b"}).tolist() == ["b", "a"]


def test_values_interpolated_from_the_future_give_no_prediction_times():
    panel = Panel.from_array([[[1], [NAN], [3]]])
    assert pytsm.missingness.fill(panel, "last").at(0, 1).values.tolist() == [[1], [1]]
    with pytest.raises(ValueError, match="filled from later steps"):
        pytsm.missingness.fill(panel, "linear").at(0, 1)


@given(seed=st.integers(0, 999), sparse=st.booleans())
def test_join_is_an_outer_merge(seed, sparse):
    rng = np.random.default_rng(seed)

    def side(variables):
        x = np.where(rng.random((3, 4, 2)) < 0.3, NAN, rng.normal(size=(3, 4, 2)))
        times, lengths = rng.integers(1, 3, (3, 4)).cumsum(1), rng.integers(5, size=3)
        return Panel.from_array(x, times, lengths, variables, ids=rng.permutation(4)[:3])

    left, right = side(["a", "b"]), side(["c", "d"])
    joined = left.join(right.as_sparse() if sparse else right).to_frame()
    merged = left.to_frame().merge(right.to_frame(), "outer", ["id", "time"])
    assert_array_equal(joined.sort_values("id", kind="stable"), merged)


@given(seed=st.integers(0, 999), text=st.booleans(), as_table=st.booleans())
def test_labels_follow_their_ids_through_any_shuffle(seed, text, as_table):
    rng = np.random.default_rng(seed)
    ids = rng.permutation(12)[:8]
    panel = Panel.from_array(np.ones((8, 1, 1)), ids=ids)[rng.permutation(8)[:5]]
    table = pd.DataFrame({"id": ids.astype(str) if text else ids, "y": 100 + ids})
    y = table.sample(frac=1, random_state=seed)
    assert_array_equal(match_labels(panel, y if as_table else y.set_index("id")), 100 + panel.ids)
