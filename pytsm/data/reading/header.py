"""Finds a text file's separator, its header and its first row of data, from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from pytsm.data import names
from pytsm.data.reading.options import Spelling
from pytsm.data.reading.text import BLANK

SEPARATORS = ";\t|,"  # a tie goes to the earlier, since commas also stand in numbers
NUMERAL = re.compile(r"\s*[<>]?[-+]?[.,]?\d[-+\d.,:/ TZe]*", re.IGNORECASE)  # a number or a date
DAY = re.compile(r"\d+[-/.]\d+[-/.]\d")
MOST_UNIT_ROWS = 3


class TextRow(NamedTuple):
    line: int  # its last, counting from 1
    cells: list[str]


class Head(NamedTuple):
    separator: str
    names: list[str]
    lines: int  # before the first row of data


def find_head(source: str, lines: list[str], expected: Sequence[str], spelling: Spelling) -> Head:
    """The header is the first row that holds the ``expected`` names."""
    sample = "".join(lines)
    # The first one stays, for a single column whose numbers have decimal commas.
    marks = spelling.separator or [SEPARATORS[0], *(m for m in SEPARATORS[1:] if m in sample)]
    samples = {mark: list(_records(lines, mark)) for mark in marks}
    separator = max(samples, key=lambda mark: _rows_alike(samples[mark]))
    header: TextRow | None = None
    if not samples[separator]:
        raise ValueError(f"{source} has no header and no rows")
    if spelling.header is True:
        header = samples[separator][0]
    elif spelling.header is not None:
        width = len(samples[separator][0].cells)
        given = spelling.header or [f"x{place}" for place in range(width)]
        header = TextRow(0, list(names.distinct(given, "header")))
    elif named := _named_header(samples, expected):
        separator, header = named
    else:
        header = _likely_header(samples[separator])
    body = [row for row in samples[separator] if header is None or row.line > header.line]
    if spelling.separator is None and _parted_by_spaces(header, body):
        raise ValueError(
            f"{source} seems to have spaces between its columns; pass separator=' ', "
            "or separator=',' if it is one column"
        )
    if header is None:
        raise ValueError(
            f"{source} has no header: a row that names each column. Give the names with "
            "header=[...], or pass header=True if its first row does hold them"
        )
    # A row of words cannot be data where every row needs an id or a date.
    has_keys = expected or (body and any(map(DAY.match, body[-1].cells)))
    units = _unit_rows(body) if has_keys and not spelling.header else []
    # A separator may end the header's line or the others' alone.
    columns, width = header.cells, _usual_width(body) or len(header.cells)
    if not any(is_filled(row.cells[min(width, len(columns)) :]) for row in [header, *body]):
        columns = (columns + [""] * width)[:width]
    return Head(separator, columns, [header, *units][-1].line)


def is_filled(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def _records(lines: list[str], separator: str) -> Iterator[TextRow]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    with suppress(csv.Error):  # under the wrong separator a wide line is one overlong cell
        yield from (TextRow(reader.line_num, cells) for cells in reader if is_filled(cells))


def _numerals(row: TextRow) -> set[int]:
    """The places of a row's numbers and dates."""
    return {at for at, cell in enumerate(row.cells) if NUMERAL.fullmatch(cell)}


def _usual_width(records: list[TextRow]) -> int:
    return Counter(len(row.cells) for row in records).most_common(1)[0][0] if records else 0


def _rows_alike(records: list[TextRow]) -> int:
    """How many rows a separator splits into the same number of cells."""
    widths = Counter(len(record.cells) for record in records)
    count = max((count for width, count in widths.items() if width > 1), default=0)
    return count if 2 * count > widths[1] else 0


def _named_header(
    samples: dict[str, list[TextRow]], expected: Sequence[str]
) -> tuple[str, TextRow] | None:
    wanted = set(map(names.fold, expected))
    if not wanted:
        return None
    for separator, records in samples.items():
        for place, record in enumerate(records):
            if len(record.cells) < max(len(wanted), 2):
                continue
            if wanted <= set(map(names.fold, record.cells)):
                # A title could hold one name by chance, as in "Time,12:00".
                as_wide = len(record.cells) >= _usual_width(records[place:]) - 1
                is_title = len(record.cells) == 2 and NUMERAL.fullmatch(record.cells[1])
                if len(wanted) > 1 or (as_wide and record.cells[1].strip() and not is_title):
                    return separator, record
    return None


def _likely_header(records: list[TextRow]) -> TextRow | None:
    """The first row that names all that the later rows fill, unless it looks like data."""
    later = records[len(records) // 2 :]
    used = {at for _, cells in later for at, cell in enumerate(cells) if cell.strip()}
    used = used - {0} or used  # row numbers may lack a name
    for record in records:
        if record.cells[0] == "TOA5":  # a data logger's title, which may be as wide as its table
            continue
        if all(at < len(record.cells) and record.cells[at].strip() for at in used):
            if record is records[0] and _is_numbered(record):
                return record
            numerals, numeric = _numerals(record), _numerals(records[-1])
            is_data = 2 * len(numerals) > len(used) or (numeric and numeric <= numerals)
            return None if is_data else record
    return None


def _is_numbered(row: TextRow) -> bool:
    """Whether its numbers count up as names do: pandas' 0, 1, 2, or years."""
    numerals = [cell.strip() for cell in row.cells if NUMERAL.fullmatch(cell)]
    if len(numerals) < 2 or not numerals[0].isdecimal():
        return False
    first = int(numerals[0])
    counts_up = numerals == [str(first + step) for step in range(len(numerals))]
    return counts_up and (first == 0 or first >= 1000)


def _parted_by_spaces(header: TextRow | None, body: list[TextRow]) -> bool:
    if _usual_width(body) != 1 or (header is not None and header.line == 0):
        return False
    rows = [row.cells[0].split() for row in [*filter(None, [header]), *body]]
    return len({len(row) for row in rows[len(rows) // 2 :]}) == 1 and (
        len(rows[0]) == len(rows[-1]) > 1 and any(map(NUMERAL.fullmatch, rows[-1]))
    )


def _unit_rows(body: list[TextRow]) -> list[TextRow]:
    """The first rows, if they hold words where all others hold numbers, and nothing elsewhere."""

    def words(row: TextRow) -> set[int]:
        return {at for at, cell in enumerate(row.cells) if cell.strip().lower() not in BLANK}

    count = next((at for at, row in enumerate(body[: MOST_UNIT_ROWS + 1]) if _numerals(row)), 0)
    if not count:
        return []
    numeric = set().union(*map(_numerals, body[count:]))
    textual = set().union(*(words(row) for row in body[count:])) - numeric
    are_units = len(numeric) > 1 and not any(words(row) & textual for row in body[:count])
    return body[:count] if are_units and words(body[0]) else []
