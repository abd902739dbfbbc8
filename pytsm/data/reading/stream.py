"""Reads a history larger than memory as a sequence of Panels."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pytsm.data import clock, windows
from pytsm.data.assembly import Assembly
from pytsm.data.panel import Panel
from pytsm.data.reading.readers import panel_reader
from pytsm.data.reading.rows import RowReader, Rows
from pytsm.data.sequences import window_shape

CHUNK_VALUES = 1 << 22


def stream_panels(
    source: Any,
    id: str | None = "id",
    time: str | None = "time",
    variable: str | None = None,
    value: str | None = None,
    columns: Sequence[str] | None = None,
    *,
    size: int | clock.Duration | None = None,
    stride: int | clock.Duration | None = None,
    chunk_rows: int | None = None,
    static: Any = None,
    categorical: Sequence[str] = (),
    **format: Any,
) -> "PanelStream":
    """The rows of ``read_panel(...).windows(size, stride)``, a chunk of the source at a time.

    Without ``size``, the rows are whole series. With it, each series' rows must come in order of
    time; series may be interleaved, and may span chunks and files. Memory holds about
    ``chunk_rows`` rows (by default four million values), the ids, and the last window of each
    series that has not ended.
    """
    if size is None and stride is not None:
        raise ValueError("stride= needs size=")
    if size is not None:
        window_shape(size, stride, np.empty(0, "M8[ns]"))
    if chunk_rows is not None and chunk_rows < 1:
        raise ValueError(f"chunk_rows must be at least 1, not {chunk_rows}")
    reader = panel_reader(source, id, time, variable, value, columns, static, categorical, format)
    return PanelStream(reader, size, stride, chunk_rows)


class PanelStream:
    """An iterable of Panels. ``rows_read`` of ``total_rows`` source rows tell its progress."""

    def __init__(self, reader: RowReader, size: Any, stride: Any, chunk_rows: int | None) -> None:
        self._reader, self._size, self._stride = reader, size, stride
        self._chunk_rows = chunk_rows or max(CHUNK_VALUES // (reader.width + 3), 1)
        self._batch_rows = max(self._chunk_rows // 8, min(self._chunk_rows, 512))
        # Knowing where each series ends lets its rows go as soon as it has.
        self._last_rows, self.total_rows = reader.survey(self._batch_rows)
        self.ids = reader.ids()
        self.variables, self._places = reader.variables()
        self._fields = reader.series_fields()
        self.rows_read = 0

    def __iter__(self) -> Iterator[Panel]:
        return self._chunks(_Cutter(len(self.ids), self._size, self._stride))

    def parts(self, overlap: int) -> Iterator[Panel]:
        """The series, not their windows, in parts. Each repeats ``overlap`` steps of the last."""
        return self._chunks(_Cutter(len(self.ids), None, None, overlap))

    def _chunks(self, cutter: "_Cutter") -> Iterator[Panel]:
        self.rows_read = 0
        held: list[Rows] = []
        given = np.zeros(len(self.ids), bool)
        fresh = carried = 0
        for cursor, rows, kept in self._reader.read(self._batch_rows):
            if (late := cutter.too_late(rows)).any():
                raise cursor.error(
                    int(np.flatnonzero(kept)[late.argmax()]),
                    str(self._reader.time),
                    "the time lies before an earlier row's of its series; "
                    "to stream windows, sort the source by time, or by id and time",
                )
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
            panel, since = cutter.cut(self._panel(held, series), series, ended[series])
            held = [rows.take(~ended[rows.series]) for rows in held]
            held = [rows.take(_reached(rows, series, since)) for rows in held]
            held = [rows for rows in held if len(rows.series)]
            fresh, carried = 0, sum(len(rows.series) for rows in held)
            if len(panel):
                yield panel

    def _panel(self, held: list[Rows], series: np.ndarray) -> Panel:
        assembly, local = Assembly(), np.empty(len(self.ids), np.int32)
        local[series] = np.arange(len(series))
        for rows in held:
            rows._replace(series=local[rows.series]).add_to(assembly)
        times, cells, lengths = assembly.finish(len(series), self._places, self._reader.time_type)
        return Panel._of_series(
            times,
            cells,
            self.ids[series],
            lengths,
            variables=self.variables,
            timezone=self._reader.zone,
            **self._fields | {"_static": self._fields["_static"][series]},
        )


def _reached(rows: Rows, series: np.ndarray, since: np.ndarray) -> np.ndarray:
    return clock.ticks(rows.times) >= since[np.searchsorted(series, rows.series)]


class _Cutter:
    """Cuts the windows that later rows cannot change, and remembers where each series resumes."""

    def __init__(self, count: int, size: Any, stride: Any, overlap: int | None = None) -> None:
        self._size, self._stride, self._overlap = size, stride, overlap
        self._begun = np.zeros(count, bool)
        self._floor = np.zeros(count, np.int64)  # the earliest time that may still come
        self._next = np.zeros(count, np.int64)  # the next window's time, or the steps before it

    def too_late(self, rows: Rows) -> np.ndarray:
        return self._begun[rows.series] & (clock.ticks(rows.times) < self._floor[rows.series])

    def cut(self, panel: Panel, series: np.ndarray, ended: np.ndarray) -> tuple[Panel, np.ndarray]:
        """The finished rows, and the time from which each series' steps are needed again."""
        starts, ends = clock.ticks(panel.starts), clock.ticks(panel.ends)
        lengths, resume = panel.lengths, self._next[series]
        settled = np.maximum(lengths - ~ended, 0)  # more rows may come for a last step
        if self._overlap is not None and len(panel._times):
            self._remember(series, lengths, ends, resume)
            again = panel._firsts + np.maximum(settled - self._overlap, 0)
            since = clock.ticks(panel._times).take(again, mode="clip")
            return panel.cut(np.arange(len(panel)), np.zeros_like(settled), settled), since
        if self._size is None or not len(panel._times):
            return panel[ended & (self._size is None)], starts
        size, stride, timed = window_shape(self._size, self._stride, panel._times)
        if timed:
            origins = np.where(self._begun[series], resume, starts)
            elapsed = clock.ticks(panel.times) - np.repeat(origins, lengths)
            rows, skips, counts = windows.by_duration(elapsed, lengths, size, stride)
            spans = [part[skips + counts <= settled[rows]] for part in (rows, skips, counts)]
            resume = origins + stride * np.maximum((ends - origins - size) // stride + 1, 0)
            since = np.minimum(resume, ends)
        else:
            rows, skips, counts = windows.by_steps(settled - resume, size, stride)
            spans = [rows, skips + resume[rows], counts]
            resume = resume + stride * np.bincount(rows, minlength=len(series))
            dropped = np.minimum(resume, settled)
            since = clock.ticks(panel._times).take(panel._firsts + dropped, mode="clip")
            resume -= dropped
        self._remember(series, lengths, ends, resume)
        return panel.cut(*spans), since

    def _remember(
        self, series: np.ndarray, lengths: np.ndarray, ends: np.ndarray, resume: np.ndarray
    ) -> None:
        self._floor = self._floor.astype(np.result_type(self._floor, ends), copy=False)
        self._begun[series], self._floor[series], self._next[series] = lengths > 0, ends, resume
