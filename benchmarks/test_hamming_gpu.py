"""Search on a GPU through ``HammingIndex``, beside memory bandwidth and a matmul with ``topk``."""

import functools

import pytest
import torch

import pytsm
from benchmarks.gpu import DEVICE, DRY_RUN, kernel_microseconds, needs_gpu, race_on_gpu

pytestmark = needs_gpu
MILLION = 1000 if DRY_RUN else 1_000_000

# millions of codes, bits, queries, k, distinct codes (None: uniform)
BATCHES = [
    *((1, 64, 256, k, None) for k in (10, 100, 1000, 10_000)),
    *((1, bits, 256, 100, None) for bits in (32, 48, 128, 256, 1024)),
    *((10, 64, queries, 100, None) for queries in (1, 8, 256, 4096)),
    (10, 64, 256, 100, 1000),
    (10, 64, 256, 100, 1),
    (100, 64, 256, 100, None),
]


def random_codes(count, bits):
    return torch.randint(256, (count, bits // 8), dtype=torch.uint8, device=DEVICE)


def index_of(codes, **columns):
    index = pytsm.HammingIndex(8 * codes.shape[1])
    index.add(codes.cpu(), **columns)
    return index.to(DEVICE)


def signs(codes):
    shifts = torch.arange(8, dtype=torch.uint8, device=DEVICE)
    return (codes[..., None] >> shifts & 1).flatten(1).half().mul_(2).sub_(1)


def matmul_search(queries, unpacked, k, chunk):
    """The usual way in torch. The database is unpacked beforehand, outside the timing."""
    wanted, scores, rows = signs(queries), [], []
    for start in range(0, len(unpacked), chunk):
        products = wanted @ unpacked[start : start + chunk].T
        best = products.topk(min(k, products.shape[1]), sorted=False)
        scores.append(best.values), rows.append(best.indices + start)
    best = torch.cat(scores, 1).topk(k)
    return (unpacked.shape[1] - best.values.int()) // 2, torch.cat(rows, 1).gather(1, best.indices)


@pytest.mark.parametrize("case", [(1, 64, 3, 10, 50)] if DRY_RUN else BATCHES, ids=str)
def test_batches(benchmark, report, case):
    millions, bits, count, k, distinct = case
    codes, queries = random_codes(millions * MILLION, bits), random_codes(count, bits)
    if distinct:
        codes = codes[torch.randint(distinct, (len(codes),), device=DEVICE)]
    index, unpacked = index_of(codes), signs(codes)
    calls = {"pytsm": lambda: index.search(queries, k)}
    for cells in (1 << 26, 1 << 28, 1 << 30):
        calls[str(cells)] = functools.partial(matmul_search, queries, unpacked, k, cells // count)
        torch.testing.assert_close(calls[str(cells)]()[0], calls["pytsm"]()[0], check_dtype=False)
    ours, *theirs = race_on_gpu(benchmark, calls, seconds=0.15).values()
    report(
        "Search on the GPU, beside a float16 matmul with torch.topk at its best chunk size",
        codes=len(codes),
        bits=bits,
        distinct=distinct or "uniform",
        queries=count,
        k=k,
        ms=1e3 * ours,
        matmul=f"{min(theirs) / ours:.1f}x",
    )


@pytest.mark.parametrize("count", [1] if DRY_RUN else [1, 256])
def test_many_adds(benchmark, report, count):
    """A history as ``Retriever.add`` builds it, beside the same codes added at once."""
    codes, queries = random_codes(50 * MILLION, 64), random_codes(count, 64)
    one, many = index_of(codes, times=0, groups=0), pytsm.HammingIndex(64).to(DEVICE)
    for part in codes.cpu().chunk(500):
        many.add(part, times=0, groups=0)
    calls = {"500 adds": lambda: many.search(queries, 10), "one": lambda: one.search(queries, 10)}
    torch.testing.assert_close(*(call() for call in calls.values()))
    times = {f"{name} ms": 1e3 * s for name, s in race_on_gpu(benchmark, calls).items()}
    report("Search on the GPU after many adds", codes=len(codes), queries=count, **times)


@pytest.fixture(scope="module")
def billion():
    """An index of 1B 64-bit codes, or fewer on a small GPU, and those codes."""
    room = 1 << 40 if DRY_RUN else torch.cuda.mem_get_info()[0] // 32
    codes = random_codes(min(20_000 if DRY_RUN else 1000 * MILLION, room), 64)
    return index_of(codes), codes


@pytest.mark.parametrize("k", [10] if DRY_RUN else [10, 100, 1000, 10_000])
def test_one_query(benchmark, report, billion, k):
    index, codes = billion
    query, copy = codes[-1:].clone(), torch.empty_like(codes)
    calls = {"pytsm": lambda: index.search(query, k), "copy": lambda: copy.copy_(codes)}
    distances, ids = calls["pytsm"]()
    assert distances[0, 0] == 0 and ids[0, 0] == len(codes) - 1
    seconds = race_on_gpu(benchmark, calls)
    rate, limit = codes.numel() / seconds["pytsm"], 2 * codes.numel() / seconds["copy"]
    report(
        "One query on the GPU, beside a copy's bandwidth (read plus written)",
        codes=len(codes),
        k=k,
        ms=1e3 * seconds["pytsm"],
        **{"GB/s": rate / 1e9, "copy GB/s": limit / 1e9, "share": f"{rate / limit:.0%}"},
    )
    if k in (10, 10_000):
        for kernel, microseconds in kernel_microseconds(calls["pytsm"]).items():
            report("One query on the GPU, by kernel", k=k, kernel=kernel, us=microseconds)


@pytest.mark.parametrize("count", [1] if DRY_RUN else [1, 256])
def test_filters(benchmark, report, count):
    rows = torch.arange(20 * MILLION)
    index = index_of(random_codes(len(rows), 64), times=rows, groups=rows // 100)
    search = functools.partial(index.search, random_codes(count, 64), 100)
    middle, allowed = torch.full((count,), len(rows) // 2), rows[::100].contiguous()
    calls = {
        "none": search,
        "before": lambda: search(before=middle),
        "exclude_group": lambda: search(exclude_group=middle // 100),
        "allow 1%": lambda: search(allow=allowed),
    }
    seconds = race_on_gpu(benchmark, calls)
    costs = {name: f"{s / seconds['none']:.2f}x" for name, s in seconds.items() if name != "none"}
    report(
        "The cost of filters on the GPU",
        codes=len(rows),
        queries=count,
        ms=1e3 * seconds["none"],
        **costs,
    )
