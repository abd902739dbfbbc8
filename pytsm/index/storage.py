"""The saved form: files that never change, under a manifest that is replaced in one step.

docs/formats.md describes the format.
"""

import contextlib
import ctypes
import dataclasses
import fcntl
import itertools
import json
import math
import mmap
import os
import re
import uuid
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pytsm.files import flush, replacing
from pytsm.index.contents import Contents, can_follow
from pytsm.index.records import MAX_ID
from pytsm.index.segment import MAX_KEY_BITS, MAX_TABLES, File, Segment, verify_file
from pytsm.ops.hamming import MAX_BITS

MANIFEST, FORMAT, VERSION = "pytsm-index.jsonl", "pytsm-index", 2
_LOCK = "pytsm-index.lock"
_ARRAY_FILE = re.compile(r"[0-9a-f]{32}\.(codes|ids|times|groups|payload|live|starts|rows)\d?")
_MAP_BYTES = 1 << 16  # smaller files are read whole, and checked as they are

Description = dict[str, Any]  # a segment's entry in the manifest
# The revisions that a handle may overwrite in each folder that it has used: the one it last saw,
# and those that saves of its own may have put there before failing.
Seen = dict[Path, tuple[str, ...]]

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class _LaterFormatError(ValueError):
    pass


class OtherWriterError(RuntimeError):
    """Another writer has saved to a folder since an index was loaded from it or saved to it."""


class Saved(NamedTuple):
    contents: Contents
    encoder: str | None
    notes: dict[str, Any]


def folder_of(path: str | os.PathLike[str]) -> Path:
    return Path(path).expanduser().resolve()


def holds_index(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def check_vacant(folder: Path) -> None:
    """Refuses a folder that holds anything but hidden files, or what a killed first save left."""
    names = {path.name for path in folder.iterdir()} if folder.exists() else set()
    names -= {MANIFEST, _LOCK, "lost+found"}
    if others := sorted(n for n in names if n[0] != "." and not _ARRAY_FILE.fullmatch(n)):
        raise ValueError(
            f"{folder} holds no saved index, but other files such as {others[0]}; "
            "give a new or empty folder"
        )


def _damaged(folder: Path, problem: str) -> ValueError:
    return ValueError(f"the index in {folder} is damaged ({problem}); restore or rebuild it")


def _map(descriptor: int, size: int, searched: bool) -> memoryview:
    """Python's own mmap would hold a descriptor for each file, of which there can be thousands."""
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    if searched and hasattr(mmap, "MADV_HUGEPAGE"):  # a first scan takes far fewer faults
        _libc.madvise(address, size, mmap.MADV_HUGEPAGE)
    memory = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    return memoryview(memory).toreadonly()


def _open_array(folder: Path, file: File, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    size = np.dtype(dtype).itemsize * math.prod(shape)
    descriptor = os.open(f"{folder}/{file.name}", os.O_RDONLY)
    try:
        if (actual := os.fstat(descriptor).st_size) != size:
            raise ValueError(f"{file.name} has {actual} bytes, not {size}")
        data: memoryview | bytes
        if size >= _MAP_BYTES:
            data = _map(descriptor, size, ".codes" in file.name or ".starts" in file.name)
        else:
            verify_file(file, data := os.read(descriptor, size))
    finally:
        os.close(descriptor)
    return np.frombuffer(data, dtype).reshape(shape)


def _number(value: Any, least: int, most: int) -> int:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{value!r} stands where a number from {least} to {most} belongs")
    return value


def open_segment(folder: Path, bits: int, entry: Description) -> Segment:
    count = _number(entry["rows"], 1, 2**47)
    lowest = _number(entry["lowest_id"], 0, MAX_ID)
    highest = _number(entry["highest_id"], lowest, MAX_ID)
    removed = _number(entry["removed"], 0, count - 1)
    keys = tuple(
        (_number(first, 0, bits - _number(length, 1, MAX_KEY_BITS)), length)
        for first, length in entry["keys"]
    )
    _number(len(keys), 0, MAX_TABLES)
    files = {name: File(*file) for name, file in entry["files"].items()}

    forms: dict[str, tuple[str, tuple[int, ...]]] = {"codes": ("u1", (count, bits // 8))}
    forms |= {name: ("<i8", (count,)) for name in ("ids", "times", "groups") if name in files}
    if payload_bytes := _number(entry["payload_bytes"], 0, 2**47):
        forms["payload"] = ("u1", (count, payload_bytes))
    if removed:
        forms["live"] = ("u1", ((count + 7) // 8,))
    for table, (_, key_bits) in enumerate(keys):
        forms[f"starts{table}"] = ("<u4", (2**key_bits + 1,))
        forms[f"rows{table}"] = ("<u4", (count,))
        forms[f"codes{table}"] = forms["codes"]
    if forms.keys() != files.keys() or not all(
        _ARRAY_FILE.fullmatch(f.name) for f in files.values()
    ):
        raise ValueError("a segment lists the wrong files")
    if "ids" not in files and (highest != lowest + count - 1 or not entry["ids_ascend"]):
        raise ValueError("a segment's ids do not match its rows")
    arrays = {name: _open_array(folder, files[name], *form) for name, form in forms.items()}
    return Segment(arrays, lowest, highest, bool(entry["ids_ascend"]), removed, keys, files)


def describe(segment: Segment) -> Description:
    payload = segment.arrays.get("payload")
    return {
        "rows": len(segment),
        "removed": segment.removed,
        "lowest_id": segment.lowest_id,
        "highest_id": segment.highest_id,
        "ids_ascend": segment.ids_ascend,
        "payload_bytes": 0 if payload is None else payload.shape[1],
        "keys": segment.keys,
        "files": segment.files,
    }


def _read_manifest(folder: Path) -> dict[str, Any]:
    try:
        head, _, body = (folder / MANIFEST).read_bytes().partition(b"\n")
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(f"{folder} holds no saved index (no {MANIFEST})") from None
    try:
        header = json.loads(head)
        version = _number(header["version"], 1, MAX_ID)
        if version <= VERSION:
            if header["format"] != FORMAT or header["crc32"] != zlib.crc32(body):
                raise ValueError("its checksum is wrong")
            return dict(json.loads(body))
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(folder, f"{MANIFEST}: {error}") from None
    raise _LaterFormatError(f"the index in {folder} has format {version}; upgrade pytsm")


def _open(folder: Path, manifest: dict[str, Any]) -> Saved:
    bits = _number(manifest["bits"], 8, MAX_BITS)
    segments = tuple(open_segment(folder, bits, entry) for entry in manifest["segments"])
    least_next = max((segment.highest_id + 1 for segment in segments), default=0)
    contents = Contents(bits, segments, _number(manifest["next_id"], least_next, MAX_ID + 1))
    if bits % 8 or not all(itertools.starmap(can_follow, itertools.pairwise(segments))):
        raise ValueError("its segments do not fit together")
    if not isinstance(manifest["encoder"], str | None):
        raise ValueError("its encoder is not text")
    return Saved(contents, manifest["encoder"], dict(manifest["notes"]))


def load(folder: Path) -> tuple[Saved, Seen]:
    manifest = _read_manifest(folder)
    while True:
        try:
            return _open(folder, manifest), {folder: (str(manifest["revision"]),)}
        except FileNotFoundError as error:
            # A writer may have replaced the manifest and cleared its files away meanwhile.
            previous, manifest = manifest, _read_manifest(folder)
            if manifest.get("revision") == previous.get("revision"):
                raise _damaged(folder, f"{Path(error.filename).name} is missing") from None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise _damaged(folder, str(error)) from None


def write_segment(folder: Path, segment: Segment, present: frozenset[File]) -> Segment:
    """Writes the arrays that are not among the files ``present``, and maps the result."""
    if segment.files.keys() == segment.arrays.keys() and present.issuperset(segment.files.values()):
        return segment
    files = dict(segment.files)
    for name, array in segment.arrays.items():
        known = files.get(name)
        if known not in present:
            # A copy keeps its first checksum, so that damage is not passed off as sound.
            crc32 = known.crc32 if known else zlib.crc32(array.data)
            files[name] = File(f"{uuid.uuid4().hex}.{name}", crc32)
            with (folder / files[name].name).open("xb") as stream:
                stream.write(array.data)
            flush(folder / files[name].name)
    bits = 8 * segment.arrays["codes"].shape[1]
    mapped = open_segment(folder, bits, describe(dataclasses.replace(segment, files=files)))
    return dataclasses.replace(mapped, id_order=segment.id_order, group_order=segment.group_order)


def _listed(folder: Path) -> tuple[str | None, frozenset[File]]:
    """The revision that stands in a folder and its files. A damaged manifest counts as none."""
    try:
        manifest = _read_manifest(folder)
        files = [File(*f) for entry in manifest["segments"] for f in entry["files"].values()]
        return manifest["revision"], frozenset(files)
    except _LaterFormatError:
        raise
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return None, frozenset()


def _clear(folder: Path) -> None:
    """Deletes what earlier revisions and unfinished saves left. Open handles stay mapped."""
    revision, files = _listed(folder)
    if revision is None and holds_index(folder):
        return  # someone may yet repair that manifest
    listed = {file.name for file in files}
    for name in {entry.name for entry in os.scandir(folder)} - listed:
        if _ARRAY_FILE.fullmatch(name):
            (folder / name).unlink(missing_ok=True)


class Writer(NamedTuple):
    """Holds a folder's lock. Nothing written counts until ``commit``."""

    folder: Path
    present: frozenset[File]
    seen: Seen

    def commit(self, saved: Saved, written: frozenset[File] = frozenset()) -> Contents:
        """Saves whatever is neither in the folder's revision nor among the files ``written``."""
        contents, revision = saved.contents, uuid.uuid4().hex
        manifest = {"bits": contents.bits, "next_id": contents.next_id, "revision": revision}
        manifest |= {"encoder": saved.encoder, "notes": saved.notes}
        present = self.present | written
        segments = tuple(write_segment(self.folder, s, present) for s in contents.segments)
        manifest["segments"] = list(map(describe, segments))
        try:
            body = f"{json.dumps(manifest)}\n".encode()
        except TypeError as error:
            raise TypeError(f"notes must hold only what JSON can: {error}") from None
        head = json.dumps({"format": FORMAT, "version": VERSION, "crc32": zlib.crc32(body)})
        flush(self.folder)  # the new files' names must be on disk before the manifest
        self.seen[self.folder] = (*self.seen.get(self.folder, ()), revision)
        with replacing(self.folder / MANIFEST) as temporary:
            temporary.write_bytes(f"{head}\n".encode() + body)
        self.seen[self.folder] = (revision,)
        return dataclasses.replace(contents, segments=segments)


@contextlib.contextmanager
def writing(folder: Path, seen: Seen, overwrite: bool = False) -> Iterator[Writer]:
    """Waits for other writers. Without ``overwrite``, refuses to replace what was not ``seen``."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; an index is saved as a folder")
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        lock = stack.enter_context((folder / _LOCK).open("ab"))
        fcntl.flock(lock, fcntl.LOCK_EX)
        stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # a forked child shares the descriptor
        revision, files = _listed(folder)
        if holds_index(folder) and folder not in seen and not overwrite:
            raise FileExistsError(
                f"{folder} already holds other saved rows; open it to add to them, choose another "
                "folder, or replace them with overwrite=True"
            )
        if revision and not overwrite and revision not in seen[folder]:
            raise OtherWriterError(
                f"another writer has saved to {folder} since this index was loaded or saved; "
                "load it again and repeat the change, or save to another path"
            )
        _clear(folder)
        stack.callback(_clear, folder)
        names = {entry.name for entry in os.scandir(folder)}
        present = frozenset(file for file in files if file.name in names)
        yield Writer(folder, present, seen)
