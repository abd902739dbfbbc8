"""Compares queries with the pieces of a history, and keeps the runs that can be hits."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from pytsm.data import Panel
from pytsm.data.cells import offsets_of
from pytsm.ops import find as ops
from pytsm.ops.survey import step_range
from pytsm.search.candidates import Candidates
from pytsm.search.options import Search
from pytsm.search.piece import Piece
from pytsm.search.timing import StepDurations, check_steps, time_limits

Report = Callable[[float], None]  # takes the share of the work that is done

_QUERIES_AT_A_TIME = 256  # that share each tile of the history while it is in the cache


def unreported(share: float) -> None:
    """A ``Report`` that shows nothing."""


class Findings(NamedTuple):
    """What a scan has found in some pieces."""

    runs: Candidates
    steps: StepDurations
    timezone: str | None


class Scan:
    """One search under way. It compares each query with every run."""

    def __init__(
        self,
        queries: Panel,
        timed: bool,
        weights: np.ndarray | None,
        search: Search,
        device: torch.device,
    ) -> None:
        """``timed`` says whether the queries came with times; ``weights`` is None for shapes."""
        self.queries, self.weights, self.search, self.device = queries, weights, search, device
        self.bounds = np.full(
            len(queries), np.inf if search.radius is None else search.radius, float
        )
        self.overlap = int(queries.lengths.max(initial=1)) - 1  # the steps that pieces must share
        ticks, _, firsts, _ = queries.storage
        span = step_range(
            ticks, np.ascontiguousarray(firsts), np.ascontiguousarray(queries.lengths)
        )
        self._steps = StepDurations.of(queries.starts, queries.timezone, span) if timed else None

    def in_piece(self, piece: Piece, report: Report = unreported) -> Findings:
        """The runs of a piece that can be hits. Later pieces gain from the bounds that it finds."""
        search, queries = self.search, self.queries
        steps = StepDurations.of(piece.times, piece.timezone, piece.step_range)
        self._check(steps)
        table = piece.table(queries.variables)
        after, until = time_limits(search, piece, queries.starts)
        excluded = np.full(len(queries), -1)
        if search.exclude_own_series:
            excluded = piece.series_of(queries.ids)
        allowed = np.ones(len(piece.series), bool)
        if search.among is not None:
            allowed = np.isin(piece.series, piece.series_of(np.atleast_1d(search.among)))

        nothing = np.zeros(0, np.int64)
        found = [Candidates(nothing, nothing, piece.times[:0], piece.times[:0], np.zeros(0))]
        done = 0
        for rows in self._blocks():
            values = np.ascontiguousarray(queries.batch(rows).x.transpose(0, 2, 1))
            empty = np.isnan(values).all((1, 2))
            rows, values = rows[~empty], values[~empty]
            block = ops.Queries(
                values, self.weights, after[rows], until[rows], excluded[rows], self.bounds[rows]
            )
            pool: list[Candidates] = []
            for runs, share in self._near_runs(piece, table, allowed, rows, block):
                pool = _pooled([*pool, runs], search, block.bounds)
                report((done + share * len(rows)) / len(queries))
            self.bounds[rows], done = block.bounds, done + len(rows)
            found += [part._replace(query=rows[part.query], id=piece.ids[part.id]) for part in pool]
        return Findings(Candidates.joined(found), steps, piece.timezone)

    def merged(self, findings: Iterator[Findings]) -> Findings:
        """The findings of all the pieces of a history as one."""
        runs, steps, timezone = next(findings)
        pool = [runs]
        for more in findings:
            if more.steps.kind != steps.kind:
                raise ValueError(
                    f"some of the history's times are {steps.kind} and others {more.steps.kind}"
                )
            steps = steps.merged(more.steps)
            self._check(steps)
            pool = _pooled([*pool, more.runs], self.search, self.bounds)
        return Findings(Candidates.joined(pool), steps, timezone)

    def hits(self, findings: Findings) -> pd.DataFrame:
        return findings.runs.hits(self.search.k, self.search.collapse, findings.timezone)

    def spans(self, piece: Piece, allowed: np.ndarray, rows: np.ndarray, length: int) -> ops.Spans:
        """Where these queries' runs may start, in the ``allowed`` stretches."""
        kept = allowed & (piece.lengths >= length)
        return ops.Spans(piece.firsts[kept], piece.lengths[kept] - length + 1, piece.series[kept])

    def _check(self, steps: StepDurations) -> None:
        if self.search.check_steps:
            check_steps(self._steps, steps)
        if self.search.past_only and (self._steps is None or self._steps.kind != steps.kind):
            raise ValueError(
                f"past_only needs queries whose times are {steps.kind}, as the history's"
            )

    def _blocks(self) -> Iterator[np.ndarray]:
        """The positions of the queries, in blocks of one length."""
        lengths = self.queries.lengths
        order = np.argsort(lengths, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1):
            cells = int(lengths[rows].max(initial=1)) * len(self.queries.variables)
            size = min(_QUERIES_AT_A_TIME, ops.MOST_QUERY_CELLS // 16 // max(cells, 1) + 1)
            yield from (rows[first : first + size] for first in range(0, len(rows), size))

    def _near_runs(
        self,
        piece: Piece,
        table: ops.HistoryTable,
        allowed: np.ndarray,
        rows: np.ndarray,
        block: ops.Queries,
    ) -> Iterator[tuple[Candidates, float]]:
        """Runs, by the block's and the piece's own numbers, and the share of the block done."""
        if not len(rows):
            return
        _, variables, length = block.values.shape
        spans = self.spans(piece, allowed, rows, length)
        cells_per_run = variables * length * (len(rows) if spans.owners is None else 1)
        most = max(ops.cells_at_a_time(self.device) // cells_per_run, 1)
        k, collapse = self.search.k, self.search.collapse
        for portion, share in _portions(spans, most):
            query, series, first, distance = ops.near_runs(
                table, portion, block, k, collapse, self.device
            )
            start, end = piece.times[first], piece.times[first + length - 1]
            yield Candidates(query, series, start, end, distance), share


def _pooled(parts: Sequence[Candidates], search: Search, bounds: np.ndarray) -> list[Candidates]:
    """The same parts, or their pruned union once the later ones have outgrown the first."""
    if sum(len(part.query) for part in parts[1:]) <= len(parts[0].query):
        return [parts[0], *(part for part in parts[1:] if len(part.query))]
    return [Candidates.joined(parts).pruned(search.k, search.collapse, bounds)]


def _portions(spans: ops.Spans, most: int) -> Iterator[tuple[ops.Spans, float]]:
    """The spans in portions of ``most`` runs, each with the share of the runs up to its end."""
    offsets = offsets_of(spans.counts)
    for low in range(0, offsets[-1], most):
        high = min(low + most, offsets[-1])
        inside = slice(np.searchsorted(offsets, low, "right") - 1, np.searchsorted(offsets, high))
        begins, ends = offsets[:-1][inside], offsets[1:][inside]
        firsts = spans.firsts[inside] + np.maximum(low - begins, 0)
        counts = np.minimum(ends, high) - np.maximum(begins, low)
        owners = None if spans.owners is None else spans.owners[inside]
        yield ops.Spans(firsts, counts, spans.series[inside], owners), high / offsets[-1]
