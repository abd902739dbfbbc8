"""A table that is read a batch at a time, and its forms in memory and in Parquet."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from pytsm.data import names

Columns = list[pa.Array]


class Table(ABC):
    name: str  # for messages
    header: list[str]
    separator = ""  # text files only

    @abstractmethod
    def _read(self, places: list[int], rows: int) -> Iterator[Columns]: ...

    def batches(self, wanted: Sequence[str], rows: int) -> Iterator[Columns]:
        """These columns, about ``rows`` rows at a time."""
        places = self.find(wanted)
        distinct = list(dict.fromkeys(places))
        for columns in self._read(distinct, rows):
            by_place = dict(zip(distinct, columns, strict=True))
            yield [by_place[place] for place in places]

    def find(self, wanted: Sequence[str]) -> list[int]:
        """Where these columns stand, whatever their case and outer spaces."""
        distinct = list(dict.fromkeys(wanted))
        places = dict(zip(distinct, names.positions(distinct, self.header).tolist(), strict=True))
        uses = Counter(label.strip() for label in self.header)
        for name, place in places.items():
            if uses[name.strip() if place < 0 else self.header[place].strip()] > 1:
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
        labels = [label.strip() for label in self.header]
        return [n for n in labels if n and not n.startswith(("Unnamed: ", "__index_level_"))]


class Frame(Table):
    """A pandas data frame. Its named index levels count as columns."""

    name = "the data frame"

    def __init__(self, frame: pd.DataFrame) -> None:
        self._columns = [column for _, column in frame.items()]
        self.header = list(map(str, frame.columns))
        for level, label in enumerate(frame.index.names):
            if label is None and isinstance(frame.index, pd.DatetimeIndex | pd.TimedeltaIndex):
                label = "time"
            if label is not None and str(label) not in self.header:
                self._columns.append(frame.index.get_level_values(level).to_series())
                self.header.append(str(label))

    def _read(self, places: list[int], rows: int) -> Iterator[Columns]:
        for first in range(0, len(self._columns[0]), rows):
            yield [_from_pandas(self._columns[at].iloc[first : first + rows]) for at in places]


class ArrowFrame(Table):
    name = "the data frame"

    def __init__(self, table: pa.Table) -> None:
        self._table, self.header = table, table.column_names

    def _read(self, places: list[int], rows: int) -> Iterator[Columns]:
        for first in range(0, len(self._table), rows):
            yield [_joined(self._table.column(at).slice(first, rows)) for at in places]


class ParquetFile(Table):
    """Folders above it that are named ``key=value`` add a column each."""

    def __init__(self, path: Path) -> None:
        self.name, self._path = str(path), path
        try:
            self._stored = pq.read_schema(path).names
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(error) from None
        pairs = [unquote(part).partition("=") for part in path.parent.parts if "=" in part]
        self.partitions = {key: value for key, _, value in pairs if key not in self._stored}
        self.header = [*self._stored, *self.partitions]

    def named_columns(self) -> list[str]:
        return [name for name in super().named_columns() if name not in self.partitions]

    def _read(self, places: list[int], rows: int) -> Iterator[Columns]:
        wanted = [self.header[place] for place in places]
        stored = [name for name in wanted if name not in self.partitions]
        try:
            with pq.ParquetFile(self._path, buffer_size=1 << 16, pre_buffer=False) as file:
                for batch in file.iter_batches(rows, columns=stored, use_threads=False):
                    yield [self._column(batch, name) for name in wanted]
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(error) from None

    def _column(self, batch: pa.RecordBatch, name: str) -> pa.Array:
        if name not in self.partitions:
            return batch.column(name)
        value = self.partitions[name]
        return pa.repeat("" if value == "__HIVE_DEFAULT_PARTITION__" else value, len(batch))

    def _damaged(self, error: Exception) -> ValueError:
        return ValueError(f"{self.name} is a damaged Parquet file: {error}")


def _joined(column: Any) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _from_pandas(column: pd.Series) -> pa.Array:
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.start_time
    if column.dtype == object and pd.api.types.infer_dtype(column) not in ("string", "date"):
        # Arrow would give all objects the first one's type and time zone; their text keeps each.
        return pa.array(np.where(column.isna(), None, column.astype(str)), pa.string())
    return _joined(pa.array(column, from_pandas=True))
