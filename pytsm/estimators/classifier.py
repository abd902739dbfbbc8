"""Labels for binary, multi-class and multi-label tasks, and a classifier on any encoder."""

from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import ClassifierMixin
from torch import Tensor, nn
from torch.nn import functional

from pytsm.data import as_panel, match_labels, names
from pytsm.data.sequences import Sequences
from pytsm.estimators.base import Estimator
from pytsm.estimators.encoders import Dropout, Encoder
from pytsm.estimators.options import Count, Fraction
from pytsm.features.scaling import Scaling
from pytsm.training.batching import validation_splits
from pytsm.training.inputs import Inputs
from pytsm.training.loop import History


def labels_for(X: Any, y: Any) -> np.ndarray:
    """The labels of ``X``'s rows, [N] or [N, labels]. A pandas ``y`` is matched by id.

    A bare array has no ids. Beside one, pandas labels are taken in order, as scikit-learn's
    splitters leave them, unless their index could equally be meant to number the array's rows.
    """
    if y is None:
        raise ValueError("y is required: give a label for each series")
    if not isinstance(X, Sequences):
        X = as_panel(X)
        keyed = "id" in map(names.fold, getattr(y, "columns", ()))
        if isinstance(y, pd.Series | pd.DataFrame) and len(y) == len(X) and not keyed:
            rows = pd.RangeIndex(len(X))
            if rows.isin(y.index).all() and not y.index.equals(rows):
                raise ValueError(
                    "X is an array without ids, and y's index is a shuffle of its row numbers. "
                    "Pass y.to_numpy() to take y in order, or Panel.from_array(X) to match by id."
                )
            y = y.to_numpy()
    labels = match_labels(X, y)
    return labels[:, 0] if labels.ndim == 2 and labels.shape[1] == 1 else labels


def _label_names(y: Any, count: int) -> tuple[str, ...]:
    """The names of a table's label columns; numbers for an array."""
    table = y.to_pandas() if hasattr(y, "to_pandas") else y
    if not isinstance(table, pd.DataFrame):
        return tuple(map(str, range(count)))
    # A column more than there are labels holds the ids.
    labels = [
        str(name)
        for name, column in table.items()
        if table.shape[1] == count or (names.fold(name) != "id" and _is_binary(column.dropna()))
    ]
    return tuple(labels)


def _is_binary(values: Any) -> bool:
    return bool(np.isin(values, (0, 1)).all())


class Classifier(ClassifierMixin, Estimator):
    """A subclass's ``_fit`` calls ``_learn_labels``; it also defines ``predict_proba``."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.three_d_array = True
        tags.input_tags.two_d_array = False
        tags.classifier_tags.multi_label = True
        return tags

    def fit(self, X: Any, y: Any = None, groups: Any = None) -> Self:
        """Learns from ``X`` afresh. If that fails or is interrupted, the model stays as it was.

        Validation never shares a series with training. ``groups`` widens that to whatever several
        series have in common, such as the patient of several stays; it is matched as ``y`` is.
        """
        return self._fit_afresh(X, y, **{} if groups is None else {"groups": groups})

    def _groups(self, X: Any, data: Sequences, groups: Any) -> np.ndarray:
        """What validation must not split: the ``groups`` given to ``fit``, or else the series."""
        try:
            return data.groups if groups is None else labels_for(X, groups)
        except ValueError as error:
            raise ValueError(f"groups is matched as y is, and {error}") from None

    def _learn_labels(self, X: Any, y: Any) -> Tensor:
        """Sets ``classes_`` and ``multilabel_``. Returns int64 [N] places, or float [N, labels]."""
        labels = labels_for(X, y)
        self.multilabel_: bool = labels.ndim == 2
        if self.multilabel_:
            if not labels.shape[1] or not _is_binary(labels):
                raise ValueError("y has several columns, so each must hold only 0 and 1")
            self.classes_: np.ndarray = np.arange(labels.shape[1])
            self.label_names_ = _label_names(y, labels.shape[1])
            return torch.from_numpy(labels.astype(np.float32)).to(self._device)
        if labels.dtype.kind == "f" and not np.all(
            np.isfinite(labels) & (labels == labels.round())
        ):
            raise ValueError("y holds continuous numbers; a classifier needs classes")
        self.classes_, places = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(
                f"y needs at least two classes, and has {names.preview(self.classes_) or 'none'}"
            )
        return torch.from_numpy(places).to(self._device)

    def _splits(
        self, groups: np.ndarray, targets: Tensor, rng: np.random.Generator, count: int = 1
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Training and validation rows, stratified by class or by each row's rarest label."""
        strata = targets.cpu().numpy()
        if self.multilabel_:
            rarity = strata / np.maximum(strata.sum(0), 1)
            strata = np.where(strata.any(1), rarity.argmax(1), -1)
        return validation_splits(groups, self.validation_fraction, rng, strata, count)

    def _loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The mean cross-entropy of ``logits`` [N, len(classes_)]."""
        if self.multilabel_:
            return functional.binary_cross_entropy_with_logits(logits, targets)
        return functional.cross_entropy(logits, targets)

    def _probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.multilabel_ else logits.softmax(-1)

    def predict_proba(self, X: Any) -> np.ndarray:
        """[N, classes] in the order of ``classes_``, or [N, labels] for a multi-label model."""
        raise NotImplementedError

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class of each row, or 0 and 1 for each label."""
        probabilities = self.predict_proba(X)
        if self.multilabel_:
            return (probabilities > 0.5).astype(np.int64)
        return self.classes_[probabilities.argmax(1)]

    def targets_for(self, X: Any, y: Any) -> np.ndarray:
        """``y`` as ``predict`` would give it: rows matched by id, and label columns by name."""
        self._check_fitted()
        labels = labels_for(X, y)
        if labels.shape[1:] != ((len(self.classes_),) if self.multilabel_ else ()):
            columns = len(self.classes_) if self.multilabel_ else 1
            raise ValueError(f"y must have {columns} column(s) of labels, as it had in fit")
        if not self.multilabel_:
            return labels
        given = _label_names(y, labels.shape[1])
        if _label_names(labels, labels.shape[1]) in (given, self.label_names_):  # one has no names
            return labels
        places = names.positions(self.label_names_, given)
        if np.any(places < 0):
            raise ValueError(f"y must have the columns {names.preview(self.label_names_)}")
        return labels[:, places]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy, with a pandas ``y`` matched by id."""
        return float(super().score(X, self.targets_for(X, y), sample_weight))


class EncoderClassifier(Classifier):
    """An ensemble of encoders with a linear head each. A subclass defines ``_encoder``.

    ``network_[i]`` is member i: its ``encoder``, ``dropout`` and ``head``.
    """

    n_members: Count = 1
    head_dropout: Fraction = 0.0

    def _encoder(self) -> Encoder:
        raise NotImplementedError

    def _learn_inputs(self, X: Any) -> None:
        """Sets ``scaling_``, and whatever else ``_inputs`` and ``_encoder`` need."""
        self.scaling_: Scaling = self._fit_scaling(as_panel(X))

    def _inputs(self, X: Any) -> Inputs:
        return Inputs.of(self.scaling_, X, self._device)

    def _settings(self) -> dict[str, Any]:
        """More arguments for the training loop."""
        return {}

    def _build(self) -> nn.Module:
        members = nn.ModuleList(nn.Sequential() for _ in range(self.n_members))
        for member in members:
            member.encoder = encoder = self._encoder()
            member.dropout = Dropout(self.head_dropout)
            member.head = nn.Linear(encoder.width, len(self.classes_))
        return members

    def _fit(self, X: Any, y: Any, rng: np.random.Generator, groups: Any = None) -> None:
        self._learn_inputs(X)
        targets = self._learn_labels(X, y)
        inputs = self._inputs(X).for_many_passes()
        splits = self._splits(self._groups(X, inputs.data, groups), targets, rng, self.n_members)
        self.history_: list[History] = []
        for member, (training, validation) in zip(self._start(), splits, strict=True):
            self.history_.append(
                self._fit_member(member, inputs, targets, training, validation, rng)
            )
        self.network_.eval()

    def _fit_member(
        self,
        member: Any,
        inputs: Inputs,
        targets: Tensor,
        training: np.ndarray,
        validation: np.ndarray,
        rng: np.random.Generator,
    ) -> History:
        with torch.no_grad():  # start from the base rates
            if self.multilabel_:
                member.head.bias.copy_(targets.mean(0).logit(1e-4))
            else:
                member.head.bias.copy_((targets.bincount() / len(targets)).log())

        def loss(rows: np.ndarray) -> Tensor:
            return self._loss(member(inputs.batch(rows)), targets[torch.from_numpy(rows)])

        def validate() -> float:
            logits = inputs.map(member, validation, member.encoder.width)
            return float(self._loss(logits, targets[validation]))

        number = f" {len(self.history_) + 1} of {self.n_members}" if self.n_members > 1 else ""
        return self._train(
            member,
            loss,
            lambda: inputs.shuffled(training, self.batch_size, rng),
            validate if len(validation) else None,
            description=f"Training{number}",
            **self._settings(),
        )

    def predict_proba(self, X: Any) -> np.ndarray:
        """[N, classes] in the order of ``classes_``, or [N, labels] for a multi-label model."""
        self._check_fitted()

        def vote(batch: Any) -> Tensor:
            logits = torch.stack([member(batch) for member in self.network_])
            return self._probabilities(logits.cpu().double()).mean(0)

        return self._inputs(X).map(vote, width=self.network_[0].encoder.width).numpy()
