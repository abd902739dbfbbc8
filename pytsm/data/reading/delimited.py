"""Text files of separated values. Every cell is read as text, so nothing is lost to a guess."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.csv

from pytsm.data import names
from pytsm.data.reading.table import Columns, Table

SEPARATORS = ";\t|,"  # a tie goes to the earlier, since commas also stand in numbers
SAMPLE_LINES = 200
BLOCK_BYTES = 1 << 18  # Arrow reads 32 blocks ahead
NUMBER = re.compile(r"\s*[-+]?[\d.,]+(e[-+]?\d+)?\s*", re.IGNORECASE)


class Record(NamedTuple):
    line: int  # its last, counting from 1
    cells: list[str]


class DelimitedFile(Table):
    separator: str
    _quotes_closed = False

    def __init__(self, path: Path, encoding: str, expected: Sequence[str]) -> None:
        """The header is the first row that holds the ``expected`` names."""
        self.name, self._path, self._encoding = str(path), path, encoding
        try:
            with self._open() as file:
                lines = list(islice(file, SAMPLE_LINES))
        except OSError as error:
            raise ValueError(f"{self.name} cannot be read as text: {error}") from None
        if any("\0" in line for line in lines):
            raise self._wrong_encoding()
        samples = {separator: list(_records(lines, separator)) for separator in SEPARATORS}
        found = _named_header(samples, expected) or _likely_header(samples)
        if found is None:
            raise ValueError(f"{self.name} has no header: a row that names each column")
        self.separator, (self._skip, self.header) = found
        if any("\ufffd" in name for name in self.header):
            raise self._wrong_encoding()
        # A separator may end the header's line or the others' alone.
        body = [row.cells for row in samples[self.separator] if row.line > self._skip]
        width = Counter(map(len, body)).most_common(1)[0][0] if body else len(self.header)
        if not any(
            _filled(cells[min(width, len(self.header)) :]) for cells in [self.header, *body]
        ):
            self.header = (self.header + [""] * width)[:width]
        self._block = max(BLOCK_BYTES, 256 * len(self.header), 8 * max(map(len, lines)))

    def _open(self) -> io.TextIOWrapper:
        encoding = "utf-8-sig" if self._encoding == "utf-8" else self._encoding
        return io.TextIOWrapper(pa.input_stream(self._path), encoding, "replace", newline="")

    def _wrong_encoding(self) -> ValueError:
        return ValueError(
            f"{self.name} is not {self._encoding} text; save it as UTF-8 CSV, "
            "or name its encoding, as in encoding='cp1252' or 'utf-16'"
        )

    def _read(self, places: list[int], rows: int) -> Iterator[Columns]:
        width = len(self.header)
        included = list(map(str, dict.fromkeys([*places, width - 1])))
        kinds = {str(width - 1): pa.binary()} | {str(place): pa.string() for place in places}
        try:
            with pa.input_stream(self._path) as file:
                reader = pyarrow.csv.open_csv(
                    file,
                    pyarrow.csv.ReadOptions(
                        use_threads=False,
                        block_size=self._block,
                        skip_rows=self._skip,
                        column_names=list(map(str, range(width))),
                        encoding=self._encoding,
                    ),
                    pyarrow.csv.ParseOptions(
                        delimiter=self.separator,
                        newlines_in_values=True,
                        invalid_row_handler=self._skip_if_blank,
                    ),
                    pyarrow.csv.ConvertOptions(
                        column_types=kinds,
                        include_columns=included,
                        null_values=[""],
                        strings_can_be_null=True,
                    ),
                    pa.system_memory_pool(),  # the default one keeps tens of MB for each thread
                )
                for batch in _regrouped(reader, rows):
                    last = batch.column(str(width - 1))[-1:].cast(pa.binary())[0].as_py()
                    if last and re.search(b"[\r\n]", last):  # an open quote may have taken the rest
                        self._refuse_open_quote()
                    yield batch.columns[: len(places)]
        except (pa.ArrowInvalid, OSError, UnicodeError) as error:
            if isinstance(error, UnicodeError) or "UTF8" in str(error):
                raise self._wrong_encoding() from None
            if isinstance(error, pa.ArrowInvalid) and self._check_rows() == 0:
                return
            raise ValueError(f"{self.name} is damaged: {error}") from None

    def _skip_if_blank(self, row: Any) -> str:
        return "error" if row.text.strip(f'{self.separator} \t"\x1a') else "skip"

    def _body(self, strict: bool = False) -> Iterator[Record]:
        """The rows that Arrow gives, read slowly but with line numbers."""
        line = self._skip
        with self._open() as file:
            reader = csv.reader(islice(file, line, None), delimiter=self.separator, strict=strict)
            try:
                for cells in reader:
                    line = self._skip + reader.line_num
                    if len(cells) == len(self.header) or _filled(cells):
                        yield Record(line, cells)
            except csv.Error as error:
                raise ValueError(
                    f"{self.name}, line {line + 1}: a quote is not closed properly ({error})"
                ) from None

    def _refuse_open_quote(self) -> None:
        if not self._quotes_closed:
            self._quotes_closed = all(self._body(strict=True))

    def _check_rows(self) -> int:
        """Names the first row of another width than the header's, or counts the rows."""
        count = 0
        for line, cells in self._body():
            if len(cells) != len(self.header):
                if any("\n" in cell for cell in cells):
                    self._refuse_open_quote()
                raise ValueError(
                    f"{self.name}, line {line}: {len(cells)} cells stand under a header of "
                    f"{len(self.header)} ({names.preview(cells)}); complete or remove that line, "
                    f"and put quotes around a cell that holds {self.separator!r}"
                )
            count += 1
        return count

    def where(self, row: int) -> str:
        record = next(islice(self._body(), row, None), None)
        return f"{self.name}, line {record.line}" if record else super().where(row)


def _filled(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def _records(lines: list[str], separator: str) -> Iterator[Record]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    with suppress(csv.Error):  # under the wrong separator a wide line is one overlong cell
        yield from (Record(reader.line_num, cells) for cells in reader if _filled(cells))


def _named_header(
    samples: dict[str, list[Record]], expected: Sequence[str]
) -> tuple[str, Record] | None:
    if len(expected) < 2:  # a title could hold one name by chance
        return None
    wanted = set(map(names.fold, expected))
    for separator, records in samples.items():
        for record in records:
            if len(record.cells) >= len(wanted) and wanted <= set(map(names.fold, record.cells)):
                return separator, record
    return None


def _likely_header(samples: dict[str, list[Record]]) -> tuple[str, Record] | None:
    """The separator that splits most rows alike, and the first row that names what they fill."""

    def rows_alike(separator: str) -> int:
        widths = Counter(len(record.cells) for record in samples[separator])
        count = max((count for width, count in widths.items() if width > 1), default=0)
        return count if 2 * count > widths[1] else 0

    separator = max(samples, key=rows_alike)
    records = samples[separator]
    used = {
        at for _, cells in records[len(records) // 2 :] for at, c in enumerate(cells) if c.strip()
    }
    used = used - {0} or used  # row numbers may lack a name
    for place, record in enumerate(records):
        if all(at < len(record.cells) and record.cells[at].strip() for at in used):
            numbers = sum(bool(NUMBER.fullmatch(record.cells[at])) for at in used)
            is_data = 2 * numbers > len(used) and (place or any("." in c for c in record.cells))
            return None if is_data else (separator, record)
    return None


def _regrouped(batches: Iterator[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    """Joins small batches and splits large ones."""
    held: list[pa.RecordBatch] = []
    for batch in batches:
        held.append(batch)
        if sum(map(len, held)) >= rows:
            joined, held = pa.Table.from_batches(held).combine_chunks(pa.system_memory_pool()), []
            yield from joined.to_batches(rows if len(joined) > 2 * rows else None)
    if sum(map(len, held)):
        yield from pa.Table.from_batches(held).combine_chunks().to_batches()
