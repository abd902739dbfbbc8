"""Scaling that is fitted on training data: values, static features and the unit of time."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Self

import numpy as np

from pytsm.data import Panel, as_panel, names
from pytsm.data.aliases import SeriesData
from pytsm.data.occurrences import named_like
from pytsm.data.sequences import Sequences
from pytsm.features.profile import Profile
from pytsm.features.static import match_static, with_absent_codes
from pytsm.modelfile import storable

_SAMPLE_STEPS = 2_000_000  # quantiles are taken over at most this many steps
_MAX_DURATION = 50  # in units of time_scale; longer gaps would saturate a fresh network's decays
_LIMIT = 1e6  # in spreads


@storable("RobustScaler")
@dataclass(frozen=True)
class RobustScaler:
    """``asinh((x - center) / spread)``: linear for usual values, logarithmic for wild ones.

    The center is the median. The spread comes from the 10% and 90% quantiles, or from the standard
    deviation where they coincide. A column without training values has the center NaN, so that a
    network never sees what it has not learned.
    """

    center: np.ndarray  # float32 [columns]
    spread: np.ndarray

    @classmethod
    def fit(cls, columns: Sequence[np.ndarray]) -> Self:
        """From each column's observed values."""
        return cls.of_sorted([np.sort(values) for values in columns])

    @classmethod
    def of_sorted(cls, columns: Sequence[np.ndarray]) -> Self:
        center = np.full(len(columns), np.nan, np.float32)
        spread = np.ones(len(columns), np.float32)
        for place, values in enumerate(columns):
            if len(values):
                low, middle, high = (float(values[int(q * len(values))]) for q in (0.1, 0.5, 0.9))
                width = (high - low) / 2.563 or values.std(dtype=float)  # 1 for a unit normal
                center[place], spread[place] = (
                    middle,
                    float(np.float32(width)) or abs(middle) or 1.0,
                )
        return cls(center, spread)

    def transform(
        self, values: np.ndarray, columns: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """Scales ``values`` [..., columns], or values whose columns are listed. NaN stays NaN."""
        with np.errstate(over="ignore"):
            scaled = values - self.center[columns]
            scaled /= self.spread[columns]
        return np.arcsinh(np.clip(scaled, -_LIMIT, _LIMIT, out=scaled), out=scaled)

    def inverse(self, scaled: np.ndarray, columns: np.ndarray | slice = slice(None)) -> np.ndarray:
        return np.sinh(scaled) * self.spread[columns] + self.center[columns]


@storable("Scaling")
@dataclass(frozen=True)
class Scaling:
    """What a model remembers of its training data's columns and clock."""

    variables: tuple[str, ...]  # empty for Visits
    values: RobustScaler
    static_names: tuple[str, ...]
    static: RobustScaler
    static_gappy: np.ndarray  # bool [static]: unknown for some training series
    has_datetimes: bool
    time_scale: float  # one unit of a batch's times, in the data's unit (seconds for datetimes)
    duration: float  # of a typical row, in units of time_scale
    wait: float  # a typical wait for the prediction time, in the data's unit; 0 if waits were alike
    profile: Profile | None  # None in models saved by 0.1.0

    @classmethod
    def fit(cls, data: Sequences, time_scale: float | None = None) -> Self:
        """From a Panel or Visits. By default the unit of time is about one step."""
        if not data.lengths.any():
            raise ValueError("X has no steps to learn from")
        variables: tuple[str, ...] = ()
        observed = []
        if isinstance(data, Panel):
            variables = data.variables
            observed = [np.sort(values) for values in data.observed(_SAMPLE_STEPS)]
        static = data.static[np.unique(data.groups, return_index=True)[1]]
        known_static = [np.sort(column[~np.isnan(column)]) for column in static.T]
        values = RobustScaler.of_sorted(observed)
        # An occurrence, which is always 1, must stand out from what a gap is filled with.
        values.center[[len(seen) > 0 and seen[0] == seen[-1] == 1 for seen in observed]] = 0
        if isinstance(data, Panel):  # so must its counts, after bin(how="sum")
            counts = np.isin(variables, list(data.occurrences)) & ~np.isnan(values.center)
            values.center[counts], values.spread[counts] = 0, 1
        waits = data.waits[data.lengths > 0]
        step, duration = _typical_times(data)
        time_scale = time_scale or max(step, duration / _MAX_DURATION)
        return cls(
            variables=variables,
            values=values,
            static_names=data.static_names,
            static=RobustScaler.of_sorted(known_static),
            static_gappy=np.isnan(static).any(axis=0),
            has_datetimes=data.has_datetimes,
            time_scale=float(time_scale),
            duration=duration / time_scale,
            wait=float(waits.mean()) if np.ptp(waits) > 1e-6 * waits.max() else 0.0,
            profile=Profile.fit(data, observed, known_static),
        )

    @property
    def static_size(self) -> int:
        """The width of a batch's ``static``: the features, then flags for unknown ones."""
        return len(self.static_names) + int(self.static_gappy.sum())

    @property
    def wait_size(self) -> int:
        """The width of a batch's ``waits``."""
        return int(self.wait > 0)

    @property
    def presence(self) -> np.ndarray | None:
        """The share of training rows that had each variable, if the model remembers it."""
        return None if self.profile is None else self.profile.presence

    def match(
        self, X: SeriesData, allow_absent: Sequence[str] = (), unknown_categories: str = "refuse"
    ) -> Any:
        """``X`` with the training data's variables and static features, unscaled.

        This is where new data is compared with the training data; see ``Estimator``'s options.
        """
        if isinstance(X, Sequences) and not self.variables:
            data = X  # the model matches its own columns or codes
        else:
            if isinstance(X, Panel) and X.occurrences:
                always_one = (self.values.center == 0) & (self.values.spread == 1)
                fitted_names = np.array(self.variables, object)
                measured = ~always_one & ~np.isnan(self.values.center)  # NaN: never seen
                X = named_like(X, set(fitted_names[measured]), set(fitted_names[always_one]))
            data = match_variables(X, self.variables)
        refuse_other_clock(data, self.has_datetimes)
        is_flag = np.isin(self.static.center, (0, 1)) & ~self.static_gappy
        data = with_absent_codes(data, list(compress(self.static_names, is_flag)))
        data = match_static(data, self.static_names, unknown_categories == "refuse")
        if self.profile is not None:
            self.profile.compare(data, allow_absent)
        return data

    def scaled_static(self, data: Sequences) -> np.ndarray:
        """float32 [rows, static_size] of matched ``data``, without NaN."""
        static = np.nan_to_num(self.static.transform(data.static))
        return np.hstack([static, np.isnan(data.static)[:, self.static_gappy]])

    def scaled_waits(self, data: Sequences) -> np.ndarray:
        """float32 [rows, wait_size]."""
        if not self.wait:
            return np.empty((len(data), 0), np.float32)
        return np.log1p(data.waits / self.wait).astype(np.float32)[:, None]


def _typical_times(data: Sequences) -> tuple[float, float]:
    """The medians over rows of the mean step and of the duration."""
    rows = np.flatnonzero(data.lengths > 1)
    durations = data.durations[rows]
    moving = durations > 0
    if not moving.any():
        return 1.0, 1.0
    steps = durations / (data.lengths[rows] - 1)
    return float(np.median(steps[moving])), float(np.median(durations[moving]))


def match_variables(X: SeriesData, variables: tuple[str, ...]) -> Panel:
    """``X`` as a Panel of the variables that a model was fitted on."""
    if isinstance(X, Panel):
        _check_variables(X.variables, variables)
    return as_panel(X, variables)


def refuse_other_clock(data: Sequences, fitted_on_datetimes: bool) -> None:
    """Times that are numbers cannot be compared with datetimes."""
    if data.has_datetimes != fitted_on_datetimes and data.lengths.any():
        fitted = "datetimes" if fitted_on_datetimes else "numbers"
        given = "datetimes" if data.has_datetimes else "numbers"
        raise ValueError(
            f"the model was fitted on times that are {fitted}, and those of X are {given}; "
            f"pass a Panel whose times are {fitted}"
        )


def _check_variables(given: tuple[str, ...], fitted: tuple[str, ...]) -> None:
    """An absent variable counts as never measured, unless it looks like a mistake."""
    if given == fitted:
        return
    if all(side == tuple(f"x{i}" for i in range(len(side))) for side in (given, fitted)):
        raise ValueError(f"X has {len(given)} variables, and the model was fitted on {len(fitted)}")
    places = names.positions(fitted, given)
    absent = np.array(fitted, object)[places < 0]
    unknown = np.delete(np.array(given, object), places[places >= 0])
    if len(unknown) and 0 < len(absent) < len(fitted):
        warnings.warn(
            f"X lacks the variables {names.preview(absent)}, which count as never measured, and "
            f"has {names.preview(unknown)}, which the model ignores; rename any that are the same",
            stacklevel=2,
        )
