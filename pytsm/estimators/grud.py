"""GRUDClassifier: risk from irregular, incomplete series."""

from typing import Any, Literal

from pytsm.estimators.classifier import EncoderClassifier
from pytsm.estimators.encoders import Encoder, GRUDEncoder
from pytsm.estimators.options import Count, Fraction, NonNegative, Positive

Variant = Literal["decay", "mean", "forward", "simple", "simple_no_mask", "simple_no_gaps"]


class GRUDClassifier(EncoderClassifier):
    """Classifies series with an ensemble of GRU-D networks."""

    hidden_size: Count = 64
    variant: Variant = "decay"
    num_layers: Count = 1
    bidirectional: bool = False
    dropout: Fraction = 0.2
    n_members: Count = 4
    learning_rate: Positive = 4e-3
    weight_decay: NonNegative = 0.01
    patience: Count | None = 3

    def _encoder(self) -> Encoder:
        return GRUDEncoder(
            self.scaling_,
            self.hidden_size,
            variant=self.variant,
            dropout=self.dropout,
            num_layers=self.num_layers,
            bidirectional=self.bidirectional,
        )

    def _settings(self) -> dict[str, Any]:
        return {"max_gradient_norm": 1.0, "averaging": 0.1}
