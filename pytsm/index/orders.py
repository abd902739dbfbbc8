"""Finds a segment's rows by id, or by group and time. Each order is sorted when first needed."""

import numpy as np


class IdOrder:
    """Looks up ids that stand in no order. Sorting them all pays only after many lookups."""

    _SIEVINGS, _FEW, _CHUNK = 16, 8, 1 << 16
    _SIEVE_SIZE = 1048573  # a prime, as ids may share low bits

    def __init__(self) -> None:
        self._lookups = 0
        self._sorted: tuple[np.ndarray, np.ndarray] | None = None

    def of(self, ids: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Ascending ids and their rows: those of ``ids`` that are ``wanted``, and others."""
        if self._sorted:
            return self._sorted
        self._lookups += 1
        if self._lookups > self._SIEVINGS or max(len(wanted), self._CHUNK) > len(ids) // 8:
            order = np.argsort(ids)
            self._sorted = ids[order], order
            return self._sorted
        rows = np.flatnonzero(self._maybe_wanted(ids, wanted))
        rows = rows[np.argsort(ids[rows])]
        return ids[rows], rows

    def _maybe_wanted(self, ids: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        if len(wanted) <= self._FEW:
            return np.isin(ids, wanted, kind="sort")  # which compares with each in turn
        sieve, size = np.zeros(self._SIEVE_SIZE, bool), self._SIEVE_SIZE
        sieve[wanted % size] = True
        chunks = np.array_split(ids, len(ids) // self._CHUNK)
        # NumPy divides by a constant several times faster than it takes a remainder.
        return np.concatenate([sieve[own - own // size * size] for own in chunks])


class GroupOrder:
    """All of a segment's rows, by group and then by time."""

    def __init__(self) -> None:
        self._rows: np.ndarray | None = None

    def of(self, groups: np.ndarray, times: np.ndarray) -> np.ndarray:
        if self._rows is None:
            self._rows = np.lexsort((times, groups))
        return self._rows


def count_before(
    order: np.ndarray,
    columns: tuple[np.ndarray, np.ndarray],
    wanted: tuple[np.ndarray, np.ndarray],
    inclusive: bool,
) -> np.ndarray:
    """For each wanted (group, time), how many rows of ``order`` come before it, by bisection.

    ``columns`` holds the rows' groups and times. With ``inclusive``, equal rows count too.
    """
    (groups, times), (group, time) = columns, wanted
    earlier = np.less_equal if inclusive else np.less
    counts = np.zeros(len(group), np.int64)
    for power in reversed(range(len(order).bit_length())):
        tried = np.minimum(counts + (1 << power), len(order))
        rows = order[tried - 1]
        before = np.where(groups[rows] == group, earlier(times[rows], time), groups[rows] < group)
        counts = np.where(before, tried, counts)
    return counts
