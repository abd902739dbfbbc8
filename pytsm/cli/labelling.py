"""The options that say where labels, groups and weights stand, and their reading."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import BadParameter, Option

import pytsm
from pytsm.cli.arguments import listed
from pytsm.cli.reading import Reading

if TYPE_CHECKING:
    import pandas as pd

Positive = Annotated[
    str | None,
    Option(metavar="CLASS", help="The event: by default 1, True, or the rarer of two texts."),
]
_MEDS_TIME = "prediction_time"


@dataclass(frozen=True)
class KeyedTable:
    """A table whose lines have an id, and perhaps a time."""

    reading: Reading
    source: Path | list[str]  # a list is DATA itself

    @property
    def is_data(self) -> bool:
        return isinstance(self.source, list)

    @property
    def id(self) -> str:
        if (id := self.reading.keys["id"]) is None:
            raise BadParameter("labels and times are matched by id, so the data needs --id")
        return id

    @cached_property
    def columns(self) -> list[str]:
        """All but that of the ids."""
        expected = [] if self.is_data and self.reading.file_ids else [self.id]
        return without(self.reading.columns_of(self.source, expected, self.is_data), [self.id])

    def time_columns(self, given: str | None = None) -> list[str]:
        """The given columns, or those that are named as MEDS's prediction times or DATA's times."""
        if given:
            return [] if given == "none" else among([given], self.columns) or listed(given)
        own = self.reading.keys["time"] or []
        own = [own] if isinstance(own, str) else own
        return among([_MEDS_TIME], self.columns) or (own if among(own, self.columns) == own else [])

    def read(self, columns: Sequence[str], time: Sequence[str]) -> "pd.DataFrame":
        """These columns by id, or by id and time."""
        import pandas as pd

        spelling = self.reading.data_spelling if self.is_data else self.reading.spelling
        table = pytsm.read_labels(self.source, self.id, columns, time=time or None, **spelling)
        return pd.DataFrame(table)

    def pairs(self, time_column: str | None) -> "pd.MultiIndex":
        """The ids and times in the table of ``--at-file``."""
        time = self.columns if len(self.columns) == 1 else self.time_columns(time_column)
        if not time:
            raise BadParameter("name its column of times with --label-time", param_hint="--at-file")
        return self.read([], time).index


@dataclass
class Labelling:
    labels: Annotated[
        Path | None,
        Option(metavar="FILE", help="A table of ids and labels, and of times if labels have them."),
    ] = None
    label_time: Annotated[
        str | None,
        Option(metavar="COLUMN", help='Its times, if not named as in DATA; "none" ignores them.'),
    ] = None

    def table(self, reading: Reading, data: list[str]) -> KeyedTable:
        """The file of labels, or DATA if that holds them."""
        if self.labels is None or self.labels.resolve() in (Path(f).resolve() for f in data):
            return KeyedTable(reading, data)
        return KeyedTable(reading, self.labels)

    def read(
        self, table: KeyedTable, names: Sequence[str], others: Sequence[str], each_step: bool
    ) -> "pd.DataFrame":
        """The columns ``names``, or else all but the ``others``: by id, or by id and time."""
        from pytsm.data.meds import LABEL_COLUMNS

        if table.is_data and not names:
            raise BadParameter("give --labels FILE, or --label COLUMN if the data holds them")
        has_times = each_step or self.label_time or not table.is_data
        time = table.time_columns(self.label_time) if has_times else []
        if each_step and table.is_data and not time:
            raise BadParameter("a label at each step needs --time", param_hint="--each-step")
        if time == [_MEDS_TIME] and among(LABEL_COLUMNS, names or table.columns):
            labels = pytsm.read_meds_labels(table.source)
            labels = labels.to_frame() if labels.ndim == 1 else labels
            return labels[among(list(labels), names or LABEL_COLUMNS)]
        if not (names := names or without(table.columns, [*time, *others])):
            raise ValueError(f"{self.labels} has no column of labels")
        labels = table.read(names, time)
        if not labels.index.is_unique:
            id = labels.index.get_level_values(0)[labels.index.duplicated()][0]
            if time:
                raise ValueError(f"the id {id} has different labels at one time; keep one")
            raise ValueError(
                f"the id {id} has different labels; pass --each-step if DATA has a label at each "
                "step, or name a column of prediction times with --label-time"
            )
        return labels


@dataclass
class Weighting:
    groups: Annotated[
        str | None,
        Option(metavar="COLUMN", help="What series share, such as a patient; never split."),
    ] = None
    weights: Annotated[
        str | None, Option(metavar="COLUMN", help="How much each series or label counts.")
    ] = None

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.groups, self.weights) if name]


def find_column(
    name: str, tables: list[KeyedTable], time_column: str | None, flag: str
) -> "pd.Series":
    """The column ``name`` of the first table that has it, or else the one in the file ``name``.

    It is indexed by id, and also by time if some id has several values.
    """
    holders = [table for table in tables if among([name], table.columns)]
    if not (holders or Path(name).is_file()):
        raise BadParameter(f"{name} is no column beside the ids, and no file", param_hint=flag)
    table = holders[0] if holders else KeyedTable(tables[0].reading, Path(name))
    time = among(listed(time_column), table.columns) or table.time_columns()
    columns = [name] if holders else without(table.columns, time)
    if len(columns) != 1:
        raise BadParameter(f"{name} must have one column beside the ids", param_hint=flag)
    values = table.read(columns, [])
    return (values if values.index.is_unique else table.read(columns, time)).iloc[:, 0]


def among(names: Sequence[str], columns: Sequence[str]) -> list[str]:
    """The ``names`` that are among ``columns``, whatever their case."""
    from pytsm.data.names import fold

    folded = set(map(fold, columns))
    return [name for name in names if fold(name) in folded]


def without(names: Sequence[str], unwanted: Sequence[str]) -> list[str]:
    dropped = among(names, unwanted)
    return [name for name in names if name not in dropped]
