"""Matches labels to the rows of a Panel or Visits."""

from typing import Any

import numpy as np
import pandas as pd

from pytsm.data import arrays, names
from pytsm.data.sequences import Sequences


def match_labels(data: Sequences, y: Any) -> np.ndarray:
    """The labels of ``data``'s rows, [N] or [N, labels]. Windows take their series' label.

    A plain ``y`` is positional. A pandas Series is matched by its index. A table is matched by
    its column of ids or else its index, and its other columns are the labels.
    """
    if hasattr(y, "to_pandas"):  # Polars and Arrow: a lone column has no ids, so it is plain
        y = y.to_pandas()
        y = y.to_numpy() if y.ndim == 1 else y
    if isinstance(y, pd.DataFrame):
        y = _indexed_by_id(y, data.ids)
    if isinstance(y, pd.Series | pd.DataFrame):
        labels = _by_id(y, data.ids)
    else:
        labels = arrays.to_numpy(y)
        if labels.ndim not in (1, 2) or len(labels) != len(data):
            raise ValueError(
                f"y must have a label for each of the {len(data)} rows, not shape {labels.shape}; "
                "a pandas Series indexed by id is matched by id"
            )
    unknown = pd.isna(labels)
    if unknown.any():
        rows = unknown.any(axis=1) if unknown.ndim == 2 else unknown
        raise ValueError(
            f"y is missing for the id {names.preview(pd.unique(data.ids[rows]))}; "
            "give those labels, or leave the rows out"
        )
    return np.array(labels.tolist()) if labels.dtype == object else labels


def _indexed_by_id(table: pd.DataFrame, ids: np.ndarray) -> pd.Series | pd.DataFrame:
    places = [place for place, name in enumerate(table.columns) if names.fold(name) == "id"]
    if not places and table.index.name is None and table.shape[1] > 1:
        wanted = _spelled(pd.unique(ids))
        places = [
            place
            for place, (_, column) in enumerate(table.items())
            if column.is_unique
            and not column.isin([0, 1]).all()
            and wanted.isin(_spelled(column)).any()
        ]
    if len(places) > 1:
        raise ValueError(
            f"y's columns {names.preview(table.columns[places])} could each hold the ids; "
            "pass y.set_index(...)"
        )
    if places:
        table = table.set_index(table.columns[places[0]])
    return table.iloc[:, 0] if table.shape[1] == 1 else table


def _by_id(y: pd.Series | pd.DataFrame, ids: np.ndarray) -> np.ndarray:
    if np.array_equal(y.index, ids):  # so windows of one series can differ
        return y.to_numpy()
    if isinstance(y.index, pd.RangeIndex) and len(y) == len(ids) > len(pd.unique(ids)):
        raise ValueError(
            "y has a label for each row, but a pandas y is matched by id and windows share theirs; "
            "pass y.to_numpy() to match by position"
        )
    if not y.index.is_unique:
        y = y[~pd.DataFrame(np.column_stack([y.index, y.to_numpy(object)])).duplicated().to_numpy()]
        clashing = y.index[y.index.duplicated()]
        if len(clashing):
            raise ValueError(
                f"y gives the id {names.preview(clashing[:1])} different labels; keep one"
            )
    return y.to_numpy()[find_ids(ids, y.index, "y")]


def _spelled(ids: Any) -> pd.Index:
    """Ids as text, since 12, 12.0 and "12" name one series and "012" another."""
    index = pd.Index(ids)
    if index.dtype.kind == "f" and np.all(index % 1 == 0):
        index = index.astype(np.int64)
    return pd.Index(list(map(names.tidy, index)), dtype=object)


def find_ids(ids: np.ndarray, index: pd.Index, argument: str) -> np.ndarray:
    """Where each id stands in ``index``, which must hold them all."""
    rows, ids = pd.factorize(ids)
    if ids.dtype.kind != "i" or index.dtype.kind != "i":
        ids, index = _spelled(ids).to_numpy(), _spelled(index)
    if not index.is_unique:
        raise ValueError(
            f"{argument} repeats the id {names.preview(index[index.duplicated()][:1])}"
        )
    places = index.get_indexer(ids)
    absent = ids[places < 0]
    if len(absent):
        hint = ". To match by position, pass y.to_numpy()" if argument == "y" else ""
        if str(absent[0]).lstrip("0") in index:
            hint = ". Read them as text to keep their leading zeros"
        raise ValueError(
            f"{argument} has nothing for the id {names.preview(absent)}; it is matched by id, "
            f"and its own look like {names.preview(index[:3])}{hint}"
        )
    return places[rows]
