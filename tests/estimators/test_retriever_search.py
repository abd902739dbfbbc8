"""The Retriever's history: adding, searching, and keeping it."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

import pytsm
from pytsm.estimators.retriever import lookup

VALUES = np.random.default_rng(0).normal(size=(4, 60, 2)).cumsum(1)
HOURS = pd.date_range("2024-03-30", periods=60, freq="h", tz="Europe/Berlin", unit="ns")


def series(times=None, ids=("a", "007", "12", "d"), **more):
    return pytsm.Panel.from_array(VALUES, times, ids=ids, **more)


def fit(panel, seed=0):
    options = {"hidden_size": 4, "max_epochs": 1, "bits": 16, "random_state": seed}
    return pytsm.Retriever(**options).fit(panel.windows(10, 2))


@pytest.fixture(scope="module")
def models():
    return {False: fit(series()), True: fit(series(HOURS))}


@pytest.fixture
def model(models):
    return copy.copy(models[False]).clear()


@pytest.fixture
def dated(models):
    return copy.copy(models[True]).clear()


def by_hand(model, history, queries, k, collapse, exclude_own_series, past_only):
    spans, codes = [*history.spans().itertuples(index=False)], model.encode(history)
    table = []
    for query, (own, code) in enumerate(
        zip(queries.spans().itertuples(), model.encode(queries), strict=True)
    ):
        distances, kept = np.bitwise_count(codes ^ code).sum(1), []
        for row in np.argsort(distances, kind="stable"):
            hit = spans[row]
            overlaps = any(
                o.id == hit.id and o.start <= hit.end and hit.start <= o.end for o in kept
            )
            if len(kept) < k and not (
                (collapse and overlaps)
                or (exclude_own_series and hit.id == own.id)
                or (past_only and hit.end >= own.start)
            ):
                kept.append(hit)
                table.append([query, len(kept), *hit, distances[row]])
    return table


@given(st.integers(1, 30), st.booleans(), st.booleans(), st.booleans(), st.integers(1, 12))
def test_search_equals_a_search_by_hand(model, monkeypatch, k, collapse, exclude, past, stride):
    monkeypatch.setattr(lookup, "_CANDIDATE_BYTES", 3000)
    history = series(np.linspace(-27.5, 30, 60)).windows(10, stride)
    queries = history[:: len(history) // 7]
    options = {"collapse": collapse, "exclude_own_series": exclude, "past_only": past}
    hits = model.clear().add(history[:9]).add(history[9:]).search(queries, k, **options)
    assert list(hits) == ["query", "rank", "id", "start", "end", "distance"]
    assert hits.to_numpy().tolist() == by_hand(model, history, queries, k, **options)


def test_a_pattern_planted_three_times_gives_three_events():
    x = np.random.default_rng(0).normal(0, 0.3, (1, 1000, 1))
    for start in 100, 500, 900:
        x[0, start : start + 50, 0] += 3 * np.sin(np.linspace(0, 2 * np.pi, 50))
    windows = pytsm.Panel.from_array(x).windows(50, 1)
    model = pytsm.Retriever(max_epochs=2, random_state=0).fit(windows).add(windows)
    assert sorted(model.search(windows[100], 3)["start"]) == pytest.approx([100, 500, 900], abs=5)
    assert np.diff(np.sort(model.search(windows[100], 9, collapse=False)["start"])).min() < 50


@pytest.mark.parametrize(
    "times",
    [np.arange(60), np.arange(60) / 3, 2**60 + np.arange(60), HOURS, HOURS - HOURS[0]],
    ids=["whole", "float", "huge", "zoned", "durations"],
)
def test_hits_keep_the_kind_of_time_and_id_through_saving(models, times, tmp_path):
    panel = series(times, lengths=[60, 30, 0, 5])
    model = copy.copy(models[panel.has_datetimes]).clear().add(panel)
    model.save(tmp_path / "model")
    hits = pytsm.load(tmp_path / "model").search(panel, 1)
    assert hits["query"].tolist() == [0, 1, 3]  # the row without steps gets no hits
    assert_frame_equal(hits[["id", "start", "end"]], panel[[0, 1, 3]].spans())
    assert model.search(panel, 4, past_only=True).empty


def test_windows_by_duration(dated):
    windows = series(HOURS).windows("6h", "3h")
    hits = dated.add(windows).search(windows[10], 50, past_only=True)
    assert (hits["end"] - hits["start"] == pd.Timedelta("5h")).all()
    assert hits["end"].max() < HOURS[30]
    with pytest.raises(ValueError, match="with a time zone, and those of X are datetimes without"):
        dated.add(series(HOURS.tz_localize(None)))


def test_times_that_would_be_rounded_are_refused(model):
    with pytest.raises(ValueError, match="exactly"):
        model.add(series()).add(series(2**60 + np.arange(60)))


def test_series_without_ids_are_numbered_on(model, tmp_path):
    second = pytsm.Panel.from_array(VALUES[2:])
    model.add(VALUES[:2]).add(second[1:]).add(second[:1])
    assert model.search(VALUES, 1)["id"].tolist() == [0, 1, 2, 3]
    assert 2 not in set(model.search(second[0], 9, exclude_own_series=True)["id"])
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="own series is unknown"):
        pytsm.load(tmp_path / "model").search(VALUES[2:], exclude_own_series=True)
    hits = pytsm.load(tmp_path / "model").add(VALUES[:1]).search(VALUES[:1], 2)
    assert hits["id"].tolist() == [0, 4]


def test_an_id_is_the_same_series_as_a_number_and_as_text(model):
    query = series(ids=[1, 7, 12, 3])[1:3]
    hits = model.add(series()).search(query, 9, exclude_own_series=True)
    assert hits.groupby("query")["id"].agg(set).tolist() == [
        {"a", "007", "12", "d"},
        {"a", "007", "d"},
    ]


def test_rerank_orders_the_candidates_by_their_embeddings(model):
    windows = series().windows(10, 1)
    with pytest.raises(ValueError, match="keep_embeddings=True"):
        model.add(windows).search(windows, rerank=20)
    model.clear().set_params(keep_embeddings=True).add(windows)
    embeddings, queries = model.embed(windows), windows[::40]
    gaps = np.linalg.norm(embeddings[::40, None] - embeddings, axis=2)
    hits = model.search(queries, 5, collapse=False, rerank=10**9)
    np.testing.assert_allclose(hits["embedding_distance"], np.sort(gaps)[:, :5].ravel(), atol=2e-3)
    hits = model.search(queries, 5, rerank=5, past_only=True)
    assert hits.groupby("query")["embedding_distance"].is_monotonic_increasing.all()
    assert (hits["end"] < queries.starts[hits["query"]]).all()


@pytest.mark.parametrize("metric", ["euclidean", "shape"])
@pytest.mark.parametrize(
    "filters",
    [
        {},
        {"past_only": True, "radius": 3},
        {"among": [12, "a"], "since": HOURS[9], "until": HOURS[40]},
    ],
    ids=["none", "past", "range"],
)
def test_refining_a_whole_history_equals_find(dated, metric, filters):
    history, values = series(HOURS), VALUES + 0.1
    values[1] = np.nan
    queries = pytsm.Panel.from_array(values, HOURS).last(10)
    hits = dated.add(history.windows(10, 1)).search(
        queries, 4, refine=history, metric=metric, **filters
    )
    assert set(hits["query"]) <= {0, 2, 3} and len(hits)
    assert_frame_equal(hits, pytsm.find(queries, history, 4, metric, **filters))


def test_a_stream_from_parquet_equals_the_whole(model, tmp_path, capsys):
    windows, path = series().windows(10, 3), tmp_path / "history.parquet"
    series().to_frame().to_parquet(path)
    expected = model.add(windows).search(windows, 5)
    stream = pytsm.stream_panels(path, size=10, stride=3, chunk_rows=25)
    assert_frame_equal(
        model.clear().set_params(verbose=True).add(stream).search(windows, 5), expected
    )
    assert f"{len(windows)} rows" in capsys.readouterr().err


def test_a_failed_add_leaves_the_history_as_it_was(model):
    expected = model.add(VALUES[:1]).search(VALUES, 9)
    with pytest.raises(ValueError, match="datetimes"):
        model.add(iter([pytsm.Panel.from_array(VALUES), series(), series(HOURS)]))
    assert_frame_equal(model.search(VALUES, 9), expected)
    assert model.add(VALUES[1:2]).search(VALUES[1:2], 1)["id"].item() == 1


def test_refitting_leaves_no_stale_codes(model, tmp_path):
    model.add(series()).save_history(tmp_path / "history")
    model.set_params(random_state=1).fit(series().windows(10, 2))
    with pytest.raises(ValueError, match="history is empty"):
        model.search(series())
    with pytest.raises(ValueError, match="another encoder"):
        model.open_history(tmp_path / "history")


def test_a_history_in_a_folder_grows_and_opens_beside_its_model(model, tmp_path):
    windows = series().windows(10, 3)
    model.add(windows[:20]).save_history(tmp_path / "history")
    model.save(tmp_path / "model", history=False)
    other = pytsm.load(tmp_path / "model")
    assert len(other.index) == 0
    other.open_history(tmp_path / "history").add(windows[20:]).save_history(tmp_path / "history")
    expected = model.add(windows[20:]).search(windows, 5)
    for each in pickle.loads(pickle.dumps(model)), copy.deepcopy(other):
        assert_frame_equal(each.search(windows, 5), expected)
    model.clear().open_history(tmp_path / "history").index.optimize()
    assert_frame_equal(model.search(windows, 5), expected)


def test_no_queries_give_an_empty_table(model):
    assert model.add(series()).search(series()[:0], 10**12).shape == (0, 6)


@pytest.mark.parametrize(
    "options",
    [
        {"k": 0},
        {"k": 1.5},
        {"rerank": 3},
        {"rerank": True},
        {"shortlist": 9},
        {"rerank": 20, "refine": VALUES},
    ],
)
def test_a_bad_search_is_refused(model, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        model.add(series()).search(series(), **options)


def test_what_is_not_a_panel_is_refused(model):
    for X in "history.parquet", series().to_frame():
        with pytest.raises(TypeError, match="read_panel"):
            model.add(X)
