"""read_panel and read_visits."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pytsm.data.assembly import Assembly
from pytsm.data.cells import Cells
from pytsm.data.panel import Panel
from pytsm.data.reading.rows import RowReader
from pytsm.data.reading.text import Format
from pytsm.data.visits import Visits


def read_panel(
    source: Any,
    id: str | None = "id",
    time: str | None = "time",
    variable: str | None = None,
    value: str | None = None,
    columns: Sequence[str] | None = None,
    *,
    static: Any = None,
    categorical: Sequence[str] = (),
    **format: Any,
) -> Panel:
    """Reads a long table (``variable`` and ``value``) or a wide one (``columns``) as a Panel.

    ``source`` is a CSV, TSV or Parquet file, a glob, a folder, a pandas, Polars or Arrow table,
    or a list of them. Rows may stand in any order. Repeated measurements are averaged.

    id: the column of series ids; None for one series.
    time: the column of numbers, dates or durations; None if a wide table's rows are the steps.
    columns: the variables to read, in this order. By default all, and a long table's sorted.
    static: a list of columns with one value a series, or a table of them with the column ``id``.
    categorical: static columns whose numbers stand for categories.
    format: ``decimal``, ``dayfirst``, ``time_format``, ``timezone``, ``missing``, ``encoding``.
    """
    reader = panel_reader(source, id, time, variable, value, columns, static, categorical, format)
    times, cells, ids, lengths, variables = _assemble(reader, sparse=False)
    return Panel._of_series(
        times,
        cells,
        ids,
        lengths,
        variables=variables,
        timezone=reader.zone,
        **reader.series_fields(),
    )


def read_visits(
    source: Any,
    id: str = "id",
    time: str = "time",
    code: str = "code",
    *,
    static: Any = None,
    categorical: Sequence[str] = (),
    **format: Any,
) -> Visits:
    """Reads a table with a row for each code given to a patient at a time.

    A patient's rows with one time make a visit, in which a repeated code counts once. Codes are
    text. A row without a code makes an empty visit, and one with only an id a patient without
    visits. The other arguments are those of ``read_panel``.
    """
    reader = RowReader(source, id, time, code, None, None, static, categorical, Format(**format))
    times, cells, ids, lengths, codes = _assemble(reader, sparse=True)
    return Visits._of_series(
        times, cells, ids, lengths, codes=codes, timezone=reader.zone, **reader.series_fields()
    )


def panel_reader(
    source: Any,
    id: str | None,
    time: str | None,
    variable: str | None,
    value: str | None,
    columns: Sequence[str] | None,
    static: Any,
    categorical: Sequence[str],
    format: dict[str, Any],
) -> RowReader:
    if (variable is None) != (value is None):
        raise ValueError("a long table needs both variable= and value=; a wide one takes columns=")
    spelling = Format(**format)
    return RowReader(source, id, time, variable, value, columns, static, categorical, spelling)


def _assemble(
    reader: RowReader, sparse: bool
) -> tuple[np.ndarray, Cells, np.ndarray, np.ndarray, tuple[str, ...]]:
    assembly = Assembly()
    for _, rows, _ in reader.read():
        rows.add_to(assembly)
    ids, (variables, places) = reader.ids(), reader.variables()
    times, cells, lengths = assembly.finish(len(ids), places, reader.time_type, sparse)
    return times, cells, ids, lengths, variables
