"""A history that is encoded and searched on a Dask cluster."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from pytsm.estimators.retriever.archive import Archive
from pytsm.estimators.retriever.catalog import Catalog
from pytsm.index import Batch

Entries = Callable[[Any, Catalog], Iterable[Batch]]


def _encode(
    read: Callable[[Any], Any] | None, entries: Entries, task: Callable[[], tuple[Any, Catalog]]
) -> Iterator[Batch | dict[str, Any]]:
    """On a worker: one partition's rows, and then the notes of its series."""
    partition, catalog = task()
    yield from entries(read(partition) if read else partition, catalog)
    yield catalog.notes()


class ShardedArchive(Archive):
    def __init__(self, folder: str | os.PathLike[str], encoder: str, cluster: Any) -> None:
        from pytsm.index.sharded import ShardedIndex  # Dask is optional

        super().__init__(ShardedIndex.load(folder, None if cluster is True else cluster), encoder)

    def add(self, batches: Iterable[Batch], draft: Catalog) -> None:
        ready = list(batches)
        self._extend([0], lambda _: ready, draft)

    def add_partitions(
        self,
        partitions: Iterable[Any],
        read: Callable[[Any], Any] | None,
        entries: Entries,
        draft: Catalog,
    ) -> None:
        # As callables, since Dask would take apart the tuples and dataclasses among its arguments.
        tasks = [
            partial(tuple, (partition, draft.for_partition(number)))
            for number, partition in enumerate(partitions)
        ]
        self._extend(tasks, partial(_encode, read, entries), draft)

    def _extend(self, tasks: list[Any], function: Callable[[Any], Any], draft: Catalog) -> None:
        def notes(found: list[dict[str, Any]]) -> dict[str, Any]:
            whole = Catalog(self.catalog.notes())
            for part in (draft, *map(Catalog, found)):
                whole.merge(part)
            return whole.notes()

        self.index.extend(tasks, function, notes=notes)
        self.catalog.merge(draft)
        self.catalog.merge(Catalog(self.index.notes))
