"""Parses numbers, with either decimal mark."""

from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pytsm.data.reading import text
from pytsm.data.reading.options import Spelling
from pytsm.data.reading.text import EITHER_WAY, Scan

GROUPING = "[ '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]"
BOUND = "(?:[<>]=?|=[<>]|[≤≥＜＞]) *"  # noqa: RUF001
OTHER = {".": ",", ",": "."}
INFINITE = "is infinite or too large; correct it, or list it in missing=[...]"
NOT_A_NUMBER = (
    "is not a number; replace it with one, or list it in missing=[...] to read it as unknown"
)


def _pattern(mark: str) -> str:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:(?:{GROUPING}|[{OTHER[mark]}])\d{{3}})+"
    return rf"[-+]?(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?"


def are_bounds(cells: pa.Array) -> np.ndarray:
    """Which cells are results beyond what was measurable, such as <0.1."""
    return text.matches(cells, BOUND + r"[-+]?[\d.,][\d.,eE+-]*")


class NumberParser:
    """Parses one file's numbers. The first that can be read only one way sets the decimal mark."""

    def __init__(self, spelling: Spelling, separator: str, scan: Scan) -> None:
        self._mark, self._missing = spelling.decimal, spelling.missing
        self._markers = [x for x in spelling.missing if not isinstance(x, str)]
        self._bounds = spelling.bounds
        self._separator, self._scan = separator, scan

    def strict(self, cells: pa.Array, dtype: type = np.float32) -> np.ndarray:
        """Finite numbers, NaN where missing."""
        numbers, is_text = self.lenient(cells)
        if is_text is not None:
            text.refuse(is_text, cells, self.complaint(cells[int(is_text.argmax())].as_py()))
        with np.errstate(over="ignore"):
            numbers = numbers.astype(dtype, copy=False)
        text.refuse_any(np.isinf(numbers), cells, INFINITE)
        return numbers

    def complaint(self, cell: object) -> str:
        """Why this cell is no number, and what to do about it."""
        word = pa.array([str(cell).strip()])
        if self._mark and text.matches(word, _pattern(OTHER[self._mark])):
            return f"does not have the decimal mark {self._mark!r} of the other numbers; correct it"
        if are_bounds(word) and not self._bounds:
            return (
                "is not a number; pass bounds=True to read each such result as its bound, "
                "or list it in missing=[...] to read it as unknown"
            )
        return NOT_A_NUMBER

    def look_whole(self, numerals: pa.Array) -> bool:
        """Whether all these numbers are written without a fraction or an exponent."""
        whole = rf"\d+|[^{self._mark or '.'}eE]{{1,15}}|(?i:true|false)"
        return bool(text.matches(numerals, whole).all())

    def fractions(self, cells: pa.Array) -> np.ndarray | None:
        """Floats, if the cells are empty or plain finite numbers, and some have a decimal point."""
        if self._missing or not pa.types.is_string(cells.type) or not text.holds(cells, "."):
            return None
        if self._mark != "." and self._separator != ",":  # 1.234 may be a thousand
            return None
        if (parsed := text.try_cast(cells, pa.float64())) is None:
            return None
        self._mark = self._mark or "."
        numbers = parsed.to_numpy(zero_copy_only=False)
        finite = np.count_nonzero(np.isfinite(numbers)) == len(cells) - cells.null_count
        return numbers if finite and self._mark == "." else None

    def lenient(self, cells: pa.Array) -> tuple[np.ndarray, np.ndarray | None]:
        """Floats, and a mask of the cells that hold something else, if any do."""
        cells, is_text = text.plain(cells), None
        if pa.types.is_decimal(cells.type):
            cells = cells.cast(pa.string()).cast(pa.float64())  # a direct cast rounds worse
        if pa.types.is_string(cells.type):
            cells, is_text = self._from_text(cells)
        elif pa.types.is_integer(cells.type) or pa.types.is_boolean(cells.type):
            cells = cells.cast(pa.float64(), safe=False)
        elif not pa.types.is_floating(cells.type):
            is_text = text.present(cells)
            cells = pa.nulls(len(cells), pa.float64())
        numbers = cells.to_numpy(zero_copy_only=False)
        if self._markers:
            numbers = np.where(
                np.isin(numbers, np.array(self._markers, numbers.dtype)), np.nan, numbers
            )
        return numbers, is_text if is_text is not None and is_text.any() else None

    def _from_text(self, cells: pa.Array) -> tuple[pa.Array, np.ndarray | None]:
        if self._bounds:
            cells = self._bare(cells)
        if self._mark is None:
            self._mark = self._find_mark(cells)
        mark = self._mark or "."
        is_plain = mark == "." and not self._missing
        if is_plain and (numbers := text.try_cast(cells, pa.float64())) is not None:
            return numbers, None
        cells = text.without_blanks(cells, self._missing)
        if not text.holds(cells, OTHER[mark]):
            pointed = cells if mark == "." else pc.replace_substring(cells, mark, ".")
            if (numbers := text.try_cast(pointed, pa.float64())) is not None:
                return numbers, None

        cells, places = text.distinct(cells)
        for old, new in ("\N{MINUS SIGN}", "-"), ("^true$", "1"), ("^false$", "0"):
            cells = pc.replace_substring_regex(cells, old, new)
        valid = text.matches(cells, _pattern(mark) + "|[-+]?inf(?:inity)?")
        digits = pc.replace_substring_regex(cells, f"{GROUPING}|[{OTHER[mark]}]", "")
        numbers = text.without(pc.replace_substring(digits, mark, "."), ~valid).cast(pa.float64())
        return numbers.take(places), (text.present(cells) & ~valid)[places]

    def _bare(self, cells: pa.Array) -> pa.Array:
        """Without the marks of missing values, and without the signs of bounds if those count."""
        cells = text.without_blanks(cells, self._missing)
        return pc.replace_substring_regex(cells, f"^{BOUND}", "") if self._bounds else cells

    def _find_mark(self, cells: pa.Array) -> str | None:
        if not text.holds(cells, ","):
            if not text.holds(cells, "."):
                return None
            if self._separator != ";" and self._separator != "\t":
                return "."
        cells = text.without_blanks(cells, self._missing)
        doubtful = text.matches(cells, EITHER_WAY)
        for sample in chain([cells], self._scan() if doubtful.any() else ()):
            if not pa.types.is_string(text.plain(sample).type):  # typed numbers have no mark
                continue
            sample = self._bare(text.as_text(sample).unique())
            point, comma = (text.matches(sample, _pattern(mark)) for mark in ".,")
            if (point != comma).any():
                return "." if point[(point != comma).argmax()] else ","
        if not doubtful.any():
            return None
        if self._separator != ";" and not text.holds(cells.filter(doubtful), ","):
            return "."
        problem = (
            "may have a decimal mark or a thousands separator; pass decimal='.' or decimal=','"
        )
        text.refuse(doubtful, cells, problem)
