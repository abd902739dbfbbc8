"""Turns a source into batches of numbered rows, for all the readers."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from pytsm.data import names
from pytsm.data.assembly import Assembly
from pytsm.data.reading import text
from pytsm.data.reading.cursor import Cursor
from pytsm.data.reading.dates import Times
from pytsm.data.reading.ids import Numbering, grown, id_array, is_typed_text
from pytsm.data.reading.sources import open_tables
from pytsm.data.reading.static import StaticColumn, static_columns
from pytsm.data.reading.table import Table
from pytsm.data.reading.text import Format
from pytsm.data.sequences import new_numbering


class Rows(NamedTuple):
    series: np.ndarray
    times: np.ndarray
    values: np.ndarray  # [rows, variables] of a wide table, [rows] of a long one
    columns: np.ndarray | None  # a long table's variables

    def take(self, rows: np.ndarray) -> "Rows":
        columns = None if self.columns is None else self.columns[rows]
        return Rows(self.series[rows], self.times[rows], self.values[rows], columns)

    def add_to(self, assembly: Assembly) -> None:
        if self.columns is None:
            assembly.add_rows(self.series, self.times, self.values)
        else:
            assembly.add_cells(self.series, self.times, self.columns, self.values)


class RowReader:
    """Reads a wide table (``columns``), a long one (``variable`` and ``value``), or codes.

    Codes are a ``variable`` without a ``value``. What is common to all rows is known once they
    have been read: the ids, the variables, the kind of time and the static features.
    """

    def __init__(
        self,
        source: Any,
        id: str | None,
        time: str | None,
        variable: str | None,
        value: str | None,
        columns: Sequence[str] | None,
        static: Any,
        categorical: Sequence[str],
        format: Format,
    ) -> None:
        self._id, self.time, self._format = id, time, format
        self._categorical = names.distinct(categorical, "categorical")
        self._static_source = None if _names_columns(static) else static
        self._static_names = (
            names.distinct(static or (), "static") if _names_columns(static) else ()
        )
        self._static = (
            [] if self._static_source is not None else self._collectors(self._static_names)
        )
        keys = [name for name in (id, time, variable, value) if name is not None]
        columns = None if columns is None else names.distinct(columns, "columns")
        wide = columns if variable is None and columns else ()
        self.tables = open_tables(source, [*keys, *wide], format.encoding)
        if variable is None and columns is None:
            columns = self._other_columns([*keys, *self._static_names])
            if sorted(map(names.fold, columns)) == ["value", "variable"]:
                variable, value, columns = "variable", "value", None
        if columns is not None and not columns:
            raise ValueError(f"{self.tables[0].name} has no column of values to read")
        if variable is not None and time is None:
            raise ValueError("a long table needs time=, to tell which rows make one step")
        self._variable, self._value, self._columns = variable, value, columns
        self._values = [value] if value else [] if variable else list(columns or ())
        for table in self.tables:
            places = table.find([*keys, *self._static_names, *wide])
            if len(set(places)) < len(places):
                twice = table.header[max(places, key=places.count)]
                raise ValueError(f"the column {twice!r} is given two roles; name it once")

        self.series, self._variables = Numbering(), Numbering()
        self._variables.add(pa.array(columns or (), pa.string()))
        self._text_ids = False
        self._rows_seen = np.empty(0, np.int64)
        self.time_type: np.dtype | None = None
        self.zone: str | None = None

    def _collectors(self, columns: Sequence[str]) -> list[StaticColumn]:
        return static_columns(columns, self._categorical)

    def _other_columns(self, used: Sequence[str]) -> tuple[str, ...]:
        """In order of appearance; each file must have them all."""
        found: dict[str, str] = {}
        for table in self.tables:
            taken = {table.header[place].strip() for place in table.find(used)}
            fresh = [name for name in table.named_columns() if name not in taken]
            places = names.positions(fresh, list(found))
            found |= {name: name for name, place in zip(fresh, places, strict=True) if place < 0}
        return tuple(found)

    @property
    def width(self) -> int:
        """The values in a row."""
        return max(len(self._values), 1)

    def read(self, rows: int | None = None) -> Iterator[tuple[Cursor, Rows, np.ndarray]]:
        """Each batch's cursor, its rows that make steps, and the mask that picked them."""
        self._rows_seen = np.empty(0, np.int64)
        for cursor in self._cursors(self._values, self.time, rows):
            series = self._keys(cursor)
            columns = None if self._variable is None else self._number_variables(cursor)
            if self._variable is None:
                values = cursor.numbers(self._values)
                has_data = None
            elif self._value is None:
                assert columns is not None
                has_data = columns >= 0
                values = np.where(has_data, np.float32(1), np.float32("nan"))
            else:
                assert columns is not None
                unwanted = columns < 0 if self._columns else None
                values = cursor.numbers(self._values, unwanted)[:, 0]
                has_data = values == values
                self._require(cursor, self._variable, has_data & (columns < 0))
            times = self._count(cursor, series) if self.time is None else cursor.times(self.time)
            if has_data is None:  # a wide row's values matter only if it lacks an id or a time
                has_data = (series < 0) | ~times.known
                has_data[has_data] = ~np.isnan(values[has_data]).all(axis=1)
            self._require(cursor, self._id, has_data & (series < 0))
            self._require(cursor, self.time, has_data & ~times.known)
            kept = has_data if self._value else times.known & (series >= 0)
            batch = Rows(series, times.values, values, columns)
            if kept.any():
                self._note_kind(cursor, times)
            yield cursor, batch if kept.all() else batch.take(kept), kept

    def survey(self, rows: int) -> tuple[np.ndarray, int]:
        """Reads all but times and values. Gives each series' last row, and the number of rows."""
        last, total = np.empty(0, np.int64), 0
        for cursor in self._cursors([], None, rows):
            series = self._keys(cursor)
            if self._variable is not None:
                self._number_variables(cursor)
            last = grown(last, len(self.series), 0)
            np.maximum.at(last, series[series >= 0], total + np.flatnonzero(series >= 0))
            total += cursor.size
        return last[: len(self.series)], total

    def _cursors(self, values: list[str], time: str | None, rows: int | None) -> Iterator[Cursor]:
        keys = [name for name in (self._id, self._variable) if name is not None]
        for table in self.tables:
            yield from Cursor(table, self._format, keys, [*values, *self._static_names], time, rows)

    def _keys(self, cursor: Cursor) -> np.ndarray:
        """Each row's series, or -1. Notes the row's static features."""
        if self._id is None:
            series = np.repeat(self.series.add(pa.array(["0"])), cursor.size)
        else:
            self._text_ids |= is_typed_text(cursor.table, cursor[self._id])
            keys, places = cursor.keys(self._id, text.ABSENT)
            series = self.series.add(keys)[places]
        for column in self._static:
            column.add(cursor, series)
        return series

    def _number_variables(self, cursor: Cursor) -> np.ndarray:
        assert self._variable is not None
        absent = text.ABSENT if self._value else [*text.UNKNOWN, *map(str, self._format.missing)]
        keys, places = cursor.keys(self._variable, absent)
        return (self._variables.find if self._columns else self._variables.add)(keys)[places]

    def _count(self, cursor: Cursor, series: np.ndarray) -> Times:
        """Without a column of times, a series' rows are its steps 0, 1, 2 and so on."""
        self._rows_seen = seen = grown(self._rows_seen, len(self.series) + 1, 0)
        counts = seen[series + 1] + pd.Series(series).groupby(series).cumcount().to_numpy()
        np.maximum.at(seen, series + 1, counts + 1)
        return Times(counts, np.ones(cursor.size, bool), None)

    def _require(self, cursor: Cursor, column: str | None, lacking: np.ndarray) -> None:
        if column is not None and lacking.any():
            problem = "is missing, though the row holds data; fill it in or remove the row"
            raise cursor.error(int(lacking.argmax()), column, f"the cell {problem}")

    def _note_kind(self, cursor: Cursor, times: Times) -> None:
        kind = times.values.dtype
        if self.time_type is None:
            self.time_type, self.zone = kind, times.zone
        elif {kind.kind, self.time_type.kind} == {"i", "f"}:
            self.time_type = np.dtype(float)
        elif kind != self.time_type or (times.zone is None) != (self.zone is None):
            raise cursor.error(
                int(times.known.argmax()),
                str(self.time),
                "the time is of another kind than those before it; use only numbers or only dates, "
                "and pass timezone= if only some dates have a UTC offset",
            )

    def ids(self) -> np.ndarray:
        if not len(self.series):
            raise ValueError(f"{self.tables[0].name} has no rows of data")
        return id_array(pa.array(self.series.keys()), self._text_ids)

    def variables(self) -> tuple[tuple[str, ...], np.ndarray]:
        """Their names, and the place among them of each number that ``read`` gave."""
        if self._columns:
            return self._columns, np.arange(len(self._columns))
        if self._value and not len(self._variables):
            raise ValueError(f"{self.tables[0].name} has no measurements")
        return self._variables.sorted()

    def series_fields(self) -> dict[str, Any]:
        """What a Panel or Visits holds about its series, beside their ids."""
        count = len(self.series)
        columns = self._static if self._static_source is None else self._read_static_table()
        parts = [column.finish(count) for column in columns]
        values = np.hstack([np.empty((count, 0), np.float32), *(values for values, _ in parts)])
        labels = names.distinct([label for _, labels in parts for label in labels], "static")
        return {
            "_static": values,
            "static_names": labels,
            "numbering": new_numbering(self._id, count),
        }

    def _read_static_table(self) -> list[StaticColumn]:
        if self._id is None:
            raise ValueError("a table of static features needs id=, to match its rows")
        tables: list[Table] = open_tables(self._static_source, [self._id], self._format.encoding)
        key = tables[0].header[tables[0].find([self._id])[0]].strip()
        features = [name for name in tables[0].named_columns() if name != key]
        columns, found = self._collectors(features), np.zeros(len(self.series) + 1, bool)
        for table in tables:
            for cursor in Cursor(table, self._format, [self._id], features):
                keys, places = cursor.keys(self._id, text.ABSENT)
                series = self.series.find(keys)[places]
                found[series] = True
                for column in columns:
                    column.add(cursor, series)
        if not found[:-1].all():
            raise ValueError(
                f"static has no row for the id {names.preview(self.ids()[~found[:-1]])}; "
                "add one, with empty cells for what is unknown, and check the ids' leading zeros"
            )
        return columns


def _names_columns(static: Any) -> bool:
    """Whether ``static`` names columns of the source, and is not a table of its own."""
    if isinstance(static, str):
        return not Path(static).expanduser().exists() and not set(static) & {".", "*", os.sep}
    return static is None or isinstance(static, list | tuple)
