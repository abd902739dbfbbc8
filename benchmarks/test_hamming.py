"""The scan through HammingIndex.search, beside FAISS's IndexBinaryFlat."""

import functools

import numpy as np
import pytest

import pytsm
from benchmarks.measure import peak_memory, race
from pytsm.ops import backends
from pytsm.timing import faiss_searches
from tests.hamming_cases import clustered, equal, far_to_near, uniform

faiss = pytest.importorskip("faiss")
M = 1_000_000


SHAPES = [  # codes, bits, queries, k, kind
    *((M, 64, 256, k, uniform) for k in (10, 1000)),
    *((M, bits, 256, 10, uniform) for bits in (32, 128, 256)),
    *((M, 64, 256, 100, kind) for kind in (clustered, equal, far_to_near)),
    (M, 64, 64, 10_000, uniform),
    (M, 64, 8, 100_000, uniform),
    (333_333, 24, 77, 5, uniform),
    (333_333, 168, 77, 5, clustered),
    (100_000, 1024, 77, 50, uniform),
    (1000, 64, 10_000, 10, uniform),
    (10 * M, 64, 64, 100, uniform),
    (M, 64, 8, 10, uniform),
    *((10 * M, 64, 1, 100, kind) for kind in (uniform, far_to_near)),
    *((M, bits, 1, 10, uniform) for bits in (32, 128, 160, 256, 512)),
    (M, 64, 1, 100_000, uniform),
    (10_000, 64, 1, 10, uniform),
    (100, 64, 1, 10, uniform),
]


@pytest.mark.parametrize(("count", "bits", "query_count", "k", "kind"), SHAPES)
def test_search(benchmark, report, count, bits, query_count, k, kind):
    codes, queries = kind(count, bits // 8), kind(query_count, bits // 8, seed=1)
    index, peers = pytsm.HammingIndex(bits), faiss_searches(codes, queries, k)
    index.add(codes)
    # Small calls are timed in runs, so that choosing the backend counts for neither side.
    repeats = 200 if count * query_count < M else 1

    def run(call, backend="auto"):
        with pytsm.backend(backend):
            for _ in range(repeats):
                found = call()
        return found

    ours = functools.partial(index.search, queries, k)
    contenders = {"pytsm": functools.partial(run, ours)}
    if "avx512" in backends.instruction_sets():
        contenders["pytsm, AVX2"] = functools.partial(run, ours, "avx2")
    contenders |= {name: functools.partial(run, call) for name, call in peers.items()}
    distances = ours()[0]
    assert all(np.array_equal(call()[0], distances) for call in contenders.values())
    times = race(benchmark, contenders, seconds=0.25)

    best = min(times[name] for name in peers)
    row = {"codes": count, "bits": bits, "queries": query_count, "k": k, "kind": kind.__name__}
    row |= {"ms": 1e3 * times["pytsm"] / repeats, "FAISS ms": 1e3 * best / repeats}
    row["ratio"] = best / times["pytsm"]
    if "pytsm, AVX2" in times:
        row["AVX2 ratio"] = min(times[n] for n in peers if "AVX2" in n) / times["pytsm, AVX2"]
    row["peak MB"] = round(peak_memory(lambda: index.search(queries, k)) / 1e6)
    report("Hamming top-k", **row)


@pytest.mark.parametrize("query_count", [1, 256])
def test_many_adds(benchmark, report, query_count):
    """A history as ``Retriever.add`` builds it, beside the same codes added at once."""
    codes, queries = uniform(20 * M), uniform(query_count, seed=1)
    many, one = pytsm.HammingIndex(64), pytsm.HammingIndex(64)
    one.add(codes, times=0, groups=0)
    for part in np.split(codes, 500):
        many.add(part, times=0, groups=0)
    calls = {"500 adds": lambda: many.search(queries, 10), "one": lambda: one.search(queries, 10)}
    assert np.array_equal(*(call() for call in calls.values()))
    times = {f"{name} ms": 1e3 * s for name, s in race(benchmark, calls).items()}
    report("20M codes from many adds", queries=query_count, **times)


@pytest.mark.parametrize(("query_count", "radius"), [(1, 16), (256, 16), (256, 20)])
def test_range_search(benchmark, report, query_count, radius):
    codes, queries = uniform(M), uniform(query_count, seed=1)
    index, peer = pytsm.HammingIndex(64), faiss.IndexBinaryFlat(64)
    index.add(codes)
    peer.add(codes)
    contenders = {
        "pytsm": lambda: index.range_search(queries, radius)[0],
        "FAISS": lambda: peer.range_search(queries, radius + 1)[0],  # its radius is strict
    }
    offsets = contenders["pytsm"]()
    assert np.array_equal(offsets, contenders["FAISS"]())
    times = {f"{name} ms": 1e3 * s for name, s in race(benchmark, contenders, 0.1).items()}
    report("Range search, 1M codes", queries=query_count, radius=radius, hits=offsets[-1], **times)


@pytest.mark.parametrize(("count", "query_count"), [(M, 256), (20 * M, 1)])
def test_filters(benchmark, report, count, query_count):
    rng, rows = np.random.default_rng(0), np.arange(count)
    codes, queries = uniform(count), uniform(query_count, seed=1)
    shuffled, ordered, thinned = (pytsm.HammingIndex(64) for _ in range(3))
    shuffled.add(codes, times=rng.integers(count, size=count), groups=rows // 1000)
    ordered.add(codes, times=rows)
    thinned.add(codes)
    thinned.remove(rows[rng.random(count) < 0.5])

    def search(index, **filters):
        return lambda: index.search(queries, 100, **filters)

    contenders = {"none": search(shuffled), "half removed": search(thinned)}
    contenders["exclude_group"] = search(shuffled, exclude_group=rows[:query_count])
    for share in (0.5, 0.1, 0.01, 0.0001):
        before = rng.integers(0.5 * share * count, 1.5 * share * count, query_count)
        allow = rows[rng.random(count) < share]
        contenders[f"before, random times, admits {share}"] = search(shuffled, before=before)
        contenders[f"before, rising times, admits {share}"] = search(ordered, before=before)
        contenders[f"allow, admits {share}"] = search(shuffled, allow=allow)
    times = race(benchmark, contenders, seconds=0.1)
    for name in sorted(times):
        title = f"Filters: {count} codes, {query_count} queries"
        report(title, filter=name, ms=1e3 * times[name], cost=times[name] / times["none"])
