"""HiTANet's attention over one history."""

import textwrap
from typing import TYPE_CHECKING

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pytsm.data.aliases import SeriesData
from pytsm.plot import style

if TYPE_CHECKING:
    from pytsm.estimators.hitanet import HiTANetClassifier

__all__ = ["attention"]


def attention(
    model: "HiTANetClassifier", X: SeriesData, row: int = 0, top: int = 3, ax: Axes | None = None
) -> Figure:
    """Draws how much HiTANet attends to each visit of one row.

    Args:
        model: A fitted HiTANetClassifier.
        X: Rows like those that ``fit`` took.
        row: The position in ``X`` of the row to draw.
        top: For Visits, this many of the heaviest are numbered and listed with their codes.
        ax: Where to draw; by default in a new figure.

    Returns:
        The figure.

    Example:
        >>> pytsm.plot.attention(model, visits, row=3).savefig("visits.png")
    """
    visits = model.attention_weights(X[[row]])
    if visits.empty:
        raise ValueError(f"row {row} of X has no visits to draw")
    figure, ax = style.axes(ax, (8, 4))
    times = style.time_axis(ax, visits["time"])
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
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
    ax.set(ylabel="Attention weight", ylim=(0, None))
    name = f"id {style.text(X.ids[row])}" if hasattr(X, "ids") else f"row {row}"
    ax.set_title(f"Attention over the visits of {name}")
    return figure
