"""Searches a history's codes: filters, reranking by embedding, and collapsing of overlaps."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from pytsm.data import names
from pytsm.data.cells import ranges
from pytsm.data.sequences import Sequences
from pytsm.estimators.options import whole
from pytsm.estimators.retriever.archive import Archive
from pytsm.estimators.retriever.catalog import NEVER, is_among, keys_of, listed
from pytsm.estimators.retriever.coder import pack
from pytsm.estimators.retriever.entries import embeddings_in, starts_in
from pytsm.index import Batch, Hits
from pytsm.ops.collapse import collapse
from pytsm.search import Search

_CANDIDATE_BYTES = 1 << 26  # held at a time, over all the queries in hand
_QUERIES_PER_CALL = 4096  # so that progress shows
_CODES_PER_CANDIDATE = 4096  # that a scan reads in the time that one candidate takes to handle
_CANDIDATES_PER_CALL = 1024  # that are handled in the time that asking again takes

HitColumns = dict[str, np.ndarray]  # with the index's groups for ids, and its ticks for times


class EncodedQueries(NamedTuple):
    """The queries that can be answered."""

    data: Sequences
    positions: np.ndarray  # ascending: where they stand among all that the caller gave
    embeddings: np.ndarray


class Lookup:
    """One search of a history's codes."""

    def __init__(self, archive: Archive, queries: EncodedQueries, search: Search) -> None:
        self._index, self._catalog = archive.index, archive.catalog
        self._queries, self._search = queries, search
        if self._catalog.clock is None or not len(self._index):
            raise ValueError("the history is empty; call add first, and again after each fit")
        self._clock, self._k = self._catalog.clock, min(search.k, len(self._index))

        since, until, data = search.since, search.until, queries.data
        earliest = None if since is None else self._clock.bound(since, "since", is_lower=True)
        latest = None if until is None else self._clock.bound(until, "until", is_lower=False)
        if earliest is not None and latest is not None and earliest > latest:
            raise ValueError(f"since ({since}) is later than until ({until})")
        self._allowed = self._allowed_ids(earliest)
        self._own_groups = self._catalog.groups(data) if search.exclude_own_series else None
        self._before = None if latest is None else np.full(len(data), latest + 1)
        if search.past_only:
            starts = self._clock.ticks(data, data.starts)
            self._before = starts if latest is None else np.minimum(starts, latest + 1)

    def _allowed_ids(self, earliest: int | None) -> np.ndarray | None:
        """The rows that ``among`` and ``since`` admit, or None for all."""
        among = self._search.among
        if among is None and earliest is None:
            return None
        series = listed([] if among is None else among)
        keys, is_known = keys_of(series), np.zeros(len(series), bool)

        def admitted(rows: Batch) -> np.ndarray:
            passes = np.ones(len(rows.codes), bool)
            if among is not None:
                passes = is_among(rows.groups, keys)
                is_known[is_among(keys, rows.groups[passes])] = True
            if earliest is not None:
                passes &= (starts_in(rows.payload) >= earliest) & (rows.times != NEVER)
            return passes

        ids = self._index.ids_where(admitted)
        if not is_known.all():
            unknown = names.preview(series[~is_known])
            raise ValueError(f"among names {unknown}, which the history lacks")
        return ids

    def _nearest(self, rows: np.ndarray, count: int) -> Hits:
        """The ``count`` nearest codes that pass the filters, for these of the encoded queries."""
        return self._index.nearest(
            pack(self._queries.embeddings[rows]),
            min(count, max(len(self._index), 1)),
            before=None if self._before is None else self._before[rows],
            exclude_group=None if self._own_groups is None else self._own_groups[rows],
            allow=self._allowed,
        )

    def _table(self, columns: HitColumns) -> pd.DataFrame:
        times = {name: self._clock.times(columns[name]) for name in {"start", "end"} & {*columns}}
        return pd.DataFrame(columns | times | {"id": self._catalog.ids(columns["id"])}, copy=False)

    def shortlist(self, positions: np.ndarray, count: int) -> pd.DataFrame:
        """What :func:`pytsm.search.refine` asks for: the nearest windows, overlaps included."""
        places = np.flatnonzero(np.isin(positions, self._queries.positions))
        hits = self._nearest(self._queries.positions.searchsorted(positions[places]), count)
        found = hits.ids >= 0
        query, start = np.repeat(places, found.sum(1)), starts_in(hits.payload)[found]
        return self._table({"query": query, "id": hits.groups[found], "start": start})

    def hits(self, rerank: int | None, report: Callable[[int], None]) -> pd.DataFrame:
        """The table of ``Retriever.search``. ``report`` hears how many queries are done."""
        self._check_rerank(rerank)
        pending, bits = np.arange(len(self._queries.data)), self._queries.embeddings.shape[1]
        count, done = rerank or self._first_count(), 0
        candidate_bytes = 72 + 6 * bits * self._catalog.embedded
        found: list[HitColumns] = []
        while len(pending) or not found:
            count, short = max(min(count, len(self._index)), 1), []
            step = np.clip(_CANDIDATE_BYTES // (candidate_bytes * count), 1, _QUERIES_PER_CALL)
            for rows in np.split(pending, range(step, len(pending), step)):
                hits, finished = self._attempt(rows, count, by_embedding=rerank is not None)
                found.append(hits)
                short.append(rows[~finished])
                done += int(finished.sum())
                report(done)
            count, pending = 4 * count, np.concatenate(short)

        columns = {name: np.concatenate([hits[name] for hits in found]) for name in found[0]}
        if (np.diff(columns["query"]) < 0).any():
            order = np.argsort(columns["query"], kind="stable")
            columns = {name: column[order] for name, column in columns.items()}
        return self._table(columns)

    def _check_rerank(self, rerank: int | None) -> None:
        if rerank is None:
            return
        if not (whole(rerank) and rerank >= self._search.k):
            raise ValueError(
                f"rerank must be a number of candidates from k={self._search.k}, not {rerank!r}"
            )
        if not self._catalog.embedded:
            raise ValueError(
                "rerank needs embeddings: set keep_embeddings=True before the first add"
            )

    def _first_count(self) -> int:
        """How many candidates to ask for at first.

        Overlapping candidates collapse, so nobody knows how many make k hits. Queries that fall
        short ask again for more. Spares are taken at once while they cost less than that.
        """
        if not self._search.collapse:
            return self._k
        queries = max(len(self._queries.data), 1)
        spares = max(len(self._index) // _CODES_PER_CANDIDATE, _CANDIDATES_PER_CALL // queries)
        return max(min(64 * self._k, spares), self._k)

    def _attempt(
        self, rows: np.ndarray, count: int, by_embedding: bool
    ) -> tuple[HitColumns, np.ndarray]:
        """The hits of the queries for which ``count`` candidates suffice, and which they are."""
        hits = self._nearest(rows, count)
        kept = hits.ids >= 0
        if self._search.radius is not None:
            kept &= hits.distances <= self._search.radius
        exhausted = ~kept[:, -1] | (count >= len(self._index))
        columns = {
            "id": hits.groups,
            "start": starts_in(hits.payload),
            "end": hits.times,
            "distance": hits.distances,
        }
        if by_embedding:
            ours = torch.from_numpy(self._queries.embeddings[rows])
            theirs = torch.from_numpy(embeddings_in(hits.payload, ours.shape[1]))
            gaps = (theirs - ours[:, None]).norm(dim=2).numpy()
            columns["embedding_distance"] = np.where(kept, gaps, np.inf)  # the rest stay last
            order = np.argsort(columns["embedding_distance"], axis=1, kind="stable")
            columns = {name: np.take_along_axis(c, order, 1) for name, c in columns.items()}
        if self._search.collapse:
            kept = collapse(columns["id"], columns["start"], columns["end"], kept, self._k)
        else:
            kept[:, self._k :] = False
        counts = kept.sum(1)
        finished = exhausted | (counts == self._k)
        counts[~finished], kept[~finished] = 0, False
        places = {
            "query": np.repeat(self._queries.positions[rows], counts),
            "rank": ranges(np.ones_like(counts), counts),
        }
        return places | {name: column[kept] for name, column in columns.items()}, finished
