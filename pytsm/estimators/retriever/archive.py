"""The rows that a Retriever searches: an index of their codes, and the catalog that names them.

The index holds a row's series as its group and its end as its time. Its payload is the row's
start (int64), followed by its embedding (float16) where those are kept.
"""

import json
import os
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from pytsm.data.cells import ranges
from pytsm.data.sequences import Sequences
from pytsm.estimators.retriever.catalog import NEVER, Catalog
from pytsm.estimators.retriever.coder import pack
from pytsm.index import Batch
from pytsm.ops.collapse import collapse

_INLINE_BYTES = 1 << 30
_CANDIDATE_BYTES = 1 << 26  # held at a time, over all the queries in hand
_CODES_PER_CANDIDATE = 4096  # that a scan reads in the time that one candidate takes to handle
_CANDIDATES_PER_CALL = 1024  # that are handled in the time that asking again takes


def entries(catalog: Catalog, data: Sequences, embeddings: np.ndarray) -> Batch:
    """The rows of ``data`` as the index takes them; ``catalog`` learns their series."""
    groups, starts, ends = catalog.enter(data)
    parts = [starts[:, None], *([embeddings.astype(np.float16)] if catalog.embedded else [])]
    payload = np.hstack([part.view(np.uint8) for part in parts])
    return Batch(pack(embeddings), times=ends, groups=groups, payload=payload)


class Wanted(NamedTuple):
    """What a search asks for; ``Retriever.search`` has the meanings."""

    k: int
    collapse: bool
    exclude_own_series: bool
    past_only: bool
    rerank: int | None


class Archive:
    def __init__(self, index: Any, encoder: str) -> None:
        """``index`` is a HammingIndex or a ShardedIndex of codes from the encoder so tagged."""
        if index.encoder != encoder:
            raise ValueError(
                "this history was made by another encoder, whose codes mean something else; "
                "load the Retriever that made it, or add the series again"
            )
        self.index, self.catalog = index, Catalog(index.notes)

    def add(self, batches: Iterable[Batch], draft: Catalog) -> None:
        """Adds all of the batches, whose series are in ``draft``, or none if reading them fails."""
        waiting = deque(batches)
        self.catalog.merge(draft)
        while waiting:
            self.index.add(**waiting.popleft()._asdict(), encoder=self.index.encoder)

    def save(self, folder: str | os.PathLike[str], overwrite: bool) -> None:
        self.index.notes = self.catalog.notes()
        self.index.save(folder, overwrite)

    def state(self) -> dict[str, Any]:
        """The whole history, for a model file."""
        bits = self.index.bits
        size = len(self.index) * (bits // 8 + 24 + 2 * bits * self.catalog.embedded)
        if size > _INLINE_BYTES:
            raise ValueError(
                f"a model file holds at most {_INLINE_BYTES >> 20} MiB of history, and this is "
                f"{size >> 20} MiB; use save_history(folder) and save(path, history=False)"
            )
        batches = [batch._replace(ids=None)._asdict() for batch in self.index.batches()]
        return {"notes": json.dumps(self.catalog.notes()), "batches": batches}

    def restore(self, state: dict[str, Any]) -> None:
        self.add(
            (Batch(**batch) for batch in state["batches"]), Catalog(json.loads(state["notes"]))
        )

    def search(self, data: Sequences, embeddings: np.ndarray, wanted: Wanted) -> pd.DataFrame:
        clock, stored = self.catalog.clock, len(self.index)
        if clock is None or not stored:
            raise ValueError("the history is empty; call add first, and again after each fit")
        if wanted.rerank and not self.catalog.embedded:
            raise ValueError(
                "rerank needs embeddings: set keep_embeddings=True before the first add"
            )
        filters = {}
        if wanted.exclude_own_series:
            filters["exclude_group"] = self.catalog.groups(data)
        if wanted.past_only:
            starts = clock.ticks(data, data.starts)
            filters["before"] = np.where(starts == NEVER, -NEVER, starts)

        # Overlapping candidates collapse, so nobody knows how many make k hits. Queries that fall
        # short ask again for more. Spares are taken at once while they cost less than that.
        count = wanted.rerank or 0
        if wanted.collapse and not wanted.rerank:
            spares = max(stored // _CODES_PER_CANDIDATE, _CANDIDATES_PER_CALL // max(len(data), 1))
            count = min(64 * wanted.k, spares)
        count, pending = max(count, wanted.k), np.arange(len(data))
        size = 64 + 6 * embeddings.shape[1] * self.catalog.embedded
        found: list[dict[str, np.ndarray]] = []
        while len(pending) or not found:
            count, short = min(count, stored), []
            step = max(1, _CANDIDATE_BYTES // (size * count))
            for rows in np.split(pending, range(step, len(pending), step)):
                own = {name: values[rows] for name, values in filters.items()}
                hits, finished = self._attempt(rows, embeddings[rows], count, own, wanted)
                found.append(hits)
                short.append(rows[~finished])
            count, pending = 4 * count, np.concatenate(short)

        columns = {name: np.concatenate([hits[name] for hits in found]) for name in found[0]}
        if len(found) > 1:
            order = np.argsort(columns["query"], kind="stable")
            columns = {name: column[order] for name, column in columns.items()}
        columns["id"] = self.catalog.ids(columns["id"])
        columns |= {name: clock.times(columns[name]) for name in ("start", "end")}
        return pd.DataFrame(columns, copy=False)

    def _attempt(
        self,
        rows: np.ndarray,
        embeddings: np.ndarray,
        count: int,
        filters: dict[str, np.ndarray],
        wanted: Wanted,
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The hits of the queries for which ``count`` candidates suffice, and which they are."""
        hits = self.index.nearest(pack(embeddings), count, **filters)
        kept = hits.ids >= 0
        exhausted = ~kept[:, -1] | (count >= len(self.index))
        starts = hits.payload[..., :8].view(np.int64)[..., 0]
        columns = {
            "id": hits.groups,
            "start": starts,
            "end": hits.times,
            "distance": hits.distances,
        }
        if wanted.rerank:
            theirs = torch.from_numpy(hits.payload[..., 8:].view(np.float16))
            gaps = (theirs - torch.from_numpy(embeddings)[:, None]).norm(dim=2).numpy()
            columns["embedding_distance"] = np.where(kept, gaps, np.inf)  # padding stays last
            order = np.argsort(columns["embedding_distance"], axis=1, kind="stable")
            columns = {name: np.take_along_axis(c, order, 1) for name, c in columns.items()}
        if wanted.collapse:
            kept = collapse(columns["id"], columns["start"], columns["end"], kept, wanted.k)
        else:
            kept[:, wanted.k :] = False
        counts = kept.sum(1)
        finished = exhausted | (counts == wanted.k)
        counts[~finished], kept[~finished] = 0, False
        places = {"query": np.repeat(rows, counts), "rank": ranges(np.ones_like(counts), counts)}
        return places | {name: column[kept] for name, column in columns.items()}, finished
