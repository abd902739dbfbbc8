"""Panel: multivariate series of unequal lengths, with real times and gaps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd

from pytsm.data import arrays, clock, joining, names
from pytsm.data.aliases import Array, RowChoice, SeriesData
from pytsm.data.cells import (
    CellFunction,
    Cells,
    DenseCells,
    from_observed,
    merge_repeats,
    offsets_of,
    ranges,
    run_starts,
)
from pytsm.data.sequences import Sequences, new_numbering

MAX_GRID_STEPS = 100_000_000


class PaddedRows(NamedTuple):
    """Padded rows, in new arrays."""

    x: np.ndarray  # float32 [B, T, D]; NaN where missing and in the padding
    times: np.ndarray  # float64 [B, T] since each row's first step; seconds for datetimes
    lengths: np.ndarray  # int64 [B]
    static: np.ndarray  # float32 [B, S]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Panel(Sequences):
    """Series of measurements, with real times and gaps.

    Make one with :func:`pytsm.read_panel` or :meth:`from_array`. Each row is a series, or a part
    of one. Indexing, ``windows``, ``at`` and ``each_step`` give views, and copy no values.

    Attributes:
        variables: The names of what was measured.
        occurrences: The variables that only say that a code occurred.
        ids, lengths: Each row's series, and its number of steps.

    Example:
        >>> panel = pytsm.read_panel("vitals.csv", id="stay", time="hour")
        >>> first_day = panel.until(24)
    """

    variables: tuple[str, ...]
    occurrences: frozenset[str] = frozenset()

    @classmethod
    def from_array(
        cls,
        x: Array,
        times: Array | None = None,
        lengths: Array | None = None,
        variables: Sequence[str] | None = None,
        static: Array | None = None,
        ids: Array | None = None,
        static_names: Sequence[str] | None = None,
    ) -> Self:
        """Makes a Panel from a padded array.

        Args:
            x: [N, T, D], where NaN marks a missing value. A contiguous float32 array without
                padding is shared, not copied.
            times: [N, T] or [T], numbers or datetimes. By default the steps are 1 apart.
            lengths: [N] steps of each series. Whatever stands past them is ignored.
            variables: D names. By default they are ``x0``, ``x1`` and so on.
            static: [N, S] features that do not change within a series.
            ids: N distinct integers or texts. By default the series are numbered from 0.
            static_names: S names. By default they are the columns of a ``static`` data frame.

        Returns:
            A Panel of N rows.

        Example:
            >>> panel = pytsm.Panel.from_array(x, variables=["pulse", "temperature"])
        """
        x = arrays.as_values(x, "x")
        if x.ndim != 3 or x.shape[2] == 0:
            raise ValueError(
                f"x must have shape [series, steps, variables], not {x.shape}; "
                "for one series pass x[None], for one variable x[..., None]"
            )
        count, steps, width = x.shape
        lengths = arrays.as_lengths(lengths, count, steps)
        real = np.arange(steps) < lengths[:, None]
        table = x.reshape(-1, width) if real.all() else x[real]
        if np.isinf(table).any():
            arrays.refuse_infinite(np.where(real[..., None], x, 0), "x")

        if times is None:
            times = np.arange(steps)
        times, zone = clock.as_times(arrays.to_numpy(times) if hasattr(times, "detach") else times)
        if times.shape not in ((steps,), (count, steps)):
            raise ValueError(
                f"times must have shape ({count}, {steps}) or ({steps},), not {times.shape}"
            )
        times = np.broadcast_to(times, real.shape)[real]
        arrays.check_times(times, lengths)

        panel = cls.of_series(
            times,
            DenseCells(table),
            arrays.as_ids(ids, count),
            lengths,
            variables=_column_names(variables, width, "variables", "x"),
            timezone=zone,
            numbering=new_numbering(ids, count, from_arrays=True),
        )
        if static is None:
            return panel
        values = arrays.as_values(static, "static").copy()
        if values.ndim != 2 or len(values) != count:
            raise ValueError(f"static must have shape ({count}, features), not {values.shape}")
        arrays.refuse_infinite(values, "static")
        labels = getattr(static, "columns", None) if static_names is None else static_names
        labels = _column_names(labels, values.shape[1], "static_names", "static")
        return replace(panel, _static=values, static_names=labels)

    def __repr__(self) -> str:
        static = f", {len(self.static_names)} static" if self.static_names else ""
        return (
            f"Panel({len(self):,} rows, {self.lengths.sum():,} steps, "
            f"{len(self.variables):,} variables{static})"
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.batch().x[:, : self.shape[1]], dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        """Rows, the longest row's steps, variables."""
        return *super().shape, len(self.variables)

    @property
    def values(self) -> np.ndarray:
        """A new float32 [lengths.sum(), D] table of all rows' steps, one row after another."""
        return self._cells.dense(self.stored_steps())

    @property
    def column_names(self) -> tuple[str, ...]:
        return self.variables

    def batch(self, rows: RowChoice | None = None) -> PaddedRows:
        """The rows at these positions or in this slice (by default all), padded to the longest."""
        steps, padding, times, lengths = self.padded_steps(rows)
        shape = *steps.shape, len(self.variables)
        if isinstance(self._cells, DenseCells) and len(self._times):
            x = self._cells.dense(steps.ravel()).reshape(shape)
            x[padding] = np.nan
        else:
            real = np.flatnonzero(~padding)
            places, columns, values = self._cells.observed(steps.ravel()[real])
            x = np.full(shape, np.nan, np.float32)
            x.reshape(-1, shape[2])[real[places], columns] = values
        groups = self.groups if rows is None else self.groups[rows].reshape(-1)
        return PaddedRows(x, times, lengths, self._static.take(groups, axis=0))

    def observed(self, max_steps: int | None = None) -> list[np.ndarray]:
        """Each variable's observed values. A step that several windows show counts once.

        With ``max_steps``, only a fixed random sample of that many steps is read.
        """
        steps = self._covered_steps()
        if max_steps is not None and len(steps) > max_steps:
            steps = np.sort(np.random.default_rng(0).choice(steps, max_steps, replace=False))
        _, columns, values = self._cells.observed(steps)
        width = len(self.variables)
        order = np.argsort(columns.astype(np.min_scalar_type(width)), kind="stable")  # radix sort
        return np.split(values[order], np.cumsum(np.bincount(columns, minlength=width))[:-1])

    def counts(self) -> np.ndarray:
        """int64 [N, D]: how often each row observes each variable."""
        places, columns, _ = self._cells.observed(self.stored_steps())
        rows = np.repeat(np.arange(len(self)), self.lengths)[places]
        width = len(self.variables)
        return np.bincount(rows * width + columns, minlength=len(self) * width).reshape(-1, width)

    def select(self, variables: Sequence[str], static: Sequence[str] | None = None) -> Self:
        """These variables, and static features if given, by name and in this order.

        A long table has no trace of a variable that nobody measured, so one that is absent here
        is missing throughout. It is an error if all are absent.
        """
        panel = self if static is None else self.select_static(static)
        variables = names.distinct(variables, "variables")
        if variables == self.variables:
            return panel
        columns = names.positions(variables, self.variables)
        if np.all(columns < 0):
            raise ValueError(
                f"the panel has none of the variables {names.preview(variables)}; "
                f"it has {names.preview(self.variables)}"
            )
        panel = panel.compact()
        return replace(panel, _cells=panel._cells.select(columns), variables=variables)

    def map_values(self, function: CellFunction) -> Self:
        """A copy whose values are ``function(values, columns)``, say ``values - mean[columns]``.

        ``columns`` holds each value's variable and broadcasts against ``values``. The function
        must keep NaN and leave its arguments unchanged. Windows stay views, and gaps stay unstored.
        """
        panel = self.compact()
        return replace(panel, _cells=panel._cells.map(function))

    def with_values(self, values: Array, variables: Sequence[str] | None = None) -> Self:
        """A copy with the same rows and times, holding ``values`` shaped like ``self.values``.

        Give ``variables`` where the columns are other ones.
        """
        variables = self.variables if variables is None else names.distinct(variables, "variables")
        table = arrays.as_values(values, "values")
        shape = int(self.lengths.sum()), len(variables)
        if table.shape != shape:
            raise ValueError(f"values must have shape {shape}, not {table.shape}")
        arrays.refuse_infinite(table, "values")
        return self.with_cells(DenseCells(table), variables)

    def with_cells(self, cells: Cells, variables: Sequence[str]) -> Self:
        """As :meth:`with_values`, from stored ``cells`` of these ``variables``, a line a step."""
        firsts = offsets_of(self.lengths)[:-1]
        return replace(
            self, _times=self.times, _cells=cells, _firsts=firsts, variables=tuple(variables)
        )

    def bin(
        self,
        step: float | clock.Duration,
        how: Literal["mean", "last", "sum"] = "mean",
        keep_empty: bool = False,
    ) -> Self:
        """Merges each row's steps into bins, counted from the row's first step.

        Args:
            step: The length of a bin, such as ``"4h"``. For datetimes a number is seconds.
            how: Whether a bin holds each variable's ``"mean"``, ``"last"`` value or ``"sum"``.
            keep_empty: Keeps the bins without a step, which makes a regular grid.

        Returns:
            A new Panel. A bin has the time of its start; ``until`` and ``at`` take it only once
            it has ended.

        Example:
            >>> hourly = panel.bin("1h", keep_empty=True)
        """
        if how not in ("mean", "last", "sum"):
            raise ValueError(f"how must be 'mean', 'last' or 'sum', not {how!r}")
        span = clock.duration_ticks(step, self._times, "step")
        elapsed = self._elapsed_ticks()
        if elapsed.dtype.kind == "u" and span == int(span):
            span = int(span)
            bins = np.minimum(elapsed // span, 2**62).astype(np.int64)
        else:  # the nudge keeps 0.3 in bin 3 of 0.1, wherever the clock's origin lies
            nudge = 1e-9 + 4 * np.spacing(np.abs(self.times, dtype=float)) / span
            bins = np.floor(elapsed / span + nudge).astype(np.int64)
        rows = np.repeat(np.arange(len(self)), self.lengths)
        if keep_empty:
            lengths = np.zeros(len(self), np.int64)
            np.maximum.at(lengths, rows, bins + 1)
            if lengths.sum(dtype=float) > max(MAX_GRID_STEPS, len(rows)):
                raise ValueError(
                    f"step={step!r} makes over {MAX_GRID_STEPS:,} bins; give a longer one"
                )
            targets = offsets_of(lengths)[rows] + bins
            bins = ranges(np.zeros_like(lengths), lengths)
        else:
            fresh = run_starts(rows, bins)
            targets, bins = np.cumsum(fresh) - 1, bins[fresh]
            lengths = np.bincount(rows[fresh], minlength=len(self))
        times = np.repeat(clock.ticks(self.starts), lengths) + bins * span

        places, columns, values = self._cells.observed(self.stored_steps())
        width = len(self.variables)
        merged = merge_repeats(targets[places], columns, values, width, how)
        return replace(
            self,
            _times=times.view(self._times.dtype) if self.has_datetimes else times,
            _cells=from_observed(*merged, len(times), width),
            _firsts=offsets_of(lengths)[:-1],
            lengths=lengths,
            # An earlier bin that straddles the end of a new one completes it later.
            bin_ticks=span + (self.bin_ticks if self.bin_ticks and span % self.bin_ticks else 0),
        )

    def join(self, other: Sequences, how: Literal["outer", "left"] = "outer") -> "Panel":
        """Adds the variables and static features of another Panel, or the codes of Visits, by id.

        Args:
            other: Whole series on the same clock. Each code of Visits becomes a variable that
                is 1 where the code occurs, named ``CODE:occurred`` if its own name is taken.
            how: ``"outer"`` also keeps the series that only ``other`` has, after this Panel's own.
                ``"left"`` leaves those out.

        Returns:
            A Panel whose steps are those of both; steps at the same time become one.

        Example:
            >>> events = labs.join(diagnoses)
        """
        return Panel.of_series(**joining.joined(self, other, how))

    def to_frame(self, long: bool = False) -> pd.DataFrame:
        """A table of ``id``, ``time``, the variables and the static features, a step to a row.

        With ``long``, a row is one observed value: ``id``, ``time``, ``variable``, ``value``.
        """
        steps, groups = self.stored_steps(), np.repeat(self.groups, self.lengths)
        if long:
            places, columns, values = self._cells.observed(steps)
            steps, groups = steps[places], groups[places]
            variable = pd.Categorical.from_codes(columns, self.variables)
            body = pd.DataFrame({"variable": variable, "value": values})
        else:
            body = pd.DataFrame(self._cells.dense(steps), columns=self.variables)
        times = clock.with_zone(self._times[steps], self.timezone)
        keys = pd.DataFrame({"id": self._ids[groups], "time": times})
        static = pd.DataFrame(self._static[groups], columns=self.static_names)
        return pd.concat([keys, body, static], axis=1)


def _column_names(
    given: Sequence[str] | None, width: int, argument: str, prefix: str
) -> tuple[str, ...]:
    if given is None:
        return tuple(f"{prefix}{column}" for column in range(width))
    labels = names.distinct(given, argument)
    if len(labels) != width:
        raise ValueError(
            f"{prefix} has {width} columns, but there are {len(labels)} {argument}: "
            f"{names.preview(labels)}"
        )
    return labels


def as_panel(x: SeriesData, variables: Sequence[str] | None = None) -> Panel:
    """``x`` as a Panel with these variables: a Panel's are matched by name, an array's by place."""
    if isinstance(x, Panel):
        return x if variables is None else x.select(variables)
    if isinstance(x, Sequences) or hasattr(x, "columns"):
        raise TypeError(
            f"expected a Panel or an [N, T, D] array, not {type(x).__name__}; "
            "read a table of measurements with pytsm.read_panel"
        )
    return Panel.from_array(x, variables=variables)
