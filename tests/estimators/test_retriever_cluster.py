"""A history on a real cluster of two worker processes."""

import copy
from functools import partial

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import pytsm

distributed = pytest.importorskip("distributed")

VALUES = np.random.default_rng(0).normal(size=(6, 60, 2)).cumsum(1)
PANEL = pytsm.Panel.from_array(VALUES, ids=list("abcdef"))


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        distributed.LocalCluster(n_workers=2, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def local():
    options = {"hidden_size": 4, "max_epochs": 1, "keep_embeddings": True, "random_state": 0}
    return pytsm.Retriever(**options).fit(PANEL.windows(10, 3))


@pytest.fixture
def sharded(local, client, tmp_path):
    return copy.copy(local).open_history(tmp_path / "history", cluster=client, create=True)


def test_partitions_give_the_results_of_one_history(local, sharded, tmp_path):
    windows, paths = PANEL.windows(10, 3), [tmp_path / f"{i}.parquet" for i in range(3)]
    for row, path in enumerate(paths):
        PANEL[row].to_frame().to_parquet(path)
    sharded.add_partitions(paths, partial(pytsm.stream_panels, size=10, stride=3))
    sharded.add_partitions([windows.by_id("d"), windows.by_id("e")]).add(windows.by_id("f"))
    sharded.save_history(tmp_path / "copy")
    reopened = copy.copy(local).open_history(tmp_path / "copy")
    local.add(windows)
    for options in {}, {"exclude_own_series": True, "past_only": True}, {"rerank": 30}:
        expected = local.search(windows[::5], 7, **options)
        for model in sharded, reopened:
            assert_frame_equal(model.search(windows[::5], 7, **options), expected, atol=2e-3)


def test_series_without_ids_are_numbered_across_partitions(sharded):
    sharded.add_partitions([VALUES[:1], VALUES[1:3]])
    sharded.add_partitions([VALUES[3:4], VALUES[4:5]], read=np.asarray).add(VALUES[5:])
    assert sharded.search(VALUES, 1, rerank=6)["id"].tolist() == [0, 1, 2, 3, 4, 5]


def test_a_failed_partition_adds_nothing(local, sharded):
    with pytest.raises(ValueError, match="give them ids"):
        sharded.add_partitions([VALUES[:1], VALUES[1:3]], read=np.asarray)
    huge = pytsm.Panel.from_array(VALUES, 2**60 + np.arange(60), ids=range(6))
    with pytest.raises(ValueError, match="one unit and type"):
        sharded.add_partitions([PANEL, huge], read=copy.copy)
    assert len(sharded.index) == 0
    with pytest.raises(ValueError, match="not on a cluster"):
        local.add_partitions([PANEL])


def test_upkeep_on_a_cluster(local, sharded, tmp_path):
    paths = [[tmp_path / f"{row}-{day}.parquet" for day in range(2)] for row in range(2)]
    for row, files in enumerate(paths):
        table = PANEL[row].to_frame()
        table[:30].to_parquet(files[0])
        table[30:].to_parquet(files[1])
    read = partial(pytsm.stream_panels, size=10, stride=5)
    with pytest.raises(ValueError, match="series a is in several partitions"):
        sharded.add_partitions(paths[0], read)
    assert sharded.add_partitions([paths[0][0], paths[1][0]], read).last_add == (10, 0, 0, 0)
    assert sharded.add_partitions(paths, read).last_add == (12, 10, 0, 0)
    assert sharded.add_partitions([PANEL[2:4].last(20), PANEL[3].last(20)]).last_add == (2, 1, 0, 0)

    corrected = pytsm.Panel.from_array(VALUES + 1, ids=list("abcdef"))[2:4]
    with pytest.raises(ValueError, match="replace=True"):
        sharded.add_partitions([corrected])
    assert sharded.add_partitions([corrected], replace=True).last_add == (2, 0, 0, 2)
    assert sharded.remove("a") == 11
    for model in sharded, local.open_history(tmp_path / "history"):
        assert len(model.index) == 13
        assert set(model.search(PANEL, 20, among=["b", "c"], since=40)["id"]) == {"b"}
