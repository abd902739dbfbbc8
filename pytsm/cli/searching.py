"""The commands that keep and search a history: index, remove, verify and search."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option, echo

import pytsm
from pytsm.cli import models
from pytsm.cli.arguments import Data, Device, ModelFile, Quiet, Series, Settings
from pytsm.cli.output import Output, Plot, say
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
    from pytsm.estimators.retriever import Retriever

Optimize = Annotated[
    bool, Option("--optimize", help="Also drop removed rows, and speed up search in millions.")
]


def _save(retriever: "Retriever", history: Path, optimize: bool, quiet: bool) -> None:
    from pytsm.index.storage import OtherWriterError

    if optimize:
        say("Optimizing", quiet)
        retriever.index.optimize()
    try:
        retriever.save_history(history)
    except (FileExistsError, OtherWriterError):
        raise ValueError(
            f"another run has saved to {history} meanwhile, so this one changed nothing; "
            "run it again"
        ) from None


def index(
    model: ModelFile,
    data: Data,
    history: Annotated[
        Path, Option("--history", "-o", metavar="FOLDER", help="Made, or added to if it exists.")
    ],
    replace: Annotated[
        bool, Option("--replace", help="Let rows with corrected values replace stored ones.")
    ] = False,
    since: Since = None,
    optimize: Optimize = False,
    settings: Settings = None,
    device: Device = "cpu",
    quiet: Quiet = False,
    *,
    reading: Reading,
) -> None:
    """Encode series with a retriever, and add to a history what it lacks.

    Run it again whenever the data has grown: stored rows are skipped.

    \b
    pytsm index codes.pytsm sensors/ --history history
    """
    retriever = models.loaded(model, device, quiet, "retriever", settings=settings)
    retriever.open_history(history, create=True)
    history.expanduser().mkdir(exist_ok=True)  # so that a bad path fails before the work
    rows = reading.as_for(retriever).series(data, streamed=True)
    counts = retriever.add(rows, replace=replace, since=since).last_add
    _save(retriever, history, optimize, quiet)
    say(
        f"Added {counts.added:,} rows ({counts.grown:,} grown, {counts.replaced:,} replaced) and "
        f"skipped {counts.skipped:,}; {history} holds {len(retriever.index):,}",
        quiet,
    )


def remove(
    model: ModelFile,
    history: Annotated[Path, Option(metavar="FOLDER", help='From "pytsm index".')],
    series: Annotated[
        list[str] | None, Option(metavar="ID", help="The rows of this series. Repeatable.")
    ] = None,
    before: Annotated[
        str | None, Option(metavar="TIME", help="The rows that end before this time.")
    ] = None,
    optimize: Optimize = False,
    quiet: Quiet = False,
) -> None:
    """Remove rows from a history by series, by age, or by both at once.

    \b
    pytsm remove codes.pytsm --history history --before 2024-01-01
    """
    if not series and before is None:
        raise BadParameter("give --series, --before or both")
    retriever = models.loaded(model, "cpu", quiet, "retriever")
    count = retriever.open_history(history).remove(series or None, before=before)
    _save(retriever, history, optimize, quiet)
    say(f"Removed {count:,} rows; {history} holds {len(retriever.index):,}", quiet)


def verify(
    paths: Annotated[
        list[Path], Argument(help="Folders of histories, or model files.", show_default=False)
    ],
) -> None:
    """Read saved histories or models in full, and check their checksums.

    \b
    pytsm verify history codes.pytsm
    """
    for path in paths:
        if path.expanduser().is_dir():
            saved = pytsm.HammingIndex.load(path)
            saved.verify()
            echo(f"{path} is sound: {len(saved):,} rows")
        else:
            echo(f"{path} is sound: a {type(pytsm.load(path)).__name__}")


def search(
    model: ModelFile,
    data: Data,
    history: Annotated[
        Path | None,
        Option(metavar="FOLDER", help='From "pytsm index"; by default the history in MODEL.'),
    ] = None,
    k: K = 10,
    refine: Annotated[
        list[str] | None,
        Option(metavar="DATA", help="The data that was indexed: gives true distances. Repeatable."),
    ] = None,
    metric: MetricName = None,
    scale: ScaleText = None,
    shortlist: Annotated[
        int | None, Option(min=1, help="With --refine: windows to compare with each query.")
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
    rerank: Annotated[
        int | None, Option(min=1, help="Reorder this many by embedding; needs keep_embeddings.")
    ] = None,
    past: Annotated[
        list[str] | None, Option(metavar="FILE", help="The same data, for --plot without --refine.")
    ] = None,
    settings: Settings = None,
    device: Device = "cpu",
    quiet: Quiet = False,
    plot: Plot = None,
    *,
    output: Output,
    reading: Reading,
) -> None:
    """Find the most similar series or windows in a history.

    With --refine, the codes give a shortlist and the signal gives the order; --metric, --scale and
    --check-steps are then as in "pytsm find". --plot draws the first query beside its hits.

    \b
    pytsm search codes.pytsm new.csv --history history --refine sensors/ -k 5 -o hits.csv
    """
    import pandas as pd

    signal = refine or past
    if plot and not signal:
        raise BadParameter(
            "it needs --refine or --past, since a history holds no values", param_hint="--plot"
        )
    if past and (refine or not plot):
        raise BadParameter("it is read only for --plot without --refine", param_hint="--past")
    output.check(model, history, *data, *signal or (), *reading.files, plot=plot)
    retriever = models.loaded(model, device, quiet, "retriever", settings=settings)
    if history:
        retriever.open_history(history)
    elif not len(retriever.index):
        raise ValueError(
            f'{model} holds no history; make one with "pytsm index", and give --history'
        )
    retriever.index.to(device)
    reading = reading.as_for(retriever)
    uncut = dataclasses.replace(reading, window=None, stride=None)
    X = only(reading.series(data), series)
    hits = retriever.search(
        X,
        k,
        refine=uncut.series(refine, streamed=True) if refine else None,
        metric=metric,
        scale=scale_in(scale),
        shortlist=shortlist,
        check_steps=check_steps,
        collapse=collapse,
        exclude_own_series=exclude_own_series,
        past_only=past_only,
        among=among or None,
        since=since,
        until=until,
        radius=radius,
        rerank=rerank,
    )
    asked = reading.row_table(X, {}).add_prefix("query_").iloc[hits["query"]].set_axis(hits.index)
    table = pd.concat([hits["query"], asked, hits.drop(columns="query")], axis=1)
    output.write(table, plot, lambda: pytsm.plot.hits(X, hits, uncut.series(signal)))
