"""Which training rows follow each other in time, even where they came as a bare array."""

from typing import NamedTuple, Self

import numpy as np
import torch

from pytsm.data import Panel, clock
from pytsm.data.cells import DenseCells
from pytsm.data.sequences import Sequences

_PROBED_ROWS = 64
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)  # odd, with well mixed bits


class Timeline(NamedTuple):
    """The order of some rows within their series."""

    groups: np.ndarray  # int64 [rows]: equal for rows of one series
    order: np.ndarray  # int64 [rows]: the rows by series and time
    places: np.ndarray  # int64 [rows]: each row's place in ``order``
    reach: int  # how many rows start within about one row's duration

    @classmethod
    def of(cls, data: Sequences) -> Self:
        """Windows that lost their ids and times are linked again by their values."""
        groups, starts = data.groups, clock.ticks(data.starts)
        durations = (clock.ticks(data.ends) - starts)[data.lengths > 0]
        if isinstance(data, Panel) and _may_be_loose_windows(data):
            previous, stride = _links(data)
            groups, counts = _chains(previous)
            starts, durations = counts * stride, data.lengths - 1
        order = np.lexsort((starts, groups))
        strides = np.diff(starts[order])[np.diff(groups[order]) == 0]
        strides = strides[strides > 0]
        reach = np.median(durations) / np.median(strides) if len(strides) else 0
        return cls(groups, order, np.argsort(order), max(1, round(reach)))

    def draw_near(self, rows: np.ndarray) -> np.ndarray:
        """For each row, one of its series that starts within about a row's duration of it."""
        shifts = torch.randint(-self.reach, self.reach + 1, rows.shape).numpy()
        near = self.order.take(self.places[rows] + shifts, mode="clip")
        return np.where(self.groups[near] == self.groups[rows], near, rows)


def _may_be_loose_windows(data: Panel) -> bool:
    """Whether every row is a series of its own, and all have one length and one start."""
    alike = np.ptp(data.lengths) == 0 and data.lengths[0] > 1 and np.ptp(data.starts) == 0
    dense = isinstance(data.storage.cells, DenseCells)
    return bool(alike and dense and len(np.unique(data.groups)) == len(data))


def _links(data: Panel) -> tuple[np.ndarray, int]:
    """The row before each row in its series, or the row itself, and the steps between them."""
    return _overlapping(data) or (_continuing(data), int(data.lengths[0]))


def _overlapping(data: Panel) -> tuple[np.ndarray, int] | None:
    """Links rows that start with the very values that another ends with, in whatever order."""
    _, cells, firsts, _ = data.storage
    assert isinstance(cells, DenseCells)
    rows, length = np.arange(len(data)), int(data.lengths[0])
    hashes = np.zeros(len(cells.table), np.uint64)
    for column in cells.table.view(np.uint32).T:
        hashes = (hashes + column) * _HASH_FACTOR
        hashes ^= hashes >> np.uint64(29)
    totals = np.concatenate([hashes[:1] * 0, hashes.cumsum()])

    def keys(rows: np.ndarray, skip: int, count: int) -> np.ndarray:
        begins = firsts[rows] + skip
        return totals[begins + count] - totals[begins] + hashes[begins] * _HASH_FACTOR

    probed = rows[:: 1 + len(rows) // _PROBED_ROWS]
    for stride in range(1, length):
        shared = length - stride
        tails, heads = keys(rows, stride, shared), keys(probed, 0, shared)
        tails_like_heads = tails[np.isin(tails, heads)]
        # Steps that many rows have, such as a run of zeros, link nothing.
        if np.sum(np.unique(tails_like_heads, return_counts=True)[1] == 1) > len(probed) / 2:
            distinct, owners, counts = np.unique(tails, return_index=True, return_counts=True)
            heads = keys(rows, 0, shared)
            places = np.searchsorted(distinct, heads).clip(max=len(distinct) - 1)
            linked = (distinct[places] == heads) & (counts[places] == 1)
            return np.where(linked, owners[places], rows), stride
    return None


def _continuing(data: Panel) -> np.ndarray:
    """Links rows that take up about where the row before them stopped, if most rows do."""
    _, cells, firsts, _ = data.storage
    heads, tails = cells.dense(firsts), cells.dense(firsts + data.lengths - 1)
    rows, spread = np.arange(len(data)), np.abs(heads - np.median(heads, 0)).mean(0)

    def jumps(earlier: np.ndarray) -> np.ndarray:
        return (np.abs(heads - tails[earlier]) / np.where(spread > 0, spread, np.inf)).mean(1)

    before, by_chance = (
        jumps(rows - 1),
        np.median(jumps(np.random.default_rng(0).permutation(rows))),
    )
    if not np.median(before) < by_chance / 2:  # nor where there are gaps, which give NaN
        return rows
    return np.where((before < by_chance) & (rows > 0), rows - 1, rows)


def _chains(previous: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each row's chain, and the number of links to it. Each pass doubles."""
    counts = (previous != np.arange(len(previous))).astype(np.int64)
    for _ in range(len(previous).bit_length()):
        counts, previous = counts + counts[previous], previous[previous]
    return previous, counts
