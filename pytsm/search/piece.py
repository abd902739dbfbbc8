"""A Panel of history, laid out for searching."""

import weakref
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from pytsm.data import Panel, moments, names
from pytsm.data.cells import DenseCells, offsets_of
from pytsm.data.ids import spelled
from pytsm.ops import survey
from pytsm.ops.find import HistoryTable


class Piece:
    """The steps that a Panel shows, as stretches of consecutive steps.

    Usually each series is one stretch. Windows that touch or overlap merge into one. Series are
    numbered in the order of their ids, so that ties are broken alike however a history is divided.
    """

    def __init__(self, panel: Panel) -> None:
        self.ticks, self._cells, firsts, _ = panel.storage
        self.variables, self.timezone = panel.variables, panel.timezone
        self.times = self.ticks.view(panel[:0].starts.dtype)
        series, self.ids = pd.factorize(panel.ids, sort=True)

        # With the series laid end to end on one axis, one sort finds the rows that merge.
        filled, room = panel.lengths > 0, len(self.ticks) + 1
        starts = series[filled] * room + firsts[filled]
        order = np.argsort(starts, kind="stable")
        starts, stops = (
            starts[order],
            np.maximum.accumulate((starts + panel.lengths[filled])[order]),
        )
        opens = np.ones(len(starts), bool)
        steps = starts[1:] % room
        goes_back = (starts[1:] == stops[:-1]) & (self.ticks[steps] <= self.ticks[steps - 1])
        opens[1:] = (starts[1:] > stops[:-1]) | goes_back
        # Each int64 [stretches]
        self.series, self.firsts = np.divmod(starts[opens], room)
        self.lengths = stops[np.roll(opens, -1)] - starts[opens]
        refuse_repeated_times(self.series, *self.time_spans(), self.ids)
        self._moments: dict[int, np.ndarray] = {}

    def time_spans(self) -> tuple[np.ndarray, np.ndarray]:
        """The ticks of each stretch's first and last step."""
        return self.ticks[self.firsts], self.ticks[self.firsts + self.lengths - 1]

    @cached_property
    def step_range(self) -> tuple[float, float]:
        """The shortest and the longest step in ticks; (inf, 0) if there is none."""
        return survey.step_range(self.ticks, self.firsts, self.lengths)

    def table(self, variables: Sequence[str]) -> HistoryTable:
        """These variables' values. One that is absent here is missing throughout."""
        cells, columns = self._cells, names.positions(variables, self.variables)
        if isinstance(cells, DenseCells) and np.all(columns >= 0):
            return HistoryTable(cells.table, self.ticks, columns)
        table = cells.select(columns).dense(np.arange(len(self.ticks)))
        return HistoryTable(table, self.ticks, np.arange(len(columns)))

    def moments(self, variables: Sequence[str]) -> np.ndarray:
        """float64 [3, variables], as ``survey.Moments`` has them. Each is computed once."""
        columns = names.positions(variables, self.variables).tolist()
        new = [column for column in columns if column >= 0 and column not in self._moments]
        if new:
            table, _, places = self.table([self.variables[column] for column in new])
            found = survey.column_moments(table, places, self.firsts, self.lengths)
            self._moments.update(zip(new, np.array(found).T, strict=True))
        return np.stack([self._moments.get(column, np.zeros(3)) for column in columns], 1)

    def series_of(self, ids: np.ndarray) -> np.ndarray:
        """The number of the series that has each id, however it is spelled; -1 if none has."""
        places, distinct = pd.factorize(ids)
        if distinct.dtype.kind == self.ids.dtype.kind == "i":
            return pd.Index(self.ids).get_indexer(distinct)[places]
        return self._spelled_ids.get_indexer(spelled(distinct))[places]

    @cached_property
    def _spelled_ids(self) -> pd.Index:
        return spelled(self.ids)

    def locate(self, series: np.ndarray, ticks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The stretch and the step at which each series has its time; a stretch of -1 if none."""
        if not len(self.firsts):
            return np.full(len(series), -1), np.zeros_like(series)
        starts, _ = self.time_spans()
        offsets = offsets_of(np.bincount(self.series, minlength=len(self.ids)))
        counts = np.where(series >= 0, np.diff(offsets)[series], 0)
        begun = moments.count_until(starts, offsets[series], counts, ticks)
        stretch = np.where(begun > 0, offsets[series] + begun - 1, 0)
        firsts, lengths = self.firsts[stretch], self.lengths[stretch]

        # On a regular grid a division finds the step, far sooner than a binary search does.
        guess = np.rint((ticks - starts[stretch]) / (self.step_range[1] or 1))
        steps = firsts + guess.clip(0, lengths - 1).astype(np.int64)
        found = self.ticks[steps] == ticks
        lost = np.flatnonzero(~found & (begun > 0))
        earlier = moments.count_until(self.ticks, firsts[lost], lengths[lost], ticks[lost])
        steps[lost] = firsts[lost] + earlier - 1
        found[lost] = self.ticks[steps[lost]] == ticks[lost]
        return np.where(found & (begun > 0), stretch, -1), steps


def refuse_repeated_times(
    series: np.ndarray, starts: np.ndarray, ends: np.ndarray, ids: np.ndarray
) -> None:
    """Checks that each part of a series starts after the one before it has ended."""
    repeats = (series[1:] == series[:-1]) & (starts[1:] <= ends[:-1])
    if repeats.any():
        name = names.preview([ids[series[repeats.argmax()]]])
        raise ValueError(
            f"the history holds some times of series {name} twice; "
            "give whole series, not copies of their windows, and give each series its own id"
        )


_pieces: "weakref.WeakKeyDictionary[Panel, Piece]" = weakref.WeakKeyDictionary()


def piece_of(panel: Panel) -> Piece:
    """The Panel's piece, which is kept with what it has learned for as long as the Panel lives."""
    if panel not in _pieces:
        _pieces[panel] = Piece(panel)
    return _pieces[panel]
