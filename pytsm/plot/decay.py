"""The decay curves that GRU-D has learned."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pytsm.data import names
from pytsm.plot import style

if TYPE_CHECKING:
    from pytsm.estimators.grud import GRUDClassifier

__all__ = ["decay"]


def decay(
    model: "GRUDClassifier", variables: Sequence[str] | None = None, ax: Axes | None = None
) -> Figure:
    """Draws how fast GRU-D lets each variable's last value fade while it is not measured.

    Args:
        model: A fitted model with a GRU-D encoder.
        variables: Those to draw in colour; by default the six that fade fastest.
        ax: Where to draw; by default in a new figure.

    Returns:
        The figure.

    Example:
        >>> pytsm.plot.decay(model).savefig("decay.png")
    """
    curves = model.decay_curves().dropna(axis=1)
    if variables is None:
        chosen = curves.mean().nsmallest(6).index
    else:
        places = names.positions(names.distinct(variables, "variables"), list(curves.columns))
        if (places < 0).any():
            raise ValueError(f"variables must be among {names.preview(curves.columns)}")
        chosen = curves.columns[places]
    gaps, label = curves.index.to_numpy(), "Time since the variable was measured"
    if model.scaling_.has_datetimes:
        unit, seconds = style.time_unit(gaps[-1])
        gaps, label = gaps / seconds, f"{label} ({unit})"

    figure, ax = style.axes(ax)
    rest = ax.plot(gaps, curves.drop(columns=chosen), color=style.GREY, alpha=0.4, linewidth=0.8)
    lines = ax.plot(gaps, curves[chosen], linewidth=2)
    labels = [*map(style.text, chosen), f"{len(rest)} others"][: len(lines) + bool(rest)]
    ax.legend(
        [*lines, *rest[:1]], labels, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False
    )
    ax.set(xlabel=label, ylabel="Share of the last value kept", xlim=(0, gaps[-1]), ylim=(0, 1.02))
    ax.set_title("Learned decay of each variable")
    return figure
