"""What every classifier shares: its classes, their weights, and predictions from probabilities."""

from typing import Annotated, Any

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags

from pytsm.data import names
from pytsm.data.aliases import PerRow, SeriesData
from pytsm.estimators.labelled import Labelled
from pytsm.estimators.options import Rule, number
from pytsm.tasks import Task
from pytsm.tasks.base import place_of
from pytsm.tasks.classification import Classes, Labels, classification


def _is_class_weight(value: object) -> bool:
    if isinstance(value, dict):
        return all(number(weight) and weight >= 0 for weight in value.values())
    return value is None or (isinstance(value, str) and value == "balanced")


ClassWeight = Annotated[
    dict[Any, float] | str | None,
    Rule("None, 'balanced', or a dictionary from classes to weights", _is_class_weight),
]


class Classifying(ClassifierMixin, Labelled):
    """A subclass also defines ``predict_proba``."""

    class_weight: ClassWeight = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def make_task(self, labels: pd.DataFrame) -> Task:
        """One column of ``labels`` holds classes, and several columns hold 0 and 1."""
        return classification(labels)

    @property
    def multilabel_(self) -> bool:
        """Whether ``y`` had several columns of 0 and 1."""
        return isinstance(self.task_, Labels)

    @property
    def classes_(self) -> np.ndarray:
        """The sorted classes. A multi-label model has the classes 0 and 1 for each label."""
        if isinstance(self.task_, Classes):
            return self.task_.classes
        return np.tile([0, 1], (self.task_.outputs, 1))

    @property
    def label_names_(self) -> tuple[str, ...]:
        """The names of a multi-label model's labels."""
        if not self.multilabel_:
            raise AttributeError("only a multi-label model has label_names_; see classes_")
        return self.task_.names

    def _class_weights(self, targets: np.ndarray) -> np.ndarray | None:
        """As in scikit-learn, a row with several labels gets the product of their weights."""
        if self.class_weight is None:
            return None
        classes = np.arange(2) if self.multilabel_ else self.classes_
        weights = np.ones(len(targets))
        for column in targets.reshape(len(targets), -1).T:
            known = ~np.isnan(column)
            places = column[known].astype(np.int64)
            if isinstance(self.class_weight, dict):
                each = np.ones(len(classes))
                for label, weight in self.class_weight.items():
                    each[_place_of_class(label, classes)] = weight
            else:
                counts = np.bincount(places, minlength=len(classes))
                each = len(places) / (len(classes) * np.maximum(counts, 1))
            weights[known] *= each[places]
        return weights

    def predict_proba(self, X: SeriesData) -> np.ndarray:
        """[N, classes] in the order of ``classes_``, or [N, labels] for a multi-label model."""
        raise NotImplementedError

    def predict(self, X: SeriesData) -> np.ndarray:
        """The likeliest class of each row, or 0 and 1 for each label."""
        probabilities = self.predict_proba(X)
        if self.multilabel_:
            return (probabilities > 0.5).astype(np.int64)
        return self.classes_[probabilities.argmax(1)]

    def score(self, X: SeriesData, y: PerRow, sample_weight: PerRow | None = None) -> float:
        """The accuracy on ``X``, with each row weighted by ``sample_weight`` if that is given.

        A row with several labels counts as right if all its known labels are.
        """
        truth = self.targets_for(X, y)
        right = truth == self.predict(X)
        if self.multilabel_:
            right = (right | np.isnan(truth)).all(1)
        return float(np.average(right, weights=self._score_weights(X, sample_weight)))


def _place_of_class(label: object, classes: np.ndarray) -> int:
    """A class is named by its value, or by its text as on the command line."""
    values = np.asarray(classes).tolist()
    try:
        return values.index(label) if label in values else place_of(label, values)
    except ValueError:
        raise ValueError(
            f"class_weight names {label!r}, and the classes are {names.preview(values)}"
        ) from None
