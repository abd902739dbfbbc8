"""How well clusters predict an outcome, and how far apart they lie."""

from typing import Any

import numpy as np
from sklearn import metrics

_SILHOUETTE_ROWS = 5000  # its cost is quadratic


def outcome_scores(y: Any, probabilities: Any, clusters: Any, prior: Any) -> dict[str, float]:
    """``auroc``, ``f1`` and ``recall``, each a mean over the classes in ``y``, and ``nmi``.

    ``y`` holds columns of ``probabilities`` [N, classes]. F1 and recall judge the likeliest class
    after dividing by ``prior``, the classes' shares in training, as class-weighted training would.
    NMI compares the clusters with ``y``.
    """
    y, probabilities = np.asarray(y), np.asarray(probabilities)
    present = np.unique(y)
    if len(present) < 2:
        raise ValueError("y needs at least two classes to be scored")
    _, recall, f1, _ = metrics.precision_recall_fscore_support(
        y, (probabilities / prior).argmax(1), labels=present, average="macro", zero_division=0
    )
    aurocs = [metrics.roc_auc_score(y == label, probabilities[:, label]) for label in present]
    return {
        "auroc": float(np.mean(aurocs)),
        "f1": float(f1),
        "recall": float(recall),
        "nmi": float(metrics.normalized_mutual_info_score(y, clusters)),
    }


def separation_scores(points: Any, clusters: Any) -> dict[str, float]:
    """``silhouette``, ``davies_bouldin`` and ``variance_ratio`` of clusters of ``points`` [N, P].

    They are NaN if there is one cluster, or one for each point. The silhouette is taken over a
    fixed sample of 5,000 points.
    """
    points, clusters = np.asarray(points), np.asarray(clusters)
    sample = np.random.default_rng(0).permutation(len(points))[:_SILHOUETTE_ROWS]

    def score(function: Any, rows: Any = slice(None)) -> float:
        defined = 1 < len(np.unique(clusters[rows])) < len(clusters[rows])
        return float(function(points[rows], clusters[rows])) if defined else np.nan

    return {
        "silhouette": score(metrics.silhouette_score, sample),
        "davies_bouldin": score(metrics.davies_bouldin_score),
        "variance_ratio": score(metrics.calinski_harabasz_score),
    }
