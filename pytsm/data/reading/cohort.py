"""Which series a reader gives, in what order, and from when their times count."""

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
import pyarrow as pa

from pytsm.data import clock, moments, names
from pytsm.data.ids import spelled
from pytsm.data.reading import text
from pytsm.data.reading.cursor import Cursor
from pytsm.data.reading.dates import Times
from pytsm.data.reading.ids import Numbering, id_array, is_typed_text

NO_ID, OUTSIDE = -1, -2  # in place of a row's series
TOTALS = "total", "totals", "grand total", "sum"


class Cohort:
    """Numbers the series: as the caller's ``ids`` list them, or else as they appear."""

    def __init__(
        self, column: str | None, ids: Iterable[object] | None, origin: pd.Series | None
    ) -> None:
        if column is None and (ids is not None or origin is not None):
            raise ValueError("ids= and origin= are matched by id, so they need id=")
        self.column, self._numbering = column, Numbering()
        self._size: int | None = None  # of a cohort that the caller chose
        self._text_ids = False
        if ids is not None:
            ids = list(ids) if isinstance(ids, Iterator) else ids
            self._numbering.add(_keys(ids, "ids"))
            self._size = len(self._numbering)
            self._text_ids = isinstance(next(iter(ids)), str)
        self._has_rows = np.zeros(self._size or 0, bool)
        self._origin = None if origin is None else _Origin(origin)

    def __len__(self) -> int:
        return len(self._numbering) if self._size is None else self._size

    def series(self, cursor: Cursor) -> np.ndarray:
        """Each row's series, or NO_ID, or OUTSIDE."""
        if self.column is None:
            return np.repeat(self._numbering.add(pa.array(["0"])), cursor.size)
        keys, places = cursor.ids(self.column)
        numbers = self._numbering.add(keys)
        if self._size is None:
            self._text_ids |= is_typed_text(cursor.table, cursor[self.column])
        else:
            numbers[numbers >= self._size] = OUTSIDE
            self._has_rows[numbers[numbers >= 0]] = True
        return numbers[places]

    def find(self, keys: pa.Array) -> np.ndarray:
        """The series with these ids; -1 for any other id."""
        numbers = self._numbering.find(keys)
        return np.where(numbers < len(self), numbers, -1)

    def since_origin(self, cursor: Cursor, times: Times, needed: np.ndarray) -> Times:
        """The times of the rows under the mask ``needed``, less their series' origin."""
        if self._origin is None or self.column is None:
            return times
        return self._origin.subtract(cursor, self.column, times, needed)

    def ids(self, has_times: bool) -> np.ndarray:
        """Where rows have times, a row of totals lacks one, and so never becomes a series."""
        keys = self._numbering.keys()
        own, outside = keys[: len(self)], keys[len(self) :]
        if not has_times and self._size is None and own[-1].lower() in TOTALS:
            raise ValueError(
                f"the last id, {own[-1]!r}, looks like a row of totals; remove that row, or list "
                "the series with ids="
            )
        rows = None if self._origin is None else self._origin.row_numbers
        if rows is not None and set(keys) != set(map(str, rows)):
            raise ValueError(
                "origin's index looks like pandas' row numbers, not like ids; use set_index(the "
                "column of ids), or origin.rename_axis('id') if these are the ids"
            )
        if outside:  # a series without rows is fine, unless its id is just spelled another way
            unpadded = {key.lstrip("0") for key in outside}
            empty = [own[place] for place in np.flatnonzero(~self._has_rows)]
            misspelled = [key for key in empty if key.lstrip("0") in unpadded]
            if misspelled or len(empty) == len(own) > 1:
                raise ValueError(
                    f"ids holds {names.preview((misspelled or empty)[:3])}, but the source's ids "
                    f"look like {names.preview(outside[:3])}; spell them alike, leading zeros too"
                )
        return id_array(pa.array(own), self._text_ids)


class _Origin:
    def __init__(self, origin: pd.Series) -> None:
        if not isinstance(origin, pd.Series):
            raise TypeError(
                f"origin must be a pandas Series of times by id, not {type(origin).__name__}"
            )
        rows = pd.RangeIndex(len(origin))
        # pandas' default index holds ids only if the source's ids are just those numbers.
        self.row_numbers = rows if origin.index.name is None and origin.index.equals(rows) else None
        origin = origin.dropna()
        origin = origin[~pd.MultiIndex.from_arrays([origin.index, origin]).duplicated()]
        self._given, self._numbering = origin, Numbering()
        repeated = pd.Index(self._numbering.add(_keys(origin.index, "origin"))).duplicated()
        if repeated.any():
            raise ValueError(
                f"origin gives the id {names.preview(origin.index[repeated][:1])} two times"
            )
        self._times: np.ndarray | None = None  # on the source's clock, once that is known

    def subtract(self, cursor: Cursor, id: str, times: Times, needed: np.ndarray) -> Times:
        if self._times is None:
            try:
                self._times = moments.like(self._given, times.values, times.zone)
            except ValueError as error:
                raise ValueError(f"origin does not fit the source's times: {error}") from None
        keys, places = cursor.ids(id)
        found = self._numbering.find(keys)[places]
        with cursor.blaming(id):
            problem = "has no time in origin; give it one, or choose the series with ids="
            text.refuse_any(needed & (found < 0), keys.take(places), problem)
            origins = self._times[found]
            if clock.is_clock(origins):
                span = clock.ticks(times.values).astype(float) - clock.ticks(origins)
                problem = "has a time over 292 years from its origin, which is out of range"
                text.refuse_any(needed & (np.abs(span) >= 2**63), keys.take(places), problem)
                ticks = clock.ticks(times.values) - clock.ticks(origins)
                return Times(ticks.view("m8[ns]"), times.known)
        return Times(times.values - origins, times.known)


def _keys(ids: Iterable[object], argument: str) -> pa.Array:
    """A caller's ids, spelled as a source's are."""
    if isinstance(ids, str) or np.ndim(ids) > 1:  # type: ignore[arg-type]
        raise TypeError(f"{argument} must be a list of ids, such as one column of a table")
    index = pd.Index(list(ids))
    if not len(index) or index.hasnans:
        raise ValueError(f"{argument} must hold at least one id, and no missing one")
    return text.without_point_zero(pa.array(spelled(index), pa.string()))
