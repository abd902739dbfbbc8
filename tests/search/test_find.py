"""pytsm.find against a slow search that is written from the definition alone."""

import os
import signal
import threading
import time

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pytsm
from pytsm.ops import backends
from pytsm.ops import find as find_op
from pytsm.search import scale_by_series
from tests.search_cases import assert_same_hits, brute_force, walks

BACKENDS = ["reference", *backends.instruction_sets()]


@st.composite
def searches(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    variables, length = draw(st.integers(1, 4)), draw(st.sampled_from([2, 3, 7, 16, 33, 70, 130]))
    x = walks(rng, 3, draw(st.sampled_from([150, 700, 2300])), variables)
    if draw(st.booleans()):
        x = rng.normal(size=x.shape).astype(np.float32)
    x = x * draw(st.sampled_from([1, 1e-12, 1e12])) + draw(st.sampled_from([0, 0, 1e5]))
    if draw(st.booleans()):  # a stuck sensor, and a wild reading
        x[0, 20:140], x[1, 60] = x[0, 20], 1e4 * x[1, 60]
    queries = x[:, 5 : 5 + length] + x[2].std() * rng.normal(size=(3, length, variables)) / 4
    for values in x, queries:
        values[rng.random(values.shape) < draw(st.sampled_from([0, 0, 0.02, 0.45]))] = np.nan
    lengths = [x.shape[1], x.shape[1] - 11, draw(st.integers(0, x.shape[1]))]
    options = {
        "k": draw(st.sampled_from([1, 3, 10])),
        "metric": draw(st.sampled_from(["euclidean", "shape"])) if length > 3 else "euclidean",
        "collapse": draw(st.booleans()),
    }
    return queries.astype(np.float32), pytsm.Panel.from_array(x, lengths=lengths), options


@settings(max_examples=40, derandomize=True, deadline=None)
@given(searches())
def test_every_backend_gives_the_true_hits(search):
    queries, history, options = search
    expected = brute_force(queries, history, **options)
    for backend in BACKENDS:
        with pytsm.backend(backend):
            assert_same_hits(pytsm.find(queries, history, **options), expected)


@pytest.mark.parametrize("metric", ["euclidean", "shape"])
def test_threads_and_portions_change_nothing(metric, monkeypatch):
    x = walks(np.random.default_rng(0), 3, 40_000, 2)
    queries, history = x[:, 100:164] + 0.5, pytsm.Panel.from_array(x)
    expected = pytsm.find(queries, history, metric=metric)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert pytsm.find(queries, history, metric=metric).equals(expected)
    finally:
        torch.set_num_threads(threads)
    monkeypatch.setattr(find_op, "_KERNEL_CELLS", 1 << 21)
    assert pytsm.find(queries, history, metric=metric).equals(expected)


@pytest.mark.parametrize("backend", ["reference", "auto"])
def test_a_later_hit_can_evict_two(backend, monkeypatch):
    x = np.full((1, 400, 1), 9, np.float32)
    x[0, 10:18], x[0, 300:304] = [[1], [1], [0], [0], [0], [0], [1], [1]], 2
    for name in "_KERNEL_CELLS", "_REFERENCE_CELLS":
        monkeypatch.setattr(find_op, name, 4)  # one run at a time
    with pytsm.backend(backend):
        hits = pytsm.find(np.zeros((1, 4, 1)), x, k=2, scale=1)
    assert hits[["start", "distance"]].to_numpy().tolist() == [[12, 0], [300, 4]]


@pytest.mark.parametrize("metric", ["euclidean", "shape"])
def test_a_small_pattern_on_a_huge_offset_is_found_exactly(metric):
    x = 1e6 + np.random.default_rng(0).normal(size=(1, 300_000, 1)).astype(np.float32)
    x[0, :1000] = -1e9
    hits = pytsm.find(x[:, 290_000:290_040], x, k=2, metric=metric)
    assert (hits["start"][0], hits["distance"][0]) == (290_000, 0)
    assert hits["distance"][1] > 0


def test_constants_have_stumpys_distances_and_ties_go_to_the_earliest():
    flat, ramp = np.full((1, 9, 1), 3.0), np.arange(9.0)[None, :, None]
    history = pytsm.Panel.from_array(np.full((2, 50_000, 1), 0.1), ids=["b", "a"])
    for query, distance in (flat, 0), (ramp, 3):
        hits = pytsm.find(query, history, k=3, metric="shape")
        assert hits["id"].tolist() == ["a"] * 3
        assert hits["start"].tolist() == [0, 9, 18]
        assert hits["distance"].tolist() == pytest.approx([distance] * 3)
    assert pytsm.find(flat, history, k=1)["distance"][0] == pytest.approx(2.9 * 3)


@pytest.fixture(scope="module")
def plant():
    times = pd.date_range("2024-03-01", periods=300, freq="h", tz="Europe/Paris")
    x = walks(np.random.default_rng(1), 3, 300, 3)
    return pytsm.Panel.from_array(x, times, variables=["heat", "flow", "noise"], ids=list("abc"))


def test_queries_of_any_length_and_any_variables(plant):
    queries = plant.select(["NOISE", "heat"]).cut(
        *np.array([[1, 0, 2, 1], [50, 0, 7, 0], [30, 0, 5, 300]])
    )
    hits = pytsm.find(queries, plant, k=4)
    assert list(hits) == ["query", "rank", "id", "start", "end", "distance"]
    assert hits.groupby("query").size().to_dict() == {0: 4, 2: 4, 3: 3}
    best = hits[hits["rank"] == 1].reset_index(drop=True)
    assert best[["id", "start", "end"]].equals(queries[[0, 2, 3]].spans())
    assert (best["distance"] == 0).all()

    whole = plant.cut(*np.array([[1], [50], [30]]))
    for query in whole, np.asarray(whole), np.asarray(whole)[..., [2, 0]]:
        pd.testing.assert_frame_equal(
            pytsm.find(query, plant, 4, variables=["noise", "heat"]), hits[:4]
        )
    assert pytsm.find(queries[:0], plant).empty
    assert pytsm.find(queries, plant[:0]).empty
    assert pytsm.find(np.full((1, 4, 3), np.nan), plant).empty


def test_scales(plant):
    query = plant.last(20)[0]
    spreads = plant.values.astype(float).std(0)
    expected = pytsm.find(query, plant)
    by_name = dict(zip(plant.variables, spreads, strict=True))
    for scale in spreads, by_name, pd.Series(by_name)[::-1]:
        pd.testing.assert_frame_equal(pytsm.find(query, plant, scale=scale), expected)
    ones, twos = (pytsm.find(query, plant, scale=scale)["distance"] for scale in (1, 2))
    assert np.allclose(ones, 2 * twos)


@pytest.mark.parametrize("backend", ["reference", "auto"])
def test_filters_act_inside_the_search(plant, backend):
    queries = plant.cut(*np.array([[0, 2], [200, 90], [12, 12]]))
    every = pytsm.find(queries, plant, k=10**9, collapse=False)
    assert len(every) == 2 * 3 * 289
    asked = queries.spans().iloc[every["query"]].set_axis(every.index)
    since, until = (pd.Timestamp(day, tz="Europe/Paris") for day in ("2024-03-04", "2024-03-06"))
    radius = every["distance"][2] * (1 + 1e-9)
    cases = [
        ({"among": ["c", "b"]}, every["id"] != "a"),
        (
            {"since": "2024-03-04", "until": until},
            (every["start"] >= since) & (every["end"] <= until),
        ),
        ({"radius": radius}, every["distance"] <= radius),
        ({"exclude_own_series": True}, every["id"] != asked["id"]),
        ({"past_only": True}, every["end"] < asked["start"]),
    ]
    for filters, kept in cases:
        with pytsm.backend(backend):
            hits = pytsm.find(queries, plant, k=200, collapse=False, **filters)
        expected = every[kept].groupby("query").head(200).reset_index(drop=True)
        pd.testing.assert_frame_equal(hits.drop(columns="rank"), expected.drop(columns="rank"))


@pytest.mark.parametrize("times", [np.arange(-20, 20), np.arange(-20, 20) * 1.0])
def test_bounds_on_numbered_steps(times):
    history = pytsm.Panel.from_array(np.zeros((1, 40, 1)), times)
    for since, until in (-7, 3), (-7.5, 3.5):
        hits = pytsm.find(
            np.zeros((1, 2, 1)), history, 99, collapse=False, since=since, until=until
        )
        assert hits["start"].tolist() == list(range(-7, 3))


def test_windows_are_searched_as_the_steps_they_show(plant):
    query = plant.last(24)[1]
    assert pytsm.find(query, plant.windows(30, 10)[::-1]).equals(pytsm.find(query, plant))
    holed = plant.cut(*np.array([[1, 1], [200, 0], [60, 100]]))
    starts = pytsm.find(query, holed, k=999, collapse=False)["start"]
    assert len(starts) == 37 + 77
    windows = plant.windows(30, 10)
    with pytest.raises(ValueError, match="holds some times of series 'a' twice"):
        pytsm.find(query, windows.with_values(windows.values))


def test_sparse_storage_gives_the_same_hits(plant):
    query = plant.last(24).select(["flow"])
    pd.testing.assert_frame_equal(pytsm.find(query, plant.as_sparse()), pytsm.find(query, plant))


def test_steps_of_unlike_duration_are_refused(plant):
    query = plant.last(10)[0]
    with pytest.raises(ValueError, match=r"queries lasts 0 days 02:00:00.*bin\(step, keep_empty"):
        pytsm.find(query.bin("2h"), plant)
    frame = plant.to_frame().drop(index=[5, 6])
    with pytest.raises(ValueError, match=r"history last from 0 days 01:00:00 to 0 days 03:00:00"):
        pytsm.find(query, pytsm.read_panel(frame))
    assert pytsm.find(query, pytsm.read_panel(frame).bin("1h", keep_empty=True))["distance"][0] == 0
    assert pytsm.find(query, pytsm.read_panel(frame), check_steps=False)["distance"][0] == 0
    numbered = pytsm.Panel.from_array(np.asarray(query), variables=plant.variables)
    assert pytsm.find(numbered, plant)["distance"][0] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k must be a whole number from 1"),
        ({"metric": "dtw"}, "metric must be"),
        ({"metric": "shape", "scale": 1}, "scale has no effect"),
        ({"scale": 0}, "scale must be above 0"),
        ({"scale": [1, 2]}, "one for each of 'heat'"),
        ({"scale": {"heat": 1}}, "scale has nothing for 'flow'"),
        ({"variables": ["heat", "cold"]}, "the queries have no variable 'cold'"),
        ({"among": ["z"]}, "nothing for the id 'z'"),
        ({"radius": -1}, "radius must be"),
        ({"since": "2024-03-05", "until": "2024-03-02"}, "is later than until"),
        ({"since": 5}, "since cannot be 5"),
    ],
)
def test_bad_options_are_refused(plant, options, message):
    with pytest.raises(ValueError, match=message):
        pytsm.find(plant.last(5), plant, **options)


def test_bad_data_is_refused(plant):
    with pytest.raises(ValueError, match="the history has no variable 'flow'"):
        pytsm.find(plant.last(5), plant.select(["heat", "noise"]))
    with pytest.raises(ValueError, match="past_only needs queries whose times are datetimes"):
        pytsm.find(np.asarray(plant.last(5)), plant, past_only=True)
    with pytest.raises(ValueError, match="one step has no shape"):
        pytsm.find(plant.last(1), plant, metric="shape")
    with pytest.raises(TypeError, match="the history is a path"):
        pytsm.find(plant.last(5), "history.csv")


def test_ctrl_c_ends_a_long_search():
    x = np.random.default_rng(0).normal(size=(1, 2_000_000, 1))
    queries, history = x[0, :1_024_000].reshape(-1, 512, 1), pytsm.Panel.from_array(x)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    start = time.process_time()
    with pytest.raises(KeyboardInterrupt):
        pytsm.find(queries, history)
    assert time.process_time() - start < 5  # the whole search takes half a minute


def test_scaling_by_series_finds_an_event_in_a_sensor_of_another_level_and_gain():
    x = np.random.default_rng(0).normal(size=(3, 500, 1))
    x[0, 100:130, 0] += np.hanning(30) * 9
    x[1, 300:330, 0] += np.hanning(30) * 9
    x[2] = 7
    panel = pytsm.Panel.from_array(x * [[[1]], [[40]], [[1]]] + [[[0]], [[900]], [[0]]])
    query = panel.cut(*np.array([[0], [100], [30]]))
    scaled = scale_by_series(panel)
    np.testing.assert_allclose(np.asarray(scaled).std(1).ravel(), [1, 1, 0], rtol=1e-5)
    hit = pytsm.find(scale_by_series(query, like=panel), scaled, 1, exclude_own_series=True)
    assert hit["id"][0] == 1
    assert abs(hit["start"][0] - 300) <= 1
    with pytest.raises(ValueError, match="like="):
        scale_by_series(query)
