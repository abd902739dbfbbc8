"""Which measurements raised or lowered one prediction."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pytsm.data.aliases import SeriesData
from pytsm.plot import style

if TYPE_CHECKING:
    from pytsm.estimators.ensemble import Ensemble

__all__ = ["explanation"]

_LONGEST_NAME = 34


def explanation(
    model: "Ensemble", X: SeriesData, row: int = 0, target: object = None, max_variables: int = 10
) -> Figure:
    """Draws which variables and measurements raised or lowered one row's prediction.

    The bars give each variable's total importance. Beside them stand its measurements over time,
    larger the more they mattered, with the value of the one that mattered most.

    Args:
        model: A fitted Classifier, Regressor, GRUDClassifier or HiTANetClassifier.
        X: Rows like those that ``fit`` took.
        row: The position in ``X`` of the row to draw.
        target: The class, label or target, as in ``model.explain``.
        max_variables: How many of the most important variables to show.

    Returns:
        The figure.

    Example:
        >>> pytsm.plot.explanation(model, new, row=risk.argmax()).savefig("why.png")
    """
    from pytsm.estimators.ensemble import Ensemble
    from pytsm.tasks.classification import Classes, Labels

    if not isinstance(model, Ensemble):
        raise TypeError(f"{type(model).__name__} has no such picture; see plot.series_map")
    if max_variables < 1:
        raise ValueError(f"max_variables must be at least 1, not {max_variables}")
    table = Ensemble.explain(model, X[[row]], target)  # by measurement, for HiTANet too
    totals = table.groupby("variable", observed=True)["importance"].sum()
    totals = totals[totals.abs().nlargest(max_variables).index]

    size = 9, 1.3 + 0.3 * max(len(totals), 3)
    figure, ((bars, timeline),) = style.grid(1, 2, size, sharey=True, width_ratios=(2, 3))
    places = np.arange(len(totals))
    bars.barh(places, totals, 0.6, color=_colors(totals))
    bars.axvline(0, color=style.GREY, linewidth=0.8)
    bars.set_yticks(places, [_shortened(name) for name in totals.index])
    bars.set_ylim(max(len(totals), 1) - 0.4, -0.8)
    unit = "log-odds" if isinstance(model.task_, Classes | Labels) else "prediction"
    bars.set_xlabel(f"Added to the {unit}")
    shown = table.assign(place=totals.index.get_indexer(table["variable"])).query("place >= 0")
    _draw_measurements(timeline, shown)
    name = f"id {X.ids[row]}" if hasattr(X, "ids") else f"row {row}"
    kind = "class " if isinstance(model.task_, Classes) else ""
    explained = "".join(f" of {kind}{value}" for value in table["target"][:1])
    title = f"What raised (orange) and lowered (blue) the prediction{explained} for {name}"
    figure.suptitle(style.text(title), size=11)
    return figure


def _draw_measurements(ax: Axes, table: pd.DataFrame) -> None:
    timed = table[table["time"].notna()]
    times = style.time_axis(ax, timed["time"])
    sizes = timed["importance"].abs()
    area = 4 + 110 * sizes / max(sizes.max(), 1e-12)
    colors = _colors(timed["importance"])
    ax.scatter(times, timed["place"], area, colors, alpha=0.7, linewidths=0)
    ax.tick_params(left=False)
    for line in sizes.groupby(timed["place"]).idxmax():
        point, value = (times[line], timed["place"][line]), timed["value"][line]
        ax.annotate(f"{value:.4g}", point, (0, 6), textcoords="offset points", size=7, ha="center")
    for line in table[~table["place"].isin(timed["place"])].itertuples():
        text = "not measured" if np.isnan(line.value) else f"{line.value:.4g}"
        ax.text(0.02, line.place, text, transform=ax.get_yaxis_transform(), size=8, va="center")


def _colors(importance: pd.Series) -> list[str]:
    return [style.RED if value > 0 else style.BLUE for value in importance]


def _shortened(name: str) -> str:
    return style.text(name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…")
