"""Scores rows as they are, and in bootstrap resamples that draw whole groups of rows.

A resample is just a count of how often each group was drawn. A scorer therefore sorts and sums
the rows once, and then scores many resamples with a few matrix products.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csr_array

ALL = "(all)"  # the target of a score that covers every class or label

# From counts [groups, resamples] to the values [resamples] of each (metric, target).
Scorer = Callable[[np.ndarray], dict[tuple[str, str], np.ndarray]]

_CELLS = 1 << 21  # rows times resamples, scored at a time


@dataclass(frozen=True)
class GroupedRows:
    """The rows that are scored."""

    groups: np.ndarray  # int64 [N], below group_count
    weights: np.ndarray  # float64 [N]
    group_count: int

    @classmethod
    def of(cls, groups: np.ndarray, weights: np.ndarray | None = None) -> Self:
        if not len(groups):
            raise ValueError("there are no rows to score")
        distinct, numbers = np.unique(groups, return_inverse=True)
        return cls(numbers, np.ones(len(groups)) if weights is None else weights, len(distinct))

    def where(self, chosen: np.ndarray) -> Self:
        return type(self)(self.groups[chosen], self.weights[chosen], self.group_count)

    def means(self, **columns: np.ndarray) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
        """A function from counts to the weighted mean of each column [N] in each resample."""
        parts = [self.weights, *(self.weights * column for column in columns.values())]
        sums = np.stack([np.bincount(self.groups, part, self.group_count) for part in parts])

        def of_resamples(counts: np.ndarray) -> dict[str, np.ndarray]:
            weight, *totals = sums @ counts
            return {name: total / weight for name, total in zip(columns, totals, strict=True)}

        return of_resamples

    def histogram(self, bins: np.ndarray, size: int) -> csr_array:
        """[size, groups]: the weight that each group has in each of the rows' ``bins``."""
        return csr_array((self.weights, (bins, self.groups)), (size, self.group_count))


def scores_of(scorer: Scorer, rows: GroupedRows) -> dict[tuple[str, str], float]:
    """The scores of the rows as they are. A score that is undefined is NaN."""
    with np.errstate(divide="ignore", invalid="ignore"):
        scores = scorer(np.ones((rows.group_count, 1)))
    return {key: float(values[0]) for key, values in scores.items()}


def resampled_scores(
    scorers: Sequence[Scorer], rows: GroupedRows, count: int, rng: np.random.Generator
) -> list[dict[tuple[str, str], np.ndarray]]:
    """Each scorer's scores in the same ``count`` resamples, so that they can be compared."""
    groups, at_once = rows.group_count, max(1, _CELLS // len(rows.groups))
    parts = []
    for done in range(0, count, at_once):
        draws = rng.integers(groups, size=(min(at_once, count - done), groups), dtype=np.int32)
        counts = np.stack([np.bincount(draw, minlength=groups) for draw in draws], 1, dtype=float)
        with np.errstate(divide="ignore", invalid="ignore"):
            parts.append([scorer(counts) for scorer in scorers])
    return [
        {key: np.concatenate([part[key] for part in own]) for key in own[0]}
        for own in zip(*parts, strict=True)
    ]


def interval(values: np.ndarray, confidence: float) -> tuple[float, float]:
    """The percentile interval of the resamples in which a score is defined."""
    defined = values[np.isfinite(values)]
    if not len(defined):
        return np.nan, np.nan
    low, high = np.quantile(defined, [(1 - confidence) / 2, (1 + confidence) / 2])
    return float(low), float(high)
