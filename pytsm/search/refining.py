"""Orders a shortlist of windows by the signal, with the distances that ``find`` gives."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from pytsm.data import Panel, clock, names
from pytsm.ops.find import Spans
from pytsm.search.exact import prepare, reporting
from pytsm.search.options import Search, check_count
from pytsm.search.piece import Piece
from pytsm.search.scan import Report, Scan, unreported
from pytsm.search.sources import History, Source, source_of

# Takes the positions of some queries and a count, and gives that many windows for each of them.
Shortlist = Callable[[np.ndarray, int], pd.DataFrame]

WINDOWS_PER_HIT, FEWEST_WINDOWS = 50, 1000  # on a shortlist, by default
_WINDOWS_AT_A_TIME = 1 << 20
_ATTEMPTS = 4  # each with four times the windows, for queries that are still short of hits


class ShortlistScan(Scan):
    """Compares each query with the runs around its shortlisted windows.

    Windows are usually stored some steps apart, so the best alignment may lie between two.
    """

    def hits_near(self, windows: pd.DataFrame, source: Source, report: Report) -> pd.DataFrame:
        """The hits, given the ``query``, ``id`` and ``start`` of each window."""
        self._owners, self._ids = windows["query"].to_numpy(), windows["id"].to_numpy()
        self._starts = clock.as_times(windows["start"])[0]
        self._lost = np.zeros(len(windows), bool)  # looked for, and not found so far
        self._found = np.zeros(len(windows), bool)
        self.overlap = 2 * self.overlap + 1  # a window's runs reach half a query to each side
        hits = self.hits(self.merged(source.scanned(self, report)))
        absent = windows[self._lost & ~self._found]
        if len(absent):
            raise ValueError(
                f"the history to refine by has no step of series {names.preview(absent['id'][:1])} "
                f"at {absent['start'].iloc[0]}; give it all the series that were added, or leave "
                "the others out with among=, since= or until="
            )
        return hits

    def spans(self, piece: Piece, allowed: np.ndarray, rows: np.ndarray, length: int) -> Spans:
        if clock.is_clock(self._starts) != clock.is_clock(piece.times):
            raise ValueError("the history to refine by has another kind of time than the index")
        places = np.full(len(self.queries), -1)
        places[rows] = np.arange(len(rows))
        windows = np.flatnonzero(places[self._owners] >= 0)
        series, ticks = piece.series_of(self._ids[windows]), clock.ticks(self._starts[windows])
        stretch, step = piece.locate(series, ticks)
        self._lost[windows[stretch < 0]] = self._found[windows[stretch >= 0]] = True
        kept = np.append(allowed & (piece.lengths >= length), False)[stretch]
        owners, stretch, step = places[self._owners[windows[kept]]], stretch[kept], step[kept]

        # With queries and stretches laid end to end on one axis, one sort finds what overlaps.
        offsets = np.cumsum(piece.lengths) - piece.lengths
        room = int(piece.lengths.sum())
        owners, place = np.divmod(
            np.sort(owners * room + (offsets - piece.firsts)[stretch] + step), room
        )
        stretch = np.searchsorted(offsets, place, "right") - 1
        step, last = place - offsets[stretch], piece.lengths[stretch] - length
        reach = length // 2
        lows, highs = (step - reach).clip(0, last), (step + reach).clip(0, last)
        opens = np.ones(len(lows), bool)
        opens[1:] = (lows[1:] > highs[:-1]) | (np.diff(stretch) != 0) | (np.diff(owners) != 0)
        counts, stretch = highs[np.roll(opens, -1)] - lows[opens] + 1, stretch[opens]
        return Spans(
            piece.firsts[stretch] + lows[opens], counts, piece.series[stretch], owners[opens]
        )


def refine(
    queries: Panel,
    history: History,
    shortlist: Shortlist,
    search: Search,
    count: int | None = None,
    device: str | torch.device = "cpu",
    verbose: bool | None = None,
) -> pd.DataFrame:
    """Searches only the runs that start within half a query of a shortlisted window.

    Args:
        queries: A row for each query.
        history: The series that the windows were cut from, in any form that ``find`` takes.
        shortlist: ``shortlist(rows, count)`` gives the best ``count`` windows for the queries at
            these positions, as a table of ``query`` (the place in ``rows``), ``id`` and ``start``.
        search: The options of ``find``.
        count: The length of a shortlist. A query that gets too few hits asks for a longer one.
        device: As in ``find``.
        verbose: As in ``find``.

    Returns:
        The table that ``find`` gives.

    Example:
        >>> def shortlist(rows, count):
        ...     return retriever.search(queries[rows], count, collapse=False)
        >>> hits = refine(queries, history, shortlist, Search(k=5))
    """
    count = max(FEWEST_WINDOWS, WINDOWS_PER_HIT * search.k) if count is None else count
    check_count("shortlist", count)
    source = source_of(history)
    rows, weights = prepare(queries, source, search, verbose)
    unbounded = replace(search, radius=None)  # too few hits then mean too short a shortlist

    tables, pending = [], np.arange(len(rows))
    for attempt in range(_ATTEMPTS):
        size, again = max(_WINDOWS_AT_A_TIME // count, 1), []
        with reporting("Refining", verbose) as report:
            for first in range(0, max(len(pending), 1), size):
                block = pending[first : first + size]
                scan = ShortlistScan(rows[block], True, weights, unbounded, torch.device(device))
                windows = shortlist(block, count)
                hits = scan.hits_near(
                    windows, source, report if len(pending) <= size else unreported
                )
                found, listed = (
                    np.bincount(t["query"], minlength=len(block)) for t in (hits, windows)
                )
                short = (found < search.k) & (listed >= count) & (attempt + 1 < _ATTEMPTS)
                tables.append(hits.assign(query=block[hits["query"]])[~short[hits["query"]]])
                again.append(block[short])
                report((first + size) / max(len(pending), size))
        pending, count = np.concatenate(again), 4 * count
        if not len(pending):
            break
    hits = pd.concat([table for table in tables if len(table)] or tables)
    if search.radius is not None:
        hits = hits[hits["distance"] <= search.radius]
    return hits.sort_values("query", kind="stable", ignore_index=True)
