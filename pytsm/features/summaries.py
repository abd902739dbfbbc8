"""A row as a fixed table of named features, which never depend on anything after its time."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from pytsm.data import Visits
from pytsm.data.sequences import Sequences
from pytsm.features.shapes import draw_banks
from pytsm.modelfile import storable
from pytsm.ops.filters import BANK_WIDTH, Banks, filters
from pytsm.ops.running import OVERALL, WINDOWED, StoredRows, running

ROW_FEATURES = ("row_duration", "row_steps", "row_wait")
WINDOW_KINDS = tuple(f"window_{kind}" for kind in WINDOWED)
KINDS = OVERALL + WINDOW_KINDS
# On ICU stays the other statistics make a model slower, and no more accurate.
MODEL_KINDS = (
    *("count", "last", "since_last", "mean", "min", "max", "first", "std", "trend"),
    "window_mean",
)
USUAL_SHAPES = 1024

_SAMPLE_ROWS = 1024  # how each variable is measured is judged on this many rows
_LEAST_SHARE = 0.05  # of rows that have the measurements which a statistic needs
_WINDOW_SHARES = (1 / 8, 1 / 2)  # of a typical series' duration
# A measurement exactly one window old is outside it, however the clock's origin rounds its age.
_NUDGE = 1 - 1e-6
_SECONDS = {"d": 86400, "h": 3600, "min": 60, "s": 1}

# All that can be said of an occurrence.
_TIMING = ("count", "since_last", "since_first", "window_count")
# The other statistics add little to these three, unless a row has several measurements.
_BASIC = ("count", "last", "since_last")
_NEEDED = {"first": 2, "change": 2, "min": 2, "max": 2, "since_first": 2, "mean": 3}
_NEEDED_BY_OTHERS = 5

_DENSE_SHARE = 0.5  # of steps that have a value
_SHORTEST_SHAPE = 16  # steps


def sample_of(data: Sequences) -> Sequences:
    """Enough rows to judge the features by, always the same ones and in random order."""
    return data[np.random.default_rng(0).permutation(len(data))[:_SAMPLE_ROWS]]


@dataclass(frozen=True)
class Meanings:
    """For each feature, the measurements that it describes."""

    sources: np.ndarray  # int64 [F]: its variable, or -1 for the whole row
    kinds: np.ndarray  # str [F]: its statistic, such as "last" or "max"
    windows: np.ndarray  # float64 [F]: how far back from the prediction time it looks

    def followed_by(self, other: "Meanings") -> "Meanings":
        return Meanings(
            np.append(self.sources, other.sources),
            np.append(self.kinds, other.kinds),
            np.append(self.windows, other.windows),
        )


class _Sample(NamedTuple):
    """What some rows show of each variable."""

    stored: StoredRows
    counts: np.ndarray  # [rows, variables]
    means: np.ndarray  # [rows, variables]
    varies: np.ndarray  # bool [variables]: false for an occurrence, or if never measured

    @classmethod
    def of(cls, data: Sequences) -> Self:
        stored = _stored_rows(sample_of(data))
        probes = [OVERALL.index(kind) for kind in ("count", "mean", "min", "max")]
        variables, statistics = np.meshgrid(range(stored.variables), probes, indexing="ij")
        table = np.empty((len(stored.firsts), variables.size), np.float32)
        running(stored, np.empty(0), variables.ravel(), statistics.ravel(), table)
        counts, means, lows, highs = np.moveaxis(table.reshape(-1, *variables.shape), 2, 0)
        return cls(stored, counts, means, np.fmin.reduce(lows) < np.fmax.reduce(highs))

    def usefulness(self, kinds: tuple[str, ...], prune: bool) -> np.ndarray:
        """[variables, kinds]: how well the rows support each statistic; -1 rules it out."""
        shares = {n: (self.counts >= n).mean(0) for n in {1, _NEEDED_BY_OTHERS, *_NEEDED.values()}}
        usefulness = np.empty((len(self.varies), len(kinds)))
        for place, kind in enumerate(kinds):
            informative = True if kind in _TIMING else self.varies
            if kind in _BASIC:
                usefulness[:, place] = shares[1] * informative
                continue
            share = shares[_NEEDED.get(kind, _NEEDED_BY_OTHERS)] * informative
            usefulness[:, place] = np.where(prune & (share < _LEAST_SHARE), -1, share / 4)
        return usefulness

    def dense_variables(self) -> np.ndarray:
        """The variables that have a shape. Where most cells are missing, none does."""
        lengths = self.stored.lengths
        if not self.varies.any() or np.median(lengths) < _SHORTEST_SHAPE:
            return np.empty(0, np.int64)
        shares = self.counts.sum(0) / lengths.sum()
        mostly_dense = shares[self.varies].mean() >= _DENSE_SHARE
        return np.flatnonzero(self.varies & (shares >= _DENSE_SHARE) & mostly_dense)


@storable("Summaries")
@dataclass(frozen=True)
class Summaries:
    """Which features describe which variables: statistics, ``ROW_FEATURES``, and then shapes."""

    variables: tuple[str, ...]  # or the codes of Visits
    windows: np.ndarray  # float64 [W], in the data's unit of time (seconds for datetimes)
    has_datetimes: bool
    described: np.ndarray  # int64 [statistics], sorted: places in `variables`
    statistics: np.ndarray  # int64 [statistics], numbered as in pytsm.ops.running
    filters: tuple[np.ndarray, ...]  # the fields of `Banks`

    @classmethod
    def fit(
        cls,
        data: Sequences,
        kinds: Collection[str] | None = None,
        windows: Sequence[float] | None = None,
        most_statistics: int = 1024,
        most_shapes: int = USUAL_SHAPES,
    ) -> Self:
        """Chooses the features, preferring the variables that most rows have.

        Args:
            data: The training rows.
            kinds: The statistics of every variable, from ``KINDS``. By default they are chosen for
                a model, and a variable that is seldom measured gets few.
            windows: Their spans, in the data's unit of time. By default they suit a typical row.
            most_statistics: The limit for all variables together.
            most_shapes: How many shape features dense series get. Other series get none.
        """
        if windows is None:
            windows = _usual_windows(data)
        sample = _Sample.of(data)
        numbered = OVERALL + WINDOW_KINDS * len(windows)
        usefulness = sample.usefulness(numbered, prune=kinds is None)
        wanted = np.isin(numbered, MODEL_KINDS if kinds is None else list(kinds))
        of_occurrences = np.isin(numbered, _TIMING)
        if kinds is None:
            wanted = np.where(sample.varies[:, None], wanted, of_occurrences)
        if isinstance(data, Visits):
            wanted &= of_occurrences
        usefulness = np.where(wanted, usefulness, -1)
        best = np.argsort(-usefulness, axis=None, kind="stable")[:most_statistics]
        described, statistics = np.divmod(np.sort(best[usefulness.flat[best] >= 0]), len(numbered))

        dense = sample.dense_variables()
        centers = np.nanmedian(sample.means[:, dense], axis=0) if len(dense) else np.empty(0)
        count = most_shapes // BANK_WIDTH if len(dense) else 0
        banks = draw_banks(sample.stored, dense, centers, count)
        spans = np.array(windows, float)
        return cls(data.column_names, spans, data.has_datetimes, described, statistics, (*banks,))

    @property
    def banks(self) -> Banks:
        return Banks(*self.filters)

    @property
    def shapes(self) -> int:
        """How many of the last features describe shapes."""
        return len(self.banks.reads) * BANK_WIDTH

    @property
    def width(self) -> int:
        return len(self.statistics) + len(ROW_FEATURES) + self.shapes

    @property
    def sources(self) -> np.ndarray:
        """int64 [width]: the variable that each feature describes, or -1 for the whole row."""
        shaped = self.banks.variables[self.banks.reads].repeat(BANK_WIDTH)
        return np.concatenate([self.described, [-1] * len(ROW_FEATURES), shaped])

    @property
    def names(self) -> tuple[str, ...]:
        """Each feature's name, such as ``HR_max_6h``."""
        kinds = list(OVERALL)
        for window in self.windows:
            kinds += [f"{kind}_{_window_name(window, self.has_datetimes)}" for kind in WINDOWED]
        labels = [kinds[statistic] for statistic in self.statistics]
        labels += [*ROW_FEATURES, *(f"shape_{number}" for number in range(self.shapes))]
        return tuple(
            label if source < 0 else f"{self.variables[source]}_{label}"
            for source, label in zip(self.sources, labels, strict=True)
        )

    def meanings(self) -> Meanings:
        """What each feature is made from."""
        kinds = np.array(OVERALL + WINDOWED * len(self.windows))[self.statistics]
        spans = np.append([np.inf] * len(OVERALL), self.windows.repeat(len(WINDOWED)))
        windows = np.full(self.width, np.inf)
        windows[: len(kinds)] = np.where(kinds == "mean_before", np.inf, spans[self.statistics])
        others = [*ROW_FEATURES, *["shape"] * self.shapes]
        return Meanings(self.sources, np.append(kinds, others), windows)

    def with_shapes(self, most: int) -> Self:
        """The same features, without the shape features after the first ``most``."""
        count = most // BANK_WIDTH
        variables, centers, *by_bank = self.filters
        return replace(self, filters=(variables, centers, *(part[:count] for part in by_bank)))

    def transform(self, data: Sequences, static: np.ndarray | None = None) -> np.ndarray:
        """float32 [rows, width], with NaN where a row has too few measurements for a feature.

        The columns of ``static`` [rows, S] are added at the end.
        """
        stored = _stored_rows(data)
        more = 0 if static is None else static.shape[1]
        features = np.empty((len(data), self.width + more), np.float32)
        running(stored, self.windows * _NUDGE, self.described, self.statistics, features)
        whole_row = np.stack([stored.durations(), stored.lengths, stored.waits], axis=1)
        features[:, len(self.statistics) : self.width - self.shapes] = whole_row
        if self.shapes:
            filters(stored, self.banks, features, self.width - self.shapes)
        features[:, self.width :] = static
        return features


def _stored_rows(data: Sequences) -> StoredRows:
    ticks, cells, firsts, unit = data.storage
    return StoredRows(cells, len(data.column_names), ticks, unit, firsts, data.lengths, data.waits)


def _usual_windows(data: Sequences) -> list[float]:
    durations = data.durations[data.durations > 0]
    typical = float(np.median(durations)) if len(durations) else 1.0
    return sorted({_rounded(typical * share, data.has_datetimes) for share in _WINDOW_SHARES})


def _rounded(duration: float, has_datetimes: bool) -> float:
    """A duration near this one that reads well in a name."""
    units = _SECONDS.values() if has_datetimes else ()
    unit = next((size for size in units if duration >= size), 1)
    amount = duration / unit
    return float(round(amount) if amount >= 1 else f"{amount:.1g}") * unit


def _window_name(window: float, has_datetimes: bool) -> str:
    if not has_datetimes:
        return f"{window:.12g}"
    name, size = next(((n, s) for n, s in _SECONDS.items() if window % s == 0), ("s", 1))
    return f"{window / size:.12g}{name}"
