"""What Panel and Visits share: rows that are views of one long run of timed steps."""

import operator
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from pytsm.data import clock, names, windows
from pytsm.data.cells import Cells, offsets_of, ranges


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Sequences:
    """Rows of timed steps. A row is a whole series or a window of one. Never changed in place."""

    # For each stored step
    _times: np.ndarray
    _cells: Cells
    # For each series
    _ids: np.ndarray
    _static: np.ndarray
    # For each row
    _firsts: np.ndarray
    lengths: np.ndarray
    groups: np.ndarray  # int64; equal for rows of one series

    static_names: tuple[str, ...] = ()
    timezone: str | None = None
    # Where no ids were given and series are just numbered: a tag of that numbering, and its size.
    numbering: tuple[str, int] | None = None

    @classmethod
    def _of_series(
        cls, times: np.ndarray, cells: Cells, ids: np.ndarray, lengths: np.ndarray, **fields: Any
    ) -> Self:
        """One row for each series, stored one after another."""
        fields.setdefault("_static", np.empty((len(ids), 0), np.float32))
        return cls(
            _times=times,
            _cells=cells,
            _ids=ids,
            _firsts=offsets_of(lengths)[:-1],
            lengths=lengths,
            groups=np.arange(len(ids)),
            **fields,
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: Any) -> Self:
        """The rows at a position, a slice, positions or a mask, as a view."""
        if isinstance(rows, tuple) and len(rows) == 2 and rows[1] is Ellipsis:  # scikit-learn's way
            rows = rows[0]
        if not isinstance(rows, slice):
            given, rows = rows, np.atleast_1d(np.asarray(rows))
            if rows.size == 0:
                rows = rows.astype(np.int64)
            if isinstance(given, tuple) or rows.ndim != 1 or rows.dtype.kind not in "iub":
                raise TypeError("choose rows by position, slice or mask; for ids use .by_id(ids)")
        return replace(
            self, _firsts=self._firsts[rows], lengths=self.lengths[rows], groups=self.groups[rows]
        )

    def by_id(self, ids: Any) -> Self:
        """The rows of these series, in the order of ``ids``."""
        wanted = pd.Index(np.atleast_1d(ids)).unique()
        places = wanted.get_indexer(self.ids)
        rows = np.flatnonzero(places >= 0)
        absent = wanted.delete(np.unique(places[rows]))
        if len(absent):
            raise KeyError(
                f"no series has the id {names.preview(absent)}; "
                f"the ids look like {names.preview(self.ids[:3])}"
            )
        return self[rows[np.argsort(places[rows], kind="stable")]]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), int(self.lengths.max(initial=0))

    @property
    def nbytes(self) -> int:
        """The memory held, counting all that is shared with other views."""
        arrays = self._times, self._ids, self._static, self._firsts, self.lengths, self.groups
        return self._cells.nbytes + sum(array.nbytes for array in arrays)

    @property
    def ids(self) -> np.ndarray:
        """Each row's series id: integers or text. Windows of one series share theirs."""
        return self._ids[self.groups]

    @property
    def static(self) -> np.ndarray:
        """float32 [rows, len(static_names)]; NaN where unknown."""
        return self._static[self.groups]

    @property
    def has_datetimes(self) -> bool:
        """Whether times are datetimes or durations, whose differences are given in seconds."""
        return clock.is_clock(self._times)

    @property
    def times(self) -> np.ndarray:
        """The times of all rows' steps, one row after another. Zoned datetimes are in UTC."""
        return self._times[self._steps()]

    @property
    def starts(self) -> np.ndarray:
        """The time of each row's first step; NaN, NaT or 0 for a row without steps."""
        return self._time_at(self._firsts)

    @property
    def ends(self) -> np.ndarray:
        """The time of each row's last step."""
        return self._time_at(self._firsts + self.lengths - 1)

    def spans(self) -> pd.DataFrame:
        """A table of each row's ``id``, ``start`` and ``end``, in the source's time zone."""
        start, end = (clock.with_zone(times, self.timezone) for times in (self.starts, self.ends))
        return pd.DataFrame({"id": self.ids, "start": start, "end": end})

    def elapsed(self) -> np.ndarray:
        """``times`` as float64 since each row's first step; seconds for datetimes."""
        return self._in_units(self._elapsed_ticks())

    def windows(
        self, size: int | clock.Duration, stride: int | clock.Duration | None = None
    ) -> Self:
        """Windows of each row, as views. ``stride`` defaults to ``size``.

        Whole numbers count steps, and only full windows are made. Durations such as ``"6h"``
        count from a row's first step, until a window holds its last; empty windows, and those
        that hold the same steps as the one before, are left out.
        """
        size, stride, timed = window_shape(size, stride, self._times)
        if timed:
            spans = windows.by_duration(self._elapsed_ticks(), self.lengths, size, stride)
        else:
            spans = windows.by_steps(self.lengths, size, stride)
        return self._cut(*spans)

    def last(self, steps: int) -> Self:
        """Each row's last ``steps`` steps, as views."""
        if steps < 1:
            raise ValueError(f"steps must be at least 1, not {steps}")
        lengths = np.minimum(self.lengths, operator.index(steps))
        return self._cut(np.arange(len(self)), self.lengths - lengths, lengths)

    def until(self, elapsed: float | clock.Duration) -> Self:
        """Each row's steps up to and including this time after its first, as views.

        For datetimes a number is seconds.
        """
        inside = self._elapsed_ticks() <= clock.duration_ticks(elapsed, self._times, "elapsed")
        lengths = np.diff(offsets_of(inside)[offsets_of(self.lengths)])
        return replace(self, lengths=lengths)

    def compact(self) -> Self:
        """The same rows, holding no step that none of them shows. Use it before pickling a view."""
        steps = self._covered_steps()
        if len(steps) == len(self._times):
            return self
        series, groups = np.unique(self.groups, return_inverse=True)
        return replace(
            self,
            _times=self._times[steps],
            _cells=self._cells.take(steps),
            _ids=self._ids[series],
            _static=self._static[series],
            _firsts=np.searchsorted(steps, self._firsts),
            groups=groups,
        )

    def select_static(self, wanted: Sequence[str]) -> Self:
        """These static features, in this order. One that is absent here is unknown throughout."""
        wanted = names.distinct(wanted, "static")
        if wanted == self.static_names:
            return self
        static = np.full((len(self._ids), len(wanted)), np.nan, np.float32)
        siblings = {
            names.fold(name.partition("=")[0]): place
            for place, name in enumerate(self.static_names)
            if "=" in name
        }
        for to, place in enumerate(names.positions(wanted, self.static_names)):
            category = names.fold(wanted[to].partition("=")[0])
            if place >= 0:
                static[:, to] = self._static[:, place]
            elif category in siblings:  # nobody here is in "ward=B": 0 wherever the ward is known
                static[:, to] = 0 * self._static[:, siblings[category]]
        return replace(self, _static=static, static_names=wanted)

    def _cut(self, rows: np.ndarray, skips: np.ndarray, lengths: np.ndarray) -> Self:
        firsts = self._firsts[rows] + skips
        return replace(self, _firsts=firsts, lengths=lengths, groups=self.groups[rows])

    def _steps(self) -> np.ndarray:
        return ranges(self._firsts, self.lengths)

    def _covered_steps(self) -> np.ndarray:
        """The stored steps that some row shows, each once, however much the rows overlap."""
        order = np.argsort(self._firsts, kind="stable")
        firsts = self._firsts[order]
        stops = np.maximum.accumulate(firsts + self.lengths[order])
        firsts[1:] = np.maximum(firsts[1:], stops[:-1])
        return ranges(firsts, stops - firsts)

    def _time_at(self, steps: np.ndarray) -> np.ndarray:
        blank = {"i": 0, "f": np.nan}.get(self._times.dtype.kind, "NaT")
        times = np.full(len(self), blank, self._times.dtype)
        filled = self.lengths > 0
        times[filled] = self._times[steps[filled]]
        return times

    def _elapsed_ticks(self) -> np.ndarray:
        return clock.ticks(self.times) - np.repeat(clock.ticks(self.starts), self.lengths)

    def _in_units(self, ticks: np.ndarray) -> np.ndarray:
        return ticks / clock.NANOSECONDS if self.has_datetimes else ticks.astype(float, copy=False)

    def _grid(self, rows: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """A batch's stored steps, mask of padding and elapsed times, all [B, T], and its lengths.

        Padding repeats a row's last step, so times never run backwards. T is at least 1.
        """
        rows = slice(None) if rows is None else rows
        lengths = np.array(self.lengths[rows], ndmin=1)
        places = np.arange(lengths.max(initial=1))
        last = lengths[:, None] - 1
        steps = np.minimum(places, last) + self._firsts[rows].reshape(-1, 1)
        if len(self._times):
            ticks = clock.ticks(self._times).take(steps)
            times = self._in_units(ticks - ticks[:, :1])
        else:
            times = np.zeros(steps.shape)
        return steps, places > last, times, lengths


def new_numbering(ids: object, count: int) -> tuple[str, int] | None:
    return (uuid.uuid4().hex, count) if ids is None else None


def window_shape(size: Any, stride: Any, times: np.ndarray) -> tuple[int, int, bool]:
    """Size and stride in steps or in nanoseconds, and whether they are durations."""
    stride = size if stride is None else stride
    given = {"size": size, "stride": stride}
    if all(isinstance(value, clock.Duration) for value in given.values()):
        size, stride = (int(clock.duration_ticks(v, times, name)) for name, v in given.items())
        return size, stride, True
    for name, value in given.items():
        if isinstance(value, clock.Duration) or not isinstance(value, int | np.integer):
            raise TypeError(
                "size and stride must both be whole numbers of steps, or both durations such as "
                f"'6h', not {size!r} and {stride!r}"
            )
        if value < 1:
            raise ValueError(f"{name} must be at least 1, not {value}")
    return int(size), int(stride), False
