"""An index knows only int64 groups and times. The catalog maps series ids and times to those."""

from collections import ChainMap
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from pytsm.data import clock
from pytsm.data.reading.ids import PLAIN_INTEGER
from pytsm.data.sequences import Sequences

NEVER = np.iinfo(np.int64).max  # the time of a row without steps: it is never in the past
_EXACT = 2**53  # float64 holds every whole number up to here


def _reflected(bits: np.ndarray) -> np.ndarray:
    """Turns the bits of floats into integers of the same order, and back."""
    return bits ^ ((bits >> 63) & NEVER)


@dataclass(frozen=True)
class Clock:
    """The kind of time of a history. Plain numbers are stored as floats unless they are too big."""

    dtype: str  # of what is stored
    whole: bool  # whether the numbers came as integers
    timezone: str | None

    @classmethod
    def of(cls, data: Sequences) -> Self:
        ends = data.ends
        whole = ends.dtype.kind == "i"
        small = whole and np.abs(ends).max(initial=0) < _EXACT // 1024
        return cls("float64" if small else str(ends.dtype), whole, data.timezone)

    @property
    def storage(self) -> str:
        return f"{_kind(np.dtype(self.dtype), self.timezone)} ({self.dtype})"

    def ticks(self, data: Sequences, times: np.ndarray) -> np.ndarray:
        """int64 in the order of ``times``, which hold one time for each row of ``data``."""
        filled = data.lengths > 0
        if not filled.any():
            return np.full(len(times), NEVER)
        theirs, ours = _kind(times.dtype, data.timezone), _kind(np.dtype(self.dtype), self.timezone)
        if theirs != ours:
            raise ValueError(f"the history's times are {ours}, and those of X are {theirs}")
        times = np.where(filled, times, times[filled][0])
        stored = times.astype(self.dtype)
        if np.any(stored.astype(times.dtype) != times):
            raise ValueError(
                f"the history keeps its times as {self.dtype}, which cannot hold those of X "
                "exactly; give all times in one unit and type"
            )
        ticks = _reflected((stored + 0.0).view(np.int64)) if self.dtype == "float64" else stored
        return np.where(filled, ticks.view(np.int64), NEVER)

    def times(self, ticks: np.ndarray) -> Any:
        """A table's column of the times behind ``ticks``."""
        blank = ticks == NEVER
        if self.dtype == "int64":
            return np.where(blank, 0, ticks)
        if self.dtype != "float64":
            times = np.where(blank, np.iinfo(np.int64).min, ticks).view(self.dtype)  # NaT
            return clock.with_zone(times, self.timezone)
        times = np.where(blank, 0 if self.whole else np.nan, _reflected(ticks).view(np.float64))
        return times.astype(np.int64) if self.whole and np.all(times == times.round()) else times


def _kind(dtype: np.dtype, timezone: str | None) -> str:
    if dtype.kind == "M":
        return f"datetimes {'with' if timezone else 'without'} a time zone"
    return "durations" if dtype.kind == "m" else "numbers"


def _keys(ids: np.ndarray) -> np.ndarray:
    """A whole number is its own key, written as text or not. Other text is hashed."""
    if ids.dtype.kind == "i":
        return ids
    keys = pd.util.hash_array(ids, categorize=False).view(np.int64) | np.iinfo(np.int64).min
    plain = pd.Series(ids, dtype="string[pyarrow]").str.fullmatch(PLAIN_INTEGER)
    plain = plain.to_numpy(bool)
    keys[plain] = ids[plain].astype(np.int64)
    return keys


class Catalog:
    """The clock and the series of one history."""

    def __init__(self, notes: dict[str, Any] | None = None) -> None:
        notes = notes or {}
        self.clock = Clock(**notes["clock"]) if notes.get("clock") else None
        self.embedded: bool = notes.get("embedded", False)  # whether rows carry embeddings
        self._next: int = notes.get("next", 0)  # above every numeric id
        self._names: dict[int, str] = dict(zip(*notes.get("names", ((), ())), strict=True))
        self._offsets: ChainMap[str, int] = ChainMap()  # where each array's numbers were moved to
        self._renumbered: bool = notes.get("renumbered", False)  # whether any is not 0
        self._spare: list[int] | None = None  # if set, the only numbers that may be given out

    def notes(self) -> dict[str, Any]:
        """What the constructor takes, as JSON."""
        return {
            "clock": self.clock and vars(self.clock),
            "embedded": self.embedded,
            "next": self._next,
            "renumbered": self._renumbered,
            "names": [list(self._names), list(self._names.values())],
        }

    def draft(self, embedded: bool) -> "Catalog":
        """Where to ``enter`` rows that may yet be refused. ``merge`` makes them count."""
        draft = Catalog()
        draft.clock, draft._next, draft._offsets = self.clock, self._next, self._offsets.new_child()
        draft.embedded = self.embedded if self.clock else bool(embedded)  # the first rows decide
        return draft

    def for_partition(self, number: int) -> "Catalog":
        """A draft that is filled beside others, so it can number only one series on its own."""
        draft = self.draft(self.embedded)
        draft._spare = [self._next + number]
        return draft

    def merge(self, other: "Catalog") -> None:
        if self.clock and other.clock and self.clock.storage != other.clock.storage:
            raise ValueError(
                f"some times are {self.clock.storage} and others {other.clock.storage}; "
                "give all times in one unit and type"
            )
        self.clock, self._next = self.clock or other.clock, max(self._next, other._next)
        self._offsets.update(other._offsets.maps[0])
        self._names |= other._names
        self._renumbered |= other._renumbered
        self.embedded = other.embedded

    def groups(self, data: Sequences) -> np.ndarray:
        """The key of each row's series."""
        if self._renumbered and data.numbering and data.numbering[0] not in self._offsets:
            raise ValueError(
                "X has no ids, and the history numbered several such inputs one after another, so "
                "a query's own series is unknown; give X the ids that search reports"
            )
        return self._series(data)[0]

    def reserve(self, data: Sequences) -> None:
        """Fixes the kind of time, and gives series without ids the next free numbers."""
        self.clock = self.clock or Clock.of(data)
        if not data.numbering or data.numbering[0] in self._offsets:
            return
        tag, count = data.numbering
        if self._spare is not None and count > len(self._spare):
            raise ValueError("a partition holds several series without ids; give them ids")
        self._offsets[tag] = self._spare.pop() if self._spare else self._next
        self._next = max(self._next, self._offsets[tag] + count)
        self._renumbered |= self._offsets[tag] > 0

    def enter(self, data: Sequences) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Notes the series of ``data``, and returns its rows' groups, starts and ends."""
        self.reserve(data)
        assert self.clock is not None
        groups, keys, ids = self._series(data)
        self._next = max(self._next, int(keys.max(initial=-1)) + 1)
        if ids.dtype.kind != "i":
            self._names.update(zip(keys.tolist(), ids, strict=True))
        return groups, self.clock.ticks(data, data.starts), self.clock.ticks(data, data.ends)

    def ids(self, groups: np.ndarray) -> np.ndarray:
        """The series ids behind keys: integers, or text if any series has text for an id."""
        if not self._names:
            return groups
        places, keys = pd.factorize(groups)
        return np.array([self._names.get(key, str(key)) for key in keys.tolist()], object)[places]

    def _series(self, data: Sequences) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's key, and the distinct keys with their ids."""
        _, first, series = np.unique(data.groups, return_index=True, return_inverse=True)
        ids = data[first].ids
        keys = _keys(ids) + (self._offsets.get(data.numbering[0], 0) if data.numbering else 0)
        return keys[series], keys, ids
