"""Heat maps of which variables, at which times, make each cluster."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from pytsm.data.aliases import SeriesData
from pytsm.plot import style
from pytsm.tasks.classification import Classes

if TYPE_CHECKING:
    from pytsm.estimators.camelot import CAMELOTClassifier
    from pytsm.estimators.camelot.maps import Method

__all__ = ["cluster_maps", "series_map"]

_COLUMNS = 6


def cluster_maps(
    model: "CAMELOTClassifier",
    X: SeriesData,
    method: "Method" = "gradients",
    max_variables: int = 16,
) -> Figure:
    """Draws a heat map of what defines each cluster.

    Each pane is scaled to its own largest importance. An arrow marks a leading cell whose usual
    value lies above or below that of all clusters.

    Args:
        model: A fitted ``CAMELOTClassifier``.
        X: The rows to average over. Each cluster that has members among them gets a pane.
        method: As for ``model.explain``.
        max_variables: How many of the most important variables to show.

    Returns:
        A matplotlib figure.

    Example:
        >>> pytsm.plot.cluster_maps(model, panel).savefig("clusters.png")
    """
    maps = model.cluster_maps(X, method)
    if maps.empty:
        raise ValueError("X has no series to draw")
    clusters, shares = np.unique(model.predict_cluster(X), return_counts=True)
    columns = min(len(clusters), _COLUMNS)
    rows = -(-len(clusters) // columns)
    importance, values = (_by_cell(maps, name, len(clusters)) for name in ("importance", "value"))
    importance = importance / np.abs(importance).max((1, 2), keepdims=True).clip(1e-12)
    shown = _leading(importance, max_variables)
    weights = np.isfinite(values) * shares[:, None, None]
    usual = (np.nan_to_num(values) * weights).sum(0) / weights.sum(0).clip(1)

    assert isinstance(model.task_, Classes)
    event = 1 if model.task_.positive is None else model.task_.positive
    size = 2.2 + 1.9 * columns, rows * (1.4 + 0.2 * len(shown))
    figure, panes = style.grid(rows, columns, size, sharey=True)
    for place, (ax, cluster) in enumerate(zip(panes.flat, clusters, strict=False)):
        cells = importance[place][:, shown]
        image = _draw(ax, maps, cells, shown, 1.0)
        excess = (values[place] - usual)[:, shown]
        for marker, side in (("^", excess > 0), ("v", excess < 0)):
            steps, variables = np.nonzero(side & (cells > 0.4))
            ax.scatter(steps + 0.5, variables + 0.5, 14, "white", marker=marker, linewidths=0)
        rates = model.cluster_proba_[cluster]
        label = event if len(rates) == 2 else rates.argmax()
        outcome = f"P({style.text(model.classes_[label])}) = {rates[label]:.2f}"
        ax.set_title(f"Cluster {cluster}: {shares[place] / shares.sum():.0%}\n{outcome}", size=10)
    for ax in panes.flat[len(clusters) :]:
        ax.set_visible(False)
    label = "importance, of the pane's largest\n▲ high value, ▼ low value"
    figure.colorbar(image, ax=panes, label=label, pad=0.01, aspect=30)
    return figure


def series_map(
    model: "CAMELOTClassifier",
    X: SeriesData,
    row: int = 0,
    method: "Method" = "gradients",
    max_variables: int = 16,
    ax: Axes | None = None,
    target: object = None,
) -> Figure:
    """Draws a heat map of what draws one row to its cluster, and what draws it away.

    Args:
        model: A fitted ``CAMELOTClassifier``.
        X: Rows like those that ``fit`` took.
        row: The position of the row in ``X``.
        method: As for ``model.explain``.
        max_variables: How many of the most important variables to show.
        ax: The matplotlib axes to draw on. By default a new figure is made.
        target: A class, to show the effects on its log-odds instead.

    Returns:
        The matplotlib figure.

    Example:
        >>> pytsm.plot.series_map(model, panel, row=0).savefig("series.png")
    """
    series = X[[row]]
    table = model.explain(series, method, target)
    importance = _by_cell(table, "importance", 1)
    shown = _leading(importance, max_variables)
    figure, ax = style.axes(ax, (6, 1.2 + 0.22 * len(shown)))
    image = _draw(ax, table, importance[0][:, shown], shown, np.abs(importance).max() or 1.0)
    name = table["id"].iloc[0] if hasattr(X, "ids") else row
    ax.set_title(f"Series {style.text(name)}: cluster {table['cluster'].iloc[0]}", size=10)
    figure.colorbar(image, ax=ax, label="importance")
    return figure


def _by_cell(table: pd.DataFrame, column: str, maps: int) -> np.ndarray:
    return table[column].to_numpy().reshape(maps, -1, len(table["variable"].cat.categories))


def _leading(importance: np.ndarray, count: int) -> np.ndarray:
    """The variables that matter most to any one of the maps [maps, steps, variables]."""
    if count < 1:
        raise ValueError(f"max_variables must be at least 1, not {count}")
    return np.argsort(-np.abs(importance).sum(1).max(0), kind="stable")[:count]


def _draw(
    ax: Axes, table: pd.DataFrame, cells: np.ndarray, shown: np.ndarray, limit: float
) -> AxesImage:
    steps = len(cells)
    image = ax.imshow(
        cells.T,
        cmap=style.DIVERGING,
        vmin=-limit,
        vmax=limit,
        aspect="auto",
        interpolation="nearest",
        extent=(0, steps, len(shown), 0),
    )
    names = table["variable"].cat.categories[shown]
    ax.set_yticks(np.arange(len(shown)) + 0.5, [style.text(name) for name in names])
    times, label = pd.Index(table["time"].unique()), "time since start"
    if isinstance(times, pd.TimedeltaIndex):
        unit, seconds = style.time_unit(times[-1].total_seconds())
        times, label = times / pd.Timedelta(seconds=seconds), f"{unit} since start"
    ticks = np.arange(0, steps, -(-steps // 4))
    ax.set_xticks(ticks, [f"{time:.4g}" for time in times[ticks]])
    ax.set_xlabel(label, size=9)
    return image
