"""Decides whether a column holds numbers or words, which only its last cell can settle."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pytsm.data.reading import text
from pytsm.data.reading.cursor import Cursor
from pytsm.data.reading.numbers import INFINITE, are_bounds
from pytsm.data.reading.table import Table

NO_ABBREVIATIONS = "NA|NO|YES|POS|NEG|MALE|TRUE|FALSE"


class BothWays(NamedTuple):
    """A batch's distinct cells, as text and as numbers."""

    texts: pa.Array  # null where missing; "NA" is kept, since it may be a word
    numbers: np.ndarray  # float64; NaN where missing or a word
    places: np.ndarray  # each row's cell


class ColumnKind:
    """Reads a column's batches both ways, and keeps what they show about the whole column."""

    def __init__(self, name: str, argument: str, as_text: bool) -> None:
        """``argument`` is the option by which a caller sets ``as_text``."""
        self.name, self.as_text, self._argument = name, as_text, argument
        self.has_empty_cells = self.has_na = False
        self._has_bounds = self._has_abbreviations = self._typed = False
        self._numbers = self._words = 0
        self._uncounted: list[pa.Array] = []
        self._first_word: tuple[Table, int, str] | None = None  # its table, row and complaint

    def read(self, cursor: Cursor) -> BothWays:
        with cursor.blaming(self.name):
            cells, places = text.distinct(cursor[self.name])
        with cursor.blaming(self.name, places=places):
            texts = text.as_text(cells, [*text.ABSENT, "?", *map(str, cursor.spelling.missing)])
            numbers, is_word = np.full(len(cells), np.nan), None
            if not self.as_text:
                numbers, is_word = cursor.parser.lenient(cells)
                text.refuse_any(np.isinf(numbers), cells, INFINITE)
        others = texts.filter(np.isnan(numbers))
        self._numbers += len(cells) - len(others)
        self._typed |= not cursor.table.separator
        self.has_empty_cells |= cells.null_count > 0
        self.has_na |= bool(text.matches(others, "NA").any())
        capitals = text.matches(others, "[A-Z]{2,5}") & ~text.matches(others, NO_ABBREVIATIONS)
        self._has_abbreviations |= bool(capitals.any())
        if is_word is not None:
            self._words += int(is_word.sum())
            self._has_bounds |= bool(are_bounds(texts.filter(is_word)).any())
            if self._first_word is None:
                word, row = texts[int(is_word.argmax())].as_py(), int(is_word[places].argmax())
                complaint = f"{word!r} {cursor.parser.complaint(word)}"
                self._first_word = cursor.table, cursor.first + row, complaint
        return BothWays(texts, numbers.astype(float), places)

    def note_numerals(self, cells: pa.Array) -> None:
        """Takes a batch of nothing but numbers, and counts them only if a word turns up."""
        self._uncounted.append(cells)
        self.has_empty_cells |= cells.null_count > 0

    def is_text(self) -> bool:
        """Raises an error for a column of numbers with stray words among them."""
        if self._first_word is None:
            return self.as_text
        table, row, complaint = self._first_word
        numbers = self._numbers + sum(len(cells.drop_null().unique()) for cells in self._uncounted)
        if numbers >= self._words or (numbers and self._has_bounds):
            raise ValueError(
                f"{table.where(row)}, column {self.name!r}: {complaint}. "
                f"If the column holds categories, list it in {self._argument}=[...]"
            )
        return True

    def na_is_a_word(self) -> bool:
        """Whether "NA" is a value of this text column, like "EU", and not R's mark of a gap."""
        if not self._words and not self._has_abbreviations:
            return False
        return bool(self._typed or self._has_abbreviations or self.has_empty_cells)
