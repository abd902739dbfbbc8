"""Pictures of what an imputer put in the gaps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pytsm.data import Panel, clock
from pytsm.missingness.scoring import aligned
from pytsm.missingness.table import TableView
from pytsm.plot import style

__all__ = ["imputations"]

_MOST_PANES = 6


def imputations(
    X: Any,
    filled: Any,
    *,
    truth: Any = None,
    draws: Sequence[Any] = (),
    row: int = 0,
    columns: Sequence[str | int] | None = None,
) -> Figure:
    """Draws what an imputer put in the gaps: along one series, or as histograms of a table.

    Args:
        X: The Panel or table with its gaps.
        filled: The same data after imputation.
        truth: The data before cells were hidden from it.
        draws: From ``GAINImputer.sample``. A series shows the middle 80% of them as a band.
        row: For a Panel, the position of the series to show.
        columns: By default, the six numeric ones with gaps that are observed most often.

    Returns:
        A matplotlib figure with a pane for each column.

    Example:
        >>> pytsm.plot.imputations(panel, filled, row=0).savefig("fills.png")
    """
    others = {"filled": filled} | ({} if truth is None else {"truth": truth})
    others |= {f"draws[{i}]": draw for i, draw in enumerate(draws)}
    view = TableView(X)
    rows = np.ones(len(view.frame), bool)
    if view.panel is not None:
        rows = view.series == np.arange(len(view.panel))[row]
    missing = view.missing[rows]
    if columns is None:
        gappy = view.numeric[missing[:, view.numeric].any(0)]
        places = gappy[np.argsort(missing[:, gappy].sum(0), kind="stable")[:_MOST_PANES]]
    else:
        places = view.places(columns, "columns")
    if not len(places):
        raise ValueError("X has no gaps in numeric columns to show; name some with columns=")
    values = {"X": view.numbers(places)[rows]}
    for name, data in others.items():
        other = TableView(data, name)
        values[name] = other.numbers(aligned(view, other)[places])[rows]

    across = min(len(places), 3 if view.panel is None and len(places) != 4 else 2)
    down = -(-len(places) // across)
    figure, panes = style.grid(down, across, (9, 0.6 + 1.9 * down))
    for at, ax in enumerate(panes.flat):
        if at >= len(places):
            ax.set_visible(False)
            continue
        given, fills, *rest = (table[:, at] for table in values.values())
        hidden = np.where(np.isnan(given), rest.pop(0), np.nan) if truth is not None else None
        if view.panel is None:
            _histograms(ax, given, fills, hidden, rest)
        else:
            _series(ax, view.panel[row], given, fills, hidden, rest)
        ax.set_title(style.text(view.names[places[at]]), loc="left", fontsize=10)
    if view.panel is None:
        figure.supylabel("share of cells", fontsize=10)
    else:
        figure.supxlabel("time", fontsize=10)
    entries: dict[str, Any] = {}
    for ax in panes.flat:
        handles, labels = ax.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    labels, handles = list(entries), list(entries.values())
    figure.legend(handles, labels, loc="outside upper center", ncols=4, frameon=False)
    return figure


def _series(
    ax: Axes,
    series: Panel,
    given: np.ndarray,
    fills: np.ndarray,
    hidden: np.ndarray | None,
    draws: list[np.ndarray],
) -> None:
    times = series.times
    if times.dtype.kind == "M":
        times = clock.with_zone(times, series.timezone)
        ax.tick_params(axis="x", labelrotation=20)
    elif times.dtype.kind == "m":
        times = series.elapsed()
    if draws:
        low, high = np.quantile(draws, [0.1, 0.9], axis=0)
        ax.fill_between(times, low, high, color=style.BLUE, alpha=0.2, lw=0, label="80% of draws")
    ax.plot(times, fills, color=style.BLUE, lw=1.2, label="filled")
    ax.plot(times, given, ".", color="black", ms=5, label="observed")
    if hidden is not None:
        ax.plot(times, hidden, "x", color=style.RED, ms=5, label="hidden")


def _histograms(
    ax: Axes,
    given: np.ndarray,
    fills: np.ndarray,
    hidden: np.ndarray | None,
    draws: list[np.ndarray],
) -> None:
    gaps = np.isnan(given)
    parts = [("observed", given, style.GREY), ("filled", fills[gaps], style.BLUE)]
    if draws:
        parts.append(("drawn", np.concatenate([draw[gaps] for draw in draws]), style.GREEN))
    if hidden is not None:
        parts.append(("hidden", hidden, style.RED))
    known = np.unique(given[~gaps])
    bars = int(np.clip(1.5 * gaps.sum() ** 0.5, 6, 30))
    edges = np.histogram_bin_edges(known, bars)
    if 1 < len(known) <= bars:  # one bar for each value
        middles = (known[1:] + known[:-1]) / 2
        edges = np.r_[2 * known[0] - middles[0], middles, 2 * known[-1] - middles[-1]]
    for label, values, color in parts:
        if len(values := values[~np.isnan(values)].clip(edges[0], edges[-1])):
            shares = np.histogram(values, edges)[0] / len(values)
            solid = label == "observed"
            ax.stairs(
                shares, edges, fill=solid, color=color, alpha=0.4 if solid else 1, label=label
            )
