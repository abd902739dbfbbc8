"""Turns rows that come in any order, a chunk at a time, into steps sorted by series and time.

Each chunk is sorted and packed as it arrives. At the end the chunks are cut at the same keys and
merged a block at a time, straight into the result, so no temporary array has the table's size.
"""

import mmap
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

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
GATHER_STEPS = 1 << 20
MAX_BLOCKS = 64  # each block visits every chunk


class Chunk(NamedTuple):
    """Steps sorted by series and time, in the narrowest types that hold them."""

    series: np.ndarray
    times: np.ndarray
    values: np.ndarray  # [steps, width] if dense; else [cells], described by the next two
    counts: np.ndarray | None
    columns: np.ndarray | None

    def split(self, keys: list[tuple[np.generic, np.generic]]) -> list["Chunk"]:
        """Views of the steps before the first (series, time) key, between keys, and after."""
        series = self.series.astype(np.int64)
        cuts = []
        for key, time in keys:
            first, stop = series.searchsorted(key), series.searchsorted(key, "right")
            cuts.append(first + self.times[first:stop].searchsorted(time))
        edges = np.array([0, *cuts, len(series)])
        cell_edges = edges if self.counts is None else offsets_of(self.counts)[edges]
        return [
            Chunk(
                self.series[steps],
                self.times[steps],
                self.values[cells],
                None if self.counts is None else self.counts[steps],
                None if self.columns is None else self.columns[cells],
            )
            for steps, cells in zip(_slices(edges), _slices(cell_edges), strict=True)
        ]


class Assembly:
    """Collects rows of a long or a wide table. Repeated cells take their mean, last or sum."""

    def __init__(self, repeats: str = "mean", notes_clashes: bool = False) -> None:
        self._repeats, self._notes_clashes = repeats, notes_clashes
        # The series, times, columns and row counts of the cells whose rows differed in value
        self.clashes: list[tuple[np.ndarray, ...]] = []
        self._chunks: list[Chunk] = []
        self._observed = 0
        self._scattered, self._gather_at = 0, GATHER_STEPS

    def add_cells(
        self, series: np.ndarray, times: np.ndarray, columns: np.ndarray, values: np.ndarray
    ) -> None:
        """One value a row. A NaN makes its step and nothing else."""
        times = clock.ticks(times)
        order = _order(series, times, stable=self._repeats == "last")
        series, times, columns, values = series[order], times[order], columns[order], values[order]
        firsts = np.flatnonzero(run_starts(series, times))
        seen = values == values
        counts = np.diff(offsets_of(seen)[firsts], append=seen.sum())
        self._add(series[firsts], times[firsts], values[seen], counts, columns[seen])
        if not isinstance(order, slice):
            self._scattered += len(firsts)
            if self._scattered >= self._gather_at:
                self._gather()

    def _gather(self) -> None:
        """In a shuffled table each cell comes with its own series and time; store those once."""
        before = sum(len(chunk.series) for chunk in self._chunks)
        blocks, self._chunks, self._observed = self._blocks(), [], 0
        while blocks:
            block = blocks.pop(0)
            series, times, places = _steps(block)
            _, _, values, counts, columns = map(np.concatenate, zip(*block, strict=True))
            places = np.repeat(places, counts)
            order = _stable_order(places)
            self._add(
                series,
                times,
                values[order],
                np.bincount(places, minlength=len(series)),
                columns[order],
            )
        after = sum(len(chunk.series) for chunk in self._chunks)
        # A growing wait keeps the total work linear; it is longer after a pass that gained little.
        patience = 1 if after < 0.8 * before else 4
        self._scattered, self._gather_at = (
            0,
            patience * max(after, GATHER_STEPS, self._observed // 8),
        )

    def add_rows(self, series: np.ndarray, times: np.ndarray, table: np.ndarray) -> None:
        """All variables in each row of ``table``."""
        times = clock.ticks(times)
        order = _order(series, times, stable=self._repeats == "last")
        series, times, table = series[order], times[order], table[order]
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
        if counts is not None and columns is not None:
            counts, columns = _narrow(counts), _narrow(columns)
        values = values.astype(np.float32, copy=False)
        self._chunks.append(Chunk(*map(_paged, (_narrow(series), times, values, counts, columns))))
        self._observed += values.size

    def finish(
        self,
        series_count: int,
        columns: np.ndarray,
        time_type: np.dtype | None,
        width: int | None = None,
        sparse: bool = False,
    ) -> tuple[np.ndarray, Cells, np.ndarray]:
        """Times, cells and each series' length. ``columns`` gives each column's final place.

        A column whose place is -1 is left out. ``width`` is the number of places.
        """
        blocks, width = self._blocks(), len(columns) if width is None else width
        self._chunks = []
        lengths = np.zeros(series_count, np.int64)
        for block in blocks:
            series = _steps(block)[0]
            lengths[series[0] : series[-1] + 1] += np.bincount(series - series[0])
        times = np.empty(lengths.sum(), time_type)
        placed = _place(blocks, clock.ticks(times))
        if sparse or prefers_sparse(len(times), width, self._observed):
            return times, self._fill_sparse(placed, columns, len(times), width), lengths
        return times, self._fill_dense(placed, columns, len(times), width), lengths

    def _fill_dense(
        self, placed: Iterator["PlacedBlock"], renamed: np.ndarray, count: int, width: int
    ) -> DenseCells:
        table = np.empty((count, width), np.float32)
        for block in placed:
            target = table[block.steps]
            if sum(map(len, block.places)) == len(target) and all(
                piece.counts is None for piece in block.pieces
            ):
                for piece, rows in zip(block.pieces, block.places, strict=True):
                    target[rows] = piece.values
            else:
                rows, columns, values = self._cells(block, renamed, width)
                target.fill(np.nan)
                target[rows, columns] = values
        return DenseCells(table)

    def _fill_sparse(
        self, placed: Iterator["PlacedBlock"], renamed: np.ndarray, count: int, width: int
    ) -> SparseCells:
        offsets = np.zeros(count + 1, np.int64)
        all_columns = np.empty(self._observed, np.int32)
        all_values = np.empty(self._observed, np.float32)
        for block in placed:
            rows, columns, values = self._cells(block, renamed, width)
            first = offsets[block.steps.start]
            counts = np.bincount(rows, minlength=len(block.times))
            offsets[block.steps.start + 1 : block.steps.stop + 1] = first + np.cumsum(counts)
            cells = slice(first, first + len(rows))
            all_columns[cells], all_values[cells] = columns, values
        return SparseCells(offsets, all_columns[: offsets[-1]], all_values[: offsets[-1]], width)

    def _cells(
        self, block: "PlacedBlock", renamed: np.ndarray, width: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A block's distinct cells in order: their steps, final columns and values."""
        parts: list[tuple[Any, ...]] = []
        for piece, rows in zip(block.pieces, block.places, strict=True):
            if piece.counts is None:
                within, columns, values = DenseCells(piece.values).observed(np.arange(len(rows)))
                parts.append((rows[within], columns, values))
            else:
                parts.append((np.repeat(rows, piece.counts), piece.columns, piece.values))
        rows, given, values = map(np.concatenate, zip(*parts, strict=True))
        columns = renamed[given]
        keys = rows * width + columns
        wanted = columns >= 0
        if wanted.all() and np.all(keys[1:] > keys[:-1]):
            return rows, columns, values
        order = np.argsort(keys, stable=self._repeats == "last")
        order = order if wanted.all() else order[wanted[order]]
        fresh = run_starts(keys[order])
        if not fresh.all():
            repeated = ~(fresh & np.append(fresh[1:], True))
            cells, firsts = order[repeated], np.flatnonzero(fresh[repeated])
            each = values[cells]
            differ = np.minimum.reduceat(each, firsts) < np.maximum.reduceat(each, firsts)
            if self._notes_clashes and differ.any():
                at, counts = cells[firsts[differ]], np.diff(firsts, append=len(cells))[differ]
                steps = rows[at]
                self.clashes.append((block.series[steps], block.times[steps], given[at], counts))
            merged = merge_repeats(rows[cells], columns[cells], each, width, self._repeats)
            values[cells[firsts]], order = merged[2], order[fresh]
        return rows[order], columns[order], values[order]

    def _blocks(self) -> list[list[Chunk]]:
        """The chunks' pieces, grouped so that a block holds all rows of a range of steps."""
        count = min(self._observed // BLOCK_CELLS, MAX_BLOCKS)
        if count < 2:
            return [self._chunks] if self._chunks else []
        every = max(1, sum(len(chunk.series) for chunk in self._chunks) // (64 * count))
        sample = slice(None, None, every)
        series = np.concatenate([chunk.series[sample] for chunk in self._chunks], dtype=np.int64)
        times = np.concatenate([chunk.times[sample] for chunk in self._chunks])
        picked = np.lexsort((times, series))[np.arange(1, count) * len(series) // count]
        keys = list(zip(series[picked], times[picked], strict=True))
        blocks: list[list[Chunk]] = [[] for _ in range(count)]
        for chunk in self._chunks:
            for block, piece in zip(blocks, chunk.split(keys), strict=True):
                if len(piece.series):
                    block.append(piece)
        return [block for block in blocks if block]


class PlacedBlock(NamedTuple):
    steps: slice  # of the result
    series: np.ndarray  # of each step
    times: np.ndarray
    pieces: list[Chunk]
    places: list[np.ndarray]  # of each piece's rows among the steps


def _place(blocks: list[list[Chunk]], times: np.ndarray) -> Iterator[PlacedBlock]:
    """Fills ``times``, a block at a time."""
    first = 0
    while blocks:
        pieces = blocks.pop(0)  # frees a chunk once its last piece is placed
        series, block_times, places = _steps(pieces)
        steps = slice(first, first + len(block_times))
        times[steps], first = block_times, steps.stop
        cuts = np.cumsum([len(piece.series) for piece in pieces])[:-1]
        yield PlacedBlock(steps, series, block_times, pieces, np.split(places, cuts))


def _steps(block: list[Chunk]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A block's distinct steps, as series and times, and the place of each row among them."""
    series = np.concatenate([piece.series for piece in block], dtype=np.int64)
    times = np.concatenate([piece.times for piece in block])
    order = _order(series, times)
    series, times = series[order], times[order]
    fresh = run_starts(series, times)
    places = np.empty(len(series), np.int64)
    places[order] = np.cumsum(fresh) - 1
    return series[fresh], times[fresh], places


def _order(series: np.ndarray, times: np.ndarray, stable: bool = False) -> np.ndarray | slice:
    """What sorts rows by series, then time."""
    same = series[1:] == series[:-1]
    if np.all((series[1:] > series[:-1]) | (same & (times[1:] >= times[:-1]))):
        return slice(None)
    order = np.argsort(times, stable=stable)
    return order[_stable_order(series[order])]


def _stable_order(keys: np.ndarray) -> np.ndarray:
    """A stable argsort of keys below 2**31, through NumPy's much faster plain sort."""
    return np.sort(keys.astype(np.int64, copy=False) << 32 | np.arange(len(keys))) & 0xFFFFFFFF


def _paged(array: Any) -> Any:
    """A copy in pages of its own. Freed, they leave the process at once, which malloc's may not."""
    if array is None or array.nbytes < 1 << 14:
        return None if array is None else array.copy()
    pages = mmap.mmap(-1, array.nbytes, access=mmap.ACCESS_COPY)
    copy = np.frombuffer(pages, array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _narrow(counts: np.ndarray) -> np.ndarray:
    return counts.astype(np.min_scalar_type(counts.max(initial=0)))


def _slices(edges: np.ndarray) -> list[slice]:
    return list(map(slice, edges[:-1].tolist(), edges[1:].tolist()))
