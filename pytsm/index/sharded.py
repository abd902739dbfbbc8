"""A saved index whose rows are encoded and searched on a Dask cluster."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import torch

from pytsm.index import search, shard, storage
from pytsm.index.contents import Contents
from pytsm.index.records import MAX_ID, as_integers
from pytsm.index.searchable import Searchable, empty_contents
from pytsm.index.segment import File
from pytsm.ops.hamming import whole_number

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
_POLL_SECONDS = 2
_WORKER_PATIENCE_SECONDS = 60  # for which a cluster may be without any worker

Notes = Callable[[list[dict[str, Any]]], dict[str, Any]]


@contextlib.contextmanager
def _local_client() -> Iterator[Any]:
    cores = torch.get_num_threads()
    workers = min(cores, _MAX_LOCAL_WORKERS)
    # Dask's default has malloc return every freed block, which triples the time of encoding.
    with dask.config.set({"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None}):
        cluster = distributed.LocalCluster(n_workers=workers, **_LOCAL_OPTIONS)
    with cluster, distributed.Client(cluster, set_as_default=False) as client:
        client.run(torch.set_num_threads, cores // workers)
        yield client


class ShardedIndex(Searchable):
    """Gives the results of a :class:`HammingIndex` on the same folder, from Dask's workers.

    Make one with :meth:`build` or :meth:`load`. Every worker must see the folder at the same path.
    Without a ``client``, a local cluster runs on loopback until :meth:`close`. Changes are saved
    at once.
    """

    def __init__(
        self,
        folder: Path,
        saved: storage.Saved,
        seen: storage.Seen,
        client: Any,
        shards: int | None,
    ) -> None:
        super().__init__(saved.contents, saved.encoder, saved.notes)
        self._folder, self._seen = folder, seen
        self._shard_count = None if shards is None else whole_number("shards", shards, 1)
        self._placement: tuple[Contents, list[tuple[Any, dict[str, Any]]]] | None = None
        self._changing = threading.Lock()
        self._resources = contextlib.ExitStack()
        self._client = client or self._resources.enter_context(_local_client())

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], client: Any = None, shards: int | None = None
    ) -> Self:
        """Opens any saved index, in ``shards`` parts: by default, one for each worker."""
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
        client: Any = None,
        shards: int | None = None,
        notes: Notes | None = None,
    ) -> Self:
        """Replaces the index at ``path`` with a new one, filled as by :meth:`extend`."""
        saved = storage.Saved(empty_contents(bits), encoder, {})
        index = cls(storage.folder_of(path), saved, {}, client, shards)
        return index._started(lambda: index.extend(partitions, function, notes=notes))

    def _started(self, fill: Callable[[], None] = lambda: None) -> Self:
        try:
            fill()
            self._gather([own for own, _ in self._shards(self._contents)])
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
    ) -> None:
        """Runs ``function(partition)`` on the workers, and appends the rows in partition order.

        The function returns a :class:`Batch`, or yields several. It may also yield dicts: then
        ``notes(all_dicts)`` gives the index's new notes. If anything fails, nothing is added.
        """
        self._check_encoder(encoder)
        with self._writing() as writer:
            # As a task's result, a large model is sent once a worker, and outlives any of them.
            sent = self._submit(lambda: function)
            tasks = [
                self._submit(shard.encode_partition, partition, sent, self._folder, self.bits)
                for partition in partitions
            ]
            contents, dicts, written = self._contents, [], set[File]()
            for encoded in self._gather(tasks):
                shift = 0 if encoded.has_ids else contents.next_id
                dicts += encoded.notes
                for entry in encoded.entries:
                    entry |= {end: entry[end] + shift for end in ("lowest_id", "highest_id")}
                    if entry["highest_id"] > MAX_ID:
                        raise ValueError("default ids would pass 2**63 - 1; give ids")
                    contents = contents.extended(self._open(entry, written))
            self._commit(writer, contents, written, notes(dicts) if notes else self.notes)

    def remove(self, ids: Any) -> int:
        """Removes those of the ids that are present, and returns how many were."""
        with self._writing() as writer:
            count = len(self)
            self._commit(writer, self._contents.without(as_integers("ids", ids)), set(), self.notes)
            return count - len(self)

    def optimize(self) -> Self:
        """Does :meth:`HammingIndex.optimize` for each shard, on its worker."""
        with self._writing() as writer:
            shards, written = self._shards(self._contents), set[File]()
            tasks = [self._submit(shard.optimize_shard, own, **where) for own, where in shards]
            entries = [entry for own in self._gather(tasks) for entry in own]
            segments = tuple(self._open(entry, written) for entry in entries)
            contents = dataclasses.replace(self._contents, segments=segments)
            self._commit(writer, contents, written, self.notes)
        return self

    def close(self) -> None:
        """Frees the workers' shards, and stops the local cluster if this index started one."""
        self._placement = self._client = None
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _find(
        self, contents: Contents, kind: str, asked: search.Question, reach: int
    ) -> Sequence[Any]:
        if not contents.segments:
            return search.on_cpu(contents, kind, asked, reach)
        tasks = [
            self._submit(shard.search_shard, own, kind, asked, reach, **where)
            for own, where in self._shards(contents)
        ]
        parts = [[torch.tensor(array) for array in found] for found in self._gather(tasks)]
        return search.merge(kind, parts, reach)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[storage.Writer]:
        self._check_open()
        with self._changing, storage.writing(self._folder, self._seen) as writer:
            yield writer

    def _open(self, entry: storage.Description, written: set[File]) -> Any:
        segment = storage.open_segment(self._folder, self.bits, entry)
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

    def _shards(self, contents: Contents) -> list[tuple[Any, dict[str, Any]]]:
        """Each open shard, and where its tasks should run. Dask opens a lost one again."""
        self._check_open()
        placement = self._placement
        if placement is None or placement[0] is not contents:
            self._client.wait_for_workers(1, timeout=_WORKER_PATIENCE_SECONDS)
            workers = sorted(self._client.nthreads())
            parts, placed = (
                shard.split(self._folder, contents, self._shard_count or len(workers)),
                [],
            )
            for number, part in enumerate(parts):
                where = {"workers": workers[number % len(workers)], "allow_other_workers": True}
                placed.append((self._submit(shard.open_shard, part, **where), where))
            placement = self._placement = contents, placed
        return placement[1]

    def _submit(self, function: Callable[..., Any], *arguments: Any, **where: Any) -> Any:
        return self._client.submit(function, *arguments, pure=False, **where)

    def _gather(self, tasks: list[Any]) -> list[Any]:
        """Every result, or an exception. Dask alone would wait for ever on an empty cluster."""
        try:
            while not any(task.status == "error" for task in tasks):
                with contextlib.suppress(TimeoutError), self._client.as_current():
                    distributed.wait(tasks, timeout=_POLL_SECONDS)
                    break
                self._client.wait_for_workers(1, timeout=_WORKER_PATIENCE_SECONDS)
            return self._client.gather(tasks)
        except BaseException:
            self._client.cancel(tasks)
            raise
