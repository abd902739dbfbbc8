"""A multivariate normal, fitted by EM to rows with gaps. It fills small and linear tables best."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.special import ndtri

from pytsm.nn.gain import ERROR_QUANTILE

MAX_COLUMNS = 1024
_RIDGES = (0.3, 0.1, 0.03, 0.01, 1e-3, 1e-4, 1e-5)  # shares of each column's variance
_ROUNDS = 4  # of EM for each ridge
_CHUNK = 1 << 20  # entries of the blocks that are inverted together
_BUDGET = 1 << 23  # of those in a round of EM

Gaussian = tuple[np.ndarray, np.ndarray]  # the mean [D] and the precision [D, D]


def _conditionals(
    centered: np.ndarray, precision: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Fills ``centered`` in place with conditional means.

    Yields rows [R, 1] that have k gaps, the gaps' columns [R, k], and their covariance [R, k, k].
    """
    missing = np.isnan(centered)
    centered[missing] = 0
    counts = missing.sum(1)
    # NumPy's product would leave its own threads spinning beside the network's.
    factor = torch.tensor(precision, device="cpu")
    for k in np.unique(counts[counts > 0]):
        alike = np.flatnonzero(counts == k)
        for rows in np.array_split(alike, min(len(alike), -(-len(alike) * k * k // _CHUNK))):
            gaps = np.nonzero(missing[rows])[1].reshape(-1, k)
            covariance = np.linalg.inv(precision[gaps[:, :, None], gaps[:, None, :]])
            pull = np.take_along_axis((torch.from_numpy(centered[rows]) @ factor).numpy(), gaps, 1)
            centered[rows[:, None], gaps] = -(covariance @ pull[..., None])[..., 0]
            yield rows[:, None], gaps, covariance


def conditional(gaussian: Gaussian, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each missing cell's mean given its row, and a quantile of its absolute error."""
    mean, precision = gaussian
    centered, variance = x - mean, np.zeros(x.shape)
    for rows, gaps, covariance in _conditionals(centered, precision):
        variance[rows, gaps] = covariance.diagonal(0, 1, 2)
    return centered + mean, ndtri(0.5 + ERROR_QUANTILE / 2) * np.sqrt(variance)


def improve(gaussian: Gaussian, x: np.ndarray, ridge: np.ndarray) -> Gaussian:
    """A few rounds of EM, with ``ridge`` [D] added to the variances."""
    mean, precision = gaussian
    width = len(mean)
    for _ in range(_ROUNDS):
        centered, unexplained = x - mean, np.zeros(width * width)
        for _, gaps, covariance in _conditionals(centered, precision):
            entries = gaps[:, :, None] * width + gaps[:, None, :]
            unexplained += np.bincount(entries.ravel(), covariance.ravel(), width * width)
        move = centered.mean(0)
        centered -= move
        scatter = (centered.T @ centered + unexplained.reshape(width, width)) / len(x)
        mean, precision = mean + move, np.linalg.inv(scatter + np.diag(ridge))
    return mean, precision


def fit(x: np.ndarray, held: np.ndarray, rng: np.random.Generator) -> tuple[Gaussian, Gaussian]:
    """Fits without the cells ``held``, which choose the ridge, and then with them."""
    gaps = np.isnan(x).sum(1)
    count = min(max(2000, 40 * x.shape[1]), int(_BUDGET / max(np.mean(gaps**2), 1)))
    rows = rng.permutation(len(x))[: max(count, 2)]
    whole, held = x[rows].astype(float), held[rows]
    shown = np.where(held, np.nan, whole)
    variance = np.nanvar(x, 0, dtype=float) + 1e-6
    gaussian = np.nanmean(x, 0, dtype=float), np.diag(1 / variance)
    scored = held.any(1)
    best = np.inf, gaussian, _RIDGES[0]
    for ridge in _RIDGES:
        gaussian = improve(gaussian, shown, ridge * variance)
        errors = (conditional(gaussian, shown[scored])[0] - whole[scored])[held[scored]]
        if (error := np.abs(errors).sum()) >= best[0]:
            break
        best = error, gaussian, ridge
    _, gaussian, ridge = best
    return gaussian, improve(gaussian, whole, ridge * variance)
