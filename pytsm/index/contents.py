"""An index's rows at one moment. A change makes new contents, so a search never needs a lock."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Self

import numpy as np

from pytsm.index.forking import cached
from pytsm.index.records import MAX_ID, Batch, checked
from pytsm.index.segment import MAX_TABLE_ROWS, Segment, padded

JOIN_BYTES = 32 << 20  # segments below this size are joined with their neighbours
_BATCH_ROWS = 1 << 20


def can_follow(earlier: Segment, later: Segment) -> bool:
    """Whether they have the same columns. The later one's payload may be wider."""
    old, new = earlier.layout, later.layout
    return old.keys() == new.keys() and old.get("payload", ()) <= new.get("payload", ())


def _describe(layout: dict[str, tuple[int, ...]]) -> str:
    names = [f"{name} of {shape[0]} bytes" if shape else name for name, shape in layout.items()]
    return ", ".join(names) or "no times, groups or payload"


@dataclasses.dataclass(frozen=True, eq=False)
class Contents:
    """Rows are numbered through the segments, which stand in order of insertion."""

    bits: int
    segments: tuple[Segment, ...] = ()
    next_id: int = 0  # above every id ever added
    numbering: int = 0  # changes when rows are dropped, which gives the later ones new numbers

    def __len__(self) -> int:
        return sum(len(segment) - segment.removed for segment in self.segments)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Contents, (self.bits, self.segments, self.next_id, self.numbering)

    @cached
    def layout(self) -> dict[str, tuple[int, ...]]:
        return self.segments[-1].layout if self.segments else {}

    @cached
    def starts(self) -> np.ndarray:
        return np.cumsum([0, *map(len, self.segments)])

    @cached
    def row_count(self) -> int:
        """Removed rows included."""
        return sum(map(len, self.segments))

    @cached
    def buffers(self) -> tuple[dict[str, object], ...]:
        return tuple(segment.buffers for segment in self.segments)

    @cached
    def ids_are_rows(self) -> bool:
        pairs = zip(self.segments, self.starts.tolist(), strict=False)
        return all("ids" not in s.arrays and s.lowest_id == start for s, start in pairs)

    @cached
    def takes_bare_codes(self) -> bool:
        """Whether it holds codes alone, and cannot refuse more of those."""
        return bool(self.segments) and not self.layout and self.next_id < MAX_ID // 2

    def adding(self, batch: Batch, copy: bool = True) -> Self:
        batch = checked(batch, self.bits // 8)
        if not len(batch.codes):
            return self
        added = Segment.of(batch, self.next_id, copy)
        return self.extended(added).compacted()

    def extended(self, added: Segment) -> Self:
        if self.segments and not can_follow(self.segments[-1], added):
            raise ValueError(
                f"the index holds {_describe(self.layout)}, but these codes come with "
                f"{_describe(added.layout)}; give the same columns with every add"
            )
        if (repeated := added.repeated_id()) is not None:
            raise ValueError(f"ids must be unique, but {repeated} is given twice")
        if added.lowest_id < self.next_id:
            ids = np.sort(added.column("ids", slice(None)))
            for segment, own in self.shares(ids):
                if len(places := segment.find(own)[0]):
                    raise ValueError(
                        f"id {own[places[0]]} is already in the index; remove it first"
                    )
        next_id = max(self.next_id, added.highest_id + 1)
        return type(self)(self.bits, (*self.segments, added), next_id, self.numbering)

    def compacted(self, all_unsaved: bool = False) -> Self:
        """Joins the last small segments, back to one that is over twice as long as they are.

        So each row is copied a logarithmic number of times, and the segments stay few. With
        ``all_unsaved``, a long one is joined too if it has no files yet.
        """
        first, rows, size = len(self.segments), 0, 0
        while first and size < JOIN_BYTES:
            segment = self.segments[first - 1]
            is_long = rows and len(segment) > 2 * rows and (segment.files or not all_unsaved)
            if is_long or segment.keys or segment.size >= JOIN_BYTES:
                break
            first, rows, size = first - 1, rows + len(segment), size + segment.size
        if len(self.segments) - first < 2:
            return self
        return self._with((*self.segments[:first], Segment.joined(self.segments[first:])))

    def _with(self, segments: Sequence[Segment]) -> Self:
        dropped = sum(map(len, segments)) < self.row_count
        return type(self)(self.bits, tuple(segments), self.next_id, self.numbering + dropped)

    def shares(self, ids: np.ndarray) -> Iterator[tuple[Segment, np.ndarray]]:
        """Each segment, with those of ``ids`` that it might hold."""
        many = len(self.segments) > 4 or any("ids" in s.arrays for s in self.segments)
        if many and (ids[1:] < ids[:-1]).any():
            ids = np.sort(ids)
        for segment in self.segments:
            low, high = segment.lowest_id, segment.highest_id
            yield (
                segment,
                ids[ids.searchsorted(low) : ids.searchsorted(high, "right")] if many else ids,
            )

    def without(self, ids: np.ndarray) -> Self:
        segments = (segment.without(own) for segment, own in self.shares(ids))
        return self._with([segment for segment in segments if segment.removed < len(segment)])

    def updated(self, batches: Iterable[Batch], removed: np.ndarray) -> Self:
        contents = self.without(removed) if len(removed) else self
        for batch in batches:
            contents = contents.adding(batch)
        return contents

    def optimized(self) -> Self:
        """As few segments as tables can address, without removed rows and with tables."""
        runs: list[list[Segment]] = []
        rows = MAX_ID
        for segment in self.segments:
            if segment.removed == len(segment):
                continue
            if (rows := rows + len(segment)) > MAX_TABLE_ROWS:
                runs.append([])
                rows = len(segment)
            runs[-1].append(segment)
        joined = (Segment.joined(run) if run[1:] or run[0].removed else run[0] for run in runs)
        return self._with([segment.with_tables() for segment in joined])

    def rows_of(self, ids: np.ndarray) -> np.ndarray:
        rows = np.full(len(ids), -1)
        for segment, start in zip(self.segments, self.starts, strict=False):
            places, found = segment.find(ids)
            rows[places] = start + found
        if (rows < 0).any():
            raise KeyError(f"id {ids[rows.argmin()]} is not in the index")
        return rows

    def gather(self, name: str, rows: np.ndarray) -> np.ndarray:
        """A column's values at rows of any shape. Row -1 gives id -1, and zeros elsewhere."""
        if name == "ids" and self.ids_are_rows:
            return rows
        if len(self.segments) == 1 and rows.min(initial=0) >= 0:
            return self.segments[0].column(name, rows)
        shape = (self.bits // 8,) if name == "codes" else self.layout.get(name, ())
        flat = rows.ravel()
        values = np.full((len(flat), *shape), -(name == "ids"), np.uint8 if shape else np.int64)
        owners = self.starts.searchsorted(flat, "right")  # 0 for padding
        order = owners.astype(np.min_scalar_type(len(self.starts))).argsort(kind="stable")
        ends = np.bincount(owners, minlength=1).cumsum()
        for number in np.flatnonzero(np.diff(ends)):
            places = order[ends[number] : ends[number + 1]]
            own = self.segments[number].column(name, flat[places] - self.starts[number])
            values[places] = padded(own, shape)
        return values.reshape(*rows.shape, *shape)

    def take(self, rows: np.ndarray) -> Batch:
        return Batch(**{name: self.gather(name, rows) for name in ("codes", "ids", *self.layout)})

    def rows_through(self, groups: np.ndarray, firsts: np.ndarray, lasts: np.ndarray) -> np.ndarray:
        """:meth:`Segment.rows_through` of every segment."""
        found, earliest = [np.empty(0, np.int64)], firsts.min(initial=MAX_ID)
        for segment, start in zip(self.segments, self.starts, strict=False):
            if segment.latest_time >= earliest:
                found.append(start + segment.rows_through(groups, firsts, lasts))
        return np.concatenate(found)

    def _blocks(self) -> Iterator[tuple[Segment, int, int]]:
        for segment in self.segments:
            for first in range(0, len(segment), _BATCH_ROWS):
                yield segment, first, min(first + _BATCH_ROWS, len(segment))

    def _read(self, segment: Segment, rows: np.ndarray | slice) -> Batch:
        shapes = {"codes": (), "ids": ()} | self.layout
        return Batch(**{name: padded(segment.column(name, rows), shapes[name]) for name in shapes})

    def batches(self) -> Iterator[Batch]:
        for segment, first, last in self._blocks():
            rows = np.arange(first, last)
            if len(rows := rows[segment.is_live(rows)]):
                yield self._read(segment, rows)

    def ids_where(self, condition: Callable[[Batch], np.ndarray]) -> np.ndarray:
        found = [np.empty(0, np.int64)]
        for segment, first, last in self._blocks():
            block = self._read(segment, slice(first, last))
            for view in block:
                if view is not None:
                    view.flags.writeable = False
            rows = first + np.flatnonzero(condition(block))
            found.append(segment.column("ids", rows[segment.is_live(rows)]))
        return np.concatenate(found)
