"""HiTANetClassifier: risk from visit histories, with the visits that mattered."""

from dataclasses import replace
from typing import ClassVar, Literal

import numpy as np
import pandas as pd
import torch

from pytsm.data import Visits, clock
from pytsm.data.aliases import SeriesData
from pytsm.data.cells import offsets_of, ranges
from pytsm.data.sequences import Sequences
from pytsm.encoders import Encoder
from pytsm.encoders.attention import AttentionEncoder
from pytsm.estimators.classifying import Classifying
from pytsm.estimators.ensemble import Ensemble
from pytsm.estimators.options import Count, Duration, Fraction, NonNegative, Positive
from pytsm.features.vocabulary import Vocabulary
from pytsm.modelfile import storable
from pytsm.training.pasts import Pasts

_LAYER_OPTIONS = (
    "heads",
    "num_layers",
    "dropout",
    "local_time",
    "global_time",
    "time_bias",
    "causal",
)


@storable("HiTANetClassifier")
class HiTANetClassifier(Ensemble, Classifying):
    """Classifies coded Visits, or a Panel of measurements, with an ensemble of HiTANet networks.

    Args:
        width: Of a visit's vector. A multiple of ``heads``.
        heads: Of the transformer.
        num_layers: Transformer layers.
        time_scale: The age of a visit that counts as 1: a number in the data's unit (seconds for
            datetimes) or a duration such as "180D". By default a quarter of a typical history.
        local_time: Add an embedding of its age to each visit.
        global_time: Use the global attention, whose keys are ages.
        time_bias: Let each head learn a decay with the time between two visits.
        causal: In the transformer, a visit sees no later one. Rows that share a past, as those of
            ``each_step`` do, are then computed in one pass.
        min_code_count: For Visits: codes in fewer visits share one vector with unseen codes.
        input_dropout: For a Panel, the chance that a series' variable is hidden in training.
        dropout: Inside the transformer.
        head_dropout: On what enters the head.
        n_members: Networks in the ensemble. Each stops early on its own validation series.

    The other options are those of every estimator; see docs/training.md.

    Example:
        >>> risk = pytsm.HiTANetClassifier().fit(visits, relapsed).predict_proba(new)[:, 1]
    """

    width: Count = 32
    heads: Count = 2
    num_layers: Count = 1
    time_scale: Positive | Duration | None = None
    local_time: bool = True
    global_time: bool = True
    time_bias: bool = False
    causal: bool = False
    min_code_count: Count = 2
    input_dropout: Fraction = 0.1
    dropout: Fraction = 0.0
    learning_rate: Positive = 3e-3
    weight_decay: NonNegative = 0.5
    patience: Count | Literal["auto"] | None = "auto"

    _AVERAGING: ClassVar[float] = 0.1

    def _learn_scaling(self, data: Sequences) -> None:
        scale = None
        if self.time_scale is not None:
            scale = clock.duration_ticks(self.time_scale, data.starts, "time_scale")
            scale /= data.storage.ticks_per_unit
        self.scaling_ = self._fit_scaling(data, scale)
        self.vocabulary_ = (
            Vocabulary.fit(data, self.min_code_count) if isinstance(data, Visits) else None
        )
        self.stepwise_ = self.causal and Pasts.of(data) is not None

    def _encoder(self) -> Encoder:
        options = {name: getattr(self, name) for name in _LAYER_OPTIONS}
        if self.time_scale is not None:
            options["time_scale"] = 1.0  # a batch's times are in this unit already
        return AttentionEncoder(
            self.scaling_,
            self.width,
            self.vocabulary_,
            self.input_dropout,
            self.stepwise_,
            **options,
        )

    def predict_proba(self, X: SeriesData) -> np.ndarray:
        """[N, classes] in the order of ``classes_``, or [N, labels] for a multi-label model."""
        return self._predictions(X)

    def attention_weights(self, X: SeriesData) -> pd.DataFrame:
        """How much the model attends to each visit, as the mean over the ensemble.

        Returns:
            A line for each visit, in the order of ``X``: its ``row`` in ``X``, ``id``, ``time``,
            ``codes`` (for Visits), and the ``local``, ``global`` and ``fused`` weights. Each kind
            sums to 1 over a row. They show where the model looks, not which way the risk moves.
        """
        inputs = replace(self._inputs(X), pasts=None)
        data, starts = inputs.data, offsets_of(inputs.data.lengths)
        weights = np.empty((starts[-1], 3), np.float32)
        for rows in inputs.in_order_of_length(np.arange(len(data)), self.network_[0].width):
            batch, lengths = inputs.batch(rows), data.lengths[rows]
            with torch.no_grad():
                votes = torch.stack([member.encoder.attend(batch)[1] for member in self.network_])
            real = np.arange(votes.shape[2]) < lengths[:, None]
            weights[ranges(starts[rows], lengths)] = votes.mean(0).cpu().numpy()[real]
        rows = np.repeat(np.arange(len(data)), data.lengths)
        table = {
            "row": rows,
            "id": data.ids[rows],
            "time": clock.with_zone(data.times, data.timezone),
        }
        if isinstance(X, Visits):
            table["codes"] = X.code_text()
        return pd.DataFrame(table | dict(zip(("local", "global", "fused"), weights.T, strict=True)))

    def explain(
        self, X: SeriesData, target: object = None, by: Literal["visit", "measurement"] = "visit"
    ) -> pd.DataFrame:
        """Which visits, or which codes and measurements, raised or lowered each row's risk.

        Args:
            X: Rows like those that ``fit`` took.
            target: The class or label to explain, as in ``Classifier.explain``.
            by: With ``"measurement"`` the table is that of ``Classifier.explain``.

        Returns:
            The table of :meth:`attention_weights`, with each visit's ``importance``: what its
            codes or values add to the log-odds.

        Example:
            >>> model.explain(visits[0]).nlargest(3, "importance")
        """
        if by not in ("visit", "measurement"):
            raise ValueError(f"by must be 'visit' or 'measurement', not {by!r}")
        explainer = self._explainer(X, target)
        if by == "measurement":
            return explainer.table()
        visits = self.attention_weights(X)
        importance = np.bincount(explainer.cells.steps, explainer.credit.measurements, len(visits))
        return visits.assign(importance=importance.astype(np.float32))
