"""The usual scores of predicted numbers and quantiles."""

from collections.abc import Callable, Sequence

import numpy as np

from pytsm.metrics.bootstrap import GroupedRows, Scorer


def central_place(quantiles: Sequence[float]) -> int:
    """The place of the quantile that stands for a single prediction; 0 if there are none."""
    return int(np.abs(np.array(quantiles or [0.5]) - 0.5).argmin())


def number_scorer(
    truth: np.ndarray,
    values: np.ndarray,
    targets: Sequence[str],
    quantiles: Sequence[float],
    rows: GroupedRows,
) -> Scorer:
    """Scores each target of ``truth`` [N, targets] where it is known.

    ``values`` is [N, targets, quantiles], or [N, targets, 1] without ``quantiles``.
    """
    if not np.isfinite(values).all():
        raise ValueError("the predictions must be finite numbers")
    scorers = {
        target: _target_scorer(truth[known, at], values[known, at], quantiles, rows.where(known))
        for at, (target, known) in enumerate(zip(targets, ~np.isnan(truth.T), strict=True))
    }
    return lambda counts: {
        (metric, target): scores
        for target, scorer in scorers.items()
        for metric, scores in scorer(counts).items()
    }


def _target_scorer(
    truth: np.ndarray, values: np.ndarray, quantiles: Sequence[float], rows: GroupedRows
) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
    errors = truth[:, None] - values
    error = errors[:, central_place(quantiles)]
    offsets = truth - truth[:1]  # from any one value, which keeps the variance accurate
    of_quantiles = {}
    if levels := list(quantiles):
        of_quantiles["pinball"] = (errors * (np.array(levels) - (errors < 0))).mean(1)
    if len(levels) > 1:
        of_quantiles["coverage"] = (values.min(1) <= truth) & (truth <= values.max(1))
    means = rows.means(
        mae=np.abs(error), squared=error**2, offset=offsets, spread=offsets**2, **of_quantiles
    )

    def score(counts: np.ndarray) -> dict[str, np.ndarray]:
        mean = means(counts)
        variance = mean["spread"] - mean["offset"] ** 2
        r2 = np.where(variance > 1e-12 * mean["spread"], 1 - mean["squared"] / variance, np.nan)
        scores = {"mae": mean["mae"], "rmse": np.sqrt(mean["squared"]), "r2": r2}
        return scores | {name: mean[name] for name in of_quantiles}

    return score
