"""A saved index whose rows are encoded and searched on a Dask cluster."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from pytsm.index import search, shard, storage
from pytsm.index.contents import Contents
from pytsm.index.forking import new_lock
from pytsm.index.records import MAX_ID, ArrayOrTensor, Batch, Integers, as_integers
from pytsm.index.searchable import Searchable, empty_contents
from pytsm.index.segment import File, Segment
from pytsm.ops.hamming import SearchKind, whole_number

try:
    import dask
    import distributed
except ImportError as error:
    raise ImportError("sharding needs Dask: pip install 'dask[distributed]'") from error

_MAX_LOCAL_WORKERS = 8
_LOCAL_OPTIONS = {
    "host": "127.0.0.1",
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},  # its health checks, on a free port
    "threads_per_worker": 1,
    "memory_limit": 0,  # Dask counts mapped files as a worker's own, and would stop it at a limit
}
_POLL_SECONDS = 0.5
_WORKER_PATIENCE_SECONDS = 60  # for which a cluster may be without any worker
_ATTEMPTS = 3  # of a call whose workers are all lost

Notes = Callable[[list[dict[str, Any]]], dict[str, Any]]
Removals = Callable[[list[dict[str, Any]]], Integers]


class _Placement(NamedTuple):
    """Some contents, open on the workers."""

    contents: Contents
    shards: list[distributed.Future]
    workers: list[str]  # the address that each shard was sent to


class _WorkersLostError(RuntimeError):
    pass


@contextlib.contextmanager
def _local_client() -> Iterator[distributed.Client]:
    cores = torch.get_num_threads()
    workers = min(cores, _MAX_LOCAL_WORKERS)
    # Dask's default has malloc return every freed block, which triples the time of encoding.
    with dask.config.set({"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None}):
        cluster = distributed.LocalCluster(n_workers=workers, **_LOCAL_OPTIONS)
    with cluster, distributed.Client(cluster, set_as_default=False) as client:
        client.run(torch.set_num_threads, cores // workers)
        yield client


class ShardedIndex(Searchable):
    """A saved index whose rows are encoded and searched by the workers of a Dask cluster.

    It gives the results of a :class:`HammingIndex` on the same folder, which every worker must
    see at the same path. Each change is saved at once. Make one with :meth:`build` or
    :meth:`load`, which describe ``client`` and ``shards``, and which supply the ``folder``, what
    is ``saved`` in it, and the revisions that were ``seen`` there.

    Example:
        >>> with pytsm.ShardedIndex.load("history") as index:
        ...     distances, ids = index.search(queries, k=5)
    """

    def __init__(
        self,
        folder: Path,
        saved: storage.Saved,
        seen: storage.Seen,
        client: distributed.Client | None,
        shards: int | None,
    ) -> None:
        super().__init__(saved.contents, saved.encoder, saved.notes)
        self.folder, self._seen = folder, seen
        self._shard_count = None if shards is None else whole_number("shards", shards, 1)
        self._placement: _Placement | None = None
        self._changing = new_lock()
        self._resources = contextlib.ExitStack()
        self._client: Any = client or self._resources.enter_context(_local_client())

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        client: distributed.Client | None = None,
        shards: int | None = None,
    ) -> Self:
        """Opens any saved index on a cluster.

        Args:
            path: The index's folder.
            client: A Dask client. Without one, a local cluster runs on loopback until ``close``.
            shards: The number of parts that are searched apart; by default one for each worker.

        Returns:
            The index, which is also a context manager.
        """
        folder = storage.folder_of(path)
        return cls(folder, *storage.load(folder), client, shards)._started()

    @classmethod
    def build(
        cls,
        path: str | os.PathLike[str],
        partitions: Iterable[Any],
        function: shard.Encode,
        bits: int,
        *,
        encoder: str | None = None,
        client: distributed.Client | None = None,
        shards: int | None = None,
        notes: Notes | None = None,
        overwrite: bool = False,
    ) -> Self:
        """Makes a new index at ``path``, and fills it on a cluster.

        ``partitions``, ``function`` and ``notes`` are as in :meth:`extend`, ``bits`` and
        ``encoder`` as in :class:`HammingIndex`, and ``client`` and ``shards`` as in :meth:`load`.
        A folder that holds an index raises FileExistsError, unless ``overwrite`` is set.

        Returns:
            The index, which is also a context manager.

        Example:
            >>> index = pytsm.ShardedIndex.build("history", paths, encode_file, bits=64)
        """
        saved = storage.Saved(empty_contents(bits), encoder, {})
        index = cls(storage.folder_of(path), saved, {}, client, shards)
        return index._started(lambda: index._extend(partitions, function, notes, None, overwrite))

    def _started(self, fill: Callable[[], None] = lambda: None) -> Self:
        try:
            fill()
            self._on_shards(self._contents, shard.count_rows)
        except BaseException:
            self.close()
            raise
        return self

    def extend(
        self,
        partitions: Iterable[Any],
        function: shard.Encode,
        *,
        encoder: str | None = None,
        notes: Notes | None = None,
        remove: Removals | None = None,
    ) -> None:
        """Encodes partitions on the workers, and appends their rows in order: all, or none.

        Args:
            partitions: Anything that pickles, such as paths.
            function: Takes a partition, and returns a :class:`Batch` or yields several. It may
                also yield dicts, which go to ``notes`` and ``remove`` on the client.
            encoder: The tag of what makes the codes, which must be the index's own.
            notes: Takes the list of all those dicts, and gives the index's new notes.
            remove: Takes the same list, and gives the ids to remove in the same step.

        Example:
            >>> index.extend(new_paths, encode_file)
        """
        self._check_encoder(encoder)
        self._extend(partitions, function, notes, remove)

    def _extend(
        self,
        partitions: Iterable[Any],
        function: shard.Encode,
        notes: Notes | None,
        remove: Removals | None,
        overwrite: bool = False,
    ) -> None:
        with self._writing(overwrite) as writer:
            # As a task's result, a large model is sent once a worker, and outlives any of them.
            sent = self._submit(lambda: function)
            tasks = [
                self._submit(shard.encode_partition, partition, sent, self.folder, self.bits)
                for partition in partitions
            ]
            results, contents, written = self._gather(tasks), self._contents, set[File]()
            dicts = [item for encoded in results for item in encoded.notes]
            if remove:
                contents = contents.without(as_integers("remove", remove(dicts)))
            for encoded in results:
                shift = 0 if encoded.has_ids else contents.next_id
                for entry in encoded.entries:
                    entry |= {end: entry[end] + shift for end in ("lowest_id", "highest_id")}
                    if entry["highest_id"] > MAX_ID:
                        raise ValueError("default ids would pass 2**63 - 1; give ids")
                    contents = contents.extended(self._open(entry, written))
            new_notes = notes(dicts) if notes else self.notes
            self._commit(writer, contents.compacted(), written, new_notes)

    def remove(self, ids: Integers) -> int:
        """Removes those of the ids that are present, and returns how many were."""
        with self._writing() as writer:
            count = len(self)
            self._commit(writer, self._contents.without(as_integers("ids", ids)), set(), self.notes)
            return count - len(self)

    def update(self, batches: Iterable[Batch], remove: Integers = ()) -> None:
        """Removes the ids ``remove`` and appends ``batches`` that are at hand, in one step."""
        ids = as_integers("remove", remove)
        with self._writing() as writer:
            contents = self._contents.updated(batches, ids).compacted(all_unsaved=True)
            self._commit(writer, contents, set(), self.notes)

    def optimize(self) -> Self:
        """Does :meth:`HammingIndex.optimize` for each shard, on its worker."""
        with self._writing() as writer:
            results, written = self._on_shards(self._contents, shard.optimize_shard), set[File]()
            segments = tuple(self._open(entry, written) for own in results for entry in own)
            contents = dataclasses.replace(self._contents, segments=segments)
            self._commit(writer, contents, written, self.notes)
        return self

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Saves the notes to the index's own folder, or a copy of it all to another.

        ``path`` and ``overwrite`` are as in :meth:`HammingIndex.save`.
        """
        folder = storage.folder_of(path)
        with self._changing, storage.writing(folder, self._seen, overwrite) as writer:
            contents = writer.commit(storage.Saved(self._contents, self._encoder, self.notes))
            if folder == self.folder and overwrite:  # its files may have been written anew
                self._contents = contents

    def close(self) -> None:
        """Frees the workers' shards, and stops the local cluster if this index started one."""
        self._placement = self._client = None
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _find(
        self, contents: Contents, kind: SearchKind, asked: search.Question, reach: int
    ) -> Sequence[ArrayOrTensor]:
        if not contents.segments:
            return search.on_cpu(contents, kind, asked, reach)
        results = self._on_shards(contents, shard.search_shard, kind, asked, reach)
        parts = [[torch.tensor(array) for array in found] for found in results]
        return search.merge(kind, parts, reach)

    @contextlib.contextmanager
    def _writing(self, overwrite: bool = False) -> Iterator[storage.Writer]:
        self._check_open()
        with self._changing, storage.writing(self.folder, self._seen, overwrite) as writer:
            yield writer

    def _open(self, entry: storage.Description, written: set[File]) -> Segment:
        segment = storage.open_segment(self.folder, self.bits, entry)
        written.update(segment.files.values())
        return segment

    def _commit(
        self, writer: storage.Writer, contents: Contents, written: set[File], notes: dict[str, Any]
    ) -> None:
        saved = storage.Saved(contents, self._encoder, notes)
        self._contents, self.notes = writer.commit(saved, frozenset(written)), notes

    def _check_open(self) -> None:
        if self._client is None:
            raise RuntimeError("this ShardedIndex is closed; load it again")

    def _workers(self) -> list[str]:
        """The workers' addresses. Dask alone would wait for ever on an empty cluster."""
        while not (workers := sorted(self._client.nthreads())):
            self._client.wait_for_workers(1, timeout=_WORKER_PATIENCE_SECONDS)
        return workers

    def _placed(self, contents: Contents) -> _Placement:
        placement = self._placement
        if placement is None or placement.contents is not contents:
            workers = self._workers()
            parts = shard.split(self.folder, contents, self._shard_count or len(workers))
            homes = [workers[number % len(workers)] for number in range(len(parts))]
            pairs = zip(parts, homes, strict=True)
            shards = [self._submit(shard.open_shard, part, worker=home) for part, home in pairs]
            placement = self._placement = _Placement(contents, shards, homes)
        return placement

    def _on_shards(
        self, contents: Contents, function: Callable[..., Any], *arguments: object
    ) -> list[Any]:
        """``function(shard, *arguments)`` for each shard, on the worker that holds it.

        Dask moves a lost worker's tasks to the others. But once it has had no worker, it keeps them
        for the lost address, so then the shards are placed afresh.
        """
        self._check_open()
        for _ in range(_ATTEMPTS):
            placement = self._placed(contents)
            pairs = zip(placement.shards, placement.workers, strict=True)
            tasks = [self._submit(function, own, *arguments, worker=home) for own, home in pairs]
            try:
                return self._gather(tasks, placement.workers)
            except _WorkersLostError:
                self._placement = None
        raise RuntimeError(f"the cluster lost its workers {_ATTEMPTS} times; see their logs")

    def _submit(
        self, function: Callable[..., Any], *arguments: object, worker: str | None = None
    ) -> distributed.Future:
        where = {"workers": worker, "allow_other_workers": True} if worker else {}
        return self._client.submit(function, *arguments, pure=False, **where)

    def _gather(self, tasks: list[distributed.Future], homes: Sequence[str] = ()) -> list[Any]:
        """Every result, or an exception. ``homes`` are the workers that the tasks were sent to.

        A finished task is fetched and released at once. Dask would run it again if its worker
        were lost while the task is still held.
        """
        results, pending = {}, tasks
        try:
            while pending:
                with contextlib.suppress(TimeoutError), self._client.as_current():
                    distributed.wait(pending, timeout=_POLL_SECONDS)
                done = [task for task in pending if task.done()]
                for task, result in zip(done, self._client.gather(done), strict=True):
                    results[task.key] = result
                    task.release()
                if pending := [task for task in pending if task.key not in results]:
                    workers = self._workers()
                    if homes and set(homes).isdisjoint(workers):
                        raise _WorkersLostError
        except BaseException:
            self._client.cancel([task for task in pending if task.key not in results])
            raise
        return [results[task.key] for task in tasks]
