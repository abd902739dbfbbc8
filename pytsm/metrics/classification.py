"""The usual scores of predicted probabilities, in one call."""

from typing import Any

import numpy as np
import pandas as pd

from pytsm.data import names


def indicators(y: Any, classes: Any) -> np.ndarray:
    """bool [N, classes]: which class each row has, or which labels if ``y`` is [N, labels]."""
    y = np.asarray(y)
    if y.ndim == 2:
        return y.astype(bool)
    places = pd.Index(classes, dtype=object).get_indexer(pd.Index(y, dtype=object))
    if np.any(places < 0):
        raise ValueError(
            f"y has the classes {names.preview(pd.unique(y[places < 0]))}, "
            f"and the model knows {names.preview(classes)}"
        )
    return places[:, None] == np.arange(len(classes))


def scored_columns(truth: np.ndarray, multilabel: bool) -> np.ndarray:
    """The columns that have both outcomes. Of two classes, the second stands for both."""
    columns = np.flatnonzero(truth.any(0) & ~truth.all(0))
    return columns[1:] if truth.shape[1] == 2 and not multilabel else columns


def classification_scores(y: Any, probabilities: Any, classes: Any) -> dict[str, float]:
    """``auroc``, ``auprc``, ``f1``, ``precision``, ``recall``, ``accuracy`` and ``log_loss``.

    ``probabilities`` is [N, classes]. With two classes the second is the positive one. Otherwise
    the first five are means over the classes or labels that ``y`` both has and lacks.
    """
    from sklearn import metrics

    truth, chances = indicators(y, classes), np.asarray(probabilities, float)
    multilabel = np.ndim(y) == 2
    guess = chances > 0.5 if multilabel else chances.argmax(1)[:, None] == np.arange(len(classes))
    columns = scored_columns(truth, multilabel)

    def mean(score: Any, given: np.ndarray, **options: Any) -> float:
        values = [score(truth[:, column], given[:, column], **options) for column in columns]
        return float(np.mean(values)) if values else np.nan

    right = np.where(truth, chances, 1 - chances) if multilabel else chances[truth]
    return {
        "auroc": mean(metrics.roc_auc_score, chances),
        "auprc": mean(metrics.average_precision_score, chances),
        "f1": mean(metrics.f1_score, guess, zero_division=0),
        "precision": mean(metrics.precision_score, guess, zero_division=0),
        "recall": mean(metrics.recall_score, guess),
        "accuracy": float((guess == truth).all(1).mean()),
        "log_loss": float(-np.log(right.clip(np.finfo(float).eps)).mean()),
    }
