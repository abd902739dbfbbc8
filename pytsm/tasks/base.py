"""What a task is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pytsm.data import names
from pytsm.modelfile import storable
from pytsm.nn.linear import Linear


class TreeProblem(NamedTuple):
    """What one set of boosted trees learns, and where its scores go among the task's outputs."""

    objective: Any  # as ``Trees.fit`` takes it
    targets: np.ndarray  # [N], NaN where unknown
    to_outputs: np.ndarray  # [the trees' scores, the task's outputs]
    alpha: float = 0.5


@dataclass(frozen=True)
class Task:
    """Owns a supervised model's targets, head, loss and predictions.

    A subclass defines ``losses``, and overrides whichever other methods it needs. By default
    there is an output for each column of ``y``, and NaN in ``y`` means unknown. A subclass's
    dataclass fields are saved with the model.

    Args:
        names: The names of the columns of ``y``.

    Example:
        >>> class Counts(pytsm.tasks.Task):
        ...     def losses(self, outputs, targets):
        ...         return outputs.exp() - targets * outputs
    """

    names: tuple[str, ...]  # of y's columns; "0", "1" and so on for an array

    def __init_subclass__(cls) -> None:
        if not cls.__module__.startswith("pytsm."):
            storable(f"own {cls.__name__}")(cls)  # a user's task must not take the tag of ours

    @property
    def outputs(self) -> int:
        """How many numbers the head gives for each row."""
        return len(self.names)

    def head(self, width: int) -> Linear:
        """The layer from a row's vector to its outputs."""
        return Linear(width, self.outputs)

    def in_order(self, labels: pd.DataFrame) -> pd.DataFrame:
        """The columns of a new ``y`` in the order of ``names``."""
        if labels.shape[1] != len(self.names):
            raise ValueError(f"y must have {len(self.names)} column(s) of labels, as it had in fit")
        given, unnamed = column_names(labels), tuple(map(str, range(len(self.names))))
        if len(given) == 1 or unnamed in (given, self.names):
            return labels
        places = names.positions(self.names, given)
        if np.any(places < 0):
            raise ValueError(f"y must have the columns {names.preview(self.names)}")
        return labels.iloc[:, places]

    def truth(self, labels: pd.DataFrame) -> np.ndarray:
        """``y`` in the form of a prediction: [N], or [N, columns] with NaN where unknown."""
        values = as_numbers(labels)
        return values[:, 0] if len(self.names) == 1 else values

    def targets(self, labels: pd.DataFrame) -> np.ndarray:
        """``y`` as the loss takes it: float32 [N, columns]."""
        return as_numbers(labels).astype(np.float32)

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss of each target, [R, columns]. Unknown targets are given as 0, and left out."""
        raise NotImplementedError

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss of each row, [R]."""
        known = ~targets.isnan()
        return (self.losses(outputs, targets.nan_to_num()) * known).mean(1)

    def start(self, targets: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        """The outputs with which training starts, [outputs]."""
        return np.zeros(self.outputs)

    def strata(self, targets: np.ndarray) -> np.ndarray | None:
        """A class for each row, of which validation takes equal shares."""
        return None

    def predictions(self, outputs: Tensor) -> Tensor:
        """What the model predicts from float64 outputs [..., outputs]."""
        return outputs

    def tree_problems(self, targets: np.ndarray) -> list[TreeProblem]:
        """What boosted trees would learn of this task. With none, the networks predict alone."""
        return []

    def explained(self, target: object, outputs: Tensor) -> tuple[Tensor, np.ndarray]:
        """What to explain: each row's factors [R, outputs] on its outputs, and the name of that."""
        place = 0 if target is None else place_of(target, self.names)
        factors = torch.zeros_like(outputs)
        factors[:, place] = 1
        return factors, np.full(len(outputs), self.names[place], object)


def column_names(labels: pd.DataFrame) -> tuple[str, ...]:
    return names.distinct(labels.columns, "y")


def place_of(target: object, choices: Sequence[object] | np.ndarray) -> int:
    spelled = [str(choice) for choice in choices]
    if str(target) not in spelled:
        raise ValueError(f"target must be one of {names.preview(choices)}, not {target!r}")
    return spelled.index(str(target))


def as_numbers(labels: pd.DataFrame) -> np.ndarray:
    """float64 [N, columns], with NaN where unknown."""
    try:
        if any(dtype.kind in "mM" for dtype in labels.dtypes):
            raise ValueError("divide durations by a unit, such as pandas.Timedelta('1D')")
        values = labels.astype("Float64").to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"y must hold numbers: {error}") from None
    if np.isinf(values).any():
        raise ValueError("y holds an infinite value")
    return values


def known_mean(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """The weighted mean of each column of ``values`` [N, columns], leaving out NaN."""
    weights = ~np.isnan(values) * (1 if weights is None else weights[:, None])
    return np.nansum(values * weights, axis=0) / np.maximum(weights.sum(0), 1e-12)


def refuse_empty_columns(values: np.ndarray, columns: tuple[str, ...]) -> None:
    empty = np.isnan(values).all(axis=0)
    if empty.any():
        raise ValueError(f"y has no known value for {names.preview(np.array(columns)[empty])}")
