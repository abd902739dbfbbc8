"""Puts series that lie at different levels on one scale."""

import numpy as np
import pandas as pd

from pytsm.data import Panel
from pytsm.data.ids import find_ids


def scale_by_series(data: Panel, like: Panel | None = None) -> Panel:
    """Gives each variable a mean of 0 and a standard deviation of 1 within each series.

    A search then finds like events in sensors that have different offsets and gains. Unlike
    ``metric="shape"``, it still tells a large event from a small one. A constant becomes 0.

    Args:
        data: Whole series, or any rows if ``like`` is given.
        like: The whole series whose means and deviations are used, matched by id.

    Returns:
        A scaled copy of ``data``.

    Example:
        >>> hits = pytsm.find(scale_by_series(queries, like=panel), scale_by_series(panel))
    """
    series = data if like is None else like.select(data.variables)
    if len(np.unique(series.groups)) < len(series) or not (series.whole or like is not None):
        raise ValueError("scale whole series before you cut them, or give those as like=")
    table = pd.DataFrame(series.values, dtype=float)
    grouped = table.groupby(np.repeat(np.arange(len(series)), series.lengths))
    means, spreads = (
        frame.reindex(range(len(series))).to_numpy() for frame in (grouped.mean(), grouped.std(0))
    )
    owners = np.repeat(find_ids(data.ids, pd.Index(series.ids), "like"), data.lengths)
    return data.with_values(
        (data.values - means[owners]) / np.where(spreads > 0, spreads, 1)[owners]
    )
