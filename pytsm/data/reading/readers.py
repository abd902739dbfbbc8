"""read_panel and read_visits."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import pandas as pd

from pytsm.data.panel import Panel
from pytsm.data.reading.repeats import RepeatCheck, Repeats
from pytsm.data.reading.rows import RowReader
from pytsm.data.reading.sources import Source
from pytsm.data.reading.units import Units
from pytsm.data.visits import Visits

Result = TypeVar("Result", Panel, Visits)


def read_panel(
    source: Source,
    id: str | None = "id",
    time: str | Sequence[str] | None = "time",
    variable: str | None = None,
    value: str | None = None,
    columns: Sequence[str] | None = None,
    *,
    static: Sequence[str] | Source | None = None,
    categorical: Sequence[str] = (),
    ids: Iterable[object] | None = None,
    origin: pd.Series | None = None,
    repeats: Repeats | None = None,
    occurrences: bool | None = None,
    units: Units | None = None,
    **spelling: Any,
) -> Panel:
    """Reads a long table (``variable`` and ``value``) or a wide one (``columns``).

    Args:
        source: A CSV, TSV, Parquet or Excel file, a glob, a folder, a pandas, Polars or Arrow
            table, or a list of them. Rows may stand in any order.
        id: The column of series ids; None for one series.
        time: The column of numbers, dates or durations, or a date's and a clock time's columns.
            None if a wide table's rows are the steps.
        variable: A long table's column of variable names.
        value: A long table's column of values.
        columns: The variables to read, in this order. By default all, and a long table's sorted.
        static: A list of columns with one value a series, or a table of them with the id column.
        categorical: Static columns whose numbers stand for categories.
        ids: The series to give, in this order. One without rows is kept, with no steps.
        origin: A Series of times by id, such as admissions. Times then count from it.
        repeats: How to merge values that share a series, a time and a variable. By default a
            few are averaged, and those that suggest a wrong ``id`` or ``time`` raise an error.
        occurrences: Whether a long table's code without a value is kept, as a variable that is 1.
        units: For a long table with a column of units. "split" makes a variable for each unit,
            and "ignore" leaves the column out. By default a variable's second unit raises an error.
        spelling: ``decimal``, ``dayfirst``, ``time_format``, ``timezone``, ``missing``,
            ``bounds``, ``skip_incomplete``, ``file_ids``, ``encoding``, ``separator``,
            ``header`` and ``sheet``; see :class:`Spelling`.

    Returns:
        A Panel with a row for each series.

    Example:
        >>> panel = pytsm.read_panel("labs.csv", "patient", "taken", "test", "result")
    """
    check_layout(variable, value)
    reader = RowReader(
        source,
        id,
        time,
        variable,
        value,
        columns,
        static=static,
        categorical=categorical,
        ids=ids,
        origin=origin,
        occurrences=occurrences,
        units=units,
        **spelling,
    )
    return assemble(Panel, reader, repeats)


def read_visits(
    source: Source,
    id: str = "id",
    time: str | Sequence[str] = "time",
    code: str = "code",
    **options: Any,
) -> Visits:
    """Reads a table with a row for each code given to a patient at a time.

    A patient's rows with one time make a visit, in which a repeated code counts once. A row
    without a code makes an empty visit, and one with only an id a patient without visits.

    Args:
        source: As for :func:`read_panel`, like ``id`` and ``time``.
        code: The column of codes, which are read as text.
        options: ``static``, ``categorical``, ``ids``, ``origin`` and the ``spelling`` options
            of :func:`read_panel`.

    Returns:
        Visits with a row for each patient.

    Example:
        >>> visits = pytsm.read_visits("claims.csv", "patient", "date", "diagnosis")
    """
    reader = RowReader(source, id, time, code, None, None, occurrences=True, **options)
    return assemble(Visits, reader, repeats=None)


def check_layout(variable: str | None, value: str | None) -> None:
    if (variable is None) != (value is None):
        raise ValueError("a long table needs both variable= and value=; a wide one takes columns=")


def assemble(result: type[Result], reader: RowReader, repeats: Repeats | None) -> Result:
    """Reads all rows into a Panel or Visits."""
    merging = RepeatCheck(reader, repeats)
    assembly = merging.new_assembly()
    for _, rows, _ in reader.read():
        merging.note_rows(rows)
        rows.add_to(assembly)
    ids, (columns, places) = reader.ids(), reader.variables()
    times, cells, lengths = assembly.finish(
        len(ids), places, reader.time_type, len(columns), sparse=result is Visits
    )
    merging.note_merged(assembly)
    merging.check()
    fields = reader.series_fields()
    if result is Visits:
        fields["codes"] = columns
    else:
        fields |= {"variables": columns, "occurrences": reader.occurrence_names()}
    return result.of_series(times, cells, ids, lengths, timezone=reader.zone, **fields)
