"""Turns a source into batches of numbered rows, for all the readers of series."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pytsm.data import names
from pytsm.data.assembly import Assembly
from pytsm.data.reading import text
from pytsm.data.reading.cohort import NO_ID, Cohort
from pytsm.data.reading.cursor import Cursor
from pytsm.data.reading.dates import Times
from pytsm.data.reading.ids import grown
from pytsm.data.reading.options import Spelling
from pytsm.data.reading.sources import Source, open_tables
from pytsm.data.reading.static import StaticColumn, static_columns
from pytsm.data.reading.table import Table
from pytsm.data.reading.units import UNIT_COLUMNS, UnitCheck, Units, UnitSplit, unit_column
from pytsm.data.reading.variables import Variables
from pytsm.data.sequences import new_numbering


class NumberedRows(NamedTuple):
    series: np.ndarray
    times: np.ndarray
    values: np.ndarray  # [rows, variables] of a wide table, [rows] of a long one
    slots: np.ndarray | None  # a long table's variables

    def take(self, rows: np.ndarray) -> "NumberedRows":
        slots = None if self.slots is None else self.slots[rows]
        return NumberedRows(self.series[rows], self.times[rows], self.values[rows], slots)

    def add_to(self, assembly: Assembly) -> None:
        if self.slots is None:
            assembly.add_rows(self.series, self.times, self.values)
        else:
            assembly.add_cells(self.series, self.times, self.slots, self.values)


class RowReader:
    """Reads a wide table (``columns``), a long one (``variable`` and ``value``), or codes.

    Codes are a ``variable`` without a ``value``. What is common to all rows is known once they
    have been read: the ids, the variables, the kind of time and the static features.
    The arguments are those of ``read_panel``.
    """

    def __init__(
        self,
        source: Source,
        id: str | None,
        time: str | Sequence[str] | None,
        variable: str | None = None,
        value: str | None = None,
        columns: Sequence[str] | None = None,
        *,
        static: Sequence[str] | Source | None = None,
        categorical: Sequence[str] = (),
        ids: Iterable[object] | None = None,
        origin: pd.Series | None = None,
        occurrences: bool | None = None,
        units: Units | None = None,
        **spelling: Any,
    ) -> None:
        self.spelling = Spelling(**spelling)
        self.id = (id or "id") if self.spelling.file_ids else id
        self.time = () if time is None else names.distinct(time, "time")
        self._cohort = Cohort(self.id, ids, origin)
        self._categorical = names.distinct(categorical, "categorical")
        self._static_source = None if _names_columns(static) else static
        self.static_names: tuple[str, ...] = ()
        self._static: list[StaticColumn] = []
        if self._static_source is None:
            self.static_names = names.distinct(static or (), "static")
            self._static = static_columns(self.static_names, self._categorical)

        keys = [name for name in (self.id, *self.time, variable, value) if name is not None]
        columns = None if columns is None else names.distinct(columns, "columns")
        wide = columns if variable is None and columns else ()
        self.tables = open_tables(source, [*keys, *wide], self.spelling, self.id)
        if variable is None and columns is None:
            columns = self._other_columns([*keys, *self.static_names])
            if {"variable", "value"} <= set(map(names.fold, columns)):
                variable, value, columns = "variable", "value", None
        if columns is not None and not columns:
            raise ValueError(f"{self.tables[0].name} has no column of values to read")
        if variable is not None and not self.time:
            raise ValueError("a long table needs time=, to tell which rows make one step")
        if variable is None and occurrences:
            raise ValueError("occurrences= is for a long table; name its variable= and value=")
        self.variable, self.value, self._occurrences = variable, value, occurrences
        if variable is None:
            self.value_columns = list(columns or ())
        else:
            self.value_columns = [value] if value else []
        self._variables = Variables(None if variable is None else columns, occurrences)
        for table in self.tables:
            places = table.find([*keys, *self.static_names, *wide])
            if len(set(places)) < len(places):
                twice = table.header[max(places, key=places.count)]
                raise ValueError(f"the column {twice!r} is given two roles; name it once")
        self._unit_columns = self._find_unit_columns(units)
        self._unit_check = UnitCheck() if units is None else None
        self._unit_split = UnitSplit(columns or ()) if units == "split" else None

        self._first_times: Times | None = None
        self.time_type: np.dtype | None = None
        self.zone: str | None = None
        self.times_of_day = True  # until a time shows that it is no reading of a clock

    def _other_columns(self, used: Sequence[str]) -> tuple[str, ...]:
        """In order of appearance; each file must have them all."""
        found: list[str] = []
        for table in self.tables:
            fresh = table.other_columns(used)
            places = names.positions(fresh, found)
            found += [name for name, place in zip(fresh, places, strict=True) if place < 0]
        return tuple(dict.fromkeys(found))

    def _find_unit_columns(self, units: Units | None) -> dict[Table, str]:
        if units not in (None, "split", "ignore"):
            raise ValueError(f"units must be 'split' or 'ignore', not {units!r}")
        found: dict[Table, str] = {}
        if units == "ignore":
            return found
        keys = [name for name in (self.id, *self.time, self.variable, self.value) if name]
        for table in self.tables:
            if self.value and (column := unit_column(table, [*keys, *self.static_names])):
                found[table] = column
                if units is None:  # to compare units, the file's encoding need not be known
                    table.undecoded.add(column)
            elif units == "split":
                raise ValueError(
                    f"units='split' needs a long table with one of the columns "
                    f"{names.preview(UNIT_COLUMNS)}, and {table.name} is not one"
                )
        return found

    @property
    def keys(self) -> list[str]:
        """The columns of ids and of variables."""
        return [name for name in (self.id, self.variable) if name is not None]

    def read(
        self, rows: int | None = None, also: Sequence[str] = ()
    ) -> Iterator[tuple[Cursor, NumberedRows, np.ndarray]]:
        """Each batch's cursor, its rows that make steps, and the mask that picked them.

        The cursor ``also`` holds those columns.
        """
        counter = _StepCounter()
        for cursor in self._cursors(self.value_columns, self.time, rows, also):
            series = self._series(cursor)
            if self.variable is None:
                batch, kept = self._wide(cursor, series, counter)
            else:
                batch, kept = self._long(cursor, series)
            yield cursor, batch if kept.all() else batch.take(kept), kept

    def survey(self, rows: int) -> tuple[np.ndarray, int]:
        """Finds the ids and variables. Gives each series' last row, and the number of rows."""
        last, total = np.empty(0, np.int64), 0
        # Only with occurrences do the variables depend on the values and times.
        values = self.value_columns if self._occurrences else []
        time = self.time if self._occurrences else ()
        for cursor in self._cursors(values, time, rows):
            series = self._series(cursor)
            if self._occurrences:
                self._long(cursor, series)
            elif self.variable is not None:
                self._codes(cursor)
            last = grown(last, len(self._cohort), 0)
            np.maximum.at(last, series[series >= 0], total + np.flatnonzero(series >= 0))
            total += cursor.size
        return last[: len(self._cohort)], total

    def _cursors(
        self, values: list[str], time: Sequence[str], rows: int | None, also: Sequence[str] = ()
    ) -> Iterator[Cursor]:
        numbers = [*values, *self.static_names]
        for table in self.tables:
            texts = [*self.keys, *also]
            if table in self._unit_columns:
                texts.append(self._unit_columns[table])
            yield from Cursor(table, self.spelling, texts, numbers, time, rows)

    def _series(self, cursor: Cursor) -> np.ndarray:
        """Each row's series. Notes the row's static features."""
        series = self._cohort.series(cursor)
        for column in self._static:
            column.add(cursor, series)
        return series

    def _wide(
        self, cursor: Cursor, series: np.ndarray, counter: "_StepCounter"
    ) -> tuple[NumberedRows, np.ndarray]:
        try:
            values = cursor.numbers(self.value_columns)
        except ValueError as error:
            raise ValueError(
                f"{error}. If that column is no variable, name the variables in columns=, or a "
                "long table's variable= and value=, or a date and a clock time in time=[...]"
            ) from None
        times = cursor.times() if self.time else counter.next_steps(series)
        kept = times.known & (series >= 0)
        has_data = np.zeros_like(kept)  # only matters for the rows that are left out
        has_data[~kept] = np.isfinite(values[~kept]).any(axis=1)
        self._require_keys(cursor, series, times, has_data)
        return NumberedRows(series, self._on_our_clock(cursor, times, kept), values, None), kept

    def _long(self, cursor: Cursor, series: np.ndarray) -> tuple[NumberedRows, np.ndarray]:
        assert self.variable is not None
        codes = self._codes(cursor)
        coded, times = codes >= 0, cursor.times()
        if self.value is None:
            values = np.full(cursor.size, np.nan, np.float32)
        else:
            values = cursor.numbers([self.value], ~coded if self._variables.chosen else None)[:, 0]
        has_value = np.isfinite(values)
        cursor.require(self.variable, has_value & ~coded)
        has_data = coded if self._occurrences else has_value & coded
        self._require_keys(cursor, series, times, has_data)
        slots = self._variables.slots(codes, has_value, coded & times.known)
        kept = times.known & (series >= 0)
        if self.value is not None:  # without values, a row without a code is an empty visit
            kept &= has_data
        if self._unit_check and (column := self._unit_columns.get(cursor.table)):
            self._unit_check.add(cursor, column, self.variable, codes, kept & has_value)
        if self._occurrences:
            values = np.where(has_data & ~has_value, np.float32(1), values)
        return NumberedRows(series, self._on_our_clock(cursor, times, kept), values, slots), kept

    def _codes(self, cursor: Cursor) -> np.ndarray:
        assert self.variable is not None
        absent = text.ABSENT if self.value else [*text.UNKNOWN, *map(str, self.spelling.missing)]
        codes, places = cursor.distinct(self.variable, absent)
        if not self._occurrences:  # the diagnoses 250 and 250.0 differ
            codes = text.without_point_zero(codes)
        if self._unit_split:
            column = self._unit_columns[cursor.table]
            codes, places = self._unit_split.apply(cursor, column, codes, places)
        return self._variables.number(codes)[places]

    def _require_keys(
        self, cursor: Cursor, series: np.ndarray, times: Times, has_data: np.ndarray
    ) -> None:
        if self.id is not None:
            cursor.require(self.id, has_data & (series == NO_ID))
        if not times.known.all():
            self.take_timeless(cursor, series, ~times.known & (series != NO_ID), has_data)

    def take_timeless(
        self, cursor: Cursor, series: np.ndarray, rows: np.ndarray, has_data: np.ndarray
    ) -> None:
        """Deals with a batch's ``rows`` that have an id and no time."""
        cursor.require(self.time[0], rows & has_data & (series >= 0))

    def _on_our_clock(self, cursor: Cursor, times: Times, kept: np.ndarray) -> np.ndarray:
        """The times as the result holds them. Notes their kind, which all batches must share."""
        if not times.known.any():
            return times.values
        self._first_times = self._first_times or times
        if not times.is_like(self._first_times):
            raise cursor.error(
                int(times.known.argmax()),
                self.time[0],
                "the time is of another kind than those before it; use only numbers or only dates, "
                "and pass timezone= if only some dates have a UTC offset",
            )
        self.times_of_day &= times.of_day and not np.any(times.values[kept].astype("m8[D]"))
        times = self._cohort.since_origin(cursor, times, kept)
        if self.time_type is None:
            self.time_type, self.zone = times.values.dtype, times.zone
        self.time_type = np.result_type(self.time_type, times.values.dtype)
        return times.values

    def refuse_lost_codes(self) -> None:
        self._variables.refuse_lost_codes(self.tables[0].name)

    def ids(self) -> np.ndarray:
        if not len(self._cohort):
            raise ValueError(f"{self.tables[0].name} has no rows of data")
        return self._cohort.ids(has_times=bool(self.time))

    def variables(self) -> tuple[tuple[str, ...], np.ndarray]:
        """Their names, and the place among them of each slot or column that ``read`` gave."""
        if self.variable is None:
            return tuple(self.value_columns), np.arange(len(self.value_columns))
        variables, places = self._variables.finish()
        if self.value and not variables:
            raise ValueError(f"{self.tables[0].name} has no measurements")
        return variables, places

    def occurrence_names(self) -> frozenset[str]:
        if not self._occurrences:
            return frozenset()
        variables, places = self.variables()
        occurrences = places[1::2]  # the odd slots; see Variables
        return frozenset(variables[place] for place in occurrences if place >= 0)

    def static_features(self) -> tuple[np.ndarray, tuple[str, ...]]:
        """[series, features] in full precision, and the features' names."""
        count = len(self._cohort)
        columns = self._static if self._static_source is None else self._read_static_table()
        parts = [column.finish(count) for column in columns]
        values = np.hstack([np.empty((count, 0), np.float32), *(values for values, _ in parts)])
        return values, names.distinct([label for _, labels in parts for label in labels], "static")

    def series_fields(self) -> dict[str, Any]:
        """What a Panel or Visits holds about its series, beside their ids."""
        values, labels = self.static_features()
        numbering = new_numbering(self.id, len(values))
        return {
            "_static": values.astype(np.float32),
            "static_names": labels,
            "numbering": numbering,
        }

    def _read_static_table(self) -> list[StaticColumn]:
        if self.id is None:
            raise ValueError("a table of static features needs id=, to match its rows")
        spelling = self.spelling.for_another_table()
        tables = open_tables(self._static_source, [self.id], spelling)
        features = tables[0].other_columns([self.id])
        columns = static_columns(features, self._categorical)
        found = np.zeros(len(self._cohort) + 1, bool)  # the last is for the series -1
        for table in tables:
            for cursor in Cursor(table, spelling, [self.id], features):
                keys, places = cursor.ids(self.id)
                series = self._cohort.find(keys)[places]
                found[series] = True
                for column in columns:
                    column.add(cursor, series)
        if not found[:-1].all():
            raise ValueError(
                f"static has no row for the id {names.preview(self.ids()[~found[:-1]])}; "
                "add one, with empty cells for what is unknown, and check the ids' leading zeros"
            )
        return columns


class _StepCounter:
    """Without a column of times, a series' rows are its steps 0, 1, 2 and so on."""

    def __init__(self) -> None:
        self._seen = np.empty(0, np.int64)

    def next_steps(self, series: np.ndarray) -> Times:
        owners = np.maximum(series, -1) + 1  # 0 takes the rows of no series
        self._seen = grown(self._seen, owners.max() + 1, 0)
        steps = self._seen[owners] + pd.Series(owners).groupby(owners).cumcount().to_numpy()
        np.maximum.at(self._seen, owners, steps + 1)
        return Times(steps, np.ones(len(series), bool))


def _names_columns(static: object) -> bool:
    """Whether ``static`` names columns of the source, and is not a table of its own."""
    if isinstance(static, str):
        return not Path(static).expanduser().exists() and not set(static) & {".", "*", os.sep}
    return static is None or isinstance(static, list | tuple)
