"""GRUDClassifier: risk from irregular, incomplete series."""

from typing import Any, Literal

import numpy as np
import pandas as pd
import torch

from pytsm.data.aliases import SeriesData
from pytsm.encoders import Encoder, GRUDEncoder, SummaryLayer
from pytsm.estimators.classifying import Classifying
from pytsm.estimators.ensemble import Ensemble
from pytsm.estimators.options import Count, Fraction, NonNegative, Positive, Whole
from pytsm.features.row_summaries import RowSummaries, SevenSummaries
from pytsm.modelfile import storable
from pytsm.training.inputs import ScaledRows

Variant = Literal["decay", "mean", "forward", "simple", "simple_no_mask", "simple_no_gaps"]


@storable("GRUDClassifier")
class GRUDClassifier(Ensemble, Classifying):
    """Classifies series with an ensemble of GRU-D networks: binary, multi-class or multi-label.

    Args:
        hidden_size: The width of the recurrent state.
        summary_size: The width of a dense layer on each variable's statistics and the static
            features, which the head reads beside the state. With 0 the network is the paper's.
        variant: GRU-D (``"decay"``) or one of the paper's baselines; see ``pytsm.nn.GRUD``.
        num_layers: Stacked recurrent layers.
        bidirectional: Also reads each series from its end.
        dropout: On what enters the gates and the dense layer.
        head_dropout: On what enters the head.
        n_members: Networks in the ensemble. Each stops early on its own validation series.

    The other options are those of every estimator; see docs/training.md.
    """

    hidden_size: Count = 64
    summary_size: Whole = 128
    variant: Variant = "decay"
    num_layers: Count = 1
    bidirectional: bool = False
    dropout: Fraction = 0.2
    head_dropout: Fraction = 0.4
    max_epochs: Count = 200
    batch_size: Count = 128
    learning_rate: Positive = 5e-3
    weight_decay: NonNegative = 0.01
    patience: Count | Literal["auto"] | None = "auto"

    def _encoder(self) -> Encoder:
        return GRUDEncoder(
            len(self.vocabulary_.codes if self.vocabulary_ else self.scaling_.variables),
            self.hidden_size,
            self.scaling_.duration,
            variant=self.variant,
            dropout=self.dropout,
            num_layers=self.num_layers,
            bidirectional=self.bidirectional,
        ).start_for_prediction()

    def _reads_summaries(self) -> bool:
        return self.summary_size > 0

    def _fit_summaries(self, inputs: ScaledRows) -> RowSummaries | SevenSummaries:
        if inputs.sparse or inputs.data.prediction_times is not None:
            return super()._fit_summaries(inputs)
        return SevenSummaries(len(self.scaling_.variables))

    def _summary_layer(self, summaries: int, context: int) -> SummaryLayer:
        return SummaryLayer(summaries, context, self.summary_size, self.dropout)

    def predict_proba(self, X: SeriesData) -> np.ndarray:
        """[N, classes] in the order of ``classes_``, or [N, labels] for a multi-label model."""
        return self._predictions(X)

    def decay_curves(self, gaps: Any = None) -> pd.DataFrame:
        """How much of each variable's last value is kept after a gap: 1 is all, 0 is none.

        The table has a column for each variable and a row for each of ``gaps``, which are in the
        data's unit of time (seconds for datetimes) and by default span a typical series. It is
        the mean over the ensemble.
        """
        self.check_fitted()
        if self.options_["variant"] != "decay":
            raise ValueError("only a model with variant='decay' learns decays")
        unit = self.scaling_.time_scale
        gaps = np.linspace(0, self.scaling_.duration * unit, 101) if gaps is None else gaps
        gaps = np.asarray(gaps, float).reshape(-1)
        layers = [member.encoder.layer for member in self.network_]
        weights, biases = (
            torch.stack([getattr(layer, name) for layer in layers]).numpy(force=True)
            for name in ("decay_x_weight", "decay_x_bias")
        )
        kept = np.exp(-np.maximum(gaps[:, None, None] / unit * weights + biases, 0)).mean(1)
        if self.vocabulary_:
            return pd.DataFrame(kept, pd.Index(gaps, name="gap"), self.vocabulary_.codes)
        kept[:, np.isnan(self.scaling_.values.center)] = np.nan  # never observed: nothing learned
        return pd.DataFrame(kept, pd.Index(gaps, name="gap"), self.scaling_.variables)
