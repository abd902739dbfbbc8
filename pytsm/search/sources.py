"""The three kinds of history: a Panel, a stream of files, and a list of partitions."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

import numpy as np
import pandas as pd

from pytsm.data import Panel, PanelStream, as_panel, names
from pytsm.data.aliases import SeriesData
from pytsm.data.ids import spelled
from pytsm.data.sequences import Sequences
from pytsm.search.piece import Piece, piece_of
from pytsm.search.scan import Findings, Report, Scan
from pytsm.search.seams import Edges, edges_of, seams_between

if TYPE_CHECKING:
    from distributed import Client

History = SeriesData | PanelStream | Iterable[Any]
Read = Callable[[Any], Panel]
Result = TypeVar("Result")


class Source(Protocol):
    """A history, as a search reads it."""

    @property
    def ids(self) -> np.ndarray: ...

    @property
    def variables(self) -> tuple[str, ...]: ...

    def moments(self, variables: Sequence[str], report: Report) -> np.ndarray:
        """[parts, 3, variables], for ``Moments.pooled``."""

    def scanned(self, scan: Scan, report: Report) -> Iterator[Findings]:
        """The findings of pieces that between them hold every run."""


class PanelSource:
    def __init__(self, panel: Panel) -> None:
        self.piece = piece_of(panel)
        self.ids, self.variables = self.piece.ids, panel.variables

    def moments(self, variables: Sequence[str], report: Report) -> np.ndarray:
        return self.piece.moments(variables)[None]

    def scanned(self, scan: Scan, report: Report) -> Iterator[Findings]:
        yield scan.in_piece(self.piece, report)


_stream_moments: "weakref.WeakKeyDictionary[PanelStream, dict[tuple[str, ...], np.ndarray]]"
_stream_moments = weakref.WeakKeyDictionary()


class StreamSource:
    def __init__(self, stream: PanelStream) -> None:
        self._stream, self.ids, self.variables = stream, stream.ids, stream.variables

    def moments(self, variables: Sequence[str], report: Report) -> np.ndarray:
        known, key = _stream_moments.setdefault(self._stream, {}), tuple(variables)
        if key not in known:
            known[key] = np.stack([piece.moments(key) for piece in self._pieces(0, report)])
        return known[key]

    def scanned(self, scan: Scan, report: Report) -> Iterator[Findings]:
        return map(scan.in_piece, self._pieces(scan.overlap, report))

    def _pieces(self, overlap: int, report: Report) -> Iterator[Piece]:
        for panel in self._stream.parts(overlap):
            yield Piece(panel)
            report(self._stream.rows_read / self._stream.total_rows)


class PartitionSource:
    """Partitions are read twice: once for their series and moments, and once to be searched."""

    def __init__(self, partitions: list[Any], read: Read | None, cluster: "Client | None") -> None:
        if not partitions:
            raise ValueError("the history is an empty list; give at least one Panel or partition")
        self._partitions, self._read, self._cluster = partitions, read, cluster

    @cached_property
    def _surveys(self) -> list[tuple[np.ndarray, tuple[str, ...], np.ndarray]]:
        return list(self._map(_survey))

    @cached_property
    def _all_ids(self) -> pd.Index:
        return spelled(np.concatenate([ids.astype(object) for ids, _, _ in self._surveys]))

    @property
    def ids(self) -> np.ndarray:
        return self._all_ids.unique().to_numpy()

    @property
    def variables(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for _, own, _ in self._surveys for name in own))

    def moments(self, variables: Sequence[str], report: Report) -> np.ndarray:
        parts = []
        for _, own, moments in self._surveys:
            columns = names.positions(variables, own)
            parts.append(np.where(columns >= 0, moments[:, columns], 0))
        return np.stack(parts)

    def scanned(self, scan: Scan, report: Report) -> Iterator[Findings]:
        divided = self._all_ids[self._all_ids.duplicated()].unique().to_numpy()
        edges = []
        for findings, own_edges in self._map(partial(_search, scan, divided)):
            yield findings
            edges.append(own_edges)
            report(len(edges) / len(self._partitions))
        if len(divided):
            seams = seams_between(edges, scan.queries.variables, findings.timezone)
            yield scan.in_piece(Piece(seams))

    def _map(self, function: Callable[[Piece], Result]) -> Iterator[Result]:
        # As callables, since Dask would take apart the tuples and dataclasses among its arguments.
        tasks = [partial(_apply, function, self._read, part) for part in self._partitions]
        if self._cluster is None:
            yield from (task() for task in tasks)
            return
        futures = [self._cluster.submit(task, pure=False) for task in tasks]
        try:
            yield from (future.result() for future in futures)
        finally:
            self._cluster.cancel(futures)


def _apply(function: Callable[[Piece], Result], read: Read | None, partition: object) -> Result:
    panel = read(partition) if read else partition
    if not isinstance(panel, Panel):
        raise TypeError(
            f"each partition must be a Panel, or be made one by read=, not {type(panel).__name__}; "
            "for a list of files, pass pytsm.stream_panels(files) or read=pytsm.read_panel"
        )
    return function(piece_of(panel))


def _survey(piece: Piece) -> tuple[np.ndarray, tuple[str, ...], np.ndarray]:
    return piece.ids, piece.variables, piece.moments(piece.variables)


def _search(scan: Scan, divided: np.ndarray, piece: Piece) -> tuple[Findings, Edges]:
    """The piece's findings, and the edges of its ``divided`` series, which others continue."""
    edges = edges_of(piece, divided, scan.queries.variables, max(scan.overlap, 1))
    return scan.in_piece(piece), edges


def source_of(
    history: History, read: Read | None = None, cluster: "Client | None" = None
) -> Source:
    if isinstance(history, str | os.PathLike):
        raise TypeError("the history is a path; read it with pytsm.read_panel or stream_panels")
    single = isinstance(history, Sequences | PanelStream) or hasattr(history, "shape")
    if not single and isinstance(history, Iterable):
        return PartitionSource(list(history), read, cluster)
    if read or cluster:
        raise TypeError("with read= or cluster=, the history must be a list of partitions")
    if isinstance(history, PanelStream):
        return StreamSource(history)
    return PanelSource(as_panel(cast("SeriesData", history)))
