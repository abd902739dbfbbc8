"""read_table and read_labels: plain tables, read with the same care as series."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pytsm.data import clock, names
from pytsm.data.reading import text as cell_text
from pytsm.data.reading.cursor import Cursor
from pytsm.data.reading.dates import Times
from pytsm.data.reading.ids import id_array, is_typed_text
from pytsm.data.reading.kinds import BothWays, ColumnKind
from pytsm.data.reading.options import Spelling
from pytsm.data.reading.sources import Source, open_tables


def read_table(
    source: Source,
    columns: Sequence[str] | None = None,
    *,
    text: Sequence[str] = (),
    **spelling: Any,
) -> pd.DataFrame:
    """Reads a plain table, without its empty rows.

    Args:
        source: As for :func:`read_panel`, whose ``spelling`` options apply too.
        columns: The columns to read; by default all that have a name.
        text: Columns to keep as text, whatever they hold.

    Returns:
        A data frame. A text file's column becomes float64, or Int64 if its numbers are written as
        whole ones, or text if it holds words or has leading zeros. Typed columns keep their type.

    Example:
        >>> survey = pytsm.read_table("survey.csv", text=["zip"])
    """
    if spelling.get("file_ids"):
        raise ValueError("file_ids=True is for series and labels, and a plain table has no ids")
    return _read(source, None, (), columns, text, Spelling(**spelling))


def read_labels(
    source: Source,
    id: str = "id",
    label: str | Sequence[str] | None = None,
    *,
    time: str | Sequence[str] | None = None,
    text: Sequence[str] = (),
    **spelling: Any,
) -> pd.Series | pd.DataFrame:
    """Reads labels for any ``fit``, which matches them to its rows by id.

    Args:
        source: As for :func:`read_panel`, whose ``spelling`` options apply too.
        id: The column of series ids.
        label: The column or columns of labels; by default all others.
        time: The column of prediction times, for rows from ``panel.at`` or ``panel.each_step``.
        text: Columns to keep as text, whatever they hold.

    Returns:
        A Series, or a table for several labels. Its index is ``id``, or ``id`` and ``time``.
        Rows without a label are left out, and so are exact repeats.

    Example:
        >>> died = pytsm.read_labels("outcomes.csv", id="patient", label="died")
    """
    times = () if time is None else names.distinct(time, "time")
    table = _read(source, id, times, label, text, Spelling(**spelling))
    if table.shape[1]:
        table = table.dropna(how="all")
    if not table.index.is_unique:
        table = table[~table.reset_index(allow_duplicates=True).duplicated().to_numpy()]
    return table.iloc[:, 0] if table.shape[1] == 1 else table


def _read(
    source: Source,
    id: str | None,
    time: Sequence[str],
    columns: Sequence[str] | None,
    text: Sequence[str],
    spelling: Spelling,
) -> pd.DataFrame:
    keys = [] if id is None else [id]
    wanted = [] if columns is None else list(names.distinct(columns, "columns"))
    tables = open_tables(source, [*keys, *time, *wanted], spelling, id)
    first = tables[0]
    if columns is None and not (wanted := first.other_columns([*keys, *time])):
        raise ValueError(f"{first.name} has no column of values to read")
    as_text = first.find(names.distinct(text, "text"))
    places = zip(wanted, first.find(wanted), strict=True)
    parts = [_Column(name, place in as_text) for name, place in places]
    words = [part.kind.name for part in parts if part.kind.as_text]
    values = [part.kind.name for part in parts if not part.kind.as_text]
    ids, times, kept, text_ids = [], [], [], False
    for table in tables:
        # A plain table's other columns are read only to tell which rows are blank.
        others = table.other_columns(wanted) if id is None and table.separator else []
        for cursor in Cursor(table, spelling, [*keys, *words, *others], values, time):
            for part in parts:
                part.add(cursor)
            if id is None:
                kept.append(~(cursor.blank_rows() & bool(table.separator)))
                continue
            ids.append(cursor.each_id(id))
            text_ids |= is_typed_text(table, cursor[id])
            complete = {id: cell_text.present(ids[-1])}
            if time:
                times.append(cursor.times())
                complete[time[0]] = times[-1].known
            for key, known in complete.items():
                if not known.all():
                    cursor.require(key, ~known & _holds_data(cursor, wanted))
            kept.append(np.all(list(complete.values()), axis=0))
    if not kept:
        raise ValueError(f"{first.name} has no rows of data")
    rows = np.concatenate(kept)
    frame = pd.DataFrame(_finished(parts), pd.RangeIndex(len(rows)), copy=False)
    if not rows.all():
        frame = frame[rows].reset_index(drop=True)
    if id is not None:
        frame.index = pd.Index(id_array(pa.concat_arrays(ids).filter(rows), text_ids), name="id")
    if time:
        frame = frame.set_index(_time_index(times, kept, first.name), append=True)
    return frame


def _holds_data(cursor: Cursor, columns: Sequence[str]) -> np.ndarray:
    filled = np.zeros(cursor.size, bool)
    for name in columns:
        cells, places = cursor.distinct(name, cell_text.UNKNOWN)
        filled |= cell_text.present(cells)[places]
    return filled


def _time_index(batches: list[Times], kept: list[np.ndarray], source: str) -> pd.Index:
    filled = [(batch, rows) for batch, rows in zip(batches, kept, strict=True) if rows.any()]
    times = [batch._replace(values=batch.values[rows]) for batch, rows in filled]
    if not times or not all(batch.is_like(times[0]) for batch in times):
        raise ValueError(f"{source} must have times of one kind: numbers, dates or durations")
    values = np.concatenate([batch.values for batch in times])
    return pd.Index(clock.with_zone(values, times[0].zone), name="time")


def _finished(parts: list["_Column"]) -> dict[str, Any]:
    numeric = [part.kind for part in parts if not part.is_text()]
    # A table that leaves its numbers' gaps empty does not mark other gaps with "NA".
    na_is_a_word = any(k.has_empty_cells for k in numeric) and not any(k.has_na for k in numeric)
    return {part.kind.name: part.finish(na_is_a_word) for part in parts}


class _Column:
    def __init__(self, name: str, as_text: bool) -> None:
        self.kind = ColumnKind(name, "text", as_text)
        self._typed: list[pd.Series] = []
        self._batches: list[BothWays] = []
        self._whole = True  # all numbers are written without a fraction
        self._padded = False  # some have a leading zero
        self._long = False  # some are whole, and float64 would round them

    def add(self, cursor: Cursor) -> None:
        cells, table = cursor[self.kind.name], cursor.table
        if not (table.separator or self.kind.as_text or is_typed_text(table, cells)):
            self._typed.append(_to_pandas(cells))
        elif not self.kind.as_text and (numbers := cursor.parser.fractions(cells)) is not None:
            # Measurements seldom repeat, so finding the distinct ones would not pay.
            self.kind.note_numerals(cells)
            self._whole = False
            self._keep(BothWays(cells, numbers, np.arange(len(cells))))
        else:
            batch = self.kind.read(cursor)
            numerals = batch.texts.filter(np.isfinite(batch.numbers))
            self._whole = self._whole and cursor.parser.look_whole(numerals)
            self._keep(batch)
        if self._typed and self._batches:
            raise cursor.error(0, self.kind.name, "the sources differ in this column's type")

    def _keep(self, batch: BothWays) -> None:
        self._batches.append(batch)
        from_zero = batch.texts.filter(pc.starts_with(batch.texts, "0"))
        self._padded |= bool(cell_text.matches(from_zero, r"0\d+(\.\d*)?").any())
        large = batch.texts.filter(np.abs(batch.numbers) >= 2**53)
        self._long |= bool(cell_text.matches(large, r"-?\d+").any())

    def is_text(self) -> bool:
        return self._padded or self.kind.is_text()

    def finish(self, na_is_a_word: bool) -> Any:
        if self._typed:
            return pd.concat(self._typed, ignore_index=True)
        if not self.is_text() and not self._long:
            numbers = np.concatenate([batch.numbers[batch.places] for batch in self._batches])
            return pd.array(numbers, "Int64") if self._whole else numbers
        texts = pa.chunked_array([batch.texts.take(batch.places) for batch in self._batches])
        if not self.is_text():
            texts = cell_text.without_blanks(texts, ())
            whole = cell_text.try_cast(texts, pa.int64())
            return _to_pandas(texts if whole is None else whole)
        if self.kind.has_na and (self._padded or not (na_is_a_word or self.kind.na_is_a_word())):
            texts = cell_text.without(texts, pc.equal(texts, "NA"))
        return texts.to_pandas()


def _to_pandas(cells: pa.Array) -> pd.Series:
    cells = cell_text.plain(cells)
    if cells.type == pa.binary(16):
        cells = cell_text.as_text(cells)
    elif pa.types.is_decimal(cells.type) and cells.type.scale > 0:
        cells = cells.cast(pa.string()).cast(pa.float64())
    elif pa.types.is_integer(cells.type) and cells.type != pa.uint64():
        cells = cells.cast(pa.int64())
    nullable = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
    return cells.to_pandas(types_mapper=nullable.get)
