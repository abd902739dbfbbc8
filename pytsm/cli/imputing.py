"""pytsm impute."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import pytsm
from pytsm.cli import models
from pytsm.cli.arguments import Data, Device, Quiet, Seed, Settings
from pytsm.cli.output import Output, Plot
from pytsm.cli.reading import Reading

if TYPE_CHECKING:
    import pandas as pd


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
    Observed values come back as they were typed.

    \b
    pytsm impute survey.csv -o filled.csv
    pytsm impute vitals.csv -o filled.parquet --plot filled.png
    """
    import pandas as pd

    output.check(*data, model, *reading.files, plot=plot)
    if model:
        imputer = models.loaded(model, device, quiet, "gain", settings=settings)
        reading = reading.as_for(imputer)
    else:
        imputer = models.made("gain", settings, seed, device, quiet)
    X = reading.gappy(data, imputer)
    if not model:
        imputer.fit(X)
    copies = imputer.sample(X, draws, seed) if draws else [imputer.transform(X)]
    if isinstance(X, pytsm.Panel):
        tables = [_as_table(copy, reading) for copy in copies]
        numbers, texts = _observed_in_series(X, data, reading)
    else:
        tables, numbers = copies, X.select_dtypes("number")
        texts = pytsm.read_table(data, list(X), text=list(X), **reading.data_spelling)
    for table in tables:
        for name in numbers:
            table[name] = _with_exact_numbers(table[name], numbers[name])
            if output.is_text:
                table[name] = _as_typed(table[name], texts[name].where(numbers[name].notna()))
    for number, table in enumerate(tables if draws else (), 1):
        table.insert(0, "draw", number)
    output.write(pd.concat(tables), plot, lambda: pytsm.plot.imputations(X, copies[0]))


def _as_table(filled: "pytsm.Panel", reading: Reading) -> "pd.DataFrame":
    table = filled.to_frame()
    keys = [column if isinstance(column, str) else key for key, column in reading.keys.items()]
    return table.set_axis([*keys, *table.columns[2:]], axis=1)


def _observed_in_series(
    panel: "pytsm.Panel", data: list[str], reading: Reading
) -> tuple["pd.DataFrame", "pd.DataFrame"]:
    """The source's own numbers and texts, for each row of ``panel.to_frame()``."""
    import pandas as pd

    from pytsm.data.reading.exact import exact_cells
    from pytsm.data.reading.rows import RowReader

    if reading.is_meds(data):  # its numbers are float32, as a Panel's are
        return pd.DataFrame(), pd.DataFrame()
    arguments = reading.arguments(data)
    del arguments["repeats"]
    return exact_cells(RowReader(data, **arguments), panel)


def _with_exact_numbers(filled: "pd.Series", observed: "pd.Series") -> "pd.Series":
    if filled.dtype != "float32" or observed.dtype == "float32":
        return filled
    # Through text, 7.35 stays 7.35 and does not become 7.349999904632568.
    return observed.fillna(filled[observed.isna()].astype(str).astype(float))


def _as_typed(numbers: "pd.Series", texts: "pd.Series") -> "pd.Series":
    """The numbers as text: as ``texts`` spells them, unless that needs another decimal mark."""
    import pandas as pd

    texts = texts.astype("string")
    plain = pd.to_numeric(texts, errors="coerce").astype(float)
    is_word = texts.str.fullmatch("(?i)true|false", na=False)
    is_bound = texts.str.fullmatch(r"[<>=≤≥]+ *[\d.]+", na=False)
    same = (plain - numbers.astype(float)).abs() <= 1e-6 * plain.abs()
    # A filled cell of a true-or-false column is spelled as the observed ones are.
    words = numbers.map(dict(zip(numbers[is_word], texts[is_word], strict=True)))
    spelled = texts.where(same | is_word | is_bound).fillna(words.astype("string"))
    return spelled.fillna(numbers[spelled.isna()].astype("string"))
