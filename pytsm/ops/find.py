"""The runs of a table's steps that are nearest to some queries.

A run is as many consecutive steps as a query has. Over the cells that both observe::

    distance = sqrt(sum((weight * (run - query)) ** 2) * query's cells / shared cells)

To compare shapes, each variable of the run and of the query is z-normalised over its own observed
cells instead of being weighted, and a constant becomes 0. A run that shares under half of the
query's cells has no distance.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pytsm.ops import backends

EARLIEST, LATEST = np.iinfo(np.int64).min, np.iinfo(np.int64).max  # time keys that bound nothing
MOST_QUERY_CELLS = 1 << 24  # float32 counts them

_MOST_HITS = (1 << 31) - 1  # more than one call has runs
_KERNEL_CELLS = 1 << 36  # about a second's work where nothing can be ruled out early
_REFERENCE_CELLS = 1 << 22


class HistoryTable(NamedTuple):
    """The steps of all the series."""

    table: np.ndarray  # float32 [steps, width], NaN where missing
    ticks: np.ndarray  # int64 or float64 [steps]
    columns: np.ndarray  # int64 [variables]: where the queries' variables stand in the table


class Spans(NamedTuple):
    """Where runs may start, as int64 [spans], in order of owner, series and step."""

    firsts: np.ndarray
    counts: np.ndarray
    series: np.ndarray
    owners: np.ndarray | None = None  # the one query to compare with a span; by default all


class Queries(NamedTuple):
    """Queries of one length, each with a value."""

    values: np.ndarray  # float32 [queries, variables, length]
    weights: np.ndarray | None  # float64 [variables]; None compares shapes
    after: np.ndarray  # int64 [queries]: the time key of a run's first step is above this,
    until: np.ndarray  # and that of its last is at most this
    excluded: np.ndarray  # int64 [queries]: a series to leave out, or -1
    bounds: np.ndarray  # float64 [queries]: no hit is farther than this


class NearRuns(NamedTuple):
    query: np.ndarray
    series: np.ndarray
    first: np.ndarray  # the run's first step
    distance: np.ndarray


def time_keys(ticks: np.ndarray) -> np.ndarray:
    """int64 in the order of ``ticks``, which are int64 or float64."""
    if ticks.dtype.kind == "i":
        return ticks
    sizes = np.abs(ticks).view(np.int64)
    return np.where(ticks < 0, -sizes, sizes)


def _normalised(x: Tensor) -> Tensor:
    centred = x - x.nanmean(-1, keepdim=True)
    variance = centred.square().nanmean(-1, keepdim=True)
    return centred * torch.where(variance > 0, variance.rsqrt(), 0)


def distances(queries: Tensor, runs: Tensor, weights: Tensor | None) -> Tensor:
    """The distances of float64 [..., variables, length] that broadcast; NaN where there is none."""
    if weights is None:
        squares = (_normalised(runs) - _normalised(queries)).square()
        total = squares.nansum(-1).sum(-1)
    else:
        squares = (runs - queries).square()
        total = (squares.nansum(-1) * weights.square()).sum(-1)
    cells, shared = ((~x.isnan()).sum((-2, -1), dtype=x.dtype) for x in (queries, squares))
    return torch.where(2 * shared >= cells, (total * (cells / shared)).sqrt(), torch.nan)


def near_runs_reference(
    history: HistoryTable, spans: Spans, queries: Queries, device: torch.device
) -> NearRuns:
    """:func:`near_runs` in plain torch. It gives every run within the bounds."""
    length = queries.values.shape[2]
    span = np.repeat(np.arange(len(spans.counts)), spans.counts)
    first = (spans.firsts + spans.counts - spans.counts.cumsum())[span] + np.arange(len(span))
    # Only the steps that some run holds go to the device, each once.
    reach = spans.counts + length - 1
    skips = np.repeat(spans.firsts + reach - reach.cumsum(), reach)
    table = history.table[(skips + np.arange(len(skips)))[:, None], history.columns]
    places = torch.as_tensor(np.arange(len(span)) + span * (length - 1), device=device)
    runs = torch.as_tensor(table, device=device).double().unfold(0, length, 1)[places]

    query = np.arange(len(queries.values))[:, None] if spans.owners is None else spans.owners[span]
    asked = torch.as_tensor(queries.values[query], device=device).double()
    weights = None if queries.weights is None else torch.as_tensor(queries.weights, device=device)
    distance = distances(asked, runs, weights).cpu().numpy()
    kept = (distance <= queries.bounds[query]) & (spans.series[span] != queries.excluded[query])
    kept &= time_keys(history.ticks[first]) > queries.after[query]
    kept &= time_keys(history.ticks[first + length - 1]) <= queries.until[query]
    columns = np.broadcast_arrays(query, spans.series[span], first, distance)
    return NearRuns(*(column[kept] for column in columns))


def cells_at_a_time(device: torch.device) -> int:
    """How many cells of runs and queries one call should compare, to bound its time or memory."""
    return _KERNEL_CELLS if device.type == "cpu" and backends.cpu_kernels() else _REFERENCE_CELLS


def near_runs(
    history: HistoryTable,
    spans: Spans,
    queries: Queries,
    k: int,
    collapse: bool,
    device: torch.device,
) -> NearRuns:
    """Runs within the queries' bounds, among them all that can be one of a query's ``k`` hits.

    That holds whatever other runs they are later merged with. Hits are chosen best first, with
    ties going to the earlier series and step; with ``collapse``, no two overlap. The kernel lowers
    ``queries.bounds`` in place where it proves that the hits are nearer.
    """
    kernels = backends.cpu_kernels() if device.type == "cpu" else None
    if not kernels:
        return near_runs_reference(history, spans, queries, device)
    buffers = history._asdict() | spans._asdict() | queries._asdict()
    buffers["ticks"] = history.ticks.view(np.int64)
    sizes = *history.table.shape, history.ticks.dtype.kind == "f", len(spans.firsts)
    threads = torch.get_num_threads()
    return NearRuns(
        *kernels.find(buffers, *sizes, *queries.values.shape, min(k, _MOST_HITS), collapse, threads)
    )
