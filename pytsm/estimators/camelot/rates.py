"""Each cluster's outcome probabilities, from its members."""

import numpy as np

Split = tuple[np.ndarray, np.ndarray]  # training and validation rows

_PREDICTOR_MEMBERS = 10  # how many members' worth the predictor counts for
_BLENDS = np.linspace(0, 0.3, 16)


def outcome_counts(clusters: np.ndarray, y: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """[clusters, classes]: how many members each cluster has of each class."""
    return np.bincount(clusters * shape[1] + y, minlength=shape[0] * shape[1]).reshape(shape)


def held_out_loss(counts: np.ndarray, clusters: np.ndarray, y: np.ndarray) -> float:
    """The cross-entropy of rows that are predicted by their clusters' ``counts``."""
    return float(-np.log(counts[clusters, y] / counts.sum(1)[clusters]).mean())


def outcome_rates(
    clusters: np.ndarray, y: np.ndarray, predicted: np.ndarray, split: Split
) -> np.ndarray:
    """[clusters, classes]: the members' rates, which lean on ``predicted`` where they are few.

    Training sorts its own rows too well, so the rates are blended with the cohort's by the least
    amount that suits the validation rows to within chance.
    """
    training, validation = split
    prior = np.bincount(y) / len(y)

    def rates(rows: np.ndarray | slice, blend: float) -> np.ndarray:
        counts = outcome_counts(clusters[rows], y[rows], predicted.shape)
        counts = counts + _PREDICTOR_MEMBERS * predicted + 0.5  # no cluster is ever certain
        return (1 - blend) * counts / counts.sum(1, keepdims=True) + blend * prior

    if not len(validation):
        return rates(slice(None), 0.0)
    held_out = clusters[validation], y[validation]
    losses = np.array([held_out_loss(rates(training, blend), *held_out) for blend in _BLENDS])
    return rates(slice(None), _BLENDS[np.argmax(losses <= losses.min() + 1 / len(validation))])
