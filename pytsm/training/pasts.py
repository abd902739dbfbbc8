"""Rows that share a past: they begin at the same step, and differ only in how far they reach."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np

from pytsm.data.cells import offsets_of, ranges
from pytsm.data.sequences import Sequences

S = TypeVar("S", bound=Sequences)

_MOST_ROWS = 1 << 14  # in a batch, since each row has its own summaries


@dataclass(frozen=True)
class Pasts:
    """A causal encoder reads each past once, as far as its longest row, and serves all its rows."""

    numbers: np.ndarray  # int64 [rows]: each row's past
    lengths: np.ndarray  # int64 [rows]

    @classmethod
    def of(cls, data: Sequences) -> Self | None:
        """None unless some rows of ``data`` with prediction times share a past."""
        if data.prediction_times is None:
            return None
        # An empty series has its neighbour's first step, so the series is part of the key.
        keys = data.storage.firsts * (data.groups.max(initial=0) + 1) + data.groups
        distinct, numbers = np.unique(keys, return_inverse=True)
        return cls(numbers, data.lengths) if len(distinct) < len(data) else None

    def _grouped(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Places in ``rows``, past after past and shortest first, and each past's count."""
        numbers = self.numbers[rows]
        order = np.lexsort([self.lengths[rows], numbers])
        return order, np.unique(numbers, return_counts=True)[1]

    def longest(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The longest of ``rows`` in each past, and each row's place among those."""
        order, counts = self._grouped(rows)
        owners = np.empty(len(rows), np.int64)
        owners[order] = np.repeat(np.arange(len(counts)), counts)
        return rows[order[np.cumsum(counts) - 1]], owners

    def batches(
        self, rows: np.ndarray, cut: Callable[[np.ndarray, np.ndarray], list[np.ndarray]]
    ) -> list[np.ndarray]:
        """Places in ``rows``, for each batch of pasts that ``cut(pasts, their lengths)`` makes."""
        order, counts = self._grouped(rows)
        offsets = offsets_of(counts)
        lengths = self.lengths[rows[order[offsets[1:] - 1]]]
        batches = []
        for pasts in cut(np.arange(len(counts)), lengths):
            places = order[ranges(offsets[pasts], counts[pasts])]
            batches += np.array_split(places, -(-len(places) // _MOST_ROWS))
        return batches


def longest_of_each_past(data: S) -> S:
    """``data`` without the rows that are only the beginning of another of its rows."""
    pasts = Pasts.of(data)
    return data if pasts is None else data[pasts.longest(np.arange(len(data)))[0]]
