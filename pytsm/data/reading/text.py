"""Cells as text, and what the parsers of numbers and dates share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pytsm.data import names

# Missing wherever they stand. "NA" is not among them: it is also sodium, and Namibia.
ABSENT = ("", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "NaN", "nan", "NaT", r"\N")
# Missing among codes, categories and labels
UNKNOWN = (*ABSENT, "NA", "?")
# Missing among numbers and times, in any case
BLANK = (
    *map(str.lower, UNKNOWN),
    *("none", "nil", "missing", "unknown", "n.a.", "-nan", "#na", "(null)"),
    *(".", "-", "--", "\N{EN DASH}", "\N{EM DASH}"),
)

Scan = Callable[[], Iterable[pa.Array]]  # goes through a whole file's cells of one kind


@dataclass(frozen=True, kw_only=True)
class Format:
    """How a source spells things. Every reader takes these as keywords.

    decimal: "." or ",". By default each file's own numbers decide.
    dayfirst: whether 01/02/2024 is 1 February. By default each file's own dates decide.
    time_format: a ``strptime`` format, or "number" for times that only look like 20240131.
    timezone: where times without an offset were taken, such as "Europe/Berlin".
    missing: more texts or numbers that mean a missing value, such as -999.
    encoding: of text files.
    """

    decimal: str | None = None
    dayfirst: bool | None = None
    time_format: str | None = None
    timezone: str | None = None
    missing: Any = ()
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {self.decimal!r}")
        object.__setattr__(self, "missing", np.atleast_1d(np.array(self.missing, object)).tolist())


class BadCell(Exception):
    """A parser's complaint. Whoever knows the file and column turns it into a ValueError."""

    def __init__(self, place: int, problem: str) -> None:
        super().__init__(problem)
        self.place = place


def refuse(bad: Any, cells: pa.Array, problem: str) -> NoReturn:
    """Complains of the first cell that the mask ``bad`` marks."""
    place = int(np.argmax(bad))
    raise BadCell(place, f"{str(cells[place].as_py())[:80]!r} {problem}")


def refuse_any(bad: np.ndarray, cells: pa.Array, problem: str) -> None:
    if bad.any():
        refuse(bad, cells, problem)


def plain(cells: pa.Array) -> pa.Array:
    """Without dictionary encoding, and any kind of text as ``string``."""
    if pa.types.is_dictionary(cells.type):
        cells = plain(cells.dictionary).take(cells.indices)
    if cells.type in (pa.large_string(), pa.string_view(), pa.null()):
        return cells.cast(pa.string())
    return cells


def distinct(cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The distinct cells in order of appearance, null among them, and each cell's place there."""
    encoded = plain(cells).dictionary_encode(null_encoding="encode")
    return encoded.dictionary, encoded.indices.to_numpy()


def as_text(cells: pa.Array, absent: Iterable[str] = ("",)) -> pa.Array:
    """Trimmed text, null where it is one of ``absent``."""
    cells = plain(cells)
    if pa.types.is_floating(cells.type):  # pandas turns whole numbers with a gap into floats
        cells = cells.cast(pa.float64()) if cells.type == pa.float16() else cells
        is_whole = pc.and_(pc.equal(cells, pc.floor(cells)), pc.less(pc.abs(cells), 2.0**63))
        whole = pc.if_else(is_whole, cells, None).cast(pa.int64()).cast(pa.string())
        cells = pc.coalesce(whole, cells.cast(pa.string()))
    try:
        text = pc.utf8_trim_whitespace(cells.cast(pa.string()))
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        if not isinstance(cells.type, pa.BaseExtensionType):  # such as UUIDs
            raise BadCell(0, f"cells of type {cells.type} cannot be read") from None
        text = pa.array([x if x is None else str(x) for x in cells.to_pylist()], pa.string())
    if pc.any(pc.starts_with(text, '"')).as_py():  # quotes after a space are left to us
        text = pc.replace_substring_regex(text, '^"([^"]*)"$', r"\1")
    if pc.all(pc.string_is_ascii(text)).as_py() is False:  # macOS stores accents apart
        text = pa.array([x and names.tidy(x) for x in text.to_pylist()])
    return without(text, pc.is_in(text, pa.array(absent, pa.string())))


def without_blanks(text: pa.Array, missing: Iterable[object]) -> pa.Array:
    """Trimmed lower-case text, null where it spells a missing number or time."""
    text = pc.ascii_lower(pc.utf8_trim_whitespace(text))
    blanks = [*BLANK, *(str(marker).strip().lower() for marker in missing)]
    return without(text, pc.is_in(text, pa.array(blanks)))


def without(cells: pa.Array, mask: Any) -> pa.Array:
    return pc.if_else(mask, pa.scalar(None, cells.type), cells)


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    found = pc.match_substring_regex(text, f"^(?:{pattern})$")
    return found.fill_null(False).to_numpy(zero_copy_only=False)


def present(cells: pa.Array) -> np.ndarray:
    return cells.is_valid().to_numpy(zero_copy_only=False)


def try_cast(text: pa.Array, kind: pa.DataType) -> pa.Array | None:
    try:
        text[:256].cast(kind)  # a failing cast is slow, so fail on a few
        return text.cast(kind)
    except pa.ArrowInvalid:
        return None
