"""A model's summaries of each row, and the form in which its networks read them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.special import ndtr, ndtri

from pytsm.data import Panel
from pytsm.data.sequences import Sequences
from pytsm.features.summaries import Meanings, Summaries, sample_of
from pytsm.modelfile import storable
from pytsm.nn.summary import summarize
from pytsm.ops.normal_scores import KNOTS, Curves, normal_scores

_LEVELS = ndtr(np.linspace(-3, 3, KNOTS))  # the quantiles at which a curve has its knots
# Knots are one if their gap is under this share of the inner knots' range, or of their own size.
_SAME_IN_RANGE, _SAME_IN_SIZE = 1e-3, 1e-5
# Hundreds of scores would be overfitted before an encoder has learned anything, and small inputs
# slow that down. The last value is the most telling, and shapes come in the largest numbers.
_GAIN, _GAINS = 0.2, {"last": 0.5, "shape": 0.1}
# Risk often rises and falls with the time since a series began. So that a network can follow it,
# that time is also given as ramps, each of which climbs from 0 to 1 between two of these quantiles.
_RAMP_LEVELS = (0, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.98, 1)


@storable("RowSummaries")
@dataclass(frozen=True)
class RowSummaries:
    """Running summaries, with the curves that turn them into normal scores for a network."""

    summaries: Summaries
    curves: tuple[np.ndarray, ...]  # the fields of `Curves`
    ramp_ends: np.ndarray  # float64 durations, rising; none unless rows have prediction times
    ramp_means: np.ndarray  # float64 [ramps]

    @classmethod
    def fit(cls, summaries: Summaries, data: Sequences) -> Self:
        """From matched and scaled training data."""
        table = summaries.transform(sample_of(data))
        knots, scores = _rank_curves(table)
        statistics = summaries.width - summaries.shapes
        scores *= [_GAINS.get(kind, _GAIN) for kind in summaries.meanings().kinds]
        totals = np.abs(normal_scores(table, Curves(knots, scores, scores[0, :0]))).sum(0)
        sizes = totals / np.maximum((table == table).sum(0), 1)
        curves = knots, scores, sizes[:statistics].astype(np.float32)
        if data.prediction_times is None:
            return cls(summaries, curves, np.empty(0), np.empty(0))
        durations = table[:, len(summaries.statistics)]
        ends = np.quantile(durations.astype(float), _RAMP_LEVELS)
        ends = ends[np.diff(ends, prepend=-np.inf) > _SAME_IN_SIZE * ends]
        return cls(summaries, curves, ends, _ramps(durations, ends).mean(0))

    @property
    def width(self) -> int:
        """Of what :meth:`for_network` gives."""
        return 2 * self.summaries.width - self.summaries.shapes + len(self.ramp_means)

    def for_network(self, data: Sequences) -> np.ndarray:
        """float32 [rows, width], without NaN: the scores, the statistics' sizes, and the ramps."""
        table = self.summaries.transform(data)
        scores = normal_scores(table, Curves(*self.curves))
        if not len(self.ramp_means):
            return scores
        ramps = _ramps(table[:, len(self.summaries.statistics)], self.ramp_ends) - self.ramp_means
        return np.hstack([scores, ramps.astype(np.float32)])

    def meanings(self) -> Meanings:
        """What each feature of :meth:`for_network` is made from."""
        of_sizes, count = self.summaries.with_shapes(0).meanings(), len(self.ramp_means)
        of_ramps = Meanings(np.full(count, -1), np.full(count, "ramp"), np.full(count, np.inf))
        return self.summaries.meanings().followed_by(of_sizes).followed_by(of_ramps)


def _ramps(durations: np.ndarray, ends: np.ndarray) -> np.ndarray:
    return ((durations[:, None] - ends[:-1]) / np.diff(ends)).clip(0, 1)


def _rank_curves(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Knots and their normal scores, float32 [KNOTS, F]. Tied knots share their middle rank."""
    ordered = np.sort(table.T, axis=1).T  # NaN comes last
    counts = (table == table).sum(0)
    places = np.rint(_LEVELS[:, None] * np.maximum(counts - 1, 0)).astype(np.int64)
    places[0], places[-1] = 0, np.maximum(counts - 1, 0)
    knots = np.nan_to_num(np.take_along_axis(ordered, places, axis=0))
    # A steep stretch between knots that differ only by rounding would magnify rounding errors.
    least_gap = _SAME_IN_RANGE * (knots[-3] - knots[2]) + _SAME_IN_SIZE * (np.abs(knots) + 1)
    ties = (np.diff(knots, axis=0, prepend=knots[:1]) > least_gap).cumsum(0)
    first, last = (ties[:, None] > ties).sum(1), (ties[:, None] >= ties).sum(1) - 1
    return knots, ndtri((_LEVELS[first] + _LEVELS[last]) / 2).astype(np.float32)


@storable("SevenSummaries")
@dataclass(frozen=True)
class SevenSummaries:
    """The seven statistics of each variable that a GRUDClassifier saved by 0.1.0 was trained on."""

    variables: int

    @property
    def width(self) -> int:
        return 7 * self.variables

    def for_network(self, data: Sequences) -> np.ndarray:
        assert isinstance(data, Panel)
        rows = data.batch()
        return (
            summarize(torch.from_numpy(rows.x), torch.from_numpy(rows.lengths)).flatten(1).numpy()
        )

    def meanings(self) -> Meanings:
        kinds = np.repeat(["mean", "last", "min", "max", "std", "std", "count"], self.variables)
        return Meanings(np.tile(np.arange(self.variables), 7), kinds, np.full(self.width, np.inf))
