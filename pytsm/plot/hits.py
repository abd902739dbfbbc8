"""A query beside its hits."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from pytsm.data import Panel, PanelStream, as_panel, clock, moments, names
from pytsm.data.aliases import SeriesData
from pytsm.plot import style
from pytsm.search import Metric

__all__ = ["hits"]

_USUAL_VARIABLES, _MOST_VARIABLES, _MOST_HITS = 4, 24, 12


class _Curves(NamedTuple):
    times: np.ndarray  # [steps] since the start; seconds for datetimes
    values: np.ndarray  # [steps, variables]


def hits(
    queries: SeriesData,
    found: pd.DataFrame,
    history: SeriesData | PanelStream,
    query: int = 0,
    variables: Sequence[str] | None = None,
    count: int = 4,
    metric: Metric = "euclidean",
) -> Figure:
    """Draws one query beside its best hits, with a row of panes for each variable.

    Args:
        queries: What was searched for.
        found: The table that ``pytsm.find`` or ``Retriever.search`` returned.
        history: The hits' series: whole, in windows or as a stream.
        query: The position in ``queries`` of the one to draw.
        variables: By default the four that the query observes most often.
        count: The most hits to draw.
        metric: With ``"shape"``, each curve is z-normalised, as it was for the search.

    Returns:
        The figure.

    Example:
        >>> pytsm.plot.hits(queries, pytsm.find(queries, panel), panel).savefig("hits.png")
    """
    source = history if isinstance(history, PanelStream) else as_panel(history)
    has_all_variables = np.shape(cast(np.ndarray, queries))[-1] == len(source.variables)
    unnamed = not isinstance(queries, Panel) and has_all_variables
    queries = as_panel(queries, source.variables if unnamed else None)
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

    best, own = found[found["query"] == query].head(count), asked.spans()
    parts = source.parts(0) if isinstance(source, PanelStream) else [source]
    curves = _curves([asked], own, variables) + _curves(parts, best, variables)
    if metric == "shape":
        curves = [_Curves(times, _z_normalised(values)) for times, values in curves]
    headings = [
        "Query",
        *(f"Hit {hit.rank}, distance {hit.distance:.4g}" for hit in best.itertuples()),
    ]
    spans = [*own.itertuples(), *best.itertuples()]
    titles = [
        f"{heading}\n{span.id}\nfrom {_time_text(span.start)}"
        for heading, span in zip(headings, spans, strict=True)
    ]
    return _draw(titles, curves, variables, asked.has_datetimes)


def _draw(
    titles: list[str], curves: list[_Curves], variables: Sequence[str], has_datetimes: bool
) -> Figure:
    """The first of ``curves`` is the query's."""
    name, unit = "time", 1
    if has_datetimes:
        name, unit = style.time_unit(max(times.max(initial=0) for times, _ in curves))
    size = 0.8 + 2.1 * len(curves), 1.25 + 1.15 * len(variables)
    figure, panes = style.grid(len(variables), len(curves), size, sharex=True, sharey="row")
    for column, (title, own) in enumerate(zip(titles, curves, strict=True)):
        panes[0, column].set_title(style.text(title), fontsize=9)
        layers = (
            [(curves[0], style.GREY, 0.5), (own, style.BLUE, 1)]
            if column
            else [(own, style.RED, 1)]
        )
        for row, ax in enumerate(panes[:, column]):
            for (times, values), color, alpha in layers:
                seen = ~np.isnan(values[:, row])
                look = {"color": color, "alpha": alpha, "linewidth": 1.2, "markersize": 3}
                ax.plot(times[seen] / unit, values[seen, row], ".-", **look)
    for ax, variable in zip(panes[:, 0], variables, strict=True):
        ax.set_ylabel(style.text(variable), fontsize=9)
    figure.supxlabel(f"{name} from the start; the query is grey behind each hit", fontsize=9)
    return figure


def _time_text(time: object) -> str:
    if isinstance(time, pd.Timestamp):
        return f"{time:%Y-%m-%d %H:%M:%S}"
    return f"{time:.10g}" if isinstance(time, float) else str(time)


def _z_normalised(values: np.ndarray) -> np.ndarray:
    table = pd.DataFrame(values, dtype=float)
    return ((table - table.mean()) / table.std(ddof=0).replace(0, 1)).to_numpy()


def _curves(parts: Iterable[Panel], spans: pd.DataFrame, variables: Sequence[str]) -> list[_Curves]:
    """The steps from each span's ``start`` to its ``end`` in the series with its ``id``."""
    starts, ends = (clock.as_times(spans[name])[0] for name in ("start", "end"))
    pieces: list[list[Panel]] = [[] for _ in range(len(spans))]
    for panel in parts:
        for own, id, start, end in zip(pieces, spans["id"], starts, ends, strict=True):
            rows = panel[(panel.starts <= end) & (panel.ends >= start)]
            rows = rows[rows.ids.astype(str) == str(id)]
            if len(rows):
                own.append(_between(rows, start, end).compact().select(variables))

    curves = []
    for own, span, start in zip(pieces, spans.itertuples(), starts, strict=True):
        if pd.isna(start):  # a row without steps
            curves.append(_Curves(np.empty(0), np.empty((0, len(variables)))))
            continue
        if not own:
            raise ValueError(f"history lacks series {span.id!r} from {span.start} to {span.end}")
        # Windows share steps.
        times, firsts = np.unique(np.concatenate([rows.times for rows in own]), return_index=True)
        elapsed = (times - start) / (np.timedelta64(1, "s") if own[0].has_datetimes else 1)
        curves.append(_Curves(elapsed, np.concatenate([rows.values for rows in own])[firsts]))
    return curves


def _between(rows: Panel, start: np.generic, end: np.generic) -> Panel:
    ticks, _, firsts, _ = rows.storage
    limits = clock.ticks(np.array([start, end]))
    begun, ended = (moments.count_until(ticks, firsts, rows.lengths, limit) for limit in limits)
    skips = begun - ((begun > 0) & (ticks[firsts + begun - 1] == limits[0]))
    return rows.cut(np.arange(len(rows)), skips, ended - skips)
