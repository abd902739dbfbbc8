"""Checks a search, answers it on the CPU, and merges the answers of shards."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pytsm.index.contents import Contents
from pytsm.index.device import DeviceCopy
from pytsm.index.records import FILTER_COLUMNS, Integers, Question, Times, as_bytes, as_integers
from pytsm.ops import backends, hamming
from pytsm.ops.hamming import SearchKind

_CPU = torch.device("cpu")


def question(
    contents: Contents,
    queries: ArrayLike,
    before: Times | None,
    exclude_group: Integers | None,
    allow: Integers | None,
    device: torch.device | None = None,
) -> Question:
    """Checks a search's arguments. Queries that are already on ``device`` stay there."""
    width = contents.bits // 8
    stays = (
        isinstance(queries, Tensor)
        and queries.device == device
        and queries.dtype == torch.uint8
        and queries.shape[1:] == (width,)
    )
    if not stays:
        queries = as_bytes("queries", queries, width)
    asked: Question = {"queries": queries}
    for name, values in ("before", before), ("exclude_group", exclude_group):
        if values is None:
            continue
        if contents.segments and (column := FILTER_COLUMNS[name]) not in contents.layout:
            raise ValueError(f"{name} needs {column}, but the codes were added without them")
        asked[name] = as_integers(name, values, len(asked["queries"]), dates=name == "before")
    if allow is not None:
        asked["allow"] = as_integers("allow", allow)
    return asked


def on_cpu(
    contents: Contents, kind: SearchKind, asked: Question, reach: int
) -> Sequence[np.ndarray]:
    """What the op ``hamming_KIND`` returns, as arrays."""
    backend = backends.choose("cpu")
    if backend in ("reference", "cuda"):
        return [part.numpy() for part in DeviceCopy(_CPU).search(contents, kind, asked, reach)]
    buffers = contents.buffers
    if "before" in asked:
        buffers = tuple(segment.timed_buffers for segment in contents.segments)
    if "allow" in asked:
        pairs = zip(buffers, contents.shares(asked["allow"]), strict=True)
        buffers = tuple(own | {"live": segment.bitmap(ids)} for own, (segment, ids) in pairs)
    return hamming.search_segments(backend, kind, buffers, asked, reach)


def merge(kind: SearchKind, parts: Sequence[Sequence[Tensor]], reach: int) -> Sequence[Tensor]:
    """Joins the results for successive stretches of rows, whose rows are numbered as one."""
    if len(parts) == 1:
        return parts[0]
    if kind == "topk":
        distances, rows = (torch.cat(column, 1) for column in zip(*parts, strict=True))
        order = distances.argsort(dim=1, stable=True)[:, :reach]
        return distances.gather(1, order), rows.gather(1, order)
    offsets, all_distances, all_rows = zip(*parts, strict=True)
    queries = torch.cat([torch.repeat_interleave(part.diff()) for part in offsets])
    distances = torch.cat(all_distances)
    order = (queries * (reach + 1) + distances).argsort(stable=True)
    return torch.stack(offsets).sum(0), distances[order], torch.cat(all_rows)[order]


def renumbered(found: Sequence[Tensor], first_row: int) -> Sequence[Tensor]:
    """A shard's result, with its rows numbered as in the whole index."""
    rows = found[-1]
    return (*found[:-1], torch.where(rows < 0, rows, rows + first_row)) if first_row else found
