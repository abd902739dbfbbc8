import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pytsm
from pytsm.index.records import Batch
from pytsm.index.segment import Segment
from pytsm.ops import hamming
from pytsm.ops.hamming import Filters, hamming_topk, hamming_within
from tests.hamming_cases import clustered, ranked, uniform

# Each width at which the kernels change method or counter size, and its neighbours.
WIDTHS = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 16, 21, 22, 32, 42, 43, 64, 65, 170, 171]


def random_filters(rng, count, queries, kinds):
    live = np.packbits(rng.random(count) < rng.choice([0.01, 0.5, 0.99]), bitorder="little")
    times, groups = rng.integers(-9, 9, count), rng.integers(2, size=count)
    if rng.random() < 0.5:
        times = np.sort(times) * rng.choice([1, 2**59]) + rng.integers(3, size=count)
    parts = {}
    if "live" in kinds:
        parts |= {"live": live}
    if "before" in kinds:
        parts |= {"times": times, "before": rng.choice([-(2**63), 2**63 - 1, *times[::9]], queries)}
    if "group" in kinds:
        parts |= {"groups": groups, "exclude_group": rng.integers(3, size=queries)}
    return parts


def expected(codes, queries, parts):
    live = parts.get("live")
    allow = None if live is None else np.flatnonzero(np.unpackbits(live, bitorder="little"))
    columns = {"codes": codes, **parts}
    return list(ranked(columns, queries, parts.get("before"), parts.get("exclude_group"), allow))


def assert_topk(found, ranking, k, bits):
    for distances, rows, (all_distances, all_rows) in zip(*found, ranking, strict=True):
        assert distances.tolist() == (all_distances[:k] + [bits + 1] * k)[:k]
        assert rows.tolist() == (all_rows[:k] + [-1] * k)[:k]


def assert_within(found, ranking, radius):
    offsets, distances, rows = found
    counts = [int(np.searchsorted(own, radius, "right")) for own, _ in ranking]
    assert offsets.tolist() == [0, *np.cumsum(counts)]
    for column, actual in enumerate((distances, rows)):
        pairs = zip(ranking, counts, strict=True)
        assert actual.tolist() == [value for own, n in pairs for value in own[column][:n]]


def check_ops(codes, queries, k, radius, parts):
    ranking = expected(codes, queries, parts)
    given = torch.tensor(queries), torch.tensor(codes)
    filters = Filters(**{name: torch.tensor(part) for name, part in parts.items()})
    assert_topk(hamming_topk(*given, k, filters), ranking, k, 8 * codes.shape[1])
    assert_within(hamming_within(*given, radius, filters), ranking, radius)


searches = {
    "width": st.sampled_from([4, 8, 8, 16, 32, *WIDTHS[:12]]),
    "count": st.sampled_from([1, 15, 63, 64, 513, 1024, 4097, 6000]),
    "query_count": st.sampled_from([1, 2, 30]),
    "k": st.sampled_from([1, 2, 10, 100, 7000]),
    "make": st.sampled_from([uniform, lambda *sizes: clustered(*sizes, centres=3)]),
    "kinds": st.sets(st.sampled_from(["live", "before", "group"])),
    "seed": st.integers(0, 2**32 - 1),
}


@settings(max_examples=50)
@given(**searches, threads=st.integers(1, 3))
def test_any_search(
    instruction_set, set_threads, width, count, query_count, k, make, kinds, seed, threads
):
    set_threads(threads)
    rng = np.random.default_rng(seed)
    parts = random_filters(rng, count, query_count, kinds)
    codes, queries = make(count, width, seed), make(query_count, width, seed + 1)
    check_ops(codes, queries, k, int(rng.integers(4 * width)), parts)


@settings(max_examples=4)
@given(kinds=st.sets(st.sampled_from(["live", "group"])), seed=searches["seed"])
def test_a_misleading_sample_changes_nothing(instruction_set, kinds, seed):
    """The scan guesses its radius from the first rows, which here hold copies of some queries."""
    codes, queries = uniform(70_000, seed=seed), uniform(12, seed=seed + 1)
    codes[:1200] = queries[:6].repeat(200, 0)
    parts = random_filters(np.random.default_rng(seed), len(codes), len(queries), kinds)
    check_ops(codes, queries, 300, 20, parts)


@settings(max_examples=40)
@given(**searches, forced=st.booleans())
def test_tables_change_nothing(
    instruction_set, width, count, query_count, k, make, kinds, seed, forced
):
    rng = np.random.default_rng(seed)
    codes = np.concatenate([make(count, width, seed), make(count, width, seed)[::-1]])
    queries = make(min(query_count, 4), width, seed + 1)
    parts = random_filters(rng, 2 * count, len(queries), kinds)
    cut = 8 * int(rng.integers(count // 4 + 1))
    whole = Segment.of(Batch(codes, None, parts.get("times"), parts.get("groups")), 0)
    segments = []
    for first, last in {(0, cut), (cut, 2 * count)} - {(0, 0), (2 * count, 2 * count)}:
        live = {"live": parts["live"][first // 8 : (last + 7) // 8]} if "live" in parts else {}
        piece = whole.piece(first, last).with_tables()
        segments.append(
            (first, (piece.timed_buffers if "times" in parts else piece.buffers) | live)
        )
    segments = tuple(buffers for _, buffers in sorted(segments, key=lambda pair: pair[0]))
    assert all(segment["tables"] for segment in segments)

    def search(kind, reach):
        asked = {"queries": queries, **parts}
        return hamming.search_segments(instruction_set, kind, segments, asked, reach, forced)

    ranking, radius = expected(codes, queries, parts), int(rng.integers(4 * width))
    assert_topk(search("topk", k), ranking, k, 8 * width)
    assert_within(search("within", radius), ranking, radius)


@settings(max_examples=12)
@given(**searches)
def test_the_reference(width, count, query_count, k, make, kinds, seed):
    parts = random_filters(np.random.default_rng(seed), count, query_count, kinds)
    with pytsm.backend("reference"):
        check_ops(make(count, width, seed), make(query_count, width, seed + 1), k, 3 * width, parts)


@pytest.mark.parametrize("width", [*WIDTHS, hamming.MAX_BITS // 8])
def test_every_width_from_nearest_to_farthest(instruction_set, width):
    """Bit planes count up to 1.5 times the bits, which takes extreme codes and queries."""
    count, batch = (1100, 60) if width < 200 else (70, 6)
    codes, queries = uniform(count, width), uniform(batch, width, 1)
    half = np.packbits(np.arange(8 * width) % 2)
    codes[:4] = queries[:4] = np.stack([0 * half, 0 * half + 255, half, ~half])
    distances = np.bitwise_count(queries[:6, None] ^ codes).sum(2)
    for size in (6, batch):
        for k in (3, count):
            found = hamming_topk(torch.tensor(queries[:size]), torch.tensor(codes), k)[1][:6]
            assert np.array_equal(found, distances.argsort(1, kind="stable")[:, :k])


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("queries", [1, 40])
def test_equal_codes_come_in_row_order(instruction_set, set_threads, threads, queries):
    set_threads(threads)
    codes = torch.full((100_000, 8), 7, dtype=torch.uint8)
    for flip, distance in ((0, 0), (1, 8)):
        distances, rows = hamming_topk(codes[:queries] ^ flip, codes, 3)
        assert rows.tolist() == [[0, 1, 2]] * queries
        assert distances.tolist() == [[distance] * 3] * queries


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("queries", "k"), [(1, 20_000), (3, 5), (1700, 2)])
def test_a_database_sorted_far_to_near(set_threads, threads, queries, k):
    set_threads(threads)
    codes = uniform(100_000)
    distances = np.bitwise_count(codes).sum(1, dtype=np.int8)
    codes, distances = codes[np.argsort(-distances)], np.sort(distances)[::-1]
    rows = hamming_topk(torch.zeros(queries, 8, dtype=torch.uint8), torch.tensor(codes), k)[1]
    assert (rows.numpy() == distances.argsort(kind="stable")[:k]).all()


def test_one_query_is_shared_among_threads(set_threads):
    set_threads(4)
    codes = torch.zeros(20_000_000, 8, dtype=torch.uint8)
    codes[-1] = 1
    everyone, own = time.process_time(), time.thread_time()
    for _ in range(10):
        assert hamming_topk(codes[-1:], codes, 2)[1].tolist() == [[len(codes) - 1, 0]]
    assert time.thread_time() - own < 0.9 * (time.process_time() - everyone)


def test_distances_match_faiss():
    faiss = pytest.importorskip("faiss")
    codes, queries = clustered(20_000), clustered(50, seed=1)
    peer = faiss.IndexBinaryFlat(64)
    peer.add(codes)
    distances, _ = hamming_topk(torch.tensor(queries), torch.tensor(codes), 30)
    assert np.array_equal(distances, peer.search(queries, 30)[0])


def test_strides_and_empty_sides():
    codes = torch.tensor(uniform(200, 16))[::2, ::2]
    assert hamming_topk(codes[3:5], codes, 1)[1].tolist() == [[3], [4]]
    assert hamming_topk(codes[:0], codes, 2)[1].shape == (0, 2)
    assert [part.tolist() for part in hamming_topk(codes[:1], codes[:0], 1)] == [[[65]], [[-1]]]
    assert hamming_within(codes[:2], codes[:0], 3)[0].tolist() == [0, 0, 0]
    assert hamming_within(codes[:1], codes, 10**9)[0].tolist() == [0, 100]


def test_the_ops_are_registered():
    codes = torch.tensor(uniform(50))
    checks = ("test_schema", "test_faketensor")
    for op in (torch.ops.pytsm.hamming_topk, torch.ops.pytsm.hamming_within):
        torch.library.opcheck(op, (codes[:3], codes, 25, *Filters()), test_utils=checks)
    compiled = torch.compile(hamming_topk, fullgraph=True, backend="eager")
    assert compiled(codes[:3], codes, 1)[1].tolist() == [[0], [1], [2]]


CODES, LONGS = torch.zeros(9, 4, dtype=torch.uint8), torch.zeros(9, dtype=torch.int64)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((CODES.float(), CODES, 1), "queries must be a uint8"),
        ((CODES, CODES[0], 1), "codes must be a uint8"),
        ((CODES[:, :3], CODES, 1), "one width"),
        ((CODES, CODES, 0), "k must be at least 1"),
        ((CODES, CODES, 1.5), "k must be a whole number"),
        ((CODES, CODES, 1, Filters(live=CODES[0])), r"filters.live must be torch.uint8 \[2\]"),
        ((CODES, CODES, 1, Filters(times=LONGS)), "together"),
        ((CODES, CODES, 1, Filters(exclude_group=LONGS)), "together"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hamming_topk(*arguments)
