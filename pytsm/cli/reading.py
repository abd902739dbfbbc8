"""The options that say how to read the data, and the reading."""

import dataclasses
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from typer import BadParameter, Option

import pytsm
from pytsm.cli.arguments import listed, unlisted

# What a model remembers from "pytsm fit". How a file spells numbers and dates is its own matter.
_REMEMBERED = (
    *("id", "time", "variable", "value", "columns", "code", "static", "categorical"),
    *("window", "stride", "missing", "timezone", "label", "ignore"),
)
_LAYOUT = ("variable", "value", "columns", "code")


def _option(text: str, metavar: str = "COLUMN") -> Any:
    return Option(help=text, metavar=metavar, show_default=False)


def _span(text: str | None) -> int | str | None:
    return int(text) if text and text.lstrip("-").isdecimal() else text


@dataclass
class Reading:
    id: Annotated[str | None, _option('Series ids: by default "id"; "none" for one series.')] = None
    time: Annotated[str | None, _option('Times: by default "time"; "none" counts rows.')] = None
    variable: Annotated[str | None, _option("A long table's variable names.")] = None
    value: Annotated[str | None, _option("A long table's values.")] = None
    columns: Annotated[str | None, _option("The variables to use; by default all.", "A,B")] = None
    ignore: Annotated[str | None, _option("Columns or variables to leave out.", "A,B")] = None
    code: Annotated[str | None, _option("Codes, such as diagnoses: reads visits.")] = None
    static: Annotated[str | None, _option("Columns with one value a series.", "A,B")] = None
    static_file: Annotated[Path | None, _option("A table of such columns, by id.", "FILE")] = None
    categorical: Annotated[str | None, _option("Numbers that stand for classes.", "A,B")] = None
    label: Annotated[str | None, _option("The label or labels; never an input.", "A,B")] = None
    window: Annotated[str | None, _option("Cut into windows: 25 steps, or 6h.", "SIZE")] = None
    stride: Annotated[str | None, _option("From one window to the next.", "SIZE")] = None
    missing: Annotated[list[str] | None, _option("Means unknown, as -999 may.", "TEXT")] = None
    decimal: Annotated[str | None, _option("The decimal mark, if unclear.", ".|,")] = None
    dayfirst: Annotated[
        bool | None,
        Option("--dayfirst/--monthfirst", help="How to read 01/02/2024.", show_default=False),
    ] = None
    time_format: Annotated[str | None, _option("As strptime takes it.", "FORMAT")] = None
    timezone: Annotated[str | None, _option("Of times without an offset.", "ZONE")] = None
    encoding: Annotated[str | None, _option("Of text files; by default UTF-8.", "NAME")] = None

    def remembered(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _REMEMBERED}

    def as_for(self, model: Any) -> Self:
        """These options, with those that were left out as they were when the model was fitted."""
        before = dict(getattr(model, "reading_", {}))
        if getattr(model, "vocabulary_", None):
            before.setdefault("code", "code")
        for related in (_LAYOUT, ("window", "stride")):
            if any(getattr(self, name) for name in related):
                before |= dict.fromkeys(related)
        if self.static_file:
            before["static"] = None
        return dataclasses.replace(
            self, **{k: v for k, v in before.items() if not getattr(self, k)}
        )

    @property
    def keys(self) -> dict[str, str | None]:
        given = {"id": self.id or "id", "time": self.time or "time"}
        return {key: None if column == "none" else column for key, column in given.items()}

    @property
    def spelling(self) -> dict[str, Any]:
        options = "missing", "decimal", "dayfirst", "time_format", "timezone", "encoding"
        return {name: value for name in options if (value := getattr(self, name)) is not None}

    def header(self, source: Any, expected: Sequence[str | None] = ()) -> list[str]:
        from pytsm.data.reading.options import Spelling
        from pytsm.data.reading.sources import open_tables

        wanted = [name for name in expected if name]
        return open_tables(source, wanted, Spelling(**self.spelling))[0].named_columns()

    def _others(self, header: list[str], taken: Sequence[str | None]) -> list[str]:
        """The columns that are not taken, ignored or labels."""
        from pytsm.data.names import fold

        left_out = *taken, *listed(self.label), *listed(self.ignore)
        unwanted = {fold(name) for name in left_out if name}
        return [name for name in header if fold(name) not in unwanted]

    def _series_arguments(self, source: Any) -> dict[str, Any]:
        """The arguments of ``read_panel``, or of ``read_visits`` if they hold ``code``."""
        from pytsm.data.names import fold

        if self.stride and not self.window:
            raise BadParameter("it needs --window", param_hint="--stride")
        keys, static = self.keys, listed(self.static)
        arguments = {**keys, **self.spelling, "categorical": listed(self.categorical)}
        if self.static_file:
            if keys["id"] is None:
                raise BadParameter("it is matched by id, so give --id", param_hint="--static-file")
            offered = self._others(self.header(self.static_file, [keys["id"]]), [keys["id"]])
            spelling = {name: value for name, value in self.spelling.items() if name != "timezone"}
            table = pytsm.data.read_labels(
                self.static_file, keys["id"], static or offered, **spelling
            )
            arguments["static"] = table.rename_axis(keys["id"]).reset_index()
        elif static:
            arguments["static"] = static
        if set(self._others(static + listed(self.columns), ())) < {
            *static,
            *listed(self.columns),
        }:
            raise BadParameter("a label cannot also be an input, nor can an ignored column")
        if self.code:
            return arguments | {"code": self.code}
        layout = {"variable": self.variable, "value": self.value}
        rest = self._others(self.header(source, list(keys.values())), [*keys.values(), *static])
        if not any(layout.values()) and {"variable", "value"} <= set(map(fold, rest)):
            layout = {"variable": "variable", "value": "value"}
        if any(layout.values()):
            return arguments | layout | {"columns": listed(self.columns) or None}
        if not self.columns and list(map(fold, rest)) == ["code"]:
            return arguments | {"code": "code"}
        return arguments | {"columns": listed(self.columns) or rest}

    def series(self, source: Any, streamed: bool = False) -> Any:
        """A Panel or Visits, cut into windows if that was asked; ``streamed``, Panels in turn."""
        if streamed and "code" not in (arguments := self._series_arguments(source)):
            return pytsm.data.stream_panels(source, **self.window_shape, **arguments)
        return self.windows(self.whole(source))

    def whole(self, source: Any) -> Any:
        """A Panel or Visits with a row for each series."""
        arguments = self._series_arguments(source)
        data = (pytsm.read_visits if "code" in arguments else pytsm.read_panel)(source, **arguments)
        inputs = self._others(list(getattr(data, "variables", ())), ())
        if inputs and len(inputs) < len(data.variables):  # a long table's rows held one
            data = data.select(inputs)
        return data

    @property
    def window_shape(self) -> dict[str, Any]:
        return {"size": _span(self.window), "stride": _span(self.stride)}

    def windows(self, data: Any) -> Any:
        """``data`` cut into windows, if that was asked. Warns of series that are too short."""
        if not self.window:
            return data
        rows = data.windows(**self.window_shape)
        if not len(rows):
            raise ValueError(f"no series is as long as --window {self.window}; give a shorter one")
        if short := len(data) - len(set(rows.groups.tolist())):
            message = f"{short:,} of {len(data):,} series are too short for --window {self.window}"
            warnings.warn(message, stacklevel=1)
        return rows

    def labels(self, file: Path | None, source: Any) -> Any:
        """The labels by id, from ``file`` or else from the data's own columns."""
        if file is None and not self.label:
            raise BadParameter("give --labels FILE, or --label COLUMN if the data holds them")
        if self.keys["id"] is None:
            raise BadParameter("labels are matched by id, so the data needs --id")
        label = listed(self.label) or None
        y = pytsm.data.read_labels(file or source, self.keys["id"], label, **self.spelling)
        self.label = unlisted([y.name] if y.ndim == 1 else y.columns)  # so they are never inputs
        return y

    def gappy(self, source: Any, imputer: Any) -> Any:
        """What ``imputer`` fills: a Panel or a plain table. Tells a new one about the columns."""
        from pytsm.data.names import fold

        header = list(map(fold, self.header(source)))
        id = self.id or "id"
        fitted = hasattr(imputer, "network_")
        if self.time or self.variable or {fold(id), "time"} <= set(header):
            return self.series(source)
        if self.window or self.static or self.static_file or self.code:
            raise BadParameter("--window, --static and --code are for series, which need --time")
        table = pytsm.data.read_table(source, listed(self.columns) or None, **self.spelling)
        if not fitted:
            used = self._others(list(table), [id])
            imputer.ignore = (*imputer.ignore, *(name for name in table if name not in used))
            imputer.categorical = (*imputer.categorical, *listed(self.categorical))
        return table

    def row_table(self, data: Any, columns: dict[str, Any]) -> Any:
        """``columns`` after each row's id, and its start and end if it is a window."""
        import pandas as pd

        keys = data.spans() if self.window else pd.DataFrame({"id": data.ids})
        return pd.concat([keys, pd.DataFrame(columns)], axis=1)


def only(data: Any, ids: list[str] | None) -> Any:
    """The rows of the series with these ids, or all rows."""
    if not ids:
        return data
    spelled = {str(id): id for id in data.ids}
    if unknown := [id for id in ids if id not in spelled]:
        raise ValueError(f"no series has the id {unknown[0]!r}; the first is {data.ids[0]}")
    return data.by_id([spelled[id] for id in ids])
