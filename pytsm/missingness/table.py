"""One view of the cells of an array, a data frame or a Panel, and the way back to each."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.utils import check_array

from pytsm.data import Panel, arrays, as_panel, names
from pytsm.data.sequences import Sequences

_KINDS = {
    "floating": "continuous",
    "mixed-integer-float": "continuous",
    "empty": "continuous",
    "integer": "integer",
    "boolean": "categorical",
    "categorical": "categorical",
    "string": "categorical",
}


def _nullable(kind: pa.DataType) -> Any:
    """Keeps Arrow's integers and booleans what they are where they have gaps."""
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return pd.array(np.empty(0, kind.to_pandas_dtype())).dtype
    return None


class TableView:
    """Rows by columns. The rows of a Panel or an [N, T, D] array are all its series' steps."""

    def __init__(self, source: Any, argument: str = "X") -> None:
        self.source, self.argument = source, argument
        self.panel: Panel | None = None
        self.arrow: pa.Table | None = None
        self._array: np.ndarray | None = None
        if isinstance(source, Sequences):
            self.panel = as_panel(source)
        elif isinstance(source, pd.DataFrame):
            self.frame = source
        elif hasattr(source, "schema") and hasattr(source, "__arrow_c_stream__"):
            self.arrow = source.to_arrow() if hasattr(source, "to_arrow") else pa.table(source)
            self.frame = self.arrow.to_pandas(types_mapper=_nullable)
        else:
            self._array = _as_floats(source, argument)
            if self._array.ndim > 2:
                self.panel = Panel.from_array(self._array)
        self.named = self._array is None
        self._only_floats = self._array is not None or self.panel is not None
        columns = self.frame.columns.tolist() if self.panel is None else self.panel.variables
        self.names = names.distinct(columns, argument)

    def __len__(self) -> int:
        return len(self.frame) if self.panel is None else int(self.panel.lengths.sum())

    @cached_property
    def frame(self) -> pd.DataFrame:
        """All the cells. A sparse Panel becomes dense here, and not before."""
        table = self.source.values if self._array is None else self._array
        columns = None if self.panel is None else self.panel.variables
        return pd.DataFrame(table.reshape(-1, table.shape[-1]), columns=columns, copy=False)

    @cached_property
    def _variables(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each variable of a Panel, the rows that observe it and their values."""
        _, rows, columns, values = self.source.measurements()
        width = len(self.names)
        order = np.argsort(columns.astype(np.min_scalar_type(width)), kind="stable")
        cuts = np.bincount(columns, minlength=width).cumsum()[:-1]
        return list(zip(np.split(rows[order], cuts), np.split(values[order], cuts), strict=True))

    def observed(self, place: int) -> tuple[np.ndarray, pd.Series]:
        """The rows in which a column has a value, and those values."""
        if isinstance(self.source, Panel):
            rows, values = self._variables[place]
            return rows, pd.Series(values, copy=False)
        rows = np.flatnonzero(~self.missing[:, place])
        return rows, self.frame.iloc[:, place].take(rows)

    def observed_numbers(self, place: int) -> tuple[np.ndarray, np.ndarray]:
        """Like :meth:`observed`, with the values as float64."""
        if isinstance(self.source, Panel):
            rows, values = self._variables[place]
            return rows, values.astype(float)
        column = self.numbers(np.array([place]))[:, 0]
        rows = np.flatnonzero(~np.isnan(column))
        return rows, column[rows]

    @cached_property
    def missing(self) -> np.ndarray:
        return pd.isna(self.frame).to_numpy(bool)

    @cached_property
    def kinds(self) -> np.ndarray:
        """By dtype: "continuous", "integer", "categorical", or "other" for dates and the like."""
        if self._only_floats:
            return np.full(len(self.names), "continuous", object)
        found = [pd.api.types.infer_dtype(column) for _, column in self.frame.items()]
        return np.array([_KINDS.get(kind, "other") for kind in found], object)

    @cached_property
    def numeric(self) -> np.ndarray:
        """The places of the continuous and integer columns."""
        return np.flatnonzero((self.kinds == "continuous") | (self.kinds == "integer"))

    @cached_property
    def series(self) -> np.ndarray:
        """Each row's series. A table is one series."""
        lengths = [len(self)] if self.panel is None else self.panel.lengths
        return np.repeat(np.arange(len(lengths)), lengths)

    def places(self, columns: Any, argument: str) -> np.ndarray:
        """Where these columns, given by name or by position, stand."""
        columns = [columns] if np.isscalar(columns) else list(columns)
        places = names.positions(map(str, columns), self.names)
        for at, column in enumerate(columns):
            if places[at] < 0:
                if isinstance(column, bool) or not (
                    isinstance(column, int | np.integer) and 0 <= column < len(self.names)
                ):
                    raise ValueError(
                        f"{argument} names the column {column!r}, and {self.argument} has "
                        f"{names.preview(self.names)}"
                    )
                places[at] = column
        return places

    def arranged(self, wanted: Sequence[str]) -> "TableView":
        """The same cells with these columns, matched by name and in this order.

        A Panel's absent variables are missing throughout, and its other ones follow.
        """
        if not self.named or self.names == tuple(wanted):
            return self
        places = names.positions(wanted, self.names)
        absent = [name for name, place in zip(wanted, places, strict=True) if place < 0]
        extra = [name for place, name in enumerate(self.names) if place not in places]
        if isinstance(self.source, Panel) and len(absent) < len(wanted):
            own = [self.names[p] if p >= 0 else n for n, p in zip(wanted, places, strict=True)]
            return TableView(self.source.select([*own, *extra]), self.argument)
        if absent or extra:
            fault = (
                f"lacks {names.preview(absent)}" if absent else f"also has {names.preview(extra)}"
            )
            raise ValueError(
                f"{self.argument} must have the columns {names.preview(wanted)}, and {fault}"
            )
        if self.arrow is None:
            return TableView(self.source.iloc[:, places], self.argument)
        return TableView(self.source.select([self.names[place] for place in places]), self.argument)

    def numbers(self, places: np.ndarray, rows: slice = slice(None)) -> np.ndarray:
        """These columns as a new float64 array, NaN where missing."""
        numbered = range(len(self))[rows]
        if self._only_floats:
            values = self.frame.to_numpy()[rows][:, places].astype(float, order="C", copy=False)
        else:
            values = np.empty((len(numbered), len(places)))
            for at, place in enumerate(places):
                try:
                    values[:, at] = self.frame.iloc[rows, place].to_numpy(float, na_value=np.nan)
                except (TypeError, ValueError) as error:
                    raise ValueError(
                        f"column {self.names[place]!r} must hold numbers: {error}"
                    ) from None
        if np.isinf(values).any():
            row, at = np.argwhere(np.isinf(values))[0]
            raise ValueError(
                f"column {self.names[places[at]]!r} is infinite in row {numbered[row]}; "
                "mark a missing value with NaN"
            )
        return values

    def without(self, cells: np.ndarray) -> Any:
        """A copy of the source in which these cells are missing."""
        if self._only_floats:
            return self._with_floats(np.where(cells, np.nan, self.frame.to_numpy()))
        changed = {}
        for place in np.flatnonzero(cells.any(0)).tolist():
            column = self.frame.iloc[:, place]
            if column.dtype.kind in "iub":
                column = column.convert_dtypes()
            changed[place] = column.mask(cells[:, place])
        return self._with_columns(changed)

    def filled(
        self,
        places: np.ndarray,
        parts: Iterable[tuple[slice, np.ndarray]],
        classes: dict[int, np.ndarray],
    ) -> Any:
        """A copy of the source whose gaps in the columns at ``places`` are filled.

        Each of ``parts`` is some rows and their values, [rows, len(places)]. In the columns that
        are keys of ``classes``, the values are positions among those classes.
        """
        if type(self.source) is np.ndarray and self.source.dtype.kind in "iub":
            return self.source.copy()  # it has no gaps, and float64 would round it
        if self._only_floats:
            table = self.frame.to_numpy().copy()
            for rows, values in parts:
                fills = values.astype(table.dtype)
                for at, labels in classes.items():
                    fills[:, at] = labels[np.nan_to_num(values[:, at]).astype(int)]
                given = table[rows, places]
                table[rows, places] = np.where(np.isnan(given), fills, given)
            return self._with_floats(table)
        whole, changed = np.empty((len(self), len(places))), {}
        for rows, values in parts:
            whole[rows] = values
        for at, place in enumerate(places):
            if len(gaps := np.flatnonzero(self.missing[:, place])):
                fills = whole[gaps, at]
                fills = classes[at][fills.astype(int)] if at in classes else fills
                changed[place] = _put(self.frame.iloc[:, place], gaps, fills, at in classes)
        return self._with_columns(changed)

    def _with_floats(self, table: np.ndarray) -> Panel | np.ndarray:
        if self._array is None:
            return self.source.with_values(table)
        return table.reshape(self._array.shape)

    def _with_columns(self, changed: dict[int, pd.Series]) -> Any:
        """A copy of a data frame with new columns at these places. The others are not converted."""
        if self.arrow is None:
            frame = self.frame.copy()
            for place, column in changed.items():
                frame.isetitem(place, column)
            return frame
        table = self.arrow
        for place, column in changed.items():
            at = table.schema.get_field_index(self.names[place])
            field = table.field(at)
            values = pa.array(column, None if pa.types.is_null(field.type) else field.type)
            table = table.set_column(at, field.with_type(values.type).with_nullable(True), values)
        return type(self.source)(table) if hasattr(self.source, "to_arrow") else table


def _as_floats(source: Any, argument: str) -> np.ndarray:
    """An array or nested lists as floats, provided that no observed cell changes by that."""
    if hasattr(source, "detach") or np.ma.isMaskedArray(source):
        source = arrays.to_numpy(source)
    elif isinstance(source, np.ndarray) and any(isinstance(v, str) for v in source.flat[:999]):
        raise TypeError(f"{argument} is an array with text; pass a data frame instead")
    dtypes = [np.float64, np.float32, np.float16]
    floats = check_array(
        source, dtype=dtypes, ensure_all_finite=False, allow_nd=True, ensure_min_samples=0
    )
    if isinstance(source, list | tuple) or getattr(source, "dtype", None) == "object":
        large = np.abs(floats) >= 2**53
        for value in np.array(source, object)[large] if large.any() else ():
            if isinstance(value, int | np.integer) and int(float(value)) != int(value):
                raise TypeError(
                    f"{argument} holds {value}, which an array of floats would round; "
                    "pass a data frame instead"
                )
    return floats


def _put(column: pd.Series, rows: np.ndarray, fills: np.ndarray, are_classes: bool) -> pd.Series:
    """``column`` with ``fills`` in these rows, in its own dtype if that can hold them."""
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        column = column.cat.add_categories(pd.Index(fills).difference(dtype.categories))
    elif dtype.kind in "iu" and not are_classes:
        limits = np.iinfo(getattr(dtype, "numpy_dtype", dtype))
        fills = fills.round().clip(limits.min, np.nextafter(limits.max + 1.0, 0))
        fills = fills.astype(limits.dtype)
    elif dtype.kind == "f" and fills.dtype.kind in "fiu":
        fills = fills.astype(getattr(dtype, "numpy_dtype", dtype))
    elif dtype == "object" and not are_classes and pd.api.types.infer_dtype(column) == "integer":
        fills = np.array([round(value) for value in fills.tolist()], object)
    elif len(rows) == len(column):  # an empty column's dtype is an accident
        return pd.Series(fills, column.index, object if dtype == "object" else None)
    elif not are_classes and pd.api.types.infer_dtype(column) == "string":  # numbers as text
        fills = np.array([np.format_float_positional(value, trim="-") for value in fills], object)
    elif dtype.kind == "b":
        fills = fills.astype(bool)
    column = column.copy()
    column.iloc[rows] = fills
    return column
