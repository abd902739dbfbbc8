"""Classifier and Regressor: any encoder and any task, blended with boosted trees."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
from sklearn.base import RegressorMixin
from torch import nn

from pytsm.data.aliases import PerRow, SeriesData
from pytsm.encoders import Encoder
from pytsm.encoders.base import OwnEncoder, width_of
from pytsm.encoders.choice import EncoderName, named_encoder
from pytsm.encoders.grud import GRUDEncoder
from pytsm.estimators.classifying import Classifying
from pytsm.estimators.ensemble import Ensemble
from pytsm.estimators.labelled import Examples
from pytsm.estimators.options import (
    Count,
    Module,
    Rule,
    number,
)
from pytsm.estimators.with_summaries import EnsembleWithSummaries
from pytsm.modelfile import storable
from pytsm.tasks import Task
from pytsm.tasks.regression import Regression
from pytsm.training.inputs import ScaledRows


def _are_quantiles(value: Any) -> bool:
    if not isinstance(value, list | tuple | np.ndarray) or not len(value):
        return False
    return all(number(level) and 0 < level < 1 for level in value) and len(set(value)) == len(value)


Quantiles = Annotated[
    Sequence[float], Rule("a list of distinct numbers between 0 and 1", _are_quantiles)
]


class Supervised(EnsembleWithSummaries):
    """Networks on any encoder, blended with boosted trees. Define ``make_task`` for a new task.

    Args:
        encoder: What reads the steps: ``"grud"``, ``"attention"``, ``"joint"`` or your own torch
            module. ``"auto"`` is GRU-D for a Panel and attention for Visits. With ``"summary"``
            the model reads only each row's summaries, which is quickest.
        trees: Blends the networks with gradient-boosted trees on the summaries.
        hidden_size: The width of the encoder.
        summary_size: The width of the dense layer on the summaries. With 0 it is left out.
        dropout: On what enters GRU-D's gates.
        head_dropout: On what enters the head.
        n_members: Networks in the ensemble. Each stops early on its own validation series, and has
            its own trees. ``"auto"`` is 4, or 1 with ``encoder="summary"``.
        warm_start: A further ``fit`` goes on from the present model.

    The other options are those of every estimator; see docs/training.md.

    Example:
        >>> class CountRegressor(pytsm.Supervised):
        ...     def make_task(self, labels):
        ...         return Counts(tuple(map(str, labels.columns)))
    """

    encoder: EncoderName | Module = "auto"
    trees: bool = True
    n_members: Count | Literal["auto"] = "auto"  # type: ignore[assignment]

    def _try_encoder(self, inputs: ScaledRows) -> None:
        if isinstance(self.encoder, nn.Module):
            self.encoder_width_ = width_of(self.encoder, inputs.batch(np.arange(len(inputs))[:3]))
        elif self.encoder == "summary" and not self.summary_size:
            raise ValueError("encoder='summary' needs a summary_size above 0")

    def _begin(self, examples: Examples) -> ScaledRows:
        inputs = super()._begin(examples)
        if isinstance(self.encoder, nn.Module):  # a first call gives lazy layers their weights
            self.network_.eval()
            for member in self.network_:
                inputs.map(member, np.arange(len(inputs))[:3])
        return inputs

    def _encoder(self) -> Encoder | None:
        if isinstance(self.encoder, nn.Module):
            return OwnEncoder(self.encoder, self.encoder_width_)
        settings = self.hidden_size, self.dropout, self.stepwise_, self.merged_steps_
        encoder = named_encoder(self.encoder, self.scaling_, self.vocabulary_, *settings)
        return encoder.start_for_prediction() if isinstance(encoder, GRUDEncoder) else encoder

    def _member_count(self) -> int:
        if self.n_members == "auto":
            return 1 if self.encoder == "summary" else Ensemble.n_members
        return self.n_members

    def _has_trees(self) -> bool:
        return self.trees

    def predict(self, X: SeriesData) -> np.ndarray:
        """The task's prediction for each row: [N], or [N, outputs] if it has several."""
        predictions = self._predictions(X)
        return predictions[:, 0] if predictions.shape[1:] == (1,) else predictions


@storable("Classifier")
class Classifier(Supervised, Classifying):
    """Predicts a class, or several labels, for each row of a Panel or of Visits.

    Args:
        encoder: What reads the steps: ``"grud"``, ``"attention"``, ``"joint"`` or your own torch
            module. ``"auto"`` is GRU-D for a Panel and attention for Visits. With ``"summary"``
            the model reads only each row's summaries, which is quickest.
        trees: Blends the networks with gradient-boosted trees on the summaries.
        class_weight: ``"balanced"``, or a dictionary from classes to weights. The probabilities
            then no longer estimate real rates.

    The other options are those of :class:`Supervised`; see docs/training.md.

    Example:
        >>> risk = pytsm.Classifier().fit(past, died).predict_proba(new)[:, 1]
    """

    def predict_proba(self, X: SeriesData) -> np.ndarray:
        """[N, classes] in the order of ``classes_``, or [N, labels] for a multi-label model."""
        return self._predictions(X)

    predict = Classifying.predict


@storable("Regressor")
class Regressor(RegressorMixin, Supervised):
    """Predicts one or several numbers for each row of a Panel or of Visits.

    Args:
        loss: ``"squared"`` predicts the mean, and ``"absolute"`` the median.
        quantiles: Predicts these quantiles instead, such as ``[0.1, 0.5, 0.9]``.
        encoder, trees: As for :class:`Classifier`.

    The other options are those of :class:`Supervised`; see docs/training.md.

    Example:
        >>> days = pytsm.Regressor(loss="absolute").fit(past, stay).predict(new)
    """

    loss: Literal["squared", "absolute"] = "squared"
    quantiles: Quantiles | None = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def make_task(self, labels: pd.DataFrame) -> Task:
        if self.quantiles is not None:
            return Regression.fit(labels, self.quantiles)
        return Regression.fit(labels, [0.5] if self.loss == "absolute" else [])

    @property
    def target_names_(self) -> tuple[str, ...]:
        """The names of the columns of ``y``."""
        return self.task_.names

    def predict(self, X: SeriesData) -> np.ndarray:
        """Predicts each row's numbers.

        Returns:
            float64 [N], or [N, targets] for several targets. With ``quantiles`` there is one more
            axis at the end, in their order.
        """
        values = self._predictions(X)
        values = values[..., 0] if self.options_["quantiles"] is None else values
        return values[:, 0] if len(self.target_names_) == 1 else values

    def score(self, X: SeriesData, y: PerRow, sample_weight: PerRow | None = None) -> float:
        """The mean R² of the targets where they are known, weighted by any ``sample_weight``.

        A model of quantiles is scored by the one nearest to the median.
        """
        from sklearn.metrics import r2_score

        truth = self.targets_for(X, y).reshape(len(X), -1)
        levels = self.options_["quantiles"]
        central = 0 if levels is None else np.abs(np.asarray(levels) - 0.5).argmin()
        weights = self._score_weights(X, sample_weight)
        weights = np.ones(len(X)) if weights is None else weights
        scores = []
        for true, predicted in zip(truth.T, self._predictions(X)[..., central].T, strict=True):
            known = ~np.isnan(true)
            scores.append(r2_score(true[known], predicted[known], sample_weight=weights[known]))
        return float(np.mean(scores))
