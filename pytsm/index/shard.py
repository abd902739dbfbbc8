"""What a worker does with its share of a saved index. Nothing here needs Dask."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from pytsm.index import search, storage
from pytsm.index.contents import JOIN_BYTES, Contents
from pytsm.index.forking import cached
from pytsm.index.records import Batch
from pytsm.index.segment import Segment
from pytsm.ops.hamming import SearchKind

_ROW_STEP = 512  # a segment is cut at a whole cache line of its bitmap

Encode = Callable[[Any], Batch | Iterable[Batch | dict[str, Any]]]


@dataclasses.dataclass(frozen=True)
class Shard:
    """Successive rows of a saved index. It travels as a description, and opens where it lands."""

    folder: Path
    bits: int
    first_row: int
    pieces: tuple[tuple[storage.Description, int, int], ...]  # a segment and a range of its rows

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Shard, (self.folder, self.bits, self.first_row, self.pieces)

    @cached
    def contents(self) -> Contents:
        try:
            segments = [
                storage.open_segment(self.folder, self.bits, entry).piece(first, last)
                for entry, first, last in self.pieces
            ]
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"a worker cannot open {error.filename}: every worker must see the index's folder "
                "at that path, and an index that another writer has changed must be loaded again"
            ) from None
        return Contents(self.bits, tuple(segments))


def split(folder: Path, contents: Contents, count: int) -> list[Shard]:
    """At most ``count`` shards of about equal length. A segment with tables stays whole."""
    total, starts = contents.row_count, contents.starts.tolist()
    edges = [total * part // count for part in range(count + 1)]
    pieces: list[list[tuple[int, Any]]] = [[] for _ in range(count)]
    for segment, start in zip(contents.segments, starts, strict=False):
        entry, step = storage.describe(segment), len(segment) if segment.keys else _ROW_STEP
        cuts = [
            len(segment)
            if edge >= start + len(segment)
            else min(max(0, round((edge - start) / step) * step), len(segment))
            for edge in edges
        ]
        for own, first, last in zip(pieces, cuts, cuts[1:], strict=False):
            if first < last:
                own.append((start + first, (entry, first, last)))
    return [
        Shard(folder, contents.bits, own[0][0], tuple(piece for _, piece in own))
        for own in pieces
        if own
    ]


def count_rows(shard: Shard) -> int:
    return len(shard.contents)


def open_shard(shard: Shard) -> Shard:
    count_rows(shard)  # which opens its files
    return shard


def search_shard(
    shard: Shard, kind: SearchKind, asked: search.Question, reach: int
) -> list[np.ndarray]:
    found = [torch.from_numpy(part) for part in search.on_cpu(shard.contents, kind, asked, reach)]
    return [part.numpy() for part in search.renumbered(found, shard.first_row)]


def _written(folder: Path, segment: Segment) -> Segment:
    return storage.write_segment(folder, segment, frozenset(segment.files.values()))


def _write_all(folder: Path, segments: Sequence[Segment]) -> list[storage.Description]:
    return [storage.describe(_written(folder, segment)) for segment in segments]


def optimize_shard(shard: Shard) -> list[storage.Description]:
    for entry, first, last in shard.pieces:
        if first == 0 and last < entry["rows"]:  # the pieces of a cut segment carry no checksums
            storage.open_segment(shard.folder, shard.bits, entry).verify()
    return _write_all(shard.folder, shard.contents.optimized().segments)


class Encoded(NamedTuple):
    entries: list[storage.Description]
    has_ids: bool  # if not, its ids count from 0
    notes: list[dict[str, Any]]


def encode_partition(partition: Any, encode: Encode, folder: Path, bits: int) -> Encoded:
    """Writes rows out as they come, so that a partition need not fit in memory."""
    contents, has_ids, notes = Contents(bits), set(), []
    given = encode(partition)
    for item in [given] if isinstance(given, Batch) else given:
        if isinstance(item, dict):
            notes.append(item)
            continue
        if not isinstance(item, Batch):
            raise TypeError(f"function must give pytsm.index.Batch objects, not {type(item)}")
        contents = contents.adding(item)
        if len(item.codes):
            has_ids.add(item.ids is not None)
        full = (_written(folder, s) if s.size >= JOIN_BYTES else s for s in contents.segments)
        contents = dataclasses.replace(contents, segments=tuple(full))
    if len(has_ids) > 1:
        raise ValueError("function must give ids with all of a partition's batches or with none")
    segments = contents.compacted(all_unsaved=True).segments
    return Encoded(_write_all(folder, segments), any(has_ids), notes)
