"""The runs that start in one partition of a history and end in another."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from pytsm.data import Panel
from pytsm.data.cells import DenseCells, offsets_of, ranges
from pytsm.search.piece import Piece, refuse_repeated_times


class Edges(NamedTuple):
    """The first and the last steps of some stretches. A short stretch is one edge."""

    # For each edge
    ids: np.ndarray
    lengths: np.ndarray
    is_tail: np.ndarray  # whether steps were left out before it
    # For each of their steps
    times: np.ndarray
    values: np.ndarray


def edges_of(piece: Piece, ids: np.ndarray, variables: Sequence[str], size: int) -> Edges:
    """``size`` steps from both ends of these series."""
    chosen = np.flatnonzero(np.isin(piece.series, piece.series_of(ids)))
    long = chosen[piece.lengths[chosen] > 2 * size]
    stretches = np.concatenate([chosen, long])
    is_tail = np.arange(len(stretches)) >= len(chosen)
    whole = piece.lengths[stretches]
    lengths = np.where(whole > 2 * size, size, whole)
    steps = ranges(piece.firsts[stretches] + is_tail * (whole - size), lengths)
    table, _, columns = piece.table(variables)
    ids = piece.ids[piece.series[stretches]]
    return Edges(ids, lengths, is_tail, piece.times[steps], table[steps[:, None], columns])


def seams_between(parts: Sequence[Edges], variables: Sequence[str], timezone: str | None) -> Panel:
    """A row for each place where partitions of a series meet, with the edges on both sides."""
    if len({part.ids.dtype.kind for part in parts}) > 1:
        parts = [part._replace(ids=part.ids.astype(str).astype(object)) for part in parts]
    ids, lengths, is_tail, times, values = map(np.concatenate, zip(*parts, strict=True))
    series, distinct = pd.factorize(ids)
    firsts = offsets_of(lengths)[:-1]
    order = np.lexsort((times[firsts], series))
    series, firsts, lengths, is_tail = series[order], firsts[order], lengths[order], is_tail[order]
    refuse_repeated_times(series, times[firsts], times[firsts + lengths - 1], distinct)

    # Rows that touch would be merged, so an unused step is put before each tail.
    steps, sizes = ranges(firsts - is_tail, lengths + is_tail), lengths + is_tail
    totals = np.bincount(series, sizes, len(distinct)).astype(np.int64)
    fields = {"variables": tuple(variables), "timezone": timezone}
    panel = Panel.of_series(times[steps], DenseCells(values[steps]), distinct, totals, **fields)
    skips = offsets_of(sizes)[:-1] + is_tail - offsets_of(totals)[series]
    return panel.cut(series, skips, lengths)
