"""From files to the rows that a model reads, with their labels, and back to a table."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from typer import BadParameter

import pytsm
from pytsm.cli.arguments import listed, unlisted, with_options
from pytsm.cli.cutting import Cutting, ids_among, warn
from pytsm.cli.labelling import KeyedTable, Labelling, Weighting, find_column, without
from pytsm.cli.reading import Reading

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

    from pytsm.data.sequences import Sequences


@dataclass(frozen=True)
class ModelRows:
    """Rows for a model, and what belongs to each."""

    X: "Sequences"
    # The lines of an output: an id and perhaps times. Its index is the row of X, or -1 for none.
    lines: "pd.DataFrame"
    y: "pd.DataFrame | None" = None
    groups: "np.ndarray | None" = None
    weights: "np.ndarray | None" = None

    def table(self, columns: "dict[str, Any] | pd.DataFrame") -> "pd.DataFrame":
        """The lines with these values of the rows, which are empty where a line has no row."""
        import pandas as pd

        values = pd.DataFrame(columns)
        if (self.lines.index < 0).any():
            values = _allowing_gaps(values)
        parts = self.lines, values.reindex(self.lines.index)
        return pd.concat([part.reset_index(drop=True) for part in parts], axis=1)


@dataclass
class RowSource:
    """Reads rows as a command's options say, and as a model remembers where they are silent."""

    reading: Reading  # its ``label`` lists every column that must not become an input
    cutting: Cutting
    labelling: Labelling
    label_names: list[str]
    time_flags: list[str]  # those by which the user set prediction times in this command
    inputs: list[str] | None = None  # of the fitted model, if there is one
    labels_had_times: bool = False  # when they were last read, or when the model was fitted

    @classmethod
    def of(
        cls, reading: Reading, cutting: Cutting, labelling: Labelling, model: Any = None
    ) -> Self:
        flags, names = cutting.time_flags, listed(reading.label)
        if len(flags) > 1:
            raise BadParameter(f"give {flags[0]} or {flags[1]}, not both")
        if model is None:
            return cls(reading, cutting, labelling, names, flags)
        hidden = listed(getattr(model, "reading_", {}).get("label"))
        before = getattr(model, "labelling_", {"names": hidden, "time": None, "has_times": False})
        static = [name.partition("=")[0] for name in model.scaling_.static_names]
        inputs = [*model.scaling_.variables, *static]
        reading = reading.as_for(model)
        reading.label = unlisted(without(hidden + names, inputs))
        if not labelling.label_time:
            labelling = replace(labelling, label_time=before["time"])
        names = names or before["names"]
        return cls(
            reading, cutting.as_for(model), labelling, names, flags, inputs, before["has_times"]
        )

    def of_other_data(self, options: str, labelling: Labelling) -> Self:
        """The same way to read, but for these ``options`` of reading and these labels."""
        reading = with_options(replace(self.reading, ignore=None), options)
        for name in ("ids", "split"):
            if getattr(reading, name) and getattr(reading, name) == getattr(self.reading, name):
                raise BadParameter(
                    f'it would read DATA\'s own series; add other --{name}: "FILE --{name} ..."',
                    param_hint="--validation",
                )
        reading.ignore = reading.ignore or self.reading.ignore  # this data need not have those
        return replace(self, reading=reading, labelling=labelling)

    def remember_in(self, model: Any, rows: ModelRows) -> None:
        model.reading_ = self.reading.remembered()
        model.cutting_ = self.cutting.remembered(rows.X)
        model.labelling_ = {
            "names": self.label_names,
            "time": self.labelling.label_time,
            "has_times": self.labels_had_times,
        }

    def unlabelled(self, data: list[str]) -> ModelRows:
        """Every series gets a line, or every line of ``--at-file`` does."""
        import numpy as np
        import pandas as pd

        series = self.cutting.series(self.reading, data)
        if self.cutting.at_file:
            pairs = KeyedTable(self.reading, self.cutting.at_file).pairs(self.labelling.label_time)
            known = _in_data(pairs, series, "--at-file", warns=True)
            lines = pairs.to_frame(index=False).set_axis(np.where(known, known.cumsum() - 1, -1))
            return ModelRows(self._cut(series, pairs[known]), lines)
        X = self._cut(series, None)
        lines = X.spans() if self.reading.window else X.spans().drop(columns=["start", "end"])
        if (rowless := ~np.isin(series.groups, X.groups)).any():
            empty = pd.DataFrame({"id": series.ids[rowless]}, np.full(rowless.sum(), -1))
            lines = pd.concat([_allowing_gaps(lines), empty])
            order = np.argsort(np.append(X.groups, series.groups[rowless]), kind="stable")
            lines = lines.iloc[order]
        return ModelRows(X, lines)

    def labelled(
        self, data: list[str], weighting: Weighting, label_is_input: bool = False
    ) -> ModelRows:
        """The rows that have labels. Notes which columns are labels, for later reads."""
        import pandas as pd

        from pytsm.data.labels import label_table

        is_meds = self.reading.is_meds(data)  # which also settles the name of the ids
        table = self.labelling.table(self.reading, data)
        y = self.labelling.read(table, self.label_names, weighting.columns, self.cutting.each_step)
        # Where labels are picked by name, a column of times may be just one of many others.
        asked_for_times = self.labelling.label_time or self.time_flags or self.labels_had_times
        times_are_meant = bool(asked_for_times or is_meds or not self.label_names)
        has_times = y.index.nlevels == 2
        self.label_names, self.labels_had_times = list(y.columns), has_times
        # With times of their own, labels may be the future of an input that has their name.
        self._hide(weighting.columns, label_is_input or (has_times and not table.is_data))
        if has_times:
            rows, y = self._at_labels(data, y, times_are_meant)
        else:
            rows = self.unlabelled(data)
            y = label_table(rows.X, y, "the table of labels")

        others = [None if is_meds else data, self.reading.ids, self.reading.static_file]
        tables = [table, *(KeyedTable(self.reading, other) for other in others if other)]
        beside: dict[str, Any] = {}
        for option, name in vars(weighting).items():
            if name:
                values = find_column(name, tables, self.labelling.label_time, f"--{option}")
                beside[option] = _one_for_each_row(values, rows, f"--{option}")
        return replace(rows, y=y.set_axis(pd.Index(rows.X.ids, name="id")), **beside)

    def _hide(self, others: list[str], keep_labels: bool) -> None:
        """Keeps labels, groups and weights from the inputs, unless they are asked for as such."""
        reading, labels, inputs = self.reading, self.label_names, self.inputs
        asked_for = listed(reading.static) + listed(reading.columns)
        hidden = [*listed(reading.label), *labels, *without(others, asked_for)]
        if inputs is None:
            inputs = labels if keep_labels else []
        reading.label = unlisted(dict.fromkeys(without(hidden, inputs)))

    def _at_labels(
        self, data: list[str], y: "pd.DataFrame", times_are_meant: bool
    ) -> tuple[ModelRows, "pd.DataFrame"]:
        """A row for each label whose series is in the data, and those labels."""
        if others := [flag for flag in self.time_flags if flag != "--each-step"]:
            raise BadParameter(
                'the labels have times of their own; to ignore those, pass "--label-time none"',
                param_hint=others[0],
            )
        series = self.cutting.series(self.reading, data)
        is_part = self.reading.split or self.reading.ids  # so other series are left out on purpose
        y = y[_in_data(y.index, series, "the labels", warns=not is_part)]
        X = self._cut(series, y.index)
        if not times_are_meant and _could_be_outcome_times(X, series):
            raise ValueError(
                "each label's time comes after its whole series, so it may tell when the outcome "
                "happened, which a model must not see. Pass --label-time none to ignore these "
                "times, or name their column with --label-time if they are prediction times"
            )
        if self.cutting.each_step and (steps := series.lengths.sum() - len(X)) > 0:
            warn(f"{steps:,} steps have no label, and are not predicted")
        elif unlabelled := len(series) - len(set(X.groups.tolist())):
            warn(f"{unlabelled:,} of {len(series):,} series have no label, and are left out")
        return ModelRows(X, y.index.to_frame(index=False)), y

    def _cut(self, series: "Sequences", pairs: "pd.MultiIndex | None") -> "Sequences":
        X = self.cutting.rows(series, pairs if pairs is None else self._since_origin(pairs))
        if self.reading.window and X.prediction_times is not None:
            raise BadParameter(
                "windows have no prediction times; use --lookback", param_hint="--window"
            )
        return self.reading.windows(X)

    def _since_origin(self, pairs: "pd.MultiIndex") -> "pd.MultiIndex":
        """Times in files are on DATA's own clock, unless they are durations beside its dates."""
        import pandas as pd

        from pytsm.data.ids import find_ids

        ids, times = (pairs.get_level_values(level) for level in (0, 1))
        origins = self.reading.origins()
        if origins is None or (times.dtype.kind, origins.dtype.kind) == ("m", "M"):
            return pairs
        if (times.dtype.kind == "M") != (origins.dtype.kind == "M"):
            raise ValueError(f"the time {times[0]} is not of the kind that --origin holds")
        own = origins.array[find_ids(ids, origins.index, "--origin")]
        return pd.MultiIndex.from_arrays([ids, times - own])


def _could_be_outcome_times(X: "Sequences", series: "Sequences") -> bool:
    """Whether each series has one row, whose time differs from others' and cuts nothing off."""
    import numpy as np

    assert X.prediction_times is not None
    once = len(np.unique(X.groups)) == len(X) and len(np.unique(X.prediction_times)) > 1
    return (
        once
        and bool(X.waits.any())
        and np.array_equal(X.ends, series.by_id(X.ids).ends, equal_nan=True)
    )


def _allowing_gaps(table: "pd.DataFrame") -> "pd.DataFrame":
    """So that whole numbers and truth values are still written as such beside empty cells."""
    return table.assign(**table.select_dtypes(["integer", "bool"]).convert_dtypes())


def _in_data(pairs: "pd.MultiIndex", series: "Sequences", table: str, warns: bool) -> "np.ndarray":
    """Which pairs of id and time belong to these series. ``table`` names them in messages."""
    from pytsm.data.names import preview

    ids = pairs.get_level_values(0)
    known = ids_among(ids, series)
    if not known.any():
        raise ValueError(
            f"no id of {table} is in the data: they look like {preview(ids.unique()[:3])} and "
            f"{preview(series.ids[:3])}"
        )
    if warns and len(absent := ids[~known].unique()):
        warn(
            f"{len(absent):,} ids of {table}, such as {preview(absent[:1])}, are not in the data "
            "and get no prediction; --ids keeps series that have no measurements"
        )
    return known


def _one_for_each_row(values: "pd.Series", rows: ModelRows, flag: str) -> "np.ndarray":
    import pandas as pd

    has_times = values.index.nlevels == 2
    if not values.index.is_unique or (has_times and "time" not in rows.lines):
        raise BadParameter("a series has several values, and needs one", param_hint=flag)
    if has_times:
        lines = pd.MultiIndex.from_frame(rows.lines[rows.lines.index >= 0])
        return pytsm.data.match_labels(rows.X, values.reindex(lines).to_numpy(), flag)
    return pytsm.data.match_labels(rows.X, values, flag)
