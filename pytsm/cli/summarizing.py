"""pytsm summarize."""

from typing import Annotated, Any

from typer import Option

import pytsm
from pytsm.cli.arguments import Data, Quiet, listed
from pytsm.cli.cutting import Cutting, on_clock
from pytsm.cli.labelling import Labelling
from pytsm.cli.output import Output, say
from pytsm.cli.reading import Reading
from pytsm.cli.rows import RowSource


def summarize(
    data: Data,
    like: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="Give the features of this data, such as the training data."),
    ] = None,
    statistics: Annotated[
        str | None, Option(metavar="A,B", help="Such as last,mean,count; by default all.")
    ] = None,
    spans: Annotated[
        str | None, Option(metavar="A,B", help="How far back the recent statistics reach: 6h,24h.")
    ] = None,
    shapes: Annotated[int | None, Option(min=0, help="Shape features of dense series.")] = None,
    max_statistics: Annotated[int | None, Option(min=1, help="For all variables.")] = None,
    quiet: Quiet = False,
    *,
    output: Output,
    cutting: Cutting,
    reading: Reading,
) -> None:
    """Describe each row by named summary features, for any other model.

    \b
    pytsm summarize train.csv -o train.parquet
    pytsm summarize test.csv --like train.csv -o test.parquet
    """
    output.check(*data, *(like or ()), *cutting.files, *reading.files)
    source = RowSource.of(reading, cutting, Labelling())
    rows = source.unlabelled(data)
    say(f"Read {rows.X!r}", quiet)
    options: dict[str, Any] = {
        "statistics": None if statistics is None else listed(statistics),
        "windows": None if spans is None else [on_clock(span, rows.X) for span in listed(spans)],
        "shapes": shapes,
        "max_statistics": max_statistics,
    }
    summarizer = pytsm.Summarizer(**{n: value for n, value in options.items() if value is not None})
    summarizer.fit(source.unlabelled(like).X if like else rows.X)
    output.write(rows.table(summarizer.transform(rows.X).reset_index(drop=True)))
