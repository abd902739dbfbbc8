"""The two ways a Panel stores its table of steps by variables: dense and sparse."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

CellFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


def offsets_of(counts: np.ndarray) -> np.ndarray:
    """[N] counts to [N + 1] offsets."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def ranges(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """``arange(first, first + count)`` for each pair, concatenated."""
    offsets = offsets_of(counts)
    return np.repeat(firsts - offsets[:-1], counts) + np.arange(offsets[-1])


def run_starts(*keys: np.ndarray) -> np.ndarray:
    """True where any key differs from the entry before."""
    changed = np.ones(len(keys[0]), bool)
    changed[1:] = keys[0][1:] != keys[0][:-1]
    for key in keys[1:]:
        changed[1:] |= key[1:] != key[:-1]
    return changed


def prefers_sparse(steps: int, width: int, observed: int) -> bool:
    """Dense is faster to batch, so it stays until it is both large and mostly empty."""
    return steps * width > max(1 << 24, 16 * observed)


@dataclass(frozen=True, eq=False)
class DenseCells:
    table: np.ndarray  # float32 [steps, width]; NaN where missing

    @property
    def nbytes(self) -> int:
        return self.table.nbytes

    def dense(self, steps: np.ndarray) -> np.ndarray:
        """A new [len(steps), width] array."""
        return self.table.take(steps, axis=0)

    def take(self, steps: np.ndarray) -> "DenseCells":
        return DenseCells(self.dense(steps))

    def observed(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each observed cell's place in ``steps``, its column and its value, step by step."""
        table = self.dense(steps)
        cells = np.flatnonzero(table == table)
        places, columns = np.divmod(cells, max(table.shape[1], 1))
        return places, columns, table.ravel()[cells]

    def presence(self, firsts: np.ndarray, lengths: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """bool [runs, len(columns)]: whether each run of steps has each of these sorted columns."""
        table = self.table if len(columns) == self.table.shape[1] else self.table[:, columns]
        values = table.take(ranges(firsts, lengths), axis=0)
        present, filled = np.zeros((len(lengths), len(columns)), bool), lengths > 0
        present[filled] = np.logical_or.reduceat(values == values, offsets_of(lengths[filled])[:-1])
        return present

    def select(self, columns: np.ndarray) -> "Cells":
        """The given columns in their order; -1 gives one that is never observed."""
        steps, width = self.table.shape
        if prefers_sparse(steps, len(columns), self.table.size):
            return SparseCells.of(*self.observed(np.arange(steps)), steps, width).select(columns)
        table = self.table.take(columns, axis=1)
        table[:, columns < 0] = np.nan
        return DenseCells(table)

    def map(self, function: CellFunction) -> "DenseCells":
        table = function(self.table, np.arange(self.table.shape[1]))
        return DenseCells(np.ascontiguousarray(table, np.float32))


@dataclass(frozen=True, eq=False)
class SparseCells:
    """Compressed rows, with the methods of ``DenseCells``. A stored zero is an observed zero."""

    offsets: np.ndarray  # int64 [steps + 1]
    columns: np.ndarray  # int32 [cells]
    values: np.ndarray  # float32 [cells]
    width: int

    @classmethod
    def of(
        cls, places: np.ndarray, columns: np.ndarray, values: np.ndarray, steps: int, width: int
    ) -> "SparseCells":
        """From cells that are sorted by step."""
        offsets = offsets_of(np.bincount(places, minlength=steps))
        return cls(offsets, columns.astype(np.int32), values.astype(np.float32), width)

    @property
    def nbytes(self) -> int:
        return self.offsets.nbytes + self.columns.nbytes + self.values.nbytes

    def _locate(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        firsts = self.offsets[steps]
        counts = self.offsets[steps + 1] - firsts
        return ranges(firsts, counts), counts

    def dense(self, steps: np.ndarray) -> np.ndarray:
        places, columns, values = self.observed(steps)
        table = np.full((len(steps), self.width), np.nan, np.float32)
        table[places, columns] = values
        return table

    def take(self, steps: np.ndarray) -> "SparseCells":
        cells, counts = self._locate(steps)
        return SparseCells(offsets_of(counts), self.columns[cells], self.values[cells], self.width)

    def observed(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        cells, counts = self._locate(steps)
        return np.repeat(np.arange(len(steps)), counts), self.columns[cells], self.values[cells]

    def presence(self, firsts: np.ndarray, lengths: np.ndarray, columns: np.ndarray) -> np.ndarray:
        starts = self.offsets[firsts]
        counts = self.offsets[firsts + lengths] - starts
        present = np.zeros((len(lengths), self.width), bool)
        present[
            np.repeat(np.arange(len(lengths)), counts), self.columns[ranges(starts, counts)]
        ] = 1
        return present[:, columns]

    def select(self, columns: np.ndarray) -> "SparseCells":
        renamed = np.full(self.width + 1, -1, np.int32)  # the spare slot takes the -1 entries
        renamed[columns] = np.arange(len(columns))
        moved = renamed[self.columns]
        kept = moved >= 0
        offsets = offsets_of(kept)[self.offsets]
        return SparseCells(offsets, moved[kept], self.values[kept], len(columns))

    def map(self, function: CellFunction) -> "SparseCells":
        values = np.asarray(function(self.values, self.columns), np.float32)
        kept = ~np.isnan(values)
        if kept.all():
            return replace(self, values=values)
        return SparseCells(
            offsets_of(kept)[self.offsets], self.columns[kept], values[kept], self.width
        )


Cells = DenseCells | SparseCells


def merge_repeats(
    places: np.ndarray, columns: np.ndarray, values: np.ndarray, width: int, how: str = "mean"
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Distinct cells, sorted by step and column. A repeated one takes its mean, last or sum."""
    keys = places * width + columns
    if np.all(keys[1:] > keys[:-1]):
        return places, columns, values
    if how != "last" and keys.max() < 4 * len(keys):  # so full that counting beats sorting
        counts = np.bincount(keys)
        cells = np.flatnonzero(counts)
        values = np.bincount(keys, values)[cells] / (1 if how == "sum" else counts[cells])
        return *np.divmod(cells, width), values
    order = np.argsort(keys, kind="stable" if how == "last" else None)
    firsts = np.flatnonzero(run_starts(keys[order]))
    values = values[order]
    if len(firsts) < len(keys):
        counts = np.diff(firsts, append=len(keys))
        if how == "last":
            values = values[firsts + counts - 1]
        else:
            values = np.add.reduceat(values, firsts, dtype=float) / (1 if how == "sum" else counts)
        order = order[firsts]
    return places[order], columns[order], values


def from_observed(
    places: np.ndarray, columns: np.ndarray, values: np.ndarray, steps: int, width: int
) -> Cells:
    """The better storage for distinct cells that are sorted by step."""
    if prefers_sparse(steps, width, len(values)):
        return SparseCells.of(places, columns, values, steps, width)
    table = np.full((steps, width), np.nan, np.float32)
    table[places, columns] = values
    return DenseCells(table)
