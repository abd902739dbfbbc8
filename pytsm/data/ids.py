"""Finds series by their ids, however those are spelled."""

from typing import Any

import numpy as np
import pandas as pd

from pytsm.data import names


def spelled(ids: Any) -> pd.Index:
    """Ids as text, since 12, 12.0 and "12" name one series and "012" another."""
    index = pd.Index(ids)
    if index.dtype.kind == "f" and np.all(index % 1 == 0):
        index = index.astype(np.int64)
    return pd.Index(list(map(names.tidy, index)), dtype=object)


def places_of_ids(ids: np.ndarray, index: pd.Index, argument: str = "the data") -> np.ndarray:
    """Where each id stands in ``index``, or -1."""
    if ids.dtype.kind != "i" or index.dtype.kind != "i":
        ids, index = spelled(ids).to_numpy(), spelled(index)
    if not index.is_unique:
        raise ValueError(
            f"{argument} repeats the id {names.preview(index[index.duplicated()][:1])}"
        )
    return index.get_indexer(ids)


def find_ids(ids: np.ndarray, index: pd.Index, argument: str, hint: str = "") -> np.ndarray:
    """Where each id stands in ``index``, which must hold them all. ``hint`` ends the error."""
    rows, ids = pd.factorize(ids)
    places = places_of_ids(ids, index, argument)
    absent = ids[places < 0]
    if len(absent):
        if str(absent[0]).lstrip("0") in spelled(index):
            hint = ". Read them as text to keep their leading zeros"
        raise ValueError(
            f"{argument} has nothing for the id {names.preview(absent)}; it is matched by id, "
            f"and its own look like {names.preview(index[:3])}{hint}"
        )
    return places[rows]
