"""GRUDClassifier: risk from irregular, incomplete series."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pytsm.estimators.classifier import Dropout, EncoderClassifier
from pytsm.estimators.encoders import Encoder, GRUDEncoder
from pytsm.estimators.options import Count, Fraction, NonNegative, Positive, Whole
from pytsm.features.batch import Batch
from pytsm.features.scaling import Scaling
from pytsm.modelfile import storable
from pytsm.nn.linear import Linear
from pytsm.nn.summary import summarize
from pytsm.ops.summary import STATISTICS
from pytsm.training.inputs import Inputs

Variant = Literal["decay", "mean", "forward", "simple", "simple_no_mask", "simple_no_gaps"]


def _summary_and_static(batch: Batch) -> Tensor:
    return torch.cat([summarize(batch.x, batch.lengths).flatten(1), batch.static], 1)


class _StateAndSummary(GRUDEncoder):
    """GRU-D's last state, beside a dense layer on a batch's ``_summary_and_static``."""

    def __init__(self, scaling: Scaling, summary_size: int, **options: Any) -> None:
        super().__init__(scaling, **options)
        variables = len(scaling.variables)
        # Values reach the gates' curved range at once, last values are trusted for long, and the
        # pattern of gaps, which is easy to overfit, starts without a say.
        for name, parameter in self.layer.named_parameters():
            match name.removesuffix("_reverse"):
                case "weight_ih":
                    nn.init.normal_(parameter, std=min(1.0, 1.75 / variables**0.5))
                case "weight_mh" | "weight_dh":
                    nn.init.zeros_(parameter)
                case "decay_x_weight":
                    nn.init.uniform_(parameter, 0.001, 0.01)
        # Gates that read the gaps themselves need them near 1, as the values are.
        self.time_unit = scaling.duration if hasattr(self.layer, "weight_dh") else None
        self.summary = None
        if summary_size:
            self.summary = nn.Sequential(
                Dropout(self.layer.dropout),
                Linear(len(STATISTICS) * variables + scaling.static_size, summary_size),
                nn.GELU(),
            )
            self.width += summary_size

    def forward(self, batch: Batch) -> Tensor:
        if self.time_unit:
            batch = replace(batch, times=batch.times / self.time_unit)
        if self.summary is None:
            return super().forward(batch)
        static = batch.static[:, len(STATISTICS) * self.layer.input_size :]
        state = super().forward(replace(batch, static=static))
        return torch.cat([state, self.summary(batch.static)], 1)


@storable("GRUDClassifier")
class GRUDClassifier(EncoderClassifier):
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
    n_members: Count = 4
    max_epochs: Count = 200
    batch_size: Count = 128
    learning_rate: Positive = 5e-3
    weight_decay: NonNegative = 0.01
    patience: Count | Literal["auto"] | None = "auto"

    def _encoder(self) -> Encoder:
        return _StateAndSummary(
            self.scaling_,
            self.summary_size,
            hidden_size=self.hidden_size,
            variant=self.variant,
            dropout=self.dropout,
            num_layers=self.num_layers,
            bidirectional=self.bidirectional,
        )

    def _inputs(self, X: Any) -> Inputs:
        summarised = getattr(self, "options_", vars(self))["summary_size"] > 0
        return replace(super()._inputs(X), describe=_summary_and_static if summarised else None)

    def _settings(self) -> dict[str, Any]:
        return {"max_gradient_norm": 1.0, "averaging": 0.2}

    def decay_curves(self, gaps: Any = None) -> pd.DataFrame:
        """How much of each variable's last value is kept after a gap: 1 is all, 0 is none.

        The table has a column for each variable and a row for each of ``gaps``, which are in the
        data's unit of time (seconds for datetimes) and by default span a typical series. It is
        the mean over the ensemble.
        """
        self._check_fitted()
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
        kept[:, np.isnan(self.scaling_.values.center)] = np.nan  # never observed: nothing learned
        return pd.DataFrame(kept, pd.Index(gaps, name="gap"), self.scaling_.variables)
