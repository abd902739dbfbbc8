import concurrent.futures
import errno
import itertools
import json
import os
import shutil
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytsm import HammingIndex
from pytsm.index import storage
from pytsm.ops import hamming
from tests.hamming_cases import assert_finds, filters_for, history, rows_of, uniform
from tests.index_processes import kill_saves, open_in_processes

COLUMNS = history(1500)
QUERIES = COLUMNS["codes"][:3]
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Has every kind of file. Its live rows are those of COLUMNS from 10 on."""
    index = HammingIndex(64, encoder="tag")
    index.add(**rows_of(COLUMNS, slice(1200)), payload=uniform(1200, 3))
    index.optimize().remove(COLUMNS["ids"][:10])
    index.add(**rows_of(COLUMNS, slice(1200, None)), payload=uniform(300, 3))
    index.notes["unit"] = "h"
    index.save(folder := tmp_path_factory.mktemp("original"))
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "index")


def assert_original(index):
    assert (index.encoder, index.notes) == ("tag", {"unit": "h"})
    assert_finds(index, rows_of(COLUMNS, slice(10, None)), QUERIES, **filters_for(COLUMNS, 3))
    index.verify()


def array_files(folder):
    return {path.name: path.stat() for path in folder.iterdir() if "pytsm" not in path.name}


def add_one(index, number=0):
    index.add(uniform(1), [3 * number], 0, 0, uniform(1, 3))
    return index


def test_a_saved_index_can_be_moved_and_saved_elsewhere(folder, tmp_path):
    index = HammingIndex.load(folder.rename(tmp_path / "moved"))
    index.save(tmp_path / "new/parent/copy")
    shutil.rmtree(tmp_path / "moved")
    assert_original(HammingIndex.load(str(tmp_path / "new/parent/copy")))
    index.save(tmp_path / "moved")
    assert_original(HammingIndex.load(tmp_path / "moved"))


def test_the_first_format_still_opens():
    index = HammingIndex.load(Path(__file__).parent / "format_1")
    index.verify()
    assert (len(index), index.bits, index.encoder, index.notes) == (4, 16, "tag", {"unit": "h"})
    hits = index.nearest(np.array([[0xFF, 0]], np.uint8), 5, before=35, exclude_group=9)
    assert hits.distances.tolist() == [[0, 4, 8, 17, 17]]
    assert hits.ids.tolist() == [[5, 13, 12, -1, -1]]
    assert hits.times.tolist() == [[20, 30, 0, 0, 0]]
    assert hits.groups.tolist() == [[2, 3, 1, 0, 0]]
    assert hits.payload.ravel().tolist() == [102, 103, 100, 0, 0]


def test_a_change_rewrites_nothing_that_is_stored(folder):
    before, index = array_files(folder), add_one(HammingIndex.load(folder))
    index.remove(COLUMNS["ids"][-1:])
    index.save(folder)
    after = array_files(folder)
    assert all(after[name].st_mtime_ns == stat.st_mtime_ns for name, stat in before.items())
    assert sum(after[name].st_size for name in after.keys() - before) == 8 + 8 + 8 + 3 + 38


def test_small_saves_are_joined_as_they_pile_up(tmp_path):
    codes, written = uniform(640), {}
    HammingIndex(64).save(tmp_path)
    for part in np.split(codes, 64):
        index = HammingIndex.load(tmp_path)
        index.add(part)
        index.save(tmp_path)
        written |= array_files(tmp_path)
        assert len(array_files(tmp_path)) <= 6
    assert sum(stat.st_size for stat in written.values()) <= 7 * codes.nbytes
    assert_finds(HammingIndex.load(tmp_path), {"codes": codes}, codes[::100])


def test_a_damaged_index_is_replaced_only_if_asked(folder):
    (folder / storage.MANIFEST).write_text("{")
    with pytest.raises(FileExistsError):
        HammingIndex(8).save(folder)
    assert len(array_files(folder)) > 10


def test_a_share_without_chmod_or_fsync_takes_a_save(folder, monkeypatch):
    def failing(code):
        def call(*arguments, **options):
            raise OSError(code, os.strerror(code))

        return call

    monkeypatch.setattr(os, "chmod", failing(errno.EPERM))
    monkeypatch.setattr(os, "fsync", failing(errno.EINVAL))
    add_one(HammingIndex.load(folder)).save(folder)
    assert len(HammingIndex.load(folder)) == 1491


def test_a_wider_payload_pads_the_earlier_rows(folder):
    index = HammingIndex.load(folder)
    old = index.get(COLUMNS["ids"][10:]).payload
    index.add(uniform(1), [0], 0, 0, np.full((1, 5), 9, np.uint8))
    with pytest.raises(ValueError, match="same columns"):
        add_one(index, 1)
    index.save(folder)
    wanted = np.vstack([np.pad(old, ((0, 0), (0, 2))), [9] * 5])
    for each in HammingIndex.load(folder), index.optimize():
        assert np.array_equal(each.get([*COLUMNS["ids"][10:], 0]).payload, wanted)
        assert np.array_equal(np.vstack([rows.payload for rows in each.batches()]), wanted)


def test_codes_alone_take_their_own_size(tmp_path):
    index = HammingIndex(64)
    index.add(uniform(1000))
    index.add(uniform(10), ids=np.arange(1000, 1010))
    index.save(tmp_path)
    assert [stat.st_size for stat in array_files(tmp_path).values()] == [8080]


def test_a_new_index_replaces_the_old_only_if_asked(tmp_path):
    (tmp_path / "mine.codes").write_text("kept")
    codes, old = uniform(20_000), HammingIndex(64)
    old.add(codes)
    old.save(tmp_path)
    opened = HammingIndex.load(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        HammingIndex(8).save(tmp_path)
    assert len(HammingIndex.load(tmp_path)) == 20_000
    HammingIndex(8).save(tmp_path, overwrite=True)
    assert_finds(opened, {"codes": codes}, codes[-2:])
    assert (len(HammingIndex.load(tmp_path)), list(array_files(tmp_path))) == (0, ["mine.codes"])


def test_a_second_writer_is_refused(folder, tmp_path):
    (tmp_path / "link").symlink_to(folder)
    first, second = HammingIndex.load(folder), HammingIndex.load(tmp_path / "link")
    add_one(first).save(folder)
    with pytest.raises(RuntimeError, match="another writer"):
        add_one(second, 1).save(folder)
    assert HammingIndex.load(folder).get([0]).ids.tolist() == [0]
    second.save(tmp_path / "other")
    add_one(first, 2).save(folder)
    second.save(folder, overwrite=True)
    assert HammingIndex.load(folder).get([3]).ids.tolist() == [3]


def test_racing_writers_lose_nothing_and_readers_never_fail(folder):
    def append(number):
        while True:
            index = add_one(HammingIndex.load(folder), number).optimize()
            try:
                return index.save(folder)
            except RuntimeError:
                continue

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(append, range(9)))
    assert len(HammingIndex.load(folder)) == 1490 + 9


def test_a_load_overtaken_by_a_save_opens_the_new_index(folder, monkeypatch):
    writer, read = add_one(HammingIndex.load(folder)).optimize(), storage._read_manifest

    def overtaken(path):
        manifest = read(path)
        monkeypatch.undo()
        writer.save(folder)
        return manifest

    monkeypatch.setattr(storage, "_read_manifest", overtaken)
    assert len(HammingIndex.load(folder)) == 1491


def test_a_full_disk_at_any_point_leaves_one_index_whole(folder, monkeypatch):
    index, before = add_one(HammingIndex.load(folder)).optimize(), array_files(folder).keys()
    for failing in itertools.count():
        calls = itertools.count()

        def fsync(descriptor, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(os, "fsync", fsync)
        with pytest.raises(OSError, match="No space"):
            index.save(folder)
        left = HammingIndex.load(folder)
        left.verify()
        if len(left) == 1491:
            break
        assert array_files(folder).keys() == before
    assert failing > 10
    monkeypatch.undo()
    add_one(index, 1).save(folder)  # its own save is not taken for another writer's


def test_kills_lose_nothing(tmp_path):
    kill_saves(tmp_path, 8)
    HammingIndex.load(tmp_path).optimize().save(tmp_path)
    assert len(array_files(tmp_path)) == len(
        HammingIndex.load(tmp_path)._contents.segments[0].files
    )


def test_notes_that_cannot_be_saved_change_nothing(folder):
    index = HammingIndex.load(folder)
    index.notes["bad"] = object()
    with pytest.raises(TypeError, match="notes must hold"):
        index.save(folder)
    assert_original(HammingIndex.load(folder))


def test_paths_that_hold_no_index(tmp_path):
    (tmp_path / "file").write_text("kept")
    for path in (tmp_path, tmp_path / "file", tmp_path / "absent"):
        with pytest.raises(FileNotFoundError, match="no saved index"):
            HammingIndex.load(path)
    with pytest.raises(NotADirectoryError, match="saved as a folder"):
        HammingIndex(8).save(tmp_path / "file")


@linux
def test_four_processes_share_one_copy(tmp_path):
    index = HammingIndex(64)
    index.add(uniform(1 << 20))
    index.save(tmp_path)
    del index
    for _, resident, own_share in open_in_processes(tmp_path, 4):
        assert resident == 8 << 20
        assert own_share <= resident / 4


@linux
def test_mapped_files_hold_no_descriptors_and_are_unmapped(tmp_path):
    index, descriptors = HammingIndex(64), len(list(Path("/proc/self/fd").iterdir()))
    for _ in range(10):
        index.add(uniform(10_000))
        index.save(tmp_path)
    assert len(list(Path("/proc/self/fd").iterdir())) <= descriptors
    assert Path("/proc/self/maps").read_text().count(str(tmp_path)) == len(array_files(tmp_path))
    del index
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_a_missing_resized_or_zeroed_small_file_is_refused(folder):
    for name in array_files(folder):
        data = (folder / name).read_bytes()
        for damaged in (None, data[:-1], bytes(len(data))):
            (folder / name).unlink(missing_ok=True)
            if damaged:
                (folder / name).write_bytes(damaged)
            with pytest.raises(ValueError, match=f"damaged.*{name}"):
                HammingIndex.load(folder)
        (folder / name).write_bytes(data)


@settings(max_examples=60)
@given(data=st.data())
def test_a_damaged_manifest_is_refused(original, folder, data):
    text = bytearray((original / storage.MANIFEST).read_bytes())
    place = data.draw(st.integers(0, len(text) - 1))
    if data.draw(st.booleans()):
        del text[place:]
    else:
        text[place] ^= 0x80 | data.draw(st.integers(0, 255))
    (folder / storage.MANIFEST).write_bytes(text)
    with pytest.raises(ValueError, match="damaged"):
        HammingIndex.load(folder)


def write_manifest(folder, manifest, version=1):
    body = json.dumps(manifest).encode()
    head = {"format": "pytsm-index", "version": version, "crc32": zlib.crc32(body)}
    (folder / storage.MANIFEST).write_bytes(json.dumps(head).encode() + b"\n" + body)


def test_a_later_format_is_neither_read_nor_replaced(folder):
    write_manifest(folder, {}, version=storage.VERSION + 1)
    for call in (HammingIndex.load, HammingIndex(8).save):
        with pytest.raises(ValueError, match="upgrade pytsm"):
            call(folder)


def use_every_way(index, backend):
    """Results may be wrong or refused, but the process must live. Sanitizers see the rest."""
    queries = uniform(40, index.bits // 8)
    queries[:3] = QUERIES[:, :1].repeat(index.bits // 8, 1) if index.bits != 64 else QUERIES
    layout = index._contents.layout
    filters = {"before": 10} if "times" in layout else {}
    for asked in (queries[:1], queries):
        index.nearest(asked, 5, **filters)
        index.range_search(asked, 9, allow=np.arange(3000))
    for kind in ("topk", "within"):
        buffers = index._contents.buffers
        rows = hamming.search_segments(backend, kind, buffers, {"queries": queries[:3]}, 8, True)[
            -1
        ]
        assert rows.max(initial=0) <= max(0, index._contents.starts[-1] - 1)
    index.remove(np.arange(0, 3000, 7))
    index.optimize().search(queries, 5)


@settings(max_examples=20)
@given(
    seed=st.integers(0, 2**32 - 1),
    share=st.sampled_from([0.001, 0.1, 1]),
    fill=st.sampled_from([None, 0, 255]),
)
def test_damaged_arrays_are_searched_safely(
    original, folder, monkeypatch, instruction_set, seed, share, fill
):
    monkeypatch.setattr(storage, "_MAP_BYTES", 0)  # as large files are, which load does not check
    rng, changed = np.random.default_rng(seed), False
    for name in sorted(array_files(original), key=lambda name: name.split(".")[::-1]):
        data = np.fromfile(original / name, np.uint8)
        damaged = data.copy()
        struck = rng.random(len(data)) < share * (rng.random() < 0.5)
        damaged[struck] = rng.integers(256, size=struck.sum()) if fill is None else fill
        damaged.tofile(folder / name)
        changed |= (damaged != data).any()
    index = HammingIndex.load(folder)
    if changed:
        with pytest.raises(ValueError, match="checksum"):
            index.verify()
    try:
        use_every_way(index, instruction_set)
    except ValueError as error:
        assert "damaged" in str(error)


def places_in(value):
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        yield value, key
        if isinstance(item, dict | list):
            yield from places_in(item)


@settings(max_examples=150)
@given(
    place=st.integers(0, 10**6),
    value=st.sampled_from([None, -1, 0, 1, 8, 27, 63, 2**31, 2**63, 0.5, "../x", [], [[0, 9]], {}]),
)
def test_a_wrong_manifest_with_a_right_checksum(original, folder, place, value):
    manifest = json.loads((original / storage.MANIFEST).read_text().splitlines()[1])
    places = list(places_in(manifest))
    container, key = places[place % len(places)]
    container[key] = value
    write_manifest(folder, manifest)
    try:
        use_every_way(HammingIndex.load(folder), hamming.backends.instruction_sets()[-1])
    except ValueError as error:
        assert "damaged" in str(error)


def test_damage_is_not_passed_off_as_sound(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_MAP_BYTES", 0)
    for name in array_files(folder):
        if name.endswith(".times"):
            (folder / name).write_bytes((folder / name).read_bytes()[::-1])
    index = HammingIndex.load(folder)
    index.save(tmp_path / "copy")
    for call in (HammingIndex.load(tmp_path / "copy").verify, index.optimize):
        with pytest.raises(ValueError, match="checksum"):
            call()
