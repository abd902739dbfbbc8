"""What Classifier, Regressor and GRUDClassifier share: their defaults, and a layer on summaries."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd
import torch

from pytsm.encoders.grud import GRUDEncoder
from pytsm.encoders.summary import SummaryLayer
from pytsm.estimators.ensemble import Ensemble
from pytsm.estimators.options import Count, Fraction, NonNegative, Positive, Whole


class EnsembleWithSummaries(Ensemble):
    """An ensemble whose heads read a dense layer on each row's summaries beside the encoder."""

    hidden_size: Count = 32
    summary_size: Whole = 32
    dropout: Fraction = 0.3
    head_dropout: Fraction = 0.5
    max_epochs: Count = 200
    batch_size: Count = 128
    learning_rate: Positive = 5e-3
    weight_decay: NonNegative = 0.01
    patience: Count | Literal["auto"] | None = "auto"

    def _reads_summaries(self) -> bool:
        return self.summary_size > 0

    def _summary_layer(self, summaries: int, context: int) -> SummaryLayer:
        return SummaryLayer(summaries, context, self.summary_size)

    def decay_curves(self, gaps: Sequence[float] | np.ndarray | None = None) -> pd.DataFrame:
        """How much of each variable's last value GRU-D keeps after a gap: 1 is all, 0 is none.

        Args:
            gaps: In the data's unit of time, which is seconds for datetimes. By default they span
                a typical series.

        Returns:
            A row for each gap and a column for each variable, as the mean over the ensemble.

        Example:
            >>> model.decay_curves([1, 6, 24])
        """
        self.check_fitted()
        encoder = self.network_[0].encoder
        if not (isinstance(encoder, GRUDEncoder) and encoder.layer.variant == "decay"):
            raise ValueError("only a GRU-D encoder with variant='decay' learns decays")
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
