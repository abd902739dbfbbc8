"""What a model predicted for some rows, in one form whatever made it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from pytsm.data.aliases import PerRow, SeriesData
from pytsm.data.labels import label_table
from pytsm.estimators.labelled import Labelled
from pytsm.metrics.bootstrap import GroupedRows, Scorer
from pytsm.metrics.classification import (
    class_scorer,
    default_positive,
    indicators,
    label_scorer,
    positive_place,
    refuse_positive,
)
from pytsm.metrics.regression import number_scorer
from pytsm.tasks import Task
from pytsm.tasks.base import as_numbers, column_names
from pytsm.tasks.classification import Classes, Labels, classification


@dataclass(frozen=True)
class Predictions:
    task: Task
    values: np.ndarray  # probabilities [N, classes or labels], or numbers [N, targets, each]
    quantiles: tuple[float, ...] = ()  # what the numbers of a target are, if not its one value

    @classmethod
    def of_model(cls, model: Labelled, X: SeriesData) -> Self:
        model.check_fitted()
        task = model.task_
        if isinstance(task, Classes | Labels):
            return cls(task, model.predict_proba(X))
        quantiles = model.options_.get("quantiles")
        levels = () if quantiles is None else tuple(map(float, quantiles))
        return cls(task, _by_target(model.predict(X), len(X), task, len(levels) or 1), levels)

    @property
    def are_probabilities(self) -> bool:
        return isinstance(self.task, Classes | Labels)

    @property
    def names(self) -> list[str]:
        """The classes, labels or targets along the second axis of ``values``."""
        task = self.task
        return list(map(str, task.classes if isinstance(task, Classes) else task.names))

    def positive(self, labels: pd.DataFrame, chosen: object = None) -> int | None:
        """The place of the class that is scored against the rest; None if there is no such one."""
        if not isinstance(self.task, Classes):
            refuse_positive(chosen)
            return None
        if chosen is not None:
            return positive_place(chosen, self.task.classes)
        if self.task.outputs != 2:
            return None
        if self.task.positive is None:
            return default_positive(self.task.classes, self.truth(labels).sum(0))
        return self.task.positive

    def truth(self, labels: pd.DataFrame) -> np.ndarray:
        """float64 [N, names]: the true numbers, or 0 and 1, with NaN where unknown."""
        labels = self.task.in_order(labels)
        if isinstance(self.task, Classes):
            return indicators(self.task.truth(labels), self.task.classes).astype(float)
        if isinstance(self.task, Labels):
            return self.task.targets(labels).astype(float)
        return as_numbers(labels)

    def scorer(self, labels: pd.DataFrame, rows: GroupedRows, positive: object = None) -> Scorer:
        truth, place = self.truth(labels), self.positive(labels, positive)
        if isinstance(self.task, Classes):
            return class_scorer(truth == 1, self.values, self.task.classes, place, rows)
        if isinstance(self.task, Labels):
            return label_scorer(truth, self.values, self.names, rows)
        return number_scorer(truth, self.values, self.names, self.quantiles, rows)


Models: TypeAlias = (
    BaseEstimator | Sequence[BaseEstimator] | Mapping[str, BaseEstimator | Predictions | PerRow]
)


def named_models(models: Models) -> dict[str, Any]:
    """One model, a list or a dictionary of them, by name. A list's are named by their classes."""
    if isinstance(models, Mapping):
        named = {str(name): model for name, model in models.items()}
    else:
        listed = list(models) if isinstance(models, Sequence) else [models]
        if not all(hasattr(model, "predict") for model in listed):
            raise TypeError("expected models; name predictions in a dictionary: {'mine': risks}")
        kinds = [type(model).__name__ for model in listed]
        named = {
            f"{kind} {kinds[: at + 1].count(kind)}" if kinds.count(kind) > 1 else kind: model
            for at, (kind, model) in enumerate(zip(kinds, listed, strict=True))
        }
    if not named:
        raise ValueError("give at least one model")
    return named


def predictions_by_name(
    models: dict[str, Any], X: SeriesData, labels: pd.DataFrame, positive: object = None
) -> dict[str, Predictions]:
    """The predictions of pytsm's models, of scikit-learn's, and those that are given as numbers."""
    made = {}
    for name, model in models.items():
        if isinstance(model, Predictions):
            made[name] = model
        elif isinstance(model, Labelled):
            made[name] = Predictions.of_model(model, X)
        elif hasattr(model, "predict"):
            made[name] = _of_other_model(model, X, labels)
    example = next(iter(made.values()), None)
    for name in [name for name in models if name not in made]:
        values = as_numbers(label_table(X, models[name], f"models[{name!r}]"))
        task = example.task if example else _task_of_numbers(values, labels)
        made[name] = _of_numbers(values, task, labels, positive)
    if len({each.are_probabilities for each in made.values()}) > 1:
        raise ValueError("classifiers and regressors have different scores; give each kind alone")
    return {name: made[name] for name in models}


def shared_positive(
    predictions: dict[str, Predictions], labels: pd.DataFrame, chosen: object
) -> object:
    """The class on which all models are scored: the chosen one, or else the first model's."""
    first = next(iter(predictions.values()))
    place = first.positive(labels, chosen)
    return None if place is None else first.names[place]


def _of_other_model(model: BaseEstimator, X: SeriesData, labels: pd.DataFrame) -> Predictions:
    """A model that follows scikit-learn's rules, such as a pipeline or a grid search."""
    names = column_names(labels)
    if not hasattr(model, "predict_proba"):
        return Predictions(Task(names), _by_target(model.predict(X), len(X), Task(names), 1))
    if len(names) > 1:
        return Predictions(Labels(names), model.predict_proba(X))
    task = classification(labels)
    assert isinstance(task, Classes)
    classes = np.asarray(model.classes_)
    return Predictions(Classes(names, classes, task.positive), model.predict_proba(X))


def _task_of_numbers(values: np.ndarray, labels: pd.DataFrame) -> Task:
    """They are probabilities if ``y`` has two values, or if they have a column for each class."""
    two_values = labels.stack().dropna().nunique() <= 2
    if two_values or values.shape[1] > labels.shape[1]:
        return classification(labels)
    return Task(column_names(labels))


def _of_numbers(
    values: np.ndarray, task: Task, labels: pd.DataFrame, positive: object
) -> Predictions:
    """One column for two classes holds the probability of the positive one."""
    given = Predictions(task, values)
    if not given.are_probabilities:
        return Predictions(task, _by_target(values, len(values), task, 1))
    if isinstance(task, Classes) and task.outputs == 2 and values.shape[1] == 1:
        is_positive = np.arange(2) == given.positive(labels, positive)
        return Predictions(task, np.where(is_positive, values, 1 - values))
    return given


def _by_target(values: np.ndarray, rows: int, task: Task, each: int) -> np.ndarray:
    if np.size(values) != rows * len(task.names) * each:
        raise ValueError(
            f"predictions of shape {np.shape(values)} cannot be compared with {rows:,} rows of "
            f"{len(task.names)} target(s)"
        )
    return np.asarray(values, float).reshape(rows, len(task.names), each)
