"""The regular grid on which CAMELOT sees irregular series."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from pytsm.data import Panel, clock, names
from pytsm.modelfile import storable
from pytsm.training.pasts import Pasts, longest_of_each_past

MAX_STEPS = 10_000
_USUAL_STEPS = 12  # that nine series in ten fit into
_MOST_STEPS = 96  # that all but the longest series fit into
_ODD_RATIO = 2  # an odd series lasts this many times as long as any ordinary one
_ENOUGH_SERIES = 5  # to tell which of them is odd
_ROUND_NUMBERS = (1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10)
_CLOCK_UNITS = (86400, 3600, 60)
_SLACK = 1e-6  # in steps, for times that are multiples of the step but for rounding


@storable("Grid")
@dataclass(frozen=True)
class Grid:
    """``length`` bins of ``step``, counted from each row's first time."""

    step: float  # seconds for datetimes
    length: int
    closed: bool  # the last bin also takes the instant at which it ends
    has_datetimes: bool
    overrun: int = 0  # further bins that are merged into the last, for series that run late

    @classmethod
    def fit(
        cls, panel: Panel, step: float | clock.Duration | None = None, length: int | None = None
    ) -> Self:
        """Whichever of ``step`` and ``length`` is not given is chosen from the series' durations.

        The grid holds every series but the odd ones, such as a series with a mistyped year.
        """
        panel = longest_of_each_past(panel)  # or a series would count once for each of its rows
        spans, gaps = panel.durations, np.diff(panel.elapsed())
        ordinary = ~_odd(spans)
        finest = float(gaps[gaps > 0].min()) if spans.any() else 1.0
        if step is None:
            step = _choose_step(spans[ordinary], length, finest, panel.has_datetimes)
        else:
            step = clock.duration_ticks(step, panel.starts, "step") / panel.storage.ticks_per_unit
        spans = spans[ordinary | (spans <= (length or _MOST_STEPS) * step)]
        longest = float(spans.max())
        closed = step > finest * (1 + _SLACK) or longest / step + _SLACK >= (length or math.inf)
        needed = max(1, int(_bins(longest / step, closed)))
        if (length or needed) > MAX_STEPS:
            raise ValueError(f"the grid would have over {MAX_STEPS:,} steps; give a longer step")
        # Where durations vary, some new series will outlast the longest in training.
        ragged = np.ptp(spans) > _SLACK * step
        overrun = math.ceil(needed / 2) if ragged and length is None else 0
        return cls(float(step), int(length or needed), bool(closed), panel.has_datetimes, overrun)

    def times(self, steps: np.ndarray) -> np.ndarray | pd.TimedeltaIndex:
        """When these bins start, since a row's first time."""
        times = steps * self.step
        return pd.to_timedelta(times, unit="s") if self.has_datetimes else times

    def binned(self, panel: Panel) -> Panel:
        """Each row's means in every bin up to its last."""
        return panel.bin(self.step, keep_empty=True)

    def within_reach(self, panel: Panel) -> Panel:
        """Crops the odd series that outlast the grid, with a warning, and refuses any others."""
        spans, reach = panel.durations, self.length + self.overrun
        late = _bins(spans / self.step, self.closed) > reach
        if not late.any():
            return panel
        limit, longest = self.times(np.array([reach, spans.max() / self.step]))
        fault = (
            f"the series {names.preview(pd.unique(panel.ids[late]))} last up to {longest}, and the "
            f"model's grid reaches to {limit}."
        )
        is_timed = panel.prediction_times is not None
        if (late & ~_of_odd_series(panel)).any():
            remedy = "Crop them with panel.until or cut them with panel.windows"
            if is_timed:
                remedy = "Give at or each_step a lookback"
            raise ValueError(f"{fault} {remedy}, or fit with a step and n_steps that hold them.")
        stretch = "the latest stretch" if is_timed else "the stretch with the most steps"
        warnings.warn(
            f"{fault} They last far longer than the others, so a time may be mistyped. The model "
            f"reads {stretch} of each; to read it all, fit with a step and n_steps that hold it.",
            stacklevel=2,
        )
        span = (reach - 2 * _SLACK) * self.step
        skips, lengths = np.zeros_like(panel.lengths), panel.lengths.copy()
        for row in np.flatnonzero(late):
            times = panel[row].elapsed()
            # The number of steps in a stretch that begins at each step.
            counts = np.searchsorted(times, times + span) - np.arange(len(times))
            first = np.argmax(times + span > times[-1]) if is_timed else counts.argmax()
            skips[row], lengths[row] = first, counts[first]
        cropped = panel.cut(np.arange(len(panel)), skips, lengths)
        return replace(cropped, prediction_times=panel.prediction_times)


def _of_odd_series(panel: Panel) -> np.ndarray:
    """:func:`_odd` for each row. Rows that share a past are judged together, by the longest."""
    pasts = Pasts.of(panel)
    if pasts is None:
        return _odd(panel.durations)
    longest, owners = pasts.longest(np.arange(len(panel)))
    return _odd(panel.durations[longest])[owners]


def _odd(spans: np.ndarray) -> np.ndarray:
    """True for the few series, up to one in ten, that last far longer than all the others."""
    ordered = np.sort(spans[spans > 0])[::-1]
    if len(ordered) < _ENOUGH_SERIES:
        return np.zeros(len(spans), bool)
    longest = ordered[: max(1, len(ordered) // 10) + 1]
    jumps = np.flatnonzero(longest[:-1] > _ODD_RATIO * longest[1:])
    return spans >= (longest[jumps[-1]] if len(jumps) else np.inf)


def _choose_step(spans: np.ndarray, length: int | None, finest: float, seconds: bool) -> float:
    """A round step for series of these durations, whose nearest two times are ``finest`` apart."""
    spans = np.sort(spans[spans > 0])
    if not len(spans):
        return 1.0
    if length is not None:
        step = spans[-1] / length
    else:
        if len(spans) >= _ENOUGH_SERIES:
            spans = spans[:-1]  # no single series decides the step
        step = max(np.quantile(spans, 0.9) / _USUAL_STEPS, spans[-1] / _MOST_STEPS)
    step = _round_up(step, seconds)
    if step < 16 * finest:  # regular series then put as many steps in each bin
        step = finest * math.ceil(step / finest - _SLACK)
    return step


def _bins(steps: np.ndarray | float, closed: bool) -> np.ndarray:
    """How many bins a span of so many steps takes."""
    return np.ceil(steps - _SLACK) if closed else np.floor(steps + _SLACK) + 1


def _round_up(value: float, seconds: bool) -> float:
    unit: float = next((unit for unit in _CLOCK_UNITS if seconds and value >= unit), 1)
    unit *= 10.0 ** math.floor(math.log10(value / unit))
    return next(unit * number for number in _ROUND_NUMBERS if unit * number >= value * (1 - 1e-12))
