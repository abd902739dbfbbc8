"""Turns rows that come in any order, a chunk at a time, into steps sorted by series and time.

Each chunk is sorted and packed as it arrives. At the end the chunks are cut at the same keys and
merged a block at a time, straight into the result, so no temporary array has the table's size.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from pytsm.data import clock
from pytsm.data.cells import (
    Cells,
    DenseCells,
    SparseCells,
    merge_repeats,
    offsets_of,
    prefers_sparse,
    run_starts,
)

BLOCK_CELLS = 1 << 17  # fits the cache
MAX_BLOCKS = 64  # each block visits every chunk


class Chunk(NamedTuple):
    """Steps sorted by series and time, in the narrowest types that hold them."""

    series: np.ndarray
    times: np.ndarray  # places in `dictionary`, where there is one
    dictionary: np.ndarray | None
    values: np.ndarray  # [steps, width] if dense; else [cells], described by the next two
    counts: np.ndarray | None
    columns: np.ndarray | None

    def times_at(self, steps: np.ndarray | slice) -> np.ndarray:
        return self.times[steps] if self.dictionary is None else self.dictionary[self.times[steps]]

    def split(self, keys: list[tuple[np.generic, np.generic]]) -> list["Chunk"]:
        """Views of the steps before the first (series, time) key, between keys, and after."""
        series = self.series.astype(np.int64)
        times = self.times_at(slice(None))
        cuts = []
        for key, time in keys:
            first, stop = series.searchsorted(key), series.searchsorted(key, "right")
            cuts.append(first + times[first:stop].searchsorted(time))
        edges = np.array([0, *cuts, len(series)])
        cell_edges = edges if self.counts is None else offsets_of(self.counts)[edges]
        return [
            Chunk(
                self.series[steps],
                self.times[steps],
                self.dictionary,
                self.values[cells],
                None if self.counts is None else self.counts[steps],
                None if self.columns is None else self.columns[cells],
            )
            for steps, cells in zip(_slices(edges), _slices(cell_edges), strict=True)
        ]


class Assembly:
    """Collects rows of a long or a wide table. Repeated cells are averaged."""

    def __init__(self) -> None:
        self._chunks: list[Chunk] = []
        self._observed = 0

    def add_cells(
        self, series: np.ndarray, times: np.ndarray, columns: np.ndarray, values: np.ndarray
    ) -> None:
        """One value a row. A NaN makes its step and nothing else."""
        times = clock.ticks(times)
        order = _order(series, times)
        series, times, columns, values = series[order], times[order], columns[order], values[order]
        firsts = np.flatnonzero(run_starts(series, times))
        seen = values == values
        counts = np.diff(offsets_of(seen)[firsts], append=seen.sum())
        self._add(series[firsts], times[firsts], values[seen], counts, columns[seen])

    def add_rows(self, series: np.ndarray, times: np.ndarray, table: np.ndarray) -> None:
        """All variables in each row of ``table``, which is kept."""
        times = clock.ticks(times)
        order = _order(series, times)
        series, times, table = series[order], times[order].copy(), table[order]
        seen = table == table
        if 2 * np.count_nonzero(seen) < seen.size:
            self._add(series, times, table[seen], seen.sum(axis=1), np.nonzero(seen)[1])
        else:
            self._add(series, times, table, None, None)

    def _add(
        self,
        series: np.ndarray,
        times: np.ndarray,
        values: np.ndarray,
        counts: np.ndarray | None,
        columns: np.ndarray | None,
    ) -> None:
        if not len(series):
            return
        dictionary = None
        if len(pd.unique(times[:4096])) < 2048:  # series share their times, as on a grid
            places, dictionary = pd.factorize(times)
            times = _narrow(places)
        if counts is not None and columns is not None:
            counts, columns = _narrow(counts), _narrow(columns)
        values = values.astype(np.float32, copy=False)
        self._chunks.append(Chunk(_narrow(series), times, dictionary, values, counts, columns))
        self._observed += values.size

    def finish(
        self,
        series_count: int,
        columns: np.ndarray,
        time_type: np.dtype | None,
        sparse: bool = False,
    ) -> tuple[np.ndarray, Cells, np.ndarray]:
        """Times, cells and each series' length. ``columns`` gives each column's final place."""
        blocks, width = self._blocks(), len(columns)
        self._chunks = []
        lengths = np.zeros(series_count, np.int64)
        for block in blocks:
            series = _steps(block)[0]
            lengths[series[0] : series[-1] + 1] += np.bincount(series - series[0])
        times = np.empty(lengths.sum(), time_type)
        placed = _place(blocks, clock.ticks(times))
        if sparse or prefers_sparse(len(times), width, self._observed):
            return times, _fill_sparse(placed, columns, len(times), self._observed), lengths
        return times, _fill_dense(placed, columns, len(times)), lengths

    def _blocks(self) -> list[list[Chunk]]:
        """The chunks' pieces, grouped so that a block holds all rows of a range of steps."""
        count = min(self._observed // BLOCK_CELLS, MAX_BLOCKS)
        if count < 2:
            return [self._chunks] if self._chunks else []
        every = max(1, sum(len(chunk.series) for chunk in self._chunks) // (64 * count))
        sample = slice(None, None, every)
        series = np.concatenate([chunk.series[sample] for chunk in self._chunks], dtype=np.int64)
        times = np.concatenate([chunk.times_at(sample) for chunk in self._chunks])
        picked = np.lexsort((times, series))[np.arange(1, count) * len(series) // count]
        keys = list(zip(series[picked], times[picked], strict=True))
        blocks: list[list[Chunk]] = [[] for _ in range(count)]
        for chunk in self._chunks:
            for block, piece in zip(blocks, chunk.split(keys), strict=True):
                if len(piece.series):
                    block.append(piece)
        return [block for block in blocks if block]


Placed = Iterator[tuple[slice, list[Chunk], list[np.ndarray]]]


def _place(blocks: list[list[Chunk]], times: np.ndarray) -> Placed:
    """Fills ``times``. Yields each block's steps, its pieces and their rows' places in it."""
    first = 0
    while blocks:
        block = blocks.pop(0)  # frees a chunk once its last piece is placed
        _, block_times, places = _steps(block)
        steps = slice(first, first + len(block_times))
        times[steps], first = block_times, steps.stop
        yield steps, block, np.split(places, np.cumsum([len(p.series) for p in block])[:-1])


def _fill_dense(placed: Placed, renamed: np.ndarray, count: int) -> DenseCells:
    table = np.empty((count, len(renamed)), np.float32)
    for steps, block, places in placed:
        target = table[steps]
        if sum(map(len, places)) == len(target) and all(p.counts is None for p in block):
            for piece, rows in zip(block, places, strict=True):
                target[rows] = piece.values
        else:
            rows, columns, values = _cells(block, places, renamed)
            target.fill(np.nan)
            target[rows, columns] = values
    return DenseCells(table)


def _fill_sparse(placed: Placed, renamed: np.ndarray, count: int, most: int) -> SparseCells:
    offsets = np.zeros(count + 1, np.int64)
    all_columns, all_values = np.empty(most, np.int32), np.empty(most, np.float32)
    for steps, block, places in placed:
        rows, columns, values = _cells(block, places, renamed)
        first = offsets[steps.start]
        counts = np.bincount(rows, minlength=steps.stop - steps.start)
        offsets[steps.start + 1 : steps.stop + 1] = first + np.cumsum(counts)
        cells = slice(first, first + len(rows))
        all_columns[cells], all_values[cells] = columns, values
    return SparseCells(offsets, all_columns[: offsets[-1]], all_values[: offsets[-1]], len(renamed))


def _cells(
    block: list[Chunk], places: list[np.ndarray], renamed: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    parts = []
    for piece, rows in zip(block, places, strict=True):
        if piece.counts is None:
            within, columns, values = DenseCells(piece.values).observed(np.arange(len(rows)))
            parts.append((rows[within], columns, values))
        else:
            parts.append((np.repeat(rows, piece.counts), piece.columns, piece.values))
    rows, columns, values = map(np.concatenate, zip(*parts, strict=True))
    return merge_repeats(rows, renamed[columns], values, len(renamed))


def _steps(block: list[Chunk]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A block's distinct steps, as series and times, and the place of each row among them."""
    series = np.concatenate([piece.series for piece in block], dtype=np.int64)
    times = np.concatenate([piece.times_at(slice(None)) for piece in block])
    order = _order(series, times)
    series, times = series[order], times[order]
    fresh = run_starts(series, times)
    places = np.empty(len(series), np.int64)
    places[order] = np.cumsum(fresh) - 1
    return series[fresh], times[fresh], places


def _order(series: np.ndarray, times: np.ndarray) -> np.ndarray | slice:
    """What sorts rows by series, then time."""
    same = series[1:] == series[:-1]
    if np.all((series[1:] > series[:-1]) | (same & (times[1:] >= times[:-1]))):
        return slice(None)
    order = np.argsort(times)
    key = _narrow(series - series.min())[order]
    if key.itemsize <= 2:
        return order[np.argsort(key, kind="stable")]  # a radix sort
    return order[np.sort(key.astype(np.int64) << 32 | np.arange(len(key))) & 0xFFFFFFFF]


def _narrow(counts: np.ndarray) -> np.ndarray:
    return counts.astype(np.min_scalar_type(counts.max(initial=0)))


def _slices(edges: np.ndarray) -> list[slice]:
    return list(map(slice, edges[:-1].tolist(), edges[1:].tolist()))
