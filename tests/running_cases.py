"""Stored rows for the running summaries' kernels, made without pandas."""

from dataclasses import dataclass

import numpy as np

from pytsm.ops.running import StoredRows


@dataclass
class Table:
    table: np.ndarray

    def observed(self, steps):
        places, columns = np.nonzero(~np.isnan(self.table[steps]))
        return places, columns, self.table[steps[places], columns]


class Compressed:
    def __init__(self, table):
        self.observed = Table(table).observed
        places, columns, self.values = self.observed(np.arange(len(table)))
        self.columns = columns.astype(np.int32)
        self.offsets = np.searchsorted(places, np.arange(len(table) + 1))


def random_rows(seed, steps=90, variables=19, rows=120, sparse=False, whole=False, missing=0.6):
    """Overlapping rows in no order, with empty rows, repeated times and long waits."""
    rng = np.random.default_rng(seed)
    table = rng.normal(size=(steps, variables)).astype(np.float32)
    table[rng.random(table.shape) < missing] = np.nan
    ticks = np.cumsum(rng.integers(0, 4, steps)) + 10**15 * whole
    firsts = rng.choice([0, steps // 3, steps // 2, steps], rows)
    lengths = rng.integers(0, steps - firsts + 1)
    waits = rng.choice([0, 0, 0.25, 9.0], rows)
    cells = Compressed(table) if sparse else Table(table)
    ticks = ticks if whole else ticks.astype(float)
    return StoredRows(cells, variables, ticks, 2.0, firsts, lengths, waits)
