"""A table that is read a batch at a time, and its forms in memory and in Parquet."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from pytsm.data import names
from pytsm.data.reading import text

Columns = list[pa.Array]
# Without a buffer, a row group is read whole. Older versions of Arrow overrun theirs (GH-48311).
PARQUET_BUFFER = 1 << 16 if int(pa.__version__.partition(".")[0]) >= 23 else 0


class Table(ABC):
    separator = ""  # text files only

    def __init__(self, name: str, header: Sequence[object]) -> None:
        self.name = name  # for messages
        self.header = list(map(names.tidy, header))
        self.constants: dict[str, str] = {}
        self.undecoded: set[str] = set()  # columns that a text file gives as bytes

    @abstractmethod
    def _read(self, places: list[int], rows: int) -> Iterator[Columns]: ...

    def add_constant(self, name: str, value: str) -> None:
        """A column that the file's path gives. It is read only if it is asked for by name."""
        self.header.append(name)
        self.constants[name] = value

    def batches(self, wanted: Sequence[str], rows: int) -> Iterator[Columns]:
        """These columns, about ``rows`` rows at a time."""
        places, width = self.find(wanted), len(self.header) - len(self.constants)
        stored = [place for place in dict.fromkeys(places) if place < width] or [0]
        for columns in self._read(stored, rows):
            by_place = dict(zip(stored, columns, strict=True))
            for place in set(places) - set(stored):
                by_place[place] = pa.repeat(self.constants[self.header[place]], len(columns[0]))
            yield [by_place[place] for place in places]

    def find(self, wanted: Sequence[str]) -> list[int]:
        """Where these columns stand, whatever their case and outer spaces."""
        distinct = list(dict.fromkeys(wanted))
        places = dict(zip(distinct, names.positions(distinct, self.header).tolist(), strict=True))
        uses = Counter(self.header)
        for name, place in places.items():
            if uses[names.tidy(name) if place < 0 else self.header[place]] > 1:
                raise ValueError(f"{self.name} has two columns named {name!r}; rename one")
            if place < 0:
                raise ValueError(
                    f"{self.name} has no column {name!r}; "
                    f"its columns are {names.preview(self.header, 20)}"
                )
        return [places[name] for name in wanted]

    def where(self, row: int) -> str:
        return f"{self.name}, row {row} (counting from 0)"

    def named_columns(self) -> list[str]:
        """All but the columns without a name, in which pandas and R save row numbers."""
        stored = [name for name in self.header if name and name not in self.constants]
        return [name for name in stored if not name.startswith(("Unnamed: ", "__index_level_"))]

    def other_columns(self, used: Sequence[str]) -> list[str]:
        taken = {self.header[place] for place in self.find(used)}
        return [name for name in self.named_columns() if name not in taken]


class PandasFrame(Table):
    """A pandas data frame. Its named index levels count as columns."""

    def __init__(self, frame: pd.DataFrame, decimal: str | None) -> None:
        super().__init__("the data frame", frame.columns)
        self._columns, self._decimal = [column for _, column in frame.items()], decimal
        for level, label in enumerate(frame.index.names):
            if label is None and isinstance(frame.index, pd.DatetimeIndex | pd.TimedeltaIndex):
                label = "time"
            if label is not None and names.tidy(label) not in self.header:
                self._columns.append(frame.index.get_level_values(level).to_series())
                self.header.append(names.tidy(label))

    def _read(self, places: list[int], rows: int) -> Iterator[Columns]:
        for first in range(0, len(self._columns[0]), rows):
            yield [self._to_arrow(self._columns[at].iloc[first : first + rows]) for at in places]

    def _to_arrow(self, column: pd.Series) -> pa.Array:
        if isinstance(column.dtype, pd.SparseDtype):
            column = column.sparse.to_dense()
        if isinstance(column.dtype, pd.PeriodDtype):
            column = column.dt.start_time
        if column.dtype == object and pd.api.types.infer_dtype(column) not in ("string", "date"):
            # Arrow would give all objects the first one's type and time zone; text does not.
            cells = [text.from_object(cell, self._decimal) for cell in column]
            return pa.array(cells, pa.string(), mask=column.isna().to_numpy())
        return _joined(pa.array(column, from_pandas=True))


class ArrowTable(Table):
    """A table in Arrow's types: in memory, or in a Parquet file that is read as it is needed."""

    def __init__(self, source: pa.Table | Path) -> None:
        self._source = source
        self.name = str(source) if isinstance(source, Path) else "the data frame"
        try:
            schema = pq.read_schema(source) if isinstance(source, Path) else source.schema
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(error) from None
        super().__init__(self.name, schema.names)
        self._stored = schema.names
        # Of an index of consecutive numbers, pandas saves only the range.
        self._index = range(0)
        for index in (schema.pandas_metadata or {}).get("index_columns", ()):
            if isinstance(index, dict) and index["name"] not in (None, *self.header):
                numbers = range(index["start"], index["stop"], index["step"])
                stored = pq.read_metadata(source) if isinstance(source, Path) else source
                if len(numbers) == stored.num_rows:
                    self._index = numbers
                    self.header.append(names.tidy(index["name"]))

    def _read(self, places: list[int], rows: int) -> Iterator[Columns]:
        first, width = 0, len(self._stored)
        for batch in self._batches([self._stored[at] for at in places if at < width], rows):
            index = self._index[first : first + len(batch)]
            yield [
                _joined(batch.column(self._stored[at]))
                if at < width
                else pa.array(np.arange(index.start, index.stop, index.step))
                for at in places
            ]
            first += len(batch)

    def _batches(self, columns: list[str], rows: int) -> Iterator[pa.Table | pa.RecordBatch]:
        if not isinstance(self._source, Path):
            yield from (self._source.slice(at, rows) for at in range(0, len(self._source), rows))
            return
        try:
            # In nanoseconds, an INT96 date after 2262 would wrap around.
            with pq.ParquetFile(
                self._source,
                buffer_size=PARQUET_BUFFER,
                pre_buffer=False,
                coerce_int96_timestamp_unit="us",
            ) as file:
                yield from file.iter_batches(rows, columns=columns, use_threads=False)
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(error) from None

    def _damaged(self, error: Exception) -> ValueError:
        return ValueError(f"{self.name} is a damaged Parquet file: {error}")


def _joined(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
