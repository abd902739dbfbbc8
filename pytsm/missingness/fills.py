"""The simple fills that an imputer has to beat."""

from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from pytsm.data import Panel
from pytsm.missingness.table import TableView
from pytsm.ops.filling import latest_lines

Method = Literal["mean", "median", "last", "linear"]


class NearestValues(NamedTuple):
    """For each cell, its series' nearest rows that observe its column, itself included."""

    before: np.ndarray  # int [rows, columns]; where one side has none, the other side's
    after: np.ndarray
    share: np.ndarray  # how far in time the cell lies from `before` to `after`; NaN without either

    @classmethod
    def of(cls, seen: np.ndarray, series: np.ndarray, times: np.ndarray) -> "NearestValues":
        rows = np.arange(len(seen))[:, None]
        before, after = latest_lines(seen), len(seen) - 1 - latest_lines(seen[::-1])[::-1]
        has_before = before >= np.searchsorted(series, series)[:, None]
        has_after = after < np.searchsorted(series, series, "right")[:, None]
        before = np.where(has_before, before, np.where(has_after, after, rows))
        after = np.where(has_after, after, before)
        start = times[before]
        span = times[after] - start
        share = np.divide(times[:, None] - start, span, out=np.zeros(span.shape), where=span > 0)
        share[~(has_before | has_after)] = np.nan
        return cls(before, after, share)

    def interpolate(self, values: np.ndarray) -> np.ndarray:
        start = np.take_along_axis(values, self.before, 0)
        return start + self.share * (np.take_along_axis(values, self.after, 0) - start)


def fill(X: Any, method: Method = "mean") -> Any:
    """A copy of a table or Panel with its gaps filled.

    Args:
        X: A table, an array or a Panel. A table is one series, with its rows evenly spaced.
        method: ``"mean"`` and ``"median"`` are each column's; categories take the commonest.
            ``"last"`` carries a series' last value forward. ``"linear"`` interpolates in time,
            and holds the first and last values beyond them. Where those two have no value to
            start from, they take the mean.

    Returns:
        The filled copy, of the type of ``X``.

    Example:
        >>> filled = pytsm.missingness.fill(panel, "last")
    """
    if method not in ("mean", "median", "last", "linear"):
        raise ValueError(f"method must be 'mean', 'median', 'last' or 'linear', not {method!r}")
    view = TableView(X)
    places = np.flatnonzero((view.kinds != "other") & ~view.missing.all(0))
    numeric = np.isin(places, view.numeric)
    values = np.empty((len(view.frame), len(places)))
    values[:, numeric] = view.numbers(places[numeric])
    usual = np.empty(len(places))
    usual[numeric] = (np.nanmedian if method == "median" else np.nanmean)(values[:, numeric], 0)
    classes = {}
    for at in np.flatnonzero(~numeric).tolist():
        codes, labels = pd.factorize(view.frame.iloc[:, places[at]])
        values[:, at], classes[at] = np.where(codes < 0, np.nan, codes), np.asarray(labels)
        usual[at] = np.bincount(codes[codes >= 0]).argmax()
    if method in ("last", "linear"):
        rows = np.arange(len(values))
        times = rows if view.panel is None else view.panel.elapsed()
        near = NearestValues.of(~np.isnan(values), view.series, times)
        if method == "last":
            share = np.where(near.before > rows[:, None], np.nan, 0 * near.share)
        else:
            share = np.where(numeric, near.share, near.share.round())
        values = near._replace(share=share).interpolate(values)
    values = np.where(np.isnan(values), usual, values)
    filled = view.filled(places, [(slice(None), values)], classes)
    if method == "linear" and isinstance(filled, Panel):
        return replace(filled, filled_from_future=True)
    return filled
