"""Streams, partitions and a cluster give the hits of one Panel, and so does a full shortlist."""

import numpy as np
import pandas as pd
import pytest

import pytsm
from pytsm.search import Search, refine
from tests.search_cases import walks

METRICS = ["euclidean", "shape"]


@pytest.fixture(scope="module")
def panel():
    rng = np.random.default_rng(0)
    x = walks(rng, 3, 24 * 20, 2)
    x[rng.random(x.shape) < 0.05] = np.nan
    times = pd.date_range("2024-01-01", periods=x.shape[1], freq="h")
    return pytsm.Panel.from_array(x, times, [480, 475, 100], ["heat", "flow"], ids=list("abc"))


@pytest.fixture(scope="module")
def queries(panel):
    return panel.cut(*np.array([[0, 1, 2], [110, 5, 20], [30, 130, 2]]))


@pytest.fixture(scope="module")
def files(panel, tmp_path_factory):
    """A file for every five days, so that runs span files."""
    folder, frame = tmp_path_factory.mktemp("days"), panel.to_frame().sort_values("time")
    for number, days in frame.groupby((frame["time"].dt.day - 1) // 5):
        days.to_parquet(folder / f"{number}.parquet", index=False)
    return sorted(folder.iterdir())


@pytest.mark.parametrize("metric", METRICS)
def test_streams_and_partitions(panel, queries, files, metric):
    queries = queries if metric == "euclidean" else queries[:2]
    options = {"metric": metric, "k": 7}
    days = [pytsm.read_panel(file) for file in files]
    for collapse in True, False:
        expected = pytsm.find(queries, panel, collapse=collapse, **options)
        for history in (
            pytsm.stream_panels(files, chunk_rows=200),
            pytsm.stream_panels(files, size=12, stride=6),
            [panel[2], panel[:2]],
            iter(days[::-1]),
        ):
            hits = pytsm.find(queries, history, collapse=collapse, **options)
            pd.testing.assert_frame_equal(hits, expected)
        hits = pytsm.find(queries[0], files, read=pytsm.read_panel, collapse=collapse, **options)
        pd.testing.assert_frame_equal(hits, expected[expected["query"] == 0])


def test_a_cluster(panel, queries, files):
    distributed = pytest.importorskip("distributed")
    options = {"processes": False, "n_workers": 2, "dashboard_address": None, "host": "127.0.0.1"}
    options |= {"protocol": "tcp://", "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with distributed.Client(**options, set_as_default=False) as client:
        hits = pytsm.find(queries, files, read=pytsm.read_panel, cluster=client)
    pd.testing.assert_frame_equal(hits, pytsm.find(queries, panel))


def test_partitions_that_do_not_fit_together_are_refused(panel, queries, files):
    with pytest.raises(ValueError, match="holds some times of series 'a' twice"):
        pytsm.find(queries, [panel, panel[0]])
    with pytest.raises(ValueError, match="steps of the history last from"):
        pytsm.find(queries, files[::2], read=pytsm.read_panel)
    with pytest.raises(TypeError, match=r"pytsm.stream_panels\(files\) or read="):
        pytsm.find(queries, files)


def shortlist_of(windows):
    def shortlist(rows, count):
        spans = windows.spans()[:count]
        return pd.DataFrame({"query": np.arange(len(rows))}).merge(spans, how="cross")

    return shortlist


@pytest.mark.parametrize("metric", METRICS)
def test_a_shortlist_of_every_window_gives_the_exact_hits(panel, queries, files, metric):
    queries, search = queries[:2], Search(metric=metric, k=4, since="2024-01-02")
    expected = pytsm.find(queries, panel, k=4, metric=metric, since="2024-01-02")
    shortlist = shortlist_of(panel.windows(10, 10))
    days = [pytsm.read_panel(file) for file in files]
    for history in panel, pytsm.stream_panels(files, chunk_rows=300), days:
        pd.testing.assert_frame_equal(refine(queries, history, shortlist, search), expected)
    with pytsm.backend("reference"):
        pd.testing.assert_frame_equal(refine(queries, panel, shortlist, search), expected)


def test_a_shortlist_grows_until_there_are_enough_hits(panel, queries):
    hits = refine(queries[0], panel, shortlist_of(panel.windows(30, 1)), Search(k=5), count=4)
    assert len(hits) == 5
    assert set(hits["id"]) == {"a"}
    near = refine(
        queries[0], panel, shortlist_of(panel.windows(30, 1)), Search(k=5, radius=0), count=4
    )
    assert near.equals(hits[:1])


def test_a_history_without_the_shortlisted_windows_is_refused(panel, queries):
    with pytest.raises(ValueError, match="no step of series 'c' at 2024-01-01"):
        refine(queries, panel[:2], shortlist_of(panel.windows(10)), Search())
