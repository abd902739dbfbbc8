"""Runs that may be hits, and the choice of the hits among them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from pytsm.data import clock
from pytsm.data.cells import offsets_of, ranges, run_starts
from pytsm.ops.collapse import collapse as without_overlaps
from pytsm.ops.find import time_keys

_PADDED_CANDIDATES = 1 << 21  # collapsed at a time


class Candidates(NamedTuple):
    """A table of runs, as one array for each column."""

    query: np.ndarray
    id: np.ndarray
    start: np.ndarray
    end: np.ndarray
    distance: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence["Candidates"]) -> "Candidates":
        parts = [part for part in parts if len(part.query)] or parts[-1:]
        if len({part.id.dtype.kind for part in parts}) > 1:  # some files' ids were read as numbers
            parts = [part._replace(id=part.id.astype(str).astype(object)) for part in parts]
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, places: np.ndarray) -> "Candidates":
        return Candidates(*(column[places] for column in self))

    def ranked(self, count: int, collapse: bool) -> tuple["Candidates", np.ndarray]:
        """The runs by query and best first, and the rank of each: up to ``count``, or else 0.

        With ``collapse``, a run that overlaps a better one with a rank gets none.
        """
        series = pd.factorize(self.id, sort=True)[0]
        starts, ends = (time_keys(clock.ticks(times)) for times in (self.start, self.end))
        order = np.lexsort((starts, series, self.distance, self.query))
        # Pieces that overlap give some runs twice.
        order = order[run_starts(self.query[order], series[order], starts[order])]
        sizes = np.unique(self.query[order], return_counts=True)[1]
        if collapse:
            chosen = _separate(series[order], starts[order], ends[order], sizes, count)
        else:
            chosen = ranges(np.zeros_like(sizes), sizes) < count
        totals = offsets_of(chosen)
        ranks = totals[1:] - np.repeat(totals[offsets_of(sizes)[:-1]], sizes)
        return self.take(order), np.where(chosen, ranks, 0)

    def pruned(self, k: int, collapse: bool, bounds: np.ndarray) -> "Candidates":
        """The runs that can be hits whatever others are found later. Lowers ``bounds`` in place.

        A later hit can overlap two of these, so it takes 2k - 1 separate runs to prove that the
        k-th hit is no farther than the last of them.
        """
        enough = 2 * k - 1 if collapse else k
        runs, ranks = self.take(self.distance <= bounds[self.query]).ranked(enough, collapse)
        proofs = np.flatnonzero(ranks == enough)
        bounds[runs.query[proofs]] = runs.distance[proofs]
        lasts = np.full(len(bounds), len(ranks))
        lasts[runs.query[proofs]] = proofs
        return runs.take(np.arange(len(ranks)) <= lasts[runs.query])

    def hits(self, k: int, collapse: bool, timezone: str | None) -> pd.DataFrame:
        """The table that a search returns."""
        runs, ranks = self.ranked(k, collapse)
        query, ids, start, end, distance = runs.take(ranks > 0)
        columns = {"query": query, "rank": ranks[ranks > 0], "id": ids}
        times = {"start": clock.with_zone(start, timezone), "end": clock.with_zone(end, timezone)}
        return pd.DataFrame(columns | times | {"distance": distance}, copy=False)


def _separate(
    series: np.ndarray, starts: np.ndarray, ends: np.ndarray, sizes: np.ndarray, count: int
) -> np.ndarray:
    """Which runs overlap no better chosen one, given ``sizes`` runs for each query, best first."""
    offsets, chosen = offsets_of(sizes), np.zeros(len(series), bool)
    most = int(sizes.max(initial=1))
    block = max(_PADDED_CANDIDATES // most, 1)
    for first in range(0, len(sizes), block):
        real = np.arange(most) < sizes[first : first + block, None]
        places = np.where(real, offsets[first : first + len(real), None] + np.arange(most), 0)
        spans = series[places], starts[places], ends[places]
        chosen[places[without_overlaps(*spans, real, min(count, most))]] = True
    return chosen
