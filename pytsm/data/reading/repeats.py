"""The one rule for rows that share a series, a time and a variable.

A few such rows are repeated measurements, and are averaged. Where they suggest that the id or the
time is incomplete, the source is refused, unless the caller says how to merge them.
"""

from typing import Literal, NoReturn

import numpy as np
import pandas as pd

from pytsm.data import clock, names
from pytsm.data.assembly import Assembly
from pytsm.data.reading import text
from pytsm.data.reading.dates import HOUR, look_like_times
from pytsm.data.reading.rows import NumberedRows, RowReader

Repeats = Literal["mean", "last", "sum"]
MOST_SHARE, MOST_ROWS = 0.1, 20
CELL = ["series", "time", "slot"]
FILE = ""  # stands for the file among the unused columns, which all have a name
TO_MERGE = "If they are repeated measurements, pass repeats='mean', 'last' or 'sum'"
TO_KEEP = "If the times count from a start, and not from midnight, pass time_format='duration'"


class RepeatCheck:
    """Watches what a reader gives and what its assemblies merge."""

    def __init__(self, reader: RowReader, repeats: Repeats | None) -> None:
        if repeats not in (None, "mean", "last", "sum"):
            raise ValueError(f"repeats must be 'mean', 'last' or 'sum', not {repeats!r}")
        self._reader, self._repeats = reader, repeats
        self._clashes: list[pd.DataFrame] = []  # CELL and "rows", where merged values differed
        self._measurements = 0
        self._latest = np.empty((2, 0), np.int64)  # each series and variable, and its last time
        self._went_back = self._jumped = False

    def new_assembly(self) -> Assembly:
        return Assembly(self._repeats or "mean", notes_clashes=self._repeats is None)

    def note_rows(self, rows: NumberedRows) -> None:
        """Takes each batch, in the source's order."""
        self._measurements += int(np.count_nonzero(np.isfinite(rows.values)))
        if self._reader.times_of_day and len(rows.series):
            self._follow_clock(rows)

    def _follow_clock(self, rows: NumberedRows) -> None:
        """Notes how the time changes from one row of a series and variable to the next."""
        slots = 0 if rows.slots is None or self._reader.value is None else rows.slots
        keys = (rows.series.astype(np.int64) << 32) + slots
        pairs = np.hstack([self._latest, [keys, clock.ticks(rows.times)]])
        pairs = pairs.take(np.argsort(pairs[0], stable=True), axis=1)
        keys, times = pairs
        same_key = keys[1:] == keys[:-1]
        self._latest = pairs[:, np.append(~same_key, True)]
        changes = np.diff(times)[same_key]
        self._went_back |= bool((changes < 0).any())
        self._jumped |= bool((np.abs(changes) > 6 * HOUR).any())

    def note_merged(self, assembly: Assembly, series: np.ndarray | None = None) -> bool:
        """Whether these are the first clashes. ``series`` are those that the assembly numbers."""
        first = not self._clashes
        for owners, times, slots, rows in assembly.clashes:
            owners = owners if series is None else series[owners]
            clashes = {"series": owners, "time": times, "slot": slots, "rows": rows}
            self._clashes.append(pd.DataFrame(clashes))
        return first and bool(self._clashes)

    def check(self, share_read: float = 1) -> None:
        """Raises an error if the rows so far should not have been merged, sorted or left out."""
        reader = self._reader
        if share_read == 1:
            reader.refuse_lost_codes()
        if self._clashes:
            # A stream assembles some rows twice.
            clashes = pd.concat(self._clashes).drop_duplicates(CELL, keep="last")
            self._check_clashes(clashes, self._measurements / share_read)
        if reader.times_of_day and reader.time_type is not None and share_read == 1:
            column = None if self._repeats else self._differing_column(None)
            if column is not None:
                self._refuse_unused(column, "times of day", TO_KEEP)
            if self._went_back and self._jumped:
                raise ValueError(
                    f"{reader.tables[0].name}: the times of day in {reader.time[0]!r} seem to pass "
                    f"midnight, and sorting would reorder them; add their dates, with time=[date, "
                    f"time]. {TO_KEEP}"
                )

    def _check_clashes(self, clashes: pd.DataFrame, measurements: float) -> None:
        reader = self._reader
        if reader.variable is None:  # a wide table's row holds several cells
            steps = clashes.assign(slot=0).groupby(CELL)["rows"].max()
        else:
            steps = clashes.set_index(CELL)["rows"]
        series, time, _ = steps.index[0]
        time = clock.with_zone(np.array([time]).astype(reader.time_type), reader.zone)
        owner = "" if reader.id is None else f" of the id {names.preview(reader.ids()[[series]])}"
        merged = f"different values for one time, such as {pd.Index(time)[0]}{owner}"
        column = self._differing_column(steps.index)
        if column == FILE:
            raise ValueError(
                f"the files hold {merged}. If each file is a series, pass file_ids=True to take "
                f"ids from their names. {TO_MERGE}"
            )
        if column is not None:
            self._refuse_unused(column, merged, TO_MERGE)
        if (
            reader.zone is None
            and reader.time_type == "M8[ns]"
            and _clocks_go_back(clashes["time"])
        ):
            raise ValueError(
                f"{reader.tables[0].name} holds {merged}, all in a night when daylight saving may "
                f"end and an hour comes twice; add each time's UTC offset. {TO_MERGE}"
            )
        if steps.sum() > MOST_ROWS and clashes["rows"].sum() > MOST_SHARE * measurements:
            raise ValueError(
                f"{reader.tables[0].name}: {steps.sum():,} rows hold {merged}; check that id= and "
                f"time= name the right columns. {TO_MERGE}"
            )

    def _refuse_unused(self, column: str, what: str, otherwise: str) -> NoReturn:
        reader = self._reader
        both = sorted([column, *reader.time], key=lambda name: "time" in name.lower())
        raise ValueError(
            f"{reader.tables[0].name}: rows with {what} differ in the unused column {column!r}; "
            f"if that is a part of their time, pass time={both}, with the date first. {otherwise}"
        )

    def _differing_column(self, cells: pd.Index | None) -> str | None:
        """An unused column of dates that differs within one of these cells, or else of a series.

        It is FILE if the rows of a cell come from several files, and have no ids. This reads the
        source again, but only if it has such columns or files.
        """
        reader, dates = self._reader, self._unused_dates()
        by_file = cells is not None and reader.id is None and len(reader.tables) > 1
        if not dates and not by_file:
            return None
        keys = ["series"] if cells is None else CELL
        unused = [*dates, FILE] if by_file else dates
        found = []
        for cursor, rows, kept in reader.read(also=dates):
            slots = 0 if rows.slots is None else rows.slots
            times = clock.ticks(rows.times)
            batch = pd.DataFrame({"series": rows.series, "time": times, "slot": slots})
            chosen = slice(None) if cells is None else pd.MultiIndex.from_frame(batch).isin(cells)
            batch = batch[keys][chosen]
            for number, name in enumerate(unused):  # numbered, since one may be named "time"
                if name == FILE:
                    batch[number] = id(cursor.table)
                else:
                    spelled, places = cursor.distinct(name, text.UNKNOWN)
                    spelled = spelled.take(places[kept][chosen])
                    batch[number] = spelled.to_numpy(zero_copy_only=False)
            found.append(batch.drop_duplicates())
        counts = pd.concat(found).groupby(keys).nunique().max()
        return next((unused[number] for number, count in counts.items() if count > 1), None)

    def _unused_dates(self) -> list[str]:
        reader, first = self._reader, self._reader.tables[0]
        used = [*reader.keys, *reader.time, *reader.value_columns, *reader.static_names]
        unused = list(dict.fromkeys([*first.other_columns(used), *first.constants]))
        for table in reader.tables:
            places = names.positions(unused, table.header)
            unused = [name for name, place in zip(unused, places, strict=True) if place >= 0]
        unused = [name for name in unused if name not in used and first.header.count(name) == 1]
        sample = next(first.batches(unused, 512), []) if unused else []
        return [name for name, cells in zip(unused, sample, strict=False) if look_like_times(cells)]


def _clocks_go_back(ticks: pd.Series) -> bool:
    """Whether all these times lie in the small hours of Sundays on which some countries do that."""
    times = pd.DatetimeIndex(ticks.to_numpy().view("M8[ns]"))
    europe = (times.month == 10) & (times.day >= 25)
    america_or_australia = times.month.isin([4, 11]) & (times.day <= 7)
    night = (times.day_of_week == 6) & times.hour.isin([1, 2, 3])
    return bool(np.all(night & (europe | america_or_australia)))
