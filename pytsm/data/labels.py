"""Matches labels to the rows of a Panel or Visits."""

from typing import Any

import numpy as np
import pandas as pd

from pytsm.data import arrays, names
from pytsm.data.sequences import Sequences


def match_labels(data: Sequences, y: Any) -> np.ndarray:
    """The labels of ``data``'s rows, [N] or [N, labels]. Windows take their series' label.

    A plain ``y`` is positional. A pandas Series is matched by its index. A table is matched by
    its column ``id`` or else its index, and its other columns are the labels.
    """
    if hasattr(y, "to_pandas"):  # Polars and Arrow: a lone column has no ids, so it is plain
        y = y.to_pandas()
        y = y.to_numpy() if y.ndim == 1 else y
    if isinstance(y, pd.DataFrame):
        y = _indexed_by_id(y)
    if isinstance(y, pd.Series | pd.DataFrame):
        labels = y.iloc[find_ids(data.ids, y.index, "y")].to_numpy()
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


def _indexed_by_id(table: pd.DataFrame) -> pd.Series | pd.DataFrame:
    (place,) = names.positions(["id"], list(map(str, table.columns)))
    if place >= 0:
        table = table.set_index(table.columns[place])
    return table.iloc[:, 0] if table.shape[1] == 1 else table


def find_ids(ids: np.ndarray, index: pd.Index, argument: str) -> np.ndarray:
    """Where each id stands in ``index``."""
    places = index.get_indexer(ids)
    if np.any(places < 0):
        raise ValueError(f"{argument} has nothing for the id {names.preview(ids[places < 0])}")
    return places
