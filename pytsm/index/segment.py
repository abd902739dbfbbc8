"""A run of rows that never changes. Removing rows or adding tables makes a new segment."""

import dataclasses
import math
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from pytsm.index.forking import cached
from pytsm.index.orders import GroupOrder, IdOrder, count_before
from pytsm.index.records import MAX_ID, Batch
from pytsm.ops import backends

EXTRAS = ("times", "groups", "payload")
TABLE_PARTS = ("starts", "rows", "codes")
MAX_TABLES, MAX_KEY_BITS, MAX_TABLE_ROWS = 4, 28, 2**32 - 1
_TIME_CUTS = 12


class File(NamedTuple):
    name: str
    crc32: int


def table_keys(bits: int, count: int) -> tuple[tuple[int, int], ...]:
    """Each table's first bit and number of bits: disjoint, and with a few rows to a bucket."""
    scale = math.log2(max(count, 16))
    tables = min(math.ceil(bits / scale), MAX_TABLES)
    longest = min(int(scale) - 2, MAX_KEY_BITS)
    edges = [-(-bits * table // tables) for table in range(tables + 1)]
    return tuple((edges[i], min(edges[i + 1] - edges[i], longest)) for i in range(tables))


def _bitmap(values: np.ndarray, first: int, count: int) -> np.ndarray:
    """Marks which of the ``count`` numbers from ``first`` on are among the values."""
    bitmap = np.zeros((count + 7) // 8, np.uint8)
    if native := backends.cpu_kernels():
        native.hamming_mark({"values": values, "bitmap": bitmap}, len(values), first, count)
    else:
        places = values[(values >= first) & (values - first < count)] - first
        np.bitwise_or.at(bitmap, places >> 3, (1 << (places & 7)).astype(np.uint8))
    return bitmap


def padded(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A column's rows in this shape. Only a payload can be narrower, and gets zeros at its end."""
    if not shape or values.shape[-1] == shape[0]:
        return values
    wide = np.zeros((*values.shape[:-1], *shape), values.dtype)
    wide[..., : values.shape[-1]] = values
    return wide


def verify_file(file: File, data: memoryview | bytes) -> None:
    if zlib.crc32(data) != file.crc32:
        raise ValueError(f"{file.name} has the wrong checksum")


@dataclasses.dataclass(frozen=True, eq=False)
class Segment:
    """``arrays`` holds "codes" and, where needed, "ids", the EXTRAS, "live" and the tables' parts.

    Without "ids", the ids count up from ``lowest_id``.
    """

    arrays: dict[str, np.ndarray]
    lowest_id: int
    highest_id: int
    ids_ascend: bool = True
    removed: int = 0
    keys: tuple[tuple[int, int], ...] = ()  # of the tables
    files: dict[str, File] = dataclasses.field(default_factory=dict)  # of the arrays ever saved
    id_order: IdOrder = dataclasses.field(default_factory=IdOrder)
    group_order: GroupOrder = dataclasses.field(default_factory=GroupOrder)

    @classmethod
    def of(cls, batch: Batch, first_id: int, copy: bool = True) -> Self:
        """Takes a checked batch of at least one row. ``first_id`` serves if it has no ids."""
        ids, count = batch.ids, len(batch.codes)
        if ids is None:
            lowest, highest, ascend = first_id, first_id + count - 1, True
            if highest > MAX_ID:
                raise ValueError("default ids would pass 2**63 - 1; give ids")
        else:
            lowest, highest = int(ids.min()), int(ids.max())
            ascend = lowest == ids[0].item() and bool((ids[1:] > ids[:-1]).all())
            if ascend and highest - lowest == count - 1:
                batch = batch._replace(ids=None)
        named = batch._asdict().items()
        arrays = {name: a.copy() if copy else a for name, a in named if a is not None}
        return cls(arrays, lowest, highest, ascend)

    @classmethod
    def joined(cls, segments: Sequence["Segment"]) -> Self:
        """The live rows of all, of which there must be one at least."""
        first_id = end = segments[0].lowest_id
        for segment in segments:
            segment.verify((*Batch._fields, "live"))  # or damage would get a fresh checksum
            counts_on = "ids" not in segment.arrays and not segment.removed
            end = segment.highest_id + 1 if counts_on and segment.lowest_id == end else -1
        layout, columns = segments[-1].layout, {}
        for name in ["codes", *layout] if end >= 0 else ["codes", "ids", *layout]:
            parts = (segment.column(name, segment.live_rows()) for segment in segments)
            columns[name] = np.concatenate([padded(part, layout.get(name, ())) for part in parts])
        return cls.of(Batch(**columns), first_id, copy=False)

    def __len__(self) -> int:
        """The number of rows, removed ones included."""
        return len(self.arrays["codes"])

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @cached
    def size(self) -> int:
        """In bytes."""
        return sum(array.nbytes for array in self.arrays.values())

    @property
    def layout(self) -> dict[str, tuple[int, ...]]:
        """The shape of a row in each of the EXTRAS that are stored."""
        return {name: self.arrays[name].shape[1:] for name in EXTRAS if name in self.arrays}

    def verify(self, names: Iterable[str] | None = None) -> None:
        """Compares the saved arrays, or those named, with their checksums."""
        for name in self.files.keys() & (self.files if names is None else names):
            try:
                verify_file(self.files[name], self.arrays[name].data)
            except ValueError as error:
                raise ValueError(f"the index is damaged ({error}); restore or rebuild it") from None

    def piece(self, first: int, last: int) -> Self:
        """A view of some rows, from a multiple of 8 on. Only the whole keeps tables and files."""
        if last - first == len(self):
            return self
        names = [name for name in Batch._fields if name in self.arrays]
        arrays = {name: self.arrays[name][first:last] for name in names}
        live = self.arrays.get("live", np.empty(0, np.uint8))[first // 8 : (last + 7) // 8]
        if removed := int(np.bitwise_count(~live).sum()):
            arrays["live"] = live
        lowest, highest = self.lowest_id, self.highest_id
        if "ids" not in arrays:
            lowest, highest = lowest + first, lowest + last - 1
        return type(self)(arrays, lowest, highest, self.ids_ascend, removed)

    def is_live(self, rows: np.ndarray) -> np.ndarray | slice:
        """Selects the live ones of these rows."""
        if "live" not in self.arrays:
            return slice(None)
        return (self.arrays["live"][rows >> 3] >> (rows & 7) & 1).astype(bool)

    def live_rows(self) -> np.ndarray | slice:
        if "live" not in self.arrays:
            return slice(None)
        return np.flatnonzero(
            np.unpackbits(self.arrays["live"], count=len(self), bitorder="little")
        )

    def column(self, name: str, rows: np.ndarray | slice) -> np.ndarray:
        if name != "ids" or "ids" in self.arrays:
            return self.arrays[name][rows]
        if isinstance(rows, slice):
            rows = np.arange(*rows.indices(len(self)))
        return rows + self.lowest_id

    def repeated_id(self) -> int | None:
        if self.ids_ascend:
            return None
        ids, span = self.arrays["ids"], self.highest_id - self.lowest_id + 1
        dense = span <= 64 * len(ids)  # then a bitmap is no larger than the ids, and beats a sort
        if dense and np.bitwise_count(_bitmap(ids, self.lowest_id, span)).sum() == len(ids):
            return None
        ids = np.sort(ids)
        return next(map(int, ids[1:][ids[1:] == ids[:-1]]), None)

    def find(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which places of ``ids`` name a live row, and those rows. Sorted ids are found fastest."""
        places = np.flatnonzero((ids >= self.lowest_id) & (ids <= self.highest_id))
        wanted = ids[places]
        if "ids" not in self.arrays or not len(wanted):
            rows = wanted - self.lowest_id
        else:
            own = self.arrays["ids"]
            ascending, order = (own, None) if self.ids_ascend else self.id_order.of(own, wanted)
            rows = np.searchsorted(ascending, wanted)
            present = np.flatnonzero(rows < len(ascending))
            present = present[ascending[rows[present]] == wanted[present]]
            places, rows = places[present], rows[present]
            rows = rows if order is None else order[rows]
        alive = self.is_live(rows)
        return places[alive], rows[alive]

    @cached
    def latest_time(self) -> int:
        return int(self.arrays["times"].max())

    @cached
    def _live_by_group(self) -> np.ndarray:
        order = self.group_order.of(self.arrays["groups"], self.arrays["times"])
        return order[self.is_live(order)]

    def rows_through(self, groups: np.ndarray, firsts: np.ndarray, lasts: np.ndarray) -> np.ndarray:
        """Each group's live rows from its first time to its last, and the one that follows."""
        order, columns = self._live_by_group, (self.arrays["groups"], self.arrays["times"])
        starts = count_before(order, columns, (groups, firsts), inclusive=False)
        stops = count_before(order, columns, (groups, lasts), inclusive=True)
        counts = np.maximum(np.minimum(stops + 1, len(order)) - starts, 0)
        shifts = np.repeat(starts - (counts.cumsum() - counts), counts)
        rows = order[shifts + np.arange(len(shifts))]
        return rows[columns[0][rows] == np.repeat(groups, counts)]

    def bitmap(self, ids: np.ndarray) -> np.ndarray:
        """Marks the live rows that have one of these ids."""
        if "ids" in self.arrays:
            return self._marked(self.find(ids)[1], 0)
        return self._marked(ids, self.lowest_id)

    def _marked(self, values: np.ndarray, first: int) -> np.ndarray:
        bitmap = _bitmap(values, first, len(self))
        if "live" in self.arrays:
            bitmap &= self.arrays["live"]
        return bitmap

    def without(self, ids: np.ndarray) -> Self:
        rows = self.find(ids)[1]
        if not len(rows):
            return self
        self.verify(["live"])
        gone = self._marked(rows, 0)
        return dataclasses.replace(
            self,
            arrays=self.arrays | {"live": ~gone & self.arrays.get("live", np.uint8(255))},
            removed=self.removed + int(np.bitwise_count(gone).sum()),
            files={name: file for name, file in self.files.items() if name != "live"},
        )

    def with_tables(self) -> Self:
        """Adds the tables of multi-index hashing, which only the CPU kernels build and use."""
        native, codes = backends.cpu_kernels(), self.arrays["codes"]
        count, width = codes.shape
        if self.keys or not native or count > MAX_TABLE_ROWS:
            return self
        keys, arrays = table_keys(8 * width, count), dict(self.arrays)
        for table, (_, key_bits) in enumerate(keys):
            arrays[f"starts{table}"] = np.empty(2**key_bits + 1, np.uint32)
            arrays[f"rows{table}"] = np.empty(count, np.uint32)
            arrays[f"codes{table}"] = np.empty_like(codes)
        segment = dataclasses.replace(self, arrays=arrays, keys=keys)
        for buffers in segment.buffers["tables"]:
            native.hamming_table(segment.buffers, buffers, width, torch.get_num_threads())
        return segment

    @cached
    def buffers(self) -> dict[str, Any]:
        """What the CPU kernel reads."""
        tables = [
            {part: self.arrays[f"{part}{table}"] for part in TABLE_PARTS}
            | {"first_bit": first_bit, "key_bits": key_bits}
            for table, (first_bit, key_bits) in enumerate(self.keys)
        ]
        return {**self.arrays, "count": len(self), "tables": tables}

    @cached
    def timed_buffers(self) -> dict[str, Any]:
        """Adds bitmaps of the earliest half, quarter ... of the rows, to speed up ``before``."""
        times, count = self.arrays["times"], len(self)
        sample = np.sort(times[np.random.default_rng(0).integers(count, size=4 << _TIME_CUTS)])
        cuts = np.unique(sample[4 << np.arange(_TIME_CUTS)])
        earlier = np.empty((len(cuts), (count + 7) // 8), np.uint8)
        buffers = self.buffers | {"time_cuts": cuts, "earlier": earlier}
        backends.module(backends.choose("cpu")).hamming_earlier(buffers, torch.get_num_threads())
        return buffers
