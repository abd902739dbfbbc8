"""What the held-out cells teach: how far to trust a simple fill, and how errors are spread."""

from dataclasses import dataclass, replace
from typing import Final, NamedTuple, Self

import numpy as np
from scipy.special import ndtr, ndtri

from pytsm.estimators.gain.columns import Columns, Positions
from pytsm.estimators.gain.held_out import CellList
from pytsm.modelfile import storable

_LEVELS = (np.arange(200) + 0.5) / 200  # of the quantiles that are kept of each column's errors
_SIDES: Final = ("low", "high")
_ENOUGH = 30  # held-out cells for a column to have errors of its own
_WEIGHT_SPREAD = 0.25  # how far columns' weights are expected to lie from their common one


class Prediction(NamedTuple):
    """For each cell of a table or of a list, on the network's scale."""

    value: np.ndarray  # a number or a class number
    error: np.ndarray  # an absolute error that is seldom exceeded

    def take(self, cells: np.ndarray | tuple[np.ndarray, Positions]) -> "Prediction":
        return Prediction(self.value[cells], self.error[cells])


@storable("Calibration")
@dataclass(frozen=True)
class Calibration:
    """Errors are measured, and draws are made, in normal scores of the column's training values.

    A prediction's ``value`` plus and minus its ``error`` is an interval of scores. A draw is the
    column's quantile at a score in or around that interval, so it is a value that the column takes.
    """

    weights: np.ndarray  # [columns] of the simple fill, against the network's
    errors: np.ndarray  # [columns, levels] quantiles of the error, in half intervals
    absent_errors: np.ndarray  # the same, where a series has no value of the variable at all

    @classmethod
    def fit(
        cls,
        columns: Columns,
        held: CellList,
        network: Prediction,
        simple: Prediction | None,
        robust: bool,
        rng: np.random.Generator,
    ) -> Self:
        """From two predictions of the ``held`` cells. ``robust`` weighs by absolute error."""
        width = len(columns.places)
        weights = np.zeros(width)
        if simple is not None:
            wanted, offered = held.values - network.value, simple.value - network.value
            weights = _weights(wanted, offered, held.columns, width, robust)
        blended = cls(weights, np.empty(0), np.empty(0)).blend(network, simple, held.columns)
        errors = _error_quantiles(columns, held, blended, rng)
        return cls(weights, errors, errors)

    def with_absent(
        self, columns: Columns, cells: CellList, network: Prediction, rng: np.random.Generator
    ) -> Self:
        """Learns ``absent_errors`` from cells whose variable was hidden from their whole series."""
        if len(cells.rows) < _ENOUGH:
            return self
        return replace(self, absent_errors=_error_quantiles(columns, cells, network, rng))

    def blend(
        self, network: Prediction, simple: Prediction | None, at: Positions = slice(None)
    ) -> Prediction:
        """The weighted mean of the two. Where ``simple`` is NaN, the network's prediction stays."""
        if simple is None:
            return network
        weights = self.weights[at].astype(np.float32)
        pairs = zip(network, simple, strict=True)
        return Prediction(*(ours + weights * np.nan_to_num(other - ours) for ours, other in pairs))

    def draw(
        self,
        columns: Columns,
        at: int,
        prediction: Prediction,
        levels: np.ndarray,
        absent: np.ndarray | None = None,
    ) -> np.ndarray:
        """For cells of column ``at``, their distributions' values at ``levels`` from 0 to 1."""
        ratios = _at_levels(self.errors[at], levels)
        if absent is not None:
            ratios[absent] = _at_levels(self.absent_errors[at], levels[absent])
        value, error = prediction
        if columns.distributions is None:
            return columns.unscaled(value + error * ratios, at)
        middle, half = _score_interval(columns, at, prediction)
        drawn = columns.distributions.values_at(at, middle + half * ratios)
        # The training values say nothing of a prediction that lies clearly outside their range.
        value = value.clip(*columns.scaled(columns.limits[:, at], at))
        far = np.flatnonzero(np.abs(value - value.clip(*columns.usual[:, at])) > error / 2)
        if len(far):
            drawn[far] = columns.unscaled(value[far] + error[far] * ratios[far], at)
        return drawn


def _at_levels(quantiles: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Interpolates between quantiles at evenly spaced levels, without a search."""
    place = (levels * len(quantiles) - 0.5).clip(0, len(quantiles) - 1.001)
    below = place.astype(int)
    return quantiles[below] + (place - below) * np.diff(quantiles)[below]


def _error_quantiles(
    columns: Columns, cells: CellList, prediction: Prediction, rng: np.random.Generator
) -> np.ndarray:
    """[columns, levels]. A column with few cells takes the errors of all columns together."""
    assert columns.distributions is not None
    ratios = [np.empty(0)] * len(columns.places)
    for at in columns.numeric:
        own = np.flatnonzero(cells.columns == at)
        middle, half = _score_interval(columns, at, prediction.take(own))
        values = columns.unscaled(cells.values[own], at)
        low, high = (ndtr(columns.distributions.scores_of(at, values, side)) for side in _SIDES)
        truth = ndtri(low + rng.random(len(own)) * (high - low))  # anywhere among its equals
        ratios[at] = (truth - middle) / half

    def quantiles(sample: np.ndarray) -> np.ndarray:
        return np.quantile(sample, _LEVELS, method="weibull")

    pooled = quantiles(np.concatenate([*ratios, [-1.0, 1.0]]))
    return np.array([quantiles(own) if len(own) >= _ENOUGH else pooled for own in ratios])


def _score_interval(
    columns: Columns, at: int, prediction: Prediction
) -> tuple[np.ndarray, np.ndarray]:
    """The middle and the half width, in normal scores, of each prediction's interval."""
    assert columns.distributions is not None
    value = prediction.value.astype(float).clip(*columns.usual[:, at])
    least, most = columns.unscaled(
        np.array([value - prediction.error, value + prediction.error]), at
    )
    low = columns.distributions.scores_of(at, least, "low")
    high = columns.distributions.scores_of(at, most, "high")
    return (low + high) / 2, np.maximum((high - low) / 2, 1e-9)


def _weights(
    wanted: np.ndarray, offered: np.ndarray, columns: np.ndarray, width: int, robust: bool
) -> np.ndarray:
    """For each column, w in [0, 1] such that ``w * offered`` is near ``wanted`` in its cells.

    A column with few or noisy cells stays near the weight that suits all columns together, and
    with few cells in all, that stays near 1.
    """
    known = ~np.isnan(offered)
    wanted, offered, columns = wanted[known].astype(float), offered[known], columns[known]
    if robust:
        size = np.sqrt(np.abs(wanted) + np.abs(wanted - offered) + 1e-3)
        wanted, offered = wanted / size, offered / size

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(columns, values, width)

    cross, power = total(wanted * offered), total(offered**2) + 1e-12
    counts = np.maximum(np.bincount(columns, minlength=width), 1)
    common = np.clip(cross.sum() / power.sum(), 0, 1)
    common += (1 - common) * _ENOUGH / (_ENOUGH + len(columns))
    own = np.clip(cross / power, 0, 1)
    unexplained = total((wanted - own[columns] * offered) ** 2) + 5 * power / counts
    doubt = unexplained / counts / _WEIGHT_SPREAD**2
    return np.clip((cross + doubt * common) / (power + doubt), 0, 1)
