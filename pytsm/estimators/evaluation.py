"""Scores several models in one table, with bootstrap intervals."""

import time
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone

from pytsm.data.aliases import PerRow, SeriesData
from pytsm.data.labels import label_values
from pytsm.data.sequences import Sequences
from pytsm.estimators.labelled import Labelled, known_labels, row_groups, row_weights
from pytsm.estimators.options import Rule, Whole, check_options, number, whole
from pytsm.estimators.predictions import (
    Models,
    Predictions,
    named_models,
    predictions_by_name,
    shared_positive,
)
from pytsm.metrics.bootstrap import ALL, GroupedRows, interval, resampled_scores, scores_of
from pytsm.tasks.classification import Labels, classification


class _Options:
    folds: Annotated[int, Rule("a whole number from 2", lambda v: whole(v) and v >= 2)] | None
    n_bootstrap: Whole
    confidence: Annotated[float, Rule("between 0 and 1", lambda v: number(v) and 0 < v < 1)]


def evaluate(
    models: Models,
    X: SeriesData,
    y: PerRow,
    groups: PerRow | None = None,
    sample_weight: PerRow | None = None,
    *,
    positive: object = None,
    folds: int | None = None,
    n_bootstrap: int = 1000,
    confidence: float = 0.95,
    random_state: int | None = 0,
) -> pd.DataFrame:
    """Scores one or several models on labelled rows, with bootstrap intervals drawn by series.

    Args:
        models: A fitted model, a list of them, or a dictionary by name. A dictionary may also hold
            predictions from elsewhere, which are matched to the rows as ``y`` is.
        X: Rows that the models were not fitted on.
        y: Their labels, as ``fit`` takes them.
        groups: What several series have in common, such as a patient. The bootstrap and the folds
            never split a group, nor a series.
        sample_weight: How much each row counts.
        positive: The class that is scored against the rest. Of two classes it is by default the
            second, or for text the one that was rarer in training.
        folds: Cross-validates instead: copies of the models are fitted this many times, and each
            row is predicted by a copy that did not see it.
        n_bootstrap: How many resamples make the intervals. With 0 there are none.
        confidence: The share of resamples that an interval holds.
        random_state: The seed of the resamples and the folds.

    Returns:
        A table of ``metric``, ``value``, ``low``, ``high``, ``target`` and ``model``. ``target``
        names the positive class, the label or the predicted number. With several models,
        ``difference``, ``difference_low`` and ``difference_high`` compare each with the first on
        the same resamples.

        Classes and labels get ``auroc``, ``auprc``, ``f1``, ``precision``, ``recall``,
        ``accuracy``, ``log_loss`` and ``brier``. Numbers get ``mae``, ``rmse`` and ``r2``, and
        quantiles also ``pinball`` and the ``coverage`` of the outermost two. ``folds`` adds the
        mean ``fit_seconds``.

    Example:
        >>> pytsm.evaluate({"blend": model, "last year's": old}, new, died)
    """
    check_options(_Options, {"folds": folds, "n_bootstrap": n_bootstrap, "confidence": confidence})
    named, labels = named_models(models), known_labels(X, y)
    series = X.groups if isinstance(X, Sequences) else np.arange(len(labels))
    rows = GroupedRows.of(row_groups(X, series, groups), row_weights(X, sample_weight))
    rng, seconds = np.random.default_rng(random_state), {}
    if folds:
        weights = None if sample_weight is None else rows.weights
        row_folds = _folds(rows, labels, folds, rng)
        validation = _CrossValidation(X, labels, rows.groups, weights, row_folds)
        for name, model in named.items():
            if hasattr(model, "fit"):
                named[name], seconds[name] = validation.predictions(model)

    predictions = predictions_by_name(named, X, labels, positive)
    positive = shared_positive(predictions, labels, positive)
    scorers = [each.scorer(labels, rows, positive) for each in predictions.values()]
    values = [scores_of(scorer, rows) for scorer in scorers]
    count = n_bootstrap if rows.group_count > 1 else 0  # one series has nothing to be drawn from
    resampled = resampled_scores(scorers, rows, count, rng)
    table = _table(list(predictions), values, resampled or [{}] * len(scorers), confidence)
    if seconds:
        timings = {"metric": "fit_seconds", "value": list(seconds.values()), "target": ALL}
        timed = pd.DataFrame(timings | {"model": list(seconds)})
        table = pd.concat([table, timed], ignore_index=True)
    return table


def _table(
    names: list[str],
    values: list[dict[tuple[str, str], float]],
    resampled: list[dict[tuple[str, str], np.ndarray]],
    confidence: float,
) -> pd.DataFrame:
    """The lines of a metric stand together, so that the models are easy to compare."""
    lines, nothing = [], np.array([np.nan])
    for key in dict.fromkeys(key for scores in values for key in scores):
        metric, target = key
        for place, name in enumerate(names):
            if key not in values[place]:
                continue
            value, draws = values[place][key], resampled[place].get(key, nothing)
            low, high = interval(draws, confidence)
            line = {"metric": metric, "value": value, "low": low, "high": high}
            line |= {"target": target, "model": name}
            if place:
                low, high = interval(draws - resampled[0].get(key, nothing), confidence)
                difference = value - values[0].get(key, np.nan)
                line |= {"difference": difference, "difference_low": low, "difference_high": high}
            lines.append(line)
    return pd.DataFrame(lines)


def _folds(
    rows: GroupedRows, labels: pd.DataFrame, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Each row's fold. Groups are dealt out in order of their rarest label, to balance those."""
    if rows.group_count < count:
        raise ValueError(f"folds={count} needs as many series or groups, not {rows.group_count}")
    codes = pd.factorize(labels.iloc[:, 0], sort=True, use_na_sentinel=False)[0]
    rarity = np.argsort(np.argsort(np.bincount(codes), kind="stable"))
    rarest = pd.Series(rarity[codes]).groupby(rows.groups).min().to_numpy()
    order = np.lexsort([rng.permutation(rows.group_count), rarest])
    return (np.argsort(order) % count)[rows.groups]


@dataclass(frozen=True)
class _CrossValidation:
    X: SeriesData
    labels: pd.DataFrame
    groups: np.ndarray
    weights: np.ndarray | None
    folds: np.ndarray  # of each row

    def predictions(self, model: BaseEstimator) -> tuple[Predictions, float]:
        """Each row's prediction from a copy fitted on the other folds, and a fit's mean seconds."""
        parts, seconds = [], []
        for fold in range(self.folds.max() + 1):
            held = np.flatnonzero(self.folds == fold)
            start = time.perf_counter()
            fitted = self._fitted(model, np.flatnonzero(self.folds != fold))
            seconds.append(time.perf_counter() - start)
            (part,) = predictions_by_name({"": fitted}, self.X[held], self.labels).values()
            parts.append(self._of_all_classes(part))
        order = np.argsort(np.argsort(self.folds, kind="stable"))
        values = np.concatenate([part.values for part in parts])[order]
        return replace(parts[0], values=values), float(np.mean(seconds))

    def _fitted(self, model: BaseEstimator, rows: np.ndarray) -> BaseEstimator:
        X, labels = self.X[rows], self.labels.iloc[rows]
        options = {} if self.weights is None else {"sample_weight": self.weights[rows]}
        if not isinstance(model, Labelled):
            return clone(model).fit(X, label_values(labels), **options)
        index = pd.Index(X.ids if isinstance(X, Sequences) else range(len(rows)), name="id")
        return clone(model).fit(X, labels.set_axis(index), self.groups[rows], **options)

    def _of_all_classes(self, part: Predictions) -> Predictions:
        """A class that the other folds lack gets the probability 0."""
        task = classification(self.labels) if part.are_probabilities else None
        if task is None or isinstance(task, Labels):
            return part
        table = pd.DataFrame(part.values, columns=part.names)
        columns = list(map(str, task.classes))
        return Predictions(task, table.reindex(columns=columns, fill_value=0.0).to_numpy())
