"""Walks through a table's batches, parses their cells, and says where a bad one stands."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pytsm.data.reading import text
from pytsm.data.reading.dates import TimeParser, Times
from pytsm.data.reading.numbers import NumberParser
from pytsm.data.reading.options import Spelling
from pytsm.data.reading.table import Columns, Table
from pytsm.data.reading.text import BadCell

BATCH_CELLS = 3 << 16


class Cursor:
    """Iterating moves to each batch in turn; the methods read columns of the current one."""

    def __init__(
        self,
        table: Table,
        spelling: Spelling,
        keys: Sequence[str],
        values: Sequence[str],
        time: Sequence[str] = (),
        rows: int | None = None,
    ) -> None:
        """``keys`` are text, so their dots and commas say nothing of the decimal mark."""
        self.table, self.spelling, self._time = table, spelling, time
        self._names = list(dict.fromkeys([*keys, *time, *values])) or table.named_columns()[:1]
        self._rows = rows or max(BATCH_CELLS // len(self._names), 512)
        self._batch: dict[str, pa.Array] = {}
        numerals = partial(self._scan, [*values, *time])
        self.parser = NumberParser(spelling, table.separator, numerals)
        # missing=[0] speaks of values: a time of 0 is still a time.
        for_times = replace(spelling, missing=(), bounds=False)
        numbers = NumberParser(for_times, table.separator, numerals)
        self._times = TimeParser(spelling, numbers, partial(self._scan, time))
        self.first = self.size = 0

    def __iter__(self) -> Iterator["Cursor"]:
        for columns in _read_ahead(self.table.batches(self._names, self._rows)):
            self.first, self.size = self.first + self.size, len(columns[0])
            self._batch = dict(zip(self._names, columns, strict=True))
            yield self

    def __getitem__(self, name: str) -> pa.Array:
        return self._batch[name]

    def _scan(self, columns: Sequence[str]) -> Iterator[pa.Array]:
        for batch in self.table.batches(columns, self._rows):
            yield from batch

    def error(self, row: int, column: str, problem: str) -> ValueError:
        return ValueError(f"{self.table.where(self.first + row)}, column {column!r}: {problem}")

    @contextmanager
    def blaming(self, *columns: str, places: np.ndarray | None = None) -> Iterator[None]:
        """Turns a BadCell into an error that names its file, line and column.

        Its place is in the columns end to end, or with ``places`` among a column's distinct cells.
        """
        try:
            yield
        except BadCell as bad:
            place = bad.place if places is None else int(np.argmax(places == bad.place))
            column, row = divmod(place, self.size)
            raise self.error(row, columns[column], str(bad)) from None

    def require(self, column: str, lacking: np.ndarray) -> None:
        """Refuses rows that hold data but lack this cell, unless the caller has them skipped."""
        if not self.spelling.skip_incomplete and lacking.any():
            problem = (
                "the cell is missing, though the row holds data; fill it in, "
                "or pass skip_incomplete=True to leave out such rows"
            )
            raise self.error(int(lacking.argmax()), column, problem)

    def numbers(self, columns: Sequence[str], ignored: np.ndarray | None = None) -> np.ndarray:
        """float32 [rows, columns]. Rows under the mask ``ignored`` are NaN, whatever they hold."""
        table = np.empty((len(columns), self.size), np.float32)
        cells = [text.plain(self[name]) for name in columns]
        if ignored is not None:
            cells = [text.without(column, ignored) for column in cells]
        kinds: dict[pa.DataType, list[int]] = {}
        for place, column in enumerate(cells):
            kinds.setdefault(column.type, []).append(place)
        for places in kinds.values():  # one call for all columns of a type: there may be thousands
            with self.blaming(*(columns[place] for place in places)):
                joined = pa.concat_arrays([cells[place] for place in places])
                table[places] = self.parser.strict(joined).reshape(len(places), -1)
        return np.ascontiguousarray(table.T)

    def blank_rows(self) -> np.ndarray:
        return ~np.any([text.present(cells) for cells in self._batch.values()], axis=0)

    def times(self) -> Times:
        """Several columns, such as a date and a clock time, are joined by spaces."""
        with self.blaming(self._time[0]):
            if len(self._time) == 1:
                return self._times(self[self._time[0]])
            parts = [_part_of_a_time(self[name]) for name in self._time]
            return self._times(pc.binary_join_element_wise(*parts, " "))

    def distinct(self, column: str, absent: Sequence[str]) -> tuple[pa.Array, np.ndarray]:
        """The column's distinct cells as text, and each row's place among them."""
        with self.blaming(column):
            cells, places = text.distinct(self[column])
            return text.as_text(cells, absent), places

    def ids(self, column: str) -> tuple[pa.Array, np.ndarray]:
        """Like ``distinct``, for a column of ids."""
        ids, places = self.distinct(column, text.ABSENT)
        with self.blaming(column, places=places):
            return _tidy_ids(ids), places

    def each_id(self, column: str) -> pa.Array:
        """Each row's id, for a table that seldom repeats one."""
        with self.blaming(column):
            return _tidy_ids(text.as_text(self[column], text.ABSENT))


def _tidy_ids(ids: pa.Array) -> pa.Array:
    if text.holds(ids, "+"):
        problem = "has lost the last digits of an id; save the ids again, as text"
        text.refuse_any(text.matches(ids, r"\d\.\d+[eE]\+[1-9]\d"), ids, problem)
    return text.without_point_zero(ids)


def _part_of_a_time(cells: pa.Array) -> pa.Array:
    if pa.types.is_timestamp(cells.type):  # pandas holds a date as its midnight
        cells = cells.cast(pa.date32())
    elif pa.types.is_duration(cells.type):
        cells = cells.cast(pa.duration("ns")).cast(pa.int64()).cast(pa.time64("ns"))
    return text.as_text(cells, text.UNKNOWN)


def _read_ahead(batches: Iterator[Columns]) -> Iterator[Columns]:
    """Arrow decodes the next batch on another core while this one is parsed."""
    with ThreadPoolExecutor(1) as pool:
        coming: Future[Columns] = pool.submit(next, batches, [])
        while columns := coming.result():
            coming = pool.submit(next, batches, [])
            yield columns
        pool.submit(pa.default_memory_pool().release_unused)
    pa.default_memory_pool().release_unused()
