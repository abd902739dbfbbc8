"""Cells as text, and what the parsers of numbers and dates share."""

import re
import uuid
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pytsm.data import names

# Missing wherever they stand. "NA" is not among them: it is also sodium, and Namibia.
ABSENT = ("", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "NaN", "nan", "NaT", r"\N")
# Missing among codes
UNKNOWN = (*ABSENT, "NA", "?")
# Missing among numbers and times, in any case
BLANK = (
    *map(str.lower, UNKNOWN),
    *("none", "nil", "missing", "unknown", "n.a.", "-nan", "#na", "(null)"),
    *(".", "-", "--", "\N{EN DASH}", "\N{EM DASH}"),
)
EITHER_WAY = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"  # 1,234 is a thousand or one

Scan = Callable[[], Iterable[pa.Array]]  # goes through a whole file's cells of one kind


class BadCell(Exception):
    """A parser's complaint. Whoever knows the file and column turns it into a ValueError."""

    def __init__(self, place: int, problem: str) -> None:
        super().__init__(problem)
        self.place = place


def refuse(bad: np.ndarray | pa.Array, cells: pa.Array, problem: str) -> NoReturn:
    """Complains of the first cell that the mask ``bad`` marks."""
    place = int(np.argmax(bad))
    raise BadCell(place, f"{cells[place].cast(pa.string()).as_py()[:80]!r} {problem}")


def refuse_any(bad: np.ndarray, cells: pa.Array, problem: str) -> None:
    if bad.any():
        refuse(bad, cells, problem)


def plain(cells: pa.Array) -> pa.Array:
    """Without dictionary encoding or an extension type, and any kind of text as ``string``."""
    if pa.types.is_dictionary(cells.type):
        cells = plain(cells.dictionary).take(cells.indices)
    if isinstance(cells.type, pa.BaseExtensionType):
        cells = cells.storage
    if cells.type in (pa.large_string(), pa.string_view(), pa.null()):
        return cells.cast(pa.string())
    return cells


def distinct(cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The distinct cells in order of appearance, null among them, and each cell's place there."""
    if pa.types.is_nested(cells.type):
        raise BadCell(0, f"cells of type {cells.type} cannot be read")
    encoded = plain(cells).dictionary_encode(null_encoding="encode")
    return encoded.dictionary, encoded.indices.to_numpy()


def as_text(cells: pa.Array, absent: Iterable[str] = ("",)) -> pa.Array:
    """Trimmed text, null where it is one of ``absent``."""
    cells = plain(cells)
    if pa.types.is_floating(cells.type):  # pandas turns whole numbers with a gap into floats
        cells = cells.cast(pa.float64()) if cells.type == pa.float16() else cells
        is_whole = pc.and_(pc.equal(cells, pc.floor(cells)), pc.less(pc.abs(cells), 2.0**53))
        whole = pc.if_else(is_whole, cells, None).cast(pa.int64()).cast(pa.string())
        cells = pc.coalesce(whole, cells.cast(pa.string()))
    elif cells.type == pa.binary(16):
        cells = pa.array([x and str(uuid.UUID(bytes=x)) for x in cells.to_pylist()])
    try:
        text = pc.utf8_trim_whitespace(cells.cast(pa.string()))
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        raise BadCell(0, f"cells of type {cells.type} cannot be read") from None
    if holds(text, '"'):  # quotes after a space are left to us
        text = pc.replace_substring_regex(text, '^"([^"]*)"$', r"\1")
    if pc.all(pc.string_is_ascii(text)).as_py() is False:
        text = pa.array([x and names.tidy(x) for x in text.to_pylist()])
    return without(text, pc.is_in(text, pa.array(absent, pa.string())))


def from_object(cell: object, decimal: str | None) -> str:
    """A cell of a column that mixes types, as text that reads back as the same value."""
    if not isinstance(cell, float | np.floating | Decimal):
        return str(cell)
    number = str(cell).removesuffix(".0")
    if re.fullmatch(EITHER_WAY, number):
        number += "0"
    return number.replace(".", decimal or ".")


def without_point_zero(text: pa.Array) -> pa.Array:
    """21.0 as 21, since a table with a gap in it writes its whole numbers so."""
    if not holds(text, "."):
        return text
    return pc.replace_substring_regex(text, r"^(0|-?[1-9]\d*)\.0+$", r"\1")


def without_blanks(text: pa.Array, missing: Iterable[object]) -> pa.Array:
    """Trimmed lower-case text, null where it spells a missing number or time."""
    text = pc.ascii_lower(pc.utf8_trim_whitespace(text))
    blanks = [*BLANK, *(str(marker).strip().lower() for marker in missing)]
    return without(text, pc.is_in(text, pa.array(blanks)))


def without(cells: pa.Array, mask: np.ndarray | pa.Array) -> pa.Array:
    return pc.if_else(mask, pa.scalar(None, cells.type), cells)


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    found = pc.match_substring_regex(text, f"^(?:{pattern})$")
    return found.fill_null(False).to_numpy(zero_copy_only=False)


def holds(text: pa.Array, character: str) -> bool:
    """Whether any cell holds this ASCII character, from one pass over the array's bytes."""
    _, offsets, characters = text.buffers()
    if not len(text) or characters is None:
        return False
    first, stop = np.frombuffer(offsets, np.int32)[[text.offset, text.offset + len(text)]]
    return bool((np.frombuffer(characters, np.uint8)[first:stop] == ord(character)).any())


def present(cells: pa.Array) -> np.ndarray:
    return cells.is_valid().to_numpy(zero_copy_only=False)


def try_cast(text: pa.Array, kind: pa.DataType) -> pa.Array | None:
    try:
        text[:256].cast(kind)  # a failing cast is slow, so fail on a few
        return text.cast(kind)
    except pa.ArrowInvalid:
        return None
