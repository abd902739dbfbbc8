"""The options that say how to read the data, and the reading."""

import dataclasses
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from typer import BadParameter, Option

import pytsm
from pytsm.cli.arguments import listed

if TYPE_CHECKING:
    import pandas as pd

    from pytsm.data.reading.sources import Source
    from pytsm.data.sequences import Sequences

# What a model remembers from "pytsm fit". How a file spells numbers and dates is its own matter.
_REMEMBERED = (
    *("id", "time", "variable", "value", "columns", "code", "static", "categorical"),
    *("window", "stride", "missing", "timezone", "label", "ignore"),
    *("origin", "repeats", "occurrences", "units", "bounds"),
)
_LAYOUT = ("variable", "value", "columns", "code")
_OF_SERIES = (
    *("window", "stride", "static", "static_file", "code", "value", "ids", "origin", "split"),
    *("repeats", "occurrences", "units", "skip_incomplete"),
)
_SPELLING = (
    *("missing", "decimal", "dayfirst", "time_format", "timezone", "encoding"),
    *("bounds", "skip_incomplete"),
)


def _option(text: str, metavar: str = "COLUMN") -> Any:
    return Option(help=text, metavar=metavar, show_default=False)


def _flag(names: str, text: str) -> Any:
    return Option(names, help=text, show_default=False)


def _span(text: str | None) -> int | str | None:
    return int(text) if text and text.lstrip("-").isdecimal() else text


@dataclass
class Reading:
    id: Annotated[str | None, _option('Series ids: by default "id"; "none" for one series.')] = None
    time: Annotated[str | None, _option('Times, or DATE,TIME; "none" counts rows.')] = None
    variable: Annotated[str | None, _option("A long table's variable names.")] = None
    value: Annotated[str | None, _option("A long table's values.")] = None
    columns: Annotated[str | None, _option("The variables to use; by default all.", "A,B")] = None
    ignore: Annotated[str | None, _option("Columns or variables to leave out.", "A,B")] = None
    code: Annotated[str | None, _option("Codes, such as diagnoses: reads visits.")] = None
    static: Annotated[str | None, _option("Columns with one value a series.", "A,B")] = None
    static_file: Annotated[Path | None, _option("A table of such columns, by id.", "FILE")] = None
    categorical: Annotated[str | None, _option("Numbers that stand for classes.", "A,B")] = None
    label: Annotated[str | None, _option("The label or labels; never an input.", "A,B")] = None
    ids: Annotated[Path | None, _option("A table of the series to read, by id.", "FILE")] = None
    origin: Annotated[str | None, _option("In --ids: the time from which times count.")] = None
    file_ids: Annotated[bool | None, _flag("--file-ids", "A file's name is its id.")] = None
    split: Annotated[str | None, _option("Of a MEDS data set, such as train.", "NAME")] = None
    repeats: Annotated[str | None, _option("Merges values at one time.", "mean|last|sum")] = None
    occurrences: Annotated[
        bool | None, _flag("--occurrences/--no-occurrences", "Keep codes without a value.")
    ] = None
    units: Annotated[str | None, _option("For a variable in two units.", "split|ignore")] = None
    window: Annotated[str | None, _option("Cut into windows: 25 steps, or 6h.", "SIZE")] = None
    stride: Annotated[str | None, _option("From one window to the next.", "SIZE")] = None
    missing: Annotated[list[str] | None, _option("Means unknown, as -999 may.", "TEXT")] = None
    decimal: Annotated[str | None, _option("The decimal mark, if unclear.", ".|,")] = None
    bounds: Annotated[bool | None, _flag("--bounds", "Read <0.1 as 0.1.")] = None
    skip_incomplete: Annotated[
        bool | None, _flag("--skip-incomplete", "Leave out rows without an id or a time.")
    ] = None
    dayfirst: Annotated[bool | None, _flag("--dayfirst/--monthfirst", "For 01/02/2024.")] = None
    time_format: Annotated[
        str | None, _option("For strptime; or number, duration, unix or unix_ms.", "FORMAT")
    ] = None
    timezone: Annotated[str | None, _option("Of times without an offset.", "ZONE")] = None
    encoding: Annotated[str | None, _option("Of text files; by default UTF-8.", "NAME")] = None
    separator: Annotated[str | None, _option('Between cells, or "space" or "tab".', "TEXT")] = None
    header: Annotated[
        str | None, _option('Names for a file without any; "true" if it has them.', "A,B")
    ] = None
    sheet: Annotated[str | None, _option("Of a workbook.", "NAME")] = None

    def __post_init__(self) -> None:
        self._is_meds = False
        self._must_find = listed(self.ignore)  # not what a model remembers: new data may lack that

    def remembered(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _REMEMBERED}

    def as_for(self, model: object) -> Self:
        """These options, with those that were left out as they were when the model was fitted."""
        before = dict(getattr(model, "reading_", {}))
        if getattr(model, "vocabulary_", None):
            before.setdefault("code", "code")
        for related in (_LAYOUT, ("window", "stride")):
            if any(getattr(self, name) for name in related):
                before |= dict.fromkeys(related)
        if self.static_file:
            before["static"] = None
        left_out = {k: v for k, v in before.items() if getattr(self, k) in (None, [])}
        merged = dataclasses.replace(self, **left_out)
        merged._must_find = self._must_find
        return merged

    @property
    def files(self) -> list[Path | None]:
        """The inputs beside DATA."""
        return [self.static_file, self.ids]

    @property
    def keys(self) -> dict[str, Any]:
        """The readers' ``id`` and ``time``."""
        id, time = self.id or ("subject_id" if self._is_meds else "id"), self.time or "time"
        parts = listed(time)
        columns = parts[0] if len(parts) == 1 else parts
        return {"id": None if id == "none" else id, "time": None if time == "none" else columns}

    @property
    def _key_columns(self) -> list[str]:
        id = [] if self.file_ids or self.keys["id"] is None else [self.keys["id"]]
        return id + ([] if self.time == "none" else listed(self.time or "time"))

    @property
    def spelling(self) -> dict[str, Any]:
        """The readers' options for every file, such as one of labels."""
        return {name: value for name in _SPELLING if (value := getattr(self, name)) is not None}

    @property
    def data_spelling(self) -> dict[str, Any]:
        """``spelling`` with the options that describe DATA alone."""
        separator = {"space": " ", "tab": "\t"}.get(self.separator or "", self.separator)
        word = (self.header or "").lower()
        header = word == "true" if word in ("true", "false") else listed(self.header) or None
        own = {"separator": separator, "header": header, "sheet": self.sheet}
        return self.spelling | own | {"file_ids": bool(self.file_ids)}

    def columns_of(
        self, source: "Source", expected: Sequence[str | None] = (), is_data: bool = False
    ) -> list[str]:
        """The names in the header, which is the row that holds the ``expected`` ones."""
        from pytsm.data.reading.options import Spelling
        from pytsm.data.reading.sources import first_table

        spelling = Spelling(**(self.data_spelling if is_data else self.spelling))
        return first_table(source, list(filter(None, expected)), spelling).named_columns()

    def is_meds(self, source: "Source") -> bool:
        """Whether DATA is MEDS: it has that standard's columns, and no option names others.

        ``keys`` gives MEDS's own from then on.
        """
        from pytsm.data.meds import meds_shards

        if not (self.variable or self.code or self.time) and self.id in (None, "subject_id"):
            header = set(self.columns_of(meds_shards(source), self._key_columns, is_data=True))
            has_other_ids = "numeric_value" not in header and (self.id or "id") in header
            self._is_meds = {"subject_id", "time", "code"} <= header and not has_other_ids
        return self._is_meds

    def origins(self) -> "pd.Series | None":
        """The times of --origin, by id."""
        if self.origin is None:
            return None
        if self.ids is None:
            raise BadParameter("it names a column of --ids FILE; give that", param_hint="--origin")
        time = listed(self.origin)
        pairs = pytsm.read_labels(self.ids, self.keys["id"], [], time=time, **self.spelling).index
        return pairs.to_frame(index=False).set_index("id")["time"]

    def _id_for(self, flag: str) -> str:
        if self.keys["id"] is None:
            raise BadParameter("it is matched by id, so give --id", param_hint=flag)
        return str(self.keys["id"])

    def _cohort(self) -> dict[str, Any]:
        ids = None
        if self.ids is not None:
            ids = pytsm.read_labels(self.ids, self._id_for("--ids"), [], **self.spelling).index
        return {"ids": ids, "origin": self.origins()}

    def _inputs(self, columns: Sequence[str], taken: Sequence[str] = ()) -> list[str]:
        """The columns that are not taken, ignored or labels."""
        from pytsm.data.names import fold

        present = set(map(fold, columns))
        self._must_find = [name for name in self._must_find if fold(name) not in present]
        unwanted = set(map(fold, [*taken, *listed(self.label), *listed(self.ignore)]))
        return [name for name in columns if fold(name) not in unwanted]

    def _refuse_unknown_ignore(self) -> None:
        if self._must_find:
            problem = f"no column or variable is named {self._must_find[0]!r}"
            raise BadParameter(problem, param_hint="--ignore")

    def _refuse(self, options: Sequence[str], reason: str) -> None:
        for name in options:
            if getattr(self, name) is not None:
                raise BadParameter(reason, param_hint="--" + name.replace("_", "-"))

    def _units(self) -> str | None:
        """--ignore with the column of units means --units ignore."""
        from pytsm.data.names import fold
        from pytsm.data.reading.units import UNIT_COLUMNS

        is_ignored = any(fold(name) in UNIT_COLUMNS for name in listed(self.ignore))
        return self.units or ("ignore" if is_ignored else None)

    def _static(self) -> "list[str] | pd.DataFrame":
        chosen = listed(self.static)
        if self.static_file is None:
            return chosen
        id = self._id_for("--static-file")
        offered = self._inputs(self.columns_of(self.static_file, [id]), [id])
        columns = chosen or offered
        table = pytsm.read_labels(self.static_file, id, [], **self.spelling)
        known = pytsm.read_labels(
            self.static_file, id, columns, text=listed(self.categorical), **self.spelling
        )
        return table.join(known).rename_axis(id).reset_index()  # with the ids that have only gaps

    def arguments(self, source: "Source") -> dict[str, Any]:
        """The arguments of ``read_panel``, or of ``read_visits`` if they hold ``code``."""
        from pytsm.data.names import fold

        self._refuse(["split"], "only a MEDS data set has splits")
        static, columns = listed(self.static), listed(self.columns)
        if len(self._inputs(static + columns)) < len(static + columns):
            raise BadParameter("a label cannot also be an input, nor can an ignored column")
        arguments = self.keys | self.data_spelling | self._cohort()
        arguments |= {"static": self._static(), "categorical": listed(self.categorical)}
        layout = {"variable": self.variable, "value": self.value}
        expected = [*self._key_columns, self.code, *layout.values()]
        header = self.columns_of(source, expected, is_data=True)
        rest = self._inputs(header, [*self._key_columns, *static])
        if self.code or (list(map(fold, rest)) == ["code"] and not columns):
            unused = "variable", "value", "columns", "repeats", "occurrences", "units"
            self._refuse(unused, "it is for measurements, and visits have only codes")
            return arguments | {"code": self.code or "code"}
        if not any(layout.values()) and {"variable", "value"} <= set(map(fold, rest)):
            layout = {"variable": "variable", "value": "value"}
        arguments |= {"repeats": self.repeats, "occurrences": self.occurrences}
        arguments["units"] = self._units()
        if any(layout.values()):
            return arguments | layout | {"columns": columns or None}
        return arguments | {"columns": columns or rest}

    def series(self, source: "Source", streamed: bool = False) -> Any:
        """A Panel or Visits, cut into windows if that was asked; ``streamed``, Panels in turn."""
        if not streamed or self.is_meds(source) or "code" in (arguments := self.arguments(source)):
            return self.windows(self.whole(source))
        arguments |= self.window_shape
        stream = pytsm.stream_panels(source, **arguments)
        inputs = self._inputs(stream.variables)
        self._refuse_unknown_ignore()
        if 0 < len(inputs) < len(stream.variables):
            return pytsm.stream_panels(source, **arguments | {"columns": inputs})
        return stream

    def whole(self, source: "Source") -> Any:
        """A Panel or Visits with a row for each series."""
        if self.is_meds(source):
            data = self._meds(source)
        elif "code" in (arguments := self.arguments(source)):
            data = pytsm.read_visits(source, **arguments)
        else:
            data = pytsm.read_panel(source, **arguments)
        # A long table's rows may hold a label, or something to ignore.
        inputs, static = self._inputs(data.column_names), self._inputs(data.static_names)
        self._refuse_unknown_ignore()
        return (data.select(inputs) if inputs else data).select_static(static)

    def _meds(self, source: "Source") -> "pytsm.Panel":
        unused = "static", "static_file", "categorical", "occurrences"
        self._refuse(unused, "MEDS settles this; to read it as any table, give --variable code")
        return pytsm.read_meds(
            source,
            self.split,
            columns=listed(self.columns) or None,
            value=self.value,
            repeats=self.repeats,
            units=self._units(),
            **self._cohort(),
            **self.data_spelling,
        )

    @property
    def window_shape(self) -> dict[str, Any]:
        if self.stride and not self.window:
            raise BadParameter("it needs --window", param_hint="--stride")
        return {"size": _span(self.window), "stride": _span(self.stride)}

    def windows(self, data: "Sequences") -> Any:
        """``data`` cut into windows, if that was asked. Warns of series that are too short."""
        shape = self.window_shape
        if not self.window:
            return data
        rows = data.windows(**shape)
        if not len(rows):
            raise ValueError(f"no series is as long as --window {self.window}; give a shorter one")
        if short := len(data) - len(set(rows.groups.tolist())):
            message = f"{short:,} of {len(data):,} series are too short for --window {self.window}"
            warnings.warn(message, stacklevel=1)
        return rows

    def gappy(self, source: "Source", imputer: "pytsm.GAINImputer") -> Any:
        """What ``imputer`` fills: a Panel or a plain table. Tells a new one about the columns."""
        from pytsm.data.names import fold

        if self.time or self.variable or self.file_ids or self.is_meds(source):
            return self.series(source)
        header = self.columns_of(source, self._key_columns, is_data=True)
        if set(map(fold, self._key_columns)) <= set(map(fold, header)):
            return self.series(source)
        self._refuse(_OF_SERIES, "it is for series, which need --time")
        table = pytsm.read_table(source, listed(self.columns) or None, **self.data_spelling)
        used = self._inputs(header, [self.id or "id"])
        self._refuse_unknown_ignore()
        if not hasattr(imputer, "network_"):
            unwanted = [name for name in table if fold(name) not in set(map(fold, used))]
            imputer.ignore = (*imputer.ignore, *unwanted)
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
