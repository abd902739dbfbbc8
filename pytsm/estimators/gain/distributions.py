"""How each column's values were distributed in training, so that draws can follow suit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from scipy.special import ndtr, ndtri

from pytsm.data.cells import offsets_of
from pytsm.modelfile import storable

TIES = 3  # a value that occurs this often is no accident: it is a limit, a code or a rounding
_MOST_TIED = 256  # values of a column that keep their exact share
_MOST_QUANTILES = 160
_TAIL = 0.005  # the least value has the normal score of this rank, and not minus infinity


@storable("Distributions")
@dataclass(frozen=True)
class Distributions:
    """Each column's quantile function, as straight lines between points.

    A value that repeats has two points, at the ranks where it begins and ends. So a column of
    mostly zeros gives exact zeros, and a column of a few codes gives nothing between them.
    """

    ranks: np.ndarray  # [points] from 0 to 1 within each column
    values: np.ndarray  # [points] in the data's units
    offsets: np.ndarray  # [columns + 1] where each column's points begin

    @classmethod
    def of(cls, columns: Sequence[tuple[np.ndarray, np.ndarray]]) -> Self:
        """From each column's :func:`quantile_points`."""
        ranks, values = zip(*columns, strict=True)
        offsets = offsets_of(np.array([len(part) for part in ranks]))
        return cls(np.concatenate(ranks), np.concatenate(values), offsets)

    def _points(self, at: int) -> tuple[np.ndarray, np.ndarray]:
        """The normal scores and the values of one column's points."""
        own = slice(self.offsets[at], self.offsets[at + 1])
        return ndtri(_TAIL + (1 - 2 * _TAIL) * self.ranks[own]), self.values[own]

    def scores_of(self, at: int, values: np.ndarray, side: Literal["low", "high"]) -> np.ndarray:
        """These values' normal scores in column ``at``. ``side`` chooses within a repeated one."""
        scores, points = self._points(at)
        changes = points[1:] > points[:-1]
        chosen = np.append(True, changes) if side == "low" else np.append(changes, True)
        return np.interp(values, points[chosen], scores[chosen])

    def values_at(self, at: int, scores: np.ndarray) -> np.ndarray:
        """The inverse of :meth:`scores_of`. A score beyond either end is reflected there."""
        end = -ndtri(_TAIL)
        inside = scores.clip(-end, end)
        return np.interp(inside - (scores - inside).clip(-end, end), *self._points(at))


def quantile_points(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ranks and the values of the points that describe one column."""
    distinct, counts = np.unique(values, return_counts=True)
    edges = offsets_of(counts) / len(values)
    commonest = np.argsort(-counts, kind="stable")[:_MOST_TIED]
    tied = commonest[counts[commonest] >= TIES]
    # The quantiles lie closer together in the tails, where values are far apart.
    count = min(_MOST_QUANTILES, len(values) // 2)
    ranks = np.r_[0, ndtr(np.linspace(-4, 4, count + 2)[1:-1]), 1]
    holder = np.searchsorted(edges[1:-1], ranks)
    ranks = ranks[~np.isin(holder, tied)]
    middles = (edges[:-1] + edges[1:]) / 2
    points = np.r_[np.interp(ranks, middles, distinct), distinct[tied], distinct[tied]]
    return np.sort(np.r_[ranks, edges[tied], edges[tied + 1]]), np.sort(points)
