"""HiTANet's attention over one history."""

import textwrap
from typing import TYPE_CHECKING, Any

import matplotlib.dates
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pytsm.plot import style

if TYPE_CHECKING:
    from pytsm.estimators.hitanet import HiTANetClassifier

__all__ = ["attention"]


def attention(
    model: "HiTANetClassifier", X: Any, row: int = 0, top: int = 3, ax: Axes | None = None
) -> Figure:
    """The weights of ``model.attention_weights`` over time, for one ``row`` of ``X``.

    For Visits, the ``top`` heaviest are numbered and listed with their codes.
    """
    visits = model.attention_weights(X[[row]])
    if visits.empty:
        raise ValueError(f"row {row} of X has no visits to draw")
    times, label = visits["time"], "Time"
    if times.dtype.kind == "m":
        times, label = times / pd.Timedelta("1h"), "Time (hours)"

    figure, ax = style.axes(ax, (8, 4))
    ax.vlines(times, 0, visits["fused"], color=style.BLUE, linewidth=1.5)
    ax.plot(times, visits["fused"], "o", color=style.BLUE, markersize=5, label="fused", zorder=3)
    for kind, marker, color in (("local", "^", style.GREEN), ("global", "s", style.RED)):
        ax.plot(
            times, visits[kind], marker, color=color, fillstyle="none", markersize=4, label=kind
        )
    for rank, place in enumerate(visits["fused"].nlargest(top * ("codes" in visits)).index, 1):
        point = times[place], visits["fused"][place]
        ax.annotate(str(rank), point, (5, 3), textcoords="offset points", fontweight="bold")
        codes = textwrap.shorten(visits["codes"][place], 60, placeholder=" ...") or "no codes"
        ax.plot([], [], " ", label=style.text(textwrap.fill(f"{rank}: {codes}", 24)))
    if times.dtype.kind == "M":
        locator = matplotlib.dates.AutoDateLocator(tz=times.dt.tz)
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(matplotlib.dates.ConciseDateFormatter(locator, times.dt.tz))
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
    ax.set(xlabel=label, ylabel="Attention weight", ylim=(0, None))
    name = f"id {style.text(X.ids[row])}" if hasattr(X, "ids") else f"row {row}"
    ax.set_title(f"Attention over the visits of {name}")
    return figure
