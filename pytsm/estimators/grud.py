"""GRUDClassifier: risk from irregular, incomplete series."""

from typing import Literal

import numpy as np

from pytsm.data.aliases import SeriesData
from pytsm.encoders import Encoder
from pytsm.encoders.grud import GRUDEncoder
from pytsm.estimators.classifying import Classifying
from pytsm.estimators.options import Count
from pytsm.estimators.with_summaries import EnsembleWithSummaries
from pytsm.modelfile import storable

Variant = Literal["decay", "mean", "forward", "simple", "simple_no_mask", "simple_no_gaps"]


@storable("GRUDClassifier")
class GRUDClassifier(EnsembleWithSummaries, Classifying):
    """Classifies series with an ensemble of GRU-D networks: binary, multi-class or multi-label.

    Args:
        hidden_size: The width of the recurrent state.
        summary_size: The width of a dense layer on each row's summaries and its static
            features, which the head reads beside the state. With 0 the network is the paper's.
        variant: GRU-D (``"decay"``) or one of the paper's baselines; see ``pytsm.nn.GRUD``.
        num_layers: Stacked recurrent layers.
        bidirectional: Also reads each series from its end.
        dropout: On what enters the gates.
        head_dropout: On what enters the head.
        n_members: Networks in the ensemble. Each stops early on its own validation series.

    The other options are those of every estimator; see docs/training.md.

    Example:
        >>> risk = pytsm.GRUDClassifier().fit(past, died).predict_proba(new)[:, 1]
    """

    variant: Variant = "decay"
    num_layers: Count = 1
    bidirectional: bool = False

    def _encoder(self) -> Encoder:
        return GRUDEncoder(
            len(self.vocabulary_.codes if self.vocabulary_ else self.scaling_.variables),
            self.hidden_size,
            self.scaling_.duration,
            self.merged_steps_,
            variant=self.variant,
            dropout=self.dropout,
            num_layers=self.num_layers,
            bidirectional=self.bidirectional,
        ).start_for_prediction()

    def predict_proba(self, X: SeriesData) -> np.ndarray:
        """[N, classes] in the order of ``classes_``, or [N, labels] for a multi-label model."""
        return self._predictions(X)
