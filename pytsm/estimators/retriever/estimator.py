"""Retriever: finds the rows of a history that are most like a query."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import numpy as np
import pandas as pd

from pytsm.data.sequences import Sequences
from pytsm.estimators.options import whole
from pytsm.estimators.retriever.archive import Archive, Wanted, entries
from pytsm.estimators.retriever.catalog import Catalog
from pytsm.estimators.retriever.coder import Coder
from pytsm.estimators.retriever.sharding import ShardedArchive
from pytsm.index import Batch, HammingIndex
from pytsm.modelfile import fingerprint, storable
from pytsm.progress import progress

_CHUNK_ROWS = 1 << 15  # embedded at a time


@storable("Retriever")
class Retriever(Coder):
    """Learns binary codes for series or windows, keeps a history of them, and searches it exactly.

    With ``y``, rows of one class get near codes. Without it, rows near each other in time do.
    ``fit`` empties the history, since new codes cannot be compared with old ones.

    Args:
        bits: The length of a code.
        encoder: What reads a row beside its summary statistics: "grud", "joint" (an LSTM, and a
            CNN over the variables' correlations), "attention", or "none", which is fastest.
            "auto" is GRU-D for a Panel and attention for Visits.
        hidden_size: The encoder's width.
        loss: The r-th root rank loss, or one of its two baselines.
        rank_power: 1/r in that loss.
        detail: The share of bits that follow the signal itself, which orders hits within a class.
            By default a quarter, and half without labels.
        jitter: The spread of the random offset that training gives each scaled variable, along
            with a random gain. By default it is up to 1 for windows of a few series, whose
            sensors could give their label away, and otherwise near 0.
        dropout: By default 0.4, and less as the default jitter grows.
        step_dropout: The share of a Panel's steps whose values training hides.
        keep_embeddings: Stores each added row's embedding, which ``search(rerank=)`` needs.
        max_epochs: An epoch is one pass, but at least 16 batches and at most 64.
        validation_fraction: The share of series held out to stop training early; none by default.
    """

    keep_embeddings: bool = False

    def _fit(self, X: Any, y: Any, rng: np.random.Generator) -> None:
        super()._fit(X, y, rng)
        made_of = self.scaling_, self.vocabulary_, dict(self.network_.state_dict())
        self.fingerprint_: str = fingerprint(made_of)
        self.clear()

    @property
    def index(self) -> Any:
        """The history's HammingIndex or ShardedIndex, for ``len``, ``optimize`` and ``to``."""
        self._check_fitted()
        return self._archive.index

    def clear(self) -> Self:
        """Empties the history. Whatever was saved stays as it is."""
        self._check_fitted()
        index = HammingIndex(len(self.network_.thresholds), encoder=self.fingerprint_)
        self._archive = Archive(index, self.fingerprint_)
        return self

    def add(self, X: Any) -> Self:
        """Encodes rows and appends them to the history: all of them or, on an error, none.

        ``X`` is a Panel, Visits or an array, or an iterable of Panels or of Visits such as
        ``pytsm.stream_panels`` gives, of which one is in memory at a time.
        """
        self._check_fitted()
        draft = self._archive.catalog.draft(self.keep_embeddings)
        self._archive.add(self._entries(X, draft), draft)
        return self

    def _entries(self, X: Any, catalog: Catalog) -> Iterator[Batch]:
        streamed, done = hasattr(X, "total_rows"), 0
        total = X.total_rows if streamed else len(X) if hasattr(X, "shape") else None
        with progress("Encoding", total, self.verbose) as report:
            for data in self._pieces(X):
                for start in range(0, len(data), _CHUNK_ROWS):
                    chunk = data[start : start + _CHUNK_ROWS]
                    yield entries(catalog, chunk, self.embed(chunk))
                    done += len(chunk)
                    report(X.rows_read if streamed else done, f"{done:,} rows")

    def _pieces(self, X: Any) -> Iterator[Sequences]:
        if isinstance(X, str | os.PathLike):
            raise TypeError("X is a path; read it with pytsm.read_panel or pytsm.stream_panels")
        nested = isinstance(X, list | tuple) and len(X) and not isinstance(X[0], Sequences)
        single = nested or hasattr(X, "shape") or not isinstance(X, Iterable)
        return map(self._rows, [X] if single else X)

    def search(
        self,
        X: Any,
        k: int = 10,
        *,
        collapse: bool = True,
        exclude_own_series: bool = False,
        past_only: bool = False,
        rerank: int | None = None,
    ) -> pd.DataFrame:
        """The ``k`` nearest rows of the history for each row of ``X``, or as many as there are.

        The table has ``query`` (the row's position in ``X``), ``rank`` (from 1), the hit's series
        ``id``, ``start`` and ``end``, and the Hamming ``distance``. Ties go to the earlier added.

        Args:
            collapse: Drops a hit that overlaps a better one of its series in time.
            exclude_own_series: Leaves out the series that has the query's id.
            past_only: Leaves out every row that does not end before the query starts.
            rerank: Orders this many nearest codes by the Euclidean distance of their embeddings,
                which the table gains as ``embedding_distance``.
        """
        self._check_fitted()
        if not whole(k) or k < 1:
            raise ValueError(f"k must be a whole number from 1, not {k!r}")
        if rerank is not None and not (whole(rerank) and rerank >= k):
            raise ValueError(f"rerank must be a number of candidates from k={k}, not {rerank!r}")
        data = self._rows(X)
        wanted = Wanted(min(k, len(self.index)), collapse, exclude_own_series, past_only, rerank)
        return self._archive.search(data, self.embed(data), wanted)

    def save(self, path: str | os.PathLike[str], history: bool = True) -> None:
        """Writes the model and, unless told not to, its history to one file for ``pytsm.load``."""
        Coder.save(self if history else copy.copy(self).clear(), path)

    def save_history(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Saves the history as an index's folder. Saving there again writes only the new rows."""
        self._check_fitted()
        self._archive.save(folder, overwrite)

    def open_history(self, folder: str | os.PathLike[str], cluster: Any = None) -> Self:
        """Takes the history in a folder in place of the present one, without reading its rows.

        With a Dask ``Client`` as ``cluster``, the workers hold and search its shards, and each
        addition is saved at once. ``True`` starts a local cluster, until ``index.close()``.
        """
        self._check_fitted()
        archive = Archive(HammingIndex.load(folder), self.fingerprint_)
        self._archive = ShardedArchive(folder, self.fingerprint_, cluster) if cluster else archive
        return self

    def add_partitions(
        self, partitions: Iterable[Any], read: Callable[[Any], Any] | None = None
    ) -> Self:
        """Does ``add(read(partition))`` for all partitions at once, on the history's cluster.

        ``read`` runs on the workers, and usually turns a path into a stream of windows. Without
        it, the partitions are themselves Panels or Visits. If any fails, nothing is added.
        """
        self._check_fitted()
        if not isinstance(self._archive, ShardedArchive):
            raise ValueError(
                "the history is not on a cluster; call save_history(folder), even if it is empty, "
                "and then open_history(folder, cluster=True)"
            )
        if isinstance(partitions, str | os.PathLike) or hasattr(partitions, "shape"):
            raise TypeError("partitions must be a list, of paths or of Panels for example")
        draft = self._archive.catalog.draft(self.keep_embeddings)
        if read is None:
            partitions = [data.compact() for part in partitions for data in self._pieces(part)]
            for data in partitions:
                draft.reserve(data)
        worker = copy.copy(self).clear().set_params(verbose=False)
        self._archive.add_partitions(partitions, read, worker._entries, draft)
        return self

    def stored_state(self) -> dict[str, Any]:
        return super().stored_state() | {"history": self._archive.state()}

    def restore_state(self, state: dict[str, Any]) -> None:
        super().restore_state(state)
        self.clear()._archive.restore(state["history"])
