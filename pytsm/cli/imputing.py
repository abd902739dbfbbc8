"""pytsm impute."""

from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

import pytsm
from pytsm.cli import models
from pytsm.cli.arguments import Data, Device, Quiet, Seed, Settings
from pytsm.cli.output import Output, Plot
from pytsm.cli.reading import Reading


def impute(
    data: Data,
    model: Annotated[
        Path | None,
        Option("--model", "-m", metavar="FILE", help="A gain model; by default fit one on DATA."),
    ] = None,
    draws: Annotated[
        int | None, Option(min=1, help='Give this many plausible copies, numbered in "draw".')
    ] = None,
    settings: Settings = None,
    seed: Seed = 0,
    device: Device = "cpu",
    plot: Plot = None,
    quiet: Quiet = False,
    *,
    output: Output,
    reading: Reading,
) -> None:
    """Fill the gaps in a table or in series.

    DATA is series if it has the columns id and time, or if --time is given; they come back as a
    wide table, a step to a row. Anything else is a plain table, and keeps its rows and columns.

    \b
    pytsm impute survey.csv -o filled.csv
    pytsm impute vitals.csv -o filled.parquet --plot filled.png
    """
    import pandas as pd

    output.check(*data, model, reading.static_file, plot=plot)
    if model and settings:
        raise BadParameter("a saved model is already fitted", param_hint="--set")
    if model:
        imputer = models.loaded(model, device, quiet, "gain")
        reading = reading.as_for(imputer)
    else:
        imputer = models.made("gain", settings, seed, device, quiet)
    X = reading.gappy(data, imputer)
    if not model:
        imputer.fit(X)
    copies = imputer.sample(X, draws, seed) if draws else [imputer.transform(X)]
    tables = [_as_table(copy, reading) for copy in copies]
    for number, table in enumerate(tables if draws else (), 1):
        table.insert(0, "draw", number)
    output.write(pd.concat(tables), plot, lambda: pytsm.plot.imputations(X, copies[0]))


def _as_table(filled: Any, reading: Reading) -> Any:
    if not isinstance(filled, pytsm.Panel):
        return filled
    table = filled.to_frame()
    keys = [column or key for key, column in reading.keys.items()]
    return table.set_axis([*keys, *table.columns[2:]], axis=1)
