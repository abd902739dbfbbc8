"""One view of the cells of an array, a data frame or a Panel, and the way back to each."""

from collections.abc import Sequence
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


class Grid:
    """Rows by columns. The rows of a Panel or an [N, T, D] array are all its series' steps."""

    def __init__(self, source: Any, argument: str = "X") -> None:
        self.source, self.argument = source, argument
        self.panel: Panel | None = None
        self._array: np.ndarray | None = None
        self._schema: pa.Schema | None = None
        if isinstance(source, Sequences):
            self.panel = as_panel(source)
            self._array = self.panel.values
        elif isinstance(source, pd.DataFrame):
            self.frame = source
        elif hasattr(source, "schema") and hasattr(source, "__arrow_c_stream__"):
            table = source.to_arrow() if hasattr(source, "to_arrow") else pa.table(source)
            self._schema, self.frame = table.schema, table.to_pandas(types_mapper=_nullable)
        else:
            if hasattr(source, "detach") or np.ma.isMaskedArray(source):
                source = arrays.to_numpy(source)
            elif isinstance(source, np.ndarray) and any(
                isinstance(v, str) for v in source.flat[:999]
            ):
                raise TypeError(f"{argument} is an array with text; pass a data frame instead")
            floats = [np.float64, np.float32, np.float16]
            self._array = check_array(
                source, dtype=floats, ensure_all_finite=False, allow_nd=True, ensure_min_samples=0
            )
            if self._array.ndim > 2:
                self.panel = Panel.from_array(self._array)
        self.named = self._array is None or isinstance(source, Panel)
        if self._array is not None:
            columns = self.panel.variables if self.panel is not None else None
            table = self._array.reshape(-1, self._array.shape[-1])
            self.frame = pd.DataFrame(table, columns=columns, copy=False)
        self.names = names.distinct(self.frame.columns.tolist(), argument)

    @cached_property
    def missing(self) -> np.ndarray:
        return pd.isna(self.frame).to_numpy(bool)

    @cached_property
    def kinds(self) -> np.ndarray:
        """By dtype: "continuous", "integer", "categorical", or "other" for dates and the like."""
        if self._array is not None:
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
        lengths = [len(self.frame)] if self.panel is None else self.panel.lengths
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

    def arranged(self, wanted: Sequence[str]) -> "Grid":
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
            return Grid(self.source.select([*own, *extra]), self.argument)
        if absent or extra:
            fault = (
                f"lacks {names.preview(absent)}" if absent else f"also has {names.preview(extra)}"
            )
            raise ValueError(
                f"{self.argument} must have the columns {names.preview(wanted)}, and {fault}"
            )
        if self._schema is None:
            return Grid(self.source.iloc[:, places], self.argument)
        return Grid(self.source.select([self.names[place] for place in places]), self.argument)

    def numbers(self, places: np.ndarray) -> np.ndarray:
        """These columns as a new float64 array, NaN where missing."""
        if self._array is not None:
            values = self.frame.to_numpy().take(places, axis=1).astype(float, copy=False)
        else:
            values = np.empty((len(self.frame), len(places)))
            for at, place in enumerate(places):
                try:
                    values[:, at] = self.frame.iloc[:, place].to_numpy(float, na_value=np.nan)
                except (TypeError, ValueError) as error:
                    raise ValueError(
                        f"column {self.names[place]!r} must hold numbers: {error}"
                    ) from None
        if np.isinf(values).any():
            row, at = np.argwhere(np.isinf(values))[0]
            raise ValueError(
                f"column {self.names[places[at]]!r} is infinite in row {row}; "
                "mark a missing value with NaN"
            )
        return values

    def without(self, cells: np.ndarray) -> Any:
        """A copy of the source in which these cells are missing."""
        if self._array is not None:
            return self._wrap(np.where(cells, np.nan, self.frame.to_numpy()))
        frame = self.frame.copy()
        for place in np.flatnonzero(cells.any(0)):
            column = frame.iloc[:, place]
            if column.dtype.kind in "iub":
                column = column.convert_dtypes()
            frame.isetitem(place, column.mask(cells[:, place]))
        return self._wrap(frame)

    def filled(
        self, places: np.ndarray, values: np.ndarray, classes: dict[int, np.ndarray] | None = None
    ) -> Any:
        """A copy of the source whose gaps in the columns at ``places`` are taken from ``values``.

        ``values`` is [rows, len(places)]. For the columns of it that are keys of ``classes``, it
        holds positions among those classes.
        """
        classes = classes or {}
        if type(self.source) is np.ndarray and self.source.dtype.kind in "iub":
            return self.source.copy()  # it has no gaps, and float64 would round it
        if self._array is not None:
            table = self.frame.to_numpy().copy()
            fills = values.astype(table.dtype)
            for at, labels in classes.items():
                fills[:, at] = labels[np.nan_to_num(values[:, at]).astype(int)]
            table[:, places] = np.where(self.missing[:, places], fills, table[:, places])
            return self._wrap(table)
        frame = self.frame.copy()
        for at, place in enumerate(places):
            if len(rows := np.flatnonzero(self.missing[:, place])):
                fills = values[rows, at]
                fills = classes[at][fills.astype(int)] if at in classes else fills
                frame.isetitem(place, _put(frame.iloc[:, place], rows, fills, at in classes))
        return self._wrap(frame)

    def _wrap(self, cells: Any) -> Any:
        if isinstance(self.source, Panel):
            return self.source.with_values(cells)
        if self._array is not None:
            return cells.reshape(self._array.shape)
        if self._schema is None:
            return cells
        table = pa.Table.from_pandas(cells, self._schema, preserve_index=False)
        table = table.replace_schema_metadata(self._schema.metadata)
        return type(self.source)(table) if hasattr(self.source, "to_arrow") else table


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
    column = column.copy()
    column.iloc[rows] = fills
    return column
