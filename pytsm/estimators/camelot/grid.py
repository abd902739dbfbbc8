"""The regular grid on which CAMELOT sees irregular series."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from pytsm.data import Panel, clock, names
from pytsm.data.cells import offsets_of
from pytsm.features.batch import Batch
from pytsm.modelfile import storable
from pytsm.training.inputs import ScaledRows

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
    def fit(cls, panel: Panel, step: Any = None, length: int | None = None) -> Self:
        """Whichever of ``step`` and ``length`` is not given is chosen from the series' durations.

        The grid holds every series but the odd ones, such as a series with a mistyped year.
        """
        elapsed = panel.elapsed()
        spans, gaps = _spans(elapsed, panel.lengths), np.diff(elapsed)
        ordinary = ~_odd(spans)
        finest = float(gaps[gaps > 0].min()) if spans.any() else 1.0
        if step is None:
            step = _choose_step(spans[ordinary], length, finest, panel.has_datetimes)
        else:
            step = clock.duration_ticks(step, panel.starts, "step")
            step /= clock.NANOSECONDS if panel.has_datetimes else 1
        spans = spans[ordinary | (spans <= (length or _MOST_STEPS) * step)]
        longest = float(spans.max())
        closed = step > finest * (1 + _SLACK) or longest / step + _SLACK >= (length or math.inf)
        needed = max(1, _bins(longest / step, closed))
        if (length or needed) > MAX_STEPS:
            raise ValueError(f"the grid would have over {MAX_STEPS:,} steps; give a longer step")
        # Where durations vary, some new series will outlast the longest in training.
        ragged = np.ptp(spans) > _SLACK * step
        overrun = math.ceil(needed / 2) if ragged and length is None else 0
        return cls(float(step), int(length or needed), bool(closed), panel.has_datetimes, overrun)

    def times(self, steps: np.ndarray) -> Any:
        """When these bins start, since a row's first time."""
        times = steps * self.step
        return pd.to_timedelta(times, unit="s") if self.has_datetimes else times

    def apply(self, inputs: ScaledRows) -> "GridInputs":
        panel = self._within_reach(inputs.data)
        binned = panel.bin(self.step, keep_empty=True)
        static = np.where(np.isnan(panel.static), np.nan, inputs.static[:, : panel.static.shape[1]])
        return GridInputs(binned, static, self.step, inputs.device, self.length)

    def _within_reach(self, panel: Panel) -> Panel:
        """Crops the odd series that outlast the grid, with a warning, and refuses any others."""
        elapsed, reach = panel.elapsed(), self.length + self.overrun
        spans = _spans(elapsed, panel.lengths)
        late = _bins(spans / self.step, self.closed) > reach
        if not late.any():
            return panel
        limit, longest = self.times(np.array([reach, spans.max() / self.step]))
        fault = (
            f"the series {names.preview(panel.ids[late])} last up to {longest}, and the "
            f"model's grid reaches to {limit}."
        )
        if (late & ~_odd(spans)).any():
            raise ValueError(
                f"{fault} Crop them with panel.until or cut them with panel.windows, or fit with "
                "a step and n_steps that hold them."
            )
        warnings.warn(
            f"{fault} They last far longer than the others, so a time may be mistyped. The model "
            "reads the stretch of each that has the most steps; to read all of it, fit with a "
            "step and n_steps that hold it.",
            stacklevel=2,
        )
        offsets = offsets_of(panel.lengths)
        skips, lengths = np.zeros_like(panel.lengths), panel.lengths.copy()
        for row in np.flatnonzero(late):
            times = elapsed[offsets[row] : offsets[row + 1]]
            stops = np.searchsorted(times, times + (reach - 2 * _SLACK) * self.step)
            counts = stops - np.arange(len(times))  # of a stretch that begins at each step
            skips[row], lengths[row] = counts.argmax(), counts.max()
        return panel.cut(np.arange(len(panel)), skips, lengths)


@dataclass(frozen=True)
class GridInputs(ScaledRows):
    """A batch's ``x`` has the static features as further variables, the same at every step."""

    length: int

    def batch(self, rows: np.ndarray) -> Batch:
        batch = super().batch(rows)
        x = batch.x
        if x.shape[1] > self.length:
            x[:, self.length - 1] = x[:, self.length - 1 :].nanmean(1)
            x = x[:, : self.length]
        x = torch.cat([x, batch.static[:, None].expand(-1, x.shape[1], -1)], 2)
        return replace(batch, values=x, lengths=batch.lengths.clamp(1, self.length))

    def padded(self, cells: torch.Tensor, value: float = 0.0) -> torch.Tensor:
        """``cells`` [B,T,D] lengthened to the whole grid."""
        return torch.nn.functional.pad(cells, (0, 0, 0, self.length - cells.shape[1]), value=value)


def _spans(elapsed: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.append(0.0, elapsed)[lengths.cumsum()] * (lengths > 0)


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


def _bins(steps: Any, closed: bool) -> Any:
    """How many bins a span of so many steps takes."""
    return np.ceil(steps - _SLACK) if closed else np.floor(steps + _SLACK) + 1


def _round_up(value: float, seconds: bool) -> float:
    unit: float = next((unit for unit in _CLOCK_UNITS if seconds and value >= unit), 1)
    unit *= 10.0 ** math.floor(math.log10(value / unit))
    return next(unit * number for number in _ROUND_NUMBERS if unit * number >= value * (1 - 1e-12))
