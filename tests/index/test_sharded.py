"""Sharding, on a real cluster of worker processes."""

import os
import signal

import numpy as np
import pytest
import torch

from pytsm import HammingIndex
from pytsm.index import Batch
from tests.hamming_cases import assert_finds, filters_for, history, rows_of, uniform

distributed = pytest.importorskip("distributed")
from pytsm.index import sharded  # noqa: E402
from pytsm.index.sharded import ShardedIndex  # noqa: E402

COLUMNS = history(5000)
QUERIES = COLUMNS["codes"][:6] ^ np.uint8(1)
FILTERS = filters_for(COLUMNS, 6)
PARTITIONS = [slice(0, 1500), slice(1500, 1500), slice(1500, 1501), slice(1501, 5000)]


@pytest.fixture(scope="module")
def client():
    """The cluster that an index starts when it is given none."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: 2)
        with sharded._local_client() as client:
            patch.undo()
            yield client


@pytest.fixture
def saved(tmp_path):
    index = HammingIndex(64)
    for part in PARTITIONS:
        index.add(**rows_of(COLUMNS, part))
        index.save(tmp_path)
    return tmp_path


def build(path, client, **options):
    partitions = [rows_of(COLUMNS, part) for part in PARTITIONS]
    return ShardedIndex.build(
        path, partitions, lambda columns: Batch(**columns), 64, client=client, **options
    )


def test_the_default_cluster_listens_on_loopback_only(client):
    psutil = pytest.importorskip("psutil")
    processes = map(psutil.Process, [os.getpid(), *client.run(os.getpid).values()])
    sockets = [socket for process in processes for socket in process.net_connections()]
    assert {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"} == {"127.0.0.1"}


@pytest.mark.parametrize("shards", [1, 7])
@pytest.mark.parametrize("optimized", [False, True])
def test_any_number_of_shards_gives_one_result(saved, client, shards, optimized):
    with ShardedIndex.load(saved, client, shards) as index:
        assert index.remove(COLUMNS["ids"][1000:2700]) == 1700
        columns = rows_of(COLUMNS, np.r_[:1000, 2700:5000])
        if optimized:
            index.optimize()
        assert 1 <= len(index._placed(index._contents).shards) <= shards
        assert_finds(index, columns, QUERIES)
        assert_finds(index, columns, QUERIES, k=4000, **FILTERS)
    assert_finds(HammingIndex.load(saved), columns, QUERIES)
    with pytest.raises(RuntimeError, match="closed"):
        index.search(QUERIES, 1)


def test_partitions_are_encoded_in_order(tmp_path, client):
    index = build(tmp_path, client, encoder="a")
    assert_finds(index, COLUMNS, QUERIES, **FILTERS)
    index.verify()
    hits = index.nearest(torch.tensor(QUERIES), 3)
    assert hits.times.tolist() == index.get(hits.ids.ravel()).times.reshape(6, 3).tolist()
    with pytest.raises(ValueError, match="encoder 'b'"):
        index.search(QUERIES, 1, encoder="b")


def test_default_ids_and_notes_run_through_the_partitions(tmp_path, client):
    codes = uniform(60)

    def encode(first):
        yield Batch(codes[first : first + 15])
        yield {"first": first}
        yield Batch(codes[first + 15 : first + 20])

    def notes(dicts):
        return {"firsts": [item["first"] for item in dicts]}

    index = ShardedIndex.build(tmp_path, [0, 20], encode, 64, client=client, notes=notes)
    index.extend([40], encode)
    assert_finds(index, {"codes": codes}, codes[::7])
    assert HammingIndex.load(tmp_path).notes == {"firsts": [0, 20]}
    assert not list(tmp_path.glob("*.ids"))


def test_only_the_three_farthest_are_allowed(tmp_path, client):
    codes = uniform(1_000_000)
    farthest = np.bitwise_count(codes.view(np.uint64)[:, 0]).argsort(kind="stable")[-3:]
    index = HammingIndex(64)
    index.add(codes)
    index.save(tmp_path)
    with ShardedIndex.load(tmp_path, client, shards=7) as index:
        assert len(index._placement.shards) == 7
        found = index.search(np.zeros((1, 8), np.uint8), 3, allow=farthest)[1]
    assert found.tolist() == [farthest.tolist()]


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda n: Batch(np.zeros((1, 8), np.uint8), [7], [0], [0]), ValueError, "id 7 is already"),
        (lambda n: Batch(np.zeros((1, 8), np.uint8), [3 * n]), ValueError, "same columns"),
        (lambda n: Batch(np.zeros((1, 4), np.uint8)), ValueError, "64 bits"),
        (lambda n: [n], TypeError, "Batch"),
        (lambda n: 1 / 0, ZeroDivisionError, "zero"),
    ],
)
def test_a_failed_partition_adds_nothing(saved, client, function, error, message):
    files = set(saved.iterdir())
    index = ShardedIndex.load(saved, client)
    with pytest.raises(error, match=message):
        index.extend([1, 2], function)
    assert len(index) == len(HammingIndex.load(saved)) == 5000
    assert set(saved.iterdir()) == files


def test_an_empty_history(tmp_path, client):
    index = ShardedIndex.build(tmp_path, [], Batch, 64, client=client)
    assert index.search(QUERIES[:1], 2)[1].tolist() == [[-1, -1]]


def test_a_build_or_a_copy_replaces_an_index_only_if_asked(saved, client):
    with pytest.raises(FileExistsError, match="overwrite=True"):
        build(saved, client)
    index = ShardedIndex.build(saved, [], Batch, 64, client=client, overwrite=True)
    for _ in range(2):
        index.save(saved / "copy")
    assert len(HammingIndex.load(saved)) == len(HammingIndex.load(saved / "copy")) == 0


def test_another_writers_save_is_not_undone(saved, client):
    index = ShardedIndex.load(saved, client)
    HammingIndex.load(saved).optimize().save(saved)
    with pytest.raises(RuntimeError, match="another writer"):
        index.remove([1])


def test_a_killed_workers_shards_reopen_or_the_search_fails(saved, tmp_path_factory, client):
    index = ShardedIndex.load(saved, client)
    vanishing = tmp_path_factory.mktemp("vanishing")
    lost = build(vanishing, client)
    for file in vanishing.glob("*.codes"):
        file.unlink()
    assert_finds(lost, COLUMNS, QUERIES)

    workers = client.run(os.getpid)
    os.kill(workers[min(workers)], signal.SIGKILL)
    assert_finds(index, COLUMNS, QUERIES, **FILTERS)
    with pytest.raises(FileNotFoundError, match="a worker cannot open"):
        lost.search(QUERIES, 3)


def test_a_cluster_without_workers_is_an_error(saved, monkeypatch):
    monkeypatch.setattr(sharded, "_POLL_SECONDS", 0.05)
    options = {"n_workers": 1, "processes": False, "protocol": "tcp://", **sharded._LOCAL_OPTIONS}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        index = ShardedIndex.load(saved, client)
        monkeypatch.setattr(sharded, "_WORKER_PATIENCE_SECONDS", 0.1)
        cluster.scale(0)
        cluster.sync(cluster._correct_state)
        with pytest.raises(TimeoutError, match="workers"):
            index.search(QUERIES, 3)


def test_a_lone_worker_that_is_replaced_answers_and_builds_nothing_again(tmp_path):
    def encode(columns):
        with (tmp_path / "calls").open("a") as calls:
            calls.write("x")
        return Batch(**columns)

    partitions, folder = [rows_of(COLUMNS, part) for part in PARTITIONS], tmp_path / "index"
    options = {"n_workers": 1, "processes": False, "protocol": "tcp://", **sharded._LOCAL_OPTIONS}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        index = ShardedIndex.build(folder, partitions, encode, 64, client=client)
        files = set(folder.iterdir())
        for count in 0, 1:
            cluster.scale(count)
            cluster.sync(cluster._correct_state)
        assert_finds(index, COLUMNS, QUERIES)
    assert (tmp_path / "calls").read_text() == "xxxx"
    assert set(folder.iterdir()) == files
