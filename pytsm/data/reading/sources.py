"""Finds the tables that a reader's ``source`` stands for."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from pytsm.data.reading.delimited import DelimitedFile
from pytsm.data.reading.table import ArrowFrame, Frame, ParquetFile, Table

TABLE_SUFFIXES = {".csv", ".tsv", ".parquet", ".pq"}


def open_tables(source: Any, expected: Sequence[str], encoding: str) -> list[Table]:
    """A path, a glob, a folder, a data frame, or a list of those. Headers hold ``expected``."""
    if isinstance(source, list | tuple) and source:
        return [table for part in source for table in open_tables(part, expected, encoding)]
    if isinstance(source, str | os.PathLike):
        return [_open_file(path, expected, encoding) for path in _paths(Path(source).expanduser())]
    if isinstance(source, pd.DataFrame):
        return [Frame(source)]
    if hasattr(source, "collect_schema") and hasattr(source, "collect"):  # a Polars LazyFrame
        source = source.collect()
    if hasattr(source, "__arrow_c_stream__") and not isinstance(source, pd.Series):
        return [ArrowFrame(pa.table(source))]
    raise TypeError(
        "source must be a path, a glob, or a pandas, Polars or Arrow table, "
        f"not {type(source).__name__}"
    )


def _paths(source: Path) -> list[Path]:
    if source.is_file():
        return [source]
    if source.is_dir():
        found = [
            path
            for path in source.rglob("*")
            if TABLE_SUFFIXES & set(map(str.lower, path.suffixes))
            and not any(part.startswith((".", "_")) for part in path.relative_to(source).parts)
        ]
    elif source.exists():
        raise ValueError(f"{source} can be read only once, like a pipe; save it to a file first")
    else:
        found = list(map(Path, glob.glob(str(source), recursive=True)))  # noqa: PTH207
    if paths := [path for path in found if path.is_file()]:
        return sorted(paths, key=_natural_order)
    raise FileNotFoundError(
        f"{source} holds no CSV, TSV or Parquet file"
        if source.is_dir()
        else f"no such file: {source}"
    )


def _natural_order(path: Path) -> list[str | int]:
    """Puts part-2 before part-10."""
    parts = re.split(r"([0-9]+)", str(path))
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def _open_file(path: Path, expected: Sequence[str], encoding: str) -> Table:
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"PAR1" or path.suffix == ".parquet":
        return ParquetFile(path)
    if magic == b"PK\3\4":
        raise ValueError(f"{path} is a workbook or a zip archive; save or unpack it as CSV")
    return DelimitedFile(path, encoding, expected)
