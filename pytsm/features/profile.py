"""The one comparison of new data with the data that a model was fitted on."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from pytsm.data import names
from pytsm.data.sequences import Sequences
from pytsm.modelfile import storable

_LEAST_SERIES = 30  # fewer can lack anything by chance
_LEAST_VALUES = 30  # in training, to know a column's range
_CHANCE = 1e-9  # low enough for thousands of variables, and for many calls
_RARE = 0.05  # a variable is absent if new series have it this much less often
_TRAINING_SERIES, _SAMPLE_ROWS = 2048, 256
# New data is judged on a sample of one part in so many, but of at least this size.
_THINNING, _FEWEST_ROWS, _FEWEST_CELLS = 32, 48, 1 << 15


@storable("Ranges")
@dataclass(frozen=True)
class Ranges:
    """Where nearly all of each column's training values lay; NaN where there were too few."""

    low: np.ndarray  # [columns]: the 1% quantile
    high: np.ndarray  # the 99% quantile

    @classmethod
    def fit(cls, columns: Sequence[np.ndarray]) -> Self:
        """From each column's observed values, sorted."""
        ends = np.full((2, len(columns)), np.nan)
        for place, values in enumerate(columns):
            if len(values) >= _LEAST_VALUES:
                ends[:, place] = values[[len(values) // 100, -1 - len(values) // 100]]
        ends[:, ends[0] == ends[1]] = np.nan  # a rare flag says nothing of its unit
        return cls(*ends)

    def warn_of_other_units(
        self, labels: Sequence[str], series: np.ndarray, columns: np.ndarray, values: np.ndarray
    ) -> None:
        """Warns of columns whose new ``values`` are mostly outside their range.

        One series can be far from usual, so with few series a column must be far outside it.
        """
        low, high = self.low[columns], self.high[columns]
        outside = (values < low) | (values > high)
        if not outside.any():
            return
        counts = np.bincount(columns, minlength=len(labels))
        suspects = np.flatnonzero(2 * np.bincount(columns, outside, len(labels)) > counts)
        findings = []
        for column in suspects.tolist():
            own = columns == column
            low, high, middle = self.low[column], self.high[column], np.median(values[own])
            witnesses = len(np.unique(series[own]))
            if witnesses >= _LEAST_SERIES // 2:
                odd = not low <= middle <= high
            else:
                reach = 2 * (high - low)
                odd = not low - reach <= middle <= high + reach or 0 < middle < low / 4
                odd = odd and witnesses >= min(3, len(np.unique(series)))
            if odd:
                findings.append(_ranges_in_words(repr(labels[column]), values[own], low, high))
        _warn(findings)


@storable("Profile")
@dataclass(frozen=True)
class Profile:
    """What was usual in the training data, beyond what scaling needs."""

    values: Ranges
    static: Ranges
    step: Ranges  # one column: a row's mean time between steps
    series: int  # how many training series were counted
    having: np.ndarray  # int64 [variables]: how many of those had each variable
    duration: float  # of a typical one
    presence: np.ndarray  # float32 [variables]: the share of training rows that had each

    @classmethod
    def fit(
        cls, data: Sequences, values: Sequence[np.ndarray], static: Sequence[np.ndarray]
    ) -> Self:
        """``values`` and ``static`` hold each column's observed values, sorted."""
        longest = _longest_rows(data)
        longest = longest[_spread_out(len(longest), _TRAINING_SERIES)]
        having, presence = np.empty(0, np.int64), np.empty(0, np.float32)
        if len(values):
            having = longest.presence().sum(0)
            presence = having / len(longest)
            if not data.whole:
                presence = data[_spread_out(len(data), _SAMPLE_ROWS)].presence().mean(0)
        # The values of a few series do not show what range a variable has in general.
        common = having >= min(_LEAST_SERIES // 2, len(longest))
        steps = _mean_steps(data)
        return cls(
            values=Ranges.fit(
                [seen if kept else seen[:0] for seen, kept in zip(values, common, strict=True)]
            ),
            static=Ranges.fit(static),
            step=Ranges(*np.quantile(steps, [[0.01], [0.99]]))
            if len(steps)
            else Ranges.fit([steps]),
            series=len(longest),
            having=having,
            duration=float(np.median(longest.durations)),
            presence=presence.astype(np.float32),
        )

    def compare(self, data: Sequences, allow_absent: Sequence[str]) -> None:
        """Refuses ``data`` that lacks a usual variable, and warns of what is in another unit."""
        sample = data
        if len(data) > _FEWEST_ROWS:
            sample = data[_spread_out(len(data), max(_FEWEST_ROWS, len(data) // _THINNING))]
        if not len(sample):
            return
        if len(self.having):
            self._refuse_absent(data, sample, allow_absent)
            ticks, stored, _, _ = data.storage
            cells_a_step = max(stored.nbytes // (4 * len(ticks) + 1), 1)
            steps = max(_FEWEST_CELLS // cells_a_step, data.lengths.sum() // _THINNING)
            steps = 1 + min(steps, len(ticks)) // len(sample)
            short = sample.last(steps) if sample.lengths.max() > steps else sample
            cells = short.measurements()
            series = short.groups[cells.rows]
            self.values.warn_of_other_units(data.column_names, series, cells.columns, cells.values)
        if data.static_names:
            static = sample.static
            rows, columns = np.nonzero(~np.isnan(static))
            known = sample.groups[rows], columns, static[rows, columns]
            self.static.warn_of_other_units(data.static_names, *known)
        if not data.has_datetimes and len(steps_of_rows := _mean_steps(sample)):
            self._warn_of_other_clock(steps_of_rows)

    def _warn_of_other_clock(self, steps: np.ndarray) -> None:
        low, high = self.step.low[0], self.step.high[0]
        margin = 3 if len(steps) >= _LEAST_SERIES // 2 or low == high else 10
        middle = np.median(steps)
        if middle < low / margin or middle > high * margin:
            _warn([_ranges_in_words("the time between steps", steps, low, high)])

    def _refuse_absent(self, data: Sequences, sample: Sequences, allowed: Sequence[str]) -> None:
        variables = data.column_names
        places = names.positions(names.distinct(allowed, "allow_absent"), variables)
        if np.any(places < 0):
            raise ValueError(
                f"allow_absent must name the model's variables, {names.preview(variables)}"
            )
        if not data.whole or len(data) < _LEAST_SERIES:
            return
        # Judging a sample first keeps the usual case quick.
        suspects = self._seldom(sample.presence().sum(0), len(sample), leeway=4)
        suspects[places] = False
        # A file that holds only the start of each series lacks most variables for good reason.
        judged = data[data.durations >= self.duration / 2]
        suspects &= self._unlikely(np.zeros_like(self.having), len(judged))
        if len(judged) < _LEAST_SERIES or not suspects.any():
            return
        having = judged.presence(np.flatnonzero(suspects)).sum(0)
        counts = np.zeros_like(self.having)
        counts[suspects] = having
        absent = suspects & self._seldom(counts, len(judged)) & self._unlikely(counts, len(judged))
        if absent.any():
            listed = [variables[place] for place in np.flatnonzero(absent)]
            first = absent.argmax()
            raise ValueError(
                f"X lacks the variables {names.preview(listed)}: {counts[first]:,} of its "
                f"{len(judged):,} series have {listed[0]!r}, against "
                f"{self.having[first] / self.series:.0%} in training. Check the data's columns and "
                f"their names, or set allow_absent={listed[:8]!r} to predict without them"
            )

    def _seldom(self, having: np.ndarray, series: int, leeway: float = 1) -> np.ndarray:
        return having <= leeway * _RARE * series * self.having / self.series

    def _unlikely(self, having: np.ndarray, series: int) -> np.ndarray:
        """Whether so few of ``series`` would hardly ever have a variable, by Fisher's test."""
        from scipy.special import gammaln

        def log_ways(total: np.ndarray | int, chosen: np.ndarray | int) -> np.ndarray:
            return gammaln(total + 1) - gammaln(chosen + 1) - gammaln(total - chosen + 1)

        # This far out in the tail, its first term is nearly all of it.
        ways = log_ways(series, having) + log_ways(self.series, self.having)
        return ways - log_ways(series + self.series, having + self.having) < np.log(_CHANCE)


def _ranges_in_words(name: str, values: np.ndarray, low: float, high: float) -> str:
    least, most = np.quantile(values, [0.01, 0.99])
    return (
        f"{name} runs from {least:.4g} to {most:.4g} in X, and ran from {low:.4g} to {high:.4g} in "
        "training"
    )


def _warn(findings: list[str]) -> None:
    if findings:
        more = f"; so do {len(findings) - 5} more" if len(findings) > 5 else ""
        message = f"{'; '.join(findings[:5])}{more}. If that is another unit, convert it"
        warnings.warn(message, stacklevel=2)


def _spread_out(count: int, most: int) -> np.ndarray:
    """At most ``most`` positions, evenly spaced below ``count``."""
    return np.arange(0, count, max(1, -(-count // most)))


def _longest_rows(data: Sequences) -> Sequences:
    """The longest row of each series."""
    if data.whole:
        return data
    order = np.argsort(-data.lengths, kind="stable")
    return data[order[np.unique(data.groups[order], return_index=True)[1]]]


def _mean_steps(data: Sequences) -> np.ndarray:
    """The mean time between the steps of each row in which time passes."""
    durations = data.durations
    moving = durations > 0
    return durations[moving] / (data.lengths[moving] - 1)
