"""A query beside its hits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from pytsm.data import Panel, as_panel, clock, names
from pytsm.plot import style

__all__ = ["hits"]

_USUAL_VARIABLES, _MOST_VARIABLES, _MOST_HITS = 4, 24, 12


def hits(
    queries: Any,
    found: pd.DataFrame,
    history: Any,
    query: int = 0,
    variables: Sequence[str] | None = None,
    count: int = 4,
) -> Figure:
    """A column for one query and for each of its best ``count`` hits, a row for each variable.

    ``found`` is what ``Retriever.search(queries)`` returned, and ``query`` a position in
    ``queries``. ``history`` holds the hits' series, whole or in windows. The default variables are
    the four that the query observes most often.
    """
    queries, history = as_panel(queries), as_panel(history)
    if not 0 <= query < len(queries):
        raise ValueError(f"query must be a position from 0 to {len(queries) - 1}, not {query}")
    asked = queries[query]
    if variables is None:
        commonest = np.argsort(-asked.counts()[0], kind="stable")[:_USUAL_VARIABLES]
        variables = [asked.variables[place] for place in sorted(commonest)]
    variables = names.distinct(variables, "variables")
    if (places := names.positions(variables, asked.variables)).min(initial=0) < 0:
        unknown = variables[places.argmin()]
        raise ValueError(f"variables names {unknown!r}; there are {names.preview(asked.variables)}")
    if not (1 <= count <= _MOST_HITS and 1 <= len(variables) <= _MOST_VARIABLES):
        raise ValueError(f"show 1 to {_MOST_HITS} hits and 1 to {_MOST_VARIABLES} variables")

    best = found[found["query"] == query].head(count)
    own = asked.spans().iloc[0]
    columns = [("Query", own, _curves(asked, own, variables))]
    for hit in best.itertuples():
        title = f"Hit {hit.rank}, distance {hit.distance}"
        columns.append((title, hit, _curves(history, hit, variables)))

    unit, label = 1, "time from the start"
    if asked.has_datetimes:
        longest = max(times.max(initial=0) for *_, (times, _) in columns)
        name, unit = style.time_unit(longest)
        label = f"{name} from the start"
    size = 0.8 + 2.1 * len(columns), 1.25 + 1.15 * len(variables)
    figure, panes = style.grid(len(variables), len(columns), size, sharex=True, sharey="row")
    for column, (title, span, curves) in enumerate(columns):
        start = (
            f"{span.start:%Y-%m-%d %H:%M:%S}"
            if isinstance(span.start, pd.Timestamp)
            else span.start
        )
        start = f"{start:.10g}" if isinstance(start, float) else start
        panes[0, column].set_title(style.text(f"{title}\n{span.id}\nfrom {start}"), fontsize=9)
        for row, ax in enumerate(panes[:, column]):
            layers = [(columns[0][2], style.GREY if column else style.RED, 0.5 if column else 1)]
            for (times, values), color, alpha in layers + [(curves, style.BLUE, 1)] * (column > 0):
                seen = ~np.isnan(values[:, row])
                look = {"color": color, "alpha": alpha, "linewidth": 1.2, "markersize": 3}
                ax.plot(times[seen] / unit, values[seen, row], ".-", **look)
    for ax, name in zip(panes[:, 0], variables, strict=True):
        ax.set_ylabel(style.text(name), fontsize=9)
    figure.supxlabel(f"{label}; the query is grey behind each hit", fontsize=9)
    return figure


def _curves(panel: Panel, span: Any, variables: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The times from ``span.start`` to ``span.end`` in the series ``span.id``, and their values."""
    if pd.isna(span.start):
        return np.empty(0), np.empty((0, len(variables)))
    start, end = clock.as_times(pd.Series([span.start, span.end]))[0]
    panel = panel[(panel.starts <= end) & (panel.ends >= start)]
    panel = panel[panel.ids.astype(str) == str(span.id)]
    if not len(panel):
        raise ValueError(f"history lacks series {span.id!r} from {span.start} to {span.end}")
    times, firsts = np.unique(panel.times, return_index=True)  # windows share steps
    inside = (times >= start) & (times <= end)
    elapsed = (times[inside] - start) / (np.timedelta64(1, "s") if panel.has_datetimes else 1)
    return elapsed, panel.select(variables).values[firsts[inside]]
