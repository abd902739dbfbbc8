"""What every estimator that learns from labels shares: y, weights, groups and validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils import Tags
from torch import nn

from pytsm.data import as_panel, match_labels, names
from pytsm.data.aliases import PerRow, SeriesData
from pytsm.data.labels import label_table, refuse_unknown
from pytsm.data.sequences import Sequences
from pytsm.estimators.base import Estimator
from pytsm.features.leaks import refuse_label_inputs
from pytsm.tasks import Task
from pytsm.training.batching import validation_splits

Split = tuple[np.ndarray, np.ndarray]  # the positions of training rows, and of validation rows
EvalSet = tuple[SeriesData, PerRow] | tuple[SeriesData, PerRow, PerRow]


@dataclass(frozen=True)
class Examples:
    """Rows, and what belongs to each."""

    data: Sequences
    targets: np.ndarray  # as the task's loss takes them
    weights: np.ndarray | None  # float64 with a mean of 1; None if all are 1
    groups: np.ndarray  # validation never splits one


class Labelled(Estimator):
    """A subclass defines ``make_task``, and ``_learn`` in place of ``_fit``."""

    allow_label_input: bool = False
    warm_start: bool = False

    def make_task(self, labels: pd.DataFrame) -> Task:
        """The task for ``labels``, which is ``y`` as a table with a line for each training row."""
        raise NotImplementedError

    def _learn(self, examples: Examples, held: Examples | None, rng: np.random.Generator) -> None:
        """Sets the fitted attributes. ``held`` is the caller's ``eval_set``."""
        raise NotImplementedError

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.three_d_array = True
        tags.input_tags.two_d_array = False
        return tags

    def fit(
        self,
        X: SeriesData,
        y: PerRow | None = None,
        groups: PerRow | None = None,
        sample_weight: PerRow | None = None,
        eval_set: EvalSet | None = None,
    ) -> Self:
        """Learns to predict ``y``. If that fails or is interrupted, the model stays as it was.

        Args:
            X: A Panel, Visits, or an [N, T, D] array in which NaN marks a missing value.
            y: The labels. A list or an array is taken in order. A pandas object is matched by id,
                or by id and time.
            groups: What several series have in common, such as the patient of several stays.
                Validation never splits a group, nor a series. It is matched as ``y`` is.
            sample_weight: How much each row counts in the loss. It is matched as ``y`` is.
            eval_set: ``(X, y)`` or ``(X, y, sample_weight)`` on which to stop training early. All
                of ``X`` is then used to train.

        Returns:
            The fitted model itself.

        Example:
            >>> model = pytsm.Classifier().fit(panel, died, groups=patients)
        """
        return self._fit_afresh(X, y, groups=groups, sample_weight=sample_weight, eval_set=eval_set)

    def _fit(
        self,
        X: SeriesData,
        y: PerRow,
        rng: np.random.Generator,
        groups: PerRow | None = None,
        sample_weight: PerRow | None = None,
        eval_set: EvalSet | None = None,
    ) -> None:
        data = self._rows(X, getattr(getattr(self, "scaling_", None), "variables", None))
        labels = known_labels(X, y)
        if not hasattr(self, "task_"):  # a warm start keeps its task
            self.task_: Task = self.make_task(labels)
        if not self.allow_label_input:
            refuse_label_inputs(data, labels)
        examples = self._examples(X, data, labels, sample_weight, groups)
        held = None
        if eval_set is not None:
            held_X, held_y, held_weight = _unpacked(eval_set)
            held_data = self._rows(held_X, data.column_names)
            held = self._examples(
                held_X, held_data, known_labels(held_X, held_y), held_weight, None
            )
        self._learn(examples, held, rng)

    def _rows(self, X: SeriesData, variables: Sequence[str] | None = None) -> Sequences:
        """``X`` itself, or an array as a Panel of these variables."""
        if hasattr(X, "columns"):
            raise TypeError(
                "X is a table; read it with pytsm.read_panel or pytsm.read_visits first"
            )
        return X if isinstance(X, Sequences) else as_panel(X, variables or None)

    def _examples(
        self,
        X: SeriesData,
        data: Sequences,
        labels: pd.DataFrame,
        sample_weight: PerRow,
        groups: PerRow,
    ) -> Examples:
        targets = self.task_.targets(self.task_.in_order(labels))
        weights = self._class_weights(targets)
        if (given := row_weights(X, sample_weight)) is not None:
            weights = given * (1 if weights is None else weights)
        if weights is not None:
            if not weights.any():
                raise ValueError("the weights of all rows are 0; some must be above it")
            weights = weights / weights.mean()
        return Examples(data, targets, weights, row_groups(X, data.groups, groups))

    def _resume(self, *free_options: str) -> None:
        """For a warm start: a new ``network_`` with the present weights.

        Only ``free_options``, and those that do not shape a model, may have changed since the fit.
        """
        free = {*free_options, "class_weight", *Labelled().get_params()}
        changed = [
            name
            for name, value in self.get_params(deep=False).items()
            if name not in free and not _same(value, self.options_[name])
        ]
        if changed:
            raise ValueError(f"a warm start cannot change {names.preview(changed)}; fit afresh")
        weights = self.network_.state_dict()
        self._start().load_state_dict(weights)

    def _class_weights(self, targets: np.ndarray) -> np.ndarray | None:
        return None

    def _splits(self, examples: Examples, rng: np.random.Generator, count: int = 1) -> list[Split]:
        """Training and validation rows for ``count`` networks. Rows of weight 0 are in neither."""
        rows = np.arange(len(examples.data))
        rows = rows if examples.weights is None else rows[examples.weights > 0]
        strata = self.task_.strata(examples.targets[rows])
        groups = examples.groups[rows]
        splits = validation_splits(groups, self.validation_fraction, rng, strata, count)
        return [(rows[training], rows[validation]) for training, validation in splits]

    def targets_for(self, X: SeriesData, y: PerRow) -> np.ndarray:
        """``y`` as ``predict`` would give it: rows matched by id, and columns by name."""
        self.check_fitted()
        return self.task_.truth(self.task_.in_order(known_labels(X, y)))

    def _score_weights(self, X: SeriesData, sample_weight: PerRow) -> np.ndarray | None:
        return None if sample_weight is None else _one_column(X, sample_weight, "sample_weight")


def known_labels(X: SeriesData, y: PerRow) -> pd.DataFrame:
    """``y`` with a line for each row. Only one label among several may be unknown."""
    if y is None:
        raise ValueError("y is required: give a label for each series")
    labels = label_table(X, y)
    if labels.shape[1] == 1:
        refuse_unknown(X, labels.isna().to_numpy()[:, 0], "y")
    return labels


def _one_column(X: SeriesData, values: PerRow, argument: str) -> np.ndarray:
    matched = match_labels(X, values, argument)
    if matched.ndim != 1:
        raise ValueError(f"{argument} must be one column, not {matched.shape[1]}")
    return matched


def _unpacked(eval_set: Any) -> tuple[SeriesData, PerRow, PerRow | None]:
    if isinstance(eval_set, list) and len(eval_set) == 1:  # as LightGBM takes it
        eval_set = eval_set[0]
    sound = isinstance(eval_set, tuple | list) and len(eval_set) in (2, 3)
    if not sound or isinstance(eval_set[0], tuple):
        raise ValueError("eval_set must be one pair (X, y), or (X, y, sample_weight)")
    return eval_set[0], eval_set[1], eval_set[2] if len(eval_set) == 3 else None


def row_weights(X: SeriesData, sample_weight: PerRow | None) -> np.ndarray | None:
    """The caller's ``sample_weight`` as float64 [N]."""
    if sample_weight is None:
        return None
    given = _one_column(X, sample_weight, "sample_weight")
    if given.dtype.kind not in "biuf" or not np.all(np.isfinite(given) & (given >= 0)):
        raise ValueError("sample_weight must hold finite numbers from 0")
    return given.astype(float)


def row_groups(X: SeriesData, series: np.ndarray, groups: PerRow | None) -> np.ndarray:
    """The smallest groups that split neither a series nor one of the caller's ``groups``."""
    if groups is None:
        return series
    from scipy.sparse import coo_array, csgraph

    numbers = pd.factorize(_one_column(X, groups, "groups"))[0]
    first_group = series.max(initial=0) + 1
    size = first_group + numbers.max(initial=0) + 1
    links = coo_array((np.ones(len(series), bool), (series, first_group + numbers)), (size, size))
    return csgraph.connected_components(links, directed=False)[1][series]


def _same(value: object, other: object) -> bool:
    if isinstance(value, nn.Module):  # its weights are the fitted model's anyway
        return type(value) is type(other)
    return np.array_equal(np.asarray(value), np.asarray(other))
