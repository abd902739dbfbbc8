import copy
import datetime
import os
import pickle
import signal
import threading

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pytsm
from pytsm import HammingIndex
from pytsm.index import Batch, contents
from pytsm.index.device import DeviceCopy
from pytsm.index.segment import Segment
from pytsm.ops import backends
from tests.hamming_cases import assert_finds, clustered, filters_for, history, rows_of, uniform

BACKENDS = ["reference", *backends.instruction_sets()]


def index_of(codes, **columns):
    index = HammingIndex(8 * codes.shape[1])
    index.add(codes, **columns)
    return index


def test_ids_stay_when_others_are_removed(tmp_path):
    index = index_of(np.array([[0x00], [0x0F], [0xFF]], np.uint8), ids=[10, 11, 12])
    assert index.remove([10, 10, 99, -1]) == 1
    index.save(tmp_path)
    distances, ids = HammingIndex.load(tmp_path).search(np.array([[0xFF]], np.uint8), 3)
    assert (distances.tolist(), ids.tolist()) == ([[0, 4, 9]], [[12, 11, -1]])
    assert (distances.dtype, ids.dtype) == (np.int32, np.int64)


@pytest.mark.parametrize("backend", BACKENDS)
def test_only_the_three_farthest_are_allowed(backend):
    codes = uniform(1_000_000)
    farthest = np.bitwise_count(codes.view(np.uint64)[:, 0]).argsort(kind="stable")[-3:]
    with pytsm.backend(backend):
        found = index_of(codes).search(np.zeros((1, 8), np.uint8), 3, allow=farthest[::-1])
    assert found[1].tolist() == [farthest.tolist()]


@given(
    steps=st.lists(
        st.sampled_from(["add", "add", "add", "remove", "optimize", "reload"]), max_size=12
    ),
    own_ids=st.booleans(),
    backend=st.sampled_from(BACKENDS),
    join_bytes=st.sampled_from([0, contents.JOIN_BYTES]),
    seed=st.integers(0, 1000),
)
def test_any_sequence_of_changes(
    tmp_path_factory, monkeypatch, steps, own_ids, backend, join_bytes, seed
):
    monkeypatch.setattr(contents, "JOIN_BYTES", join_bytes)
    rng, source = np.random.default_rng(seed), history(8000, 4, seed)
    if not own_ids:
        source["ids"] = np.arange(8000)
    index, held, added = HammingIndex(32), np.arange(0), 0
    on_device = DeviceCopy(torch.device("cpu"))
    for step in ["add", *steps]:
        if step == "add":
            rows = np.arange(added, added := added + rng.choice([0, 1, 9, 600]))
            index.add(**rows_of(source, rows) | ({} if own_ids else {"ids": None}))
            held = np.r_[held, rows]
        elif step == "remove":
            gone = rng.random(len(held)) < rng.choice([0.1, 0.9, 1])
            assert index.remove(source["ids"][held[gone]]) == gone.sum()
            held = held[~gone]
        elif step == "optimize":
            index.optimize()
        else:
            index.save(folder := tmp_path_factory.mktemp("index"))
            index, on_device = HammingIndex.load(folder), DeviceCopy(torch.device("cpu"))
        found = on_device.search(index._contents, "topk", {"queries": source["codes"][:2]}, 30)
        ids = index._contents.gather("ids", found[1].numpy())
        assert np.array_equal(ids, index.search(source["codes"][:2], 30)[1])
    columns, queries = rows_of(source, held), source["codes"][:3]
    assert len(index) == len(held)
    with pytsm.backend(backend):
        assert_finds(index, columns, queries)
        assert_finds(index, columns, queries, **filters_for(source, 3, seed))
    for name in columns if len(held) else ():
        stored = np.concatenate([getattr(batch, name) for batch in index.batches()])
        assert np.array_equal(stored, columns[name])
        assert np.array_equal(getattr(index.get(columns["ids"][::-1]), name), columns[name][::-1])
    chosen = columns["ids"][columns["groups"] == 2]
    assert np.array_equal(index.ids_where(lambda rows: rows.groups == 2), chosen)
    found = index.rows_through(np.array([9, 2]), np.array([0, -5]), np.array([0, 7]))
    times = columns["times"][columns["groups"] == 2]
    assert set(chosen[(times >= -5) & (times <= 7)]) <= set(found.ids) <= set(chosen[times >= -5])
    assert not (times > 7).any() or times[times > 7].min() in found.times


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("queries", [1, 9])
def test_tables_and_scan_mix_in_one_search(set_threads, threads, queries):
    """Queries near a cluster are answered by the tables, and random ones fall back on the scan."""
    set_threads(threads)
    codes = clustered(300_000)
    index = index_of(codes[:290_000]).optimize()
    index.add(codes[290_000:])
    asked = np.where(np.arange(queries)[:, None] % 2, uniform(queries), codes[-queries:])
    plain = index_of(codes)
    for k in (1, 10, 1000):
        assert np.array_equal(index.search(asked, k), plain.search(asked, k))


def test_hits_carry_their_columns():
    columns = history(50) | {"payload": uniform(50, 3)}
    index = index_of(**rows_of(columns, slice(30))).optimize()
    index.add(**rows_of(columns, slice(30, 50)))
    hits = index.nearest(columns["codes"][:2], 52)
    rows = np.argsort(columns["ids"])[hits.ids[:, :50] // 3]
    for name in ("ids", "times", "groups", "payload"):
        assert np.array_equal(getattr(hits, name)[:, :50], columns[name][rows])
        assert (getattr(hits, name)[:, 50:] == -(name == "ids")).all()
    assert index_of(uniform(5)).nearest(uniform(1), 1)[2:] == (None, None, None)
    with pytest.raises(KeyError, match="id 0 is not"):
        index.get([1, 0])


def test_tensors_give_tensors_and_inputs_are_copied():
    codes, times = torch.tensor(uniform(20)), torch.arange(20)
    index, queries = index_of(codes, times=times, ids=times * 2), codes[:3].clone()
    codes.zero_(), times.zero_()
    assert index.search(queries, 1, before=torch.tensor(9))[1].equal(torch.tensor([[0], [2], [4]]))
    assert all(isinstance(part, torch.Tensor) for part in index.range_search(queries, 0))
    assert all(isinstance(part, np.ndarray) for part in index.range_search(queries.numpy(), 0))
    assert index.search(queries[:0], 4)[1].shape == (0, 4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_copy_on_a_device_follows_changes(device):
    columns = history(3000)
    index = index_of(**rows_of(columns, slice(2500))).to(device)
    if device == "cpu":  # takes the path of a GPU
        index._copy, index._device = DeviceCopy(index.device), index.device
    queries = columns["codes"][:4]
    assert_finds(index, rows_of(columns, slice(2500)), queries)
    index.add(**rows_of(columns, slice(2500, None)))
    index.remove(columns["ids"][:100])
    columns = rows_of(columns, slice(100, None))
    assert_finds(index, columns, queries, **filters_for(columns, 4))
    assert index.search(torch.tensor(queries, device=device), 2)[1].device.type == device
    assert_finds(index.optimize(), columns, queries)
    assert_finds(index.to("cpu"), columns, queries)


NOON = np.datetime64("2024-03-01T12:00")


@pytest.mark.parametrize(
    "before",
    [
        NOON,
        NOON.astype("M8[ns]").astype(np.int64),
        datetime.datetime(2024, 3, 1, 12),
        datetime.datetime.fromisoformat("2024-03-01T13:00+01:00"),
        pd.Timestamp("2024-03-01 07:00", tz="America/New_York"),
        pd.Series([pd.Timestamp("2024-03-01 13:00", tz="Europe/Paris")]),
    ],
)
def test_before_is_strict_for_every_kind_of_datetime(before):
    times = pd.date_range("2024-03-01 19:00", periods=4, freq="h", tz="Asia/Tokyo", unit="s")
    index = index_of(np.zeros((4, 1), np.uint8), times=times)
    assert index.search(np.zeros((1, 1), np.uint8), 3, before=before)[1].tolist() == [[0, 1, -1]]


def test_default_ids_are_never_reused():
    index = index_of(uniform(3))
    index.add(uniform(1), ids=[10])
    index.remove([10, 2])
    index.add(uniform(2))
    index.add(uniform(1), ids=[2])
    assert np.concatenate([batch.ids for batch in index.batches()]).tolist() == [0, 1, 11, 12, 2]
    index.add(uniform(1), ids=[2**63 - 1])
    with pytest.raises(ValueError, match="default ids"):
        index.add(uniform(1))


def test_unordered_ids_are_found_before_and_after_they_are_sorted():
    ids = np.random.default_rng(0).permutation(600_000) << 20
    codes = uniform(len(ids), 1)
    index = index_of(codes, ids=ids)
    for row in range(10):
        assert index.remove([ids[row], ids[row] + 1, ids[0]]) == 1
        assert np.array_equal(index.get(ids[:-50:-1]).codes, codes[:-50:-1])
    assert index.remove([5]) == 0
    assert index_of(codes, ids=ids).remove([5]) == 0


def test_many_small_adds_make_few_segments():
    index = HammingIndex(64)
    for code in uniform(1000):
        index.add(code[None])
    assert len(index._contents.segments) <= 10
    assert sum(segment.size for segment in index._contents.segments) == 8000


def test_small_adds_are_copies_and_keep_their_place():
    codes, index = uniform(600), HammingIndex(64)
    buffer = np.empty((2, 8), np.uint8)
    for first in range(0, 598, 2):
        buffer[:] = codes[first : first + 2]
        index.add(buffer)
    with pytest.raises(ValueError, match="same columns"):
        index.add(codes[598:], times=0)
    index.add(codes[598:599], ids=[598])
    index.add(codes[599:])
    for each in (pickle.loads(pickle.dumps(index)), index):
        assert_finds(each, {"codes": codes}, codes[::50])


@pytest.mark.parametrize("spacing", [1, 1000])
def test_a_repeat_among_shuffled_ids(spacing):
    ids = spacing * np.random.default_rng(0).permutation(500)
    ids[-1] = ids[3]
    with pytest.raises(ValueError, match=f"{ids[3]} is given twice"):
        HammingIndex(64).add(uniform(500), ids)


TWO = uniform(2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda i: i.add(TWO.astype(bool), times=0), "codes must be uint8.*packbits"),
        (lambda i: i.add(TWO[:, :4], times=0), r"shape \[rows, 8\] for 64 bits, not \[2, 4\]"),
        (lambda i: i.add(TWO, [7, 7], 0), "7 is given twice"),
        (lambda i: i.add(TWO, [9, 1], 0), "id 1 is already"),
        (lambda i: i.add(TWO, [9, -1], 0), "must not be negative"),
        (lambda i: i.add(TWO, [9], 0), r"ids must have shape \[2\]"),
        (lambda i: i.add(TWO, ["a", "b"], 0), "ids must be 64-bit integers"),
        (lambda i: i.add(TWO, np.array([5, 2**63], np.uint64), 0), "below 2"),
        (lambda i: i.add(TWO, times=[0.5, 1]), "times must be whole"),
        (lambda i: i.add(TWO, times=[np.nan, 1]), "times must be whole"),
        (lambda i: i.add(TWO, times=np.datetime64("NaT", "s")), "NaT"),
        (lambda i: i.add(TWO, times=np.datetime64("3000-01-01")), "1678 to 2261"),
        (lambda i: i.add(TWO), "holds times, but"),
        (lambda i: i.add(TWO, times=0, groups=0), "come with times, groups"),
        (lambda i: i.add(TWO, times=0, payload=TWO[:1]), "payload must have 2 rows"),
        (lambda i: i.add(TWO, times=0, encoder="other"), "encoder 'other'"),
        (lambda i: i.search(TWO, 1, encoder="other"), "encoder 'other'"),
        (lambda i: i.search(TWO[0], 1), "queries must have shape"),
        (lambda i: i.search(TWO, 0), "k must be at least 1"),
        (lambda i: i.search(TWO, 2**40), "queries times k"),
        (lambda i: i.search(TWO, 10**9), "only 2 codes"),
        (lambda i: i.update([Batch(TWO, times=0), Batch(TWO)], remove=[0]), "holds times, but"),
        (lambda i: i.search(TWO, 1, exclude_group=0), "needs groups"),
        (lambda i: i.search(TWO, 1, before=[1, 2, 3]), r"before must have shape \[2\]"),
        (lambda i: i.search(TWO, 1, allow=[True, False]), "allow must be 64-bit integers"),
        (lambda i: i.range_search(TWO, -1), "radius must be at least 0"),
        (lambda i: HammingIndex(12), "multiple of 8"),
        (lambda i: HammingIndex(64.0), "bits must be a whole number"),
    ],
)
def test_bad_input_changes_nothing(call, message):
    index = HammingIndex(64, encoder="own")
    index.add(TWO, times=[0, 1], encoder="own")
    with pytest.raises((TypeError, ValueError), match=message):
        call(index)
    index.add(TWO, times=0)
    assert index.search(TWO[:1], 5)[1].tolist() == [[0, 2, 1, 3, -1]]


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda i: pickle.loads(pickle.dumps(i))]
)
def test_copies_are_independent(tmp_path, clone):
    columns = history(10_000)
    index = index_of(**columns).optimize()
    index.save(tmp_path)
    twin = clone(index)
    index.remove(columns["ids"])
    assert_finds(twin, columns, columns["codes"][:2])


def test_searches_see_whole_adds_while_other_threads_write(tmp_path):
    index, ten = HammingIndex(64), np.zeros((10, 8), np.uint8)

    def write(also):
        for step in range(100):
            index.add(ten)
            if step % 25 == 0:
                also()

    chores = index.optimize, lambda: index.save(tmp_path)
    writers = [threading.Thread(target=write, args=(chore,)) for chore in chores]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        ids = index.range_search(ten[:1], 0)[2]
        assert len(ids) % 10 == 0
        assert np.array_equal(ids, np.arange(len(ids)))
    assert len(index) == 2000


def test_a_child_forked_during_optimize_can_add(monkeypatch):
    index, begun, forked = index_of(uniform(100)), threading.Event(), threading.Event()
    monkeypatch.setattr(Segment, "with_tables", lambda s: (begun.set(), forked.wait(), s)[-1])
    (optimizing := threading.Thread(target=index.optimize)).start()
    begun.wait()
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        index.add(TWO)
        os._exit(len(index))
    forked.set()
    optimizing.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 102


@pytest.mark.parametrize(("method", "reach"), [("search", 1), ("range_search", 0)])
def test_ctrl_c_stops_a_search_that_would_take_many_minutes(method, reach):
    index, queries = index_of(uniform(1_000_000, 64)), uniform(1_000_000, 64, seed=1)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        getattr(index, method)(queries, reach)
    assert index.search(index.get([7]).codes, 1)[1].item() == 7
