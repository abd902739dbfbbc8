"""How each column's values were distributed in training, so that draws can follow suit."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Literal, Self

import numpy as np
from scipy.special import ndtr, ndtri

from pytsm.data.cells import offsets_of
from pytsm.modelfile import storable

TIES = 3  # a value that occurs this often is no accident: it is a limit, a code or a rounding
_MOST_TIED = 256  # values of a column that keep their exact share
_MOST_QUANTILES = 160
_TAIL = 0.005  # the least value has the normal score of this rank, and not minus infinity
_END = -ndtri(_TAIL)  # the normal score of the greatest value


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

    @cached_property
    def _points(self) -> list[dict[str, tuple[np.ndarray, np.ndarray]]]:
        """For each column, the values and normal scores of ``"all"`` its points.

        ``"low"`` and ``"high"`` have only the first or the last point of each repeated value.
        """
        all_scores, columns = ndtri(_TAIL + (1 - 2 * _TAIL) * self.ranks), []
        for start, stop in pairwise(self.offsets):
            values, scores = self.values[start:stop], all_scores[start:stop]
            low = np.diff(values, prepend=-np.inf) > 0
            high = np.diff(values, append=np.inf) > 0
            sides: dict[str, slice | np.ndarray] = {"all": slice(None), "low": low, "high": high}
            columns.append({side: (values[kept], scores[kept]) for side, kept in sides.items()})
        return columns

    def scores_of(self, at: int, values: np.ndarray, side: Literal["low", "high"]) -> np.ndarray:
        """These values' normal scores in column ``at``. ``side`` chooses within a repeated one."""
        return np.interp(values, *self._points[at][side])

    def values_at(self, at: int, scores: np.ndarray) -> np.ndarray:
        """The inverse of :meth:`scores_of`. A score beyond either end is reflected there."""
        known_values, known_scores = self._points[at]["all"]
        inside = scores.clip(-_END, _END)
        return np.interp(inside - (scores - inside).clip(-_END, _END), known_scores, known_values)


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
