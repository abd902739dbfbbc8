"""read_table and read_labels: plain tables, read with the same care as series."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pytsm.data import names
from pytsm.data.reading.cursor import Cursor, Mixed, Verdict
from pytsm.data.reading.ids import id_array, is_typed_text
from pytsm.data.reading.sources import open_tables
from pytsm.data.reading.text import ABSENT, Format, matches, plain, present


def read_table(
    source: Any, columns: Sequence[str] | None = None, *, text: Sequence[str] = (), **format: Any
) -> pd.DataFrame:
    """A data frame of the source's ``columns``, by default all that have a name.

    A text file's column becomes float64, or Int64 if its numbers are written as whole ones, or
    text if it holds words, has leading zeros or is listed in ``text``. Typed columns keep their
    type. ``source`` and ``format`` are those of ``read_panel``.
    """
    return _read(source, None, columns, names.distinct(text, "text"), Format(**format))


def read_labels(
    source: Any, id: str = "id", label: str | Sequence[str] | None = None, **format: Any
) -> pd.Series | pd.DataFrame:
    """The column or columns ``label`` (by default all others), indexed by id for any ``fit``."""
    table = _read(source, id, label, (), Format(**format)).dropna(how="all")
    if not table.index.is_unique:
        table = table[~table.reset_index(allow_duplicates=True).duplicated().to_numpy()]
    return table.iloc[:, 0] if table.shape[1] == 1 else table


def _read(
    source: Any, id: str | None, columns: Any, text: Sequence[str], format: Format
) -> pd.DataFrame:
    keys = [] if id is None else [id]
    wanted = () if columns is None else names.distinct(columns, "columns")
    tables = open_tables(source, [*keys, *wanted], format.encoding)
    first = tables[0]
    if columns is None:
        taken = [first.header[place].strip() for place in first.find(keys)]
        wanted = tuple(name for name in first.named_columns() if name not in taken)
    if not wanted:
        raise ValueError(f"{first.name} has no column of values to read")
    as_text = first.find(text)
    parts = [_Column(n, at in as_text) for n, at in zip(wanted, first.find(wanted), strict=True)]
    ids, text_ids, filled = [], False, []
    for table in tables:
        words = [part.name for part in parts if part.as_text]
        values = [part.name for part in parts if not part.as_text]
        if id is None and table.separator:  # read only to tell which rows are blank
            taken = [table.header[place].strip() for place in table.find(wanted)]
            words += [name for name in table.named_columns() if name not in taken]
        for cursor in Cursor(table, format, [*keys, *words], values):
            for part in parts:
                part.add(cursor)
            if id is not None:
                ids.append(cursor.spelled(id, ABSENT))
                text_ids |= is_typed_text(table, cursor[id])
                filled.append(present(ids[-1]))
            else:
                filled.append(~(cursor.blank_rows() & bool(table.separator)))
    if not parts[0].batches:
        raise ValueError(f"{first.name} has no rows of data")
    frame = pd.DataFrame({part.name: part.finish() for part in parts}, copy=False)
    if not (known := np.concatenate(filled)).all():
        frame = frame[known].reset_index(drop=True)
    if id is not None:
        frame.index = pd.Index(id_array(pa.concat_arrays(ids).drop_null(), text_ids), name="id")
    return frame


class _Column:
    def __init__(self, name: str, as_text: bool) -> None:
        self.name, self.as_text = name, as_text
        self.batches: list[Any] = []
        self._verdict = Verdict(name, "text")
        self._typed, self._whole, self._padded = False, True, False

    def add(self, cursor: Cursor) -> None:
        cells = cursor[self.name]
        typed = not (cursor.table.separator or self.as_text or is_typed_text(cursor.table, cells))
        if self.batches and typed != self._typed:
            raise cursor.error(0, self.name, "the sources differ in this column's type")
        self._typed = typed
        if typed:
            kinds = {pa.int64(): pd.Int64Dtype()}
            cells = plain(cells)
            cells = cells.cast(pa.int64()) if pa.types.is_integer(cells.type) else cells
            self.batches.append(cells.to_pandas(types_mapper=kinds.get))
            return
        if not self.as_text and (numbers := cursor.parser.fractions(cells)) is not None:
            # Measurements seldom repeat, so finding the distinct ones would not pay.
            self._verdict.note_numerals(cells)
            mixed, self._whole = Mixed(cells, numbers, np.arange(len(cells)), 0, None), False
            numerals = cells.filter(pc.starts_with(cells, "0"))
        else:
            mixed = cursor.mixed(self.name, self.as_text)
            self._verdict.note(mixed)
            numerals = mixed.texts.filter(mixed.numbers == mixed.numbers)
            self._whole = self._whole and cursor.parser.look_whole(numerals)
        self._padded = self._padded or matches(numerals, r"0\d+").any().item()
        self.batches.append(mixed)

    def finish(self) -> Any:
        if self._typed:
            return pd.concat(self.batches, ignore_index=True)
        if self.as_text or self._padded or self._verdict.is_text():
            return pa.chunked_array([b.texts.take(b.places) for b in self.batches]).to_pandas()
        numbers = np.concatenate([batch.numbers[batch.places] for batch in self.batches])
        return pd.array(numbers, "Int64") if self._whole else numbers
