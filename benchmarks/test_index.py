"""Large indexes: tables, memory bandwidth, saving, opening and sharding.

These take up to 10 GB of memory. The run on a billion codes needs PYTSM_BILLION set to a folder,
where it leaves 8 GB for the next run.
"""

import functools
import itertools
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import pytsm
from benchmarks.measure import peak_memory, race, seconds_of
from pytsm.index import Batch
from pytsm.timing import faiss_searches
from tests.hamming_cases import clustered, uniform
from tests.index_processes import kill_saves, open_in_processes

faiss = pytest.importorskip("faiss")
M = 1_000_000


def chunks(kind, count, size=5 * M):
    return (kind(size, seed=seed) for seed in range(2, 2 + count // size))


def filled(index, kind, count):
    for codes in chunks(kind, count):
        index.add(codes)
    return index


def one_at_a_time(index, queries, k=10):
    """Each call takes the next query, so that none finds its buckets in the cache."""
    turns = itertools.cycle(queries[:, None])
    return lambda: index.search(next(turns), k)


def milliseconds(times):
    return {f"{name} ms": 1e3 * seconds for name, seconds in times.items()}


@pytest.fixture
def folder(tmp_path):
    yield tmp_path / "index"
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("kind", [uniform, clustered])
def test_tables(benchmark, report, kind):
    count, queries = 100 * M, kind(256, seed=1)
    plain, index = (filled(pytsm.HammingIndex(64), kind, count) for _ in range(2))
    peers = faiss_searches(np.concatenate(list(chunks(kind, count))), queries[:1], 10)
    row = {"kind": kind.__name__}
    peak = peak_memory(lambda: row.update({"optimize s": seconds_of(index.optimize)}))
    held = sum(segment.size for segment in index._contents.segments)
    row |= {"bytes a code": held / count, "peak rise, bytes a code": peak / count}
    assert np.array_equal(index.search(queries, 10), plain.search(queries, 10))
    assert np.array_equal(index.search(queries[:1], 10)[0], peers["FAISS/heap"]()[0])

    contenders = {
        "tables": one_at_a_time(index, queries),
        "scan": one_at_a_time(plain, queries),
        **peers,
        "tables, k=100": one_at_a_time(index, queries, 100),
        "tables, k=10000": one_at_a_time(index, queries, 10_000),
        "scan, k=10000": one_at_a_time(plain, queries, 10_000),
        "tables, 256 queries": lambda: index.search(queries, 10),
        "scan, 256 queries": lambda: plain.search(queries, 10),
    }
    times = race(benchmark, contenders)
    ratio = min(times[name] for name in peers) / times["tables"]
    report("100M codes, one query, k = 10", **row, **milliseconds(times), ratio=ratio)


@pytest.mark.parametrize("kind", [uniform, clustered])
def test_faiss_multi_hash(benchmark, report, kind):
    """Its tables are set like ours, and it flips the fewest bits that give exact distances."""
    count, queries = 100 * M, kind(256, seed=1)
    index = filled(pytsm.HammingIndex(64), kind, count).optimize()
    peer = faiss.IndexBinaryMultiHash(64, 3, 21)
    row = {"kind": kind.__name__, "FAISS build s": 0.0}

    def build():
        for batch in index.batches():
            row["FAISS build s"] += seconds_of(functools.partial(peer.add, batch.codes))

    row["FAISS bytes a code"] = peak_memory(build) / count
    exact = index.search(queries[:8], 10)[0]
    while not np.array_equal(peer.search(queries[:8], 10)[0], exact):
        peer.nflip += 1
    contenders = {"pytsm": one_at_a_time(index, queries), "FAISS": one_at_a_time(peer, queries)}
    times = milliseconds(race(benchmark, contenders))
    report("100M codes beside IndexBinaryMultiHash", **row, nflip=peer.nflip, **times)


@pytest.mark.parametrize("count", [20 * M, 100 * M])
def test_bandwidth(benchmark, report, count):
    index, queries = filled(pytsm.HammingIndex(64), uniform, count), uniform(256, seed=1)
    memory, search = torch.from_numpy(np.ones(2 * count, np.float32)), one_at_a_time(index, queries)
    threads = torch.get_num_threads()

    def on_one_thread():
        torch.set_num_threads(1)
        search()
        torch.set_num_threads(threads)

    reads = {"sum": memory.sum, "max": memory.view(torch.int32).max, "dot": lambda: memory @ memory}
    times = race(benchmark, {"scan": search, "one thread": on_one_thread, **reads})
    rates = {f"{name} GB/s": 8e-9 * count / seconds for name, seconds in times.items()}
    share = min(times[name] for name in reads) / times["scan"]
    report("One query beside torch's fastest read", codes=count, **rates, share=share)


def test_many_small_saves(benchmark, report, folder):
    index, start = pytsm.HammingIndex(64), time.perf_counter()
    for saves in range(1, 1001):
        index.add(uniform(100, seed=saves), times=saves, groups=saves)
        index.save(folder)
        if saves in (100, 1000):
            row = {"rounds": saves, "s": time.perf_counter() - start}
            seconds = min(seconds_of(lambda: pytsm.HammingIndex.load(folder)) for _ in range(5))
            report("Rounds of adding 100 rows and saving", **row, **{"load ms": 1e3 * seconds})
    benchmark.pedantic(pytsm.HammingIndex.load, (folder,))


def test_four_processes_open_a_gigabyte(report, folder):
    filled(pytsm.HammingIndex(64), uniform, 125 * M).save(folder)
    for seconds, resident, share in open_in_processes(folder, 4):
        row = {"open ms": 1e3 * seconds, "mapped MB": resident / 1e6, "own share MB": share / 1e6}
        report("Four processes, one index", **row)


def test_kills(report, folder):
    old = kill_saves(folder, 200)
    report("Kills inside a save", kills=200, **{"left the old": old, "left the new": 200 - old})


def test_a_billion(benchmark, report):
    if "PYTSM_BILLION" not in os.environ:
        pytest.skip("set PYTSM_BILLION to a folder with room for 8 GB")
    path, queries = Path(os.environ["PYTSM_BILLION"]), uniform(256, seed=1)
    if not path.exists():
        index = pytsm.HammingIndex(64)
        for codes in chunks(uniform, 1000 * M):
            index.add(codes)
            index.save(path)
    index = pytsm.HammingIndex.load(path)
    assert len(index) == 1000 * M

    def peer():
        parts = (segment.arrays["codes"] for segment in index._contents.segments)
        return np.sort(np.hstack([faiss.knn_hamming(queries[:1], c, 10)[0] for c in parts]))[:, :10]

    first = seconds_of(lambda: index.search(queries[:1], 10))
    assert np.array_equal(index.search(queries[:1], 10)[0], peer())
    contenders = {"one query": one_at_a_time(index, queries), "FAISS": peer}
    times = race(benchmark, contenders | {"open": lambda: pytsm.HammingIndex.load(path)})
    times |= {"first query": first, "256 queries": seconds_of(lambda: index.search(queries, 10))}
    report("1B codes, mapped", **milliseconds(times))


def encode(seed):
    return Batch(uniform(5 * M, seed=seed))


def test_sharding(benchmark, report, folder):
    pytest.importorskip("distributed")
    queries, start = uniform(256, seed=1), time.perf_counter()
    with pytsm.ShardedIndex.build(folder, [], encode, 64) as sharded:
        row = {"start s": time.perf_counter() - start}
        row["extend s"] = seconds_of(lambda: sharded.extend(range(2, 22), encode))
        index = pytsm.HammingIndex.load(folder)
        assert np.array_equal(sharded.search(queries, 10), index.search(queries, 10))
        contenders = {
            "sharded, one query": one_at_a_time(sharded, queries),
            "local, one query": one_at_a_time(index, queries),
            "sharded, 256": lambda: sharded.search(queries, 10),
            "local, 256": lambda: index.search(queries, 10),
        }
        report("100M codes on a local cluster", **row, **milliseconds(race(benchmark, contenders)))
