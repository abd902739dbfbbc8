"""What the held-out cells teach: how far to trust a simple fill, and how errors are spread."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from pytsm.modelfile import storable

_LEVELS = 200  # quantiles that are kept of each column's errors
_ENOUGH = 30  # held-out cells for a column to have errors of its own
_WEIGHT_SPREAD = 0.25  # how far columns' weights are expected to lie from their common one


class Prediction(NamedTuple):
    """For each cell [rows, columns], on the network's scale."""

    value: np.ndarray  # a number or a class number
    error: np.ndarray  # an absolute error that is seldom exceeded


@storable("Calibration")
@dataclass(frozen=True)
class Calibration:
    weights: np.ndarray  # [columns] of the simple fill, against the network's
    errors: np.ndarray  # [columns, _LEVELS] quantiles of the error over `Prediction.error`

    @classmethod
    def fit(
        cls,
        truth: np.ndarray,
        network: Prediction,
        simple: Prediction | None,
        robust: bool,
    ) -> Self:
        """``truth`` is NaN but for held-out numbers. ``robust`` weighs by absolute error."""
        weights = np.zeros(truth.shape[1])
        if simple is not None:
            weights = _weights(truth - network.value, simple.value - network.value, robust)
        value, error = cls(weights, np.empty(0)).blend(network, simple)
        ratios = [column[~np.isnan(column)] for column in ((truth - value) / error).T]
        pooled = np.concatenate([*ratios, [-1.0, 1.0]])
        levels = (np.arange(_LEVELS) + 0.5) / _LEVELS
        samples = (own if len(own) >= _ENOUGH else pooled for own in ratios)
        return cls(weights, np.array([np.quantile(s, levels, method="weibull") for s in samples]))

    def blend(self, network: Prediction, simple: Prediction | None) -> Prediction:
        """NaN in ``simple`` leaves the network's alone."""
        if simple is None:
            return network
        weights = self.weights.astype(np.float32)
        pairs = zip(network, simple, strict=True)
        return Prediction(*(ours + weights * np.nan_to_num(other - ours) for ours, other in pairs))

    def draw(self, prediction: Prediction, levels: np.ndarray) -> np.ndarray:
        """The values at these levels, between 0 and 1, of each cell's distribution."""
        count = self.errors.shape[1]
        at = (levels * count - 0.5).clip(0, count - 1.001)
        below, columns = at.astype(int), np.arange(len(self.errors))
        low, high = self.errors[columns, below], self.errors[columns, below + 1]
        return prediction.value + prediction.error * (low + (at - below) * (high - low))


def _weights(wanted: np.ndarray, offered: np.ndarray, robust: bool) -> np.ndarray:
    """For each column, w in [0, 1] such that ``w * offered`` is near ``wanted``.

    A column with few or noisy cells stays near the weight that suits all columns together, and
    with few cells in all, that stays near 1.
    """
    known = ~np.isnan(wanted + offered)
    wanted, offered = (np.where(known, part, 0).astype(float) for part in (wanted, offered))
    if robust:
        size = np.sqrt(np.abs(wanted) + np.abs(wanted - offered) + 1e-3)
        wanted, offered = wanted / size, offered / size
    cross, power = (wanted * offered).sum(0), (offered**2).sum(0) + 1e-12
    counts = np.maximum(known.sum(0), 1)
    common = np.clip(cross.sum() / power.sum(), 0, 1)
    common += (1 - common) * _ENOUGH / (_ENOUGH + known.sum())
    left = ((wanted - np.clip(cross / power, 0, 1) * offered) ** 2).sum(0) + 5 * power / counts
    doubt = left / counts / _WEIGHT_SPREAD**2
    return np.clip((cross + doubt * common) / (power + doubt), 0, 1)
