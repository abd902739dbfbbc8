"""pytsm index and pytsm search."""

from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

import pytsm
from pytsm.cli import models
from pytsm.cli.arguments import Data, Device, ModelFile, Quiet, Series
from pytsm.cli.output import Output, Plot, say
from pytsm.cli.reading import Reading, only


def index(
    model: ModelFile,
    data: Data,
    history: Annotated[
        Path, Option("--history", "-o", metavar="FOLDER", help="Made, or added to if it exists.")
    ],
    optimize: Annotated[
        bool, Option("--optimize", help="Also build tables that speed up search in millions.")
    ] = False,
    device: Device = "cpu",
    quiet: Quiet = False,
    *,
    reading: Reading,
) -> None:
    """Encode series with a retriever, and add them to a history.

    \b
    pytsm index codes.pytsm past.csv --history history
    """
    retriever = models.loaded(model, device, quiet, "retriever")
    if history.exists() and any(history.iterdir()):
        retriever.open_history(history)
    else:
        history.mkdir(exist_ok=True)
    before = len(retriever.index)
    retriever.add(reading.as_for(retriever).series(data, streamed=True))
    if optimize:
        say("Optimizing", quiet)
        retriever.index.optimize()
    retriever.save_history(history)
    count = len(retriever.index)
    say(f"Added {count - before:,} rows; {history} holds {count:,}", quiet)


def search(
    model: ModelFile,
    data: Data,
    history: Annotated[
        Path | None,
        Option(metavar="FOLDER", help='From "pytsm index"; by default the history in MODEL.'),
    ] = None,
    k: Annotated[int, Option("-k", min=1, help="Hits for each query.")] = 10,
    series: Series = None,
    collapse: Annotated[bool, Option(help="Keep only the best of hits that overlap.")] = True,
    exclude_own_series: Annotated[
        bool, Option("--exclude-own-series", help="Skip the series with the query's id.")
    ] = False,
    past_only: Annotated[
        bool, Option("--past-only", help="Skip what does not end before the query starts.")
    ] = False,
    rerank: Annotated[
        int | None, Option(min=1, help="Reorder this many by embedding; needs keep_embeddings.")
    ] = None,
    past: Annotated[
        list[str] | None, Option(metavar="FILE", help="The data that was indexed, for --plot.")
    ] = None,
    device: Device = "cpu",
    quiet: Quiet = False,
    plot: Plot = None,
    *,
    output: Output,
    reading: Reading,
) -> None:
    """Find the most similar series or windows in a history.

    --plot draws the first query beside its hits.

    \b
    pytsm search codes.pytsm new.csv --history history -k 5 -o hits.csv
    """
    import pandas as pd

    if plot and not past:
        raise BadParameter("it needs --past, since a history holds no values", param_hint="--plot")
    output.check(model, history, *data, *past or (), reading.static_file, plot=plot)
    retriever = models.loaded(model, device, quiet, "retriever")
    if history:
        retriever.open_history(history)
    elif not len(retriever.index):
        raise ValueError(
            f'{model} holds no history; make one with "pytsm index", and give --history'
        )
    retriever.index.to(device)
    reading = reading.as_for(retriever)
    X = only(reading.series(data), series)
    filters = {"exclude_own_series": exclude_own_series, "past_only": past_only}
    hits = retriever.search(X, k, collapse=collapse, rerank=rerank, **filters)
    asked = reading.row_table(X, {}).add_prefix("query_").iloc[hits["query"]].set_axis(hits.index)
    table = pd.concat([hits["query"], asked, hits.drop(columns="query")], axis=1)
    output.write(table, plot, lambda: pytsm.plot.hits(X, hits, reading.series(past)))
