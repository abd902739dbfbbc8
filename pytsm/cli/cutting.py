"""The options that join and bin series, and that set the times at which to predict."""

import enum
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from typer import BadParameter, Option

import pytsm
from pytsm.cli.arguments import file_and_options, with_options
from pytsm.cli.reading import Reading

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

    from pytsm.data.sequences import Sequences

# What a joined file has in common with DATA, unless its own options say otherwise.
_SHARED_READING = ("id", "time", "label", "missing", "timezone", "ids", "origin")


class JoinHow(enum.StrEnum):
    left = "left"
    outer = "outer"


class BinHow(enum.StrEnum):
    mean = "mean"
    last = "last"
    sum = "sum"


@dataclass
class Cutting:
    join: Annotated[
        list[str] | None,
        Option(metavar="FILE", help='Add its columns by id: "dx.csv --code icd". Repeatable.'),
    ] = None
    join_how: Annotated[
        JoinHow | None, Option(help="With outer, also keep the ids that DATA lacks.")
    ] = None
    bin: Annotated[
        str | None, Option(metavar="SPAN", help="Merge steps into bins this long, such as 1h.")
    ] = None
    bin_how: Annotated[BinHow | None, Option(help="What a bin holds; by default the mean.")] = None
    at: Annotated[
        list[str] | None,
        Option(metavar="TIME", help="Predict every series as of this time. Repeatable."),
    ] = None
    at_file: Annotated[
        Path | None, Option(metavar="FILE", help="Predict as of the ids and times in this table.")
    ] = None
    each_step: Annotated[bool, Option("--each-step", help="Predict at every step.")] = False
    lookback: Annotated[
        str | None, Option(metavar="SPAN", help="Use only this much of the past, such as 24h.")
    ] = None

    @property
    def files(self) -> list[str | Path | None]:
        return [self.at_file, *(file_and_options(text)[0] for text in self.join or ())]

    @property
    def time_flags(self) -> list[str]:
        """Those of the given options that set prediction times."""
        options = {"--at": self.at, "--at-file": self.at_file, "--each-step": self.each_step}
        return [flag for flag, value in options.items() if value]

    def remembered(self, rows: "Sequences") -> dict[str, Any]:
        """What a model keeps of these options. It does not keep dates, which soon are past."""
        return {
            "join": [file_and_options(text)[1] for text in self.join or ()],
            "join_how": self.join_how and str(self.join_how),
            "bin": self.bin,
            "bin_how": self.bin_how and str(self.bin_how),
            "at": None if rows[:0].times.dtype.kind == "M" else self.at,
            "each_step": self.each_step,
            "lookback": self.lookback,
        }

    def as_for(self, model: object) -> Self:
        """These options, with those that were left out as they were when the model was fitted."""
        before = dict(getattr(model, "cutting_", {}))
        joined, joins = before.pop("join", []), list(self.join or ())
        if len(joins) < len(joined):
            raise BadParameter(
                f"the model was fitted with {len(joined)} joined file(s); give each, in that order",
                param_hint="--join",
            )
        for place, options in enumerate(joined):
            if not file_and_options(joins[place])[1]:
                joins[place] += options
        if self.time_flags:
            before |= {"at": None, "each_step": False}
        kept = {name: value for name, value in before.items() if value and not getattr(self, name)}
        return replace(self, join=joins, **kept)

    def series(self, reading: Reading, source: list[str]) -> "Sequences":
        """The whole series, joined and binned."""
        from pytsm.data import clock

        for name, needed in (("join_how", "join"), ("bin_how", "bin")):
            if getattr(self, name) and not getattr(self, needed):
                raise BadParameter(f"it needs --{needed}", param_hint=f"--{needed}-how")
        series = reading.whole(source)
        if (self.join or self.bin) and not isinstance(series, pytsm.Panel):
            raise BadParameter(
                "DATA holds only codes; give measurements as DATA, and --join the codes",
                param_hint="--join" if self.join else "--bin",
            )
        shared = Reading(**{name: getattr(reading, name) for name in _SHARED_READING})
        shared.id = shared.id or reading.keys["id"]
        for file, options in map(file_and_options, self.join or ()):
            other = with_options(shared, options)
            if other.window or other.stride:
                raise BadParameter("--window belongs to DATA, not here", param_hint="--join")
            added = other.whole([file])
            series = series.join(added, str(self.join_how or "left"))
            if left_out := int((~ids_among(added.ids, series)).sum()):
                warn(f"{left_out:,} ids of {file} are not in DATA; --join-how outer keeps them")
        if self.bin:
            span = on_clock(self.bin, series)
            clock.duration_ticks(span, series[:0].times, "bin")
            series = series.bin(span, str(self.bin_how or "mean"))
        return series

    def rows(self, series: "Sequences", pairs: "pd.MultiIndex | None" = None) -> "Sequences":
        """The rows as of these ``pairs`` of id and time, or as of the times of the options."""
        import numpy as np

        lookback = on_clock(self.lookback, series) if self.lookback else None
        if pairs is not None:
            return series.at(pairs.get_level_values(0), pairs.get_level_values(1), lookback)
        if self.at:
            times = [on_clock(time, series) for time in self.at]
            return series.at(np.repeat(series.ids, len(times)), times * len(series), lookback)
        if self.each_step:
            return series.each_step(lookback)
        if lookback is not None:  # from each series' last step
            return series.each_step(lookback)[np.cumsum(series.lengths[series.lengths > 0]) - 1]
        return series


def ids_among(ids: "np.ndarray | pd.Index", series: "Sequences") -> "np.ndarray":
    """bool [len(ids)]: which of ``ids`` the series have."""
    import pandas as pd

    from pytsm.data.ids import spelled

    places, distinct = pd.factorize(ids)
    return spelled(distinct).isin(spelled(pd.unique(series.ids)))[places]


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def on_clock(text: str, series: "Sequences") -> float | str:
    """A time or a span: a number if the series' times are numbers, and otherwise its text."""
    try:
        return text if series.has_datetimes else int(text) if text.isdecimal() else float(text)
    except ValueError:
        return text
