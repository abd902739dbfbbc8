"""Answers one search over an index's contents, on the CPU kernel or on any device's op."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pytsm.index.contents import Contents
from pytsm.index.records import as_bytes, as_integers
from pytsm.index.segment import Segment
from pytsm.ops import backends, hamming

Question = dict[str, Any]  # "queries", and those of "before", "exclude_group" and "allow" given

_CPU = torch.device("cpu")
_COLUMNS = {"before": "times", "exclude_group": "groups"}


def question(
    contents: Contents,
    queries: Any,
    before: Any,
    exclude_group: Any,
    allow: Any,
    device: torch.device | None = None,
) -> Question:
    """Checks a search's arguments. Queries that are already on ``device`` stay there."""
    width = contents.bits // 8
    stays = device is not None and isinstance(queries, Tensor) and queries.device == device
    if not (stays and queries.dtype == torch.uint8 and queries.shape[1:] == (width,)):
        queries = as_bytes("queries", queries, width)
    asked = {"queries": queries}
    if before is not None or exclude_group is not None:
        for (name, column), values in zip(_COLUMNS.items(), (before, exclude_group), strict=True):
            if values is None:
                continue
            if contents.segments and column not in contents.layout:
                raise ValueError(f"{name} needs {column}, but the codes were added without them")
            asked[name] = as_integers(name, values, len(queries), dates=name == "before")
    if allow is not None:
        asked["allow"] = as_integers("allow", allow)
    return asked


def on_cpu(contents: Contents, kind: str, asked: Question, reach: int) -> Sequence[np.ndarray]:
    """What the op ``hamming_KIND`` returns, as arrays."""
    backend = backends.choose("cpu")
    if backend == "reference" or backend == "cuda":
        return [part.numpy() for part in DeviceCopy(_CPU).search(contents, kind, asked, reach)]
    buffers = contents.buffers
    if "before" in asked:
        buffers = tuple(segment.timed_buffers for segment in contents.segments)
    if "allow" in asked:
        pairs = zip(buffers, contents.shares(asked["allow"]), strict=True)
        buffers = tuple(own | {"live": segment.bitmap(ids)} for own, (segment, ids) in pairs)
    return hamming.search_segments(backend, kind, buffers, asked, reach)


def merge(kind: str, parts: Sequence[Sequence[Tensor]], reach: int) -> Sequence[Tensor]:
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
    rows = found[-1]
    return (*found[:-1], torch.where(rows < 0, rows, rows + first_row)) if first_row else found


class DeviceCopy:
    """Segments' arrays on a device. Each is sent once, and freed with its original."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._sent: dict[int, tuple[weakref.ref[np.ndarray], Tensor]] = {}

    def _tensor(self, values: np.ndarray | Tensor) -> Tensor:
        return values if isinstance(values, Tensor) else torch.tensor(values, device=self.device)

    def _array(self, segment: Segment, name: str) -> Tensor | None:
        if (array := segment.arrays.get(name)) is None:
            return None
        key, owner = id(array), weakref.ref(self)

        def forget(_: object) -> None:
            if copy := owner():
                copy._sent.pop(key, None)

        if key not in self._sent:
            self._sent[key] = weakref.ref(array, forget), self._tensor(array)
        return self._sent[key][1]

    def send(self, contents: Contents) -> None:
        for segment in contents.segments:
            self._array(segment, "codes")

    def search(
        self, contents: Contents, kind: str, asked: Question, reach: int
    ) -> Sequence[Tensor]:
        op = hamming.hamming_topk if kind == "topk" else hamming.hamming_within
        queries = self._tensor(asked["queries"])
        if not contents.segments:
            return op(queries, queries[:0], reach)
        conditions = {name: self._tensor(asked[name]) for name in _COLUMNS if name in asked}
        allowed = contents.shares(asked["allow"]) if "allow" in asked else None
        parts = []
        for segment, first_row in zip(contents.segments, contents.starts.tolist(), strict=False):
            columns = {_COLUMNS[name]: self._array(segment, _COLUMNS[name]) for name in conditions}
            if allowed is None:
                live = self._array(segment, "live")
            else:
                live = self._tensor(segment.bitmap(next(allowed)[1]))
            filters = hamming.Filters(live, **columns, **conditions)
            found = op(queries, self._array(segment, "codes"), reach, filters)  # type: ignore[arg-type]
            parts.append(renumbered(found, first_row))
            if kind == "topk":  # as we go, so that memory does not grow with the segments
                parts = [merge(kind, parts, reach)]
        return merge(kind, parts, reach)
