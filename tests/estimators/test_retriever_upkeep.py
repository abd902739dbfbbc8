"""Keeping a Retriever's history: adding what it lacks, removing, filtering, and sharing it."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pytsm
from pytsm.estimators.retriever.catalog import Clock
from pytsm.estimators.retriever.digests import digests
from tests.modelfile import test_released_files as released

pytestmark = pytest.mark.filterwarnings("ignore:.*another unit")

VALUES = np.random.default_rng(0).normal(size=(3, 72, 3)).cumsum(1).astype(np.float32)
HOURS = pd.date_range("2024-03-30", periods=72, freq="h", tz="Europe/Berlin", unit="ns")


def series(steps=slice(None), values=VALUES, times=HOURS, ids=("a", "007", "12")):
    return pytsm.Panel.from_array(values[:, steps], times[steps], ids=ids, variables=list("uvw"))


def corrected(step):
    values = VALUES.copy()
    values[1, step, 0] += 1e-3
    return values


@pytest.fixture(scope="module")
def fitted():
    options = {"encoder": "none", "max_epochs": 1, "bits": 32, "random_state": 0}
    return pytsm.Retriever(**options).fit(series().windows(6, 1))


@pytest.fixture
def model(fitted):
    return copy.copy(fitted).clear()


def stored(model):
    """Every row of the history, and its code's distance from a fixed one."""
    hits = model.search(series(slice(6))[0], len(model.index), collapse=False)
    return sorted(hits[["id", "start", "end", "distance"]].itertuples(index=False, name=None))


def test_stored_rows_are_skipped_before_they_are_encoded(model):
    windows = series().windows(6, 2)
    model.add(windows[::2])
    encoded, embed = [], model.embed
    model.embed = lambda rows: encoded.append(len(rows)) or embed(rows)
    assert model.add(windows).last_add == (51, 51, 0, 0)
    assert model.add(windows.as_sparse().select(list("wvu"))).last_add == (0, 102, 0, 0)
    assert encoded == [51] and len(model.index) == 102


@settings(max_examples=25)
@given(st.data(), st.sampled_from([None, (6, 4), (5, 7), ("6h", "6h"), ("9h", "2h"), ("3h", "5h")]))
def test_adding_as_the_data_grows_equals_one_add(model, data, shape):
    steps = np.flatnonzero(np.random.default_rng(data.draw(st.integers(0, 99))).random(72) < 0.6)
    growing = copy.copy(model).clear()
    for count in [*sorted(data.draw(st.lists(st.integers(6, len(steps)), max_size=3))), None]:
        rows = series(steps[:count])
        rows = rows.windows(*shape) if shape else rows
        growing.add(rows)
        assert len(growing.index) == len(rows)
    assert stored(growing) == stored(model.clear().add(rows))


def test_a_grown_row_replaces_its_stub(model):
    assert model.add(series(slice(8)).windows("6h")).last_add == (6, 0, 0, 0)
    assert model.add(series(slice(14)).windows("6h")).last_add == (6, 3, 3, 0)
    model.clear().add(series(slice(0))).add(series(slice(10, 20)))
    assert model.add(series(slice(5, 30))).last_add == (3, 0, 3, 0)  # at both ends
    assert len(model.index) == 3


@pytest.mark.parametrize(
    ("before", "after", "replaced"),
    [
        (series().windows(6, 3), series(values=corrected(10)).windows(6, 3), 2),
        (series(slice(8)).windows("6h"), series(values=corrected(7)).windows("6h"), 1),
        (series(slice(30)), series(values=corrected(3)), 1),
        (series(), series(slice(30)), 3),
        (series(slice(30)), series(slice(10, 40)), 3),
        (series().windows(6), series().windows(12, 6), 33),
    ],
    ids=["corrected", "stub corrected", "series corrected", "shrunk", "moved", "another size"],
)
def test_any_other_clash_needs_replace(model, before, after, replaced):
    expected = stored(model.add(before))
    with pytest.raises(ValueError, match=r"series .* from 2024-03-30 .* already stored.*replace="):
        model.add(after)
    assert stored(model) == expected
    assert model.add(after, replace=True).last_add.replaced == replaced
    assert model.add(after).last_add == (0, len(after), 0, 0)


def test_an_input_that_repeats_itself(model):
    windows, other = series().windows(6), series(values=corrected(10)).windows(6)
    assert model.add([windows, windows[:5], windows[[7, 7]]]).last_add == (36, 7, 0, 0)
    with pytest.raises(ValueError, match=r"series 007 .* given twice"):
        model.clear().add([windows, other])
    assert model.add([windows, other], replace=True).add(other).last_add == (0, 36, 0, 0)
    sizes = [windows, series().windows(12, 6)]
    assert model.clear().add(sizes).add(sizes).last_add == (0, 69, 0, 0)


def test_arrays_without_ids_always_append(model):
    panel = series(ids=None)
    assert len(model.add(panel).add(panel).add(series(ids=None)).index) == 9


def test_a_table_without_ids_is_recognised_by_its_values(model):
    def read(row, steps, values=VALUES):
        table = series(slice(steps), values)[row].to_frame().drop(columns="id")
        return pytsm.read_panel(table, id=None).windows("6h")

    model.add(read(0, 20)).add(read(1, 20))
    assert model.add(read(1, 40)).last_add == (4, 3, 1, 0)
    assert pd.Series([row[0] for row in stored(model)]).value_counts().to_dict() == {0: 4, 1: 7}
    with pytest.raises(ValueError, match="series 1 "):
        model.add(read(1, 40, corrected(3)))


def test_visits_are_skipped_and_grow():
    visits = pytsm.datasets.simulate_visits(30, seed=0)[0]
    model = pytsm.Retriever(encoder="none", max_epochs=1).fit(visits)
    firsts = visits.cut(np.arange(30), np.zeros(30, int), np.ones(30, int))
    grown = int((visits.lengths > 1).sum())
    assert model.add(firsts).add(visits).last_add == (grown, 30 - grown, grown, 0)


def test_rows_of_the_first_release_are_known_by_their_codes(tmp_path):
    model = pytsm.load(released.FOLDER / "0.1.0-retriever-panel.pytsm")
    panel = pytsm.read_panel(released.data("panel")[0].to_frame(), static=["static0", "static1"])
    assert model.add(panel).last_add == (0, 40, 0, 0)
    with pytest.raises(ValueError, match="other values"):
        model.add(panel.map_values(lambda values, _: -values))
    assert model.add(panel[:9], replace=True).last_add == (9, 0, 0, 9)
    model.save(tmp_path / "model")
    assert pytsm.load(tmp_path / "model").add(panel).last_add == (0, 40, 0, 0)


def test_digests_never_change():
    panel = pytsm.Panel.from_array([[[1, np.nan], [-0.0, 2.5]]], variables=["u", "v"])
    assert digests(panel, Clock.of(panel)).tolist() == [1133256781514416463]


def test_an_add_without_windows_says_so(model):
    with pytest.warns(UserWarning, match="gave no window"):
        model.add(series().windows(100))


def test_removal_by_series_and_age(model, tmp_path):
    windows = series().windows(6)
    assert model.remove("a") == 0
    model.add(windows)
    assert (model.remove(["a", "nobody"]), model.remove(12, before=HOURS[17])) == (12, 2)
    assert model.remove(before="2024-03-30 06:00") == 1
    model.save_history(tmp_path)
    assert '"a"' not in (tmp_path / "pytsm-index.jsonl").read_text()
    kept = np.r_[13:24, 26:36]
    assert stored(model.open_history(tmp_path)) == stored(
        copy.copy(model).clear().add(windows[kept])
    )
    assert model.add(windows, since=HOURS[12]).last_add == (10, 20, 0, 0)
    with pytest.raises(ValueError, match="clear"):
        model.remove()
    with pytest.raises(ValueError, match="before cannot be 90"):
        model.remove(before=90)


@settings(max_examples=25)
@given(st.sets(st.sampled_from(["a", "007", "12"])), st.integers(0, 40), st.integers(0, 16))
def test_filters_equal_a_search_of_what_they_admit(model, among, first, radius):
    windows, since, until = series().windows(6, 2), HOURS[first], HOURS[first + 25]
    spans, queries = windows.spans(), windows[::20]
    admitted = spans["id"].isin(among) & (spans["start"] >= since) & (spans["end"] <= until)
    filters = {"among": among, "since": since.isoformat(), "until": until, "radius": radius}
    hits = model.clear().add(windows).search(queries, 4, **filters)
    if among:
        expected = model.clear().add(windows[admitted]).search(queries, 4)
        assert (
            hits.to_numpy().tolist() == expected[expected["distance"] <= radius].to_numpy().tolist()
        )
    else:
        assert hits.empty


@pytest.mark.parametrize(
    "options",
    [{"among": "b"}, {"since": "soon"}, {"radius": -1}, {"since": HOURS[2], "until": HOURS[1]}],
)
def test_a_bad_filter_is_refused(model, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        model.add(series()).search(series(), **options)


def test_queries_that_lack_values(model):
    windows = series().windows(6)
    model.add(windows)
    values = VALUES.copy()
    values[0] = np.nan
    assert set(model.search(series(slice(6), values))["query"]) == {1, 2}
    assert model.search(series(slice(6), values)[[0] * 40]).empty
    values[0, :, 0] = 1
    for queries in windows.select(["u"]), windows[0].select(["u", "v"]), series(slice(6), values):
        with pytest.raises(ValueError, match=r"no value of .*'w'.*pytsm\.find"):
            model.search(queries)
    values[0, :, 1] = 1  # one sensor's outage, in one query of three
    assert len(model.search(series(slice(6), values), 1)) == 3
    assert len(model.set_params(allow_absent=["v", "w"]).search(windows.select(["u"]), 1)) == 36


def test_a_used_folder_is_replaced_only_if_asked(model, tmp_path):
    folder = tmp_path / "history"
    model.open_history(folder, create=True).add(series()).save_history(folder)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        model.clear().save_history(folder)
    assert len(model.open_history(folder, create=True).index) == 3
    model.clear().save_history(folder, overwrite=True)
    assert len(model.open_history(folder).index) == 0
    with pytest.raises(ValueError, match="other files"):
        model.open_history(tmp_path, create=True)


def test_threads_add_distinct_series_and_saves_are_whole(model, tmp_path):
    reader, start = copy.copy(model), threading.Barrier(3)

    def add(named):
        start.wait()
        for turn in range(8):
            model.add(series(slice(6), ids=None))
            model.add(series(slice(6), ids=[f"{named}{turn}{n}" for n in "abc"]))

    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(add, name) for name in "pq"]
        start.wait()
        while not all(job.done() for job in jobs):
            model.save_history(tmp_path)
            if len(reader.open_history(tmp_path).index):
                ids = [str(row[0]) for row in stored(reader)]
                assert len(ids) % 3 == 0 and not any(id.startswith("-") for id in ids)
        [job.result() for job in jobs]
    assert len({row[0] for row in stored(model)}) == 96
