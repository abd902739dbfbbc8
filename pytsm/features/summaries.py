"""A row as a fixed table of named features, which never depend on anything after its time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from pytsm.data import Visits
from pytsm.data.sequences import Sequences
from pytsm.features.scaling import Scaling
from pytsm.modelfile import storable
from pytsm.ops.running import OVERALL, WINDOWED, StoredRows, running

ROW_FEATURES = ("elapsed", "steps", "wait")

MOST_STATISTICS = 1024
_SAMPLE_ROWS = 1024  # how often each variable is measured is judged on this many rows
_LEAST_SHARE = 0.05  # of rows that have the measurements which a statistic needs
_WINDOW_SHARES = (1 / 8, 1 / 2)  # of a typical row's duration
# A measurement exactly one window old is outside it, however the clock's origin rounds its age.
_NUDGE = 1 - 1e-6

_SECONDS = {"d": 86400, "h": 3600, "min": 60, "s": 1}
_TIMING = ("count", "since_last", "since_first")  # all that can be said of an occurrence
# A statistic says little that these do not, unless a row has this many measurements.
_BASIC = ("count", "last", "since_last")
_NEEDED = {"first": 2, "change": 2, "min": 2, "max": 2, "since_first": 2, "mean": 3}
_NEEDED_BY_OTHERS = 5


@storable("Summaries")
@dataclass(frozen=True)
class Summaries:
    """Which statistics describe which variables. The ``ROW_FEATURES`` follow them."""

    variables: tuple[str, ...]  # or the codes of Visits
    windows: np.ndarray  # float64 [W], in the data's unit of time (seconds for datetimes)
    has_datetimes: bool
    described: np.ndarray  # int64 [statistics], sorted: places in `variables`
    statistics: np.ndarray  # int64 [statistics], numbered as in pytsm.ops.running

    @classmethod
    def fit(
        cls,
        data: Sequences,
        scaling: Scaling,
        windows: Sequence[float] | None = None,
        most: int = MOST_STATISTICS,
        prune: bool = True,
    ) -> Self:
        """Chooses at most ``most`` statistics, preferring the variables that most rows have.

        With ``prune``, a variable that is seldom measured gets fewer even where there is room.
        """
        if windows is None:
            duration = scaling.duration * scaling.time_scale
            windows = sorted({_rounded(duration * s, data.has_datetimes) for s in _WINDOW_SHARES})
        kinds = OVERALL + WINDOWED * len(windows)
        usefulness = _usefulness(data, kinds, prune)
        best = np.argsort(-usefulness, axis=None, kind="stable")[:most]
        described, statistics = np.divmod(np.sort(best[usefulness.flat[best] >= 0]), len(kinds))
        variables = data.column_names
        return cls(variables, np.array(windows, float), data.has_datetimes, described, statistics)

    @property
    def width(self) -> int:
        return len(self.statistics) + len(ROW_FEATURES)

    @property
    def names(self) -> tuple[str, ...]:
        """Each feature's name, such as ``HR_max_6h``."""
        kinds = list(OVERALL)
        for window in self.windows:
            kinds += [f"{kind}_{_window_name(window, self.has_datetimes)}" for kind in WINDOWED]
        pairs = zip(self.described, self.statistics, strict=True)
        return *(f"{self.variables[place]}_{kinds[kind]}" for place, kind in pairs), *ROW_FEATURES

    @property
    def sources(self) -> np.ndarray:
        """int64 [width]: the variable that each feature describes, or -1 for the whole row."""
        return np.append(self.described, [-1] * len(ROW_FEATURES))

    def transform(self, data: Sequences) -> np.ndarray:
        """float32 [rows, width], with NaN where a row has too few measurements for a feature."""
        stored = _stored_rows(data)
        features = np.empty((len(data), self.width), np.float32)
        running(stored, self.windows * _NUDGE, self.described, self.statistics, features)
        whole_row = np.stack([stored.durations(), stored.lengths, stored.waits], axis=1)
        features[:, len(self.statistics) :] = whole_row
        return features


def _stored_rows(data: Sequences) -> StoredRows:
    ticks, cells, firsts, unit = data.storage
    return StoredRows(cells, len(data.column_names), ticks, unit, firsts, data.lengths, data.waits)


def _usefulness(data: Sequences, kinds: tuple[str, ...], prune: bool) -> np.ndarray:
    """[variables, kinds]: how well a sample of rows supports each statistic; -1 rules it out."""
    rows = np.random.default_rng(0).permutation(len(data))[:_SAMPLE_ROWS]
    stored = _stored_rows(data[rows])
    probes = np.array([OVERALL.index(kind) for kind in ("count", "min", "max")])
    variables = np.arange(stored.variables)
    table = np.empty((len(rows), len(variables) * len(probes)), np.float32)
    running(stored, np.empty(0), variables.repeat(3), np.tile(probes, len(variables)), table)
    counts, lows, highs = table.reshape(len(rows), -1, 3).transpose(2, 0, 1)
    varies = np.fmin.reduce(lows) < np.fmax.reduce(highs)

    shares = {n: (counts >= n).mean(0) for n in {1, _NEEDED_BY_OTHERS, *_NEEDED.values()}}
    usefulness = np.empty((len(variables), len(kinds)))
    for place, kind in enumerate(kinds):
        overall = place < len(OVERALL)
        basic = overall and kind in _BASIC
        needed = _NEEDED.get(kind, _NEEDED_BY_OTHERS) if overall else _NEEDED_BY_OTHERS
        share = shares[1] if basic else shares[needed] / 4
        if kind not in _TIMING:
            share = share * varies
        if prune and not basic:
            share = np.where(share < _LEAST_SHARE / 4, -1, share)
        usefulness[:, place] = -1 if isinstance(data, Visits) and kind not in _TIMING else share
    return usefulness


def _rounded(duration: float, has_datetimes: bool) -> float:
    """A duration near this one that reads well in a name."""
    unit = _unit_of(duration)[1] if has_datetimes else 1
    amount = duration / unit
    return float(round(amount) if amount >= 1 else f"{amount:.1g}") * unit


def _unit_of(seconds: float) -> tuple[str, int]:
    return next(((name, size) for name, size in _SECONDS.items() if seconds >= size), ("s", 1))


def _window_name(window: float, has_datetimes: bool) -> str:
    if not has_datetimes:
        return f"{window:.12g}"
    name, size = next(((n, s) for n, s in _SECONDS.items() if window % s == 0), ("s", 1))
    return f"{window / size:.12g}{name}"
