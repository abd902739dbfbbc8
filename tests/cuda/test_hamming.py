"""The CUDA Hamming kernels against the reference, on the emulator and on a GPU."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pytsm import HammingIndex
from pytsm.index import contents
from pytsm.ops import hamming_cuda
from pytsm.ops.hamming import NO_FILTERS, Filters, hamming_topk, topk_reference, within_reference
from tests.cuda.emulation import emulate, launches


def random_codes(count, width):
    return torch.randint(256, (count, width), dtype=torch.uint8)


def random_filters(rows, queries):
    far = 1 << 40  # both halves of a value count
    times, before = (torch.randint(-4, 5, (count,)) * far for count in (rows, queries))
    groups, excluded = (torch.randint(3, (count,)) * far for count in (rows, queries))
    return Filters(random_codes((rows + 7) // 8, 1)[:, 0], times, before, groups, excluded)


def index_of(codes, device, **columns):
    index = HammingIndex(8 * codes.shape[1])
    index.add(codes, **columns)
    return index.to(device)


def assert_matches_reference(device, queries, codes, k, radius, filters=NO_FILTERS):
    index = index_of(codes, device, times=filters.times, groups=filters.groups)
    conditions = {"before": filters.before, "exclude_group": filters.exclude_group}
    if filters.live is not None:
        conditions["allow"] = np.flatnonzero(np.unpackbits(filters.live, bitorder="little"))
    found = index.search(queries.to(device), k, **conditions)
    found += index.range_search(queries.to(device), radius, **conditions)
    wanted = topk_reference(queries, codes, k, filters)
    wanted += within_reference(queries, codes, radius, filters)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, check_device=False)


def test_the_index_reaches_the_kernels():
    with emulate():
        index_of(random_codes(9, 8), "cpu").search(random_codes(1, 8), 1)
        assert any("hamming_scan" in made.kernel for made in launches())


def test_an_index_of_many_adds_takes_the_launches_of_one(monkeypatch):
    monkeypatch.setattr(contents, "JOIN_BYTES", 0)  # so each add stays a segment, as large ones do
    codes, query = random_codes(1030, 8), random_codes(1, 8)
    one, many = index_of(codes, "cpu"), HammingIndex(64)
    for part in codes.split(103):
        many.add(part, times=0)
    found, kernels = [], []
    for index in one, many:
        index.remove([5, 500])
        with emulate():
            found.append(index.search(query, 20))
            kernels.append([made.kernel for made in launches()])
    assert len(many._contents.segments) == 10
    assert kernels[0] == kernels[1]
    torch.testing.assert_close(*found)


def test_equal_codes_come_in_order(device):
    codes = torch.zeros(100_000, 8, dtype=torch.uint8)
    assert index_of(codes, device).search(codes[:1].to(device), 3)[1].tolist() == [[0, 1, 2]]


def test_only_the_farthest_three_of_a_million_are_allowed(device):
    codes, farthest = random_codes(1_000_000, 8), [999_999, 7, 500_000]
    codes[farthest] = 255
    codes[farthest, 0] = torch.tensor([252, 254, 255], dtype=torch.uint8)
    query = torch.zeros(1, 8, dtype=torch.uint8, device=device)
    distances, ids = index_of(codes, device).search(query, 3, allow=farthest)
    assert ids.tolist() == [farthest] and distances.tolist() == [[62, 63, 64]]


def test_adding_and_removing_after_the_move(device):
    codes, queries = random_codes(3000, 8), random_codes(3, 8)
    index = index_of(codes[:2900], device, ids=np.arange(2900) * 2)
    index.add(codes[2900:], ids=np.arange(2900, 3000) * 2)
    index.remove(np.arange(0, 6000, 16))
    live = torch.full((375,), 0b11111110, dtype=torch.uint8)
    distances, rows = topk_reference(queries, codes, 200, Filters(live))
    found = index.search(queries.to(device), 200)
    torch.testing.assert_close(found, (distances, 2 * rows), check_device=False)


@pytest.mark.parametrize("width", [1, 3, 4, 8, 12, 16, 24, 32, 64, 200])
@pytest.mark.parametrize("queries", [1, 6])
def test_small_searches_at_each_width(device, width, queries):
    pair = random_codes(queries, width), random_codes(2500, width)
    assert_matches_reference(device, *pair, 10, 4 * width - 2)
    assert_matches_reference(device, *pair, 10, 4 * width - 2, random_filters(2500, queries))


@given(
    sizes=st.tuples(st.integers(1, 5000), st.integers(1, 9), st.integers(1, 17)),
    k=st.sampled_from([1, 2, 31, 400, 6000]),
    distinct=st.sampled_from([1, 5, 5000]),
    used=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    seed=st.integers(0, 1000),
)
def test_any_search(device, sizes, k, distinct, used, seed):
    torch.manual_seed(seed)
    rows, queries, width = sizes
    codes = random_codes(distinct, width)[torch.randint(distinct, (rows,))]
    kept = zip(random_filters(rows, queries), (0, 1, 1, 2, 2), strict=True)
    filters = Filters._make(tensor if used[which] else None for tensor, which in kept)
    radius = seed % (8 * width + 1)
    assert_matches_reference(device, random_codes(queries, width), codes, k, radius, filters)


@pytest.mark.parametrize("k", [1, 100, 10_000])
def test_codes_sorted_far_to_near(device, k):
    codes = torch.arange(200_000).flip(0).int().view(torch.uint8).view(-1, 4)
    assert_matches_reference(device, torch.zeros(1, 4, dtype=torch.uint8), codes, k, 3)


def test_the_greatest_distance_is_a_hit(device):
    for width in (8, 63, 64, 4096):  # from 64 bytes on, choosing takes two digits
        zeros = torch.zeros(40, width, dtype=torch.uint8)
        assert_matches_reference(device, ~zeros[:1], zeros, 2, 8 * width)


def test_views_at_odd_addresses(device):
    store = random_codes(1, 1 + 16 * 100)[0].to(device)
    codes = store[1:].view(100, 16)
    found = hamming_topk(codes[::50], codes, 1)
    assert found[1].tolist() == [[0], [50]]


def test_queries_past_the_workspace_take_turns(device, monkeypatch):
    monkeypatch.setattr(hamming_cuda, "_WORKSPACE_BYTES", 50_000)
    pair = random_codes(90, 8), random_codes(300, 8)
    assert_matches_reference(device, *pair, 5, 26, random_filters(300, 90))
