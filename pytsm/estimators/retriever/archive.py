"""The rows that a Retriever searches: an index of their codes, and the catalog that names them."""

import json
import os
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from pytsm.data.bounds import Time
from pytsm.estimators.retriever.catalog import Catalog, is_among, keys_of
from pytsm.estimators.retriever.clashes import AddCounts
from pytsm.estimators.retriever.entries import payload_bytes
from pytsm.estimators.retriever.intake import AddRequest, Intake
from pytsm.index import Batch, HammingIndex
from pytsm.index.forking import new_lock

if TYPE_CHECKING:
    from pytsm.index.sharded import ShardedIndex

_INLINE_BYTES = 1 << 30


def _drained(batches: deque[Batch]) -> Iterator[Batch]:
    """Lets go of each batch once the index has copied it."""
    while batches:
        yield batches.popleft()


class Archive:
    """Threads may search and save at any time. Adds and removals take turns."""

    def __init__(self, index: "HammingIndex | ShardedIndex", catalog: Catalog | None = None):
        self.index, self.catalog = index, catalog or Catalog(index.notes)
        self.last_add = AddCounts()
        self._changing = new_lock()  # held for a whole add or removal
        self._committing = new_lock()  # held while the index and the catalog may disagree

    def __getstate__(self) -> dict[str, Any]:
        return {"index": self.index, "catalog": self.catalog}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Archive.__init__(self, **state)

    def add(self, X: object, request: AddRequest) -> AddCounts:
        """Adds all the new rows of ``X``, or none if reading or comparing them fails."""
        with self._changing:
            intake = Intake(request, self.index, self.catalog.draft(request.keep_embeddings))
            batches = deque(intake.new_rows(X))
            removed, counts = intake.comparison.settle(intake.draft, request.replace)
            if counts.added or counts.skipped:
                with self._committing:
                    self.catalog.merge(intake.draft)
                    self._update(_drained(batches), removed)
            self.last_add = counts
            return counts

    def _update(self, batches: Iterator[Batch], removed: np.ndarray) -> None:
        self.index.update(batches, removed)

    def remove(self, ids: ArrayLike | None, before: Time | None) -> int:
        """Removes the rows that are of these series and end before this time; None admits all."""
        with self._changing:
            if self.catalog.clock is None:
                return 0
            keys = None if ids is None else keys_of(ids)
            limit = None if before is None else self.catalog.clock.bound(before, "before", True)

            def is_chosen(rows: Batch) -> np.ndarray:
                chosen = np.ones(len(rows.codes), bool)
                if keys is not None:
                    chosen &= is_among(rows.groups, keys)
                if limit is not None:
                    chosen &= rows.times < limit
                return chosen

            removed = self.index.ids_where(is_chosen)
            with self._committing:
                self._update(iter(()), removed)
                if keys is not None and before is None:
                    self.catalog.forget(keys)
            return len(removed)

    def save(self, folder: str | os.PathLike[str], overwrite: bool) -> None:
        with self._committing:
            self.index.notes = self.catalog.notes()
            self.index.save(folder, overwrite)

    def state(self) -> dict[str, Any]:
        """The whole history, for a model file."""
        with self._committing:
            bits, notes, count = self.index.bits, self.catalog.notes(), len(self.index)
            batches = self.index.batches()
        size = count * (bits // 8 + 16 + payload_bytes(bits, notes["embedded"]))
        if size > _INLINE_BYTES:
            raise ValueError(
                f"a model file holds at most {_INLINE_BYTES >> 20} MiB of history, and this is "
                f"{size >> 20} MiB; use save_history(folder) and save(path, history=False)"
            )
        rows = [batch._replace(ids=None)._asdict() for batch in batches]
        return {"notes": json.dumps(notes), "batches": rows}

    def restore(self, state: dict[str, Any]) -> None:
        """Fills an empty archive with what ``state`` returned."""
        self.catalog = Catalog(json.loads(state["notes"]))
        self.index.update(Batch(**batch) for batch in state["batches"])
