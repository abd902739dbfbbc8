"""How well clusters predict an outcome, and how far apart they lie."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

_SILHOUETTE_ROWS = 5000  # its cost is quadratic


def outcome_scores(
    y: ArrayLike, probabilities: ArrayLike, clusters: ArrayLike, prior: ArrayLike
) -> dict[str, float]:
    """Scores how well clusters predict an outcome, as the CAMELOT paper does.

    Args:
        y: Each row's class [N], as a column number of ``probabilities``.
        probabilities: [N, classes].
        clusters: Each row's cluster [N].
        prior: The classes' shares in training. F1 and recall judge the likeliest class after
            dividing by these, as training with class weights would.

    Returns:
        ``auroc``, ``f1`` and ``recall``, each a mean over the classes in ``y``, and ``nmi``,
        which compares the clusters with ``y``.

    Example:
        >>> outcome_scores(y, model.predict_proba(X), model.predict_cluster(X), [0.8, 0.2])
    """
    from sklearn import metrics

    y, probabilities = np.asarray(y), np.asarray(probabilities)
    present = np.unique(y)
    if len(present) < 2:
        raise ValueError("y needs at least two classes to be scored")
    guess = (probabilities / np.asarray(prior)).argmax(1)
    _, recall, f1, _ = metrics.precision_recall_fscore_support(
        y, guess, labels=present, average="macro", zero_division=0
    )
    aurocs = [metrics.roc_auc_score(y == label, probabilities[:, label]) for label in present]
    return {
        "auroc": float(np.mean(aurocs)),
        "f1": float(f1),
        "recall": float(recall),
        "nmi": float(metrics.normalized_mutual_info_score(y, clusters)),
    }


def separation_scores(points: ArrayLike, clusters: ArrayLike) -> dict[str, float]:
    """Scores how far apart clusters lie.

    Args:
        points: [N, features].
        clusters: Each point's cluster [N].

    Returns:
        ``silhouette`` (of a fixed sample of 5,000 points), ``davies_bouldin`` and
        ``variance_ratio``. They are NaN if there is one cluster, or one for each point.

    Example:
        >>> separation_scores(model.embed(X), model.predict_cluster(X))
    """
    from sklearn import metrics

    points, clusters = np.asarray(points), np.asarray(clusters)
    sample = np.random.default_rng(0).permutation(len(points))[:_SILHOUETTE_ROWS]

    def score(function: Callable[..., float], rows: np.ndarray | slice = slice(None)) -> float:
        defined = 1 < len(np.unique(clusters[rows])) < len(clusters[rows])
        return float(function(points[rows], clusters[rows])) if defined else np.nan

    return {
        "silhouette": score(metrics.silhouette_score, sample),
        "davies_bouldin": score(metrics.davies_bouldin_score),
        "variance_ratio": score(metrics.calinski_harabasz_score),
    }
