"""pytsm find gives what pytsm.find does."""

import numpy as np
import pandas as pd
import pytest

import pytsm
from tests.cli_runs import refused, run
from tests.search_cases import walks


@pytest.fixture
def panel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    times = pd.date_range("2024-01-01", periods=200, freq="h")
    x = walks(np.random.default_rng(0), 2, 200, 2)
    panel = pytsm.Panel.from_array(x, times, variables=["heat", "flow"], ids=["a", "b"])
    frame = panel.to_frame()
    frame.to_csv("history.csv", index=False)
    frame[350:374].to_csv("query.csv", index=False)
    frame[350:374][["heat"]].to_csv("bare.csv", index=False)
    frame.drop(index=[5, 6]).to_csv("outage.csv", index=False)
    return panel


def assert_same(table, hits):
    assert table["id"].tolist() == hits["id"].tolist()
    assert pd.to_datetime(table["start"]).tolist() == hits["start"].tolist()
    assert table["distance"].tolist() == pytest.approx(hits["distance"].tolist(), rel=1e-5)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--stream --plot hits.png", {}),
        (
            "--metric shape --variables flow --plot hits.png",
            {"metric": "shape", "variables": ["flow"]},
        ),
        ("--scale heat=2,flow=9 --no-collapse", {"scale": [2, 9], "collapse": False}),
        (
            "--past-only --since 2024-01-03 --among b",
            {"past_only": True, "since": "2024-01-03", "among": ["b"]},
        ),
        (
            "--exclude-own-series --until 2024-01-06 --radius 99",
            {"exclude_own_series": True, "until": "2024-01-06"},
        ),
    ],
)
def test_options(panel, flags, options, tmp_path):
    query = panel.cut(*np.array([[1], [150], [24]]))
    table = run(f"find query.csv history.csv -k 3 {flags}").table
    assert_same(table, pytsm.find(query, panel, 3, **options))
    assert (tmp_path / "hits.png").exists() == ("--plot" in flags)


def test_a_query_needs_neither_ids_nor_times(panel):
    best = run("find bare.csv history.csv -k 1 --plot hits.png").table.iloc[0]
    assert (best["id"], best["start"], best["distance"]) == ("b", "2024-01-07 06:00:00", 0)
    refused("find bare.csv history.csv --past-only", 2, "has no times")
    refused("find bare.csv history.csv --exclude-own-series", 2, "need ids")


def test_windows_of_the_query_and_scaling_by_series(panel):
    scaled = pytsm.search.scale_by_series(panel)
    queries = scaled.cut(*np.array([[1], [150], [24]])).windows(12)
    table = run("find query.csv history.csv -k 2 --window 12 --scale-by-series").table
    assert_same(table, pytsm.find(queries, scaled, 2))
    assert table["query_start"].nunique() == 2


def test_irregular_steps_need_a_grid(panel):
    refused("find query.csv outage.csv", 1, "--bin")
    assert run("find query.csv outage.csv --bin 1h").table["distance"][0] == 0
    refused("find query.csv outage.csv --bin 1h --stream", 2, "--stream")
