"""Retriever: finds the rows of a history that are most like a query."""

import copy
import os
import warnings
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from torch import Tensor

from pytsm.data import Panel, as_panel
from pytsm.data.aliases import PerRow, SeriesData
from pytsm.data.bounds import Time
from pytsm.data.sequences import Sequences
from pytsm.estimators.retriever.archive import Archive
from pytsm.estimators.retriever.clashes import AddCounts
from pytsm.estimators.retriever.coder import Coder
from pytsm.estimators.retriever.intake import AddRequest
from pytsm.estimators.retriever.lookup import EncodedQueries, Lookup
from pytsm.estimators.retriever.queries import answerable
from pytsm.estimators.retriever.sharding import Read, ShardedArchive
from pytsm.index import HammingIndex, storage
from pytsm.modelfile import fingerprint, storable
from pytsm.progress import progress
from pytsm.search import History, Metric, Scale, Search, refining

if TYPE_CHECKING:
    from distributed import Client

    from pytsm.index.sharded import ShardedIndex

_LONG_SEARCH = 10**10  # queries times rows, from which progress is shown
_LONG_QUERY_COUNT = 10**5  # and the same for queries alone


def _warn_if_empty(counts: AddCounts) -> None:
    if not counts.added and not counts.skipped:
        warnings.warn(
            "nothing was added, because the data gave no window; a series that is shorter than "
            "the window gives none",
            stacklevel=3,
        )


@storable("Retriever")
class Retriever(Coder):
    """Learns binary codes for series or windows, keeps a history of them, and searches it exactly.

    With ``y``, rows of one class get near codes. Without it, rows with a like signal do. ``fit``
    empties the history, since new codes cannot be compared with old ones.

    Args:
        bits: The length of a code.
        encoder: What reads a row's steps, as for :class:`Classifier`: ``"grud"``, ``"attention"``,
            ``"joint"`` or your own torch module. ``"summary"``, or ``"none"``, is fastest. By
            default it is GRU-D for a Panel, attention for Visits, and none with a ``metric``.
        metric: The distance of :func:`pytsm.find` that the codes follow. ``"shape"`` scales each
            window by itself. With None they follow each row's statistics. ``"auto"`` is
            ``"euclidean"`` for unlabelled rows that a short code can describe, and else None.
        hidden_size: The encoder's width.
        loss: The r-th root rank loss, or one of its two baselines.
        rank_power: 1/r in that loss.
        detail: The share of bits that are not trained but follow the data's main directions, which
            orders hits within a class. By default a quarter, or half without labels or a metric.
        jitter: The spread of the random offset that training gives each scaled variable, along
            with a random gain. By default it is 0.2, and up to 0.9 for windows of a few series,
            whose sensors could give their label away. It is 0 where only the signal is learned.
        dropout: By default up to 0.5, and less as the default jitter grows.
        step_dropout: The share of a Panel's steps whose values training hides.
        keep_embeddings: Stores each added row's embedding, which ``search(rerank=)`` needs.
        max_epochs: By default 10, or 4 for the joint encoder. An epoch is one pass, but at least
            16 batches and at most 64.
        validation_fraction: The share of series held out to stop training early; none by default.

    The other options are those of every estimator; see docs/training.md.

    Example:
        >>> windows = panel.windows(48, stride=4)
        >>> retriever = pytsm.Retriever().fit(windows).add(windows)
        >>> hits = retriever.search(queries, k=5, refine=panel)
    """

    keep_embeddings: bool = False

    def _fit(self, X: SeriesData, y: PerRow | None, rng: np.random.Generator) -> None:
        super()._fit(X, y, rng)
        made_of = self.scaling_, self.vocabulary_, dict(self.network_.state_dict())
        self.fingerprint_: str = fingerprint(made_of)
        self.clear()

    @property
    def index(self) -> "HammingIndex | ShardedIndex":
        """The index that holds the history's codes, for ``len``, ``optimize`` and ``to``."""
        self.check_fitted()
        return self._archive.index

    def clear(self) -> Self:
        """Empties the history. Whatever was saved stays as it is.

        Returns:
            The Retriever.

        Example:
            >>> retriever.clear().add(windows)
        """
        self.check_fitted()
        index = HammingIndex(len(self.network_.thresholds), encoder=self.fingerprint_)
        self._archive = Archive(index)
        return self

    @property
    def last_add(self) -> AddCounts:
        """What the latest add did: the numbers ``added``, ``skipped``, ``grown``, ``replaced``."""
        self.check_fitted()
        return self._archive.last_add

    def add(
        self,
        X: SeriesData | Iterable[Sequences],
        *,
        replace: bool = False,
        since: Time | None = None,
    ) -> Self:
        """Adds the rows that the history lacks: all of them or, on an error, none.

        A row with the series, span and values of a stored one is skipped before it is encoded. A
        row that has grown takes the place of its shorter self. Arrays without ids always append.

        Args:
            X: A Panel, Visits or an array, or an iterable of Panels or of Visits such as
                ``pytsm.stream_panels`` gives, of which one is in memory at a time.
            replace: Lets a row take the place of a stored one that has its series and start but
                other values. Without it, that raises ValueError.
            since: Leaves out the rows that start before this time.

        Returns:
            The Retriever, whose ``last_add`` has the counts.

        Example:
            >>> retriever.add(pytsm.stream_panels("sensors/", size="6h")).last_add
            AddCounts(added=5, skipped=120, grown=1, replaced=0)
        """
        self.check_fitted()
        _warn_if_empty(self._archive.add(X, self._add_request(replace, since)))
        return self

    def remove(self, ids: ArrayLike | None = None, *, before: Time | None = None) -> int:
        """Removes rows from the history by series, by age, or by both at once.

        Args:
            ids: One series id or several. An id that the history lacks removes nothing.
            before: Only the rows that end before this time.

        Returns:
            The number of rows removed.

        Example:
            >>> retriever.remove("pump-7")
            >>> retriever.remove(before=pd.Timestamp.now() - pd.Timedelta("90D"))
        """
        self.check_fitted()
        if ids is None and before is None:
            raise ValueError("give the ids of series, or before=; clear() removes every row")
        return self._archive.remove(ids, before)

    def _columns_read(self, data: Sequences) -> Sequences:
        """``data`` with only the variables and static features that the model reads."""
        if isinstance(data, Panel) and self.scaling_.variables:
            data = data.select(self.scaling_.variables)
        return data.select_static(self.scaling_.static_names)

    def _add_request(self, replace: bool, since: Time | None) -> AddRequest:
        model = self._pieces, self._columns_read, self.embed, self.keep_embeddings
        return AddRequest(*model, replace=replace, since=since, verbose=self.verbose)

    def _pieces(self, X: Any) -> Iterator[Sequences]:
        if isinstance(X, str | os.PathLike):
            raise TypeError("X is a path; read it with pytsm.read_panel or pytsm.stream_panels")
        nested = isinstance(X, list | tuple) and len(X) and not isinstance(X[0], Sequences)
        single = nested or hasattr(X, "shape") or not isinstance(X, Iterable)
        return map(self._rows, [X] if single else X)

    def search(
        self,
        X: SeriesData,
        k: int = 10,
        *,
        refine: History | None = None,
        metric: Metric | None = None,
        scale: Scale | None = None,
        shortlist: int | None = None,
        check_steps: bool = True,
        collapse: bool = True,
        exclude_own_series: bool = False,
        past_only: bool = False,
        among: ArrayLike | None = None,
        since: Time | None = None,
        until: Time | None = None,
        radius: float | None = None,
        rerank: int | None = None,
    ) -> pd.DataFrame:
        """Finds the ``k`` nearest rows of the history for each row of ``X``.

        Args:
            X: The queries: a Panel, Visits or an array. One without any value gets no hits.
            k: The most hits for each query.
            refine: The series that the history's windows were cut from, in any form that
                :func:`pytsm.find` takes. The codes then give only a shortlist, and the signal
                gives the hits, their order and the distances that ``find`` would.
            metric: With ``refine``, as in ``find``; by default the one that the codes follow.
            scale: With ``refine``, as in ``find``.
            shortlist: With ``refine``, the number of windows that are compared with each query.
            check_steps: With ``refine``, as in ``find``.
            collapse: Drops a hit that overlaps a better one of its series in time.
            exclude_own_series: Leaves out the series that has the query's id.
            past_only: Leaves out every row that does not end before the query starts.
            among: Searches only the series with these ids.
            since: Leaves out every row that starts before this time.
            until: Leaves out every row that ends after this time.
            radius: Leaves out every hit whose ``distance`` is greater.
            rerank: Without ``refine``, orders this many nearest codes by the Euclidean distance
                of their embeddings, which the table gains as ``embedding_distance``.

        Returns:
            A table of ``query`` (the row's position in ``X``), ``rank`` (from 1), the hit's series
            ``id``, ``start`` and ``end``, and its ``distance``. Without ``refine`` the distance is
            in bits, and ties go to the row that was added first.

        Example:
            >>> retriever.search(queries, k=5, refine=panel, since="2024-01-01")
        """
        self.check_fitted()
        search = Search(
            k=k,
            metric=metric or self.metric_ or "euclidean",
            scale=scale,
            check_steps=check_steps,
            collapse=collapse,
            exclude_own_series=exclude_own_series,
            past_only=past_only,
            among=among,
            since=since,
            until=until,
            radius=radius,
        )
        data = self._rows(X)
        if refine is None:
            if not check_steps or any(own is not None for own in (metric, scale, shortlist)):
                raise ValueError("metric, scale, shortlist and check_steps need refine= too")
            return self._nearest_codes(data, search, rerank)
        if rerank is not None:
            raise ValueError("refine= and rerank= each put the hits in order; give only one")
        if not isinstance(data, Panel):
            raise TypeError("refine= compares measured values, which Visits lack; leave it out")
        lookup = Lookup(self._archive, self._encoded(data), search)
        if isinstance(refine, np.ndarray | Tensor):
            refine = as_panel(refine, self.scaling_.variables)
        return refining.refine(
            data, refine, lookup.shortlist, search, shortlist, self._device, self.verbose
        )

    def _encoded(self, data: Sequences) -> EncodedQueries:
        rows = answerable(self._columns_read(data), self.scaling_.presence, self.allow_absent)
        data = data if len(rows) == len(data) else data[rows]
        return EncodedQueries(data, rows, self.embed(data))

    def _nearest_codes(self, data: Sequences, search: Search, rerank: int | None) -> pd.DataFrame:
        if len(data) * len(self.index) < _LONG_SEARCH and len(data) < _LONG_QUERY_COUNT:
            return Lookup(self._archive, self._encoded(data), search).hits(rerank, lambda _: None)
        with progress("Searching", len(data), self.verbose) as report:
            lookup = Lookup(self._archive, self._encoded(data), search)
            return lookup.hits(rerank, lambda done: report(done, f"{done:,} queries"))

    def save(self, path: str | os.PathLike[str], history: bool = True) -> None:
        """Writes the model to one file, which :func:`pytsm.load` reads.

        Args:
            path: The file.
            history: Whether the file holds the history too, which may then be up to 1 GiB.

        Example:
            >>> retriever.save("model.pytsm", history=False)
        """
        Coder.save(self if history else copy.copy(self).clear(), path)

    def save_history(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Saves the history as an index's folder. Saving there again writes only what changed.

        Args:
            folder: A new folder, or one that this history was opened from or saved to.
            overwrite: Replaces whatever history is there. Without it, that raises an error.

        Example:
            >>> retriever.save_history("history")
        """
        self.check_fitted()
        self._archive.save(folder, overwrite)

    def open_history(
        self,
        folder: str | os.PathLike[str],
        cluster: "Client | bool | None" = None,
        *,
        create: bool = False,
    ) -> Self:
        """Takes the history in a folder in place of the present one, without reading its rows.

        Args:
            folder: What ``save_history`` or ``pytsm index`` wrote with this model.
            cluster: A Dask ``Client``, whose workers then hold and search the history; each change
                is saved at once. ``True`` starts a local cluster, until ``index.close()``.
            create: If the folder is new or empty, goes on with the present history in place of
                raising an error. A script can then make the same calls on its first day.

        Returns:
            The Retriever.

        Example:
            >>> retriever = pytsm.load("model.pytsm").open_history("history")
        """
        self.check_fitted()
        if create and not storage.holds_index(storage.folder_of(folder)):
            storage.check_vacant(storage.folder_of(folder))
            if not cluster:
                return self
            self.save_history(folder)
        index = HammingIndex.load(folder)
        if index.encoder != self.fingerprint_:
            raise ValueError(
                "this history was made by another encoder, whose codes mean something else; "
                "load the Retriever that made it, or add the series again"
            )
        if cluster:
            from pytsm.index.sharded import ShardedIndex  # Dask is optional

            client = None if cluster is True else cluster
            self._archive = ShardedArchive(ShardedIndex.load(folder, client))
        else:
            self._archive = Archive(index)
        return self

    def add_partitions(
        self,
        partitions: Iterable[Any],
        read: Read | None = None,
        *,
        replace: bool = False,
        since: Time | None = None,
    ) -> Self:
        """Does ``add(read(partition))`` for all partitions at once, on the history's cluster.

        Args:
            partitions: Anything that pickles, such as paths. If any fails, nothing is added.
            read: Runs on the workers, and usually turns a path into a stream of windows. Without
                it, the partitions are themselves Panels or Visits.
            replace: As in :meth:`add`.
            since: As in :meth:`add`.

        Returns:
            The Retriever, whose ``last_add`` has the counts.

        Example:
            >>> retriever.add_partitions(paths, partial(pytsm.stream_panels, size="6h"))
        """
        self.check_fitted()
        if not isinstance(self._archive, ShardedArchive):
            raise ValueError(
                "the history is not on a cluster; "
                "call open_history(folder, cluster=True, create=True) first"
            )
        if isinstance(partitions, str | os.PathLike) or hasattr(partitions, "shape"):
            raise TypeError("partitions must be a list, of paths or of Panels for example")
        if read is None:
            partitions = [data for part in partitions for data in self._pieces(part)]
        worker = copy.copy(self).clear().set_params(verbose=False)
        request = worker._add_request(replace, since)
        _warn_if_empty(self._archive.add_partitions(list(partitions), read, request))
        return self

    def stored_state(self) -> dict[str, Any]:
        return super().stored_state() | {"history": self._archive.state()}

    def restore_state(self, state: dict[str, Any]) -> None:
        super().restore_state(state)
        self.clear()._archive.restore(state["history"])
