"""What Panel and Visits share: rows that are views of one long run of timed steps."""

import math
import operator
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from pytsm.data import clock, moments, names, windows
from pytsm.data.aliases import RowChoice
from pytsm.data.cells import Cells, SparseCells, merge_repeats, offsets_of, ranges
from pytsm.data.ids import find_ids


class Storage(NamedTuple):
    """The steps behind some rows, for kernels. Row r is ``firsts[r] : firsts[r] + lengths[r]``."""

    ticks: np.ndarray  # int64 or float64 [stored steps]: their times
    cells: Cells  # [stored steps, variables or codes]
    firsts: np.ndarray  # int64 [rows]
    ticks_per_unit: float  # of ``elapsed()``: nanoseconds in a second for datetimes, else 1


class Measurements(NamedTuple):
    """Every observed cell of some rows, row after row and step after step."""

    rows: np.ndarray
    steps: np.ndarray  # places in the rows' ``times``
    columns: np.ndarray
    values: np.ndarray


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Sequences:
    """Rows of timed steps. A row is a series or a part of one. Never changed in place."""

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
    prediction_times: np.ndarray | None = None  # of rows from ``at`` and ``each_step``

    static_names: tuple[str, ...] = ()
    timezone: str | None = None
    numbering: "DefaultIds | None" = None  # where no ids were given
    whole: bool = True  # false once the rows were cut from their series
    bin_ticks: float = 0  # after ``bin``: how long after its time a step is complete
    filled_from_future: bool = False  # an imputer made some values from later steps
    _numbered_before: int | None = None  # ``numbered_series`` before ``compact`` dropped some

    @classmethod
    def of_series(
        cls, times: np.ndarray, cells: Cells, ids: np.ndarray, lengths: np.ndarray, **fields: Any
    ) -> Self:
        """Builds rows from storage, for the readers: one row for each of ``ids``.

        ``times`` and ``cells`` hold the steps of one series after another, ``lengths`` counts
        them, and ``fields`` sets any other attributes.
        """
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
        times = self.prediction_times
        return replace(
            self,
            _firsts=self._firsts[rows],
            lengths=self.lengths[rows],
            groups=self.groups[rows],
            prediction_times=None if times is None else times[rows],
        )

    def __getitems__(self, rows: list[int]) -> Self:
        """Lets a torch ``DataLoader`` take a whole batch as one view."""
        return self[rows]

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
    def numbered_series(self) -> int:
        """N if the ids, as they were read, are the numbers 0 to N - 1 in any order; else 0."""
        if self._numbered_before is not None:
            return self._numbered_before
        ids = self._ids
        if ids.dtype.kind != "i" or not len(ids):
            return 0
        return len(ids) if (ids.min(), ids.max()) == (0, len(ids) - 1) else 0

    @property
    def column_names(self) -> tuple[str, ...]:
        """What the columns of a step are: a Panel's variables, or the codes of Visits."""
        raise NotImplementedError

    @property
    def storage(self) -> Storage:
        unit = clock.NANOSECONDS if self.has_datetimes else 1.0
        return Storage(clock.ticks(self._times), self._cells, self._firsts, unit)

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
        return self._times[self.stored_steps()]

    @property
    def starts(self) -> np.ndarray:
        """The time of each row's first step; NaN, NaT or 0 for a row without steps."""
        return self._time_at(self._firsts)

    @property
    def ends(self) -> np.ndarray:
        """The time of each row's last step."""
        return self._time_at(self._firsts + self.lengths - 1)

    @property
    def durations(self) -> np.ndarray:
        """float64 [rows]: from each row's first step to its last; seconds for datetimes."""
        return self._between(self.starts, self.ends)

    @property
    def waits(self) -> np.ndarray:
        """float64 [rows]: from each row's last step to its prediction time; 0 without either."""
        if self.prediction_times is None:
            return np.zeros(len(self))
        return self._between(self.ends, self.prediction_times)

    def spans(self) -> pd.DataFrame:
        """A table of each row's ``id``, ``start`` and ``end``, in the source's time zone.

        Rows from ``at`` and ``each_step`` also have their prediction ``time``.
        """
        times = {"start": self.starts, "end": self.ends, "time": self.prediction_times}
        zoned = {k: clock.with_zone(v, self.timezone) for k, v in times.items() if v is not None}
        return pd.DataFrame({"id": self.ids} | zoned)

    def measurements(self) -> Measurements:
        """The rows' observed values, or their codes, without the gaps."""
        steps, columns, values = self._cells.observed(self.stored_steps())
        rows = np.repeat(np.arange(len(self)), self.lengths)[steps]
        return Measurements(rows, steps, columns, values)

    def presence(self, columns: np.ndarray | None = None) -> np.ndarray:
        """bool [rows, columns]: whether each row has each variable or code, or each given one."""
        columns = np.arange(len(self.column_names)) if columns is None else columns
        return self._cells.presence(self._firsts, self.lengths, columns)

    def at(self, ids: Any, times: Any, lookback: float | clock.Duration | None = None) -> Self:
        """What was known of these series at these times: a row for each pair, as views.

        Args:
            ids: The series. One id serves all the times.
            times: Of the data's own kind: numbers, datetimes, or durations such as ``"24h"`` for
                data that was read with ``origin=``. One time serves all the ids. A step at
                exactly this time is included; a bin is included once it has ended.
            lookback: Keeps only the steps that are less than this long before the time.

        Returns:
            The rows, in the order of the pairs. A row may have no step yet.

        Example:
            >>> cases = panel.at(["a", "a", "b"], [6, 24, 24])
        """
        if len(np.unique(self.groups)) < len(self):
            raise ValueError("at needs one row for each series; call it before cutting windows")
        rows = find_ids(np.atleast_1d(ids), pd.Index(self.ids), "the data")
        times = moments.like(times, self._times, self.timezone)
        if len(rows) != len(times) and 1 not in (len(rows), len(times)):
            raise ValueError(f"at needs a time for each id, and got {len(times)} for {len(rows)}")
        rows, times = (np.array(side) for side in np.broadcast_arrays(rows, times))
        chosen = self[rows]
        lengths = chosen._count_until(moments.earlier(clock.ticks(times), self._completion()))
        return replace(chosen, lengths=lengths)._predicted_at(times, lookback)

    def each_step(self, lookback: float | clock.Duration | None = None) -> Self:
        """A row for each step, holding that step and all before it, as views.

        The rows go series by series, in order of time. A row's prediction time is its last
        step's, or the end of that step's bin. ``lookback`` is as in :meth:`at`.

        Example:
            >>> hours = panel.each_step()
        """
        rows = np.repeat(np.arange(len(self)), self.lengths)
        lengths = ranges(np.ones_like(self.lengths), self.lengths)
        ticks = clock.ticks(self.times) + self.bin_ticks
        times = ticks.view(self._times.dtype) if self.has_datetimes else ticks
        return replace(self[rows], lengths=lengths)._predicted_at(times, lookback)

    def _predicted_at(self, times: np.ndarray, lookback: float | clock.Duration | None) -> Self:
        if self.filled_from_future:
            raise ValueError(
                "these values were filled from later steps, which would show each row its future; "
                "take the rows from the data as it was read, and fill those if you need to"
            )
        rows = self
        if lookback is not None:
            span = clock.duration_ticks(lookback, self._times, "lookback")
            skips = self._count_until(moments.earlier(clock.ticks(times), span + self.bin_ticks))
            rows = self.cut(np.arange(len(self)), skips, self.lengths - skips)
        return replace(rows, prediction_times=times, whole=False)

    def _completion(self) -> float:
        """``bin_ticks``, less an allowance for rounding: the bin at 0.2 of 0.1 ends by 0.3."""
        return self.bin_ticks * (1 - 1e-9) if self._times.dtype.kind == "f" else self.bin_ticks

    def _count_until(self, limits: np.ndarray) -> np.ndarray:
        return moments.count_until(clock.ticks(self._times), self._firsts, self.lengths, limits)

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
        size, stride, timed = windows.window_shape(size, stride, self._times)
        if timed:
            unit = math.gcd(size, stride)  # in nanoseconds, three centuries overflow int64
            elapsed = np.minimum(self._elapsed_ticks() // unit, 2**62).astype(np.int64)
            spans = windows.by_duration(elapsed, self.lengths, size // unit, stride // unit)
        else:
            spans = windows.by_steps(self.lengths, size, stride)
        return self.cut(*spans)

    def last(self, steps: int) -> Self:
        """Each row's last ``steps`` steps, as views."""
        if steps < 1:
            raise ValueError(f"steps must be at least 1, not {steps}")
        lengths = np.minimum(self.lengths, operator.index(steps))
        rows = self.cut(np.arange(len(self)), self.lengths - lengths, lengths)
        return replace(rows, prediction_times=self.prediction_times)

    def until(self, elapsed: float | clock.Duration) -> Self:
        """Each row's steps up to and including the time ``elapsed`` after its first, as views.

        For datetimes a number is seconds. A bin is included once it has ended.
        """
        limit = clock.duration_ticks(elapsed, self._times, "elapsed") - self._completion()
        inside = self._elapsed_ticks() <= limit
        lengths = np.diff(offsets_of(inside)[offsets_of(self.lengths)])
        return replace(self, lengths=lengths, prediction_times=None, whole=False)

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
            _numbered_before=self.numbered_series,
        )

    def select_static(self, wanted: Sequence[str]) -> Self:
        """The ``wanted`` static features, in that order. An absent one is unknown throughout."""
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

    def as_sparse(self) -> Self:
        """The same rows, stored without their gaps. A code that a step repeats holds its count."""
        steps, width = len(self._times), len(self.column_names)
        cells = merge_repeats(*self._cells.observed(np.arange(steps)), width, "sum")
        return replace(self, _cells=SparseCells.of(*cells, steps, width))

    def with_static(self, values: np.ndarray, static_names: Sequence[str]) -> Self:
        """The same rows, with ``values`` [rows, S] for the features ``static_names``."""
        static = np.full((len(self._ids), len(static_names)), np.nan, np.float32)
        static[self.groups] = values
        return replace(self, _static=static, static_names=tuple(static_names))

    def cut(self, rows: np.ndarray, skips: np.ndarray, lengths: np.ndarray) -> Self:
        """Parts of these rows, as views: ``lengths`` steps after the first ``skips``."""
        return replace(
            self,
            _firsts=self._firsts[rows] + skips,
            lengths=lengths,
            groups=self.groups[rows],
            prediction_times=None,
            whole=False,
        )

    def stored_steps(self) -> np.ndarray:
        """Where each row's steps stand in ``storage``, one row after another."""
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
        starts = np.repeat(clock.ticks(self.starts), self.lengths)
        return moments.difference(clock.ticks(self.times), starts)

    def _between(self, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
        """A time span for each row, in the unit of ``elapsed``; 0 for a row without steps."""
        ticks = moments.difference(clock.ticks(later), clock.ticks(earlier))
        return np.where(self.lengths > 0, self._in_units(ticks), 0.0)

    def _in_units(self, ticks: np.ndarray) -> np.ndarray:
        return ticks / clock.NANOSECONDS if self.has_datetimes else ticks.astype(float, copy=False)

    def padded_steps(
        self, rows: RowChoice | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The stored steps, mask of padding and elapsed times [B, T] of ``rows``, and lengths [B].

        Padding repeats a row's last step, so times never run backwards. T is at least 1.
        """
        rows = slice(None) if rows is None else rows
        lengths = np.array(self.lengths[rows], ndmin=1)
        places = np.arange(lengths.max(initial=1))
        last = lengths[:, None] - 1
        steps = np.minimum(places, last) + self._firsts[rows].reshape(-1, 1)
        if len(self._times):
            ticks = clock.ticks(self._times).take(steps)
            times = self._in_units(moments.difference(ticks, ticks[:, :1]))
        else:
            times = np.zeros(steps.shape)
        return steps, places > last, times, lengths


class DefaultIds(NamedTuple):
    """Says that series came without ids, and were numbered from 0."""

    tag: str  # shared by all views of the same input
    series: int
    from_arrays: bool  # as against a table


def new_numbering(ids: object, count: int, from_arrays: bool = False) -> DefaultIds | None:
    return DefaultIds(uuid.uuid4().hex, count, from_arrays) if ids is None else None
