"""Text files of separated values. Every cell is read as text, so nothing is lost to a guess."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from pytsm.data import names
from pytsm.data.reading.header import TextRow, find_head, is_filled
from pytsm.data.reading.options import Spelling
from pytsm.data.reading.table import Columns, Table

SAMPLE_LINES = 200
BLOCK_BYTES = 1 << 18  # Arrow reads 32 blocks ahead


class DelimitedFile(Table):
    def __init__(
        self, name: str, content: Path | bytes, expected: Sequence[str], spelling: Spelling
    ) -> None:
        self.name, self._content, self._encoding = name, content, spelling.encoding
        self._quotes_closed = False
        try:
            if spelling.separator == " ":  # Arrow splits at one character, and not at a run
                with self._open() as file:
                    rows = ("\t".join(re.findall(r'"[^"]*"|\S+', line)) for line in file)
                    self._content = "\n".join(rows).encode() + b"\n"
                self._encoding, spelling = "utf-8", replace(spelling, separator="\t")
            with self._open() as file:
                lines = list(islice(file, SAMPLE_LINES))
        except OSError as error:
            raise ValueError(f"{name} cannot be read as text: {error}") from None
        if any("\0" in line for line in lines):
            raise self._wrong_encoding()
        self.separator, header, self._skip = find_head(name, lines, expected, spelling)
        super().__init__(name, header)
        if any("\ufffd" in label for label in header):
            raise self._wrong_encoding()
        self._width = len(header)
        self._block = max(BLOCK_BYTES, 256 * self._width, 8 * max(map(len, lines)))

    def _bytes(self) -> pa.NativeFile:
        content = self._content
        return pa.input_stream(content if isinstance(content, Path) else pa.py_buffer(content))

    def _open(self) -> io.TextIOWrapper:
        encoding = "utf-8-sig" if self._encoding == "utf-8" else self._encoding
        return io.TextIOWrapper(self._bytes(), encoding, "replace", newline="")

    def _wrong_encoding(self) -> ValueError:
        return ValueError(
            f"{self.name} is not {self._encoding} text; save it as UTF-8 CSV, "
            "or name its encoding, as in encoding='cp1252' or 'utf-16'"
        )

    def _read(self, places: list[int], rows: int) -> Iterator[Columns]:
        width = self._width
        # The last column is always read, since a quote that is left open ends up there.
        included = list(map(str, dict.fromkeys([*places, width - 1])))
        decoded = [str(place) for place in places if self.header[place] not in self.undecoded]
        kinds = dict.fromkeys(included, pa.binary()) | dict.fromkeys(decoded, pa.string())
        try:
            with self._bytes() as file:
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
                    if last and re.search(b"[\r\n]", last):
                        self._refuse_open_quote()
                    yield batch.columns[: len(places)]
        except (pa.ArrowInvalid, OSError, UnicodeError) as error:
            if isinstance(error, UnicodeError) or "UTF8" in str(error):
                raise self._wrong_encoding() from None
            if isinstance(error, pa.ArrowInvalid) and self._check_rows() == 0:
                return
            raise ValueError(f"{self.name} is damaged: {error}") from None

    def _skip_if_blank(self, row: pyarrow.csv.InvalidRow) -> str:
        return "error" if row.text.strip(f'{self.separator} \t"\x1a') else "skip"

    def _body(self, strict: bool = False) -> Iterator[TextRow]:
        """The rows that Arrow gives, read slowly but with line numbers."""
        line = self._skip
        with self._open() as file:
            reader = csv.reader(islice(file, line, None), delimiter=self.separator, strict=strict)
            try:
                for cells in reader:
                    line = self._skip + reader.line_num
                    if len(cells) == self._width or is_filled(cells):
                        yield TextRow(line, cells)
            except csv.Error as error:
                raise ValueError(
                    f"{self.name}, line {line + 1}: a quote is not closed properly ({error})"
                ) from None

    def _refuse_open_quote(self) -> None:
        if not self._quotes_closed:
            for _ in self._body(strict=True):  # raises an error at an open quote
                pass
            self._quotes_closed = True

    def _check_rows(self) -> int:
        """Names the first row of another width than the header's, or counts the rows."""
        count = 0
        for line, cells in self._body():
            if len(cells) != self._width:
                if any("\n" in cell for cell in cells):
                    self._refuse_open_quote()
                raise ValueError(
                    f"{self.name}, line {line}: {len(cells)} cells stand under a header of "
                    f"{self._width} ({names.preview(cells)}); complete or remove that line, "
                    f"and put quotes around a cell that holds {self.separator!r}"
                )
            count += 1
        return count

    def where(self, row: int) -> str:
        record = next(islice(self._body(), row, None), None)
        return f"{self.name}, line {record.line}" if record else super().where(row)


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
