"""An index's rows at one moment. A change makes new contents, so a search never needs a lock."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from pytsm.index.records import MAX_ID, Batch, checked
from pytsm.index.segment import MAX_TABLE_ROWS, Segment

JOIN_BYTES = 32 << 20  # unsaved segments below this size are joined with their neighbours
_BATCH_ROWS = 1 << 20


def _is_loose(segment: Segment) -> bool:
    return not segment.files and not segment.keys and segment.size < JOIN_BYTES


def _describe(layout: dict[str, tuple[int, ...]]) -> str:
    names = [f"{name} of {shape[0]} bytes" if shape else name for name, shape in layout.items()]
    return ", ".join(names) or "no times, groups or payload"


@dataclasses.dataclass(frozen=True, eq=False)
class Contents:
    """Rows are numbered through the segments, which stand in order of insertion."""

    bits: int
    segments: tuple[Segment, ...] = ()
    next_id: int = 0  # above every id ever added

    def __len__(self) -> int:
        return sum(len(segment) - segment.removed for segment in self.segments)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Contents, (self.bits, self.segments, self.next_id)

    @functools.cached_property
    def layout(self) -> dict[str, tuple[int, ...]]:
        return self.segments[0].layout if self.segments else {}

    @functools.cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum([0, *map(len, self.segments)])

    @functools.cached_property
    def buffers(self) -> tuple[dict[str, object], ...]:
        return tuple(segment.buffers for segment in self.segments)

    @functools.cached_property
    def ids_are_rows(self) -> bool:
        pairs = zip(self.segments, self.starts.tolist(), strict=False)
        return all("ids" not in s.arrays and s.lowest_id == start for s, start in pairs)

    @functools.cached_property
    def takes_bare_codes(self) -> bool:
        """Whether it holds codes alone, and cannot refuse more of those."""
        return bool(self.segments) and not self.layout and self.next_id < MAX_ID // 2

    def adding(self, batch: Batch, copy: bool = True) -> Self:
        batch = checked(batch, self.bits // 8)
        if not len(batch.codes):
            return self
        added = Segment.of(batch, self.next_id, copy)
        # Joining runs of like size copies each row a logarithmic number of times.
        return self.extended(added).compacted(growth=2)

    def extended(self, added: Segment) -> Self:
        if self.segments and added.layout != self.layout:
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
        return type(self)(self.bits, (*self.segments, added), next_id)

    def compacted(self, growth: float = np.inf) -> Self:
        """Joins the last small, unsaved segments, back to one ``growth`` times as long as they."""
        first, rows = len(self.segments), 0
        while first and _is_loose(segment := self.segments[first - 1]):
            if rows and len(segment) > growth * rows:
                break
            first, rows = first - 1, rows + len(segment)
        if len(self.segments) - first < 2:
            return self
        return self._with((*self.segments[:first], Segment.joined(self.segments[first:])))

    def _with(self, segments: Sequence[Segment]) -> Self:
        return type(self)(self.bits, tuple(segments), self.next_id)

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
            values[places] = self.segments[number].column(name, flat[places] - self.starts[number])
        return values.reshape(*rows.shape, *shape)

    def batches(self) -> Iterator[Batch]:
        for segment in self.segments:
            for first in range(0, len(segment), _BATCH_ROWS):
                rows = np.arange(first, min(first + _BATCH_ROWS, len(segment)))
                rows = rows[segment.is_live(rows)]
                if len(rows):
                    names = ("codes", "ids", *self.layout)
                    yield Batch(**{name: segment.column(name, rows) for name in names})
