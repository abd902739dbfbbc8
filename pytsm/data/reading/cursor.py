"""Walks through a table's batches, parses their cells, and says where a bad one stands."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pytsm.data.reading import text
from pytsm.data.reading.dates import TimeParser, Times
from pytsm.data.reading.numbers import INFINITE, NumberParser
from pytsm.data.reading.table import Columns, Table
from pytsm.data.reading.text import BadCell, Format

BATCH_CELLS = 3 << 16


class Cursor:
    """Iterating moves to each batch in turn; the methods read columns of the current one."""

    def __init__(
        self,
        table: Table,
        format: Format,
        keys: Sequence[str],
        values: Sequence[str],
        time: str | None = None,
        rows: int | None = None,
    ) -> None:
        """``keys`` are text, so their dots and commas say nothing of the decimal mark."""
        times = [] if time is None else [time]
        self.table, self._format = table, format
        self._names = list(dict.fromkeys([*keys, *times, *values])) or table.named_columns()[:1]
        self._rows = rows or max(BATCH_CELLS // len(self._names), 512)
        self._batch: dict[str, pa.Array] = {}
        numerals = partial(self._scan, [*values, *times])
        self.parser = NumberParser(format, table.separator, numerals)
        # missing=[0] speaks of values: a time of 0 is still a time.
        for_times = NumberParser(replace(format, missing=()), table.separator, numerals)
        self._times = TimeParser(format, for_times, partial(self._scan, times))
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
    def _blaming(self, *columns: str, places: np.ndarray | None = None) -> Iterator[None]:
        """Places are in the columns end to end, or with ``places`` in distinct cells."""
        try:
            yield
        except BadCell as bad:
            place = bad.place if places is None else int(np.argmax(places == bad.place))
            column, row = divmod(place, self.size)
            raise self.error(row, columns[column], str(bad)) from None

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
            with self._blaming(*(columns[place] for place in places)):
                joined = pa.concat_arrays([cells[place] for place in places])
                table[places] = self.parser.strict(joined).reshape(len(places), -1)
        return np.ascontiguousarray(table.T)

    def blank_rows(self) -> np.ndarray:
        return ~np.any([text.present(cells) for cells in self._batch.values()], axis=0)

    def times(self, column: str) -> Times:
        with self._blaming(column):
            return self._times(self[column])

    def spelled(self, column: str, absent: Sequence[str]) -> pa.Array:
        """The column as text."""
        with self._blaming(column):
            return text.as_text(self[column], absent)

    def keys(self, column: str, absent: Sequence[str]) -> tuple[pa.Array, np.ndarray]:
        """The column's distinct cells as text, and each row's place among them."""
        with self._blaming(column):
            cells, places = text.distinct(self[column])
            return text.as_text(cells, absent), places

    def mixed(self, column: str, as_text: bool) -> "Mixed":
        """A column that may turn out to hold numbers or categories."""
        with self._blaming(column):
            cells, places = text.distinct(self[column])
        with self._blaming(column, places=places):
            spelled = text.as_text(cells, [*text.UNKNOWN, *map(str, self._format.missing)])
            is_word: np.ndarray | None
            numbers, is_word = np.full(len(cells), np.nan), text.present(spelled)
            if not as_text:
                numbers, is_word = self.parser.lenient(cells)
                text.refuse_any(np.isinf(numbers), cells, INFINITE)
        words, complaint = 0, None
        if is_word is not None and (words := int(is_word.sum())):
            place = int(is_word.argmax())
            word, row = spelled[place].as_py(), self.first + int(np.argmax(places == place))
            complaint = Complaint(self.table, row, f"{word!r} {self.parser.complaint(word)}")
        return Mixed(spelled, numbers.astype(float), places, words, complaint)


def _read_ahead(batches: Iterator[Columns]) -> Iterator[Columns]:
    """Arrow decodes the next batch on another core while this one is parsed."""
    with ThreadPoolExecutor(1) as pool:
        coming: Future[Columns] = pool.submit(next, batches, [])
        while columns := coming.result():
            coming = pool.submit(next, batches, [])
            yield columns
        pool.submit(pa.default_memory_pool().release_unused)
    pa.default_memory_pool().release_unused()


class Complaint(NamedTuple):
    table: Table
    row: int
    problem: str


class Mixed(NamedTuple):
    """A batch's distinct cells, read both ways."""

    texts: pa.Array
    numbers: np.ndarray
    places: np.ndarray  # each row's cell
    words: int  # how many cells are neither numbers nor missing
    first_word: Complaint | None


class Verdict:
    """Decides whether a column holds categories, or numbers with a stray word among them."""

    def __init__(self, column: str, argument: str) -> None:
        self._column, self._argument = column, argument
        self._numbers = self._words = 0
        self._uncounted: list[pa.Array] = []
        self._first_word: Complaint | None = None

    def note(self, cells: Mixed) -> None:
        self._numbers += int(np.count_nonzero(cells.numbers == cells.numbers))
        self._words += cells.words
        self._first_word = self._first_word or cells.first_word

    def note_numerals(self, cells: pa.Array) -> None:
        """Takes a batch of nothing but numbers, and counts them only if a word turns up."""
        self._uncounted.append(cells)

    def is_text(self) -> bool:
        if self._first_word is None:
            return False
        table, row, problem = self._first_word
        numbers = self._numbers + sum(len(cells.drop_null().unique()) for cells in self._uncounted)
        if numbers >= self._words or (numbers and problem[1] in "<>"):
            raise ValueError(
                f"{table.where(row)}, column {self._column!r}: {problem}. "
                f"If the column holds categories, list it in {self._argument}=[...]"
            )
        return True
