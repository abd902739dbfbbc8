"""An index knows only int64 groups and times. The catalog maps series ids and times to those."""

from collections import ChainMap
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pytsm.data import clock
from pytsm.data.bounds import Time, as_time
from pytsm.data.ids import spelled
from pytsm.data.reading.ids import PLAIN_INTEGER
from pytsm.data.sequences import Sequences

NEVER = np.iinfo(np.int64).max  # the time of a row without steps: it is never in the past
_EXACT = 2**53  # float64 holds every whole number up to here
_LARGEST = np.nextafter(2.0**63, 0)  # of the floats that int64 holds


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
        return np.where(filled, self.ordered(clock.ticks(times)), NEVER)

    def ordered(self, numbers: np.ndarray) -> np.ndarray:
        """The ticks of times of this kind, which come as plain numbers."""
        if self.dtype == "float64":
            return _reflected((numbers.astype(np.float64) + 0.0).view(np.int64))
        return numbers.astype(np.int64, copy=False)

    def bound(self, value: Time, name: str, is_lower: bool) -> int:
        """The ticks of the option ``name``, rounded inwards if the history's times are whole."""
        time = np.array([as_time(value, self.dtype, self.timezone, name)])
        if self.dtype == "int64" and time.dtype.kind == "f":
            time = np.clip(np.ceil(time) if is_lower else np.floor(time), -_LARGEST, _LARGEST)
        return min(int(self.ordered(clock.ticks(time))[0]), NEVER - 1)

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


def listed(ids: ArrayLike) -> np.ndarray:
    """One id or several, as a caller gave them, as an array of text."""
    several = list(ids) if isinstance(ids, set | frozenset | list | tuple) else np.atleast_1d(ids)
    return spelled(several).to_numpy()


def keys_of(ids: ArrayLike) -> np.ndarray:
    return _keys(listed(ids))


def is_among(values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """``np.isin`` by hashing, which is many times as fast when many values are wanted."""
    return pd.Index(values, copy=False).isin(wanted)


class Catalog:
    """The clock and the series of one history."""

    def __init__(self, notes: dict[str, Any] | None = None) -> None:
        notes = notes or {}
        self.clock = Clock(**notes["clock"]) if notes.get("clock") else None
        self.embedded: bool = notes.get("embedded", False)  # whether rows carry embeddings
        self._next: int = notes.get("next", 0)  # above every numeric id
        self._names: dict[int, str] = dict(zip(*notes.get("names", ((), ())), strict=True))
        self._forgotten: dict[int, str] = {}  # names that are no longer saved
        self._offsets: ChainMap[str, int] = ChainMap()  # where each array's numbers were moved to
        self._renumbered: bool = notes.get("renumbered", False)  # whether any is not 0
        self._spare: list[int] | None = None  # if set, the only numbers that may be given out
        self._entered: list[np.ndarray] = []  # the keys of the series that a draft was given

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
        if self._renumbered and self.lacks_numbers(data):
            raise ValueError(
                "X has no ids, and the history numbered several such inputs one after another, so "
                "a query's own series is unknown; give X the ids that search reports"
            )
        return self._series(data)[0]

    def lacks_numbers(self, data: Sequences) -> bool:
        """Whether ``data`` has no ids, and has not been given numbers in their place."""
        return data.numbering is not None and data.numbering.tag not in self._offsets

    def give_numbers(self, data: Sequences, first: int | None = None) -> None:
        """Numbers series without ids from ``first`` on; by default, with the next free numbers."""
        assert data.numbering is not None
        tag, count, _ = data.numbering
        if first is None:
            if self._spare is not None and count > len(self._spare):
                raise ValueError("a partition holds several series without ids; give them ids")
            first = self._spare.pop() if self._spare else self._next
        self._offsets[tag] = first
        self._next = max(self._next, self._offsets[tag] + count)
        self._renumbered |= self._offsets[tag] > 0

    def enter(self, data: Sequences) -> np.ndarray:
        """Notes the series of ``data``, and returns its rows' groups."""
        groups, keys, ids = self._series(data)
        self._next = max(self._next, int(keys.max(initial=-1)) + 1)
        if ids.dtype.kind != "i":
            self._names.update(zip(keys.tolist(), ids, strict=True))
        self._entered.append(keys)
        return groups

    def entered(self) -> np.ndarray:
        """The distinct keys of all the series that were entered."""
        return pd.unique(np.concatenate([np.empty(0, np.int64), *self._entered]))

    def forget(self, keys: np.ndarray) -> None:
        """Stops saving the ids of removed series. A search that has begun may still need them."""
        for key in self._names.keys() & keys.tolist():
            self._forgotten[key] = self._names[key]
            del self._names[key]

    def ids(self, groups: np.ndarray) -> np.ndarray:
        """The series ids behind keys: integers, or text if any series has text for an id."""
        if not self._names and not self._forgotten:
            return groups
        places, keys = pd.factorize(groups)
        ids = [self._names.get(key, self._forgotten.get(key, str(key))) for key in keys.tolist()]
        return np.array(ids, object)[places]

    def _series(self, data: Sequences) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's key, and the distinct keys with their ids."""
        _, first, series = np.unique(data.groups, return_index=True, return_inverse=True)
        ids = data[first].ids
        keys = _keys(ids) + (self._offsets.get(data.numbering.tag, 0) if data.numbering else 0)
        return keys[series], keys, ids
