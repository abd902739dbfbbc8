"""Binary, multi-class and multi-label classification."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from pytsm.data import names
from pytsm.data.labels import label_values
from pytsm.metrics.classification import default_positive
from pytsm.modelfile import storable
from pytsm.tasks.base import (
    Task,
    TreeProblem,
    as_numbers,
    column_names,
    known_mean,
    place_of,
    refuse_empty_columns,
)

_LEAST_RATE = 1e-4


def classification(labels: pd.DataFrame) -> "Classes | Labels":
    """The task that ``y`` sets: one column holds classes, and several hold labels."""
    if labels.shape[1] > 1:
        task = Labels(column_names(labels))
        refuse_empty_columns(task.targets(labels), task.names)
        return task
    values = label_values(labels)
    if values.dtype.kind == "f" and not np.all(np.isfinite(values) & (values == values.round())):
        raise ValueError("y holds continuous numbers; use a Regressor, or cut them into classes")
    classes, counts = np.unique(values, return_counts=True)
    if len(classes) < 2:
        raise ValueError(
            f"y needs at least two classes, and has {names.preview(classes) or 'none'}"
        )
    return Classes(column_names(labels), classes, default_positive(classes, counts))


@storable("Classes")
@dataclass(frozen=True)
class Classes(Task):
    """Each row is of one class. The outputs are the logits of the classes."""

    classes: np.ndarray
    # Of two classes, the place of the event: the second, or the rarer text. Old files lack it.
    positive: int | None

    @property
    def outputs(self) -> int:
        return len(self.classes)

    def truth(self, labels: pd.DataFrame) -> np.ndarray:
        return label_values(labels)

    def targets(self, labels: pd.DataFrame) -> np.ndarray:
        """int64 [N]: the place of each row's class."""
        codes, distinct = pd.factorize(self.truth(labels))
        places = pd.Index(self.classes, dtype=object).get_indexer(pd.Index(distinct, dtype=object))
        if np.any(places < 0):
            raise ValueError(
                f"y has the classes {names.preview(distinct[places < 0])}, "
                f"and the model knows {names.preview(self.classes)}"
            )
        return places[codes].astype(np.int64)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, targets, reduction="none")

    def start(self, targets: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        totals = np.bincount(targets, weights, self.outputs)
        return np.log(np.maximum(totals / totals.sum(), _LEAST_RATE))

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1)

    def tree_problems(self, targets: np.ndarray) -> list[TreeProblem]:
        if self.outputs == 2:
            return [TreeProblem("binary", targets, np.array([[-0.5, 0.5]]))]
        return [TreeProblem("multiclass", targets, np.eye(self.outputs))]

    def explained(self, target: object, outputs: Tensor) -> tuple[Tensor, np.ndarray]:
        """A class's logit less the mean of the others'. By default the event, or the likeliest."""
        places = outputs.argmax(1)
        if target is not None or self.outputs == 2:
            event = 1 if self.positive is None else self.positive
            places[:] = event if target is None else place_of(target, self.classes)
        chosen = functional.one_hot(places, self.outputs).to(outputs)
        return chosen - (1 - chosen) / (self.outputs - 1), self.classes[places.cpu().numpy()]


@storable("Labels")
@dataclass(frozen=True)
class Labels(Task):
    """Each row has any of several labels, some perhaps unknown. The outputs are their logits."""

    def truth(self, labels: pd.DataFrame) -> np.ndarray:
        values = self.targets(labels)
        return values if np.isnan(values).any() else values.astype(np.int64)

    def targets(self, labels: pd.DataFrame) -> np.ndarray:
        wrong = ValueError("y has several columns, so each must hold only 0 and 1, or NaN")
        try:
            values = as_numbers(labels)
        except ValueError:
            raise wrong from None
        if not np.isin(values[~np.isnan(values)], (0, 1)).all():
            raise wrong
        return values.astype(np.float32)

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(outputs, targets, reduction="none")

    def start(self, targets: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        rates = known_mean(targets, weights).clip(_LEAST_RATE, 1 - _LEAST_RATE)
        return np.log(rates / (1 - rates))

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """Each row's rarest label, or -1."""
        has = targets == 1
        return np.where(has.any(1), (has / np.maximum(has.sum(0), 1)).argmax(1), -1)

    def predictions(self, outputs: Tensor) -> Tensor:
        return torch.sigmoid(outputs)

    def tree_problems(self, targets: np.ndarray) -> list[TreeProblem]:
        pairs = zip(targets.T, np.eye(self.outputs), strict=True)
        return [TreeProblem("binary", column, output[None]) for column, output in pairs]
