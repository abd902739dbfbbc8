"""Finds the tables that a reader's ``source`` stands for."""

import csv
import glob
import io
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa

from pytsm.data import names
from pytsm.data.reading import text
from pytsm.data.reading.delimited import DelimitedFile
from pytsm.data.reading.options import Spelling
from pytsm.data.reading.table import ArrowTable, PandasFrame, Table

# A path, a glob, a folder, a pandas, Polars or Arrow table, or a list of those
Source: TypeAlias = Any
TABLE_SUFFIXES = {".csv", ".tsv", ".psv", ".parquet", ".pq", ".xlsx"}
TABLE_LOGS = "_delta_log", ".hoodie", "metadata/*.metadata.json"  # Delta Lake, Hudi and Iceberg


def open_tables(
    source: Source, expected: Sequence[str], spelling: Spelling, id: str | None = None
) -> list[Table]:
    """The source's tables, whose headers hold the ``expected`` names.

    With ``spelling.file_ids``, each gets the column ``id``, which holds the file's name.
    """
    file_id = id if spelling.file_ids else None
    parts = _parts(source)
    paths = [part for part in parts if isinstance(part, Path)]
    expected = [name for name in expected if name != file_id]
    tables = [
        _open_file(part, expected, spelling)
        if isinstance(part, Path)
        else _open_frame(part, spelling)
        for part in parts
    ]
    if file_id is not None:
        if len(paths) < len(parts):
            raise ValueError("file_ids=True needs files, and a data frame has no name")
        for table, name in zip(tables, _file_names(paths), strict=True):
            if names.positions([file_id], table.header)[0] >= 0:
                raise ValueError(
                    f"{table.name} has the column {file_id!r}; leave out file_ids=True"
                )
            table.add_constant(file_id, name)
    return tables


def first_table(source: Source, expected: Sequence[str], spelling: Spelling) -> Table:
    """Opens one table of what may be thousands, for a look at its columns."""
    return open_tables(_parts(source)[0], expected, spelling)[0]


def _parts(source: Source) -> list[Source]:
    if isinstance(source, list | tuple) and source:
        return [part for item in source for part in _parts(item)]
    return _paths(Path(source).expanduser()) if isinstance(source, str | os.PathLike) else [source]


def _open_frame(frame: Source, spelling: Spelling) -> Table:
    if isinstance(frame, pd.DataFrame):
        return PandasFrame(frame, spelling.decimal)
    if hasattr(frame, "collect_schema") and hasattr(frame, "collect"):  # a Polars LazyFrame
        frame = frame.collect()
    if hasattr(frame, "__arrow_c_stream__") and not isinstance(frame, pd.Series):
        # Polars' own conversion avoids string views, which pyarrow 17 cannot compute on.
        return ArrowTable(pa.table(frame.to_arrow() if hasattr(frame, "to_arrow") else frame))
    raise TypeError(
        "source must be a path, a glob, or a pandas, Polars or Arrow table, "
        f"not {type(frame).__name__}"
    )


def _file_names(paths: list[Path]) -> list[str]:
    """Without their endings, and with as much of their folders as tells them apart."""
    bare = [
        path.absolute().with_name(path.name.removesuffix(".gz")).with_suffix("") for path in paths
    ]
    root = os.path.commonpath([path.parent for path in bare])
    if len({path.name for path in bare}) == 1 < len(bare):  # such as 7/vitals.csv, 8/vitals.csv
        bare = [path.parent for path in bare]
    elif len({path.name for path in bare}) == len(bare):
        return [path.name for path in bare]
    return [path.relative_to(root).as_posix() for path in bare]


def _paths(source: Path) -> list[Path]:
    if source.is_file():
        return [source]
    if source.is_dir():
        found = [
            path
            for path in source.rglob("*")
            if TABLE_SUFFIXES & set(map(str.lower, path.suffixes))
            and not any(
                part.startswith((".", "_", "~$")) for part in path.relative_to(source).parts
            )
        ]
    elif source.exists():
        raise ValueError(f"{source} can be read only once, like a pipe; save it to a file first")
    else:
        found = list(map(Path, glob.glob(str(source), recursive=True)))  # noqa: PTH207
    if paths := [path for path in found if path.is_file()]:
        _refuse_logged_table(paths)
        return sorted(paths, key=_natural_order)
    raise FileNotFoundError(
        f"{source} holds no CSV, TSV, Parquet or Excel file"
        if source.is_dir()
        else f"no such file: {source}"
    )


def _natural_order(path: Path) -> list[str | int]:
    """Puts part-2 before part-10."""
    parts = re.split(r"([0-9]+)", str(path))
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def _refuse_logged_table(paths: list[Path]) -> None:
    folders = {path.absolute().parent for path in paths if path.suffix == ".parquet"}
    for folder in folders.union(*(folder.parents for folder in folders)):
        if any(glob.glob(log, root_dir=folder) for log in TABLE_LOGS):  # noqa: PTH207
            raise ValueError(
                f"{folder} is a Delta, Hudi or Iceberg table, which also keeps removed rows; "
                "load it by its log, as polars.read_delta does, and pass that as the source"
            )


def _open_file(path: Path, expected: Sequence[str], spelling: Spelling) -> Table:
    with path.open("rb") as file:
        magic = file.read(4)
    if magic in (b"PK\3\4", b"\xd0\xcf\x11\xe0"):
        return _open_workbook(path, expected, spelling)
    is_parquet = magic == b"PAR1" or path.suffix == ".parquet"
    table = ArrowTable(path) if is_parquet else DelimitedFile(str(path), path, expected, spelling)
    for folder in path.parent.parts:  # each one that is named key=value adds a column
        key, equals, value = unquote(folder).partition("=")
        if equals and key not in table.header:
            table.add_constant(key, "" if value == "__HIVE_DEFAULT_PARTITION__" else value)
    return table


def _open_workbook(path: Path, expected: Sequence[str], spelling: Spelling) -> Table:
    """A sheet is read as the CSV file that it would make, so that the same rules hold for it."""
    from python_calamine import CalamineError, CalamineWorkbook  # only workbooks need it

    try:
        book = CalamineWorkbook.from_path(str(path))
        sheets = {
            name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(
                skip_empty_area=False
            )
            for name in book.sheet_names
            if spelling.sheet is None or names.fold(name) == names.fold(spelling.sheet)
        }
    except CalamineError as error:
        raise ValueError(
            f"{path} is no workbook ({error}); unpack it if it is a zip archive"
        ) from None
    filled = [name for name, rows in sheets.items() if rows]
    wanted = set(map(names.fold, expected))
    chosen = [
        name
        for name in filled
        if any(wanted <= set(map(names.fold, row)) for row in sheets[name][:200])
    ] or filled
    if len(chosen) != 1:
        raise ValueError(
            f"{path} has the sheets {names.preview(book.sheet_names)}; "
            "choose one that holds a table with sheet="
        )
    content = _as_csv(sheets[chosen[0]], spelling.decimal)
    as_csv = replace(spelling, separator=",", encoding="utf-8")
    return DelimitedFile(f"{path}, sheet {chosen[0]!r}", content, expected, as_csv)


def _as_csv(rows: Iterable[Iterable[object]], decimal: str | None) -> bytes:
    content = io.StringIO()
    csv.writer(content).writerows([text.from_object(cell, decimal) for cell in row] for row in rows)
    return content.getvalue().encode()
