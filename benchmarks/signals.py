"""Simulated signals, and the exact searches that pytsm.find is timed against."""

import numpy as np
from scipy import signal


def autoregressive(steps, variables=1, memory=0.98, seed=0):
    """float32 [steps, variables] of AR(1) noise, which is white without memory."""
    noise = np.random.default_rng(seed).standard_normal((steps, variables), np.float32)
    return np.ascontiguousarray(signal.lfilter(np.float32([1]), np.float32([1, -memory]), noise, 0))


def stumpy_profile(query, x, metric):
    """The distance from ``query`` [L, D] to each run of float64 ``x`` [D, T], with scale=1."""
    import stumpy

    pairs = zip(query.T.astype(float), x, strict=True)
    profiles = [stumpy.mass(own, column, normalize=metric == "shape") for own, column in pairs]
    return profiles[0] if len(profiles) == 1 else np.sqrt(sum(map(np.square, profiles)))


class OverlapAdd:
    """Squared distances from a float32 FFT, with the history's sliding sums ready beforehand."""

    def __init__(self, x, length, metric):
        self.columns, self.metric = np.ascontiguousarray(x.T), metric
        totals = [np.cumsum(np.pad(x.T, ((0, 0), (1, 0))).astype(float) ** p, 1) for p in (1, 2)]
        sums, squares = (total[:, length:] - total[:, :-length] for total in totals)
        self.squares = squares.sum(0).astype(np.float32)
        self.factors = (2 / np.sqrt(squares / length - (sums / length) ** 2)).astype(np.float32)

    def profile(self, query):
        shape = self.metric == "shape"
        query = (query - query.mean(0)) / query.std(0) if shape else query
        total = 2 * query.size if shape else self.squares + np.square(query).sum()
        for own, column, factors in zip(query.T, self.columns, self.factors, strict=True):
            products = signal.oaconvolve(column, own[::-1], "valid")
            products *= factors if shape else 2
            total = np.subtract(total, products, out=products)
        return total
