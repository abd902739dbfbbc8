"""Writes a command's table and picture."""

import enum
import glob
import gzip
import json
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any

import typer

from pytsm.files import replacing, writable

if TYPE_CHECKING:
    import pandas as pd

Plot = Annotated[Path | None, typer.Option(metavar="FILE", help="Draw a .png, .svg or .pdf too.")]

# A spreadsheet runs a cell that starts so. A signed number, or a sign alone, is not a formula.
_FORMULA = r"\s*[=+\-@\t\r＝＋－＠]"  # noqa: RUF001
_NUMBER = r"[+-](?:(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)?"
_SHOWN_ROWS = 60


class OutputFormat(enum.StrEnum):
    table = "table"
    csv = "csv"
    tsv = "tsv"
    json = "json"
    parquet = "parquet"


def say(message: str, quiet: bool = False) -> None:
    """A line of progress, on stderr."""
    if not quiet:
        typer.echo(message, err=True)


def check_targets(
    targets: Iterable[Path | None], inputs: Iterable[Any], plot: Path | None = None
) -> None:
    """Refuses, before any work, an output that cannot be written or would replace an input."""
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise typer.BadParameter("the name must end in .png, .svg or .pdf", param_hint="--plot")
    given = [str(Path(source).expanduser()) for source in inputs if source]
    given += [found for name in given for found in glob.glob(name, recursive=True)]  # noqa: PTH207
    taken = {Path(name).resolve() for name in given}
    for target in filter(None, [*targets, plot]):
        file = writable(target)
        if file in taken or (file.exists() and taken.intersection(file.parents)):
            raise typer.BadParameter(f"{target} is also an input or another output; rename it")
        taken.add(file)


def save_plot(plot: Path | None, draw: Callable[[], Any]) -> None:
    if plot:
        with replacing(plot) as temporary:
            draw().savefig(temporary, format=plot.suffix[1:].lower())


@dataclass
class Output:
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="A .csv, .tsv, .parquet or .json file."
        ),
    ] = None
    format: Annotated[
        OutputFormat | None,
        typer.Option(help="By default the file's ending; on stdout a table, or CSV in a pipe."),
    ] = None

    def check(self, *inputs: Any, plot: Path | None = None) -> None:
        check_targets([self.output], inputs, plot)
        if self._format() is OutputFormat.parquet and not self.output:
            raise typer.BadParameter("Parquet needs --output", param_hint="--format")

    @property
    def is_text(self) -> bool:
        """Whether numbers are written as text, and not in a type of the format's own."""
        return self._format() in ("csv", "tsv")

    def _format(self) -> OutputFormat:
        if self.format or not self.output:
            return self.format or (OutputFormat.table if sys.stdout.isatty() else OutputFormat.csv)
        ending = Path(self.output.name.lower().removesuffix(".gz")).suffix[1:]
        if ending not in OutputFormat.__members__:
            raise typer.BadParameter(
                "end the name in .csv, .tsv, .parquet or .json, or give --format",
                param_hint="--output",
            )
        return OutputFormat(ending)

    def write(
        self, table: "pd.DataFrame", plot: Path | None = None, draw: Callable[[], Any] = object
    ) -> None:
        """Writes the table, after the picture ``draw()`` if ``plot`` names a file."""
        save_plot(plot, draw)
        format = self._format()
        if self.output is None:
            _write_text(table, sys.stdout, format, None if self.format else _SHOWN_ROWS)
            sys.stdout.flush()
            return
        with replacing(self.output) as temporary:
            if format is OutputFormat.parquet:
                table.to_parquet(temporary, index=False)
                return
            opener: Any = gzip.open if self.output.suffix.lower() == ".gz" else open
            with opener(temporary, "wt", encoding="utf-8", newline="") as file:
                _write_text(table, file, format, None)


def _as_text(values: Any) -> Any:
    """Puts an apostrophe before any text that a spreadsheet would run."""
    import pandas as pd

    if values.dtype.kind != "O":
        return values
    places, distinct = pd.factorize(values)
    text = pd.Series(distinct.astype(object).map(str), dtype=object)
    risky = text.str.match(_FORMULA) & ~text.str.fullmatch(_NUMBER)
    return (
        text.mask(risky, "'" + text).array.take(places, allow_fill=True) if risky.any() else values
    )


def _write_text(
    table: "pd.DataFrame", file: IO[str], format: OutputFormat, rows: int | None
) -> None:
    if format is OutputFormat.table:
        file.write(aligned(table, rows) + "\n")
    elif format is OutputFormat.json:
        short = table.astype(dict.fromkeys(table.select_dtypes("float32"), str))  # 7.35, not 7.3499
        short = short.astype(dict.fromkeys(table.select_dtypes("float32"), float))
        known = short.notna() & ~short.isin([float("inf"), -float("inf")])
        records = short.astype(object).where(known, None).to_dict("records")
        file.write(json.dumps(records, default=_json_text, ensure_ascii=False) + "\n")
    else:
        safe = table.apply(_as_text) if len(table) else table
        separator = "," if format is OutputFormat.csv else "\t"
        header = list(_as_text(table.columns.astype(object)))
        # Only the characters of the line ending get a cell quoted, and a bare CR ends a row too.
        texts = [header, *(column for _, column in safe.items() if column.dtype.kind == "O")]
        ending = "\r\n" if any("\r" in str(v) for text in texts for v in set(text)) else "\n"
        safe.to_csv(file, sep=separator, header=header, index=False, lineterminator=ending)


def _json_text(value: Any) -> str:
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def aligned(table: "pd.DataFrame", rows: int | None = None) -> str:
    """The table for a person to read, without characters that a terminal would act on."""
    text = table.to_string(index=False, max_rows=rows, na_rep="", float_format=_short)
    text = "".join(c if c.isprintable() or c == "\n" else "?" for c in text)
    cut = rows is not None and len(table) > rows
    return f"{text}\n{len(table):,} rows; --output or --format gives them all" if cut else text


def _short(number: float) -> str:
    return f"{number:.4g}" if abs(number) < 1000 else f"{number:.2f}".rstrip("0").rstrip(".")
