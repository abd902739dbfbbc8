"""The look that all pictures share. It is set on each figure, never in ``rcParams``."""

import io
from typing import Any, cast

import matplotlib.dates
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay apart under colour blindness.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
BLUE, RED, GREEN = COLORS[:3]
GREY = "#8A8F98"
SEQUENTIAL = "Blues"
DIVERGING = "RdBu_r"


class Picture(Figure):
    """A notebook shows it even though pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        png = io.BytesIO()
        self.savefig(png, format="png")
        return png.getvalue()


def grid(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (7, 4), **options: Any
) -> tuple[Figure, Any]:
    """A new figure and its [rows, columns] array of axes; ``options`` go to ``subplots``."""
    figure = Picture(figsize=size, dpi=120, layout="constrained")
    panes = figure.subplots(rows, columns, squeeze=False, **options)
    for ax in panes.flat:
        ax.set_prop_cycle(color=COLORS)
        ax.spines[["top", "right"]].set_visible(False)
        ax.spines[["left", "bottom"]].set_color(GREY)
        ax.tick_params(color=GREY, labelsize=9)
    return figure, panes


def axes(ax: Axes | None = None, size: tuple[float, float] = (7, 4)) -> tuple[Figure, Axes]:
    """The caller's axes with their figure, or new ones."""
    if ax is not None:
        return cast(Figure, ax.figure.figure), ax
    figure, panes = grid(size=size)
    return figure, panes[0, 0]


def time_unit(seconds: float) -> tuple[str, int]:
    """The name and the seconds of the largest unit that fits three times into an axis this long."""
    units = ("days", 86_400), ("hours", 3600), ("minutes", 60)
    return next((unit for unit in units if seconds >= 3 * unit[1]), ("seconds", 1))


def time_axis(ax: Axes, times: pd.Series) -> pd.Series:
    """Labels the horizontal axis for these times, and returns them in the form to draw."""
    ax.set_xlabel("Time")
    if times.dtype.kind == "M":
        locator = matplotlib.dates.AutoDateLocator(tz=times.dt.tz)
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(matplotlib.dates.ConciseDateFormatter(locator, times.dt.tz))
    if times.dtype.kind != "m":
        return times
    seconds = times.dt.total_seconds()
    unit, length = time_unit(seconds.abs().max())
    ax.set_xlabel(f"Time ({unit})")
    return seconds / length


def text(label: object) -> str:
    """A user's name or code as a label: matplotlib would read ``$`` as the start of a formula."""
    return str(label).replace("$", r"\$")
