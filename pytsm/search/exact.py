"""``find``, and the steps that it shares with the refinement of a shortlist."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike

from pytsm.data import Panel, as_panel, names
from pytsm.data.aliases import SeriesData
from pytsm.data.bounds import Time
from pytsm.data.ids import find_ids
from pytsm.ops.find import MOST_QUERY_CELLS
from pytsm.ops.survey import Moments
from pytsm.progress import progress
from pytsm.search.options import Metric, Scale, Search
from pytsm.search.scan import Report, Scan
from pytsm.search.sources import History, Read, Source, source_of

if TYPE_CHECKING:
    from distributed import Client


def find(
    queries: SeriesData,
    history: History,
    k: int = 10,
    metric: Metric = "euclidean",
    variables: Sequence[str] | None = None,
    *,
    scale: Scale | None = None,
    collapse: bool = True,
    among: ArrayLike | None = None,
    since: Time | None = None,
    until: Time | None = None,
    radius: float | None = None,
    exclude_own_series: bool = False,
    past_only: bool = False,
    check_steps: bool = True,
    read: Read | None = None,
    cluster: "Client | None" = None,
    device: str | torch.device = "cpu",
    verbose: bool | None = None,
) -> pd.DataFrame:
    """Finds the parts of a history that are nearest to each query, exactly and without training.

    A query is compared with every run of as many consecutive steps in every series. With gaps,
    the sum of squares is over the cells that both have, scaled up to the query's number of cells.
    A run that shares under half of them is no hit.

    Args:
        queries: A Panel with a row of any length for each query, or an [N, T, D] array.
        history: A Panel or an array; ``pytsm.stream_panels(files)``; or a list of partitions.
        k: The most hits for each query.
        metric: ``"euclidean"`` compares the values, each divided by its variable's ``scale``.
            ``"shape"`` first z-normalises each variable within the query and within the run.
        variables: The variables to compare; by default all of the queries'.
        scale: One number, one for each variable, or a mapping from their names. By default it
            is each variable's standard deviation in the history.
        collapse: Drops a hit that overlaps a better one, so that hits are separate events.
        among: Searches only the series with these ids.
        since: Leaves out every run that starts before this time.
        until: Leaves out every run that ends after this time.
        radius: Leaves out every hit whose ``distance`` is greater.
        exclude_own_series: Leaves out the series that has the query's id.
        past_only: Leaves out every run that does not end before the query starts.
        check_steps: Refuses steps of unlike duration. Turn it off for calendar months, say.
        read: Turns a partition, such as a path, into a Panel.
        cluster: A Dask ``Client`` whose workers read and search the partitions.
        device: Where distances are computed. Other devices than the CPU use plain torch.
        verbose: Whether to show progress; by default in terminals and notebooks.

    Returns:
        A table of ``query`` (the row's position in ``queries``), ``rank`` (from 1), the hit's
        series ``id``, ``start`` and ``end``, and its ``distance``. Ties go to the smaller id, and
        then to the earlier time.

    Example:
        >>> hits = pytsm.find(panel.last(48), panel, k=5, metric="shape", past_only=True)
    """
    search = Search(
        k=k,
        metric=metric,
        variables=variables,
        scale=scale,
        collapse=collapse,
        among=among,
        since=since,
        until=until,
        radius=radius,
        exclude_own_series=exclude_own_series,
        past_only=past_only,
        check_steps=check_steps,
    )
    source = source_of(history, read, cluster)
    rows, weights = prepare(queries, source, search, verbose)
    scan = Scan(rows, isinstance(queries, Panel), weights, search, torch.device(device))
    with reporting("Searching", verbose) as report:
        return scan.hits(scan.merged(source.scanned(scan, report)))


@contextlib.contextmanager
def reporting(description: str, verbose: bool | None) -> Iterator[Report]:
    """A progress bar that appears only for work that takes more than one round."""
    with contextlib.ExitStack() as stack:
        bars: list[Callable[[float, str], None]] = []

        def report(share: float) -> None:
            if not bars and (share < 1 or verbose):
                bars.append(stack.enter_context(progress(description, 1, verbose)))
            for bar in bars:
                bar(share, "")

        yield report


def prepare(
    queries: SeriesData, source: Source, search: Search, verbose: bool | None
) -> tuple[Panel, np.ndarray | None]:
    """The queries with only the variables to compare, and those variables' weights."""
    rows = _compared_variables(queries, source, search)
    if search.metric == "shape" and np.any(rows.lengths == 1):
        raise ValueError("a query of one step has no shape; use metric='euclidean'")
    if rows.shape[1] * rows.shape[2] > MOST_QUERY_CELLS:
        raise ValueError(f"a query can have at most {MOST_QUERY_CELLS:,} steps times variables")
    if search.among is not None:
        find_ids(np.atleast_1d(search.among), pd.Index(source.ids), "the history")

    scales = None if search.scale is None else search.given_scales(rows.variables)
    # A variable that no query observes does not count, so the history need not have it.
    used = np.flatnonzero(rows.compact().presence().any(0)) if rows.shape[2] > 1 else np.arange(1)
    if len(used):
        rows = rows.select([rows.variables[column] for column in used])
        scales = None if scales is None else scales[used]
    _require(rows.variables, source.variables, "the history has")
    if search.metric == "shape":
        return rows, None
    if scales is None:
        with reporting("Measuring spreads", verbose and None) as report:
            scales = Moments.pooled(source.moments(rows.variables, report)).spread
    return rows, 1 / scales


def _compared_variables(queries: SeriesData, source: Source, search: Search) -> Panel:
    """The queries with the chosen variables. An array has those, or else all of the history's."""
    chosen = None if search.variables is None else names.distinct(search.variables, "variables")
    if chosen == ():
        raise ValueError("variables is empty; name at least one")
    if isinstance(queries, Panel):
        rows = queries
    elif chosen and np.shape(cast(np.ndarray, queries))[-1] == len(chosen):
        rows = as_panel(queries, chosen)
    else:
        rows = as_panel(queries, source.variables)
    if chosen is None:
        return rows
    _require(chosen, rows.variables, "the queries have")
    return rows.select(chosen)


def _require(wanted: Sequence[str], present: Sequence[str], subject: str) -> None:
    absent = np.array(wanted)[names.positions(wanted, present) < 0]
    if len(absent):
        raise ValueError(
            f"{subject} no variable {names.preview(absent)}, only {names.preview(present)}; "
            "choose those to compare with variables="
        )
