"""pytsm find."""

import contextlib
import dataclasses
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

import pytsm
from pytsm.cli.arguments import Data, Device, Quiet, Series, listed, unlisted
from pytsm.cli.output import Output, Plot
from pytsm.cli.reading import Reading, only
from pytsm.cli.search_options import (
    Among,
    CheckSteps,
    Collapse,
    ExcludeOwnSeries,
    K,
    MetricName,
    PastOnly,
    Radius,
    ScaleText,
    Since,
    Until,
    scale_in,
)

if TYPE_CHECKING:
    from pytsm.data import Panel


def _query_reading(reading: Reading, query: str) -> Reading:
    """How to read a query file, which may lack the history's ids, times and other columns."""
    from pytsm.data.names import fold

    header = set(map(fold, reading.columns_of(query, is_data=True)))
    has_ids = reading.file_ids or reading.id == "none" or fold(reading.keys["id"]) in header
    has_times = set(map(fold, listed(reading.time or "time"))) <= header
    unwanted = [*listed(reading.ignore), *listed(reading.static)]
    return dataclasses.replace(
        reading,
        id=reading.id if has_ids else "none",
        time=reading.time if has_times else "none",
        ignore=unlisted(name for name in unwanted if fold(name) in header) or None,
        **dict.fromkeys(["static", "static_file", "categorical", "split"]),
        **{} if has_ids and reading.origin else {"ids": None, "origin": None},
    )


def _on_grid(panel: "Panel", step: str | None) -> "Panel":
    if step is None:
        return panel
    return panel.bin(step if panel.has_datetimes else float(step), keep_empty=True)


def find(
    query: Annotated[
        str, Argument(help="A file with a series for each query.", show_default=False)
    ],
    data: Data,
    k: K = 10,
    metric: MetricName = None,
    variables: Annotated[
        str | None, Option(metavar="A,B", help="Those to compare; by default the query's.")
    ] = None,
    scale: ScaleText = None,
    scale_by_series: Annotated[
        bool, Option("--scale-by-series", help="First standardise each series of DATA.")
    ] = False,
    bin: Annotated[
        str | None, Option(metavar="STEP", help="Put both on a grid of this step, such as 1h.")
    ] = None,
    check_steps: CheckSteps = True,
    series: Series = None,
    collapse: Collapse = True,
    exclude_own_series: ExcludeOwnSeries = False,
    past_only: PastOnly = False,
    among: Among = None,
    since: Since = None,
    until: Until = None,
    radius: Radius = None,
    stream: Annotated[
        bool, Option("--stream", help="Read DATA, which is in order of time, a chunk at a time.")
    ] = False,
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="A Dask scheduler; each DATA is a partition.")
    ] = None,
    device: Device = "cpu",
    quiet: Quiet = False,
    plot: Plot = None,
    *,
    output: Output,
    reading: Reading,
) -> None:
    """Find the parts of DATA that are nearest to QUERY, exactly and without a model.

    --series and --window choose and cut the queries. --plot draws the first beside its hits.

    \b
    pytsm find fault.csv sensors/ -k 5 --metric shape --plot hits.png
    """
    import pandas as pd

    if stream + bool(cluster) + (bool(bin) or scale_by_series) > 1:
        raise BadParameter(
            "--stream and --cluster go with neither each other, --bin nor --scale-by-series"
        )
    output.check(query, *data, *reading.files, plot=plot)
    uncut, asking = (
        dataclasses.replace(reading, window=None, stride=None),
        _query_reading(reading, query),
    )
    lacks_ids, lacks_times = asking.id != reading.id, asking.time != reading.time
    if lacks_ids and (exclude_own_series or scale_by_series):
        raise BadParameter(
            f"--exclude-own-series and --scale-by-series need ids, which {query} lacks"
        )
    if lacks_times and past_only:
        raise BadParameter(f"{query} has no times", param_hint="--past-only")
    queries = only(asking.whole(query), series)
    if not isinstance(queries, pytsm.Panel):
        raise TypeError('visits have no signal to compare; use "pytsm search"')
    queries = queries if lacks_times else _on_grid(queries, bin)
    history = data if cluster else _on_grid(uncut.series(data, streamed=stream), bin)
    if scale_by_series:
        queries = pytsm.search.scale_by_series(queries, like=history)
        history = pytsm.search.scale_by_series(history)
    queries = asking.windows(queries)

    with contextlib.ExitStack() as stack:
        on_workers = {}
        if cluster:
            from distributed import Client

            on_workers = {"read": uncut.whole, "cluster": stack.enter_context(Client(cluster))}
        hits = pytsm.find(
            queries,
            history,
            k,
            metric or "euclidean",
            listed(variables) or None,
            scale=scale_in(scale),
            collapse=collapse,
            among=among or None,
            since=since,
            until=until,
            radius=radius,
            exclude_own_series=exclude_own_series,
            past_only=past_only,
            check_steps=check_steps,
            device=device,
            verbose=False if quiet else None,
            **on_workers,
        )
    asked = asking.row_table(queries, {}).add_prefix("query_").iloc[hits["query"]]
    table = pd.concat(
        [hits["query"], asked.set_axis(hits.index), hits.drop(columns="query")], axis=1
    )

    def draw() -> object:
        compared = queries.select(listed(variables) or queries.variables)
        signal = uncut.series(data, streamed=True) if cluster else history
        return pytsm.plot.hits(compared, hits, signal, metric=metric or "euclidean")

    output.write(table, plot, draw)
