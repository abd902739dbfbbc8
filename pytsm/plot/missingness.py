"""Where a panel's gaps are, and whether they say something of the label."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from pytsm.data import Panel, as_panel, match_labels
from pytsm.data.aliases import PerRow, SeriesData
from pytsm.plot import style

__all__ = ["missingness"]

TIME_BINS = 48
MAX_STEPS = 2_000_000  # a larger panel is drawn from a sample of its rows


def missingness(panel: SeriesData, y: PerRow | None = None, max_variables: int = 40) -> Figure:
    """Draws when each variable is measured, and at what share of a row's steps it is missing.

    Args:
        panel: A Panel, or an [N, T, D] array with NaN where a value is missing.
        y: Labels. The missing rates are then drawn class by class: where they differ, the gaps
            are informative.
        max_variables: How many of the most often measured variables to show.

    Returns:
        The figure.

    Example:
        >>> pytsm.plot.missingness(panel, died).savefig("gaps.png")
    """
    panel = as_panel(panel)
    labels = None if y is None else match_labels(panel, y)
    if labels is not None and (labels.ndim != 1 or len(np.unique(labels)) > 20):
        raise ValueError("y must be one column of at most 20 classes")
    if max_variables < 1:
        raise ValueError(f"max_variables must be at least 1, not {max_variables}")
    rows = np.flatnonzero(panel.lengths)
    if not len(rows):
        raise ValueError("panel has no steps to draw")
    if (steps := panel.lengths.sum()) > MAX_STEPS:
        rows = np.random.default_rng(0).permutation(rows)[: len(rows) * MAX_STEPS // steps + 1]
    panel, width = panel[rows], len(panel.variables)
    order = np.argsort([-len(values) for values in panel.observed()], kind="stable")
    panel = panel.select([panel.variables[column] for column in order[:max_variables]])

    shown = len(panel.variables)
    figure, [[timeline, rates]] = style.grid(
        1, 2, (10, 2.4 + 0.2 * max(shown, 6)), sharey=True, width_ratios=[3, 2]
    )
    _draw_timeline(timeline, panel)
    _draw_rates(rates, panel, None if labels is None else labels[rows])
    timeline.set_yticks(range(shown), map(style.text, panel.variables))
    if shown < width:
        timeline.set_ylabel(f"the {shown} most observed of {width:,} variables")
    return figure


def _draw_timeline(ax: Axes, panel: Panel) -> None:
    elapsed = panel.elapsed()
    span = elapsed.max() or 1.0
    count = min(TIME_BINS, len(np.unique(elapsed)))
    bins = np.minimum(elapsed / span * count, count - 1).astype(np.int64)
    rows = np.repeat(np.arange(len(panel)), panel.lengths)
    measured = np.zeros((len(panel), count, len(panel.variables)), bool)
    steps, columns = np.nonzero(~np.isnan(panel.values))
    measured[rows[steps], bins[steps], columns] = True
    last_bins = bins[np.cumsum(panel.lengths) - 1]
    running = np.bincount(last_bins, minlength=count)[::-1].cumsum()[::-1]

    unit, length = "time", 1
    if panel.has_datetimes:
        unit, length = style.time_unit(span)
    image = ax.imshow(
        measured.sum(axis=0).T / running,
        style.SEQUENTIAL,
        vmin=0,
        vmax=1,
        aspect="auto",
        interpolation="nearest",
        extent=(0, span / length, len(panel.variables) - 0.5, -0.5),
    )
    ax.set(title="When it is measured", xlabel=f"{unit} since the first step")
    label = "share of the series still running"
    ax.figure.colorbar(
        image,
        ax=ax,
        format=PercentFormatter(1),
        label=label,
        location="bottom",
        aspect=45,
        pad=0.02,
    )


def _draw_rates(ax: Axes, panel: Panel, labels: np.ndarray | None) -> None:
    missing = 1 - panel.counts() / panel.lengths[:, None]
    classes, members = np.unique(
        np.zeros(len(panel)) if labels is None else labels, return_inverse=True
    )
    means = np.array([missing[members == place].mean(axis=0) for place in range(len(classes))])
    places = np.arange(len(panel.variables))
    ax.hlines(places, 0, 1, color=style.GREY, linewidth=0.5, alpha=0.3)
    ax.hlines(places, means.min(axis=0), means.max(axis=0), color=style.GREY)
    dots = [
        ax.plot(mean, places, "osD"[place // len(style.COLORS)], markersize=5, clip_on=False)[0]
        for place, mean in enumerate(means)
    ]
    ax.set(title="How often it is missing", xlabel="share of a series' steps", xlim=(0, 1))
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    if labels is not None:
        sizes = np.bincount(members)
        names = [f"{style.text(name)} (n = {n:,})" for name, n in zip(classes, sizes, strict=True)]
        ax.figure.legend(dots, names, title="label", loc="outside right upper", frameon=False)
