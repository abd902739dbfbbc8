"""A 64-bit digest of each row's times and values, which tells whether a stored row has changed.

Digests are saved, so the formula must never change. A row's digest is a sum over its steps, which
makes overlapping windows cost no more than the series that they are cut from.
"""

from collections.abc import Sequence

import numpy as np
from pandas.util import hash_array

from pytsm.data.cells import Cells, DenseCells
from pytsm.data.sequences import Sequences
from pytsm.estimators.retriever.catalog import Clock

_BLOCK_CELLS = 1 << 16  # hashed at a time, so that they stay in the cache


def _weights(names: Sequence[str]) -> np.ndarray:
    """An odd number for each column, which depends on its name and not on its place."""
    return hash_array(np.array(names, object), categorize=False) | np.uint64(1)


def _numbers(values: np.ndarray) -> np.ndarray:
    """float32 values as uint64. A gap is 0, and so counts for nothing; -0.0 equals 0.0."""
    numbers = (values + np.float32(0)).view(np.uint32) + np.uint32(1)
    return (numbers * (values == values)).astype(np.uint64)


def _running_sums(numbers: np.ndarray) -> np.ndarray:
    sums = np.zeros(len(numbers) + 1, np.uint64)
    np.cumsum(numbers, out=sums[1:])
    return sums


def _step_sums(cells: Cells, weights: np.ndarray) -> np.ndarray:
    """uint64 [steps]: the weighted sum of each step's values, however they are stored."""
    if not isinstance(cells, DenseCells):
        sums = _running_sums(_numbers(cells.values) * weights[cells.columns])
        return np.diff(sums[cells.offsets])
    blocks = np.array_split(cells.table, 1 + cells.table.size // _BLOCK_CELLS)
    return np.concatenate([_numbers(block) @ weights for block in blocks])


def digests(data: Sequences, clock: Clock) -> np.ndarray:
    """uint64 [rows], never 0. Static features count too."""
    data = data.compact()
    ticks, cells, firsts, _ = data.storage
    times = hash_array(clock.ordered(ticks))
    sums = _running_sums(hash_array(times + _step_sums(cells, _weights(data.column_names))))
    static = _numbers(data.static) @ _weights(data.static_names)
    return hash_array(sums[firsts + data.lengths] - sums[firsts] + static) | np.uint64(1)
