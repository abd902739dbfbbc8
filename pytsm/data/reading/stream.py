"""Reads a history larger than memory as a sequence of Panels."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pytsm.data import clock, windows
from pytsm.data.panel import Panel
from pytsm.data.reading.readers import check_layout
from pytsm.data.reading.repeats import RepeatCheck, Repeats
from pytsm.data.reading.rows import NumberedRows, RowReader
from pytsm.data.reading.sources import Source
from pytsm.data.windows import window_shape

CHUNK_VALUES = 1 << 22
WindowSize = int | clock.Duration | None


def stream_panels(
    source: Source,
    id: str | None = "id",
    time: str | Sequence[str] | None = "time",
    variable: str | None = None,
    value: str | None = None,
    columns: Sequence[str] | None = None,
    *,
    size: WindowSize = None,
    stride: WindowSize = None,
    chunk_rows: int | None = None,
    repeats: Repeats | None = None,
    **options: Any,
) -> "PanelStream":
    """The rows of ``read_panel(...).windows(size, stride)``, a chunk of the source at a time.

    Memory holds one chunk, the ids, and the last window of each series that has not ended.

    Args:
        source: As for :func:`read_panel`, like ``id``, ``time``, ``variable``, ``value``,
            ``columns``, ``repeats`` and the other ``options``.
        size: Of a window. Each series' rows must then come in order of time; series may be
            interleaved, and may span files. Without it, the rows are whole series.
        stride: From one window to the next; by default ``size``.
        chunk_rows: About how many source rows to hold; by default four million values.

    Returns:
        An iterable of Panels.

    Example:
        >>> for windows in pytsm.stream_panels("history.parquet", size="6h"): ...
    """
    if size is None and stride is not None:
        raise ValueError("stride= needs size=")
    if size is not None:
        window_shape(size, stride, np.empty(0, "M8[ns]"))
    if chunk_rows is not None and chunk_rows < 1:
        raise ValueError(f"chunk_rows must be at least 1, not {chunk_rows}")
    check_layout(variable, value)
    reader = RowReader(source, id, time, variable, value, columns, **options)
    return PanelStream(reader, size, stride, chunk_rows, repeats)


class PanelStream:
    """An iterable of Panels. ``rows_read`` of ``total_rows`` source rows tell its progress."""

    def __init__(
        self,
        reader: RowReader,
        size: WindowSize,
        stride: WindowSize,
        chunk_rows: int | None,
        repeats: Repeats | None,
    ) -> None:
        self._reader, self._size, self._stride = reader, size, stride
        self._repeats = repeats
        width = max(len(reader.value_columns), 1)
        self._chunk_rows = chunk_rows or max(CHUNK_VALUES // (width + 3), 1)
        self._batch_rows = max(self._chunk_rows // 8, min(self._chunk_rows, 512))
        # Knowing where each series ends lets its rows go as soon as it has.
        self._last_rows, self.total_rows = reader.survey(self._batch_rows)
        self.ids = reader.ids()
        self.variables, self._places = reader.variables()
        self._fields = reader.series_fields()
        self._fields["occurrences"] = reader.occurrence_names()
        self.rows_read = 0

    def __iter__(self) -> Iterator[Panel]:
        return self._chunks(_Cutter(len(self.ids), self._size, self._stride))

    def parts(self, overlap: int) -> Iterator[Panel]:
        """The series, not their windows, in parts. Each repeats ``overlap`` steps of the last."""
        return self._chunks(_Cutter(len(self.ids), None, None, overlap))

    def _chunks(self, cutter: "_Cutter") -> Iterator[Panel]:
        self.rows_read = 0
        held: list[NumberedRows] = []
        given = np.zeros(len(self.ids), bool)  # the series that ended in an earlier chunk
        fresh = carried = 0  # the held rows that are new, and those kept from the last chunk
        merging = RepeatCheck(self._reader, self._repeats)
        for cursor, rows, kept in self._reader.read(self._batch_rows):
            if (late := cutter.too_late(rows)).any():
                raise cursor.error(
                    int(np.flatnonzero(kept)[late.argmax()]),
                    self._reader.time[0],
                    "the time lies before an earlier row's of its series; "
                    "to stream windows, sort the source by time, or by id and time",
                )
            merging.note_rows(rows)
            held.append(rows)
            self.rows_read += cursor.size
            fresh += cursor.size
            if fresh < max(self._chunk_rows, carried) and self.rows_read < self.total_rows:
                continue
            ended = self._last_rows < self.rows_read
            present = ended & ~given
            for rows in held:
                present[rows.series] = True
            series, given = np.flatnonzero(present), ended
            panel, since = cutter.cut(self._panel(held, series, merging), series, ended[series])
            held = [rows.take(~ended[rows.series]) for rows in held]
            held = [rows.take(_reached(rows, series, since)) for rows in held]
            held = [rows for rows in held if len(rows.series)]
            fresh, carried = 0, sum(len(rows.series) for rows in held)
            if len(panel):
                yield panel

    def _panel(self, held: list[NumberedRows], series: np.ndarray, merging: RepeatCheck) -> Panel:
        assembly, local = merging.new_assembly(), np.empty(len(self.ids), np.int32)
        local[series] = np.arange(len(series))
        for rows in held:
            rows._replace(series=local[rows.series]).add_to(assembly)
        times, cells, lengths = assembly.finish(
            len(series), self._places, self._reader.time_type, len(self.variables)
        )
        # A check may read the source again, so only the first clashes and the end get one.
        if merging.note_merged(assembly, series) or self.rows_read == self.total_rows:
            merging.check(self.rows_read / self.total_rows)
        return Panel.of_series(
            times,
            cells,
            self.ids[series],
            lengths,
            variables=self.variables,
            timezone=self._reader.zone,
            **self._fields | {"_static": self._fields["_static"][series]},
        )


def _units_between(earlier: np.ndarray, later: np.ndarray, unit: int) -> np.ndarray:
    """``(later - earlier) // unit``, whose difference may not fit 64 bits."""
    return later // unit - earlier // unit - (later % unit < earlier % unit)


def _reached(rows: NumberedRows, series: np.ndarray, since: np.ndarray) -> np.ndarray:
    return clock.ticks(rows.times) >= since[np.searchsorted(series, rows.series)]


class _Cutter:
    """Cuts the windows that later rows cannot change, and remembers where each series resumes."""

    def __init__(
        self, count: int, size: WindowSize, stride: WindowSize, overlap: int | None = None
    ) -> None:
        self._size, self._stride, self._overlap = size, stride, overlap
        self._begun = np.zeros(count, bool)
        self._floor = np.zeros(count, np.int64)  # the earliest time that may still come
        self._next = np.zeros(count, np.int64)  # the next window's time, or the steps before it

    def too_late(self, rows: NumberedRows) -> np.ndarray:
        return self._begun[rows.series] & (clock.ticks(rows.times) < self._floor[rows.series])

    def cut(self, panel: Panel, series: np.ndarray, ended: np.ndarray) -> tuple[Panel, np.ndarray]:
        """The finished rows, and the time from which each series' steps are needed again."""
        if not len(panel.storage.ticks):
            whole = ended & (self._size is None)
            return panel[whole], clock.ticks(panel.starts)
        settled = np.maximum(panel.lengths - ~ended, 0)  # more rows may come for a last step
        if self._overlap is not None:
            finished = panel.cut(np.arange(len(panel)), np.zeros_like(settled), settled)
            since = _time_of_step(panel, np.maximum(settled - self._overlap, 0))
        elif self._size is None:
            return panel[ended], clock.ticks(panel.starts)
        else:
            size, stride, timed = window_shape(self._size, self._stride, panel.starts)
            cut = self._by_duration if timed else self._by_steps
            finished, since = cut(panel, series, settled, size, stride)
        ends = clock.ticks(panel.ends)
        self._floor = self._floor.astype(np.result_type(self._floor, ends), copy=False)
        self._begun[series], self._floor[series] = panel.lengths > 0, ends
        return finished, since

    def _by_duration(
        self, panel: Panel, series: np.ndarray, settled: np.ndarray, size: int, stride: int
    ) -> tuple[Panel, np.ndarray]:
        lengths, ends = panel.lengths, clock.ticks(panel.ends)
        origins = np.where(self._begun[series], self._next[series], clock.ticks(panel.starts))
        unit = math.gcd(size, stride)
        elapsed = _units_between(np.repeat(origins, lengths), clock.ticks(panel.times), unit)
        rows, skips, counts = windows.by_duration(elapsed, lengths, size // unit, stride // unit)
        done = skips + counts <= settled[rows]
        beyond_first = _units_between(origins, ends, unit) - size // unit
        resume = origins + stride * np.maximum(beyond_first // (stride // unit) + 1, 0)
        self._next[series] = resume
        return panel.cut(rows[done], skips[done], counts[done]), np.minimum(resume, ends)

    def _by_steps(
        self, panel: Panel, series: np.ndarray, settled: np.ndarray, size: int, stride: int
    ) -> tuple[Panel, np.ndarray]:
        first = self._next[series]
        rows, skips, counts = windows.by_steps(settled - first, size, stride)
        resume = first + stride * np.bincount(rows, minlength=len(series))
        dropped = np.minimum(resume, settled)
        self._next[series] = resume - dropped
        return panel.cut(rows, skips + first[rows], counts), _time_of_step(panel, dropped)


def _time_of_step(panel: Panel, steps: np.ndarray) -> np.ndarray:
    return panel.storage.ticks.take(panel.storage.firsts + steps, mode="clip")
